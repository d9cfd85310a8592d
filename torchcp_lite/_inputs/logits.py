"""Logits and probabilities: converting between them, and checking that they are well formed.

Their shape is ``(N, K, ...)``, with the classes second. A *single logit*, of shape ``(N,)`` or
``(N, 1, ...)``, is that of the positive class. M counts rows, each a sample, a pixel or a token.
"""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from .._math.arrays import log_sigmoid, map_in_chunks
from .._torch.tensors import ArrayLike, as_float, on_device_of
from .values import (
    ADD_A_BATCH_AXIS,
    check_sample_axis,
    needs_no_closer_look,
    refuse_nan,
    refuse_samples,
)

#: A logit more than this below the largest is a mask, such as -1e4: its class is impossible.
MASK_GAP = 5000.0
#: Log-odds are kept within this, where float64 still resolves them, so that they stay finite.
MOST_LOG_ODDS = 700.0
#: How far a probability may lie outside [0, 1]. Saved softmax outputs reach 1.00001.
RANGE_SLACK = 1e-3
#: How far the probabilities of a sample may sum from 1, which is enough for bfloat16.
SUM_SLACK = 0.02
#: The steps of probabilities that were printed to two, three or four decimals.
_PRINTED_STEPS = (1e-2, 1e-3, 1e-4)
#: How far float32 may move such a printed value.
_PRINTED_TOLERANCE = 1e-6


# Converting


def to_logits(probs: ArrayLike, *, multilabel: bool = False) -> Tensor:
    """Convert probabilities to logits, whose softmax or sigmoid gives them back.

    A probability of 0 becomes ``-inf``, which all calibrators and rules accept.

    Args:
        probs: ``(N, K, ...)`` probabilities, or the positive class's, ``(N,)`` or ``(N, 1)``.
        multilabel: True if the entries are probabilities of independent labels, and need not sum to
            1.

    Example:
        >>> to_logits([0.5, 0.0]).tolist()
        [0.0, -inf]
    """
    values = as_float(probs, "probs")
    check_sample_axis(values, "probs")
    check_probabilities(values, multilabel, "If these are logits already, use them as they are.")
    return on_device_of(probs, unchecked_logits(values, multilabel))


def unchecked_logits(probs: Tensor, multilabel: bool) -> Tensor:
    """Do what :func:`to_logits` does without a look at the values, for prediction."""
    if is_sigmoid(probs, multilabel):
        probs = probs.clamp(0, 1)
        return probs.log() - (-probs).log1p()
    return probs.clamp(min=0).log()


def to_probs(logits: Tensor, multilabel: bool = False) -> Tensor:
    """Give the probabilities, in the shape of ``logits``."""
    if is_sigmoid(logits, multilabel):
        return logits.sigmoid()
    return logits.softmax(dim=1)


def to_log_probs(logits: Tensor, sigmoid: bool) -> Tensor:
    """Give the log-softmax; with ``sigmoid``, log(1 − p) and log p stacked on a new first axis."""
    if sigmoid:
        return log_sigmoid(torch.stack([-logits, logits]))
    return logits.log_softmax(dim=1)


def is_sigmoid(values: Tensor, multilabel: bool = False) -> bool:
    """Tell whether each value stands alone, and shares no softmax with the other classes."""
    return multilabel or values.ndim == 1 or values.shape[1] == 1


# The class axis and the top class


def with_class_axis(logits: Tensor) -> Tensor:
    """Give ``(N, K, ...)`` logits with K ≥ 2, by turning a single logit into two columns.

    A logit x becomes (−x, 0) if it is positive, and (0, x) otherwise. Neither column is ever +inf,
    so that a single logit of ±inf keeps a defined softmax.
    """
    if logits.ndim == 1:
        logits = logits[:, None]
    if logits.shape[1] > 1:
        return logits
    return torch.cat([(-logits).clamp(max=0), logits.clamp(max=0)], dim=1)


def class_count(output: Tensor) -> int:
    """Give the size of the class axis, which is 1 for a single logit."""
    if output.ndim == 1:
        return 1
    return int(output.shape[1])


def top_class(logits: Tensor) -> Tensor:
    """Give the ``(M,)`` predicted classes of ``(M, K)`` or single logits."""
    return with_class_axis(logits).argmax(dim=1)


