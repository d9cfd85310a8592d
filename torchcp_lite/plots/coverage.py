"""Charts of coverage, with the range that chance explains.

A *cell* is one class, one group or one range of sizes. A *truth* is one thing to cover, such as a
sample's class or a pixel's.
"""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._inputs.arguments import check_choice, check_rate
from .._inputs.groups import as_groups
from .._inputs.logits import class_count
from .._inputs.samples import Samples
from .._inputs.values import check_not_empty
from .._math.isotonic import Floats
from .._tasks.regions import as_sets
from .._torch.tensors import ArrayLike, as_tensor
from ..conformal import Rule
from ..metrics import (
    ClassCoverage,
    GroupCoverage,
    SizeCoverage,
)
from ..metrics.conditional import ConditionalCoverage, distinct_groups
from ..metrics.drawing import (
    LIMIT_LINE,
    LITERAL_TEXT,
    LegendEntry,
    chance_band,
    new_axes,
    plain_legend,
)
from ..metrics.regions import coverage_masks

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Of more classes or groups than this, only the worst are shown.
_MOST_CELLS = 40
#: Labels with more characters than this, all together, are slanted.
_MOST_HORIZONTAL_CHARACTERS = 40
#: If there are more labels than this, they are turned by 90° and not by 45°.
_MOST_SLANTED_LABELS = 20
_USUAL_COLOUR = "C0"
_LOW_COLOUR = "C3"


