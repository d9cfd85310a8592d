"""How sure a classifier is of its top class."""

import torch
from torch import Tensor

from .._math.arrays import map_rows
from .logits import with_class_axis

#: Log-odds are kept within this, where float64 still resolves them, so that they stay finite.
MOST_LOG_ODDS = 700.0


def top_class(logits: Tensor) -> Tensor:
    """``(M,)``: the predicted class of ``(M, K)`` or single logits."""
    return with_class_axis(logits).argmax(dim=1)


def top_log_odds(logits: Tensor) -> Tensor:
    """``(M,)`` float64: log(p / (1 − p)) of that class, which unlike p does not saturate."""
    return map_rows(_top_log_odds, with_class_axis(logits))


def _top_log_odds(logits: Tensor) -> Tensor:
    logits = logits.double()
    top = torch.arange(logits.shape[1], device=logits.device) == logits.argmax(dim=1, keepdim=True)
    odds = (logits - logits.amax(dim=1, keepdim=True)).exp()
    log_odds = (-odds.masked_fill(top, 0).sum(dim=1).log()).clamp(max=MOST_LOG_ODDS)
    return log_odds.masked_fill(odds.isnan().any(dim=1), torch.nan)
