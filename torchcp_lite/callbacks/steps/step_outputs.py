"""Taking outputs from the steps that a training loop runs anyway, where they are ours.

A step's output is used once it has equalled a second call on a loader's first batch. Else the model
runs twice for each batch: with an ``output_fn``, a compiled module, or a step that does more.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..._data.batches import Batch, Call
from ..._fit.outputs import ModelOutput, SeveralOutputsError
from ..._inputs.containers import copied, named_tensors, named_values
from ..._inputs.samples import Samples
from ..._model.features import Features
from ..._model.network import Network, predicting_children
from ..._model.weights import buffers_kept
from ..._running.delegation import run_and_watch
from ..._running.reader import Reader, row_count
from ..._torch.generators import isolated_generators
from ..._torch.modules import intercepted
from ..._torch.private import compiles_its_call, has_output_hooks, is_compiled

_RESHAPES = ("view", "reshape", "flatten")


class _Calls:
    """Copies of what one module was given, and gave, at each of its calls."""

    def __init__(self) -> None:
        self.inputs: list[Call] = []
        self.results: list[Any] = []

    def catch(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.inputs.append(copied((args, kwargs)))
        result = forward(*args, **kwargs)
        self.results.append(copied(result))
        return result


class StepOutputs:
    """Gives the model's outputs for the batch of a step that has just run.

    For the first batch it calls the model itself. Only if the step's own call gave the same are
    those of later steps taken.
    """

    def __init__(self, reader: Reader, *, in_training: bool) -> None:
        self.reader, self.pipeline, self.network = reader, reader.pipeline, reader.network
        self._in_training, reader.run = in_training, self._run
        self._calls: dict[nn.Module, _Calls] = {}
        self._features: Features | None = None
        #: Whether the model was seen to change as it runs, so that two calls need not agree.
        self.changes_buffers = False
        self._distrust()

    def _distrust(self) -> None:
        model = self.network.model
        children = map(model.get_submodule, predicting_children(model))
        self._compared = False
        self._watched = list(filter(self._can_watch, {self.network.callee(), *children}))

    def _can_watch(self, module: nn.Module) -> bool:
        # Within compiled code, each batch's new forward would have it compiled again.
        compiled = is_compiled(self.network.model) or compiles_its_call(module)
        # A divided model is called again on every rank, since they might not all decide alike.
        divided = self.reader.runtime.is_fsdp
        return not (compiled or divided or has_output_hooks(module) or self.network.output_fn)

    def contexts(self, *, first: bool) -> list[AbstractContextManager[Any]]:
        """Give the contexts that must surround the next step, which may be a loader's ``first``."""
        if first:
            self._distrust()
        self._calls, self._features = {module: _Calls() for module in self._watched}, None
        if not self._calls:
            return []
        caught = intercepted({module: calls.catch for module, calls in self._calls.items()})
        if self.pipeline.head is None:
            return [caught]
        self._features = Features()
        return [caught, self.network.features(self.pipeline.layer, self._features)]

    def rows(self, raw: Any, first: int, seed: int | None = None) -> tuple[Batch, Samples]:
        """Read a copy of the batch from before the step, and number its samples from ``first``."""
        candidates = self.reader.readings(raw)
        index = torch.arange(first, first + row_count(candidates))
        with isolated_generators(seed), torch.no_grad():
            found = self.reader.read(raw, candidates, index)
        self._calls = {}
        return found

    def twice_as_in_the_step(self, raw: Any) -> list[Tensor]:
        """Call the model with two seeds, and under the step's autocast even for intervals."""

        def run(network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelOutput:
            with buffers_kept(network.model) as changed:
                output = self.pipeline.read(network._replace(backbones=None).call(args, kwargs))
            self.changes_buffers = bool(changed)
            return ModelOutput(output)

        self.reader.run = run
        try:
            return [self.rows(copied(raw), 0, seed)[1].output for seed in (0, 1)]
        finally:
            self.reader.run = self._run

    def _run(self, network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelOutput:
        if network.backbones and network.backbones.may_need_positions((args, kwargs)):
            self._calls = {}  # the step's call gave the tokens other positions
        for module in self._calls if self._compared else ():
            if (caught := self._caught(module, (args, kwargs))) is not None:
                return caught
        call = copied((args, kwargs))
        with buffers_kept(network.model) if self._in_training else nullcontext():
            if self._compared or not self._calls:
                return self.pipeline.run(network, *call)
            ours, (inner, _) = run_and_watch(self.pipeline.run, self.reader, call, _RESHAPES)
        # A submodule counts only if forward hands on its very output: a clamp may be idle so far.
        alike = [network.callee(), *([network.model.get_submodule(inner)] if inner else [])]
        caught_by = {m: self._caught(m, (args, kwargs)) for m in alike if m in self._calls}
        self._watched = [m for m, theirs in caught_by.items() if _same_output(theirs, ours)][:1]
        self._compared = True
        return ours

    def _caught(self, module: nn.Module, call: Call) -> ModelOutput | None:
        """Give the module's output in the step, if it ran once, in eval mode, on ``call``."""
        calls = self._calls[module]
        if len(calls.results) != 1 or any(part.training for part in module.modules()):
            return None
        names = self.reader.unpack.inputs.positional
        if module is self.network.callee():
            same = _same_call(_by_name(names, *calls.inputs[0]), _by_name(names, *call))
        else:
            same = _same_values(calls.inputs[0], call)
        try:
            output = self.pipeline.read(calls.results[0]) if same else None
        except SeveralOutputsError:  # the step's labels have added a loss
            return None
        if output is None or self._features is None:
            return None if output is None else ModelOutput(output)
        return self._features.beside(output, self.pipeline.layer)


def _same_output(theirs: ModelOutput | None, ours: ModelOutput) -> bool:
    if theirs is None:
        return False
    first, second = theirs.output, ours.output
    alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return alike and torch.allclose(first, second, rtol=1e-5, atol=1e-6)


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
