"""From a class score's formula to its sets, and faster routes to the same for built-in scores.

All take ``(M, K)`` logits and ``(M, 1)`` draws. A class's *entry* is the lowest threshold that puts
it in the set: its score, less the room for ties.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from .._inputs.logits import MASK_GAP
from .._math import ties
from .._math.arrays import LOG2_E, for_reducing, not_below, search_sorted, sort_rows
from .._math.draws import draw_from_gap
from .._torch.tensors import is_readable, is_tracing

Formula = Callable[[Tensor, Tensor], Tensor]

_FLOAT32_FLOOR = -120.0  # exp2 of less is subnormal, and slow
FLOAT32_TRUSTED = 1e-22  # sums above this do not feel that floor


def unless_masked(scores: Tensor, logits: Tensor, top: Tensor | None = None) -> Tensor:
    """Infinite scores for impossible classes, which ranks would not tell from unlikely ones."""
    top = logits.amax(dim=1, keepdim=True) if top is None else top
    return scores.masked_fill(logits < top - MASK_GAP, math.inf)


def undefined_rows(logits: Tensor) -> Tensor:
    """``(M, 1)``: rows without a softmax, which get the full set."""
    undefined = ~logits.amax(dim=1, keepdim=True).isfinite()
    if is_tracing():  # other runtimes' maxima may skip NaN
        undefined = undefined | logits.isnan().any(dim=1, keepdim=True)
    return undefined


def row_size(logits: Tensor) -> Tensor:
    """``(M, 1)``: the size of each row's logits, which the room for ties follows."""
    top, bottom = logits.amax(dim=1, keepdim=True), logits.amin(dim=1, keepdim=True)
    return ties.logit_size(top, bottom).double()


def _among_ties(by_rank: Tensor, ascending: Tensor, logits: Tensor, size: Tensor) -> Tensor:
    """For each class, the value of the first-ranked class that ties with it, rounding aside."""
    reach = logits.double() + ties.gap_error(size)
    places = search_sorted(ascending.double(), reach, right=True)
    return by_rank.gather(1, (places - 1).clamp(min=0))


class Kernel:
    """Works from the formula itself, and so serves any score."""

    #: Whether every row without a softmax scores NaN, which saves a pass to look for them.
    shows_undefined = False

    def __init__(self, formula: Formula, randomized: bool, include_last: bool = False) -> None:
        self.formula, self.randomized, self.include_last = formula, randomized, include_last

    def chunks_at_once(self, classes: int) -> int:
        """2 where it works in float32, and so takes half the cache."""
        return 1

    def true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        """The float64 scores of the ``(M, 1)`` labels, with a column for each one of ``u``."""
        scores = [self.formula(logits, draws).gather(1, labels) for draws in u.split(1, dim=1)]
        return torch.cat(scores, dim=1).double()

    def entries(self, logits: Tensor, u: Tensor) -> Tensor:
        """``(M, K)`` entries."""
        size, scores = row_size(logits), self.formula(logits, u).double()
        tolerance = ties.score_tolerance(size, self.randomized)
        # The score's unit is unknown, so see what logits that are off by their room do to it.
        turns = torch.arange(logits.shape[1], device=logits.device) * 2.4
        nudge = (turns.cos() * ties.logit_tolerance(size)).to(logits.dtype)
        lowest = scores
        for nudged in (logits + nudge, logits - nudge):
            other = self.formula(nudged, u).double()
            lowest = torch.where(other < lowest, other, lowest)
        entries = ties.with_tolerance(lowest, tolerance)
        if not self.include_last:
            return entries
        ordered = scores.sort(dim=1).values
        lower = search_sorted(ordered, scores)
        before = -ties.with_tolerance(-ordered.gather(1, (lower - 1).clamp(min=0)), tolerance)
        return unless_masked(torch.minimum(entries, before), logits).masked_fill(
            lower == 0, -math.inf
        )

    def region(self, logits: Tensor, u: Tensor, threshold: Tensor) -> Tensor:
        """``(M, K)`` sets, for a threshold of ``(M, 1)`` or ``(M, K)``."""
        return (self.entries(logits, u) <= threshold) | undefined_rows(logits)

    def one_row(self, row: NDArray[Any], u: float | None, threshold: float) -> Tensor | None:
        """The set of a ``(1, K)`` row on the CPU, if there is a way without torch's slow calls."""
        return None

    def small_batch(self, logits: Tensor, threshold: float) -> Tensor | None:
        """The sets of rows on the CPU, if there is a way that needs no draws and no chunks."""
        return None


