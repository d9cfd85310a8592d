"""Left-padded batches for a causal language model, which numbers its tokens from the first column.

``generate`` makes up for the padding, and a plain call does not. So each text is moved to the first
column, as right padding has it, and its logits are moved back.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.tensors import is_tracing
from .network import Network

#: With any of these, the caller says where the tokens stand.
_POSITION_INPUTS = ("position_ids", "past_key_values", "cache_position")


def named_inputs(network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Give the arguments of a call by name, as far as Python can tell."""
    signature = network.signature() if args else None
    if signature is None:
        return kwargs
    return {**dict(zip(signature.parameters, args, strict=False)), **kwargs}


def causal_mask(network: Network, inputs: Mapping[str, Any]) -> Tensor | None:
    """Give the ``(N, L)`` attention mask among the inputs, if the model is a causal one."""
    mask = inputs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return None
    for module in network.modules or network.model.modules():
        if hasattr(type(module), "generate") and hasattr(module, "config"):
            return None if getattr(module.config, "is_encoder_decoder", True) else mask
    return None


class LeftPadding(NamedTuple):
    """How many columns of padding stand before each text of a batch."""

    columns: Tensor
    length: int

    @staticmethod
    def of(network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "LeftPadding | None":
        """Find the padding of a call. None means that the call is right as it is."""
        if len(args) < 2 and "attention_mask" not in kwargs:
            return None
        inputs = named_inputs(network, args, kwargs)
        if any(inputs.get(name) is not None for name in _POSITION_INPUTS):
            return None
        mask = causal_mask(network, inputs)
        if mask is None:
            return None
        if not is_tracing() and mask[:, :1].all():  # a graph must serve any padding
            return None
        before_text = (mask != 0).long().cumsum(dim=1) == 0
        return LeftPadding(before_text.sum(dim=1), mask.shape[1])

    def to_right(self, value: Any) -> Any:
        """Move the padding of a value to its end, if it has an entry for each token."""
        return self._rotated(value, self.columns) if self._is_per_token(value) else value

    def call_to_right(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Do so for all the arguments of a call."""
        moved_args = tuple(self.to_right(value) for value in args)
        return moved_args, {name: self.to_right(value) for name, value in kwargs.items()}

    def to_left(self, logits: Tensor) -> Tensor:
        """Move the logits for such a call back to where the caller has the tokens."""
        if self._is_per_token(logits):
            return self._rotated(logits, self.length - self.columns)
        if is_tracing():  # the graph may well be for right padding
            return logits
        raise ValueError(
            f"The batch is padded on the left, and the output of shape {tuple(logits.shape)} does "
            f'not have its {self.length} positions. Set the tokenizer\'s padding_side to "right", '
            "or pass position_ids=(attention_mask.cumsum(1) - 1).clamp(min=0)."
        )

    def _is_per_token(self, value: Any) -> bool:
        if not isinstance(value, Tensor) or value.ndim not in (2, 3):
            return False
        return value.shape[0] == self.columns.shape[0] and value.shape[1] == self.length

    def _rotated(self, value: Tensor, steps: Tensor) -> Tensor:
        texts = torch.arange(value.shape[0], device=value.device)[:, None]
        places = torch.arange(self.length, device=value.device) + steps.to(value.device)[:, None]
        return value[texts, places.where(places < self.length, places - self.length)]
