"""Inductive Venn-Abers prediction."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._math.arrays import classes_last, search_sorted
from .._math.isotonic import Floats
from .._tasks.labelled import Labelled
from .._torch.tensors import ArrayLike, on_device_of, widen
from .one_vs_rest import A_HANDFUL, Columns, StepFit

_Point = tuple[float, float]


class VennAbers(StepFit):
    """Venn-Abers predictor: a lower and an upper probability for a binary model.

    The formula is p = p₁ / (1 − p₀ + p₁), from :meth:`bounds`.

    Vovk, Petej and Fedorova (2015). p₀ and p₁ are the isotonic fits at the new sample when it is
    added with label 0 and with label 1. On exchangeable, unweighted samples the one for the true
    label is perfectly calibrated, and their gap shows how little data there is nearby. Both are
    tabulated at ``fit``, so a prediction is a binary search.

    Args:
        multilabel: Each value is a label of its own, under a sigmoid.
        ignore_index: A target value that marks what to leave out.

    Example:
        >>> VennAbers().fit([-2.0, -1.0, 1.0, 2.0], [0, 0, 1, 1]).bounds([3.0]).round(decimals=2)
        tensor([[0.6700, 1.0000]], dtype=torch.float64)
    """

    scores: Tensor
    lower: Tensor
    upper: Tensor
    _unchanged_from = A_HANDFUL

    def learn(self, data: Labelled) -> None:
        if data.classes > (1 if self.multilabel else 2):
            raise ValueError(
                f"VennAbers is for binary models, but the output has {data.classes} columns. "
                "Use IsotonicCalibration or AutoCalibration."
            )
        super().learn(data)

    def _learn_columns(self, parts: list[Columns]) -> None:
        (columns,), ((scores, weights, positives),) = parts, self._tallies(parts)
        upper = _fits_with_a_positive(weights, positives)
        lower = 1 - _fits_with_a_positive(weights[::-1], (weights - positives)[::-1])[::-1]
        tables = {"scores": scores, "lower": lower, "upper": upper}
        self.store(**{k: torch.from_numpy(v).to(columns.odds.device) for k, v in tables.items()})
        self.fit_metadata = {
            "infinite": [bool((columns.odds == end).any()) for end in (-math.inf, math.inf)]
        }

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        return dict.fromkeys(("lower", "upper"), (len(self.scores) + 1,))

    def _bounds(self, odds: Tensor) -> tuple[Tensor, Tensor]:
        scores, x = self.scores.to(odds.device), self._snapped(odds)
        # Infinite log-odds were tabulated as the end scores, and must tie with them.
        if self.fit_metadata["infinite"][0]:
            x = torch.maximum(x, scores[:1])
        if self.fit_metadata["infinite"][1]:
            x = torch.minimum(x, scores[-1:])
        return (
            self.lower.to(odds.device)[search_sorted(scores, x, right=True)],
            self.upper.to(odds.device)[search_sorted(scores, x)],
        )

    def _map_columns(self, odds: Tensor) -> Tensor:
        lower, upper = self._bounds(odds)
        return upper.log() - (-lower).log1p()

    def bounds(self, logits: ArrayLike) -> Tensor:
        """``(N, ..., 2)``: p₀ and p₁ for the positive class, from the model's own logits.

        Args:
            logits: Logits of shape ``(N, K)``, or ``(N,)`` for one logit.
        """
        values = widen(self._read(logits))
        odds = self._odds(classes_last(values[:, None] if values.ndim == 1 else values))
        bounds = torch.cat(self._bounds(odds), dim=1).masked_fill(odds.isnan(), math.nan)
        bounds = bounds.reshape(values.shape[0], *values.shape[2:], 2)
        return on_device_of(logits, bounds.to(values.dtype))


def _turn(a: _Point, b: _Point, c: _Point) -> float:
    """Positive if c lies above the line from a through b."""
    return (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])


def _fits_with_a_positive(weights: Floats, positives: Floats) -> Floats:
    """The isotonic fit at a new positive row, for each of the n + 1 gaps that it can fall in.

    The fit is a slope of the lower convex hull of the cumulative sums. Moving the new row one gap
    to the right shifts one point by (−1, −1), so one sweep keeps the hull up to date.
    """
    points = [
        (0.0, 0.0),
        *zip(np.cumsum(weights).tolist(), np.cumsum(positives).tolist(), strict=True),
    ]
    hull: list[_Point] = []  # its leftmost corner comes last

    def push(point: _Point) -> None:
        while len(hull) > 1 and _turn(point, hull[-1], hull[-2]) <= 0:
            hull.pop()
        hull.append(point)

    for point in [*reversed(points), (-1.0, -1.0)]:
        push(point)
    fits = []
    for x, y in points:
        shifted = (x - 1, y - 1)
        if _turn(hull[-1], hull[-2], shifted) < 0 and shifted[0] < hull[-2][0]:
            hull.pop()
            push(shifted)
        fits.append((hull[-2][1] - hull[-1][1]) / (hull[-2][0] - hull[-1][0]))
    return np.array([min(max(fit, 0.0), 1.0) for fit in fits])
