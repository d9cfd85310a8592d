"""Whether a loader can give a calibration set."""

import copy
import itertools
import numbers
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Sampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from .._core.errors import inform, warn
from .._engine.fitting import FitOptions, learning_count, learning_share
from .._engine.loaders import Loader, is_indexed, replayed
from .._engine.pipeline import Pipeline

_Keys = np.ndarray[Any, Any]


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


def warn_if_resampled(loader: Any) -> None:
    """Warn where a loader's rows are not those of its data set, each once."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    inner = getattr(sampler, "sampler", sampler)
    if isinstance(inner, WeightedRandomSampler):
        resampled = inner.replacement or len(inner) < len(inner.weights)
    elif isinstance(inner, DistributedSampler | Iterator) or not isinstance(loader.dataset, Sized):
        resampled = False  # the callbacks undo the one's padding, and a look would use the other up
    else:
        with replayed(loader, 0):
            resampled = _repeats(sampler, loader.dataset, batched=loader.batch_sampler is not None)
    if resampled:
        warn(
            "The calibration loader repeats rows or favours some, through its sampler, a Subset "
            "or a ConcatDataset, so they are not like new rows and the guarantee does not hold. "
            "Use a plain DataLoader over the held-out rows; for a rare class, pass by_class=True."
        )


def _repeats(sampler: Any, dataset: Any, *, batched: bool) -> bool:
    flat = (key for item in _unspent(sampler) for key in _keys(item, batched))
    rows = list(itertools.islice(flat, len(dataset) + 1))  # a sampler may be endless
    if not all(isinstance(row, numbers.Integral) for row in rows):
        return False  # keys of the data set's own, which may mean a crop or a size as well
    roots = _by_root(np.asarray(rows, dtype=np.int64), dataset).values()
    return any(len(np.unique(keys)) < len(keys) for keys in roots)


def _keys(item: Any, batched: bool) -> list[Any]:
    if isinstance(item, Tensor | np.ndarray):
        return list(item.flatten().tolist())
    return (
        [k for key in item for k in _keys(key, False)]
        if batched or isinstance(item, list)
        else [item]
    )


def _unspent(sampler: Any) -> Any:
    """A copy to go through, since a resumable sampler keeps its place."""
    twin = copy.copy(sampler)
    for name, value in getattr(sampler, "__dict__", {}).items():
        if isinstance(value, Iterator):  # it cannot be copied, nor looked at
            return []
        if isinstance(value, list | dict | set | deque):
            vars(twin)[name] = copy.copy(value)
        elif name == "sampler" or isinstance(value, Sampler):
            vars(twin)[name] = _unspent(value)
    return twin


def _by_root(rows: _Keys, dataset: Any) -> dict[int, _Keys]:
    """For each data set behind any ``Subset`` and ``ConcatDataset``, its keys among ``rows``."""
    if isinstance(dataset, Subset) and (keys := np.asarray(dataset.indices)).ndim == 1:
        return _by_root(keys[rows], dataset.dataset) if len(keys) else {}
    if not isinstance(dataset, ConcatDataset):
        return {id(dataset): rows}
    rows, found = np.sort(rows), defaultdict(list)
    pieces = np.split(rows, np.searchsorted(rows, dataset.cumulative_sizes[:-1]))
    for part, piece, end in zip(dataset.datasets, pieces, dataset.cumulative_sizes, strict=True):
        for root, keys in _by_root(piece - (end - len(part)), part).items():  # type: ignore[arg-type]
            found[root].append(keys)
    return {root: np.concatenate(keys) for root, keys in found.items()}


def share_rows(first: Any, second: Any) -> bool:
    """Whether two loaders are sure to draw on some of the same rows."""
    if first is second:
        return True
    if not (isinstance(first, DataLoader) and isinstance(second, DataLoader)):
        return False
    nothing = np.arange(0)
    common = _by_root(nothing, first.dataset).keys() & _by_root(nothing, second.dataset).keys()
    if not common:
        return False
    ours, theirs = (_by_root(_drawn_rows(loader), loader.dataset) for loader in (first, second))
    return any(np.isin(ours[root], theirs[root]).any() for root in common)


def _drawn_rows(loader: DataLoader[Any]) -> _Keys:
    dataset: Any = loader.dataset
    batches = loader.batch_sampler
    sampler = loader.sampler if batches is None else getattr(batches, "sampler", None)
    if isinstance(dataset, IterableDataset):
        return np.arange(1)
    if isinstance(sampler, SubsetRandomSampler) and len(sampler.indices):
        return np.asarray(sampler.indices)
    known = ("SequentialSampler", "RandomSampler", "DistributedSampler")
    return np.arange(len(dataset) if type(sampler).__name__ in known else 0)  # others pick anything


def check_loaders(
    pipeline: Pipeline, loader: Loader, head_loader: Loader | None, options: FitOptions
) -> None:
    """Refuse loaders that cannot serve, and report options that would have no effect."""
    check_loader(loader, "The calibration loader")
    warn_if_resampled(loader)
    splits = pipeline.needs_unseen_rows and learning_share(
        pipeline, head_loader is not None, options
    )
    if options.learn_share is not None and not splits:
        inform(
            "learn_share has no effect: it divides the rows between a rule and something that "
            "learns, and here there are not both. Leave it out."
        )
    if head_loader is None:
        return
    check_loader(head_loader, "head_loader")
    if pipeline.head is None:
        raise ValueError("Got head_loader but no head. Pass head=QuantileHead(), or leave it out.")
    if share_rows(loader, head_loader):
        raise ValueError(
            "head_loader holds rows of the calibration loader, which would make the guarantee "
            "false. Pass other rows, such as the training data, or leave head_loader out."
        )


def check_row_count(
    pipeline: Pipeline, loader: Loader, head_loader: Loader | None, options: FitOptions
) -> None:
    """Refuse, before any work, a data set that is too small for the rule to be fitted."""
    rows = len(getattr(loader, "dataset", ())) if is_indexed(loader) else 0
    if pipeline.rule is not None and rows > 1:
        share = learning_share(pipeline, head_loader is not None, options)
        learning = learning_count(pipeline, rows, share, options) if share else 0
        pipeline.rule.check_reachable(rows - learning)
