"""Proper scoring rules, which reward calibration and sharpness together."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from .._inputs.logits import with_class_axis
from .._torch.tensors import ArrayLike
from .base import ExactMetric, total_and_count
from .forecasts import Forecasts


class _MeanLoss(ExactMetric):
    """The mean of a loss over all the samples, pixels or labels that count."""

    higher_is_better = False
    plot_lower_bound = 0.0

    def __init__(
        self,
        *,
        from_logits: bool = False,
        multilabel: bool = False,
        ignore_index: int | None = None,
        **kwargs: Any,
    ) -> None:
        forecasts = Forecasts(from_logits, multilabel, ignore_index)
        super().__init__(forecasts, (2,), **kwargs)
        self.forecasts = forecasts

    @abstractmethod
    def _losses(self, values: Tensor, labels: Tensor) -> Tensor:
        """Give each position's loss, from float64 ``(M, K)`` values and ``(M, 1)`` labels."""

    def statistics(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        data = self.forecasts.read(preds, target).pooled()
        sums = data.values.new_zeros(2, dtype=torch.float64)
        for block in data.blocks():
            losses = self._losses(block.values.double(), block.labels[:, None])
            sums += total_and_count(losses)
        return sums


class BrierScore(_MeanLoss):
    """Brier score: the mean squared error of the probabilities. Lower is better.

    For ``(N,)`` probabilities it is the mean of (p − y)². For ``(N, K, ...)``, each sample's
    squared errors are summed over the classes.

    Args:
        from_logits: The predictions are logits, not probabilities.
        multilabel: True for independent yes-or-no labels. The mean is then over all the labels.
        ignore_index: A target value to leave out.
        **kwargs: Passed on to ``torchmetrics.Metric``.

    Example:
        >>> BrierScore()([0.7, 0.7], [1, 1])
        tensor(0.0900)
    """

    def _losses(self, values: Tensor, labels: Tensor) -> Tensor:
        probs = self.forecasts.probs(values).clamp(0, 1)
        if probs.shape[1] == 1:
            return (probs - labels).square()
        # Subtract the one-hot labels in place; the clamp above made a copy.
        errors = probs.scatter_(1, labels, probs.gather(1, labels) - 1)
        return errors.square_().sum(dim=1)


class LogLoss(_MeanLoss):
    """Log loss (cross-entropy): the mean of −log(probability of the true class).

    It takes probabilities of shape ``(N, K, ...)`` or ``(N,)``. They are not clipped, so the loss
    is infinite if a true class has probability 0.

    Args:
        from_logits: The predictions are logits, and not probabilities.
        multilabel: True for independent yes-or-no labels, which need not sum to 1.
        ignore_index: A target value to leave out.
        **kwargs: Passed on to ``torchmetrics.Metric``.
    """

    def _losses(self, values: Tensor, labels: Tensor) -> Tensor:
        if self.forecasts.from_logits:  # ``with_class_axis`` gives a single logit its two classes
            return -with_class_axis(values).log_softmax(dim=1).gather(1, labels)
        if values.shape[1] == 1:
            values = torch.cat([1 - values, values], dim=1)
        return -values.gather(1, labels).clamp(0, 1).log()


def brier_score(preds: ArrayLike, target: ArrayLike, **options: Any) -> Tensor:
    """Compute :class:`BrierScore` in one call.

    Args:
        preds: Probabilities: ``(N, K, ...)``, or ``(N,)`` for the positive class.
        target: The true label or value of each sample.
        **options: The arguments of :class:`BrierScore`.
    """
    return BrierScore(**options)._evaluate_once(preds, target)


def log_loss(preds: ArrayLike, target: ArrayLike, **options: Any) -> Tensor:
    """Compute :class:`LogLoss` in one call.

    Args:
        preds: Probabilities: ``(N, K, ...)``, or ``(N,)`` for the positive class.
        target: The true label or value of each sample.
        **options: The arguments of :class:`LogLoss`.
    """
    return LogLoss(**options)._evaluate_once(preds, target)
