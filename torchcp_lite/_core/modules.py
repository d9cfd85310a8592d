"""Running a user's network without changing it."""

import functools
import inspect
import itertools
import operator
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .tensors import is_tracing

_TRAINING = operator.attrgetter("training")
_LOCK = threading.Lock()
if hasattr(os, "register_at_fork"):  # or a child could inherit the lock from a thread that it lacks
    os.register_at_fork(after_in_child=lambda: globals().update(_LOCK=threading.Lock()))
_HELD: list[list[nn.Module]] = []  # for each call in progress, the modules that were training
#: Called in place of a ``forward``, with that and its arguments.
Interceptor = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@contextmanager
def eval_mode(model: nn.Module, modules: list[nn.Module] | None = None) -> Iterator[None]:
    """Eval mode for the block. ``train()`` afterwards would unfreeze a frozen BatchNorm.

    ``modules`` saves the walk, where the caller has them listed already.
    """
    modules = modules or list(model.modules())
    if is_tracing():
        held = [module for module in modules if module.training]
        for module in held:
            module.training = False
        try:
            yield
        finally:
            for module in held:
                module.training = True
        return
    with _LOCK:
        others = _held_by_others()
        held = list(filter(_TRAINING, modules))
        _switch(held, False)
        held += [module for module in modules if id(module) in others] if others else []
        _HELD.append(held)
    try:
        yield
    finally:
        with _LOCK:  # only the last thread to leave may turn training back on
            _HELD[:] = [other for other in _HELD if other is not held]
            others = _held_by_others()
            _switch([m for m in held if id(m) not in others] if others else held, True)


def clear_caches(model: nn.Module) -> None:
    """Have layers drop what they worked out from their weights in eval mode, as LeViT's do."""
    with _LOCK:
        for layer in _with_own_train(list(model.modules())):
            _call_train(layer, *([True] if layer.training else [True, False]))


@functools.lru_cache(1024)
def _overrides_train(kind: Any) -> bool:
    """Some classes call their training loop ``train``; it has no ``mode``."""
    own = kind.train is not nn.Module.train and inspect.isfunction(kind.train)
    return own and "mode" in inspect.signature(kind.train).parameters


def _with_own_train(modules: list[nn.Module]) -> list[nn.Module]:
    kinds = set(filter(_overrides_train, set(map(type, modules))))
    return [module for module in modules if type(module) in kinds] if kinds else []


def _call_train(layer: nn.Module, *modes: bool) -> None:
    """For what the layer's ``train`` does beside setting modes and freezing parameters."""
    flags = [(module, module.training) for module in layer.modules()]
    if any(hasattr(module, "merged") for module, _ in flags):  # loralib would rewrite its weights
        return
    learning = [(parameter, parameter.requires_grad) for parameter in layer.parameters()]
    try:
        for mode in modes:
            layer.train(mode)
    finally:
        for module, training in flags:  # parents come first
            if module.training != training and module is not layer and _with_own_train([module]):
                module.train(training)
            _set_training([module], training)
        for parameter, requires_grad in learning:
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)


def _switch(modules: list[nn.Module], training: bool) -> None:
    for layer in _with_own_train(modules):
        _call_train(layer, training)
    _set_training(modules, training)


def _held_by_others() -> set[int]:
    return set(map(id, itertools.chain.from_iterable(_HELD)))


def _set_training(modules: Iterable[nn.Module], training: bool) -> None:
    for module in modules:
        if "training" in (own := module.__dict__):  # nn.Module's own setattr is slow
            own["training"] = training
        else:  # a scripted or compiled module keeps it elsewhere
            module.training = training


def device_of(model: nn.Module) -> torch.device | None:
    """Where the model's first tensor lives, if it has one."""
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return None if first is None else first.device


def restore(owner: object, name: str, shadowed: Any) -> None:
    """Put back the attribute that the instance had, if any."""
    if shadowed is None:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = shadowed


class _Route:
    def __init__(self, forward: Callable[..., Any], interceptor: Interceptor) -> None:
        functools.update_wrapper(self, forward)
        self._forward, self._interceptor = forward, interceptor

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._interceptor(self._forward, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A module that the step copies or pickles gets its own plain ``forward``."""
        return operator.getitem, ((self._forward,), 0)


@contextmanager
def intercepted(interceptors: Mapping[nn.Module, Interceptor]) -> Iterator[None]:
    """Route each module's ``forward`` through a function. Hooks would miss ``self.forward(x)``."""
    shadowed = {module: vars(module).get("forward") for module in interceptors}
    try:
        for module, interceptor in interceptors.items():
            vars(module)["forward"] = _Route(module.forward, interceptor)
        yield
    finally:
        for module, before in shadowed.items():
            restore(module, "forward", before)


def tell_lightning_modules(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """After a conversion from outside, update their ``device`` and ``dtype``. Only ``to`` does."""
    module: Any
    for module in model.modules():
        if hasattr(type(module), "configure_optimizers"):
            probe = convert(torch.empty(0, dtype=module.dtype, device=module.device))
            if probe.device != module.device:
                module.to(probe.device)
            if probe.dtype != module.dtype:
                module.to(probe.dtype)
