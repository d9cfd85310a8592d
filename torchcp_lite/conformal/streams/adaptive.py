"""Adaptive conformal inference, for time series and streams."""

import math
from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

from ..._inputs.arguments import check_positive
from ..._math.arrays import sort_rows
from ..._math.rank import conformal_rank
from ..._torch.tensors import per_sample
from ...scores import Score
from ..quantiles import plain_rank
from .base import StreamRule


class AdaptiveConformal(StreamRule):
    """Adaptive conformal inference (ACI): a miss rate that is adjusted as labels arrive.

    The update is α_t ← α_t + step · (α − miss_t).

    Its long-run miss rate is α on any sequence.
    Gibbs and Candès (2021). The threshold is the conformal quantile of the latest ``window``
    scores at the running level α_t. That level is never clipped: below 0 it gives the full region
    and above 1 an empty one (a point, for intervals). After T updates the miss rate is within
    (1 + B · step) / (T · step) of α, where B is the most labels that were ever awaited at once.
    It promises nothing about any one sample.

    Some truths are in even the smallest region, such as a prediction that is exact. While they
    make a miss rate of α unreachable, the level waits where it would otherwise climb, so the rate
    can be lower than that bound but never higher. ``update`` may be called from several threads.

    References:
        Adaptive Conformal Inference Under Distribution Shift
        https://arxiv.org/abs/2106.00170

    Args:
        score: Any score.
        alpha: The long-run share of samples that may be missed.
        step: How fast the level reacts. Keep step × (labels awaited) well below 1.
        window: How many recent scores are kept.
        seed: For any split of the calibration samples.
        ignore_nan: Each regression target learns from the samples where it is not NaN.

    Example:
        >>> from torchcp_lite import Residual
        >>> rule = AdaptiveConformal(Residual()).fit(torch.zeros(50), torch.linspace(-1, 1, 50))
        >>> issued = rule(torch.zeros(1))
        >>> round(float(rule.update(torch.zeros(1), [5.0], region=issued).current_alpha), 4)
        0.0955
    """

    level: Tensor

    def __init__(
        self,
        score: Score,
        alpha: float = 0.1,
        *,
        step: float = 0.005,
        window: int = 1000,
        seed: int = 0,
        ignore_nan: bool = False,
    ) -> None:
        super().__init__(score, alpha, window, seed, ignore_nan)
        self.step = check_positive(step, "step")

    @property
    def current_alpha(self) -> Tensor:
        """The running level α_t, for each target and tail."""
        self._require_fit()
        return self.level.clone()

    def _start(self, scores: Tensor) -> None:
        fewest = int((~scores.isnan()).sum(dim=0).min())
        self._advance(torch.full_like(scores[0], self.alpha / self.score.tails))
        if plain_rank(fewest, self.alpha, self.score.tails) <= fewest:  # else it has warned
            self._warn_if_impossible(self.thresholds.cpu(), self.alpha)

    def _learn(self, scores: Tensor, misses: Tensor, can_miss: Tensor) -> None:
        level = self.level + self.step * (self.alpha / self.score.tails - misses).nansum(dim=0)
        self._keep(torch.cat([self.recent, scores]))
        # Past this level the threshold is the lowest score, and a higher one is only a debt.
        ordered, counts = self._ordered()
        lowest = (ordered == ordered[:, :1]).sum(dim=1).minimum(counts).double()
        highest = (1 - (lowest - 0.5) / (counts + 1)).reshape(level.shape)
        highest = highest.clamp(min=self.alpha / self.score.tails)
        if (level > highest).any():
            free = (can_miss | scores.isnan()).all(dim=0)
            level = torch.where(free, level, level.minimum(highest))
        self._advance(level)

    def _ordered(self) -> tuple[Tensor, Tensor]:
        """For each threshold its recent scores in order, filled up with inf, and their count."""
        columns = per_sample(self.recent).T
        gaps = columns.isnan()
        return sort_rows(columns.masked_fill(gaps, math.inf)), (~gaps).sum(dim=1)

    def _advance(self, level: Tensor) -> None:
        ordered, counts = self._ordered()
        ends = torch.full_like(ordered[:, :1], math.inf)
        levels = (Fraction(f"{value:.12f}") for value in level.flatten().tolist())
        ranks = counts.new_tensor(list(map(conformal_rank, counts.tolist(), levels)))
        places = ranks.clamp(0, len(self.recent) + 1)[:, None]
        found = torch.cat([-ends, ordered, ends], dim=1).gather(1, places)
        self.store(level=level, thresholds=found.reshape(level.shape))

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        return {**super()._expected_shapes(), "level": self.thresholds.shape}
