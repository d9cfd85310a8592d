"""Keeping the guarantee when a classifier is fitted at one precision and served at another.

Logits of 16 bits lie on a *grid*, the numbers that their dtype can hold. A *step* is the distance
between neighbours on it, which at a logit of 80 is 0.5 in bfloat16. Scores on a grid tie and bunch,
so a threshold for one precision does not hold at another. There are three cases:

- The new outputs are at least as fine as those of the fit. They are rounded like the fit's.
- They are coarser. The top logit is moved within its step by a hash of the logits, which makes the
  gaps between the logits continuous again.
- They are coarser, and many samples round to the very same logits, as with two classes or few
  distinct inputs. No hash can tell those samples apart, so sets are made larger instead.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.tensors import ArrayLike, at_least_float32, is_readable, is_tracing, to_device_async
from .logits import MASK_GAP, is_sigmoid

#: The significant bits of each 16-bit type, with the coarser first.
_BITS = {torch.bfloat16: 8, torch.float16: 11}
#: The significant bits of float32, which stand for any output that was not rounded to 16 bits.
FULL_BITS = 24
#: A fit judges its precision by this many samples.
_PROBED_SAMPLES = 1024
#: A probe or a hash reads this many classes.
_PROBED_CLASSES = 16
#: The *tie chance* is the chance that two samples round to the very same logits. Where it is above
#: this, a hash cannot spread the samples.
_RARE_TIES = 2e-4
#: Draws that are taken from the hash are lowered by this multiple of the tie chance. That covers
#: their error in simulations.
_DRAW_TOLERANCE = 8.0
#: Sizes outside this range count as zero or as infinite.
_TINY = 1e-30
_HUGE = 1e30
#: An irrational for each probed class. Their multiples spread evenly and independently, modulo 1.
_TURNS = [
    (math.sqrt(5) - 1) / 2,
    *(math.sqrt(prime) % 1 for prime in (2, 3, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)),
]

#: Gives a rule's result for an output and its draws.
Predictor = Callable[[Tensor, ArrayLike | None], Tensor]


class Precision(NamedTuple):
    """What a fit has seen of the precision of its outputs."""

    #: The significant bits of the outputs.
    bits: int
    #: The tie chance in each 16-bit type, under its bits as text: ``{"8": 1e-3, "11": 0.0}``.
    tie_chances: Mapping[str, float]

    @classmethod
    def saved_in(cls, fit_metadata: Mapping[str, Any]) -> "Precision | None":
        """Read the precision from a fit's metadata.

        The result is None if the fit has not recorded one, as in earlier releases. Such a fit takes
        outputs as they come.
        """
        saved = fit_metadata.get("output_precision")
        if saved is None:
            return None
        bits, tie_chances = saved
        return cls(bits, tie_chances)

    @classmethod
    def from_probes(cls, probes: Tensor) -> "Precision":
        """Summarise what :func:`probe_precision` gave for the calibration samples."""
        probes = probes.cpu()
        tie_chances = {}
        fitted_bits = FULL_BITS
        for bits, probe in zip(_BITS.values(), probes.unbind(dim=1), strict=True):
            on_grid, uses_last_bits, hashes = probe.unbind(dim=1)
            tie_chances[str(bits)] = _tie_chance(hashes)
            if on_grid.all() and uses_last_bits.any():
                fitted_bits = min(fitted_bits, bits)
        return cls(fitted_bits, tie_chances)

    def as_metadata(self) -> dict[str, Any]:
        """Give the entry that :meth:`saved_in` reads."""
        return {"output_precision": [self.bits, dict(self.tie_chances)]}

    def rounded(self, output: Tensor) -> Tensor:
        """Round an output as those of the fit were, unless it is as coarse already."""
        if self.bits >= _BITS.get(output.dtype, FULL_BITS) or not output.is_floating_point():
            return output
        return _rounded(output, self.bits)

    def is_full_like(self, output: Tensor) -> bool:
        """Tell whether neither the fit's outputs nor this one were rounded to 16 bits."""
        return self.bits == FULL_BITS and _significant_bits(output) == FULL_BITS

    def is_finer_than(self, output: Tensor) -> bool:
        """Tell whether an output was rounded to fewer bits than those of the fit."""
        return _significant_bits(output) < self.bits

    def rounding_error(self, output: Tensor) -> float:
        """Give the relative rounding error of an output's dtype, or 0 if the fit was no finer."""
        bits = _BITS.get(output.dtype, FULL_BITS)
        if bits < self.bits:
            return 2.0**-bits
        return 0.0

    def predict(
        self,
        predictor: Predictor,
        output: Tensor,
        u: ArrayLike | None,
        *,
        multilabel: bool,
        own_draws: bool,
        widest: Callable[[Tensor, Tensor], Tensor] = torch.logical_or,
    ) -> Tensor:
        """Give the sets for an output of any precision, by the three cases at the top of this file.

        Args:
            predictor: Gives the sets for outputs like those of the fit.
            output: The new logits or probabilities.
            u: The caller's draws, if any.
            multilabel: Whether each logit stands alone.
            own_draws: Whether the score would take its draws from the output.
            widest: Joins two results of ``predictor`` into one that holds both.
        """
        bits = _significant_bits(output)
        if bits >= self.bits:
            return predictor(self.rounded(output), u)

        values = at_least_float32(output.detach())
        hashes = _hashes(values, bits)
        tie_chance = self.tie_chances[str(bits)]
        if tie_chance < _RARE_TIES:  # move the top logit by up to half a step either way
            shares = (2 * hashes - 1).to(values.dtype)
            half_step = _step_of_top(values, values, bits, multilabel) / 2
            return predictor(values + shares * half_step, u)

        # Ties are common, so take the widest sets that the logits before rounding may have had.
        if own_draws and u is None:
            u = (hashes.flatten() - _DRAW_TOLERANCE * tie_chance).clamp(min=0)
        # The gap between two logits is off by the rounding of both. A negative logit may be larger
        # in size than the top one, and so have the larger step.
        sizes = _without_masks(values).abs()
        if not is_sigmoid(values, multilabel):
            sizes = sizes.amax(dim=1, keepdim=True)
        step = _step_of_top(values, sizes, bits, multilabel)
        return widest(predictor(values + step, u), predictor(values - step, u))


