"""A SHA-256 of tensors and plain values, in whatever containers they come."""

import enum
import hashlib
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.fsdp import gathered, is_shard

_PLAIN = (bool, int, float, str, bytes, torch.dtype, enum.Enum, type(None))


def _is_composed(value: Any) -> bool:
    """Tell whether a tensor stands for others, as a quantised one does for integers and scales."""
    return (
        isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__") and not is_shard(value)
    )


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """List the plain tensors that such a tensor is made of; none for any other."""
    if not _is_composed(tensor):
        return []
    return [value for _, value in leaves_of("", tensor) if isinstance(value, Tensor)]


def digest(
    entries: Iterable[tuple[str, Any]],
    leave_out: Sequence[str] = (),
    checksums: dict[int, str] | None = None,
) -> str:
    """Take the SHA-256 of named tensors, plain values and containers of those.

    ``checksums`` gets each tensor's shape and CRC by its ``id``, while its values are at hand.
    """
    sha = hashlib.sha256()
    for name, value in watched_leaves(entries, leave_out):
        if isinstance(value, Tensor):
            values = gathered(value).detach().cpu()
            values = values.dequantize() if values.is_quantized else values.to_dense()
            values = values.float() if values.is_floating_point() else values
            memory = values.reshape(-1).contiguous().numpy().data
            sha.update(f"{name}{tuple(values.shape)}".encode())
            sha.update(memory)
            if checksums is not None:
                checksums[id(value)] = f"{tuple(values.shape)} {zlib.crc32(memory)}"
        else:  # any other object's repr may hold its address
            shown = repr(value) if isinstance(value, _PLAIN) else type(value).__name__
            sha.update(f"{name}={shown}".encode())
    return sha.hexdigest()


def watched_leaves(
    entries: Iterable[tuple[str, Any]], leave_out: Sequence[str]
) -> Iterator[tuple[str, Any]]:
    skipped = tuple(f"{name}." for name in leave_out)
    leaves = (leaf for entry in entries for leaf in leaves_of(*entry))
    return (leaf for leaf in leaves if not f"{leaf[0]}.".startswith(skipped))


def leaves_of(name: str, value: Any, depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Yield the tensors and plain values within. ``depth`` bounds the way through objects."""
    if _is_composed(value):
        attributes, settings = value.__tensor_flatten__()
        parts = {attribute: getattr(value, attribute) for attribute in attributes}
        yield from leaves_of(name, [parts, settings], depth)
    elif isinstance(value, (Tensor, *_PLAIN)):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves_of(f"{name}.{key}", item, depth)
    elif isinstance(value, torch.ScriptObject):  # the packed weights of a quantised RNN
        yield from leaves_of(name, value.__getstate__(), depth)
    elif hasattr(value, "__array__"):
        yield from leaves_of(name, value.tolist(), depth)
    elif depth and hasattr(value, "__dict__") and not isinstance(value, type):
        public = {key: item for key, item in vars(value).items() if not key.startswith("_")}
        yield from leaves_of(name, public, depth - 1)
    else:
        yield name, value
