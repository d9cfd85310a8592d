"""Turning whatever users hold into tensors, and small questions of dtype, device and tracing."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

#: A tensor, a NumPy array, a pandas column or frame, or nested lists.
ArrayLike: TypeAlias = Any
#: The floating-point types of 16 bits.
HALF_DTYPES = (torch.float16, torch.bfloat16)
#: NumPy's letters for the dtypes of real numbers: bool, signed, unsigned and floating-point.
NUMERIC_KINDS = "biuf"


def as_tensor(value: ArrayLike, name: str) -> Tensor:
    """Give ``value`` as a tensor, which may share its memory.

    A tensor on MPS is moved to the CPU, since MPS has no float64. ``name`` is what an error message
    calls the value.
    """
    if type(value) is not Tensor:
        refuse_masked(value, name)
    if isinstance(value, Tensor):
        if value.is_complex():
            raise TypeError(
                f"{name} holds complex numbers; expected real ones. Pass its absolute value, or "
                "torch.view_as_real of it to get two real targets."
            )
        if type(value) is not Tensor and not is_tracing() and is_plain_subclass(value):
            # A subclass such as MONAI's MetaTensor has metadata for each sample, which later
            # operations would not keep in order.
            return as_tensor(value.as_subclass(Tensor), name)
        if value.is_mps:
            return value.cpu()
        return value
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        return as_tensor(_stacked(value, name), name)
    return _from_numpy(_numeric_array(value, name))


def refuse_masked(value: ArrayLike, name: str) -> None:
    """Raise for masked entries. A conversion would drop the mask, and count what lies under it."""
    if isinstance(value, Tensor):
        masked = isinstance(value, torch.masked.MaskedTensor)
    elif isinstance(value, (list, tuple)):
        holds_arrays = bool(value) and isinstance(value[0], np.ndarray)
        masked = holds_arrays and any(map(np.ma.is_masked, value))
    else:
        masked = isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)
    if masked:
        raise ValueError(
            f"{name} has masked entries; expected plain values. Drop those samples, or for targets "
            "fill them with a value that you pass as ignore_index, where that is an option."
        )


def is_plain_subclass(tensor: Tensor) -> bool:
    """Tell whether a tensor holds its own values, so that it can be viewed as a plain ``Tensor``.

    A subclass that wraps other tensors, as a ``DTensor`` does, has its own ``__torch_dispatch__``.
    """
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def _stacked(tensors: Sequence[Any], name: str) -> Tensor:
    if any(getattr(tensor, "shape", None) != tensors[0].shape for tensor in tensors):
        raise ValueError(
            f"{name} is a list of tensors with different shapes; expected one array. "
            "If they are batches, join them with torch.cat."
        )
    return torch.stack(list(tensors))


def _numeric_array(value: ArrayLike, name: str) -> np.ndarray[Any, Any]:
    """Give ``value`` as an array of real numbers, or raise an error that says what it holds."""
    if isinstance(value, Mapping):
        first_keys = list(value)[:4]
        entries = " or ".join(f'result["{key}"]' for key in reversed(first_keys))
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
    if array.dtype.kind in NUMERIC_KINDS:
        return array

    for item in array.flat:
        if isinstance(item, str | bytes):
            raise TypeError(
                f"{name} holds text such as {str(item)!r}; expected numbers. Turn class names into "
                "the indices of the model's output columns: "
                "[class_names.index(name) for name in labels]."
            )
    not_numbers = TypeError(
        f"{name} is a {type(value).__name__} of {array.dtype} values; expected a tensor, array or "
        "list of real numbers, with none missing."
    )
    if array.dtype.kind != "O" or array.ndim == 0:
        raise not_numbers
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise not_numbers from error


def _from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    """Do what ``torch.from_numpy`` does, with a copy where torch cannot use the array as it is."""
    is_wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1
    if is_wide_unsigned:  # few of torch's operations take these
        array = array.astype(np.int64)
    has_odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if has_odd_strides or not array.flags.writeable or not array.dtype.isnative:
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def as_float(value: ArrayLike, name: str) -> Tensor:
    """Give ``value`` as a float32 or float64 tensor."""
    return at_least_float32(as_tensor(value, name))


def at_least_float32(values: Tensor) -> Tensor:
    """Give ``values`` in float32 at least, since half precision is too coarse to compute in."""
    if values.dtype in (torch.float32, torch.float64):
        return values
    return values.float()


def per_sample(values: Tensor) -> Tensor:
    """Flatten ``(N, ...)`` values to ``(N, E)``, with all the entries of a sample side by side."""
    if values.ndim == 1:
        return values[:, None]
    return values.flatten(1)


def numpy_view(values: Tensor) -> np.ndarray[Any, Any]:
    """Give a read-only NumPy view of a caller's CPU tensor.

    ``.numpy()`` would forbid the caller ever to resize that tensor.
    """
    if values.is_neg():
        values = values.resolve_neg()
    return np.from_dlpack(_DLPackExport(values))


class _DLPackExport:
    """Hands a tensor to ``np.from_dlpack``, at a quarter of the cost of ``Tensor.__dlpack__``."""

    __slots__ = ("values",)

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def __dlpack__(self, **options: Any) -> Any:
        return torch.to_dlpack(self.values)  # type: ignore[attr-defined]


def to_device_async(values: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to a device. From the host, that does not wait for the device's other work."""
    return values.to(device, non_blocking=values.is_cpu and device.type != "mps")


def working_device(tensor: Tensor) -> torch.device:
    """Give the device to compute on: the tensor's own, unless that is MPS, which has no float64."""
    if tensor.is_mps:
        return torch.device("cpu")
    return tensor.device


def on_device_of(original: ArrayLike, result: Tensor) -> Tensor:
    """Move ``result`` to the device of ``original``, to undo :func:`as_tensor`'s move off MPS."""
    if not isinstance(original, Tensor) or original.device == result.device:
        return result
    if result.dtype == torch.float64:  # MPS has no float64
        result = result.float()
    return result.to(original.device)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Keep a surrounding autocast from rounding the package's own matrix products."""
    if device.type == "meta":
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


def is_tracing() -> bool:
    """Tell whether a compiler or an exporter is recording, so that values cannot steer the code."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


def is_readable(values: Tensor) -> bool:
    """Tell whether reading ``values`` is free: nothing traces, and no device must be waited for."""
    return not is_tracing() and values.is_cpu
