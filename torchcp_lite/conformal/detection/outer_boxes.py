"""Outer boxes: each side of a kept box moves out by a *margin* times the box's width or height."""

import math

import torch
from torch import Tensor

from ..._inputs import boxes
from ..risk import class_risk
from ..risk.budget import loss_budget
from .recall import MissCurves, require_images
from .score import ROUNDING_TOLERANCE, CalibrationObjects

#: This is added to the learnt margin, so that an object which just fits does so however rounded.
MARGIN_TOLERANCE = 1e-5


def needed_margins(finders: Tensor, objects: Tensor) -> Tensor:
    """Give the least margin at which each object lies within its finder's outer box.

    Both are tables ``(images, objects, columns)``. The result is ``(images, objects)``, and means
    nothing for an object that has no finder.
    """
    past_left_and_top = finders[..., :2] - objects[..., :2]
    past_right_and_bottom = objects[..., 2:4] - finders[..., 2:4]
    overhangs = torch.cat([past_left_and_top, past_right_and_bottom], dim=-1)
    return (overhangs / boxes.sides(finders).repeat(1, 1, 2)).amax(dim=2).clamp(min=0)


def threshold_range(
    curves: MissCurves, alpha: float, delta: float | None, by_class: bool
) -> tuple[Tensor, Tensor]:
    """Give each class's strictest and loosest threshold, if one calibration image were replaced.

    That changes a total loss by at most 1. With ``by_class``, it may also put a class in one image
    more or less.
    """
    more_images = 1 if by_class else 0
    largest_budgets = curves.budgets(alpha, delta, more_images)
    has_enough_images = largest_budgets >= 0  # otherwise no change of the loss helps
    strictest = curves.thresholds_within(largest_budgets + has_enough_images)
    loosest = curves.thresholds_within(curves.budgets(alpha, delta, -more_images) - 1)
    return strictest, loosest


def fit_margin(
    objects: CalibrationObjects, strictest: Tensor, loosest: Tensor, box_alpha: float
) -> Tensor:
    """Give the least margin that will do at every threshold from ``strictest`` to ``loosest``.

    This is conformal risk control, where an image's loss is the share of its found objects that
    sticks out. Which objects are found depends on the threshold. So the loss is bounded from above:
    it counts every object that may be found, and divides by the number that surely are.
    """
    has_finder = objects.scores < math.inf
    may_be_found = has_finder & (
        objects.scores <= loosest[objects.labels] * (1 - ROUNDING_TOLERANCE)
    )
    is_surely_found = has_finder & (objects.scores <= strictest[objects.labels])
    n_surely_found = objects.images.bincount(is_surely_found.double())
    n_images = int((n_surely_found > 0).sum())
    require_images(n_images, "a found object", box_alpha, None)

    # The loss falls by an object's share once the margin reaches the one that it needs.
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
