"""Whether a calibration set is like new data: each sample once, and none that training has seen.

Samples are compared by their indices where two loaders share a data set, and else by digests of
their inputs.
"""

import copy
import hashlib
import math
from collections.abc import Sized
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, DataLoader

from .._core.errors import warn
from .._engine.batches import named_tensors
from .._engine.fingerprint import digest
from .._engine.loaders import Loader, is_indexed, replayed, with_batches
from .._engine.runtime import Runtime
from .digests import NO_DIGESTS, Digests, batch_digests, count_leaked, excess_shared
from .indices import (
    Drawn,
    Indices,
    by_data_set,
    count_shared,
    data_sets,
    resampling,
    sampled_indices,
)

SETTLE = "If this is a false alarm, pass check_data=False."

_PROBED = 16  # samples; a flip with a chance of a half then shows in all but 1 of 65,536 runs
_MOST_DIGESTS = 2000  # of the calibration set
_MOST_TRAINING_BATCHES = 512


def _spread(indices: Indices, most: int) -> list[int]:
    """Pick at most so many, evenly and whatever their order."""
    unique = np.unique(indices)
    return list(unique[:: max(1, math.ceil(len(unique) / most))].tolist())


def _probe(loader: Any, indices: list[int]) -> list[str]:
    """Load these samples one by one, and give a digest of each; none if that does not work."""
    own = with_batches(loader, [[index] for index in indices])
    # In a worker if it has any: a file that is opened here would be shared by all later workers.
    vars(own)["num_workers"] = min(1, loader.num_workers)
    with suppress(Exception), replayed(own, 0) as batches:  # the fit itself reports a real fault
        return [digest(named_tensors(batch, "")) for batch in batches]
    return []


class Fingerprint(NamedTuple):
    """Tells one calibration set from another, and holds nothing of its samples."""

    #: The lengths of the data sets behind it, and how many items it has of each.
    sizes: str
    indices: str
    inputs: str


def _fingerprint(runtime: Runtime, loader: Loader) -> tuple[Fingerprint, bool]:
    """Take a loader's fingerprint, and tell whether a sample differs between two fetches."""
    indices = np.unique(np.concatenate(runtime.all_gather(lambda: sampled_indices(loader))))
    some = _spread(indices, _PROBED)
    fetched = _probe(loader, some + some) if some else []
    first, second = fetched[: len(some)], fetched[len(some) :]
    drawn = by_data_set(loader, indices).values() if some else ()
    sizes = [(len(own.dataset), len(own.indices)) for own in drawn]
    order = hashlib.sha256(b"".join(np.sort(own.indices).tobytes() for own in drawn))
    return Fingerprint(str(sizes), order.hexdigest(), digest([("", first)])), first != second


def check_calibration_set(runtime: Runtime, loader: Loader) -> Fingerprint:
    """Refuse a loader that repeats samples, and warn of one that changes them at random."""
    world = runtime.world_size
    for problem in filter(None, runtime.all_gather(lambda: resampling(loader, world))):
        raise ValueError(f"{problem} {SETTLE}")
    fingerprint, is_random = _fingerprint(runtime, loader)
    if is_random and runtime.rank == 0:
        warn(
            "A calibration sample differs between two fetches, as under random augmentation, so "
            "the calibration is not for the plain inputs that are served. Give it the test set's "
            "transforms. If the randomness is the task's own, pass check_data=False."
        )
    return fingerprint


def loader_digests(runtime: Runtime, loader: Any, most: int = _MOST_DIGESTS) -> Digests:
    """Digest about ``most`` of a loader's samples, as a step would get them; none on an error."""
    found = [NO_DIGESTS]
    if (size := getattr(loader, "batch_size", None)) and len(indices := sampled_indices(loader)):
        loader = with_batches(loader, list(BatchSampler(_spread(indices, most), size, False)))
    with suppress(Exception), replayed(loader, 0) as batches:
        for batch in batches:
            found.append(batch_digests(runtime.cast(runtime.transfer(batch, 0))))
            if not len(found[-1]) or sum(map(len, found)) >= most:
                break
    return np.concatenate(found)


