"""From a detector's misses to thresholds, and what to say if the recall cannot be reached.

An image's loss is the share of its objects that is missed. Conformal risk control gives the
calibration images a *budget* for their total loss, and takes the strictest threshold within it.

Thresholds are on object scores (see ``score.py``), so a lower one is stricter, and an infinite one
keeps all the detections. An object that no detection finds has an infinite score.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._errors import warn
from ..._inputs.groups import MOST_LISTED, list_in_words
from ..._math.rank import fewest_samples, level_in_words
from ..risk import class_risk
from .score import CalibrationObjects

#: More misses than alpha allows are put down to chance, unless their p-value is below this.
_SIGNIFICANCE = 0.025
#: If alpha allows a class at least so many misses, any excess counts, whatever its p-value.
_FEWEST_MISSES = 5
#: If a detector misses more than this share, its boxes may be in other units than the targets', or
#: its labels be numbered differently.
_SUSPECT_MISSED_SHARE = 0.6
_LOWER_THE_THRESHOLD = (
    "Lower the detector's own score threshold (torchvision's score_thresh or box_score_thresh), "
    "let it give more detections, or raise alpha."
)


class MissCurves(NamedTuple):
    """For each class, the total loss of the calibration images as a staircase in the threshold.

    The staircases of all classes lie end to end, on the CPU. Without ``by_class`` there is one.
    """

    #: The object scores at which the loss falls. They rise within a class, and end with infinity.
    knots: Tensor
    #: The total loss from each knot on.
    total_loss: Tensor
    #: ``(classes,)``: how many images contain each class.
    n_images: Tensor
    #: ``(classes,)``: the index of each class's last knot.
    ends: Tensor

    @classmethod
    def from_objects(cls, objects: CalibrationObjects) -> "MissCurves":
        """Work out the staircases from the scores of the calibration objects."""
        _, step_classes, knots, falls = class_risk.flat_class_steps(
            objects.images, objects.labels, objects.scores
        )
        n_classes = len(objects.labels.bincount(minlength=1))
        return cls(*class_risk.class_curves(step_classes, knots, falls, n_classes))

    def budgets(self, alpha: float, delta: float | None, more_images: int = 0) -> Tensor:
        """Give the total loss that each class's images allow, or -1 where they are too few.

        With ``more_images``, which may be negative, each class counts as in that many more images.
        """
        counts, count_index = (self.n_images + more_images).unique(return_inverse=True)
        budgets = class_risk.budgets(counts.tolist(), alpha, delta)
        return torch.tensor(budgets, dtype=torch.float64, device="cpu")[count_index]

    def thresholds_within(self, budgets: Tensor) -> Tensor:
        """Give each class's strictest threshold within its budget, or else infinity."""
        n_knots = self.ends.diff(prepend=-self.ends.new_ones(1))
        is_over_budget = self.total_loss > budgets.repeat_interleave(n_knots)
        return class_risk.first_within(self.knots, is_over_budget, self.ends)

    def least_loss(self) -> Tensor:
        """Give each class's total loss when all the detections are kept."""
        # Keeping everything finds each object with a finite score, so read the loss at the last
        # finite knot. A class without such a knot is wholly missed in each of its images.
        index = torch.arange(len(self.knots))
        first_infinite = class_risk.first_within(index, self.knots < math.inf, self.ends)
        starts = torch.cat([self.ends.new_zeros(1), self.ends[:-1] + 1])
        is_ever_found = first_infinite > starts
        at_last_finite_knot = self.total_loss[first_infinite - 1]
        return at_last_finite_knot.where(is_ever_found, self.n_images.double()).clamp(min=0)


def checked_thresholds(
    curves: MissCurves, alpha: float, delta: float | None, by_class: bool
) -> Tensor:
    """Give the threshold, or with ``by_class`` one for each class.

    Raise if the detector misses too much even with all its detections kept. A class that may only
    be too rare to certify gets a warning instead, and an infinite threshold.
    """
    budgets = curves.budgets(alpha, delta)
    thresholds = curves.thresholds_within(budgets)
    is_uncertified = (thresholds == math.inf) & (curves.n_images > 0)
    if not by_class:
        _refuse_unreachable(is_uncertified, curves, budgets, alpha, by_class)
        return thresholds[0]

    has_enough_images = budgets >= 0
    is_unreachable = is_uncertified & has_enough_images & _misses_too_much(curves, alpha)
    _refuse_unreachable(is_unreachable, curves, budgets, alpha, by_class)
    rare_labels = is_uncertified.nonzero()[:, 0].tolist()
    if rare_labels:
        named = [f"class {k} is in {curves.n_images[k]}" for k in rare_labels[:MOST_LISTED]]
        warn(
            f"Too few images show some classes to certify {level_in_words(alpha, delta)}: "
            f"{list_in_words(named, len(rare_labels))}. These keep all their detections, and their "
            "recall is not guaranteed."
        )
    return thresholds


