"""A number for each sample, by which copies of it are known, and what a count of those shows."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from .._core.class_names import holds_text
from .._core.regions import per_row
from .._core.tensors import as_tensor
from .._engine.batches import named_values

#: ``(N, 2)``: for each sample, a digest of its inputs, and one of its label, or else 0.
Digests = np.ndarray[Any, Any]

NO_DIGESTS = np.zeros((0, 2), np.uint64)
_MOST_VALUES = 512  # of each input
_MOST_CHANCE = 1e-5  # of a false alarm, at each look
_LEAST_SHARE = 0.05  # of the calibration set; real data sets repeat a few inputs across splits
_SAME_LABELS = 0.75  # training may add noise to some
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9], dtype=np.uint64)


def batch_digests(batch: Any) -> Digests:
    """Digest a batch as it comes, without any code of the user's. Graphs give nothing."""
    leaves = dict(named_values(batch, ""))
    tensors = [v for v in leaves.values() if isinstance(v, Tensor) and v.ndim and not v.is_sparse]
    if not tensors or any("edge_index" in name for name in leaves):
        return NO_DIGESTS
    count = len(tensors[0])
    tensors = [
        as_tensor(tensor.detach(), "The batch") for tensor in tensors if len(tensor) == count
    ]
    inputs = [_tensor_digests(t) for t in tensors if t.numel() > count]
    numbers = [t for t in tensors if t.numel() == count]
    if not inputs:
        texts = [v for v in leaves.values() if isinstance(v, list | tuple) and holds_text(v)]
        hashes = [[hash(str(text)) for text in own] for own in texts if len(own) == count]
        inputs = [np.array(own).view(np.uint64) for own in hashes]
        inputs = inputs or list(map(_tensor_digests, numbers))
    zeros = np.zeros(count, np.uint64)
    # Of several single numbers, any may be an index, which differs in a copy.
    label = _tensor_digests(numbers[0]) if len(numbers) == 1 else zeros
    return np.stack([sum(inputs, zeros), label], axis=1)


def _tensor_digests(tensor: Tensor) -> np.ndarray[Any, Any]:
    values = per_row(tensor)
    if values.shape[1] > _MOST_VALUES:  # an odd step, which does not keep to one column of pixels
        values = values[:, :: 2 ** (values.shape[1] // _MOST_VALUES).bit_length() + 1]
    bits = values.float().cpu().numpy().view(np.uint32).astype(np.uint64)
    places = np.arange(1, bits.shape[1] + 1, dtype=np.uint64) << np.uint64(32)
    mixed = (bits + places) * _MIXERS[0]
    mixed = (mixed ^ (mixed >> np.uint64(29))) * _MIXERS[1]
    # Only where a value differs from the one before, so that the length of padding does not count.
    mixed[:, 1:] *= bits[:, 1:] != bits[:, :-1]
    return np.asarray(mixed.sum(axis=1))


def excess_shared(first: np.ndarray[Any, Any], second: np.ndarray[Any, Any]) -> float:
    """Estimate how many values two sets share beyond the data's own duplicates; 0 if in doubt.

    Of the values that occur just twice in all, a known share has one in each set by chance.
    """
    total = len(first) + len(second)
    _, which, counts = np.unique(np.r_[first, second], return_inverse=True, return_counts=True)
    pairs = int((counts == 2).sum())
    across = int(((counts == 2) & (np.bincount(which[: len(first)], None, len(counts)) == 1)).sum())
    chance = 2 * len(first) * len(second) / max(1, total * (total - 1))
    if across <= chance * pairs:
        return 0.0
    # Chernoff's bound on the binomial tail.
    cells = ((across, chance * pairs), (pairs - across, (1 - chance) * pairs))
    surprise = sum(seen * math.log(seen / expected) for seen, expected in cells if seen)
    return (across - chance * pairs) / (1 - chance) if surprise > -math.log(_MOST_CHANCE) else 0.0


def count_leaked(held_out: Digests, seen: Digests, training_size: int) -> int:
    """Count the held-out samples among those ``seen`` of the training set, if they are too many.

    Equal inputs with other labels are new samples, as when an experiment is repeated.
    """
    excess = excess_shared(held_out[:, 0], seen[:, 0])
    if excess and held_out[:, 1].all() and seen[:, 1].all():
        shared = held_out[np.isin(held_out[:, 0], seen[:, 0])]
        excess *= np.isin(shared.sum(axis=1), seen.sum(axis=1)).mean() > _SAME_LABELS
    share_seen = len(seen) / max(1, len(seen), training_size)
    return round(excess) if excess > _LEAST_SHARE * len(held_out) * share_seen else 0
