"""The cheap signs that a model has changed, which can be read at every call."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .._math.digest import digest, inner_tensors
from .._torch import private
from .._torch.fsdp import reshard, sharded_modules
from .checksums import Checksums, has_own_memory
from .identity import (
    Identity,
    adapter_state,
    extra_state,
    is_adapter_layer,
    other_state,
    unwatched,
    with_extra_state,
)
from .weights import half_dtypes, weights_of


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
