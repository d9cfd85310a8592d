"""Which label each token's logits are for: that of their own position, or that of the next.

On the first batch the model runs once more with ``labels=``, and its loss is compared with our log
loss, against the labels as they are and shifted by one. The nearer wins, so label smoothing and
class weights do no harm. Without a loss, labels that equal the input are shifted if the model is
clearly better at the next token, and stay if it copies its input; else that is an error.

Logits here are ``(N, classes, positions)``, and labels ``(N, positions)``. A *gap* is the distance
between the model's loss and ours in units of a tolerance, so up to 1 is agreement (own_loss.py).
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.parameter import is_lazy

from .._data.batches import Batch
from .._errors import ClassAxisError, warn
from .._inputs.containers import moved_to, named_tensors
from .._inputs.samples import Samples
from .._math.arrays import CHUNK_VALUES
from .._tasks.base import PADDING
from .._tasks.classes import Classes, classes_last_error
from .batch_runner import BatchRunner
from .own_loss import OwnLoss, loss_gap, mean_and_total_loss, own_losses

_MOST_CUT = 2  # positions that an output_fn may have cut off, such as [CLS] and [SEP]
_FEWEST_REPEATS = 4  # fewer labels may equal their inputs by chance
_MOST_TRIED_LABELS = 4  # how many labels are tested for being ignored by the model's loss
_CLEARLY_LOWER = 0.8  # a shift is clearly better if it brings the log loss below this share
#: Where neither of our losses agrees with the model's, the farther must be off by more than this
#: share. Otherwise it may be the farther only by chance.
_CLEAR_SHARE = 0.25
_OTHER_LOGITS = (
    "The model's own loss is not the log loss of the logits and labels that are calibrated, and "
    "those logits are not the model's as they come. Check that each position's logits are for its "
    "label, and that an encoder-decoder gets its labels: class_axis=-1 sees to both, without an "
    "output_fn."
)


class TokenLabels:
    """Decides once whether a model's logits are for the next token, and shifts labels to match.

    Doubts are reported only if the model ``is_trained``, since an untrained one fits no labels.
    """

    def __init__(self, runner: BatchRunner, *, is_trained: bool) -> None:
        self._runner = runner
        self._pipeline = runner.pipeline
        self._is_trained = is_trained
        #: Whether the logits are for the next token. It is None until a batch has settled that.
        self._needs_shift: bool | None = None
        self._n_labels_like_inputs = 0

    def is_undecided(self, samples: Samples) -> bool:
        """Tell whether these are tokens, and no batch has yet settled how they are labelled."""
        if self._needs_shift is not None or not self._are_tokens(samples):
            return False
        if self._runner.network.takes_outputs:  # without inputs, nothing shows a need to shift
            return False
        # Another call would initialise a lazy module.
        return not any(map(is_lazy, self._runner.network.model.parameters()))

    def decide(self, samples: Samples, batch: Batch) -> None:
        """Decide whether to shift the labels, if this batch shows it. The model may run again."""
        samples, batch = self._fullest_few(samples, self._runner.as_called(batch))
        self._needs_shift = self._judge(samples, batch)

    def aligned(self, samples: Samples, attention_mask: Any) -> Samples:
        """Move each label to the position whose logits predict it."""
        if self._needs_shift and self._are_tokens(samples):
            samples = replace(samples, target=_shifted(samples.target, self._pipeline.task.padding))
        if self._runner.is_causal and isinstance(attention_mask, Tensor):
            samples = self._without_labels_at_padding(samples, attention_mask)
        return samples

    def _without_labels_at_padding(self, samples: Samples, mask: Tensor) -> Samples:
        """Leave out what a causal model predicts from padding, such as a text's first token."""
        task = self._pipeline.task
        target = samples.target
        if task.padding is None or task.regression or samples.output.ndim != 3:
            return samples
        # An output_fn may have dropped the last position, which has no next token.
        if target.shape not in (mask.shape, mask[:, :-1].shape):
            return samples
        is_padding = mask[:, : target.shape[1]].to(target.device) == 0
        return replace(samples, target=target.long().masked_fill(is_padding, task.padding))

    def _are_tokens(self, samples: Samples) -> bool:
        task = self._pipeline.task
        output = samples.output
        if output.ndim != 3 or not isinstance(task, Classes) or task.is_sigmoid(output):
            return False
        return samples.target.shape == output[:, 0].shape

    def _is_counted(self, target: Tensor) -> Tensor:
        """Mark the labels that the calibration counts: neither negative nor padding."""
        padding = self._pipeline.task.padding
        if padding is None:
            padding = PADDING
        return (target >= 0) & (target.long() != padding)

    def _fullest_few(self, samples: Samples, batch: Batch) -> tuple[Samples, Batch]:
        """Cut a large batch down to the samples with the most labels, if its inputs allow."""
        count = max(1, CHUNK_VALUES // samples.values_per_sample)
        inputs = (*batch.args, *batch.kwargs.values())
        can_be_cut = all(isinstance(x, Tensor) and x.shape[:1] == (len(samples),) for x in inputs)
        if count >= len(samples) or not can_be_cut:
            return samples, batch
        fullest = self._is_counted(samples.target).sum(dim=1).topk(count).indices.cpu()
        args = tuple(value[fullest] for value in batch.args)
        kwargs = {name: value[fullest] for name, value in batch.kwargs.items()}
        return samples.take(fullest), batch._replace(args=args, kwargs=kwargs)

    def _judge(self, samples: Samples, batch: Batch) -> bool | None:
        """Tell whether the logits are for the next position's label; None if that is unclear."""
        logits = self._pipeline.logits(samples.output)
        target = samples.target.long()
        is_counted = self._is_counted(target)
        if not is_counted.any() or logits.isnan().any():
            return None
        labels = _Labels(target, is_counted, batch, n_classes=logits.shape[1])
        losses = []
        for for_model in labels.for_model:
            losses += own_losses(self._runner, batch, for_model, logits)
        if not losses:
            return self._judge_without_loss(logits, labels)

        plain_gap = loss_gap(logits, labels.plain, losses)
        shifted_gap = loss_gap(logits, labels.shifted, losses)
        is_clear = _differ_clearly(plain_gap, shifted_gap, losses[0].tolerance)
        if labels.are_next_inputs:  # the data set has shifted them already
            needs_shift = False
        elif is_clear:
            needs_shift = shifted_gap < plain_gap
        else:  # the losses of an untrained model cannot tell, but the labels can
            needs_shift = labels.are_inputs

        gap = shifted_gap if needs_shift else plain_gap
        losses_agree = gap <= 1
        if not losses_agree:
            self._refuse_classes_last(logits, labels, losses)
            self._refuse_ignored_label(batch, logits, labels, needs_shift)
            # A loss that comes with our very logits differs only by smoothing or class weights.
            if self._is_trained and not any(loss.of_our_logits for loss in losses):
                warn(_OTHER_LOGITS)
        return needs_shift and self._shift_allowed_or_raise(is_sure=losses_agree and is_clear)

    def _judge_without_loss(self, logits: Tensor, labels: "_Labels") -> bool | None:
        """Where the labels are the inputs, see whether the model is better at those or the next."""
        if not labels.are_inputs:
            return False
        self._n_labels_like_inputs += int((labels.counted != PADDING).sum())
        if self._n_labels_like_inputs < _FEWEST_REPEATS:
            return None
        plain_loss, _ = mean_and_total_loss(logits, labels.counted)
        shifted_loss, _ = mean_and_total_loss(logits, _shifted(labels.counted, PADDING))
        if shifted_loss < _CLEARLY_LOWER * plain_loss:
            return self._shift_allowed_or_raise(is_sure=False)
        # A model that copies its input has at most half the loss on the labels as they are.
        if self._is_trained and 2 * plain_loss > shifted_loss:
            raise ValueError(
                "The labels equal the model's input, and neither a loss of its own nor its logits "
                "show which position they are for. If it predicts the next token, pass a batch_fn "
                f"whose target is torch.nn.functional.pad(labels[:, 1:], (0, 1), value={PADDING})."
            )
        return False

    def _shift_allowed_or_raise(self, *, is_sure: bool) -> bool:
        """Tell whether the user has allowed a shift, by ``class_axis=-1``.

        If not, it raises an error that asks for that option, unless the need for a shift is only a
        guess about an untrained model.
        """
        if self._pipeline.class_axis == 1 and (is_sure or self._is_trained):
            raise ClassAxisError(
                "Each position's logits are for the next label, as in a causal language model, but "
                "here they would meet the same position's. Pass class_axis=-1 with the logits as "
                "they come."
            )
        return self._pipeline.class_axis == -1

    def _refuse_classes_last(
        self, logits: Tensor, labels: "_Labels", losses: list[OwnLoss]
    ) -> None:
        """Raise if classes and positions are equally many, and swapping them makes losses agree."""
        if logits.shape[1] != logits.shape[2] or self._pipeline.class_axis != 1:
            return
        if loss_gap(logits.transpose(1, 2), labels.plain + labels.shifted, losses) <= 1:
            raise classes_last_error(logits, labels.counted)

    def _refuse_ignored_label(
        self, batch: Batch, logits: Tensor, labels: "_Labels", needs_shift: bool
    ) -> None:
        """Raise if the model's loss ignores a label that is common at the sequences' ends.

        Each such label is tried by giving the model that label at every position. A loss that
        ignores the label is then NaN or 0, so that fewer losses are counted than usual.
        """

        def count_losses(for_model: Tensor) -> int:
            losses = own_losses(self._runner, batch, for_model, logits)
            return sum(loss.value != 0 for loss in losses)

        if needs_shift:
            ends = _shifted(labels.counted, PADDING)[:, [0, -2]]  # a shift pads the last position
        else:
            ends = labels.counted[:, [0, -1]]
        end_labels, counts = ends[ends != PADDING].unique(return_counts=True)
        commonest = end_labels[counts.argsort(descending=True)[:_MOST_TRIED_LABELS]]
        n_usual_losses = count_losses(labels.for_model[0])
        for label in commonest.tolist():
            if count_losses(torch.full_like(labels.for_model[0], label)) < n_usual_losses:
                raise ValueError(ignored_label_problem("The model's own loss", label))


class _Labels:
    """A batch's token labels, in each form that the model's loss may take or mean."""

    def __init__(self, target: Tensor, is_counted: Tensor, batch: Batch, n_classes: int) -> None:
        # Other padding than -100 may be out of range for the model's loss, which on a GPU ends the
        # process. So such labels become class 0.
        is_valid = (target == PADDING) | ((target >= 0) & (target < n_classes))
        valid = target.where(is_valid, 0)
        #: With -100 wherever the calibration leaves a label out.
        self.counted = valid.where(is_counted, PADDING)

        inputs = [tokens.to(target.device) for tokens in _token_inputs(batch)]
        #: Whether every label is the input token of its own position.
        self.are_inputs = _equal_inputs(target, is_counted, inputs, offset=0)
        #: Whether, instead, every label is the input token of the next position.
        self.are_next_inputs = not self.are_inputs and _equal_inputs(
            target, is_counted, inputs, offset=1
        )

        #: The variants to give the model as ``labels``, each in a run of its own.
        self.for_model = _as_long_as_inputs(valid, inputs, batch)
        #: The unshifted variants to take our log loss against. There are two, since the model's
        #: loss may or may not leave out our padding.
        self.plain = [valid, self.counted]
        if self.are_next_inputs:
            # A model that shifts labels itself needs these shifted back. Its loss then lacks the
            # last label, so ours is also taken without that one.
            if len(self.for_model) == 1:
                self.for_model.append(pad(self.for_model[0][:, :-1], (1, 0), value=PADDING))
            self.plain += [pad(labels[:, :-1], (0, 1), value=PADDING) for labels in self.plain]
        #: The same variants, for logits that predict the next position's label.
        self.shifted = [_shifted(labels, PADDING) for labels in self.plain]


def ignored_label_problem(loss: str, label: int) -> str:
    """Word the refusal of a label that a loss leaves out and the calibration would count."""
    return (
        f"{loss} leaves out the label {label}, which the calibration would count. If that is "
        f"padding, pass ignore_index={label} to the rule or the calibrator."
    )


def _differ_clearly(first_gap: float, second_gap: float, tolerance: float) -> bool:
    """Tell whether one of two gaps to the model's loss is so much smaller that it decides."""
    near, far = sorted((first_gap, second_gap))
    if near <= 1:
        return far > 1
    # Neither agrees. The farther must then be 4 times as far as the nearer, and off by _CLEAR_SHARE
    # of the loss, which the division puts into units of the tolerance.
    return far > max(4 * near, _CLEAR_SHARE / tolerance)


def _shifted(labels: Tensor, padding: float | None) -> Tensor:
    """Move each label one position to the front, and pad the last position."""
    if padding is None:
        padding = PADDING
    if not labels.is_floating_point():
        labels = labels.long()  # a narrower dtype may not hold the padding
    return pad(labels[:, 1:], (0, 1), value=padding)


def _token_inputs(batch: Batch) -> list[Tensor]:
    """List the integer ``(N, L)`` inputs, except the labels and any mask of 0s and 1s."""
    tokens = []
    call = moved_to(batch.call, None)  # a function's inputs may still be NumPy arrays
    for name, tensor in named_tensors(call, ""):
        is_integer_matrix = tensor.ndim == 2 and tensor.dtype in (torch.int32, torch.int64)
        if is_integer_matrix and "label" not in name and (tensor > 1).any():
            tokens.append(tensor)
    return tokens


def _equal_inputs(target: Tensor, is_counted: Tensor, inputs: list[Tensor], offset: int) -> bool:
    """Tell whether every counted label is the token ``offset`` positions on, in any one input."""
    for tokens in inputs:
        length = min(target.shape[1], tokens.shape[1] - offset)
        is_compared = is_counted[:, :length]
        if len(tokens) == len(target) and is_compared.any():
            is_equal = target[:, :length] == tokens[:, offset : offset + length]
            if is_equal[is_compared].all():
                return True
    return False


def _as_long_as_inputs(labels: Tensor, inputs: list[Tensor], batch: Batch) -> list[Tensor]:
    """Pad the labels in each way that makes up for positions which an ``output_fn`` cut off."""
    # Compare with the input whose length is nearest to that of the labels.
    n_cut = min((tokens.shape[1] - labels.shape[1] for tokens in inputs), key=abs, default=0)
    if "labels" in batch.kwargs or not 0 < n_cut <= _MOST_CUT:
        return [labels]
    return [pad(labels, (before, n_cut - before), value=PADDING) for before in range(n_cut + 1)]
