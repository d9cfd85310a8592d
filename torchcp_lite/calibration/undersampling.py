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

    The formula is p ↦ βp / (βp − p + 1), which adds log β to the log-odds.

    Dal Pozzolo, Caelen, Johnson and Bontempi (2015). It needs no ``fit``.

    Args:
        keep_rate: The share of each class that training kept, such as ``[1.0, 0.2]`` if class 1
            was cut to a fifth. One number β means ``[β, 1.0]``: it is class 0 that was cut. For
            multi-label outputs it is the share of negatives, for all labels or for each.
        multilabel: Each logit is a label of its own.
        ignore_index: A target value to leave out, should ``fit`` be called.

    Example:
        >>> UndersamplingCorrection([0.1, 1.0])([0.0]).sigmoid().round(decimals=4).tolist()
        [0.0909]
    """

    def __init__(
        self,
        keep_rate: float | Sequence[float],
        *,
        multilabel: bool = False,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(multilabel=multilabel, ignore_index=ignore_index)
        single = isinstance(keep_rate, numbers.Real) or getattr(keep_rate, "ndim", 1) == 0
        given = [keep_rate] if single else in_class_order(keep_rate, "keep_rate")
        rates = [check_number(rate, "keep_rate") for rate in given]
        if not rates or not all(0 < rate <= 1 for rate in rates):
            raise ValueError(
                f"keep_rate must be a share above 0 and at most 1, got {keep_rate!r}. If training "
                "kept a tenth of class 0 and all of class 1, pass [0.1, 1.0]."
            )
        self.keep_rate = rates[0] if single else rates

    @property
    def learns(self) -> bool:
        return False

    def learn(self, data: Labelled) -> None:
        self._factors(data.classes)

    def _factors(self, columns: int) -> list[float]:
        """What each column's odds are multiplied by."""
        rates = self.keep_rate
        if self.multilabel:
            rates = rates if isinstance(rates, list) else [rates] * columns
        elif not isinstance(rates, list):
            rates = [rates, 1.0]
        expected = columns if self.multilabel else max(2, columns)
        if len(rates) != expected:
            raise ValueError(
                f"keep_rate is {self.keep_rate}, but the output has {expected} classes or labels. "
                "Pass a list with one share for each."
            )
        if self.multilabel:
            return rates
        return [rates[0] / rates[1]] if columns == 1 else [1 / rate for rate in rates]

    def transform(self, logits: Tensor) -> Tensor:
        factors = torch.tensor(self._factors(logits.shape[1]), dtype=logits.dtype)
        return logits + factors.log().to(logits.device, non_blocking=True)
