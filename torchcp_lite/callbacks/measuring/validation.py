"""What ``log_validation`` logs: metrics of the validation samples alone, which change no fit."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace

import torch

from ..._errors import CalibrationWarning, warn
from ..._fit.evaluation import Evaluation, Summary
from ..._fit.fitting import FitOptions, fit_pipeline
from ..._fit.pipeline import Pipeline
from ..._fit.reservoir import Reservoir
from ..._fit.sources import HeldOutputs
from ..._inputs.samples import Samples
from ..._torch.processes import Processes
from ...metrics.measures import output_measures

_OUTPUT_METRICS = ("ece", "brier", "log_loss")
_REGION_METRICS = ("set_size", "interval_width")


class ValidationTally:
    """What is kept of one validation loader's samples until their metrics are logged.

    That is sums for the metrics of the uncalibrated probabilities, and a random subset of the
    samples, of bounded size, for the size of the regions.

    It does not hold the pipeline, so that it can be sent to other processes.
    """

    def __init__(self, pipeline: Pipeline, options: FitOptions) -> None:
        self._summary = Summary()
        self._reservoir = Reservoir(pipeline.seed, options.max_values, pipeline.task)
        self._has_diverged = False

    def add(self, pipeline: Pipeline, stream: Iterable[Samples]) -> None:
        """Count some batches of samples."""
        measures = output_measures(pipeline.task)
        names = [name for name in _OUTPUT_METRICS if name in measures]
        has_region_sizes = any(name in pipeline.task.region_metrics for name in _REGION_METRICS)
        for samples in stream:
            # A run that diverges raises nothing here: its metrics are NaN, and EarlyStopping may
            # end it. An output of minus infinity only masks a class, and is no sign of divergence.
            unmasked = samples.output.nan_to_num(nan=math.inf, posinf=math.inf, neginf=0)
            self._has_diverged |= not unmasked.isfinite().all()
            if self._has_diverged:
                continue
            result = {"logits": pipeline.logits(samples.output)}
            with samples.numbering_errors():
                sums = {n: measures[n].statistics(result, samples.target).cpu() for n in names}
            self._summary.add(Summary(sums))
            if pipeline.rule is not None and has_region_sizes:
                self._reservoir.add(samples)

    def of_all(self, processes: Processes) -> "ValidationTally":
        """Give the tally of all processes together."""
        self._reservoir.move_to_cpu()
        total, *others = processes.gather(self)
        for other in others:
            total._summary.add(other._summary)
            total._has_diverged |= other._has_diverged
        total._reservoir = Reservoir.merge([share._reservoir for share in (total, *others)])
        return total

    def values(self, pipeline: Pipeline, options: FitOptions) -> dict[str, float]:
        """Give the metrics by the names that they are logged under; NaN where there is none."""
        available = set(pipeline.task.output_metrics)
        if pipeline.rule is not None:
            available |= set(pipeline.rule.measures())
        values: dict[str, float] = {}
        if not self._has_diverged:
            values |= self._output_metrics(pipeline)
            values |= self._region_sizes(pipeline, options)
        names = [name for name in (*_OUTPUT_METRICS, *_REGION_METRICS) if name in available]
        return {f"val_{name}": values.get(name, math.nan) for name in names}

    def _output_metrics(self, pipeline: Pipeline) -> dict[str, float]:
        values = {}
        for name, measure in output_measures(pipeline.task).items():
            if name in self._summary.sums and measure.value is not None:
                values[name] = float(measure.value(self._summary.sums[name]))
        return values

    def _region_sizes(self, pipeline: Pipeline, options: FitOptions) -> dict[str, float]:
        """Fit a copy of the pipeline on the held samples, and measure its regions on them."""
        self._reservoir.move_to_cpu()
        reservoir = Reservoir.merge([self._reservoir])  # which trims it to its limit
        if len(reservoir) == 0:
            return {}
        samples = reservoir.up_to()  # without a limit, all that it holds
        trial = pipeline.copy()
        try:
            with warnings.catch_warnings(), torch.inference_mode(False):
                warnings.simplefilter("ignore", CalibrationWarning)  # about a fit that is not kept
                source = HeldOutputs(samples.map(torch.clone))
                # The model is still in training, so its outputs need not fit the targets yet.
                fit_pipeline(trial, source, replace(options, trained=False))
                evaluation = Evaluation(trial, only=_REGION_METRICS)
                return evaluation.values(evaluation.over(source))
        except ValueError as error:
            warn(f"The validation samples give no size of regions, so it is logged as NaN: {error}")
            return {}
