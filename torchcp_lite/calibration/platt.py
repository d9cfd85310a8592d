"""Platt scaling.

It fits one line to each *column* of log-odds, which is one binary problem; see ``one_vs_rest.py``.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .._math.arrays import chunk_slices, values_per_operation
from .._tasks.labelled import Labelled
from .one_vs_rest import Columns, OneAgainstRest
from .zeros import has_zeros, is_zero

_WARM_UP_SAMPLES = 20_000  # with several times as many, a first search runs on about this many
# A search ends once a step promises to gain less than this share of the loss. A warm-up ends so
# near the optimum that one more step is precise, so the search after it may stop sooner.
_WARM_UP_TOLERANCE = 1e-4
_TOLERANCE_AFTER_WARM_UP = 1e-6
_TOLERANCE = 1e-10
_MOST_NEWTON_STEPS = 200
_RIDGE = 1e-12  # keeps the Hessian invertible
_SUFFICIENT_GAIN = 1e-4  # the share of its promised gain that a step must bring
_LEAST_STEP_SIZE = 1e-15


class PlattScaling(OneAgainstRest):
    """Platt scaling: a logistic regression on the logit, sigmoid(slope · logit + intercept).

    The labels are smoothed slightly towards 0.5, against overfitting. With more than two classes,
    each is fitted against the rest, and the probabilities are renormalised. Each label of a
    multi-label output gets its own slope and intercept. Classes or labels with under 50 positives
    share one slope and intercept, unless that is significantly biased for them.

    Args:
        multilabel: True for independent yes-or-no labels, which need not sum to 1.
        ignore_index: A target value to leave out.

    Example:
        >>> fitted = PlattScaling().fit([-4.0] * 6 + [4.0] * 6, [0] * 5 + [1] * 6 + [0])
        >>> fitted([4.0]).sigmoid().round(decimals=3).tolist()
        [0.75]

    References:
        Platt (1999). Probabilistic Outputs for Support Vector Machines and Comparisons to
        Regularized Likelihood Methods.
    """

    #: ``(C,)`` each: one line for each column.
    slope: Tensor
    intercept: Tensor

    def _learn_columns(self, groups: list[Columns]) -> None:
        slopes = []
        intercepts = []
        for columns in groups:
            slope, intercept = _LogisticRegressions(_without_zeros(columns)).solve()
            slopes.append(slope)
            intercepts.append(intercept)
        self.store(slope=torch.cat(slopes), intercept=torch.cat(intercepts))

    def _keep_unchanged(self, data: Labelled) -> None:
        ones = data.values.new_ones(self._column_count(data.classes), dtype=torch.float64)
        self.store(slope=ones, intercept=torch.zeros_like(ones))

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        shape = (self._column_count(self._n_classes),)
        return {"slope": shape, "intercept": shape}

    def _map_columns(self, odds: Tensor) -> Tensor:
        certain = is_zero(odds, sigmoid=True)  # a probability of 0 or 1, which stays as it is
        line = odds.masked_fill(certain, 0) * self.slope.to(odds) + self.intercept.to(odds)
        return torch.where(certain, odds, line)


def _without_zeros(columns: Columns) -> Columns:
    """Leave infinite log-odds out of the fit, since no line moves them."""
    if not has_zeros(columns.odds, sigmoid=True):
        return columns
    finite = ~is_zero(columns.odds, sigmoid=True)
    return columns._replace(odds=torch.where(finite, columns.odds, 0)).counting_only(finite)


class _LogisticRegressions:
    """One two-parameter logistic regression for each of C columns, all solved together.

    A ``line`` is ``(2, C)``: the slopes and the intercepts, for standardised log-odds. That
    makes the steps the same at any scale of logits.
    """

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        count, positives, total, total_of_squares = _moments(columns)
        negatives = count - positives
        # Platt's smoothed labels: what the fit aims at for a positive, and for a negative.
        self.positive_goal = (positives + 1) / (positives + 2)
        self.negative_goal = 1 / (negatives + 2)
        self.prior_log_odds = ((positives + 1) / (negatives + 1)).log()
        count = count.clamp(min=1e-12)
        self.mean = total / count
        variance = total_of_squares / count - self.mean**2
        varies = variance > 1e-10 * self.mean**2  # else it is one value, and its rounding
        self.inverse_std = torch.where(varies, variance.rsqrt(), 0)

    def solve(self) -> tuple[Tensor, Tensor]:
        """Give the slopes and the intercepts, in the units of the log-odds."""
        line = torch.stack([torch.zeros_like(self.prior_log_odds), self.prior_log_odds])
        tolerance = _TOLERANCE
        stride = len(self.columns.odds) // _WARM_UP_SAMPLES
        if stride > 2:
            fewer = self.columns.select_samples(slice(None, None, stride))
            line = self._newton(fewer, line, _WARM_UP_TOLERANCE)
            tolerance = _TOLERANCE_AFTER_WARM_UP
        slope, intercept = self._newton(self.columns, line, tolerance)
        slope = slope * self.inverse_std
        return slope, intercept - slope * self.mean

    def _newton(self, columns: Columns, line: Tensor, tolerance: float) -> Tensor:
        """Improve ``line`` by Newton steps, whose size each column adapts for itself."""
        sums = self._loss_and_derivatives(columns, line)
        step_size = torch.ones_like(line[0])
        for _ in range(_MOST_NEWTON_STEPS):
            loss, *derivatives = sums.unbind()
            step, gain = _newton_step(*derivatives)
            converged = gain <= tolerance * (loss + 1e-3)
            if (converged | (step_size < _LEAST_STEP_SIZE)).all():
                return line + step * converged  # a column that only stalled takes no last step
            trial = line + step_size * step
            trial_sums = self._loss_and_derivatives(columns, trial)
            trial_loss = trial_sums[0]
            better = trial_loss <= loss - _SUFFICIENT_GAIN * step_size * gain
            line = torch.where(better, trial, line)
            sums = torch.where(better, trial_sums, sums)
            step_size = torch.where(better, (step_size * 4).clamp(max=1), step_size / 4)
        return line

    def _loss_and_derivatives(self, columns: Columns, line: Tensor) -> Tensor:
        """Give ``(6, C)`` sums: the loss, and then the arguments of :func:`_newton_step`."""
        slope, intercept = line
        sums = line.new_zeros(6, line.shape[1])
        for chunk in _float64_chunks(columns):
            x = (chunk.odds - self.mean).mul_(self.inverse_std)
            goal = torch.where(chunk.outcomes, self.positive_goal, self.negative_goal)
            logits = torch.addcmul(intercept, x, slope)
            probs = logits.sigmoid()
            error = probs - goal
            variance = probs.mul_(1 - probs)
            loss = softplus(logits, threshold=35).sub_(goal.mul_(logits))
            terms = (loss, error * x, error, variance * x * x, variance * x, variance)
            sums += torch.stack([chunk.total(term) for term in terms])
        return sums


def _moments(columns: Columns) -> Tensor:
    """Give ``(4, C)`` weighted sums: of 1, the outcomes, the log-odds and their squares."""
    sums = columns.odds.new_zeros(4, columns.odds.shape[1], dtype=torch.float64)
    for chunk in _float64_chunks(columns):
        odds = chunk.odds
        terms = (torch.ones_like(odds), chunk.outcomes.double(), odds, odds * odds)
        sums += torch.stack([chunk.total(term) for term in terms])
    return sums


def _newton_step(
    g_slope: Tensor, g_intercept: Tensor, h_slope: Tensor, h_both: Tensor, h_intercept: Tensor
) -> tuple[Tensor, Tensor]:
    """Give the ``(2, C)`` step for a gradient g and a Hessian h, and the gain that it promises.

    Each argument is ``(C,)``. ``h_both`` is the mixed derivative, in the slope and the intercept.
    """
    h_slope = h_slope * (1 + _RIDGE) + _RIDGE
    h_intercept = h_intercept * (1 + _RIDGE) + _RIDGE
    determinant = h_slope * h_intercept - h_both.square()
    numerators = [
        h_both * g_intercept - h_intercept * g_slope,
        h_both * g_slope - h_slope * g_intercept,
    ]
    step = torch.stack(numerators) / determinant
    slope_step, intercept_step = step
    return step, -(slope_step * g_slope + intercept_step * g_intercept)


def _float64_chunks(columns: Columns) -> Iterator[Columns]:
    """Yield the samples in chunks that stay in the cache, with their log-odds in float64."""
    n_samples, n_columns = columns.odds.shape
    for samples in chunk_slices(
        n_samples, n_columns, values_per_operation(columns.odds.device) // 4
    ):
        chunk = columns.select_samples(samples)
        yield chunk._replace(odds=chunk.odds.double())
