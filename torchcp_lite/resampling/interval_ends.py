"""The ends of CV+ intervals: for each new sample, the k-th smallest of n values.

There is a value for each of the n training samples: the prediction of the model without that
sample's fold, less the sample's held-out score. Working all of them out takes quadratic time, so
these functions find the same one from far fewer.

M counts the new samples. The ``(n,)`` scores lie fold after fold, and ``sizes`` has the length of
each fold. Only lower ends are computed, since an upper end is minus the lower end of the negated
predictions.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from .._math.arrays import CHUNK_VALUES, assemble, chunk_slices, kth_smallest, sort_rows

#: How many new samples share one choice of the scores that matter.
_SAMPLES_AT_ONCE = 256
#: A bound is widened by this share, so that it still holds after rounding.
_BOUND_ROUNDING = 1e-9


class FoldPredictions(NamedTuple):
    """What each fold's model predicts for some new samples."""

    #: ``(M, folds, ...)``: each fold's predictions.
    outputs: Tensor
    sizes: list[int]

    def kth_value(
        self, centres: Tensor, scales: Tensor, scores: Tensor, k: int, target: int, sign: int
    ) -> Tensor:
        """Give the ``(M,)`` k-th smallest centre − scale · score, for the target of that index.

        The score makes a *band* of ``outputs``: a lower edge, an upper edge and a scale. The
        ``(M, folds)`` centres are the lower edges for a ``sign`` of 1, and minus the upper edges
        for -1. ``scales`` has the same shape. Only ``RidgePredictions`` needs ``target`` and
        ``sign``.
        """
        return kth_of_folds(centres, scales, scores, self.sizes, k)


class RidgePredictions(NamedTuple):
    """Stands in for ``FoldPredictions`` with ``Ridge`` and many folds, without predicting for each.

    A fold's prediction is the full fit's, plus the sample's coordinates times that fold's change.
    """

    #: ``(M, 1, ...)``: the full fit's predictions.
    outputs: Tensor
    sizes: list[int]
    #: ``(M, R)`` and ``(R, folds, targets)``, as ``RidgeFit.coordinates`` and ``leave_out`` give
    #: them. R counts the fit's basis vectors.
    coordinates: Tensor
    changes: Tensor

    def kth_value(
        self, centres: Tensor, scales: Tensor, scores: Tensor, k: int, target: int, sign: int
    ) -> Tensor:
        """Do what ``FoldPredictions.kth_value`` does, for ``(M, 1)`` centres and scales of 1."""
        changes = sign * self.changes[..., target]
        return kth_of_ridge(centres[:, 0], self.coordinates, changes, scores, self.sizes, k)


def has_few_folds(sizes: list[int]) -> bool:
    """Tell whether a search through the folds costs less than a look at every score."""
    return 8 * len(sizes) ** 2 < sum(sizes)


def kth_of_folds(
    centres: Tensor, scales: Tensor, scores: Tensor, sizes: list[int], k: int
) -> Tensor:
    """Give the k-th smallest centre − scale · score, for ``(M, folds)`` centres and scales."""
    if has_few_folds(sizes) and len(centres) * len(scores) > CHUNK_VALUES:
        return _search_sorted_folds(centres, scales, scores.split(sizes), k)
    fold = _fold_of_each_score(sizes, scores.device)

    def kth_of_all_values(chunk: slice) -> Tensor:
        values = centres[chunk][:, fold].addcmul(scales[chunk][:, fold], scores, value=-1)
        return kth_smallest(values, k)

    # Without new samples there is still one empty chunk, which gives the result its dtype.
    chunks = chunk_slices(max(1, len(centres)), len(scores), CHUNK_VALUES)
    return assemble(((chunk, kth_of_all_values(chunk)) for chunk in chunks), len(centres))


def _fold_of_each_score(sizes: list[int], device: torch.device) -> Tensor:
    """Give the fold of each of the n scores, such as ``[0, 0, 1]`` for the sizes ``[2, 1]``."""
    return torch.repeat_interleave(torch.tensor(sizes)).to(device)


def _search_sorted_folds(
    centres: Tensor, scales: Tensor, folds: tuple[Tensor, ...], k: int
) -> Tensor:
    """Drop values that are surely below the k-th, from one fold at a time, until none is left.

    ``folds`` holds each fold's scores. With those in falling order, a fold's values rise for every
    new sample. Compare the ``step``-th value of each fold, where ``step`` is k // folds, or 1. The
    fold in which it is lowest can drop its first ``step`` values, since in each other fold at most
    ``step - 1`` lie below them. Then look for the (k − step)-th of the rest.
    """
    n_folds = len(folds)
    # A score of -inf gives an infinite value, so it is safe to look past the end of a fold.
    table = pad_sequence(
        [-sort_rows(-scores) for scores in folds], batch_first=True, padding_value=-math.inf
    )
    table = pad(table, (0, k // n_folds + 1), value=-math.inf)
    # For each new sample and fold, the index in the flat table of the first score not yet dropped.
    fold_starts = torch.arange(n_folds, device=table.device) * table.shape[1]
    cursors = fold_starts.expand_as(centres).clone()
    while True:
        step = max(1, k // n_folds)
        values_ahead = centres.addcmul(scales, table.flatten()[step - 1 :].take(cursors), value=-1)
        values_ahead.nan_to_num_(nan=math.inf, posinf=math.inf)
        lowest, lowest_fold = values_ahead.min(dim=1, keepdim=True)
        k -= step
        if k == 0:
            return lowest[:, 0]
        # A sample whose prediction is undefined must not run past the table.
        cursors.scatter_add_(1, lowest_fold, step * (lowest < math.inf).long())


def kth_of_ridge(
    centres: Tensor, coordinates: Tensor, changes: Tensor, scores: Tensor, sizes: list[int], k: int
) -> Tensor:
    """Give the k-th smallest centre + coordinates · change − score, for ``(R, folds)`` changes.

    The dot product is at most the product of the two vectors' lengths, which bounds each value from
    both sides. Most values are then surely below the k-th or surely above it, and only the others
    are worked out. New samples whose coordinates have a similar length are taken together, to keep
    the bounds tight.
    """
    changes = changes[:, _fold_of_each_score(sizes, scores.device)]
    # A sample with undefined features must not spoil the bounds that it shares with others.
    coordinates = coordinates.nan_to_num(nan=0, posinf=0, neginf=0)
    lengths, order = coordinates.norm(dim=1).sort()
    change_lengths = changes.norm(dim=0)
    result = torch.empty_like(centres)
    batches = zip(order.split(_SAMPLES_AT_ONCE), lengths.split(_SAMPLES_AT_ONCE), strict=True)
    for batch, batch_lengths in batches:
        longest = batch_lengths[-1:].sum()  # the last, or 0 if there are no samples
        most_shift = (1 + _BOUND_ROUNDING) * longest * change_lengths
        # The bounds leave out the centre, which is the same in all of a sample's values.
        low = -scores - most_shift
        high = -scores + most_shift
        is_below = high < kth_smallest(low, k)
        is_above = low > kth_smallest(high, k)
        is_near = ~is_below & ~is_above
        near_changes = changes[:, is_near]
        near_scores = scores[is_near]
        rank_among_near = k - int(is_below.sum())
        for chunk in chunk_slices(len(batch), len(near_scores), CHUNK_VALUES):
            index = batch[chunk]
            values = (
                torch.addmm(centres[index, None], coordinates[index], near_changes) - near_scores
            )
            result[index] = kth_smallest(values, rank_among_near)
    return result
