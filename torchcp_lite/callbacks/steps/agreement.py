"""Where a recorded step compares a prediction with the truth, and whether that is our output."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._model.tracer import Operation, Recording, Value, history
from ..._tasks.base import Task

#: The operations that change a target's units.
_CONVERSIONS = {
    *("add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "pow"),
    *("div", "idiv", "truediv", "itruediv", "log", "log1p", "log2", "log10", "sqrt", "asinh"),
    *("exp", "expm1"),
}
#: After one of these a prediction is another one. Softmax, argmax and reshaping only read it.
_ARITHMETIC = {
    *("add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "neg", "pow"),
    *("div", "truediv", "rtruediv", "itruediv", "rdiv", "idiv", "maximum", "minimum", "lerp"),
    *("matmul", "mm", "bmm", "linear", "einsum", "mean", "sum", "stack", "cat", "logsumexp"),
    *("flip", "interpolate", "masked_fill", "normalize"),
}
_UNITS = {
    *("exp", "expm1", "log", "log1p", "sigmoid", "softplus", "relu", "tanh", "abs"),
    *("clamp", "clamp_min", "clamp_max", "clip", "square", "sinh"),
}
_PROBABILITIES = {"softmax", "log_softmax", "sigmoid", "logsigmoid", "log_sigmoid"}


class Comparison(NamedTuple):
    """A prediction, the batch's entry that it meets, and what changed that entry's units first."""

    prediction: Value
    path: str
    #: The names of the operations that changed them.
    conversions: list[str]
    #: The operation in which they meet, and the form of the entry that it got.
    operation: Operation
    truth: Value


def comparisons(recording: Recording, paths: Collection[str]) -> list[Comparison]:
    """List where the step compares a prediction with the batch's entries at ``paths``."""
    truths: dict[Value, tuple[str, list[str]]] = {
        entry: (entry.path, []) for entry in recording.entries if entry.path in paths
    }
    found: list[Comparison] = []
    for operation in recording.operations:
        truth = next((parent for parent in operation.parents if parent in truths), None)
        # A network may be given the labels, and still predicts unless it gives only a loss.
        if truth is None or (operation.is_network and any(map(has_rows, operation.results))):
            continue
        path, conversions = truths[truth]
        predicted = [parent for parent in operation.parents if parent.predicted]
        found += [
            Comparison(p, path, conversions, operation, truth) for p in predicted if p not in truths
        ]
        if not predicted and _converts(recording, operation):
            conversions = [*conversions, operation.name]
        truths |= dict.fromkeys(operation.results, (path, conversions))
    return found


def _converts(recording: Recording, operation: Operation) -> bool:
    if not isinstance(operation.function, str):
        return operation.name in _CONVERSIONS
    # A scaler keeps its statistics in buffers.
    return next(recording.module.get_submodule(operation.function).buffers(), None) is not None


def endings(recording: Recording, paths: Collection[str]) -> list[Value]:
    """List the predictions that the step computes no more from, unless ``paths`` made them."""
    used = {parent for operation in recording.operations for parent in operation.parents}
    results = [value for operation in recording.operations for value in operation.results]
    last = [value for value in results if value.predicted and value not in used]
    return [v for v in last if has_rows(v) or not set(entries_behind(v)) & set(paths)]


def entries_behind(value: Value) -> list[str]:
    """Give the paths of the batch's entries that ``value`` was computed from."""
    return [earlier.path for earlier in history(value) if earlier.operation is None]


def has_rows(value: Value) -> bool:
    """Tell whether it may be a prediction, and not a loss or a class."""
    return value.tensor is not None and value.tensor.ndim > 0


def readouts(value: Value, task: Task) -> Iterator[Value]:
    """Yield ``value``, and then each earlier one that it only reads."""
    while True:
        yield value
        parents = [parent for parent in value.parents if parent.predicted]
        if value.operation is None or not parents or _changes(value, parents[0], task):
            return
        value = parents[0]


def _changes(value: Value, parent: Value, task: Task) -> bool:
    operation = value.operation
    assert operation is not None
    if operation.name == "getitem" and value.tensor is not None and parent.tensor is not None:
        before, after = parent.tensor, value.tensor
        if before.ndim == after.ndim == 2 and not task.regression:  # some of the network's classes
            own = parent.operation is not None and parent.operation.is_network
            return own and 1 < after.shape[1] < before.shape[1]
        if isinstance(operation.args[1], Value) and after.shape[:1] != before.shape[:1]:
            return False  # a mask of the tokens that count
        return before.ndim > 2 and after.ndim < before.ndim  # a time step
    changing = _ARITHMETIC | _UNITS if task.regression else _ARITHMETIC
    return operation.is_network or operation.name in changing


def network_calls(value: Value) -> list[Operation]:
    """List the calls of modules with parameters that lead to ``value``."""
    operations = dict.fromkeys(earlier.operation for earlier in history(value))
    return [operation for operation in operations if operation and operation.is_network]


