"""Coverage within each class, group or size of region, and the worst of them.

A *truth* is one thing to cover: a sample's class or target value, or that of one pixel or token.
The mask ``counted`` marks the truths that are not ignored, and ``covered`` those in their region.
"""

import functools
from collections.abc import Sequence, Sized
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .._inputs.arguments import check_choice, check_integer, check_positive
from .._inputs.groups import as_groups, distinct_with_indices
from .._inputs.logits import class_count
from .._inputs.values import refuse_samples
from .._tasks.regions import as_intervals, as_sets, hits
from .._torch.tensors import ArrayLike, as_tensor, per_sample
from .base import MOST_CELLS, ExactMetric, option_settings
from .regions import coverage_masks

Reduction = Literal["worst", "none"]


class ConditionalCoverage(ExactMetric):
    """Coverage within each of several cells, which are classes, groups or ranges of sizes.

    The state is a *tally* of shape ``(2, cells)``: how many truths were covered, out of how many.

    Args:
        names: A name for each cell.
        settings: Whatever else changes the statistics, as for ``ExactMetric``.
        reduction: ``"worst"`` gives the lowest coverage; ``"none"`` each cell's, NaN if empty.
        min_rows: Cells with fewer samples count as empty. The worst of many small cells is low
            by chance alone.
        ignore_index: A target value to leave out.
        ignore_nan: For intervals, leave out the targets that are NaN.
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    ignore_nan = False  # the default for pickles that lack this attribute

    def __init__(
        self,
        names: Sequence[str],
        settings: Sequence[Any] = (),
        *,
        reduction: Reduction = "worst",
        min_rows: int = 1,
        ignore_index: int | None = None,
        ignore_nan: bool = False,
        **kwargs: Any,
    ) -> None:
        all_settings = (*names, *settings, ignore_index, *option_settings(ignore_nan=ignore_nan))
        super().__init__(all_settings, (2, len(names)), **kwargs)
        self.names = list(names)
        self.ignore_index = ignore_index
        self.ignore_nan = ignore_nan
        self.reduction = check_choice(reduction, "reduction", ("worst", "none"))
        self.min_rows = check_integer(min_rows, "min_rows", 1)

    def _tally(self, cell: Tensor, covered: Tensor, counted: Tensor) -> Tensor:
        """Count the covered and the counted truths of each cell.

        ``cell`` has the shape of the two masks, and holds the index of each truth's cell.
        """
        n_cells = len(self.names)
        n_covered = cell[covered].bincount(minlength=n_cells)
        n_counted = cell[counted].bincount(minlength=n_cells)
        return torch.stack([n_covered, n_counted]).double()

    def value(self, statistics: Tensor) -> Tensor:
        is_large_enough = statistics[1] >= self.min_rows
        tally = statistics * is_large_enough  # a cell with too few truths becomes empty
        if self.reduction == "none":
            return _cell_coverages(tally)
        return worst_coverage(tally)


def worst_coverage(tally: Tensor) -> Tensor:
    """Give the lowest coverage among the cells that are not empty, or NaN if all are.

    The first row of ``tally`` counts each cell's covered truths, and the second all its truths.
    Any further rows are ignored.
    """
    rates = _cell_coverages(tally)
    return rates.nan_to_num(nan=1.0).min().masked_fill(rates.isnan().all(), torch.nan)


def _cell_coverages(tally: Tensor) -> Tensor:
    return tally[0] / tally[1]


class ClassCoverage(ConditionalCoverage):
    """The coverage of ``(N, K)`` bool sets for each true class, or for the worst class.

    Args:
        num_classes: The number of classes.
        **options: ``reduction="worst"``, the default, gives the lowest coverage, and
            ``reduction="none"`` gives each. A class with fewer than ``min_rows`` samples (1 by
            default) is left out. ``ignore_index`` and ``ignore_nan`` are as in :class:`Coverage`.
    """

    plot_legend_name = "Class"

    def __init__(self, num_classes: int, **options: Any) -> None:
        n_classes = check_integer(num_classes, "num_classes", 2, MOST_CELLS)
        super().__init__([str(label) for label in range(n_classes)], **options)

    def statistics(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        sets = as_sets(preds)
        covered, counted = hits(
            sets, target, self.ignore_index, multilabel=False, ignore_nan=self.ignore_nan
        )
        if sets.shape[1] != len(self.names):
            raise ValueError(
                f"The sets have {sets.shape[1]} classes, but num_classes is {len(self.names)}. "
                "Make them agree."
            )
        labels = as_tensor(target, "target").to(sets.device).long().reshape(covered.shape)
        remedy = "Count classes from 0. To leave those samples out, pass ignore_index=-1."
        # ``hits`` takes -1 for a truth that is none of the candidates, but no cell stands for that.
        refuse_samples(counted & (labels < 0), "target is -1, which is no class,", remedy)
        return self._tally(labels, covered, counted)


class GroupCoverage(ConditionalCoverage):
    """The coverage of sets or intervals in each group, or in the worst group.

    Args:
        groups: The number of groups, if they are numbered from 0. Otherwise, a list of their names
            or ids.
        joint: As for :class:`Coverage`.
        multilabel: As for :class:`Coverage`.
        **options: As for :class:`ClassCoverage`.
    """

    plot_legend_name = "Group"

    def __init__(
        self,
        groups: int | Sequence[int] | Sequence[str],
        *,
        joint: bool = False,
        multilabel: bool = False,
        **options: Any,
    ) -> None:
        if isinstance(groups, Sized):
            names = as_groups(groups, len(groups))
        else:
            names = np.arange(check_integer(groups, "groups", 1, MOST_CELLS))
        super().__init__([str(name) for name in names], (joint, multilabel), **options)
        self.joint = joint
        self.multilabel = multilabel

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        """The index of each group's cell, by the group's name."""
        return {name: cell for cell, name in enumerate(self.names)}

    def update(self, preds: ArrayLike, target: ArrayLike = None, groups: ArrayLike = None) -> None:
        """Add one batch.

        Args:
            preds: Prediction sets or intervals.
            target: The true label or value of each sample.
            groups: Each sample's group. It is required.
        """
        self._require_target(target)
        self._add(self.statistics(preds, target, groups))

    def statistics(self, preds: ArrayLike, target: ArrayLike, groups: ArrayLike = None) -> Tensor:
        if groups is None:
            raise TypeError("GroupCoverage needs each sample's group: update(..., groups=groups).")
        covered, counted = coverage_masks(
            preds, target, self.joint, self.multilabel, self.ignore_index, self.ignore_nan
        )
        covered = per_sample(covered)
        counted = per_sample(counted)
        cell = self._cells_of(groups, len(covered)).to(covered.device)
        refuse_samples(
            cell < 0, "The group is unknown", "List every group when building the metric."
        )
        return self._tally(cell[:, None].expand_as(covered), covered, counted)

    def _cells_of(self, groups: ArrayLike, n_samples: int) -> Tensor:
        """Give the index of each sample's cell, or -1 if its group is unknown."""
        present, index_in_present = distinct_with_indices(as_groups(groups, n_samples))
        cells = [self._places.get(str(name), -1) for name in present]
        return torch.tensor(cells, dtype=torch.long)[torch.from_numpy(index_in_present)]


