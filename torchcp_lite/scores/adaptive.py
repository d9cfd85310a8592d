"""Scores that take classes in order of probability, so that hard rows get larger sets."""

import math
from abc import abstractmethod
from typing import Literal

import torch
from torch import Tensor

from .._core.checks import check_integer, check_positive
from .._core.kernels import for_reducing, kth_smallest, not_below, sort_rows
from .._core.rank import conformal_rank
from .._core.tensors import is_readable
from .base import TIE_TOLERANCE, ClassScore, undefined_rows

_PENALTIES = (0.0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.5)


class RankedScore(ClassScore):
    """A score that never falls as probability falls: a region is all above one cut-off."""

    @abstractmethod
    def _sorted_entries(self, ascending: Tensor, u: Tensor) -> Tensor:
        """Entry thresholds of sorted logits. Among ties only the last, ranked first, is used."""

    def _region(self, logits: Tensor, u: Tensor, threshold: Tensor) -> Tensor:
        if threshold.shape[1] > 1:
            return super()._region(logits, u, threshold)
        ascending = sort_rows(logits)
        classes = logits.shape[1]
        left_out = (self._sorted_entries(ascending, u) > threshold).sum(dim=1, keepdim=True)
        cutoff = ascending.gather(1, left_out.clamp(max=classes - 1))
        cutoff = cutoff.masked_fill(left_out == classes, math.inf)
        # NaN sorts last, except in other runtimes.
        undefined = undefined_rows(ascending[:, -1:] if is_readable(logits) else logits)
        return not_below(logits, cutoff.masked_fill(undefined, -math.inf))

    def _entries(self, logits: Tensor, u: Tensor) -> Tensor:
        ascending, order = logits.sort(dim=1)
        entries = self._sorted_entries(ascending, u)
        # Each run of tied classes takes the entry of its last member.
        steps = (ascending[:, 1:] != ascending[:, :-1]).long()
        run = torch.cat([torch.zeros_like(steps[:, :1]), steps.cumsum(dim=1)], dim=1)
        is_last = torch.cat([steps, torch.ones_like(steps[:, :1])], dim=1) > 0
        spare = logits.shape[1] - 1  # no run has this number once there is a tie
        of_run = torch.zeros_like(entries).scatter(1, run.masked_fill(~is_last, spare), entries)
        return torch.zeros_like(entries).scatter(1, order, of_run.gather(1, run))


def _odds(logits: Tensor, top: Tensor) -> Tensor:
    """p / p_max in float64, which resolves classes down to 700 below the top logit."""
    return logits.to(torch.float64, copy=True).sub_(top).exp_()


def _rank(logits: Tensor, labels: Tensor) -> Tensor:
    no_likelier = not_below(logits.gather(1, labels), logits).sum(dim=1, keepdim=True)
    return (logits.shape[1] + 1 - no_likelier).double()


def _sorted_ranks(ascending: Tensor) -> Tensor:
    return torch.arange(ascending.shape[1], 0, -1, dtype=torch.float64, device=ascending.device)


class APS(RankedScore):
    """Adaptive prediction sets: s(x, y) = Σ{p_k : p_k > p_y} + u·p_y, computed as s − 1.

    Romano, Sesia and Candès (2020). s − 1 is minus the mass that is left, which keeps its
    precision where s would round to 1.

    Args:
        randomized: Draw u uniformly, which makes coverage exact. Otherwise u = 1.
        include_last: The textbook form: add classes until their mass reaches the threshold, so
            that the one which crosses it is in. It is deterministic, never empty and very
            conservative: a confident model is covered nearly always, whatever alpha is.

    Example:
        >>> APS(randomized=False).region(torch.tensor([[0.5, 0.3, 0.2]]).log(), threshold=0.8 - 1)
        tensor([[ True,  True, False]])
    """

    def __init__(self, randomized: bool = True, include_last: bool = False) -> None:
        super().__init__()
        self.randomized = bool(randomized and not include_last)
        self.include_last = bool(include_last)

    def _true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        logits = for_reducing(logits)
        odds = _odds(logits, logits.amax(dim=1, keepdim=True))
        own, total = odds.gather(1, labels), odds.sum(dim=1, keepdim=True)
        odds.scatter_(1, labels, 0).mul_(not_below(logits.gather(1, labels), logits))
        return -(odds.sum(dim=1, keepdim=True) + (1 - u) * own) / total

    def _sorted_entries(self, ascending: Tensor, u: Tensor) -> Tensor:
        odds = _odds(ascending, ascending[:, -1:])
        through = odds.cumsum(dim=1)
        left = odds.mul_(1 - u)
        left[:, 1:] += through[:, :-1]
        entries = left.mul_(-(1 + TIE_TOLERANCE) / through[:, -1:])
        if self.include_last:  # in while the mass before it is short of the threshold
            entries = torch.minimum(entries, through * (-(1 - TIE_TOLERANCE) / through[:, -1:]))
            entries[:, -1] = -math.inf
        return entries

    def published(self, threshold: Tensor) -> Tensor:
        return threshold + 1


