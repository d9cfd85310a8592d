"""Whether a region holds the truth, for every shape of region."""

import torch
from torch import Tensor

from .._inputs.candidates import NOT_A_CANDIDATE, is_missing
from .._inputs.targets import class_labels, real_targets
from .._inputs.values import check_same_length, refuse_nan, refuse_samples
from .._torch.tensors import ArrayLike, as_tensor


def as_sets(region: ArrayLike) -> Tensor:
    """Prediction sets: a bool tensor with a class or label axis."""
    sets = as_tensor(region, "region")
    if sets.dtype != torch.bool or sets.ndim == 0:
        raise TypeError(
            f"Expected prediction sets, a bool array of shape (N, K, ...), but got {sets.dtype} of "
            f"shape {tuple(sets.shape)}. Pass a rule's result or a wrapper's \"sets\"; for a 0/1 "
            "mask, call .bool()."
        )
    return sets


def as_intervals(region: ArrayLike) -> Tensor:
    """Float64 intervals, ``(N, 2)`` or ``(N, D, 2)``, in order and without NaN."""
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
    """One float64 target for each interval."""
    return real_targets(target, tuple(intervals.shape[:-1]), intervals, ignore_nan).double()


def is_multilabel(sets: Tensor, target: Tensor) -> bool:
    """Sets of classes have one axis more than their labels; sets of labels have as many."""
    return sets.shape == target.shape or sets.ndim == 1 or sets.shape[1] == 1


def hits(
    region: ArrayLike,
    target: ArrayLike,
    ignore_index: int | None = None,
    multilabel: bool | None = None,
    ignore_nan: bool = False,
) -> tuple[Tensor, Tensor]:
    """Masks of the truths that are covered, and of all truths.

    A truth is a target value, a position's class, or a label that is 1. For ``(N, K)`` sets, a
    label of -1 is a truth that is not among a sample's candidates, and so is missed.
    """
    region, truth = as_tensor(region, "region"), as_tensor(target, "target")
    check_same_length(region, truth, "region")
    if region.dtype != torch.bool:
        intervals = as_intervals(region)
        values = interval_targets(intervals, truth, ignore_nan)
        counted = counted_positions(values, ignore_index, False)
        return (intervals[..., 0] <= values) & (values <= intervals[..., 1]) & counted, counted
    if ignore_nan:
        raise ValueError("ignore_nan is for intervals, but these are sets. Use ignore_index.")
    if multilabel is None:
        multilabel = is_multilabel(region, truth)
    elif not multilabel and (region.ndim == 1 or region.shape[1] == 1):
        raise ValueError(
            f"The sets have shape {tuple(region.shape)}; expected a column for each class. For "
            "binary masks, pass multilabel=True."
        )
    if region.ndim == 2 and not multilabel and ignore_index != NOT_A_CANDIDATE:
        missing = is_missing(truth)
        covered, counted = _set_hits(region, truth.masked_fill(missing, 0), ignore_index, False)
        missing = missing.reshape(counted.shape)
        return covered & ~missing, counted | missing
    return _set_hits(region, truth, ignore_index, multilabel)


def _set_hits(
    region: Tensor, truth: Tensor, ignore_index: int | None, multilabel: bool
) -> tuple[Tensor, Tensor]:
    labels = class_labels(truth, region, multilabel=multilabel, ignore_index=ignore_index).long()
    counted = counted_positions(labels, ignore_index, multilabel)
    if multilabel:
        return region & counted, counted
    return region.gather(1, (labels * counted)[:, None])[:, 0] & counted, counted


def counted_positions(labels: Tensor, ignore_index: int | None, multilabel: bool) -> Tensor:
    """Where there is a truth to cover."""
    counted = labels == 1 if multilabel else ~labels.isnan()
    if ignore_index is None:
        return counted
    # In their own dtype, uint8 labels of 255 would equal -1.
    return counted & ((labels if labels.is_floating_point() else labels.long()) != ignore_index)


def truth_classes(labels: Tensor, counted: Tensor, multilabel: bool) -> Tensor:
    """The class of each truth, shaped as ``counted``: for multi-label, its place on axis 1."""
    if not multilabel:
        return labels.reshape(counted.shape).long() * counted
    places = torch.arange(counted.shape[1:2].numel(), device=counted.device)
    return places.reshape(-1, *[1] * (counted.ndim - 2)).expand_as(counted)