def _length(loader: Loader) -> int:
    dataset = loader.dataset if isinstance(loader, DataLoader) and is_indexed(loader) else ()
    return len(dataset) if isinstance(dataset, Sized) else 0


class TrainingOverlap:
    """Refuses a calibration set that training draws from. Every rank calls each method."""

    def __init__(self, runtime: Runtime, loader: Loader, training: list[Loader]) -> None:
        """Compare the indices now, and get ready to compare digests unless that has settled it."""
        self._runtime = runtime
        drawn = by_data_set(loader, sampled_indices(loader))
        shares = runtime.all_gather(lambda: [own.indices for own in drawn.values()])
        # Each rank may have split the data otherwise. A data set of one item is a whole graph,
        # which is split by masks.
        held_out = {
            key: Drawn(own.dataset, np.concatenate(indices))
            for (key, own), *indices in zip(drawn.items(), *shares, strict=False)
            if len(own.indices) and len(own.dataset) > 1
        }
        shared = [count_shared(held_out, other) for other in training]
        counts = runtime.all_gather(lambda: sum(filter(None, shared)))
        if any(counts):
            raise self._error(f"{sum(counts):,} of the calibration rows are also training rows")
        known = None not in shared and all(
            data_sets(other) == held_out.keys() for other in training
        )
        self._digests = NO_DIGESTS if known else loader_digests(runtime, loader)
        self._seen: list[Digests] = []
        self._size = sum(map(_length, training))

    def add(self, batch: Any) -> bool:
        """Note a training batch, look again whenever their number has doubled, and tell if done."""
        found = NO_DIGESTS
        with suppress(Exception):  # a batch may hold anything, and training must go on
            found = batch_digests(batch) if len(self._digests) else found
        self._seen.append(found)
        if len(self._seen).bit_count() == 1:
            self.look()
        return len(self._seen) >= _MOST_TRAINING_BATCHES

    def look(self) -> None:
        """Raise if the batches so far clearly hold calibration samples."""
        leaked = count_leaked(self._digests, np.concatenate(self._seen), self._size)
        if count := max(self._runtime.all_gather(lambda: leaked)):
            raise self._error(
                f"The inputs of {count:,} calibration rows or more are also training rows, which "
                "is far more than the data's own duplicates explain"
            )

    @staticmethod
    def _error(found: str) -> ValueError:
        return ValueError(
            f"{found}. The model will look better on them than on new rows, so the guarantee would "
            f"not hold. Hold the calibration rows out of training. {SETTLE}"
        )


def is_drawn_anew(runtime: Runtime, loader: Any, again: Any, training: list[Loader]) -> bool:
    """Tell whether two runs of one set-up split the same samples in two ways.

    ``loader`` is the calibration loader of one run; ``again`` and ``training`` are of the other.
    """
    ours, theirs = (_fingerprint(runtime, one)[0] for one in (loader, again))
    if ours == theirs and is_indexed(loader):
        return False
    if ours.sizes == theirs.sizes and ours.indices != theirs.indices:
        # Unless the data set itself is new each time, as simulated data is.
        first = [_first_item(one) for one in (loader, again)]
        if first[0] == first[1]:
            return True
    held_out, other = (loader_digests(runtime, one) for one in (loader, again))
    partly = np.isin(held_out[:, 0], other[:, 0]).sum() < 0.9 * len(held_out)
    whole = is_indexed(loader) and len(sampled_indices(loader)) == len(held_out)
    if whole and partly and excess_shared(held_out[:, 0], other[:, 0]):
        return True
    return any(
        count_leaked(held_out, loader_digests(runtime, one, 10 * _MOST_DIGESTS), _length(one))
        for one in training
    )


def _first_item(loader: Any) -> list[str]:
    own = copy.copy(loader)
    vars(own)["dataset"] = next(iter(by_data_set(loader, np.arange(0)).values())).dataset
    return _probe(own, [0])
