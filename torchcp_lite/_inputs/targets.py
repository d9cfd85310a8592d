"""Targets: their shapes and values, checked against the output that they belong to."""

import math

import torch
from torch import Tensor

from .._math.arrays import map_rows
from .._torch.tensors import ArrayLike, as_tensor
from .values import (
    all_finite,
    check_same_length,
    defer_check,
    refuse_nan,
    refuse_non_finite,
    refuse_samples,
)


def class_labels(
    target: ArrayLike, output: Tensor, *, multilabel: bool = False, ignore_index: int | None = None
) -> Tensor:
    """Checked labels in their own dtype: ``(N, ...)``, or shaped as ``output`` if multi-label."""
    labels = as_tensor(target, "target").detach().to(output.device)
    check_same_length(output, labels)
    shape = tuple(output.shape) if multilabel else (output.shape[0], *output.shape[2:])
    if _without_unit_axis(tuple(labels.shape)) != _without_unit_axis(shape):
        raise ValueError(
            f"target has shape {tuple(labels.shape)}; expected {shape} for an output of shape "
            f"{tuple(output.shape)}. {_shape_remedy(labels, output, multilabel)}"
        )
    labels = labels.reshape(shape)
    binary = multilabel or output.ndim == 1
    classes = 2 if binary else max(2, output.shape[1])
    if defer_check(labels, lambda: _no_class(labels, classes, ignore_index).any()):
        # An index out of range would end the process on a GPU.
        return labels.masked_fill(_no_class(labels, classes, ignore_index), 0)
    _check_label_values(labels, classes, ignore_index)
    return labels


def _no_class(labels: Tensor, classes: int, ignore_index: int | None) -> Tensor:
    values = labels.double() if labels.is_floating_point() else labels.long()
    bad = (values < 0) | (values >= classes)
    bad = bad | (values != values.round()) if labels.is_floating_point() else bad
    return bad if ignore_index is None else bad & (values != ignore_index)


def _without_unit_axis(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[:1] + shape[2:] if shape[1:2] == (1,) else shape


def _shape_remedy(labels: Tensor, output: Tensor, multilabel: bool) -> str:
    if labels.ndim > output.ndim and labels.is_floating_point():
        return "Are the arguments swapped? The output comes first."
    if multilabel:
        return "Multi-label targets hold a 0 or 1 for each output."
    if labels.shape == output.shape and _are_votes(labels):
        return (
            "For shares or counts of votes, draw one label for each sample, as "
            "torch.multinomial(target.float(), 1)[:, 0] does; the commonest label would not cover "
            "the votes. For regression use Residual or CQR."
        )
    if labels.shape == output.shape:
        return (
            "For one-hot labels pass target.argmax(1); for independent labels use "
            "multilabel=True or the MultiLabel score; for regression use Residual or CQR."
        )
    if labels.shape == output.shape[:-1]:
        return (
            "The class axis must come second: pass output.movedim(-1, 1), or class_axis=-1 to a "
            "wrapper or callback."
        )
    if labels.ndim == output.ndim - 1 > 2:
        return "Resize the logits to the masks in an output_fn, with torch's interpolate."
    return "Pass one class index for each sample."


def _are_votes(labels: Tensor) -> bool:
    """Tell whether targets with a value for each class are never negative, nor all 0 or 1."""
    return bool((labels >= 0).all() and ((labels != 0) & (labels != 1)).any())


def _check_label_values(labels: Tensor, classes: int, ignore_index: int | None) -> None:
    if labels.numel() == 0 or labels.dtype == torch.bool:
        return
    if labels.is_floating_point():
        refuse_nan(labels, "target")
        refuse_samples(
            labels != labels.round(),
            "target is fractional",
            "Expected class indices, after the output. For shares of votes or ties such as 0.5, "
            "draw one label for each sample, as torch.bernoulli(target) does. For regression use "
            "Residual or CQR.",
        )
    low, high = labels.amin().item(), labels.amax().item()
    if low >= 0 and high < classes:
        return

    def outside(part: Tensor) -> Tensor:
        return _no_class(part, classes, ignore_index).reshape(len(part), -1).any(dim=1)

    refuse_samples(
        map_rows(outside, labels),
        f"target ranges from {low:g} to {high:g}, outside the classes 0 to {classes - 1},",
        _range_remedy(low, high, classes, labels.ndim),
    )


def _range_remedy(low: float, high: float, classes: int, axes: int) -> str:
    remedy = "Count classes from 0."
    if high >= classes:
        remedy += (
            " A class that the model does not have must count as a miss, or the coverage is "
            "overstated: give it a logit of -inf, as torch.nn.functional.pad(logits, "
            f"(0, {high - classes + 1:.0f}), value=-torch.inf) does."
        )
    if low == -1 and axes == 1:
        remedy += " If -1 is a truth that is not among the candidates, pass padded=True."
    return f"{remedy} If a value only marks a missing label, pass it as ignore_index."


def needs_float64(target: Tensor) -> bool:
    """Whether float32 answers would be coarser than these regression targets."""
    return target.dtype in (torch.float64, torch.int64)


def without_nan(target: Tensor) -> Tensor:
    """With 0 in the gaps, for arithmetic whose result is masked there."""
    return target.masked_fill(target.isnan(), 0)


def refuse_nan_targets(target: Tensor) -> None:
    """No NaN among regression targets."""
    if not all_finite(target):
        remedy = (
            "Drop those samples; for gaps or holes, pass ignore_nan=True to the rule or metric."
        )
        refuse_samples(target.isnan(), "target is NaN", remedy)


def real_targets(
    target: ArrayLike, shape: tuple[int, ...], output: Tensor, ignore_nan: bool = False
) -> Tensor:
    """Finite regression targets in their own dtype, shaped ``shape`` and never broadcast."""
    values = as_tensor(target, "target").detach().to(output.device)
    check_same_length(output, values)
    forms = [_without_unit_axis(shape), (*shape, 1)]
    if _without_unit_axis(tuple(values.shape)) not in forms:
        hint = "Pass one target for each predicted value."
        if values.numel() == len(values) and math.prod(shape[1:]) > 1:
            hint = (
                "If the output is class logits, use the LAC or APS score; if it is a lower and an "
                "upper quantile, CQR; if a mean and a spread, ScaledResidual."
            )
        raise ValueError(
            f"target has shape {tuple(values.shape)}; expected {shape} for an output of shape "
            f"{tuple(output.shape)}. {hint}"
        )
    if not all_finite(values):
        known = without_nan(values) if ignore_nan else values
        refuse_nan_targets(known)
        refuse_non_finite(known, "target")
    return values.reshape(shape)
