"""Which label each token's logits are for, as the model's own loss shows it.

On the first batch the model runs once more with ``labels=``, and its loss is compared with our log
loss, against the labels as they are and shifted by one. The nearer wins, so label smoothing and
class weights do no harm. Without a loss, labels that equal the input are shifted if the model is
clearly better at the next token, and stay if it copies its input; else that is an error.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.parameter import is_lazy

from .._data.batches import Batch
from .._errors import ClassAxisError, warn
from .._fit.pipeline import Pipeline
from .._inputs.containers import named_tensors
from .._inputs.samples import Samples
from .._math.arrays import CHUNK_VALUES
from .._tasks.base import PADDING
from .._tasks.classes import Classes, classes_last_error
from .own_loss import log_loss, loss_error, own_losses

_MOST_CUT = 2  # positions that an output_fn may have cut off, such as [CLS] and [SEP]
_FEWEST_REPEATS = 4  # fewer labels may equal their inputs by chance
_MOST_MARKS = 4
_CLEARLY_LOWER = 0.8
_OTHER_LOGITS = (
    "The model's own loss is not the log loss of the logits and labels that are calibrated, and "
    "those logits are not the model's as they come. Check that each position's logits are for its "
    "label, and that an encoder-decoder gets its labels: class_axis=-1 sees to both, without an "
    "output_fn."
)
_CLEAR_SHARE = 0.25  # a loss that is off by less may be the nearer or the farther by chance


class Alignment:
    """Decides on the first batch with labels whether they belong to the position before."""

    def __init__(self, model: nn.Module, pipeline: Pipeline) -> None:
        self.model, self.pipeline = model, pipeline
        self._shift: bool | None = None
        self._repeated = 0
        #: Whether to refuse labels that may be for either position. An untrained model's all may.
        self.raises_if_ambiguous = False

    def _has_tokens(self, rows: Samples) -> bool:
        output, task = rows.output, self.pipeline.task
        if output.ndim != 3 or not isinstance(task, Classes) or task.is_sigmoid(output):
            return False
        return rows.target.shape == output[:, 0].shape

    def is_undecided(self, rows: Samples) -> bool:
        """Tell whether these are tokens, and :meth:`decide` has yet to be given some that tell."""
        if self._shift is not None or not self._has_tokens(rows):
            return False
        return not any(map(is_lazy, self.model.parameters()))  # a call would initialise them

    def decide(self, rows: Samples, batch: Batch, call: Callable[[Batch], object]) -> None:
        """Decide on the ``rows`` of ``batch``. ``call`` runs the model once more."""
        self._shift = self._needs_shift(*self._few(rows, batch), call)

    def aligned(self, rows: Samples) -> Samples:
        """Move each label to the position whose logits predict it."""
        if not (self._shift and self._has_tokens(rows)):
            return rows
        return replace(rows, target=_shifted(rows.target, self.pipeline.task.padding))

    def _few(self, rows: Samples, batch: Batch) -> tuple[Samples, Batch]:
        inputs = (*batch.args, *batch.kwargs.values())
        count = max(1, CHUNK_VALUES // rows.values_per_sample)
        if count >= len(rows) or not all(
            isinstance(value, Tensor) and value.shape[:1] == (len(rows),) for value in inputs
        ):
            return rows, batch
        fullest = self._counted(rows.target).sum(dim=1).topk(count).indices.cpu()
        args = tuple(value[fullest] for value in batch.args)
        kwargs = {name: value[fullest] for name, value in batch.kwargs.items()}
        return rows.take(fullest), batch._replace(args=args, kwargs=kwargs)

    def _counted(self, target: Tensor) -> Tensor:
        mark = self.pipeline.task.padding
        return (target >= 0) & (target.long() != (PADDING if mark is None else mark))

    def _needs_shift(
        self, rows: Samples, batch: Batch, call: Callable[[Batch], object]
    ) -> bool | None:
        """Tell whether the labels are for the position before; None if this batch cannot."""
        logits, target = self.pipeline.logits(rows.output), rows.target.long()
        counted, classes = self._counted(target), logits.shape[1]
        if not counted.any() or logits.isnan().any():
            return None
        # Another mark may be out of range for the model's loss, which on a GPU ends the process.
        labels = target.where((target == PADDING) | ((target >= 0) & (target < classes)), 0)
        inputs = [t.to(target.device) for t in _token_inputs(batch)]
        repeats, ahead = (_are_inputs(target, counted, inputs, step) for step in (0, 1))
        ways = [labels, labels.where(counted, PADDING)]  # its loss may or may not know the mark
        tried = _as_long_as(labels, inputs, batch)
        if ahead := ahead and not repeats:  # the data set has shifted them, and a loss may again
            tried += [pad(tried[0][:, :-1], (1, 0), value=PADDING)] * (len(tried) == 1)
            ways += [pad(way[:, :-1], (0, 1), value=PADDING) for way in ways]
        run = functools.partial(call, batch)
        own = [loss for given in tried for loss in own_losses(self.model, run, given, logits)]
        if not own:
            return self._without_loss(logits, ways[1], repeats)
        later = [_shifted(way, PADDING) for way in ways]
        plain, shifted = loss_error(logits, ways, own), loss_error(logits, later, own)
        near, far = sorted((plain, shifted))
        clear = far > 1 if near <= 1 else far > max(4 * near, _CLEAR_SHARE / own[0].tolerance)
        # Where the losses cannot tell, as of an untrained model, the labels do.
        shift = not ahead and (shifted < plain if clear else repeats)
        matches = (shifted if shift else plain) <= 1
        if not matches:
            square = classes == logits.shape[2] and self.pipeline.class_axis == 1
            if square and loss_error(logits.transpose(1, 2), ways + later, own) <= 1:
                raise classes_last_error(logits, target)
            self._refuse_ignored_label(run, logits, (later if shift else ways)[1], tried[0], shift)
            # Of the same logits, a loss that differs has only smoothing or class weights.
            if self.raises_if_ambiguous and not any(loss.of_our_logits for loss in own):
                warn(_OTHER_LOGITS)
        return shift and self._may_shift(sure=matches and clear)

    def _may_shift(self, *, sure: bool) -> bool:
        if self.pipeline.class_axis == 1 and (sure or self.raises_if_ambiguous):
            raise ClassAxisError(
                "Each position's logits are for the next label, as in a causal language model, but "
                "here they would meet the same position's. Pass class_axis=-1 with the logits as "
                "they come."
            )
        return self.pipeline.class_axis == -1

    def _refuse_ignored_label(
        self, run: Callable[[], object], logits: Tensor, labels: Tensor, given: Tensor, shift: bool
    ) -> None:
        """Try the labels at the sequences' ends: of one that it ignores, a loss is NaN or 0."""

        def losses(label: int) -> list[float]:
            found = own_losses(self.model, run, torch.full_like(given, label), logits)
            return [loss.value for loss in found if loss.value]

        ends = labels[:, [0, -1 - shift]]
        marks, counts = ends[ends != PADDING].unique(return_counts=True)
        usual = sum(bool(loss.value) for loss in own_losses(self.model, run, given, logits))
        for mark in marks[counts.argsort(descending=True)[:_MOST_MARKS]].tolist():
            if len(losses(mark)) < usual:
                raise ValueError(ignored_label_problem("The model's own loss", mark))

    def _without_loss(self, logits: Tensor, labels: Tensor, repeats: bool) -> bool | None:
        """Where the labels are the inputs, see whether it is better at those or at the next."""
        if not repeats:
            return False
        self._repeated += int((labels != PADDING).sum())
        if self._repeated < _FEWEST_REPEATS:
            return None
        same, following = (log_loss(logits, way)[0] for way in (labels, _shifted(labels, PADDING)))
        if following < _CLEARLY_LOWER * same:
            return self._may_shift(sure=False)
        if 2 * same > following and self.raises_if_ambiguous:
            raise ValueError(
                "The labels equal the model's input, and neither a loss of its own nor its logits "
                "show which position they are for. If it predicts the next token, pass a batch_fn "
                f"whose target is torch.nn.functional.pad(labels[:, 1:], (0, 1), value={PADDING})."
            )
        return False


