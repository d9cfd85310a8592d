"""Uniform numbers that need no global generator: the draws of randomised scores, and shuffles.

There are two kinds:

- A draw from the output is a fixed function of the logits, so that the same input always gets the
  same set.
- A seeded draw follows from a seed, a stage and the sample's index, so that batch sizes and
  processes do not change it. The stage is a word such as "split", which keeps the draws for
  different purposes independent.

A *gap* is the difference between two logits of one sample. Where a draw must not change with their
rounding, the gap is first cut into *steps*, which are numbered intervals, and only its step
counts.

Saved thresholds hold only for the draws that they were fitted with, so no constant here may change.
"""

import functools
import math
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch.tensors import at_least_float32, to_device_async
from .arrays import chunk_slices, top_two
from .ties import gap_error

# Draws lie on a circle, since they are taken modulo 1. Each step of a gap, and each unit of a
# label, turns a draw by one of these. The multiples of such irrationals spread evenly.
_GAP_TURN = (math.sqrt(5) - 1) / 2
_LABEL_TURN = math.sqrt(2) - 1

#: A draw from the output sweeps [0, 1] this often in one unit of the gap between two logits.
_SWEEPS = 48.0
#: Past a gap of this size the draw sweeps more slowly, since rounding grows with the gap.
_BEND = 4.0
#: Wider gaps are cut to this one, about 729, which stands for a probability of 1. The 1000.5 makes
#: its draw 0.
_WIDEST_GAP = _BEND * math.expm1(1000.5 / (_SWEEPS * _BEND))
#: The size that logits may have had before a softmax or a calibrator took away their offset.
_HIDDEN_SIZE = 20.0

#: The steps in each unit of gap, for :func:`coarse_draws`.
_COARSE_STEPS = 256
#: :func:`uniforms_by_label_and_output` has this many steps in each unit of gap.
_GAP_STEPS = 16
#: Past a gap of about this size, those steps grow with the gap.
_EVEN_STEPS_END = 16
#: Keeps round gaps, such as 0, off the edge of a step.
_STEP_OFFSET = 0.3
#: A logit of this size is a mask. It counts as 0, or it would hide the other logit of a gap.
_MASK_SIZE = 1e8
#: This many samples are shifted at a time, so that the temporaries stay in the CPU's cache.
_SAMPLES_IN_CACHE = 1 << 15


# Draws from the output


def draw_from_gap(top: Any, second: Any) -> tuple[Any, Any]:
    """Give the draw of an output with these two largest logits, and how far rounding may move it.

    Any fixed function of the output keeps the guarantee exact, if calibration and prediction both
    use it. This one is a fast triangle wave of the gap, so it is as good as uniform on continuous
    outputs and has no jump for rounding to cross. The logits are floats, or float64 tensors.
    """
    gap: Any
    if isinstance(top, float):
        gap = min(top - second, _WIDEST_GAP)
        stretch = 1 + gap / _BEND
        turns = math.log(stretch) * (_SWEEPS * _BEND / 2) + 0.25
        phase = turns - math.floor(turns)
    else:
        gap = (top - second).clamp(max=_WIDEST_GAP)
        stretch = 1 + gap / _BEND
        turns = stretch.log() * (_SWEEPS * _BEND / 2) + 0.25
        phase = turns - turns.floor()
    draw = abs(2 * phase - 1)  # one turn sweeps [0, 1] twice, down and up
    # The draw moves by _SWEEPS / stretch for each unit of gap. The gap is allowed half of its
    # gap_error here, which is as much as one of its two logits may move.
    tolerance = gap_error(abs(top) + gap + _HIDDEN_SIZE) * (_SWEEPS / 2) / stretch
    return draw, tolerance


