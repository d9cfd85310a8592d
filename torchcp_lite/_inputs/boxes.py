"""Detections and objects as padded tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.tensors import as_tensor
from .arguments import check_number
from .class_names import from_names, holds_text, require_names
from .values import refuse_samples

#: The columns of a table ``(images, boxes, columns)``. Samples of zeros fill up each image's boxes.
BOX, LABEL, PRESENT = slice(0, 4), 4, 5
#: Objects have one more. Detections have a score and a probability, and once they are selected,
#: an outer box; then only those that are kept are present.
CROWD = 6
SCORE, PROB, OUTER = 6, 7, slice(8, 12)

_MOST_LABELS = 1_000_000
_TO_CORNERS = (
    'Boxes must be (x1, y1, x2, y2) in pixels; torchvision.ops.box_convert(boxes, "xywh", "xyxy") '
    "converts COCO's."
)
_ADVICE = {
    "detections": "For another form, as DETR's, pass an output_fn with its post-processing.",
    "targets": "For another form, convert them in a batch_fn.",
}


def holds_boxes(value: Any) -> bool:
    """Tell whether a value is a list with a dict of boxes for each image, as torchvision has."""
    first = value[0] if isinstance(value, (list, tuple)) and value else None
    return isinstance(first, Mapping) and "boxes" in _with_boxes(first)


def _with_boxes(image: Any) -> Any:
    """Complete the target that torchvision's COCO wrapper gives for an image without objects."""
    only_id = isinstance(image, Mapping) and list(image) == ["image_id"]
    return {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)} if only_id else image


def check_iou(iou: Any) -> float:
    """Give the overlap that counts as a match: above 0, and at most 1."""
    if not 0 < (number := check_number(iou, "iou")) <= 1:
        raise ValueError(f"iou must be above 0 and at most 1, got {iou!r}. The usual is 0.5.")
    return number


def check_images(images: Any, name: str, keys: Sequence[str] = ("boxes", "labels")) -> None:
    """Require a list of dicts with these keys. ``name`` is "detections" or "targets"."""
    is_list = isinstance(images, list | tuple)
    for image in map(_with_boxes, images) if is_list else [images]:
        if not (is_list and isinstance(image, Mapping) and all(key in image for key in keys)):
            found = (
                f"the keys {list(image)}" if isinstance(image, Mapping) else type(image).__name__
            )
            raise TypeError(
                f"Expected the {name} as a list with a dict for each image, holding {list(keys)}; "
                f"got {found}{'' if is_list else ' in place of the list'}. {_ADVICE[name]}"
            )


def _columns(image: Mapping[str, Any], keys: Sequence[str], names: list[str] | None) -> Tensor:
    """Give one image's rows of a table: its boxes, their labels, ones, and the entries ``keys``."""
    layout = getattr(image["boxes"], "format", "XYXY")  # torchvision's BoundingBoxes know theirs
    boxes, labels = as_tensor(image["boxes"], "boxes").detach(), image["labels"]
    if getattr(layout, "name", layout) != "XYXY" or (boxes.numel() and boxes.shape[1:] != (4,)):
        raise ValueError(f"Got {layout} boxes of shape {tuple(boxes.shape)}. {_TO_CORNERS}")
    if holds_text(labels):
        labels = from_names(labels, require_names(names, labels), multilabel=False)
    count = boxes.numel() // 4
    given = {"labels": labels} | {key: image.get(key, torch.zeros(count)) for key in keys}
    rows = torch.ones(count, PRESENT + 1 + len(keys), dtype=torch.float64, device="cpu")
    rows[:, BOX] = boxes.reshape(count, 4).cpu()
    for place, (key, values) in zip((LABEL, SCORE, PROB), given.items(), strict=False):
        column = as_tensor(values, key).detach().flatten()
        if len(column) != count:
            raise ValueError(f"An image has {count} boxes but {len(column)} {key}; give one each.")
        rows[:, place] = column.cpu()
    return rows


def _table(images: Any, keys: Sequence[str], names: list[str] | None = None) -> Tensor:
    empty = torch.zeros(1, PRESENT + 1 + len(keys), dtype=torch.float64, device="cpu")
    rows = [*(_columns(image, keys, names) for image in images), empty]  # never a width of 0
    table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)[:-1]
    labels = table[..., LABEL]
    refuse_samples(
        ~((labels >= 0) & (labels < _MOST_LABELS) & (labels == labels.round())),
        f"A label is no whole number from 0 to {_MOST_LABELS - 1:,}",
        "Give each box its class index, and drop any padding.",
    )
    return table


def detection_table(images: Any, probs: str = "scores") -> Tensor:
    """Give a detector's output as a table, with the entry ``probs`` as the probabilities."""
    check_images(images, "detections", list(dict.fromkeys(["boxes", "labels", "scores", probs])))
    own = [{**image, "probs": image[probs]} for image in images]
    table = _table(own, ("scores", "probs"))
    refuse_samples(
        (table[..., SCORE:] < 0) | (table[..., SCORE:] > 1),
        "A detection's score is not between 0 and 1",
        "If the scores are logits, apply a sigmoid.",
    )
    return table


def object_table(images: Any, names: list[str] | None = None) -> Tensor:
    """Give the true objects as a table. Their labels may be ``names``."""
    check_images(images, "targets")
    table = _table(map(_with_boxes, images), ("iscrowd",), names)
    refuse_inverted(~(sides(table) >= 0), "An object's box is NaN, or ends before it begins")
    return table


def sides(table: Tensor) -> Tensor:
    """Give the width and the height of each box."""
    return table[..., 2:4] - table[..., :2]


def refuse_inverted(bad: Tensor, problem: str) -> None:
    """Raise for the images that ``bad`` marks, whose boxes seem to be in another format."""
    refuse_samples(bad, problem, _TO_CORNERS)


def refuse_detections(value: Any, name: str) -> None:
    """Raise if a target or an output holds boxes, where the parts expect one tensor."""
    of_all = (
        isinstance(value, Mapping)
        and "logits" not in value
        and getattr(value.get("boxes"), "ndim", 0) == 3
    )
    if holds_boxes(value) or of_all or getattr(value, "pred_boxes", None) is not None:
        raise ValueError(
            f"{name} holds boxes. For object detection, use the rule DetectionControl(alpha) in a "
            "ConformalModel or a ConformalCallback; it takes a calibrator too."
        )
