"""Knowing a model again: digests of all that its ``state_dict`` holds, and of its adapters."""

import enum
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.fsdp import gathered, reshard
from .._core.settings import describe
from .._core.state import FittedModule
from .._core.state_format import HEADER
from .._core.torch_private import (
    EXTRA_STATE,
    buffers,
    parameters,
    plain_name,
    uncompiled_name,
    unsaved_buffers,
)

#: ``weights``, and where a model has them, ``other_state``, ``adapters`` and ``unwatched``.
Identity = dict[str, str]

_PLAIN = (bool, int, float, str, bytes, torch.dtype, enum.Enum, type(None))


def own_weights(module: nn.Module) -> list[tuple[str, Tensor]]:
    """The module's parameters and saved buffers, without its children's."""
    return [
        (name, tensor)
        for name, tensor in (*parameters(module).items(), *buffers(module).items())
        if tensor is not None and name not in unsaved_buffers(module)
    ]


def weights_of(
    model: nn.Module, remove_duplicate: bool = True, rename: Callable[[str], str] = plain_name
) -> dict[str, Tensor]:
    """The parameters and saved buffers."""
    return {
        rename(f"{path}.{name}"): tensor
        for path, module in model.named_modules(prefix="model", remove_duplicate=remove_duplicate)
        for name, tensor in own_weights(module)
        if not nn.parameter.is_lazy(tensor)
    }


def other_state(model: nn.Module) -> dict[str, Any]:
    """What else the state dict holds, such as quantised weights and ``get_extra_state``."""
    known = weights_of(model, remove_duplicate=False)
    named = model.named_modules(prefix="model", remove_duplicate=False)
    modules = {plain_name(f"{path}."): module for path, module in named}
    # A metric's sums have no part in the model's outputs.
    idle = tuple(path for path, module in modules.items() if hasattr(type(module), "metric_state"))
    entries = {plain_name(f"model.{key}"): value for key, value in model.state_dict().items()}
    # Of the headers of our own parts, only the settings: the rest differs between processes.
    entries |= {
        path + HEADER: {key: value for key, value in describe(module).items() if key != "automatic"}
        for path, module in modules.items()
        if isinstance(module, FittedModule)
    }
    return {
        key: value
        for key, value in entries.items()
        if key not in known and not key.startswith(idle) and not nn.parameter.is_lazy(value)
    }


def with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that define ``get_extra_state``, by the name of that entry."""
    return {
        plain_name(path + EXTRA_STATE): module
        for path, module in model.named_modules(prefix="model", remove_duplicate=False)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def extra_state(holders: Mapping[str, nn.Module]) -> list[tuple[str, Any]]:
    """The present entries of modules :func:`with_extra_state`."""
    return [(name, module.get_extra_state()) for name, module in holders.items()]


class Identifier:
    """Made before a fit runs the model, to tell which extra state only keeps count of its use."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._before = self._extra_values()

    def _extra_values(self) -> dict[str, str]:
        entries = extra_state(with_extra_state(self._model))
        return {leaf[0]: digest([leaf]) for entry in entries for leaf in _leaves(*entry)}

    def identity(self) -> Identity:
        """The model's identity, without the values that running it has changed."""
        changed = self._before.items() ^ self._extra_values().items()
        # A list that grows goes on growing, so it is left out whole.
        names = {re.sub(r"(\.\d+)+$", "", name) for name, _ in changed}
        return identify(self._model, sorted(names))


def unwatched(identity: Identity) -> list[str]:
    """The names of the values that ``identity`` leaves out."""
    names: list[str] = json.loads(identity.get("unwatched", "[]"))
    return names


def is_adapter_layer(module: nn.Module) -> bool:
    """Whether it is one of PEFT's, which switch adapters without changing a weight."""
    return isinstance(getattr(type(module), "active_adapters", None), property)


def adapter_state(layer: Any) -> tuple[Any, ...]:
    """Which adapters such a layer applies, and how strongly."""
    active, own = list(layer.active_adapters), vars(layer)
    scaling = own.get("scaling") if isinstance(own.get("scaling"), dict) else {}
    kind = type(layer)
    off = hasattr(kind, "disable_adapters") and layer.disable_adapters is True
    off = off or (
        hasattr(kind, "has_active_enabled_adapter") and not layer.has_active_enabled_adapter
    )
    return (active, off, [scaling.get(name) for name in active])


def identify(model: nn.Module, leave_out: Sequence[str] = ()) -> Identity:
    """SHA-256 digests of values. Widening a dtype, moving or compiling does not change them."""
    reshard(model)
    identity = {"weights": digest(sorted(weights_of(model).items()))}
    if others := other_state(model):
        identity["other_state"] = digest(sorted(others.items()), leave_out)
    if layers := list(filter(is_adapter_layer, model.modules())):
        identity["adapters"] = digest([("", [adapter_state(layer) for layer in layers])])
    return identity | ({"unwatched": json.dumps(leave_out)} if leave_out else {})


def released_digest(model: nn.Module) -> str | None:
    """The weights' digest with checkpointed layers named as older states have them, if any."""
    weights = weights_of(model, rename=uncompiled_name)
    return None if weights.keys() == weights_of(model).keys() else digest(sorted(weights.items()))


def digest(entries: Iterable[tuple[str, Any]], leave_out: Sequence[str] = ()) -> str:
    """SHA-256 of named tensors, plain values and containers of those."""
    sha, skipped = hashlib.sha256(), tuple(f"{name}." for name in leave_out)
    for name, value in (leaf for entry in entries for leaf in _leaves(*entry)):
        if f"{name}.".startswith(skipped):
            continue
        if isinstance(value, Tensor):
            values = gathered(value).detach().cpu()
            values = values.dequantize() if values.is_quantized else values.to_dense()
            values = values.float() if values.is_floating_point() else values
            sha.update(f"{name}{tuple(values.shape)}".encode())
            sha.update(values.reshape(-1).contiguous().numpy().data)
        else:  # any other object's repr may hold its address
            shown = repr(value) if isinstance(value, _PLAIN) else type(value).__name__
            sha.update(f"{name}={shown}".encode())
    return sha.hexdigest()


def _leaves(name: str, value: Any, depth: int = 3) -> Iterator[tuple[str, Any]]:
    """The tensors and plain values within. ``depth`` bounds the way through objects' attributes."""
    if isinstance(value, (Tensor, *_PLAIN)):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}.{key}", item, depth)
    elif isinstance(value, torch.ScriptObject):  # the packed weights of a quantised RNN
        yield from _leaves(name, value.__getstate__(), depth)
    elif hasattr(value, "__array__"):
        yield from _leaves(name, value.tolist(), depth)
    elif depth and hasattr(value, "__dict__") and not isinstance(value, type):
        public = {key: item for key, item in vars(value).items() if not key.startswith("_")}
        yield from _leaves(name, public, depth - 1)
    else:
        yield name, value
