"""How good a whole predictive distribution is."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._inputs.targets import regression_targets
from .._inputs.values import check_not_empty, refuse_nan
from .._math.arrays import CHUNK_VALUES, chunk_slices, midpoint_levels, pinball
from .._tasks.base import Measure, WrapperResult
from .._torch.tensors import ArrayLike, as_tensor, on_device_of
from .base import ExactMetric, option_settings, resolve_reduction, sums_shape, target_sums

#: How many quantiles stand in for a ``torch.distributions`` object.
_N_LEVELS = 4096
#: The bins of the histogram of the CDF at the truths (the probability integral transform).
_PIT_BINS = 20


class CRPS(ExactMetric):
    """Continuous ranked probability score (CRPS): how well distributions predict the targets.

    It generalises the mean absolute error to distributions, so it is in the target's units, and
    lower is better. For a predicted CDF F and a target y, it is ∫ (F(t) − H(t))² dt, where H jumps
    from 0 to 1 at y.

    The prediction may be a ``PredictiveDistribution``, a tensor with random draws along its last
    axis, or any ``torch.distributions`` object with an ``icdf``, which is evaluated at 4,096
    points.

    Args:
        ignore_nan: Leave out the targets that are NaN.
        num_outputs: The number of targets per sample, if you want a separate value for each.
        **kwargs: Passed on to ``torchmetrics.Metric``.

    Example:
        >>> CRPS()([[0.0, 2.0]], [1.0])
        tensor(0.5000)

    References:
        Matheson and Winkler (1976).
    """

    higher_is_better = False
    plot_lower_bound = 0.0

    def __init__(
        self, *, ignore_nan: bool = False, num_outputs: int | None = None, **kwargs: Any
    ) -> None:
        settings = option_settings(ignore_nan=ignore_nan, num_outputs=num_outputs)
        super().__init__(settings, sums_shape(num_outputs), **kwargs)
        self.ignore_nan = ignore_nan
        self.num_outputs = num_outputs

    def statistics(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        # The CRPS is twice the mean pinball loss over all levels, which come in chunks.
        truth = None
        total = None
        n_levels = 0
        for levels, quantiles in _even_quantiles(preds, as_tensor(target, "target").device):
            if truth is None:  # the first chunk tells which shape the target must have
                shape = tuple(quantiles.shape[1:])
                truth = regression_targets(target, shape, quantiles[0], self.ignore_nan).double()
            losses = pinball(truth - quantiles, levels).sum(dim=0)
            total = losses if total is None else total + losses
            n_levels += len(levels)
        assert total is not None
        assert truth is not None
        return target_sums(2 * total / n_levels, ~truth.isnan(), self.num_outputs)


def _even_quantiles(preds: Any, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield chunks of L evenly spaced levels, with the ``(L, N, ...)`` quantiles at them."""
    if hasattr(preds, "even_quantiles"):  # a conformal distribution
        yield from preds.even_quantiles()
    elif isinstance(preds, Distribution):
        yield from _quantiles_by_icdf(preds, device)
    else:
        yield _quantiles_of_draws(as_tensor(preds, "preds").detach())


def _quantiles_by_icdf(
    distribution: Distribution, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    levels = midpoint_levels(_N_LEVELS, len(distribution.batch_shape), device)
    for chunk in chunk_slices(_N_LEVELS, distribution.batch_shape.numel(), CHUNK_VALUES):
        try:
            yield levels[chunk], distribution.icdf(levels[chunk]).detach()
        except NotImplementedError:
            raise TypeError(
                f"{type(distribution).__name__} has no icdf. Pass samples instead: "
                "distribution.sample((1000,)).movedim(0, -1)."
            ) from None


def _quantiles_of_draws(draws: Tensor) -> tuple[Tensor, Tensor]:
    """Sort ``(N, ..., L)`` random draws, and give them as the quantiles at L even levels."""
    if draws.ndim < 2 or draws.shape[-1] == 0:
        raise ValueError(
            f"preds has shape {tuple(draws.shape)}; expected a distribution, or samples "
            "of shape (N, S) or (N, D, S)."
        )
    refuse_nan(draws, "A sample")
    levels = midpoint_levels(draws.shape[-1], draws.ndim - 1, draws.device)
    return levels, draws.sort(dim=-1).values.movedim(-1, 0)


def crps(preds: ArrayLike, target: ArrayLike, **options: Any) -> Tensor:
    """Compute :class:`CRPS` in one call.

    Args:
        preds: A distribution with an ``icdf``, or draws from one along a last axis.
        target: The true label or value of each sample.
        **options: The arguments of :class:`CRPS`.
    """
    n_targets = as_tensor(target, "target").shape[1:].numel()
    metric = CRPS(**resolve_reduction(lambda: n_targets, options))
    # This is ``_evaluate_once`` with the target's length and device, since a distribution has none.
    statistics = metric.statistics(preds, target)
    check_not_empty(len(target))
    return on_device_of(target, metric.value(statistics).float())


def distribution_measures(ignore_nan: bool) -> dict[str, Measure]:
    """Give the CRPS, and a histogram of the CDF at the truths, which is flat if calibrated."""
    metric = CRPS(ignore_nan=ignore_nan)

    def crps_sums(result: WrapperResult, target: Tensor) -> Tensor:
        return metric.statistics(result["distribution"], target)

    return {
        "crps": Measure(crps_sums),
        "pit_histogram": Measure(_pit_counts, value=None, draw=_draw_pit_histogram),
    }


def _pit_counts(result: WrapperResult, target: Tensor) -> Tensor:
    """Count the CDF's values at the truths in ``_PIT_BINS`` equal bins, without any NaN."""
    distribution: Any = result["distribution"]
    levels = distribution.cdf(target.reshape(distribution.batch_shape)).cpu()
    levels = levels[~levels.isnan()]
    bins: Tensor = (levels * _PIT_BINS).long().clamp(max=_PIT_BINS - 1)
    return bins.bincount(minlength=_PIT_BINS).double()


def _draw_pit_histogram(ax: Any, counts: Tensor) -> None:
    density = counts / counts.mean()
    ax.stairs(density.numpy(), torch.linspace(0, 1, _PIT_BINS + 1), fill=True)
    ax.axhline(1, color="0.15", linestyle="--")
    ax.set(xlabel="CDF at the truth", ylabel="density", title="Flat if calibrated", xlim=(0, 1))
