"""Going through a user's loader without leaving a trace."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, SubsetRandomSampler

from .._core.randomness import isolated_generators

Loader = Iterable[Any]


def check_loader(loader: Any, name: str) -> None:
    """An iterable of batches, and not the data set or the arrays themselves."""
    is_data = isinstance(loader, Tensor | np.ndarray | Dataset | str)
    if (is_data and not isinstance(loader, IterableDataset)) or not isinstance(loader, Iterable):
        raise TypeError(
            f"{name} is a {type(loader).__name__}; expected a DataLoader or another iterable of "
            "batches. Wrap a data set in a DataLoader; for tensors, [(x, y)] is one batch."
        )


@contextmanager
def replayed(loader: Loader, seed: int) -> Iterator[Loader]:
    """``loader`` in the same order every time, with every generator left as it was."""
    if isinstance(loader, DataLoader):
        loader = copy.copy(loader)
        loader._iterator = None  # starting its persistent workers would change its later draws
    batch_sampler = getattr(loader, "batch_sampler", None)
    holders = (
        loader,
        batch_sampler,
        *(getattr(h, "sampler", None) for h in (loader, batch_sampler)),
    )
    generators = [getattr(holder, "generator", None) for holder in holders]
    states = [(g, g.get_state()) for g in generators if isinstance(g, torch.Generator)]
    try:
        with isolated_generators(seed):
            yield loader
    finally:
        for generator, state in states:
            generator.set_state(state)


def share_rows(first: Any, second: Any) -> bool:
    """Whether two loaders are sure to draw on some of the same rows."""
    if first is second:
        return True
    if not (isinstance(first, DataLoader) and isinstance(second, DataLoader)):
        return False
    (source, rows), (other_source, other_rows) = _source_rows(first), _source_rows(second)
    return source is other_source and not rows.isdisjoint(other_rows)


def _source_rows(loader: DataLoader[Any]) -> tuple[Any, set[int]]:
    dataset: Any = loader.dataset
    batches = loader.batch_sampler
    sampler = loader.sampler if batches is None else getattr(batches, "sampler", None)
    if isinstance(dataset, IterableDataset):
        return dataset, {0}
    rows: Iterable[int] = ()  # an unknown sampler may pick anything
    if isinstance(sampler, SubsetRandomSampler):
        rows = sampler.indices
    elif type(sampler).__name__ in ("SequentialSampler", "RandomSampler", "DistributedSampler"):
        rows = range(len(dataset))
    while isinstance(dataset, Subset):
        rows, dataset = [dataset.indices[row] for row in rows], dataset.dataset
    return dataset, {int(row) for row in rows}
