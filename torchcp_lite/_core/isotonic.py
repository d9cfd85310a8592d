"""Isotonic regression of 0/1 outcomes on scores, on top of SciPy's pool-adjacent-violators."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]


class Tally(NamedTuple):
    """The distinct scores in ascending order, with the weight of rows and of positives at each."""

    scores: Floats
    weights: Floats
    positives: Floats


def tally(scores: Floats, outcomes: Floats, weights: Floats | None = None) -> Tally:
    """Sort, and merge rows of equal score."""
    order = np.argsort(scores)
    ordered = scores[order].astype(np.float64, copy=False)
    mass = np.ones(len(scores)) if weights is None else weights[order]
    positives = mass * outcomes[order]
    is_new = np.r_[True, ordered[1:] != ordered[:-1]]
    if is_new.all():
        return Tally(ordered, mass, positives)
    bucket = np.cumsum(is_new) - 1
    sums = (np.bincount(bucket, column).astype(np.float64) for column in (mass, positives))
    return Tally(ordered[is_new], *sums)


def pool(weights: Floats, positives: Floats) -> tuple[NDArray[np.intp], Floats, Floats]:
    """The blocks of the best non-decreasing fit: their first indices, weights and rates."""
    from scipy.optimize import isotonic_regression

    result = isotonic_regression(positives / weights, weights=weights)
    starts = result.blocks[:-1]
    return starts, result.weights, np.clip(result.x[starts], 0, 1)
