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
from ..base import FOR_U, TRANSFORMED, Rule

_Self = TypeVar("_Self", bound="StreamRule")


class StreamRule(Rule):
    """A threshold for each target and tail, which moves as labels arrive."""

    _adapts = True
    #: The latest scores of each; where there were too few, NaN comes first.
    recent: Tensor
    thresholds: Tensor

    def __init__(
        self, score: Score, alpha: float, window: int, seed: int, ignore_nan: bool
    ) -> None:
        super().__init__(score, alpha, seed)
        self.window = check_integer(window, "window", self._least_window())
        self._set_ignore_nan_by_target(ignore_nan)

    def _least_window(self) -> int:
        return fewest_samples(self.alpha / self.score.tails)

    @abstractmethod
    def _start(self, scores: Tensor) -> None:
        """Set the thresholds from the scores of ``fit``; ``recent`` is set already."""

    @abstractmethod
    def _learn(self, scores: Tensor, misses: Tensor, can_miss: Tensor) -> None:
        """Move the thresholds, and keep the new ``scores``. Scores and misses are NaN in the gaps.

        ``can_miss`` says whether even the smallest region would have missed the truth.
        """

    @property
    def threshold(self) -> Tensor:
        """The current threshold."""
        self._require_fit()
        return self.score.published(self._in_force())

    def _in_force(self) -> Tensor:
        """The thresholds that regions are made with."""
        return self.thresholds

    def _summarise(self, rows: Samples) -> dict[str, Tensor]:
        self._refuse_dense(rows.output)
        self._refuse_options(groups=rows.groups, weights=rows.weights)
        if not self.score.randomized:
            return {"scores": self._scores(rows)}
        own, independent = self._scores(rows, both_draws=True).unbind(dim=-1)
        return {"scores": own, "scores" + FOR_U: independent}

    def _calibrate(self, statistics: SampleStatistics) -> None:
        self._note_impossible(statistics["scores"])
        starts = []
        for name in ["scores" + FOR_U] * self.score.randomized + ["scores"]:
            self._keep(statistics[name])
            self._start(statistics[name])
            starts.append(self.thresholds)
        if self.score.randomized:
            # Where outputs repeat, a caller's draws need another threshold than their own do.
            shifts = (starts[0] - starts[1]).nan_to_num(0, 0, 0)
            self.fit_metadata["shift" + FOR_U] = float(shifts.max())
        self.fit_metadata = {**self.fit_metadata, "seen": int(statistics.index[-1]) + 1}

    def _keep(self, scores: Tensor) -> None:
        if self.ignore_nan or self.task.multilabel:
            scores = scores.gather(0, (~scores.isnan()).long().argsort(dim=0, stable=True))
        self.store(recent=scores[-self.window :])

    def update(self: _Self, output: ArrayLike, target: ArrayLike, *, region: ArrayLike) -> _Self:
        """Learn the truth about some samples, however late and however many at once.

        With ``ignore_nan``, a sample may come once for each of its targets, with NaN for the
        others.

        Args:
            output: The model's outputs for those samples.
            target: Their truths.
            region: The regions that were issued for them at the time.
        """
        rows = Samples.read(output, target)
        return self._update_samples(rows, region, rows.target)

    def _update_samples(self: _Self, rows: Samples, region: ArrayLike, truth: Tensor) -> _Self:
        """:meth:`update`, where ``truth`` is the target in the units of ``region``."""
        self._read(rows.output)
        rows = replace(rows, output=self._without_unit_axis(rows.output))
        if len(rows) == 0:
            return self
        return self._change_at_once(lambda draft: draft._update(rows, region, truth))

    def _update(self, rows: Samples, region: ArrayLike, truth: Tensor) -> None:
        seen = self.fit_metadata["seen"]
        scores = self._summarise(replace(rows, index=rows.index + seen))["scores"]
        if TRANSFORMED not in self.fit_metadata:
            self._check_bounds(rows)
        smallest = self._region(rows.output, self.recent.new_tensor(-math.inf), 1.0)
        region = (as_sets if isinstance(self.score, SetScore) else as_intervals)(region)
        if region.numel() != smallest.numel():
            raise ValueError(
                f"region has shape {tuple(region.shape)}; expected {tuple(smallest.shape)}. Pass "
                "the regions that this rule issued for these outputs."
            )
        scores = scores.to(self.recent.device)
        misses, can_miss = (
            self._misses(*pair).to(scores.device).reshape(scores.shape)
            for pair in ((region, truth), (smallest, rows.target))
        )
        self._note_impossible(scores)
        self._learn(scores, misses.to(scores).masked_fill(scores.isnan(), math.nan), can_miss)
        self.fit_metadata = {**self.fit_metadata, "seen": seen + len(rows)}

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        each, kept = self.recent.shape[1:], len(self.recent)
        kept = min(self.window, max(kept, self.fit_metadata["rows"]))
        return {"thresholds": each, "recent": (kept, *each)}

    def _misses(self, region: Tensor, target: Tensor) -> Tensor:
        score = self.score
        if isinstance(score, SetScore):
            covered, counted = self.task.hits(region, target)
            return per_sample(counted & ~covered).any(dim=1)
        assert isinstance(score, RegressionScore)
        truth = interval_targets(region, target, self.ignore_nan)
        sides = torch.stack([truth < region[..., 0], truth > region[..., 1]], dim=-1)
        misses = sides if score.tails == 2 else sides.any(dim=-1)
        return score._over_targets(misses).any(dim=1) if score.joint else misses

    def forward(
        self,
        output: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        alpha: float | None = None,
        u: ArrayLike | None = None,
    ) -> Tensor:
        """The region of each sample at the current threshold. Keep it, for :meth:`update`.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            groups: Must be None; this rule gives no guarantee with it.
            weights: Must be None; this rule gives no guarantee with it.
            alpha: Must be None; this rule gives no guarantee with it.
            u: For a randomised score, your own uniform draw for each sample. By default the draw
                follows from the output, so that the same input gets the same set.
        """
        self._refuse_options(groups=groups, weights=weights, alpha=alpha)
        values = self._read(output)
        self._refuse_dense(values)
        thresholds = self._in_force()
        if u is not None:
            thresholds = thresholds + self.fit_metadata.get("shift" + FOR_U, 0.0)
        return on_device_of(output, self._region(values, thresholds, u))
