"""Going through the tensors in a batch or an output, whatever containers hold them."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._torch.modules import device_of
from .._torch.tensors import as_tensor, is_tracing


def from_array(value: Any, model: nn.Module | None = None) -> Any:
    """A numeric NumPy array as a tensor, on the device of ``model``; anything else as it is."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return as_tensor(value.copy(), "The input").to(None if model is None else device_of(model))
    return value


def with_tensors(output: Any) -> Any:
    """Turn the NumPy arrays that another runtime gives, alone or in a container, into tensors."""
    if type(output) in (list, tuple):
        return type(output)(map(from_array, output))
    return (
        {k: from_array(v) for k, v in output.items()}
        if type(output) is dict
        else from_array(output)
    )


def from_arrays(
    args: tuple[Any, ...], kwargs: dict[str, Any], model: nn.Module
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Take NumPy arrays among a call's arguments as they are taken in batches."""
    named = {name: from_array(value, model) for name, value in kwargs.items()}
    return tuple(from_array(value, model) for value in args), named


def entries_of(value: Any) -> dict[Any, Any] | None:
    """What a container or a batch object holds, by key, position or attribute; else None."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, (Tensor, np.ndarray, nn.Module, type)):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if callable(getattr(value, "to", None)) and callable(getattr(value, "to_dict", None)):
        return dict(value.to_dict())  # a graph batch
    own = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    return own if any(isinstance(item, Tensor) for item in own.values()) else None


def name_of(key: Any, container: Any, name: str) -> str:
    """The expression for one of the :func:`entries_of` a ``container`` called ``name``."""
    indexed = isinstance(container, Mapping) or isinstance(key, int)
    return f"{name}[{key!r}]" if indexed else f"{name}.{key}"


def named_values(value: Any, name: str, depth: int = 6) -> Iterator[tuple[str, Any]]:
    """``value`` and all within it, each with the expression that reaches it."""
    yield name, value
    for key, item in ((depth and entries_of(value)) or {}).items():
        yield from named_values(item, name_of(key, value, name), depth - 1)


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors among those."""
    return (pair for pair in named_values(value, name) if isinstance(pair[1], Tensor))


def requires_grad(value: Any) -> bool:
    """Tell whether any tensor within requires grad."""
    if isinstance(value, Tensor):
        return value.requires_grad
    if isinstance(value, (list, tuple, dict)):  # what a compiler can follow, and the fastest
        return any(requires_grad(v) for v in (value.values() if isinstance(value, dict) else value))
    return not is_tracing() and any(t.requires_grad for _, t in named_tensors(value, ""))


def map_movable(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply ``function`` to all within that has ``.to``, and keep the containers' types.

    Lightning's ``apply_to_collection`` refuses frozen dataclasses, and calls a mapping's
    constructor, which may take other arguments.
    """
    if callable(getattr(value, "to", None)):
        result = function(value)
        return value if result is None else result
    if isinstance(value, (list, tuple)):
        items = [map_movable(item, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        own_type = type(value) is not dict and isinstance(value, MutableMapping)
        mapped: Any = copy.copy(value) if own_type else dict(value)
        for key, item in value.items():  # Hugging Face's outputs forbid update
            mapped[key] = map_movable(item, function)
        return mapped
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for key, item in (entries_of(value) or {}).items():
            object.__setattr__(twin, key, map_movable(item, function))  # it may be frozen
        return twin
    return value if (tensor := from_array(value)) is value else function(tensor)


def moved(value: Any, device: torch.device | None) -> Any:
    """``value`` on ``device``, if there is one, with NumPy arrays as tensors."""
    return map_movable(value, lambda item: item if device is None else item.to(device))


def copied(value: Any) -> Any:
    """A copy that no edit of ``value`` can reach."""
    return map_movable(value, _copy)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def outline(value: Any) -> str:
    """The structure of a batch or an output, for an error message."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, (list, tuple)):
        more = f", ... {len(value)} in all" if len(value) > 6 else ""
        return "(" + ", ".join(map(outline, value[:6])) + more + ")"
    kind = type(value).__name__
    if (entries := entries_of(value)) is None:
        return kind
    inside = ", ".join(f"{key!r}: {outline(item)}" for key, item in entries.items())
    return f"{'' if isinstance(value, Mapping) else kind}{{{inside}}}"


def is_image_list(value: Any) -> bool:
    """Tell whether a value is a list of ``(C, H, W)`` tensors, as a detector takes its images."""
    images = value if isinstance(value, list | tuple) else ()
    return bool(images) and all(isinstance(one, Tensor) and one.ndim == 3 for one in images)
