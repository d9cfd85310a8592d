"""Getting rows of outputs from the steps that the Trainer runs anyway."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .._checks.tracer import Recording
from .._core.randomness import isolated_generators
from .._core.rows import Rows
from .._core.torch_private import compiles_its_call, has_output_hooks, is_compiled
from .._engine.batches import Batch, copied, named_tensors, named_values
from .._engine.network import Features, ModelOutput, Network, SeveralOutputsError
from .._engine.reader import Run, row_count
from .interception import Calls
from .reader import TrainerReader
from .weights import buffers_kept


class StepOutputs:
    """Takes a step's own output where it is seen to be ours, and else calls the model again."""

    def __init__(self, reader: TrainerReader) -> None:
        assert reader.pipeline is not None
        self.reader, self.pipeline, self.network = reader, reader.pipeline, reader.network
        reader.keep_images()
        #: The module to watch in a step: our callee, or one that a call of ours has vouched for.
        self._source = self.network.callee() if self.network.output_fn is None else None
        self._calls: Calls | None = None
        self._features: Features | None = None

    def contexts(self) -> list[AbstractContextManager[Any]]:
        """What must surround the next step."""
        self._calls = self._features = None
        if self._source is None or not self._can_watch(self._source):
            return []
        self._calls = Calls(self._source)
        if self.pipeline.head is None:
            return [self._calls.caught()]
        self._features = Features()
        return [self._calls.caught(), self.network.features(self.pipeline.layer, self._features)]

    def _can_watch(self, module: torch.nn.Module) -> bool:
        # Within compiled code, each batch's new forward would have it compiled again.
        compiled = is_compiled(self.network.model) or compiles_its_call(module)
        # A sharded model is called again on every rank, since they might not all decide alike.
        return not (compiled or has_output_hooks(module) or self.reader.lockstep)

    def _read(self, raw: Any, first: int, run: Run, seed: int | None = None) -> tuple[Batch, Rows]:
        found = self.reader.unpack.readings(raw, labelled=True)
        index = torch.arange(first, first + row_count(found))
        with isolated_generators(seed), torch.no_grad():
            return self.reader.rows_of(raw, found, run, index)

    def rows(self, raw: Any, first: int, recording: Recording | None = None) -> tuple[Batch, Rows]:
        """Of the step that has just run. ``raw`` is a copy of its batch from before it."""

        def run(network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelOutput:
            if (caught := self._caught(args, kwargs)) is not None:
                return caught
            with self._without_trace():
                if recording is not None and self.pipeline.head is None:
                    return self._own_call(args, kwargs, recording)
                return self.pipeline.run(network, *copied((args, kwargs)))

        return self._read(raw, first, run)

    def _without_trace(self) -> AbstractContextManager[Any]:
        fitting = self.reader.trainer.state.fn == "fit"
        return buffers_kept(self.network.model) if fitting else nullcontext()

    def is_random(self, raw: Any) -> bool:
        """Whether the model gives two outputs for one batch, even in eval mode."""
        with self._without_trace():
            first, second = (self._read(copied(raw), 0, self.pipeline.run, s)[1] for s in (0, 1))
        return not torch.equal(first.output, second.output)

    def _caught(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelOutput | None:
        calls = self._calls
        if calls is None or len(calls.results) != 1:
            return None
        if calls.module is self.network.callee():
            names = self.reader.unpack.inputs.positional
            same = _same_call(_by_name(names, *calls.inputs[0]), _by_name(names, args, kwargs))
        else:
            same = _same_values(calls.inputs[0], (args, kwargs))
        if not same or any(module.training for module in calls.module.modules()):
            return None
        try:
            output = self.pipeline.read(calls.results[0][1])
        except SeveralOutputsError:  # the step's labels have added a loss
            return None
        if self._features is None:
            return ModelOutput(output)
        return self._features.beside(output, self.pipeline.layer)

    def _own_call(self, args: Any, kwargs: Any, recording: Recording) -> ModelOutput:
        """Call the model, and see whether it only hands on what the step's one submodule gives."""
        operations = [operation for operation in recording.operations if operation.is_network]
        used = self.network.model.get_submodule(str(operations[0].function)) if operations else None
        calls = Calls(self.network.model if used is None else used)
        with (
            calls.caught()
            if len(operations) == 1 and self._can_watch(calls.module)
            else nullcontext()
        ):
            result = self.network.call(*copied((args, kwargs)))
        output = self.pipeline.read(result)
        # The very object: equal values may only mean that a later clamp was idle on this batch.
        if len(calls.results) == 1 and calls.results[0][0] is result:
            theirs = [value.tensor for value in operations[0].results if value.tensor is not None]
            if _equal(output, self.pipeline.read(calls.results[0][1])) and any(
                seen.shape == output.shape and torch.allclose(seen, output, 1e-5, 1e-6)
                for seen in theirs
            ):
                self._source = calls.module
        return ModelOutput(output)


def _by_name(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
    keys = [*names, *range(len(args))]
    return {**dict(zip(keys, args, strict=False)), **kwargs}


def _same_call(given: dict[Any, Any], ours: dict[Any, Any]) -> bool:
    """Whether a call had our arguments and no others, but for labels, which only add a loss."""
    given = {key: value for key, value in given.items() if key in ours or key != "labels"}
    first, second = (dict(named_values(call, "")) for call in (given, ours))

    def same(a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) or isinstance(b, Tensor):
            return (
                isinstance(a, Tensor)
                and isinstance(b, Tensor)
                and (a.shape, a.dtype) == (b.shape, b.dtype)
                and _equal(a, b)
            )
        return a == b if isinstance(a, int | float | str | None) else type(a) is type(b)

    return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)


def _same_values(given: Any, ours: Any) -> bool:
    """Whether a submodule got our tensors, however shaped."""
    first, second = ([tensor for _, tensor in named_tensors(call, "")] for call in (given, ours))
    return len(first) == len(second) and all(any(_equal(a, b) for b in second) for a in first)


def _equal(first: Tensor, second: Tensor) -> bool:
    alike = first.numel() == second.numel() and first.layout == second.layout == torch.strided
    return alike and torch.equal(first.flatten(), second.flatten().to(first))
