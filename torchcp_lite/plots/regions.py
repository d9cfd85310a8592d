"""Charts of the sizes of sets, and of intervals."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .._inputs.arguments import check_integer
from .._inputs.values import check_not_empty
from .._math.isotonic import Floats
from .._tasks.regions import as_intervals, interval_targets
from .._torch.tensors import ArrayLike, as_tensor, per_sample
from ..metrics.drawing import LegendEntry, new_axes, plain_legend
from ..metrics.regions import set_sizes, with_classes_second

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: With more sizes than this, neighbouring ones share a bar.
_MOST_BARS = 40


def plot_set_sizes(
    sets: ArrayLike,
    *,
    multilabel: bool = False,
    class_axis: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot a histogram of the set sizes.

    Args:
        sets: Prediction sets.
        multilabel: Count all of a sample's labels or mask pixels as one set.
        class_axis: For sets of three axes: -1 for tokens, ``(N, L, K)``, or 1 for ``(N, K, L)``.
        ax: The matplotlib axes to draw on. By default it makes a new figure.
    """
    sets, _, _ = with_classes_second(
        sets, target=None, class_axis=class_axis, multilabel=multilabel, ignore_index=None
    )
    sizes = set_sizes(sets, target=None, multilabel=multilabel, ignore_index=None)
    check_not_empty(len(sizes))
    return draw_set_sizes(new_axes(ax), sizes.bincount())


def draw_set_sizes(ax: "Axes", counts: Tensor) -> "Axes":
    """Draw the histogram that has ``counts[k]`` sets of size k."""
    shares = (counts / counts.sum()).cpu().numpy()
    sizes = np.arange(len(shares))
    if len(sizes) <= _MOST_BARS:
        ax.bar(sizes, shares)
    else:
        ax.hist(sizes, bins=_MOST_BARS, weights=shares)
    ax.locator_params(axis="x", integer=True)
    mean_size = shares @ sizes
    ax.set(xlabel="set size", ylabel="share of sets", title=f"Mean size {mean_size:.2f}")
    return ax


def plot_intervals(
    intervals: ArrayLike,
    target: ArrayLike,
    prediction: ArrayLike | None = None,
    *,
    column: int = 0,
    max_rows: int = 200,
    ignore_index: int | None = None,
    ignore_nan: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot intervals and their true values, sorted by the intervals' midpoints.

    Infinite ends run off the axes.

    Args:
        intervals: ``(N, 2)`` or ``(N, D, 2)``. If there are more axes, as for images, each pixel is
            drawn as a sample.
        target: The true labels or values.
        prediction: Point predictions, to draw and order by.
        column: Which of the D targets to show.
        max_rows: The most samples to draw, evenly spaced. The numbers in the title use all the
            samples.
        ignore_index: A target value to leave out.
        ignore_nan: Leave out the targets that are NaN.
        ax: Where to draw.
    """
    ends = as_intervals(intervals).cpu()
    check_not_empty(len(ends))
    truth = _flat_column(interval_targets(ends, target, ignore_nan), column)
    counted = (truth != ignore_index) & ~np.isnan(truth)
    check_not_empty(int(counted.sum()))
    truth = truth[counted]
    lower = _flat_column(ends[..., 0], column)[counted]
    upper = _flat_column(ends[..., 1], column)[counted]
    covered = (lower <= truth) & (truth <= upper)
    title = _intervals_title(lower, upper, covered)

    bottom, top = _finite_range(truth, lower, upper)
    lower = lower.clip(bottom, top)
    upper = upper.clip(bottom, top)
    if prediction is None:
        middle = (lower + upper) / 2
    else:
        points = as_tensor(prediction, "prediction")
        if points.numel() != ends[..., 0].numel():
            raise ValueError(
                f"prediction has shape {tuple(points.shape)}; expected {tuple(ends.shape[:-1])}, a "
                "value for each interval. Of several quantiles pass the median, or leave it out."
            )
        points = interval_targets(ends, points)
        middle = _flat_column(points, column)[counted]
    n_shown = min(len(truth), check_integer(max_rows, "max_rows", 1))
    evenly_spaced = np.linspace(0, len(truth) - 1, n_shown).round().astype(int)
    shown = np.argsort(middle)[evenly_spaced]

    ax = new_axes(ax, (7.5, 4.2))
    legend = _draw_intervals(ax, lower[shown], upper[shown], truth[shown], covered[shown])
    if prediction is not None:
        (line,) = ax.plot(np.arange(n_shown), middle[shown], color="C0")
        legend.append((line, "prediction"))
    plain_legend(ax, legend)
    ax.set(xlabel="samples, by prediction", ylabel="target", ylim=(bottom, top), title=title)
    return ax


def _flat_column(values: Tensor, column: int) -> NDArray[Any]:
    """Give one column of ``(N,)`` or ``(N, D)`` values. For images, give all values, flattened."""
    if values.ndim > 2:
        return values.flatten().numpy()
    return per_sample(values)[:, column].numpy()


def _intervals_title(lower: Floats, upper: Floats, covered: NDArray[np.bool_]) -> str:
    coverage = f"Coverage {covered.mean():.3f}"
    is_one_sided = np.isinf(lower).all() != np.isinf(upper).all()
    if is_one_sided:
        return f"{coverage}, one-sided"
    return f"{coverage}, mean width {(upper - lower).mean():.3g}"


def _finite_range(truth: Floats, lower: Floats, upper: Floats) -> tuple[float, float]:
    """Give limits for the y axis that hold the truths and all finite ends, with a margin."""
    finite = np.concatenate([truth, lower[np.isfinite(lower)], upper[np.isfinite(upper)]])
    margin = 0.05 * np.ptp(finite)
    if margin == 0:
        margin = 1.0
    return finite.min() - margin, finite.max() + margin


def _draw_intervals(
    ax: "Axes", lower: Floats, upper: Floats, truth: Floats, covered: NDArray[np.bool_]
) -> list[LegendEntry]:
    """Draw a vertical line for each interval, from left to right, and a mark at its truth."""
    x = np.arange(len(truth))
    lines = ax.vlines(x, lower, upper, color="C0", alpha=0.35)
    inside = ax.scatter(x[covered], truth[covered], s=8, color="0.15", zorder=3)
    outside = ax.scatter(x[~covered], truth[~covered], s=22, color="C3", marker="x", zorder=3)
    return [(lines, "interval"), (inside, "truth, inside"), (outside, "truth, outside")]
