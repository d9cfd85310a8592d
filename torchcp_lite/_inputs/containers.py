"""Going through the tensors in a batch or an output, whatever containers hold them."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._torch.modules import device_of
from .._torch.tensors import NUMERIC_KINDS, as_tensor, is_tracing

_ITEMS_IN_AN_OUTLINE = 6


# Looking into containers


def entries_of(value: Any) -> dict[Any, Any] | None:
    """Give what a container or a batch object holds, by key, position or attribute name.

    Any other value gives None.
    """
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, (Tensor, np.ndarray, nn.Module, type)):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if callable(getattr(value, "to", None)) and callable(getattr(value, "to_dict", None)):
        return dict(value.to_dict())  # a batch of graphs, as PyTorch Geometric's
    attributes = getattr(value, "__dict__", {})
    public = {name: item for name, item in attributes.items() if not name.startswith("_")}
    if any(isinstance(item, Tensor) for item in public.values()):
        return public
    return None


def entry_expression(key: Any, container: Any, name: str) -> str:
    """Write the expression for an entry of a container called ``name``, such as ``batch['x']``."""
    if isinstance(container, Mapping) or isinstance(key, int):
        return f"{name}[{key!r}]"
    return f"{name}.{key}"


def named_values(value: Any, name: str, depth: int = 6) -> Iterator[tuple[str, Any]]:
    """Yield ``value`` and all within it, as pairs like ``("batch['x']", tensor)``."""
    yield name, value
    if depth == 0:
        return
    entries = entries_of(value)
    if entries is None:
        return
    for key, item in entries.items():
        yield from named_values(item, entry_expression(key, value, name), depth - 1)


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors within ``value``, as pairs like ``("batch['x']", tensor)``."""
    return ((path, item) for path, item in named_values(value, name) if isinstance(item, Tensor))


def requires_grad(value: Any) -> bool:
    """Tell whether any tensor within ``value`` requires grad."""
    if isinstance(value, Tensor):
        return value.requires_grad
    # A compiler can follow the plain containers, and this is also the fastest way through them.
    if isinstance(value, dict):
        return any(requires_grad(item) for item in value.values())
    if isinstance(value, (list, tuple)):
        return any(requires_grad(item) for item in value)
    if is_tracing():  # a compiler cannot look into other objects, so they count as having no grad
        return False
    return any(tensor.requires_grad for _, tensor in named_tensors(value, ""))


def is_pandas(value: Any) -> bool:
    """Tell whether a value is a data frame or a series, without importing pandas."""
    return hasattr(type(value), "iloc")


def is_image_list(value: Any) -> bool:
    """Tell whether a value is a list of ``(C, H, W)`` tensors, as a detector takes its images."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(item, Tensor) and item.ndim == 3 for item in value)


def outline(value: Any) -> str:
    """Describe the structure of a batch or an output, as in ``(float32[8, 3], int64[8])``."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        dtype = str(value.dtype).removeprefix("torch.")
        return f"{dtype}{list(value.shape)}"
    if isinstance(value, (list, tuple)):
        inside = ", ".join(map(outline, value[:_ITEMS_IN_AN_OUTLINE]))
        if len(value) > _ITEMS_IN_AN_OUTLINE:
            inside += f", ... {len(value)} in all"
        return f"({inside})"
    entries = entries_of(value)
    if entries is None:
        return type(value).__name__
    inside = ", ".join(f"{key!r}: {outline(item)}" for key, item in entries.items())
    if isinstance(value, Mapping):
        return "{" + inside + "}"
    return type(value).__name__ + "{" + inside + "}"


# Moving and copying what containers hold


def map_movable(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply ``function`` to each tensor, or other object with a ``.to`` method, within ``value``.

    Lists, tuples, mappings and dataclasses are entered and keep their types, except that a
    read-only mapping becomes a dict. Numeric NumPy arrays are turned into tensors first.

    Lightning's ``apply_to_collection`` would not do: it refuses frozen dataclasses, and calls a
    mapping's constructor, which may take other arguments.
    """
    if callable(getattr(value, "to", None)):
        result = function(value)
        if result is None:  # the object has changed itself in place
            return value
        return result
    if isinstance(value, (list, tuple)):
        items = [map_movable(item, function) for item in value]
        if hasattr(value, "_fields"):  # a named tuple
            return type(value)(*items)
        return type(value)(items)
    if isinstance(value, Mapping):
        keeps_its_type = type(value) is not dict and isinstance(value, MutableMapping)
        mapped: Any = copy.copy(value) if keeps_its_type else dict(value)
        for key, item in value.items():  # key by key, since Hugging Face's outputs refuse update()
            mapped[key] = map_movable(item, function)
        return mapped
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        mapped = copy.copy(value)
        fields = entries_of(value) or {}
        for name, item in fields.items():
            object.__setattr__(mapped, name, map_movable(item, function))  # it may be frozen
        return mapped
    tensor = array_to_tensor(value)
    if tensor is value:  # it was no numeric array
        return value
    return function(tensor)


def moved_to(value: Any, device: torch.device | None) -> Any:
    """Move all within ``value`` to ``device``, if there is one. NumPy arrays become tensors."""
    if device is None:
        return map_movable(value, lambda item: item)
    return map_movable(value, lambda item: item.to(device))


def copied(value: Any) -> Any:
    """Copy ``value`` with the tensors within, so that later edits in place do not reach the copy.

    NumPy arrays become tensors. An object that :func:`map_movable` does not enter is not copied.
    """
    return map_movable(value, _copy)


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    return copy.deepcopy(value)


# NumPy arrays among a model's inputs and outputs


def array_to_tensor(value: Any, model: nn.Module | None = None) -> Any:
    """Copy a numeric NumPy array into a tensor on the device of ``model``. Leave anything else."""
    if not (isinstance(value, np.ndarray) and value.dtype.kind in NUMERIC_KINDS):
        return value
    tensor = as_tensor(value.copy(), "The input")
    if model is None:
        return tensor
    return tensor.to(device_of(model))


def arguments_to_tensors(
    args: tuple[Any, ...], kwargs: dict[str, Any], model: nn.Module
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Turn the NumPy arrays among a call's arguments into tensors, as is done in batches."""
    kwargs = {name: array_to_tensor(value, model) for name, value in kwargs.items()}
    args = tuple(array_to_tensor(value, model) for value in args)
    return args, kwargs


def output_to_tensors(output: Any) -> Any:
    """Turn an output of NumPy arrays, such as onnxruntime gives, into one of tensors."""
    if type(output) in (list, tuple):
        return type(output)(map(array_to_tensor, output))
    if type(output) is dict:
        return {key: array_to_tensor(item) for key, item in output.items()}
    return array_to_tensor(output)
