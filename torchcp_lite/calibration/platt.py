"""Platt scaling."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .._math.arrays import chunk_values, row_slices
from .._tasks.labelled import Labelled
from .one_vs_rest import Columns, OneAgainstRest
from .zeros import has_zeros, is_zero

_WARM_UP_ROWS = 20_000


class PlattScaling(OneAgainstRest):
    """Platt scaling: a logistic regression on the logit, sigmoid(slope · logit + intercept).

    Platt (1999). The labels are smoothed as if each class had one more sample of either kind. With
    more than two classes, each is fitted against the rest and the results are renormalised;
    multi-label outputs each get their own. Classes or labels with under 50 positives share one
    slope and intercept, unless they are clearly biased.

    Args:
        multilabel: Each value is a label of its own, under a sigmoid.
        ignore_index: A target value that marks what to leave out.

    Example:
        >>> fitted = PlattScaling().fit([-4.0] * 6 + [4.0] * 6, [0] * 5 + [1] * 6 + [0])
        >>> fitted([4.0]).sigmoid().round(decimals=3).tolist()
        [0.75]
    """

    slope: Tensor
    intercept: Tensor

    def _learn_columns(self, parts: list[Columns]) -> None:
        slopes, intercepts = zip(
            *(_Logistic(_without_zeros(p)).solve() for p in parts), strict=True
        )
        self.store(slope=torch.cat(slopes), intercept=torch.cat(intercepts))

    def _keep_unchanged(self, data: Labelled) -> None:
        ones = data.values.new_ones(self._column_count(data.classes), dtype=torch.float64)
        self.store(slope=ones, intercept=0 * ones)

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        return dict.fromkeys(
            ("slope", "intercept"), (self._column_count(self.fit_metadata["classes"]),)
        )

    def _map_columns(self, odds: Tensor) -> Tensor:
        certain = is_zero(odds, sigmoid=True)
        line = odds.masked_fill(certain, 0) * self.slope.to(odds) + self.intercept.to(odds)
        return torch.where(certain, odds, line)


def _without_zeros(columns: Columns) -> Columns:
    """No line moves infinite log-odds, so they are left out of the fit."""
    if not has_zeros(columns.odds, sigmoid=True):
        return columns
    finite = ~is_zero(columns.odds, sigmoid=True)
    return columns._replace(odds=torch.where(finite, columns.odds, 0)).only(finite)


class _Logistic:
    """One two-parameter logistic regression for each column, all solved together."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        moments = sum(
            torch.stack([_total(v, w) for v in (torch.ones_like(x), y.double(), x, x * x)])
            for x, y, w in self._chunks(columns)
        )
        assert isinstance(moments, Tensor)
        count, positives, first, second = moments
        self.count = count.clamp(min=1e-12)
        self.high, self.low = (positives + 1) / (positives + 2), 1 / (count - positives + 2)
        self.prior = ((positives + 1) / (count - positives + 1)).log()
        # Standard units make the steps the same at any scale of logits.
        self.centre = first / self.count
        variance = second / self.count - self.centre**2
        varies = variance > 1e-10 * self.centre**2  # else it is one value, and its rounding
        self.unit = torch.where(varies, variance.rsqrt(), 0)

    @staticmethod
    def _chunks(columns: Columns) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        rows, width = columns.odds.shape
        for part in row_slices(rows, width, chunk_values(columns.odds.device) // 4):
            odds, outcomes, weights = columns.rows(part)
            yield odds.double(), outcomes, weights

    def _measure(self, columns: Columns, line: Tensor) -> Tensor:
        """Loss, gradient (2) and Hessian (3) of each column."""
        sums = line.new_zeros(6, line.shape[1])
        for odds, outcomes, weights in self._chunks(columns):
            x = (odds - self.centre).mul_(self.unit)
            goal = torch.where(outcomes, self.high, self.low)
            z = torch.addcmul(line[1], x, line[0])
            p = z.sigmoid()
            error, spread = p - goal, p.mul_(1 - p)
            loss = softplus(z, threshold=35).sub_(goal.mul_(z))
            terms = (loss, error * x, error, spread * x * x, spread * x, spread)
            sums += torch.stack([_total(term, weights) for term in terms])
        return sums

    def _newton(self, columns: Columns, line: Tensor, tolerance: float) -> Tensor:
        sums = self._measure(columns, line)
        damping = torch.ones_like(line[0])
        for _ in range(200):
            loss, g_slope, g_shift, h_slope, h_both, h_shift = sums.unbind()
            h_slope, h_shift = h_slope * (1 + 1e-12) + 1e-12, h_shift * (1 + 1e-12) + 1e-12
            step = torch.stack(
                [h_both * g_shift - h_shift * g_slope, h_both * g_slope - h_slope * g_shift]
            ) / (h_slope * h_shift - h_both.square())
            gain = -(step[0] * g_slope + step[1] * g_shift)
            done = gain <= tolerance * (loss + 1e-3)
            if (done | (damping < 1e-15)).all():
                return line + step * done
            trial = line + damping * step
            trial_sums = self._measure(columns, trial)
            better = trial_sums[0] <= loss - 1e-4 * damping * gain
            line, sums = torch.where(better, trial, line), torch.where(better, trial_sums, sums)
            damping = torch.where(better, (damping * 4).clamp(max=1), damping / 4)
        return line

    def solve(self) -> tuple[Tensor, Tensor]:
        """Slopes and intercepts, in the units of the log-odds."""
        line = torch.stack([torch.zeros_like(self.prior), self.prior])
        stride = len(self.columns.odds) // _WARM_UP_ROWS
        if stride > 2:
            line = self._newton(self.columns.rows(slice(None, None, stride)), line, 1e-4)
        line = self._newton(self.columns, line, 1e-6 if stride > 2 else 1e-10)
        slope = line[0] * self.unit
        return slope, line[1] - slope * self.centre


def _total(values: Tensor, weights: Tensor | None) -> Tensor:
    return (values if weights is None else values * weights).sum(dim=0)
