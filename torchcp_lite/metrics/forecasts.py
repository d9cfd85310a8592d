"""Reading predicted probabilities, for the metrics that judge them.

``Labelled`` holds checked predictions with their labels. It hands them out in *blocks* of M
positions, each of which is a sample, a pixel or a token. To *pool* multi-label data is to treat
each label as a position of one binary problem. All of that is in ``_tasks/labelled.py``.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._inputs.logit_checks import check_not_probabilities
from .._inputs.logits import check_logits, check_probabilities, to_probs
from .._math.arrays import argmax_rows
from .._tasks.candidates import classification
from .._tasks.labelled import IGNORED, Block, Labelled
from .._torch.tensors import ArrayLike

#: Logits that look like probabilities are objected to from this many samples on. With fewer, they
#: may look so by chance.
_MIN_SAMPLES_TO_SUSPECT = 8


class Forecasts(NamedTuple):
    """The options that say how to read a classifier's predictions, and the reading itself.

    Calibration is judged on pairs: the probability that the model *stated* for an event, such as
    "the top label is right", and the *outcome*, which is 1 if the event came true and else 0.
    """

    from_logits: bool = False
    multilabel: bool = False
    ignore_index: int | None = None

    def read(self, preds: ArrayLike, target: ArrayLike) -> Labelled:
        """Check the predictions and their labels, and give them together."""
        data = classification(self.multilabel, self.ignore_index).read(preds, target)
        if self.from_logits:
            check_logits(data.values, self.multilabel)
            # The logits of a sigmoid are not checked, since they may well all lie in [0, 1].
            if len(data) >= _MIN_SAMPLES_TO_SUSPECT and not data.sigmoid:
                check_not_probabilities(data.values)
        else:
            check_probabilities(data.values, self.multilabel, "For logits, pass from_logits=True.")
        return data

    def probs(self, values: Tensor) -> Tensor:
        """Give a block's ``(M, K)`` values as probabilities."""
        if self.from_logits:
            return to_probs(values, self.multilabel)
        return values

    def pair(self, block: Block, classwise: bool) -> tuple[Tensor, Tensor]:
        """Give a block's stated probabilities and their outcomes, each ``(M, C)``.

        With ``classwise`` there is a column for each class. Otherwise the one column is about the
        positive class or the top label. Multi-label data keeps the block's columns, which are one
        if it was pooled; if it was not, an outcome may be ``IGNORED``.
        """
        probs = self.probs(block.values)
        labels = block.labels
        if self.multilabel or probs.shape[1] == 1:
            return probs.clamp(0, 1), labels.reshape(probs.shape)
        if classwise:
            classes = torch.arange(probs.shape[1], device=probs.device)
            return probs.clamp(0, 1), (labels[:, None] == classes).long()
        top = argmax_rows(probs)[:, None]
        return probs.gather(1, top).clamp(0, 1), (labels[:, None] == top).long()

    def pairs(self, data: Labelled, classwise: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """Give :meth:`pair` of each block. Multi-label outputs are pooled unless ``classwise``."""
        if not classwise:
            data = data.pooled()
        return (self.pair(block, classwise) for block in data.blocks())

    def all_pairs(self, data: Labelled) -> tuple[Tensor, Tensor]:
        """Give ``(M,)`` stated probabilities and outcomes, of the positive class or top label."""
        pairs = list(self.pairs(data))
        if not pairs:  # nothing counts; an empty pair still has the right dtypes and device
            pairs = [self.pair(data.pooled().flat(), classwise=False)]
        stated, outcomes = zip(*pairs, strict=True)
        return torch.cat(stated)[:, 0], torch.cat(outcomes)[:, 0]


def bin_sums(stated: Tensor, outcomes: Tensor, edges: Tensor) -> Tensor:
    """Sum ``(M, C)`` stated probabilities and their outcomes in B bins (lower, upper].

    ``edges`` holds the B − 1 inner edges, or is ``(C, B − 1)`` if each column has its own. The
    result is ``(3, C, B)``: the counts, the sums of stated probabilities, and those of outcomes.
    """
    n_columns = stated.shape[1]
    n_bins = edges.shape[-1] + 1
    n_cells = n_columns * n_bins
    # Edges take the data's precision, so that float32's 0.1 is on the edge 0.1, not above it.
    edges = edges.to(stated).contiguous()
    if edges.ndim == 1:
        cell = torch.bucketize(stated.contiguous(), edges)
    else:
        cell = torch.searchsorted(edges, stated.T.contiguous()).T
    if n_columns > 1:  # a cell is one bin of one column, and cells are numbered column by column
        cell = cell + n_bins * torch.arange(n_columns, device=stated.device)
    # What is ignored goes to one extra cell, which is dropped at the end.
    cell = cell.masked_fill_(outcomes == IGNORED, n_cells).flatten()
    terms = torch.stack([torch.ones_like(stated), stated, outcomes]).flatten(1).double()
    sums = terms.new_zeros(3, n_cells + 1).scatter_add_(1, cell.expand(3, -1), terms)
    return sums[:, :-1].reshape(3, n_columns, n_bins)


def equal_width_edges(n_bins: int) -> Tensor:
    """Give the inner edges that divide [0, 1] into equal bins."""
    return torch.arange(1, n_bins, dtype=torch.float64) / n_bins


def equal_mass_edges(stated: Tensor, n_bins: int) -> Tensor:
    """Give inner edges at the quantiles of ``(M,)`` values. Equal values share a bin."""
    if len(stated) == 0:
        return equal_width_edges(n_bins).to(stated)
    # The value at or just below each quantile divides the samples as the quantile itself does.
    ranks = torch.arange(1, n_bins, device=stated.device) * (len(stated) - 1) // n_bins
    return stated.sort().values[ranks]
