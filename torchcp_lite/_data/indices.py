"""Which items of which data sets a DataLoader draws, known without loading any."""

import itertools
import numbers
from collections.abc import Iterator, Sized
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
)

from .._torch.generators import isolated_generators
from .loaders import Loader, is_indexed, with_own_samplers

Indices = np.ndarray[Any, Any]


def sampled_indices(loader: Loader) -> Indices:
    """List the indices that a loader's sampler names. There are none where that cannot be known."""
    if not (isinstance(loader, DataLoader) and is_indexed(loader)):
        return np.arange(0)
    batched = loader.batch_sampler is not None
    # A sampler may be endless, and one index more than the data set has shows a repeat.
    most = len(loader.dataset) + 1 if isinstance(loader.dataset, Sized) else 0
    keys = []
    with isolated_generators(0), suppress(Exception):  # a sampler may hold what cannot be copied
        own = with_own_samplers(loader)
        sampler = own.batch_sampler if own.batch_sampler is not None else own.sampler
        keys = list(itertools.islice((k for item in sampler for k in _keys(item, batched)), most))
    # Other keys are the data set's own, and may mean a crop or a size as well.
    are_indices = all(type(key) is int or isinstance(key, numbers.Integral) for key in keys)
    indices = np.asarray(keys if are_indices else [], dtype=np.int64)
    return indices if (indices < most - 1).all() else indices[:0]


def _keys(item: Any, batched: bool) -> list[Any]:
    if isinstance(item, Tensor | np.ndarray):
        return list(item.flatten().tolist())
    if not (batched or isinstance(item, list)):
        return [item]
    return [k for key in item for k in ([key] if type(key) is int else _keys(key, False))]


class Drawn(NamedTuple):
    """A data set that is no ``Subset`` or ``ConcatDataset``, and the indices drawn from it."""

    dataset: Any
    indices: Indices


def by_data_set(loader: Loader, indices: Indices) -> dict[int, Drawn]:
    """Follow a loader's indices to the data sets behind it, which are given by their ``id``."""
    found: dict[int, Drawn] = {}
    for dataset, own in _follow(loader.dataset, indices) if isinstance(loader, DataLoader) else ():
        earlier = found.get(id(dataset), Drawn(dataset, own[:0])).indices
        found[id(dataset)] = Drawn(dataset, np.concatenate([earlier, own]))
    return found


def _follow(dataset: Any, indices: Indices) -> Iterator[Drawn]:
    keys = np.asarray(dataset.indices if isinstance(dataset, Subset) else None)
    if keys.ndim == 1 and len(keys) == len(dataset):  # a subclass may number its items otherwise
        yield from _follow(dataset.dataset, keys[indices]) if len(keys) else ()
    elif isinstance(dataset, ConcatDataset):
        indices, ends = np.sort(indices), dataset.cumulative_sizes
        pieces = np.split(indices, np.searchsorted(indices, ends[:-1]))
        for part, piece, start in zip(dataset.datasets, pieces, [0, *ends[:-1]], strict=True):
            yield from _follow(part, piece - start)
    elif (inner := _transformed(dataset)) is not None:
        yield from _follow(inner, indices)
    else:
        yield Drawn(dataset, indices)


def _transformed(dataset: Any) -> Any:
    """Give the data set to which this one only adds transforms, if it is of that usual kind."""
    own = getattr(dataset, "__dict__", {})
    inner = [v for v in own.values() if isinstance(v, Dataset) and isinstance(v, Sized)]
    transforms = any(value is None or callable(value) for value in own.values())
    alike = len(inner) == 1 and isinstance(dataset, Sized) and len(dataset) == len(inner[0])
    return inner[0] if alike and transforms else None


def data_sets(loader: Loader) -> set[int]:
    """Give the ``id`` of each data set behind a loader."""
    return set(by_data_set(loader, np.arange(0)))


def count_shared(drawn: dict[int, Drawn], loader: Loader) -> int | None:
    """Count the ``drawn`` items that ``loader`` draws too; None if no indices can be compared."""
    if not drawn.keys() & data_sets(loader) or not len(indices := sampled_indices(loader)):
        return None
    theirs = by_data_set(loader, indices)
    common = drawn.keys() & theirs.keys()
    return sum(len(np.intersect1d(drawn[key].indices, theirs[key].indices)) for key in common)


def share_indices(first: Loader, second: Loader) -> bool:
    """Tell whether two loaders draw some of the same items of one data set."""
    if not (common := data_sets(first) & data_sets(second)):
        return False
    drawn = by_data_set(first, sampled_indices(first))
    streams = any(isinstance(drawn[key].dataset, IterableDataset) for key in common)
    several = {key: own for key, own in drawn.items() if len(own.indices) and len(own.dataset) > 1}
    return streams or bool(count_shared(several, second))


def repeat_problem(loader: Loader, world_size: int = 1) -> str | None:
    """Say if a loader repeats or favours samples. A few repeats may even out several processes."""
    drawn = by_data_set(loader, sampled_indices(loader)).values()
    repeats = sum(len(own.indices) - len(np.unique(own.indices)) for own in drawn)
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    favours = isinstance(sampler, WeightedRandomSampler) and len(sampler) < len(sampler.weights)
    if repeats < world_size and not favours:
        return None
    return (
        "The calibration loader repeats samples or favours some, through its sampler, a Subset or "
        "a ConcatDataset, so they are not like new samples and the guarantee does not hold. Use a "
        "plain DataLoader over the held-out samples; for a rare class, pass by_class=True."
    )
