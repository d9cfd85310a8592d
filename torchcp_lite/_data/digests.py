"""Finding samples that two data sets share, such as calibration samples that training has seen.

Each sample is reduced to a few hashes, its *digests*. A batch is not unpacked for that, so which
tensors are inputs and labels is a guess: a *wide* tensor has several values for each sample and may
be an input, and a *single* one has one value for each sample and may be a label.
"""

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

#: ``(N, 4)`` integers. The input columns hold the digests of each sample's first and of its largest
#: wide tensor. The label columns hold those of its first two single tensors, or 0 for want of one.
Digests = np.ndarray[Any, Any]
_Array = np.ndarray[Any, Any]

NO_DIGESTS = np.zeros((0, 4), np.uint64)
_INPUT_COLUMNS = (0, 1)
_LABEL_COLUMNS = (2, 3)
#: At most so many values of each input are hashed.
_MOST_VALUES = 128
#: The chance of a false alarm that each comparison of two sets may have.
_MOST_CHANCE = 1e-5
#: A leak must exceed this share of the held-out samples. Real data sets repeat a few across splits.
_LEAST_SHARE = 0.05
#: Labels count as the same if more than this share agree, since training may add noise to some.
_SAME_LABELS = 0.75
#: Multipliers that scatter the bits of a hash, those of SplitMix64.
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9], dtype=np.uint64)


def batch_digests(batch: Any) -> Digests:
    """Give the digests of a batch as the loader made it.

    Each sample has several, since a training batch may hold more tensors than a held-out batch, or
    labels in another form.
    """
    wide, single = _wide_and_single(batch)
    if not wide and not single:
        return NO_DIGESTS
    n_samples = len([*wide, *single][0])
    of_singles = [_tensor_digests(tensor) for tensor in single]

    if wide:
        largest = max(wide, key=Tensor.numel)
        of_first = _tensor_digests(wide[0])
        of_largest = of_first
        if largest is not wide[0]:
            of_largest = _tensor_digests(largest)
    else:  # text that the model tokenises, or a table with a tensor for each column
        of_first = _text_digests(batch, n_samples)
        if len(of_first) == 0:
            of_first = np.sum(of_singles, axis=0)
        of_largest = of_first

    zeros = np.zeros(n_samples, np.uint64)
    of_labels = [*of_singles, zeros, zeros][:2]
    return np.stack([of_first, of_largest, *of_labels], axis=1)


def likely_inputs(batch: Any) -> list[Tensor]:
    """Guess a batch's inputs: its first and its largest wide tensor, or else all single ones."""
    wide, single = _wide_and_single(batch)
    if wide:
        return [wide[0], max(wide, key=Tensor.numel)]
    return single


def some_values(batch: Any) -> _Array:
    """Give up to 64 values of each sample's first likely input, to look for near copies."""
    values = per_sample(likely_inputs(batch)[0])
    step = 1 + values.shape[1] // 64
    return values[:, ::step].float().cpu().numpy()