def output_draws(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Give the draws of ``(M, K)`` logits and their tolerances, as two ``(M, 1)`` columns."""
    top, second = top_two(logits)
    return draw_from_gap(top.double(), second.double())


def coarse_draws(output: Tensor) -> Tensor:
    """Give ``(N,)`` draws that follow from any output, and that rounding seldom changes at all.

    They are constant within each step of the gap between the two largest values at a sample's first
    position. Where a sample has only one value there, the gap is its absolute value.
    """
    if output.ndim > 2:
        output = output.flatten(2)[..., 0]
    values = at_least_float32(output)
    if values.ndim == 1:
        values = values[:, None]
    if values.shape[1] > 1:
        top, second = top_two(values)
    else:
        top = values.abs()
        second = torch.zeros_like(values)
    gap = (top - second).double().nan_to_num(nan=0).clamp(max=_WIDEST_GAP)
    step = (gap * _COARSE_STEPS + _STEP_OFFSET).floor()
    turns = step[:, 0] * step.new_full((1,), _GAP_TURN)  # ONNX would round a bare number
    return turns - turns.floor()


# Seeded draws


def sample_uniforms(seed: int, stage: str, index: Tensor) -> Tensor:
    """Give a float64 uniform in [0, 1) for each sample's ``index``, on the CPU."""
    return torch.from_numpy(keyed_uniforms(stage_start(seed, stage), index.cpu().numpy()))


@functools.lru_cache(maxsize=256)
def stage_start(seed: int, stage: str) -> np.uint64:
    """Give the state from which the generator of a seed and a stage starts."""
    sequence = np.random.SeedSequence([seed % 2**64, zlib.crc32(stage.encode())])
    return np.uint64(sequence.generate_state(1, np.uint64)[0])


def keyed_uniforms(start: Any, keys: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Give a uniform in [0, 1) for each integer key, which depends only on it and on ``start``.

    ``start`` is a :func:`stage_start`, or an array of those that broadcasts to the keys' shape.
    """
    # This is SplitMix64 (Steele, Lea and Flood, 2014), which can jump straight to its i-th output.
    bits = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits += start
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return (bits >> np.uint64(11)).view(np.int64) * 2.0**-53  # the 53 bits that a float64 holds


def stage_seed(seed: int, stage: str) -> int:
    """Give a seed for the global generators that is unlike any that a user would type."""
    return int(sample_uniforms(seed, stage, torch.zeros(1, dtype=torch.long)) * 2**53)


def seeded_permutation(count: int, seed: int, stage: str) -> Tensor:
    """Give a seeded permutation of ``range(count)``."""
    return sample_uniforms(seed, stage, torch.arange(count)).argsort()


# Seeded draws that also depend on the data


def uniforms_by_label(seed: int, stage: str, index: Tensor, labels: Tensor) -> Tensor:
    """Give :func:`sample_uniforms` shifted by the labels, on their device.

    The caller adds its own shift by the output, as :func:`uniforms_by_label_and_output` does.
    """
    uniforms = to_device_async(sample_uniforms(seed, stage, index), labels.device)
    return uniforms.add_(labels.flatten(), alpha=_LABEL_TURN).frac_()


def uniforms_by_label_and_output(
    seed: int,
    stage: str,
    index: Tensor,
    output: Tensor,
    target: Tensor,
    padding: float | None = None,
) -> Tensor:
    """Give :func:`sample_uniforms` shifted by each sample's label and output, on the CPU.

    Under one seed, draws by index alone are the same in every data set, and so give every user the
    same bias. The shift, modulo 1, leaves each draw uniform. It depends on the sum of the sample's
    labels, and on the gap between two logits at its middle position. That gap is cut into steps so
    wide that another batch size's rounding seldom moves it into the next step.

    ``padding`` is the label of the positions that do not count.
    """
    n_samples = len(index)
    labels = target.reshape(n_samples, target.shape[1:].numel()).long()
    n_positions = output.shape[2:].numel()
    logits = output.reshape(n_samples, output.shape[1:2].numel(), n_positions)
    if padding is None or labels.shape[1] != n_positions:
        logits = logits[..., n_positions // 2]
    else:  # the middle of the counted positions, since the amount of padding depends on the batch
        counted = labels != padding
        half = counted.sum(dim=1, keepdim=True) // 2
        middle = (counted.cumsum(dim=1) <= half).sum(dim=1)
        samples = torch.arange(n_samples, device=logits.device)
        # Where no position counts, ``middle`` lies past the end, and wraps round to the first.
        logits = logits[samples, :, middle % n_positions]
        labels = labels * counted
    labels = labels.sum(dim=1, keepdim=True)
    pieces = [
        _shifted_uniforms(seed, stage, index[chunk], logits[chunk], labels[chunk])
        for chunk in chunk_slices(max(1, n_samples), 1, _SAMPLES_IN_CACHE)
    ]
    return torch.cat(pieces)


def _shifted_uniforms(
    seed: int, stage: str, index: Tensor, logits: Tensor, labels: Tensor
) -> Tensor:
    """Shift the draws by ``(M, 1)`` labels, and by a gap within each sample's ``(M, K)`` logits.

    The gap is between the columns ``label`` and ``label + 1``. Both are taken modulo K, also since
    a label may be the sum over a sample's positions.
    """
    n_classes = logits.shape[1]
    columns = torch.cat([labels, labels + 1], dim=1) % n_classes
    pair = logits.gather(1, columns).cpu().double()
    label_logit, next_logit = pair.where(pair.abs() < _MASK_SIZE, 0).unbind(dim=1)
    labels = labels[:, 0].cpu().double()
    # A single logit is itself the gap from class 1 to class 0.
    gap = label_logit - next_logit if n_classes > 1 else label_logit.where(labels > 0, -label_logit)
    # NumPy's asinh is vectorised, and torch's is not.
    squeezed = torch.from_numpy(np.arcsinh(gap.detach().numpy() / _EVEN_STEPS_END))
    step = (_GAP_STEPS * _EVEN_STEPS_END * squeezed + _STEP_OFFSET).floor()
    shifted = sample_uniforms(seed, stage, index) + _GAP_TURN * step + _LABEL_TURN * labels
    return shifted - shifted.floor()
