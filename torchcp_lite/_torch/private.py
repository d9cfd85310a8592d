"""Every private name of torch that the package reads. A test checks that each one exists."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: How the state dict key of ``get_extra_state`` ends.
EXTRA_STATE = "._extra_state"
#: What activation checkpointing adds to a module's path, but not to its state dict keys.
_CHECKPOINTING_PREFIX = "_checkpoint_wrapped_module."

# These give the very containers in which a module keeps its direct members, so changing a
# container changes the module. The public ways to list the members take a hundred times as long.
children: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
parameters: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffers: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
unsaved_buffers: Callable[[nn.Module], set[str]] = operator.attrgetter(
    "_non_persistent_buffers_set"
)
load_hooks: Callable[[nn.Module], dict[int, Any]] = operator.attrgetter(
    "_load_state_dict_post_hooks"
)
#: Gives the number of in-place writes to a tensor that torch has counted.
write_count: Callable[[Tensor], int] = operator.attrgetter("_version")


def uncompiled_name(key: str) -> str:
    """Strip the prefixes that ``torch.compile`` adds from a state dict key."""
    return key.replace("_orig_mod.", "")


def plain_name(key: str) -> str:
    """Strip the prefixes of both compiling and activation checkpointing from a key."""
    return uncompiled_name(key).replace(_CHECKPOINTING_PREFIX, "")


def uncompiled(module: nn.Module) -> nn.Module:
    """Give the module that ``torch.compile`` was given, or else ``module`` itself."""
    direct_children = dict(children(module).items())  # a scripted module's container has no get
    original: nn.Module = direct_children.get("_orig_mod", module)
    return original


def compiles_its_call(module: nn.Module) -> bool:
    """Tell whether ``module.compile()`` was called, so that its hooks run within compiled code."""
    return module._compiled_call_impl is not None


def is_compiled(module: nn.Module) -> bool:
    """Tell whether calling a module may run compiled code."""
    # A forward on the instance is no proof by itself, since DDP leaves a plain method there too.
    forward = vars(module).get("forward")
    return hasattr(forward, "_torchdynamo_orig_callable") or compiles_its_call(module)


def has_accelerate_forward(module: nn.Module) -> bool:
    """Tell whether Accelerate has replaced a module's ``forward`` by one that enters autocast."""
    return "_original_forward" in vars(module) and "forward" in vars(module)


def has_output_hooks(module: nn.Module) -> bool:
    """Tell whether a module has hooks that may change what its ``forward`` returns."""
    return bool(module._forward_hooks)


def constant_when_compiled(function: _Function) -> _Function:
    """Do what ``torch.compiler.assume_constant_result`` does, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def is_exporting() -> bool:
    """Tell whether an export is running.

    The decorator has this run outside the trace. Within a trace, torch 2.9 says yes to any
    compilation.
    """
    return torch.compiler.is_exporting()


@contextmanager
def outside_export() -> Iterator[None]:
    """Compute on real tensors, unrecorded, while ``torch.export`` traces."""
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        yield


def add_input_hook(
    module: Any, hook: Callable[..., Any], *, with_kwargs: bool = False
) -> Callable[[], None]:
    """Add a forward pre-hook, also while compiling, and return the function that removes it."""
    if not torch.compiler.is_dynamo_compiling():
        handle = module.register_forward_pre_hook(hook, with_kwargs=with_kwargs)
        remove: Callable[[], None] = handle.remove
        return remove

    # torch.compile cannot follow a hook's registration, but can follow an attribute's change.
    key = -2 if with_kwargs else -1  # never a key of torch's own hooks, which count up from 0
    hooks_before = module._forward_pre_hooks
    flags_before = module._forward_pre_hooks_with_kwargs
    module._forward_pre_hooks = {**hooks_before, key: hook}
    if with_kwargs:
        module._forward_pre_hooks_with_kwargs = {**flags_before, key: True}

    def put_back() -> None:
        module._forward_pre_hooks = _renewed_if_empty(hooks_before)
        if with_kwargs:
            module._forward_pre_hooks_with_kwargs = _renewed_if_empty(flags_before)

    return put_back


def _renewed_if_empty(hooks: dict[int, Any]) -> dict[int, Any]:
    # In place of an empty OrderedDict, torch 2.9's compiler would put back a plain dict, on which
    # no further hook can be registered.
    if len(hooks) == 0:
        return OrderedDict()
    return hooks


@contextmanager
def mode_suspended(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """Suspend a ``TorchFunctionMode`` for the block, but only if it is the innermost active one."""
    if torch.overrides._get_current_function_mode() is not mode:
        yield
        return
    with torch.overrides._pop_mode_temporarily():
        yield


def drop_iterator(loader: torch.utils.data.DataLoader[Any]) -> None:
    """Make a copied DataLoader start a whole pass, with workers of its own."""
    loader._iterator = None
    if hasattr(loader, "next_iter_state"):  # torchdata's would resume a pass
        vars(loader).update(next_iter_state=None, _initial_iter_for_state_dict=False)