def _wide_and_single(batch: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Split a batch's tensors into those with several values for each sample, and with one."""
    entries = [value for _, value in named_values(batch, "", depth=1)]
    if any(map(holds_boxes, entries)):  # object detection, where images may differ in size
        for entry in entries:
            if is_image_list(entry):
                return [torch.stack([_spread_pixels(image) for image in entry])], []

    by_name = dict(named_tensors(batch, ""))
    tensors = [t.detach() for t in by_name.values() if t.ndim and not t.is_sparse]
    is_graph = any("edge_index" in name for name in by_name)  # its first axis is no sample axis
    if not tensors or is_graph:
        return [], []
    n_samples = len(tensors[0])
    tensors = [as_tensor(t, "The batch") for t in tensors if len(t) == n_samples]
    wide = [tensor for tensor in tensors if tensor.numel() > n_samples]
    single = [tensor for tensor in tensors if tensor.numel() == n_samples]
    return wide, single


def _spread_pixels(image: Tensor) -> Tensor:
    """Pick equally many values of an image, whatever its size."""
    places = torch.linspace(0, image.numel() - 1, _MOST_VALUES, dtype=torch.float64)
    return image.flatten()[places.long()]


def _text_digests(batch: Any, n_samples: int) -> _Array:
    """Hash the first entry that has a text for each sample; nothing if there is none."""
    hashes = []
    for _, entry in named_values(batch, ""):
        if isinstance(entry, list | tuple) and len(entry) == n_samples and holds_text(entry):
            hashes = [hash(str(text)) for text in entry]
            break
    return np.array(hashes, np.int64).view(np.uint64)


def _tensor_digests(tensor: Tensor) -> _Array:
    """Hash up to 128 values of each sample, together with their places."""
    values = per_sample(tensor)
    if values.dtype == torch.int64 and tensor.ndim == 2:  # tokens, padded to any length
        values = values[:, :_MOST_VALUES]
    elif values.shape[1] > _MOST_VALUES:
        # An odd step does not keep to one column of pixels.
        step = 2 ** (values.shape[1] // _MOST_VALUES).bit_length() + 1
        values = values[:, ::step]
    bits = values.float().cpu().numpy().view(np.uint32).astype(np.uint64)
    if bits.shape[1] == 1:
        return np.asarray((bits[:, 0] + np.uint64(1)) * _MIXERS[0])
    places = np.arange(1, bits.shape[1] + 1, dtype=np.uint64) << np.uint64(32)
    mixed = (bits + places) * _MIXERS[0]
    mixed = (mixed ^ (mixed >> np.uint64(29))) * _MIXERS[1]
    # Leave out each value that repeats the one before, so that more padding gives the same digest.
    mixed[:, 1:] *= bits[:, 1:] != bits[:, :-1]
    return np.asarray(mixed.sum(axis=1))


def excess_shared(first: _Array, second: _Array) -> float:
    """Estimate how many values two sets share beyond the data's own duplicates; 0 if in doubt.

    It looks at the *pairs*, the values that occur exactly twice in both sets together. If the sets
    are a random split, a known share of the pairs lies across them by chance, with one value in
    each. Only clearly more pairs across than that are an excess.
    """
    both = np.concatenate([first, second])
    _, value_ids, counts = np.unique(both, return_inverse=True, return_counts=True)
    counts_in_first = np.bincount(value_ids[: len(first)], minlength=len(counts))
    n_pairs = int((counts == 2).sum())
    n_across = int(((counts == 2) & (counts_in_first == 1)).sum())
    chance_across = 2 * len(first) * len(second) / max(1, len(both) * (len(both) - 1))
    expected_across = chance_across * n_pairs
    if n_across <= expected_across:
        return 0.0

    # Chernoff's bound says that so many or more have a chance of at most exp(-surprise).
    n_within = n_pairs - n_across
    surprise = n_across * math.log(n_across / expected_across)
    if n_within:
        surprise += n_within * math.log(n_within / ((1 - chance_across) * n_pairs))
    if surprise <= -math.log(_MOST_CHANCE):
        return 0.0
    return (n_across - expected_across) / (1 - chance_across)


def count_leaked(held_out: Digests, trained_on: Digests, training_size: int) -> int:
    """Count the held-out samples among some training samples; 0 unless they are clearly too many.

    ``trained_on`` may be only some of a training set of ``training_size`` samples.
    """
    excess, column = max(
        (excess_shared(held_out[:, column], trained_on[:, column]), column)
        for column in _INPUT_COLUMNS
    )
    # Equal inputs with other labels are new samples, as when an experiment is repeated.
    if not excess or _have_other_labels(held_out, trained_on, column):
        return 0
    # Only a share of the training set was looked at, so only that share of a leak can show.
    share_seen = len(trained_on) / max(1, len(trained_on), training_size)
    if excess <= _LEAST_SHARE * len(held_out) * share_seen:
        return 0
    return round(excess)


def _have_other_labels(held_out: Digests, trained_on: Digests, input_column: int) -> bool:
    """Tell whether the inputs that both have mostly come with other labels."""
    # A label column with a 0 stands for a tensor that the batches did not have.
    held_out_columns = [column for column in _LABEL_COLUMNS if held_out[:, column].all()]
    training_columns = [column for column in _LABEL_COLUMNS if trained_on[:, column].all()]
    if not held_out_columns or not training_columns:
        return False
    shared = held_out[np.isin(held_out[:, input_column], trained_on[:, input_column])]
    # Either column may be the label, and the other an index, so try each with each. The sum of an
    # input's digest and a label's serves as a digest of the two together.
    for held_out_column, training_column in itertools.product(held_out_columns, training_columns):
        held_out_pairs = shared[:, input_column] + shared[:, held_out_column]
        training_pairs = trained_on[:, input_column] + trained_on[:, training_column]
        if np.isin(held_out_pairs, training_pairs).mean() > _SAME_LABELS:
            return False
    return True


def share_with_a_near_copy(values: _Array, others: _Array) -> float:
    """Give the share of samples that lie far nearer to one of ``others`` than to all the rest."""
    if not len(values) or len(others) < 2 or values.shape[1] != others.shape[1]:
        return 0.0
    scale = others.std(axis=0) + 1e-12
    scaled_values = torch.from_numpy(np.nan_to_num(values / scale))
    scaled_others = torch.from_numpy(np.nan_to_num(others / scale))
    two_nearest = torch.cdist(scaled_values, scaled_others).topk(2, dim=1, largest=False).values
    return float((3 * two_nearest[:, 0] < two_nearest[:, 1]).float().mean())
