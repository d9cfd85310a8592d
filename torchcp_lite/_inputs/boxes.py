"""Reading a detector's detections and the true objects into padded tensors.

Users hold boxes as torchvision does, in a list with a dict for each image. Here they become a
*table*: a float64 CPU tensor ``(images, boxes, columns)``, in which rows of zeros fill up each
image's boxes to the largest count.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.tensors import as_tensor
from .arguments import check_number
from .class_names import from_names, holds_text, require_names
from .values import refuse_samples

# The columns of every table.
BOX = slice(0, 4)  # x1, y1, x2, y2
LABEL = 4
PRESENT = 5  # 0 for padding, and for a detection that a rule has not kept
# The further column of a table of true objects.
CROWD = 6  # COCO's iscrowd: not 0 for a region of many objects, which need not be found
# The further columns of a table of detections.
SCORE = 6  # the detector's own confidence, and no conformal score
PROB = 7  # the calibrated probability, or without a calibrator the same as SCORE
OUTER = slice(8, 12)  # the outer box, which a rule adds as it selects detections

_MOST_LABELS = 1_000_000
_TO_CORNERS = (
    'Boxes must be (x1, y1, x2, y2) in pixels; torchvision.ops.box_convert(boxes, "xywh", "xyxy") '
    "converts COCO's."
)
_ADVICE = {
    "detections": "For another form, as DETR's, pass an output_fn with its post-processing.",
    "targets": "For another form, convert them in a batch_fn.",
}


def detection_table(images: Any, probs: str = "scores") -> Tensor:
    """Give a detector's output as a table, with each dict's entry ``probs`` as the probability."""
    keys = ["boxes", "labels", "scores"]
    if probs not in keys:
        keys.append(probs)
    check_images(images, "detections", keys)
    with_probs = [{**image, "probs": image[probs]} for image in images]
    table = _table(with_probs, ("scores", "probs"))
    confidences = table[..., SCORE:]  # the columns SCORE and PROB
    refuse_samples(
        (confidences < 0) | (confidences > 1),
        "A detection's score is not between 0 and 1",
        "If the scores are logits, apply a sigmoid.",
    )
    return table


def object_table(images: Any, names: list[str] | None = None) -> Tensor:
    """Give the true objects as a table. Their labels may be indices, or text among ``names``."""
    check_images(images, "targets")
    table = _table(map(_with_boxes, images), ("iscrowd",), names)
    refuse_inverted(~(sides(table) >= 0), "An object's box is NaN, or ends before it begins")
    return table


def check_images(images: Any, name: str, keys: Sequence[str] = ("boxes", "labels")) -> None:
    """Require a list of dicts with these keys. ``name`` is "detections" or "targets"."""

    def wrong_form(got: str) -> TypeError:
        return TypeError(
            f"Expected the {name} as a list with a dict for each image, holding {list(keys)}; "
            f"got {got}. {_ADVICE[name]}"
        )

    if not isinstance(images, list | tuple):
        raise wrong_form(f"{_form_in_words(images)} in place of the list")
    for image in map(_with_boxes, images):
        if not (isinstance(image, Mapping) and all(key in image for key in keys)):
            raise wrong_form(_form_in_words(image))


def _form_in_words(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"the keys {list(value)}"
    return type(value).__name__


def _with_boxes(image: Any) -> Any:
    """Complete the target that torchvision's COCO wrapper gives for an image without objects."""
    if isinstance(image, Mapping) and list(image) == ["image_id"]:
        return {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}
    return image


def _table(
    images: Iterable[Any], extra_keys: Sequence[str], names: list[str] | None = None
) -> Tensor:
    """Build a table, with a column after ``PRESENT`` for each of ``extra_keys``."""
    per_image = [_rows_of_image(image, extra_keys, names) for image in images]
    # A dummy image of one row keeps the boxes' axis from being empty, and is cut off again.
    dummy = torch.zeros(1, PRESENT + 1 + len(extra_keys), dtype=torch.float64, device="cpu")
    table = torch.nn.utils.rnn.pad_sequence([*per_image, dummy], batch_first=True)[:-1]
    labels = table[..., LABEL]
    is_class_index = (labels >= 0) & (labels < _MOST_LABELS) & (labels == labels.round())
    refuse_samples(
        ~is_class_index,
        f"A label is no whole number from 0 to {_MOST_LABELS - 1:,}",
        "Give each box its class index, and drop any padding.",
    )
    return table


