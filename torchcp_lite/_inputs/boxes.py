"""Detections and objects as padded tensors, and matching the one to the other as COCO does."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._math.arrays import CHUNK_VALUES, row_slices
from .._torch.tensors import as_tensor
from .arguments import check_number, refuse_rows
from .class_names import from_names, holds_text, require_names

#: The columns of a table ``(images, boxes, columns)``. Rows of zeros fill up each image's boxes.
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
    refuse_rows(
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
    refuse_rows(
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
    refuse_rows(bad, problem, _TO_CORNERS)


class Matches(NamedTuple):
    """How the detections of some images meet their objects."""

    #: ``(N, objects)``: which objects count, and the detection that found each, or else -1.
    counted: Tensor
    found_by: Tensor
    #: ``(N, detections)``: those that found an object, and those that count as right or wrong.
    right: Tensor
    judged: Tensor

    def of_finder(self, detections: Tensor) -> Tensor:
        """Give for each object the row of the detection that found it; zeros if none did."""
        places = self.found_by.clamp(min=0)[..., None].expand(-1, -1, detections.shape[2])
        return detections.gather(1, places) * (self.found_by >= 0)[..., None]


def match(detections: Tensor, objects: Tensor, iou: float) -> Matches:
    """Let each detection, by falling score, take the free object of its class that it fits best.

    One that takes none, but lies within a crowd region of its class, is neither right nor wrong.
    A detection's match does not depend on those of lower score, so it holds at every threshold.
    """
    if len(detections) != len(objects):
        raise ValueError(
            f"Got detections for {len(detections)} images and targets for {len(objects)}."
        )
    detections, objects = detections.cpu(), objects.cpu()
    present, counted = detections[..., PRESENT] != 0, _counted(objects)
    found_by, right = torch.full_like(counted, -1, dtype=torch.long), torch.zeros_like(present)
    in_crowd = torch.zeros_like(present)
    for part in row_slices(len(objects), 4 * present.shape[1] * counted.shape[1], CHUNK_VALUES):
        ours, theirs = detections[part], objects[part]
        pairs, overlaps, in_crowd[part] = _close_pairs(ours, theirs, iou)
        taken = _greedy(pairs, overlaps, ours[..., SCORE], theirs.shape[1])
        image, detection, target = pairs[taken].T
        found_by[part][image, target], right[part][image, detection] = detection, True
    return Matches(counted, found_by, right, present & (right | ~in_crowd))


def _counted(objects: Tensor) -> Tensor:
    """Mark the objects that are to be found: neither padding nor a crowd region."""
    return (objects[..., PRESENT] != 0) & (objects[..., CROWD] == 0)


def _close_pairs(detections: Tensor, objects: Tensor, iou: float) -> tuple[Tensor, Tensor, Tensor]:
    """List each ``(image, detection, object)`` that overlaps enough, and its IoU.

    The third result marks the detections that lie within a crowd region.
    """
    counted, is_crowd = _counted(objects), objects[..., CROWD] != 0
    in_crowd = torch.zeros(detections.shape[:2], dtype=torch.bool, device=detections.device)
    all_pairs, overlaps = [], []
    # A crowded image is compared a few detections at a time.
    for some in row_slices(max(1, detections.shape[1]), 4 * counted.numel(), CHUNK_VALUES):
        overlap = _overlap_within_classes(detections[:, some], objects)
        if is_crowd.any():
            area = sides(detections[:, some]).prod(-1)[..., None]
            object_area = sides(objects).prod(-1)[:, None]
            share_inside = overlap * (area + object_area) / (1 + overlap) / area
            in_crowd[:, some] = ((share_inside >= iou) & is_crowd[:, None]).any(dim=2)
        pairs = ((overlap >= iou) & counted[:, None]).nonzero()
        overlaps.append(overlap[pairs.unbind(dim=1)])
        pairs[:, 1] += some.start
        all_pairs.append(pairs)
    return torch.cat(all_pairs), torch.cat(overlaps), in_crowd


def _overlap_within_classes(detections: Tensor, objects: Tensor) -> Tensor:
    """Give the IoU of each detection with each object of its image, or 0 for another class."""
    from torchvision.ops import box_iou

    overlap: Tensor = box_iou(detections[..., BOX], objects[..., BOX])
    same_class = detections[..., LABEL, None] == objects[:, None, :, LABEL]
    return overlap.mul_(same_class & (detections[..., PRESENT, None] != 0))


def _greedy(pairs: Tensor, overlaps: Tensor, scores: Tensor, objects: int) -> list[int]:
    """Pick among ``(image, detection, object)`` so that no detection or object is used twice."""
    (image, detection, target), (count, width) = pairs.T, scores.shape
    keys = -target, -overlaps, detection, -scores[image, detection]
    order = np.lexsort([key.numpy() for key in keys])  # by the last key first
    ours, theirs = (image * width + detection).tolist(), (image * objects + target).tolist()
    used, found, taken = bytearray(count * width), bytearray(count * objects), []
    for place in order.tolist():
        if not (used[ours[place]] or found[theirs[place]]):
            used[ours[place]] = found[theirs[place]] = True
            taken.append(place)
    return taken
