"""The tolerance that keeps a tie inside a region, however its two sides were rounded.

A *tie* is a new sample's score that would equal the threshold, were it not for rounding. Another
batch size or inference engine rounds a model's outputs differently. That error follows the *size*,
or magnitude, of the numbers within the model, and is a few float32 epsilons of the largest. The
tolerance is several times that error, and far too little to widen regions on continuous data.
"""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

# These functions take plain floats, which are fastest for a single sample, as well as tensors.
# NumPy arrays work too, and are faster than tensors for a few samples.
_Size = TypeVar("_Size", Tensor, float)

#: The relative tolerance for the rounding of a score's own arithmetic.
SCORE_TOLERANCE = 1e-5

#: By how many epsilons of its size an output may move.
_EPSILONS = 16
#: By what share of their size the gap between two float32 logits may move, if both move that far.
_GAP_ERROR = 2 * _EPSILONS * torch.finfo(torch.float32).eps
#: A logit further below the top than this is a mask, and no sign of large numbers.
_DEEPEST_GAP = 100.0
#: Logits get this share of their size as further tolerance, where the size counts only up to
#: ``_TINY_SIZE``. :func:`logit_tolerance` says why.
_OFFSET_ERROR = 1e-3
_TINY_SIZE = 0.1
#: The limits on a score's relative tolerance. Randomised scores seldom tie, and so get little.
_MOST_TOLERANCE = 0.1
_MOST_RANDOMIZED_TOLERANCE = 1e-3


# The size of the numbers, which their rounding follows


def logit_size(top: _Size, bottom: _Size) -> _Size:
    """Give the size of a sample's logits under a softmax, from the largest and the smallest."""
    return abs(top) + _at_most(top - bottom, _DEEPEST_GAP)


def sigmoid_logit_size(logits: Tensor) -> Tensor:
    """Give the ``(M, 1)`` size of ``(M, K)`` logits that each stand alone, and may be infinite."""
    return logits.abs().amax(dim=1, keepdim=True).clamp(max=_DEEPEST_GAP).double()


def finite_size(values: Tensor) -> Tensor:
    """Give the absolute values, with 0 in place of infinite ones."""
    return values.abs().masked_fill(values.isinf(), 0)


def typical_size(sizes: Tensor) -> Tensor:
    """Give the 99th percentile of the samples' sizes, along the first axis.

    An output near zero is a difference of numbers as large as the other samples' outputs, and has
    their rounding error. So its own size would give it too little tolerance.
    """
    return sizes.sort(dim=0).values[(len(sizes) - 1) * 99 // 100]


# The tolerance for a size


def relative_error(dtype: torch.dtype) -> float:
    """Give the share of its size by which an output may move. Half precision counts as float32."""
    if not dtype.is_floating_point:
        return 0.0
    if dtype != torch.float64:
        dtype = torch.float32
    return _EPSILONS * torch.finfo(dtype).eps


def gap_error(size: _Size) -> _Size:
    """Give how far the gap between two logits of this size may move."""
    return _GAP_ERROR * size


def logit_tolerance(size: _Size) -> _Size:
    """Give the absolute tolerance for logits of this size.

    A softmax or a calibrator removes any offset that the logits share, but they keep the rounding
    error of their earlier size. So all but tiny logits get, beyond their own :func:`gap_error`,
    a further ``_OFFSET_ERROR * _TINY_SIZE``. That is about the ``gap_error`` of logits near 30.
    """
    return gap_error(size) + _OFFSET_ERROR * _at_most(size, _TINY_SIZE)


def score_tolerance(size: _Size, randomized: bool) -> _Size:
    """Give the relative tolerance for a score made of the probabilities of logits of this size."""
    most = _MOST_RANDOMIZED_TOLERANCE if randomized else _MOST_TOLERANCE
    return _at_most(SCORE_TOLERANCE + logit_tolerance(size), most)


# Applying a tolerance


def lowered_by_tolerance(scores: Tensor, tolerance: Tensor | float = SCORE_TOLERANCE) -> Tensor:
    """Lower scores by the share ``tolerance`` of their size, but by little more than ``tolerance``.

    Scores above 1 are logarithms, such as log-odds. The logits' error moves those by a fixed
    amount, and only the rounding of their own arithmetic, ``SCORE_TOLERANCE``, grows with them.
    """
    size = finite_size(scores)
    return scores - torch.minimum(tolerance * size, tolerance + SCORE_TOLERANCE * size)


def highest_with_tolerance(threshold: _Size, tolerance: _Size) -> _Size:
    """Give the highest positive score that :func:`lowered_by_tolerance` lowers to ``threshold``."""
    absolute = (threshold + tolerance) / (1 - SCORE_TOLERANCE)
    return _at_most(threshold / (1 - tolerance), absolute)


def highest_for_one_sample(threshold: float, top: float, bottom: float) -> float:
    """Give :func:`highest_with_tolerance` for one sample's logits, and a score without draws.

    This is ``highest_with_tolerance(threshold, score_tolerance(logit_size(top, bottom), False))``,
    written out without a call, not even of ``min``, for the speed of predicting a single sample.
    """
    depth = top - bottom
    if not depth < _DEEPEST_GAP:  # NaN too
        depth = _DEEPEST_GAP
    size = abs(top) + depth
    offset_size = size if size < _TINY_SIZE else _TINY_SIZE
    tolerance = SCORE_TOLERANCE + _GAP_ERROR * size + _OFFSET_ERROR * offset_size
    if not tolerance < _MOST_TOLERANCE:
        tolerance = _MOST_TOLERANCE
    relative = threshold / (1 - tolerance)
    absolute = (threshold + tolerance) / (1 - SCORE_TOLERANCE)
    if absolute < relative:
        return absolute
    return relative


def rounded_outwards(ends: Tensor, outwards: Tensor | int, dtype: torch.dtype) -> Tensor:
    """Move the float64 ends of intervals so that a cast to ``dtype`` cannot narrow them.

    ``outwards`` is -1 for a lower end and 1 for an upper one.
    """
    return ends + outwards * torch.finfo(dtype).eps * finite_size(ends)


def _at_most(size: _Size, most: Any) -> _Size:
    """Take the minimum, of floats, arrays or tensors."""
    if isinstance(size, float):
        if most < size:
            return most  # type: ignore[no-any-return]
        return size
    if isinstance(size, np.ndarray):
        return np.minimum(size, most)
    return size.clamp(max=most)
