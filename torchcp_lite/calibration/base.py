"""What every calibrator shares: reading its data, and the shape of its answer."""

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
from .._math.arrays import classes_last, classes_second, map_rows
from .._storage.fitted_module import FittedModule
from .._tasks.base import Task
from .._tasks.candidates import classification, fixed_classes_error
from .._tasks.classes import Classes
from .._tasks.labelled import Labelled
from .._torch.tensors import (
    ArrayLike,
    as_tensor,
    is_readable,
    on_device_of,
    widen,
    without_autocast,
)
from . import zeros
from .log_loss import count_mistakes, total_log_loss, true_log_probs

_Self = TypeVar("_Self", bound="Calibrator")

# Without a fit: how many single logits, and how many rows of them, may look like probabilities.
_SUSPECT_LOGITS, _SUSPECT_ROWS = 0.75, 0.05
_FLOOR_WITHOUT_FIT = 1e-12
_FLOOR_POSITIONS = 200_000  # more would cost time and change nothing
# A calibrated model is right on all samples with probability exp(-their total log loss).
_SURPRISING_LOSS = 5.0
_CLEARLY_WORSE = 1.05  # times the model's own log loss, on the very samples of the fit


class Calibrator(FittedModule, ABC):
    """Maps logits to logits of the same shape, whose probabilities are closer to the truth.

    To write your own, define :meth:`learn` and :meth:`transform`, and keep the fit with ``store``.

    Where a calibrator would leave a probability of exactly 0, all are raised to a small learnt
    floor, so that the log loss is finite. Zeros that never came true in the fit are taken for
    masks, and stay out of a wrapper's sets. If all samples are of one class, or a confident model
    is right on all of them, the built-in calibrators leave the model unchanged.

    Args:
        multilabel: Each logit is a label of its own, under a sigmoid.
        ignore_index: A target value that marks positions to leave out of the fit.
    """

    #: The share of the calibration rows that it takes, where a rule needs the others.
    learn_share = 0.5
    #: From how many samples on it leaves the model unchanged, where they have nothing to teach.
    _unchanged_from: float = math.inf
    #: Up to how many mistakes for each class its smoothing may outweigh what the samples show.
    _smoothing_mistakes = 0
    #: Whether it can learn from any increasing score, such as a similarity between 0 and 1.
    _takes_any_scale = False
    #: Whether it treats all columns alike, as padded candidates need, and whether it has those.
    _takes_candidates = padded = False

    def __init__(self, *, multilabel: bool = False, ignore_index: int | None = None) -> None:
        super().__init__()
        self.multilabel = bool(multilabel)
        self.ignore_index = (
            None if ignore_index is None else check_integer(ignore_index, "ignore_index")
        )

    @abstractmethod
    def learn(self, data: Labelled) -> None:
        """Fit to checked data.

        Args:
            data: The calibration set. Its ``flat()`` gives ``(M, K)`` logits, their labels and any
                weights.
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
    def _learns(self) -> bool:
        return self.learns

    @property
    def _labels_at_zero(self) -> float:
        """The share of its samples whose label the model gave a probability of 0."""
        return float(self.fit_metadata.get("labels_at_zero", 0))

    @property
    def task(self) -> Classes:
        """The kind of outputs and targets that it takes."""
        return classification(self.multilabel, self.ignore_index, self.padded)

    def _set_task(self, task: Task) -> None:
        """Take on, here and in the calibrators within, what the caller knows about the targets."""
        if task.padded and not self._takes_candidates:
            raise fixed_classes_error(type(self).__name__)
        for part in self._unlike(task):
            if task.padded and not part.padded:
                part._forget()
                part.padded = True
            if task.multilabel and not part.multilabel:
                part._forget()
                part.multilabel = True
            if part.ignore_index is None and not part.fitted:
                part.ignore_index = task.ignore_index

    def _unlike(self, task: Task) -> list["Calibrator"]:
        """List the calibrators within that :meth:`_set_task` would change."""
        marked = task.ignore_index is not None
        return [
            part
            for part in self.modules()
            if isinstance(part, Calibrator)
            and (
                (task.multilabel and not part.multilabel)
                or (task.padded and not part.padded)
                or (marked and part.ignore_index is None and not part.fitted)
            )
        ]

    def _for_task(self: _Self, task: Task) -> _Self:
        """Give this calibrator the task, or a copy of it if it may be in use as it is."""
        in_use = any(part.fitted or not part.learns for part in self._unlike(task))
        own = copy.deepcopy(self) if in_use else self
        own._set_task(task)
        return own

    def _members(self, calibrators: Sequence["Calibrator"], name: str) -> nn.ModuleList:
        """The calibrators to hold within this one, all agreed on what the targets are."""
        if isinstance(calibrators, Calibrator) or len(calibrators) == 0:
            raise TypeError(f"{name} must be a non-empty list of calibrators, got {calibrators!r}.")
        for calibrator in calibrators:
            check_instance(calibrator, f"Each of {name}", Calibrator, "PlattScaling()")
            if calibrator.padded:
                raise fixed_classes_error(type(self).__name__)
        if len(set(calibrators)) < len(calibrators):
            raise ValueError(f"{name} holds one object twice; give each place its own.")
        marks = {part.ignore_index for part in (self, *calibrators)} - {None}
        if len(marks) > 1:
            raise ValueError(
                f"{type(self).__name__} and its calibrators have different values of ignore_index, "
                f"{marks}, but read the same targets. Give it once."
            )
        multilabel = any(part.multilabel for part in (self, *calibrators))
        self._set_task(task := classification(multilabel, next(iter(marks), None)))
        # One that needs no fit may be shared, and fitting this one would tie it to a class count.
        return nn.ModuleList(
            (c if c.learns else copy.deepcopy(c))._for_task(task) for c in calibrators
        )

    def fit(
        self: _Self, logits: ArrayLike, target: ArrayLike, *, weights: ArrayLike | None = None
    ) -> _Self:
        """Learn from held-out ``logits`` and their labels. A weight of 2 counts a sample twice.

        Args:
            logits: The model's logits on the calibration set: ``(N, K, ...)``, or ``(N,)`` for one
                logit.
            target: The class of each sample or pixel; for multi-label, a 0 or 1 for each logit.
            weights: How many times each sample counts.
        """
        values = as_tensor(logits, "logits")
        data = self.task.read(values, target, weights)
        check_not_empty(len(data))
        check_logits(data.values, self.multilabel)
        self.task.check_scale(values.detach(), from_logits=True, any_scale=self._takes_any_scale)
        if data.weights is not None and data.weights.any():
            # Smoothing counts rows, so weights that sum to 1 must not pass for one row.
            mean = data.weights[data.weights > 0].mean()
            data = replace(data, weights=data.weights / mean.clamp(max=1))
        if not data.has_positions():
            raise NoSamplesError(
                "Got no samples to learn from: every target is ignore_index or has a weight of 0."
            )
        with self._transaction():
            self._fit_checked(zeros.with_masks_as_zeros(data))
            suspects = look_like_probabilities(values.detach(), self.multilabel)
            self.fit_metadata["suspect_share"] = suspect_share(suspects)
            if self.learns and (label := self._only_label(data)) is not None:
                warn(
                    f"Every calibration sample has the label {label}, so {type(self).__name__} has "
                    "nothing to learn from. Use samples of every class; shuffle data that is "
                    "sorted by class."
                )
        return self

    def _fit_checked(self, data: Labelled) -> None:
        """:meth:`fit` for a calibrator within another, which has checked the data already."""
        with (
            self._transaction(),
            torch.no_grad(),
            without_autocast(data.values.device),
        ):
            self._forget()
            self._learn_or_keep(data)
            # Candidates come in any number, and what is none must keep a probability of 0.
            own = {"padded": True} if self.padded else {"classes": data.classes}
            self.fit_metadata = {**self.fit_metadata, **own}
            self.fit_metadata |= {} if self.padded else self._learn_floor(data)
            self._take_snapshot()

    def _learn_or_keep(self, data: Labelled) -> None:
        """Learn, unless the samples are of one class, or show no fault in a model that is right."""
        if data.labels.numel() < self._unchanged_from:
            return self.learn(data)
        if self._only_label(data) is not None:
            return self._keep_unchanged(data)
        most = self._smoothing_mistakes * max(2, data.classes)
        if (mistakes := count_mistakes(data, most)) > most:
            return self.learn(data)
        if (own_loss := total_log_loss(data, None)) >= _SURPRISING_LOSS or mistakes:
            self.learn(data)
            if total_log_loss(data, self.transform) < own_loss * (
                _CLEARLY_WORSE if mistakes else 1
            ):
                return None
        return self._keep_unchanged(data)

    def _only_label(self, data: Labelled) -> int | None:
        """Give the label of all samples, if they share one. The right candidate is often first."""
        if self.padded and not self.multilabel:
            return None
        seen: set[int] = set()
        for block in data.pooled().blocks():
            seen |= set(map(int, block.labels.aminmax()))
            if len(seen) > 1:
                return None
        return seen.pop()

    def _keep_unchanged(self, data: Labelled) -> None:
        """Make the fit that changes no probability."""
        self.learn(data)
        self.fit_metadata = {**self.fit_metadata, "unchanged": True}

    def _learn_floor(self, data: Labelled) -> dict[str, float]:
        classes = 2 if data.sigmoid else data.classes
        unseen = {"zero_floor": 0.5 / (classes * data.labels.numel())}
        if not zeros.has_zeros(data.values, data.sigmoid):
            return unseen
        data = data.sample(_FLOOR_POSITIONS)
        share = float((true_log_probs(data, None)[0] <= zeros.ZERO).double().mean())
        found = {"zeros_never_true": share == 0, "labels_at_zero": share}
        few = data.sample(500)  # they show whether this calibrator leaves zeros as they are
        tried = few if zeros.has_zeros(few.flat().values, data.sigmoid) else data
        if not any(zeros.has_zeros(self._unlifted(b.values), data.sigmoid) for b in tried.blocks()):
            return unseen | found
        few = data.sample(max(1, _FLOOR_POSITIONS // data.classes))
        some = self._unlifted(widen(classes_last(few.values)))
        some = with_class_axis(some.reshape(-1, 1)) if data.sigmoid else some
        floor = zeros.best_floor(*true_log_probs(data, self._unlifted), some)
        return {"zero_floor": floor, "floor_everywhere": True, **found}

    def _unlifted(self, logits: Tensor) -> Tensor:
        """Calibrated ``(M, K)`` logits, in which a zero may still be zero."""
        return logits if "unchanged" in self.fit_metadata else self.transform(logits)

    def _calibrated(self, logits: Tensor) -> Tensor:
        fit, logits = self.fit_metadata, self._unlifted(widen(logits))
        if fit and "zero_floor" not in fit:  # padded, or of format 1, whose rule saw the zeros
            return logits
        floor, sigmoid = (
            fit.get("zero_floor", _FLOOR_WITHOUT_FIT),
            is_sigmoid(logits, self.multilabel),
        )
        return zeros.lifted(logits, sigmoid, floor, everywhere="floor_everywhere" in fit)

    def _with_masks(self, logits: Tensor, calibrated: Tensor) -> Tensor:
        """For a rule: zeros that never came true in the fit stay zero, and so stay out of sets."""
        if not self.fit_metadata.get("zeros_never_true", not self.fit_metadata):
            return calibrated
        logits = logits.to(calibrated)
        return logits.where(zeros.is_zero(logits, is_sigmoid(logits, self.multilabel)), calibrated)

    def forward(self, logits: ArrayLike) -> Tensor:
        """Calibrated logits in the shape of ``logits``, in float32 or float64.

        Args:
            logits: Logits of shape ``(N, K)``, or ``(N,)`` for one logit.
        """
        values = self._read(logits)
        if values is logits and values.ndim == 2 and is_readable(values) and len(values) == 1:
            return self._calibrated(values)  # a server's usual call
        columns = values[:, None] if values.ndim == 1 else values
        result = map_rows(self._calibrated, classes_last(columns))
        result = classes_second(result, columns)
        return on_device_of(logits, result[:, 0] if values.ndim == 1 else result)

    def _read(self, logits: ArrayLike) -> Tensor:
        if self.learns:
            self._require_fit()
        values = as_tensor(logits, "logits")
        check_sample_axis(values, "logits")
        if "classes" in self.fit_metadata:
            check_same_classes(values, self.fit_metadata["classes"])
        unknown = _SUSPECT_LOGITS if is_sigmoid(values, self.multilabel) else _SUSPECT_ROWS
        usual = self.fit_metadata.get("suspect_share", None if self.fit_metadata else unknown)
        check_still_logits(values, self.multilabel, usual)
        return candidates.masked(values, self.multilabel) if self.padded else values
