"""Images with their kept, missed and outer boxes.

An *outer box* is a detected box that a rule has enlarged so as to contain the true one. A *table*
is a padded ``(images, boxes, columns)`` tensor, with the columns that ``_inputs/boxes.py`` names.
"""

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
from ..metrics.drawing import LITERAL_TEXT, new_axes, plain_legend
from .images import as_picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_COLUMNS = 4
_MOST_IMAGES = 64
#: In each image, only so many detections, the likeliest, get a caption.
_MOST_CAPTIONS = 20
#: How each kind of box is drawn, by its name in the legend.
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
        class_names: A name for each label. By default labels are shown by number.
        max_images: How many images to show, at most 64.
        ax: Where to draw; each image gets one of its ``child_axes``.
    """
    boxes.check_images(detections, "detections")
    check_not_empty(len(detections))
    # The check takes tensors, so empty ones of the same lengths stand in for the lists.
    check_same_length(torch.empty(len(images)), torch.empty(len(detections)), "images")
    n_shown = min(len(detections), check_integer(max_images, "max_images", 1, _MOST_IMAGES))
    names = check_names(class_names)
    table = _table_with_outer_boxes(detections[:n_shown])
    objects = None
    if targets is not None:
        objects = boxes.object_table(targets[:n_shown], names)
    shown_images = [images[index] for index in range(n_shown)]
    return draw_detections(ax, shown_images, table, objects, boxes.check_iou(iou), names)


def _table_with_outer_boxes(detections: Any) -> Tensor:
    """Turn a dict for each image into a table, with the ``OUTER`` columns at its end.

    Where an image has no ``"outer_boxes"``, its detected boxes take their place.
    """
    confidence_key = "probs" if "probs" in detections[0] else "scores"
    table = boxes.detection_table(detections, confidence_key)
    outer_detections = [
        {**image, "boxes": image.get("outer_boxes", image["boxes"])} for image in detections
    ]
    outer_boxes = boxes.detection_table(outer_detections)[..., BOX]
    return torch.cat([table, outer_boxes], dim=2)


def draw_detections(
    ax: "Axes | None",
    images: Sequence[Any],
    table: Tensor,
    objects: Tensor | None,
    iou: float,
    names: Sequence[str] | None,
) -> "Axes":
    """Draw a grid of images with their boxes. An image may be None, to draw only its boxes.

    ``table`` holds the detections and ``objects`` the truths, as ``_inputs.boxes`` lays them out.
    """
    from matplotlib.patches import Rectangle

    kept = table[..., PRESENT] != 0
    layers = _box_layers(table, kept, objects, iou)
    n_columns = min(_MOST_COLUMNS, len(images))
    n_rows = math.ceil(len(images) / _MOST_COLUMNS)
    ax = new_axes(ax, (max(5, 3 * n_columns), 0.5 + 3 * n_rows))
    ax.set_axis_off()
    for index, image in enumerate(images):
        row, column = divmod(index, n_columns)
        left = (column + 0.02) / n_columns
        bottom = 1 - (row + 0.98) / n_rows
        bounds = (left, bottom, 0.96 / n_columns, 0.96 / n_rows)
        panel = ax.inset_axes(bounds, xticks=[], yticks=[], aspect="equal")
        for name, (corners, is_drawn) in layers.items():
            for x1, y1, x2, y2 in corners[index][is_drawn[index]].tolist():
                panel.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, **_STYLES[name]))
        _draw_background(panel, image)
        _draw_captions(panel, table[index][kept[index]], names)
    legend = [(Rectangle((0, 0), 1, 1, fill=False, **_STYLES[name]), name) for name in layers]
    plain_legend(ax, legend)
    return ax


def _box_layers(
    table: Tensor, kept: Tensor, objects: Tensor | None, iou: float
) -> dict[str, tuple[Tensor, Tensor]]:
    """Give for each style its ``(images, boxes, 4)`` corners, and a mask of the boxes to draw."""
    detected = table[..., BOX]
    if objects is None:
        layers = {"kept": (detected, kept)}
    else:
        matches = match(table, objects, iou)
        # Within a crowd region, a detection that finds nothing is not judged, and so is not wrong.
        is_wrong = matches.judged & ~matches.right
        is_missed = matches.counted & (matches.found_by < 0)  # -1: no detection found the object
        layers = {
            "kept": (detected, kept & ~is_wrong),
            "kept, but wrong": (detected, is_wrong),
            "missed object": (objects[..., BOX], is_missed),
        }
    if not torch.equal(table[..., OUTER], detected):
        layers["outer box"] = (table[..., OUTER], kept)
    return layers


def _draw_background(panel: "Axes", image: Any) -> None:
    if image is None:  # fit the view to the boxes, with y downwards as in an image
        panel.autoscale()
        panel.invert_yaxis()
        return
    picture = as_picture(image).numpy()
    height, width = picture.shape[:2]
    panel.imshow(picture, cmap="gray", extent=(0, width, height, 0))


def _draw_captions(panel: "Axes", detections: Tensor, names: Sequence[str] | None) -> None:
    """Write the class and the probability at the top left of one image's likeliest detections."""
    likeliest = detections[:, PROB].argsort(descending=True)[:_MOST_CAPTIONS]
    for detection in detections[likeliest].tolist():
        label = int(detection[LABEL])
        name = str(label)
        if names and label < len(names):
            name = names[label]
        left, top, _, _ = detection[BOX]
        panel.text(
            left,
            top,
            f"{name}: {detection[PROB]:.2f}",
            bbox={"facecolor": "black", "alpha": 0.5, "pad": 1, "linewidth": 0},
            color="white",
            fontsize=7,
            va="top",
            clip_on=True,
            **LITERAL_TEXT,
        )
