"""From a loader to a stream of model outputs, each row with its number."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._core.class_names import holds_text, is_all_blank, text_rows
from .._core.kernels import CHUNK_VALUES
from .._core.modules import device_of
from .._core.randomness import stage_seed
from .._core.rows import Rows
from .._core.tensors import as_tensor
from .alignment import Alignment
from .batches import Batch, BatchFn, copied, moved, named_tensors
from .loaders import Loader, replayed
from .network import ModelOutput, Network
from .pipeline import Pipeline
from .precision import half_dtypes, precision
from .sources import SHOWN_IMAGES, Consumer, Result, Source, in_pieces, is_large
from .tokens import DecoderInputs
from .unpacking import BatchCandidates, NoTargetError, Unpacker

Run = Callable[[Network, tuple[Any, ...], dict[str, Any]], ModelOutput]

#: What a wrapper's call takes for its rule.
RULE_ARGUMENTS = ("groups", "weights", "alpha", "u")


class Shard(NamedTuple):
    """One process's batches. Its row j has the number ``offset + stride * j``, but see below."""

    batches: Iterable[Any]
    #: The number of each batch's first row, where batches were dealt out beforehand.
    starts: list[int] | None = None
    offset: int = 0
    stride: int = 1
    #: Where every process meets every batch: (this one's turn, the number of processes).
    turn: tuple[int, int] = (0, 1)
    most_batches: int | None = None


class Reader:
    """Runs a network over loaders, in one process. The callbacks extend it to a Trainer's."""

    #: Whether a loader without labels is an error, or only gives no rows.
    needs_labels = True
    #: Whether the first rows of dense regression keep their input, for a figure.
    keeps_images = False

    def __init__(
        self,
        network: Network,
        batch_fn: BatchFn | None,
        progress: bool,
        pipeline: Pipeline | None = None,
    ) -> None:
        """``pipeline`` tells what targets can be, which helps to read a batch."""
        self.network, self.progress, self.pipeline = network, progress, pipeline
        names = None if pipeline is None else pipeline.class_names
        self.unpack = Unpacker(network.signature(), batch_fn, names)
        #: Told of the first batch that is read.
        self.report: Callable[[Batch], None] | None = None
        self._half_dtypes = half_dtypes(network.model)
        self.alignment = None if pipeline is None else Alignment(network.model, pipeline)
        class_axis = None if pipeline is None else pipeline.class_axis
        self._decoder = DecoderInputs(network.model, self.unpack.inputs, class_axis)

    def all_gather(self, work: Callable[[], Result]) -> list[Result]:
        """What ``work`` gives in each process."""
        return [work()]

    def running(self) -> AbstractContextManager[None]:
        """Surrounds calls of the model. Every process enters it, however many it makes."""
        return nullcontext()

    def _shard(self, loader: Loader) -> Shard:
        return Shard(loader)

    def _transfer(self, raw: Any) -> Any:
        return raw

    def _cast(self, inputs: Any) -> Any:
        return moved(inputs, device_of(self.network.model))

    def _run(self, run: Run, batch: Batch, index: Tensor) -> Rows:
        batch = self._as_called(batch)
        with self._decoder.explained(batch):
            ran = run(self.network, batch.args, batch.kwargs)
        return self.as_rows(ran, batch, index)

    def _as_called(self, batch: Batch) -> Batch:
        return self._decoder.completed(batch).map_inputs(self._cast)

    def _call_again(self, batch: Batch) -> None:
        """For a look at the model's own loss."""
        self.network.call(*copied((batch.args, batch.kwargs)))

    def rows_of(
        self, raw: Any, found: BatchCandidates, run: Run, index: Tensor
    ) -> tuple[Batch, Rows]:
        """The reading of a batch that works, and the rows that the model makes of it."""
        made: dict[int, Rows] = {}

        def trial(batch: Batch) -> Tensor:
            made[id(batch)] = self._run(run, batch, index)
            return made[id(batch)].output

        def check(batch: Batch) -> Tensor:
            output = trial(batch)
            if self.pipeline is not None:
                self.pipeline.task.check_targets(output, made[id(batch)].target)
            return output

        batch = self.unpack.choose(raw, found, trial, check)
        if self.report is not None:
            report, self.report = self.report, None
            report(batch)
        if self.alignment is None:
            return batch, made[id(batch)]
        if self.alignment.is_open(made[id(batch)]):
            self.alignment.decide(made[id(batch)], self._as_called(batch), self._call_again)
            if is_large(made[id(batch)]):  # it is no copy, so that call may have overwritten it
                made.clear()
                trial(batch)
        return batch, self.alignment.aligned(made[id(batch)])

    def as_rows(self, ran: ModelOutput, batch: Batch, index: Tensor) -> Rows:
        """What the model has just given for ``batch``, and how it was run."""
        output = ran.output
        if len(index) == 1 and len(output) != 1:  # squeeze() took the row axis of a batch of one
            output = output[None]
        with Rows(index, index, index).numbered():
            target = batch.target
            target = (
                target
                if self.pipeline is None
                else self.pipeline.task.from_names(target, self.pipeline.class_names, output)
            )
            target = as_tensor(target, "target")
            rows = Rows.read(output, torch.atleast_1d(target), batch.groups, batch.weights)
        if self.pipeline is not None:
            self._decoder.refuse_unaligned(batch, rows)
            rows = self.pipeline.in_layout(rows)
        features = None if ran.features is None else as_tensor(ran.features, "features")
        layout = {
            "layer": ran.layer,
            "submodule": self.network.submodule,
            "model_arguments": self._rule_arguments_taken(batch) or None,
            "decoder_inputs": (self._decoder.are_in(batch) and rows.output.ndim > 2) or None,
            "precision": precision(output.device, self._half_dtypes),
        }
        layout = {name: value for name, value in layout.items() if value is not None}
        # Copies, since a model or a loader may reuse its buffers; of large rows, piece by piece.
        rows = rows if is_large(rows) else rows.map(torch.clone)
        rows = replace(rows, index=index, features=features, layout=layout)
        shown = self.keeps_images and rows.target.ndim > 2 and (index < SHOWN_IMAGES).any()
        return replace(rows, images=_first_images(batch, len(rows))) if shown else rows

    def _rule_arguments_taken(self, batch: Batch) -> dict[str, list[Any]]:
        """Those names that the model got: with its position, and whether the rule got one too."""
        places = {name: place for place, name in enumerate(self.unpack.inputs.positional)}
        return {
            name: [places.get(name), getattr(batch, name, None) is not None]
            for name in RULE_ARGUMENTS
            if name in batch.kwargs or places.get(name, len(batch.args)) < len(batch.args)
        }

    def source(self, loader: Loader) -> Source:
        """The model's outputs for ``loader``."""
        return _LoaderOutputs(self, loader)

    def head_source(self, loader: Loader | None) -> Source | None:
        """The same, for a loader that may be absent."""
        return None if loader is None else self.source(loader)

    def read(
        self,
        loader: Loader,
        run: Run,
        seed: int,
        stage: str,
        consume: Consumer[Result],
    ) -> list[Result]:
        """What ``consume`` makes of each process's rows, in one pass over ``loader``."""

        def work() -> Result:
            with (
                self.running(),
                replayed(loader, stage_seed(seed, stage)) as source,
                closing(self._rows(self._shard(source), run, stage)) as rows,
            ):
                return consume(_grouped(rows))

        return self.all_gather(work)

    def _rows(self, shard: Shard, run: Run, stage: str) -> Generator[Rows, None, None]:
        total = None
        with suppress(TypeError):  # a loader of an iterable data set may have no length
            total = len(shard.batches) if isinstance(shard.batches, Sized) else None
        seen = 0
        with tqdm(
            total=total, desc=stage, unit="batch", leave=False, disable=not self.progress
        ) as bar:
            for number, raw in enumerate(shard.batches):
                with torch.no_grad():
                    raw = self._transfer(raw)
                    try:
                        found = self.unpack.readings(raw, labelled=True)
                    except NoTargetError:
                        if self.needs_labels:
                            raise
                        break
                    count = row_count(found)
                    first = seen if shard.starts is None else shard.starts[number]
                    index = shard.offset + shard.stride * torch.arange(first, first + count)
                    mine = number % shard.turn[1] == shard.turn[0] and count > 0
                    rows = self.rows_of(raw, found, run, index)[1] if mine else None
                if rows is not None:
                    yield from in_pieces(rows)
                del rows  # before the model makes the next
                seen += count
                bar.update()
                if number + 1 == shard.most_batches:
                    break


