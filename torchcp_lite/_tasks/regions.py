"""Whether a region holds the truth, for every shape of region."""

import torch
from torch import Tensor

from .._inputs.candidates import NOT_A_CANDIDATE, is_missing
from .._inputs.targets import class_labels, regression_targets
from .._inputs.values import check_same_length, refuse_nan, refuse_samples
from .._torch.tensors import ArrayLike, as_tensor


def as_sets(region: ArrayLike) -> Tensor:
    """Check that a region is prediction sets: a bool tensor with a class or label axis."""
    sets = as_tensor(region, "region")
    if sets.dtype != torch.bool or sets.ndim == 0:
        raise TypeError(
            f"Expected prediction sets, a bool array of shape (N, K, ...), but got {sets.dtype} of "
            f"shape {tuple(sets.shape)}. Pass a rule's result or a wrapper's \"sets\"; for a 0/1 "
            "mask, call .bool()."
        )
    return sets


def as_intervals(region: ArrayLike) -> Tensor:
    """Check that a region is ``(N, ..., 2)`` intervals in order, and give them in float64."""
    intervals = as_tensor(region, "region").detach()
    if intervals.dtype == torch.bool or intervals.ndim < 2 or intervals.shape[-1] != 2:
        raise ValueError(
            f"Expected intervals, numbers of shape (N, 2) or (N, D, 2), but got {intervals.dtype} "
            f"of shape {tuple(intervals.shape)}. Prediction sets must be bool, and intervals "
            "stacked as torch.stack([lower, upper], -1)."
        )
    refuse_nan(intervals, "The interval")
    crossed = intervals[..., 0] > intervals[..., 1]
    refuse_samples(crossed, "The lower end is above the upper", "Expected (lower, upper).")
    return intervals.double()


def interval_targets(intervals: Tensor, target: ArrayLike, ignore_nan: bool = False) -> Tensor:
    """Check that there is one target for each interval, and give them in float64."""
    return regression_targets(target, tuple(intervals.shape[:-1]), intervals, ignore_nan).double()


def hits(
    region: ArrayLike,
    target: ArrayLike,
    ignore_index: int | None = None,
    multilabel: bool | None = None,
    ignore_nan: bool = False,
) -> tuple[Tensor, Tensor]:
    """Give masks of the truths that are covered, and of all truths.

    A truth is a target value, a position's class, or a label that is 1. For ``(N, K)`` sets, a
    label of -1 is a truth that is not among a sample's candidates, and so is missed. Where
    ``multilabel`` is None, it follows from the shapes.
    """
    region = as_tensor(region, "region")
    target = as_tensor(target, "target")
    check_same_length(region, target, "region")
    if region.dtype != torch.bool:
        return _interval_hits(region, target, ignore_index, ignore_nan)
    if ignore_nan:
        raise ValueError("ignore_nan is for intervals, but these are sets. Use ignore_index.")

    lacks_class_axis = region.ndim == 1 or region.shape[1] == 1
    if multilabel is None:
        # Sets of classes have one axis more than their targets, and sets of labels have as many.
        multilabel = region.shape == target.shape or lacks_class_axis
    if multilabel:
        return _label_hits(region, target, ignore_index)
    if lacks_class_axis:
        raise ValueError(
            f"The sets have shape {tuple(region.shape)}; expected a column for each class. For "
            "binary masks, pass multilabel=True."
        )
    if region.ndim == 2 and ignore_index != NOT_A_CANDIDATE:
        # A label of -1 is looked up as class 0, and then counted as a miss whatever that gave.
        missing = is_missing(target)
        covered, counted = _class_hits(region, target.masked_fill(missing, 0), ignore_index)
        missing = missing.reshape(counted.shape)
        return covered & ~missing, counted | missing
    return _class_hits(region, target, ignore_index)


def _interval_hits(
    region: Tensor, target: Tensor, ignore_index: int | None, ignore_nan: bool
) -> tuple[Tensor, Tensor]:
    intervals = as_intervals(region)
    values = interval_targets(intervals, target, ignore_nan)
    counted = counted_positions(values, ignore_index, multilabel=False)
    return (intervals[..., 0] <= values) & (values <= intervals[..., 1]) & counted, counted


def _label_hits(sets: Tensor, target: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    labels = class_labels(target, sets, multilabel=True, ignore_index=ignore_index).long()
    counted = counted_positions(labels, ignore_index, multilabel=True)
    return sets & counted, counted


def _class_hits(sets: Tensor, target: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    labels = class_labels(target, sets, multilabel=False, ignore_index=ignore_index).long()
    counted = counted_positions(labels, ignore_index, multilabel=False)
    # An ignored label may be no class, so class 0 is looked up in its place.
    in_set = sets.gather(1, (labels * counted)[:, None])[:, 0]
    return in_set & counted, counted


def counted_positions(labels: Tensor, ignore_index: int | None, multilabel: bool) -> Tensor:
    """Mark the truths: the labels that are 1, or else all but NaN; never ``ignore_index``."""
    counted = (labels == 1) if multilabel else ~labels.isnan()
    if ignore_index is None:
        return counted
    if not labels.is_floating_point():
        labels = labels.long()  # in their own dtype, uint8 labels of 255 would equal -1
    return counted & (labels != ignore_index)


def truth_classes(labels: Tensor, counted: Tensor, multilabel: bool) -> Tensor:
    """Give the class of each truth that ``counted`` marks, in a tensor of the mask's shape.

    In multi-label data, the class of a label is its column. Unmarked entries mean nothing.
    """
    if not multilabel:
        return labels.reshape(counted.shape).long() * counted
    n_labels = counted.shape[1:2].numel()  # 1 where there is no label axis
    columns = torch.arange(n_labels, device=counted.device)
    position_axes = [1] * (counted.ndim - 2)
    return columns.reshape(-1, *position_axes).expand_as(counted)
