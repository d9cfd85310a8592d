"""Turning any task into binary problems, one for each column, and back.

A *column* holds the log-odds of one class against the rest, or those of one label. In names here,
``odds`` and ``scores`` both mean such log-odds. A *map* is the fitted function that calibrates a
column. A ``Tally`` has a column's distinct scores, with the samples and positives at each.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._math.arrays import log_sigmoid, map_in_chunks, search_sorted
from .._math.isotonic import Floats, Tally, merge_ties, tally
from .._math.ties import logit_tolerance, sigmoid_logit_size
from .._tasks.labelled import IGNORED, Labelled
from .._torch.private import buffers
from .base import Calibrator

#: The ``_unchanged_from`` of VennAbers and of plain isotonic steps: on fewer labels than this they
#: give the textbook's fit, even where those labels have nothing to teach.
A_HANDFUL = 30
# A column whose count of positives is _CLEAR_BIAS standard errors from what the model expects needs
# only _FEWEST_POSITIVES, and as many negatives, to get its own map.
_CLEAR_BIAS = 4.0
_FEWEST_POSITIVES = 10
# A shared map learns from only some of its columns, if those still have this many of both.
_POOLED_VALUES = 1 << 22
_POOLED_POSITIVES = 2000
_VERY_LOW = -1e30  # stands in for -inf where subtracting it from -inf would give NaN


class Columns(NamedTuple):
    """C binary problems side by side, each with M samples."""

    #: ``(M, C)`` log-odds.
    odds: Tensor
    #: ``(M, C)`` bools, true for a positive.
    outcomes: Tensor
    #: ``(M, C)``, or ``(M, 1)`` if all columns share them.
    weights: Tensor | None

    def select_samples(self, index: slice) -> "Columns":
        """Keep some of the samples."""
        weights = self.weights
        if weights is not None:
            weights = weights[index]
        return Columns(self.odds[index], self.outcomes[index], weights)

    def select_columns(self, index: Tensor) -> "Columns":
        """Keep some of the columns."""
        weights = self.weights
        if weights is not None:
            weights = weights.expand_as(self.odds)[:, index]
        return Columns(self.odds[:, index], self.outcomes[:, index], weights)

    def pooled(self) -> "Columns":
        """Join all columns into one."""
        weights = self.weights
        if weights is not None:
            weights = weights.expand_as(self.odds).reshape(-1, 1)
        return Columns(self.odds.reshape(-1, 1), self.outcomes.reshape(-1, 1), weights)

    def counting_only(self, mask: Tensor) -> "Columns":
        """Give a weight of zero to everything outside the ``(M, C)`` mask."""
        if self.weights is None:
            return self._replace(weights=mask)
        return self._replace(weights=self.weights * mask)

    def total(self, values: Tensor) -> Tensor:
        """Give the weighted sum of each column of ``(M, C)`` values, in float64."""
        if self.weights is not None:
            values = values * self.weights
        return values.sum(dim=0).double()

    def tallies(self) -> Iterator[Tally]:
        """Sort each column and merge its equal log-odds. Infinite ones go just past the others."""
        all_odds = self.odds.T.cpu().numpy()
        all_outcomes = self.outcomes.T.cpu().numpy()
        all_weights = None
        if self.weights is not None:
            all_weights = self.weights.expand_as(self.odds).T.cpu()
        for column, (odds, outcomes) in enumerate(zip(all_odds, all_outcomes, strict=True)):
            if all_weights is None:
                yield tally(_within_finite_range(odds), outcomes)
            else:
                weights = all_weights[column].double().numpy()
                counted = weights > 0
                yield tally(
                    _within_finite_range(odds[counted]), outcomes[counted], weights[counted]
                )


class OneAgainstRest(Calibrator):
    """A binary map for each label, or for each class against the rest and then renormalised.

    Each binary problem is a *column* of log-odds; two classes need only one. Columns with few
    positives share one map, since maps of their own would mostly learn noise.
    """

    _unchanged_from: float = 0
    _smoothing_mistakes = 3
    _takes_any_scale = True
    #: How many positives, and as many negatives, earn a column a map of its own.
    _positives_for_own_map = 50

    @abstractmethod
    def _learn_columns(self, groups: list[Columns]) -> None:
        """Fit one map for each column of each group, and store them in order along a first axis.

        There is one group, or two: first the pooled column of the shared map, and then the columns
        with maps of their own. Every buffer needs that first axis, since :meth:`learn` indexes it.
        """

    @abstractmethod
    def _map_columns(self, odds: Tensor) -> Tensor:
        """Calibrate ``(M, C)`` log-odds, each column by its own map."""

    def learn(self, data: Labelled) -> None:
        columns = self._as_columns(data)
        if columns.odds.shape[1] == 1:
            self._learn_columns([columns])
            return
        has_own_map = self._has_own_map(columns)
        if has_own_map.all():
            self._learn_columns([columns])
            return
        groups = [self._for_shared_map(columns, ~has_own_map)]
        if has_own_map.any():
            groups.append(columns.select_columns(has_own_map))
        self._learn_columns(groups)
        # The shared map is number 0, and the others follow. Each column gets a copy of its map.
        map_of_column = has_own_map.cumsum(dim=0) * has_own_map
        self.store(**{name: maps[map_of_column] for name, maps in buffers(self).items()})

    def transform(self, logits: Tensor) -> Tensor:
        odds = self._log_odds(logits)
        odds = self._map_columns(odds).to(logits.dtype).masked_fill(odds.isnan(), math.nan)
        if self.multilabel or logits.shape[1] == 1:
            return odds
        if logits.shape[1] == 2:  # the one column is that of class 1
            return log_sigmoid(torch.cat([-odds, odds], dim=1))
        return log_sigmoid(odds).log_softmax(dim=1)

    def _column_count(self, n_classes: int) -> int:
        if n_classes == 2 and not self.multilabel:
            return 1
        return n_classes

    def _log_odds(self, logits: Tensor) -> Tensor:
        """Turn ``(M, K)`` logits into the ``(M, C)`` log-odds of the binary problems."""
        if self.multilabel or logits.shape[1] == 1:
            return logits
        if logits.shape[1] == 2:
            return logits[:, 1:] - logits[:, :1]
        return map_in_chunks(_odds_against_rest, logits)

    def _as_columns(self, data: Labelled) -> Columns:
        logits, labels, weights = data.flat()
        odds = self._log_odds(logits)
        if self.multilabel or odds.shape[1] == 1:
            outcomes = labels.reshape(odds.shape) == 1
        else:
            outcomes = labels[:, None] == torch.arange(odds.shape[1], device=odds.device)
        if weights is not None:
            weights = weights[:, None]
        columns = Columns(odds, outcomes, weights)
        if self.multilabel and data.ignore_index is not None:
            return columns.counting_only(labels != IGNORED)
        return columns

    def _has_own_map(self, columns: Columns) -> Tensor:
        """Mark the columns that have plenty of samples, or some and a bias that is beyond doubt."""
        positives = columns.total(columns.outcomes)
        negatives = columns.total(~columns.outcomes)
        of_rarer_kind = positives.minimum(negatives)
        has_plenty = of_rarer_kind >= self._positives_for_own_map
        if has_plenty.all() or (of_rarer_kind < _FEWEST_POSITIVES).all():
            return has_plenty  # no bias could change the result
        expected = columns.total(columns.odds.sigmoid())
        standard_error = positives.maximum(expected).sqrt()
        is_biased = (positives - expected).abs() > _CLEAR_BIAS * standard_error
        needed = torch.where(is_biased, _FEWEST_POSITIVES, self._positives_for_own_map)
        return of_rarer_kind >= needed

    def _for_shared_map(self, columns: Columns, is_sharing: Tensor) -> Columns:
        """Give the one column from which the shared map learns.

        It pools the columns that ``is_sharing`` marks, or all if those have too few positives.
        """
        positives = columns.total(columns.outcomes)
        too_few = positives[is_sharing].sum() < self._positives_for_own_map
        index = (is_sharing | too_few).nonzero()[:, 0]
        # Columns are skipped only as far as both enough values and enough positives are left.
        stride = min(
            len(columns.odds) * len(index) // _POOLED_VALUES,
            int(positives[index].sum()) // _POOLED_POSITIVES,
        )
        return columns.select_columns(index[:: max(1, stride)]).pooled()


class StepFit(OneAgainstRest):
    """A map made of steps, which can jump between two close scores.

    Where many samples tie on one score, a step may end right there, and another batch size could
    round that score across the edge. So the fit keeps the tied scores, and a prediction replaces
    each score that is within rounding of a tied score by that score.
    """

    #: ``(C, W)``: each column's tied scores, padded with inf up to W. Stored only if there are any.
    tied_scores: Tensor
    #: ``(C, 1)``: the tolerance within which a new score counts as a tied one.
    tie_room: Tensor

    def _tallies(self, groups: list[Columns]) -> Iterator[Tally]:
        """Yield each column's tally with its ties merged, and then store the tied scores.

        They are stored only once the generator is exhausted, so the caller must run it to its end.
        """
        tolerances = torch.cat(
            [logit_tolerance(sigmoid_logit_size(group.odds.T)) for group in groups]
        )
        tallies = (column for group in groups for column in group.tallies())
        all_tied = []
        for column, tolerance in zip(tallies, tolerances[:, 0].tolist(), strict=True):
            merged, tied = merge_ties(column, tolerance)
            all_tied.append(np.r_[tied, math.inf])
            yield merged
        if any(len(tied) > 1 for tied in all_tied):  # more than the closing inf
            tied_scores = padded_rows(all_tied, tolerances.device)
            self.store(tied_scores=tied_scores, tie_room=2 * tolerances)

    def _snapped_to_ties(self, odds: Tensor) -> Tensor:
        """Give ``(M, C)`` log-odds in float64, with those near a tied score put back on it."""
        odds = odds.double()
        if not hasattr(self, "tied_scores"):
            return odds
        tied = self.tied_scores.to(odds.device)
        tolerance = self.tie_room.to(odds.device)
        by_column = odds.T
        nearest = tied.gather(
            1, search_sorted(tied, by_column - tolerance).clamp(max=tied.shape[1] - 1)
        )
        return torch.where((nearest - by_column).abs() <= tolerance, nearest, by_column).T


def padded_rows(rows: list[Floats], device: torch.device) -> Tensor:
    """Stack arrays of different lengths into a matrix, each continued with its last value."""
    width = max(2, *map(len, rows))
    table = np.stack([np.pad(row, (0, width - len(row)), mode="edge") for row in rows])
    return torch.from_numpy(table).to(device)


def _odds_against_rest(logits: Tensor) -> Tensor:
    """Give each of ``(M, K)`` logits less the logsumexp of the others.

    The top class is kept out of the sum, so that the result is accurate even where that class takes
    nearly all the probability. All sums are in units of the top class's odds.
    """
    top, top_class = logits.max(dim=1, keepdim=True)
    is_top = torch.arange(logits.shape[1], device=logits.device) == top_class
    gaps = logits - top
    below_top = gaps.masked_fill(is_top, -math.inf)
    second = below_top.amax(dim=1, keepdim=True).clamp(min=_VERY_LOW)
    log_sum_below_top = (below_top - second).exp().sum(dim=1, keepdim=True).log() + second
    # For any other class, the rest is the top class's 1 and that sum without the class itself.
    log_rest = (log_sum_below_top.exp() - below_top.exp()).clamp(min=0).log1p()
    return torch.where(is_top, -log_sum_below_top, gaps - log_rest)


def _within_finite_range(scores: Floats) -> Floats:
    """Move infinite scores to just past the finite ones."""
    is_finite = np.isfinite(scores)
    if is_finite.all():
        return np.ascontiguousarray(scores)
    finite = scores[is_finite].astype(np.float64)
    return np.clip(scores.astype(np.float64), finite.min(initial=0) - 1, finite.max(initial=0) + 1)
