"""What one step computes from its batch: calls of submodules, and the operations around them."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._inputs.containers import named_tensors, named_values
from .._torch.modules import intercepted
from .._torch.private import mode_suspended
from .network import uncompiled_code

_MOST_CALLS = 16  # of one network; each keeps copies of its outputs
_REARRANGING = {
    *("getitem", "masked_select", "index_select", "narrow", "chunk", "split", "unbind"),
    *("transpose", "permute"),
}
_COPYING = threading.local()  # one recording's own operations are none of another's business


@dataclass(eq=False)
class Value:
    """A part of the batch, or of an operation's result. ``path`` is where in that it is."""

    path: str
    operation: "Operation | None" = None
    #: A copy, if it is a floating-point tensor that follows from a network's output.
    tensor: Tensor | None = None
    predicted: bool = False
    shape: tuple[int, ...] = ()
    #: The tensor itself, if it does not follow from a network's output.
    original: Tensor | None = None

    @property
    def parents(self) -> list["Value"]:
        """What it was computed from."""
        return [] if self.operation is None else self.operation.parents


@dataclass(eq=False)
class Operation:
    """A function of torch, or a submodule by its name, with :class:`Value` for known arguments."""

    function: Callable[..., Any] | str
    args: Any
    kwargs: Any
    parents: list[Value]
    is_network: bool = False
    results: list[Value] = field(default_factory=list)
    #: What a network returned, as it came.
    returned: Any = None
    #: For one that picks or rearranges values, the same operation on another first argument.
    replay: Callable[[Tensor], Any] | None = None

    @property
    def name(self) -> str:
        """The function's, without underscores; for a submodule, the way to it from ``self``."""
        if isinstance(self.function, str):
            return f"self.{self.function}".rstrip(".")
        return str(getattr(self.function, "__name__", "")).strip("_")


class Recording(TorchFunctionMode):
    """The operations of a step, in order. It changes none of them."""

    def __init__(self, module: nn.Module, batch: Any, *, keeps_values: bool = True) -> None:
        super().__init__()
        self._keeps_values = keeps_values
        self.module, self.thread = module, threading.get_ident()
        self.operations: list[Operation] = []
        #: Whether a network was called so often, as to generate text, that recording stopped.
        self.gave_up, self._calls = False, Counter[str]()
        self._inside = 0  # what happens within a submodule is its own affair
        # The objects are kept too, or their ids would be used again.
        self._known = {
            id(item): (item, _entry(path, item))
            for path, item in named_values(batch, "batch")
            if not isinstance(item, int | float | str | None)
        }
        self.entries = [value for _, value in self._known.values()]
        #: The paths of the entries that any operation got.
        self.touched: set[str] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Record the block."""
        named = self.module.named_modules()
        calls = {module: functools.partial(self._call, name, module) for name, module in named}
        with uncompiled_code(calls), intercepted(calls), self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, func, args, kwargs or {}, is_network=False)

    def _call(self, name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        learns = not name or (not self._inside and next(module.parameters(), None) is not None)
        # Under any function mode, torch's transformers take another path, with other results.
        with mode_suspended(self):
            return self._run(name, forward, args, kwargs, is_network=learns)

    def _run(self, function: Any, call: Any, args: Any, kwargs: Any, *, is_network: bool) -> Any:
        if self._inside or getattr(_COPYING, "now", False) or threading.get_ident() != self.thread:
            return call(*args, **kwargs)
        if is_network:
            self._calls[function] += 1
            self.gave_up |= self._calls[function] > _MOST_CALLS
        if self.gave_up:
            return call(*args, **kwargs)
        self._inside += 1
        try:
            given = [tensor for _, tensor in named_tensors((args, kwargs), "")]
            parents = [self._known[id(t)][1] for t in given if id(t) in self._known]
            known_args, known_kwargs = self._with_values((args, kwargs))
            operation = Operation(function, known_args, known_kwargs, parents, is_network)
            self.touched |= {parent.path for parent in parents if parent.operation is None}
            result = call(*args, **kwargs)
            operation.returned = result if is_network else None
            if operation.name in _REARRANGING:
                operation.replay = lambda first: call(first, *args[1:], **kwargs)
            _drop_template(operation)
            self._add(operation, args[0] if operation.name == "setitem" else result)
        finally:
            self._inside -= 1
        return result

    def _with_values(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._with_values, value))
        if type(value) is dict:
            return {key: self._with_values(item) for key, item in value.items()}
        return self._known[id(value)][1] if id(value) in self._known else value

    def _add(self, operation: Operation, result: Any) -> None:
        predicted = operation.is_network or any(parent.predicted for parent in operation.parents)
        _COPYING.now = True
        try:
            for path, tensor in named_tensors(result, ""):
                wanted = self._keeps_values and predicted and tensor.is_floating_point()
                kept = tensor.detach().clone() if wanted else None
                original = None if predicted else tensor
                value = Value(path, operation, kept, predicted, tensor.shape, original)
                operation.results.append(value)
                self._known[id(tensor)] = tensor, operation.results[-1]
        finally:
            _COPYING.now = False
        if operation.results or operation.is_network:
            self.operations.append(operation)


def _entry(path: str, item: Any) -> Value:
    return Value(path, shape=item.shape, original=item) if isinstance(item, Tensor) else Value(path)


def _drop_template(operation: Operation) -> None:
    """Forget ``y`` as a source of ``output.view_as(y)``, whose values owe nothing to it."""
    first = next(iter(operation.args), None)
    if isinstance(first, Value) and operation.name in ("view_as", "reshape_as", "type_as", "to"):
        operation.parents = [first]


def history(value: Value) -> list[Value]:
    """List ``value`` and all that it was computed from, each before what uses it."""
    found: dict[Value, None] = {}
    waiting = [value]
    while waiting:
        unseen = [parent for parent in waiting[-1].parents if parent not in found]
        if unseen:
            waiting += reversed(unseen)
        else:
            found[waiting.pop()] = None
    return list(found)
