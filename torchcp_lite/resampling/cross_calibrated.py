"""Calibration without a calibration split."""

import copy
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .._inputs.arguments import check_instance, check_integer
from .._inputs.logits import is_sigmoid, to_log_probs, to_probs
from .._inputs.samples import Samples
from .._torch.tensors import ArrayLike, on_device_of
from ..calibration import Calibrator
from .base import MAX_REFITS, Learner, Refitter, check_unchanged, count_classes
from .folds import Folds, held_out_rows, other_rows
from .tables import Table, take


class CrossCalibrated(Refitter):
    """A model and a calibrator for each fold, with their probabilities averaged.

    It does what scikit-learn's ``CalibratedClassifierCV`` does, for any learner and calibrator.
    Like a calibrator it returns logits; :meth:`predict_proba` gives the probabilities.

    Args:
        learner: ``learner(x, y)`` returns a function from x to logits.
        calibrator: Each fold fits a copy of it.
        folds: A count (seeded and stratified), each sample's fold, a list of (train, held-out)
            indices, or a scikit-learn splitter.
        seed: For the folds.
        max_refits: A larger job is refused before it starts.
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
        self.calibrator, self.seed = calibrator, check_integer(seed, "seed")
        self.folds = list(folds) if isinstance(folds, Iterator) else folds

    @property
    def _one_class(self) -> bool:
        return not self.calibrator.multilabel

    def _fit(self, x: Table, y: Table, target: Tensor) -> None:
        classes = count_classes(target) if self._one_class else None
        folds = held_out_rows(self.folds, x, target, self.seed, stratify=classes is not None)
        self._allow(len(folds), "fewer folds, and a calibrator fitted on one held-out split")
        if classes is not None and self.calibrator.learns:
            _refuse_unmixed(target, folds)
        members, outputs = [], []
        for held in self._with_progress(folds, "fit"):
            train = other_rows(held, len(target))
            predictor = self._train(take(x, train), take(y, train), classes)
            rows = Samples(held, predictor(take(x, held)), target[held])
            outputs.append(rows.output)
            with rows.numbered():
                members.append(
                    (predictor, copy.deepcopy(self.calibrator).fit(rows.output, rows.target))
                )
        check_unchanged(members[0][0], take(x, folds[0]), outputs[0])
        self._members = members

    def __call__(self, x: ArrayLike) -> Tensor:
        """The logits of the mean calibrated probabilities, in the shape of the learner's.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
        """
        table, mean = self._new_rows(x), None
        for predictor, calibrator in self._members:
            logits = calibrator(predictor(table))
            sigmoid = is_sigmoid(logits, self.calibrator.multilabel)
            own = to_log_probs(logits, sigmoid)
            mean = own if mean is None else torch.logaddexp(mean, own)
        assert mean is not None
        return on_device_of(
            x, mean[1] - mean[0] if sigmoid else mean - math.log(len(self._members))
        )

    def predict_proba(self, x: ArrayLike) -> Tensor:
        """The mean calibrated probabilities.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
        """
        return to_probs(self(x), self.calibrator.multilabel)


def _refuse_unmixed(target: Tensor, folds: list[Tensor]) -> None:
    """Refuse folds that lack classes which their calibrators would have to learn from."""
    labels = target.cpu().flatten().unique(return_inverse=True)[1]
    shares = labels.bincount() / len(labels)

    def unmixed(held: Tensor) -> bool:
        absent = labels[held].bincount(minlength=len(shares)) == 0
        # A shuffled fold lacks a class of which it should have 12 rows six times in a million.
        return int((~absent).sum()) == 1 or bool((shares[absent] * len(held) >= 12).any())

    count = sum(map(unmixed, folds))
    if count:
        raise ValueError(
            f"{count} of the {len(folds)} folds hold out one class only, or lack a common one, so "
            "their calibrators would learn wrong probabilities. Use a few folds that each hold "
            "every class, such as folds=3, which is stratified; for a rare class, use fewer."
        )
