"""Outputs of ``padded=True``, whose second axis holds each sample's own candidates.

Scores and calibrators see them as ordinary classes, with one more column at the end that stands for
"none of these". It is never in a set. It also gives a softmax to a sample with a single candidate
or with none, and makes the tolerance for ties the same however far a batch was padded.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._errors import warn
from .._torch.tensors import ArrayLike, as_tensor, widen
from .logits import MASK_GAP
from .targets import class_labels

#: The target of a sample whose truth is not among its candidates.
NOT_A_CANDIDATE = -1
#: These are masks even in a sample without any candidate: anything as low as float16's least
#: number, and -1e4, also in bfloat16. The log-likelihood of a long text may lie between them.
_LOWEST, _USUAL_MASKS = -65_000.0, (-1e4, -9984.0)


def masked(output: Tensor, multilabel: bool = False) -> Tensor:
    """Give the logits with -inf in place of finite masks, such as -1e4."""
    if output.ndim < 2:
        raise ValueError(
            f"The output has shape {tuple(output.shape)}; with padded=True, expected (samples, "
            "candidates). Stack each sample's logits with torch.nn.utils.rnn.pad_sequence(logits, "
            "batch_first=True, padding_value=-inf)."
        )
    logits = widen(output)
    top = torch.zeros_like(logits[:, :1]) if multilabel else logits.amax(dim=1, keepdim=True)
    limit = (top.where(top.isfinite(), _LOWEST) - MASK_GAP).clamp(min=_LOWEST)
    usual = (logits == _USUAL_MASKS[0]) | (logits == _USUAL_MASKS[1])
    return logits.masked_fill((logits < limit) | usual, -math.inf)


def as_classes(output: Tensor, multilabel: bool = False) -> Tensor:
    """Add the last column. Its logit is -inf, unless the softmax would then be undefined."""
    logits = masked(output, multilabel)
    last = torch.full_like(logits[:, :1], -math.inf)
    if not multilabel:
        last = last.masked_fill((logits == -math.inf).all(dim=1, keepdim=True), 0)
    return torch.cat([logits, last], dim=1)


def as_labels(
    target: ArrayLike, logits: Tensor, multilabel: bool = False, ignore_index: int | None = None
) -> Tensor:
    """Check the targets of :func:`as_classes`; a truth that is no candidate is the last class."""
    given, last = as_tensor(target, "target").to(logits.device), logits.shape[1] - 1
    if multilabel:
        labels = class_labels(given, logits[:, :last], multilabel=True, ignore_index=ignore_index)
        return torch.cat([labels, torch.zeros_like(labels[:, :1])], dim=1)
    missing = is_missing(given)
    labels = class_labels(
        given.masked_fill(missing, 0), logits[:, :last], ignore_index=ignore_index
    )
    labels = labels.long()
    true = logits.gather(1, labels.clamp(0, last)[:, None])[:, 0]
    missing = missing.reshape(labels.shape) | (true == -math.inf)
    return labels.masked_fill(
        missing if ignore_index is None else missing & (labels != ignore_index), last
    )


def is_missing(target: Tensor) -> Tensor:
    """Mark the targets of -1. In their own dtype, uint8 labels of 255 would be among them."""
    return (target if target.is_floating_point() else target.long()) == NOT_A_CANDIDATE


def of_candidates(values: Tensor, logits: Tensor) -> Tensor:
    """Undo :func:`as_classes` for sets or probabilities, which are 0 where no candidate is."""
    absent = logits == -math.inf
    # onnxruntime cannot fill a bool tensor.
    return (values & ~absent if values.dtype == torch.bool else values.masked_fill(absent, 0))[
        :, :-1
    ]


def miss_rate(missed: Tensor, weights: Tensor | None = None, where: str = "") -> list[float | str]:
    """Give the mean of the samples' unavoidable losses, its standard error, and ``where``."""
    shares = torch.ones_like(missed, dtype=torch.float64) if weights is None else weights.double()
    shares = shares / shares.sum().clamp(min=1e-300)
    mean = shares @ missed.double()
    error = (shares * (missed.double() - mean)).norm()
    # A few samples that all miss have no spread, and yet show little.
    return [float(mean), float(error.maximum(mean * (shares @ shares) / 2)), where]


def check_reach(rates: Sequence[Sequence[float | str]], alpha: float) -> bool:
    """Raise if sets of all the candidates miss more than ``alpha``, and warn if they well may.

    The first of the :func:`miss_rate` is that of all samples, and the others those of groups. It
    returns whether it has warned.
    """
    remedy = "Give each sample more candidates, or raise alpha."
    close = []
    for mean, error, where in ((float(m), float(e), w) for m, e, w in rates):
        if mean - (2 * error if where else 0) > alpha + 1e-12:
            raise ValueError(
                f"A coverage of {1 - alpha:g} cannot be reached{where}: the truth is so often not "
                f"among the candidates that sets of all of them reach {1 - mean:.3f}. {remedy}"
            )
        if mean + 2 * error > alpha:
            close.append(f"{1 - mean:.3f} ± {error:.3f}{where}")
    if close:
        warn(
            f"Sets of all the candidates reach a coverage of {close[0]}, within sampling error of "
            f"the target {1 - alpha:g}. The guarantee assumes that it can be reached. {remedy}"
        )
    return bool(close)
