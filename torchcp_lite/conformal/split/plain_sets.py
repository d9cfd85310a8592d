"""A server's usual call, in few steps: ``(N, K)`` logits on the CPU against one threshold."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._inputs.logits import may_be_probabilities
from ..._inputs.precision import FULL_BITS, Precision, may_have_16_bits
from ..._inputs.values import one_draw
from ..._torch.tensors import ArrayLike, numpy_view
from ...scores import ClassScore
from ...scores.kernels import Kernel

_FLOATS = (torch.float32, torch.float64)


class PlainSets(NamedTuple):
    """The fast path of ``SplitConformal``, with all that stays the same between such calls."""

    score: ClassScore
    #: The score's routines. ``one_sample`` and ``small_batch`` give None if they have no way.
    kernel: Kernel
    threshold: float
    #: The threshold for a call that gives its own draws.
    threshold_for_u: float
    n_classes: int
    #: The share of the calibration outputs that looked like probabilities.
    suspect_share: float | None
    #: The precision of the calibration outputs, or None for the fit of an earlier release.
    precision: Precision | None

    def of(self, output: Tensor, u: ArrayLike | None) -> Tensor | None:
        """Give the sets, or None for an output that must take the full path of ``forward``."""
        if output.dtype not in _FLOATS:
            return None
        values = numpy_view(output)
        if values.shape[1:] != (self.n_classes,) or len(values) == 0:
            return None

        # Two numbers are nearly always enough to rule out probabilities and 16-bit outputs.
        first = values.item(0)
        last = values.item(-1)
        if may_be_probabilities(first, last):
            self.score._warn_if_suspect(output.detach(), self.suspect_share)
        precision = self.precision
        if precision is not None:
            may_be_rounded = may_have_16_bits(first) and may_have_16_bits(last)
            if may_be_rounded and precision.is_finer_than(output):
                return None
            if precision.bits < FULL_BITS:  # the fit saw 16-bit outputs, so round these alike
                output = precision.rounded(output)
                values = numpy_view(output)

        kernel = self.kernel
        threshold = self.threshold if u is None else self.threshold_for_u
        if len(values) == 1:
            draw = one_draw(u) if kernel.randomized else 1.0
            return kernel.one_sample(values, draw, threshold)
        if output.requires_grad:
            output = output.detach()
        sets = kernel.small_batch(output, threshold)
        if sets is None:
            return self.score.region(output, threshold, u)
        return sets
