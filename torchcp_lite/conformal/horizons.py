"""Forecasts whose horizon, the number of steps ahead, varies from batch to batch."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._inputs.samples import SampleStatistics

#: The columns that have an entry for each target, and what stands in for a missing one.
_FILL_VALUES = {"scores": math.nan, "scales": math.nan, "sizes": 0.0, "widths": 0.0}


def with_one_horizon(chunks: Sequence[SampleStatistics]) -> Sequence[SampleStatistics]:
    """Give all chunks the longest horizon, as if their later targets had been NaN."""
    target_shapes = {tuple(chunk.layout["targets"]) for chunk in chunks}
    if len(target_shapes) == 1:
        return chunks
    step_shapes = {shape[1:] for shape in target_shapes}
    if len(step_shapes) > 1:  # they differ in more than the horizon, which joining them reports
        return chunks
    longest_horizon = max(target_shapes)[0]
    return [_lengthened(chunk, longest_horizon) for chunk in chunks]


def _lengthened(chunk: SampleStatistics, horizon: int) -> SampleStatistics:
    """Fill up a chunk's columns to ``horizon`` steps."""
    target_shape = chunk.layout["targets"]  # of one sample: [steps, ...], or [] for a single target
    columns = dict(chunk.columns)
    for name in _FILL_VALUES.keys() & columns.keys():
        column = columns[name]
        # A single target has no axis of steps yet, except in "widths", which is always (N, D).
        if not target_shape and name != "widths":
            column = column[:, None]
        if column.ndim > 1:  # else it has one entry for the whole sample
            columns[name] = with_horizon(column, horizon, _FILL_VALUES[name])
    layout = {**chunk.layout, "targets": [horizon, *target_shape[1:]], "varying_horizon": True}
    return replace(chunk, columns=columns, layout=layout)


def with_horizon(values: Tensor, horizon: int, fill: float) -> Tensor:
    """Lengthen the second axis of ``values`` to ``horizon`` with ``fill``, if it is shorter."""
    n_missing = max(0, horizon - values.shape[1])
    filler = values.new_full((values.shape[0], n_missing, *values.shape[2:]), fill)
    return torch.cat([values, filler], dim=1)
