"""Fitting a pipeline on a stream, with no sample used both to learn and to set the threshold."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._errors import warn
from .._inputs.arguments import check_integer, check_rate
from .._inputs.precision import Precision, probe_precision
from .._inputs.samples import Samples, SampleStatistics, append_chunk, n_learning_samples
from .._inputs.values import check_not_empty, refuse_nan, with_one_wait
from .._math.arrays import MAX_VALUES
from .._torch.tensors import is_readable, per_sample, sent
from ..conformal.base import CONVERTED, TRANSFORMED, TUNING_SHARE
from .drift import fit_monitor, with_drift_statistics
from .pipeline import Pipeline
from .reservoir import Reservoir
from .sources import Source

_HEAD_SHARE = 0.5
_FEWEST_ROWS = 100


@dataclass(frozen=True)
class FitOptions:
    """What share of the samples a calibrator or a head learns from, and how much is held for it."""

    learn_share: float | None = None
    max_values: int = MAX_VALUES

    def __post_init__(self) -> None:
        if self.learn_share is not None:
            check_rate(self.learn_share, "learn_share")
        check_integer(self.max_values, "max_values", 1)


def learning_share(pipeline: Pipeline, head_has_samples: bool, options: FitOptions) -> float:
    """Give the share of the calibration set that is kept from the threshold, to learn from."""
    calibrator, rule = pipeline.calibrator, pipeline.rule
    needed = max(
        _HEAD_SHARE if pipeline.head is not None and not head_has_samples else 0.0,
        calibrator.learn_share if calibrator is not None and calibrator.learns else 0.0,
        TUNING_SHARE if rule is not None and rule.score.learns else 0.0,
    )
    return needed and (options.learn_share or needed)


def learning_count(pipeline: Pipeline, total: int, share: float, options: FitOptions) -> int:
    """Turn that share into a count. Of few samples, a calibrator's share would be too few."""
    learns = pipeline.calibrator is not None and pipeline.calibrator.learns
    fewest = min(_FEWEST_ROWS, total // 2) if learns and options.learn_share is None else 0
    return max(fewest, n_learning_samples(total, share))


def fit_pipeline(
    pipeline: Pipeline, source: Source, head_source: Source | None, options: FitOptions
) -> None:
    """Fit every part on the outputs of ``source``; the head on ``head_source``, if there is one."""
    start_fit(pipeline)
    _Fit(pipeline, source, options).run(head_source)


class _Fit:
    """One fit. All that can fail runs within ``all_gather``, so that no process hangs."""

    def __init__(self, pipeline: Pipeline, source: Source, options: FitOptions) -> None:
        self.pipeline, self.source, self.options = pipeline, source, options
        self.gather = source.runtime.all_gather
        self._units: dict[str, Any] | None = None
        self._learnt = 0

    def run(self, head_source: Source | None) -> None:
        pipeline, gather = self.pipeline, self.gather
        if head_source is not None:
            head_data = self._reservoir(head_source, "Reading the head's samples")
            gather(lambda: fit_head(pipeline, head_data.up_to()))
        if not pipeline.needs_unseen_samples:  # a calibrator alone learns from all the samples
            reservoir = self._reservoir(self.source)
            gather(lambda: learn(pipeline, reservoir.up_to(), head=False))
            return
        if share := learning_share(pipeline, head_source is not None, self.options):
            head = pipeline.head is not None and head_source is None
            scores = self._learn_then_score(share, head)
        else:
            shares = self.source.read("Calibrating", self._score)
            scores = [chunk for chunks in shares for chunk in chunks]
        check_not_empty(sum(map(len, scores)))
        gather(lambda: set_thresholds(pipeline, self._joined(scores)))
        if units := next(filter(None, gather(lambda: self._units)), None):
            pipeline.fit_metadata = {**pipeline.fit_metadata, "units": units}

    def _joined(self, scores: list[SampleStatistics]) -> SampleStatistics:
        rule = self.pipeline.rule
        joined = SampleStatistics.join(scores).in_order() if rule is None else rule._joined(scores)
        return replace(joined, learnt_from=self._learnt)

    def _score(self, stream: Iterable[Samples]) -> list[SampleStatistics]:
        chunks: list[SampleStatistics] = []
        for rows in filter(len, stream):
            self._units = self._units or inspect_units(self.pipeline, rows)
            device = rows.output.device
            if not chunks:  # they have learnt on the CPU
                for part in filter(None, (self.pipeline.calibrator, self.pipeline.head)):
                    part.to(device)
            scores = with_one_wait(partial(calibration_scores, self.pipeline, rows), device)
            append_chunk(chunks, scores)
            del rows  # it may be a view of a whole batch
        return [chunk.to("cpu") for chunk in chunks]

    def _without_nan(self, rows: Samples) -> Samples:
        """Refuse NaN here, since the sample may be dropped before a part sees it."""

        def check() -> None:
            with rows.numbered():
                refuse_nan(rows.output, "The output")
                self.pipeline.task.refuse_nan_targets(rows.target)

        with_one_wait(check, rows.output.device)
        return rows

    def _reservoir(self, source: Source, stage: str = "Calibrating") -> Reservoir:
        """Hold the outputs of one pass, or a uniform sample of them if they exceed the limit."""
        empty = Reservoir(self.pipeline.seed, self.options.max_values, self.pipeline.task)
        shares = source.read(
            stage, lambda rows: empty.extend(map(self._without_nan, rows)).on_cpu()
        )
        reservoir = Reservoir.merge(shares)
        check_not_empty(reservoir.seen)
        return reservoir

    def _learn(self, reservoir: Reservoir, count: int, head: bool) -> float:
        """Learn from the first ``count`` samples of the shuffle, and give their highest key."""
        key, self._learnt = reservoir.highest_key(count), count
        self.gather(lambda: learn(self.pipeline, reservoir.up_to(key), head=head))
        return key

    def _learn_then_score(self, share: float, head: bool) -> list[SampleStatistics]:
        """Learn from a share of the samples, and score the others, in a second pass if need be."""
        reservoir = self._reservoir(self.source)
        if not reservoir.complete:
            wanted = learning_count(self.pipeline, reservoir.seen, share, self.options)
            count = min(len(reservoir), wanted)
            replay = _Replay(reservoir, self._learn(reservoir, count, head))
            passes = self.source.read(
                "Calibrating", lambda rows: (self._score(replay.others(rows)), replay.tally)
            )
            if [sum(tally[i] for _, tally in passes) for i in (0, 1)] == [reservoir.seen, count]:
                return [chunk for chunks, _ in passes for chunk in chunks]
            _report_no_replay(reservoir)
        count = learning_count(self.pipeline, len(reservoir), share, self.options)
        key = self._learn(reservoir, count, head)
        rest = (chunk.take(reservoir.keys(chunk) > key) for chunk in reservoir.chunks)
        return self.source.runtime.on_each_rank(lambda: self._score(rest))


class _Replay:
    """A second pass. If the rows that learnt turn up in their old places, the others are new."""

    def __init__(self, reservoir: Reservoir, key: float) -> None:
        self.reservoir, self.key = reservoir, key
        self.index, order = torch.cat([chunk.index for chunk in reservoir.chunks]).sort()
        self.marks = torch.cat([_marks(chunk) for chunk in reservoir.chunks])[order]
        self.tally = [0, 0]  # rows met, and rows that learnt and were recognised

    def others(self, stream: Iterator[Samples]) -> Iterator[Samples]:
        differs = torch.zeros((), dtype=torch.bool)
        for rows in stream:
            learnt = self.reservoir.keys(rows) <= self.key
            if learnt.any():
                known = self.reservoir.reduced(rows.where(learnt))
                places = torch.searchsorted(self.index, known.index).clamp(max=len(self.index) - 1)
                marks = sent(self.marks[places], known.output.device)
                differs = differs | ~_marks(known).isclose(marks, 1e-3, 1e-5, equal_nan=True).all()
                if is_readable(differs) and differs:
                    return
            self.tally = [self.tally[0] + len(rows), self.tally[1] + int(learnt.sum())]
            yield rows.where(~learnt)
        if differs:
            self.tally = [0, 0]


def _marks(rows: Samples) -> Tensor:
    """A few numbers of each row to know it by."""
    output, target = per_sample(rows.output), per_sample(rows.target)
    if rows.ragged:  # the width depends on the other samples
        some = [output[:, 0], output.amax(dim=1)]
    else:
        some = [output[:, column] for column in (0, output.shape[1] // 2, -1)]
    return torch.stack([column.float() for column in (*some, target[:, 0])], dim=1)


def _report_no_replay(reservoir: Reservoir) -> None:
    problem = (
        f"The outputs exceed max_values={reservoir.max_values:,}, and the loader did not give the "
        "same samples in the same order a second time"
    )
    remedy = (
        "Use a loader that repeats itself (no own shuffling or augmentation), or raise max_values."
    )
    if reservoir.thinned:
        raise ValueError(f"{problem}, which large dense outputs need. {remedy}")
    warn(
        f"{problem}. A random subset of {len(reservoir):,} of its {reservoir.seen:,} samples was "
        f"split between learning and the threshold instead; the guarantee holds. {remedy}"
    )


def start_fit(pipeline: Pipeline) -> None:
    """Drop the earlier fit, which may have kept the calibrator from the rule's task."""
    pipeline._forget()
    if pipeline.calibrator is not None and pipeline.calibrator.learns:
        pipeline.calibrator._set_task(pipeline.task)


def inspect_units(pipeline: Pipeline, rows: Samples) -> dict[str, Any] | None:
    """Learn from some samples which way an ``inverse_transform`` runs, and where it ends."""
    units = pipeline.units(rows.output, rows.target)
    with rows.numbered():
        return None if units is None else units.inspect(rows.target)


def fit_head(pipeline: Pipeline, rows: Samples) -> None:
    """Fit the quantile head, and remember which layer feeds it."""
    assert pipeline.head is not None
    assert pipeline.rule is not None
    levels = pipeline.head._quantiles_for(pipeline.task.side, pipeline.rule.alpha)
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


def learn(pipeline: Pipeline, rows: Samples, *, head: bool) -> None:
    """Fit the head, the calibrator and a tuned score, on samples that set no threshold."""
    if head:
        fit_head(pipeline, rows)
    if pipeline.calibrator is not None and pipeline.calibrator.learns:
        with rows.numbered(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "These logits look like")  # inspect_first has said so
            data = pipeline.task.for_calibrator(pipeline.logits(rows.output), rows.target)
            pipeline.calibrator.fit(*data, weights=rows.weights)
    if pipeline.rule is not None and pipeline.rule.score.learns:
        pipeline.rule.tune(_for_rule(pipeline, rows, pipeline.refined(rows.output, rows.features)))


def calibration_scores(pipeline: Pipeline, rows: Samples) -> SampleStatistics:
    """Reduce some samples to the few numbers that the rule and the drift monitor keep."""
    with rows.numbered():
        pipeline.task.refuse_nan_targets(rows.target)
        if pipeline.rule is None or pipeline.head is not None:  # else its score will see them
            refuse_nan(rows.output, "The output")
    refined, rule = pipeline.refined(rows.output, rows.features), pipeline.rule
    kept = None if rule is None else rule._calibration_scores(_for_rule(pipeline, rows, refined))
    if kept is not None and pipeline.converts_logits:
        kept = replace(kept, probes=probe_precision(rows.output, rows.index))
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
    return kept


def _for_rule(pipeline: Pipeline, rows: Samples, refined: Tensor) -> Samples:
    layout = rows.layout | ({} if pipeline.inverse_transform is None else {TRANSFORMED: True})
    if pipeline.converts_logits:
        layout[CONVERTED] = True
    output = pipeline.for_rule(rows.output, refined)
    return replace(rows, output=output, features=None, layout=layout)


def set_thresholds(pipeline: Pipeline, statistics: SampleStatistics) -> None:
    """Fit the rule and the drift monitor, from the :func:`calibration_scores` of all samples."""
    if pipeline.drift is not None:
        statistics = fit_monitor(pipeline.drift, statistics, pipeline.class_names)
        pipeline.fit_metadata = {
            **pipeline.fit_metadata,
            "drift": pipeline.drift._mark,
        }
    if pipeline.converts_logits and statistics.probes is not None:
        precision = Precision.from_probes(statistics.probes)
        pipeline.fit_metadata = {**pipeline.fit_metadata, **precision.as_metadata()}
        statistics = replace(statistics, probes=None)
    if pipeline.rule is not None:
        pipeline.rule.calibrate(statistics)
    if pipeline.rule is not None and pipeline.calibrator is not None:
        pipeline.rule._warn_of_labels_at_zero(pipeline.calibrator._labels_at_zero)
