"""Whether one submodule alone makes a model's prediction, so that it can be served on its own."""

import itertools
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

from .._core.modules import intercepted
from .._core.torch_private import is_compiled
from .._engine.network import ModelOutput, Network
from .._engine.reader import Reader, Run
from .._engine.runtime import Call
from .tracer import Operation, Recording, Value

_WATCHED_CALLS = 2


def sole_network(operations: list[Operation]) -> str | None:
    """Name the submodule, if these operations are one call of it and no more."""
    alone = len(operations) == 1 and operations[0].is_network
    return (str(operations[0].function) or None) if alone else None


def run_and_find_inner(
    run: Run, reader: Reader, call: Call, allowed: Container[str] = ()
) -> tuple[ModelOutput, str | None]:
    """Run the model, and name the submodule if ``forward`` did nothing but hand ``call`` to it.

    It may apply the ``allowed`` operations to the inputs first.
    """
    network, model = reader.network, reader.network.model
    if network.output_fn is not None or network.submodule is not None or is_compiled(model):
        return run(network, *call), network.submodule
    recording = Recording(model, call, keeps_values=False)

    def recorded(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with recording.running():
            return forward(*args, **kwargs)

    with intercepted({model: recorded}):
        ran = run(network, *call)
    operations = list(itertools.dropwhile(lambda step: step.name in allowed, recording.operations))
    if (name := sole_network(operations)) is None:
        return ran, None
    (operation,) = operations
    given = (*operation.args, *operation.kwargs.values())
    with suppress(TypeError):  # it may give several things, of which forward picks one
        own_inputs = all(value is None or isinstance(value, Value) for value in given)
        if own_inputs and reader.pipeline.read(operation.returned) is ran.output:
            return ran, name
    return ran, None


class InnerNetwork:
    """Looks for that submodule in a reader's first calls, if it ``watches`` at all."""

    def __init__(self, reader: Reader, watches: bool) -> None:
        self._reader, self._plain_run = reader, reader.run
        self._found: list[str | None] = []
        if watches:
            reader.run = self._run

    def _run(self, network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelOutput:
        ran, name = run_and_find_inner(self._plain_run, self._reader, (args, kwargs))
        self._found.append(name)
        if len(self._found) == _WATCHED_CALLS:
            self._reader.run = self._plain_run
        return ran

    def name(self) -> str | None:
        """Name the submodule that made every watched prediction, on all ranks."""
        names = {n for own in self._reader.runtime.all_gather(lambda: self._found) for n in own}
        return names.pop() if len(names) == 1 else None
