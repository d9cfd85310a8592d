"""The correction for training on undersampled data."""

import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from .._inputs.arguments import check_number, in_class_order
from .._tasks.labelled import Labelled
from .base import Calibrator


class UndersamplingCorrection(Calibrator):
    """Correct the probabilities of a model that was trained on undersampled classes.

    If training kept a share β of the negatives, the positive class's probability p becomes βp / (βp
    − p + 1). That adds log β to the log-odds. There is nothing to learn, so calling ``fit`` is
    optional.

    Args:
        keep_rate: The share of each class that training kept, such as ``[1.0, 0.2]`` if class 1 was
            cut to a fifth. A single number is the share of class 0, the negatives. For multi-label
            outputs, give the share of negatives: one number, or one for each label.
        multilabel: True for independent yes-or-no labels, with a sigmoid for each logit.
        ignore_index: A target value to leave out, should ``fit`` be called.

    Example:
        >>> UndersamplingCorrection([0.1, 1.0])([0.0]).sigmoid().round(decimals=4).tolist()
        [0.0909]

    References:
        Dal Pozzolo, Caelen, Johnson and Bontempi (2015). Calibrating Probability with Undersampling
        for Unbalanced Classification.
    """

    def __init__(
        self,
        keep_rate: float | Sequence[float],
        *,
        multilabel: bool = False,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(multilabel=multilabel, ignore_index=ignore_index)
        is_one_number = isinstance(keep_rate, numbers.Real) or getattr(keep_rate, "ndim", 1) == 0
        if is_one_number:
            rates = [check_number(keep_rate, "keep_rate")]
        else:
            rates = [
                check_number(rate, "keep_rate") for rate in in_class_order(keep_rate, "keep_rate")
            ]
        if not rates or not all(0 < rate <= 1 for rate in rates):
            raise ValueError(
                f"keep_rate must be a share above 0 and at most 1, got {keep_rate!r}. If training "
                "kept a tenth of class 0 and all of class 1, pass [0.1, 1.0]."
            )
        self.keep_rate = rates[0] if is_one_number else rates

    @property
    def learns(self) -> bool:
        return False

    def learn(self, data: Labelled) -> None:
        self._factors(data.classes)  # only to raise if keep_rate is for another number of classes

    def transform(self, logits: Tensor) -> Tensor:
        factors = torch.tensor(self._factors(logits.shape[1]), dtype=logits.dtype)
        return logits + factors.log().to(logits.device, non_blocking=True)

    def _factors(self, n_columns: int) -> list[float]:
        """Give the factor by which the odds in each column of the logits are multiplied."""
        if isinstance(self.keep_rate, list):
            rates = self.keep_rate
        elif self.multilabel:
            rates = [self.keep_rate] * n_columns
        else:
            rates = [self.keep_rate, 1.0]
        n_classes = n_columns
        if not self.multilabel:
            n_classes = max(2, n_columns)
        if len(rates) != n_classes:
            raise ValueError(
                f"keep_rate is {self.keep_rate}, but the output has {n_classes} classes or labels. "
                "Pass a list with one share for each."
            )
        if self.multilabel:
            return rates
        if n_columns == 1:
            negative_rate, positive_rate = rates
            return [negative_rate / positive_rate]
        return [1 / rate for rate in rates]
