"""Checked outputs with their labels, read in cache-sized blocks whatever their shape."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._inputs.targets import class_labels
from .._inputs.values import check_sample_axis, check_weights
from .._math.arrays import (
    chunk_slices,
    classes_last,
    classes_second,
    map_in_chunks,
    values_per_operation,
)
from .._math.positions import chosen_positions
from .._torch.tensors import ArrayLike, as_tensor, at_least_float32

#: In a multi-label :class:`Block`, a label that does not count.
IGNORED = -1


@dataclass(frozen=True)
class Labelled:
    """A classifier's outputs and labels for N samples, with K classes and P positions in each.

    A position is a pixel or a token. Where a sample has neither, P is 1.
    """

    #: ``(N, K, P)`` logits or probabilities.
    values: Tensor
    #: ``(N, P)`` classes, or for multi-label data ``(N, K, P)`` zeros and ones.
    labels: Tensor
    #: ``(N,)``, if the samples are weighted.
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
        n_samples = len(values)
        n_classes = math.prod(values.shape[1:2])  # 1 where there is no class axis
        n_positions = math.prod(values.shape[2:])
        if multilabel:
            labels = labels.reshape(n_samples, n_classes, n_positions)
        else:
            labels = labels.reshape(n_samples, n_positions)
        checked_weights = None
        if weights is not None:
            checked_weights = check_weights(weights, values)
        values = values.reshape(n_samples, n_classes, n_positions)
        return cls(values, labels, checked_weights, multilabel, ignore_index)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def classes(self) -> int:
        """The size of the class axis."""
        return self.values.shape[1]

    @property
    def sigmoid(self) -> bool:
        """Whether each value stands alone, as opposed to sharing a softmax with others."""
        return self.multilabel or self.classes == 1

    def rows(self, index: Tensor | slice) -> "Labelled":
        """Keep the samples that ``index`` picks."""
        weights = None if self.weights is None else self.weights[index]
        return replace(self, values=self.values[index], labels=self.labels[index], weights=weights)

    def positions(self, index: Tensor | slice) -> "Labelled":
        """Keep the positions that ``index`` picks, in every sample."""
        return replace(self, values=self.values[..., index], labels=self.labels[..., index])

    def thinned(self, most: int) -> "Labelled":
        """Keep at most ``most`` pseudo-random positions, the same in every sample and call."""
        n_positions = self.values.shape[2]
        if n_positions <= most:
            return self
        # chosen_positions chooses for each sample, so it is given a single, fully labelled one.
        sample_index = torch.zeros(1, dtype=torch.long)
        is_labelled = torch.ones(1, n_positions, dtype=torch.bool, device=self.values.device)
        return self.positions(chosen_positions(sample_index, is_labelled, most)[0])

    def sample(self, most: int) -> "Labelled":
        """Keep about ``most`` positions in all: evenly spaced samples, each :meth:`thinned`."""
        stride = max(1, len(self) // most)
        spaced = self.rows(slice(None, None, stride))
        return spaced.thinned(max(1, most // len(spaced)))

    def pooled(self) -> "Labelled":
        """View multi-label data as one binary problem, with a position for each label."""
        if not self.multilabel:
            return self
        values = self.values.flatten(1)[:, None]
        return replace(self, values=values, labels=self.labels.flatten(1), multilabel=False)

    def has_positions(self) -> bool:
        """Tell whether any position counts."""
        first_block = next(self.pooled().blocks(), None)
        return first_block is not None

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Labelled":
        """Apply a function of ``(M, K)`` values to every position."""
        values = map_in_chunks(function, at_least_float32(classes_last(self.values)))
        return replace(self, values=classes_second(values, self.values))

    def blocks(self) -> Iterator["Block"]:
        """Yield every position that counts, a cache-sized block at a time."""
        n_samples, n_classes, n_positions = self.values.shape
        budget = values_per_operation(self.values.device)
        values_per_sample = n_classes * n_positions
        for sample_slice in chunk_slices(n_samples, values_per_sample, budget):
            # Slicing takes time, so it is skipped where it would keep everything.
            samples = self
            if self.values.numel() > budget:
                samples = self.rows(sample_slice)
            for position_slice in chunk_slices(n_positions, n_classes, budget):
                chunk = samples
                if values_per_sample > budget:
                    chunk = samples.positions(position_slice)
                block = chunk.flat()
                if len(block.values):
                    yield block

    def flat(self) -> "Block":
        """Give every position that counts, in one block.

        A position does not count if its class is ignored or its sample has a weight of 0. In
        multi-label data an ignored label stays in the block, as ``IGNORED``.
        """
        if self.multilabel:
            labels = classes_last(self.labels).long()
        else:
            labels = self.labels.flatten().long()
        weights = None
        if self.weights is not None:
            n_positions = self.values.shape[2]
            weights = self.weights.repeat_interleave(n_positions)
        block = Block(at_least_float32(classes_last(self.values)), labels, weights)

        if self.ignore_index is not None and self.multilabel:
            block = block._replace(labels=labels.masked_fill(labels == self.ignore_index, IGNORED))
        elif self.ignore_index is not None:
            block = block.keep(labels != self.ignore_index)
        if block.weights is not None and not block.weights.all():
            block = block.keep(block.weights > 0)
        return block


class Block(NamedTuple):
    """M positions of a :class:`Labelled`, whatever samples they came from."""

    #: ``(M, K)`` logits or probabilities.
    values: Tensor
    #: ``(M,)`` classes, or for multi-label data ``(M, K)`` labels that are 0, 1 or ``IGNORED``.
    labels: Tensor
    #: ``(M,)``, if the samples are weighted.
    weights: Tensor | None

    def total(self, per_position: Tensor) -> Tensor:
        """Give the weighted float64 sum over the positions, which are on the first axis."""
        if self.weights is None:
            return per_position.sum(dim=0, dtype=torch.float64)
        return self.weights @ per_position.double()

    def keep(self, mask: Tensor) -> "Block":
        """Keep the positions where ``mask`` is set."""
        weights = None if self.weights is None else self.weights[mask]
        return Block(self.values[mask], self.labels[mask], weights)
