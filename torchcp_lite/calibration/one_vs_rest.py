"""Turning any task into binary problems, one for each column, and back."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._math.arrays import log_sigmoid, map_rows, search_sorted
from .._math.isotonic import Floats, Tally, merge_ties, tally
from .._math.ties import free_logit_size, logit_tolerance
from .._tasks.labelled import IGNORED, Labelled
from .._torch.private import buffers
from .base import Calibrator

_FEWEST_POSITIVES, _CLEAR_BIAS = 10, 4.0  # standard errors
_POOLED_VALUES, _POOLED_POSITIVES = 1 << 22, 2000  # enough for a shared map
#: Fewer samples than this get the textbook's answer, even where they have nothing to teach.
A_HANDFUL = 30
_VERY_LOW = -1e30  # stands in for -inf where runtimes would make NaN of it


class Columns(NamedTuple):
    """``(M, C)`` log-odds and bool outcomes; weights are ``(M, C)`` or ``(M, 1)``."""

    odds: Tensor
    outcomes: Tensor
    weights: Tensor | None

    def rows(self, index: slice) -> "Columns":
        """Some of the rows."""
        weights = None if self.weights is None else self.weights[index]
        return Columns(self.odds[index], self.outcomes[index], weights)

    def columns(self, index: Tensor) -> "Columns":
        """Some of the columns."""
        weights = None if self.weights is None else self.weights.expand_as(self.odds)[:, index]
        return Columns(self.odds[:, index], self.outcomes[:, index], weights)

    def pooled(self) -> "Columns":
        """All columns as one."""
        weights = None if self.weights is None else self.weights.expand_as(self.odds).reshape(-1, 1)
        return Columns(self.odds.reshape(-1, 1), self.outcomes.reshape(-1, 1), weights)

    def total(self, values: Tensor) -> Tensor:
        """The weighted sum of each column of ``values``."""
        return (values if self.weights is None else values * self.weights).sum(dim=0).double()

    def only(self, mask: Tensor) -> "Columns":
        """With a weight of zero outside ``mask``."""
        return self._replace(weights=mask if self.weights is None else self.weights * mask)

    def tallies(self) -> Iterator[Tally]:
        """Each column sorted and merged, with infinite log-odds put just past the finite ones."""
        odds, outcomes = self.odds.T.cpu().numpy(), self.outcomes.T.cpu().numpy()
        weights = None if self.weights is None else self.weights.expand_as(self.odds).T.cpu()
        for column, (scores, hits) in enumerate(zip(odds, outcomes, strict=True)):
            mass = None if weights is None else weights[column].double().numpy()
            if mass is not None:
                scores, hits, mass = scores[mass > 0], hits[mass > 0], mass[mass > 0]
            yield tally(_within_finite_range(scores), hits, mass)


def _within_finite_range(scores: Floats) -> Floats:
    finite = np.isfinite(scores)
    if finite.all():
        return np.ascontiguousarray(scores)
    inner = scores[finite].astype(np.float64)
    return np.clip(scores.astype(np.float64), inner.min(initial=0) - 1, inner.max(initial=0) + 1)


def padded_rows(rows: list[Floats], device: torch.device) -> Tensor:
    """Arrays of different lengths as one tensor, each continued with its last value."""
    width = max(2, *map(len, rows))
    table = np.stack([np.pad(row, (0, width - len(row)), mode="edge") for row in rows])
    return torch.from_numpy(table).to(device)


def odds_against_rest(logits: Tensor) -> Tensor:
    """z_k − logsumexp(the others), accurate also for a class that takes nearly all the mass."""
    top, where = logits.max(dim=1, keepdim=True)
    is_top = torch.arange(logits.shape[1], device=logits.device) == where
    gaps = logits - top
    others = gaps.masked_fill(is_top, -math.inf)
    second = others.amax(dim=1, keepdim=True).clamp(min=_VERY_LOW)
    rest = (others - second).exp().sum(dim=1, keepdim=True).log() + second
    without_own = (rest.exp() - others.exp()).clamp(min=0).log1p()
    return torch.where(is_top, -rest, gaps - without_own)


class OneAgainstRest(Calibrator):
    """A binary map for each label, or for each class against the rest and then renormalised.

    Those with few positives share one map, since maps of their own would mostly learn noise.
    """

    _unchanged_from: float = 0
    _smoothing_mistakes = 3
    _takes_any_scale = True
    #: How many positives, and negatives, earn a class a map of its own.
    _plenty = 50

    @abstractmethod
    def _learn_columns(self, parts: list[Columns]) -> None:
        """Fit one map for each column of each part, and store them along a first axis."""

    @abstractmethod
    def _map_columns(self, odds: Tensor) -> Tensor:
        """``(M, C)`` log-odds to calibrated log-odds."""

    def _column_count(self, classes: int) -> int:
        return 1 if classes == 2 and not self.multilabel else classes

    def _odds(self, logits: Tensor) -> Tensor:
        if self.multilabel or logits.shape[1] == 1:
            return logits
        if logits.shape[1] == 2:
            return logits[:, 1:] - logits[:, :1]
        return map_rows(odds_against_rest, logits)

    def learn(self, data: Labelled) -> None:
        logits, labels, weights = data.flat()
        odds = self._odds(logits)
        if self.multilabel or odds.shape[1] == 1:
            outcomes = labels.reshape(odds.shape) == 1
        else:
            outcomes = labels[:, None] == torch.arange(odds.shape[1], device=odds.device)
        columns = Columns(odds, outcomes, None if weights is None else weights[:, None])
        if self.multilabel and data.ignore_index is not None:
            columns = columns.only(labels != IGNORED)
        if odds.shape[1] == 1 or (own := self._has_own_map(columns)).all():
            return self._learn_columns([columns])
        self._learn_columns([self._pool(columns, ~own), *[columns.columns(own)] * bool(own.any())])
        places = own.cumsum(dim=0) * own
        return self.store(**{name: maps[places] for name, maps in buffers(self).items()})

    def _has_own_map(self, columns: Columns) -> Tensor:
        """Which columns have plenty of samples, or some and a bias that is beyond doubt."""
        positives, negatives = columns.total(columns.outcomes), columns.total(~columns.outcomes)
        fewer = positives.minimum(negatives)
        if (fewer >= self._plenty).all() or (fewer < _FEWEST_POSITIVES).all():
            return fewer >= self._plenty
        expected = columns.total(columns.odds.sigmoid())
        biased = (positives - expected).abs() > _CLEAR_BIAS * positives.maximum(expected).sqrt()
        return fewer >= torch.where(biased, _FEWEST_POSITIVES, self._plenty)

    def _pool(self, columns: Columns, sharing: Tensor) -> Columns:
        """What the shared map learns from: those who share it, or everyone if they are too few."""
        positives = columns.total(columns.outcomes)
        index = (sharing | (positives[sharing].sum() < self._plenty)).nonzero()[:, 0]
        step = min(
            len(columns.odds) * len(index) // _POOLED_VALUES,
            int(positives[index].sum()) // _POOLED_POSITIVES,
        )
        return columns.columns(index[:: max(1, step)]).pooled()

    def transform(self, logits: Tensor) -> Tensor:
        odds = self._odds(logits)
        odds = self._map_columns(odds).to(logits.dtype).masked_fill(odds.isnan(), math.nan)
        if self.multilabel or logits.shape[1] == 1:
            return odds
        if logits.shape[1] == 2:
            return log_sigmoid(torch.cat([-odds, odds], dim=1))
        return log_sigmoid(odds).log_softmax(dim=1)


class StepFit(OneAgainstRest):
    """A map that can jump between close scores, so a tied score must be known when rounded."""

    tied_scores: Tensor
    tie_room: Tensor

    def _tallies(self, parts: list[Columns]) -> Iterator[Tally]:
        """Each column's tally. Its tied scores are stored once all have been taken."""
        rooms, tied = (
            torch.cat([logit_tolerance(free_logit_size(part.odds.T)) for part in parts]),
            [],
        )
        tallies = (column for part in parts for column in part.tallies())
        for column, room in zip(tallies, rooms[:, 0].tolist(), strict=True):
            merged, scores = merge_ties(column, room)
            tied.append(np.r_[scores, math.inf])
            yield merged
        if any(len(scores) > 1 for scores in tied):
            self.store(tied_scores=padded_rows(tied, rooms.device), tie_room=2 * rooms)

    def _snapped(self, odds: Tensor) -> Tensor:
        """``(M, C)`` log-odds in float64, with those that round a tied score put back on it."""
        x = odds.double()
        if not hasattr(self, "tied_scores"):
            return x
        tied, room = self.tied_scores.to(x.device), self.tie_room.to(x.device)
        nearest = tied.gather(1, search_sorted(tied, x.T - room).clamp(max=tied.shape[1] - 1))
        return torch.where((nearest - x.T).abs() <= room, nearest, x.T).T
