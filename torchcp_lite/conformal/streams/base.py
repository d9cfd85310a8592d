"""What the rules for time series and streams share: late labels, gaps and threads."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from ..._inputs.arguments import check_integer
from ..._inputs.samples import Samples, SampleStatistics
from ..._math.rank import fewest_samples
from ..._tasks.regions import as_intervals, as_sets, interval_targets
from ..._torch.tensors import ArrayLike, on_device_of, per_sample
from ...scores import RegressionScore, Score, SetScore
from ..base import FOR_U, Rule, RuleMetadata
from ..guarantees import percent

_Self = TypeVar("_Self", bound="StreamRule")


class StreamMetadata(RuleMetadata, total=False):
    """The plain values of a stream rule's state."""

    #: How many samples it has been given, in ``fit`` and since. It is the index of the next one.
    seen: int
    #: For a randomised score, what is added to the thresholds when a caller gives the draws.
    shift_for_u: float


class StreamRule(Rule):
    """A threshold for each target and tail, which moves as labels arrive.

    A score has two *tails* if each end of an interval has its own threshold, and otherwise one.
    The tails share alpha equally.

    A subclass defines ``_start`` and ``_learn``. Scores have a first axis of samples, followed by
    the shape of the thresholds. A missing target leaves a *gap*, where its score is NaN.
    """

    fit_metadata: StreamMetadata
    _adapts = True
    #: When the long-run miss rate is reached, for the sentence that states the guarantee.
    _condition: str
    #: Each threshold's latest scores, up to ``window``. Where it has had fewer, NaN comes first.
    recent: Tensor
    thresholds: Tensor

    def __init__(
        self, score: Score, alpha: float, window: int, seed: int, ignore_nan: bool
    ) -> None:
        super().__init__(score, alpha, seed)
        self.window = check_integer(window, "window", self._least_window())
        self._set_ignore_nan_by_target(ignore_nan)

    def _least_window(self) -> int:
        """Give the smallest ``window`` allowed: enough scores for a finite conformal quantile."""
        return fewest_samples(self.alpha / self.score.tails)

    @abstractmethod
    def _start(self, scores: Tensor) -> None:
        """Set the thresholds from the scores of ``fit``; ``recent`` is set already."""

    @abstractmethod
    def _learn(self, scores: Tensor, misses: Tensor, can_miss: Tensor) -> None:
        """Move the thresholds, and pass the old and the new scores to :meth:`_store_recent`.

        The arguments have one shape. ``misses`` is 1 where the issued region missed the truth, 0
        where it held it, and NaN in the gaps. ``can_miss`` says whether even the smallest region
        would have missed.
        """

    @property
    def threshold(self) -> Tensor:
        """The current threshold."""
        self._require_fit()
        return self.score.published(self._thresholds_in_force())

    def _guarantee(self) -> str:
        return (
            f"In the long run, the {self.task.region_key} miss {percent(self.alpha)} of the truths "
            f"that update is told, {self._condition}. Nothing is promised for any one sample."
        )

    def _thresholds_in_force(self) -> Tensor:
        """Give the thresholds that regions are made with."""
        return self.thresholds

    def _summarise(self, samples: Samples) -> dict[str, Tensor]:
        self._refuse_dense(samples.output)
        self._refuse_options(groups=samples.groups, weights=samples.weights)
        if not self.score.randomized:
            return {"scores": self._scores(samples)}
        scores, scores_for_u = self._scores(samples, both_draws=True).unbind(dim=-1)
        return {"scores": scores, "scores" + FOR_U: scores_for_u}

    def _calibrate(self, statistics: SampleStatistics) -> None:
        self._note_impossible(statistics["scores"])
        if self.score.randomized:
            # Where outputs repeat, a caller's draws ``u`` need another threshold than the draws
            # that follow from the outputs. Only the latter threshold is tracked, so it is started
            # last, and its state stays. The threshold for ``u`` keeps its first distance from it.
            thresholds_for_u = self._start_from(statistics["scores" + FOR_U])
            thresholds = self._start_from(statistics["scores"])
            shifts = (thresholds_for_u - thresholds).nan_to_num(nan=0, posinf=0, neginf=0)
            self.fit_metadata["shift_for_u"] = float(shifts.max())
        else:
            self._start_from(statistics["scores"])
        self.fit_metadata = {**self.fit_metadata, "seen": int(statistics.index[-1]) + 1}

    def _start_from(self, scores: Tensor) -> Tensor:
        """Set the whole state from the scores of ``fit``, and give the first thresholds."""
        self._store_recent(scores)
        self._start(scores)
        return self.thresholds

    def _store_recent(self, scores: Tensor) -> None:
        """Keep each threshold's last ``window`` scores, not counting the gaps."""
        may_have_gaps = self.ignore_nan or self.task.multilabel
        if may_have_gaps:
            gaps_first = (~scores.isnan()).long().argsort(dim=0, stable=True)
            scores = scores.gather(0, gaps_first)
        self.store(recent=scores[-self.window :])

    def update(self: _Self, output: ArrayLike, target: ArrayLike, *, region: ArrayLike) -> _Self:
        """Adjust the threshold, given the true values of samples that were predicted earlier.

        Labels may come late and in batches. If a sample's targets become known at different times,
        as in a multi-step forecast, build the rule with ``ignore_nan=True``. Then call this
        whenever one arrives, with NaN for the others.

        Args:
            output: The model's outputs for those samples.
            target: Their true labels or values.
            region: The sets or intervals that the rule returned for them at the time.
        """
        samples = Samples.read(output, target)
        return self._update_samples(samples, region, samples.target)

    def _update_samples(self: _Self, samples: Samples, region: ArrayLike, truth: Tensor) -> _Self:
        """Do what :meth:`update` does, for samples that are read already.

        ``truth`` is the target in the units of ``region``. It differs from ``samples.target`` where
        a pipeline has an ``inverse_transform``.
        """
        self._read(samples.output)  # only for its checks
        samples = replace(samples, output=self._without_unit_axis(samples.output))
        if len(samples) == 0:
            return self
        return self._change_at_once(lambda draft: draft._update(samples, region, truth))

    def _update(self, samples: Samples, region: ArrayLike, truth: Tensor) -> None:
        """Score the samples and learn from them. This runs on the copy of ``_change_at_once``."""
        n_seen = self.fit_metadata["seen"]
        scores = self._summarise(replace(samples, index=samples.index + n_seen))["scores"]
        if not self._is_transformed:  # otherwise the score's bounds are in other units
            self._check_bounds(samples)
        smallest_region = self._region(samples.output, self.recent.new_tensor(-math.inf), u=1.0)
        issued_region = self._read_region(region, like=smallest_region)

        scores = scores.to(self.recent.device)
        misses = self._misses(issued_region, truth).to(scores.device).reshape(scores.shape)
        can_miss = self._misses(smallest_region, samples.target)
        can_miss = can_miss.to(scores.device).reshape(scores.shape)
        misses = misses.to(scores).masked_fill(scores.isnan(), math.nan)
        self._note_impossible(scores)
        self._learn(scores, misses, can_miss)
        self.fit_metadata = {**self.fit_metadata, "seen": n_seen + len(samples)}

    def _read_region(self, region: ArrayLike, like: Tensor) -> Tensor:
        """Give a caller's regions as a tensor, which must hold as many values as ``like``."""
        read = as_sets if isinstance(self.score, SetScore) else as_intervals
        values = read(region)
        if values.numel() != like.numel():
            raise ValueError(
                f"region has shape {tuple(values.shape)}; expected {tuple(like.shape)}. Pass "
                "the regions that this rule issued for these outputs."
            )
        return values

    def _misses(self, region: Tensor, target: Tensor) -> Tensor:
        """Mark for each sample and threshold whether the region missed the truth."""
        score = self.score
        if isinstance(score, SetScore):
            covered, counted = self.task.hits(region, target)
            return per_sample(counted & ~covered).any(dim=1)
        assert isinstance(score, RegressionScore)
        truth = interval_targets(region, target, self.ignore_nan)
        misses = torch.stack([truth < region[..., 0], truth > region[..., 1]], dim=-1)
        if score.tails != 2:  # both sides share a threshold
            misses = misses.any(dim=-1)
        if score.joint:  # all targets share a threshold
            misses = score._over_targets(misses).any(dim=1)
        return misses

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        threshold_shape = self.recent.shape[1:]
        # ``recent`` grows with updates. It has at least the scores of ``fit``, up to the window.
        n_recent = min(self.window, max(len(self.recent), self._n_samples))
        return {"thresholds": threshold_shape, "recent": (n_recent, *threshold_shape)}

    def forward(
        self,
        output: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        alpha: float | None = None,
        u: ArrayLike | None = None,
    ) -> Tensor:
        """Return each sample's set or interval. Keep it, to pass to :meth:`update` later.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            groups: This rule does not support it, so it must be None.
            weights: This rule does not support it, so it must be None.
            alpha: This rule does not support it, so it must be None.
            u: Your own random number between 0 and 1 for each sample, for a randomised score such
                as ``APS``. By default it is a hash of the output. Other scores ignore it.
        """
        self._refuse_options(groups=groups, weights=weights, alpha=alpha)
        values = self._read(output)
        self._refuse_dense(values)
        thresholds = self._thresholds_in_force()
        if u is not None:
            thresholds = thresholds + self.fit_metadata.get("shift_for_u", 0.0)
        return on_device_of(output, self._region(values, thresholds, u))
