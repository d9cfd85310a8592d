"""The one way in which a user's model is run, for fitting and for serving alike."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._fit.outputs import ModelOutput
from .._inputs.class_names import check_names
from .._inputs.containers import map_movable
from .._torch.modes import eval_mode
from .._torch.modules import (
    in_process_group,
    is_lightning_module,
    unwrapped,
    without_buffer_sync,
    without_logging,
    without_own_autocast,
)
from .._torch.private import add_input_hook, is_compiled, plain_name, uncompiled
from .._torch.tensors import is_tracing
from .features import Features
from .text_backbones import TextBackbones, is_pretrained_model

OutputFn = Callable[..., Any]

_LAST_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


class Network(NamedTuple):
    """A model, and how it is run."""

    model: nn.Module
    output_fn: OutputFn | None
    #: All the model's modules, where they are listed already.
    modules: list[nn.Module] | None = None
    #: What to call in a model that has no ``forward``.
    submodule: str | None = None
    #: The Hugging Face backbones to watch during a call, if there are any.
    backbones: TextBackbones | None = None

    def callee(self) -> nn.Module:
        """Give the module that predicts."""
        return self.model if self.submodule is None else self.model.get_submodule(self.submodule)

    def with_callee(self) -> "Network":
        """Name the submodule to call, if the model has no ``forward`` and there is no choice."""
        if self.submodule is not None or self.output_fn is not None or has_forward(self.model):
            return self
        names = predicting_children(self.model)
        if len(names) == 1 and has_forward(self.model.get_submodule(names[0])):
            return self._replace(submodule=names[0])
        raise NoForwardError(
            f"{type(self.model).__name__} has no forward, and it is not known how {names} make its "
            "prediction. Define forward, or pass an output_fn(model, *inputs) that gives it."
        )

    def signature(self) -> inspect.Signature | None:
        """Give the arguments that a batch's inputs must fit, where Python can tell."""
        try:
            if self.output_fn is None:
                return inspect.signature(unwrapped(self.callee()).forward)
            full = inspect.signature(self.output_fn)
        except (TypeError, ValueError):
            return None
        first, *rest = full.parameters.values()
        return full if first.kind is first.VAR_POSITIONAL else full.replace(parameters=rest)

    def own_names(self) -> list[str] | None:
        """Give the class names in a Hugging Face config. An ``output_fn`` may have others."""
        if self.output_fn is not None:
            return None
        return _names_in(getattr(unwrapped(self.callee()), "config", None))

    def own_config(self) -> dict[str, Any] | None:
        """Give those settings of a Hugging Face classifier that an adapter's folder lacks."""
        model = next(filter(is_pretrained_model, self.model.modules()), None)
        config = getattr(model, "config", None)
        names = _names_in(config)
        if names is None:
            return None
        return {"names": names, "pad_token_id": getattr(config, "pad_token_id", None)}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Give what the model gives in eval mode, as it comes."""
        model, eager = self.model, not is_tracing()
        logs = eager and is_lightning_module(model) and "log" not in vars(model)
        parallel = eager and in_process_group()
        with (
            eval_mode(model, self.modules),
            without_logging(model) if logs else nullcontext(),
            without_buffer_sync(self.modules or model.modules()) if parallel else nullcontext(),
        ):
            if self.backbones is None:
                return self._call_as_given(args, kwargs)
            return self._call_with_positions(self.backbones, args, kwargs)

    def _call_as_given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.output_fn is None:
            return self.callee()(*args, **kwargs)
        return self.output_fn(self.model, *args, **kwargs)

    def _call_with_positions(
        self, backbones: TextBackbones, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        modules = self.modules or list(self.model.modules())
        # Compiled code would miss the hooks, and is given up only where they are needed.
        compiled = not is_tracing() and any(map(is_compiled, modules))
        if compiled and not backbones.may_need_positions((args, kwargs)):
            return self._call_as_given(args, kwargs)
        with backbones.watched(), uncompiled_code(modules):
            return self._call_as_given(args, kwargs)

    def with_backbones(self) -> "Network":
        """Find the Hugging Face backbones, so that a call gives a causal one its positions."""
        found = TextBackbones(self.modules or self.model.modules())
        return self._replace(backbones=found) if found.modules else self

    def call_without_autocast(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call it in the dtype of its weights. In 16 bits a prediction of 300 is off by up to 1."""
        for device in _AUTOCAST_DEVICES:
            if torch.is_autocast_enabled(device):
                with torch.autocast(device, enabled=False):
                    return self.call_without_autocast(*self._in_own_dtype((args, kwargs)))
        bare = self.model if is_tracing() else without_own_autocast(self.model)
        own = self if bare is self.model else self._replace(model=bare, modules=None)
        return own.call(args, kwargs)

    def _in_own_dtype(self, inputs: Any) -> Any:
        """Cast inputs as autocast would have done, but to the dtype of the weights."""
        dtypes = (torch.float16, torch.bfloat16, torch.float32)
        own = [weight.dtype for weight in self.model.parameters() if weight.dtype in dtypes]
        dtype = own[0] if own else torch.float32
        return map_movable(
            inputs, lambda x: x.to(dtype) if isinstance(x, Tensor) and x.dtype in dtypes else x
        )

    def run_with_features(self, run: Callable[[], Tensor], layer: str | None) -> ModelOutput:
        """Give what ``run`` gives, and the input of ``layer``, or else of the last layer."""
        with self.features(layer, seen := Features()):
            output = run()
        return seen.beside(output, layer)

    @contextmanager
    def features(self, layer: str | None, seen: "Features") -> Iterator[None]:
        """Catch that input within the block."""
        layers = self._layers(layer)
        removers = [add_input_hook(module, seen.hook(name)) for name, module in layers.items()]
        try:
            with uncompiled_code(self.modules or self.model.modules()):
                yield
        finally:
            for remove in removers:
                remove()

    def _layers(self, layer: str | None) -> dict[str, nn.Module]:
        if layer is None:
            named = self.model.named_modules()
            return {
                plain_name(f"{name}.")[:-1]: module
                for name, module in named
                # torchvision's auxiliary branch runs last, and does not make the prediction.
                if isinstance(module, _LAST_LAYERS) and "aux_classifier" not in name
            }
        owners = [self.model]
        while len(owners) == 1:  # since the fit, it may have been wrapped, as by DDP
            try:
                return {layer: owners[0].get_submodule(layer)}
            except AttributeError:
                owners = list(owners[0].children())
        names = [name for name, _ in self.model.named_modules()][1:]
        raise ValueError(
            f"The model has no submodule named {layer!r}. Its last ones are {names[-8:]}."
        )


