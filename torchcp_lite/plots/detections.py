"""Images with their kept, missed and outer boxes."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._inputs import boxes
from .._inputs.arguments import check_integer
from .._inputs.boxes import BOX, LABEL, OUTER, PRESENT, PROB
from .._inputs.class_names import check_names
from .._inputs.values import check_not_empty, check_same_length
from .._tasks.matching import match
from ..metrics.drawing import PLAIN, new_axes, plain_legend
from .images import as_picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLUMNS, _MOST_IMAGES, _MOST_CAPTIONS = 4, 64, 20
_STYLES: dict[str, dict[str, Any]] = {
    "kept": {"edgecolor": "tab:green", "linewidth": 1.5},
    "kept, but wrong": {"edgecolor": "tab:orange", "linewidth": 1.5},
    "outer box": {"edgecolor": "tab:cyan", "linewidth": 1, "linestyle": "--"},
    "missed object": {"edgecolor": "tab:red", "linewidth": 2},
}


def plot_detections(
    images: Any,
    detections: Any,
    targets: Any = None,
    *,
    iou: float = 0.5,
    class_names: Sequence[str] | None = None,
    max_images: int = 8,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the first images with their kept detections, outer boxes, and objects that were missed.

    Args:
        images: As for :func:`plot_image_sets`; they may differ in size.
        detections: What ``DetectionControl`` or its wrapper gave.
        targets: The true objects, if they are known.
        iou: The least intersection over union at which a detection finds an object.
        class_names: By default the labels' numbers.
        max_images: At most 64.
        ax: Where to draw; each image gets one of its ``child_axes``.
    """
    boxes.check_images(detections, "detections")
    check_not_empty(len(detections))
    check_same_length(torch.empty(len(images)), torch.empty(len(detections)), "images")
    count = min(len(detections), check_integer(max_images, "max_images", 1, _MOST_IMAGES))
    shown, names = detections[:count], check_names(class_names)
    table = boxes.detection_table(shown, "probs" if "probs" in shown[0] else "scores")
    outer = boxes.detection_table([{**d, "boxes": d.get("outer_boxes", d["boxes"])} for d in shown])
    objects = None if targets is None else boxes.object_table(targets[:count], names)
    table, pictures = torch.cat([table, outer[..., BOX]], dim=2), [images[k] for k in range(count)]
    return draw_detections(ax, pictures, table, objects, boxes.check_iou(iou), names)


def draw_detections(
    ax: "Axes | None",
    images: Sequence[Any],
    table: Tensor,
    objects: Tensor | None,
    iou: float,
    names: Sequence[str] | None,
) -> "Axes":
    """Draw tables of ``_core.boxes``. An image may be None."""
    from matplotlib.patches import Rectangle

    kept = table[..., PRESENT] != 0
    layers = {"kept": (table[..., BOX], kept)}
    if objects is not None:
        matches = match(table, objects, iou)
        wrong = matches.judged & ~matches.right
        layers = {
            "kept": (table[..., BOX], kept & ~wrong),
            "kept, but wrong": (table[..., BOX], wrong),
        }
        layers["missed object"] = objects[..., BOX], matches.counted & (matches.found_by < 0)
    if not torch.equal(table[..., OUTER], table[..., BOX]):
        layers["outer box"] = table[..., OUTER], kept
    columns, lines = min(_COLUMNS, len(images)), math.ceil(len(images) / _COLUMNS)
    ax = new_axes(ax, (max(5, 3 * columns), 0.5 + 3 * lines))
    ax.set_axis_off()
    for place, image in enumerate(images):
        line, column = divmod(place, columns)
        box = (column + 0.02) / columns, 1 - (line + 0.98) / lines, 0.96 / columns, 0.96 / lines
        cell = ax.inset_axes(box, xticks=[], yticks=[], aspect="equal")
        for name, (corners, drawn) in layers.items():
            for x1, y1, x2, y2 in corners[place][drawn[place]].tolist():
                cell.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, **_STYLES[name]))
        if image is None:
            cell.autoscale()
            cell.invert_yaxis()
        else:
            picture = as_picture(image).numpy()
            cell.imshow(picture, cmap="gray", extent=(0, picture.shape[1], picture.shape[0], 0))
        rows = table[place][kept[place]]
        for row in rows[rows[:, PROB].argsort(descending=True)[:_MOST_CAPTIONS]].tolist():
            label = int(row[LABEL])
            text = f"{names[label] if names and label < len(names) else label}: {row[PROB]:.2f}"
            backing = {"facecolor": "black", "alpha": 0.5, "pad": 1, "linewidth": 0}
            options = {"color": "white", "fontsize": 7, "va": "top", "clip_on": True, **PLAIN}
            cell.text(row[0], row[1], text, bbox=backing, **options)
    plain_legend(ax, [(Rectangle((0, 0), 1, 1, fill=False, **_STYLES[n]), n) for n in layers])
    return ax