def _rows_of_image(
    image: Mapping[str, Any], extra_keys: Sequence[str], names: list[str] | None
) -> Tensor:
    """Give one image's ``(boxes, columns)`` rows. An extra key that it lacks gives zeros."""
    boxes = _corners(image["boxes"])
    n_boxes = len(boxes)
    labels = image["labels"]
    if holds_text(labels):
        labels = from_names(labels, require_names(names, labels), multilabel=False)
    # Every column is overwritten below except PRESENT, which stays 1.
    rows = torch.ones(n_boxes, PRESENT + 1 + len(extra_keys), dtype=torch.float64, device="cpu")
    rows[:, BOX] = boxes.cpu()
    rows[:, LABEL] = _one_per_box(labels, "labels", n_boxes)
    for column, key in enumerate(extra_keys, start=PRESENT + 1):
        rows[:, column] = _one_per_box(image.get(key, torch.zeros(n_boxes)), key, n_boxes)
    return rows


def _corners(boxes: Any) -> Tensor:
    """Give one image's boxes as ``(boxes, 4)``, and refuse those known to be in another format."""
    box_format = getattr(boxes, "format", "XYXY")  # torchvision's BoundingBoxes know theirs
    corners = as_tensor(boxes, "boxes").detach()
    has_wrong_shape = corners.numel() > 0 and corners.shape[1:] != (4,)
    if getattr(box_format, "name", box_format) != "XYXY" or has_wrong_shape:
        raise ValueError(f"Got {box_format} boxes of shape {tuple(corners.shape)}. {_TO_CORNERS}")
    return corners.reshape(corners.numel() // 4, 4)


def _one_per_box(values: Any, key: str, n_boxes: int) -> Tensor:
    column = as_tensor(values, key).detach().flatten()
    if len(column) != n_boxes:
        raise ValueError(f"An image has {n_boxes} boxes but {len(column)} {key}; give one each.")
    return column.cpu()


def sides(table: Tensor) -> Tensor:
    """Give the width and the height of each box, along the last axis."""
    return table[..., 2:4] - table[..., :2]


def refuse_inverted(bad: Tensor, problem: str) -> None:
    """Raise for the images that ``bad`` marks, whose boxes seem to be in another format."""
    refuse_samples(bad, problem, _TO_CORNERS)


def check_iou(iou: Any) -> float:
    """Check the overlap that counts as a match, which must be above 0 and at most 1."""
    number = check_number(iou, "iou")
    if not 0 < number <= 1:
        raise ValueError(f"iou must be above 0 and at most 1, got {iou!r}. The usual is 0.5.")
    return number


def holds_boxes(value: Any) -> bool:
    """Tell whether a value is a list with a dict of boxes for each image, as torchvision has."""
    if not isinstance(value, (list, tuple)) or not value:
        return False
    return isinstance(value[0], Mapping) and "boxes" in _with_boxes(value[0])


def refuse_detections(value: Any, name: str) -> None:
    """Raise if a target or an output holds boxes, where the pipeline expects a single tensor."""
    has_batched_boxes = (
        isinstance(value, Mapping)
        and "logits" not in value
        and getattr(value.get("boxes"), "ndim", 0) == 3
    )
    is_detr_output = getattr(value, "pred_boxes", None) is not None
    if holds_boxes(value) or has_batched_boxes or is_detr_output:
        raise ValueError(
            f"{name} holds boxes. For object detection, use the rule DetectionControl(alpha) in a "
            "ConformalModel or a ConformalCallback; it takes a calibrator too."
        )
