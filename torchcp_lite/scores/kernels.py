"""Kernels, which turn a class score's formula into the scores of labels and into sets.

:class:`Kernel` works from the formula alone. Its subclasses are faster routes to the same results
for the built-in scores, on any device and under a compiler. ``cpu_kernels`` adds more short cuts.

All take ``(M, K)`` logits and ``(M, 1)`` draws ``u``, with a row for each sample or pixel. They use
these words:

- A class's *entry* is the lowest threshold that puts it in the set: its score, less the tolerance
  for ties.
- Its *gap* is its logit less the top one, and its *odds* are exp(gap), which is p / p_max.
- It is *masked* if its gap is so wide that the class is meant to be impossible.
- Its *rank* is 1 + the number of likelier classes.
- A sample's *size* is how large its logits are. The tolerance for ties grows with it; see
  ``_math/ties.py``.
- A sample is *undefined* if it has no softmax, because of NaN or an infinite top logit. It gets the
  full set.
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
from .._math.arrays import LOG2_E, in_column_order, not_below, search_sorted, sort_rows
from .._math.draws import draw_from_gap
from .._torch.tensors import is_readable, is_tracing

#: A score's ``all_scores``: from logits and draws to the ``(M, K)`` scores of every class.
Formula = Callable[[Tensor, Tensor], Tensor]

_FLOAT32_FLOOR = -120.0  # the least exponent for float32 odds; soon below it, exp2 turns slow
FLOAT32_TRUSTED = 1e-22  # a sum of float32 odds above this is not distorted by that floor
_GOLDEN_ANGLE = 2.4  # the cosines of its multiples spread over [-1, 1] without a pattern


class Kernel:
    """Works from the formula itself, and so serves any score."""

    #: Whether every undefined sample scores NaN, which saves a pass to look for them.
    shows_undefined = False

    def __init__(self, formula: Formula, randomized: bool, include_last: bool = False) -> None:
        self.formula = formula
        self.randomized = randomized
        self.include_last = include_last

    def chunks_at_once(self, n_classes: int) -> int:
        """Give how many chunks fit in the cache: 2 for a kernel that works in float32."""
        return 1

    def true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        """Give the float64 scores of the ``(M, 1)`` labels.

        Here ``u`` may have several columns, and the result has a column of scores for each.
        """
        scores = [self.formula(logits, draws).gather(1, labels) for draws in u.split(1, dim=1)]
        return torch.cat(scores, dim=1).double()

    def entries(self, logits: Tensor, u: Tensor) -> Tensor:
        """Give the ``(M, K)`` entries."""
        size = logit_sizes(logits)
        scores = self.formula(logits, u).double()
        tolerance = ties.score_tolerance(size, self.randomized)
        entries = ties.lowered_by_tolerance(
            self._lowest_if_rounded(logits, u, scores, size), tolerance
        )
        if not self.include_last:
            return entries
        # A class is also in once the threshold passes the next lower score. The best is always in.
        ascending = scores.sort(dim=1).values
        n_lower = search_sorted(ascending, scores)
        next_lower = ascending.gather(1, (n_lower - 1).clamp(min=0))
        # This raises it by the tolerance, so that a threshold that only ties with it adds no class.
        next_lower = -ties.lowered_by_tolerance(-next_lower, tolerance)
        entries = infinite_if_masked(torch.minimum(entries, next_lower), logits)
        return entries.masked_fill(n_lower == 0, -math.inf)

    def _lowest_if_rounded(self, logits: Tensor, u: Tensor, scores: Tensor, size: Tensor) -> Tensor:
        """Give the lowest score of each class when the logits are off by their tolerance.

        The score's unit is unknown, so the only way to tell is to nudge the logits and try.
        """
        angles = torch.arange(logits.shape[1], device=logits.device) * _GOLDEN_ANGLE
        nudge = (angles.cos() * ties.logit_tolerance(size)).to(logits.dtype)
        lowest = scores
        for nudged in (logits + nudge, logits - nudge):
            nudged_scores = self.formula(nudged, u).double()
            lowest = torch.where(nudged_scores < lowest, nudged_scores, lowest)
        return lowest

    def region(self, logits: Tensor, u: Tensor, threshold: Tensor) -> Tensor:
        """Give the ``(M, K)`` sets, for a threshold of ``(M, 1)`` or ``(M, K)``."""
        return (self.entries(logits, u) <= threshold) | undefined_samples(logits)

    def one_sample(self, row: NDArray[Any], u: float | None, threshold: float) -> Tensor | None:
        """Give the set of one sample's ``(1, K)`` logits by NumPy, or None to use the full path.

        For a ``u`` of None, the draw follows from the logits.
        """
        return None

    def small_batch(self, logits: Tensor, threshold: float) -> Tensor | None:
        """Give the sets of CPU logits without draws or chunks, or None to use the full path."""
        return None


class LACKernel(Kernel):
    """Serves LAC: turns the threshold into a lowest gap, and compares in the logits' dtype.

    A class's score, −log p, is that of the top class less the class's gap.
    """

    shows_undefined = True

    def chunks_at_once(self, n_classes: int) -> int:
        return 2

    def true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        laid_out = in_column_order(logits)
        top = laid_out.amax(dim=1, keepdim=True)
        return _top_score(laid_out, top) - (logits.gather(1, labels) - top)

    def entries(self, logits: Tensor, u: Tensor) -> Tensor:
        scores = -log_softmax(logits)
        return ties.lowered_by_tolerance(scores, ties.score_tolerance(logit_sizes(logits), False))

    def region(self, logits: Tensor, u: Tensor, threshold: Tensor) -> Tensor:
        logits = in_column_order(logits)
        top = logits.amax(dim=1, keepdim=True)
        size = ties.logit_size(top, logits.amin(dim=1, keepdim=True)).double()
        highest_score = ties.highest_with_tolerance(threshold, ties.score_tolerance(size, False))
        lowest_gap = _top_score(logits, top) - highest_score
        # A tiny positive bound must not round to 0, which would let the top class in.
        lowest_gap = lowest_gap.masked_fill(lowest_gap > 0, 1).to(logits.dtype)
        # An undefined sample has a bound of NaN, and so the full set.
        return not_below(logits - top, lowest_gap)


class RankedKernel(Kernel):
    """Serves a score by which a less likely class never scores lower.

    A set then holds all the classes whose logit reaches some *cut-off*. The score must also never
    fall as the draw rises, so that the lowest draw gives the largest set. For a ``u`` of None, the
    kernel takes :func:`lowest_draws`.
    """

    @abstractmethod
    def _sorted_entries(self, ascending: Tensor, u: Tensor, tolerance: Tensor) -> Tensor:
        """Give the entries of logits that are sorted in ascending order.

        Of tied classes only the last one's entry is used, since that class has the best rank.
        """

    def entries(self, logits: Tensor, u: Tensor | None) -> Tensor:
        ascending, sorted_entries, size = self._sort_and_score(logits, u)
        return infinite_if_masked(_in_class_order(sorted_entries, ascending, logits, size), logits)

    def region(self, logits: Tensor, u: Tensor | None, threshold: Tensor) -> Tensor:
        if threshold.shape[1] > 1:  # with a threshold for each class there is no one cut-off
            return (self.entries(logits, u) <= threshold) | undefined_samples(logits)
        ascending, sorted_entries, size = self._sort_and_score(logits, u)
        cutoff, _ = self._cutoff(ascending, sorted_entries, size, threshold)
        # On the CPU, NumPy has sorted NaN last, so the last column is enough. Other sorts may not.
        if is_readable(logits):
            undefined = undefined_samples(ascending[:, -1:])
        else:
            undefined = undefined_samples(logits)
        return not_below(logits, cutoff.masked_fill(undefined, -math.inf))

    def _sort_and_score(self, logits: Tensor, u: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Give the logits in ascending order, their entries in that order, and their size."""
        ascending = in_column_order(sort_rows(logits))
        top = ascending[:, -1:]
        size = ties.logit_size(top, ascending[:, :1]).double()
        tolerance = ties.score_tolerance(size, self.randomized)
        if u is None:
            u = lowest_draws(top, ascending[:, -2:-1])
        return ascending, self._sorted_entries(ascending, u, tolerance), size

    @staticmethod
    def _cutoff(
        ascending: Tensor, sorted_entries: Tensor, size: Tensor, threshold: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Give the lowest logit in each set, and how many of the sorted classes it leaves out."""
        n_classes = ascending.shape[1]
        n_left_out = (sorted_entries > threshold).sum(dim=1, keepdim=True)
        cutoff = ascending.gather(1, n_left_out.clamp(max=n_classes - 1)) - ties.gap_error(size)
        # Only an infinite threshold lets masked classes in.
        mask_level = (ascending[:, -1:] - MASK_GAP).masked_fill(threshold == math.inf, -math.inf)
        cutoff = cutoff.to(ascending.dtype).maximum(mask_level)
        return cutoff.masked_fill(n_left_out == n_classes, math.inf), n_left_out


class RankCost(NamedTuple):
    """What RAPS adds to a score: ``penalty`` for each rank past the ``free`` ones."""

    penalty: float
    free: int

    def of(self, rank: Tensor) -> Tensor:
        """Give penalty · max(0, rank − free)."""
        # A tensor, since ONNX would round a Python factor to float32 and so break ties.
        return rank.new_full((1,), self.penalty) * (rank - self.free).clamp(min=0)


class APSKernel(RankedKernel):
    """Serves APS, and with a ``cost`` RAPS. It scores a label without a sort."""

    shows_undefined = True

    def __init__(
        self, formula: Formula, randomized: bool, include_last: bool, cost: RankCost | None = None
    ) -> None:
        super().__init__(formula, randomized, include_last)
        self.cost = cost

    def true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        logits = in_column_order(logits)
        top = logits.amax(dim=1, keepdim=True)
        label_logit = logits.gather(1, labels)
        odds = _float64_odds(logits, top)
        label_odds = odds.gather(1, labels)
        total = odds.sum(dim=1, keepdim=True)
        # Keep only the odds of the other classes that are no likelier than the label.
        odds.scatter_(1, labels, 0).mul_(not_below(label_logit, logits))
        scores = -(odds.sum(dim=1, keepdim=True) + (1 - u) * label_odds) / total
        if self.cost is not None:
            scores = scores + self.cost.of(_label_rank(logits, labels))
        return infinite_if_masked(scores, label_logit, top)

    def _sorted_entries(
        self, ascending: Tensor, u: Tensor, tolerance: Tensor, omitted_odds: Tensor | None = None
    ) -> Tensor:
        """Give the entries of sorted logits, which may be only the likeliest of each sample.

        Then ``omitted_odds`` is the ``(M, 1)`` total of the classes that are not among them.
        """
        odds = _float64_odds(ascending, ascending[:, -1:])
        cumulative = odds.cumsum(dim=1)
        ranks = _sorted_ranks(ascending)
        # A set that ends at a class leaves out a share 1 − u of it, and all the less likely ones.
        left_out = odds.mul_(1 - u)
        if omitted_odds is not None:
            cumulative += omitted_odds
            left_out[:, :1] += omitted_odds
        left_out[:, 1:] += cumulative[:, :-1]
        total = cumulative[:, -1:]
        # The score is minus the probability left out, so the factor 1 + tolerance lowers it.
        entries = left_out.mul_(-(1 + tolerance) / total)
        if self.cost is not None:
            entries += self.cost.of(ranks)
        if not self.include_last:
            return entries
        # A class is also in once the threshold passes the score of the next likelier one.
        of_next_likelier = cumulative * (-(1 - tolerance) / total)
        if self.cost is not None:
            of_next_likelier = of_next_likelier + self.cost.of(ranks - 1)
        entries = torch.minimum(entries, of_next_likelier)
        entries[:, -1] = -math.inf  # the top class is always in
        return entries


class SAPSKernel(RankedKernel):
    """Serves SAPS, whose formula for known ranks is ``score_of_rank(logits, ranks, u)``."""

    def __init__(self, formula: Formula, score_of_rank: Callable[..., Tensor]) -> None:
        super().__init__(formula, randomized=True)
        self.score_of_rank = score_of_rank

    def true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        scores = self.score_of_rank(logits, _label_rank(logits, labels), u)
        label_logit = logits.gather(1, labels)
        return infinite_if_masked(scores, label_logit, logits.amax(dim=1, keepdim=True))

    def _sorted_entries(self, ascending: Tensor, u: Tensor, tolerance: Tensor) -> Tensor:
        scores = self.score_of_rank(ascending, _sorted_ranks(ascending), u)
        return ties.lowered_by_tolerance(scores, tolerance)


def logit_sizes(logits: Tensor) -> Tensor:
    """Give the ``(M, 1)`` size of each sample's logits, which the tolerance for ties follows."""
    top = logits.amax(dim=1, keepdim=True)
    bottom = logits.amin(dim=1, keepdim=True)
    return ties.logit_size(top, bottom).double()


def infinite_if_masked(scores: Tensor, logits: Tensor, top: Tensor | None = None) -> Tensor:
    """Give masked classes an infinite score, since ranks would not tell them from unlikely ones.

    If ``logits`` are not those of all the classes, pass the ``top`` logit of each sample.
    """
    if top is None:
        top = logits.amax(dim=1, keepdim=True)
    return scores.masked_fill(logits < top - MASK_GAP, math.inf)


def undefined_samples(logits: Tensor) -> Tensor:
    """Mark the samples that have no softmax, as ``(M, 1)``."""
    undefined = ~logits.amax(dim=1, keepdim=True).isfinite()
    if is_tracing():  # in an exported model, a maximum may skip NaN
        undefined = undefined | logits.isnan().any(dim=1, keepdim=True)
    return undefined


def log_softmax(logits: Tensor) -> Tensor:
    """Give log p in float64, with full relative precision even where p rounds to 1."""
    logits = in_column_order(logits)
    top = logits.amax(dim=1, keepdim=True)
    return (logits - top) - _top_score(logits, top)


def _top_score(logits: Tensor, top: Tensor) -> Tensor:
    """Give −log p of the top class, as ``(M, 1)``. It is log(1 + the odds of the others)."""
    if logits.dtype == torch.float32 and is_readable(logits):
        others = _odds_beside_top(float32_odds(logits - top)).double()
        tiny = others[:, 0] < FLOAT32_TRUSTED
        if tiny.any():
            others[tiny] = _odds_beside_top((logits[tiny] - top[tiny]).double().exp_())
        return others.log1p_()
    others = _odds_beside_top((logits - top).double().exp())
    return torch.where(others < 1e-9, others, others.log1p())  # ONNX computes log1p as log(1 + x)


def _odds_beside_top(odds: Tensor) -> Tensor:
    """Sum the odds of all classes but one top class. It may overwrite ``odds``.

    A top class has odds of exactly 1, which would swallow the others in a plain sum. So the
    odds below 1 are summed alone. The plain total exceeds that sum by the number of classes that
    tie at the top, and all but one of those are added back.
    """
    total = odds.sum(dim=1, keepdim=True)
    if is_tracing():
        below_top = (odds - odds.floor()).sum(dim=1, keepdim=True)
    else:
        below_top = odds.frac_().sum(dim=1, keepdim=True)
    n_at_top = total.sub_(below_top).round_()
    return n_at_top.sub_(1).add_(below_top)


def float32_odds(gaps: Tensor) -> Tensor:
    """Turn gaps into odds, in place. What float32 cannot resolve is raised to a floor."""
    return gaps.mul_(LOG2_E).clamp_(min=_FLOAT32_FLOOR).exp2_()


def _float64_odds(logits: Tensor, top: Tensor) -> Tensor:
    """Give the odds in float64, which resolves classes down to 700 below the top logit."""
    gaps = logits.to(torch.float64, copy=True).sub_(top)
    if is_readable(gaps):
        return gaps.mul_(LOG2_E).exp2_()
    return gaps.exp_()


def lowest_draws(top: Tensor, second: Tensor) -> Tensor:
    """Give the draws of outputs with these two largest logits, less the tolerance for rounding."""
    draws, tolerance = draw_from_gap(top.double(), second.double())
    return torch.clamp(draws - tolerance, min=0)


def _in_class_order(
    sorted_entries: Tensor, ascending: Tensor, logits: Tensor, size: Tensor
) -> Tensor:
    """Give each class the entry of the best-ranked class that ties with it, rounding aside."""
    highest_tie = logits.double() + ties.gap_error(size)
    n_no_likelier = search_sorted(ascending.double(), highest_tie, right=True)
    return sorted_entries.gather(1, (n_no_likelier - 1).clamp(min=0))


def _label_rank(logits: Tensor, labels: Tensor) -> Tensor:
    """Give each label 1 + the number of likelier classes, as ``(M, 1)``."""
    n_no_likelier = not_below(logits.gather(1, labels), logits).sum(dim=1, keepdim=True)
    return (logits.shape[1] + 1 - n_no_likelier).double()


def _sorted_ranks(ascending: Tensor) -> Tensor:
    """Give the ranks K, ..., 2, 1 of logits in ascending order."""
    return torch.arange(ascending.shape[1], 0, -1, dtype=torch.float64, device=ascending.device)
