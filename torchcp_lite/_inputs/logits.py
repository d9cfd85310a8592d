"""Logits and probabilities: converting between them, and telling when one is the other."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from .._math.arrays import log_sigmoid, map_rows
from .._torch.tensors import ArrayLike, as_float, on_device_of
from .values import ADD_A_BATCH_AXIS, all_finite, check_sample_axis, refuse_nan, refuse_samples

#: A logit further below the largest is a mask, such as -inf or -1e4: its class is impossible.
MASK_GAP = 5000.0
RANGE_SLACK = 1e-3  # saved softmax outputs reach 1.00001
SUM_SLACK = 0.02  # bfloat16 rows
_PRINTED_STEPS = (1e-2, 1e-3, 1e-4)


def is_sigmoid(values: Tensor, multilabel: bool = False) -> bool:
    """Whether each value stands alone, or shares a softmax along the class axis."""
    return multilabel or values.ndim == 1 or values.shape[1] == 1


def to_logits(probs: ArrayLike, *, multilabel: bool = False) -> Tensor:
    """Logits that give back ``probs``. A probability of zero becomes ``-inf``, which is legal.

    Args:
        probs: ``(N, K, ...)`` probabilities, or the positive class's, ``(N,)`` or ``(N, 1)``.
        multilabel: Each entry is the probability of its own label.

    Example:
        >>> to_logits([0.5, 0.0]).tolist()
        [0.0, -inf]
    """
    values = as_float(probs, "probs")
    check_sample_axis(values, "probs")
    check_probabilities(values, multilabel, "If these are logits already, use them as they are.")
    return on_device_of(probs, unchecked_logits(values, multilabel))


def unchecked_logits(probs: Tensor, multilabel: bool) -> Tensor:
    """:func:`to_logits` without a look at the values, for prediction."""
    if is_sigmoid(probs, multilabel):
        probs = probs.clamp(0, 1)
        return probs.log() - (-probs).log1p()
    return probs.clamp(min=0).log()


def to_probs(logits: Tensor, multilabel: bool = False) -> Tensor:
    """Probabilities in the shape of ``logits``."""
    return logits.sigmoid() if is_sigmoid(logits, multilabel) else logits.softmax(dim=1)


def to_log_probs(logits: Tensor, sigmoid: bool) -> Tensor:
    """Their log-softmax; of logits that stand alone, log(1 − p) and log p along a first axis."""
    return log_sigmoid(torch.stack([-logits, logits])) if sigmoid else logits.log_softmax(dim=1)


def with_class_axis(logits: Tensor) -> Tensor:
    """``(N, K, ...)`` with K ≥ 2: a single logit becomes two columns, and ±inf stays legal."""
    if logits.ndim == 1:
        logits = logits[:, None]
    if logits.shape[1] > 1:
        return logits
    return torch.cat([(-logits).clamp(max=0), logits.clamp(max=0)], dim=1)


def class_count(output: Tensor) -> int:
    """The size of the class axis: 1 for a single logit."""
    return 1 if output.ndim == 1 else int(output.shape[1])


def check_same_classes(output: Tensor, fitted: int) -> None:
    """As many classes as at ``fit``."""
    if class_count(output) != fitted:
        raise ValueError(
            f"The output has shape {tuple(output.shape)}, with {class_count(output)} on the class "
            f"axis, but fit saw {fitted}. Use the same model, or fit again. {ADD_A_BATCH_AXIS}"
        )


def check_probabilities(probs: Tensor, multilabel: bool, remedy: str) -> None:
    """Within [0, 1] and, under a softmax, summing to 1."""
    if probs.numel() == 0:
        return
    probs = probs.detach()
    if not (float(probs.amin()) >= -RANGE_SLACK and float(probs.amax()) <= 1 + RANGE_SLACK):
        refuse_nan(probs, "The probability")
        outside = (probs < -RANGE_SLACK) | (probs > 1 + RANGE_SLACK)
        refuse_samples(outside, "Expected probabilities, but got values outside [0, 1]", remedy)
    if not is_sigmoid(probs, multilabel):
        refuse_samples(
            bad_sums(probs),
            "The class probabilities do not sum to 1",
            f"For independent labels, pass multilabel=True. {remedy}",
        )


def bad_sums(probs: Tensor) -> Tensor:
    """Where the classes do not sum to 1, allowing for values printed to a few decimals."""
    excess = probs.sum(dim=1).sub_(1)
    bad = excess.abs() > SUM_SLACK
    for step in _PRINTED_STEPS if bad.any() else ():
        if ((probs / step).round() * step - probs).abs().amax() < 1e-6:
            # Each value moved by up to half a step, and a zero can only have been rounded down.
            raised = (probs > 0).sum(dim=1)
            too_low = (excess < -probs.shape[1] * step / 2 - 1e-6) | (raised == 0)
            return bad & (too_low | (excess > raised * step / 2 + 1e-6))
    return bad


def are_probabilities(probs: NDArray[Any]) -> bool:
    """Whether ``(N, K)`` rows pass :func:`check_probabilities`, at less cost."""
    values = probs.ravel(order="K")
    if not may_be_probabilities(values.item(values.argmin()), values.item(values.argmax())):
        return False
    errors = abs(probs.sum(axis=1) - 1)
    return bool(errors.item(errors.argmax()) <= SUM_SLACK)


def check_logits(logits: Tensor, multilabel: bool = False) -> None:
    """No NaN, and under a softmax no row without a defined distribution."""
    if all_finite(logits):
        return
    refuse_nan(logits, "The output")
    if not is_sigmoid(logits, multilabel):
        refuse_samples(
            logits.amax(dim=1).isinf(),
            "The logits hold +inf, or nothing but -inf,",
            "Their softmax is undefined. If to_logits made them of sigmoids that were rounded to 0 "
            "or 1, ask the model for its logits instead. Otherwise it may have overflowed.",
        )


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


def may_be_probabilities(one: float, other: float) -> bool:
    """Whether two values leave it open that their row holds probabilities."""
    return 0 <= one <= 1 + RANGE_SLACK and 0 <= other <= 1 + RANGE_SLACK
