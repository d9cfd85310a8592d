"""Going through a user's loader without leaving a trace."""

import copy
import functools
import gc
import itertools
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Sampler,
)

from .._torch.generators import isolated_generators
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


def check_loader(loader: Any, name: str, needs_targets: bool = True) -> None:
    """Require an iterable of batches, and not the data set or the arrays themselves."""
    is_data = isinstance(loader, Tensor | np.ndarray | Dataset | str)
    if isinstance(loader, tuple | list) and loader:  # (x, y) itself, without the list around it
        is_data = all(isinstance(item, Tensor | np.ndarray) for item in loader)
        if is_data and not needs_targets:  # but for a pair, they are batches of inputs alone
            is_data = len(loader) == 2 and loader[0].shape[:1] == loader[1].shape[:1]
    if (is_data and not isinstance(loader, IterableDataset)) or not isinstance(loader, Iterable):
        raise TypeError(
            f"{name} is a {type(loader).__name__}; expected a DataLoader or another iterable of "
            "batches. Wrap a data set in a DataLoader; for tensors, [(x, y)] is one batch."
        )
