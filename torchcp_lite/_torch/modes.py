"""Switching a user's model to eval mode, and back to exactly the modes that it had.

``model.eval()`` followed by ``model.train()`` would not do:

- It would put a BatchNorm that the user keeps in eval mode back into training.
- Several threads may call one model, and only the last to finish may switch it back.
- Some classes override ``train`` to keep dropout on, to drop caches or to freeze parameters. That
  method must be called, but must leave no lasting change.
- Other classes give the name ``train`` to their training loop, which must never be called.

A *custom* ``train`` or ``eval`` is an override that switches modes, and is no training loop. A
module is *switched on* if its ``training`` flag is true.
"""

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

_is_training = operator.attrgetter("training")

#: A *claim* for each ``eval_mode`` block in progress, in any thread. It lists the modules whose
#: mode that block will put back.
_CLAIMS: list[list[nn.Module]] = []
#: Guards ``_CLAIMS`` and every change of mode.
_LOCK = threading.Lock()


def _renew_lock() -> None:
    global _LOCK
    _LOCK = threading.Lock()


# A forked child could inherit the lock from a thread that does not exist there to release it.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@contextmanager
def eval_mode(model: nn.Module, modules: list[nn.Module] | None = None) -> Iterator[None]:
    """Put a model into the state that its ``eval()`` gives, and afterwards restore every mode.

    A layer's own ``train`` is called only if its first argument is named ``mode``. With another,
    such as ``verbose=True``, it may run a training.

    Args:
        model: The model to switch.
        modules: All of its modules, if the caller has listed them already. That saves a walk.
    """
    if not modules:
        modules = list(model.modules())
    if is_tracing():
        with _traced_eval_mode(modules):
            yield
        return

    with _LOCK:
        claimed = _claimed_ids()
        to_switch_back = [m for m in filter(_is_training, modules) if id(m) not in claimed]
        switched_on = []
        if to_switch_back:
            switched_on = _switch_to_eval(modules, to_switch_back)
        if claimed:
            # Another block has switched the claimed modules to eval mode. This block claims them
            # too, since it may be the last to end, and must then switch them back.
            to_switch_back += [module for module in modules if id(module) in claimed]
        claim = to_switch_back + switched_on
        _CLAIMS.append(claim)
    try:
        yield
    finally:
        with _LOCK:
            _CLAIMS[:] = [other for other in _CLAIMS if other is not claim]
            claimed = _claimed_ids()
            if claimed:  # only the last thread to leave may turn training back on
                to_switch_back = [module for module in to_switch_back if id(module) not in claimed]
            for layer in _with_custom_train(to_switch_back):
                _call_train_or_eval(layer, [True])
            _set_training(to_switch_back, True)
            _set_training(switched_on, False)


def clear_caches(model: nn.Module) -> None:
    """Have layers drop what they worked out from their weights in eval mode, as LeViT's do.

    Such layers drop their caches in a custom ``train(True)``, so that is called. Every module ends
    in the mode that it had.
    """
    with _LOCK:
        for layer in _with_custom_train(list(model.modules())):
            if layer.training:
                _call_train_or_eval(layer, [True])
            else:
                _call_train_or_eval(layer, [True, False])


def switch_mode(module: nn.Module, training: bool) -> None:
    """Do what ``module.train(training)`` would, but never start a training loop."""
    if not _holds_training_loop(module):
        module.train(training)
        return
    module.training = training
    for child in module.children():
        switch_mode(child, training)


def _claimed_ids() -> set[int]:
    """Give the ``id`` of each module that some ``eval_mode`` block has yet to put back."""
    return set(map(id, itertools.chain.from_iterable(_CLAIMS)))


def _switch_to_eval(modules: list[nn.Module], to_switch_off: list[nn.Module]) -> list[nn.Module]:
    """Switch off these modules, and call each custom ``eval`` among ``modules``.

    A custom ``eval`` may switch modules on, as for Monte Carlo dropout. Give those that were in
    eval mode before and are now on, since the caller must switch them off again.
    """
    custom_layers = _with_custom_train(modules)
    if not custom_layers:
        _set_training(to_switch_off, False)
        return []
    were_on = set(filter(_is_training, modules))
    _set_training(to_switch_off, False)
    reached: set[nn.Module] = set()
    for layer in custom_layers:  # parents come first, and their call reaches their children
        if layer not in reached:
            reached.update(layer.modules())
            _call_train_or_eval(layer, [False], restore_modes=False)
    return [module for module in reached if module.training and module not in were_on]


def _set_training(modules: Iterable[nn.Module], training: bool) -> None:
    """Set the ``training`` flag of exactly these modules, without calling their ``train``."""
    for module in modules:
        attributes = module.__dict__
        if "training" in attributes:  # nn.Module's own setattr is slow
            attributes["training"] = training
        else:  # a scripted or compiled module keeps it elsewhere
            module.training = training


