"""Turning a wrapper's result into a dict for each sample, in strict JSON."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._fit.pipeline import Pipeline
from .._inputs.class_names import holds_text, text_per_sample
from .._inputs.containers import outline
from .._tasks.base import Task
from .._tasks.json_columns import (
    NO_MASKS,
    Columns,
    as_column,
    class_columns,
    finite_or_none,
    regression_columns,
)
from .._torch.tensors import as_tensor


def to_records(pipeline: Pipeline, result: Any) -> list[dict[str, Any]]:
    """Give a dict for each sample of what the wrapper with this pipeline has returned."""
    rule = pipeline.rule
    task = pipeline.task
    if rule is None:
        return _as_records(_calibrated_columns(pipeline, result))
    if rule.answer_key == "detections":
        return _detection_records(result)

    key = rule.answer_key or task.region_key
    entries = _entries(result, key, task)
    if task.regression:
        columns = regression_columns(entries, task)
    elif rule._has_plain_scores:  # its outputs stand for no probability
        columns = {name: [None] * len(entries[key]) for name in ("label", "probability")}
    else:
        columns = class_columns(entries, task, pipeline.class_names)
    if rule.answer_key is not None:
        columns[key] = as_column(entries[key])
    return _as_records(columns)


def _entries(result: Any, key: str, task: Task) -> dict[str, Tensor]:
    """Check that a result is whole, and give its tensors on the CPU, in the task's layout."""
    needed = ["prediction", key] if task.regression else ["logits", "probs", key]
    if not isinstance(result, Mapping) or not set(needed) <= set(result):
        raise TypeError(
            f"result is {outline(result)}; expected the dict with {needed} that a call of this "
            "wrapper returns."
        )
    return {
        name: task.from_model_layout(as_tensor(result[name], name).detach().cpu())
        for name in needed
    }


def _as_records(columns: Columns) -> list[dict[str, Any]]:
    samples = zip(*columns.values(), strict=True)
    return [dict(zip(columns, values, strict=True)) for values in samples]


def _calibrated_columns(pipeline: Pipeline, result: Any) -> Columns:
    """Give the columns for a ``CalibratedModel``, whose result is the calibrated logits alone."""
    if isinstance(result, Mapping):
        raise TypeError(
            "result is a dict; expected the logits that a call of this wrapper returns."
        )
    task = pipeline.task
    logits = task.from_model_layout(as_tensor(result, "result").detach().cpu())
    return class_columns(task.result_entries(logits, logits), task, pipeline.class_names)


def _detection_records(result: Any) -> list[dict[str, Any]]:
    if not isinstance(result, list) or not all(isinstance(image, Mapping) for image in result):
        raise TypeError(
            f"result is {outline(result)}; expected the list of dicts that a call of this wrapper "
            "returns."
        )
    if any("masks" in image for image in result):
        raise ValueError(f'{NO_MASKS} For the boxes alone, drop "masks" from each dict.')
    return [{name: _plain(value, name) for name, value in image.items()} for image in result]


def _plain(value: Any, name: str) -> Any:
    """Give an entry of a detector's dict as JSON values. Text stays as it is."""
    if value is None or isinstance(value, str):
        return value
    if holds_text(value):
        return text_per_sample(value)
    return finite_or_none(as_tensor(value, name))