def ignored_label_problem(loss: str, label: int) -> str:
    """Word the refusal of a label that a loss leaves out and the calibration would count."""
    return (
        f"{loss} leaves out the label {label}, which the calibration would count. If that is "
        f"padding, pass ignore_index={label} to the rule or the calibrator."
    )


def _shifted(labels: Tensor, mark: float | None) -> Tensor:
    wide = labels if labels.is_floating_point() else labels.long()
    return pad(wide[:, 1:], (0, 1), value=PADDING if mark is None else mark)


def _token_inputs(batch: Batch) -> list[Tensor]:
    """List the integer ``(N, L)`` inputs, but for labels and masks."""
    return [
        tensor
        for name, tensor in named_tensors((batch.args, batch.kwargs), "")
        if tensor.ndim == 2
        and tensor.dtype in (torch.int32, torch.int64)
        and "label" not in name
        and (tensor > 1).any()
    ]


def _are_inputs(target: Tensor, counted: Tensor, inputs: list[Tensor], step: int) -> bool:
    """Tell whether every label is the input token ``step`` positions on."""
    for tokens in inputs:
        length = min(target.shape[1], tokens.shape[1] - step)
        mask = counted[:, :length]
        if len(tokens) == len(target) and mask.any():
            same = target[:, :length] == tokens[:, step : step + length]
            if same[mask].all():
                return True
    return False


def _as_long_as(labels: Tensor, inputs: list[Tensor], batch: Batch) -> list[Tensor]:
    """Pad the labels in each way that makes up for positions which were cut off."""
    cut = min((t.shape[1] - labels.shape[1] for t in inputs), key=abs, default=0)
    if "labels" in batch.kwargs or not 0 < cut <= _MOST_CUT:
        return [labels]
    return [pad(labels, (before, cut - before), value=PADDING) for before in range(cut + 1)]