def plot_coverage(
    rule: Rule,
    output: ArrayLike,
    target: ArrayLike,
    *,
    alphas: Sequence[float] = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5),
    groups: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot a fitted rule's coverage on a test set against 1 − alpha, for each of ``alphas``.

    Args:
        rule: A fitted rule.
        output: The model's outputs on a test set.
        target: The true label or value of each sample.
        alphas: The miss rates to try.
        groups: Each sample's group, if ``fit`` had groups.
        weights: Each sample's weight, if ``fit`` had weights.
        ax: The matplotlib axes to draw on. By default it makes a new figure.
    """
    levels = np.sort([check_rate(alpha, "alpha") for alpha in alphas])
    samples = Samples.read(output, target)
    task = rule.task
    u = rule._test_draws(samples)  # the same random draws at every alpha
    rates = []
    for alpha in levels.tolist():
        # CQR may warn that at this alpha some intervals shrink to a point. Coverage still holds on
        # average, which is all that is drawn.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* bands to a point")
            region = rule(output, groups=groups, weights=weights, alpha=alpha, u=u)
        covered, counted = coverage_masks(
            region, target, task.whole_samples, task.multilabel, task.ignore_index, task.ignore_nan
        )
        rates.append(float(covered.sum() / counted.sum()))

    ax = new_axes(ax)
    has_a_truth = ~task.empty_samples(samples.target)
    low, high = chance_band(int(has_a_truth.sum()), 1 - levels, rule._n_samples)
    (observed,) = ax.plot(levels, rates, "o-")
    (promised,) = ax.plot(levels, 1 - levels, "--", color="0.4", linewidth=1)
    band = ax.fill_between(levels, low, high, color="0.5", alpha=0.2, linewidth=0)
    plain_legend(
        ax, [(observed, "observed"), (promised, "1 − alpha"), (band, "95% range by chance")]
    )
    ax.set(xlabel="alpha", ylabel="coverage")
    return ax


def plot_conditional_coverage(
    region: ArrayLike,
    target: ArrayLike,
    alpha: float,
    *,
    by: Literal["class", "group", "size"] = "class",
    groups: ArrayLike | None = None,
    names: Sequence[str] | None = None,
    calibration_rows: int | Sequence[int] | None = None,
    ignore_index: int | None = None,
    ax: "Axes | None" = None,
    **options: Any,
) -> "Axes":
    """Plot the coverage by class, group or set size, with the range to expect by chance.

    Args:
        region: Sets or intervals.
        target: The true labels or values.
        alpha: The rule's miss rate.
        by: What to divide the samples by; passing ``groups`` means ``"group"``.
        groups: Each sample's group.
        names: Names for the classes, or for the groups in sorted order. If there are over 40, the
            worst 40 are shown.
        calibration_rows: The number of calibration samples behind the threshold, or a number for
            each class or group if each has its own threshold. Without it, the range allows only for
            the size of the test set.
        ignore_index: A target value to leave out, such as 255 in masks.
        ax: Where to draw.
        **options: Passed on to ``class_coverage``, ``group_coverage`` or ``size_coverage``, such as
            ``edges``.
    """
    options["ignore_index"] = ignore_index
    metric: ConditionalCoverage
    if groups is not None:
        kind = "group"
        metric = GroupCoverage(distinct_groups(groups), **options)
        tally = metric.statistics(region, target, groups)
    else:
        kind = check_choice(by, "by", ("class", "group", "size"))
        if kind == "group":
            raise ValueError('by="group" needs groups=, the group of each sample.')
        if kind == "class":
            metric = ClassCoverage(class_count(as_sets(region)), **options)
        else:
            metric = SizeCoverage(**options)
        tally = metric.statistics(region, target)
    if names is None:
        names = metric.names
    squared_counts = _squared_counts(metric, region, target, groups)
    alpha = check_rate(alpha, "alpha")
    return draw_cells(new_axes(ax), tally, names, alpha, kind, calibration_rows, squared_counts)


def _squared_counts(
    metric: ConditionalCoverage, region: ArrayLike, target: ArrayLike, groups: ArrayLike | None
) -> Tensor | None:
    """Sum in each cell the square of each sample's number of truths, for :func:`draw_cells`.

    Give None if each sample has a single target, since the squares then equal the counts.
    """
    region = as_tensor(region, "region")
    target = as_tensor(target, "target")
    if target[:1].numel() <= 1:
        return None
    # The arguments of ``statistics``, each split into batches of one sample.
    arguments: list[Any] = [region.split(1), target.split(1)]
    if groups is not None:
        arguments.append(np.asarray(as_groups(groups, len(target)))[:, None])
    total = torch.zeros(len(metric.names), dtype=torch.float64, device=region.device)
    for sample in zip(*arguments, strict=True):
        _, counts = metric.statistics(*sample)
        total = total + counts**2
    return total


def draw_cells(
    ax: "Axes",
    tally: Tensor,
    names: Sequence[str],
    alpha: float,
    kind: str,
    calibration_rows: int | Sequence[int] | None = None,
    squared_counts: Tensor | None = None,
) -> "Axes":
    """Draw the coverage of each cell as a dot, on a bar for the range that chance explains.

    Args:
        ax: Where to draw.
        tally: ``(2, cells)``: each cell's covered truths, and all its truths.
        names: A name for each cell.
        alpha: The rule's miss rate.
        kind: What a cell is: ``"class"``, ``"group"`` or ``"size"``.
        calibration_rows: How many samples set each threshold: one number, or one for each cell.
        squared_counts: For pixels, the sum in each cell of each image's squared count. An image's
            pixels may all be missed together, so the range is then drawn for fewer independent
            samples: the cell's count squared, divided by this sum.
    """
    covered, counts = tally.cpu().numpy()
    if len(names) != len(counts):
        raise ValueError(
            f"Got {len(names)} names for {len(counts)} cells; pass one for each {kind}."
        )
    shown = np.flatnonzero(counts)
    check_not_empty(len(shown))
    axis_label = kind
    if len(shown) > _MOST_CELLS:
        worst_first = np.argsort(covered[shown] / counts[shown], kind="stable")
        shown = shown[worst_first[:_MOST_CELLS]]
        axis_label = f"{kind} (the worst {_MOST_CELLS})"

    n_independent = counts[shown]
    if squared_counts is not None:
        n_independent = counts[shown] ** 2 / squared_counts.cpu().numpy()[shown]
    n_calibration = None
    if calibration_rows is not None:
        n_calibration = _for_each_cell(calibration_rows, len(counts))[shown]
    low, high = chance_band(n_independent.round().astype(int), 1 - alpha, n_calibration)

    legend = _draw_rates(ax, covered[shown] / counts[shown], low, high, alpha)
    _label_cells(ax, [str(names[cell]) for cell in shown.tolist()])
    ax.set(xlabel=axis_label, ylabel="coverage")
    plain_legend(ax, legend)
    return ax


def _for_each_cell(calibration_rows: int | Sequence[int], n_cells: int) -> NDArray[Any]:
    if np.size(calibration_rows) not in (1, n_cells):
        raise ValueError(f"Got {np.size(calibration_rows)} calibration_rows for {n_cells} cells.")
    return np.broadcast_to(calibration_rows, (n_cells,))


def _draw_rates(
    ax: "Axes", rates: Floats, low: Floats, high: Floats, alpha: float
) -> list[LegendEntry]:
    """Draw each cell's range as a bar, the target as a line, and each cell's coverage as a dot."""
    x = np.arange(len(rates))
    ax.use_sticky_edges = False  # or the lowest bar would touch the axis
    bars = ax.bar(x, high - low, width=0.7, bottom=low, color="0.85")
    line = ax.axhline(1 - alpha, **LIMIT_LINE)
    legend: list[LegendEntry] = [(bars, "95% range by chance"), (line, f"target {1 - alpha:g}")]
    colours = np.where(rates < low, _LOW_COLOUR, _USUAL_COLOUR).tolist()
    ax.scatter(x, rates, c=colours, zorder=3)
    meanings = {_USUAL_COLOUR: "observed", _LOW_COLOUR: "observed, below the range"}
    for colour, meaning in meanings.items():
        if colour in colours:
            legend.append((ax.scatter([], [], c=colour), meaning))
    return legend


def _label_cells(ax: "Axes", labels: list[str]) -> None:
    style: dict[str, Any] = {}
    if sum(map(len, labels)) > _MOST_HORIZONTAL_CHARACTERS:
        rotation = 90 if len(labels) > _MOST_SLANTED_LABELS else 45
        style = {"rotation": rotation, "ha": "right", "va": "center", "rotation_mode": "anchor"}
    ax.set_xticks(np.arange(len(labels)), labels, fontsize="small", **style, **LITERAL_TEXT)
