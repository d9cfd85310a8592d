"""Comparing a recorded step with the callback's own call, and advising where they differ.

"We" and "our" stand for the callback. ``_model/tracer.py`` defines the terms of a recording.
"""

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
from ..._model.tracer import Operation, Recording, Value, history, sole_submodule
from ..._torch.tensors import as_tensor
from .agreement import (
    TruthComparison,
    agrees,
    comparisons,
    entries_behind,
    how_it_is_made,
    is_of_whole_batch,
    last_predictions,
    layer_calls,
    main_prediction,
)
from .step_outputs import StepOutputs
from .targets import target_problem

#: A prediction that meets the target in one of these operations is a term of a likelihood.
_PRODUCTS = ("mul", "rmul", "div", "truediv", "xlogy")
_PASS_OUTPUT_FN = """pass an output_fn to the callback and to from_checkpoint:

    def output_fn(model, *inputs, **kwargs):
        ...  # the step's own lines, up to the prediction"""


class Mismatch(NamedTuple):
    """How a step differs from the calibration."""

    message: str
    #: Whether the calibration would use other samples or labels than the step measures.
    voids_guarantee: bool = False


def find_mismatch(
    step: str, recording: Recording, raw: Any, batch: Batch, samples: Samples, outputs: StepOutputs
) -> Mismatch | None:
    """Compare the recorded method ``step`` with the ``samples`` that we made of its batch.

    ``raw`` is a copy of that batch from before the step, and ``batch`` is our reading of it.
    """
    reader = outputs.reader
    prediction = StepPrediction(recording, raw, batch, reader.pipeline)
    outputs_agree = prediction.agrees_with(samples.output)
    if not outputs_agree:  # the step's output may only be rounded by autocast, or be random
        first, _ = outputs.run_as_in_the_step(raw, seed=0)
        second, changes_buffers = outputs.run_as_in_the_step(raw, seed=1)
        # A model that gives another output at each call cannot be compared, and is let pass.
        is_random = changes_buffers or not torch.equal(first, second)
        outputs_agree = is_random or prediction.agrees_with(first)

    if reader.unpacker.batch_fn is None:
        other_reading = _other_reading(recording, batch, outputs_agree=outputs_agree)
        if other_reading is not None:
            return Mismatch(f"The callback reads {batch.in_words()}. But {step} {other_reading}")
    if not outputs_agree:
        submodule = reader.network.submodule
        called = "the module" if submodule is None else f"self.{submodule}"
        return Mismatch(
            f"The callback calibrates what {called} gives, but {prediction.advice(step)}"
        )
    other_targets = prediction.other_targets(samples)
    if other_targets is not None:
        return Mismatch(f"{step} {other_targets}", voids_guarantee=True)
    return None


class StepPrediction:
    """What a recorded step predicts.

    The candidates are the values that the step compares with the target. If there are none, they
    are the last values that it computes. The main candidate is the one that advice speaks of.
    """

    def __init__(self, recording: Recording, raw: Any, batch: Batch, pipeline: Pipeline) -> None:
        self._recording = recording
        self._pipeline = pipeline
        self._target = batch.target
        entries = dict(named_tensors(raw, "batch"))
        inputs = [tensor for _, tensor in named_tensors(batch.call, "")]
        target_paths = {path for path, tensor in entries.items() if tensor is batch.target}
        # A batch_fn may have made the target, and then any entry but the inputs may be the truth.
        input_ids = set(map(id, inputs))
        other_paths = {path for path, tensor in entries.items() if id(tensor) not in input_ids}
        truth_paths = target_paths or other_paths

        compared = []
        if not recording.gave_up:
            compared = comparisons(recording, truth_paths)
        #: Empty unless the target is known to be an entry of the batch.
        self._target_comparisons = compared if target_paths else []
        #: If a regressor's step compares its prediction only with converted targets, such as their
        #: logarithm, this is the first of those comparisons. Otherwise it is None.
        self._with_converted_target: TruthComparison | None = None
        if pipeline.task.regression and self._target_comparisons:
            direct = [comparison for comparison in compared if not comparison.conversions]
            if direct:
                compared = direct
            else:
                self._with_converted_target = compared[0]

        self._meets_truth = bool(compared)
        self._is_in_a_likelihood = any(c.operation.name in _PRODUCTS for c in compared)
        self._candidates = [comparison.prediction for comparison in compared]
        if not compared:
            self._candidates = last_predictions(recording, truth_paths)
        self._main = main_prediction(self._candidates, pipeline.task)
        self._can_be_compared = (
            self._main is not None
            and not recording.gave_up
            and is_of_whole_batch(self._main, inputs)
        )

    def agrees_with(self, output: Tensor) -> bool:
        """Tell whether the step predicts ``output``, or else shows nothing to compare with."""
        if self._main is None or not self._can_be_compared or output.isnan().any():
            return True
        task = self._pipeline.task
        candidates = self._candidates
        if not self._meets_truth:
            candidates = [v for last in candidates for v in _with_source(last, output.numel())]
            sizes = {math.prod(value.shape) for value in _predicted_history(candidates)}
            if output.numel() not in sizes:
                return True  # the step keeps something else, such as embeddings
        is_a_summary = math.prod(self._main.shape) < output.numel()
        if task.regression and (self._is_in_a_likelihood or is_a_summary):
            # A likelihood may compute anything from our output, and so may a summary such as the
            # middle of two quantiles. So it is enough that our output is among the earlier values.
            candidates = _predicted_history(candidates)

        is_our_output = agrees(candidates, self._as_in_step(output), task)
        if self._with_converted_target is None:
            return is_our_output
        # Here a match is the fault: if the step compares our very output with a converted target,
        # our output is in other units than the target. A likelihood shows nothing about units.
        return not is_our_output or self._is_in_a_likelihood

    def other_targets(self, samples: Samples) -> str | None:
        """Say if the step measures other targets than the calibration would."""
        if not (self._can_be_compared and self._target_comparisons):
            return None
        target = as_tensor(self._target, "target")
        task = self._pipeline.task
        return target_problem(self._recording, self._target_comparisons, target, samples, task)

    def sole_submodule(self) -> str | None:
        """Name the submodule behind the step's prediction, if there is only one."""
        if self._main is None:
            return None
        return sole_submodule(layer_calls(self._main))

    def advice(self, step: str) -> str | None:
        """Say how the step's prediction differs from the callback's, and what to do about it."""
        if self._main is None:
            return None
        if self._with_converted_target is None:
            return (
                f"{step} {how_it_is_made(self._main)}. To calibrate the predictor that it "
                f"measures, move that into forward, or {_PASS_OUTPUT_FN}"
            )
        if self._pipeline.inverse_transform is not None:
            return (
                f"{step} converts the target before it compares them, and inverse_transform "
                "expects targets in the model's units. Pass a batch_fn that returns the inputs and "
                "the target converted in the same way."
            )
        conversions = ", ".join(self._with_converted_target.conversions)
        return (
            f"{step} compares that with a converted target ({conversions}). For intervals in the "
            f"target's units, move the inverse into forward, or {_PASS_OUTPUT_FN}"
        )

    def _as_in_step(self, output: Tensor) -> Tensor:
        """Give the logits in the model's order of values, with the classes on the second axis."""
        logits = self._pipeline.logits(output)
        if self._pipeline.class_axis == -1 and logits.ndim > 2:
            return classes_last(logits)
        return logits


