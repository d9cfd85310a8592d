"""The inputs that an encoder-decoder needs beside the encoder's tokens."""

import functools
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .._data.batches import Batch, is_numeric
from .._data.signature import Inputs, forward_signature
from .._errors import ClassAxisError
from .._inputs.samples import Samples
from .._tasks.classes import PASS_CLASS_AXIS
from .._torch.tensors import as_tensor

#: An encoder-decoder's logits belong to the labels only if its call has one of these.
_DECODER_INPUTS = frozenset({"labels", "decoder_input_ids", "decoder_inputs_embeds"})

_NEEDS_LABELS = f"An encoder-decoder makes its logits from the labels. {PASS_CLASS_AXIS}"


class DecoderInputs:
    """Gives an encoder-decoder the labels, from which it makes its decoder's input.

    It does so under ``class_axis=-1``. Under ``class_axis=1`` it raises errors that ask for
    ``class_axis=-1``. With None, for a pipeline without parts, it does neither.
    """

    def __init__(self, model: nn.Module, inputs: Inputs, class_axis: int | None) -> None:
        self._model = model
        self._inputs = inputs
        self._class_axis = class_axis

    def completed(self, batch: Batch) -> Batch:
        """Add the labels to a batch's inputs, where the model needs them and takes them."""
        if self._class_axis != -1 or not self._are_missing(batch):
            return batch
        labels = as_tensor(batch.target, "target").to(torch.long, copy=True)
        kwargs = {**batch.kwargs, "labels": labels}
        if self._inputs.accept(batch.args, kwargs):
            return batch._replace(kwargs=kwargs)
        return batch

    def are_in(self, batch: Batch) -> bool:
        """Tell whether the model has a decoder, and the call has its input by a known name."""
        return self._class_axis == -1 and self._has_decoder and self._are_named(batch)

    @contextmanager
    def explaining_errors(self, batch: Batch) -> Iterator[None]:
        """If the call fails without the decoder's input, as T5 does, add advice to the error."""
        try:
            yield
        except ValueError as error:
            if self._class_axis == 1 and self._are_missing(batch):
                raise ClassAxisError(f"{error}\n\n{_NEEDS_LABELS}") from error
            raise

    def refuse_unaligned(self, batch: Batch, samples: Samples) -> None:
        """Raise if the output misfits the target because the decoder got no input.

        BART does not fail then, but gives its decoder the encoder's input.
        """
        output = samples.output
        target = samples.target
        if self._class_axis != 1 or output.ndim != 3 or target.shape[1:] == output.shape[2:]:
            return
        if self._are_missing(batch):
            shapes = f"shape {tuple(output.shape)} and the target {tuple(target.shape)}"
            raise ClassAxisError(f"The output has {shapes}. {_NEEDS_LABELS}")

    @functools.cached_property
    def _has_decoder(self) -> bool:
        generators = [m for m in self._model.modules() if hasattr(type(m), "generate")]
        arguments = [forward_signature(module).parameters for module in generators]
        return any("labels" in names and "decoder_input_ids" in names for names in arguments)

    def _are_named(self, batch: Batch) -> bool:
        return not _DECODER_INPUTS.isdisjoint(self._inputs.by_name(batch.args, batch.kwargs))

    def _are_missing(self, batch: Batch) -> bool:
        """Tell whether the model has a decoder without input, and the target is a text for it."""
        if not self._has_decoder or not is_numeric(batch.target) or self._are_named(batch):
            return False
        target = as_tensor(batch.target, "target")
        return target.ndim == 2 and not target.is_floating_point()


def require_decoder_inputs(argument_names: Collection[str]) -> None:
    """Refuse a call of an encoder-decoder whose arguments lack the decoder's input."""
    if _DECODER_INPUTS.isdisjoint(argument_names):
        raise ValueError(
            "This encoder-decoder was calibrated with the true earlier tokens as its decoder's "
            f"input, but this call has only {sorted(argument_names)}. Pass decoder_input_ids= or "
            "labels=."
        )