class SizeCoverage(ConditionalCoverage):
    """The coverage for each range of set sizes or interval widths, or for the worst range.

    It shows whether small sets can be trusted.

    Args:
        edges: The upper ends of the ranges. The default gives the set sizes 0 to 1, 2 to 3, 4 to
            10, 11 to 100, and over 100.
        **options: As for :class:`ClassCoverage`.

    References:
        Angelopoulos, Bates, Malik and Jordan (2021).
    """

    plot_legend_name = "Size"

    def __init__(self, edges: Sequence[float] = (1, 3, 10, 100), **options: Any) -> None:
        limits = [check_positive(edge, "edges", or_zero=True) for edge in edges]
        if not limits or any(low >= high for low, high in pairwise(limits)):
            raise ValueError(f"edges must rise strictly, as (1, 3, 10) does; got {edges!r}.")
        inner = [f"({low:g}, {high:g}]" for low, high in pairwise(limits)]
        super().__init__([f"≤ {limits[0]:g}", *inner, f"> {limits[-1]:g}"], **options)
        self.edges = limits

    def statistics(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        region = as_tensor(preds, "preds")
        covered, counted = hits(
            region, target, self.ignore_index, multilabel=False, ignore_nan=self.ignore_nan
        )
        if region.dtype == torch.bool:
            sizes = region.sum(dim=1)
        else:
            sizes = as_intervals(region).diff()[..., 0]
        edges = torch.tensor(self.edges, dtype=torch.float64, device=region.device)
        cell = torch.bucketize(sizes.double().contiguous(), edges)
        return self._tally(cell, covered, counted)


def class_coverage(preds: ArrayLike, target: ArrayLike, **options: Any) -> Tensor:
    """Compute :class:`ClassCoverage` in one call.

    It returns the worst class's coverage, or with ``reduction="none"`` that of each class.

    Args:
        preds: Prediction sets.
        target: The true label or value of each sample.
        **options: The arguments of :class:`ClassCoverage`.
    """
    return ClassCoverage(class_count(as_sets(preds)), **options)._evaluate_once(preds, target)


def group_coverage(
    preds: ArrayLike, target: ArrayLike, groups: ArrayLike, **options: Any
) -> Tensor:
    """Compute :class:`GroupCoverage` in one call, for the groups that occur, in sorted order.

    Args:
        preds: Prediction sets or intervals.
        target: The true label or value of each sample.
        groups: Each sample's group.
        **options: The arguments of :class:`GroupCoverage`.
    """
    metric = GroupCoverage(distinct_groups(groups), **options)
    return metric._evaluate_once(preds, target, groups=groups)


def size_coverage(preds: ArrayLike, target: ArrayLike, **options: Any) -> Tensor:
    """Compute :class:`SizeCoverage` in one call.

    Args:
        preds: Prediction sets or intervals.
        target: The true label or value of each sample.
        **options: The arguments of :class:`SizeCoverage`.
    """
    return SizeCoverage(**options)._evaluate_once(preds, target)


def distinct_groups(groups: ArrayLike) -> list[Any]:
    """List the groups that occur, in sorted order."""
    names, _ = distinct_with_indices(as_groups(groups, len(groups)))
    return names