def _first_images(batch: Batch, rows: int) -> Tensor | None:
    """The first input that holds an image for each row, with one or three channels."""
    for _, tensor in named_tensors((batch.args, batch.kwargs), ""):
        if tensor.ndim in (3, 4) and len(tensor) == rows:
            images = tensor.detach() if tensor.ndim == 4 else tensor.detach()[:, None]
            return images[:, : 3 if images.shape[1] in (3, 4) else 1].clone()
    return None


def row_count(found: BatchCandidates) -> int:
    """How many rows a labelled batch has."""
    if holds_text(given := found[0][-1].target) or is_all_blank(given):
        return len(text_rows(given))
    target = as_tensor(given, "target")
    return len(target) if target.ndim else 1


class _LoaderOutputs(Source):
    def __init__(self, reader: Reader, loader: Loader) -> None:
        self.reader, self.loader = reader, loader

    def all_gather(self, work: Callable[[], Result]) -> list[Result]:
        return self.reader.all_gather(work)

    def read(self, pipeline: Pipeline, stage: str, consume: Consumer[Result]) -> list[Result]:
        return self.reader.read(self.loader, pipeline.run, pipeline.seed, stage, consume)


def _grouped(stream: Iterator[Rows]) -> Iterator[Rows]:
    waiting: list[Rows] = []
    values = 0
    for rows in stream:
        if waiting and not rows.alike(waiting[0]):
            yield Rows.join(waiting)
            waiting, values = [], 0
        waiting.append(rows)
        values += len(rows) * rows.values_per_row
        if values >= CHUNK_VALUES:
            yield Rows.join(waiting)
            waiting, values = [], 0
    if waiting:
        yield Rows.join(waiting)
