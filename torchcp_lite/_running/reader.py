"""From one batch to the model's outputs for its samples, in the layout that the parts take."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._data.batches import Batch, BatchFn, is_numeric
from .._data.readings import BatchCandidates, NoTargetError, may_hide_labels
from .._data.runtime import Runtime
from .._data.unpacker import Unpacker
from .._errors import offloaded_error
from .._fit.outputs import ModelOutput
from .._fit.pipeline import CallRecord, Pipeline
from .._inputs.boxes import refuse_detections
from .._inputs.class_names import holds_text, is_all_blank, text_per_sample
from .._inputs.containers import copied, is_image_list, named_tensors, named_values
from .._inputs.samples import Samples, numbered_as
from .._math.arrays import CHUNK_VALUES
from .._model.network import Network, function_name
from .._model.weights import buffers_kept, half_dtypes
from .._torch.tensors import as_tensor
from .decoder_inputs import DecoderInputs
from .lockstep import Lockstep
from .texts import TextTally
from .token_labels import Alignment

#: Runs a network on positional and keyword arguments.
Run = Callable[[Network, tuple[Any, ...], dict[str, Any]], ModelOutput]

#: What a wrapper's call takes for its rule.
RULE_ARGUMENTS = ("groups", "weights", "alpha", "u")
LARGE_BATCH = CHUNK_VALUES  # it is not copied, and so must be used before the next is made
SHOWN_IMAGES = 4  # the first samples, which a figure shows over their images


class Reader:
    """Unpacks batches and runs a network on them, all in the way that worked for the first."""

    def __init__(
        self,
        pipeline: Pipeline,
        network: Network,
        runtime: Runtime,
        batch_fn: BatchFn | None,
        report: Callable[[Batch], None] | None = None,
    ) -> None:
        """``report`` is told how the first batch was unpacked."""
        network, self.report = network.with_callee().with_backbones(), report
        self.pipeline, self.network, self.runtime = pipeline, network, runtime
        #: The class names: those given, or else the model's own for as long as they fit its output.
        self.names = pipeline.class_names or (network.own_names() if pipeline.parts() else None)
        self.unpack = Unpacker(network.signature(), batch_fn, self.names)
        self.lockstep = Lockstep(runtime, network)
        self.alignment = Alignment(network.model, pipeline)
        self.run: Run = pipeline.run
        #: Whether the first samples of a dense task keep their input, for a figure.
        self.keeps_images = False
        #: Whether the training loop's hooks have changed a batch's inputs.
        self.hooks_change_inputs = False
        #: How the model was last called.
        self.call: CallRecord = {}
        #: Notes the lengths of texts, if a fit has asked for that.
        self.texts: TextTally | None = None
        self._is_causal = network.backbones is not None and bool(network.backbones.causal)
        self._half_dtypes = half_dtypes(network.model)
        class_axis = pipeline.class_axis if pipeline.parts() else None
        self._decoder = DecoderInputs(network.model, self.unpack.inputs, class_axis)

    def readings(self, raw: Any) -> BatchCandidates:
        """List the ways to unpack a batch, which needs targets unless the rule can do without."""
        try:
            return self.unpack.readings(raw, labelled=True)
        except NoTargetError:
            if self.pipeline.needs_targets:
                raise
            # Samples without targets count as negatives, so no entry may be a label in disguise.
            groups = self.unpack.readings(raw, labelled=False)
            groups = [[batch for batch in group if not may_hide_labels(batch)] for group in groups]
            if not any(groups):
                raise
        return list(filter(None, groups))

    def read(self, raw: Any, candidates: BatchCandidates, index: Tensor) -> tuple[Batch, Samples]:
        """Give the way to unpack ``raw`` that works, and its samples, numbered by ``index``."""
        made: dict[int, Samples] = {}

        def trial(batch: Batch) -> Tensor:
            made[id(batch)] = self._rows(self._as_called(batch), index)
            return made[id(batch)].output

        def check(batch: Batch) -> Tensor:
            self.pipeline.task.check_targets(output := trial(batch), made[id(batch)].target)
            return output

        try:
            batch = self.unpack.choose(raw, candidates, trial, check)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            if self.call or not _is_one_sample(candidates[0][0]):
                raise
            raise TypeError(
                "The loader gave what looks like one sample, and not a batch of tensors. Wrap a "
                f"data set in a DataLoader, with its collate_fn if any. The model raised: {error}"
            ) from error
        self.hooks_change_inputs |= any(t is not batch.target for t in self.runtime.made_by_hooks())
        if self.report is not None:
            report, self.report = self.report, None
            report(batch)
        inputs = self._text_inputs(batch)  # before the alignment calls the model again
        if self.alignment.is_undecided(made[id(batch)]):
            self.alignment.decide(made[id(batch)], self._as_called(batch), self._call_again)
            if is_large(made[id(batch)]):  # it is no copy, so that call may have overwritten it
                made.clear()
                trial(batch)
        rows = self.alignment.aligned(made[id(batch)])
        rows = self._without_labels_after_padding(rows, inputs.get("attention_mask"))
        if self.texts is not None and "input_ids" in inputs:
            self.texts.add(inputs, index, self.pipeline.task.labelled(rows.target))
        return batch, rows

    def _text_inputs(self, batch: Batch) -> dict[str, Any]:
        """Give a batch's inputs by name, and where it has other names, what a backbone got."""
        backbones = self.network.backbones
        if backbones is None:
            return {}
        named = dict(zip(self.unpack.inputs.positional, batch.args, strict=False)) | batch.kwargs
        return backbones.last_inputs | named

    def _without_labels_after_padding(self, rows: Samples, mask: Any) -> Samples:
        """Leave out what a causal model predicts from padding, such as a text's first token."""
        mark, target = self.pipeline.task.padding, rows.target
        if not (self._is_causal and isinstance(mask, Tensor)) or mark is None:
            return rows
        of_tokens = rows.output.ndim == 3 and not self.pipeline.task.regression
        # An output_fn may have dropped the last position, which has no next token.
        if not of_tokens or target.shape not in (mask.shape, mask[:, :-1].shape):
            return rows
        is_padding = mask[:, : target.shape[1]].to(target.device) == 0
        return replace(rows, target=target.long().masked_fill(is_padding, mark))

    def _as_called(self, batch: Batch) -> Batch:
        return self._decoder.completed(batch).map_inputs(self.runtime.cast)

    def _call_again(self, batch: Batch) -> None:
        """Call the model once more, for a look at its own loss."""
        self.lockstep.announce((batch.args, batch.kwargs))
        with buffers_kept(self.network.model), self.runtime.autocast():
            self.network.call(*copied((batch.args, batch.kwargs)))

    def _rows(self, batch: Batch, index: Tensor) -> Samples:
        pipeline = self.pipeline
        self.lockstep.announce((batch.args, batch.kwargs))
        if self.network.backbones is not None:  # a step's output may be taken without a call
            self.network.backbones.last_inputs = {}
        with self._decoder.explained(batch), self.runtime.autocast():
            output, features, layer, _ = self.run(self.network, batch.args, batch.kwargs)
        if output.is_meta:
            raise offloaded_error()
        if len(index) == 1 and len(output) != 1:  # squeeze() took the sample axis of a batch of one
            output = output[None]
        if self.names and not pipeline.class_names and not pipeline.task.fits(self.names, output):
            self.names = None
        with numbered_as(index):
            if batch.target is None:  # all are negatives
                target = torch.zeros_like(output, dtype=torch.bool)
            else:
                target = pipeline.task.from_names(batch.target, self.names, output)
            refuse_detections(target, "The target")
            target = torch.atleast_1d(as_tensor(target, "target"))
            rows = Samples.read(output, target, batch.groups, batch.weights)
        self._decoder.refuse_unaligned(batch, rows)
        rows = pipeline.in_layout(rows)
        self.call = self._call_record(batch, rows.output)
        # Copies, since a model or a loader may reuse its buffers.
        rows = rows.map(lambda t: t if t is rows.output and is_large(rows) else t.clone())
        shown = self.keeps_images and rows.target.ndim > 2 and (index < SHOWN_IMAGES).any()
        return replace(
            rows,
            index=index,
            features=None if features is None else as_tensor(features, "features"),
            layout={} if layer is None else {"layer": layer},
            images=_first_images(batch, len(rows)) if shown else None,
        )

    def _call_record(self, batch: Batch, output: Tensor) -> CallRecord:
        dtype = None if self.pipeline.rule is None else str(output.dtype)
        record: CallRecord = {"dtype": dtype, "precision": self._half_dtypes}
        if name := function_name(self.network.output_fn):
            record["output_fn"] = name
        if self.network.submodule is not None:
            record["submodule"] = self.network.submodule
        places = {name: place for place, name in enumerate(self.unpack.inputs.positional)}
        if taken := {
            name: [places.get(name), getattr(batch, name, None) is not None]
            for name in RULE_ARGUMENTS
            if name in batch.kwargs or places.get(name, len(batch.args)) < len(batch.args)
        }:
            record["model_arguments"] = taken
        if self._is_causal:
            record["causal"] = True
        if self._decoder.are_in(batch) and output.ndim > 2:
            record["decoder_inputs"] = True
        return record