def _call_train_or_eval(layer: nn.Module, modes: list[bool], *, restore_modes: bool = True) -> None:
    """Call ``layer.train(True)`` for each True in ``modes``, and ``layer.eval()`` for each False.

    Afterwards every parameter gets its ``requires_grad`` back, and with ``restore_modes`` every
    module its mode. Nothing is called if the layer is or holds a LoRA layer, whose weights would
    be rewritten.
    """
    modes_before = [(module, module.training) for module in layer.modules()]
    if any(_is_lora_layer(module) for module, _ in modes_before):
        return
    grads_before = [(parameter, parameter.requires_grad) for parameter in layer.parameters()]
    try:
        for training in modes:
            if training:
                layer.train(True)
            else:
                layer.eval()
    finally:
        if restore_modes:
            _restore_modes(layer, modes_before)
        for parameter, requires_grad in grads_before:
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)


def _restore_modes(layer: nn.Module, modes: list[tuple[nn.Module, bool]]) -> None:
    """Put back the ``modes`` of a layer's modules, which are listed with parents first.

    A child with a custom ``train`` is switched back through that method, so that it can undo
    whatever else it changed.
    """
    for module, training in modes:
        is_changed_child = module.training != training and module is not layer
        if is_changed_child and _with_custom_train([module]):
            module.train(training)
        _set_training([module], training)


def _is_lora_layer(module: nn.Module) -> bool:
    """Tell whether a module is a layer of loralib, whose ``train`` rewrites its weights."""
    return hasattr(module, "merged")


@contextmanager
def _traced_eval_mode(modules: list[nn.Module]) -> Iterator[None]:
    """Do what :func:`eval_mode` does, in a form that a compiler can follow.

    A compiler cannot follow every custom ``train``, so ``eval`` is called only on the layers that
    may keep dropout on.
    """
    modes = [module.training for module in modules]
    for module, training in zip(modules, modes):  # noqa: B905
        if training:
            module.training = False
    if any(modes):
        for layer in modules[::-1]:
            if _has_custom_train_when_traced(type(layer)) and _may_keep_dropout_on(layer):
                layer.eval()
    try:
        yield
    finally:
        for module, training in zip(modules, modes):  # noqa: B905
            if module.training != training:
                module.training = training


def _may_keep_dropout_on(layer: nn.Module) -> bool:
    """Tell whether a layer holds dropout, and no LoRA layer whose weights ``eval`` rewrites."""
    modules = list(layer.modules())
    return any(map(_is_dropout, modules)) and not any(map(_is_lora_layer, modules))


def _is_dropout(module: nn.Module) -> bool:
    return "Dropout" in type(module).__name__


def _with_custom_train(modules: list[nn.Module]) -> list[nn.Module]:
    """List the modules that have a ``train`` or ``eval`` of their own which is safe to call."""
    kinds = set(map(type, modules))
    custom_kinds = set(filter(_has_custom_train, kinds))
    if not custom_kinds:
        return []
    return [m for m in modules if type(m) in custom_kinds and not _holds_training_loop(m)]


@functools.lru_cache(1024)
def _has_custom_train(kind: Any) -> bool:
    """Tell whether a class overrides ``train`` or ``eval`` to switch modes in its own way."""
    if _has_training_loop(kind):
        return False
    overrides_train = _is_override(kind.train, nn.Module.train, ["mode"])
    return overrides_train or _is_override(kind.eval, nn.Module.eval, [])


@constant_when_compiled
def _has_custom_train_when_traced(kind: Any) -> bool:
    return _has_custom_train(kind)


def _is_override(method: Any, original: Any, first_argument: list[str]) -> bool:
    """Tell whether ``method`` replaces ``original``, and has the expected first argument.

    ``first_argument`` lists the name that must follow ``self``, and is empty if none may.
    """
    if method is original or not inspect.isfunction(method):
        return False
    return list(inspect.signature(method).parameters)[1:2] == first_argument


def _holds_training_loop(module: nn.Module) -> bool:
    """Tell whether ``module.train`` would reach a ``train`` that runs a training loop."""
    kinds = set(map(type, module.modules()))
    return any(map(_has_training_loop, kinds))


@functools.lru_cache(1024)
def _has_training_loop(kind: Any) -> bool:
    """Tell whether a class's ``train`` runs a training, as that of ultralytics' ``YOLO`` does.

    The signature decides: any ``train`` whose first argument is no mode counts as a training loop.
    """
    if not inspect.isfunction(kind.train):
        return False
    arguments = list(inspect.signature(kind.train).parameters.values())[1:]
    if not arguments:
        return True
    takes_a_mode = arguments[0].name == "mode" or isinstance(arguments[0].default, bool)
    return not takes_a_mode
