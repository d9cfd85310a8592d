"""The score that gives the smallest sets on average."""

import torch
from torch import Tensor

from .._core.kernels import LOG2_E, not_below, top_gaps
from .._core.tensors import is_readable
from .base import TIE_TOLERANCE, ClassScore

_FLOAT32_FLOOR = -120.0  # exp2 of less is subnormal, and slow
_FLOAT32_TRUSTED = 1e-22  # sums above this do not feel that floor


class LAC(ClassScore):
    """Least ambiguous set-valued classifier: s(x, y) = 1 − p_y, computed as −log p_y.

    Sadinle, Lei and Wasserman (2019). Sets are the smallest on average, at the price of
    covering easy rows more often than hard ones.

    Example:
        >>> LAC().region(torch.tensor([[0.7, 0.2, 0.1]]).log(), threshold=2.0)
        tensor([[ True,  True, False]])
    """

    _chunks_at_once = 2  # it works in float32, where the others take float64

    def all_scores(self, logits: Tensor, u: Tensor) -> Tensor:
        gaps = top_gaps(logits)
        return _top_score(gaps) - gaps

    def _true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        gaps = top_gaps(logits)
        return _top_score(gaps) - gaps.gather(1, labels)

    def _region(self, logits: Tensor, u: Tensor, threshold: Tensor) -> Tensor:
        gaps = top_gaps(logits)
        lowest = _top_score(gaps) - threshold / (1 - TIE_TOLERANCE)
        # A tiny positive bound must not round to 0, which would let the top class in.
        lowest = lowest.masked_fill(lowest > 0, 1).to(gaps.dtype)
        return not_below(gaps, lowest)  # a NaN row has a NaN bound, and so the full set

    def published(self, threshold: Tensor) -> Tensor:
        return torch.where(threshold.isinf(), threshold, -torch.expm1(-threshold))


def _top_score(gaps: Tensor) -> Tensor:
    """−log p of the top class, with full relative precision even when that p rounds to 1."""
    if gaps.dtype == torch.float32 and is_readable(gaps):
        rest = _mass_beside_top(gaps.mul(LOG2_E).clamp_(min=_FLOAT32_FLOOR).exp2_()).double()
        tiny = rest[:, 0] < _FLOAT32_TRUSTED
        if tiny.any():
            rest[tiny] = _mass_beside_top(gaps[tiny].double().exp_())
        return rest.log1p_()
    rest = _mass_beside_top(gaps.double().exp())
    return torch.where(rest < 1e-9, rest, rest.log1p())  # ONNX computes log1p as log(1 + x)


def _mass_beside_top(odds: Tensor) -> Tensor:
    # The top class has odds of exactly 1, which would swallow the others in a plain sum.
    total = odds.sum(dim=1, keepdim=True)
    below = odds.frac_().sum(dim=1, keepdim=True)
    return total.sub_(below).round_().sub_(1).add_(below)
