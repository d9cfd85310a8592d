"""Room for ties: another batch size or runtime rounds a network's outputs differently.

The error follows the size of the numbers within the network, and is a few float32 epsilons of the
largest. The room is several times that, and far too little to widen regions on continuous data.
"""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

# A single row is fastest in plain numbers. NumPy's arrays pass too, as the faster for few rows.
_Size = TypeVar("_Size", Tensor, float)

#: Relative room for the rounding of a score's own arithmetic.
SCORE_TOLERANCE = 1e-5

_EPSILONS = 16
_GAP_ERROR = 2 * _EPSILONS * torch.finfo(torch.float32).eps
_DEEPEST = 100.0  # a logit further below the top is a mask, not a sign of large numbers
_OFFSET_ROOM, _TINY, _MOST_ROOM = 1e-3, 0.1, 0.1


def relative_error(dtype: torch.dtype) -> float:
    """How far an output may move, as a share of its size. Half precision counts as float32."""
    if not dtype.is_floating_point:
        return 0.0
    return _EPSILONS * torch.finfo(dtype if dtype == torch.float64 else torch.float32).eps


def _at_most(size: _Size, most: Any) -> _Size:
    if isinstance(size, float):
        return most if most < size else size
    return np.minimum(size, most) if isinstance(size, np.ndarray) else size.clamp(max=most)


def logit_size(top: _Size, bottom: _Size) -> _Size:
    """The size of a row's logits, from its largest and its smallest."""
    return abs(top) + _at_most(top - bottom, _DEEPEST)


def free_logit_size(logits: Tensor) -> Tensor:
    """``(M, 1)``: the same for ``(M, K)`` logits that stand alone, any of which may be infinite."""
    return logits.abs().amax(dim=1, keepdim=True).clamp(max=_DEEPEST).double()


def gap_error(size: _Size) -> _Size:
    """How far the gap between two logits of this size may move."""
    return _GAP_ERROR * size


def logit_tolerance(size: _Size) -> _Size:
    """:func:`gap_error`, and as much as logits near 30 need, for all but tiny logits.

    A softmax or a calibrator takes the offset from logits, and leaves its rounding in them.
    """
    return gap_error(size) + _OFFSET_ROOM * _at_most(size, _TINY)


def score_tolerance(size: _Size, randomized: bool) -> _Size:
    """The relative room for probabilities. Randomised scores seldom tie, and get little."""
    return _at_most(SCORE_TOLERANCE + logit_tolerance(size), 1e-3 if randomized else _MOST_ROOM)


def finite_size(values: Tensor) -> Tensor:
    """What their rounding follows: the absolute value, or 0 for an infinite one."""
    return values.abs().masked_fill(values.isinf(), 0)


def rounded_outwards(ends: Tensor, outwards: Tensor | int, dtype: torch.dtype) -> Tensor:
    """Float64 ends of intervals, moved so that a cast to ``dtype`` takes nothing from them."""
    return ends + outwards * torch.finfo(dtype).eps * finite_size(ends)


def with_tolerance(scores: Tensor, tolerance: Tensor | float = SCORE_TOLERANCE) -> Tensor:
    """Scores lowered by a share ``tolerance``; above 1, where they are log-odds, by that amount."""
    size = finite_size(scores)
    return scores - torch.minimum(tolerance * size, tolerance + SCORE_TOLERANCE * size)


def highest_with_tolerance(threshold: _Size, tolerance: _Size) -> _Size:
    """The highest positive score that :func:`with_tolerance` takes to ``threshold`` or below."""
    absolute = (threshold + tolerance) / (1 - SCORE_TOLERANCE)
    return _at_most(threshold / (1 - tolerance), absolute)


def highest_in_row(threshold: float, top: float, bottom: float) -> float:
    """:func:`highest_with_tolerance` for one row of logits and a score without draws."""
    size = abs(top) + (top - bottom if top - bottom < _DEEPEST else _DEEPEST)
    tolerance = (
        SCORE_TOLERANCE + _GAP_ERROR * size + _OFFSET_ROOM * (size if size < _TINY else _TINY)
    )
    tolerance = tolerance if tolerance < _MOST_ROOM else _MOST_ROOM
    relative, absolute = (
        threshold / (1 - tolerance),
        (threshold + tolerance) / (1 - SCORE_TOLERANCE),
    )
    return absolute if absolute < relative else relative


def typical_size(sizes: Tensor) -> Tensor:
    """Along the rows, a size that only a few outliers pass.

    An output near zero is a difference of numbers as large as the others, and has their error.
    """
    return sizes.sort(dim=0).values[(len(sizes) - 1) * 99 // 100]
