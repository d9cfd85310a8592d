"""Outer boxes: each side of a kept box moves out by a *margin* times the box's width or height.

An object's *finder* is the detection that is matched to it. Thresholds are on object scores, which
are minus the finders' scores, so a lower threshold is stricter and keeps fewer detections.
"""

import math

import torch
from torch import Tensor

from ..._inputs import boxes
from ..risk import class_risk
from ..risk.budget import loss_budget
from .recall import MissCurves, require_images
from .score import ROUNDING_TOLERANCE, CalibrationObjects

#: This is added to the learnt margin, so that rounding cannot push out an object that just fits.
MARGIN_TOLERANCE = 1e-5


def needed_margins(finders: Tensor, objects: Tensor) -> Tensor:
    """Give the least margin at which each object lies within its finder's outer box.

    Both arguments are ``(images, objects, columns)``, and their first four columns are x1, y1, x2
    and y2. The result is ``(images, objects)``, and means nothing for an object without a finder.
    """
    past_left_and_top = finders[..., :2] - objects[..., :2]
    past_right_and_bottom = objects[..., 2:4] - finders[..., 2:4]
    overhangs = torch.cat([past_left_and_top, past_right_and_bottom], dim=-1)
    return (overhangs / boxes.sides(finders).repeat(1, 1, 2)).amax(dim=2).clamp(min=0)


def threshold_range(
    curves: MissCurves, alpha: float, delta: float | None, by_class: bool
) -> tuple[Tensor, Tensor]:
    """Give each class's strictest and loosest threshold, if one calibration image were replaced.

    Replacing an image changes a class's total loss by at most 1, which is the same as changing its
    budget by 1. With ``by_class``, it may also put a class in one image more or less. The larger
    the budget, the stricter the threshold.
    """
    more_images = 1 if by_class else 0
    largest_budgets = curves.budgets(alpha, delta, more_images)
    # A budget of -1 marks a class in too few images, whatever its loss. Only the others gain 1.
    has_enough_images = largest_budgets >= 0
    strictest = curves.thresholds_within(largest_budgets + has_enough_images)
    loosest = curves.thresholds_within(curves.budgets(alpha, delta, -more_images) - 1)
    return strictest, loosest


def fit_margin(
    objects: CalibrationObjects, strictest: Tensor, loosest: Tensor, box_alpha: float
) -> Tensor:
    """Give the least margin that will do at every threshold from ``strictest`` to ``loosest``.

    This is conformal risk control, where an image's loss is the share of its found objects that
    sticks out. Which objects are found depends on the threshold. So the loss is bounded from above:
    it counts every object that may be found, and divides by the number that are surely found.
    """
    has_finder = objects.scores < math.inf
    # Thresholds are negative, so this factor loosens them, as it does in prediction.
    may_be_found = has_finder & (
        objects.scores <= loosest[objects.labels] * (1 - ROUNDING_TOLERANCE)
    )
    is_surely_found = has_finder & (objects.scores <= strictest[objects.labels])
    n_surely_found = objects.images.bincount(is_surely_found.double())
    n_images = int((n_surely_found > 0).sum())
    require_images(n_images, "a found object", box_alpha, None)

    # The total loss is a staircase in the margin. It falls by an object's share of its image at
    # the margin which that object needs. All objects count as one class, and share one margin.
    falls = may_be_found.double() / n_surely_found.clamp(min=1)[objects.images]
    one_class = torch.zeros_like(objects.labels)
    knots, total_loss, _, ends = class_risk.class_curves(one_class, objects.margins, falls, 1)
    is_over_budget = total_loss > loss_budget(n_images, 0.0, box_alpha, None)
    return class_risk.first_within(knots, is_over_budget, ends)[0]


def append_outer_boxes(detections: Tensor, margin: float) -> Tensor:
    """Give a new table of detections, with four more columns for the outer boxes."""
    growth = margin * boxes.sides(detections)
    left_and_top = detections[..., :2] - growth
    right_and_bottom = detections[..., 2:4] + growth
    return torch.cat([detections, left_and_top, right_and_bottom], dim=2)
