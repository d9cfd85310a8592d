"""Isotonic regression of 0/1 outcomes on scores, on top of SciPy's pool-adjacent-violators."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .arrays import argsort_floats

Floats: TypeAlias = NDArray[np.float64]


class Tally(NamedTuple):
    """The distinct scores in ascending order, with the weight of rows and of positives at each."""

    scores: Floats
    weights: Floats
    positives: Floats


def tally(scores: Floats, outcomes: Floats, weights: Floats | None = None) -> Tally:
    """Sort, and merge rows of equal score."""
    order = argsort_floats(scores)
    ordered = scores[order].astype(np.float64, copy=False)
    mass = np.ones(len(scores)) if weights is None else weights[order]
    positives = mass * outcomes[order]
    is_new = np.r_[True, ordered[1:] != ordered[:-1]]
    if is_new.all():
        return Tally(ordered, mass, positives)
    bucket = np.cumsum(is_new) - 1
    sums = (np.bincount(bucket, column).astype(np.float64) for column in (mass, positives))
    return Tally(ordered[is_new], *sums)


def merge_ties(column: Tally, room: float) -> tuple[Tally, Floats]:
    """Merge what is one much-repeated score but for rounding, and list those scores.

    Such a cluster is no wider than ``room`` and stands well apart, which continuous data's do not.
    """
    scores, weights, positives = column
    first = np.flatnonzero(np.r_[True, np.diff(scores) > 8 * room])
    last = np.r_[first[1:], len(scores)] - 1
    tied = (scores[last] - scores[first] <= room) & (np.add.reduceat(weights, first) >= 4)
    if not tied.any():
        return column, scores[:0]
    starts = np.repeat(~tied, last - first + 1)
    starts[first] = True
    kept = np.flatnonzero(starts)
    sums = (np.add.reduceat(values, kept) for values in (weights, positives))
    return Tally(scores[kept], *sums), scores[first[tied]]


def pool(weights: Floats, positives: Floats) -> tuple[NDArray[np.intp], Floats, Floats]:
    """The blocks of the best non-decreasing fit: their first indices, weights and rates."""
    from scipy.optimize import isotonic_regression

    result = isotonic_regression(positives / weights, weights=weights)
    starts = result.blocks[:-1]
    return starts, result.weights, np.clip(result.x[starts], 0, 1)
