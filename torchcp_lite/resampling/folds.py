"""Dividing samples into folds."""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._inputs.arguments import check_integer
from .._inputs.groups import as_groups
from .._math.draws import seeded_permutation
from .._torch.tensors import as_tensor

#: A count, each sample's fold, (train, held-out) index pairs, or a scikit-learn splitter.
Folds: TypeAlias = Any


def reusable(folds: Folds) -> Folds:
    """Turn an iterator into a list, so that every fit can read it. Others stay as they are."""
    if isinstance(folds, Iterator):
        return list(folds)
    return folds


def held_out_samples(folds: Folds, x: Any, y: Tensor, seed: int, stratify: bool) -> list[Tensor]:
    """Give the indices of each fold's samples.

    Every sample is held out in exactly one fold, and trains the models of all the others.
    ``seed`` and ``stratify`` matter only where ``folds`` is a count.
    """
    if isinstance(folds, numbers.Number):
        return _random_folds(check_integer(folds, "folds", 2), y, seed, stratify)
    if hasattr(folds, "get_n_splits"):  # a scikit-learn splitter
        folds = list(folds.split(x, y.cpu().numpy()))
    elif not hasattr(folds, "__len__"):
        folds = list(folds)

    if _holds_pairs(folds):
        held_out = _from_pairs(folds, len(y))
    else:
        held_out = _from_fold_names(folds, len(y))
    if len(held_out) < 2:
        raise ValueError("folds describes one fold; expected at least 2.")
    return held_out


def training_samples(held_out: Tensor, n_samples: int) -> Tensor:
    """Give the indices of the samples that are not among ``held_out``."""
    is_training = torch.ones(n_samples, dtype=torch.bool).index_fill_(0, held_out, False)
    return is_training.nonzero()[:, 0]


def _random_folds(n_folds: int, y: Tensor, seed: int, stratify: bool) -> list[Tensor]:
    """Shuffle the samples and deal them out in turn; with ``stratify``, one class after another."""
    if n_folds > len(y):
        raise ValueError(
            f"folds={n_folds} needs at least {n_folds} samples, but got {len(y)}. Use fewer."
        )
    order = seeded_permutation(len(y), seed, "folds")
    if stratify:
        labels = y.cpu().flatten().long()
        order = order[labels[order].argsort(stable=True)]
    return [order[fold::n_folds].sort().values for fold in range(n_folds)]


def _holds_pairs(folds: Folds) -> bool:
    return isinstance(folds, Sequence) and len(folds) > 0 and isinstance(folds[0], tuple | list)


def _from_pairs(pairs: Sequence[Sequence[Any]], n_samples: int) -> list[Tensor]:
    """Check (train, held-out) pairs of indices, and give the held-out indices of each."""
    splits = [[as_tensor(index, "folds").long().cpu() for index in pair] for pair in pairs]
    if all(len(split) == 2 and _is_partition(split, n_samples) for split in splits):
        held_out = [index for _, index in splits]
        if _is_partition(held_out, n_samples):
            return held_out
    raise ValueError(
        "folds must be (train, held-out) pairs that hold each sample out exactly once and "
        "train on all the others, as KFold does. The guarantee does not cover other splits."
    )


def _is_partition(indices: list[Tensor], n_samples: int) -> bool:
    """Tell whether the indices together name each sample exactly once."""
    return torch.equal(torch.cat(indices).sort().values, torch.arange(n_samples))


def _from_fold_names(folds: Folds, n_samples: int) -> list[Tensor]:
    """Give each fold's indices, where ``folds`` names each sample's fold, as in ``[0, 1, 0]``."""
    if len(folds) != n_samples:
        raise ValueError(
            f"folds has {len(folds)} entries; expected the fold of each of {n_samples} samples."
        )
    names = as_groups(folds, n_samples, "folds")
    return [torch.from_numpy(names == name).nonzero()[:, 0] for name in sorted(set(names))]