def top_log_odds(logits: Tensor) -> Tensor:
    """Give log(p / (1 − p)) of each sample's top class, as ``(M,)`` float64.

    They still tell samples apart whose p has been rounded to 1.
    """
    return map_in_chunks(_top_log_odds, with_class_axis(logits))


def _top_log_odds(logits: Tensor) -> Tensor:
    logits = logits.double()
    classes = torch.arange(logits.shape[1], device=logits.device)
    is_top = classes == logits.argmax(dim=1, keepdim=True)
    odds = (logits - logits.amax(dim=1, keepdim=True)).exp()  # of each class against the top one
    odds_of_the_rest = odds.masked_fill(is_top, 0).sum(dim=1)
    log_odds = (-odds_of_the_rest.log()).clamp(max=MOST_LOG_ODDS)
    return log_odds.masked_fill(odds.isnan().any(dim=1), torch.nan)


# Checking


def check_logits(logits: Tensor, multilabel: bool = False) -> None:
    """Refuse NaN, and under a softmax any sample whose distribution is undefined."""
    if needs_no_closer_look(logits):
        return
    refuse_nan(logits, "The output")
    if not is_sigmoid(logits, multilabel):
        refuse_samples(
            logits.amax(dim=1).isinf(),
            "The logits hold +inf, or nothing but -inf,",
            "Their softmax is undefined. If to_logits made them of sigmoids that were rounded to 0 "
            "or 1, ask the model for its logits instead. Otherwise it may have overflowed.",
        )


def check_same_classes(output: Tensor, fitted: int) -> None:
    """Require that the output's :func:`class_count` is ``fitted``, the count that ``fit`` saw."""
    if class_count(output) != fitted:
        raise ValueError(
            f"The output has shape {tuple(output.shape)}, with {class_count(output)} on the class "
            f"axis, but fit saw {fitted}. Use the same model, or fit again. {ADD_A_BATCH_AXIS}"
        )


def check_probabilities(probs: Tensor, multilabel: bool, remedy: str) -> None:
    """Require values within [0, 1] that, under a softmax, sum to 1. ``remedy`` ends the error."""
    if probs.numel() == 0:
        return
    probs = probs.detach()
    in_range = float(probs.amin()) >= -RANGE_SLACK and float(probs.amax()) <= 1 + RANGE_SLACK
    if not in_range:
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
    """Mark where the classes do not sum to 1, allowing for values printed to a few decimals."""
    excess = probs.sum(dim=1).sub_(1)
    bad = excess.abs() > SUM_SLACK
    if not bad.any():
        return bad
    step = _printed_step(probs)
    if step is None:
        return bad
    # Printing moved each value by up to half a step. Any value may have been rounded down, but
    # only a positive one can have been rounded up.
    n_positive = (probs > 0).sum(dim=1)
    too_low = (excess < -probs.shape[1] * step / 2 - _PRINTED_TOLERANCE) | (n_positive == 0)
    too_high = excess > n_positive * step / 2 + _PRINTED_TOLERANCE
    return bad & (too_low | too_high)


def _printed_step(probs: Tensor) -> float | None:
    """Give the coarsest decimal step that all the values are multiples of, if there is one."""
    for step in _PRINTED_STEPS:
        if ((probs / step).round() * step - probs).abs().amax() < _PRINTED_TOLERANCE:
            return step
    return None


def are_probabilities(probs: NDArray[Any]) -> bool:
    """Tell cheaply whether a ``(N, K)`` array is sure to pass :func:`check_probabilities`."""
    values = probs.ravel(order="K")
    # On a small array, argmin and item are faster than min.
    lowest = values.item(values.argmin())
    highest = values.item(values.argmax())
    if not may_be_probabilities(lowest, highest):
        return False
    errors = abs(probs.sum(axis=1) - 1)
    return bool(errors.item(errors.argmax()) <= SUM_SLACK)


def may_be_probabilities(one: float, other: float) -> bool:
    """Tell whether two values, such as a sample's lowest and highest, both lie in [0, 1]."""
    return 0 <= one <= 1 + RANGE_SLACK and 0 <= other <= 1 + RANGE_SLACK
