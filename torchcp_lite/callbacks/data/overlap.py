"""Whether training draws some of the calibration samples.

Samples are compared by their indices where two loaders share a data set, and else by *digests*,
which are hashes of their inputs and labels (``_data/digests.py``). A calibration sample that
training draws too has *leaked*.

Digests are kept of up to 2,000 calibration samples, and compared with the first 512 training
batches. An overlap counts only if it is over 5% of the calibration set, with the same labels, and
far above what the data's own duplicates explain. Graphs are known by index alone.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, RandomSampler

from ..._data.calibration_set import OPT_OUT_HINT
from ..._data.digests import NO_DIGESTS, Digests, batch_digests, count_leaked
from ..._data.indices import (
    Drawn,
    by_data_set,
    count_shared,
    data_set_ids,
    is_split_by_index,
    sampled_indices,
    spread_evenly,
)
from ..._data.loaders import Loader, data_set_length, is_indexed, seeded_loader, with_batches
from ..._data.runtime import Runtime

_Array = np.ndarray[Any, Any]

_MOST_DIGESTS = 2000  # of the calibration set
_MOST_TRAINING_BATCHES = 512


class TrainingOverlap:
    """Refuses a calibration set that training draws from. Every rank calls each method."""

    def __init__(self, runtime: Runtime, loader: Loader, training: list[Loader]) -> None:
        """Compare the indices of the calibration ``loader`` with those of the ``training`` loaders.

        Unless the indices rule out an overlap, get ready to compare digests as batches come.
        """
        self._runtime = runtime
        self._training_size = sum(map(data_set_length, training))
        self._training_digests: list[Digests] = []  # of each batch so far
        is_settled = _compare_indices(runtime, loader, training)

        self._held_out_digests = NO_DIGESTS
        if not is_settled:
            self._held_out_digests = read_some(loader, self._digests_as_in_a_step)
        self._has_digests = any(runtime.gather(len(self._held_out_digests) > 0))
        with runtime.failing_together():
            n_batches = _enough_batches(training, len(self._held_out_digests))
        self._enough_batches = min(runtime.gather(n_batches))

        # Batch-transfer hooks may augment the training batches, which would hide an overlap. So
        # some samples are also compared as the loaders give them.
        if runtime.has_hooks:
            n_leaked = 0
            if not is_settled:
                n_leaked = _count_leaked_before_hooks(loader, training)
            self._refuse(n_leaked)

    @property
    def has_seen_enough(self) -> bool:
        """Whether more training batches would add nothing."""
        return not self._has_digests or len(self._training_digests) >= self._enough_batches

    def add(self, batch: Any) -> None:
        """Note a training batch, and look for an overlap whenever their number has doubled."""
        digests = NO_DIGESTS
        if len(self._held_out_digests):
            with suppress(Exception):  # a batch may hold anything, and training must go on
                digests = batch_digests(batch)
        self._training_digests.append(digests)
        is_power_of_two = len(self._training_digests).bit_count() == 1
        if is_power_of_two:
            self.raise_if_leaked()

    def raise_if_leaked(self) -> None:
        """Raise if the batches so far clearly hold calibration samples."""
        trained_on = np.concatenate(self._training_digests)
        self._refuse(count_leaked(self._held_out_digests, trained_on, self._training_size))

    def _digests_as_in_a_step(self, batch: Any) -> Digests:
        return batch_digests(self._runtime.cast(self._runtime.transfer(batch, 0)))

    def _refuse(self, n_leaked_here: int) -> None:
        """Raise on all ranks if any of them has counted leaked samples."""
        n_leaked = max(self._runtime.gather(n_leaked_here))
        if n_leaked:
            raise overlap_error(
                f"The inputs of {n_leaked:,} calibration samples or more are also training "
                "samples, which is far more than the data's own duplicates explain"
            )


def _compare_indices(runtime: Runtime, loader: Loader, training: list[Loader]) -> bool:
    """Raise if the indices show an overlap, and tell whether they show that there is none."""
    drawn = by_data_set(loader, sampled_indices(loader))
    # Each rank may have split the data otherwise, so what any of them holds out counts.
    indices_by_rank = runtime.gather([items.indices for items in drawn.values()])
    held_out = {}  # by the id of a data set, the items of it that any rank calibrates on
    for (key, items), *indices in zip(drawn.items(), *indices_by_rank, strict=False):
        if is_split_by_index(items):
            held_out[key] = Drawn(items.dataset, np.concatenate(indices))

    # A count is None where a training loader has no indices that can be compared.
    counts = [count_shared(held_out, training_loader) for training_loader in training]
    n_shared = sum(runtime.gather(sum(count or 0 for count in counts)))
    if n_shared:
        raise overlap_error(f"{n_shared:,} of the calibration samples are also training samples")
    return None not in counts and all(data_set_ids(t) == held_out.keys() for t in training)


def _count_leaked_before_hooks(loader: Loader, training: list[Loader]) -> int:
    return sum(
        count_leaked(read_some(loader), read_some(other), data_set_length(other))
        for other in training
        if is_indexed(other)
    )


def _enough_batches(training: list[Any], n_held_out: int) -> float:
    """Give the number of training batches to compare with ``n_held_out`` calibration samples.

    If a tenth of those samples had leaked, so many shuffled batches would hold about 30 of them.
    It is rounded up to a power of two, since ``TrainingOverlap.add`` only compares at those.
    """
    loader = training[0]
    is_shuffled = type(getattr(loader, "sampler", None)) is RandomSampler
    if len(training) > 1 or not is_shuffled or not loader.batch_size:
        return _MOST_TRAINING_BATCHES
    enough = max(1, 300 * len(loader) / max(1, n_held_out))
    return min(_MOST_TRAINING_BATCHES, 2 ** math.ceil(math.log2(enough)))


def read_some(
    loader: Any, read: Callable[[Any], _Array] = batch_digests, most: int = _MOST_DIGESTS
) -> _Array:
    """Apply ``read`` to the batches of about ``most`` samples, and concatenate its arrays.

    The samples are spread evenly over a loader that has indices. Any error gives an empty array.
    """
    batch_size = getattr(loader, "batch_size", None)
    indices = sampled_indices(loader)
    if batch_size and len(indices):
        spread = BatchSampler(spread_evenly(indices, most), batch_size, drop_last=False)
        loader = with_batches(loader, list(spread))
    pieces: list[_Array] = []
    with suppress(Exception), seeded_loader(loader, 0) as batches:
        for batch in batches:
            pieces.append(read(batch))
            if len(pieces[-1]) == 0 or sum(map(len, pieces)) >= most:
                break
        return np.concatenate(pieces)
    return NO_DIGESTS


def overlap_error(finding: str) -> ValueError:
    """Make the error that refuses training samples, from a sentence on what was found."""
    return ValueError(
        f"{finding}. The model will look better on them than on new samples, so the guarantee "
        f"would not hold. Hold the calibration samples out of training. {OPT_OUT_HINT}"
    )
