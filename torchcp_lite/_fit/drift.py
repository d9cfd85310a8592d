"""A pipeline's drift monitor: fitting it with the other parts, and judging a test set by it.

The monitor's numbers for each sample travel in the same ``SampleStatistics`` as the rule's, in
columns whose names have a prefix. In its ``layout``, the bare prefix is the key of the
``OutputSpec``, which says what kind of output the monitor watches.
"""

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
    statistics: SampleStatistics, samples: Samples, task: Task
) -> SampleStatistics:
    """Add the monitor's numbers for ``samples``, whose outputs are those that a user would get."""
    spec = OutputSpec.for_task(samples.output, task)
    with samples.numbering_errors():
        watched = statistics_of(spec, samples.output, samples.target)
    columns = dict(statistics.columns)
    for name, column in watched.items():
        columns[_PREFIX + name] = column
    return replace(statistics, columns=columns, layout={**statistics.layout, _PREFIX: spec})


def fit_monitor(
    monitor: DriftMonitor, statistics: SampleStatistics, class_names: list[str] | None
) -> SampleStatistics:
    """Fit the monitor, and give ``statistics`` back for the rule, without the ``OutputSpec``."""
    layout = dict(statistics.layout)
    spec = layout.pop(_PREFIX)
    monitor._fit_statistics(spec, _drift_columns(statistics), labelled=True)
    monitor._join_pipeline(class_names)
    return replace(statistics, layout=layout)


def drift_metrics(monitor: DriftMonitor, statistics: SampleStatistics) -> dict[str, float]:
    """Show these samples to a fresh copy of the monitor, and give its alarm and its evidence."""
    fresh = copy.deepcopy(monitor).reset()
    # The samples are shuffled, since a loader that is sorted by class would look like drift.
    order = sample_uniforms(monitor.seed, "drift test", statistics.index).argsort()
    fresh._update_statistics(_drift_columns(statistics.take(order)), labelled=True)
    return {"drift_alarm": float(fresh.alarm), "drift_log10_evidence": math.log10(fresh.evidence)}


def _drift_columns(statistics: SampleStatistics) -> dict[str, Tensor]:
    return {
        name.removeprefix(_PREFIX): column
        for name, column in statistics.columns.items()
        if name.startswith(_PREFIX)
    }
