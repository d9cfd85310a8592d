"""Temperature scaling.

The search is for ``inverse``, which is 1 / T. A class's *gap* is its logit less the top one of its
sample. At or below ``ZERO``, a hugely negative number, a gap means a probability of 0.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import warn
from .._math.arrays import LOG2_E
from .._tasks.candidates import classification
from .._tasks.labelled import Labelled
from .base import Calibrator
from .log_loss import class_gaps
from .zeros import ZERO

_WARM_UP_VALUES = 1 << 20  # with several times as many logits, a first search runs on fewer samples
# A search ends with a step of less than this share of 1 / T. After a warm-up on some of the
# samples, one pass over them all is mostly enough.
_TOLERANCE = 1e-3
_WARM_UP_TOLERANCE = 0.1
_TOLERANCE_AFTER_WARM_UP = 0.04
# The bounds on (typical gap between logits) / T.
_FLATTEST = 1e-4
_SHARPEST = 1e9
_LOWEST_EXPONENT = -100.0  # exp2 of less adds nothing, and soon turns subnormal and slow
_MEDIAN_VALUES = 10_000  # enough for a typical gap
_TINY = 1e-300  # keeps a divisor above 0


class TemperatureScaling(Calibrator):
    """Temperature scaling: divides the logits by the number T that gives the lowest log loss.

    The predicted class does not change. All the labels of a multi-label output share one T.

    Args:
        multilabel: True for independent yes-or-no labels, with a sigmoid for each logit.
        ignore_index: A target value to leave out of the fit.
        padded: True for multiple choice or reranking, where each sample has its own options and the
            logits are padded with -inf. In a wrapper or callback, it is enough to pass this to the
            rule. The probabilities assume that one option is right, so samples with none (a target
            of -1) are left out of the fit.

    Example:
        >>> logits = [[8.0, 0.0]] * 100  # 99.97% sure of class 0, but right only 80% of the time
        >>> fitted = TemperatureScaling().fit(logits, [0] * 80 + [1] * 20)
        >>> fitted(logits[:1]).softmax(dim=1).round(decimals=2).tolist()
        [[0.8, 0.2]]

    References:
        Guo, Pleiss, Sun and Weinberger (2017). On Calibration of Modern Neural Networks.
        https://arxiv.org/abs/1706.04599
    """

    learn_share = 0.2  # it fits one number
    _unchanged_from = 0
    _takes_candidates = True

    #: 1 / T, without axes.
    inverse: Tensor

    def __init__(
        self, *, multilabel: bool = False, ignore_index: int | None = None, padded: bool = False
    ) -> None:
        super().__init__(multilabel=multilabel, ignore_index=ignore_index)
        task = classification(multilabel, ignore_index, padded)  # it checks that they go together
        self.padded = task.padded

    @property
    def temperature(self) -> Tensor:
        """The temperature T, which is above 1 for a model that was overconfident."""
        self._require_fit()
        return 1 / self.inverse

    def learn(self, data: Labelled) -> None:
        inverse = fit_inverse_temperature(data.pooled())
        self.store(inverse=torch.tensor(inverse, dtype=torch.float64, device=data.values.device))

    def _keep_unchanged(self, data: Labelled) -> None:
        self.store(inverse=data.values.new_ones((), dtype=torch.float64))

    def transform(self, logits: Tensor) -> Tensor:
        return logits * self.inverse.to(logits.device)  # a 0-d factor keeps the logits' dtype


def fit_inverse_temperature(data: Labelled) -> float:
    """Find the 1 / T of least log loss, for softmax logits or a single logit."""
    typical_gap = _typical_gap(data)
    if typical_gap == 0:
        return 1.0
    inverse = 2 / typical_gap
    tolerance = _TOLERANCE
    if data.values.numel() > 4 * _WARM_UP_VALUES:
        fewer = data.sample(max(1000, _WARM_UP_VALUES // max(data.classes, 32)))
        inverse, _ = _newton(fewer, typical_gap, inverse, _WARM_UP_TOLERANCE)
        tolerance = _TOLERANCE_AFTER_WARM_UP
    inverse, derivatives = _newton(data, typical_gap, inverse, tolerance)
    if not derivatives.has_mistakes:  # nothing shows overconfidence, so T is at most 1
        return max(inverse, 1.0)
    if inverse * typical_gap < 2 * _FLATTEST:
        warn(
            "The model is no better or worse than chance on these samples, so the temperature is "
            "very large. Check that the labels match the order of the output's columns."
        )
    return inverse


def _typical_gap(data: Labelled) -> float:
    """Give the median distance below the top logit, in the first block of samples that has any.

    It is 0 if every class is at the top or has probability 0, so that no temperature has an effect.
    """
    for block in data.blocks():
        gaps = class_gaps(block)
        gaps = gaps[(gaps < 0) & (gaps > ZERO)]
        if len(gaps) > 0:
            stride = 1 + len(gaps) // _MEDIAN_VALUES
            return -float(gaps[::stride].median())
    return 0.0


class _Derivatives(NamedTuple):
    """The first four derivatives of the total log loss L at one β = 1 / T.

    They are those of L(β · (1 + s)) at s = 0, so that a step s is a share of β.
    """

    gradient: float
    curvature: float
    third: float
    fourth: float
    #: Whether any label is neither its sample's top class, nor of probability 0.
    has_mistakes: bool


def _newton(
    data: Labelled, typical_gap: float, inverse: float, tolerance: float
) -> tuple[float, _Derivatives]:
    """Find the 1 / T at which the gradient is 0, from a start at ``inverse``.

    The log loss is convex in 1 / T, so that root is its minimum.

    The root stays between ``low`` and ``high``, and a Newton step that would leave them gives way
    to bisection. The derivatives that it also gives are those before the last step.
    """
    low = _FLATTEST / typical_gap
    high = _SHARPEST / typical_gap
    largest_factor = 4.0
    while True:
        derivatives = _derivatives(data, inverse)
        # Without any mistake the optimum would be T = 0. So one sample is counted as wrong by the
        # typical gap, and `doubt` is what that sample adds to the gradient.
        doubt = 0.0
        if not derivatives.has_mistakes:
            doubt = inverse * typical_gap
        gradient = derivatives.gradient + doubt
        if gradient > 0:
            high = inverse
        else:
            low = inverse

        step = -gradient / (derivatives.curvature + doubt + _TINY)
        if abs(step) < tolerance:
            corrected = _corrected_step(derivatives, doubt, step)
            if abs(corrected - step) <= 0.1 * abs(step):  # else the loss bends too sharply here
                return inverse * (1 + corrected), derivatives
        if high < low * (1 + 1e-6):
            return inverse, derivatives

        # Far from the root the parabola is a poor guide, so a step has a limit, which grows.
        if not 1 / largest_factor < 1 + step < largest_factor:
            factor = largest_factor if step > 0 else 1 / largest_factor
            step = factor - 1
            largest_factor *= 2
        inverse *= 1 + step
        if not low < inverse < high:
            inverse = math.sqrt(low * high)


def _derivatives(data: Labelled, inverse: float) -> _Derivatives:
    """Sum the derivatives, which are the cumulants of the scaled logits under their own softmax."""
    sums = torch.zeros(5, dtype=torch.float64, device=data.values.device)
    for block in data.blocks():
        gaps = class_gaps(block)
        label_gap = gaps.gather(1, block.labels[:, None])[:, 0]
        possible = label_gap > ZERO  # no temperature helps a label of probability 0
        # The logits are scaled to base 2 here, since exp2 is faster than exp.
        label_gap = torch.where(possible, label_gap, 0) * (inverse * LOG2_E)
        scaled = gaps.mul_(inverse * LOG2_E).clamp_(min=_LOWEST_EXPONENT)
        odds = scaled.exp2()
        total = odds.sum(dim=1)
        # The first four moments: each turn multiplies the odds by the logits once more, in place.
        mean, moment_2, moment_3, moment_4 = (
            odds.mul_(scaled).sum(dim=1).div_(total) for _ in range(4)
        )
        square = mean * mean
        variance = moment_2 - square
        third = moment_3 - mean * (3 * variance + square)
        fourth = moment_4 - 4 * mean * third - 3 * variance**2 - square * (6 * variance + square)
        terms = torch.stack([mean - label_gap, variance, third, fourth, label_gap]).mul_(possible)
        sums += block.total(terms.T)
    gradient_sum, variance_sum, third_sum, fourth_sum, label_gap_sum = sums.tolist()
    return _Derivatives(
        gradient=gradient_sum / LOG2_E,
        curvature=variance_sum / LOG2_E**2,
        third=third_sum / LOG2_E**3,
        fourth=fourth_sum / LOG2_E**4,
        has_mistakes=label_gap_sum != 0,
    )


def _corrected_step(derivatives: _Derivatives, doubt: float, step: float) -> float:
    """Correct a short Newton step by the higher derivatives, to an error of order step⁴.

    It gives inf where the correction diverges.
    """
    for _ in range(8):
        bend = step**2 * (derivatives.third / 2 + step * derivatives.fourth / 6)
        step = -(derivatives.gradient + doubt + bend) / (derivatives.curvature + doubt + _TINY)
        if abs(step) > 1:
            return math.inf
    return step
