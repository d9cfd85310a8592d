"""Whether a model's outputs and the targets are what the parts expect."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from .._data.runtime import Result
from .._errors import CalibrationWarning, NoSamplesError
from .._inputs.samples import Samples
from .._math.arrays import CHUNK_VALUES
from .fitting import calibration_scores, inspect_units, learn, start_fit
from .pipeline import POINT, Pipeline
from .sources import Consumer, Source


class CheckedOutputs(Source):
    """The samples of another source, after a look at the first ones.

    The outputs of a model that is not ``trained`` are not judged by how well they fit the targets.
    """

    def __init__(self, source: Source, pipeline: Pipeline, trained: bool) -> None:
        self.runtime, self._source = source.runtime, source
        self._pipeline, self._trained, self._first = pipeline, trained, True

    def read(self, stage: str, consume: Consumer[Result]) -> list[Result]:
        return self._source.read(stage, lambda stream: consume(map(self._checked, stream)))

    def _checked(self, rows: Samples) -> Samples:
        if self._first:
            self._first = False
            inspect_first(self._pipeline, rows, trained=self._trained)
        return rows


def inspect_first(pipeline: Pipeline, rows: Samples, *, trained: bool = True) -> None:
    """Object to the first samples of a fit, if they are not of the kind that the parts expect."""
    pipeline.task.check_names(pipeline.class_names, rows.output)
    any_scale = not trained or pipeline.takes_any_scale
    with rows.numbered():
        pipeline.task.check_scale(
            rows.output, from_logits=pipeline.from_logits, any_scale=any_scale
        )
    if pipeline.rule is not None:
        # A head is given a point, which is not yet what the score reads.
        score = pipeline.rule.score if pipeline.head is None else POINT
        score._inspect(rows.output, rows.target)
        if trained and pipeline.task.regression:
            score._inspect_outputs(rows.output, rows.target)
    if trained and (units := pipeline.units(rows.output, rows.target)) is not None:
        units.check_model_units(rows.target)
    if trained and pipeline.rule is not None:
        score._warn_of_other_units(rows.output, rows.target)


def dry_run(pipeline: Pipeline, stream: Iterator[Samples]) -> int:
    """Raise what a fit would raise about shapes and targets, for a model that is still untrained.

    It tries the first samples of ``stream`` on a copy of the parts, and counts them.
    """
    if (first := next(stream, None)) is None:
        return 0
    inspect_first(pipeline, first, trained=False)
    inspect_units(pipeline, first)
    count = min(len(first), 16, max(2, CHUNK_VALUES // first.values_per_sample))
    rows = first.take(torch.arange(count)).to("cpu")
    # Any score takes this value, and no number of classes makes it sum to 1.
    rows = replace(rows, output=torch.full_like(rows.output, 0.4, dtype=torch.float32))
    trial, task = pipeline.copy(), pipeline.task
    start_fit(trial)
    with warnings.catch_warnings(), suppress(NoSamplesError):
        warnings.simplefilter("ignore", CalibrationWarning)
        few = task.some_positions(rows, 1) if task.extent(rows) else rows
        learn(trial, few, head=pipeline.head is not None)
        if pipeline.rule is None:
            trial.refined(rows.output, None)
        else:
            calibration_scores(trial, rows)
    return len(first)
