"""The steps of a fit that each work on samples at hand: learning, scoring, setting thresholds."""

import warnings
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from .._inputs.precision import Precision, probe_precision
from .._inputs.samples import Samples, SampleStatistics
from .._inputs.values import refuse_nan
from ..conformal.base import CONVERTED, TRANSFORMED
from .drift import fit_monitor, with_drift_statistics
from .pipeline import Pipeline, PipelineMetadata
from .units import UnitsFit, inspect_transform


def start_fit(pipeline: Pipeline) -> None:
    """Drop the earlier fit, and let the calibrator take on the pipeline's task."""
    pipeline._forget()
    # Only an unfitted calibrator accepts the task's ignore_index, so pass the task again now.
    if pipeline.calibrator is not None and pipeline.calibrator.learns:
        pipeline.calibrator._set_task(pipeline.task)


def learn(pipeline: Pipeline, samples: Samples, *, with_head: bool) -> None:
    """Fit the head, the calibrator and a tuned score, on samples that set no threshold."""
    if with_head:
        fit_head(pipeline, samples)
    if pipeline.calibrator is not None and pipeline.calibrator.learns:
        with samples.numbering_errors(), warnings.catch_warnings():
            # check_first_outputs has given this warning already.
            warnings.filterwarnings("ignore", "These logits look like")
            logits = pipeline.logits(samples.output)
            logits, labels = pipeline.task.for_calibrator(logits, samples.target)
            pipeline.calibrator.fit(logits, labels, weights=samples.weights)
    if pipeline.rule is not None and pipeline.rule.score.learns:
        refined = pipeline.refined(samples.output, samples.features)
        pipeline.rule.tune(_as_the_rule_sees(pipeline, samples, refined))
    pipeline.add_to_fit({"learnt_from": len(samples)})


def fit_head(pipeline: Pipeline, samples: Samples) -> None:
    """Fit the quantile head, and remember which layer feeds it."""
    head = pipeline.head
    assert head is not None
    assert pipeline.rule is not None
    quantiles = head._quantiles_for(pipeline.task.side, pipeline.rule.alpha)
    target = samples.target
    has_gaps = pipeline.task.padding is not None
    if has_gaps:
        target = target.double().where(pipeline.task.labelled(target), torch.nan)
    with samples.numbering_errors():
        head.fit(
            samples.features,
            samples.output,
            target,
            seed=pipeline.seed,
            ignore_nan=has_gaps,
            quantiles=quantiles,
        )
    pipeline.add_to_fit({"layer": samples.layout.get("layer", head.layer)})


def inspect_units(pipeline: Pipeline, samples: Samples) -> UnitsFit | None:
    """Learn from some samples whether an ``inverse_transform`` rises, and what its limits are."""
    units = pipeline.units(samples.output, samples.target)
    if units is None:
        return None
    with samples.numbering_errors():
        return inspect_transform(units, samples.target)


def calibration_scores(pipeline: Pipeline, samples: Samples) -> SampleStatistics:
    """Reduce some samples to the few numbers that the rule and the drift monitor keep."""
    rule = pipeline.rule
    with samples.numbering_errors():
        pipeline.task.refuse_nan_targets(samples.target)
        if rule is None or pipeline.head is not None:  # otherwise the rule's score refuses NaN
            refuse_nan(samples.output, "The output")
    refined = pipeline.refined(samples.output, samples.features)

    statistics = SampleStatistics(samples.index, {})
    if rule is not None:
        statistics = rule._calibration_scores(_as_the_rule_sees(pipeline, samples, refined))
        if pipeline.converts_logits:
            # The rule got converted logits, which hide how coarsely the model's output was rounded.
            statistics = replace(statistics, probes=probe_precision(samples.output, samples.index))

    units = pipeline.units(samples.output, samples.target)
    if units is not None:
        with samples.numbering_errors():
            units.check_bounds(samples.target)

    if pipeline.drift is None:
        return statistics
    if pipeline.task.regression:
        as_served = pipeline.in_user_units(samples)
    else:
        as_served = replace(samples, output=refined)
    return with_drift_statistics(statistics, as_served, pipeline.task)


def set_thresholds(pipeline: Pipeline, statistics: SampleStatistics) -> None:
    """Fit the rule and the drift monitor, from the :func:`calibration_scores` of all samples."""
    if pipeline.drift is not None:
        statistics = fit_monitor(pipeline.drift, statistics, pipeline.class_names)
        # This checksum of the monitor's fit shows later if another pipeline has fitted it again.
        pipeline.add_to_fit({"drift": pipeline.drift._mark})
    if pipeline.converts_logits and statistics.probes is not None:
        precision = Precision.from_probes(statistics.probes)
        pipeline.add_to_fit(cast("PipelineMetadata", precision.as_metadata()))
        statistics = replace(statistics, probes=None)
    if pipeline.rule is None:
        return
    pipeline.rule.calibrate(statistics)
    if pipeline.calibrator is not None:
        pipeline.rule._warn_of_labels_at_zero(pipeline.calibrator._labels_at_zero)


def _as_the_rule_sees(pipeline: Pipeline, samples: Samples, refined: Tensor) -> Samples:
    """Put the ``refined`` outputs in place of the model's.

    The samples' ``layout``, their dict of plain facts, tells the rule whether the logits were
    changed, by conversion or a calibrator, and whether an ``inverse_transform`` will be applied to
    its intervals.
    """
    layout = dict(samples.layout)
    if pipeline.inverse_transform is not None:
        layout[TRANSFORMED] = True
    if pipeline.converts_logits:
        layout[CONVERTED] = True
    output = pipeline.for_rule(samples.output, refined)
    return replace(samples, output=output, features=None, layout=layout)
