"""Quantile tracking, for time series and streams."""

import math
from array import array
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..._inputs.arguments import check_positive
from ..._math.rank import conformal_rank, exact
from ..._torch.tensors import per_sample
from ...scores import Score
from ..base import IMPOSSIBLE
from ..quantiles import plain_rank
from .base import StreamRule

_CEILING = 1.5  # sizes of the scores; the usual jitter of the threshold stays below it


class QuantileTracker(StreamRule):
    """Quantile tracking (online conformal prediction): a threshold that follows the errors.

    The update is q_t ← q_t + η_t · (miss_t − α).

    Angelopoulos, Candès and Tibshirani (2023). It moves the threshold itself, so an interval is
    never infinite. η_t is ``rate`` times the largest of the latest ``window`` scores, less their
    median if that is negative. No finite threshold covers a label of probability 0, so once it has
    met one, it gives the full set while the threshold is well above the other scores.

    On any sequence Σ η_t · (miss_t − α) = q_T − q_0, which stays within the scores' range and a few
    steps. So the miss rate, weighted by η_t, tends to α; the plain rate does so as far as the
    scores keep one scale. It promises nothing about any one sample. Where even the smallest region
    holds the truth the threshold waits, and the rate can be lower. ``update`` is thread-safe.

    References:
        Conformal PID Control for Time Series Prediction
        https://arxiv.org/abs/2307.16895

    Args:
        score: Any score.
        alpha: The long-run share of samples that may be missed.
        rate: How fast the threshold reacts. Keep rate × (labels awaited) below about 2.
        window: How many recent scores set the size of a step.
        seed: For any split of the calibration samples.
        ignore_nan: Each regression target learns from the samples where it is not NaN.

    Example:
        >>> from torchcp_lite import Residual
        >>> rule = QuantileTracker(Residual()).fit(torch.zeros(9), torch.ones(9))
        >>> issued = rule(torch.zeros(1))
        >>> round(float(rule.update(torch.zeros(1), [5.0], region=issued).threshold), 4)
        1.09
    """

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
        """At the conformal quantile of all the scores, or else at the largest finite one."""
        thresholds, quantiles = [], []
        for column in per_sample(scores).T:
            known = column[~column.isnan()].sort().values.tolist()
            rank = conformal_rank(len(known), exact(self.alpha) / self.score.tails)
            if not known:
                plain_rank(0, self.alpha, self.score.tails)  # warns of too few rows
            quantiles += known[rank - 1 : rank]
            found = known[rank - 1] if rank <= len(known) else math.inf
            finite = self._finite(column) or [0.0]
            thresholds.append(min(max(found, finite[0]), finite[-1]))
        self._set(thresholds, scores.shape[1:])
        self._warn_if_impossible(torch.tensor(quantiles, device="cpu"), self.alpha)

    def _set(self, thresholds: list[float], shape: torch.Size) -> None:
        self.store(thresholds=self.recent.new_tensor(thresholds).reshape(shape))
        if "impossible" in self.fit_metadata:
            base, size = self._scale(self._finite(self.recent) or [0.0])
            self.store(ceilings=torch.full_like(self.thresholds, base + _CEILING * size))

    def _in_force(self) -> Tensor:
        if "impossible" not in self.fit_metadata:
            return self.thresholds
        return self.thresholds.masked_fill(self.thresholds > self.ceilings, math.inf)

    @property
    def _unreachable(self) -> float:
        return IMPOSSIBLE if "impossible" in self.fit_metadata else math.inf

    def _finite(self, scores: Tensor) -> "array[float]":
        """Sort the scores that a threshold can reach."""
        values = scores.cpu().numpy()
        return array(
            "d", np.sort(values[(values > -math.inf) & (values < self._unreachable)]).tobytes()
        )

    def _scale(self, finite: Sequence[float]) -> tuple[float, float]:
        """Where the scores count from, and their size from there."""
        # Signed scores count from their median: their far negative tail is not the one bounded.
        base = min(0.0, finite[len(finite) // 2])
        return base, finite[-1] - base or float("impossible" in self.fit_metadata)

    def _learn(self, scores: Tensor, misses: Tensor, can_miss: Tensor) -> None:
        seen = torch.cat([self.recent, scores])
        news = zip(
            *(per_sample(table).T.tolist() for table in (scores, misses, can_miss)), strict=True
        )
        thresholds = [
            self._tracked(threshold, column, zip(*new, strict=True))
            for threshold, column, new in zip(
                self.thresholds.flatten().tolist(), per_sample(seen).T.cpu(), news, strict=True
            )
        ]
        self._keep(seen)
        self._set(thresholds, self.thresholds.shape)

    def _tracked(
        self, threshold: float, seen: Tensor, new: Iterable[tuple[float, float, bool]]
    ) -> float:
        """Move one threshold sample by sample, so that batches change nothing.

        ``seen`` holds the recent scores, and then those of the ``new`` samples.
        """
        alpha, most, held = self.alpha / self.score.tails, self._unreachable, len(self.recent)
        near = 2 * _CEILING if "impossible" in self.fit_metadata else 1
        window = self._finite(seen[:held])
        # The recent scores go in the order in which they came, and then the new ones.
        leaving = np.r_[seen[:held].numpy(), (later := seen[held:].numpy())[~np.isnan(later)]]
        place = held - self.window
        for score, miss, can_miss in new:
            if math.isnan(score):
                continue
            base, size = self._scale(finite := window or [0.0])
            size = size or (abs(score) if math.isfinite(score) else 1.0)
            # A threshold that the scores have left far behind returns at its own scale.
            size = max(size, base - threshold if miss else (threshold - base) / near)
            if miss or can_miss or threshold > finite[0]:
                threshold += self.rate * size * (miss - alpha)
            if -math.inf < score < most:
                insort(window, score)
            if place >= 0 and -math.inf < (oldest := leaving.item(place)) < most:
                del window[bisect_left(window, oldest)]
            place += 1
        return threshold
