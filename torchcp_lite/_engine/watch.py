"""Telling at every call, and cheaply, whether a model is still the one that was calibrated."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._core import torch_private as private
from .._core.fsdp import reshard, sharded_modules
from .._core.modules import clear_caches
from .._core.tensors import is_tracing
from .fingerprint import (
    Identity,
    adapter_state,
    digest,
    extra_state,
    identify,
    is_adapter_layer,
    other_state,
    own_weights,
    released_digest,
    unwatched,
    weights_of,
    with_extra_state,
)
from .runtime import half_dtypes

_PROBED_BYTES = 32  # at the start and in the middle of each tensor
_GRAD = operator.attrgetter("grad")
_DIFFERENCES = {
    "weights": "weights or BatchNorm statistics",
    "other_state": "quantised weights, extra state or settings",
    "adapters": "active PEFT adapters",
}


class ModelWatch:
    """Knows a model's identity, and hashes it again only after a cheap sign of a change."""

    def __init__(self, identity: Identity, model: nn.Module | None = None) -> None:
        """Pass ``model`` only if it is known to have this identity."""
        self.identity = identity
        #: The last verdict of :meth:`difference`, for code that cannot or need not look.
        self.found: str | None = None
        self._signs = self._listed = None if model is None else ChangeDetector(model, identity)

    def difference(self, model: nn.Module, *, thorough: bool = False) -> str | None:
        """What of ``model`` is not as it was, if anything."""
        signs = self._signs
        if thorough or self.found or signs is None or not signs.unchanged(model):
            clear_caches(model)  # they may date from other weights
            now, signs = (
                identify(model, unwatched(self.identity)),
                ChangeDetector(model, self.identity),
            )
            odd = [key for key, value in self.identity.items() if now.get(key) != value]
            if list(self.identity) == odd == ["weights"]:
                odd = [] if released_digest(model) == self.identity["weights"] else odd
            self.found = _DIFFERENCES[odd[0]] if odd else None
            self._signs = self._listed = signs
            if not odd:  # an older state knew the weights alone
                self.identity = now
        return self.found

    def verdict(self, model: nn.Module, *, look: bool) -> str | None:
        """Give the :meth:`difference` if a ``look`` is wanted and possible, and else the last."""
        if look and torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            return self._difference_in_export()
        return self.difference(model) if look and not is_tracing() else self.found

    def _difference_in_export(self) -> str | None:
        """An exporter has put stand-ins into the model, so this reads the tensors listed before."""
        if self.found is None and self._signs is not None:
            with private.outside_export():
                same = digest(sorted(self._signs.weights.items())) == self.identity["weights"]
            return None if same else _DIFFERENCES["weights"]
        return self.found

    def signs(self, model: nn.Module, *, checked: bool) -> "ChangeDetector":
        """The lists of ``model``. ``checked`` says that :meth:`difference` has just seen it."""
        if checked and self._signs is not None:
            return self._signs
        if self._listed is None or not self._listed.same_modules(model):
            # Kept apart, since nothing vouches for these weights.
            self._listed = ChangeDetector(model, self.identity)
        return self._listed


class ChangeDetector:
    """A model's modules and tensors, listed once, and what shows a change to them.

    That is another object or address, a counted write, and since fused optimisers do not count
    theirs, a change among a few probed values or, off the CPU, a new gradient.
    """

    def __init__(self, model: nn.Module, identity: Identity) -> None:
        self.modules = list(model.modules())
        self._sharded = sharded_modules(self.modules)
        reshard(model)
        tensors = [tensor for module in self.modules for _, tensor in own_weights(module)]
        tensors = [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)]
        self.weights = weights_of(model)
        self.half_dtypes = half_dtypes(model)
        self._children = _Tables(map(private.children, self.modules))
        self._tensors = _Tables(
            table(module)
            for module in self.modules
            for table in (private.parameters, private.buffers)
        )
        self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self._addressed = [
            t for t in tensors if type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided
        ]
        self._adapters = list(filter(is_adapter_layer, self.modules))
        self._holders = _holders_of_other_state(model)
        self._extra, self._unwatched = with_extra_state(model), unwatched(identity)
        probes = {id(tensor): _probes(tensor) for tensor in self._addressed}
        self._probes = list(itertools.chain.from_iterable(probes.values()))
        learning = [t for t in tensors if isinstance(t, nn.Parameter) and t.is_leaf]
        self._unprobed = [tensor for tensor in learning if not probes.get(id(tensor))]
        self._marks, self._probed = self._read_marks(), b"".join(self._probes)
        self._held = self._read_held()

    def same_modules(self, model: nn.Module) -> bool:
        """Whether ``modules`` still lists ``model``."""
        return model is self.modules[0] and self._children.unchanged()

    def unchanged(self, model: nn.Module) -> bool:
        """Whether nothing has changed. The probes come last, once their memory is known."""
        for module in self._sharded:
            module.reshard()
        return (
            self.same_modules(model)
            and self._tensors.unchanged()
            and self._read_marks() == self._marks
            and (not self._holders or _same_objects(self._read_held(), self._held))
            and b"".join(self._probes) == self._probed
        )

    def _read_marks(self) -> list[Any]:
        grads = [grad for grad in map(_GRAD, self._unprobed) if grad is not None]
        return [
            list(map(private.version, self._counted)),
            list(map(Tensor.data_ptr, self._addressed)),
            [(id(grad), grad.is_inference() or private.version(grad)) for grad in grads],
            list(map(adapter_state, self._adapters)),
            self._extra and digest(extra_state(self._extra), self._unwatched),
        ]

    def _read_held(self) -> list[Any]:
        return [v for module in self._holders for k, v in vars(module).items() if k != "training"]


class _Tables:
    """Live views of some dicts' values, and the objects that were in them."""

    def __init__(self, tables: Iterable[Any]) -> None:
        views = [t.values() if isinstance(t, dict) else _ScriptedView(t) for t in tables]
        self._views, self._empty = list(filter(None, views)), [v for v in views if not v]
        self._objects = list(itertools.chain.from_iterable(self._views))

    def unchanged(self) -> bool:
        now = list(itertools.chain.from_iterable(self._views))
        return _same_objects(now, self._objects) and not any(self._empty)


class _ScriptedView:
    """TorchScript's tables give a list of their values, which does not follow them."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __iter__(self) -> Iterator[Any]:
        yield from self._table.values()


def _same_objects(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _holders_of_other_state(model: nn.Module) -> list[nn.Module]:
    """Quantised layers keep their weights in attributes, and our own parts their settings."""
    keys = [key for key in other_state(model) if not key.endswith(private.EXTRA_STATE)]
    paths = {key.rpartition(".")[0] for key in keys}
    named = model.named_modules(prefix="model")
    return [module for path, module in named if private.plain_name(f"{path}.")[:-1] in paths]


def _probes(tensor: Tensor) -> list[memoryview]:
    packed = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    if not (tensor.is_cpu and tensor.is_floating_point() and packed and tensor.numel()):
        return []
    # Through DLPack, since .numpy() would forbid the tensor ever to be resized.
    flat = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    memory = np.from_dlpack(flat).data
    middle = len(memory) // 2 // _PROBED_BYTES * _PROBED_BYTES
    return [memory[start : start + _PROBED_BYTES] for start in {0, middle}]
