"""Maximum mean calibration error, as a metric and as a training penalty."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._inputs.arguments import check_positive
from .._inputs.values import check_not_empty
from .._torch.tensors import ArrayLike, as_tensor, on_device_of
from .base import ExactMetric
from .forecasts import Forecasts

#: Below this, the exponentials in :func:`_kernel_error` come close to overflowing float64.
_MIN_BANDWIDTH = 0.001


class MMCE(ExactMetric):
    """Maximum mean calibration error (MMCE): a calibration error that needs no bins.

    It takes probabilities of shape ``(N, K, ...)`` or ``(N,)``, and lower is better. Let r be the
    probability of the top class (or of the positive class), and let c be 1 if that class is right
    and 0 if not. Then MMCE is √(Σᵢ Σⱼ (cᵢ − rᵢ)(cⱼ − rⱼ) · exp(−|rᵢ − rⱼ| / bandwidth)) / n.

    It takes O(n log n) time, and keeps two numbers per sample in memory. To train with it, use
    :func:`mmce`.

    Args:
        bandwidth: The width of the Laplace kernel.
        from_logits: The predictions are logits, not probabilities.
        multilabel: True for independent yes-or-no labels. They are pooled.
        ignore_index: A target value to leave out.
        **kwargs: Passed on to ``torchmetrics.Metric``.

    References:
        Kumar, Sarawagi and Jain (2018).
    """

    higher_is_better = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init__(
        self,
        bandwidth: float = 0.4,
        *,
        from_logits: bool = False,
        multilabel: bool = False,
        ignore_index: int | None = None,
        **kwargs: Any,
    ) -> None:
        forecasts = Forecasts(from_logits, multilabel, ignore_index)
        super().__init__(forecasts, None, **kwargs)
        self.forecasts = forecasts
        self.bandwidth = _check_bandwidth(bandwidth)

    def statistics(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        stated, outcomes = _differentiable_pairs(self.forecasts, preds, target)
        # The state is flat: a stated probability, its outcome, the next probability, and so on.
        return torch.stack([stated.double(), outcomes.double()], dim=1).flatten()

    def value(self, statistics: Tensor) -> Tensor:
        if len(statistics) == 0:
            return statistics.new_full((), torch.nan)
        stated = statistics[0::2]
        outcomes = statistics[1::2]
        return _kernel_error(stated, outcomes, self.bandwidth)


def mmce(
    preds: ArrayLike,
    target: ArrayLike,
    bandwidth: float = 0.4,
    *,
    from_logits: bool = False,
    multilabel: bool = False,
    ignore_index: int | None = None,
) -> Tensor:
    """Compute :class:`MMCE` in one call. It is differentiable in ``preds``.

    Args:
        preds: Probabilities: ``(N, K, ...)``, or ``(N,)`` for the positive class.
        target: The true label or value of each sample.
        bandwidth: The width of the kernel.
        from_logits: The predictions are logits, and not probabilities.
        multilabel: True for independent yes-or-no labels, which need not sum to 1.
        ignore_index: A target value to leave out.

    Example:
        >>> logits, labels = torch.zeros(8, 3, requires_grad=True), torch.arange(8) % 3
        >>> loss = torch.nn.functional.cross_entropy(logits, labels)
        >>> (loss + 2 * mmce(logits, labels, from_logits=True)).backward()
    """
    forecasts = Forecasts(from_logits, multilabel, ignore_index)
    stated, outcomes = _differentiable_pairs(forecasts, preds, target)
    check_not_empty(len(preds))
    error = _kernel_error(stated, outcomes, _check_bandwidth(bandwidth))
    return on_device_of(preds, error.to(stated.dtype))


def _check_bandwidth(bandwidth: float) -> float:
    if check_positive(bandwidth, "bandwidth") < _MIN_BANDWIDTH:
        raise ValueError(
            f"bandwidth must be at least {_MIN_BANDWIDTH}, got {bandwidth!r}; 0.4 is usual."
        )
    return float(bandwidth)


def _differentiable_pairs(
    forecasts: Forecasts, preds: ArrayLike, target: ArrayLike
) -> tuple[Tensor, Tensor]:
    """Give the ``(M,)`` probabilities that the model stated, and their 0/1 outcomes.

    Each is about the top label or the positive class. The probabilities keep their gradient.
    """
    values = as_tensor(preds, "preds")
    data = forecasts.read(values, target)
    # Reading detaches the values, so put the originals back.
    data = replace(data, values=values.reshape(data.values.shape))
    return forecasts.all_pairs(data)


def _kernel_error(stated: Tensor, outcomes: Tensor, bandwidth: float) -> Tensor:
    """Compute the MMCE of ``(M,)`` stated probabilities and outcomes, without an M × M kernel.

    For a ≤ b, the kernel exp(−|a − b| / h) is exp(a / h) · exp(−b / h). So once the probabilities
    are sorted, each sample's sum over all the earlier ones comes from a single running sum.
    """
    stated, order = stated.double().sort()
    errors = (outcomes[order] - stated) / len(stated)
    exponent = (stated - 0.5) / bandwidth  # centred, to keep the exponentials in range
    earlier = (errors * exponent.exp()).cumsum(dim=0)[:-1]
    diagonal = errors.square().sum()
    below_diagonal = (errors[1:] * (-exponent[1:]).exp() * earlier).sum()
    square = diagonal + 2 * below_diagonal
    return square.clamp(min=1e-30).sqrt()  # the floor keeps the gradient finite
