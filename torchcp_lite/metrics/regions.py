"""How often regions hold the truth, and how large they are.

A region is a bool prediction set, or an interval with (lower, upper) along its last axis. A *truth*
is one thing to cover: a target value, the class of a sample or a pixel, or a label that is 1.
"""

from typing import Any

import torch
from torch import Tensor

from .._inputs.arguments import check_choice, check_class_axis, check_rate
from .._inputs.targets import class_labels
from .._tasks.base import PADDING
from .._tasks.regions import as_intervals, as_sets, counted_positions, hits, interval_targets
from .._torch.tensors import ArrayLike, as_tensor, per_sample
from .base import (
    ExactMetric,
    option_settings,
    resolve_reduction,
    sums_shape,
    target_sums,
    total_and_count,
)


class Coverage(ExactMetric):
    """The share of targets that lie in their prediction set or interval.

    It takes bool sets ``(N, K, ...)``, or intervals ``(N, ..., 2)`` that include both ends. If a
    sample has several pixels or targets, each counts separately. For ``(N, K)`` sets, a label of -1
    means that no candidate is right, and counts as a miss.

    Args:
        joint: Count whole samples instead. A sample is covered if all its targets or pixels are.
        multilabel: True for independent yes-or-no labels. A sample is covered if its set has all
            its true labels, and samples without a true label are left out.
        ignore_index: A target value to leave out.
        ignore_nan: For intervals, leave out the targets that are NaN.
        num_outputs: The number of targets per sample, if you want a separate value for each.
        class_axis: Where three-dimensional sets have their classes. Pass -1 for ``(N, L, K)``
            tokens, which also leaves out labels of -100, or 1 for ``(N, K, L)``. It is needed only
            if the target's shape fits both.
        **kwargs: Passed on to ``torchmetrics.Metric``.

    Example:
        >>> Coverage()([[True, False], [True, True], [False, True]], [0, 1, 0])
        tensor(0.6667)
    """

    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    # Defaults for pickles that lack these attributes.
    ignore_nan = False
    num_outputs: int | None = None
    class_axis: int | None = None

    def __init__(
        self,
        *,
        joint: bool = False,
        multilabel: bool = False,
        ignore_index: int | None = None,
        ignore_nan: bool = False,
        num_outputs: int | None = None,
        class_axis: int | None = None,
        **kwargs: Any,
    ) -> None:
        if num_outputs is not None and (joint or multilabel):
            raise ValueError(
                "num_outputs counts each target apart; leave joint and multilabel out."
            )
        optional = option_settings(
            ignore_nan=ignore_nan, num_outputs=num_outputs, class_axis=class_axis
        )
        settings = (joint, multilabel, ignore_index, *optional)
        super().__init__(settings, sums_shape(num_outputs), **kwargs)
        self.ignore_nan = ignore_nan
        self.num_outputs = num_outputs
        self.class_axis = class_axis
        self.joint = joint
        self.multilabel = multilabel
        self.ignore_index = ignore_index

    def statistics(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        region, target, ignore_index = with_classes_second(
            preds, target, self.class_axis, self.multilabel, self.ignore_index
        )
        covered, counted = coverage_masks(
            region, target, self.joint, self.multilabel, ignore_index, self.ignore_nan
        )
        if self.num_outputs is not None:
            as_intervals(preds)  # raises for sets, which have no separate targets
            return target_sums(covered, counted, self.num_outputs)
        return torch.stack([covered.sum(), counted.sum()]).double()


class SetSize(ExactMetric):
    """The mean number of classes in bool sets ``(N, K, ...)``.

    Targets are needed only to leave out padding or ``ignore_index``.

    Args:
        multilabel: Count all of a sample's labels or mask pixels as one set.
        ignore_index: A target value to leave out.
        class_axis: As for :class:`Coverage`.
        **kwargs: Passed on to ``torchmetrics.Metric``.
    """

    higher_is_better = False
    plot_lower_bound = 0.0
    _needs_target = False
    class_axis: int | None = None  # the default for pickles that lack this attribute

    def __init__(
        self,
        *,
        multilabel: bool = False,
        ignore_index: int | None = None,
        class_axis: int | None = None,
        **kwargs: Any,
    ) -> None:
        settings = (multilabel, ignore_index, *option_settings(class_axis=class_axis))
        super().__init__(settings, (2,), **kwargs)
        self.multilabel = multilabel
        self.ignore_index = ignore_index
        self.class_axis = class_axis

    def _sizes(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        sets, target, ignore_index = with_classes_second(
            preds, target, self.class_axis, self.multilabel, self.ignore_index
        )
        return set_sizes(sets, target, self.multilabel, ignore_index)

    def statistics(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        return total_and_count(self._sizes(preds, target))


class EmptyRate(SetSize):
    """The share of bool sets ``(N, K, ...)`` that are empty.

    Args:
        multilabel: Count all of a sample's labels or mask pixels as one set.
        ignore_index: A target value to leave out.
        class_axis: As for :class:`Coverage`.
        **kwargs: Passed on to ``torchmetrics.Metric``.
    """

    def statistics(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        return total_and_count(self._sizes(preds, target) == 0)


class _OfIntervals(ExactMetric):
    """A mean over intervals, which leaves out those whose target is to be ignored."""

    higher_is_better = False
    plot_lower_bound = 0.0
    # Defaults for pickles that lack these attributes.
    ignore_index: int | None = None
    ignore_nan = False
    num_outputs: int | None = None
    side = "both"

    def __init__(
        self,
        settings: tuple[Any, ...],
        ignore_index: int | None,
        ignore_nan: bool,
        side: str,
        num_outputs: int | None,
        **kwargs: Any,
    ) -> None:
        check_choice(side, "side", ("both", "upper", "lower"))
        # Options at their defaults stay out of the settings, so states saved without them load.
        if ignore_index is not None:
            settings = (*settings, ignore_index)
        one_side = None if side == "both" else side
        optional = option_settings(ignore_nan=ignore_nan, side=one_side, num_outputs=num_outputs)
        super().__init__((*settings, *optional), sums_shape(num_outputs), **kwargs)
        self.ignore_index = ignore_index
        self.ignore_nan = ignore_nan
        self.side = side
        self.num_outputs = num_outputs

    def _margins(self, intervals: Tensor, target: ArrayLike) -> Tensor:
        """Measure how far the bound on ``side`` lies beyond the truth; a miss is negative."""
        if target is None:
            raise TypeError(f"side={self.side!r} needs the target, to measure the bound from.")
        truth = interval_targets(intervals, target, self.ignore_nan)
        if self.side == "upper":
            return intervals[..., 1] - truth
        return truth - intervals[..., 0]

    def _sums(self, values: Tensor, intervals: Tensor, target: ArrayLike) -> Tensor:
        """Give the total and the count of the intervals' values, without the ignored ones."""
        counted = torch.ones_like(values, dtype=torch.bool)
        if self.ignore_nan or self.ignore_index is not None:
            truth = interval_targets(intervals, _needed_target(target), self.ignore_nan)
            counted = counted_positions(truth, self.ignore_index, multilabel=False)
        return target_sums(values, counted, self.num_outputs)


class IntervalWidth(_OfIntervals):
    """The mean width of intervals ``(N, ..., 2)``. It is infinite if any interval is.

    One-sided intervals have no finite width. For those, pass ``side`` to get the mean distance from
    the target to the bound, which is negative for a miss. Targets are needed only with ``side``,
    ``ignore_index`` or ``ignore_nan``.

    Args:
        ignore_index: A target value to leave out.
        ignore_nan: Leave out the targets that are NaN.
        side: For one-sided intervals, ``"upper"`` or ``"lower"``. Otherwise ``"both"``.
        num_outputs: The number of targets per sample, if you want a separate value for each.
        **kwargs: Passed on to ``torchmetrics.Metric``.
    """

    _needs_target = False

    def __init__(
        self,
        *,
        ignore_index: int | None = None,
        ignore_nan: bool = False,
        side: str = "both",
        num_outputs: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__((), ignore_index, ignore_nan, side, num_outputs, **kwargs)

    def statistics(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        intervals = as_intervals(preds)
        if self.side == "both":
            widths = intervals.diff(dim=-1)[..., 0]
        else:
            widths = self._margins(intervals, target)
        return self._sums(widths, intervals, target)


class IntervalScore(_OfIntervals):
    """Interval (Winkler) score: an interval's width, plus a penalty if it misses.

    For intervals ``(N, ..., 2)``, it is the mean of width + (2 / α) · (the distance by which the
    target lies outside). Lower is better, and the true α / 2 and 1 − α / 2 quantiles give the
    lowest score. For one-sided intervals, it is the pinball loss of the one bound, divided by α.

    Args:
        alpha: The miss rate that the intervals were made for.
        ignore_index: A target value to leave out.
        ignore_nan: Leave out the targets that are NaN.
        side: For one-sided intervals, ``"upper"`` or ``"lower"``. Otherwise ``"both"``.
        num_outputs: The number of targets per sample, if you want a separate value for each.
        **kwargs: Passed on to ``torchmetrics.Metric``.

    Example:
        >>> IntervalScore(alpha=0.1)([[0.0, 2.0]], [3.0])
        tensor(22.)

    References:
        Winkler (1972); Gneiting and Raftery (2007).
    """

    def __init__(
        self,
        alpha: float,
        *,
        ignore_index: int | None = None,
        ignore_nan: bool = False,
        side: str = "both",
        num_outputs: int | None = None,
        **kwargs: Any,
    ) -> None:
        alpha = check_rate(alpha, "alpha")
        super().__init__((alpha,), ignore_index, ignore_nan, side, num_outputs, **kwargs)
        self.alpha = alpha

    def statistics(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        intervals = as_intervals(preds)
        if self.side == "both":
            truth = interval_targets(intervals, target, self.ignore_nan)
            lower, upper = intervals.unbind(dim=-1)
            outside = torch.maximum(lower - truth, truth - upper).clamp(min=0)
            scores = upper - lower + 2 / self.alpha * outside
        else:
            margins = self._margins(intervals, target)
            # A miss has a negative margin, and scores margin + (-margin) / alpha, which is the
            # second term. That term is the larger of the two only for a miss.
            scores = margins.maximum(margins * (1 - 1 / self.alpha))
        return self._sums(scores, intervals, target)


def coverage(preds: ArrayLike, target: ArrayLike, **options: Any) -> Tensor:
    """Compute :class:`Coverage` in one call.

    Args:
        preds: Prediction sets or intervals.
        target: The true label or value of each sample.
        **options: The arguments of :class:`Coverage`. If each sample has D targets,
            ``reduction="none"`` gives D coverages.
    """
    return Coverage(**_metric_options(preds, options))._evaluate_once(preds, target)


def set_size(preds: ArrayLike, target: ArrayLike | None = None, **options: Any) -> Tensor:
    """Compute :class:`SetSize` in one call.

    Args:
        preds: Prediction sets.
        target: The true labels. They are needed only with ``ignore_index``.
        **options: The arguments of :class:`SetSize`.
    """
    return SetSize(**options)._evaluate_once(preds, target)


def empty_rate(preds: ArrayLike, target: ArrayLike | None = None, **options: Any) -> Tensor:
    """Compute :class:`EmptyRate` in one call.

    Args:
        preds: Prediction sets.
        target: The true labels. They are needed only with ``ignore_index``.
        **options: The arguments of :class:`EmptyRate`.
    """
    return EmptyRate(**options)._evaluate_once(preds, target)


def interval_width(preds: ArrayLike, target: ArrayLike | None = None, **options: Any) -> Tensor:
    """Compute :class:`IntervalWidth` in one call.

    Args:
        preds: Prediction intervals.
        target: The true values. They are needed only with ``side``, ``ignore_index`` or
            ``ignore_nan``.
        **options: The arguments of :class:`IntervalWidth`.
    """
    return IntervalWidth(**_metric_options(preds, options))._evaluate_once(preds, target)


def interval_score(preds: ArrayLike, target: ArrayLike, alpha: float, **options: Any) -> Tensor:
    """Compute :class:`IntervalScore` in one call.

    Args:
        preds: Prediction intervals.
        target: The true label or value of each sample.
        alpha: The miss rate that the intervals were made for.
        **options: The arguments of :class:`IntervalScore`.
    """
    return IntervalScore(alpha, **_metric_options(preds, options))._evaluate_once(preds, target)


def _metric_options(intervals: ArrayLike, options: dict[str, Any]) -> dict[str, Any]:
    """Turn the options of a function such as :func:`coverage` into those of its metric class.

    ``reduction="none"`` becomes ``num_outputs``, the number of targets that these intervals have.
    """
    return resolve_reduction(lambda: as_intervals(intervals).shape[1:-1].numel(), options)


def with_classes_second(
    region: ArrayLike,
    target: ArrayLike | None,
    class_axis: int | None,
    multilabel: bool,
    ignore_index: int | None,
) -> tuple[Tensor, ArrayLike | None, int | None]:
    """Give the region, the target and ``ignore_index``, with the classes on the second axis.

    Only the ``(N, L, K)`` sets of tokens change. For those, if there is a target, ``ignore_index``
    defaults to ``PADDING``, the label -100 of the tokens that fill up a text.
    """
    sets = as_tensor(region, "region")
    if class_axis is not None:
        check_class_axis(class_axis)
    if sets.dtype != torch.bool or sets.ndim < 3:
        return sets, target, ignore_index
    if class_axis is None and sets.ndim == 3 and not multilabel:
        class_axis = _infer_class_axis(sets, target)
    if class_axis != -1:
        return sets, target, ignore_index
    if target is not None:
        if ignore_index is None:
            ignore_index = PADDING
        target = as_tensor(target, "target")
        if multilabel:
            target = target.movedim(-1, 1)
    return sets.movedim(-1, 1), target, ignore_index


def _infer_class_axis(sets: Tensor, target: ArrayLike | None) -> int:
    """Give 1 for ``(N, K, L)`` sets and -1 for ``(N, L, K)`` ones, by their ``(N, L)`` target."""
    if target is None or sets.shape[1] == sets.shape[2]:
        raise ValueError(
            f"The sets have shape {tuple(sets.shape)}, which leaves open where their classes are. "
            "Pass class_axis=-1 for the (N, L, K) sets of tokens, with the labels to leave their "
            "padding out, or class_axis=1 for (N, K, L). For binary masks, pass multilabel=True."
        )
    if as_tensor(target, "target").shape == sets.shape[:2]:
        return -1
    return 1


def coverage_masks(
    region: ArrayLike,
    target: ArrayLike,
    joint: bool,
    multilabel: bool,
    ignore_index: int | None,
    ignore_nan: bool = False,
) -> tuple[Tensor, Tensor]:
    """Give a mask of what is covered, and one of what counts.

    They have an entry for each truth, or with ``joint`` or ``multilabel``, for each sample.
    """
    covered, counted = hits(region, target, ignore_index, multilabel, ignore_nan)
    if not (joint or multilabel):
        return covered, counted
    has_a_miss = per_sample(counted & ~covered).any(dim=1)
    has_a_truth = per_sample(counted).any(dim=1)
    return ~has_a_miss & has_a_truth, has_a_truth


def set_sizes(
    region: ArrayLike, target: ArrayLike | None, multilabel: bool, ignore_index: int | None
) -> Tensor:
    """Give a flat tensor with the size of each set whose target is not ignored.

    Each pixel or token has a set. For multi-label data, all of a sample's labels or mask pixels
    form one set, and the ignored ones do not add to its size.
    """
    sets = as_sets(region)
    multilabel = multilabel or sets.ndim == 1
    if ignore_index is None:
        if multilabel:
            sets = per_sample(sets)
        return sets.sum(dim=1).flatten()
    target = _needed_target(target)
    labels = class_labels(target, sets, multilabel=multilabel, ignore_index=ignore_index)
    counted = labels.long() != ignore_index
    if multilabel:
        return per_sample(sets & counted).sum(dim=1)
    return sets.sum(dim=1)[counted]


def _needed_target(target: ArrayLike | None) -> ArrayLike:
    if target is None:
        raise TypeError("ignore_index or ignore_nan needs the target, to know what to leave out.")
    return target
