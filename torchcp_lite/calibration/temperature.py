"""Temperature scaling."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import warn
from .._inputs.logits import with_class_axis
from .._math.arrays import LOG2_E
from .._tasks.candidates import classification
from .._tasks.labelled import Labelled
from .base import Calibrator
from .log_loss import class_gaps
from .zeros import ZERO

_WARM_UP_VALUES = 1 << 20
_FLOOR = -100.0  # exp2 of less adds nothing, and soon turns subnormal and slow
_FLATTEST, _SHARPEST = 1e-4, 1e9  # bounds on (typical gap between logits) / T


class TemperatureScaling(Calibrator):
    """Temperature scaling: divides the logits by the number T that gives the least log loss.

    Guo, Pleiss, Sun and Weinberger (2017). Log loss is convex in 1 / T, and Newton steps inside a
    bracket reach its minimum at any scale of logits. Multi-label outputs share one T.

    References:
        On Calibration of Modern Neural Networks
        https://arxiv.org/abs/1706.04599

    Args:
        multilabel: Each logit is a label of its own, under a sigmoid.
        ignore_index: A target value that marks positions to leave out of the fit.
        padded: Each sample has its own candidates, as for ``SplitConformal``. In a wrapper or
            callback, it is enough to pass this to the rule. The probabilities are those given that
            the truth is a candidate, so samples with a target of -1 are left out of the fit.

    Example:
        >>> fitted = TemperatureScaling().fit([[8.0, 0.0]] * 100, [0] * 80 + [1] * 20)
        >>> round(float(fitted.temperature), 3)
        5.771
    """

    learn_share = 0.2  # it fits one number
    _unchanged_from = 0
    _takes_candidates = True

    inverse: Tensor

    def __init__(
        self, *, multilabel: bool = False, ignore_index: int | None = None, padded: bool = False
    ) -> None:
        super().__init__(multilabel=multilabel, ignore_index=ignore_index)
        self.padded = classification(multilabel, ignore_index, padded).padded

    @property
    def temperature(self) -> Tensor:
        """T: above 1 for a model that was overconfident."""
        self._require_fit()
        return 1 / self.inverse

    def learn(self, data: Labelled) -> None:
        inverse = fit_inverse_temperature(data.pooled())
        self.store(inverse=torch.tensor(inverse, dtype=torch.float64, device=data.values.device))

    def _keep_unchanged(self, data: Labelled) -> None:
        self.store(inverse=data.values.new_ones((), dtype=torch.float64))

    def transform(self, logits: Tensor) -> Tensor:
        return logits * self.inverse.to(logits.device)  # without axes, it takes their dtype


class _Slope(NamedTuple):
    """Sums over rows at one β = 1 / T: the first four derivatives of L(β(1 + s)) at s = 0."""

    gradient: float
    curvature: float
    third: float
    fourth: float
    true_gap: float  # zero if every row's label is its top class, or has probability 0


def _measure(data: Labelled, inverse: float) -> _Slope:
    """The derivatives are the cumulants of the scaled logits under their own softmax."""
    sums = torch.zeros(5, dtype=torch.float64, device=data.values.device)
    for block in data.blocks():
        gaps = class_gaps(block).values
        true = gaps.gather(1, block.labels[:, None])[:, 0]
        possible = true > ZERO
        true = torch.where(possible, true, 0) * (inverse * LOG2_E)
        scaled = gaps.mul_(inverse * LOG2_E).clamp_(min=_FLOOR)
        odds = scaled.exp2()
        total = odds.sum(dim=1)
        m1, m2, m3, m4 = (odds.mul_(scaled).sum(dim=1).div_(total) for _ in range(4))
        square = m1 * m1
        variance = m2 - square
        third = m3 - m1 * (3 * variance + square)
        fourth = m4 - 4 * m1 * third - 3 * variance**2 - square * (6 * variance + square)
        terms = torch.stack([m1 - true, variance, third, fourth, true]).mul_(possible)
        sums += block.total(terms.T)
    powers = (1, 2, 3, 4, 1)
    return _Slope(*(value / LOG2_E**n for value, n in zip(sums.tolist(), powers, strict=True)))


def _polished(slope: _Slope, doubt: float, step: float) -> float:
    """A short Newton step, corrected by the higher derivatives: its error is of order step⁴."""
    for _ in range(8):
        bend = step**2 * (slope.third / 2 + step * slope.fourth / 6)
        step = -(slope.gradient + doubt + bend) / (slope.curvature + doubt + 1e-300)
        if abs(step) > 1:
            return math.inf
    return step


def _typical_gap(data: Labelled) -> float:
    """The median distance below the top logit, or 0 if no temperature changes anything."""
    for block in data.blocks():
        gaps = class_gaps(block).values
        gaps = gaps[(gaps < 0) & (gaps > ZERO)]
        if len(gaps):
            return -float(gaps[:: 1 + len(gaps) // 10_000].median())
    return 0.0


def _newton(data: Labelled, gap: float, inverse: float, tolerance: float) -> tuple[float, _Slope]:
    """The root of the gradient in β, by Newton steps that fall back on bisection."""
    low, high = _FLATTEST / gap, _SHARPEST / gap
    reach = 4.0
    while True:
        slope = _measure(data, inverse)
        # Without one mistake the optimum is T = 0; count one typical row as wrong instead.
        doubt = inverse * gap if slope.true_gap == 0 else 0.0
        gradient = slope.gradient + doubt
        low, high = (low, inverse) if gradient > 0 else (inverse, high)
        step = -gradient / (slope.curvature + doubt + 1e-300)
        if abs(step) < tolerance:
            polished = _polished(slope, doubt, step)
            if abs(polished - step) <= 0.1 * abs(step):  # else the loss bends too sharply here
                return inverse * (1 + polished), slope
        if high < low * (1 + 1e-6):
            return inverse, slope
        if not 1 / reach < 1 + step < reach:  # far away, where the parabola is a poor guide
            step, reach = (reach if step > 0 else 1 / reach) - 1, reach * 2
        proposal = inverse * (1 + step)
        inverse = proposal if low < proposal < high else math.sqrt(low * high)


def fit_inverse_temperature(data: Labelled) -> float:
    """The 1 / T of least log loss, for softmax logits or a single logit."""
    gap = _typical_gap(data)
    if gap == 0:
        return 1.0
    inverse, tolerance = 2 / gap, 1e-3
    width = with_class_axis(data.values[:0]).shape[1]
    if data.values.numel() > 4 * _WARM_UP_VALUES:
        # From a sample's optimum, one full pass is mostly enough.
        sample = data.sample(max(1000, _WARM_UP_VALUES // max(width, 32)))
        inverse, tolerance = _newton(sample, gap, inverse, 0.1)[0], 0.04
    inverse, slope = _newton(data, gap, inverse, tolerance)
    if slope.true_gap == 0:  # without a mistake there is no cause to be less sure
        return max(inverse, 1.0)
    if inverse * gap < 2 * _FLATTEST:
        warn(
            "The model is no better or worse than chance on these samples, so the temperature is "
            "very large. Check that the labels match the order of the output's columns."
        )
    return inverse
