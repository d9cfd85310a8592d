"""ECE of a training loop's usual batch in a few NumPy calls, where torch's own cost too much."""

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._inputs.logits import are_probabilities
from .._math.arrays import FEW_COLUMNS
from .._torch.tensors import ArrayLike, is_readable, viewed
from .forecasts import equal_width_edges

_FEW_VALUES = 1 << 18  # more are read in chunks


def plain_bin_sums(probs: ArrayLike, labels: ArrayLike, bins: int) -> Tensor | None:
    """``bin_sums`` of the top label in bins of equal width, or None for any unusual batch.

    The usual one is valid ``(N, K)`` probabilities and class indices, as tensors on the CPU.
    """
    if not (type(probs) is type(labels) is Tensor and is_readable(probs) and labels.is_cpu):
        return None
    if probs.dtype not in (torch.float32, torch.float64) or labels.dtype != torch.int64:
        return None
    values, truth = viewed(probs), viewed(labels)
    if values.ndim != 2 or truth.shape != values.shape[:1] or not 0 < values.size <= _FEW_VALUES:
        return None
    classes = values.shape[1]
    if classes == 1 or truth.item(truth.argmin()) < 0 or truth.item(truth.argmax()) >= classes:
        return None
    laid_out = np.asfortranarray(values) if classes <= FEW_COLUMNS else values
    if not are_probabilities(laid_out):
        return None
    top = laid_out.max(axis=1)
    if classes > FEW_COLUMNS or np.count_nonzero(laid_out == top[:, None]) > len(top):
        correct = values.argmax(axis=1) == truth  # of tied classes, the first is the answer
    else:
        correct = values.take(truth + np.arange(0, values.size, classes)) == top
    stated = np.minimum(top, 1, dtype=np.float64)
    cell = (stated * bins).astype(np.intp)
    cell -= stated <= _lower_edges(bins, values.dtype).take(cell)
    sums = [np.bincount(cell, terms, bins) for terms in (None, stated, correct)]
    return torch.from_numpy(np.array(sums, dtype=np.float64)[:, None])


@functools.lru_cache(8)
def _lower_edges(bins: int, precision: np.dtype[Any]) -> NDArray[np.float64]:
    """Of each bin, and of one past the last, rounded as the data is."""
    inner = equal_width_edges(bins).cpu().numpy().astype(precision)
    return np.concatenate([[-math.inf], inner, [math.inf]])
