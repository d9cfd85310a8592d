"""Matching detections to objects, as COCO does."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._inputs.boxes import BOX, CROWD, LABEL, PRESENT, SCORE, sides
from .._math.arrays import CHUNK_VALUES, row_slices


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
