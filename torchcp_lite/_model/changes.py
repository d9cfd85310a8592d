"""The cheap signs that a model has changed, which can be read at every call."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .._math.digest import digest, inner_tensors
from .._torch import private
from .._torch.fsdp import reshard, sharded_modules
from .checksums import Checksums
from .identity import (
    Identity,
    adapter_state,
    extra_state,
    is_adapter_layer,
    other_state,
    unwatched,
    with_extra_state,
)
from .weights import half_dtypes, has_own_memory, plain_module_name, weights_of


class ChangeSigns:
    """A model's modules and tensors, listed once, and what would show a change to them.

    A change shows as another object or address, or as a write that torch has counted. Torch does
    not count writes through ``.data`` or by a fused optimiser; the ``checksums`` find those.

    ``identity`` only says which extra state to ignore. Without ``with_checksums`` the checksums
    cover no tensor, and so cost nothing.
    """

    def __init__(
        self, model: nn.Module, identity: Identity, *, with_checksums: bool = True
    ) -> None:
        reshard(model)
        self.modules = list(model.modules())
        self.weights = weights_of(model)
        self.half_dtypes = half_dtypes(model)
        self._sharded_modules = sharded_modules(self.modules)

        # Which objects the modules hold.
        self._children = _WatchedDicts(map(private.children, self.modules))
        self._tensors = _WatchedDicts(
            [*map(private.parameters, self.modules), *map(private.buffers, self.modules)]
        )
        # A composed weight stands for inner tensors, as a quantised one for integers and scales.
        self._composed_weights = list(filter(inner_tensors, self.weights.values()))
        self._inner_tensors = self._read_inner_tensors()
        self._other_state_holders = _holders_of_other_state(model)
        self._held_objects = self._read_held_objects()

        # Whether the tensors were written to or moved.
        tensors = [*self.weights.values(), *self._inner_tensors]
        self._versioned = [tensor for tensor in tensors if not tensor.is_inference()]
        self._versions = self._read_versions()
        self._addressed = list(filter(has_own_memory, tensors))
        self._addresses = self._read_addresses()
        self._may_move_itself = True  # until a call has left every address as it was
        self.checksums = Checksums(tensors if with_checksums else [])

        # The state that is no tensor.
        self._adapter_layers = list(filter(is_adapter_layer, self.modules))
        self._adapter_states = list(map(adapter_state, self._adapter_layers))
        self._with_extra_state = with_extra_state(model)
        self._unwatched = unwatched(identity)
        self._extra_state = self._read_extra_state()

    def same_modules(self, model: nn.Module) -> bool:
        """Tell whether ``modules`` still lists the modules of ``model``."""
        return model is self.modules[0] and self._children.unchanged()

    def unchanged(self, model: nn.Module) -> bool:
        """Tell whether no cheap sign has changed.

        Only then may the checksums be read, since they view the memory at the old addresses.
        """
        # After a call, FSDP may still show gathered copies in place of the listed tensors.
        for module in self._sharded_modules:
            module.reshard()
        if not (self.same_modules(model) and self._tensors.unchanged()):
            return False
        if self._read_versions() != self._versions or self._read_addresses() != self._addresses:
            return False
        # This runs at every prediction, so it skips quickly what most models do not have.
        if self._composed_weights and not _same_objects(
            self._read_inner_tensors(), self._inner_tensors
        ):
            return False
        if self._other_state_holders and not _same_objects(
            self._read_held_objects(), self._held_objects
        ):
            return False
        if list(map(adapter_state, self._adapter_layers)) != self._adapter_states:
            return False
        return self._read_extra_state() == self._extra_state

    def follow_own_moves(self) -> None:
        """Accept that the model's last call has moved its weights, as ``flatten_parameters`` does.

        The checksums go on comparing the weights' values. Once a call has moved nothing, this
        method does nothing any more.
        """
        if not self._may_move_itself:
            return
        addresses = self._read_addresses()
        if addresses == self._addresses:
            self._may_move_itself = False
            return
        self._addresses = addresses
        self._versions = self._read_versions()
        self.checksums.follow_moves()

    def _read_versions(self) -> list[int]:
        return list(map(private.write_count, self._versioned))

    def _read_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._addressed))

    def _read_inner_tensors(self) -> list[Tensor]:
        return [inner for weight in self._composed_weights for inner in inner_tensors(weight)]

    def _read_held_objects(self) -> list[Any]:
        held = []
        for module in self._other_state_holders:
            held += [value for name, value in vars(module).items() if name != "training"]
        return held

    def _read_extra_state(self) -> str | None:
        if not self._with_extra_state:
            return None
        return digest(extra_state(self._with_extra_state), self._unwatched)


class _WatchedDicts:
    """Tells whether some dicts still hold the very objects that they held at first."""

    def __init__(self, dicts: Iterable[Any]) -> None:
        views = [_live_values(table) for table in dicts]
        # Most are empty, and it is quicker to see that they still are than to go through them.
        self._filled_views = [view for view in views if view]
        self._empty_views = [view for view in views if not view]
        self._objects = list(itertools.chain.from_iterable(self._filled_views))

    def unchanged(self) -> bool:
        objects = list(itertools.chain.from_iterable(self._filled_views))
        return _same_objects(objects, self._objects) and not any(self._empty_views)


def _live_values(table: Any) -> Iterable[Any]:
    """Give a view of a dict's values that follows its changes."""
    if isinstance(table, dict):
        return table.values()
    return _ScriptedValues(table)


class _ScriptedValues:
    """A live view of the values of TorchScript's stand-in for a dict, whose ``values`` copies."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __iter__(self) -> Iterator[Any]:
        yield from self._table.values()


def _same_objects(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _holders_of_other_state(model: nn.Module) -> list[nn.Module]:
    """List the modules that keep state in attributes, as quantised layers and calibrators do."""
    keys = [key for key in other_state(model) if not key.endswith(private.EXTRA_STATE)]
    paths = {key.rpartition(".")[0] for key in keys}
    modules = model.named_modules(prefix="model")
    return [module for path, module in modules if plain_module_name(path) in paths]
