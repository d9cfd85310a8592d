"""Charts of coverage, with the range that chance explains."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from torch import Tensor

from .._inputs.arguments import check_choice, check_rate
from .._inputs.groups import as_groups
from .._inputs.logits import class_count
from .._inputs.samples import Samples
from .._inputs.values import check_not_empty
from .._tasks.regions import as_sets
from .._torch.tensors import ArrayLike, as_tensor
from ..conformal import Rule
from ..metrics import (
    ClassCoverage,
    GroupCoverage,
    SizeCoverage,
)
from ..metrics.conditional import ConditionalCoverage, distinct_groups
from ..metrics.drawing import PLAIN, chance_band, new_axes, plain_legend
from ..metrics.regions import coverage_masks

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_CELLS = 40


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
    """The coverage of a fitted rule on test samples at each of ``alphas``, against 1 − alpha.

    Args:
        rule: A fitted rule.
        output: The model's outputs on a test set.
        target: The truth for each sample.
        alphas: The miss rates to try.
        groups: Each sample's group, if ``fit`` had groups.
        weights: Each sample's weight, if ``fit`` had weights.
        ax: The matplotlib axes to draw on. By default it makes a new figure.
    """
    levels = np.sort([check_rate(alpha, "alpha") for alpha in alphas])
    rows, task = Samples.read(output, target), rule.task
    u = rule._test_draws(rows)
    rates = []
    for alpha in levels.tolist():
        with warnings.catch_warnings():  # the average is all that is drawn
            warnings.filterwarnings("ignore", ".* bands to a point")
            region = rule(output, groups=groups, weights=weights, alpha=alpha, u=u)
        covered, counted = coverage_masks(
            region, target, task.whole_samples, task.multilabel, task.ignore_index, task.ignore_nan
        )
        rates.append(float(covered.sum() / counted.sum()))
    ax = new_axes(ax)
    judged = ~task.empty_samples(rows.target)
    band = chance_band(int(judged.sum()), 1 - levels, rule._n_samples)
    entries = [
        (ax.plot(levels, rates, "o-")[0], "observed"),
        (ax.plot(levels, 1 - levels, "--", color="0.4", linewidth=1)[0], "1 − alpha"),
        (
            ax.fill_between(levels, *band, color="0.5", alpha=0.2, linewidth=0),
            "95% range by chance",
        ),
    ]
    plain_legend(ax, entries)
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
    """Coverage by class, group or set size, with the range that chance explains.

    Args:
        region: Sets or intervals.
        target: The truths.
        alpha: The rule's.
        by: What to divide the samples by; passing ``groups`` means ``"group"``.
        groups: Each sample's group.
        names: For the classes, or the sorted groups. Past 40 cells, the worst 40 are shown.
        calibration_rows: How many samples set each threshold: one number, or one for each cell, as
            under ``by_class``. Without it the band is the noise of the test samples alone.
        ignore_index: A target value to leave out, such as 255 in masks.
        ax: Where to draw.
        options: For the metric, such as ``edges``.
    """
    kind = "group" if groups is not None else check_choice(by, "by", ("class", "group", "size"))
    metric: ConditionalCoverage
    options["ignore_index"] = ignore_index
    if kind == "group":
        if groups is None:
            raise ValueError('by="group" needs groups=, the group of each sample.')
        metric = GroupCoverage(distinct_groups(groups), **options)
        tally = metric.statistics(region, target, groups)
    else:
        by_class = kind == "class"
        metric = (
            ClassCoverage(class_count(as_sets(region)), **options)
            if by_class
            else SizeCoverage(**options)
        )
        tally = metric.statistics(region, target)
    names = metric.names if names is None else names
    squares, values, truth = None, as_tensor(region, "region"), as_tensor(target, "target")
    if truth[:1].numel() > 1:
        own = (
            [()] * len(truth)
            if groups is None
            else [(g,) for g in np.asarray(as_groups(groups, len(truth)))[:, None]]
        )
        rows = zip(values.split(1), truth.split(1), own, strict=True)
        squares = sum(metric.statistics(one, its, *group)[1] ** 2 for one, its, group in rows)
    level = check_rate(alpha, "alpha")
    return draw_cells(new_axes(ax), tally, names, level, kind, calibration_rows, squares)


def draw_cells(
    ax: "Axes",
    tally: Tensor,
    names: Sequence[str],
    alpha: float,
    kind: str,
    calibration_rows: int | Sequence[int] | None = None,
    squares: Any = None,
) -> "Axes":
    """Coverage from ``(2, cells)`` counts of the covered and of all.

    For pixels, ``squares`` sums each image's squared count. An image's pixels may all be missed
    together, so the band is that of as many independent rows as would vary as much.
    """
    covered, counts = tally.cpu().numpy()
    if len(names) != len(counts):
        raise ValueError(
            f"Got {len(names)} names for {len(counts)} cells; pass one for each {kind}."
        )
    shown = np.flatnonzero(counts)
    check_not_empty(len(shown))
    cut = len(shown) > _MOST_CELLS
    if cut:
        shown = shown[np.argsort(covered[shown] / counts[shown], kind="stable")[:_MOST_CELLS]]
    rates, places = covered[shown] / counts[shown], np.arange(len(shown))
    rows = counts[shown] if squares is None else counts[shown] ** 2 / squares.cpu().numpy()[shown]
    if calibration_rows is not None and np.size(calibration_rows) not in (1, len(counts)):
        raise ValueError(
            f"Got {np.size(calibration_rows)} calibration_rows for {len(counts)} cells."
        )
    fitted = (
        None if calibration_rows is None else np.broadcast_to(calibration_rows, counts.shape)[shown]
    )
    low, high = chance_band(rows.round().astype(int), 1 - alpha, fitted)
    ax.use_sticky_edges = False  # or the lowest band would touch the axis
    colours = np.where(rates < low, "C3", "C0").tolist()
    entries: list[tuple[Any, str]] = [
        (ax.bar(places, high - low, 0.7, low, color="0.85"), "95% range by chance"),
        (ax.axhline(1 - alpha, linestyle="--", color="0.4", linewidth=1), f"target {1 - alpha:g}"),
    ]
    ax.scatter(places, rates, c=colours, zorder=3)
    meanings = {"C0": "observed", "C3": "observed, below the range"}
    entries += [(ax.scatter([], [], c=c), text) for c, text in meanings.items() if c in colours]
    labels = [str(names[cell]) for cell in shown.tolist()]
    slanted = sum(map(len, labels)) > 40
    turn: dict[str, Any] = {
        "rotation": 90 if len(labels) > 20 else 45,
        "ha": "right",
        "va": "center",
        "rotation_mode": "anchor",
    }
    ax.set_xticks(places, labels, fontsize="small", **(turn if slanted else {}), **PLAIN)
    ax.set(xlabel=f"{kind} (the worst {_MOST_CELLS})" if cut else kind, ylabel="coverage")
    plain_legend(ax, entries)
    return ax
