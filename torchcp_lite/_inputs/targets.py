"""Reading class labels and regression targets, checked against the output that they belong to."""

import math

import torch
from torch import Tensor

from .._math.arrays import map_in_chunks
from .._torch.tensors import ArrayLike, as_tensor
from .values import (
    check_same_length,
    defer_check,
    needs_no_closer_look,
    refuse_nan,
    refuse_non_finite,
    refuse_samples,
)

# Class labels


def class_labels(
    target: ArrayLike, output: Tensor, *, multilabel: bool = False, ignore_index: int | None = None
) -> Tensor:
    """Check the labels for an ``(N, K, ...)`` output, and give them in their own dtype.

    The result lies on the output's device. Its shape is ``(N, ...)``, or with ``multilabel`` that
    of the output.
    """
    labels = as_tensor(target, "target").detach().to(output.device)
    check_same_length(output, labels)
    shape = tuple(output.shape)
    if not multilabel:
        shape = (shape[0], *shape[2:])
    if _without_unit_axis(tuple(labels.shape)) != _without_unit_axis(shape):
        raise ValueError(
            f"target has shape {tuple(labels.shape)}; expected {shape} for an output of shape "
            f"{tuple(output.shape)}. {_shape_remedy(labels, output, multilabel)}"
        )
    labels = labels.reshape(shape)
    n_classes = 2  # a single logit and each label of a multi-label output take 0 or 1
    if not multilabel and output.ndim > 1:
        n_classes = max(2, output.shape[1])
    if defer_check(labels, lambda: _is_no_class(labels, n_classes, ignore_index).any()):
        # The check is put off to the end of the batch. Until then bad labels count as class 0,
        # since an index out of range would end a GPU process.
        return labels.masked_fill(_is_no_class(labels, n_classes, ignore_index), 0)
    _check_label_values(labels, n_classes, ignore_index)
    return labels


def _without_unit_axis(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drop the second axis if it has size 1, since ``(N, 1, ...)`` passes for ``(N, ...)``."""
    if shape[1:2] == (1,):
        return shape[:1] + shape[2:]
    return shape


def _shape_remedy(labels: Tensor, output: Tensor, multilabel: bool) -> str:
    """Guess from the shape of the labels which mistake was made, and give its remedy."""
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
    if labels.ndim > 2 and labels.ndim == output.ndim - 1:
        return "Resize the logits to the masks in an output_fn, with torch's interpolate."
    return "Pass one class index for each sample."


def _are_votes(labels: Tensor) -> bool:
    """Tell whether targets look like votes for each class: none negative, some neither 0 nor 1."""
    return bool((labels >= 0).all() and ((labels != 0) & (labels != 1)).any())


def _is_no_class(labels: Tensor, n_classes: int, ignore_index: int | None) -> Tensor:
    """Mark the labels that are neither a class index nor ``ignore_index``."""
    if labels.is_floating_point():
        values = labels.double()
        bad = (values < 0) | (values >= n_classes) | (values != values.round())
    else:
        values = labels.long()
        bad = (values < 0) | (values >= n_classes)
    if ignore_index is None:
        return bad
    return bad & (values != ignore_index)


def _check_label_values(labels: Tensor, n_classes: int, ignore_index: int | None) -> None:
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
    low = labels.amin().item()
    high = labels.amax().item()
    if low >= 0 and high < n_classes:
        return

    def has_bad_label(chunk: Tensor) -> Tensor:
        return _is_no_class(chunk, n_classes, ignore_index).reshape(len(chunk), -1).any(dim=1)

    refuse_samples(
        map_in_chunks(has_bad_label, labels),
        f"target ranges from {low:g} to {high:g}, outside the classes 0 to {n_classes - 1},",
        _range_remedy(low, high, n_classes, labels.ndim),
    )


def _range_remedy(low: float, high: float, n_classes: int, n_axes: int) -> str:
    remedy = "Count classes from 0."
    if high >= n_classes:
        remedy += (
            " A class that the model does not have must count as a miss, or the coverage is "
            "overstated: give it a logit of -inf, as torch.nn.functional.pad(logits, "
            f"(0, {high - n_classes + 1:.0f}), value=-torch.inf) does."
        )
    if low == -1 and n_axes == 1:
        remedy += " If -1 is a truth that is not among the candidates, pass padded=True."
    return f"{remedy} If a value only marks a missing label, pass it as ignore_index."


# Regression targets


def regression_targets(
    target: ArrayLike, shape: tuple[int, ...], output: Tensor, ignore_nan: bool = False
) -> Tensor:
    """Check regression targets, and give them in ``shape`` and in their own dtype.

    They may have a spare axis of size 1, but are never broadcast. They must be finite, except that
    with ``ignore_nan`` a NaN marks a missing one.
    """
    values = as_tensor(target, "target").detach().to(output.device)
    check_same_length(output, values)
    accepted_shapes = [_without_unit_axis(shape), (*shape, 1)]
    if _without_unit_axis(tuple(values.shape)) not in accepted_shapes:
        hint = "Pass one target for each predicted value."
        has_one_per_sample = values.numel() == len(values)
        if has_one_per_sample and math.prod(shape[1:]) > 1:
            hint = (
                "If the output is class logits, use the LAC or APS score; if it is a lower and an "
                "upper quantile, CQR; if a mean and a spread, ScaledResidual."
            )
        raise ValueError(
            f"target has shape {tuple(values.shape)}; expected {shape} for an output of shape "
            f"{tuple(output.shape)}. {hint}"
        )
    if not needs_no_closer_look(values):
        checked = nan_as_zero(values) if ignore_nan else values
        refuse_nan_targets(checked)
        refuse_non_finite(checked, "target")
    return values.reshape(shape)


def refuse_nan_targets(target: Tensor) -> None:
    """Raise for NaN among regression targets."""
    if not needs_no_closer_look(target):
        remedy = (
            "Drop those samples; for gaps or holes, pass ignore_nan=True to the rule or metric."
        )
        refuse_samples(target.isnan(), "target is NaN", remedy)


def nan_as_zero(target: Tensor) -> Tensor:
    """Put 0 in place of missing targets, for arithmetic whose result is masked there."""
    return target.masked_fill(target.isnan(), 0)


def needs_float64(target: Tensor) -> bool:
    """Tell whether regression targets have 64 bits, so that their intervals should have too."""
    return target.dtype in (torch.float64, torch.int64)
