"""A SHA-256 of tensors and plain values, in whatever containers they come.

Saved calibrations hold such digests of their models. So the bytes that are hashed must never
change, or those calibrations would no longer recognise their models.
"""

import enum
import hashlib
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.fsdp import full_tensor, is_shard

#: The types whose ``repr`` says all about a value, and is the same in every process.
_PLAIN_TYPES = (bool, int, float, str, bytes, torch.dtype, enum.Enum, type(None))


def digest(
    entries: Iterable[tuple[str, Any]],
    leave_out: Sequence[str] = (),
    checksums: dict[int, str] | None = None,
) -> str:
    """Take the SHA-256 of named tensors, plain values and containers of those.

    Args:
        entries: Pairs of a name and a value, such as the items of a state dict.
        leave_out: The names to skip, each with all that lies within it.
        checksums: If given, it is filled with each tensor's shape and CRC, under the tensor's
            ``id``. That saves the caller from fetching the values a second time.
    """
    sha = hashlib.sha256()
    for name, value in leaves_except(entries, leave_out):
        if isinstance(value, Tensor):
            values = _comparable_values(value)
            memory = values.reshape(-1).contiguous().numpy().data
            sha.update(f"{name}{tuple(values.shape)}".encode())
            sha.update(memory)
            if checksums is not None:
                checksums[id(value)] = f"{tuple(values.shape)} {zlib.crc32(memory)}"
        elif isinstance(value, _PLAIN_TYPES):
            sha.update(f"{name}={value!r}".encode())
        else:  # any other object's repr may hold its address
            sha.update(f"{name}={type(value).__name__}".encode())
    return sha.hexdigest()


def _comparable_values(tensor: Tensor) -> Tensor:
    """Give a tensor's values whole, dense and on the CPU, with any floats as float32."""
    values = full_tensor(tensor).detach().cpu()
    values = values.dequantize() if values.is_quantized else values.to_dense()
    if values.is_floating_point():
        return values.float()
    return values


def leaves_except(
    entries: Iterable[tuple[str, Any]], leave_out: Sequence[str]
) -> Iterator[tuple[str, Any]]:
    """Yield the :func:`leaves_of` all entries, except those at or under a name in ``leave_out``."""
    skipped_prefixes = tuple(f"{name}." for name in leave_out)
    for entry_name, entry in entries:
        for name, leaf in leaves_of(entry_name, entry):
            if not f"{name}.".startswith(skipped_prefixes):
                yield name, leaf


def leaves_of(name: str, value: Any, depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Yield the tensors and plain values within ``value``, as pairs like ``("a.sizes.0", 3)``.

    Containers are always opened. Other objects are opened, by their public attributes, only
    ``depth`` levels deep; an object that is not opened is yielded as it is.
    """
    if _is_composed(value):
        attributes, settings = value.__tensor_flatten__()
        tensors = {attribute: getattr(value, attribute) for attribute in attributes}
        yield from leaves_of(name, [tensors, settings], depth)
    elif isinstance(value, (Tensor, *_PLAIN_TYPES)):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves_of(f"{name}.{key}", item, depth)
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from leaves_of(f"{name}.{position}", item, depth)
    elif isinstance(value, torch.ScriptObject):  # the packed weights of a quantised RNN
        yield from leaves_of(name, value.__getstate__(), depth)
    elif hasattr(value, "__array__"):
        yield from leaves_of(name, value.tolist(), depth)
    elif depth > 0 and hasattr(value, "__dict__") and not isinstance(value, type):
        public = {key: item for key, item in vars(value).items() if not key.startswith("_")}
        yield from leaves_of(name, public, depth - 1)
    else:
        yield name, value


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """List the plain tensors within one that :func:`_is_composed`. Any other tensor gives none."""
    if not _is_composed(tensor):
        return []
    return [value for _, value in leaves_of("", tensor) if isinstance(value, Tensor)]


def _is_composed(value: Any) -> bool:
    """Tell whether a tensor wraps other tensors, as a quantised one wraps integers and scales."""
    return (
        isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__") and not is_shard(value)
    )
