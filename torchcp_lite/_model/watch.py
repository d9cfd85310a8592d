"""Telling at every call, and cheaply, whether a model is still the one that was calibrated."""

import itertools
import operator
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._running.runtime import half_dtypes
from .._torch import private
from .._torch.fsdp import reshard, sharded_modules
from .._torch.modules import clear_caches
from .._torch.tensors import is_tracing
from .checksums import Checksums, has_own_memory
from .identity import (
    DIFFERENCES,
    Identity,
    adapter_state,
    compare_identity,
    digest,
    extra_state,
    inner_tensors,
    is_adapter_layer,
    other_state,
    own_weights,
    unwatched,
    weights_of,
    with_extra_state,
)


class ModelWatch:
    """Knows a model's identity, and hashes it again only after a cheap sign of a change."""

    def __init__(self, identity: Identity, model: nn.Module | None = None) -> None:
        """Pass ``model`` only if it is known to have this identity."""
        self.identity = identity
        #: The last verdict of :meth:`difference`, for traced code, which cannot look.
        self.found: str | None = None
        #: The verdict when the calibration was loaded, for a wrapper that does not check weights.
        self._found_at_load: str | None = None
        self._detector = self._listed = None if model is None else ChangeDetector(model, identity)
        #: Whether weights were loaded since the last look. Only compiled code needs to be told.
        self.loaded_since = False
        self._hooks: list[Any] = []

    def difference(self, model: nn.Module, *, thorough: bool = False) -> str | None:
        """Say what of ``model`` has changed, after reading all of it.

        If ``thorough``, it is hashed again in any case, as all ranks of a divided model must.
        """
        detector = self._detector
        same = (
            detector is not None
            and detector.unchanged(model)
            and detector.checksums.all_unchanged()
        )
        if not same:
            clear_caches(model)  # they may date from other weights
        if thorough or not same:
            now, self.found = compare_identity(model, self.identity)
            if not same:
                self._detector = self._listed = ChangeDetector(model, self.identity)
            if self.found is None:  # an older state knew less, and names may have changed
                self.identity = now
        return self.found

    def look_after_loading(self, model: nn.Module) -> str | None:
        """Say what of ``model`` differs, and keep that for calls that do not look."""
        self._found_at_load = self.difference(model)
        return self._found_at_load

    def verdict(self, model: nn.Module, *, look: bool) -> str | None:
        """Say what has changed, after a quick ``look`` if that is wanted and possible."""
        if look and torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            return self._difference_in_export()
        if is_tracing():
            return self.found if look else self._found_at_load
        if not look:  # the right weights may have been loaded since
            return self._found_at_load and self.look_after_loading(model)
        detector = self._detector
        if (
            not self.found
            and detector
            and detector.unchanged(model)
            and detector.checksums.next_unchanged()
        ):
            return None
        self._detector = None if self.found is None else detector
        return self.difference(model)

    def look_before_compiling(self, model: nn.Module) -> None:
        """Check the model now, and have a later ``load_state_dict`` into any of it noted."""
        self.difference(model)
        self.loaded_since = False
        for handle in self._hooks:
            handle.remove()
        holders = [module for module in model.modules() if own_weights(module)]
        self._hooks = [
            m.register_load_state_dict_post_hook(_LoadHook(self)) for m in {model, *holders}
        ]

    def _difference_in_export(self) -> str | None:
        """An exporter has put stand-ins into the model, so this reads the tensors listed before."""
        if self.found is None and self._detector is not None:
            with private.outside_export():
                same = digest(sorted(self._detector.weights.items())) == self.identity["weights"]
            return None if same else DIFFERENCES["weights"]
        return self.found

    def detector(self, model: nn.Module, *, checked: bool) -> "ChangeDetector":
        """Give the lists of ``model``. ``checked`` says that :meth:`verdict` has just seen it."""
        if checked and self._detector is not None:
            return self._detector
        if self._listed is None or not self._listed.same_modules(model):
            # Kept apart, since nothing vouches for these weights.
            self._listed = ChangeDetector(model, self.identity, reads=False)
        return self._listed


class _LoadHook:
    """Tells a watch of a load. A copy or a pickle of the model gets one that does nothing."""

    def __init__(self, watch: ModelWatch | None = None) -> None:
        self._watch = watch and weakref.ref(watch)

    def __call__(self, module: nn.Module, keys: object) -> None:
        if watch := self._watch and self._watch():
            watch.loaded_since = True

    def __reduce__(self) -> tuple[Any, ...]:
        return _LoadHook, ()


class ChangeDetector:
    """A model's modules and tensors, listed once, and what shows a change to them.

    That is another object or address, or a write that torch has counted. For those that it does
    not count, through ``.data`` or by a fused optimiser, there are the ``checksums``.
    """

    def __init__(self, model: nn.Module, identity: Identity, *, reads: bool = True) -> None:
        self.modules = list(model.modules())
        self._sharded = sharded_modules(self.modules)
        reshard(model)
        self.weights = weights_of(model)
        self._composed = list(filter(inner_tensors, self.weights.values()))
        self._inner = self._read_inner()
        tensors = [*self.weights.values(), *self._inner]
        self._may_move_itself = True
        self.half_dtypes = half_dtypes(model)
        self._children = _Tables(map(private.children, self.modules))
        self._tensors = _Tables(
            table(module)
            for module in self.modules
            for table in (private.parameters, private.buffers)
        )
        self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self._addressed = list(filter(has_own_memory, tensors))
        self._adapters = list(filter(is_adapter_layer, self.modules))
        self._holders = _holders_of_other_state(model)
        self._extra, self._unwatched = with_extra_state(model), unwatched(identity)
        self._marks, self._held = self._read_marks(), self._read_held()
        self.checksums = Checksums(tensors if reads else [])

    def same_modules(self, model: nn.Module) -> bool:
        """Tell whether ``modules`` still lists ``model``."""
        return model is self.modules[0] and self._children.unchanged()

    def unchanged(self, model: nn.Module) -> bool:
        """Tell whether no cheap sign has changed. Only then may the checksums be read."""
        for module in self._sharded:
            module.reshard()
        return (
            self.same_modules(model)
            and self._tensors.unchanged()
            and (not self._composed or _same_objects(self._read_inner(), self._inner))
            and self._read_marks() == self._marks
            and (not self._holders or _same_objects(self._read_held(), self._held))
        )

    def follow_own_moves(self) -> None:
        """After a call, accept that it has moved the weights, as ``flatten_parameters`` does.

        The checksums go on comparing their values. A model that stays in place is not asked again.
        """
        if not self._may_move_itself:
            return
        versions, addresses, *_ = self._read_marks()
        self._may_move_itself = addresses != self._marks[1]
        if self._may_move_itself:
            self._marks[:2] = versions, addresses
            self.checksums.follow_moves()

    def _read_inner(self) -> list[Tensor]:
        return [inner for tensor in self._composed for inner in inner_tensors(tensor)]

    def _read_marks(self) -> list[Any]:
        return [
            list(map(private.version, self._counted)),
            list(map(Tensor.data_ptr, self._addressed)),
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