def _names_in(config: Any) -> list[str] | None:
    """Give the class names of a Hugging Face config, if it numbers some from 0."""
    names = getattr(config, "id2label", None)
    if not isinstance(names, dict) or not names or set(names) != set(range(len(names))):
        return None
    return check_names(names)


def uncompiled_code(modules: Iterable[nn.Module]) -> AbstractContextManager[Any]:
    """Code that was compiled before a hook was added would run without it."""
    if not is_tracing() and any(map(is_compiled, modules)):
        return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
    return nullcontext()


def has_forward(model: nn.Module) -> bool:
    """Tell whether a model defines ``forward``."""
    own = inspect.unwrap(uncompiled(model).forward)
    name = getattr(own, "__qualname__", "")
    return (
        name != "LightningModule.forward" and getattr(own, "__func__", own) is not nn.Module.forward
    )


def predicting_children(model: nn.Module) -> list[str]:
    """Name the children with parameters. In a model without ``forward``, one must predict."""
    children = uncompiled(model).named_children()
    return [name for name, child in children if next(child.parameters(), None) is not None]


class NoForwardError(ValueError):
    """Only a look at the module's own step can tell which submodule predicts."""


def function_name(function: Any) -> str | None:
    """Name an ``output_fn``, to tell it from another. A lambda has no name to go by."""
    if isinstance(function, functools.partial):
        name, given = function_name(function.func), sorted(function.keywords.items())
        plain = [f"{key}={value!r}" for key, value in given if isinstance(value, int | float | str)]
        return f"{name}({', '.join(plain)})" if name and plain else name
    name = getattr(function, "__name__", type(function).__name__)
    return None if function is None or name == "<lambda>" else str(name)
