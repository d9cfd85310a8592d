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
    if isinstance(loader, tuple | list) and loader:  # (x, y) itself, without the list around it
        is_data = all(isinstance(item, Tensor | np.ndarray) for item in loader)
    if (is_data and not isinstance(loader, IterableDataset)) or not isinstance(loader, Iterable):
        raise TypeError(
            f"{name} is a {type(loader).__name__}; expected a DataLoader or another iterable of "
            "batches. Wrap a data set in a DataLoader; for tensors, [(x, y)] is one batch."
        )


def detached(loader: Loader) -> Loader:
    """A DataLoader with workers of its own: starting persistent ones changes its later draws."""
    if isinstance(loader, DataLoader):
        loader = copy.copy(loader)
        loader._iterator = None
    return loader


@contextmanager
def replayed(loader: Loader, seed: int) -> Iterator[Loader]:
    """``loader`` in the same order every time, with every generator left as it was."""
    loader = detached(loader)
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
    if _root(first.dataset) is not _root(second.dataset):
        return False
    return bool(np.isin(_root_rows(first), _root_rows(second)).any())


def _root(dataset: Any) -> Any:
    return _root(dataset.dataset) if isinstance(dataset, Subset) else dataset


def _root_rows(loader: DataLoader[Any]) -> np.ndarray[Any, Any]:
    dataset: Any = loader.dataset
    batches = loader.batch_sampler
    sampler = loader.sampler if batches is None else getattr(batches, "sampler", None)
    rows: np.ndarray[Any, Any] = np.arange(0)  # an unknown sampler may pick anything
    if isinstance(dataset, IterableDataset):
        return np.arange(1)
    if isinstance(sampler, SubsetRandomSampler):
        rows = np.asarray(sampler.indices, dtype=np.int64)
    elif type(sampler).__name__ in ("SequentialSampler", "RandomSampler", "DistributedSampler"):
        rows = np.arange(len(dataset))
    while isinstance(dataset, Subset):
        rows, dataset = np.asarray(dataset.indices, dtype=np.int64)[rows], dataset.dataset
    return rows
