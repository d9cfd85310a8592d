"""Token models: logits with the class axis last, padded labels, and a decoder's inputs."""

import functools
import inspect
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from .._core.rows import Rows
from .._core.tensors import as_tensor
from .batches import Batch
from .unpacking import Inputs, is_numeric

#: What torch's cross-entropy leaves out, and Hugging Face's collators pad labels with.
PADDING = -100
#: An encoder-decoder's logits belong to the labels only if its call has one of these.
_DECODER_INPUTS = frozenset({"labels", "decoder_input_ids", "decoder_inputs_embeds"})

_PASS_CLASS_AXIS = (
    "Pass class_axis=-1 to the wrapper or callback; for sets of tokens, the rule is "
    "RiskControl(LAC(), miscoverage_rate)."
)
_NEEDS_LABELS = f"An encoder-decoder makes its logits from the labels. {_PASS_CLASS_AXIS}"


class ClassAxisError(ValueError):
    """``class_axis=-1`` is the remedy, whatever else a module's step does."""


def check_class_axis(class_axis: object) -> int:
    """1 or -1."""
    if class_axis is True or class_axis not in (1, -1):
        raise ValueError(
            f"class_axis is {class_axis!r}; expected 1 for (N, K, ...) logits, or -1 for the "
            "(N, L, K) logits of tokens."
        )
    return 1 if class_axis == 1 else -1


def classes_to_second(output: Tensor, target: Tensor, mark: int | None) -> tuple[Tensor, Tensor]:
    """``(N, ..., K)`` logits and their target as the parts take them, padded with ``mark``."""
    if target.shape == output.shape:  # multi-label, or one-hot
        target = target.movedim(-1, 1)
    elif target.shape != output.shape[:-1]:
        raise ValueError(
            f"target has shape {tuple(target.shape)}; expected {tuple(output.shape[:-1])} for an "
            f"output of shape {tuple(output.shape)} with class_axis=-1. Give a label for each "
            f"position, and {PADDING} where there is none. If the model adds positions, such as "
            "virtual tokens, cut them off in an output_fn. If the classes are on the second axis, "
            "leave class_axis out."
        )
    if mark is not None and mark != PADDING:
        target = target if target.is_floating_point() else target.long()
        target = target.masked_fill(target == PADDING, mark)
    return output.movedim(-1, 1), target


def refuse_classes_last(output: Tensor, target: Tensor, own_loss: bool) -> None:
    """Raise for logits whose target fits them only if the class axis is the last."""
    fits = (len(output), *output.shape[2:]), (len(output), 1, *output.shape[2:])
    if output.ndim < 3 or target.shape != output.shape[:-1] or target.shape in fits:
        return
    if own_loss and ((target == 0) | (target == 1)).all():  # it may say which classes an image has
        return
    raise classes_last_error(output, target)


def classes_last_error(output: Tensor, target: Tensor) -> ClassAxisError:
    """For token logits that came without ``class_axis``."""
    return ClassAxisError(
        f"The output has shape {tuple(output.shape)} and the target {tuple(target.shape)}, with "
        f"the classes on the last axis; expected them on the second. {_PASS_CLASS_AXIS}"
    )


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

    def refuse_unaligned(self, batch: Batch, rows: Rows) -> None:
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
