"""Fitting a pipeline on outputs, with no sample used both to learn and to set the threshold.

Where nothing learns, a fit is one pass that scores each batch. Where a calibrator, a head or a
score learns, the first pass holds the outputs in a reservoir (``reservoir.py``), which gives each
sample a random key. The samples with the lowest keys are learnt from, and the others are scored:
from the reservoir, or in a second pass if the reservoir could not hold them all.
"""

import functools
from dataclasses import dataclass, field, replace

import torch

from .._errors import warn
from .._inputs.arguments import check_integer, check_rate
from .._inputs.samples import Samples, SampleStatistics, append_chunk, n_learning_samples
from .._inputs.values import check_not_empty, with_one_wait
from .._math.arrays import MAX_VALUES
from .._torch.processes import Processes
from ..conformal.base import TUNING_SHARE
from .output_checks import check_first_outputs, refuse_nan_samples
from .pipeline import Pipeline
from .reservoir import Reservoir, SecondPass
from .sources import Source
from .steps import calibration_scores, fit_head, inspect_units, learn, set_thresholds, start_fit
from .units import UnitsFit

#: By default, a head learns from this share of the calibration set.
_HEAD_SHARE = 0.5
#: By default, a calibrator learns from at least so many samples, if that is at most half of all.
_FEWEST_FOR_A_CALIBRATOR = 100


@dataclass(frozen=True)
class FitOptions:
    """How a fit divides and holds its samples."""

    #: The share of the samples that is learnt from. With None, the parts' defaults decide.
    learn_share: float | None = None
    #: The most outputs and features, counted in numbers, that are held to learn from.
    max_values: int = MAX_VALUES
    #: False for an untrained model, whose outputs are not expected to fit the targets.
    trained: bool = True

    def __post_init__(self) -> None:
        if self.learn_share is not None:
            check_rate(self.learn_share, "learn_share")
        check_integer(self.max_values, "max_values", 1)


def fit_pipeline(
    pipeline: Pipeline, source: Source, options: FitOptions, head_source: Source | None = None
) -> None:
    """Fit every part on the outputs of ``source``. If anything fails, the earlier fit stays.

    The head learns from ``head_source`` instead, if there is one.
    """
    processes = source.processes
    with pipeline._transaction(), torch.inference_mode(False), torch.no_grad():
        start_fit(pipeline)
        if head_source is not None:
            reservoir = _hold(pipeline, head_source, options, "Reading the head's samples")
            with processes.failing_together():
                fit_head(pipeline, reservoir.up_to())

        if not pipeline.needs_unseen_samples:  # a calibrator alone learns from all the samples
            reservoir = _hold(pipeline, source, options)
            with processes.failing_together():
                learn(pipeline, reservoir.up_to(), with_head=False)
            return

        head_has_samples = head_source is not None
        if learning_share(pipeline, options, head_has_samples=head_has_samples):
            scores = _learn_then_score(pipeline, source, options, head_has_samples)
        else:
            scores = _score_all(pipeline, source, options)

        check_not_empty(sum(map(len, scores.chunks)))
        with processes.failing_together():
            set_thresholds(pipeline, scores.joined(pipeline))
        if scores.units is not None:
            pipeline.add_to_fit({"units": scores.units})


def learning_share(pipeline: Pipeline, options: FitOptions, *, head_has_samples: bool) -> float:
    """Give the share of the calibration set that is learnt from; 0 if nothing learns from it.

    ``head_has_samples`` says that the head learns from a source of its own, and so needs no share.
    """
    default_shares = []
    if pipeline.head is not None and not head_has_samples:
        default_shares.append(_HEAD_SHARE)
    if pipeline.calibrator is not None and pipeline.calibrator.learns:
        default_shares.append(pipeline.calibrator.learn_share)
    if pipeline.rule is not None and pipeline.rule.score.learns:
        default_shares.append(TUNING_SHARE)

    if not any(default_shares):
        return 0.0
    if options.learn_share is not None:
        return options.learn_share
    return max(default_shares)