def _predicted_history(values: list[Value]) -> list[Value]:
    return [earlier for value in values for earlier in history(value) if earlier.predicted]


def _with_source(last: Value, size: int) -> list[Value]:
    """List a step's last value and, if that is a summary, the prediction that it sums up.

    That prediction has ``size`` numbers, as our output does, and comes after the last layer.
    """
    if last.prediction is not None and last.prediction.numel() >= size:
        return [last]
    n_calls = len(layer_calls(last))
    for earlier in reversed(history(last)):
        has_that_size = earlier.prediction is not None and earlier.prediction.numel() == size
        if has_that_size and len(layer_calls(earlier)) == n_calls:
            return [last, earlier]
    return [last]


def _other_reading(recording: Recording, ours: Batch, *, outputs_agree: bool) -> str | None:
    """Say which entries the step takes, if it reads its batch otherwise than we do."""
    if recording.gave_up:
        return None
    calls = [operation for operation in recording.operations if operation.is_layer_call]
    fed_entries = _entries_of(calls)
    if _takes_for_target(recording, calls, ours.target_name):
        target = ours.target_name
    else:
        in_losses = _entries_of(filter(_gives_a_loss, recording.operations))
        compared = comparisons(recording, set(in_losses) - set(fed_entries))
        target = next((comparison.path for comparison in compared), "")

    inputs = _plain_arguments(calls)
    has_our_inputs = outputs_agree or inputs is None or set(inputs) == set(ours.input_names)
    if target == ours.target_name and has_our_inputs:
        return None
    if not inputs:
        inputs = [path for path in fed_entries if path != target]
    if not target or not inputs:
        return None
    return f"takes {', '.join(inputs)} as input and {target} as the target. {BATCH_FN_ADVICE}"


def _entries_of(operations: Iterable[Operation]) -> list[str]:
    """List the batch's entries that lead to these operations, in the order of use."""
    parents = (parent for operation in operations for parent in operation.parents)
    return list(dict.fromkeys(path for parent in parents for path in entries_behind(parent)))


def _gives_a_loss(operation: Operation) -> bool:
    return any(v.prediction is not None and v.prediction.ndim == 0 for v in operation.results)


def _takes_for_target(recording: Recording, calls: list[Operation], path: str) -> bool:
    """Tell whether the step uses the entry at ``path``, other than as a layer's input."""
    if path not in _entries_of(calls):
        return path in recording.touched
    return path in _entries_of(filter(_gives_a_loss, calls)) or bool(comparisons(recording, [path]))


def _plain_arguments(calls: list[Operation]) -> list[str] | None:
    """Give the paths of the batch's entries that the step passes to the module.

    It is None unless the step calls only the module itself, once, and on unchanged entries.
    """
    if len(calls) != 1 or calls[0].function != "":  # "" is the name of the module itself
        return None
    keywords = [value for name, value in calls[0].kwargs.items() if name not in TARGET_KEYS]
    arguments = [*calls[0].args, *keywords]
    if all(isinstance(value, Value) and value.operation is None for value in arguments):
        return [value.path for value in arguments]
    return None
