"""Whether training draws some of the calibration samples."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, RandomSampler

from ..._data.calibration_set import OPT_OUT_HINT, data_set_length, spread_evenly, take_fingerprint
from ..._data.digests import (
    NO_DIGESTS,
    Digests,
    batch_digests,
    count_leaked,
    excess_shared,
    share_with_a_twin,
    some_values,
)
from ..._data.indices import Drawn, Indices, by_data_set, count_shared, data_sets, sampled_indices
from ..._data.loaders import Loader, is_indexed, seeded_loader, with_batches
from ..._data.runtime import Runtime

_MOST_DIGESTS = 2000  # of the calibration set
_MOST_TRAINING_BATCHES = 512
_MOST_TRAINING_SAMPLES = 20_000  # that are loaded after a trial of a set-up
_CLEARLY_NEARER = 0.3  # a share of the calibration samples


def read_some(
    loader: Any, read: Callable[[Any], Indices] = batch_digests, most: int = _MOST_DIGESTS
) -> Indices:
    """Join what ``read`` makes of about ``most`` of a loader's samples; nothing on an error."""
    if (size := getattr(loader, "batch_size", None)) and len(indices := sampled_indices(loader)):
        loader = with_batches(loader, list(BatchSampler(spread_evenly(indices, most), size, False)))
    found: list[Indices] = []
    with suppress(Exception), seeded_loader(loader, 0) as batches:
        for batch in batches:
            found.append(read(batch))
            if not len(found[-1]) or sum(map(len, found)) >= most:
                break
        return np.concatenate(found)
    return NO_DIGESTS


def _enough_batches(training: list[Any], held_out: Digests) -> float:
    """Count the shuffled batches in which an overlap of a tenth would show about 30 samples."""
    loader, *others = training
    if (
        others
        or type(getattr(loader, "sampler", None)) is not RandomSampler
        or not loader.batch_size
    ):
        return _MOST_TRAINING_BATCHES
    enough = 300 * len(loader) / max(1, len(held_out))
    return min(_MOST_TRAINING_BATCHES, 2 ** math.ceil(math.log2(max(1, enough))))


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
            raise overlap_error(
                f"{sum(counts):,} of the calibration samples are also training samples"
            )
        known = None not in shared and all(
            data_sets(other) == held_out.keys() for other in training
        )

        def as_a_step_gets_it(batch: Any) -> Digests:
            return batch_digests(runtime.cast(runtime.transfer(batch, 0)))

        self._digests = NO_DIGESTS if known else read_some(loader, as_a_step_gets_it)
        self._seen: list[Digests] = []
        self._settled = not any(runtime.all_gather(lambda: len(self._digests)))
        self._most_batches = min(
            runtime.all_gather(lambda: _enough_batches(training, self._digests))
        )
        self._size = sum(map(data_set_length, training))
        if runtime.has_hooks:  # they may augment the training batches, so compare some before that
            own = [] if known else list(filter(is_indexed, training))
            self._refuse(
                sum(count_leaked(read_some(loader), read_some(t), data_set_length(t)) for t in own)
            )

    def add(self, batch: Any) -> bool:
        """Note a training batch, look again whenever their number has doubled, and tell if done."""
        found = NO_DIGESTS
        with suppress(Exception):  # a batch may hold anything, and training must go on
            found = batch_digests(batch) if len(self._digests) else found
        self._seen.append(found)
        if len(self._seen).bit_count() == 1:
            self.raise_if_leaked()
        return self._settled or len(self._seen) >= self._most_batches

    def raise_if_leaked(self) -> None:
        """Raise if the batches so far clearly hold calibration samples."""
        self._refuse(count_leaked(self._digests, np.concatenate(self._seen), self._size))

    def _refuse(self, leaked: int) -> None:
        if count := max(self._runtime.all_gather(lambda: leaked)):
            raise overlap_error(
                f"The inputs of {count:,} calibration samples or more are also training samples, "
                "which is far more than the data's own duplicates explain"
            )


def overlap_error(found: str) -> ValueError:
    """Make the refusal of training samples."""
    return ValueError(
        f"{found}. The model will look better on them than on new samples, so the guarantee would "
        f"not hold. Hold the calibration samples out of training. {OPT_OUT_HINT}"
    )


def is_split_anew(runtime: Runtime, one_run: list[Any], other_run: list[Any]) -> bool | None:
    """Tell whether one run of a set-up holds out samples that another run trains on.

    Each run is its calibration loader, and then any training loaders. It gives None if both runs
    hold out the same.
    """
    (loader, *_), (again, *training) = one_run, other_run
    (ours, *trained), (theirs, *trained_again) = (
        [take_fingerprint(runtime, own)[0] for own in run] for run in (one_run, other_run)
    )
    if ours == theirs and is_indexed(loader):
        return None
    if trained and trained == trained_again and all(map(is_indexed, training)):
        return False
    held_out, most = read_some(loader), _MOST_TRAINING_SAMPLES
    for one in training:
        # Each run may have scaled the inputs by the statistics of its own training set.
        values = read_some(one, some_values, most)
        near, usual = (
            share_with_a_twin(read_some(own, some_values, 500), values) for own in (loader, again)
        )
        if near > usual + _CLEARLY_NEARER or count_leaked(
            held_out, read_some(one, most=most), data_set_length(one)
        ):
            return True
    # Training may be unknown, or transformed. Then see if the runs at least draw on one pool.
    other = read_some(again)
    partly = np.isin(held_out[:, 0], other[:, 0]).sum() < 0.9 * len(held_out)
    whole = len(sampled_indices(loader)) == len(held_out)
    overlap = whole and partly and excess_shared(held_out[:, 0], other[:, 0]) > 0
    return bool(overlap) or ours.is_other_split(theirs)
