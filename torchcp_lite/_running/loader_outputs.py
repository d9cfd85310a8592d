"""The outputs that a model gives for the batches of a loader."""

from collections.abc import Generator, Iterator, Sized
from contextlib import closing, suppress

import torch
from tqdm.auto import tqdm

from .._data.loaders import Loader, seeded_loader
from .._data.readings import NoTargetError
from .._data.runtime import Result
from .._data.shares import Shard
from .._fit.sources import Consumer, Source
from .._inputs.samples import PaddingTally, Samples
from .._math.arrays import CHUNK_VALUES
from .._math.draws import stage_seed
from .._torch.modes import eval_mode
from .reader import Reader, in_pieces, is_large, row_count


class LoaderOutputs(Source):
    """What a reader's model gives for the batches of a loader.

    Args:
        reader: Runs the model on each batch.
        loader: The batches.
        most_batches: How many of them all the processes read together, if not all.
        loader_index: Its place among several test loaders, for the training loop's hooks.
        needs_labels: Whether a loader without labels is an error, or only gives no samples.
    """

    def __init__(
        self,
        reader: Reader,
        loader: Loader,
        most_batches: int | None = None,
        loader_index: int = 0,
        needs_labels: bool = True,
    ) -> None:
        self.reader, self.loader, self.runtime = reader, loader, reader.runtime
        self._most_batches, self._loader_index = most_batches, loader_index
        self._needs_labels = needs_labels

    def read(self, stage: str, consume: Consumer[Result]) -> list[Result]:
        seed = stage_seed(self.reader.pipeline.seed, stage)
        shard = self.runtime.shard(self.loader, seed, self._most_batches)

        def work() -> Result:
            with (
                eval_mode(self.reader.network.model),  # once, and not for each batch
                self.reader.lockstep.together(),
                seeded_loader(shard.batches, shard.seed) as batches,
                closing(self._rows(shard._replace(batches=batches), stage)) as rows,
            ):
                # A calibrator copies each piece, and small copies stay in the cache.
                copies = self.reader.pipeline.calibrator is not None
                return consume(_grouped(rows, CHUNK_VALUES * (1 if copies else 8)))

        return self.runtime.all_gather(work)

    def _rows(self, shard: Shard, stage: str) -> Generator[Samples, None, None]:
        total, seen, hidden = None, 0, not self.runtime.progress
        with suppress(TypeError):  # a loader of an iterable data set may have no length
            total = len(shard.batches) if isinstance(shard.batches, Sized) else None
        with tqdm(total=total, desc=stage, unit="batch", leave=False, disable=hidden) as bar:
            for number, raw in enumerate(shard.batches):
                with torch.no_grad():
                    raw = self.runtime.transfer(raw, self._loader_index)
                    try:
                        candidates = self.reader.readings(raw)
                    except NoTargetError:
                        if self._needs_labels:
                            raise
                        break
                    index = shard.numbers_of(number, seen, count := row_count(candidates))
                    mine = number % shard.turn[1] == shard.turn[0] and count > 0
                    rows = self.reader.read(raw, candidates, index)[1] if mine else None
                if rows is not None:
                    yield rows
                del rows  # before the model makes the next
                seen += count
                bar.update()
                if number + 1 == shard.most_batches:
                    break


def _grouped(stream: Iterator[Samples], budget: int) -> Iterator[Samples]:
    """Join small batches, to spread the cost of each step over more samples."""
    waiting: list[Samples] = []
    values, padding = 0, PaddingTally()
    for rows in stream:
        size = len(rows), rows.ragged_width
        is_cheap_to_join = not is_large(rows) and padding.can_add(*size)
        if waiting and not (is_cheap_to_join and rows.alike(waiting[0])):
            yield Samples.join(waiting)
            waiting, values, padding = [], 0, PaddingTally()
        waiting.append(rows)
        values += len(rows) * rows.values_per_sample
        padding.add(*size)
        if values >= CHUNK_VALUES or is_large(rows):
            yield from in_pieces(Samples.join(waiting), budget)
            waiting, values, padding = [], 0, PaddingTally()
        del rows  # before the model makes the next
    if waiting:
        yield Samples.join(waiting)
