"""Switching a user's model to eval mode, and back to just the modes that it had."""

import functools
import inspect
import itertools
import operator
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .private import constant_when_compiled
from .tensors import is_tracing

_TRAINING = operator.attrgetter("training")
_LOCK = threading.Lock()
if hasattr(os, "register_at_fork"):  # or a child could inherit the lock from a thread that it lacks
    os.register_at_fork(after_in_child=lambda: globals().update(_LOCK=threading.Lock()))
_HELD: list[list[nn.Module]] = []  # for each call in progress, the modules that were training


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


def _held_by_others() -> set[int]:
    return set(map(id, itertools.chain.from_iterable(_HELD)))


def _set_training(modules: Iterable[nn.Module], training: bool) -> None:
    for module in modules:
        if "training" in (own := module.__dict__):  # nn.Module's own setattr is slow
            own["training"] = training
        else:  # a scripted or compiled module keeps it elsewhere
            module.training = training
