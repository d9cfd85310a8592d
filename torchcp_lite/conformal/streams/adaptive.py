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
    """Adaptive conformal inference (ACI): for time series, adjust alpha as labels arrive.

    The threshold is that of ``SplitConformal`` on the latest ``window`` scores, but at a miss rate
    ``current_alpha`` that keeps changing. After a miss, ``update`` lowers it by ``step * (1 -
    alpha)``, so regions grow. After a hit, it raises it by ``step * alpha``. Below 0, regions
    contain everything. Above 1, sets are empty and intervals are points.

    In the long run, the observed miss rate is at most α on any sequence. After T labels it is
    within (1 + B · step) / (T · step) of α, where B is the most predictions of one output column
    that were ever waiting for their labels. A daily forecast for 14 days ahead has B = 14. Nothing
    is promised about any one sample.

    There is one exception, in which the miss rate stays lower: if many predictions are exact, even
    a point interval seldom misses. ``current_alpha`` does not keep rising then, so that it can
    react quickly later. ``update`` is thread-safe.

    Args:
        score: Any score.
        alpha: The long-run share of samples that may be missed.
        step: How fast ``current_alpha`` reacts. Keep it well below 1 / B, or it overshoots and
            swings.
        window: How many recent scores are kept.
        seed: The seed for the random choices in ``fit``.
        ignore_nan: Skip the regression targets that are NaN.

    Example:
        >>> from torchcp_lite import Residual
        >>> rule = AdaptiveConformal(Residual()).fit(torch.zeros(50), torch.linspace(-1, 1, 50))
        >>> issued = rule(torch.zeros(1))
        >>> rule = rule.update(torch.zeros(1), [5.0], region=issued)  # a miss
        >>> round(float(rule.current_alpha), 4)  # lowered from 0.1
        0.0955

    References:
        Gibbs and Candès (2021). Adaptive Conformal Inference Under Distribution Shift.
        https://arxiv.org/abs/2106.00170
    """

    _condition = "on any sequence"
    #: The running level α_t of each threshold. A higher level gives a smaller region.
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
        """The miss rate at which the threshold is now set.

        Each target has its own, and so has each end of an interval with ``symmetric=False``.
        """
        self._require_fit()
        return self.level.clone()

    def _start(self, scores: Tensor) -> None:
        n_scores = int((~scores.isnan()).sum(dim=0).min())
        self._set_level(torch.full_like(scores[0], self.alpha / self.score.tails))
        rank = plain_rank(n_scores, self.alpha, self.score.tails)  # warns if they are too few
        if rank <= n_scores:
            self._warn_if_impossible(self.thresholds.cpu(), self.alpha)

    def _learn(self, scores: Tensor, misses: Tensor, can_miss: Tensor) -> None:
        tail_alpha = self.alpha / self.score.tails
        level = self.level + self.step * (tail_alpha - misses).nansum(dim=0)
        self._store_recent(torch.cat([self.recent, scores]))

        # While some truths cannot be missed, the level would climb without end, and then take as
        # long to come back. So unless every new truth could be missed, the level is capped where
        # the threshold has fallen to the lowest recent score.
        highest = self._level_of_lowest_score().reshape(level.shape).clamp(min=tail_alpha)
        if (level > highest).any():
            may_climb = (can_miss | scores.isnan()).all(dim=0)
            level = torch.where(may_climb, level, level.minimum(highest))
        self._set_level(level)

    def _level_of_lowest_score(self) -> Tensor:
        """Give for each threshold the level at which it has just fallen to the lowest score."""
        ordered, n_scores = self._sorted_recent()
        n_tied_lowest = (ordered == ordered[:, :1]).sum(dim=1).minimum(n_scores).double()
        # The rank is ⌈(n + 1)(1 − level)⌉, and the half keeps it clear of rounding.
        return 1 - (n_tied_lowest - 0.5) / (n_scores + 1)

    def _set_level(self, level: Tensor) -> None:
        """Store the levels, and as thresholds the recent scores' conformal quantiles at them."""
        ordered, n_scores = self._sorted_recent()
        ranks = []
        for count, value in zip(n_scores.tolist(), level.flatten().tolist(), strict=True):
            # Rounding to 12 decimals drops the error that adding up the steps has left.
            ranks.append(conformal_rank(count, Fraction(f"{value:.12f}")))

        # Column r of by_rank is the r-th smallest score. A rank below 1 reads -inf, for an empty
        # region, and a rank past the scores reads +inf, for the full region.
        infinity = torch.full_like(ordered[:, :1], math.inf)
        by_rank = torch.cat([-infinity, ordered, infinity], dim=1)
        index = n_scores.new_tensor(ranks).clamp(0, len(self.recent) + 1)[:, None]
        self.store(level=level, thresholds=by_rank.gather(1, index).reshape(level.shape))

    def _sorted_recent(self) -> tuple[Tensor, Tensor]:
        """Give each threshold's recent scores in order, and how many it has.

        The scores are ``(thresholds, samples)``, with infinity in place of the NaN of missing
        targets, which are not counted.
        """
        scores = per_sample(self.recent).T
        is_gap = scores.isnan()
        return sort_rows(scores.masked_fill(is_gap, math.inf)), (~is_gap).sum(dim=1)

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        return {**super()._expected_shapes(), "level": self.thresholds.shape}
