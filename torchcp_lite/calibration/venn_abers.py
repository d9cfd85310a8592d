"""Inductive Venn-Abers prediction.

A *score* here is the log-odds of a sample. They form a single *column*; see ``one_vs_rest.py``.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._math.arrays import classes_last, search_sorted
from .._math.isotonic import Floats
from .._tasks.labelled import Labelled
from .._torch.tensors import ArrayLike, at_least_float32, on_device_of
from .base import CalibratorMetadata
from .one_vs_rest import A_HANDFUL, Columns, StepFit

_Point = tuple[float, float]


class VennAbersMetadata(CalibratorMetadata, total=False):
    """What :class:`VennAbers` keeps beside its tensors."""

    #: Whether any calibration sample had log-odds of -inf, and whether any had +inf.
    infinite: list[bool]


class VennAbers(StepFit):
    """Venn-Abers predictor: a calibrator for binary models that also gives a range.

    For each new sample, it fits isotonic regression twice: with the sample added as a negative,
    which gives the lower probability p₀, and as a positive, which gives the upper probability p₁.
    :meth:`bounds` returns both. The fits are precomputed, so predicting is fast.

    On exchangeable, unweighted samples, one of the two is a perfectly calibrated probability. Which
    one depends on the unknown label, so this tells you most when they are close. A wide gap means
    that few calibration samples had a similar logit.

    Calling the object returns the logit of a compromise, p₁ / (1 − p₀ + p₁), which has no guarantee
    of its own.

    Args:
        multilabel: True for independent yes-or-no labels, which need not sum to 1.
        ignore_index: A target value to leave out.

    Example:
        >>> VennAbers().fit([-2.0, -1.0, 1.0, 2.0], [0, 0, 1, 1]).bounds([3.0]).round(decimals=2)
        tensor([[0.6700, 1.0000]], dtype=torch.float64)

    References:
        Vovk, Petej and Fedorova (2015). Large-scale probabilistic predictors with and without
        guarantees of validity.
        https://arxiv.org/abs/1511.00213
    """

    fit_metadata: VennAbersMetadata
    #: The n distinct log-odds of the calibration samples, in ascending order.
    scores: Tensor
    #: p₀ and p₁ for each of the n + 1 gaps among the scores that a new sample can fall in.
    lower: Tensor
    upper: Tensor

    _unchanged_from = A_HANDFUL

    def learn(self, data: Labelled) -> None:
        if self._column_count(data.classes) > 1:
            raise ValueError(
                f"VennAbers is for binary models, but the output has {data.classes} columns. "
                "Use IsotonicCalibration or AutoCalibration."
            )
        super().learn(data)

    def _learn_columns(self, groups: list[Columns]) -> None:
        (columns,) = groups
        (tally,) = self._tallies(groups)  # unpacking exhausts it, which stores the tied scores
        upper = _fits_with_a_positive(tally.weights, tally.positives)
        # To add a negative is to add a positive with the labels swapped and the order reversed.
        negatives = tally.weights - tally.positives
        lower = 1 - _fits_with_a_positive(tally.weights[::-1], negatives[::-1])[::-1]
        device = columns.odds.device
        self.store(
            scores=torch.from_numpy(tally.scores).to(device),
            lower=torch.from_numpy(lower).to(device),
            upper=torch.from_numpy(upper).to(device),
        )
        infinite = [bool((columns.odds == end).any()) for end in (-math.inf, math.inf)]
        self.fit_metadata = {"infinite": infinite}

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        shape = (len(self.scores) + 1,)
        return {"lower": shape, "upper": shape}

    def _look_up(self, odds: Tensor) -> tuple[Tensor, Tensor]:
        """Give p₀ and p₁ for ``(M, 1)`` log-odds, each in that shape."""
        scores = self.scores.to(odds.device)
        odds = self._snapped_to_ties(odds)
        # The fit made infinite log-odds its lowest or highest score. New ones must tie with those.
        had_minus_infinity, had_plus_infinity = self.fit_metadata["infinite"]
        if had_minus_infinity:
            odds = torch.maximum(odds, scores[:1])
        if had_plus_infinity:
            odds = torch.minimum(odds, scores[-1:])
        # On a tie, a new negative goes after the equal score, and a new positive before it.
        lower = self.lower.to(odds.device)[search_sorted(scores, odds, right=True)]
        upper = self.upper.to(odds.device)[search_sorted(scores, odds)]
        return lower, upper

    def _map_columns(self, odds: Tensor) -> Tensor:
        lower, upper = self._look_up(odds)
        return upper.log() - (-lower).log1p()  # the log-odds of p₁ / (1 − p₀ + p₁)

    def bounds(self, logits: ArrayLike) -> Tensor:
        """Return the lower and upper probability of the positive class, on a last axis of 2.

        Args:
            logits: The model's uncalibrated logits, in the shape that ``fit`` took.
        """
        values = at_least_float32(self._read(logits))
        if values.ndim == 1:
            values = values[:, None]
        odds = self._log_odds(classes_last(values))
        bounds = torch.cat(self._look_up(odds), dim=1).masked_fill(odds.isnan(), math.nan)
        bounds = bounds.reshape(values.shape[0], *values.shape[2:], 2)
        return on_device_of(logits, bounds.to(values.dtype))


def _fits_with_a_positive(weights: Floats, positives: Floats) -> Floats:
    """Give the isotonic fit at a new positive sample, for each of the n + 1 gaps it can fall in.

    The fit is a slope of the lower convex hull of the cumulative sums. Moving the new sample one
    gap to the right shifts one point by (−1, −1), so one sweep keeps the hull up to date.
    """
    sums = zip(np.cumsum(weights).tolist(), np.cumsum(positives).tolist(), strict=True)
    points = [(0.0, 0.0), *sums]
    hull: list[_Point] = []  # its leftmost corner comes last

    def add_on_the_left(point: _Point) -> None:
        while len(hull) > 1 and _turn(point, hull[-1], hull[-2]) <= 0:
            hull.pop()
        hull.append(point)

    for point in [*reversed(points), (-1.0, -1.0)]:
        add_on_the_left(point)
    fits = []
    for x, y in points:
        shifted = (x - 1, y - 1)
        # The hull's first edge is the one that spans the new sample.
        right_x, _ = hull[-2]
        is_below_first_edge = _turn(hull[-1], hull[-2], shifted) < 0 and x - 1 < right_x
        if is_below_first_edge:
            hull.pop()
            add_on_the_left(shifted)
        left_x, left_y = hull[-1]
        right_x, right_y = hull[-2]
        fits.append((right_y - left_y) / (right_x - left_x))
    return np.array([min(max(fit, 0.0), 1.0) for fit in fits])


def _turn(a: _Point, b: _Point, c: _Point) -> float:
    """Give a number that is positive if c lies above the line from a to b, and negative below."""
    a_x, a_y = a
    b_x, b_y = b
    c_x, c_y = c
    return (b_x - a_x) * (c_y - a_y) - (b_y - a_y) * (c_x - a_x)
