"""A pipeline's drift monitor: fitting it with the other parts, and judging a test set by it."""

import copy
import math
from dataclasses import replace

from torch import Tensor

from .._inputs.samples import Samples, SampleStatistics
from .._math.draws import sample_uniforms
from .._tasks.base import Task
from ..conformal.drift.monitor import DriftMonitor, statistics_of
from ..conformal.drift.statistics import OutputSpec

_PREFIX = "drift: "


def with_drift_statistics(
    kept: SampleStatistics | None, rows: Samples, task: Task
) -> SampleStatistics:
    """What a rule keeps of some rows, with what a monitor does. Their output is the answered."""
    spec = OutputSpec.for_task(rows.output, task)
    with rows.numbered():
        found = statistics_of(spec, rows.output, rows.target)
    kept = kept or SampleStatistics(rows.index, {})
    columns = {**kept.columns, **{_PREFIX + name: column for name, column in found.items()}}
    return replace(kept, columns=columns, layout={**kept.layout, _PREFIX: spec})


def _own(statistics: SampleStatistics) -> dict[str, Tensor]:
    named = statistics.columns.items()
    return {
        name.removeprefix(_PREFIX): column for name, column in named if name.startswith(_PREFIX)
    }


def fit_monitor(
    monitor: DriftMonitor, statistics: SampleStatistics, class_names: list[str] | None
) -> SampleStatistics:
    """Fit it, and give back the rule's part of ``statistics``."""
    layout = dict(statistics.layout)
    monitor._fit_statistics(layout.pop(_PREFIX), _own(statistics), labelled=True)
    monitor._join_pipeline(class_names)
    return replace(statistics, layout=layout)


def judge(monitor: DriftMonitor, statistics: SampleStatistics) -> dict[str, float]:
    """What a fresh copy makes of these rows. They are shuffled, since loaders are often sorted."""
    fresh = copy.deepcopy(monitor).reset()
    order = sample_uniforms(monitor.seed, "drift test", statistics.index).argsort()
    fresh._update_statistics(_own(statistics.take(order)), labelled=True)
    return {"drift_alarm": float(fresh.alarm), "drift_log10_evidence": math.log10(fresh.evidence)}