def _is_one_sample(batch: Batch) -> bool:
    """Tell whether the target is a single label, or nothing has been collated into a tensor."""
    inputs = (*batch.args, *batch.kwargs.values())
    lists = all(isinstance(value, list) and is_numeric(value) for value in inputs)
    single = isinstance(batch.target, int | float | str) or getattr(batch.target, "ndim", 1) == 0
    return single or (lists and not any(named_tensors(inputs, "")))


def is_large(rows: Samples) -> bool:
    """Tell whether a batch's output is the model's own tensor, and no copy."""
    return rows.output.numel() > LARGE_BATCH


def in_pieces(rows: Samples, budget: int = CHUNK_VALUES) -> Iterator[Samples]:
    """Yield a batch's samples: on the CPU a few at a time, so that their copies stay small."""
    tail = max(1, CHUNK_VALUES // rows.values_per_sample)
    if not (rows.output.is_cpu and is_large(rows)):
        yield rows
        return
    if len(rows) < 4 * tail:
        yield from rows.chunks(budget)
        return
    yield from rows.take(slice(-tail)).chunks(budget)
    # Whoever holds a view of the last piece would keep the whole batch while the next is made.
    yield rows.take(slice(-tail, None)).map(torch.clone)


def _first_images(batch: Batch, rows: int) -> Tensor | None:
    """Find the first input that holds an image for each sample, and keep one or three channels."""
    for _, tensor in named_values((batch.args, batch.kwargs), ""):
        if is_image_list(tensor) and len(tensor) == rows and tensor is not batch.args:
            height, width = (max(image.shape[axis] for image in tensor) for axis in (1, 2))
            rims = [(0, width - image.shape[2], 0, height - image.shape[1]) for image in tensor]
            padded = [
                pad(i.float(), rim, value=torch.nan) for i, rim in zip(tensor, rims, strict=True)
            ]
            tensor = torch.stack(padded)  # a figure cuts the rim off again
        if isinstance(tensor, Tensor) and tensor.ndim in (3, 4) and len(tensor) == rows:
            images = tensor.detach() if tensor.ndim == 4 else tensor.detach()[:, None]
            return images[:, : 3 if images.shape[1] in (3, 4) else 1].clone()
    return None


def row_count(candidates: BatchCandidates) -> int:
    """Count the samples of a batch: by its targets, or without any by its first input."""
    batch = candidates[0][-1]
    given = batch.target
    if given is None:
        inputs = (value for _, value in named_values((batch.args, batch.kwargs), ""))
        return next((len(value) for value in inputs if getattr(value, "ndim", 0)), 1)
    if holds_text(given) or is_all_blank(given):
        return len(text_per_sample(given))
    if isinstance(given, list | tuple) and isinstance(given[0], Mapping):  # an image's objects
        return len(given)
    target = as_tensor(given, "target")
    return len(target) if target.ndim else 1
