"""Looking into a user's modules, and changing how they are called for the length of a block."""

import copy
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .private import has_accelerate_forward, uncompiled

#: Called in place of a ``forward``, as ``interceptor(forward, args, kwargs)``.
Interceptor = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def device_of(model: nn.Module) -> torch.device | None:
    """Give the device of the model's first tensor, if it has one."""
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    if first is None:
        return None
    return first.device


def unwrapped(module: nn.Module) -> nn.Module:
    """Give the module within the wrappers of ``torch.compile``, DDP, Fabric and the like.

    Such a wrapper has an attribute ``module`` and a ``forward(*args, **kwargs)``.
    """
    module = uncompiled(module)
    inner = getattr(module, "module", None)
    forward = getattr(type(module), "forward", None)
    if not (isinstance(inner, nn.Module) and inspect.isfunction(forward)):
        return module
    arguments = list(inspect.signature(forward).parameters.values())[1:]
    kinds = [argument.kind for argument in arguments]
    if kinds == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]:
        return unwrapped(inner)
    return module


def without_own_autocast(model: nn.Module) -> nn.Module:
    """Give the model without the mixed precision that Fabric or Accelerate puts into its call."""
    inner = unwrapped(model)
    if has_accelerate_forward(inner):
        shallow_copy = copy.copy(inner)  # it shares the layers, and is safe beside other threads
        del vars(shallow_copy)["forward"]  # so the class's plain forward is found again
        return shallow_copy
    if type(model).__module__.startswith(("lightning.fabric", "lightning_fabric")):
        return inner
    return model


@contextmanager
def without_buffer_sync(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Keep DDP from broadcasting buffers in a call, which would wait for all the other ranks."""
    ddp_modules = [m for m in modules if isinstance(m, nn.parallel.DistributedDataParallel)]
    flags_before = [module.require_forward_param_sync for module in ddp_modules]
    try:
        for module in ddp_modules:
            module.require_forward_param_sync = False
        yield
    finally:  # or the ranks would disagree on whether their next training step broadcasts
        for module, flag in zip(ddp_modules, flags_before, strict=True):
            module.require_forward_param_sync = flag


@contextmanager
def intercepted_forwards(interceptors: Mapping[nn.Module, Interceptor]) -> Iterator[None]:
    """Route each module's ``forward`` through its interceptor, within the block.

    Hooks would not do, since they miss a direct call of ``self.forward(x)``.
    """
    shadowed = {module: vars(module).get("forward") for module in interceptors}
    try:
        for module, interceptor in interceptors.items():
            vars(module)["forward"] = _InterceptedForward(module.forward, interceptor)
        yield
    finally:
        for module, forward in shadowed.items():
            restore_attribute(module, "forward", forward)


class _InterceptedForward:
    """Stands in for a ``forward``, with its signature, and hands each call to an interceptor."""

    def __init__(self, forward: Callable[..., Any], interceptor: Interceptor) -> None:
        functools.update_wrapper(self, forward)
        self._forward = forward
        self._interceptor = interceptor

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._interceptor(self._forward, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a module that is copied or pickled meanwhile its plain ``forward``."""
        return operator.getitem, ((self._forward,), 0)  # unpickling evaluates (forward,)[0]


def restore_attribute(owner: object, name: str, shadowed: Any) -> None:
    """Undo the replacement of a method by an instance attribute called ``name``.

    ``shadowed`` is what ``vars(owner)`` held under that name before, or None if it held nothing.
    """
    if shadowed is None:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = shadowed


def is_lightning_module(module: nn.Module) -> bool:
    """Recognise a LightningModule by its methods, since serving does not import Lightning."""
    return hasattr(type(module), "on_validation_model_eval")


@contextmanager
def without_logging(module: nn.Module) -> Iterator[None]:
    """Silence a LightningModule's ``log``, which works only within the Trainer's own steps."""
    vars(module)["log"] = lambda *args, **kwargs: None
    try:
        yield
    finally:
        vars(module).pop("log", None)


def update_lightning_modules(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Update the ``device`` and ``dtype`` of the LightningModules in a model that was converted.

    A LightningModule updates these two attributes in its ``to``, which a parent's conversion does
    not call. ``convert`` is the function that the parent has applied to each tensor.
    """
    module: Any
    for module in model.modules():
        if is_lightning_module(module):
            probe = convert(torch.empty(0, dtype=module.dtype, device=module.device))
            if probe.device != module.device:
                module.to(probe.device)
            if probe.dtype != module.dtype:
                module.to(probe.dtype)
