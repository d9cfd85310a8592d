"""Probabilities of exactly 0, called *zeros*.

No rescaling of logits changes a zero, and one true label on a zero makes the log loss infinite. So
calibrators raise zeros to a small probability, the *floor*. A *mask* is a very low logit, such as
-inf or -1e4, by which a model rules a class out.
"""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from .._inputs.logits import MASK_GAP, with_class_axis
from .._tasks.labelled import Labelled
from .._torch.tensors import is_readable

#: A logit this low is a probability of 0; masks such as ``finfo.min`` mean that too.
ZERO = -1e30
# A zero's logit ends this far below the floor, so that it never ties with a tiny probability.
_BELOW_FLOOR = 0.01
_LOWEST_LOG_FLOOR = -27  # a floor of about 2e-12


def is_zero(logits: Tensor, sigmoid: bool) -> Tensor:
    """Mark the classes of probability 0; under a sigmoid, the logits that give 0 or 1."""
    if sigmoid:
        return logits.abs() >= -ZERO
    return logits <= ZERO


def has_zeros(logits: Tensor, sigmoid: bool) -> bool:
    """Tell, without making a mask, whether :func:`is_zero` may hold anywhere. With NaN, it may."""
    if logits.numel() == 0:
        return False
    logits = logits.detach()
    is_free_of_zeros = float(logits.amin()) > ZERO
    if sigmoid and is_free_of_zeros:
        is_free_of_zeros = float(logits.amax()) < -ZERO
    return not is_free_of_zeros


def with_masks_as_zeros(data: Labelled) -> Labelled:
    """Put infinity in place of finite masks, such as -1e4, if a true label lies under one.

    That label's loss would otherwise outweigh all the others.
    """
    if not _has_label_under_mask(data):
        return data
    values = data.values
    masked = values < -MASK_GAP
    if data.sigmoid:
        masked |= values > MASK_GAP
    ordinary = values.abs() < MASK_GAP / 10
    # Masks stand apart from ordinary logits. Logits that are merely large also lie in between.
    stand_apart = (masked | ordinary).all()
    are_masks = stand_apart and ordinary.any(dim=1).float().mean() > 0.5
    if not are_masks:
        return data
    return replace(data, values=values.where(~masked, values * math.inf))


def _has_label_under_mask(data: Labelled) -> bool:
    """Tell whether the logit of some true label is finite, and yet as low as a mask."""
    values = data.values
    labels = data.labels
    if data.sigmoid:
        largest_size = max(abs(float(end)) for end in values.aminmax())
        if largest_size <= MASK_GAP:
            return False
        # The logit of a label 0 is minus that of a label 1.
        of_labels = values * (2 * labels.reshape(values.shape).to(values.dtype) - 1)
    else:
        of_labels = values.gather(1, labels.long().clamp(0, data.classes - 1)[:, None])
    if data.ignore_index is not None:
        of_labels = of_labels.masked_fill(labels.reshape(of_labels.shape) == data.ignore_index, 0)
    return float(of_labels.nan_to_num(neginf=0).amin()) < -MASK_GAP


def raise_to_floor(logits: Tensor, sigmoid: bool, floor: float, *, everywhere: bool) -> Tensor:
    """Raise each probability p of ``(M, K)`` logits to √(p² + floor²), which keeps their order.

    Unless ``everywhere``, a sample without a zero stays as it is.
    """
    if not everywhere and is_readable(logits) and not has_zeros(logits, sigmoid):
        return logits
    class_logits = logits
    if sigmoid:
        class_logits = with_class_axis(logits.reshape(-1, 1))
    zero = class_logits <= ZERO
    raised = (class_logits.softmax(dim=1).square() + floor**2).log() / 2
    raised = raised - _BELOW_FLOOR * zero.to(logits.dtype)
    if sigmoid:
        raised = (raised[:, 1] - raised[:, 0]).reshape(logits.shape)
    if everywhere:
        return raised
    if sigmoid:
        return raised.where(is_zero(logits, sigmoid=True), logits)
    return raised.where(zero.any(dim=1, keepdim=True), logits)


def best_floor(true_log_probs: Tensor, weights: Tensor, typical_logits: Tensor) -> float:
    """Find the floor of least log loss, counting half a sample more whose label had probability 0.

    ``true_log_probs`` and ``weights`` have an entry for each label. A floor makes a sample's
    probabilities sum to more than 1, and the ``(M, K)`` typical logits show by how much.
    """
    from scipy.optimize import minimize_scalar

    true_squares = np.r_[true_log_probs.exp().cpu().numpy(), 0] ** 2
    counts = np.r_[weights.cpu().numpy(), 0.5]
    typical_squares = typical_logits.double().softmax(dim=1).square().cpu().numpy()

    def loss(log_floor: float) -> float:
        floor_square = math.exp(2 * log_floor)
        mean_sum = np.sqrt(typical_squares + floor_square).sum() / len(typical_squares)
        return float(counts @ (math.log(mean_sum) - np.log(true_squares + floor_square) / 2))

    best = minimize_scalar(loss, bounds=(_LOWEST_LOG_FLOOR, 0), method="bounded")
    return math.exp(best.x)
