"""Every private name of torch that the package reads. A test holds that each exists."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: A module's own live tables; the public ways to list them take a hundred times as long.
children: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
parameters: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffers: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
unsaved_buffers: Callable[[nn.Module], set[str]] = operator.attrgetter(
    "_non_persistent_buffers_set"
)
load_hooks: Callable[[nn.Module], dict[int, Any]] = operator.attrgetter(
    "_load_state_dict_post_hooks"
)
#: How the state dict key of ``get_extra_state`` ends.
EXTRA_STATE = "._extra_state"
#: How many writes torch has counted.
version: Callable[[Tensor], int] = operator.attrgetter("_version")


#: What activation checkpointing adds to a module's path, but not to its state dict keys.
CHECKPOINTED = "_checkpoint_wrapped_module."


def uncompiled_name(key: str) -> str:
    """A state dict key without the marks that ``torch.compile`` leaves."""
    return key.replace("_orig_mod.", "")


def plain_name(key: str) -> str:
    """Without those of activation checkpointing either."""
    return uncompiled_name(key).replace(CHECKPOINTED, "")


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that ``torch.compile`` was given, or else ``module`` itself."""
    found: nn.Module = dict(children(module).items()).get("_orig_mod", module)
    return found


def compiles_its_call(module: nn.Module) -> bool:
    """Whether ``module.compile()`` was called, so that its hooks run within compiled code."""
    return module._compiled_call_impl is not None


def is_compiled(module: nn.Module) -> bool:
    """Whether its call may run compiled code. DDP leaves a plain method on the instance too."""
    forward = vars(module).get("forward")
    return hasattr(forward, "_torchdynamo_orig_callable") or compiles_its_call(module)


def has_accelerate_forward(module: nn.Module) -> bool:
    """Whether Accelerate has replaced its ``forward`` by one that enters autocast."""
    return "_original_forward" in vars(module) and "forward" in vars(module)


def has_output_hooks(module: nn.Module) -> bool:
    """Whether a call may give something other than ``forward`` does."""
    return bool(module._forward_hooks)


def constant_when_compiled(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, without importing the compiler at start-up."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def is_exporting() -> bool:
    """Tell whether an export is running. In traced code, torch 2.9 says so of any compilation."""
    return torch.compiler.is_exporting()


def add_input_hook(
    module: Any, hook: Callable[..., Any], *, with_kwargs: bool = False
) -> Callable[[], None]:
    """Add a forward pre-hook, also while compiling, and return what removes it."""
    if not torch.compiler.is_dynamo_compiling():
        handle = module.register_forward_pre_hook(hook, with_kwargs=with_kwargs)
        remove: Callable[[], None] = handle.remove
        return remove
    # torch.compile cannot follow a hook's registration, but can follow an attribute's change.
    key = -2 if with_kwargs else -1
    others, marks = module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs
    module._forward_pre_hooks = {**others, key: hook}
    if with_kwargs:
        module._forward_pre_hooks_with_kwargs = {**marks, key: True}

    def put_back() -> None:
        # For an empty one torch 2.9 would put back a plain dict, which takes no more hooks.
        module._forward_pre_hooks = others if len(others) else OrderedDict()
        if with_kwargs:
            module._forward_pre_hooks_with_kwargs = marks if len(marks) else OrderedDict()

    return put_back


@contextmanager
def mode_suspended(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """Take a function mode off for the block, unless another one lies above it."""
    on_top = torch.overrides._get_current_function_mode() is mode
    with torch.overrides._pop_mode_temporarily() if on_top else nullcontext():
        yield


def drop_iterator(loader: torch.utils.data.DataLoader[Any]) -> None:
    """Make a copied DataLoader start a whole pass, with workers of its own."""
    loader._iterator = None
    if hasattr(loader, "next_iter_state"):  # torchdata's would resume a pass
        vars(loader).update(next_iter_state=None, _initial_iter_for_state_dict=False)


@contextmanager
def outside_export() -> Iterator[None]:
    """Compute on real tensors, unrecorded, while ``torch.export`` traces."""
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        yield
