"""Isotonic calibration."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._math.arrays import search_sorted
from .._math.isotonic import Floats, Tally, pool
from .one_vs_rest import A_HANDFUL, Columns, StepFit, padded_rows

_SUREST = 15.0  # log-odds whose float32 sigmoid is still short of 1
_OUTER_SLOPE = 0.05  # keeps the ranking beyond the fitted range


class IsotonicCalibration(StepFit):
    """Isotonic regression: the rising map from logit to probability that fits best.

    Zadrozny and Elkan (2002). It mends any shape of miscalibration, given a thousand samples or
    more. With more than two classes, each is fitted against the rest; those with under 150
    positives share one map (under 50 without ``strict``), unless they are clearly biased.

    Args:
        strict: Join the centres of the fitted steps by straight lines in log-odds, and add half a
            sample of doubt to a step at 0 or 1. The map then rises strictly, so a binary model
            keeps its ranking, and never reaches 0 or 1. ``False`` gives the plain steps, as
            scikit-learn's ``IsotonicRegression(out_of_bounds="clip")`` does on the log-odds, but
            for a probability of 1e-15 in place of 0.
        multilabel: Each logit is a label of its own.
        ignore_index: A target value to leave out of the fit.
    """

    knots: Tensor
    levels: Tensor

    def __init__(
        self, strict: bool = True, *, multilabel: bool = False, ignore_index: int | None = None
    ) -> None:
        super().__init__(multilabel=multilabel, ignore_index=ignore_index)
        self.strict = bool(strict)

    @property
    def _plenty(self) -> int:  # type: ignore[override]
        return 150 if self.strict else 50

    @property
    def _unchanged_from(self) -> float:  # type: ignore[override]
        return 0 if self.strict else A_HANDFUL

    def _learn_columns(self, parts: list[Columns]) -> None:
        fits = [(_centred if self.strict else _steps)(column) for column in self._tallies(parts)]
        knots, levels = (
            padded_rows(list(side), parts[0].odds.device) for side in zip(*fits, strict=True)
        )
        self.store(knots=knots, levels=levels)

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        shape = (self._column_count(self.fit_metadata["classes"]), self.knots.shape[-1])
        return {"knots": shape, "levels": shape}

    def _map_columns(self, odds: Tensor) -> Tensor:
        knots, levels = self.knots.to(odds.device), self.levels.to(odds.device)
        x = self._snapped(odds).T
        inside = torch.minimum(torch.maximum(x, knots[:, :1]), knots[:, -1:])
        after = search_sorted(knots, inside).clamp(1, knots.shape[1] - 1)
        left, right = knots.gather(1, after - 1), knots.gather(1, after)
        low, high = levels.gather(1, after - 1), levels.gather(1, after)
        share = (inside - left) / (right - left).masked_fill(right == left, 1)
        level = low + share * (high - low)
        if self.strict:
            beyond = (x - inside).clamp(-1e6, 1e6)
            return (level + _OUTER_SLOPE * beyond.sign() * beyond.abs().log1p()).T
        if not self.multilabel and level.shape[0] > 1:  # all zero: uniform, once renormalised
            level = level.masked_fill(level.sum(dim=0, keepdim=True) == 0, 0.5)
        found = (level.log() - (-level).log1p()).T
        if odds.dtype == torch.float64:
            return found
        return found.where(found.isinf(), found.clamp(max=_SUREST))


def _steps(column: Tally) -> tuple[Floats, Floats]:
    """Both ends of every step, and its probability."""
    starts, _, rates = pool(column.weights, column.positives)
    ends = np.r_[starts[1:], len(column.scores)] - 1
    return column.scores[np.column_stack([starts, ends]).ravel()], rates.clip(
        1e-15, 1 - 1e-15
    ).repeat(2)


def _centred(column: Tally) -> tuple[Floats, Floats]:
    """The centre of every step, and its log-odds."""
    starts, weights, rates = pool(column.weights, column.positives)
    # Medians, since one far-out logit would drag a mean to the edge of its step.
    running = np.cumsum(column.weights)
    before = np.r_[0, np.cumsum(weights)[:-1]]
    doubt = 0.5 * ((rates == 0) | (rates == 1))
    merged, _, rates = pool(weights + doubt, weights * rates + doubt * (rates == 0))
    middle = before[merged] + np.add.reduceat(weights, merged) / 2
    first, last = starts[merged], np.r_[starts[merged][1:], len(running)] - 1
    centres = column.scores[np.searchsorted(running, middle).clip(first, last)]
    rates = rates.clip(1e-300, 1 - 1e-16)
    return centres, np.clip(np.log(rates) - np.log1p(-rates), -_SUREST, _SUREST)
