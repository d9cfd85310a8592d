"""A model's identity: digests of its state, its adapters and its activations, to know it again."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._math.digest import digest, leaves_except, leaves_of
from .._storage.fitted_module import FittedModule
from .._storage.settings import describe
from .._storage.state_format import HEADER
from .._torch.fsdp import reshard
from .._torch.private import EXTRA_STATE, children, plain_name, uncompiled_name
from .weights import own_weights, weights_of

#: A model's identity, as it is stored. It has these keys:
#:
#: - ``weights``: a digest of the parameters and saved buffers, with their names.
#: - ``other_state`` and ``adapters``: digests of the rest of the state dict, and of which PEFT
#:   adapters are active, for a model that has those.
#: - ``contents``: a digest of all three, in order and without names. It is the same for a model
#:   that was only wrapped in another module, or unwrapped.
#: - ``activations``: a digest of the types of the activation and pooling layers.
#: - ``unwatched``: a JSON list of the extra state that is left out, since calls change it.
#: - ``depth``: how many nested modules lie around all the weights. The fit adds it where those
#:   outer modules may not be taken away: they compute something themselves, or the fit refers to a
#:   submodule by its path.
Identity = dict[str, str]

#: For each key of an identity, the words by which a message says that it differs.
DIFFERENCES = {
    "weights": "weights or BatchNorm statistics",
    "other_state": "quantised weights, extra state or settings",
    "adapters": "active PEFT adapters",
    "activations": "activation or pooling layers",
    "depth": "outer modules (which compute more than the network inside them)",
}
IDENTITY_KEYS = (*DIFFERENCES, "contents", "unwatched")
_ACTIVATIONS = {*nn.modules.activation.__all__, *nn.modules.pooling.__all__}


def identify(model: nn.Module, leave_out: Sequence[str] = ()) -> Identity:
    """Take a model's identity, without the extra state that is named in ``leave_out``.

    The identity stays the same when the model is moved, compiled or cast to a wider dtype.
    """
    reshard(model)
    weights = weights_of(model)
    checksums: dict[int, str] = {}  # by each weight's id; digest fills it, to save a second read
    identity = {"weights": digest(sorted(weights.items()), checksums=checksums)}
    others = other_state(model)
    if others:
        identity["other_state"] = digest(sorted(others.items()), leave_out)
    adapter_layers = list(filter(is_adapter_layer, model.modules()))
    if adapter_layers:
        identity["adapters"] = digest([("", [adapter_state(layer) for layer in adapter_layers])])

    contents = [
        _unnamed_weights(model, checksums),
        _unnamed_other_state(others, leave_out, weights.values()),
        _unnamed_adapter_states(adapter_layers),
    ]
    identity["contents"] = digest([("", contents)])
    activations = [name for name in map(_activation_name, model.modules()) if name]
    identity["activations"] = digest([("", activations)])
    if leave_out:
        identity["unwatched"] = json.dumps(leave_out)
    return identity


def compare_identity(model: nn.Module, known: Identity) -> tuple[Identity, str | None]:
    """Take a model's identity, and say in words how it differs from a ``known`` one, if it does."""
    present = identify(model, unwatched(known))
    if "depth" in known:  # identify does not set it; it is compared below
        present["depth"] = known["depth"]
    differing = [key for key in DIFFERENCES if key in known and present.get(key) != known[key]]

    only_names_differ = "weights" in differing and known.get("contents") == present["contents"]
    if only_names_differ and depth(model) < int(known.get("depth", 0)):
        differing = ["depth"]
    elif only_names_differ:  # that is allowed, but the contents say nothing of the activations
        differing = [key for key in differing if key == "activations"]
    elif differing and list(known) == ["weights"]:
        # This identity is of format 1, whose names kept the prefix of activation checkpointing.
        weights = weights_of(model, rename=uncompiled_name)
        if digest(sorted(weights.items())) == known["weights"]:
            differing = []

    if differing:
        return present, DIFFERENCES[differing[0]]
    return present, None


def unwatched(identity: Identity) -> list[str]:
    """Name the extra state that an identity leaves out."""
    names: list[str] = json.loads(identity.get("unwatched", "[]"))
    return names


def depth(model: nn.Module) -> int:
    """Count the modules, one within another, that each hold all of the model's weights."""
    module_paths = [name.split(".")[:-1] for name in weights_of(model)]
    n_shared = 0
    for names_at_level in zip(*module_paths, strict=False):
        if len(set(names_at_level)) > 1:
            break
        n_shared += 1
    return n_shared


class ExtraStateTracker:
    """Finds the extra state that changes whenever a model runs, such as a count of its calls.

    Make it before the model is run, and call :meth:`identify` afterwards.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._before = self._digests()

    def identify(self) -> Identity:
        """Take the model's identity, without the values that running it has changed."""
        changed = self._before.items() ^ self._digests().items()
        # A list that grows goes on growing, so it is left out whole: "log.3" becomes "log".
        names = {re.sub(r"(\.\d+)+$", "", name) for name, _ in changed}
        return identify(self._model, sorted(names))

    def _digests(self) -> dict[str, str]:
        digests = {}
        for key, state in extra_state(with_extra_state(self._model)):
            for name, value in leaves_of(key, state):
                digests[name] = digest([(name, value)])
        return digests


