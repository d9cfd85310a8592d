"""Expected calibration error."""

import functools
import math
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._inputs.arguments import check_choice, check_integer
from .._inputs.logits import are_probabilities, class_count
from .._math.arrays import FEW_COLUMNS
from .._tasks.labelled import IGNORED
from .._torch.tensors import ArrayLike, as_tensor, is_readable, viewed
from .base import MOST_CELLS, ExactMetric
from .forecasts import Forecasts, bin_sums, equal_mass_edges, equal_width_edges

_PLAIN = Forecasts()


class ExpectedCalibrationError(ExactMetric):
    """Expected calibration error (ECE): the mean gap between confidence and accuracy.

    The formula is Σ_b (n_b / n) · abs(mean probability − observed rate).

    Naeini, Cooper and Hauskrecht (2015). Bins are (lower, upper].
    For ``(N,)`` predictions it is about the positive class,
    and for ``(N, K, ...)`` about the top label. Even a perfect model shows some ECE on a finite
    sample; ``calibration_report`` says how much.

    Args:
        n_bins: The number of bins.
        norm: ``"l2"`` is the root of the mean squared gap, and ``"max"`` the largest.
        binning: ``"width"``, or ``"mass"`` for equal counts, which has to keep every sample.
        classwise: Average over every class or label, each against the rest.
        num_classes: The size of the class axis; needed for ``classwise``.
        from_logits: The predictions are logits, not probabilities.
        multilabel: Each prediction is a label of its own. They are pooled unless ``classwise``.
        ignore_index: A target value to leave out.
        kwargs: Passed on to ``torchmetrics.Metric``.

    Example:
        >>> ExpectedCalibrationError(n_bins=10)([0.92, 1.0], [1, 0])
        tensor(0.4600)
    """

    higher_is_better = False
    plot_lower_bound, plot_upper_bound = 0.0, 1.0
    num_classes: int | None = None

    def __init__(
        self,
        n_bins: int = 15,
        *,
        norm: Literal["l1", "l2", "max"] = "l1",
        binning: Literal["width", "mass"] = "width",
        classwise: bool = False,
        num_classes: int | None = None,
        from_logits: bool = False,
        multilabel: bool = False,
        ignore_index: int | None = None,
        **kwargs: Any,
    ) -> None:
        if classwise and num_classes is None:
            raise ValueError("classwise=True needs num_classes, the size of the class axis.")
        columns = check_integer(num_classes, "num_classes", 1, MOST_CELLS) if classwise else 1
        n_bins = check_integer(n_bins, "n_bins", 1, min(MOST_CELLS, 10 * MOST_CELLS // columns))
        by_mass = check_choice(binning, "binning", ("width", "mass")) == "mass"
        forecasts = Forecasts(from_logits, multilabel, ignore_index)
        shape = None if by_mass else (3, columns, n_bins)
        super().__init__((shape, classwise, columns, *forecasts), shape, **kwargs)
        self.n_bins, self.binning, self.classwise = n_bins, binning, classwise
        self.num_classes = num_classes
        self.norm = check_choice(norm, "norm", ("l1", "l2", "max"))
        self.forecasts, self._columns, self._edges = forecasts, columns, equal_width_edges(n_bins)

    def statistics(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        if self.binning == "width" and not self.classwise and self.forecasts == _PLAIN:
            found = plain_bin_sums(preds, target, self.n_bins)
            if found is not None and self.num_classes in (None, preds.shape[1]):
                return found
        data = self.forecasts.read(preds, target)
        allowed = (data.classes,) if self.classwise else (data.classes, max(2, data.classes))
        if self.num_classes is not None and self.num_classes not in allowed:
            raise ValueError(
                f"The prediction has {data.classes} on the class axis, but num_classes is "
                f"{self.num_classes}. Make them agree."
            )
        pairs = self.forecasts.pairs(data, self.classwise)
        if self.binning == "mass":
            rows = [torch.stack([p.double(), y.double()], dim=-1).flatten() for p, y in pairs]
            return torch.cat([data.values.new_zeros(0, dtype=torch.float64), *rows])
        sums = data.values.new_zeros(3, self._columns, self.n_bins, dtype=torch.float64)
        for stated, outcomes in pairs:
            sums += bin_sums(stated, outcomes, self._edges)
        return sums

    def _bins(self, statistics: Tensor) -> Tensor:
        """``(3, C, B)``: each bin's count, and its sums of stated probabilities and outcomes."""
        if self.binning == "width":
            return statistics
        stated, outcomes = statistics.reshape(-1, self._columns, 2).unbind(dim=-1)
        columns = zip(stated.T, outcomes.T, strict=True)
        edges = [equal_mass_edges(p[y != IGNORED], self.n_bins) for p, y in columns]
        return bin_sums(stated, outcomes, torch.stack(edges))

    def value(self, statistics: Tensor) -> Tensor:
        counts, stated, outcomes = self._bins(statistics).unbind()
        gaps = (stated - outcomes).abs() / counts.clamp(min=1)
        shares = counts / counts.sum(dim=1, keepdim=True)
        if self.norm == "max":
            return gaps.max().masked_fill(counts.sum() == 0, torch.nan)
        power = 1 if self.norm == "l1" else 2
        error: Tensor = (shares * gaps**power).sum(dim=1).nanmean() ** (1 / power)
        return error


def expected_calibration_error(
    preds: ArrayLike, target: ArrayLike, n_bins: int = 15, **options: Any
) -> Tensor:
    """:class:`ExpectedCalibrationError` of these samples; ``num_classes`` is not needed.

    Args:
        preds: Probabilities: ``(N, K, ...)``, or ``(N,)`` for the positive class.
        target: The truth for each sample.
        n_bins: The number of bins.
        options: The arguments of :class:`ExpectedCalibrationError`.
    """
    if options.get("classwise"):
        options.setdefault("num_classes", class_count(as_tensor(preds, "preds")))
    return ExpectedCalibrationError(n_bins, **options)._once(preds, target)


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
