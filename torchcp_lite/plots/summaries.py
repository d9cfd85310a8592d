"""The figures of an evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from .._errors import warn
from .._fit.evaluation import Evaluation, Summary
from .._inputs.samples import Samples
from .._tasks.base import Task
from .._tasks.detection import Detection
from ..metrics.curve import Curve, draw_curves
from .coverage import draw_cells
from .dense import plot_image_intervals, plot_mask_sets
from .detections import draw_detections
from .regions import draw_set_sizes, plot_intervals

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def draw_figures(
    summary: Summary, evaluation: Evaluation, class_names: Sequence[str] | None
) -> dict[str, "Figure"]:
    """The figures that suit the pipeline, by name; none where matplotlib is missing."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return {}
    figures: dict[str, Figure] = {}

    def axes(name: str) -> "Axes":  # not through pyplot, which would keep them and open windows
        figures[name] = Figure(figsize=(6, 4.8), layout="constrained")
        return figures[name].subplots()

    pipeline = evaluation.pipeline
    sums, rule, task = summary.sums, pipeline.rule, pipeline.task
    if "ece" in sums and sums["ece"][0].any():
        keys = (
            {"model": "ece"}
            if pipeline.calibrator is None
            else {"before": "ece_uncalibrated", "after": "ece"}
        )
        draw_curves(
            axes("reliability"), {n: Curve.from_sums(sums[k][:, 0]) for n, k in keys.items()}
        )
    is_mask = "flagged_share" in sums and sums["flagged_share"].numel()
    if "set_sizes" in sums and sums["set_sizes"].any() and not is_mask:
        draw_set_sizes(axes("set_sizes"), sums["set_sizes"])
    classes = sums.get("worst_class_coverage")
    if rule is not None and classes is not None and classes.any() and classes.shape[1] > 1:
        names = [str(k) for k in range(classes.shape[1])]
        if class_names is not None and len(class_names) != len(names):
            warn(f"Got {len(class_names)} class_names for {len(names)} classes; drawing numbers.")
        elif class_names is not None:
            names = list(class_names)
        noise = rule._threshold_counts("class"), classes[2]
        draw_cells(axes("class_coverage"), classes[:2], names, rule.alpha, "class", *noise)
    if rule is not None and summary.groups:
        names, tally = summary.group_table()
        rows = rule._threshold_counts("group")
        if isinstance(rows, list):
            fitted = dict(zip(map(str, getattr(rule, "groups", ())), rows, strict=False))
            rows = [fitted.get(name, 0) for name in names]
        draw_cells(axes("group_coverage"), tally, names, rule.alpha, "group", rows)
    for name, measure in evaluation.measures.items():
        if measure.draw is not None:
            measure.draw(axes(name), sums[name])
    if summary.shown:
        shown = Samples.join(summary.shown).in_order()
        ax, logged = axes("intervals"), evaluation.values(summary)
        plot_intervals(shown.output, shown.target, **pipeline.task.marks, ax=ax)
        # Of all the rows and targets, though only some are drawn.
        size = "margin" if pipeline.task.open_ended else "width"
        ax.set_title(
            f"Coverage {logged['coverage']:.3f}, mean {size} {logged['interval_width']:.3g}"
        )
    if summary.images:
        _draw_images(
            axes, sorted(summary.images, key=lambda row: int(row.index)), task, class_names
        )
    return figures


def _draw_images(
    axes: Callable[[str], "Axes"], first: list[Samples], task: Task, names: Sequence[str] | None
) -> None:
    inputs = [None if row.images is None else row.images[0] for row in first]
    if isinstance(task, Detection):
        rows = Samples.join([replace(row, images=None) for row in first])
        draw_detections(axes("detections"), inputs, rows.output, rows.target, task.iou, names)
        return
    images = None if any(image is None for image in inputs) else inputs
    data = images, [row.output[0] for row in first], [row.target[0] for row in first]
    if task.regression:
        plot_image_intervals(*data, ax=axes("image_intervals"), **task.marks)
    elif all(row.target.shape[-2:] == row.output.shape[-2:] for row in first):  # not an own loss's
        plot_mask_sets(*data, multilabel=task.multilabel, ax=axes("mask_sets"), **task.marks)
