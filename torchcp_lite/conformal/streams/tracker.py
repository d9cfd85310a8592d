"""Quantile tracking, for time series and streams.

A score is *reachable* if a finite threshold can cover it, which that of a label of probability 0
is not. The threshold moves in proportion to the *size* of the recent reachable scores: how far the
largest lies above their *origin*, which is 0, or their median if that is negative.

Once a label of probability 0 has been met, a threshold above the *ceiling* gives the full set.
"""

import math
from array import array
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..._inputs.arguments import check_positive
from ..._math.rank import as_typed_decimal, conformal_rank
from ..._torch.tensors import per_sample
from ...scores import Score
from ..base import IMPOSSIBLE
from ..quantiles import plain_rank
from .base import StreamRule

#: The ceiling lies so many times the scores' size above their origin. The usual jitter of the
#: threshold stays below it.
_CEILING = 1.5
#: What stands in for the sorted scores where none is reachable.
_NO_SCORES: Sequence[float] = (0.0,)


class QuantileTracker(StreamRule):
    """Quantile tracking: for time series, move the threshold as labels arrive.

    After a miss, ``update`` raises the threshold by η · (1 − α). After a hit, it lowers it by η ·
    α. Unlike with ``AdaptiveConformal``, an interval is never infinite.

    With ``Residual``, the step size η is ``rate`` times the largest of the previous ``window``
    errors. Other scores likewise take steps in proportion to their recent values.

    The miss rate converges to α, unless the errors keep growing or shrinking. It can stay lower if
    many predictions are exact. Nothing is promised about any one sample. ``update`` is thread-safe.

    If a classifier often gives true classes the probability 0, the rule sometimes returns all
    classes, since that is the only way to cover those samples.

    Args:
        score: Any score.
        alpha: The long-run share of samples that may be missed.
        rate: How fast the threshold reacts. If B predictions are made before the first one's label
            arrives, keep it below about 2 / B, or the threshold overshoots and swings. Count the
            predictions of one output column: a daily forecast for 14 days ahead has B = 14.
        window: How many recent scores set the size of a step.
        seed: The seed for the random choices in ``fit``.
        ignore_nan: Skip the regression targets that are NaN.

    Example:
        >>> from torchcp_lite import Residual
        >>> rule = QuantileTracker(Residual()).fit(torch.zeros(9), torch.ones(9))
        >>> issued = rule(torch.zeros(1))
        >>> rule = rule.update(torch.zeros(1), [5.0], region=issued)  # a miss
        >>> round(float(rule.threshold), 4)  # raised from 1
        1.09

    References:
        Angelopoulos, Candès and Tibshirani (2023). Conformal PID Control for Time Series
        Prediction.
        https://arxiv.org/abs/2307.16895
    """

    _condition = "unless the errors keep growing or shrinking"
    #: Where labels of probability 0 were met, the thresholds past which the set is full.
    ceilings: Tensor

    def __init__(
        self,
        score: Score,
        alpha: float = 0.1,
        *,
        rate: float = 0.1,
        window: int = 100,
        seed: int = 0,
        ignore_nan: bool = False,
    ) -> None:
        super().__init__(score, alpha, window, seed, ignore_nan)
        self.rate = check_positive(rate, "rate")

    def _least_window(self) -> int:
        return 1

    def _start(self, scores: Tensor) -> None:
        """Start at the conformal quantile of the scores, kept within the reachable ones."""
        thresholds = []
        quantiles = []  # only for the warning at the end
        for column in per_sample(scores).T:
            ordered = column[~column.isnan()].sort().values.tolist()
            rank = conformal_rank(len(ordered), as_typed_decimal(self.alpha) / self.score.tails)
            if not ordered:
                plain_rank(0, self.alpha, self.score.tails)  # warns of too few samples
            quantile = math.inf
            if rank <= len(ordered):
                quantile = ordered[rank - 1]
                quantiles.append(quantile)
            reachable = self._sorted_reachable(column) or _NO_SCORES
            thresholds.append(min(max(quantile, reachable[0]), reachable[-1]))
        self._store_thresholds(thresholds, scores.shape[1:])
        self._warn_if_impossible(torch.tensor(quantiles, device="cpu"), self.alpha)

    def _store_thresholds(self, thresholds: list[float], shape: torch.Size) -> None:
        """Store the thresholds, and renew any ceilings from ``recent``."""
        self.store(thresholds=self.recent.new_tensor(thresholds).reshape(shape))
        if self._saw_impossible_labels:
            origin, size = self._origin_and_size(self._sorted_reachable(self.recent) or _NO_SCORES)
            self.store(ceilings=torch.full_like(self.thresholds, origin + _CEILING * size))

    def _thresholds_in_force(self) -> Tensor:
        if not self._saw_impossible_labels:
            return self.thresholds
        return self.thresholds.masked_fill(self.thresholds > self.ceilings, math.inf)

    def _learn(self, scores: Tensor, misses: Tensor, can_miss: Tensor) -> None:
        all_scores = torch.cat([self.recent, scores])
        # These four are indexed first by threshold and then by sample.
        history = per_sample(all_scores).T.cpu()
        new_scores = per_sample(scores).T.tolist()
        new_misses = per_sample(misses).T.tolist()
        new_can_miss = per_sample(can_miss).T.tolist()

        thresholds = []
        for index, threshold in enumerate(self.thresholds.flatten().tolist()):
            outcomes = zip(new_scores[index], new_misses[index], new_can_miss[index], strict=True)
            thresholds.append(self._track(threshold, history[index], outcomes))
        self._store_recent(all_scores)
        self._store_thresholds(thresholds, self.thresholds.shape)

    def _track(
        self, threshold: float, history: Tensor, outcomes: Iterable[tuple[float, float, bool]]
    ) -> float:
        """Move one threshold sample by sample, so that batches change nothing.

        ``history`` holds this threshold's recent scores, and then those of the new samples.
        ``outcomes`` gives for each new sample its score (NaN if its target is missing), 1 if it was
        missed and else 0, and whether even the smallest region would have missed it.
        """
        alpha = self.alpha / self.score.tails
        unreachable = self._least_unreachable_score
        # A threshold counts as far above the scores once it lies this many times their size above
        # their origin.
        far_above = 1.0
        if self._saw_impossible_labels:
            far_above = 2 * _CEILING

        # The window slides over the scores in the order in which they came, and is kept sorted.
        n_recent = len(self.recent)
        window = self._sorted_reachable(history[:n_recent])
        new_scores = history[n_recent:].numpy()
        arrivals = np.r_[history[:n_recent].numpy(), new_scores[~np.isnan(new_scores)]]
        next_to_leave = n_recent - self.window  # negative while the window is not full

        for score, miss, can_miss in outcomes:
            if math.isnan(score):
                continue
            reachable = window or _NO_SCORES
            origin, size = self._origin_and_size(reachable)
            if size == 0:  # the window gives no scale, so take this score's
                size = abs(score) if math.isfinite(score) else 1.0
            # If the threshold is far below or far above the scores, move it in proportion to that
            # distance, so that it returns quickly.
            if miss:
                size = max(size, origin - threshold)
            else:
                size = max(size, (threshold - origin) / far_above)
            # The threshold waits if it is at or below all the scores and no region could have
            # missed this truth, since it would otherwise fall without end.
            if miss or can_miss or threshold > reachable[0]:
                threshold += self.rate * size * (miss - alpha)

            # Slide the window, which holds only reachable scores.
            if -math.inf < score < unreachable:
                insort(window, score)
            if next_to_leave >= 0:
                oldest = arrivals.item(next_to_leave)
                if -math.inf < oldest < unreachable:
                    del window[bisect_left(window, oldest)]
            next_to_leave += 1
        return threshold

    @property
    def _least_unreachable_score(self) -> float:
        """The lowest score that no finite threshold covers, so that it takes the full region."""
        if self._saw_impossible_labels:
            return IMPOSSIBLE
        return math.inf

    def _sorted_reachable(self, scores: Tensor) -> "array[float]":
        """Sort the scores that a finite threshold can reach, into an array that can be edited."""
        values = scores.cpu().numpy()
        is_reachable = (values > -math.inf) & (values < self._least_unreachable_score)
        return array("d", np.sort(values[is_reachable]).tobytes())

    def _origin_and_size(self, ordered: Sequence[float]) -> tuple[float, float]:
        """Give the origin of some sorted scores, and how far the largest lies above that origin."""
        # Scores that can be negative are measured from their median, and not from the lowest: the
        # threshold bounds the high scores, so very low ones must not enlarge its moves.
        origin = min(0.0, ordered[len(ordered) // 2])
        size = ordered[-1] - origin
        if size == 0 and self._saw_impossible_labels:
            return origin, 1.0  # the ceiling must lie above the scores
        return origin, size
