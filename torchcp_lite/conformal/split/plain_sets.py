"""A server's usual call, in few steps: ``(N, K)`` logits on the CPU against one threshold."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._inputs.logits import may_be_probabilities
from ..._inputs.precision import FULL_BITS, Precision, may_have_16_bits
from ..._inputs.values import one_draw
from ..._torch.tensors import ArrayLike, viewed
from ...scores import ClassScore
from ...scores.kernels import Kernel

_FLOATS = (torch.float32, torch.float64)


class PlainSets(NamedTuple):
    """What does not change between such calls."""

    score: ClassScore
    kernel: Kernel
    #: For a call without ``u``, and for one with it.
    thresholds: tuple[float, float]
    classes: int
    suspect_share: float | None
    precision: Precision | None

    def of(self, output: Tensor, u: ArrayLike | None) -> Tensor | None:
        """The sets, or None for an output that needs converting or refusing."""
        score, kernel, thresholds, classes, suspect_share, precision = self
        threshold = thresholds[u is not None]
        if output.dtype not in _FLOATS:
            return None
        values = viewed(output)
        if values.shape[1:] != (classes,) or len(values) == 0:
            return None
        first, last = values.item(0), values.item(-1)
        if may_be_probabilities(first, last):
            score._inspect_new(output.detach(), suspect_share)
        if precision is not None:
            suspect = may_have_16_bits(first) and may_have_16_bits(last)
            if suspect and precision.is_finer_than(output):
                return None
            if precision.bits < FULL_BITS:
                output = precision.rounded(output)
                values = viewed(output)
        if len(values) == 1:
            return kernel.one_row(values, one_draw(u) if kernel.randomized else 1.0, threshold)
        sets = kernel.small_batch(output.detach() if output.requires_grad else output, threshold)
        return score.region(output, threshold, u) if sets is None else sets
