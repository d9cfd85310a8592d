"""Charts of the sizes of sets, and of intervals."""

from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from .._inputs.arguments import check_integer
from .._inputs.values import check_not_empty
from .._tasks.regions import as_intervals, interval_targets
from .._torch.tensors import ArrayLike, as_tensor, per_sample
from ..metrics.drawing import new_axes, plain_legend
from ..metrics.regions import set_sizes, with_classes_second

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_BARS = 40


def plot_set_sizes(
    sets: ArrayLike,
    *,
    multilabel: bool = False,
    class_axis: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """How many sets there are of each size.

    Args:
        sets: Prediction sets.
        multilabel: Each value is a label of its own, under a sigmoid.
        class_axis: For sets of three axes: -1 for tokens, ``(N, L, K)``, or 1 for ``(N, K, L)``.
        ax: The matplotlib axes to draw on. By default it makes a new figure.
    """
    sets = with_classes_second(sets, None, class_axis, multilabel, None)[0]
    sizes = set_sizes(sets, None, multilabel, None)
    check_not_empty(len(sizes))
    return draw_set_sizes(new_axes(ax), sizes.bincount())


def draw_set_sizes(ax: "Axes", counts: Tensor) -> "Axes":
    """The histogram with ``counts[k]`` sets of size k."""
    shares = (counts / counts.sum()).cpu().numpy()
    sizes = np.arange(len(shares))
    if len(sizes) <= _MOST_BARS:
        ax.bar(sizes, shares)
    else:
        ax.hist(sizes, bins=_MOST_BARS, weights=shares)
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="set size", ylabel="share of sets", title=f"Mean size {shares @ sizes:.2f}")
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
    """Intervals against the truth, in order of their middles. Infinite ends run off the axes.

    Args:
        intervals: ``(N, 2)`` or ``(N, D, 2)``.
        target: The truths.
        prediction: Point predictions, to draw and order by.
        column: Which of several targets. Of images, all positions are taken.
        max_rows: Evenly spaced samples are drawn; the title counts all of them.
        ignore_index: A target value to leave out.
        ignore_nan: Leave out the targets that are NaN.
        ax: Where to draw.
    """
    ends = as_intervals(intervals).cpu()
    check_not_empty(len(ends))

    def picked(values: Tensor) -> Any:
        return (values.flatten() if ends.ndim > 3 else per_sample(values)[:, column]).numpy()

    truth = picked(interval_targets(ends, target, ignore_nan))
    kept = (truth != ignore_index) & ~np.isnan(truth)
    check_not_empty(int(kept.sum()))
    truth, lower, upper = truth[kept], picked(ends[..., 0])[kept], picked(ends[..., 1])[kept]
    hit = (lower <= truth) & (truth <= upper)
    one_sided = np.isinf(lower).all() != np.isinf(upper).all()
    size = "one-sided" if one_sided else f"mean width {(upper - lower).mean():.3g}"
    title = f"Coverage {hit.mean():.3f}, {size}"
    finite = np.concatenate([truth, lower[np.isfinite(lower)], upper[np.isfinite(upper)]])
    margin = 0.05 * np.ptp(finite) or 1.0
    view = finite.min() - margin, finite.max() + margin
    lower, upper = lower.clip(*view), upper.clip(*view)
    middle = (lower + upper) / 2
    if prediction is not None:
        middle = picked(interval_targets(ends, as_tensor(prediction, "prediction")))[kept]
    count = min(len(truth), check_integer(max_rows, "max_rows", 1))
    rows = np.argsort(middle)[np.linspace(0, len(truth) - 1, count).round().astype(int)]
    places, hit, ax = np.arange(count), hit[rows], new_axes(ax, (7.5, 4.2))
    entries: list[tuple[Any, str]] = [
        (ax.vlines(places, lower[rows], upper[rows], color="C0", alpha=0.35), "interval"),
        (ax.scatter(places[hit], truth[rows][hit], s=8, color="0.15", zorder=3), "truth, inside"),
        (
            ax.scatter(places[~hit], truth[rows][~hit], s=22, color="C3", marker="x", zorder=3),
            "truth, outside",
        ),
    ]
    if prediction is not None:
        entries.append((ax.plot(places, middle[rows], color="C0")[0], "prediction"))
    plain_legend(ax, entries)
    ax.set(xlabel="samples, by prediction", ylabel="target", ylim=view, title=title)
    return ax
