"""Predictive distributions, with a curve for each sample."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._inputs.arguments import check_instance, check_integer
from .._inputs.targets import regression_targets
from .._inputs.values import check_not_empty
from .._torch.tensors import ArrayLike, per_sample
from ..metrics.drawing import new_axes, plain_legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes


#: matplotlib has ten default colours.
_MOST_CURVES = 10


def plot_distribution(
    distribution: Distribution,
    target: ArrayLike | None = None,
    *,
    column: int = 0,
    max_rows: int = 5,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot the predicted CDFs of the first few samples, each with a dot at its true value.

    Args:
        distribution: A ``PredictiveDistribution``, or any other distribution with an ``icdf``.
        target: The true values. A NaN gets no dot.
        column: Which target to show, if there are several.
        max_rows: How many samples to draw: at most 10, so that each has its own colour.
        ax: Where to draw.
    """
    check_instance(distribution, "distribution", Distribution, "rule.distribution(output)")
    shape = tuple(distribution.batch_shape)
    if not shape:  # a single distribution counts as one sample
        shape = (1,)
    check_not_empty(shape[0])
    n_shown = min(shape[0], check_integer(max_rows, "max_rows", 1, _MOST_CURVES))
    colours = [f"C{index}" for index in range(n_shown)]

    def shown(values: Tensor) -> Tensor:
        """Keep the chosen target's values for the samples that are drawn."""
        return per_sample(values)[:n_shown, column].cpu()

    levels = torch.linspace(0.005, 0.995, 199)  # in steps of 0.005
    quantiles = [distribution.icdf(level).detach().reshape(shape) for level in levels]
    curves = torch.stack([shown(values) for values in quantiles], dim=1)
    ax = new_axes(ax)
    for index, curve in enumerate(curves):
        ax.plot(curve.numpy(), levels.numpy(), color=colours[index], label=f"sample {index}")
    if target is not None:
        truth = regression_targets(target, shape, quantiles[0], ignore_nan=True)
        # A distribution may refuse NaN, so it gets 0. The dot's x stays NaN, which hides the dot.
        heights = distribution.cdf(truth.nan_to_num(nan=0)).detach()
        x = shown(truth).numpy()
        y = shown(heights).numpy()
        ax.scatter(x, y, color=colours, edgecolors="0.15", zorder=3)
    ax.set(xlabel="t", ylabel="P(target ≤ t)", ylim=(-0.02, 1.02))
    handles, labels = ax.get_legend_handles_labels()
    plain_legend(ax, list(zip(handles, labels, strict=True)))
    return ax
