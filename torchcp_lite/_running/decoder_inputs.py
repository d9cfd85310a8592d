"""The inputs that an encoder-decoder needs beside its source tokens."""

import functools
import inspect
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import nn

from .._data.batches import Batch, is_numeric
from .._data.signature import Inputs
from .._errors import ClassAxisError
from .._inputs.samples import Samples
from .._tasks.classes import PASS_CLASS_AXIS
from .._torch.tensors import as_tensor

#: An encoder-decoder's logits belong to the labels only if its call has one of these.
_DECODER_INPUTS = frozenset({"labels", "decoder_input_ids", "decoder_inputs_embeds"})

_NEEDS_LABELS = f"An encoder-decoder makes its logits from the labels. {PASS_CLASS_AXIS}"


def signature_of(module: nn.Module) -> inspect.Signature:
    """That of its ``forward``; an empty one where Python cannot tell."""
    with suppress(AttributeError, TypeError, ValueError):
        return inspect.signature(module.forward)
    return inspect.Signature()


class DecoderInputs:
    """Gives an encoder-decoder the labels, from which it makes its decoder's input."""

    def __init__(self, model: nn.Module, inputs: Inputs, class_axis: int | None) -> None:
        self._model, self._inputs, self._class_axis = model, inputs, class_axis

    @functools.cached_property
    def _has_decoder(self) -> bool:
        return any(
            {"labels", "decoder_input_ids"} <= signature_of(module).parameters.keys()
            for module in self._model.modules()
            if hasattr(type(module), "generate")
        )

    def _named(self, batch: Batch) -> bool:
        given = (*self._inputs.positional[: len(batch.args)], *batch.kwargs)
        return not _DECODER_INPUTS.isdisjoint(given)

    def are_in(self, batch: Batch) -> bool:
        """Whether the model has such a decoder, and the call has its input by a known name."""
        return self._class_axis == -1 and self._has_decoder and self._named(batch)

    def _lacking(self, batch: Batch) -> bool:
        if not (self._has_decoder and is_numeric(batch.target)) or self._named(batch):
            return False
        target = as_tensor(batch.target, "target")
        return target.ndim == 2 and not target.is_floating_point()

    def completed(self, batch: Batch) -> Batch:
        """With the labels among the inputs, where the model needs them and takes them."""
        if self._class_axis != -1 or not self._lacking(batch):
            return batch
        kwargs = {
            **batch.kwargs,
            "labels": as_tensor(batch.target, "target").to(torch.long, copy=True),
        }
        return batch._replace(kwargs=kwargs) if self._inputs.accept(batch.args, kwargs) else batch

    @contextmanager
    def explained(self, batch: Batch) -> Iterator[None]:
        """Around a call that fails for want of them, as T5's does."""
        try:
            yield
        except ValueError as error:
            if self._class_axis == 1 and self._lacking(batch):
                raise ClassAxisError(f"{error}\n\n{_NEEDS_LABELS}") from error
            raise

    def refuse_unaligned(self, batch: Batch, rows: Samples) -> None:
        """After a call that makes do with the encoder's input instead, as BART's does."""
        output, target = rows.output, rows.target
        if self._class_axis != 1 or output.ndim != 3 or target.shape[1:] == output.shape[2:]:
            return
        if self._lacking(batch):
            shapes = f"shape {tuple(output.shape)} and the target {tuple(target.shape)}"
            raise ClassAxisError(f"The output has {shapes}. {_NEEDS_LABELS}")


def require_decoder_inputs(given: Collection[str]) -> None:
    """``given`` names the arguments of a call."""
    if _DECODER_INPUTS.isdisjoint(given):
        raise ValueError(
            "This encoder-decoder was calibrated with the true earlier tokens as its decoder's "
            f"input, but this call has only {sorted(given)}. Pass decoder_input_ids= or labels=."
        )
