"""Picking the kept detections out of a detector's own dicts."""

from typing import Any

from torch import Tensor

from ..._torch.tensors import as_tensor

_OF_THE_IMAGE = ("image_id", "orig_size", "size")  # their length may equal the boxes' by chance


def kept_entries(key: str, values: Any, kept: Tensor) -> Any:
    """Keep those of an image's entries that belong to kept detections; others stay as they are."""
    if key in _OF_THE_IMAGE:
        return values
    if key in ("boxes", "labels", "scores") and not isinstance(values, Tensor):
        values = as_tensor(values, key)
    values = values.reshape(-1, 4) if key == "boxes" else values
    if isinstance(values, list) and len(values) == len(kept):
        return [value for value, stays in zip(values, kept.tolist(), strict=True) if stays]
    if getattr(values, "shape", ())[:1] == kept.shape:
        return values[kept.to(values.device) if isinstance(values, Tensor) else kept.numpy()]
    return values
