"""Knowing a model again: digests of its ``state_dict``, its adapters and its activations."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._math.digest import digest, leaves_of, watched_leaves
from .._storage.fitted_module import FittedModule
from .._storage.settings import describe
from .._storage.state_format import HEADER
from .._torch.fsdp import reshard
from .._torch.private import (
    EXTRA_STATE,
    children,
    plain_name,
    uncompiled_name,
)
from .weights import own_weights, weights_of

#: Digests by name of ``weights``, and where a model has them of ``other_state`` and ``adapters``;
#: one of the ``contents`` of all three, in order and without names; one of the ``activations``.
#: ``unwatched`` lists what they leave out. ``depth`` is set where the modules around the weights
#: do more than hand a call on, and is how many of them there must then be.
Identity = dict[str, str]
DIFFERENCES = {
    "weights": "weights or BatchNorm statistics",
    "other_state": "quantised weights, extra state or settings",
    "adapters": "active PEFT adapters",
    "activations": "activation or pooling layers",
    "depth": "outer modules (which compute more than the network inside them)",
}
IDENTITY_KEYS = (*DIFFERENCES, "contents", "unwatched")
_ACTIVATIONS = {*nn.modules.activation.__all__, *nn.modules.pooling.__all__}


def other_state(model: nn.Module) -> dict[str, Any]:
    """Give what else the state dict holds, such as quantised weights and ``get_extra_state``."""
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
    """Give the modules that define ``get_extra_state``, by the name of that entry."""
    return {
        plain_name(path + EXTRA_STATE): module
        for path, module in model.named_modules(prefix="model", remove_duplicate=False)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def extra_state(holders: Mapping[str, nn.Module]) -> list[tuple[str, Any]]:
    """Give the present entries of modules :func:`with_extra_state`."""
    return [(name, module.get_extra_state()) for name, module in holders.items()]


class Identifier:
    """Made before a fit runs the model, to tell which extra state only keeps count of its use."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._before = self._extra_values()

    def _extra_values(self) -> dict[str, str]:
        entries = extra_state(with_extra_state(self._model))
        return {leaf[0]: digest([leaf]) for entry in entries for leaf in leaves_of(*entry)}

    def identity(self) -> Identity:
        """Give the model's identity, without the values that running it has changed."""
        changed = self._before.items() ^ self._extra_values().items()
        # A list that grows goes on growing, so it is left out whole.
        names = {re.sub(r"(\.\d+)+$", "", name) for name, _ in changed}
        return identify(self._model, sorted(names))


def unwatched(identity: Identity) -> list[str]:
    """Name the values that ``identity`` leaves out."""
    names: list[str] = json.loads(identity.get("unwatched", "[]"))
    return names


def is_adapter_layer(module: nn.Module) -> bool:
    """Tell whether a layer is one of PEFT's, which switch adapters without changing a weight."""
    return isinstance(getattr(type(module), "active_adapters", None), property)


def adapter_state(layer: Any) -> tuple[Any, ...]:
    """Say which adapters such a layer applies, and how strongly."""
    active, own = list(layer.active_adapters), vars(layer)
    scaling = own.get("scaling") if isinstance(own.get("scaling"), dict) else {}
    kind = type(layer)
    off = hasattr(kind, "disable_adapters") and layer.disable_adapters is True
    off = off or (
        hasattr(kind, "has_active_enabled_adapter") and not layer.has_active_enabled_adapter
    )
    return (active, off, [scaling.get(name) for name in active])


def identify(model: nn.Module, leave_out: Sequence[str] = ()) -> Identity:
    """Take a model's identity. Widening a dtype, moving or compiling it does not change that."""
    reshard(model)
    checksums: dict[int, str] = {}
    identity = {"weights": digest(sorted(weights_of(model).items()), checksums=checksums)}
    if others := other_state(model):
        identity["other_state"] = digest(sorted(others.items()), leave_out)
    layers = list(filter(is_adapter_layer, model.modules()))
    if layers:
        identity["adapters"] = digest([("", [adapter_state(layer) for layer in layers])])
    tensors = [tensor for module in _in_use(model) for _, tensor in sorted(own_weights(module))]
    contents = [
        [checksums.get(id(v)) if isinstance(v, Tensor) else v for _, v in leaves_of("", tensors)],
        _unnamed(others, leave_out, weights_of(model).values()),
        [state for state in map(_unnamed_adapter_state, layers) if state],
    ]
    identity["contents"] = digest([("", contents)])
    identity["activations"] = digest([("", list(filter(None, map(_activation, model.modules()))))])
    return identity | ({"unwatched": json.dumps(leave_out)} if leave_out else {})


def _in_use(model: nn.Module) -> list[nn.Module]:
    """List the modules, but for a head that PEFT keeps beside its trained copy. It is random."""
    replaced = [
        part
        for layer in model.modules()
        if is_adapter_layer(layer) and "modules_to_save" in children(layer)
        if not adapter_state(layer)[1]
        for part in layer.get_submodule("original_module").modules()
    ]
    return [module for module in model.modules() if module not in replaced]


def _unnamed(
    others: dict[str, Any], leave_out: Sequence[str], known: Iterable[Tensor]
) -> list[Any]:
    """List the values in :func:`other_state`. Fabric's wrapper shows the weights there again."""
    plain = (Tensor, nn.Parameter)
    places = {t.data_ptr() for t in known if type(t) in plain and t.layout == torch.strided}
    values = [value for _, value in watched_leaves(others.items(), leave_out)]
    return [
        value
        for value in values
        if not (
            type(value) in plain and value.layout == torch.strided and value.data_ptr() in places
        )
    ]


def _unnamed_adapter_state(layer: nn.Module) -> list[Any] | None:
    tables = [child for child in layer.children() if isinstance(child, nn.ModuleDict)]
    names = list(dict.fromkeys(name for table in tables for name in table))
    active, *rest = adapter_state(layer)
    return [[name in active for name in names], *rest] if names else None


def _activation(module: nn.Module) -> str | None:
    """Name the activation or pooling layer of ``torch.nn`` that a module is, if it is one."""
    kinds = [
        kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("torch.nn")
    ]
    if isinstance(module, torch.jit.ScriptModule):
        kinds = [str(module.original_name)]
    return next((name for name in kinds if name in _ACTIVATIONS), None)


def depth(model: nn.Module) -> int:
    """Count the modules, one within another, that each hold all of the model's weights."""
    paths = [name.split(".")[:-1] for name in weights_of(model)]
    levels = zip(*paths, strict=False)
    return len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))


def compare_identity(model: nn.Module, known: Identity) -> tuple[Identity, str | None]:
    """Take a model's identity, and say in words how it differs from a ``known`` one, if it does."""
    now = identify(model, unwatched(known)) | {k: v for k, v in known.items() if k == "depth"}
    odd = [key for key in DIFFERENCES if key in known and now.get(key) != known[key]]
    if known.get("contents") == now["contents"] and "weights" in odd:  # only the names differ
        unwrapped = depth(model) < int(known.get("depth", 0))
        odd = ["depth"] if unwrapped else [key for key in odd if key == "activations"]
    elif list(known) == odd == ["weights"]:  # older states name checkpointed layers otherwise
        weights = weights_of(model, rename=uncompiled_name)
        odd = [] if digest(sorted(weights.items())) == known["weights"] else odd
    return now, DIFFERENCES[odd[0]] if odd else None
