"""Comparing a recorded step with the callback's own call, and advising where they differ."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._data.batches import BATCH_FN_ADVICE, TARGET_KEYS, Batch
from ..._fit.pipeline import Pipeline
from ..._inputs.containers import named_tensors
from ..._inputs.samples import Samples
from ..._math.arrays import classes_last
from ..._model.tracer import Operation, Recording, Value, history
from ..._running.delegation import sole_network
from ..._torch.tensors import as_tensor
from .agreement import (
    Comparison,
    agrees,
    can_be_followed,
    cause,
    comparisons,
    endings,
    entries_behind,
    main_prediction,
    network_calls,
)
from .step_outputs import StepOutputs
from .targets import target_problem

_PRODUCTS = ("mul", "rmul", "div", "truediv", "xlogy")
_PASS_OUTPUT_FN = """pass an output_fn to the callback and to from_checkpoint:

    def output_fn(model, *inputs, **kwargs):
        ...  # the step's own lines, up to the prediction"""


class StepCheck:
    """Finds the prediction in a recorded step, and compares it with our own output.

    ``raw`` is a copy of the step's batch from before the step, and ``batch`` is that unpacked.
    """

    def __init__(self, recording: Recording, raw: Any, batch: Batch, pipeline: Pipeline) -> None:
        self.pipeline, self._recording, self._target = pipeline, recording, batch.target
        leaves = dict(named_tensors(raw, "batch"))
        given = [tensor for _, tensor in named_tensors((batch.args, batch.kwargs), "")]
        inputs = set(map(id, given))
        targets = {path for path, tensor in leaves.items() if tensor is batch.target}
        others = {path for path, tensor in leaves.items() if id(tensor) not in inputs}
        compared = [] if recording.gave_up else comparisons(recording, targets or others)
        self._with_target = compared if targets else []
        #: Where a regressor's step never meets the target as it is, the first other form.
        self.converted: Comparison | None = None
        if pipeline.task.regression and targets and compared:
            direct = [comparison for comparison in compared if not comparison.conversions]
            compared, self.converted = direct or compared, None if direct else compared[0]
        self.candidates = [comparison.prediction for comparison in compared]
        self._only_ends = not compared
        self.candidates = self.candidates or endings(recording, targets or others)
        self.prediction = main_prediction(self.candidates, pipeline.task)
        self._shape = () if self.prediction is None else self.prediction.shape
        self._in_a_likelihood = any(c.operation.name in _PRODUCTS for c in compared)
        self.followed = (
            self.prediction is not None
            and not recording.gave_up
            and can_be_followed(self.prediction, given)
        )

    def agrees_with(self, output: Tensor) -> bool:
        """Tell whether the step predicts ``output``, or else shows nothing to compare with."""
        if not self.followed or output.isnan().any():
            return True
        candidates = self.candidates
        if self._only_ends:  # a summary that it keeps, such as a spread, stands for its source
            candidates = [v for end in candidates for v in _summarised(end, output.numel())]
            sizes = {math.prod(v.shape) for end in candidates for v in history(end) if v.predicted}
            if output.numel() not in sizes:
                return True  # it keeps something else, such as embeddings
        task = self.pipeline.task
        if task.regression and (self._in_a_likelihood or math.prod(self._shape) < output.numel()):
            # A loss may do anything with a prediction, and a summary of a pair with that.
            candidates = [value for end in candidates for value in history(end) if value.predicted]
        same = agrees(candidates, self._as_in_step(output), task)
        # Against a converted target, the output is in other units just if it is what is compared.
        return same if self.converted is None else not same or self._in_a_likelihood

    def other_targets(self, rows: Samples) -> str | None:
        """Say if the step measures other targets than the calibration would."""
        if not (self.followed and self._with_target):
            return None
        target, task = as_tensor(self._target, "target"), self.pipeline.task
        return target_problem(self._recording, self._with_target, target, rows, task)

    def _as_in_step(self, output: Tensor) -> Tensor:
        """Give the logits in the model's order of values, with the classes on the second axis."""
        logits = self.pipeline.logits(output)
        return (
            classes_last(logits) if self.pipeline.class_axis == -1 and logits.ndim > 2 else logits
        )

    def sole_submodule(self) -> str | None:
        """Name the submodule behind the step's prediction, if there is only one."""
        return None if self.prediction is None else sole_network(network_calls(self.prediction))

    def advice(self, step: str) -> str | None:
        """Say how the step's prediction differs from the callback's, and what to do about it."""
        if self.prediction is None:
            return None
        if self.converted is None:
            return (
                f"{step} {cause(self.prediction)}. To calibrate the predictor that it measures, "
                f"move that into forward, or {_PASS_OUTPUT_FN}"
            )
        if self.pipeline.inverse_transform is not None:
            return (
                f"{step} converts the target before it compares them, and inverse_transform "
                "expects targets in the model's units. Pass a batch_fn that returns the inputs and "
                "the target converted in the same way."
            )
        conversions = ", ".join(self.converted.conversions)
        return (
            f"{step} compares that with a converted target ({conversions}). For intervals in the "
            f"target's units, move the inverse into forward, or {_PASS_OUTPUT_FN}"
        )


