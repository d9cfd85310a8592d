"""Whether a calibration set is like new data: each sample once, and none that training has seen.

Samples are compared by their indices where two loaders share a data set, and else by digests of
their inputs.

Digests are kept of up to 2,000 calibration samples, and compared with the first 512 training
batches. An overlap counts only if it is over 5% of the calibration set, with the same labels, and
far above what the data's own duplicates explain. Graphs are known by index alone.
"""

import copy
import hashlib
import itertools
import math
from collections.abc import Sized
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from .._errors import warn
from .._inputs.containers import copied
from .._math.digest import digest
from .digests import (
    likely_inputs,
)
from .indices import (
    Indices,
    by_data_set,
    repeat_problem,
    sampled_indices,
)
from .loaders import Loader, is_indexed, seeded_loader, with_batches
from .runtime import Runtime

OPT_OUT_HINT = "If this is a false alarm, pass check_data=False."

_PROBED = 16  # samples; a flip with a chance of a half then shows in all but 1 of 65,536 runs


def spread_evenly(indices: Indices, most: int) -> list[int]:
    """Pick at most so many, evenly and whatever their order."""
    unique = np.unique(indices)
    return list(unique[:: max(1, math.ceil(len(unique) / most))].tolist())


def _probe(loader: Any, indices: list[int]) -> list[str]:
    """Load these samples one by one, and give a digest of each; none if that does not work."""
    own = with_batches(loader, [[index] for index in indices])
    # In a worker if it has any: a file that is opened here would be shared by all later workers.
    vars(own)["num_workers"] = min(1, loader.num_workers)
    with (
        suppress(Exception),
        seeded_loader(own, 0) as batches,
    ):  # the fit itself reports a real fault
        return [digest([("", likely_inputs(batch) or batch)]) for batch in batches]
    return []


class Fingerprint(NamedTuple):
    """Tells one calibration set from another, and holds nothing of its samples."""

    #: The lengths of the data sets behind it, and how many items it has of each.
    sizes: str
    indices: str
    inputs: str
    #: A digest of the first item of the data set behind it, which need not be among its samples.
    source: str

    def is_other_split(self, other: "Fingerprint") -> bool:
        """Tell whether the two take equally many items of one data set, but not the same ones."""
        alike = (self.sizes, self.source) == (other.sizes, other.source)
        return alike and self.indices != other.indices


def take_fingerprint(runtime: Runtime, loader: Loader) -> tuple[Fingerprint, bool]:
    """Take a loader's fingerprint, and tell whether a sample differs between two fetches."""
    indices = np.unique(np.concatenate(runtime.all_gather(lambda: sampled_indices(loader))))
    indices = indices[indices < data_set_length(loader)]  # each rank may have a data set of its own
    some = spread_evenly(indices, _PROBED)
    fetched = _probe(loader, some + some) if some else []
    first, second = fetched[: len(some)], fetched[len(some) :]
    drawn = by_data_set(loader, indices).values() if some else ()
    sizes = [(len(own.dataset), len(own.indices)) for own in drawn]
    order = hashlib.sha256(b"".join(np.sort(own.indices).tobytes() for own in drawn))
    source: list[str] = []
    for own in list(drawn)[:1]:
        vars(whole := copy.copy(loader))["dataset"] = own.dataset
        source = _probe(whole, [0]) if len(own.indices) < len(own.dataset) else []
    inputs, origin = (digest([("", values)]) for values in (first, source))
    return Fingerprint(str(sizes), order.hexdigest(), inputs, origin), first != second


def check_calibration_set(runtime: Runtime, loader: Loader) -> Fingerprint:
    """Refuse a loader that repeats samples, and warn of one that changes them at random."""
    world = runtime.world_size
    for problem in filter(None, runtime.all_gather(lambda: repeat_problem(loader, world))):
        raise ValueError(f"{problem} {OPT_OUT_HINT}")
    fingerprint, is_random = take_fingerprint(runtime, loader)
    if (is_random or _hooks_are_random(runtime, loader)) and runtime.rank == 0:
        warn(
            "A calibration sample differs between two fetches, as under random augmentation, so "
            "the calibration is not for the plain inputs that are served. Give it the test set's "
            "transforms. If the randomness is the task's own, pass check_data=False."
        )
    return fingerprint


def _hooks_are_random(runtime: Runtime, loader: Loader) -> bool:
    with suppress(Exception), seeded_loader(loader, 0) as batches:
        for batch in itertools.islice(batches, 1) if runtime.has_hooks else ():
            twice = [likely_inputs(runtime.transfer(copied(batch), 0)) for _ in range(2)]
            return digest([("", twice[0])]) != digest([("", twice[1])])
    return False


def data_set_length(loader: Loader) -> int:
    dataset = loader.dataset if isinstance(loader, DataLoader) and is_indexed(loader) else ()
    return len(dataset) if isinstance(dataset, Sized) else 0
