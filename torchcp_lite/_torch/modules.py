"""Running a user's network without changing it."""

import copy
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .private import has_accelerate_forward, uncompiled

#: Called in place of a ``forward``, with that and its arguments.
Interceptor = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@contextmanager
def without_logging(module: nn.Module) -> Iterator[None]:
    """Silence a LightningModule's ``log``, which works only within the Trainer's own steps."""
    vars(module)["log"] = lambda *args, **kwargs: None
    try:
        yield
    finally:
        vars(module).pop("log", None)


def in_process_group() -> bool:
    """Tell whether this is one of several processes of ``torch.distributed``."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


@contextmanager
def without_buffer_sync(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Keep DDP from broadcasting buffers in a call, which would wait for all the other ranks."""
    parallel = [m for m in modules if isinstance(m, nn.parallel.DistributedDataParallel)]
    before = [module.require_forward_param_sync for module in parallel]
    try:
        for module in parallel:
            module.require_forward_param_sync = False
        yield
    finally:  # or the ranks would disagree on whether their next training step broadcasts
        for module, required in zip(parallel, before, strict=True):
            module.require_forward_param_sync = required


def unwrapped(module: nn.Module) -> nn.Module:
    """Give the module to which ``torch.compile``, DDP, Fabric and the like hand any arguments."""
    module = uncompiled(module)
    inner, own = getattr(module, "module", None), getattr(type(module), "forward", None)
    if not (isinstance(inner, nn.Module) and inspect.isfunction(own)):
        return module
    kinds = [p.kind for p in inspect.signature(own).parameters.values()][1:]
    hands_on = kinds == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]
    return unwrapped(inner) if hands_on else module


def without_own_autocast(model: nn.Module) -> nn.Module:
    """Give the model without the mixed precision that Fabric or Accelerate puts into its call."""
    inner = unwrapped(model)
    if has_accelerate_forward(inner):
        twin = copy.copy(inner)  # it shares the layers, and is safe beside other threads
        del vars(twin)["forward"]
        return twin
    by_fabric = type(model).__module__.startswith(("lightning.fabric", "lightning_fabric"))
    return inner if by_fabric else model


def device_of(model: nn.Module) -> torch.device | None:
    """Give the device of the model's first tensor, if it has one."""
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


def is_lightning_module(module: nn.Module) -> bool:
    """Tell by its methods, since serving does not import Lightning."""
    return hasattr(type(module), "on_validation_model_eval")


def tell_lightning_modules(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """After a conversion from outside, update their ``device`` and ``dtype``. Only ``to`` does."""
    module: Any
    for module in model.modules():
        if is_lightning_module(module):
            probe = convert(torch.empty(0, dtype=module.dtype, device=module.device))
            if probe.device != module.device:
                module.to(probe.device)
            if probe.dtype != module.dtype:
                module.to(probe.dtype)