def float32_odds(gaps: Tensor) -> Tensor:
    """exp of the gaps, in place; what float32 cannot resolve is raised to a floor."""
    return gaps.mul_(LOG2_E).clamp_(min=_FLOAT32_FLOOR).exp2_()


def log_softmax(logits: Tensor) -> Tensor:
    """Float64 log p, with full relative precision even where p rounds to 1."""
    logits = for_reducing(logits)
    top = logits.amax(dim=1, keepdim=True)
    return (logits - top) - _top_score(logits, top)


def _top_score(logits: Tensor, top: Tensor) -> Tensor:
    """``(M, 1)``: −log p of the top class."""
    if logits.dtype == torch.float32 and is_readable(logits):
        rest = _mass_beside_top(float32_odds(logits - top)).double()
        tiny = rest[:, 0] < FLOAT32_TRUSTED
        if tiny.any():
            rest[tiny] = _mass_beside_top((logits[tiny] - top[tiny]).double().exp_())
        return rest.log1p_()
    rest = _mass_beside_top((logits - top).double().exp())
    return torch.where(rest < 1e-9, rest, rest.log1p())  # ONNX computes log1p as log(1 + x)


def _mass_beside_top(odds: Tensor) -> Tensor:
    # The top class has odds of exactly 1, which would swallow the others in a plain sum.
    total = odds.sum(dim=1, keepdim=True)
    below = (odds - odds.floor() if is_tracing() else odds.frac_()).sum(dim=1, keepdim=True)
    return total.sub_(below).round_().sub_(1).add_(below)


class LACKernel(Kernel):
    """Compares the logits with one bound for each row, in their own precision."""

    shows_undefined = True

    def chunks_at_once(self, classes: int) -> int:
        return 2

    def true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        laid_out = for_reducing(logits)
        top = laid_out.amax(dim=1, keepdim=True)
        return _top_score(laid_out, top) - (logits.gather(1, labels) - top)

    def entries(self, logits: Tensor, u: Tensor) -> Tensor:
        return ties.with_tolerance(
            -log_softmax(logits), ties.score_tolerance(row_size(logits), False)
        )

    def region(self, logits: Tensor, u: Tensor, threshold: Tensor) -> Tensor:
        logits = for_reducing(logits)
        top = logits.amax(dim=1, keepdim=True)
        size = ties.logit_size(top, logits.amin(dim=1, keepdim=True)).double()
        highest = ties.highest_with_tolerance(threshold, ties.score_tolerance(size, False))
        lowest = _top_score(logits, top) - highest
        # A tiny positive bound must not round to 0, which would let the top class in.
        lowest = lowest.masked_fill(lowest > 0, 1).to(logits.dtype)
        return not_below(logits - top, lowest)  # a NaN row has a NaN bound, and so the full set


def lowest_draws(top: Tensor, second: Tensor) -> Tensor:
    """The draws of outputs with these two largest logits, less the room for rounding."""
    draws, room = draw_from_gap(top.double(), second.double())
    return torch.clamp(draws - room, min=0)