def main_prediction(candidates: list[Value], task: Task) -> Value | None:
    """Choose the first with the most of the network behind it, as it is before it is read out."""
    sources = [list(readouts(value, task))[-1] for value in candidates]
    return max(filter(has_rows, sources), key=lambda v: len(network_calls(v)), default=None)


def agrees(candidates: list[Value], output: Tensor, task: Task) -> bool:
    """Tell whether any of the step's predictions reads the logits, or the values, ``output``."""
    # Where it combines several calls of one network, that is its predictor, whatever else it logs.
    combined = [value for value in candidates if _calls_twice(value)]
    starts = [v for value in combined or candidates for v in (value, *_probabilities(value, task))]
    read = (earlier.tensor for value in starts for earlier in readouts(value, task))
    return any(tensor is not None and same_prediction(tensor, output, task) for tensor in read)


def _calls_twice(value: Value) -> bool:
    calls = [call for call in network_calls(value) if not any(p.predicted for p in call.parents)]
    return len({call.name for call in calls}) < len(calls)


def _probabilities(value: Value, task: Task) -> list[Value]:
    """Find the last probabilities behind ``value``. The rest is then a loss, such as focal."""
    found = [v for v in history(value) if v.operation and v.operation.name in _PROBABILITIES]
    calls = len(network_calls(value))
    return [] if task.regression else [v for v in found if len(network_calls(v)) == calls]


def same_prediction(seen: Tensor, output: Tensor, task: Task) -> bool:
    """Tell whether ``seen`` is ``output``, its probabilities or one side of a pair."""
    if not output.is_floating_point():
        output = output.double()
    rounding = 2 * max(torch.finfo(tensor.dtype).eps for tensor in (seen, output))
    seen, output = seen.to(output.device).float(), output.float()

    def close(first: Tensor, second: Tensor) -> bool:
        first, second = first.flatten().nan_to_num(0, 1e4, -1e4), second.flatten()
        second = second.nan_to_num(0, 1e4, -1e4)
        room = rounding * second.abs() + 1e-3 * second.std(correction=0) + 1e-6
        return bool(((first - second).abs() <= room + rounding * second.abs().median()).all())

    if task.regression and output.shape[-1] == 2 and 2 * seen.numel() == output.numel():
        return any(close(seen, side) for side in output.unbind(dim=-1))
    if seen.numel() != output.numel():
        return False
    seen = seen.reshape(output.shape)
    if close(seen, output) or task.regression:
        return close(seen, output)
    if task.is_sigmoid(output):
        return close(seen.sigmoid(), output.sigmoid()) or close(seen, output.sigmoid())
    log_probs = (logits.log_softmax(dim=1).clamp(min=-30) for logits in (seen, output))
    return close(*log_probs) or close(seen, output.softmax(dim=1))


def cause(prediction: Value) -> str:
    """Say what the step does to get ``prediction``."""
    calls, earlier = network_calls(prediction), history(prediction)
    names = [call.name for call in calls]

    def operations(predicted: bool) -> str:
        found = (v.operation for v in earlier if v.predicted == predicted and v.operation)
        return ", ".join(dict.fromkeys(o.name for o in found if o and not o.is_network))

    parts = [f"prepares the input ({operations(False)})"] if operations(False) else []
    counted = (f"{n} {names.count(n)} times" if names.count(n) > 1 else n for n in names)
    parts.append(f"calls {' and '.join(dict.fromkeys(counted))}")
    parts += [f"computes more from that ({operations(True)})"] if operations(True) else []
    return ", then ".join(parts) + " with other arguments" * (
        parts == ["calls self"] and not prediction.path
    )


def can_be_followed(prediction: Value, inputs: list[Tensor]) -> bool:
    """Tell whether a prediction comes from calls on the whole batch, as ours does.

    It does not where the step slides a window, goes through chunks or feeds outputs back in.
    """
    calls, sizes = network_calls(prediction), {tensor.numel() for tensor in inputs}
    repeated = len({call.name for call in calls}) < len(calls)
    for call in calls:
        earlier = [c.name for parent in call.parents for c in network_calls(parent)]
        shapes = [parent.shape for parent in call.parents]
        pieces = not earlier and not sizes & set(map(math.prod, shapes))
        other_samples = not {tensor.shape[:1] for tensor in inputs} & {s[:1] for s in shapes}
        # Several views of the whole batch in one call are no pieces.
        pieces = pieces and not any(
            s[1:] == t.shape[1:] and s[:1] > t.shape[:1] for s in shapes for t in inputs
        )
        if call.name in earlier or (pieces and (repeated or other_samples)):
            return False
    operations = [v.operation for v in history(prediction) if v.predicted and v.operation]
    return not any(operation.name == "setitem" for operation in operations)