def _misses_too_much(curves: MissCurves, alpha: float) -> Tensor:
    """Mark the classes that miss more than alpha with all detections kept.

    A rare class is marked only if its excess is too large to be chance.
    """
    from scipy.special import bdtrc

    least_loss = curves.least_loss()
    # The chance of at least so many misses, if each image were missed with probability alpha.
    p_values = bdtrc(least_loss.long().numpy() - 1, curves.n_images.numpy(), alpha)
    is_significant = torch.from_numpy(p_values) < _SIGNIFICANCE
    allowed_loss = curves.n_images * alpha
    is_common = allowed_loss >= _FEWEST_MISSES
    return is_significant | (is_common & (least_loss > allowed_loss))


def _refuse_unreachable(
    is_unreachable: Tensor, curves: MissCurves, budgets: Tensor, alpha: float, by_class: bool
) -> None:
    """Raise if any class is marked, with the recall that it reaches and the one that it needs."""
    labels = is_unreachable.nonzero()[:, 0].tolist()
    if not labels:
        return
    least_loss = curves.least_loss()
    recalls = []
    for label in labels[:MOST_LISTED]:
        n_images = curves.n_images[label]
        reached = 1 - least_loss[label] / n_images
        needed = 1 - budgets[label].clamp(min=0) / n_images
        recalls.append(
            f"{reached:.3f}{_for_class(label, by_class)} (the {n_images} images that set the "
            f"threshold must reach {needed:.3f})"
        )
    message = (
        f"A recall of {1 - alpha:g} cannot be reached: with all its detections kept, the "
        f"detector reaches {list_in_words(recalls, len(labels))}. {_LOWER_THE_THRESHOLD}"
    )
    if float(least_loss.sum()) > _SUSPECT_MISSED_SHARE * int(curves.n_images.sum()):
        message += " Check too that boxes and labels are in the targets' units and numbering."
    raise ValueError(message)


def warn_if_barely_reached(
    objects: CalibrationObjects,
    curves: MissCurves,
    thresholds: Tensor,
    alpha: float,
    by_class: bool,
) -> None:
    """Warn if new images may well miss more than alpha with all their detections kept."""
    means, standard_errors = _mean_least_loss(objects, curves)
    is_certified = thresholds.reshape(-1) < math.inf
    is_close = is_certified & (means + 2 * standard_errors > alpha)
    recalls = [
        f"{1 - means[label]:.3f} ± {standard_errors[label]:.3f}{_for_class(label, by_class)}"
        for label in is_close.nonzero()[:, 0].tolist()
    ]
    if recalls:
        listed = list_in_words(recalls[:MOST_LISTED], len(recalls))
        warn(
            f"With all its detections kept, the detector's recall is {listed}, within sampling "
            f"error of the target {1 - alpha:g}. The guarantee assumes that it can be reached. "
            f"{_LOWER_THE_THRESHOLD}"
        )


def _mean_least_loss(objects: CalibrationObjects, curves: MissCurves) -> tuple[Tensor, Tensor]:
    """Give each class's mean loss with all detections kept, and that mean's standard error."""
    n_classes = len(curves.n_images)
    n_images = curves.n_images.clamp(min=1)
    # A cell holds the objects of one class in one image.
    cells, cell_index = (objects.images * n_classes + objects.labels).unique(return_inverse=True)
    is_missed = objects.scores == math.inf
    missed_shares = cell_index.bincount(is_missed.double()) / cell_index.bincount()
    cell_labels = cells % n_classes
    means = cell_labels.bincount(missed_shares, n_classes) / n_images
    mean_squares = cell_labels.bincount(missed_shares**2, n_classes) / n_images
    variances = (mean_squares - means**2).clamp(min=0)
    return means, (variances / n_images).sqrt()


def _for_class(label: int, by_class: bool) -> str:
    return f" for class {label}" if by_class else ""


def require_images(n_images: int, what: str, alpha: float, delta: float | None) -> None:
    """Raise if the images that have ``what``, such as "an object", are too few for this level."""
    needed = fewest_samples(alpha, delta)
    if n_images < needed:
        raise ValueError(
            f"Only {n_images} calibration images have {what}, and {level_in_words(alpha, delta)} "
            f"needs {needed}. Give more such images, or allow more misses."
        )
