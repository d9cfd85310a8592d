"""Dividing rows into folds."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._inputs.arguments import check_integer
from .._inputs.groups import as_groups
from .._math.draws import shuffled
from .._torch.tensors import as_tensor

#: A count, each row's fold, (train, held-out) index pairs, or a scikit-learn splitter.
Folds: TypeAlias = Any


def held_out_rows(folds: Folds, x: Any, y: Tensor, seed: int, stratify: bool) -> list[Tensor]:
    """The rows of each fold. Every row is in exactly one, and trains all the others."""
    n = len(y)
    if isinstance(folds, numbers.Number):
        count = check_integer(folds, "folds", 2)
        if count > n:
            raise ValueError(
                f"folds={count} needs at least {count} samples, but got {n}. Use fewer."
            )
        order = shuffled(n, seed, "folds")
        if stratify:
            order = order[y.cpu().flatten().long()[order].argsort(stable=True)]
        return [order[fold::count].sort().values for fold in range(count)]
    given = list(folds.split(x, y.cpu().numpy())) if hasattr(folds, "get_n_splits") else folds
    given = given if hasattr(given, "__len__") else list(given)
    if isinstance(given, Sequence) and given and isinstance(given[0], tuple | list):
        held = _from_pairs(given, n)
    else:
        if len(given) != n:
            raise ValueError(
                f"folds has {len(given)} entries; expected the fold of each of {n} samples."
            )
        labels = as_groups(given, n)
        held = [torch.from_numpy(labels == name).nonzero()[:, 0] for name in sorted(set(labels))]
    if len(held) < 2:
        raise ValueError("folds describes one fold; expected at least 2.")
    return held


def _from_pairs(pairs: Sequence[Sequence[Any]], n: int) -> list[Tensor]:
    def is_everything(parts: Sequence[Tensor]) -> bool:
        return torch.equal(torch.cat(list(parts)).sort().values, torch.arange(n))

    splits = [[as_tensor(rows, "folds").long().cpu() for rows in pair] for pair in pairs]
    if not (
        all(len(split) == 2 and is_everything(split) for split in splits)
        and is_everything([held for _, held in splits])
    ):
        raise ValueError(
            "folds must be (train, held-out) pairs that hold each sample out exactly once and "
            "train on all the others, as KFold does. The guarantee does not cover other splits."
        )
    return [held for _, held in splits]


def other_rows(held: Tensor, n: int) -> Tensor:
    """The rows that train when ``held`` is held out."""
    return torch.ones(n, dtype=torch.bool).index_fill_(0, held, False).nonzero()[:, 0]
