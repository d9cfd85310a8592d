"""Scores that take classes in order of probability, so that hard rows get larger sets."""

from typing import Literal

import torch
from torch import Tensor

from .._inputs.arguments import check_integer, check_positive
from .._math.arrays import kth_smallest, search_sorted
from .._math.rank import conformal_rank
from .base import ClassScore
from .cpu_kernels import CpuAPSKernel
from .kernels import Kernel, RankCost, SAPSKernel, unless_masked

_PENALTIES = (0.0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.5)


def ranks(logits: Tensor) -> Tensor:
    """1 + the number of likelier classes, so that ties share the best of their ranks."""
    no_likelier = search_sorted(logits.sort(dim=1).values, logits, right=True)
    return (logits.shape[1] + 1 - no_likelier).double()


def mass_after(probs: Tensor) -> Tensor:
    """Σ{p_k : k ≠ y, p_k ≤ p_y} for each class y, summed from the smallest up."""
    ascending = probs.sort(dim=1).values
    sums = torch.cat([torch.zeros_like(probs[:, :1]), ascending.cumsum(dim=1)], dim=1)
    return sums.gather(1, (search_sorted(ascending, probs, right=True) - 1).clamp(min=0))


class APS(ClassScore):
    """Adaptive prediction sets (APS): a class scores the total probability of likelier ones.

    Romano, Sesia and Candès (2020). A random share u of its own probability is added. Where you
    call the score or its ``region`` yourself, 1 is subtracted, which keeps the precision of scores
    near 1. A class of probability 0 has an infinite score.

    References:
        Classification with Valid and Adaptive Coverage
        https://arxiv.org/abs/2006.02544

    Args:
        randomized: Use a draw u between 0 and 1, which makes coverage exact. The draw follows from
            the logits, so the same input gets the same set. Otherwise u = 1.
        include_last: The textbook form: add classes until their mass reaches the threshold, so
            that the one which crosses it is in. It is deterministic, never empty and very
            conservative: a confident model is covered nearly always, whatever alpha is.

    Example:
        >>> APS(randomized=False).region(torch.tensor([[0.5, 0.3, 0.2]]).log(), threshold=0.8 - 1)
        tensor([[ True,  True, False]])
    """

    _ranks_classes = True

    def __init__(self, randomized: bool = True, include_last: bool = False) -> None:
        super().__init__()
        self.randomized = bool(randomized and not include_last)
        self.include_last = bool(include_last)

    def all_scores(self, logits: Tensor, u: Tensor) -> Tensor:
        probs = logits.double().softmax(dim=1)
        return unless_masked(-(mass_after(probs) + (1 - u) * probs), logits)

    def published(self, threshold: Tensor) -> Tensor:
        return threshold + 1

    def _kernel(self) -> Kernel:
        kind = CpuAPSKernel if self._defined_by(APS, "all_scores") else Kernel
        return kind(self.all_scores, self.randomized, self.include_last)


class RAPS(APS):
    """Regularised adaptive prediction sets (RAPS): APS with a penalty for unlikely classes.

    It is the APS score + penalty · max(0, rank_y − k_reg), computed less 1.

    Angelopoulos, Bates, Malik and Jordan (2021). The penalty keeps the long tail of unlikely
    classes out of the sets.

    References:
        Uncertainty Sets for Image Classifiers using Conformal Prediction
        https://arxiv.org/abs/2009.14193

    Args:
        penalty: The cost of each rank past ``k_reg``. ``"auto"`` picks the one that gives the
            smallest sets, on samples that are then kept from the threshold; see ``tuned_penalty``.
        k_reg: How many ranks are free.
        randomized: As for :class:`APS`.
        include_last: As for :class:`APS`, and as in the authors' code without its randomising: the
            class whose score crosses the threshold is in, so no set is empty.
    """

    def __init__(
        self,
        penalty: float | Literal["auto"] = 0.01,
        k_reg: int = 5,
        randomized: bool = True,
        include_last: bool = False,
    ) -> None:
        super().__init__(randomized, include_last)
        auto = isinstance(penalty, str) and penalty == "auto"
        self.penalty = penalty if auto else check_positive(penalty, "penalty", or_zero=True)
        self.k_reg = check_integer(k_reg, "k_reg", 0)

    def all_scores(self, logits: Tensor, u: Tensor) -> Tensor:
        return super().all_scores(logits, u) + self._cost().of(ranks(logits))

    def _cost(self) -> RankCost:
        return RankCost(self.tuned_penalty, self.k_reg)

    def _kernel(self) -> Kernel:
        if not self._defined_by(RAPS, "all_scores"):
            return super()._kernel()
        return CpuAPSKernel(self.all_scores, self.randomized, self.include_last, self._cost())

    @property
    def learns(self) -> bool:
        return self.penalty == "auto"

    @property
    def tuned_penalty(self) -> float:
        """The penalty in use."""
        if not isinstance(self.penalty, str):
            return self.penalty
        self._require_fit()
        return float(self.fit_metadata["penalty"])

    def tune(self, output: Tensor, target: Tensor, alpha: float, u: Tensor) -> None:
        def total_size(penalty: float) -> int:
            trial = RAPS(penalty, self.k_reg, self.randomized, self.include_last)
            scores = trial(output, target, u).flatten()
            rank = min(len(scores), conformal_rank(len(scores), alpha))
            return int(trial.region(output, kth_smallest(scores, rank), u).sum())

        self.fit_metadata = {"penalty": min(_PENALTIES, key=total_size)}


class SAPS(ClassScore):
    """Sorted adaptive prediction sets (SAPS): a score from the top probability and the rank.

    With a draw u, s = u·p_max for the top class, else p_max + weight · (rank_y − 2 + u).

    Huang, Xi, Zhang, Yao, Qiu and Wei (2024). Only the top probability and the order of the
    classes count, so badly calibrated small probabilities do no harm.

    References:
        Conformal Prediction for Deep Classifier via Label Ranking
        https://arxiv.org/abs/2310.06430

    Args:
        weight: The cost of each rank past the first.
    """

    randomized = _ranks_classes = True

    def __init__(self, weight: float = 0.2) -> None:
        super().__init__()
        self.weight = check_positive(weight, "weight")

    def all_scores(self, logits: Tensor, u: Tensor) -> Tensor:
        return unless_masked(self._by_rank(logits, ranks(logits), u), logits)

    def _by_rank(self, logits: Tensor, rank: Tensor, u: Tensor) -> Tensor:
        top = logits.softmax(dim=1).amax(dim=1, keepdim=True).double()
        return torch.where(rank == 1, u * top, top + self.weight * (rank - 2 + u))

    def _kernel(self) -> Kernel:
        if not self._defined_by(SAPS, "all_scores"):
            return super()._kernel()
        return SAPSKernel(self.all_scores, self._by_rank)
