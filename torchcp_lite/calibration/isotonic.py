"""Isotonic calibration.

Each *column* is one binary problem, as ``one_vs_rest.py`` explains. Its isotonic fit is a staircase
whose *steps* each have one *rate* of positives. It is stored as straight lines between *knots*. A
*score* here is the log-odds of a sample, and a ``Tally`` counts the samples at each distinct score.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._math.arrays import search_sorted
from .._math.isotonic import Floats, Tally, isotonic_blocks
from .one_vs_rest import A_HANDFUL, Columns, StepFit, padded_rows

_MOST_LOG_ODDS = 15.0  # in float32, the sigmoid of this is still below 1
_LEAST_RATE = 1e-15  # with strict=False, a step has this rate in place of 0
_OUTER_SLOPE = 0.05  # keeps the ranking beyond the fitted range


class IsotonicCalibration(StepFit):
    """Isotonic regression: the increasing function from logit to probability that fits best.

    It corrects any shape of miscalibration, given a thousand samples or more. With more than two
    classes, each is fitted against the rest. Classes with under 150 positives (50 with
    ``strict=False``) share one function, unless that is significantly biased for them.

    Args:
        strict: Isotonic regression gives a step function. If True, the steps are joined by straight
            lines in log-odds, and kept away from probabilities of 0 and 1. A binary model then
            keeps its ranking of the samples. False gives the plain steps, like scikit-learn's
            ``IsotonicRegression(out_of_bounds="clip")`` on the log-odds, except that 0 becomes
            1e-15.
        multilabel: True for independent yes-or-no labels, with a sigmoid for each logit.
        ignore_index: A target value to leave out of the fit.

    References:
        Zadrozny and Elkan (2002). Transforming Classifier Scores into Accurate Multiclass
        Probability Estimates.
    """

    #: ``(C, W)``: for each of C columns, the log-odds at its knots. The last one repeats up to W.
    knots: Tensor
    #: ``(C, W)``: the map's values there: log-odds if ``strict``, and otherwise probabilities.
    levels: Tensor

    def __init__(
        self, strict: bool = True, *, multilabel: bool = False, ignore_index: int | None = None
    ) -> None:
        super().__init__(multilabel=multilabel, ignore_index=ignore_index)
        self.strict = bool(strict)

    @property
    def _positives_for_own_map(self) -> int:  # type: ignore[override]
        if self.strict:
            return 150
        return 50

    @property
    def _unchanged_from(self) -> float:  # type: ignore[override]
        if self.strict:
            return 0
        return A_HANDFUL

    def _learn_columns(self, groups: list[Columns]) -> None:
        all_knots = []
        all_levels = []
        for tally in self._tallies(groups):
            if self.strict:
                knots, levels = _step_centres(tally)
            else:
                knots, levels = _step_ends(tally)
            all_knots.append(knots)
            all_levels.append(levels)
        device = groups[0].odds.device
        self.store(knots=padded_rows(all_knots, device), levels=padded_rows(all_levels, device))

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        shape = (self._column_count(self._n_classes), self.knots.shape[-1])
        return {"knots": shape, "levels": shape}

    def _map_columns(self, odds: Tensor) -> Tensor:
        knots = self.knots.to(odds.device)
        by_column = self._snapped_to_ties(odds).T
        inside = torch.minimum(torch.maximum(by_column, knots[:, :1]), knots[:, -1:])
        level = _interpolate(inside, knots, self.levels.to(odds.device))
        if self.strict:
            beyond = (by_column - inside).clamp(-1e6, 1e6)
            return (level + _OUTER_SLOPE * beyond.sign() * beyond.abs().log1p()).T

        # Without strict, the levels are probabilities. Only older saved fits have any of exactly 0.
        shares_softmax = not self.multilabel and level.shape[0] > 1
        if shares_softmax:  # if all classes get 0, they are to be equally likely
            level = level.masked_fill(level.sum(dim=0, keepdim=True) == 0, 0.5)
        log_odds = (level.log() - (-level).log1p()).T
        if odds.dtype == torch.float64:
            return log_odds
        return log_odds.where(log_odds.isinf(), log_odds.clamp(max=_MOST_LOG_ODDS))


def _step_ends(tally: Tally) -> tuple[Floats, Floats]:
    """Give the scores at both ends of every step of the isotonic fit, and the probability there."""
    starts, _, rates = isotonic_blocks(tally.weights, tally.positives)
    ends = np.r_[starts[1:], len(tally.scores)] - 1
    knots = tally.scores[np.column_stack([starts, ends]).ravel()]
    return knots, rates.clip(_LEAST_RATE, 1 - _LEAST_RATE).repeat(2)


def _step_centres(tally: Tally) -> tuple[Floats, Floats]:
    """Give the score at the centre of every step of the isotonic fit, and the log-odds there."""
    starts, weights, rates = isotonic_blocks(tally.weights, tally.positives)
    # A step without positives gets half a positive, and one without negatives half a negative.
    # That may break the order of the rates, so a second fit merges such steps with neighbours.
    doubt = 0.5 * ((rates == 0) | (rates == 1))
    positives = weights * rates + doubt * (rates == 0)
    merged_starts, _, rates = isotonic_blocks(weights + doubt, positives)

    # A centre is the median, since one far-out logit would drag a mean to the edge of its step.
    weight_before_step = np.r_[0, np.cumsum(weights)[:-1]]
    weight_to_centre = (
        weight_before_step[merged_starts] + np.add.reduceat(weights, merged_starts) / 2
    )
    first = starts[merged_starts]
    last = np.r_[first[1:], len(tally.scores)] - 1
    medians = np.searchsorted(np.cumsum(tally.weights), weight_to_centre).clip(first, last)

    rates = rates.clip(1e-300, 1 - 1e-16)
    log_odds = np.log(rates) - np.log1p(-rates)
    return tally.scores[medians], np.clip(log_odds, -_MOST_LOG_ODDS, _MOST_LOG_ODDS)


def _interpolate(values: Tensor, knots: Tensor, levels: Tensor) -> Tensor:
    """Map ``(C, M)`` values along the straight lines between ``(C, W)`` knots that enclose them."""
    after = search_sorted(knots, values).clamp(1, knots.shape[1] - 1)
    left = knots.gather(1, after - 1)
    right = knots.gather(1, after)
    low = levels.gather(1, after - 1)
    high = levels.gather(1, after)
    share = (values - left) / (right - left).masked_fill(right == left, 1)
    return low + share * (high - low)
