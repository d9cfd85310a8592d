"""Picking the kept detections out of a detector's own dicts."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..._inputs.boxes import OUTER, PRESENT, PROB
from ..._torch.tensors import as_float, as_tensor, on_device_of

#: These entries describe a whole image, and are never cut down, even where their length happens to
#: equal the number of boxes.
_KEYS_OF_THE_IMAGE = ("image_id", "orig_size", "size")


def kept_detections(
    image: Mapping[str, Any], table: Tensor, *, with_probs: bool, with_outer_boxes: bool
) -> dict[str, Any]:
    """Cut one image's dict down to the kept detections, with their masks and the like.

    ``table`` holds that image's detections as a ``(boxes, columns)`` CPU tensor, with padding at
    the end (see ``_inputs/boxes.py``). Its ``PRESENT`` column marks the kept ones. The entries
    "probs" and "outer_boxes" come from the table, in the dtype and on the device of the boxes.
    """
    # Only the length, dtype and device of this tensor are used.
    boxes = on_device_of(image["boxes"], as_float(image["boxes"], "boxes").reshape(-1, 4))
    table = table[: len(boxes)]
    is_kept = table[:, PRESENT] != 0
    result = {key: _kept_values(key, values, is_kept) for key, values in image.items()}
    if with_probs:
        result["probs"] = table[:, PROB][is_kept].to(boxes.dtype).to(boxes.device)
    if with_outer_boxes:
        result["outer_boxes"] = table[:, OUTER][is_kept].to(boxes.dtype).to(boxes.device)
    return result


def _kept_values(key: str, values: Any, is_kept: Tensor) -> Any:
    """Cut down an entry that has a value for each detection. Leave any other as it is."""
    if key in _KEYS_OF_THE_IMAGE:
        return values
    if key in ("boxes", "labels", "scores") and not isinstance(values, Tensor):
        values = as_tensor(values, key)
    if key == "boxes":
        values = values.reshape(-1, 4)
    if isinstance(values, list) and len(values) == len(is_kept):
        return [value for value, kept in zip(values, is_kept.tolist(), strict=True) if kept]
    has_one_for_each = getattr(values, "shape", ())[:1] == is_kept.shape
    if not has_one_for_each:
        return values
    if isinstance(values, Tensor):
        return values[is_kept.to(values.device)]
    return values[is_kept.numpy()]
