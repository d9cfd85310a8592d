"""Scores that take classes in order of probability, so that hard samples get larger sets."""

from typing import Literal

import torch
from torch import Tensor

from .._inputs.arguments import check_integer, check_positive
from .._math.arrays import kth_smallest, search_sorted
from .._math.rank import conformal_rank
from .._storage.fitted_module import FitMetadata
from .base import ClassScore
from .cpu_kernels import CpuAPSKernel
from .kernels import Kernel, RankCost, SAPSKernel, infinite_if_masked

#: What ``RAPS(penalty="auto")`` chooses from.
_PENALTIES = (0.0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.5)


class RAPSMetadata(FitMetadata, total=False):
    """What :class:`RAPS` learns with ``penalty="auto"``."""

    #: The penalty that gave the smallest sets.
    penalty: float


class APS(ClassScore):
    """Adaptive prediction sets (APS): a score that aims to cover hard and easy samples alike.

    It does so if the probabilities are calibrated. The guarantee itself is only an average over all
    samples.

    A class's score is the total probability of the likelier classes, plus u times its own
    probability. Here u is a random number between 0 and 1. A class of probability 0 has an infinite
    score.

    A rule's ``threshold`` is such a total probability. But calling the score directly returns that
    total minus 1, which is numerically more accurate, and ``region`` expects its threshold on the
    same scale: -0.2 for a total of 0.8.

    Args:
        randomized: If True, u is a hash of the logits, so the same logits always get the same set.
            Coverage is then close to 1 − α, or higher if many samples have identical logits. If
            False, u is 1.
        include_last: Use the textbook form, without randomness: add classes until their
            probabilities reach the threshold, including the class that crosses it. Sets are then
            never empty. For a confident model, coverage is near 100% whatever alpha is.

    Example:
        >>> logits = torch.tensor([[0.5, 0.3, 0.2]]).log()
        >>> APS(randomized=False).region(logits, threshold=-0.2)  # a total probability of 0.8
        tensor([[ True,  True, False]])

    References:
        Romano, Sesia and Candès (2020). Classification with Valid and Adaptive Coverage.
        https://arxiv.org/abs/2006.02544
    """

    _ranks_classes = True

    def __init__(self, randomized: bool = True, include_last: bool = False) -> None:
        super().__init__()
        self.randomized = bool(randomized and not include_last)
        self.include_last = bool(include_last)

    def all_scores(self, logits: Tensor, u: Tensor) -> Tensor:
        probs = logits.double().softmax(dim=1)
        # The paper's score less 1 is minus the probability that a set up to this class leaves out.
        return infinite_if_masked(-(_mass_after(probs) + (1 - u) * probs), logits)

    def published(self, threshold: Tensor) -> Tensor:
        return threshold + 1

    def _kernel(self) -> Kernel:
        if not self._defined_by(APS, "all_scores"):
            return Kernel(self.all_scores, self.randomized, self.include_last)
        return CpuAPSKernel(self.all_scores, self.randomized, self.include_last)


class RAPS(APS):
    """Regularised adaptive prediction sets (RAPS): APS with a penalty for low-ranked classes.

    It adds ``penalty * max(0, rank - k_reg)`` to the :class:`APS` score, where the likeliest class
    has rank 1. That keeps the long tail of unlikely classes out of the sets.

    Args:
        penalty: What each rank past ``k_reg`` adds to the score. ``"auto"`` picks the value that
            gives the smallest sets, using some of the calibration set (a quarter by default); see
            ``tuned_penalty``.
        k_reg: The number of top classes that get no penalty.
        randomized: As for :class:`APS`.
        include_last: As for :class:`APS`. This matches the authors' code with its randomising off.

    References:
        Angelopoulos, Bates, Malik and Jordan (2021). Uncertainty Sets for Image Classifiers using
        Conformal Prediction.
        https://arxiv.org/abs/2009.14193
    """

    fit_metadata: RAPSMetadata

    def __init__(
        self,
        penalty: float | Literal["auto"] = 0.01,
        k_reg: int = 5,
        randomized: bool = True,
        include_last: bool = False,
    ) -> None:
        super().__init__(randomized, include_last)
        is_auto = isinstance(penalty, str) and penalty == "auto"
        if not is_auto:
            penalty = check_positive(penalty, "penalty", or_zero=True)
        self.penalty = penalty
        self.k_reg = check_integer(k_reg, "k_reg", 0)

    def all_scores(self, logits: Tensor, u: Tensor) -> Tensor:
        return super().all_scores(logits, u) + self._cost().of(_ranks(logits))

    def _cost(self) -> RankCost:
        """Give what RAPS adds to the APS score, as a function of a class's rank."""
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
        def total_set_size(penalty: float) -> int:
            trial = RAPS(penalty, self.k_reg, self.randomized, self.include_last)
            scores = trial(output, target, u).flatten()
            # With too few samples the rank lies past the last score, which then stands in.
            threshold_rank = min(len(scores), conformal_rank(len(scores), alpha))
            threshold = kth_smallest(scores, threshold_rank)
            return int(trial.region(output, threshold, u).sum())

        self.fit_metadata = {"penalty": min(_PENALTIES, key=total_set_size)}


class SAPS(ClassScore):
    """Sorted adaptive prediction sets (SAPS): a score from the top probability and the rank.

    Let p be the top probability, and u a random number as in :class:`APS`. The likeliest class
    scores ``u * p``. The others score ``p + weight * (rank - 2 + u)``, with ranks from 2 on. The
    small probabilities are not used, so it does not matter if they are badly calibrated.

    Args:
        weight: What each further rank adds to the score.

    References:
        Huang, Xi, Zhang, Yao, Qiu and Wei (2024). Conformal Prediction for Deep Classifier via
        Label Ranking.
        https://arxiv.org/abs/2310.06430
    """

    randomized = True
    _ranks_classes = True

    def __init__(self, weight: float = 0.2) -> None:
        super().__init__()
        self.weight = check_positive(weight, "weight")

    def all_scores(self, logits: Tensor, u: Tensor) -> Tensor:
        return infinite_if_masked(self._score_of_rank(logits, _ranks(logits), u), logits)

    def _score_of_rank(self, logits: Tensor, rank: Tensor, u: Tensor) -> Tensor:
        """Give the score for known ranks. The logits may be sorted, as only the top p counts."""
        top_prob = logits.softmax(dim=1).amax(dim=1, keepdim=True).double()
        return torch.where(rank == 1, u * top_prob, top_prob + self.weight * (rank - 2 + u))

    def _kernel(self) -> Kernel:
        if not self._defined_by(SAPS, "all_scores"):
            return super()._kernel()
        return SAPSKernel(self.all_scores, self._score_of_rank)


def _ranks(logits: Tensor) -> Tensor:
    """Give each class 1 + the number of likelier ones, so that ties share their best rank."""
    n_no_likelier = search_sorted(logits.sort(dim=1).values, logits, right=True)
    return (logits.shape[1] + 1 - n_no_likelier).double()


def _mass_after(probs: Tensor) -> Tensor:
    """Give each class the total probability of the others that are no likelier than it.

    The sum runs from the smallest up, which keeps the precision of a small total.
    """
    ascending = probs.sort(dim=1).values
    sums = torch.cat([torch.zeros_like(probs[:, :1]), ascending.cumsum(dim=1)], dim=1)
    n_others = (search_sorted(ascending, probs, right=True) - 1).clamp(min=0)
    return sums.gather(1, n_others)
