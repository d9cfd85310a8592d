"""The JSON values of each kind of result.

A *column* is a list with one value for each sample, such as all the samples' ``"label"``. The
``entries`` here are the tensors of a wrapper's result, on the CPU and in the task's layout.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._inputs.class_names import members_of
from .._inputs.logits import with_class_axis
from .base import Task

Columns = dict[str, list[Any]]

NO_MASKS = (
    "to_records takes no masks or images, since it would list every pixel. Encode the result's "
    "tensors as images, or send a summary such as each mask's area."
)


def finite_or_none(values: Tensor) -> Any:
    """Give a tensor as nested lists, with None for NaN and for infinity, which JSON lacks."""
    values = values.detach().cpu()
    if values.isfinite().all():
        return values.tolist()
    array = values.double().numpy()
    return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()


def as_column(values: Tensor) -> list[Any]:
    """List each sample's values. A single value does not become a list of one."""
    if values.shape[1:] == (1,):
        values = values[:, 0]
    column: list[Any] = finite_or_none(values)
    return column


# Regression


def regression_columns(entries: dict[str, Tensor], task: Task) -> Columns:
    """Give the prediction, and the ends of any interval."""
    values = {"prediction": entries["prediction"]}
    intervals = entries.get("intervals")
    if intervals is not None:
        are_volumes = intervals.ndim > 5
        if task.has_pictures(intervals) or are_volumes:
            raise ValueError(NO_MASKS)
        values["lower"], values["upper"] = intervals.unbind(dim=-1)
    return {name: as_column(value) for name, value in values.items()}


# Classes


def class_columns(entries: dict[str, Tensor], task: Task, names: list[str] | None) -> Columns:
    """Give the likeliest label, its probability and any set, of each sample or of each token."""
    probs = entries["probs"]
    is_binary_mask = probs.ndim == 3 and task.multilabel and task.class_axis == 1
    if probs.ndim > 3 or is_binary_mask:
        raise ValueError(NO_MASKS)
    if probs.ndim == 3:
        return _token_columns(entries, task, names)

    logits = entries["logits"]
    if probs.ndim == 1:
        probs, logits = probs[:, None], logits[:, None]
    sets = entries.get("sets")
    if sets is not None and sets.ndim == 1:
        sets = sets[:, None]
    if probs.shape[1] == 1 and _decides_between_two(task, names, has_sets=sets is not None):
        logits = with_class_axis(logits)
        probs = logits.softmax(dim=1)
        if sets is not None and sets.shape[1] == 1:  # the set says only whether to flag class 1
            sets = torch.cat([torch.zeros_like(sets), sets], dim=1)
        columns = _top_label_columns(logits, probs, names)
    elif task.multilabel:
        columns = _likely_labels_columns(probs, names)
    else:
        columns = _top_label_columns(logits, probs, names)

    if sets is not None:
        columns["set"] = [_named(labels, names) for labels in members_of(sets, probs)]
    return columns


def _decides_between_two(task: Task, names: list[str] | None, *, has_sets: bool) -> bool:
    """Tell whether a single logit is for two classes, and not for one label or one candidate."""
    if task.padded:
        return False
    if not task.multilabel:
        return True
    if names is not None:
        return len(names) == 2
    return not has_sets


def _token_columns(entries: dict[str, Tensor], task: Task, names: list[str] | None) -> Columns:
    """Give each sample a list with a value for each token, from ``(N, K, L)`` entries."""
    n_samples, _, length = entries["probs"].shape
    of_tokens = {name: value.movedim(1, -1).flatten(0, 1) for name, value in entries.items()}
    columns = class_columns(of_tokens, task, names)
    starts = [sample * length for sample in range(n_samples)]
    return {
        name: [column[start : start + length] for start in starts]
        for name, column in columns.items()
    }


def _top_label_columns(logits: Tensor, probs: Tensor, names: list[str] | None) -> Columns:
    """Give each sample's likeliest label; None if its output has NaN, or no candidate."""
    probability, label = probs.max(dim=1)
    has_label = probability.isfinite() & (logits > -torch.inf).any(dim=1)
    labels = zip(_named(label.tolist(), names), has_label.tolist(), strict=True)
    return {
        "label": [label if is_known else None for label, is_known in labels],
        "probability": finite_or_none(probability.masked_fill(~has_label, torch.nan)),
    }


def _likely_labels_columns(probs: Tensor, names: list[str] | None) -> Columns:
    """Give each sample's labels that are likelier than not, and their probabilities."""
    likely = members_of(probs > 0.5, probs)
    return {
        "label": [_named(labels, names) for labels in likely],
        "probability": [probs[sample, labels].tolist() for sample, labels in enumerate(likely)],
    }


def _named(labels: list[int], names: list[str] | None) -> list[Any]:
    if names is None:
        return labels
    return [names[label] for label in labels]
