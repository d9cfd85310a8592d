"""A number for each sample, by which copies of it are known, and what a count of those shows."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._inputs.boxes import holds_boxes
from .._inputs.class_names import holds_text
from .._inputs.containers import is_image_list, named_tensors, named_values
from .._torch.tensors import as_tensor, per_sample

#: ``(N, 4)``: digests of each sample's first and largest tensor, and of two single numbers or 0.
Digests = np.ndarray[Any, Any]

NO_DIGESTS = np.zeros((0, 4), np.uint64)
_MOST_VALUES = 128  # of each input
_MOST_CHANCE = 1e-5  # of a false alarm, at each look
_LEAST_SHARE = 0.05  # of the calibration set; real data sets repeat a few inputs across splits
_SAME_LABELS = 0.75  # training may add noise to some
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9], dtype=np.uint64)


def _columns(batch: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Split a batch's tensors into those with several values for each sample, and with one."""
    entries = [value for _, value in named_values(batch, "", depth=1)]
    if any(map(holds_boxes, entries)) and (images := next(filter(is_image_list, entries), None)):
        spread = [
            torch.linspace(0, i.numel() - 1, _MOST_VALUES, dtype=torch.float64) for i in images
        ]
        return [
            torch.stack([i.flatten()[p.long()] for i, p in zip(images, spread, strict=True)])
        ], []
    leaves = dict(named_tensors(batch, ""))
    tensors = [
        tensor.detach() for tensor in leaves.values() if tensor.ndim and not tensor.is_sparse
    ]
    if not tensors or any("edge_index" in name for name in leaves):  # a graph's rows are nodes
        return [], []
    tensors = [as_tensor(t, "The batch") for t in tensors if len(t) == len(tensors[0])]
    return [t for t in tensors if t.numel() > len(t)], [t for t in tensors if t.numel() == len(t)]


def likely_inputs(batch: Any) -> list[Tensor]:
    """Pick a batch's first and its largest tensor, without any code of the user's."""
    several, single = _columns(batch)
    return [several[0], max(several, key=Tensor.numel)] if several else single


def batch_digests(batch: Any) -> Digests:
    """Digest a batch as it comes. Training's may hold more tensors, or labels in another form."""
    several, single = _columns(batch)
    if not (several or single):
        return NO_DIGESTS
    count, numbers = len((several or single)[0]), list(map(_tensor_digests, single))
    if several:
        first, largest = several[0], max(several, key=Tensor.numel)
        inputs = [_tensor_digests(first)] * 2
        inputs[1] = inputs[0] if largest is first else _tensor_digests(largest)
    else:  # text that the model tokenises, or a table with a tensor for each column
        lists = [v for _, v in named_values(batch, "") if isinstance(v, list | tuple)]
        texts = next((own for own in lists if len(own) == count and holds_text(own)), None)
        hashes = np.array([hash(str(text)) for text in texts or ()], np.int64).view(np.uint64)
        inputs = [hashes if texts else np.sum(numbers, axis=0)] * 2
    return np.stack([*inputs, *numbers, *np.zeros((2, count), np.uint64)][:4], axis=1)


def some_values(batch: Any) -> np.ndarray[Any, Any]:
    """Give up to 64 values of each sample's first tensor."""
    values = per_sample(likely_inputs(batch)[0])
    return values[:, :: 1 + values.shape[1] // 64].float().cpu().numpy()


def _tensor_digests(tensor: Tensor) -> np.ndarray[Any, Any]:
    values = per_sample(tensor)
    if values.dtype == torch.int64 and tensor.ndim == 2:  # tokens, padded to any length
        values = values[:, :_MOST_VALUES]
    elif values.shape[1] > _MOST_VALUES:  # an odd step, which does not keep to one column of pixels
        values = values[:, :: 2 ** (values.shape[1] // _MOST_VALUES).bit_length() + 1]
    bits = values.float().cpu().numpy().view(np.uint32).astype(np.uint64)
    if bits.shape[1] == 1:
        return np.asarray((bits[:, 0] + np.uint64(1)) * _MIXERS[0])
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
    excess, column = max((excess_shared(held_out[:, c], seen[:, c]), c) for c in (0, 1))
    numbers = [[c for c in (2, 3) if own[:, c].all()] for own in (held_out, seen)]
    if excess and all(numbers):  # any of them may be the label, and others an index
        shared = held_out[np.isin(held_out[:, column], seen[:, column])]
        excess *= any(
            np.isin(shared[:, column] + shared[:, a], seen[:, column] + seen[:, b]).mean()
            > _SAME_LABELS
            for a, b in itertools.product(*numbers)
        )
    share_seen = len(seen) / max(1, len(seen), training_size)
    return round(excess) if excess > _LEAST_SHARE * len(held_out) * share_seen else 0


def share_with_a_twin(values: np.ndarray[Any, Any], others: np.ndarray[Any, Any]) -> float:
    """Give the share of samples that lie far nearer to one of ``others`` than to any second one."""
    if not len(values) or len(others) < 2 or values.shape[1] != others.shape[1]:
        return 0.0
    scale = others.std(axis=0) + 1e-12
    ours, theirs = (torch.from_numpy(np.nan_to_num(one / scale)) for one in (values, others))
    nearest = torch.cdist(ours, theirs).topk(2, dim=1, largest=False).values
    return float((3 * nearest[:, 0] < nearest[:, 1]).float().mean())
