"""Which label each token's logits are for, as the model's own loss shows it.

On the first batch the model runs once more with ``labels=``, and its loss is compared with our log
loss, against the labels as they are and shifted by one. The nearer wins, so label smoothing and
class weights do no harm. Without a loss, labels that equal the input are shifted if the model is
clearly better at the next token, and stay if it copies its input; else that is an error.
"""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torch.nn.parameter import is_lazy

from .._data.batches import Batch, named_tensors
from .._errors import ClassAxisError, warn
from .._fit.pipeline import Pipeline
from .._inputs.samples import Rows
from .._math.arrays import CHUNK_VALUES
from .._math.draws import isolated_generators
from .._model.network import uncompiled_code
from .._tasks.base import PADDING, Classes, classes_last_error
from .._torch.modules import intercepted
from .decoder_inputs import signature_of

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
_AUXILIARY_SHARE = 0.02  # what a second loss that it reports, such as a router's, may add


class Loss(NamedTuple):
    """A model's own loss, and the relative error that is no disagreement with ours."""

    value: float
    tolerance: float
    #: Whether it came with the very logits that are calibrated.
    of_our_logits: bool


class Alignment:
    """Decides on the first batch with labels whether they belong to the position before."""

    def __init__(self, model: nn.Module, pipeline: Pipeline) -> None:
        self.model, self.pipeline = model, pipeline
        self._shift: bool | None = None
        self._repeated = 0
        #: Whether to refuse labels that may be for either position. An untrained model's all may.
        self.raises_if_ambiguous = False

    def _has_tokens(self, rows: Rows) -> bool:
        output, task = rows.output, self.pipeline.task
        if output.ndim != 3 or not isinstance(task, Classes) or task.is_sigmoid(output):
            return False
        return rows.target.shape == output[:, 0].shape

    def is_undecided(self, rows: Rows) -> bool:
        """Tell whether these are tokens, and :meth:`decide` has yet to be given some that tell."""
        if self._shift is not None or not self._has_tokens(rows):
            return False
        return not any(map(is_lazy, self.model.parameters()))  # a call would initialise them

    def decide(self, rows: Rows, batch: Batch, call: Callable[[Batch], object]) -> None:
        """Decide on the ``rows`` of ``batch``. ``call`` runs the model once more."""
        self._shift = self._needs_shift(*self._few(rows, batch), call)

    def aligned(self, rows: Rows) -> Rows:
        """Move each label to the position whose logits predict it."""
        if not (self._shift and self._has_tokens(rows)):
            return rows
        return replace(rows, target=_shifted(rows.target, self.pipeline.task.padding))

    def _few(self, rows: Rows, batch: Batch) -> tuple[Rows, Batch]:
        inputs = (*batch.args, *batch.kwargs.values())
        count = max(1, CHUNK_VALUES // rows.values_per_row)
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
        self, rows: Rows, batch: Batch, call: Callable[[Batch], object]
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


def own_losses(
    model: nn.Module, call: Callable[[], object], labels: Tensor, logits: Tensor
) -> list[Loss]:
    """Collect the losses of the modules that take ``labels``, when one call hands them these."""
    takers = {m: s for m in model.modules() if "labels" in (s := signature_of(m)).parameters}
    found: list[Loss] = []

    def with_labels(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given = takers[module].bind_partial(*args, **kwargs).arguments
        if given.get("labels") is None and ("labels" in kwargs or "labels" not in given):
            kwargs = {**kwargs, "labels": labels.clone()}
        result = forward(*args, **kwargs)
        tensors = [t for _, t in named_tensors(result, "") if t.is_floating_point()]
        # A backbone's loss may be about other classes.
        if any(logits.shape[1] in t.shape[1:] for t in tensors) or len(tensors) == 1:
            losses = [float(t) for t in tensors if t.ndim == 0 and t.isfinite()]
            epsilon = max(torch.finfo(t.dtype).eps for t in (*tensors, logits))
            floor = 1e-4 if logits.device.type == "cpu" else 2e-3  # TF32 is coarser
            tolerance = max(floor, 4 * epsilon, _AUXILIARY_SHARE * (len(losses) > 1))
            ours = any(_same_logits(tensor, logits, tolerance) for tensor in tensors)
            found.extend(Loss(loss, tolerance, ours) for loss in losses)
        return result

    if takers:
        routes = {module: functools.partial(with_labels, module) for module in takers}
        # Labels that it cannot take, or a result that the code around it does not expect.
        with (
            suppress(Exception),
            isolated_generators(),
            intercepted(routes),
            uncompiled_code(model.modules()),
        ):
            call()
    return found


def _same_logits(given: Tensor, logits: Tensor, tolerance: float) -> bool:
    forms = [form for form in (logits, logits.movedim(1, -1)) if form.shape == given.shape]
    return any(torch.allclose(form.to(given), given, tolerance, tolerance) for form in forms)


def log_loss(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """Give the mean and the sum of the log loss of the labels that are no padding."""
    total, count = 0.0, 0
    for block in Classes(PADDING).read(logits, labels).blocks():
        total += float(cross_entropy(block.values, block.labels, reduction="sum"))
        count += len(block.labels)
    return (total / count, total) if count else (math.inf, math.inf)


def loss_error(logits: Tensor, ways: list[Tensor], own: list[Loss]) -> float:
    """Give the least gap between our log loss and the model's, where 1 is what rounding does."""
    ours = [value for labels in ways for value in log_loss(logits, labels)]
    return min(
        abs(value - loss.value) / (loss.tolerance * abs(loss.value) + 1e-5)
        for value in ours
        for loss in own
    )
