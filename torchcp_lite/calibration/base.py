"""What every calibrator shares: the checks of its data, the steps of a fit, and the call.

A fit reads a :class:`Labelled`, whose ``sample(n)`` keeps about n *positions* (samples, pixels or
tokens), and whose ``blocks()`` yields them in ``(M, K)`` chunks. A *zero* is a class of probability
exactly 0, and the *floor* is the small probability to which zeros are raised; see ``zeros.py``.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from .._errors import NoSamplesError, warn
from .._inputs import candidates
from .._inputs.arguments import check_instance, check_integer
from .._inputs.logit_checks import check_still_logits, look_like_probabilities, suspect_share
from .._inputs.logits import check_logits, check_same_classes, is_sigmoid, with_class_axis
from .._inputs.values import check_not_empty, check_sample_axis
from .._math.arrays import classes_last, classes_second, map_in_chunks
from .._storage.fitted_module import FitMetadata, FittedModule
from .._tasks.base import Task
from .._tasks.candidates import classification, fixed_classes_error
from .._tasks.classes import Classes
from .._tasks.labelled import Labelled
from .._torch.tensors import (
    ArrayLike,
    as_tensor,
    at_least_float32,
    is_readable,
    on_device_of,
    without_autocast,
)
from . import zeros
from .log_loss import count_mistakes, total_log_loss, true_log_probs

_Self = TypeVar("_Self", bound="Calibrator")

# Where no fit has measured it, the share of outputs that may look like probabilities by chance.
_USUAL_SUSPECT_SHARE_SIGMOID = 0.75
_USUAL_SUSPECT_SHARE_SOFTMAX = 0.05
_FLOOR_WITHOUT_FIT = 1e-12  # for a calibrator that works unfitted, as UndersamplingCorrection does
_FLOOR_POSITIONS = 200_000  # to learn the floor from; more would cost time and change nothing
_TRIAL_POSITIONS = 500  # enough to show whether a calibrator leaves zeros as they are
# A calibrated model is right on all samples with probability exp(-their total log loss). From this
# loss on that is below 1%, so a model that still makes no mistake is underconfident.
_SURPRISING_LOSS = 5.0
_CLEARLY_WORSE = 1.05  # times the model's own log loss, on the very samples of the fit
#: The settings that say what the outputs mean. Turning one on drops a fit that was made without it.
_OUTPUT_SETTINGS = ("padded", "multilabel")


class CalibratorMetadata(FitMetadata, total=False):
    """The plain values that every calibrator's fit may have."""

    #: The size of the class axis: 1 for a single logit.
    classes: int
    #: True in place of ``classes``, where the fit was on padded candidates.
    padded: bool
    #: The share of the calibration samples whose logits looked like probabilities.
    suspect_share: float
    #: Present if the samples had nothing to teach, so that ``transform`` is skipped.
    unchanged: bool
    #: The probability to which zeros are raised.
    zero_floor: float
    #: Present if the floor is applied to all samples, and not only to those with a zero.
    floor_everywhere: bool
    #: Where the model gave zeros, whether none of them was on a true label.
    zeros_never_true: bool
    #: Where the model gave zeros, the share of the true labels that had one.
    labels_at_zero: float


