"""Going through a user's loader without leaving a trace, and dividing it among processes."""

import copy
import functools
import gc
import itertools
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Sampler,
)

from .._math.draws import isolated_generators
from .._torch.private import drop_iterator

Loader = Iterable[Any]

_MOST_OBJECTS, _MOST_ENTRIES = 1000, 32
_CHANGEABLE = (
    *(list, tuple, dict, set, deque, np.ndarray, Tensor),
    *(torch.Generator, np.random.Generator, np.random.RandomState, random.Random),
)


def with_own_workers(loader: Loader) -> Loader:
    """Copy a DataLoader to start afresh, whatever pass the original is in or would resume.

    The copy has workers of its own, since starting persistent ones changes a loader's later draws.
    """
    if isinstance(loader, DataLoader):
        loader = copy.copy(loader)
        drop_iterator(loader)
    return loader


def with_own_samplers(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Copy a DataLoader's samplers, which may count epochs or shuffle what they hold.

    It raises if they hold what cannot be copied, such as an iterator.
    """
    own = copy.copy(loader)
    copies = {id(loader.dataset): loader.dataset}  # what was shared stays shared
    for name in ("sampler", "batch_sampler"):  # DataLoader forbids setting them
        vars(own)[name] = _copy_sampler(getattr(loader, name), copies)
    own.generator = copy.deepcopy(loader.generator, copies)
    return own


def _copy_sampler(sampler: Any, copies: dict[int, Any]) -> Any:
    if id(sampler) in copies:
        return copies[id(sampler)]
    attributes = getattr(sampler, "__dict__", {})
    if any(isinstance(value, Iterator) for value in (sampler, *attributes.values())):
        raise TypeError("An iterator cannot be copied.")
    twin = copies[id(sampler)] = copy.copy(sampler)
    for name, value in attributes.items():
        if isinstance(value, Sampler) or "sampler" in f"{name} {type(value).__name__}".lower():
            vars(twin)[name] = _copy_sampler(value, copies)
        elif isinstance(value, _CHANGEABLE):
            vars(twin)[name] = copy.deepcopy(value, copies)
    if "next_yielded" in attributes:  # torchdata's would resume a pass
        twin.next_yielded = None
    return twin


@contextmanager
def seeded_loader(loader: Loader, seed: int) -> Iterator[Loader]:
    """Give ``loader`` the same order every time, and leave it and every generator as they were.

    That includes the generators which its sampler, its data set or their transforms hold.
    """
    loader = with_own_workers(loader)
    if isinstance(loader, DataLoader):
        with suppress(Exception):  # a sampler that cannot be copied is read itself
            loader = with_own_samplers(loader)
    restorers = list(filter(None, map(_restorer, reachable(loader))))
    try:
        with isolated_generators(seed):
            yield loader
    finally:
        for restore in restorers:
            restore()


def _restorer(item: Any) -> Callable[[], object] | None:
    """For a random generator or a stream's place, give what puts it back into its present state."""
    if isinstance(item, IterableDataset):
        counters = {name: value for name, value in vars(item).items() if type(value) is int}
        if not hasattr(item, "state_dict"):  # it keeps no place, and may count what it has cached
            counters = {name: value for name, value in counters.items() if "epoch" in name}
        return functools.partial(vars(item).update, counters)
    if isinstance(item, torch.Generator | np.random.RandomState):
        return functools.partial(item.set_state, item.get_state())  # type: ignore[arg-type]
    if isinstance(item, np.random.Generator):
        return functools.partial(setattr, item.bit_generator, "state", item.bit_generator.state)
    return (
        functools.partial(item.setstate, item.getstate()) if type(item) is random.Random else None
    )


def reachable(root: Any) -> Iterator[Any]:
    """Yield the objects near ``root``, nearest first. Of a long container only a few are taken."""
    waiting, seen = deque([root]), {id(root)}
    while waiting:
        yield (item := waiting.popleft())
        inside = item if isinstance(item, list | tuple | dict) else getattr(item, "__dict__", ())
        if len(seen) < _MOST_OBJECTS and not isinstance(item, type | types.ModuleType):
            values = inside.values() if isinstance(inside, dict) else inside
            if isinstance(item, types.FunctionType | types.MethodType):  # a transform, say
                held = gc.get_referents(*item.__closure__ or ())
                values = [*held, getattr(item, "__self__", None)]
            new = {
                id(value): value
                for value in itertools.islice(values, _MOST_ENTRIES)
                if not isinstance(value, int | float | str | None)
            }
            waiting += [value for key, value in new.items() if key not in seen]
            seen |= new.keys()


def is_indexed(loader: Loader) -> bool:
    """Tell whether a loader's batches can be known by their indices, without loading them."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def is_stream(loader: Loader) -> bool:
    """Tell whether only going through a loader shows what it holds."""
    return not is_indexed(loader) and not isinstance(loader, Sequence)


class Shard(NamedTuple):
    """One process's share of a loader, and how its samples are numbered among all."""

    batches: Loader
    #: Seeds whatever the loader and the model draw.
    seed: int
    #: The numbers of each batch's samples, where they are known from its indices.
    numbers: list[Tensor] | None = None
    #: Otherwise this process's sample j has the number ``offset + stride * j``.
    offset: int = 0
    stride: int = 1
    #: Where every process meets every batch: this one's turn, and the number of processes.
    turn: tuple[int, int] = (0, 1)
    most_batches: int | None = None

    def numbers_of(self, batch: int, seen: int, count: int) -> Tensor:
        """Number the ``count`` samples of a batch, which ``seen`` others came before."""
        if self.numbers is None:
            return self.offset + self.stride * torch.arange(seen, seen + count)
        known = self.numbers[batch]  # a collate_fn may have dropped samples, or made more
        return known[torch.arange(count) * len(known) // max(1, count)]


def batch_indices(loader: Any) -> list[list[Any]]:
    """List the indices of each batch that a DataLoader would load now."""
    # A DataLoader draws its workers' seed before its sampler shuffles.
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    if loader.batch_sampler is None:
        return [[key] for key in loader.sampler]
    return [list(batch) for batch in loader.batch_sampler]


def with_batches(loader: Any, batches: list[list[Any]]) -> Any:
    """Copy a DataLoader, to load just these batches of indices."""
    own = copy.copy(loader)
    if loader.batch_sampler is None:  # each item is a batch
        vars(own)["sampler"] = [key for batch in batches for key in batch]
    else:
        vars(own)["batch_sampler"] = batches  # DataLoader forbids setting it
    return own


def first_item(loader: Any) -> list[Any]:
    """Load the first item of a DataLoader's data set, or take the first batch of a list."""
    if not is_indexed(loader):
        return list(loader[:1])
    with suppress(LookupError), seeded_loader(with_batches(loader, [[0]]), 0) as batches:
        return list(batches)
    return []


def _identity(key: Any) -> tuple[int, str]:
    """Make any key of a data set hashable and sortable."""
    key = key.tolist() if isinstance(key, Tensor | np.ndarray | np.generic) else key
    return (key, "") if isinstance(key, int) else (0, repr(key))


def planned_shard(
    loader: Any, seed: int, plans: list[list[list[Any]]], rank: int, most_batches: int | None
) -> Shard:
    """Choose a rank's batches, from the :func:`batch_indices` that each rank's sampler names.

    Where they name the same samples, the batches of rank 0 are dealt out. Otherwise the sampler
    has divided them already, and only the repeats that even out the ranks are dropped.
    """
    world = len(plans)
    named = [{_identity(key) for batch in plan for key in batch} for plan in plans]
    whole = plans[0] if all(keys == named[0] for keys in named) else None
    if type(loader.sampler) is DistributedSampler and loader.batch_size:
        # One process's batches, for its results to the last bit. Other samplers may group by size.
        indices = sorted({key for plan in plans for batch in plan for key in batch})
        whole = list(BatchSampler(indices, loader.batch_size, drop_last=False))
    if whole is not None:
        batches = whole[:most_batches]
        sizes = [len(batch) for batch in batches]
        numbers = list(torch.arange(sum(sizes)).split(sizes))
        owners = [place % world for place in range(len(batches))]
    else:
        unused = {key: number for number, key in enumerate(sorted(set().union(*named)))}
        batches, numbers, owners = [], [], []
        turns = sorted((j, owner) for owner, plan in enumerate(plans) for j in range(len(plan)))
        for j, owner in turns[:most_batches]:
            found = [(key, unused.pop(_identity(key), None)) for key in plans[owner][j]]
            if new := [pair for pair in found if pair[1] is not None]:
                batches.append([key for key, _ in new])
                numbers.append(torch.tensor([number for _, number in new]))
                owners.append(owner)
    if loader.batch_sampler is None:  # each item is a batch, of a size that only loading tells
        return Shard(with_batches(loader, batches), seed, turn=(rank, world))
    mine = [place for place, owner in enumerate(owners) if owner == rank]
    own = with_batches(loader, [batches[place] for place in mine])
    return Shard(own, seed, [numbers[place] for place in mine])
