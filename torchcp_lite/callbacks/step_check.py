"""Comparing a recorded step with the callback's own call, and advising where they differ."""

from typing import Any

from torch import Tensor

from .._core.kernels import classes_last
from .._engine.batches import Batch, named_tensors
from .._engine.pipeline import Pipeline
from .agreement import agrees, cause, main_prediction, network_calls
from .comparisons import Comparison, comparisons, endings
from .recording import Recording, Value, history

_PASS_OUTPUT_FN = """pass an output_fn to the callback and to from_checkpoint:

    def output_fn(model, *inputs, **kwargs):
        ...  # the step's own lines, up to the prediction"""


class StepCheck:
    """``batch`` is a reading of ``raw``, a copy of the step's batch from before the step."""

    def __init__(self, recording: Recording, raw: Any, batch: Batch, pipeline: Pipeline) -> None:
        self.batch, self.pipeline = batch, pipeline
        leaves = dict(named_tensors(raw, "batch"))
        inputs = {id(tensor) for _, tensor in named_tensors((batch.args, batch.kwargs), "")}
        targets = {path for path, tensor in leaves.items() if tensor is batch.target}
        others = {path for path, tensor in leaves.items() if id(tensor) not in inputs}
        compared = comparisons(recording, targets or others)
        #: Where a regressor's step never meets the target as it is, the first other form.
        self.converted: Comparison | None = None
        if pipeline.task.regression and targets and compared:
            direct = [comparison for comparison in compared if not comparison.conversions]
            compared, self.converted = direct or compared, None if direct else compared[0]
        self.candidates = [comparison.prediction for comparison in compared]
        self._only_ends = not compared
        self.candidates = self.candidates or endings(recording, targets or others)
        self.prediction = main_prediction(self.candidates, pipeline.task)

    def agrees_with(self, output: Tensor) -> bool:
        """True also where the step shows nothing to compare with."""
        if self.prediction is None or output.isnan().any():
            return True
        candidates = self.candidates
        if self._only_ends:  # a summary that it keeps, such as a spread, stands for its source
            candidates = [v for end in candidates for v in _summarised(end, output.numel())]
        same = agrees(candidates, self._as_in_step(output), self.pipeline.task)
        # Against a converted target, the output is in other units just if it is what is compared.
        return same if self.converted is None else not same

    def _as_in_step(self, output: Tensor) -> Tensor:
        """The logits with their values in the model's order, and the classes on the second axis."""
        logits = self.pipeline.logits(output)
        return (
            classes_last(logits) if self.pipeline.class_axis == -1 and logits.ndim > 2 else logits
        )

    def sole_submodule(self) -> str | None:
        """The one submodule that makes the prediction, if it is one."""
        calls = [] if self.prediction is None else network_calls(self.prediction)
        return str(calls[0].function) or None if len(calls) == 1 else None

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


def _summarised(end: Value, size: int) -> list[Value]:
    if end.tensor is not None and end.tensor.numel() >= size:
        return [end]
    calls = len(network_calls(end))
    earlier = [v for v in history(end) if v.tensor is not None and v.tensor.numel() == size]
    return [end, *[v for v in earlier if len(network_calls(v)) == calls][-1:]]