class Calibrator(FittedModule, ABC):
    """The base class of calibrators, which map logits to better calibrated logits.

    To write your own, define :meth:`learn` and :meth:`transform`.

    A calibrator replaces a logit of -inf by a small learnt probability, so that the log loss stays
    finite. Padding under ``padded=True`` keeps its probability of 0. If ``fit`` saw logits of -inf,
    and never for a true class, it assumes that you mask classes on purpose. A wrapper then keeps
    classes with a logit of -inf out of its sets.

    The built-in calibrators leave the logits unchanged if there is nothing to learn from: if all
    samples are of one class, or a confident model is right on all of them.

    Args:
        multilabel: True for independent yes-or-no labels, with a sigmoid for each logit.
        ignore_index: A target value to leave out of the fit.
    """

    fit_metadata: CalibratorMetadata

    #: The share of the calibration samples that it takes, where a rule needs the others.
    learn_share = 0.5
    #: Whether each sample has candidates of its own, in place of fixed classes.
    padded = False
    #: From this many labels on, the calibrator leaves the model unchanged if they have nothing to
    #: teach. So 0 means that it always checks for that, and inf that it always learns.
    _unchanged_from: float = math.inf
    #: With at most this many mistakes for each class, the smoothing of labels may outweigh what the
    #: samples show. The fit is then compared with the unchanged model before it is kept.
    _smoothing_mistakes = 0
    #: Whether it can learn from any increasing score, such as a similarity between 0 and 1.
    _takes_any_scale = False
    #: Whether it treats all columns alike, as padded candidates need.
    _takes_candidates = False

    def __init__(self, *, multilabel: bool = False, ignore_index: int | None = None) -> None:
        super().__init__()
        self.multilabel = bool(multilabel)
        if ignore_index is not None:
            ignore_index = check_integer(ignore_index, "ignore_index")
        self.ignore_index = ignore_index

    @abstractmethod
    def learn(self, data: Labelled) -> None:
        """Learn the parameters, and save them with :meth:`store`. ``fit`` calls this method.

        Args:
            data: The calibration set, already validated. ``data.flat()`` returns its ``(M, K)``
                logits, their labels and any weights. M counts samples, or pixels if there are any.
        """

    @abstractmethod
    def transform(self, logits: Tensor) -> Tensor:
        """Calibrate ``(M, K)`` logits; K is 1 for a single logit.

        Args:
            logits: The logits to calibrate.
        """

    @property
    def learns(self) -> bool:
        """Whether it needs samples to learn from."""
        return True

    @property
    def _learns(self) -> bool:  # the name by which FittedModule asks
        return self.learns

    @property
    def _n_classes(self) -> int:
        """The size of the class axis in the fit: 1 for a single logit."""
        return self.fit_metadata["classes"]

    @property
    def _labels_at_zero(self) -> float:
        """The share of its samples whose label the model gave a probability of 0."""
        return float(self.fit_metadata.get("labels_at_zero", 0))

    @property
    def task(self) -> Classes:
        """The kind of outputs and targets that it takes."""
        return classification(self.multilabel, self.ignore_index, self.padded)

    def fit(
        self: _Self, logits: ArrayLike, target: ArrayLike, *, weights: ArrayLike | None = None
    ) -> _Self:
        """Learn from the logits and labels of samples that the model was not trained on.

        Args:
            logits: The model's logits on the calibration set: ``(N, K, ...)``, or ``(N,)`` for one
                logit.
            target: The class of each sample or pixel; for multi-label, a 0 or 1 for each logit.
            weights: How many times each sample counts. A weight of 2 counts it twice.
        """
        values = as_tensor(logits, "logits")
        data = self.task.read(values, target, weights)
        check_not_empty(len(data))
        check_logits(data.values, self.multilabel)
        self.task.check_scale(values.detach(), from_logits=True, any_scale=self._takes_any_scale)
        data = _with_weights_as_counts(data)
        if not data.has_positions():
            raise NoSamplesError(
                "Got no samples to learn from: every target is ignore_index or has a weight of 0."
            )
        with self._transaction():
            self._fit_checked(zeros.with_masks_as_zeros(data))
            suspects = look_like_probabilities(values.detach(), self.multilabel)
            self.fit_metadata["suspect_share"] = suspect_share(suspects)
            if self.learns:
                self._warn_if_one_label(data)
        return self

    def _fit_checked(self, data: Labelled) -> None:
        """Fit to data that :meth:`fit`, or a calibrator that holds this one, has checked."""
        with (
            self._transaction(),
            torch.no_grad(),
            without_autocast(data.values.device),
        ):
            self._forget()
            self._learn_or_keep(data)
            if self.padded:
                # Candidates come in any number, and padding must keep its probability of 0.
                self.fit_metadata = {**self.fit_metadata, "padded": True}
            else:
                self.fit_metadata = {**self.fit_metadata, "classes": data.classes}
                self.fit_metadata |= self._learn_floor(data)
            self._take_snapshot()

    def _learn_or_keep(self, data: Labelled) -> None:
        """Learn from the samples, or leave the model unchanged if they have nothing to teach."""
        if data.labels.numel() < self._unchanged_from:
            self.learn(data)
            return
        if self._only_label(data) is not None:
            self._keep_unchanged(data)
            return
        few_mistakes = self._smoothing_mistakes * max(2, data.classes)
        n_mistakes = count_mistakes(data, few_mistakes)
        if n_mistakes > few_mistakes:
            self.learn(data)
            return

        # The model is right on nearly all samples, so a fit may well do harm. It is tried only if
        # the samples show some fault, and kept only if its log loss stands up to the model's.
        model_loss = total_log_loss(data, calibrate=None)
        if n_mistakes > 0:
            loss_to_beat = model_loss * _CLEARLY_WORSE
        elif model_loss >= _SURPRISING_LOSS:
            loss_to_beat = model_loss
        else:
            self._keep_unchanged(data)
            return
        self.learn(data)
        fit_is_good = total_log_loss(data, self.transform) < loss_to_beat
        if not fit_is_good:
            self._keep_unchanged(data)

    def _keep_unchanged(self, data: Labelled) -> None:
        """Make the fit that changes no probability.

        It learns all the same, so that the subclass has its buffers. The key "unchanged" then makes
        prediction skip ``transform``.
        """
        self.learn(data)
        self.fit_metadata = {**self.fit_metadata, "unchanged": True}

    def _only_label(self, data: Labelled) -> int | None:
        """Give the label of all samples if they share one, and otherwise None."""
        if self.padded and not self.multilabel:
            # The label is then the column of the right candidate, which may well always be first.
            return None
        seen: set[int] = set()
        for block in data.pooled().blocks():
            lowest, highest = block.labels.aminmax()
            seen.update((int(lowest), int(highest)))
            if len(seen) > 1:
                return None
        return seen.pop()

    def _warn_if_one_label(self, data: Labelled) -> None:
        label = self._only_label(data)
        if label is not None:
            warn(
                f"Every calibration sample has the label {label}, so {type(self).__name__} has "
                "nothing to learn from. Use samples of every class; shuffle data that is "
                "sorted by class."
            )

    def _learn_floor(self, data: Labelled) -> CalibratorMetadata:
        """Find the floor for probabilities of 0, and note how often the model's zeros came true."""
        n_classes = 2 if data.sigmoid else data.classes
        # Where the samples cannot tell, a zero is worth half a sample, shared among the classes.
        default_floor = 0.5 / (n_classes * data.labels.numel())
        if not zeros.has_zeros(data.values, data.sigmoid):
            return {"zero_floor": default_floor}

        data = data.sample(_FLOOR_POSITIONS)
        log_probs, _ = true_log_probs(data, calibrate=None)
        share = float((log_probs <= zeros.ZERO).double().mean())
        zero_facts: CalibratorMetadata = {"zeros_never_true": share == 0, "labels_at_zero": share}
        if not self._leaves_zeros(data):
            return {"zero_floor": default_floor, **zero_facts}

        few = data.sample(max(1, _FLOOR_POSITIONS // data.classes))
        typical_logits = self._before_floor(at_least_float32(classes_last(few.values)))
        if data.sigmoid:
            typical_logits = with_class_axis(typical_logits.reshape(-1, 1))
        log_probs, weights = true_log_probs(data, self._before_floor)
        floor = zeros.best_floor(log_probs, weights, typical_logits)
        return {"zero_floor": floor, "floor_everywhere": True, **zero_facts}

    def _leaves_zeros(self, data: Labelled) -> bool:
        """Tell whether any probability is still 0 once the data is calibrated."""
        few = data.sample(_TRIAL_POSITIONS)
        if zeros.has_zeros(few.flat().values, data.sigmoid):
            data = few  # these have zeros to try, so the other positions need not be calibrated
        return any(
            zeros.has_zeros(self._before_floor(block.values), data.sigmoid)
            for block in data.blocks()
        )

    def forward(self, logits: ArrayLike) -> Tensor:
        """Return calibrated logits of the same shape, in float32 or float64.

        Args:
            logits: Logits of shape ``(N, K, ...)``, or ``(N,)`` for one logit.
        """
        values = self._read(logits)
        # A server's usual call is one sample that needs no converting, reshaping or chunks.
        if values is logits and values.ndim == 2 and is_readable(values) and len(values) == 1:
            return self._calibrated(values)
        lacks_class_axis = values.ndim == 1
        if lacks_class_axis:
            values = values[:, None]
        result = map_in_chunks(self._calibrated, classes_last(values))
        result = classes_second(result, values)
        if lacks_class_axis:
            result = result[:, 0]
        return on_device_of(logits, result)

    def _read(self, logits: ArrayLike) -> Tensor:
        """Check new logits against the fit, and give them as a tensor."""
        if self.learns:
            self._require_fit()
        values = as_tensor(logits, "logits")
        check_sample_axis(values, "logits")
        if "classes" in self.fit_metadata:
            check_same_classes(values, self.fit_metadata["classes"])
        check_still_logits(values, self.multilabel, self._usual_suspect_share(values))
        if self.padded:  # the setting and not the task, since compiled code cannot build a task
            return candidates.masked(values, self.multilabel)
        return values

    def _usual_suspect_share(self, logits: Tensor) -> float | None:
        """Give the share of samples whose logits look like probabilities by chance, if known."""
        if len(self.fit_metadata) > 0:
            return self.fit_metadata.get("suspect_share")
        if is_sigmoid(logits, self.multilabel):
            return _USUAL_SUSPECT_SHARE_SIGMOID
        return _USUAL_SUSPECT_SHARE_SOFTMAX

    def _calibrated(self, logits: Tensor) -> Tensor:
        """Calibrate ``(M, K)`` logits, and raise their zeros to the floor."""
        logits = self._before_floor(at_least_float32(logits))
        if "zero_floor" in self.fit_metadata:
            floor = self.fit_metadata["zero_floor"]
        elif self.fitted:
            # Two kinds of fit have no floor. Padding must keep its probability of 0. And with a fit
            # that was saved in format 1, the rule's threshold was set on logits without a floor.
            return logits
        else:
            floor = _FLOOR_WITHOUT_FIT
        sigmoid = is_sigmoid(logits, self.multilabel)
        everywhere = "floor_everywhere" in self.fit_metadata
        return zeros.raise_to_floor(logits, sigmoid, floor, everywhere=everywhere)

    def _before_floor(self, logits: Tensor) -> Tensor:
        """Calibrate ``(M, K)`` logits without the floor, so that a zero may still be zero."""
        if "unchanged" in self.fit_metadata:
            return logits
        return self.transform(logits)

    def _with_masks(self, logits: Tensor, calibrated: Tensor) -> Tensor:
        """Put the model's zeros back into the calibrated logits, if they are taken for masks.

        A rule gets these logits, so that masked classes stay out of its sets. Zeros are taken for
        masks if none came true in the fit, or if there is no fit to tell.
        """
        zeros_are_masks = self.fit_metadata.get("zeros_never_true", not self.fitted)
        if not zeros_are_masks:
            return calibrated
        logits = logits.to(calibrated)
        masked = zeros.is_zero(logits, is_sigmoid(logits, self.multilabel))
        return logits.where(masked, calibrated)

    def _for_task(self: _Self, task: Task) -> _Self:
        """Give a calibrator that has the task's settings: this one, changed in place, or a copy.

        It is a copy where the change would affect a calibrator that works already, and so may be in
        use elsewhere: one that is fitted, or that needs no fit.
        """
        to_change = self._calibrators_to_change(task)
        may_be_in_use = any(member.fitted or not member.learns for member in to_change)
        calibrator = self
        if may_be_in_use:
            calibrator = copy.deepcopy(self)
        calibrator._set_task(task)
        return calibrator

    def _set_task(self, task: Task) -> None:
        """Take on the task's padded, multilabel and ignore_index, also in calibrators within."""
        self._check_takes(task)
        for member in self._calibrators_to_change(task):
            for name in member._missing_settings(task):
                member._forget()
                setattr(member, name, True)
            if member._may_take_ignore_index():
                member.ignore_index = task.ignore_index

    def _check_takes(self, task: Task) -> None:
        """Raise for padded candidates, unless this calibrator treats all columns alike."""
        if task.padded and not self._takes_candidates:
            raise fixed_classes_error(type(self).__name__)

    def _calibrators_to_change(self, task: Task) -> list["Calibrator"]:
        """List the calibrators, of this one and those within, that :meth:`_set_task` changes."""
        to_change = []
        for module in self.modules():
            if not isinstance(module, Calibrator):
                continue
            gains_ignore_index = task.ignore_index is not None and module._may_take_ignore_index()
            if gains_ignore_index or module._missing_settings(task):
                to_change.append(module)
        return to_change

    def _missing_settings(self, task: Task) -> list[str]:
        """Name the settings that are on in the task, and off here."""
        return [
            name for name in _OUTPUT_SETTINGS if getattr(task, name) and not getattr(self, name)
        ]

    def _may_take_ignore_index(self) -> bool:
        return self.ignore_index is None and not self.fitted

    def _members(self, calibrators: Sequence["Calibrator"], name: str) -> nn.ModuleList:
        """Check the calibrators to hold within this one, and give them all the same task.

        ``name`` is the argument that they came in, for messages.
        """
        if isinstance(calibrators, Calibrator) or len(calibrators) == 0:
            raise TypeError(f"{name} must be a non-empty list of calibrators, got {calibrators!r}.")
        for calibrator in calibrators:
            check_instance(calibrator, f"Each of {name}", Calibrator, "PlattScaling()")
            self._check_takes(calibrator.task)
        if len(set(calibrators)) < len(calibrators):
            raise ValueError(f"{name} holds one object twice; give each place its own.")
        task = self._common_task(calibrators)
        self._set_task(task)
        members = nn.ModuleList()
        for calibrator in calibrators:
            if not calibrator.learns:
                # The user may also use it elsewhere, and our fit would fix its number of classes.
                calibrator = copy.deepcopy(calibrator)
            members.append(calibrator._for_task(task))
        return members

    def _common_task(self, calibrators: Sequence["Calibrator"]) -> Classes:
        """Give the task that follows from the settings of this calibrator and the others."""
        members = (self, *calibrators)
        ignore_indices = {member.ignore_index for member in members} - {None}
        if len(ignore_indices) > 1:
            raise ValueError(
                f"{type(self).__name__} and its calibrators have different values of ignore_index, "
                f"{ignore_indices}, but read the same targets. Give it once."
            )
        multilabel = any(member.multilabel for member in members)
        return classification(multilabel, next(iter(ignore_indices), None))


def _with_weights_as_counts(data: Labelled) -> Labelled:
    """Scale small weights up to a mean of 1.

    Smoothing counts samples, so weights that sum to 1 must not pass for a single sample.
    """
    if data.weights is None or not data.weights.any():
        return data
    mean_weight = data.weights[data.weights > 0].mean()
    return replace(data, weights=data.weights / mean_weight.clamp(max=1))
