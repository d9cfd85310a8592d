"""The ends of CV+ intervals: for each new sample, the k-th smallest of n values.

Each value is a fold's prediction less a held-out score. Working all of them out takes quadratic
time, so these functions find the same one from far fewer.
"""

import math

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._math.arrays import CHUNK_VALUES, assemble, kth_smallest, row_slices, sort_rows

_SAMPLES_AT_ONCE = 256


def has_few_folds(sizes: list[int]) -> bool:
    """Tell whether a search through the folds costs less than a look at every score."""
    return 8 * len(sizes) ** 2 < sum(sizes)


def kth_of_folds(
    centres: Tensor, scales: Tensor, scores: Tensor, sizes: list[int], k: int
) -> Tensor:
    """Give the k-th smallest centre − scale · score, for ``(M, folds)`` centres and scales."""
    if has_few_folds(sizes) and len(centres) * len(scores) > CHUNK_VALUES:
        return _search(centres, scales, scores.split(sizes), k)
    fold = _fold_of_each(sizes, scores.device)
    parts = row_slices(max(1, len(centres)), len(scores), CHUNK_VALUES)
    values = ((p, centres[p][:, fold].addcmul(scales[p][:, fold], scores, value=-1)) for p in parts)
    return assemble(((p, kth_smallest(some, k)) for p, some in values), len(centres))


def _fold_of_each(sizes: list[int], device: torch.device) -> Tensor:
    return torch.repeat_interleave(torch.tensor(sizes)).to(device)


def _search(centres: Tensor, scales: Tensor, folds: tuple[Tensor, ...], k: int) -> Tensor:
    """Drop values that are surely below the k-th, from one fold at a time, until none is left.

    Look ``step`` values ahead in each sorted fold. The fold with the lowest value there can lose
    them all, since at most ``step - 1`` of each other fold's lie below.
    """
    table = pad_sequence([-sort_rows(-fold) for fold in folds], True, -math.inf)
    table = torch.nn.functional.pad(table, (0, k // len(folds) + 1), value=-math.inf)
    first = torch.arange(len(folds), device=table.device) * table.shape[1]
    places = first.expand_as(centres).clone()
    while True:
        step = max(1, k // len(folds))
        ahead = centres.addcmul(scales, table.flatten()[step - 1 :].take(places), value=-1)
        lowest, fold = ahead.nan_to_num_(math.inf, math.inf).min(dim=1, keepdim=True)
        if (k := k - step) == 0:
            return lowest[:, 0]
        # A sample whose prediction is undefined must not run past the table.
        places.scatter_add_(1, fold, step * (lowest < math.inf).long())


def kth_of_ridge(
    centres: Tensor, coordinates: Tensor, changes: Tensor, scores: Tensor, sizes: list[int], k: int
) -> Tensor:
    """Give the k-th smallest centre + coordinates · change − score, for ``(R, folds)`` changes.

    That product is at most the product of the two lengths, so only the scores near the k-th matter.
    """
    changes = changes[:, _fold_of_each(sizes, scores.device)]
    coordinates = coordinates.nan_to_num(0, 0, 0)
    (lengths, order), reach = coordinates.norm(dim=1).sort(), changes.norm(dim=0)
    found = torch.empty_like(centres)
    for rows, longest in zip(
        order.split(_SAMPLES_AT_ONCE), lengths.split(_SAMPLES_AT_ONCE), strict=True
    ):
        room = (1 + 1e-9) * longest[-1:].sum() * reach
        low, high = -scores - room, -scores + room
        below = high < kth_smallest(low, k)
        near = ~below & ~(low > kth_smallest(high, k))
        own_changes, own_scores, rank = changes[:, near], scores[near], k - int(below.sum())
        for part in (rows[p] for p in row_slices(len(rows), len(own_scores), CHUNK_VALUES)):
            values = torch.addmm(centres[part, None], coordinates[part], own_changes) - own_scores
            found[part] = kth_smallest(values, rank)
    return found
