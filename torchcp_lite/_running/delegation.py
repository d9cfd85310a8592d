"""Whether one submodule alone makes a model's prediction, so that it can be served on its own."""

import itertools
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from .._data.batches import Call
from .._fit.outputs import ModelOutput
from .._model.network import Network, predicting_children
from .._model.tracer import Operation, Recording, Value
from .._torch.modules import intercepted
from .._torch.private import is_compiled
from .reader import Reader, Run

_WATCHED_CALLS = 2
_CASTS = ("to", "float", "type", "contiguous", "detach")


def sole_network(operations: list[Operation]) -> str | None:
    """Name the submodule, if these operations are one call of it and no more."""
    alone = len(operations) == 1 and operations[0].is_network
    return (str(operations[0].function) or None) if alone else None


class Delegation(NamedTuple):
    """What a model's ``forward`` did around its submodules in one call."""

    #: The submodule, if it handed its inputs to that one alone and gave back what that gave.
    inner: str | None = None
    #: Whether it computed anything itself, beyond casting.
    computes: bool = False


def run_and_watch(
    run: Run, reader: Reader, call: Call, allowed: Container[str] = ()
) -> tuple[ModelOutput, Delegation]:
    """Run the model, and see what its ``forward`` does. ``allowed`` operations may come first."""
    network, model = reader.network, reader.network.model
    # While it is watched, torch's encoder would take another path, with other results.
    opaque = is_compiled(model) or isinstance(model, nn.TransformerEncoder | torch.jit.ScriptModule)
    if network.output_fn or network.submodule or opaque or not predicting_children(model):
        return run(network, *call), Delegation(network.submodule)
    recording = Recording(model, call, keeps_values=False)

    def recorded(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with recording.running():
            return forward(*args, **kwargs)

    with intercepted({model: recorded}):
        ran = run(network, *call)
    operations = list(itertools.dropwhile(lambda step: step.name in allowed, recording.operations))
    own = [step for step in operations if step.parents and not step.is_network]
    computes = any(step.name not in _CASTS for step in own)
    if (name := sole_network(operations)) is not None:
        given = (*operations[0].args, *operations[0].kwargs.values())
        with suppress(TypeError):  # it may give several things, of which forward picks one
            items = [v for own in given for v in (own if type(own) in (list, tuple) else [own])]
            own_inputs = all(value is None or isinstance(value, Value) for value in items)
            returned = operations[0].returned
            same = reader.pipeline.read(returned) is ran.output or returned is ran.detections
            if own_inputs and same:
                return ran, Delegation(name)
    return ran, Delegation(None, computes)


class InnerNetwork:
    """Watches a reader's first calls of its model."""

    def __init__(self, reader: Reader, run: Run) -> None:
        self._reader, self._plain_run = reader, run
        self._seen: list[Delegation] = []

    def run(self, network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelOutput:
        """Run the model, for the reader."""
        if len(self._seen) >= _WATCHED_CALLS:
            return self._plain_run(network, args, kwargs)
        ran, seen = run_and_watch(self._plain_run, self._reader, (args, kwargs))
        self._seen.append(seen)
        return ran

    def found(self) -> Delegation:
        """Sum up what all the ranks have seen."""
        seen = [one for own in self._reader.runtime.all_gather(lambda: self._seen) for one in own]
        names = {one.inner for one in seen}
        return Delegation(names.pop() if len(names) == 1 else None, any(o.computes for o in seen))
