"""Holding a bounded, random subset of a stream's samples, and recognising them in a second pass.

Each sample has a key: a seeded uniform number that follows from the sample's number. The samples
with the lowest keys are held, so the choice is the same however batches and processes divided them.

A *dense* sample has an output for each of many positions, such as pixels or tokens. A *ragged*
column, such as a detector's boxes, differs in width between samples and is padded to the widest.
A *table* or a *chunk* is one ``Samples`` object.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._inputs.samples import Samples, append_chunk, split_keys
from .._math.arrays import CHUNK_VALUES, piece_values
from .._tasks.base import Task
from .._torch.tensors import is_readable, per_sample, to_device_async

#: Dense samples keep few enough positions for this many of them to fit in the reservoir.
_FEWEST_IMAGES = 256
#: Padding may make the ragged columns of a joined table this many times as large.
_MOST_PADDING = 8
#: The reservoir shrinks only at this multiple of its limit. Shrinking at every batch would be slow.
_OVERFILL = 1.1


class Reservoir:
    """The samples with the lowest keys that fit in ``max_values`` numbers.

    Of large dense outputs, such as masks, only some positions are kept.
    """

    def __init__(self, seed: int, max_values: int, task: Task) -> None:
        self.seed = seed
        self.max_values = max_values
        self.task = task
        self.chunks: list[Samples] = []
        #: How many samples were offered, whether or not they are held.
        self.n_seen = 0
        #: Whether some of the held samples lack some of their positions.
        self.lacks_positions = False
        self._cutoff = math.inf  # samples with this key or a higher one are dropped
        self._n_values = 0

    def __len__(self) -> int:
        return sum(map(len, self.chunks))

    @property
    def is_complete(self) -> bool:
        """Whether it holds the whole stream."""
        return len(self) == self.n_seen and not self.lacks_positions

    def keys(self, samples: Samples) -> Tensor:
        """Give each sample's key."""
        return split_keys(self.seed, samples.index)

    def add(self, samples: Samples) -> None:
        """Offer a batch of samples."""
        self.n_seen += len(samples)
        taken = samples.where(self.keys(samples) < self._cutoff)
        kept = self.with_held_positions(taken)
        if kept is not taken:
            self.lacks_positions = True
        if len(kept):
            if kept is samples:  # the model may write its next output into the same memory
                kept = kept.map(torch.clone)
            append_chunk(self.chunks, kept)
            self._n_values += len(kept) * kept.values_per_sample
        if self._n_values > _OVERFILL * self.max_values:
            self._shrink()

    def with_held_positions(self, samples: Samples) -> Samples:
        """Cut large dense samples down to the positions that are held, and leave others alone."""
        if len(samples) == 0:
            return samples
        extent = self.task.position_counts(samples)
        if extent is None:
            return samples
        n_positions, values_per_position = extent
        most_positions = max(1, self.max_values // (_FEWEST_IMAGES * values_per_position))
        if n_positions <= most_positions:
            return samples
        return _some_positions(samples, self.task, most_positions)

    def move_to_cpu(self) -> None:
        """Fetch the samples from the device, once at the end, since each fetch waits for it."""
        self.chunks = [chunk.to("cpu") for chunk in self.chunks]

    @staticmethod
    def merge(shares: Sequence["Reservoir"]) -> "Reservoir":
        """Merge the reservoirs of all processes into the first, and give that."""
        merged, *others = shares
        for other in others:
            merged.chunks += other.chunks
            merged.n_seen += other.n_seen
            merged.lacks_positions |= other.lacks_positions
            merged._cutoff = min(merged._cutoff, other._cutoff)
        if merged.chunks:
            merged._shrink()
        return merged

    def highest_key(self, count: int) -> float:
        """Give the key for which :meth:`up_to` picks ``count`` samples: the ``count``-th lowest."""
        keys = torch.cat([self.keys(chunk) for chunk in self.chunks])
        return float(keys.sort().values[count - 1])

    def up_to(self, key: float = math.inf) -> Samples:
        """Give the samples with keys up to ``key``, or all, as one table sorted by their numbers.

        So that they fit in one table, very wide ragged samples are left out, and dense samples may
        lose more positions.
        """
        tables = [chunk.where(self.keys(chunk) <= key) for chunk in self.chunks]
        tables = _without_widest([table for table in tables if len(table)])
        return Samples.join(self._with_equal_positions(tables)).in_order()

    def after(self, key: float) -> Iterator[Samples]:
        """Yield the samples with keys above ``key``, in chunks."""
        for chunk in self.chunks:
            yield chunk.take(self.keys(chunk) > key)

    def _shrink(self) -> None:
        """Lower the cutoff until the samples fit, and drop those that it leaves out."""
        chunk_keys = [self.keys(chunk) for chunk in self.chunks]
        sizes = [torch.full((len(chunk),), chunk.values_per_sample) for chunk in self.chunks]
        sorted_keys, order = torch.cat(chunk_keys).sort()
        running_size = torch.cat(sizes)[order].cumsum(dim=0)
        n_fitting = max(2, int((running_size <= self.max_values).sum()))
        if n_fitting < len(sorted_keys):
            self._cutoff = min(self._cutoff, float(sorted_keys[n_fitting]))

        old_chunks = self.chunks
        self.chunks = []
        for keys in chunk_keys:
            chunk = old_chunks.pop(0)  # one at a time, so that memory never doubles
            stays = keys < self._cutoff
            if stays.any():
                append_chunk(self.chunks, chunk.where(stays))
        self._n_values = sum(len(chunk) * chunk.values_per_sample for chunk in self.chunks)

    def _with_equal_positions(self, tables: list[Samples]) -> list[Samples]:
        """Give dense samples equally many positions, if they differ in size or have features."""
        lengths = []
        numbers_per_position = []
        for table in tables:
            extent = self.task.position_counts(table)
            if extent is None:
                return tables
            n_positions, values_per_position = extent
            lengths.append(n_positions)
            numbers_per_position.append(values_per_position)
        if all(map(tables[0].can_join, tables)) and tables[0].features is None:
            return tables

        if self.task.padding is None:
            length = min(lengths)
        else:
            length = max(lengths)  # shorter samples can be filled up
        n_samples = sum(map(len, tables))
        affordable = 2 * self.max_values // (n_samples * numbers_per_position[0])
        count = max(1, min(affordable, length))
        return [_some_positions(table, self.task, count) for table in tables]


class SecondPass:
    """Leaves the samples that were learnt from out of a second pass over the stream.

    Those samples are known by their numbers, which mean the same samples only if the loader repeats
    itself. So each of them is compared with the reservoir's copy, by a few of its values.
    """

    def __init__(self, reservoir: Reservoir, last_learnt_key: float) -> None:
        self.reservoir = reservoir
        self._last_learnt_key = last_learnt_key
        self._held_index, order = torch.cat([chunk.index for chunk in reservoir.chunks]).sort()
        self._held_values = torch.cat([_identifying_values(chunk) for chunk in reservoir.chunks])[
            order
        ]
        #: How many samples came, and how many of them were recognised as learnt from.
        self.n_seen = 0
        self.n_recognised = 0

    def without_learnt(self, stream: Iterator[Samples]) -> Iterator[Samples]:
        """Yield the samples that were not learnt from.

        If a learnt sample differs from the first pass, ``n_seen`` and ``n_recognised`` end up too
        low. That is how the caller can tell.
        """
        differs = torch.zeros((), dtype=torch.bool)
        for samples in stream:
            is_learnt = self.reservoir.keys(samples) <= self._last_learnt_key
            if is_learnt.any():
                differs = differs | self._differs(samples.where(is_learnt))
                # Stop at once on the CPU. On a device, looking would wait, so look only at the end.
                if is_readable(differs) and differs:
                    return
            self.n_seen += len(samples)
            self.n_recognised += int(is_learnt.sum())
            yield samples.where(~is_learnt)
        if differs:
            self.n_seen = 0
            self.n_recognised = 0

    def _differs(self, samples: Samples) -> Tensor:
        """Tell, as a tensor, whether any sample is unlike the held sample of the same number."""
        samples = self.reservoir.with_held_positions(samples)
        places = torch.searchsorted(self._held_index, samples.index)
        places = places.clamp(max=len(self._held_index) - 1)
        held = to_device_async(self._held_values[places], samples.output.device)
        return (
            ~_identifying_values(samples).isclose(held, rtol=1e-3, atol=1e-5, equal_nan=True).all()
        )


def _identifying_values(samples: Samples) -> Tensor:
    """Pick a few numbers of each sample's output and target, by which to know it again."""
    output = per_sample(samples.output)
    if samples.ragged:  # which column is the middle or the last depends on the batch's padding
        columns = [output[:, 0], output.amax(dim=1)]
    else:
        columns = [output[:, 0], output[:, output.shape[1] // 2], output[:, -1]]
    columns.append(per_sample(samples.target)[:, 0])
    return torch.stack([column.float() for column in columns], dim=1)


def _without_widest(tables: list[Samples]) -> list[Samples]:
    """Leave out the few samples whose width would fill the joined table with padding."""
    by_width = sorted(tables, key=lambda table: table.ragged_width)
    n_samples = sum(map(len, tables))
    n_values = sum(len(table) * table.ragged_width for table in tables)
    while n_samples * by_width[-1].ragged_width > max(_MOST_PADDING * n_values, CHUNK_VALUES):
        widest = by_width.pop()
        n_samples -= len(widest)
        n_values -= len(widest) * widest.ragged_width
    return by_width


def _some_positions(samples: Samples, task: Task, count: int) -> Samples:
    """Keep ``count`` positions of each sample, a few samples at a time to bound the memory."""
    chunks = samples.chunks(piece_values(samples.output.device))
    return Samples.join([task.keep_positions(chunk, count) for chunk in chunks])
