"""Isotonic regression of 0/1 outcomes on scores, on top of SciPy's pool-adjacent-violators."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .arrays import argsort_floats

Floats: TypeAlias = NDArray[np.float64]


#: Scores that lie more than this many tolerances apart belong to different clusters.
_CLUSTER_DISTANCE = 8
#: A cluster with less weight than this may be narrow by chance, and so is not taken for a tie.
_LEAST_TIED_WEIGHT = 4


class Tally(NamedTuple):
    """The distinct scores in ascending order, with the weights of samples and positives at each."""

    scores: Floats
    weights: Floats
    positives: Floats


def tally(scores: Floats, outcomes: Floats, weights: Floats | None = None) -> Tally:
    """Sort ``(N,)`` scores with their 0/1 outcomes, and merge the samples of equal score."""
    order = argsort_floats(scores)
    ordered = scores[order].astype(np.float64, copy=False)
    weights = np.ones(len(scores)) if weights is None else weights[order]
    positives = weights * outcomes[order]
    is_new_score = np.r_[True, ordered[1:] != ordered[:-1]]
    if is_new_score.all():
        return Tally(ordered, weights, positives)
    score_index = np.cumsum(is_new_score) - 1
    return Tally(
        scores=ordered[is_new_score],
        weights=np.bincount(score_index, weights).astype(np.float64),
        positives=np.bincount(score_index, positives).astype(np.float64),
    )


def merge_ties(counts: Tally, tolerance: float) -> tuple[Tally, Floats]:
    """Merge each cluster of scores that are one much-repeated score but for rounding.

    Such a cluster, a *tie*, is no wider than ``tolerance`` and stands well apart from the scores
    around it, which close scores of continuous data do not. Give the new tally, and the lowest
    score of each tie.
    """
    scores, weights, positives = counts
    firsts = np.flatnonzero(np.r_[True, np.diff(scores) > _CLUSTER_DISTANCE * tolerance])
    lasts = np.r_[firsts[1:], len(scores)] - 1
    is_narrow = scores[lasts] - scores[firsts] <= tolerance
    is_tie = is_narrow & (np.add.reduceat(weights, firsts) >= _LEAST_TIED_WEIGHT)
    if not is_tie.any():
        return counts, scores[:0]
    # A tie keeps only its first score, and any other cluster keeps all of them.
    is_kept = np.repeat(~is_tie, lasts - firsts + 1)
    is_kept[firsts] = True
    kept = np.flatnonzero(is_kept)
    merged = Tally(scores[kept], np.add.reduceat(weights, kept), np.add.reduceat(positives, kept))
    return merged, scores[firsts[is_tie]]


def isotonic_blocks(weights: Floats, positives: Floats) -> tuple[NDArray[np.intp], Floats, Floats]:
    """Fit the best non-decreasing rate of positives to the columns of a :class:`Tally`.

    The rate is constant within *blocks* of consecutive scores. Give each block's first index in the
    tally, its weight and its rate.
    """
    from scipy.optimize import isotonic_regression

    result = isotonic_regression(positives / weights, weights=weights)
    starts = result.blocks[:-1]
    return starts, result.weights, np.clip(result.x[starts], 0, 1)
