"""Calibration without a calibration split."""

import copy
import math

import torch
from torch import Tensor

from .._inputs.arguments import check_instance, check_integer
from .._inputs.logits import is_sigmoid, to_log_probs, to_probs
from .._inputs.samples import Samples
from .._torch.tensors import ArrayLike, on_device_of
from ..calibration import Calibrator
from .base import MAX_REFITS, Learner, Refitter, check_unchanged, count_classes
from .folds import Folds, held_out_samples, reusable, training_samples
from .tables import Table, take

#: A class is common if a fold is expected to hold so many of its samples. The chance that a
#: shuffled fold holds none of them is then at most six in a million.
_COMMON_CLASS_SAMPLES = 12


class CrossCalibrated(Refitter):
    """Train a model and a calibrator for each fold, and average their probabilities.

    It does what scikit-learn's ``CalibratedClassifierCV`` does, for any learner and calibrator.
    Calling it returns logits; :meth:`predict_proba` returns probabilities.

    Args:
        learner: A function ``learner(x, y)`` that trains a new model, and returns a function from
            inputs to logits.
        calibrator: Each fold fits a copy of it.
        folds: The number of stratified folds, each sample's fold number, a list of (train,
            held-out) indices, or a scikit-learn splitter.
        seed: The seed for the folds.
        max_refits: If more training runs than this are needed, it raises an error at once.
        progress: Show a progress bar in long runs.
    """

    def __init__(
        self,
        learner: Learner,
        calibrator: Calibrator,
        *,
        folds: Folds = 3,
        seed: int = 0,
        max_refits: int = MAX_REFITS,
        progress: bool = True,
    ) -> None:
        super().__init__(learner, max_refits, progress)
        check_instance(calibrator, "calibrator", Calibrator, "PlattScaling()")
        self.calibrator = calibrator
        self.seed = check_integer(seed, "seed")
        self.folds = reusable(folds)

    @property
    def _has_one_class_each(self) -> bool:
        return not self.calibrator.multilabel

    def _fit(self, x: Table, y: Table, target: Tensor) -> None:
        n_classes = None
        if self._has_one_class_each:
            n_classes = count_classes(target)
        folds = held_out_samples(self.folds, x, target, self.seed, stratify=n_classes is not None)
        self._check_refits(len(folds), "fewer folds, and a calibrator fitted on one held-out split")
        if n_classes is not None and self.calibrator.learns:
            _refuse_folds_lacking_classes(target, folds)

        members = []
        outputs = []
        for held_out in self._with_progress(folds, "fit"):
            train = training_samples(held_out, len(target))
            predictor = self._train(take(x, train), take(y, train), n_classes)
            samples = Samples(held_out, predictor(take(x, held_out)), target[held_out])
            with samples.numbering_errors():
                calibrator = copy.deepcopy(self.calibrator).fit(samples.output, samples.target)
            members.append((predictor, calibrator))
            outputs.append(samples.output)
        first_predictor, _ = members[0]
        check_unchanged(first_predictor, take(x, folds[0]), outputs[0])
        #: Each fold's predictor and calibrator.
        self._members = members

    def __call__(self, x: ArrayLike) -> Tensor:
        """Return the logits of the averaged calibrated probabilities.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
        """
        table = self._read_call_input(x)
        log_total = None  # the log of the sum of the folds' probabilities so far
        for predictor, calibrator in self._members:
            logits = calibrator(predictor(table))
            sigmoid = is_sigmoid(logits, self.calibrator.multilabel)
            log_probs = to_log_probs(logits, sigmoid)
            log_total = log_probs if log_total is None else torch.logaddexp(log_total, log_probs)
        assert log_total is not None
        if sigmoid:  # to_log_probs has stacked log(1 − p) and log p on a new first axis
            log_negative, log_positive = log_total.unbind()
            return on_device_of(x, log_positive - log_negative)  # the number of folds cancels
        return on_device_of(x, log_total - math.log(len(self._members)))

    def predict_proba(self, x: ArrayLike) -> Tensor:
        """The mean calibrated probabilities.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
        """
        return to_probs(self(x), self.calibrator.multilabel)


def _refuse_folds_lacking_classes(target: Tensor, folds: list[Tensor]) -> None:
    """Refuse folds that lack classes which their calibrators would have to learn from."""
    _, labels = target.cpu().flatten().unique(return_inverse=True)
    class_shares = labels.bincount() / len(labels)

    def lacks_classes(held_out: Tensor) -> bool:
        is_present = labels[held_out].bincount(minlength=len(class_shares)) > 0
        if int(is_present.sum()) == 1:
            return True
        expected_of_absent = class_shares[~is_present] * len(held_out)
        return bool((expected_of_absent >= _COMMON_CLASS_SAMPLES).any())

    count = sum(lacks_classes(held_out) for held_out in folds)
    if count:
        raise ValueError(
            f"{count} of the {len(folds)} folds hold out one class only, or lack a common one, so "
            "their calibrators would learn wrong probabilities. Use a few folds that each hold "
            "every class, such as folds=3, which is stratified; for a rare class, use fewer."
        )
