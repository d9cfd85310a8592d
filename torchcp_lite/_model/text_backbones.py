"""The Hugging Face backbones within a model: what they are given, and where their tokens stand.

A *backbone* is the innermost transformers model that takes ``input_ids``, such as the ``GPT2Model``
within a ``GPT2LMHeadModel``.

A causal model numbers its tokens from the first column, padding included. ``generate`` makes up for
that with ``position_ids``, and a plain call does not. So we add them as ``generate`` does. That
happens at the backbone, since the code around it may name and pack its inputs in any way.
"""

import functools
import inspect
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._inputs.containers import named_tensors
from .._torch.private import add_input_hook, constant_when_compiled
from .._torch.tensors import is_tracing


@functools.cache
def _cached_argument_names(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]


@constant_when_compiled
def _argument_names(kind: Any) -> tuple[str, ...]:
    """Name the arguments of a class's ``forward``. A compiler cannot follow the cache itself."""
    return _cached_argument_names(kind)


def is_pretrained_model(module: nn.Module) -> bool:
    """Tell whether a module is a model of transformers, without importing that."""
    return hasattr(type(module), "base_model_prefix")


def _takes_text(module: nn.Module) -> bool:
    return is_pretrained_model(module) and "input_ids" in _argument_names(type(module))


def _is_innermost(model: nn.Module) -> bool:
    return sum(_takes_text(module) for module in model.modules()) == 1


def _position_embeddings(backbone: nn.Module) -> list[nn.Embedding]:
    named = backbone.named_modules()
    return [m for name, m in named if isinstance(m, nn.Embedding) and "position" in name]


class TextBackbones:
    """The innermost modules of a model that take ``input_ids``."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        models: list[Any] = [module for module in modules if _takes_text(module)]
        self.modules = [model for model in models if _is_innermost(model)]
        has_decoder = any(getattr(model.config, "is_encoder_decoder", False) for model in models)
        generates = any(hasattr(type(model), "generate") for model in models)
        #: The backbones in which a token sees only earlier tokens. An encoder-decoder has none.
        self.causal = [
            backbone
            for backbone in self.modules
            if not has_decoder and (generates or _attends_causally(backbone))
        ]
        #: The ``input_ids`` and ``attention_mask`` of the last call of any backbone.
        self.last_inputs: dict[str, Tensor] = {}

    def may_need_positions(self, call: Any) -> bool:
        """Tell whether a backbone is causal, and an input may be a mask with left padding."""
        if not self.causal:
            return False
        matrices = (tensor for _, tensor in named_tensors(call, "") if tensor.ndim == 2)
        return any(not matrix[:, :1].all() for matrix in matrices)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Within the block, note the backbones' inputs and add ``position_ids`` where needed.

        Calls from other threads are left alone.
        """
        thread = None
        if not is_tracing():
            thread = threading.get_ident()

        def hook(module: nn.Module, args: Any, kwargs: Any = None) -> Any:
            is_other_thread = thread is not None and thread != threading.get_ident()
            if kwargs is None or is_other_thread:
                return None
            return args, self._with_positions(module, args, kwargs)

        removers = [add_input_hook(module, hook, with_kwargs=True) for module in self.modules]
        try:
            yield
        finally:
            for remove in removers:
                remove()

    def _with_positions(self, backbone: nn.Module, args: Any, kwargs: Any) -> Any:
        """Note a backbone's inputs, and give its keywords, with ``position_ids`` if need be."""
        names = _argument_names(type(backbone))
        arguments = {**dict(zip(names[: len(args)], args, strict=False)), **kwargs}
        mask = arguments.get("attention_mask")
        tokens = arguments.get("input_ids")
        if tokens is None:
            tokens = arguments.get("inputs_embeds")
        if not is_tracing():
            self.last_inputs = {
                name: arguments[name]
                for name in ("input_ids", "attention_mask")
                if isinstance(arguments.get(name), Tensor)
            }

        is_causal = any(backbone is module for module in self.causal)
        if not is_causal or arguments.get("position_ids") is not None:
            return kwargs
        if not isinstance(mask, Tensor) or mask.ndim != 2 or tokens is None:
            return kwargs
        embeddings = _position_embeddings(backbone)
        # A backbone whose position embedding has a padding_idx skips the padding itself.
        if any(embedding.padding_idx is not None for embedding in embeddings):
            return kwargs
        if "position_ids" in names[len(args) :]:
            # The mask also covers any earlier tokens that are cached, such as a tuned prefix.
            return {**kwargs, "position_ids": _positions(mask != 0)[:, -tokens.shape[1] :]}
        if embeddings and not is_tracing() and not mask[:, 0].all():
            raise ValueError(
                f"The batch is padded on the left, and {type(backbone).__name__} takes no "
                'position_ids to make up for that. Set the tokenizer\'s padding_side to "right".'
            )
        return kwargs


def _attends_causally(backbone: nn.Module) -> bool:
    return any(getattr(module, "is_causal", None) is True for module in backbone.modules())


def _positions(is_token: Tensor) -> Tensor:
    """Number the tokens from 0. Padding keeps its column, so right padding changes nothing."""
    columns = torch.arange(is_token.shape[1], device=is_token.device)
    return torch.where(is_token, is_token.long().cumsum(dim=1) - 1, columns)
