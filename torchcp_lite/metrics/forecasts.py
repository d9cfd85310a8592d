"""Reading predicted probabilities, for the metrics that judge them."""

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


class Forecasts(NamedTuple):
    """How predictions are to be read."""

    from_logits: bool = False
    multilabel: bool = False
    ignore_index: int | None = None

    def read(self, preds: ArrayLike, target: ArrayLike) -> Labelled:
        """Checked predictions and labels."""
        data = classification(self.multilabel, self.ignore_index).read(preds, target)
        if self.from_logits:
            check_logits(data.values, self.multilabel)
            if len(data) >= 8 and not data.sigmoid:  # single logits may well lie in [0, 1]
                check_not_probabilities(data.values)
        else:
            check_probabilities(data.values, self.multilabel, "For logits, pass from_logits=True.")
        return data

    def probs(self, values: Tensor) -> Tensor:
        """A block's values as probabilities."""
        return to_probs(values, self.multilabel) if self.from_logits else values

    def pair(self, block: Block, classwise: bool) -> tuple[Tensor, Tensor]:
        """``(M, C)`` stated probabilities and 0/1 outcomes, which may be IGNORED.

        C is 1 unless ``classwise``: the positive class, or else the top label.
        """
        probs, labels = self.probs(block.values), block.labels
        if self.multilabel or probs.shape[1] == 1:
            return probs.clamp(0, 1), labels.reshape(probs.shape)
        if classwise:
            classes = torch.arange(probs.shape[1], device=probs.device)
            return probs.clamp(0, 1), (labels[:, None] == classes).long()
        top = argmax_rows(probs)[:, None]
        return probs.gather(1, top).clamp(0, 1), (labels[:, None] == top).long()

    def pairs(self, data: Labelled, classwise: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """:meth:`pair` for every block; multi-label outputs are pooled unless ``classwise``."""
        return (
            self.pair(block, classwise) for block in (data if classwise else data.pooled()).blocks()
        )

    def all_pairs(self, data: Labelled) -> tuple[Tensor, Tensor]:
        """``(M,)`` stated probabilities and outcomes of the positive class or the top label."""
        pairs = list(self.pairs(data)) or [self.pair(data.pooled().flat(), False)]
        stated, outcomes = (torch.cat(column)[:, 0] for column in zip(*pairs, strict=True))
        return stated, outcomes


def bin_sums(stated: Tensor, outcomes: Tensor, edges: Tensor) -> Tensor:
    """``(3, C, B)``: the count, stated probability and outcomes summed in bins (lower, upper].

    ``edges`` is the B − 1 inner edges, or ``(C, B − 1)`` for each column.
    """
    columns, bins = stated.shape[1], edges.shape[-1] + 1
    # Edges take the data's precision, so that float32's 0.1 is on the edge 0.1, not above it.
    edges = edges.to(stated).contiguous()
    if edges.ndim == 1:
        cell = torch.bucketize(stated.contiguous(), edges)
    else:
        cell = torch.searchsorted(edges, stated.T.contiguous()).T
    if columns > 1:
        cell = cell + bins * torch.arange(columns, device=stated.device)
    cell = cell.masked_fill_(outcomes == IGNORED, columns * bins).flatten()
    terms = torch.stack([torch.ones_like(stated), stated, outcomes]).flatten(1).double()
    sums = terms.new_zeros(3, columns * bins + 1).scatter_add_(1, cell.expand(3, -1), terms)
    return sums[:, :-1].reshape(3, columns, bins)


def equal_width_edges(bins: int) -> Tensor:
    """The inner edges k / bins."""
    return torch.arange(1, bins, dtype=torch.float64) / bins


def equal_mass_edges(stated: Tensor, bins: int) -> Tensor:
    """Inner edges at the quantiles of ``(M,)`` values. Equal values share a bin."""
    if len(stated) == 0:
        return equal_width_edges(bins).to(stated)
    # The value at or just below each quantile parts the rows as the quantile itself does.
    places = torch.arange(1, bins, device=stated.device) * (len(stated) - 1) // bins
    return stated.sort().values[places]
