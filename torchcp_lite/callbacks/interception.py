"""Standing between the Trainer and one step of the module, and leaving no trace."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch import nn

from .._core.modules import intercepted, restore
from .._engine.batches import copied

STEPS = ("training_step", "validation_step", "test_step")


class NextStep:
    """Takes the place of a step method for one call, which it runs within some contexts."""

    def __init__(
        self, module: nn.Module, name: str, contexts: list[AbstractContextManager[Any]]
    ) -> None:
        self._module, self._name, self._contexts = module, name, contexts
        self._step, self._shadowed = getattr(module, name), vars(module).get(name)
        self.__wrapped__ = getattr(self._step, "__wrapped__", self._step)  # for its signature
        vars(module)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        restore(self._module, self._name, self._shadowed)
        with ExitStack() as stack:
            for context in self._contexts:
                stack.enter_context(context)
            return self._step(*args, **kwargs)

    @classmethod
    def withdraw(cls, module: nn.Module) -> None:
        """Take back any that was never called."""
        for name in STEPS:
            while isinstance(waiting := vars(module).get(name), cls):
                restore(module, name, waiting._shadowed)


class Calls:
    """What one module was given, and gave, at each of its calls."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.inputs: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        #: Each result itself, and a copy that later edits do not reach.
        self.results: list[tuple[Any, Any]] = []

    def caught(self) -> AbstractContextManager[None]:
        """Within the block."""
        return intercepted({self.module: self._catch})

    def _catch(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.inputs.append(copied((args, kwargs)))
        result = forward(*args, **kwargs)
        self.results.append((result, copied(result)))
        return result
