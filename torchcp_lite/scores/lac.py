"""The score that gives the smallest sets on average."""

import torch
from torch import Tensor

from .base import ClassScore
from .cpu_kernels import CpuLACKernel
from .kernels import Kernel, log_softmax


class LAC(ClassScore):
    """Least ambiguous set-valued classifier (LAC): the score of a class is 1 − its probability.

    Its sets are the smallest on average, at the price of covering easy samples more often than hard
    ones.

    A rule's ``threshold`` is given as 1 − probability. But if you call the score or its ``region``
    directly, scores and thresholds are −log(probability), which is numerically more accurate. So do
    not pass a rule's ``threshold`` to ``region``.

    Example:
        >>> logits = torch.tensor([[0.7, 0.2, 0.1]]).log()
        >>> LAC().region(logits, threshold=2.0)  # a probability of at least exp(-2) = 0.135
        tensor([[ True,  True, False]])

    References:
        Sadinle, Lei and Wasserman (2019). Least Ambiguous Set-Valued Classifiers with Bounded Error
        Levels.
        https://arxiv.org/abs/1609.00451
    """

    def all_scores(self, logits: Tensor, u: Tensor) -> Tensor:
        return -log_softmax(logits)

    def published(self, threshold: Tensor) -> Tensor:
        # This turns −log p into 1 − p. An infinite threshold stays as it is.
        return torch.where(threshold.isinf(), threshold, -torch.expm1(-threshold))

    def _kernel(self) -> Kernel:
        if not self._defined_by(LAC, "all_scores"):
            return super()._kernel()
        return CpuLACKernel(self.all_scores, randomized=False)
