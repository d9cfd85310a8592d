"""From whatever users hold to tensors, and back to their device."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

#: A tensor, a NumPy array, a pandas column or frame, or nested lists.
ArrayLike: TypeAlias = Any


def as_tensor(value: ArrayLike, name: str) -> Tensor:
    """``value`` as a tensor on a device that has float64. It may share memory with ``value``."""
    if type(value) is not Tensor:
        refuse_masked(value, name)
    if isinstance(value, Tensor):
        if value.is_complex():
            raise TypeError(
                f"{name} holds complex numbers; expected real ones. Pass its absolute value, or "
                "torch.view_as_real of it to get two real targets."
            )
        if type(value) is not Tensor and not is_tracing() and is_plain_subclass(value):
            # MONAI's, say, keeps metadata for each sample, which no later step keeps in order.
            return as_tensor(value.as_subclass(Tensor), name)
        return value.cpu() if value.is_mps else value
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        if any(getattr(item, "shape", None) != value[0].shape for item in value):
            raise ValueError(
                f"{name} is a list of tensors with different shapes; expected one array. "
                "If they are batches, join them with torch.cat."
            )
        return as_tensor(torch.stack(list(value)), name)
    array = _numeric_array(value, name)
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)
    shareable = array.flags.writeable and array.dtype.isnative
    if not shareable or any(step < 0 or step % array.itemsize for step in array.strides):
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def is_plain_subclass(tensor: Tensor) -> bool:
    """Tell whether a tensor holds its own values, and is no subclass that stands for others."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def refuse_masked(value: ArrayLike, name: str) -> None:
    """Converting would drop the mask, and count whatever lies under it."""
    if isinstance(value, Tensor):
        masked = isinstance(value, torch.masked.MaskedTensor)
    elif isinstance(value, (list, tuple)):
        masked = (
            bool(value) and isinstance(value[0], np.ndarray) and any(map(np.ma.is_masked, value))
        )
    else:
        masked = isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)
    if masked:
        raise ValueError(
            f"{name} has masked entries; expected plain values. Drop those samples, or for targets "
            "fill them with a value that you pass as ignore_index, where that is an option."
        )


def _numeric_array(value: ArrayLike, name: str) -> np.ndarray[Any, Any]:
    if isinstance(value, Mapping):
        entries = " or ".join(f'result["{key}"]' for key in reversed(list(value)[:4]))
        raise TypeError(
            f"{name} is a {type(value).__name__}; expected one tensor or array. Of a wrapper's "
            f"result, pass {entries}."
        )
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} has samples of different lengths; expected a rectangular array of numbers."
        ) from error
    if array.dtype.kind in "biuf":
        return array
    text = next((item for item in array.flat if isinstance(item, str | bytes)), None)
    if text is not None:
        raise TypeError(
            f"{name} holds text such as {str(text)!r}; expected numbers. Turn class names into the "
            "indices of the model's output columns: [class_names.index(name) for name in labels]."
        )
    problem = TypeError(
        f"{name} is a {type(value).__name__} of {array.dtype} values; expected a tensor, array or "
        "list of real numbers, with none missing."
    )
    if array.dtype.kind != "O" or array.ndim == 0:
        raise problem
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise problem from error


def widen(values: Tensor) -> Tensor:
    """``values`` in float32 at least: half precision is too coarse to compute in."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def as_float(value: ArrayLike, name: str) -> Tensor:
    """``value`` as a float32 or float64 tensor."""
    return widen(as_tensor(value, name))


class _Exported:
    """A tensor for ``np.from_dlpack``, at a quarter of the cost of its own ``__dlpack__``."""

    __slots__ = ("values",)

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def __dlpack__(self, **options: Any) -> Any:
        return torch.to_dlpack(self.values)  # type: ignore[attr-defined]


def viewed(values: Tensor) -> np.ndarray[Any, Any]:
    """A caller's CPU tensor, read-only. ``.numpy()`` would forbid it ever to be resized."""
    return np.from_dlpack(_Exported(values.resolve_neg() if values.is_neg() else values))


def sent(values: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to a device. From the host, that does not wait for the device's other work."""
    return values.to(device, non_blocking=values.is_cpu and device.type != "mps")


def working_device(tensor: Tensor) -> torch.device:
    """Where to compute for ``tensor``: Apple's MPS has no float64."""
    return torch.device("cpu") if tensor.is_mps else tensor.device


def on_device_of(original: ArrayLike, result: Tensor) -> Tensor:
    """``result`` on the device that ``original`` came from."""
    if not isinstance(original, Tensor) or original.device == result.device:
        return result
    return (result.float() if result.dtype == torch.float64 else result).to(original.device)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Keeps a surrounding autocast from rounding our own matrix products."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def is_tracing() -> bool:
    """Whether a compiler or exporter is recording, so that values cannot steer the code."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


def is_readable(values: Tensor) -> bool:
    """Whether ``values`` can be looked at for free: no tracing, and no device to wait for."""
    return not is_tracing() and values.is_cpu


def per_sample(values: Tensor) -> Tensor:
    """``(N, ...)`` as ``(N, E)``."""
    return values[:, None] if values.ndim == 1 else values.flatten(1)


HALF = (torch.float16, torch.bfloat16)
