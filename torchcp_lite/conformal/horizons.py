"""Forecasts as libraries give them: with an axis of size 1, or with horizons that vary by batch."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._inputs.samples import SampleStatistics

#: In a fit: its batches had different horizons, so a new output may be shorter than the longest.
VARYING_HORIZON = "varying_horizon"
#: The columns that have an entry for each target, and what stands in for a missing one.
_FILLS = {"scores": math.nan, "scales": math.nan, "sizes": 0.0, "widths": 0.0}


def with_horizon(values: Tensor, horizon: int, fill: float) -> Tensor:
    """Fill up the second axis to that length."""
    missing = max(0, horizon - values.shape[1])
    filler = values.new_full((values.shape[0], missing, *values.shape[2:]), fill)
    return torch.cat([values, filler], dim=1)


def with_one_horizon(chunks: Sequence[SampleStatistics]) -> Sequence[SampleStatistics]:
    """Give all chunks the longest horizon, as if their later targets had been NaN."""
    shapes = {tuple(chunk.layout["targets"]) for chunk in chunks}
    if len(shapes) == 1 or len({shape[1:] for shape in shapes}) > 1:
        return chunks
    return [_lengthened(chunk, max(shapes)[0]) for chunk in chunks]


def _lengthened(chunk: SampleStatistics, horizon: int) -> SampleStatistics:
    columns = dict(chunk.columns)
    for name in _FILLS.keys() & columns.keys():
        column = columns[name]
        if not chunk.layout["targets"] and name != "widths":  # a single target has no axis
            column = column[:, None]
        if column.ndim > 1:  # else it has one entry for the whole sample
            columns[name] = with_horizon(column, horizon, _FILLS[name])
    targets = [horizon, *chunk.layout["targets"][1:]]
    layout = {**chunk.layout, "targets": targets, VARYING_HORIZON: True}
    return replace(chunk, columns=columns, layout=layout)
