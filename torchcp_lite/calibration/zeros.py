"""Probabilities of exactly 0, which no rescaling can mend and one mistake makes infinitely bad."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from .._inputs.logits import MASK_GAP, with_class_axis
from .._tasks.labelled import Labelled
from .._torch.tensors import is_readable

#: A logit this low is a probability of 0; masks such as ``finfo.min`` mean that too.
ZERO = -1e30
_BELOW_FLOOR = 0.01  # in log-odds, so that rounding never ties a zero with a tiny probability


def is_zero(logits: Tensor, sigmoid: bool) -> Tensor:
    """Where a class has probability 0; of logits that stand alone, where either class has."""
    return logits.abs() >= -ZERO if sigmoid else logits <= ZERO


def has_zeros(logits: Tensor, sigmoid: bool) -> bool:
    """Whether :func:`is_zero` may hold anywhere, at the cost of one pass."""
    if logits.numel() == 0:
        return False
    logits = logits.detach()
    return not (float(logits.amin()) > ZERO and (not sigmoid or float(logits.amax()) < -ZERO))


def with_masks_as_zeros(data: Labelled) -> Labelled:
    """The data with infinity for a finite mask such as -1e4, if a label lies under one.

    That label's loss would otherwise outweigh all the others.
    """
    values, labels = data.values, data.labels
    if data.sigmoid:
        if max(abs(float(end)) for end in values.aminmax()) <= MASK_GAP:
            return data
        true = values * (2 * labels.reshape(values.shape).to(values.dtype) - 1)
    else:
        true = values.gather(1, labels.long().clamp(0, data.classes - 1)[:, None])
    if data.ignore_index is not None:
        true = true.masked_fill(labels.reshape(true.shape) == data.ignore_index, 0)
    if float(true.nan_to_num(neginf=0).amin()) >= -MASK_GAP:
        return data
    masked = (values.abs() if data.sigmoid else -values) > MASK_GAP
    ordinary = values.abs() < MASK_GAP / 10
    # Logits that are merely large fill the range between the two.
    if not ((masked | ordinary).all() and ordinary.any(dim=1).float().mean() > 0.5):
        return data
    return replace(data, values=values.where(~masked, values * math.inf))


def lifted(logits: Tensor, sigmoid: bool, floor: float, *, everywhere: bool) -> Tensor:
    """``(M, K)`` logits with each probability p raised to √(p² + floor²), which keeps their order.

    Unless ``everywhere``, a row without a zero stays as it is.
    """
    if not everywhere and is_readable(logits) and not has_zeros(logits, sigmoid):
        return logits
    classes = with_class_axis(logits.reshape(-1, 1)) if sigmoid else logits
    zero = classes <= ZERO
    found = (classes.softmax(dim=1).square() + floor**2).log() / 2 - _BELOW_FLOOR * zero.to(
        logits.dtype
    )
    if sigmoid:
        found = (found[:, 1] - found[:, 0]).reshape(logits.shape)
    if everywhere:
        return found
    return found.where(is_zero(logits, True) if sigmoid else zero.any(dim=1, keepdim=True), logits)


def best_floor(true_log_probs: Tensor, weights: Tensor, some_logits: Tensor) -> float:
    """The floor of least log loss, counting half a sample more whose label had probability 0.

    ``some_logits`` are ``(M, K)`` typical rows, which show how much a floor adds to a row's total.
    """
    from scipy.optimize import minimize_scalar

    true, masses = np.r_[true_log_probs.exp().cpu().numpy(), 0], np.r_[weights.cpu().numpy(), 0.5]
    squares, true = some_logits.double().softmax(dim=1).square().cpu().numpy(), true**2

    def loss(log_floor: float) -> float:
        square = math.exp(2 * log_floor)
        total = np.sqrt(squares + square).sum() / len(squares)
        return float(masses @ (math.log(total) - np.log(true + square) / 2))

    return math.exp(minimize_scalar(loss, bounds=(-27, 0), method="bounded").x)
