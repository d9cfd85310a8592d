"""Fitting a pipeline on a stream, with no row used both to learn and to set the threshold."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._checks.loaders import check_loader, share_rows, warn_if_resampled
from .._core.checks import check_integer, check_not_empty, check_rate, refuse_nan
from .._core.errors import inform, warn
from .._core.kernels import MAX_VALUES
from .._core.regions import per_row
from .._core.rows import Rows, RowStatistics, append_chunk, learning_rows
from ..conformal.base import TUNING_SHARE
from . import fit_steps
from .loaders import Loader
from .pipeline import Pipeline
from .reservoir import Reservoir
from .sources import Consumer, Result, Source

_HEAD_SHARE = 0.5
_FEWEST_ROWS = 100


@dataclass(frozen=True)
class FitOptions:
    """How many rows the parts that learn may take, and how many numbers may be held for them."""

    learn_share: float | None = None
    max_values: int = MAX_VALUES

    def __post_init__(self) -> None:
        if self.learn_share is not None:
            check_rate(self.learn_share, "learn_share")
        check_integer(self.max_values, "max_values", 1)


def check_loaders(
    pipeline: Pipeline, loader: Loader, head_loader: Loader | None, options: FitOptions
) -> None:
    """Refuse loaders that cannot serve, and report options that would have no effect."""
    check_loader(loader, "The calibration loader")
    warn_if_resampled(loader)
    splits = pipeline.needs_unseen_rows and _learning_share(pipeline, head_loader, options)
    if options.learn_share is not None and not splits:
        inform(
            "learn_share has no effect: it divides the rows between a rule and something that "
            "learns, and here there are not both. Leave it out."
        )
    if head_loader is None:
        return
    check_loader(head_loader, "head_loader")
    if pipeline.head is None:
        raise ValueError("Got head_loader but no head. Pass head=QuantileHead(), or leave it out.")
    if share_rows(loader, head_loader):
        raise ValueError(
            "head_loader holds rows of the calibration loader, which would make the guarantee "
            "false. Pass other rows, such as the training data, or leave head_loader out."
        )


def _learning_share(pipeline: Pipeline, head_rows: object, options: FitOptions) -> float:
    """The share of the calibration rows that is kept from the threshold."""
    calibrator, rule = pipeline.calibrator, pipeline.rule
    needed = max(
        _HEAD_SHARE if pipeline.head is not None and head_rows is None else 0.0,
        calibrator.learn_share if calibrator is not None and calibrator.learns else 0.0,
        TUNING_SHARE if rule is not None and rule.score.learns else 0.0,
    )
    return needed and (options.learn_share or needed)


def _learning_rows(pipeline: Pipeline, total: int, share: float, options: FitOptions) -> int:
    """How many that is. Of few rows a calibrator's small share would be too few."""
    learns = pipeline.calibrator is not None and pipeline.calibrator.learns
    fewest = min(_FEWEST_ROWS, total // 2) if learns and options.learn_share is None else 0
    return max(fewest, learning_rows(total, share))


def check_row_count(
    pipeline: Pipeline, rows: int, head_loader: Loader | None, options: FitOptions
) -> None:
    """Refuse, before any work, a number of rows with which the rule cannot be fitted."""
    if pipeline.rule is not None:
        share = _learning_share(pipeline, head_loader, options)
        learning = _learning_rows(pipeline, rows, share, options) if share else 0
        pipeline.rule.check_reachable(rows - learning)


def fit_pipeline(
    pipeline: Pipeline,
    source: Source,
    head_source: Source | None,
    options: FitOptions,
    *,
    trained: bool = True,
) -> None:
    """Fit every part. If anything fails, the earlier fit stays.

    Unless the model is ``trained``, its outputs are not judged by how well they fit the targets.
    """
    with pipeline.transaction(), torch.inference_mode(False), torch.no_grad():
        fit_steps.start_fit(pipeline)
        _Fit(pipeline, source, options, trained).run(head_source)


class _Fit:
    """One fit. All that can fail runs within ``all_gather``, so that no process hangs."""

    def __init__(
        self, pipeline: Pipeline, source: Source, options: FitOptions, trained: bool
    ) -> None:
        self.pipeline, self.source, self.options, self.trained = pipeline, source, options, trained
        self._seen: dict[str, Any] = {}  # how the model was run
        self._learnt = 0

    def run(self, head_source: Source | None) -> None:
        pipeline, gather = self.pipeline, self.source.all_gather
        if head_source is not None:
            head_data = self._reservoir(head_source, "Reading the head's rows")
            gather(lambda: fit_steps.fit_head(pipeline, head_data.up_to()))
        if not pipeline.needs_unseen_rows:
            reservoir = self._reservoir(self.source)
            gather(lambda: fit_steps.learn(pipeline, reservoir.up_to(), head=False))
        else:
            if share := _learning_share(pipeline, head_source, self.options):
                head = pipeline.head is not None and head_source is None
                statistics = self._learn_then_score(share, head)
            else:
                found = self._over(self.source, self._calibration_scores)
                statistics = [rows for chunks in found for rows in chunks]
            check_not_empty(sum(map(len, statistics)))
            gather(lambda: fit_steps.calibrate(pipeline, self._joined(statistics)))
        seen = next(filter(None, gather(lambda: self._seen)))  # a process may have had no rows
        pipeline.fit_metadata = {**seen, **pipeline.fit_metadata}

    def _joined(self, statistics: list[RowStatistics]) -> RowStatistics:
        return replace(RowStatistics.join(statistics).in_order(), learnt_from=self._learnt)

    def _over(
        self,
        source: Source,
        consume: Consumer[Result],
        stage: str = "Calibrating",
        inspect: bool = True,
    ) -> list[Result]:
        def inspected(stream: Iterator[Rows]) -> Iterator[Rows]:
            for number, rows in enumerate(stream):
                if inspect and number == 0:
                    found = fit_steps.inspect_first(self.pipeline, rows, trained=self.trained)
                    dtype = None if self.pipeline.rule is None else str(rows.output.dtype)
                    self._seen = {"dtype": dtype, **rows.layout, **found}
                with rows.numbered():  # here, since a sample may drop the row
                    refuse_nan(rows.output, "The output")
                    self.pipeline.task.refuse_nan_targets(rows.target)
                yield rows

        return source.read(self.pipeline, stage, lambda stream: consume(inspected(stream)))

    def _calibration_scores(self, stream: Iterable[Rows]) -> list[RowStatistics]:
        chunks: list[RowStatistics] = []
        for rows in filter(len, stream):
            append_chunk(chunks, fit_steps.calibration_scores(self.pipeline, rows))
        return chunks

    def _reservoir(self, source: Source, stage: str = "Calibrating") -> Reservoir:
        pipeline = self.pipeline
        empty = Reservoir(pipeline.seed, self.options.max_values, pipeline.task)
        reservoir = Reservoir.merge(self._over(source, empty.extend, stage))
        check_not_empty(reservoir.seen)
        return reservoir

    def _learn(self, reservoir: Reservoir, count: int, head: bool) -> float:
        """Learn from the first ``count`` rows of the shuffle, and return their highest key."""
        key, self._learnt = reservoir.highest_key(count), count
        self.source.all_gather(
            lambda: fit_steps.learn(self.pipeline, reservoir.up_to(key), head=head)
        )
        return key

    def _learn_then_score(self, share: float, head: bool) -> list[RowStatistics]:
        reservoir = self._reservoir(self.source)
        if not reservoir.complete:
            count = min(
                len(reservoir), _learning_rows(self.pipeline, reservoir.seen, share, self.options)
            )
            replay = _Replay(reservoir, self._learn(reservoir, count, head))
            passes = self._over(
                self.source,
                lambda rows: (self._calibration_scores(replay.others(rows)), replay.tally),
                inspect=False,
            )
            if [sum(tally[i] for _, tally in passes) for i in (0, 1)] == [reservoir.seen, count]:
                return [rows for statistics, _ in passes for rows in statistics]
            _report_no_replay(reservoir)
        count = _learning_rows(self.pipeline, len(reservoir), share, self.options)
        key = self._learn(reservoir, count, head)
        rest = (chunk.take(reservoir.keys(chunk) > key) for chunk in reservoir.chunks)
        statistics: list[RowStatistics] = []
        self.source.all_gather(lambda: statistics.extend(self._calibration_scores(rest)))
        return statistics


class _Replay:
    """A second pass. If the rows that learnt turn up in their old places, the others are new."""

    def __init__(self, reservoir: Reservoir, key: float) -> None:
        self.reservoir, self.key = reservoir, key
        self.index, order = torch.cat([chunk.index for chunk in reservoir.chunks]).sort()
        self.marks = torch.cat([_marks(chunk) for chunk in reservoir.chunks])[order]
        self.tally = [0, 0]  # rows met, and rows that learnt and were recognised

    def others(self, stream: Iterator[Rows]) -> Iterator[Rows]:
        for rows in stream:
            learnt = self.reservoir.keys(rows) <= self.key
            known = self.reservoir.reduced(rows.take(learnt))
            places = torch.searchsorted(self.index, known.index).clamp(max=len(self.index) - 1)
            if not torch.allclose(_marks(known), self.marks[places], 1e-3, 1e-5, equal_nan=True):
                return
            self.tally[0] += len(rows)
            self.tally[1] += len(known)
            yield rows.take(~learnt)


def _marks(rows: Rows) -> Tensor:
    """A few numbers of each row to know it by."""
    output, target = per_row(rows.output), per_row(rows.target)
    columns = torch.linspace(0, output.shape[1] - 1, 3).long()
    return torch.cat([output[:, columns].float(), target[:, :1].float()], dim=1).cpu()


def _report_no_replay(reservoir: Reservoir) -> None:
    problem = (
        f"The outputs exceed max_values={reservoir.max_values:,}, and the loader did not give the "
        "same rows in the same order a second time"
    )
    remedy = (
        "Use a loader that repeats itself (no own shuffling or augmentation), or raise max_values."
    )
    if reservoir.thinned:
        raise ValueError(f"{problem}, which large dense outputs need. {remedy}")
    warn(
        f"{problem}. A uniform sample of {len(reservoir):,} of its {reservoir.seen:,} rows was "
        f"split between learning and the threshold instead; the guarantee holds. {remedy}"
    )