def probe_precision(output: Tensor, index: Tensor) -> Tensor | None:
    """Probe the samples of a batch whose ``index`` in the calibration set is among the lowest.

    The result is None if the batch has no such sample, and otherwise ``(samples, 2, 3)``.
    For each of the two 16-bit types it holds:

    - whether the sample's values lie on that type's grid;
    - whether they use its last bits, so that they do not lie there by chance;
    - a hash of the values once they are rounded to it, or NaN for a sample of many positions.
    """
    probed = (index < _PROBED_SAMPLES).nonzero()[:, 0]
    if len(probed) == 0:
        return None
    is_dense = output.ndim > 2
    while output.ndim > 2:
        output = output[..., 0]
    if output.ndim == 1:
        output = output[:, None]
    values = output[:, :_PROBED_CLASSES][to_device_async(probed, output.device)].double()
    probes = []
    for dtype, bits in _BITS.items():
        steps = _in_steps(values, bits)
        on_grid = (steps == steps.round()).all(dim=1)
        uses_last_bits = _uses_last_bits(steps).any(dim=1) | (output.dtype == dtype)
        hashes = _hashes(_rounded(values, bits), bits)[:, 0]
        if is_dense:  # the many positions of a sample make up for their ties
            hashes = torch.full_like(hashes, math.nan)
        probes.append(torch.stack([on_grid.double(), uses_last_bits.double(), hashes], dim=1))
    return torch.stack(probes, dim=1)


def _tie_chance(hashes: Tensor) -> float:
    """Estimate the chance that two different samples have the same hash."""
    _, counts = hashes[~hashes.isnan()].unique(return_counts=True)
    n_tied_pairs = int((counts * (counts - 1)).sum())
    n_pairs = len(hashes) * (len(hashes) - 1)
    return n_tied_pairs / max(1, n_pairs)


def _significant_bits(output: Tensor) -> int:
    """Tell the precision of an output, also where it was widened to float32 after its rounding."""
    if output.dtype in _BITS:
        return _BITS[output.dtype]
    if output.is_cuda and torch.is_autocast_enabled("cuda"):  # a look at the values would wait
        return _BITS.get(torch.get_autocast_dtype("cuda"), FULL_BITS)
    if not (is_readable(output) and output.is_floating_point() and output.numel()):
        return FULL_BITS
    for corner in (0, -1):  # the very first or last number nearly always rules out 16 bits
        if not may_have_16_bits(output[(corner,) * output.ndim].item()):
            return FULL_BITS
    return _bits_of_grid(output.detach())


