"""The draws of randomised scores, and seeded shuffles."""

import functools
import math
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch.tensors import sent, widen
from .arrays import row_slices, top_two
from .ties import gap_error

# The multiples of these irrationals spread evenly around the unit circle.
_GAP_TURN, _LABEL_TURN = (math.sqrt(5) - 1) / 2, math.sqrt(2) - 1
_GAP_STEPS = 16  # in each unit of logit; past a gap of that size the steps grow with it
_ROWS_IN_CACHE = 1 << 15
# A draw sweeps [0, 1] this often in a unit of gap, and more slowly once the gap passes _BEND, since
# rounding grows with it. At _WIDEST_GAP, which stands for a probability of 1, the draw is 0.
_SWEEPS, _BEND = 48.0, 4.0
_WIDEST_GAP = _BEND * math.expm1(1000.5 / (_SWEEPS * _BEND))
_HIDDEN_SIZE = 20.0  # of the logits before a softmax or a calibrator took their offset


def draw_from_gap(top: Any, second: Any) -> tuple[Any, Any]:
    """The draw of an output with these two largest logits, and how far rounding may move it.

    Any fixed function of the output keeps the guarantee exact, if calibration and prediction both
    use it. This one is a fast triangle wave of the gap, so it is as good as uniform on continuous
    outputs and has no jump for rounding to cross. It takes floats, or float64 tensors.
    """
    plain = isinstance(top, float)
    gap: Any = min(top - second, _WIDEST_GAP) if plain else (top - second).clamp(max=_WIDEST_GAP)
    stretch: Any = 1 + gap / _BEND
    turns: Any = (math.log(stretch) if plain else stretch.log()) * (_SWEEPS * _BEND / 2) + 0.25
    draw = abs(2 * (turns - (math.floor(turns) if plain else turns.floor())) - 1)
    return draw, gap_error(abs(top) + gap + _HIDDEN_SIZE) * (_SWEEPS / 2) / stretch


def output_draws(logits: Tensor) -> tuple[Tensor, Tensor]:
    """:func:`draw_from_gap` for ``(M, K)`` logits, as two ``(M, 1)`` columns."""
    return draw_from_gap(*(column.double() for column in top_two(logits)))


def coarse_draws(output: Tensor) -> Tensor:
    """``(N,)`` draws that follow from any output, and that rounding seldom changes at all."""
    first = widen(output if output.ndim < 3 else output.flatten(2)[..., 0])
    first = first[:, None] if first.ndim == 1 else first
    top, second = top_two(first) if first.shape[1] > 1 else (first.abs(), torch.zeros_like(first))
    step = ((top - second).double().nan_to_num(0).clamp(max=_WIDEST_GAP) * 256 + 0.3).floor()
    turns = step[:, 0] * step.new_full((1,), _GAP_TURN)  # ONNX would round a bare number
    return turns - turns.floor()


def sample_uniforms(seed: int, stage: str, rows: Tensor) -> Tensor:
    """A float64 uniform in [0, 1) for each row index, whatever batch or process holds the row."""
    return torch.from_numpy(keyed_uniforms(stage_start(seed, stage), rows.cpu().numpy()))


@functools.lru_cache(maxsize=256)
def stage_start(seed: int, stage: str) -> np.uint64:
    """Give the state from which the generator of a seed and a stage starts."""
    sequence = np.random.SeedSequence([seed % 2**64, zlib.crc32(stage.encode())])
    return np.uint64(sequence.generate_state(1, np.uint64)[0])


def keyed_uniforms(start: Any, keys: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Give a uniform for each integer key. ``start`` is a :func:`stage_start`, or several."""
    # SplitMix64 (Steele, Lea and Flood, 2014) can jump straight to its i-th output.
    bits = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits += start
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return (bits >> np.uint64(11)).view(np.int64) * 2.0**-53


def labelled_uniforms(
    seed: int,
    stage: str,
    rows: Tensor,
    output: Tensor,
    target: Tensor,
    padding: float | None = None,
) -> Tensor:
    """:func:`sample_uniforms`, shifted by each row's label and a coarse trace of its output.

    Under one seed, draws by row number alone are the same in every data set, and so give every
    user the same bias. The shift leaves each draw uniform. The trace is the gap between two
    logits, in steps so wide that another batch size's rounding seldom crosses one.
    """
    labels = target.reshape(len(rows), target.shape[1:].numel()).long()
    logits = output.reshape(len(rows), output.shape[1:2].numel(), output.shape[2:].numel())
    if padding is None or labels.shape[1] != logits.shape[2]:
        logits = logits[..., logits.shape[2] // 2]
    else:  # the middle of the counted positions, since padding depends on the batch
        counted = labels != padding
        middle = (counted.cumsum(dim=1) <= counted.sum(dim=1, keepdim=True) // 2).sum(dim=1)
        places = torch.arange(len(rows), device=logits.device)
        logits, labels = logits[places, :, middle % logits.shape[2]], labels * counted
    labels = labels.sum(dim=1, keepdim=True)
    parts = row_slices(max(1, len(rows)), 1, _ROWS_IN_CACHE)
    return torch.cat([_shifted_uniforms(seed, stage, rows[p], logits[p], labels[p]) for p in parts])


def _shifted_uniforms(
    seed: int, stage: str, rows: Tensor, logits: Tensor, labels: Tensor
) -> Tensor:
    pair = logits.gather(1, torch.cat([labels, labels + 1], dim=1) % logits.shape[1]).cpu().double()
    own, other = pair.where(pair.abs() < 1e8, 0).unbind(dim=1)  # a mask would hide the other logit
    labels = labels[:, 0].cpu().double()
    gap = own - other if logits.shape[1] > 1 else own.where(labels > 0, -own)
    # NumPy's asinh is vectorised, and torch's is not.
    squeezed = torch.from_numpy(np.arcsinh(gap.detach().numpy() / _GAP_STEPS))
    # The offset keeps round gaps, such as 0, off the edge of a step.
    step = (_GAP_STEPS**2 * squeezed + 0.3).floor()
    shifted = sample_uniforms(seed, stage, rows) + _GAP_TURN * step + _LABEL_TURN * labels
    return shifted - shifted.floor()


def label_uniforms(seed: int, stage: str, rows: Tensor, labels: Tensor) -> Tensor:
    """:func:`sample_uniforms`, shifted by the labels. The caller adds a shift by the output."""
    shifted = sent(sample_uniforms(seed, stage, rows), labels.device)
    return shifted.add_(labels.flatten(), alpha=_LABEL_TURN).frac_()


def stage_seed(seed: int, stage: str) -> int:
    """A seed for the global generators that is unlike any that a user would type."""
    return int(sample_uniforms(seed, stage, torch.zeros(1, dtype=torch.long)) * 2**53)


def shuffled(count: int, seed: int, stage: str) -> Tensor:
    """A seeded permutation of ``range(count)``."""
    return sample_uniforms(seed, stage, torch.arange(count)).argsort()
