"""Where a recorded step sets a prediction against the batch's truth, and in which units."""

from collections.abc import Collection
from typing import NamedTuple

from .recording import Operation, Recording, Value, history

#: The operations that change a target's units.
_CONVERSIONS = {
    *("add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "pow"),
    *("div", "idiv", "truediv", "itruediv", "log", "log1p", "log2", "log10", "sqrt", "asinh"),
}


class Comparison(NamedTuple):
    """A prediction, the batch's entry that it meets, and what changed that entry's units first."""

    prediction: Value
    path: str
    #: The names of the operations that changed them.
    conversions: list[str]


def comparisons(recording: Recording, paths: Collection[str]) -> list[Comparison]:
    """In the step's order, for the entries of the batch at ``paths``."""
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
        found += [Comparison(p, path, conversions) for p in predicted if p not in truths]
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
    """The predictions that the step computes no more from, and that owe nothing to ``paths``."""
    used = {parent for operation in recording.operations for parent in operation.parents}
    results = [value for operation in recording.operations for value in operation.results]
    last = [value for value in results if value.predicted and value not in used]
    return [v for v in last if has_rows(v) or not set(entries_behind(v)) & set(paths)]


def entries_behind(value: Value) -> list[str]:
    """The paths of the batch's entries that ``value`` was computed from."""
    return [earlier.path for earlier in history(value) if earlier.operation is None]


def has_rows(value: Value) -> bool:
    """Whether it may be a prediction, and not a loss or a class."""
    return value.tensor is not None and value.tensor.ndim > 0