def may_have_16_bits(value: float) -> bool:
    """Tell cheaply whether a number may come from an output that was rounded to 16 bits."""
    mantissa, _ = math.frexp(value)
    finer_bits = mantissa * 2**11 % 1  # what float16's 11 bits cannot hold
    return not finer_bits > 0  # true also for NaN and infinity, which any dtype can hold


def _bits_of_grid(values: Tensor) -> int:
    """Give the bits of the coarsest 16-bit grid that the first values lie on.

    The result is ``FULL_BITS`` if they lie on neither grid, or only because they are round numbers.
    """
    if values.ndim == 1:
        values = values[:, None]
    first_positions = [slice(2)] * (values.ndim - 2)
    probed = values[(slice(_PROBED_SAMPLES), slice(_PROBED_CLASSES), *first_positions)]
    for bits in _BITS.values():
        steps = _in_steps(probed.double(), bits)
        if (steps == steps.round()).all():
            if _uses_last_bits(steps).any():
                return bits
            return FULL_BITS
    return FULL_BITS


def _uses_last_bits(steps: Tensor) -> Tensor:
    """Mark the values, counted in steps of a grid, that need one of its last two bits.

    Round numbers, such as 2.5, do not. They lie on the grid without ever having had 16 bits.
    """
    return steps % 4 != 0


def _in_steps(values: Tensor, bits: int) -> Tensor:
    """Divide each value by the grid's step there, which gives whole numbers on the grid."""
    ordinary = _without_masks(values)
    ordinary = ordinary.where(ordinary.abs() > _TINY, 0)
    return ordinary / _grid_step(ordinary, bits)


def _without_masks(values: Tensor) -> Tensor:
    """Put 0 in place of NaN and of masks, such as -1e4 or -inf."""
    return values.where(values.abs() < MASK_GAP, 0)


def _grid_step(values: Tensor, bits: int) -> Tensor:
    """Give the distance between neighbouring numbers of so many bits, at each value."""
    sizes = values.abs().clamp(_TINY, _HUGE)
    # Without the factor, log2 of a power of two might come out just below the whole number.
    exponents = (sizes * 1.0001).log2().floor()
    step: Tensor = torch.pow(2.0, exponents + (1 - bits))
    return step


def _rounded(values: Tensor, bits: int) -> Tensor:
    """Round to so many significant bits, and keep float32's range."""
    values = at_least_float32(values)
    if bits == _BITS[torch.bfloat16] and not is_tracing():  # a compiler would drop the two casts
        return values.bfloat16().to(values.dtype)
    step = _grid_step(values, bits)
    return ((values / step).round() * step).where(values.abs() < _HUGE, values)


def _hashes(values: Tensor, bits: int) -> Tensor:
    """Hash the logits at each position to a number in [0, 1), on a class axis of size 1.

    Neighbours on the grid get numbers that lie far apart, so that they cover [0, 1) evenly.
    ``(N,)`` values give ``(N,)`` hashes.
    """
    if values.ndim == 1:
        return _hashes(values[:, None], bits)[:, 0]
    probed = values[:, :_PROBED_CLASSES].double()
    steps = _in_steps(probed, bits)
    exponents = _grid_step(probed, bits).log2().round().where(steps != 0, 0)
    # This numbers the points of the grid, so that no two of them get the same whole number.
    grid_points = steps.round() + exponents * 2 ** (bits + 2)
    turns = torch.tensor(_TURNS, dtype=torch.float64, device="cpu")[: probed.shape[1]]
    turns = to_device_async(turns, probed.device).reshape(-1, *[1] * (probed.ndim - 2))
    total = (grid_points * turns).sum(dim=1, keepdim=True)
    hashes: Tensor = total - total.floor()
    return hashes


def _step_of_top(values: Tensor, sizes: Tensor, bits: int, multilabel: bool) -> Tensor:
    """Give the grid's step at ``sizes`` for the top logits, and 0 for the other classes.

    Under a sigmoid each logit stands alone, so each gets its step.
    """
    step = _grid_step(_without_masks(sizes), bits)
    if is_sigmoid(values, multilabel):
        return step.where(values != 0, 0)  # a probability of 0 stays so
    return step.where(values == values.amax(dim=1, keepdim=True), 0)
