"""Checked outputs with their labels, read in cache-sized blocks whatever their shape."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._inputs.targets import class_labels
from .._inputs.values import check_sample_axis, check_weights
from .._math.arrays import chunk_values, classes_last, classes_second, map_rows, row_slices
from .._math.positions import chosen_positions
from .._torch.tensors import ArrayLike, as_tensor, widen

IGNORED = -1


class Block(NamedTuple):
    """``(M, K)`` values with ``(M,)`` labels; multi-label has ``(M, K)``, some maybe IGNORED."""

    values: Tensor
    labels: Tensor
    weights: Tensor | None

    def total(self, per_position: Tensor) -> Tensor:
        """The weighted float64 sum over positions (the first axis)."""
        if self.weights is None:
            return per_position.sum(dim=0, dtype=torch.float64)
        return self.weights @ per_position.double()

    def keep(self, mask: Tensor) -> "Block":
        """The positions where ``mask`` is set."""
        weights = None if self.weights is None else self.weights[mask]
        return Block(self.values[mask], self.labels[mask], weights)


@dataclass(frozen=True)
class Labelled:
    """A view of ``(N, K, P)`` values: N rows (images), K classes, P positions in each row."""

    values: Tensor
    labels: Tensor
    weights: Tensor | None
    multilabel: bool
    ignore_index: int | None

    @classmethod
    def read(
        cls,
        output: ArrayLike,
        target: ArrayLike,
        weights: ArrayLike | None = None,
        multilabel: bool = False,
        ignore_index: int | None = None,
    ) -> "Labelled":
        """Check shapes, labels and weights. The caller checks the values."""
        values = as_tensor(output, "output").detach()
        check_sample_axis(values, "output")
        labels = class_labels(target, values, multilabel=multilabel, ignore_index=ignore_index)
        shape = (len(values), math.prod(values.shape[1:2]), math.prod(values.shape[2:]))
        return cls(
            values.reshape(shape),
            labels.reshape(shape if multilabel else (shape[0], shape[2])),
            None if weights is None else check_weights(weights, values),
            multilabel,
            ignore_index,
        )

    def __len__(self) -> int:
        return len(self.values)

    @property
    def classes(self) -> int:
        """The size of the class axis."""
        return self.values.shape[1]

    @property
    def sigmoid(self) -> bool:
        """Whether each value stands alone."""
        return self.multilabel or self.classes == 1

    def rows(self, index: Tensor | slice) -> "Labelled":
        """Some of the rows."""
        weights = None if self.weights is None else self.weights[index]
        return replace(self, values=self.values[index], labels=self.labels[index], weights=weights)

    def positions(self, index: Tensor | slice) -> "Labelled":
        """Some of the positions of every row."""
        return replace(self, values=self.values[..., index], labels=self.labels[..., index])

    def thinned(self, most: int) -> "Labelled":
        """A fixed pseudo-random choice of at most ``most`` positions in each row."""
        count = self.values.shape[2]
        if count <= most:
            return self
        every = torch.ones(1, count, dtype=torch.bool, device=self.values.device)
        return self.positions(chosen_positions(torch.zeros(1, dtype=torch.long), every, most)[0])

    def sample(self, most: int) -> "Labelled":
        """About ``most`` positions in all, spread evenly over the rows."""
        spaced = self.rows(slice(None, None, max(1, len(self) // most)))
        return spaced.thinned(max(1, most // len(spaced)))

    def pooled(self) -> "Labelled":
        """Multi-label data as one binary problem with a position for each label."""
        if not self.multilabel:
            return self
        values, labels = self.values.flatten(1)[:, None], self.labels.flatten(1)
        return replace(self, values=values, labels=labels, multilabel=False)

    def has_positions(self) -> bool:
        """Tell whether any position counts."""
        return next(self.pooled().blocks(), None) is not None

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Labelled":
        """Apply a function of ``(M, K)`` values to every position."""
        values = map_rows(function, widen(classes_last(self.values)))
        return replace(self, values=classes_second(values, self.values))

    def blocks(self) -> Iterator[Block]:
        """Every counted position, without ever copying more than a chunk."""
        _, classes, count = self.values.shape
        budget = chunk_values(self.values.device)
        for rows in row_slices(len(self), classes * count, budget):
            part = self if self.values.numel() <= budget else self.rows(rows)
            for positions in row_slices(count, classes, budget):
                block = (part if classes * count <= budget else part.positions(positions)).flat()
                if len(block.values):
                    yield block

    def flat(self) -> Block:
        """Every counted position at once."""
        count = self.values.shape[2]
        labels = (classes_last(self.labels) if self.multilabel else self.labels.flatten()).long()
        weights = None if self.weights is None else self.weights.repeat_interleave(count)
        block = Block(widen(classes_last(self.values)), labels, weights)
        if self.ignore_index is not None and self.multilabel:
            block = block._replace(labels=labels.masked_fill(labels == self.ignore_index, IGNORED))
        elif self.ignore_index is not None:
            block = block.keep(labels != self.ignore_index)
        if block.weights is not None and not block.weights.all():
            block = block.keep(block.weights > 0)
        return block
