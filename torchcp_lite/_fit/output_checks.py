"""Whether the outputs and the targets are what a pipeline's parts expect."""

import warnings
from contextlib import suppress
from dataclasses import replace

import torch

from .._errors import CalibrationWarning, NoSamplesError
from .._inputs.samples import Samples
from .._inputs.values import refuse_nan
from .._math.arrays import CHUNK_VALUES
from .pipeline import Pipeline
from .steps import calibration_scores, inspect_units, learn, start_fit
from .units import check_model_units

_MOST_TRIED_SAMPLES = 16
#: Stands in for every output in a dry run. Any score accepts it, and it never looks like a softmax,
#: since no number of classes makes it sum to 1.
_NEUTRAL_OUTPUT = 0.4


def check_first_outputs(pipeline: Pipeline, samples: Samples, *, trained: bool = True) -> None:
    """Raise or warn if the first samples of a fit are not of the kind that the parts expect.

    The outputs of a model that is not ``trained`` are not judged by how well they fit the targets.
    """
    task = pipeline.task
    task.check_names(pipeline.class_names, samples.output)
    any_scale = not trained or pipeline.takes_any_scale
    with samples.numbering_errors():
        task.check_scale(samples.output, from_logits=pipeline.from_logits, any_scale=any_scale)
    if pipeline.rule is None:
        return

    score = pipeline.output_score
    score._check_targets(samples.output, samples.target)
    if not trained:
        return
    if task.regression:
        score._check_outputs(samples.output, samples.target)
    units = pipeline.units(samples.output, samples.target)
    if units is not None:  # there is an inverse_transform
        check_model_units(units, samples.target)
    score._warn_of_other_units(samples.output, samples.target)


def refuse_nan_samples(pipeline: Pipeline, samples: Samples) -> None:
    """Raise for NaN among the outputs, and among the targets unless it marks a gap."""
    with samples.numbering_errors():
        refuse_nan(samples.output, "The output")
        pipeline.task.refuse_nan_targets(samples.target)


def dry_run(pipeline: Pipeline, samples: Samples) -> None:
    """Raise what a fit would raise about shapes and targets, for a model that is still untrained.

    It fits a copy of the parts on a few of the samples, with a constant in place of their outputs.
    """
    check_first_outputs(pipeline, samples, trained=False)
    inspect_units(pipeline, samples)  # only for what it raises about an inverse_transform

    samples_per_chunk = max(2, CHUNK_VALUES // samples.values_per_sample)
    count = min(len(samples), _MOST_TRIED_SAMPLES, samples_per_chunk)
    tried = samples.take(torch.arange(count)).to("cpu")
    constant = torch.full_like(tried.output, _NEUTRAL_OUTPUT, dtype=torch.float32)
    tried = replace(tried, output=constant)

    trial = pipeline.copy()
    start_fit(trial)
    with warnings.catch_warnings(), suppress(NoSamplesError):
        warnings.simplefilter("ignore", CalibrationWarning)
        to_learn_from = tried
        has_positions = pipeline.task.position_counts(tried) is not None
        if has_positions:  # one pixel or token of each sample is enough to learn from
            to_learn_from = pipeline.task.keep_positions(tried, 1)
        learn(trial, to_learn_from, with_head=pipeline.head is not None)
        if pipeline.rule is None:
            trial.refined(tried.output, None)
        else:
            calibration_scores(trial, tried)
