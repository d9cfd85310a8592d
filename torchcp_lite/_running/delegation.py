"""Whether one submodule alone makes a model's prediction, so that it can be served on its own."""

import itertools
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import nn

from .._data.batches import Call
from .._fit.outputs import ModelOutput
from .._fit.pipeline import Pipeline
from .._model.network import Network, predicting_children
from .._model.tracer import Operation, Recording, Value, sole_submodule
from .._torch.modules import intercepted_forwards
from .._torch.private import is_compiled
from .._torch.processes import Processes
from .calls import RunModel

_TRACED_CALLS = 2  # of each fit
#: Operations that do not count as the model's own computing.
_CASTS = ("to", "float", "type", "contiguous", "detach")


class Delegation(NamedTuple):
    """What a model's ``forward`` does around its submodules."""

    #: The name of the one submodule to which it passes its inputs, and whose output it returns.
    submodule: str | None = None
    #: Whether it was seen to compute anything itself, beyond casting. False if it cannot be traced.
    computes: bool = False


class DelegationTracer:
    """Runs a model through ``run_model``, and traces the first calls to see if it delegates."""

    def __init__(self, pipeline: Pipeline, run_model: RunModel) -> None:
        self._pipeline = pipeline
        self._run_model = run_model
        self._seen: list[Delegation] = []

    def run(self, network: Network, call: Call) -> ModelOutput:
        """Run the model, and trace the call if it is among the first."""
        if len(self._seen) >= _TRACED_CALLS:
            return self._run_model(network, call)
        output, delegation = run_traced(self._run_model, self._pipeline, network, call)
        self._seen.append(delegation)
        return output

    def delegation(self, processes: Processes) -> Delegation:
        """Sum up the traced calls of all ranks. A submodule counts only if all calls name it."""
        seen = list(itertools.chain.from_iterable(processes.gather(self._seen)))
        computes = any(delegation.computes for delegation in seen)
        submodules = {delegation.submodule for delegation in seen}
        if len(submodules) == 1:
            return Delegation(submodules.pop(), computes)
        return Delegation(None, computes)


def run_traced(
    run_model: RunModel,
    pipeline: Pipeline,
    network: Network,
    call: Call,
    allowed_before: Container[str] = (),
) -> tuple[ModelOutput, Delegation]:
    """Run the model, and see what its ``forward`` does.

    Operations that are named in ``allowed_before``, such as a reshape of the input, do not count
    if they come before all others.
    """
    if not _can_be_traced(network):
        return run_model(network, call), Delegation(network.submodule)
    recording = Recording(network.model, call, keeps_predictions=False)

    def recorded(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with recording.running():
            return forward(*args, **kwargs)

    with intercepted_forwards({network.model: recorded}):
        output = run_model(network, call)

    operations = recording.operations
    while operations and operations[0].name in allowed_before:
        operations = operations[1:]
    submodule = sole_submodule(operations)
    if submodule is not None and _only_hands_on(operations[0], output, pipeline):
        return output, Delegation(submodule)
    return output, Delegation(None, computes=any(map(_is_own_work, operations)))


def _is_own_work(operation: Operation) -> bool:
    """Tell whether an operation computes from the inputs, outside the layers and beyond a cast."""
    return bool(operation.parents) and not operation.is_layer_call and operation.name not in _CASTS


def _can_be_traced(network: Network) -> bool:
    model = network.model
    if network.output_fn or network.submodule or not predicting_children(model):
        return False
    # While it is traced, torch's encoder would take another path, with other results.
    is_opaque = isinstance(model, nn.TransformerEncoder | torch.jit.ScriptModule)
    return not (is_opaque or is_compiled(model))


def _only_hands_on(operation: Operation, output: ModelOutput, pipeline: Pipeline) -> bool:
    """Tell whether a submodule got only the model's inputs, and returned the model's output."""
    arguments = []
    for argument in (*operation.args, *operation.kwargs.values()):
        if type(argument) in (list, tuple):
            arguments += argument
        else:
            arguments.append(argument)
    try:
        returned_tensor = pipeline.output_tensor(operation.returned)
    except TypeError:  # the submodule gives several things, of which forward picks one
        return False
    # No other operation came before, so each recorded value is one of the inputs.
    got_only_inputs = all(argument is None or isinstance(argument, Value) for argument in arguments)
    gave_the_output = returned_tensor is output.output or operation.returned is output.detections
    return got_only_inputs and gave_the_output
