"""Which entries of its batch a recorded step takes for the inputs and for the target."""

from collections.abc import Iterable

from .._engine.batches import BATCH_FN_ADVICE, Batch
from .._engine.signatures import TARGET_KEYS
from .comparisons import comparisons, entries_behind
from .recording import Operation, Recording, Value


def reading_difference(recording: Recording, ours: Batch, agrees: bool) -> str | None:
    """Say which entries the step takes, if it reads its batch otherwise than ``ours`` does.

    If our output ``agrees`` with the step's, our inputs will do.
    """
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
    """The entries that lead to them, in the order of use."""
    parents = (parent for operation in operations for parent in operation.parents)
    return list(dict.fromkeys(path for parent in parents for path in entries_behind(parent)))


def _gives_a_loss(operation: Operation) -> bool:
    return any(value.tensor is not None and value.tensor.ndim == 0 for value in operation.results)


def _takes_for_target(recording: Recording, calls: list[Operation], path: str) -> bool:
    """Whether the step uses the entry, other than as a network's input."""
    if path not in _entries_of(calls):
        return path in recording.touched
    return path in _entries_of(filter(_gives_a_loss, calls)) or bool(comparisons(recording, [path]))


def _plain_arguments(calls: list[Operation]) -> dict[int | str, str] | None:
    """The entries, by place or name, if the step calls the module once and on nothing else."""
    if len(calls) != 1 or calls[0].function != "":
        return None
    given = {**dict(enumerate(calls[0].args)), **calls[0].kwargs}
    given = {key: value for key, value in given.items() if key not in TARGET_KEYS}
    plain = all(isinstance(value, Value) and value.operation is None for value in given.values())
    return {key: value.path for key, value in given.items()} if plain else None
