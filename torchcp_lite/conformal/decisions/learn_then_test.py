"""Learn then Test: thresholds on a score whose rate of errors is certified by binomial tests.

Thresholds are tested in a fixed order, from the strictest on. For error and precision, a tenth of
the samples lays them out, and testing starts at four places with δ / 4 each; a test that passes
hands its share on. Recall and the false-positive rate are monotone, so one sequence has all of δ.

References:
    Learn then Test: Calibrating Predictive Algorithms to Achieve Risk Control
    https://arxiv.org/abs/2110.01052
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._math.rank import fewest_samples

Array = np.ndarray[Any, Any]

#: The share of rows that lays out the candidates, and so cannot test them.
PILOT_SHARE = 0.1
_STARTS = 4


class Certificate(NamedTuple):
    """A threshold, or None where none passed. Then ``advice`` says what would help."""

    threshold: float | None
    advice: str = ""


def last_certified(errors: Array, counts: Array, alpha: float, delta: float, starts: Array) -> int:
    """The last candidate shown to have an error rate of at most ``alpha``; −1 if none.

    Each has ``errors`` in ``counts`` independent trials. They are tested in order, and each of
    ``starts`` brings an equal part of δ. A test that passes hands its level to the next, and one
    that fails loses it (Wiens's fallback procedure). So the chance that any candidate passes
    falsely is at most δ, if the order and the starts owe nothing to the trials.
    """
    from scipy.special import bdtr

    p_values = bdtr(errors, counts, alpha)
    fresh = np.bincount(starts, minlength=len(counts)) * delta / len(starts)
    level, last = 0.0, -1
    for place, (p_value, more) in enumerate(zip(p_values.tolist(), fresh.tolist(), strict=True)):
        level += more
        level, last = (level, place) if level and p_value <= level else (0.0, last)
    return last


def certify_selection(
    scores: Array, wrong: Array, pilot: Array, alpha: float, delta: float, room: float
) -> Certificate:
    """The lowest certified t with P(wrong | score ≥ t) ≤ α. That rate may rise and fall with t.

    ``pilot`` marks the rows that lay out the candidates; ties within ``room`` stay together.
    """
    tested, wrong_tested = scores[~pilot], np.sort(scores[~pilot & wrong])
    laid_out = np.sort(scores[pilot])[::-1]
    # Percentiles, and finer steps among the highest scores, where a rare class lies.
    size = max(1, len(laid_out))
    ranks = np.r_[np.linspace(0, size, 101)[1:], np.geomspace(1, size, 30)].round().astype(int)
    values = np.unique(laid_out[np.unique(ranks.clip(1, size))[: len(laid_out)] - 1])[::-1]
    candidates: Array = np.r_[values - room, -math.inf]

    # Starts are spread between too few rows to pass and too many to be right.
    reach = np.r_[np.searchsorted(-laid_out, -values, side="right") / size, 1] * len(tested)
    fewest = fewest_samples(alpha, delta / _STARTS)
    right = (np.count_nonzero(~wrong[pilot]) + 1) / size * len(tested)
    wanted = np.geomspace(1.25 * fewest, max(1.25 * fewest, 0.6 * right), _STARTS)
    starts = np.searchsorted(reach, wanted).clip(max=len(candidates) - 1)

    counts: Array = len(tested) - np.searchsorted(np.sort(tested), candidates)
    errors: Array = len(wrong_tested) - np.searchsorted(wrong_tested, candidates)
    last = last_certified(errors, counts, alpha, delta, starts)
    if last >= 0:
        return Certificate(float(candidates[last]))
    return Certificate(None, _advice(errors[starts[0] :], counts[starts[0] :], alpha, fewest))


def _advice(errors: Array, counts: Array, alpha: float, fewest: int) -> str:
    if counts[-1] < 1.25 * fewest:
        return f"Give more calibration samples: about {fewest} of them must pass without an error"
    best = int(np.argmin(np.where(counts > 0, errors / counts.clip(min=1), 1)))
    seen = f"At best, {errors[best]} of the {counts[best]} highest scores were errors"
    if errors[best] < alpha * counts[best]:
        return (
            f"{seen}, too near the limit to be sure. Give more calibration samples, or ask for less"
        )
    return f"{seen}, so more samples are unlikely to help. Ask for less, or improve the model"


def certify_tail(scores: Array, alpha: float, delta: float) -> Certificate:
    """The lowest certified t with P(score > t) ≤ α.

    That rate only falls as t rises, so the candidates are all numbers, from the highest down. No
    row lays them out, and their counts of errors change only at the scores.
    """
    ordered, rows = np.sort(scores)[::-1], len(scores)
    errors = np.arange(min(rows, int(alpha * rows) + 1 + math.isqrt(100 * rows)))
    last = -1
    if rows:
        last = last_certified(errors, np.full(len(errors), rows), alpha, delta, np.zeros(1, int))
    if last >= 0:
        return Certificate(float(ordered[last]))
    return Certificate(
        None, f"That takes {fewest_samples(alpha, delta)} such samples, and there are {rows}"
    )
