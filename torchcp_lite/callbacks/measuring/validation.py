"""What ``log_validation`` logs: metrics of the validation rows alone, which store nothing."""

import math
import warnings
from collections.abc import Iterable

import torch

from ..._binding.calibration import Calibration
from ..._errors import CalibrationWarning, warn
from ..._fit.evaluation import Evaluation, Summary
from ..._fit.fitting import FitOptions
from ..._fit.pipeline import Pipeline
from ..._fit.reservoir import Reservoir
from ..._fit.sources import HeldOutputs
from ..._inputs.samples import Samples
from ...metrics.measures import output_measures

_OF_OUTPUTS, _OF_REGIONS = ("ece", "brier", "log_loss"), ("set_size", "interval_width")


class ValidationTally:
    """Sums over the model's own probabilities, and a bounded sample of rows for the regions."""

    def __init__(self, pipeline: Pipeline, options: FitOptions) -> None:
        self.pipeline, self.options, self.summary = pipeline, options, Summary()
        self.sample = Reservoir(pipeline.seed, options.max_values, pipeline.task)
        self.diverged = False

    def extend(self, stream: Iterable[Samples]) -> "ValidationTally":
        """Count some rows."""
        pipeline, measures = self.pipeline, output_measures(self.pipeline.task)
        for rows in stream:
            # A run that diverges is EarlyStopping's to end, and not ours.
            self.diverged |= not rows.output.nan_to_num(math.inf, math.inf, 0).isfinite().all()
            if self.diverged:
                continue
            answer = {"logits": pipeline.logits(rows.output)}
            with rows.numbered():
                wanted = [name for name in _OF_OUTPUTS if name in measures]
                sums = {n: measures[n].statistics(answer, rows.target).cpu() for n in wanted}
            self.summary.add(Summary(sums))
            if pipeline.rule is not None and set(_OF_REGIONS) & set(pipeline.task.region_metrics):
                self.sample.extend([rows])
        return self

    def __getstate__(self) -> dict[str, object]:
        # Only the sums and the sample cross processes.
        return {**vars(self), "pipeline": None, "sample": self.sample.on_cpu()}

    def values(self, parts: list["ValidationTally"]) -> dict[str, float]:
        """The metrics of all processes' tallies, by name; NaN where they cannot be had."""
        task, measures = self.pipeline.task, output_measures(self.pipeline.task)
        rule_measures = {} if self.pipeline.rule is None else self.pipeline.rule.measures()
        names = [
            n for n in (*_OF_OUTPUTS, *_OF_REGIONS) if n in (*task.output_metrics, *rule_measures)
        ]
        values = dict.fromkeys(names, math.nan)
        if not any(part.diverged for part in parts):
            total = Summary()
            for part in parts:
                total.add(part.summary)
            values |= {name: float(measures[name].value(sums)) for name, sums in total.sums.items()}  # type: ignore[misc]
            sample = Reservoir.merge([part.sample.on_cpu() for part in parts])
            values |= self._region_sizes(sample.up_to()) if len(sample) else {}
        return {f"val_{name}": values[name] for name in names}

    def _region_sizes(self, rows: Samples) -> dict[str, float]:
        """Fit a copy of the pipeline on these rows, and measure its regions on them."""
        trial = Calibration(self.pipeline.copy())
        try:
            with warnings.catch_warnings(), torch.inference_mode(False):
                warnings.simplefilter("ignore", CalibrationWarning)  # about a fit that is not kept
                source = HeldOutputs(rows.map(torch.clone))
                trial.fit_outputs(source, self.options, trained=False)
                evaluation = Evaluation(trial.pipeline, _OF_REGIONS)
                return evaluation.values(evaluation.over(source))
        except ValueError as error:
            warn(f"The validation samples give no size of regions, so it is logged as NaN: {error}")
            return {}
