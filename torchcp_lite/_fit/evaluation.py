"""Measuring a fitted pipeline on test rows, as sums that batches and processes can add up."""

import functools
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from .._data.loaders import Loader
from .._inputs.samples import Samples, SampleStatistics, append_chunk
from .._model.weights import buffers_kept
from .._running.loader_outputs import LoaderOutputs
from .._running.reader import SHOWN_IMAGES, Reader
from .._tasks.base import Task
from ..metrics.conditional import worst_coverage
from ..metrics.measures import group_tallies, output_measures
from .drift import judge, with_drift_statistics
from .pipeline import Pipeline
from .sources import Source

_SHOWN_ROWS = 1000  # intervals kept for the figure
_SHOWN_POSITIONS = 16


@dataclass
class Summary:
    """Each measure's sums, each group's (covered, count), and a few intervals to draw."""

    sums: dict[str, Tensor] = field(default_factory=dict)
    groups: dict[int | str, Tensor] = field(default_factory=dict)
    shown: list[Samples] = field(default_factory=list)
    #: Of images, the first samples whole, with their regions as the output.
    images: list[Samples] = field(default_factory=list)
    #: For a drift monitor, a few numbers of every row.
    watched: list[SampleStatistics] = field(default_factory=list)

    def add(self, other: "Summary") -> "Summary":
        """Count the rows of ``other`` too."""
        for name, value in other.sums.items():
            own = self.sums.get(name, torch.zeros_like(value))
            if own.shape != value.shape:  # histograms differ in length
                own, value = torch.nn.utils.rnn.pad_sequence([own, value], batch_first=True)
            self.sums[name] = own + value
        for group, tally in other.groups.items():
            self.groups[group] = self.groups.get(group, 0) + tally
        self.shown += other.shown
        self.images += other.images
        for statistics in other.watched:
            append_chunk(self.watched, statistics)
        return self

    def group_table(self) -> tuple[list[str], Tensor]:
        """The groups in sorted order, and their ``(2, groups)`` tallies."""
        names = sorted(self.groups)
        return list(map(str, names)), torch.stack([self.groups[name] for name in names], dim=1)


class Evaluation:
    """The measures that a pipeline's task and rule name."""

    def __init__(self, pipeline: Pipeline, only: Container[str] | None = None) -> None:
        self.pipeline, rule = pipeline, pipeline.rule
        has_probabilities = rule is None or not rule._has_plain_scores
        measures = output_measures(pipeline.task) if has_probabilities else {}
        if rule is not None:
            measures |= rule.measures()
        self._monitor = pipeline.own_monitor() if only is None else None
        self.measures = {n: m for n, m in measures.items() if only is None or n in only}

    def over(self, source: Source) -> Summary:
        """The summary of all the rows, in every process."""
        parts = source.read("Measuring", self.summarise)
        return functools.reduce(Summary.add, parts, Summary())

    def summarise(self, stream: Iterable[Samples]) -> Summary:
        """The summary of some rows."""
        summary = Summary()
        for rows in stream:
            with rows.numbered():
                summary.add(self._measure(rows))
        return summary

    def _measure(self, rows: Samples) -> Summary:
        pipeline, task = self.pipeline, self.pipeline.task
        options = pipeline.rule_options(rows.groups, rows.weights)
        u = None if pipeline.rule is None else pipeline.rule._test_draws(rows)
        answer = pipeline(rows.output, rows.features, u=u, **options)
        answer["uncalibrated"] = pipeline.logits(rows.output)
        if pipeline.rule is not None and pipeline.rule._gives_distributions:
            u = rows.uniforms(pipeline.seed, "test", task.padding)
            answer["distribution"] = pipeline.distribution(
                rows.output, rows.features, u=u, **options
            )
        rows = pipeline.in_user_units(rows)
        sums = {name: m.statistics(answer, rows.target).cpu() for name, m in self.measures.items()}
        summary, region = Summary(sums), answer.get(task.region_key)
        if self._monitor is not None:
            answered = replace(rows, output=answer.get("logits", rows.output))
            summary.watched = [with_drift_statistics(None, answered, task).to("cpu")]
        if region is not None and rows.groups is not None and task.region_metrics:
            summary.groups = group_tallies(task, replace(rows, output=region))
        if region is not None and task.has_pictures(region):
            shown, first = replace(rows, output=region, features=None), rows.index < SHOWN_IMAGES
            summary.images = [shown.take(row).to("cpu") for row in first.nonzero()]
        if region is not None and task.regression and (early := rows.index < _SHOWN_ROWS).any():
            shown = replace(rows, output=region, features=None, images=None).take(early)
            summary.shown = [(_some_positions(shown, task) if region.ndim > 3 else shown).to("cpu")]
        return summary

    def values(self, summary: Summary) -> dict[str, float]:
        """What is logged."""
        values = {
            n: m.value(summary.sums[n])
            for n, m in self.measures.items()
            if m.value and summary.sums[n].numel()
        }
        if summary.groups:
            values["worst_group_coverage"] = worst_coverage(summary.group_table()[1])
        if {"flagged_share", "risk"} <= values.keys():  # these would count whole masks
            values = {k: v for k, v in values.items() if k not in self.pipeline.task.region_metrics}
        logged = {name: float(value) for name, value in values.items()}
        if self._monitor is not None and summary.watched:
            logged |= judge(self._monitor, SampleStatistics.join(summary.watched))
        return logged


def evaluate(reader: Reader, loader: Loader) -> dict[str, float]:
    """Measure a reader's pipeline on the batches of a loader, and leave its model as it was."""
    evaluation, reader.alignment.raises_if_ambiguous = Evaluation(reader.pipeline), True
    with reader.runtime.evaluating(), buffers_kept(reader.network.model):
        summary = evaluation.over(LoaderOutputs(reader, loader))
    if not summary.sums:
        raise ValueError(
            "The loader gave no samples to measure. A generator can be read only once."
        )
    return evaluation.values(summary)


def _some_positions(rows: Samples, task: Task) -> Samples:
    """Keep equally many of each image's intervals, whatever its size."""
    few = task.some_positions(rows, min(_SHOWN_POSITIONS, rows.target[0].numel()))
    places = torch.arange(_SHOWN_POSITIONS) % few.target.shape[2]
    return replace(few, output=few.output[:, :, places], target=few.target[:, :, places])