def learning_count(
    pipeline: Pipeline, n_samples: int, options: FitOptions, *, head_has_samples: bool
) -> int:
    """Count the samples that are learnt from, out of a calibration set of ``n_samples``."""
    share = learning_share(pipeline, options, head_has_samples=head_has_samples)
    if not share:
        return 0
    count = n_learning_samples(n_samples, share)
    if pipeline.calibrator_learns and options.learn_share is None:
        # Of a small calibration set, the default share would be too few.
        return max(count, min(_FEWEST_FOR_A_CALIBRATOR, n_samples // 2))
    return count


@dataclass
class _Scores:
    """What a fit keeps of the samples that set the threshold."""

    chunks: list[SampleStatistics] = field(default_factory=list)
    #: What the first samples showed of the ``inverse_transform``, if there is one.
    units: UnitsFit | None = None
    #: How many other samples were learnt from.
    n_learnt: int = 0

    def add(self, pipeline: Pipeline, samples: Samples) -> None:
        """Score a batch of samples."""
        if len(samples) == 0:
            return
        device = samples.output.device
        if not self.chunks:  # this is the first batch
            self.units = inspect_units(pipeline, samples)
            for part in (pipeline.calibrator, pipeline.head):
                if part is not None:
                    part.to(device)  # parts learn on the CPU, where the reservoir is
        score = functools.partial(calibration_scores, pipeline, samples)
        append_chunk(self.chunks, with_one_wait(score, device))

    def move_to_cpu(self) -> None:
        """Fetch the scores from the device, once at the end, since each fetch waits for it."""
        self.chunks = [chunk.to("cpu") for chunk in self.chunks]

    def of_all(self, processes: Processes) -> "_Scores":
        """Give the scores of all processes together."""
        total = _Scores(n_learnt=self.n_learnt)
        for share in processes.gather(self):
            total.chunks += share.chunks
            if total.units is None:
                total.units = share.units
        return total

    def joined(self, pipeline: Pipeline) -> SampleStatistics:
        """Give the scores as one table, sorted by the samples' numbers."""
        if pipeline.rule is None:
            table = SampleStatistics.join(self.chunks).in_order()
        else:
            table = pipeline.rule._joined(self.chunks)
        return replace(table, n_learnt_from=self.n_learnt)


def _score_all(pipeline: Pipeline, source: Source, options: FitOptions) -> _Scores:
    """Score every sample in one pass, and keep no output."""
    scores = _Scores()
    with source.open("Calibrating") as stream:
        for samples in stream:
            if not scores.chunks:
                check_first_outputs(pipeline, samples, trained=options.trained)
            scores.add(pipeline, samples)
            del samples  # or its memory would be held while the next batch is made
        scores.move_to_cpu()
    return scores.of_all(source.processes)


def _hold(
    pipeline: Pipeline, source: Source, options: FitOptions, stage: str = "Calibrating"
) -> Reservoir:
    """Hold the outputs of one pass, or a random subset of them if they exceed ``max_values``.

    Every process gets the same reservoir, on the CPU, with the samples of all processes.
    """
    reservoir = Reservoir(pipeline.seed, options.max_values, pipeline.task)
    with source.open(stage) as stream:
        for samples in stream:
            if reservoir.n_seen == 0:
                check_first_outputs(pipeline, samples, trained=options.trained)
            # NaN is refused here, since the reservoir may drop a sample before any part sees it.
            check = functools.partial(refuse_nan_samples, pipeline, samples)
            with_one_wait(check, samples.output.device)
            reservoir.add(samples)
            del samples, check  # or their memory would be held while the next batch is made
        reservoir.move_to_cpu()
    reservoir = Reservoir.merge(source.processes.gather(reservoir))
    check_not_empty(reservoir.n_seen)
    return reservoir


def _learn_then_score(
    pipeline: Pipeline, source: Source, options: FitOptions, head_has_samples: bool
) -> _Scores:
    """Learn from a share of the samples, and score the others."""
    processes = source.processes
    with_head = pipeline.head is not None and not head_has_samples
    reservoir = _hold(pipeline, source, options)

    if not reservoir.is_complete:
        wanted = learning_count(
            pipeline, reservoir.n_seen, options, head_has_samples=head_has_samples
        )
        n_learnt = min(len(reservoir), wanted)
        last_key = reservoir.highest_key(n_learnt)
        with processes.failing_together():
            learn(pipeline, reservoir.up_to(last_key), with_head=with_head)
        scores = _score_in_second_pass(pipeline, source, SecondPass(reservoir, last_key), n_learnt)
        if scores is not None:
            return scores
        _report_unlike_passes(reservoir)

    # Both the samples to learn from and those to score come from the reservoir. If a second pass
    # has failed, the parts learn again, from their share of just the held samples.
    n_learnt = learning_count(pipeline, len(reservoir), options, head_has_samples=head_has_samples)
    last_key = reservoir.highest_key(n_learnt)
    scores = _Scores(n_learnt=n_learnt)
    # Every process holds the whole reservoir, so there is nothing to gather.
    with processes.failing_together():
        learn(pipeline, reservoir.up_to(last_key), with_head=with_head)
        for samples in reservoir.after(last_key):
            scores.add(pipeline, samples)
        scores.move_to_cpu()
    return scores


def _score_in_second_pass(
    pipeline: Pipeline, source: Source, second_pass: SecondPass, n_learnt: int
) -> _Scores | None:
    """Score the samples that were not learnt from; None if the pass was unlike the first."""
    scores = _Scores(n_learnt=n_learnt)
    with source.open("Calibrating") as stream:
        for samples in second_pass.without_learnt(stream):
            scores.add(pipeline, samples)
            del samples  # or its memory would be held while the next batch is made
        scores.move_to_cpu()
    n_seen = sum(source.processes.gather(second_pass.n_seen))
    n_recognised = sum(source.processes.gather(second_pass.n_recognised))
    if n_seen != second_pass.reservoir.n_seen or n_recognised != n_learnt:
        return None
    return scores.of_all(source.processes)


def _report_unlike_passes(reservoir: Reservoir) -> None:
    """Warn that the fit makes do with the reservoir, or raise if that lacks some positions."""
    problem = (
        f"The outputs exceed max_values={reservoir.max_values:,}, and the loader did not give the "
        "same samples in the same order a second time"
    )
    remedy = (
        "Use a loader that repeats itself (no own shuffling or augmentation), or raise max_values."
    )
    if reservoir.lacks_positions:
        raise ValueError(f"{problem}, which large dense outputs need. {remedy}")
    warn(
        f"{problem}. A random subset of {len(reservoir):,} of its {reservoir.n_seen:,} samples was "
        f"split between learning and the threshold instead; the guarantee holds. {remedy}"
    )
