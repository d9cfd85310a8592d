"""The score for long tails, which covers rare classes about as often as common ones."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._inputs.arguments import check_positive, in_class_order
from .._inputs.logits import check_logits, with_class_axis
from .._math.arrays import classes_last
from .._storage.fitted_module import FitMetadata
from .._torch.tensors import to_device_async
from .base import ClassScore
from .kernels import Formula, Kernel, LACKernel, log_softmax

# An absolute tolerance for ties: a smaller −log p may be lost when a log-prevalence is added.
_ROUNDING = 1e-12


class PASMetadata(FitMetadata, total=False):
    """What :class:`PAS` keeps where it learns the prevalence."""

    #: The number of classes.
    classes: int


class PAS(ClassScore):
    """Prevalence-adjusted softmax (PAS): a score that includes rare classes more readily.

    The score of a class is −log(probability) + log(prevalence), so a rare class enters the set at a
    lower probability than a common one. If the probabilities are calibrated, this gives the highest
    average per-class coverage that is possible at a given mean set size.

    The guarantee is still an average over all samples. For a guarantee in each class, give the rule
    ``by_class=True``.

    Args:
        prevalence: How common each class was in training, as counts or shares in class order. By
            default it is estimated as the model's mean probabilities, using some of the calibration
            set (a quarter by default).

    Example:
        >>> PAS([98, 2]).region(torch.tensor([[0.9, 0.1]]).log(), threshold=0.0)
        tensor([[False,  True]])

    References:
        Ding, Fermanian and Salmon (2025). Conformal Prediction for Long-Tailed Classification.
        https://arxiv.org/abs/2507.06867
    """

    fit_metadata: PASMetadata
    #: ``(K,)``: the log of each class's share.
    log_prevalence: Tensor

    _needs_fixed_classes = True

    def __init__(self, prevalence: Sequence[float] | None = None) -> None:
        super().__init__()
        self.prevalence = None
        if prevalence is not None:
            values = in_class_order(prevalence, "prevalence")
            self.prevalence = [check_positive(value, "Each prevalence") for value in values]
            if len(values) < 2:
                raise ValueError(f"prevalence is {values}; expected a number for each class.")
            self._derive()

    @property
    def learns(self) -> bool:
        return self.prevalence is None

    def _derive(self) -> None:
        """Set ``log_prevalence`` from a given prevalence. It is no buffer, as no fit is saved."""
        if self.prevalence is not None:
            with torch.inference_mode(False):
                counts = torch.tensor(self.prevalence, dtype=torch.float64, device="cpu")
                vars(self)["log_prevalence"] = counts.log() - math.log(sum(self.prevalence))

    def tune(self, output: Tensor, target: Tensor, alpha: float, u: Tensor) -> None:
        check_logits(output)
        # The counts are sums of probabilities, not of labels. Those also measure the classes that
        # few labels show, and reflect the prevalence that the model has learnt.
        probs = classes_last(with_class_axis(output)).double().softmax(dim=1)
        counts = probs.sum(dim=0)
        # The less the counts differ beyond chance, the more a pseudo-count draws them together.
        chance_variance = len(probs) * probs.var(dim=0, correction=0).mean()
        relative_variance = (counts.var() - chance_variance) / counts.mean() ** 2
        pseudo_count = 0.1 / relative_variance.clamp(1e-3, 1)
        counts = counts + pseudo_count
        self.store(log_prevalence=(counts / counts.sum()).log())
        self.fit_metadata = {"classes": len(counts)}

    def _offsets(self, logits: Tensor) -> Tensor:
        """Give what each class adds to its LAC score, as ``(K,)`` on the device of the logits."""
        if self.learns:
            self._require_fit()
        if len(self.log_prevalence) != logits.shape[1]:
            raise ValueError(
                f"PAS has a prevalence for {len(self.log_prevalence)} classes, but the output has "
                f"{logits.shape[1]}. Pass one for each class."
            )
        return to_device_async(self.log_prevalence, logits.device)

    def all_scores(self, logits: Tensor, u: Tensor) -> Tensor:
        return self._offsets(logits) - log_softmax(logits)

    def _kernel(self) -> Kernel:
        if not self._defined_by(PAS, "all_scores"):
            return super()._kernel()
        return _PASKernel(self.all_scores, self)


class _PASKernel(LACKernel):
    """Works as for LAC, with a threshold that is moved for each class."""

    def __init__(self, formula: Formula, score: PAS) -> None:
        super().__init__(formula, randomized=False)
        self.offsets = score._offsets

    def true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        return super().true_scores(logits, u, labels) + self.offsets(logits)[labels]

    def entries(self, logits: Tensor, u: Tensor) -> Tensor:
        return super().entries(logits, u) + (self.offsets(logits) - _ROUNDING)

    def region(self, logits: Tensor, u: Tensor, threshold: Tensor) -> Tensor:
        return super().region(logits, u, threshold - (self.offsets(logits) - _ROUNDING))
