"""Dividing a loader's batches among processes, so that every sample counts once."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler

from .loaders import Loader, with_batches


class Shard(NamedTuple):
    """One process's share of a loader, and how its samples are numbered among all."""

    batches: Loader
    #: Seeds whatever the loader and the model draw.
    seed: int
    #: The numbers of each batch's samples, where they are known from its indices.
    numbers: list[Tensor] | None = None
    #: Otherwise this process's sample j has the number ``offset + stride * j``.
    offset: int = 0
    stride: int = 1
    #: Where every process meets every batch: this one's turn, and the number of processes.
    turn: tuple[int, int] = (0, 1)
    most_batches: int | None = None

    def numbers_of(self, batch: int, seen: int, count: int) -> Tensor:
        """Number the ``count`` samples of a batch, which ``seen`` others came before."""
        if self.numbers is None:
            return self.offset + self.stride * torch.arange(seen, seen + count)
        known = self.numbers[batch]  # a collate_fn may have dropped samples, or made more
        return known[torch.arange(count) * len(known) // max(1, count)]


def _identity(key: Any) -> tuple[int, str]:
    """Make any key of a data set hashable and sortable."""
    key = key.tolist() if isinstance(key, Tensor | np.ndarray | np.generic) else key
    return (key, "") if isinstance(key, int) else (0, repr(key))


def planned_shard(
    loader: Any, seed: int, plans: list[list[list[Any]]], rank: int, most_batches: int | None
) -> Shard:
    """Choose a rank's batches, from the :func:`batch_indices` that each rank's sampler names.

    Where they name the same samples, the batches of rank 0 are dealt out. Otherwise the sampler
    has divided them already, and only the repeats that even out the ranks are dropped.
    """
    world = len(plans)
    named = [{_identity(key) for batch in plan for key in batch} for plan in plans]
    whole = plans[0] if all(keys == named[0] for keys in named) else None
    if type(loader.sampler) is DistributedSampler and loader.batch_size:
        # One process's batches, for its results to the last bit. Other samplers may group by size.
        indices = sorted({key for plan in plans for batch in plan for key in batch})
        whole = list(BatchSampler(indices, loader.batch_size, drop_last=False))
    if whole is not None:
        batches = whole[:most_batches]
        sizes = [len(batch) for batch in batches]
        numbers = list(torch.arange(sum(sizes)).split(sizes))
        owners = [place % world for place in range(len(batches))]
    else:
        unused = {key: number for number, key in enumerate(sorted(set().union(*named)))}
        batches, numbers, owners = [], [], []
        turns = sorted((j, owner) for owner, plan in enumerate(plans) for j in range(len(plan)))
        for j, owner in turns[:most_batches]:
            found = [(key, unused.pop(_identity(key), None)) for key in plans[owner][j]]
            if new := [pair for pair in found if pair[1] is not None]:
                batches.append([key for key, _ in new])
                numbers.append(torch.tensor([number for _, number in new]))
                owners.append(owner)
    if loader.batch_sampler is None:  # each item is a batch, of a size that only loading tells
        return Shard(with_batches(loader, batches), seed, turn=(rank, world))
    mine = [place for place, owner in enumerate(owners) if owner == rank]
    own = with_batches(loader, [batches[place] for place in mine])
    return Shard(own, seed, [numbers[place] for place in mine])