class RankedKernel(Kernel):
    """For a score that never falls as probability falls: a set is all above one cut-off.

    Nor does it fall as the draw rises. For a ``u`` of None, it takes the outputs' own draws.
    """

    @abstractmethod
    def _sorted_entries(self, ascending: Tensor, u: Tensor, tolerance: Tensor) -> Tensor:
        """Entries of sorted logits. Among ties only the last, ranked first, is used."""

    def _sorted(self, logits: Tensor, u: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        ascending = for_reducing(sort_rows(logits))
        size = ties.logit_size(ascending[:, -1:], ascending[:, :1]).double()
        tolerance = ties.score_tolerance(size, self.randomized)
        u = lowest_draws(ascending[:, -1:], ascending[:, -2:-1]) if u is None else u
        return ascending, self._sorted_entries(ascending, u, tolerance), size

    def entries(self, logits: Tensor, u: Tensor | None) -> Tensor:
        ascending, entries, size = self._sorted(logits, u)
        return unless_masked(_among_ties(entries, ascending, logits, size), logits)

    def region(self, logits: Tensor, u: Tensor | None, threshold: Tensor) -> Tensor:
        if threshold.shape[1] > 1:
            return (self.entries(logits, u) <= threshold) | undefined_rows(logits)
        ascending, entries, size = self._sorted(logits, u)
        cutoff = self._cutoff(ascending, entries, size, threshold)[0]
        # NaN sorts last, except in other runtimes.
        undefined = undefined_rows(ascending[:, -1:] if is_readable(logits) else logits)
        return not_below(logits, cutoff.masked_fill(undefined, -math.inf))

    @staticmethod
    def _cutoff(
        ascending: Tensor, entries: Tensor, size: Tensor, threshold: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The lowest logit in each set, and how many of the sorted classes lie below it."""
        left_out, classes = (entries > threshold).sum(dim=1, keepdim=True), ascending.shape[1]
        cutoff = ascending.gather(1, left_out.clamp(max=classes - 1)) - ties.gap_error(size)
        possible = (ascending[:, -1:] - MASK_GAP).masked_fill(threshold == math.inf, -math.inf)
        return cutoff.to(ascending.dtype).maximum(possible).masked_fill(
            left_out == classes, math.inf
        ), left_out


def _odds(logits: Tensor, top: Tensor) -> Tensor:
    """p / p_max in float64, which resolves classes down to 700 below the top logit."""
    gaps = logits.to(torch.float64, copy=True).sub_(top)
    return gaps.mul_(LOG2_E).exp2_() if is_readable(gaps) else gaps.exp_()


def _label_rank(logits: Tensor, labels: Tensor) -> Tensor:
    no_likelier = not_below(logits.gather(1, labels), logits).sum(dim=1, keepdim=True)
    return (logits.shape[1] + 1 - no_likelier).double()


def _sorted_ranks(ascending: Tensor) -> Tensor:
    return torch.arange(ascending.shape[1], 0, -1, dtype=torch.float64, device=ascending.device)


class RankCost(NamedTuple):
    """What RAPS adds: ``penalty`` for each rank past the ``free`` ones."""

    penalty: float
    free: int

    def of(self, rank: Tensor) -> Tensor:
        """penalty · max(0, rank − free)."""
        # A tensor, since ONNX would round a Python factor to float32 and so break ties.
        return rank.new_full((1,), self.penalty) * (rank - self.free).clamp(min=0)


class APSKernel(RankedKernel):
    """Scores a label without a sort."""

    shows_undefined = True

    def __init__(
        self, formula: Formula, randomized: bool, include_last: bool, cost: RankCost | None = None
    ) -> None:
        super().__init__(formula, randomized, include_last)
        self.cost = cost

    def true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        logits = for_reducing(logits)
        top, own_logit = logits.amax(dim=1, keepdim=True), logits.gather(1, labels)
        odds = _odds(logits, top)
        own, total = odds.gather(1, labels), odds.sum(dim=1, keepdim=True)
        odds.scatter_(1, labels, 0).mul_(not_below(own_logit, logits))
        scores = -(odds.sum(dim=1, keepdim=True) + (1 - u) * own) / total
        scores = scores if self.cost is None else scores + self.cost.of(_label_rank(logits, labels))
        return unless_masked(scores, own_logit, top)

    def _sorted_entries(
        self, ascending: Tensor, u: Tensor, tolerance: Tensor, beneath: Tensor | None = None
    ) -> Tensor:
        """``beneath`` is the odds of less likely classes that ``ascending`` leaves out."""
        odds = _odds(ascending, ascending[:, -1:])
        through, ranks = odds.cumsum(dim=1), _sorted_ranks(ascending)
        left = odds.mul_(1 - u)
        if beneath is not None:
            through += beneath
            left[:, :1] += beneath
        left[:, 1:] += through[:, :-1]
        entries = left.mul_(-(1 + tolerance) / through[:, -1:])
        if self.cost is not None:
            entries += self.cost.of(ranks)
        if self.include_last:  # in while the class before it is short of the threshold
            before = through * (-(1 - tolerance) / through[:, -1:])
            before = before if self.cost is None else before + self.cost.of(ranks - 1)
            entries = torch.minimum(entries, before)
            entries[:, -1] = -math.inf
        return entries


class SAPSKernel(RankedKernel):
    """``by_rank(logits, ranks, u)`` is the formula, for ranks that are known."""

    def __init__(self, formula: Formula, by_rank: Callable[..., Tensor]) -> None:
        super().__init__(formula, randomized=True)
        self.by_rank = by_rank

    def true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        scores = self.by_rank(logits, _label_rank(logits, labels), u)
        return unless_masked(scores, logits.gather(1, labels), logits.amax(dim=1, keepdim=True))

    def _sorted_entries(self, ascending: Tensor, u: Tensor, tolerance: Tensor) -> Tensor:
        return ties.with_tolerance(self.by_rank(ascending, _sorted_ranks(ascending), u), tolerance)
