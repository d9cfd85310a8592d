"""Expected calibration error.

It is computed from pairs of a *stated* probability and a 0/1 *outcome* (see ``forecasts.py``).
Their ``bin_sums`` are ``(3, columns, bins)``: the counts, the sums of stated probabilities, and the
sums of outcomes. With ``classwise`` each class has a column, and otherwise there is only one.
"""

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
from .._torch.tensors import ArrayLike, as_tensor, is_readable, numpy_view
from .base import MOST_CELLS, ExactMetric
from .forecasts import Forecasts, bin_sums, equal_mass_edges, equal_width_edges

_DEFAULT_FORECASTS = Forecasts()
#: The most bins of all classes together.
_MOST_CLASSWISE_BINS = 10 * MOST_CELLS
#: The most values in a batch that NumPy sums. Larger ones go through torch, in chunks.
_MOST_NUMPY_VALUES = 1 << 18


class ExpectedCalibrationError(ExactMetric):
    """Expected calibration error (ECE): the mean gap between confidence and accuracy.

    It puts the predictions into bins by their confidence. In each bin it takes the gap between the
    mean confidence and the accuracy, and it averages those gaps, weighted by the bins' counts. Bins
    include their upper edge.

    For ``(N, K, ...)`` probabilities, the confidence is that of the top class. For ``(N,)``, it
    compares the positive class's probability with how often that class occurs. Even a perfect model
    shows some ECE on a finite test set; ``calibration_report`` says how much.

    Args:
        n_bins: The number of bins.
        norm: How to combine the gaps: ``"l1"`` is their mean, ``"l2"`` their root mean square, and
            ``"max"`` the largest.
        binning: ``"width"`` for bins of equal width, or ``"mass"`` for equal counts. The latter
            keeps every sample in memory.
        classwise: Average over every class or label, each against the rest.
        num_classes: The size of the class axis; needed for ``classwise``.
        from_logits: The predictions are logits, not probabilities.
        multilabel: True for independent yes-or-no labels. They are pooled, unless you pass
            ``classwise``.
        ignore_index: A target value to leave out.
        **kwargs: Passed on to ``torchmetrics.Metric``.

    Example:
        >>> ExpectedCalibrationError(n_bins=10)([0.92, 1.0], [1, 0])
        tensor(0.4600)

    References:
        Naeini, Cooper and Hauskrecht (2015).
    """

    higher_is_better = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    num_classes: int | None = None  # the default for pickles that lack this attribute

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
        n_columns = 1
        if classwise:
            if num_classes is None:
                raise ValueError("classwise=True needs num_classes, the size of the class axis.")
            n_columns = check_integer(num_classes, "num_classes", 1, MOST_CELLS)
        most_bins = min(MOST_CELLS, _MOST_CLASSWISE_BINS // n_columns)
        n_bins = check_integer(n_bins, "n_bins", 1, most_bins)
        shape = None  # bins of equal mass are known only at the end, so every sample is kept
        if check_choice(binning, "binning", ("width", "mass")) == "width":
            shape = (3, n_columns, n_bins)
        forecasts = Forecasts(from_logits, multilabel, ignore_index)
        super().__init__((shape, classwise, n_columns, *forecasts), shape, **kwargs)
        self.n_bins = n_bins
        self.binning = binning
        self.classwise = classwise
        self.num_classes = num_classes
        self.norm = check_choice(norm, "norm", ("l1", "l2", "max"))
        self.forecasts = forecasts
        self._columns = n_columns  # num_classes if classwise, and otherwise 1
        self._edges = equal_width_edges(n_bins)

    def statistics(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        if self.binning == "width" and not self.classwise and self.forecasts == _DEFAULT_FORECASTS:
            sums = _numpy_bin_sums(preds, target, self.n_bins)
            # A wrong number of classes is left to the general path below, which raises.
            if sums is not None and self.num_classes in (None, preds.shape[1]):
                return sums
        data = self.forecasts.read(preds, target)
        if self.num_classes is not None:
            self._check_num_classes(data.classes)
        pairs = self.forecasts.pairs(data, self.classwise)
        if self.binning == "mass":
            # The state is flat: a stated probability, its outcome, the next probability, and so on.
            chunks = [data.values.new_zeros(0, dtype=torch.float64)]
            for stated, outcomes in pairs:
                chunks.append(torch.stack([stated.double(), outcomes.double()], dim=-1).flatten())
            return torch.cat(chunks)
        sums = data.values.new_zeros(3, self._columns, self.n_bins, dtype=torch.float64)
        for stated, outcomes in pairs:
            sums += bin_sums(stated, outcomes, self._edges)
        return sums

    def _check_num_classes(self, axis_size: int) -> None:
        # One probability, of the positive class, also stands for two classes.
        is_binary = axis_size < 2 and self.num_classes == 2 and not self.classwise
        if self.num_classes != axis_size and not is_binary:
            raise ValueError(
                f"The prediction has {axis_size} on the class axis, but num_classes is "
                f"{self.num_classes}. Make them agree."
            )

    def value(self, statistics: Tensor) -> Tensor:
        if self.binning != "width":
            statistics = self._equal_mass_sums(statistics)
        counts, stated, outcomes = statistics.unbind()
        gaps = (stated - outcomes).abs() / counts.clamp(min=1)
        shares = counts / counts.sum(dim=1, keepdim=True)
        if self.norm == "max":
            return gaps.max().masked_fill(counts.sum() == 0, torch.nan)
        power = 1 if self.norm == "l1" else 2
        # A column without samples has NaN shares, and is left out of the mean.
        error: Tensor = (shares * gaps**power).sum(dim=1).nanmean() ** (1 / power)
        return error

    def _equal_mass_sums(self, statistics: Tensor) -> Tensor:
        """Give the ``bin_sums`` of the samples that were kept, with edges for each column."""
        stated, outcomes = statistics.reshape(-1, self._columns, 2).unbind(dim=-1)
        edges = []
        for class_probs, class_outcomes in zip(stated.T, outcomes.T, strict=True):
            edges.append(equal_mass_edges(class_probs[class_outcomes != IGNORED], self.n_bins))
        return bin_sums(stated, outcomes, torch.stack(edges))


def expected_calibration_error(
    preds: ArrayLike, target: ArrayLike, n_bins: int = 15, **options: Any
) -> Tensor:
    """Compute :class:`ExpectedCalibrationError` in one call. It needs no ``num_classes``.

    Args:
        preds: Probabilities: ``(N, K, ...)``, or ``(N,)`` for the positive class.
        target: The true label or value of each sample.
        n_bins: The number of bins.
        **options: The arguments of :class:`ExpectedCalibrationError`.
    """
    if options.get("classwise"):
        options.setdefault("num_classes", class_count(as_tensor(preds, "preds")))
    return ExpectedCalibrationError(n_bins, **options)._evaluate_once(preds, target)


def _numpy_bin_sums(preds: ArrayLike, target: ArrayLike, n_bins: int) -> Tensor | None:
    """Give the top label's ``bin_sums`` in bins of equal width, or None for an unusual batch.

    This is a fast path: on a training loop's small batches, torch's calls cost more than the work.
    A usual batch is valid ``(N, K)`` probabilities and class indices, as tensors on the CPU. Any
    other is left to the general path, which also raises the errors.
    """
    are_plain_tensors = type(preds) is Tensor and type(target) is Tensor
    if not (are_plain_tensors and is_readable(preds) and target.is_cpu):
        return None
    if preds.dtype not in (torch.float32, torch.float64) or target.dtype != torch.int64:
        return None
    probs = numpy_view(preds)
    labels = numpy_view(target)
    if probs.ndim != 2 or labels.shape != probs.shape[:1]:
        return None
    n_classes = probs.shape[1]
    if n_classes == 1 or not 0 < probs.size <= _MOST_NUMPY_VALUES:
        return None
    # On small arrays, argmin and argmax are faster than min and max.
    if labels.item(labels.argmin()) < 0 or labels.item(labels.argmax()) >= n_classes:
        return None
    laid_out = probs
    if n_classes <= FEW_COLUMNS:  # NumPy reduces short rows faster if each column is contiguous
        laid_out = np.asfortranarray(probs)
    if not are_probabilities(laid_out):
        return None

    top = laid_out.max(axis=1)
    if n_classes > FEW_COLUMNS or np.count_nonzero(laid_out == top[:, None]) > len(top):
        correct = probs.argmax(axis=1) == labels  # of tied classes, the first is the top label
    else:  # few classes and no ties, so a sample is correct if its label has the top probability
        correct = probs.take(labels + np.arange(0, probs.size, n_classes)) == top
    stated = np.minimum(top, 1, dtype=np.float64)
    cell = (stated * n_bins).astype(np.intp)  # the index of each sample's bin
    # Bins are (lower, upper], so a probability on its bin's lower edge belongs to the bin before.
    cell -= stated <= _lower_edges(n_bins, probs.dtype).take(cell)
    sums = [
        np.bincount(cell, minlength=n_bins),
        np.bincount(cell, weights=stated, minlength=n_bins),
        np.bincount(cell, weights=correct, minlength=n_bins),
    ]
    return torch.from_numpy(np.array(sums, dtype=np.float64)[:, None])


@functools.lru_cache(8)
def _lower_edges(n_bins: int, precision: np.dtype[Any]) -> NDArray[np.float64]:
    """Give the lower edge of each bin, rounded to ``precision`` as the probabilities are.

    The first edge is -inf, so that 0 stays in the first bin. An extra edge of +inf at the end sends
    a probability of 1, whose index is ``n_bins``, back into the last bin.
    """
    inner = equal_width_edges(n_bins).cpu().numpy().astype(precision)
    return np.concatenate([[-math.inf], inner, [math.inf]])
