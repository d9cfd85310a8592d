"""Running a user's network without changing it."""

import copy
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
import torch.distributed as dist
from torch import Tensor, nn

from .private import constant_when_compiled, has_accelerate_forward, uncompiled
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
    """Put a model into the state that its own ``eval()`` gives, and afterwards each module back.

    ``train()`` afterwards would unfreeze a frozen BatchNorm. ``modules`` saves the walk, where the
    caller has them listed already.
    """
    modules = modules or list(model.modules())
    if is_tracing():
        with _traced_eval_mode(modules):
            yield
        return
    with _LOCK:
        others = _held_by_others()
        training = [m for m in filter(_TRAINING, modules) if id(m) not in others]
        woken = _to_eval(modules, training) if training else []
        held = training + ([m for m in modules if id(m) in others] if others else [])
        _HELD.append(entry := held + woken)
    try:
        yield
    finally:
        with _LOCK:  # only the last thread to leave may turn training back on
            _HELD[:] = [other for other in _HELD if other is not entry]
            others = _held_by_others()
            back = [m for m in held if id(m) not in others] if others else held
            for layer in _with_own_train(back):
                _call_train(layer, True)
            _set_training(back, True)
            _set_training(woken, False)


def _to_eval(modules: list[nn.Module], training: list[nn.Module]) -> list[nn.Module]:
    """Switch, and give the modules that a ``train`` of the model's own has switched on instead."""
    layers, done = _with_own_train(modules), set[nn.Module]()
    was_on = set(filter(_TRAINING, modules)) if layers else set()
    _set_training(training, False)
    for layer in layers:  # parents come first, and call their children's
        if layer not in done:
            done.update(layer.modules())
            _call_train(layer, False, keep_modes=True)
    return [module for module in done if module.training and module not in was_on]


@contextmanager
def _traced_eval_mode(modules: list[nn.Module]) -> Iterator[None]:
    """A compiler cannot follow every ``train``, so only one that may keep dropout on is called."""
    modes = [module.training for module in modules]
    for module, training in zip(modules, modes):  # noqa: B905
        if training:
            module.training = False
    for layer in modules[::-1] if any(modes) else ():
        parts = list(layer.modules()) if _sets_own_modes(type(layer)) else []
        if any(map(_is_dropout, parts)) and not any(hasattr(part, "merged") for part in parts):
            layer.eval()
    try:
        yield
    finally:
        for module, training in zip(modules, modes):  # noqa: B905
            if module.training != training:
                module.training = training


def _is_dropout(module: nn.Module) -> bool:
    return "Dropout" in type(module).__name__


def clear_caches(model: nn.Module) -> None:
    """Have layers drop what they worked out from their weights in eval mode, as LeViT's do."""
    with _LOCK:
        for layer in _with_own_train(list(model.modules())):
            _call_train(layer, *([True] if layer.training else [True, False]))


@functools.lru_cache(1024)
def _has_training_loop(kind: Any) -> bool:
    """Tell whether a class's ``train`` runs a training, as that of ultralytics' ``YOLO`` does."""
    if not inspect.isfunction(kind.train):
        return False
    arguments = list(inspect.signature(kind.train).parameters.values())[1:2]
    return not any(first.name == "mode" or isinstance(first.default, bool) for first in arguments)


@functools.lru_cache(1024)
def _overrides_train(kind: Any) -> bool:
    """Tell whether a class switches modes in its own way. Some so name their loops instead."""
    methods = [(kind.train, nn.Module.train, ["mode"]), (kind.eval, nn.Module.eval, [])]
    return not _has_training_loop(kind) and any(
        own is not usual
        and inspect.isfunction(own)
        and list(inspect.signature(own).parameters)[1:2] == arguments
        for own, usual, arguments in methods
    )


def _holds_training_loop(module: nn.Module) -> bool:
    """Tell whether ``module.train`` would reach a ``train`` that runs a training."""
    return any(map(_has_training_loop, set(map(type, module.modules()))))


def switch_mode(module: nn.Module, training: bool) -> None:
    """Do what ``module.train(training)`` would, but never start a training."""
    if not _holds_training_loop(module):
        module.train(training)
        return
    module.training = training
    for child in module.children():
        switch_mode(child, training)


@constant_when_compiled
def _sets_own_modes(kind: Any) -> bool:
    return _overrides_train(kind)


def _with_own_train(modules: list[nn.Module]) -> list[nn.Module]:
    kinds = set(filter(_overrides_train, set(map(type, modules))))
    if not kinds:
        return []
    return [m for m in modules if type(m) in kinds and not _holds_training_loop(m)]


def _call_train(layer: nn.Module, *modes: bool, keep_modes: bool = False) -> None:
    """Call a layer's own ``train`` or ``eval``, but let it freeze no parameter."""
    flags = [(module, module.training) for module in layer.modules()]
    if any(hasattr(module, "merged") for module, _ in flags):  # loralib would rewrite its weights
        return
    learning = [(parameter, parameter.requires_grad) for parameter in layer.parameters()]
    try:
        for mode in modes:
            layer.train(True) if mode else layer.eval()
    finally:
        for module, training in () if keep_modes else flags:  # parents come first
            if module.training != training and module is not layer and _with_own_train([module]):
                module.train(training)
            _set_training([module], training)
        for parameter, requires_grad in learning:
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)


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


def _held_by_others() -> set[int]:
    return set(map(id, itertools.chain.from_iterable(_HELD)))


def _set_training(modules: Iterable[nn.Module], training: bool) -> None:
    for module in modules:
        if "training" in (own := module.__dict__):  # nn.Module's own setattr is slow
            own["training"] = training
        else:  # a scripted or compiled module keeps it elsewhere
            module.training = training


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