# The state dict, beyond the weights


def other_state(model: nn.Module) -> dict[str, Any]:
    """Give what else the state dict holds, such as quantised weights and ``get_extra_state``."""
    entries = {plain_name(f"model.{key}"): value for key, value in model.state_dict().items()}
    metric_prefixes = []
    for path, module in model.named_modules(prefix="model", remove_duplicate=False):
        prefix = plain_name(f"{path}.")
        if is_metric(module):  # its sums do not affect the model's outputs
            metric_prefixes.append(prefix)
        if isinstance(module, FittedModule):
            # The model holds one of our modules, such as a calibrator. Replace its header in the
            # state dict by its settings alone, since the rest differs between processes.
            settings = describe(module)
            settings.pop("automatic", None)  # the names of the arguments that were left at None
            entries[prefix + HEADER] = settings
    weights = weights_of(model, remove_duplicate=False)
    return {
        key: value
        for key, value in entries.items()
        if key not in weights and not key.startswith(tuple(metric_prefixes)) and not is_lazy(value)
    }


def is_metric(module: nn.Module) -> bool:
    """Tell whether a module is one of torchmetrics', without importing that."""
    return hasattr(type(module), "metric_state")


def with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """Give the modules that define ``get_extra_state``, by the key of that entry."""
    return {
        plain_name(path + EXTRA_STATE): module
        for path, module in model.named_modules(prefix="model", remove_duplicate=False)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def extra_state(modules: Mapping[str, nn.Module]) -> list[tuple[str, Any]]:
    """Read the present extra state of the modules that :func:`with_extra_state` gave."""
    return [(key, module.get_extra_state()) for key, module in modules.items()]


# PEFT's adapters


class AdapterState(NamedTuple):
    """Which adapters a layer applies, and how strongly."""

    active: list[str]
    is_disabled: bool
    scalings: list[float | None]


def is_adapter_layer(module: nn.Module) -> bool:
    """Tell whether a layer is one of PEFT's, which switch adapters without changing a weight."""
    return isinstance(getattr(type(module), "active_adapters", None), property)


def adapter_state(layer: Any) -> AdapterState:
    """Read the state of one of PEFT's layers."""
    active = list(layer.active_adapters)
    scaling = vars(layer).get("scaling")
    if not isinstance(scaling, dict):
        scaling = {}
    is_disabled = hasattr(type(layer), "disable_adapters") and layer.disable_adapters is True
    if not is_disabled and hasattr(type(layer), "has_active_enabled_adapter"):
        is_disabled = not layer.has_active_enabled_adapter
    return AdapterState(active, is_disabled, [scaling.get(name) for name in active])


# The contents, without names


def _unnamed_weights(model: nn.Module, checksums: dict[int, str]) -> list[Any]:
    """List the checksum of each weight that is in use, in the order of the modules."""
    modules = _modules_in_use(model)
    weights = [tensor for module in modules for _, tensor in sorted(own_weights(module))]
    contents = []
    for _, value in leaves_of("", weights):  # a quantised weight has plain settings too
        if isinstance(value, Tensor):
            value = checksums.get(id(value))
        contents.append(value)
    return contents


def _modules_in_use(model: nn.Module) -> list[nn.Module]:
    """List the modules, without any that PEFT has replaced by a trained copy.

    PEFT keeps the original, such as a classifier's last layer, whose weights are random.
    """
    replaced: list[nn.Module] = []
    for layer in filter(is_adapter_layer, model.modules()):
        if "modules_to_save" in children(layer) and not adapter_state(layer).is_disabled:
            replaced += layer.get_submodule("original_module").modules()
    return [module for module in model.modules() if module not in replaced]


def _unnamed_other_state(
    others: dict[str, Any], leave_out: Sequence[str], weights: Iterable[Tensor]
) -> list[Any]:
    """List the values of :func:`other_state`, but not the weights, which Fabric repeats there."""
    addresses = {weight.data_ptr() for weight in weights if _is_plain_tensor(weight)}
    return [
        value
        for _, value in leaves_except(others.items(), leave_out)
        if not (_is_plain_tensor(value) and value.data_ptr() in addresses)
    ]


def _is_plain_tensor(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided


def _unnamed_adapter_states(layers: list[nn.Module]) -> list[list[Any]]:
    """List the layers' states without adapter names: a flag says whether each adapter is active."""
    states = []
    for layer in layers:
        adapter_dicts = [child for child in layer.children() if isinstance(child, nn.ModuleDict)]
        names = dict.fromkeys(name for adapters in adapter_dicts for name in adapters)
        state = adapter_state(layer)
        if names:
            is_active = [name in state.active for name in names]
            states.append([is_active, state.is_disabled, state.scalings])
    return states


def _activation_name(module: nn.Module) -> str | None:
    """Name the activation or pooling layer of ``torch.nn`` that a module is, if it is one."""
    if isinstance(module, torch.jit.ScriptModule):
        names = [str(module.original_name)]
    else:
        bases = type(module).__mro__
        names = [base.__name__ for base in bases if base.__module__.startswith("torch.nn")]
    return next((name for name in names if name in _ACTIVATIONS), None)