class Difference(NamedTuple):
    """How a step differs from the calibration."""

    message: str
    #: Whether other samples would be calibrated than it measures, which voids the guarantee.
    other_samples: bool = False


def step_difference(
    step: str, recording: Recording, raw: Any, batch: Batch, rows: Samples, outputs: StepOutputs
) -> Difference | None:
    """Compare a recorded step with the ``rows`` that we made of its batch."""
    check, network = StepCheck(recording, raw, batch, outputs.pipeline), outputs.network
    same = check.agrees_with(rows.output)
    if not same:  # as the step is run, it may be rounded by autocast, or random
        first, second = outputs.twice_as_in_the_step(raw)
        same = outputs.changes_buffers or check.agrees_with(first) or not torch.equal(first, second)
    has_batch_fn = outputs.reader.unpack.batch_fn is not None
    if not has_batch_fn and (reading := reading_difference(recording, batch, same)):
        return Difference(f"The callback reads {batch.in_words()}. But {step} {reading}")
    if same:
        left_out = check.other_targets(rows)
        return Difference(f"{step} {left_out}", other_samples=True) if left_out else None
    called = "the module" if network.submodule is None else f"self.{network.submodule}"
    return Difference(f"The callback calibrates what {called} gives, but {check.advice(step)}")


def _summarised(end: Value, size: int) -> list[Value]:
    if end.tensor is not None and end.tensor.numel() >= size:
        return [end]
    calls = len(network_calls(end))
    earlier = [v for v in history(end) if v.tensor is not None and v.tensor.numel() == size]
    return [end, *[v for v in earlier if len(network_calls(v)) == calls][-1:]]


def reading_difference(recording: Recording, ours: Batch, agrees: bool) -> str | None:
    """Say which entries the step takes, if it reads its batch otherwise than ``ours`` does.

    If our output ``agrees`` with the step's, our inputs will do.
    """
    if recording.gave_up:
        return None
    calls = [operation for operation in recording.operations if operation.is_network]
    fed = _entries_of(calls)
    if _takes_for_target(recording, calls, ours.target_name):
        target = ours.target_name
    else:
        measured = _entries_of(filter(_gives_a_loss, recording.operations))
        target = next((c.path for c in comparisons(recording, set(measured) - set(fed))), "")
    arguments = _plain_arguments(calls)
    if target == ours.target_name:
        alike = agrees or arguments is None or set(arguments.values()) == set(ours.input_names)
        if alike:
            return None
    arguments = arguments or dict(enumerate(path for path in fed if path != target))
    if not (target and arguments):
        return None
    inputs = ", ".join(arguments.values())
    return f"takes {inputs} as input and {target} as the target. {BATCH_FN_ADVICE}"


def _entries_of(operations: Iterable[Operation]) -> list[str]:
    """List the entries that lead to them, in the order of use."""
    parents = (parent for operation in operations for parent in operation.parents)
    return list(dict.fromkeys(path for parent in parents for path in entries_behind(parent)))


def _gives_a_loss(operation: Operation) -> bool:
    return any(value.tensor is not None and value.tensor.ndim == 0 for value in operation.results)


def _takes_for_target(recording: Recording, calls: list[Operation], path: str) -> bool:
    """Tell whether the step uses the entry, other than as a network's input."""
    if path not in _entries_of(calls):
        return path in recording.touched
    return path in _entries_of(filter(_gives_a_loss, calls)) or bool(comparisons(recording, [path]))


def _plain_arguments(calls: list[Operation]) -> dict[int | str, str] | None:
    """Give the entries by place or name, if the step calls the module once, on these alone."""
    if len(calls) != 1 or calls[0].function != "":
        return None
    given = {**dict(enumerate(calls[0].args)), **calls[0].kwargs}
    given = {key: value for key, value in given.items() if key not in TARGET_KEYS}
    plain = all(isinstance(value, Value) and value.operation is None for value in given.values())
    return {key: value.path for key, value in given.items()} if plain else None