class RAPS(APS):
    """Regularised APS: the APS score + penalty · max(0, rank_y − k_reg), computed less 1.

    Angelopoulos, Bates, Malik and Jordan (2021). The penalty keeps the long tail of unlikely
    classes out of the sets.

    Args:
        penalty: The cost of each rank past ``k_reg``. ``"auto"`` picks the one that gives the
            smallest sets, on rows that are then kept from the threshold; see ``tuned_penalty``.
        k_reg: How many ranks are free.
        randomized: As for :class:`APS`.
    """

    def __init__(
        self, penalty: float | Literal["auto"] = 0.01, k_reg: int = 5, randomized: bool = True
    ) -> None:
        super().__init__(randomized)
        auto = isinstance(penalty, str) and penalty == "auto"
        self.penalty = penalty if auto else check_positive(penalty, "penalty", or_zero=True)
        self.k_reg = check_integer(k_reg, "k_reg", 0)

    @property
    def learns(self) -> bool:
        return self.penalty == "auto"

    @property
    def tuned_penalty(self) -> float:
        """The penalty in use."""
        if not isinstance(self.penalty, str):
            return self.penalty
        self.require_fit()
        return float(self.facts["penalty"])

    def tune(self, output: Tensor, target: Tensor, alpha: float, u: Tensor) -> None:
        def total_size(penalty: float) -> int:
            trial = RAPS(penalty, self.k_reg, self.randomized)
            scores = trial(output, target, u).flatten()
            rank = min(len(scores), conformal_rank(len(scores), alpha))
            return int(trial.region(output, kth_smallest(scores, rank), u).sum())

        self.facts = {"penalty": min(_PENALTIES, key=total_size)}

    def _cost(self, ranks: Tensor) -> Tensor:
        # A tensor, since ONNX would round a Python factor to float32 and so break ties.
        penalty = torch.full((1,), self.tuned_penalty, dtype=torch.float64, device=ranks.device)
        return penalty * (ranks - self.k_reg).clamp(min=0)

    def _true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        return super()._true_scores(logits, u, labels) + self._cost(_rank(logits, labels))

    def _sorted_entries(self, ascending: Tensor, u: Tensor) -> Tensor:
        return super()._sorted_entries(ascending, u).add_(self._cost(_sorted_ranks(ascending)))


class SAPS(RankedScore):
    """Sorted APS: s = u·p_max for the top class, else p_max + weight · (rank_y − 2 + u).

    Huang, Xi, Zhang, Yao, Qiu and Wei (2024). Only the top probability and the order of the
    classes count, so badly calibrated small probabilities do no harm.

    Args:
        weight: The cost of each rank past the first.
    """

    randomized = True

    def __init__(self, weight: float = 0.2) -> None:
        super().__init__()
        self.weight = check_positive(weight, "weight")

    def _formula(self, logits: Tensor, ranks: Tensor, u: Tensor) -> Tensor:
        top = logits.softmax(dim=1).amax(dim=1, keepdim=True).double()
        return torch.where(ranks == 1, u * top, top + self.weight * (ranks - 2 + u))

    def _true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        return self._formula(logits, _rank(logits, labels), u)

    def _sorted_entries(self, ascending: Tensor, u: Tensor) -> Tensor:
        return self._formula(ascending, _sorted_ranks(ascending), u) * (1 - TIE_TOLERANCE)
