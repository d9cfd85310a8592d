"""A seeded, uniform and bounded sample of a stream, the same however the stream was divided."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .._inputs.samples import Samples, append_chunk, split_keys
from .._math.arrays import CHUNK_VALUES, piece_values
from .._tasks.base import Task

_FEWEST_IMAGES = 256  # a sample of dense outputs is spread over at least this many
_MOST_PADDING = 8  # times the samples' own values


class Reservoir:
    """The rows with the lowest seeded keys that fit in ``max_values`` numbers.

    Of large dense outputs only some positions are kept.
    """

    def __init__(self, seed: int, max_values: int, task: Task) -> None:
        self.seed, self.max_values, self.task = seed, max_values, task
        self.chunks: list[Samples] = []
        self.seen = 0
        self.thinned = False
        self._cutoff = math.inf  # rows with this key or a higher one are out
        self._values = 0

    def __len__(self) -> int:
        return sum(map(len, self.chunks))

    @property
    def complete(self) -> bool:
        """Whether it holds the whole stream."""
        return len(self) == self.seen and not self.thinned

    def keys(self, rows: Samples) -> Tensor:
        """The place of each row in the seeded shuffle."""
        return split_keys(self.seed, rows.index)

    def reduced(self, rows: Samples) -> Samples:
        """``rows`` as the sample would keep them."""
        if not len(rows) or (size := self.task.extent(rows)) is None:
            return rows
        most = max(1, self.max_values // (_FEWEST_IMAGES * size[1]))
        return rows if size[0] <= most else _some_positions(rows, self.task, most)

    def extend(self, stream: Iterable[Samples]) -> "Reservoir":
        """Offer every row of ``stream``."""
        for rows in stream:
            self.seen += len(rows)
            taken = rows.where(self.keys(rows) < self._cutoff)
            kept = self.reduced(taken)
            self.thinned |= kept is not taken
            if len(kept):
                append_chunk(self.chunks, kept.map(torch.clone) if kept is rows else kept)
                self._values += len(kept) * kept.values_per_sample
            if self._values > 1.1 * self.max_values:
                self._shrink()
        return self

    def on_cpu(self) -> "Reservoir":
        """Move the sample to the CPU. Doing so for each batch would wait for the device."""
        self.chunks = [chunk.to("cpu") for chunk in self.chunks]
        return self

    @staticmethod
    def merge(samples: Sequence["Reservoir"]) -> "Reservoir":
        """The sample of the whole, from those of its parts."""
        whole, *others = samples
        for other in others:
            whole.chunks += other.chunks
            whole.seen += other.seen
            whole.thinned |= other.thinned
            whole._cutoff = min(whole._cutoff, other._cutoff)
        if whole.chunks:
            whole._shrink()
        return whole

    def _shrink(self) -> None:
        keys = [self.keys(chunk) for chunk in self.chunks]
        sizes = torch.cat([torch.full((len(c),), c.values_per_sample) for c in self.chunks])
        ordered, order = torch.cat(keys).sort()
        fitting = max(2, int((sizes[order].cumsum(dim=0) <= self.max_values).sum()))
        if fitting < len(ordered):
            self._cutoff = min(self._cutoff, float(ordered[fitting]))
        waiting, self.chunks = self.chunks, []
        for key in keys:  # one at a time, so that memory never doubles
            chunk, stays = waiting.pop(0), key < self._cutoff
            if stays.any():
                append_chunk(self.chunks, chunk if stays.all() else chunk.take(stays))
        self._values = sum(len(chunk) * chunk.values_per_sample for chunk in self.chunks)

    def highest_key(self, count: int) -> float:
        """The key of the last of the first ``count`` rows in the shuffle."""
        return float(
            torch.cat([self.keys(chunk) for chunk in self.chunks]).sort().values[count - 1]
        )

    def up_to(self, key: float = math.inf) -> Samples:
        """The rows with keys up to ``key``, joined in stream order."""
        masks = [self.keys(chunk) <= key for chunk in self.chunks]
        parts = [
            c if m.all() else c.take(m) for c, m in zip(self.chunks, masks, strict=True) if m.any()
        ]
        parts = _without_widest(parts)
        sizes = [size for part in parts if (size := self.task.extent(part))]
        unlike = not all(map(parts[0].alike, parts))  # images and sequences differ in size
        if len(sizes) == len(parts) and (unlike or parts[0].features is not None):
            lengths, task = [positions for positions, _ in sizes], self.task
            room = 2 * self.max_values // (sum(map(len, parts)) * sizes[0][1])
            count = max(1, min(room, min(lengths) if task.padding is None else max(lengths)))
            parts = [_some_positions(part, task, count) for part in parts]
        return Samples.join(parts).in_order()


def _without_widest(parts: list[Samples]) -> list[Samples]:
    """Leave out the few samples whose width would fill the joined table with padding."""
    by_width = sorted(parts, key=lambda part: part.ragged_width)
    count = sum(map(len, parts))
    own_values = sum(len(part) * part.ragged_width for part in parts)
    while count * by_width[-1].ragged_width > max(_MOST_PADDING * own_values, CHUNK_VALUES):
        widest = by_width.pop()
        count -= len(widest)
        own_values -= len(widest) * widest.ragged_width
    return by_width


def _some_positions(rows: Samples, task: Task, count: int) -> Samples:
    return Samples.join(
        [
            task.some_positions(chunk, count)
            for chunk in rows.chunks(piece_values(rows.output.device))
        ]
    )
