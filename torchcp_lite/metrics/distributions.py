"""How good a whole predictive distribution is."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._inputs.targets import real_targets
from .._inputs.values import check_not_empty, refuse_nan
from .._math.arrays import CHUNK_VALUES, middle_levels, pinball, row_slices
from .._tasks.base import Measure, WrapperResult
from .._torch.tensors import ArrayLike, as_tensor, on_device_of
from .base import ExactMetric, for_each_target, named, sums_shape, target_sums

_LEVELS = 4096
_PIT_BINS = 20


class CRPS(ExactMetric):
    """Continuous ranked probability score (CRPS): how well distributions fit the targets.

    It is the mean of ∫ (F(t) − [y ≤ t])² dt, for a distribution function F and a target y.

    Matheson and Winkler (1976). It is in the target's units, and for a point it is the absolute
    error. The prediction is a conformal distribution, a ``torch.distributions`` object with an
    ``icdf`` (taken at 4,096 levels), or samples along a last axis.

    Args:
        ignore_nan: Leave out the targets that are NaN.
        num_outputs: For D targets, D, to get a value for each.
        kwargs: Passed on to ``torchmetrics.Metric``.

    Example:
        >>> CRPS()([[0.0, 2.0]], [1.0])
        tensor(0.5000)
    """

    higher_is_better = False
    plot_lower_bound = 0.0

    def __init__(
        self, *, ignore_nan: bool = False, num_outputs: int | None = None, **kwargs: Any
    ) -> None:
        settings = named(ignore_nan=ignore_nan, num_outputs=num_outputs)
        super().__init__(settings, sums_shape(num_outputs), **kwargs)
        self.ignore_nan, self.num_outputs = ignore_nan, num_outputs

    def statistics(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        # It is twice the mean pinball loss over all levels.
        total, count, truth = None, 0, None
        for levels, quantiles in _even_quantiles(preds, as_tensor(target, "target").device):
            if truth is None:
                shape = tuple(quantiles.shape[1:])
                truth = real_targets(target, shape, quantiles[0], self.ignore_nan).double()
            losses = pinball(truth - quantiles, levels).sum(dim=0)
            total, count = losses if total is None else total + losses, count + len(levels)
        assert total is not None
        assert truth is not None
        return target_sums(2 * total / count, ~truth.isnan(), self.num_outputs)


def _even_quantiles(preds: Any, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    if hasattr(preds, "even_quantiles"):
        yield from preds.even_quantiles()
    elif isinstance(preds, Distribution):
        levels = middle_levels(_LEVELS, len(preds.batch_shape), device)
        for part in row_slices(_LEVELS, preds.batch_shape.numel(), CHUNK_VALUES):
            try:
                yield levels[part], preds.icdf(levels[part]).detach()
            except NotImplementedError:
                raise TypeError(
                    f"{type(preds).__name__} has no icdf. Pass samples instead: "
                    "distribution.sample((1000,)).movedim(0, -1)."
                ) from None
    else:
        samples = as_tensor(preds, "preds").detach()
        if samples.ndim < 2 or samples.shape[-1] == 0:
            raise ValueError(
                f"preds has shape {tuple(samples.shape)}; expected a distribution, or samples "
                "of shape (N, S) or (N, D, S)."
            )
        refuse_nan(samples, "A sample")
        levels = middle_levels(samples.shape[-1], samples.ndim - 1, samples.device)
        yield levels, samples.sort(dim=-1).values.movedim(-1, 0)


def crps(preds: ArrayLike, target: ArrayLike, **options: Any) -> Tensor:
    """:class:`CRPS` of these samples.

    Args:
        preds: A distribution with an ``icdf``, or draws from one along a last axis.
        target: The truth for each sample.
        options: The arguments of :class:`CRPS`.
    """
    metric = CRPS(**for_each_target(as_tensor(target, "target").shape[1:].numel, options))
    statistics = metric.statistics(preds, target)
    check_not_empty(len(target))
    return on_device_of(target, metric.value(statistics).float())


def distribution_measures(ignore_nan: bool) -> dict[str, Measure]:
    """CRPS, and the histogram of the CDF at the truths, which is flat if they are calibrated."""
    metric = CRPS(ignore_nan=ignore_nan)

    def histogram(answer: WrapperResult, target: Tensor) -> Tensor:
        distribution: Any = answer["distribution"]
        shares = distribution.cdf(target.reshape(distribution.batch_shape)).cpu()
        cells: Tensor = (shares[~shares.isnan()] * _PIT_BINS).long().clamp(max=_PIT_BINS - 1)
        return cells.bincount(minlength=_PIT_BINS).double()

    def draw(ax: Any, counts: Tensor) -> None:
        ax.stairs((counts / counts.mean()).numpy(), torch.linspace(0, 1, _PIT_BINS + 1), fill=True)
        ax.axhline(1, color="0.15", linestyle="--")
        ax.set(xlabel="CDF at the truth", ylabel="density", title="Flat if calibrated", xlim=(0, 1))

    return {
        "crps": Measure(lambda answer, target: metric.statistics(answer["distribution"], target)),
        "pit_histogram": Measure(histogram, None, draw),
    }
