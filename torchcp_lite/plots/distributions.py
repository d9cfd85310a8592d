"""Predictive distributions, row by row."""

from typing import TYPE_CHECKING

import torch
from torch.distributions import Distribution

from .._inputs.arguments import check_instance, check_integer
from .._inputs.targets import real_targets
from .._inputs.values import check_not_empty
from .._torch.tensors import ArrayLike, per_sample
from ..metrics.drawing import new_axes, plain_legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_distribution(
    distribution: Distribution,
    target: ArrayLike | None = None,
    *,
    column: int = 0,
    max_rows: int = 5,
    ax: "Axes | None" = None,
) -> "Axes":
    """The CDF of each of the first samples, with a dot at its truth.

    Args:
        distribution: What ``distribution`` of a rule or a wrapper gave, or any with an ``icdf``.
        target: The truths; NaN has no dot.
        column: Which of several targets.
        max_rows: At most 10, which each have a colour.
        ax: Where to draw.
    """
    check_instance(distribution, "distribution", Distribution, "rule.distribution(output)")
    shape, levels = tuple(distribution.batch_shape) or (1,), torch.linspace(0.005, 0.995, 199)
    check_not_empty(shape[0])
    count = min(shape[0], check_integer(max_rows, "max_rows", 1, 10))
    quantiles = [distribution.icdf(level).detach().reshape(shape) for level in levels]
    curves = torch.stack([per_sample(values)[:count, column].cpu() for values in quantiles], dim=1)
    ax = new_axes(ax)
    for row, curve in enumerate(curves):
        ax.plot(curve.numpy(), levels.numpy(), color=f"C{row}", label=f"sample {row}")
    if target is not None:
        truth = real_targets(target, shape, quantiles[0], ignore_nan=True)
        heights = distribution.cdf(truth.nan_to_num(0)).detach()
        dots = (per_sample(values)[:count, column].cpu().numpy() for values in (truth, heights))
        ax.scatter(*dots, color=[f"C{row}" for row in range(count)], edgecolors="0.15", zorder=3)
    ax.set(xlabel="t", ylabel="P(target ≤ t)", ylim=(-0.02, 1.02))
    plain_legend(ax, list(zip(*ax.get_legend_handles_labels(), strict=True)))
    return ax
