"""What a fit does with some rows, part by part. ``fitting.py`` decides which rows go where."""

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._core.errors import CalibrationWarning, NoRowsError
from .._core.kernels import CHUNK_VALUES
from .._core.rows import Rows, RowStatistics
from ..conformal.base import IMPOSSIBLE, TRANSFORMED, warn_if_impossible
from .drift import fit_monitor, with_drift_statistics
from .pipeline import POINT, Pipeline


def start_fit(pipeline: Pipeline) -> None:
    """Drop the earlier fit, which may have kept the calibrator from the rule's task."""
    pipeline.forget()
    if pipeline.calibrator is not None and pipeline.calibrator.learns:
        pipeline.calibrator._set_task(pipeline.task)


def inspect_first(pipeline: Pipeline, rows: Rows, *, trained: bool = True) -> dict[str, Any]:
    """Object to the first rows of a stream, if they are not what the parts expect.

    It gives what the fit must remember of them. The outputs of a model that is not ``trained`` may
    look like anything by chance, but for summing to 1.
    """
    pipeline.task.check_names(pipeline.class_names, rows.output)
    any_scale = not trained or getattr(pipeline.calibrator, "_takes_any_scale", False)
    with rows.numbered():
        pipeline.task.check_scale(
            rows.output, from_logits=pipeline.from_logits, any_scale=any_scale
        )
    units = pipeline.units(rows.output, rows.target)
    if pipeline.rule is not None:
        # A head is given a point, which is not yet what the score reads.
        score = pipeline.rule.score if pipeline.head is None else POINT
        score.inspect(rows.output, rows.target)
        if trained and pipeline.task.regression:
            score._inspect_outputs(rows.output, rows.target)
    if trained and units is not None:
        units.check_model_units(rows.target)
    with rows.numbered():
        return {} if units is None else {"units": units.inspect(rows.target)}


def fit_head(pipeline: Pipeline, rows: Rows) -> None:
    """Teach the head, and remember which layer feeds it."""
    assert pipeline.head is not None
    assert pipeline.rule is not None
    levels = pipeline.head.quantiles_for(pipeline.task.side, pipeline.rule.alpha)
    target, holes = rows.target, pipeline.task.padding is not None
    if holes:
        target = target.double().where(pipeline.task.labelled(target), torch.nan)
    with rows.numbered():
        pipeline.head.fit(
            rows.features,
            rows.output,
            target,
            seed=pipeline.seed,
            ignore_nan=holes,
            quantiles=levels,
        )
    pipeline.fit_metadata = {
        **pipeline.fit_metadata,
        "layer": rows.layout.get("layer", pipeline.head.layer),
    }


def learn(pipeline: Pipeline, rows: Rows, *, head: bool) -> None:
    """Fit whatever learns, on rows that will not set the threshold."""
    if head:
        fit_head(pipeline, rows)
    if pipeline.calibrator is not None and pipeline.calibrator.learns:
        with rows.numbered(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "These logits look like")  # inspect_first has said so
            pipeline.calibrator.fit(pipeline.logits(rows.output), rows.target, weights=rows.weights)
    if pipeline.rule is not None and pipeline.rule.score.learns:
        pipeline.rule.tune(_for_rule(pipeline, rows, pipeline.refined(rows.output, rows.features)))


def calibration_scores(pipeline: Pipeline, rows: Rows) -> RowStatistics:
    """What the rule and the drift monitor keep of some rows, on the CPU."""
    refined, rule = pipeline.refined(rows.output, rows.features), pipeline.rule
    kept = None if rule is None else rule.calibration_scores(_for_rule(pipeline, rows, refined))
    if (units := pipeline.units(rows.output, rows.target)) is not None:
        with rows.numbered():
            units.check_bounds(rows.target)
    if pipeline.drift is not None:
        answered = (
            pipeline.in_user_units(rows)
            if pipeline.task.regression
            else replace(rows, output=refined)
        )
        kept = with_drift_statistics(kept, answered, pipeline.task)
    assert kept is not None
    return kept.to("cpu")


def _for_rule(pipeline: Pipeline, rows: Rows, refined: Tensor) -> Rows:
    layout = rows.layout | ({} if pipeline.inverse_transform is None else {TRANSFORMED: True})
    output = pipeline.for_rule(rows.output, refined)
    return replace(rows, output=output, features=None, layout=layout)


def calibrate(pipeline: Pipeline, statistics: RowStatistics) -> None:
    """Fit the rule and the drift monitor, from the :func:`calibration_scores` of all rows."""
    if pipeline.drift is not None:
        statistics = fit_monitor(pipeline.drift, statistics, pipeline.class_names)
        pipeline.fit_metadata = {
            **pipeline.fit_metadata,
            "drift": pipeline.drift.fit_metadata["mark"],
        }
    if pipeline.rule is not None:
        pipeline.rule.calibrate(statistics)
    if (rule := pipeline.rule) is not None and rule.answer_key is None:
        lifted = {} if pipeline.calibrator is None else pipeline.calibrator.fit_metadata
        if lifted.get("labels_at_zero", 0) > rule.alpha:  # the rule has seen only the floor
            warn_if_impossible(torch.tensor(IMPOSSIBLE, device="cpu"), rule.alpha)


def dry_run(pipeline: Pipeline, rows: Rows) -> None:
    """Raise what a fit would raise about shapes and targets, for a model still untrained."""
    inspect_first(pipeline, rows, trained=False)
    count = min(len(rows), 16, max(2, CHUNK_VALUES // rows.values_per_row))
    rows = rows.take(torch.arange(count)).to("cpu")
    # Any score takes this value, and no number of classes makes it sum to 1.
    rows = replace(rows, output=torch.full_like(rows.output, 0.4, dtype=torch.float32))
    trial = pipeline.copy()
    start_fit(trial)
    with warnings.catch_warnings(), suppress(NoRowsError):
        warnings.simplefilter("ignore", CalibrationWarning)
        few = pipeline.task.some_positions(rows, 1) if pipeline.task.extent(rows) else rows
        learn(trial, few, head=pipeline.head is not None)
        if pipeline.rule is None:
            trial.refined(rows.output, None)
        else:
            calibration_scores(trial, rows)
