"""Short cuts on the CPU, where values may steer the code and NumPy's calls cost less than torch's.

Each takes the usual case, and hands every sample of which it is *unsure* to the kernel that it
extends. ``kernels.py`` explains the words entry, gap, odds, rank, size and cut-off, and what each
method gives. ``is_readable`` is true of a CPU tensor outside compilation and export.
"""

import bisect
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._inputs.logits import MASK_GAP
from .._math import ties
from .._math.arrays import LOG2_E, in_column_order, not_below, sort_rows, top_two
from .._math.draws import draw_from_gap
from .._torch.tensors import is_readable, numpy_view
from .kernels import (
    FLOAT32_TRUSTED,
    APSKernel,
    LACKernel,
    float32_odds,
    infinite_if_masked,
    lowest_draws,
)

# Logits between these are *moderate*: exp and its sums neither overflow nor underflow in float32.
_LOWEST_MODERATE = -80.0
_HIGHEST_MODERATE = 70.0
_ALL_IN = 200.0  # a threshold above any LAC score of such logits, that is safe to use in float32
_SUM_ERROR = 4e-6  # well above the rounding of the log of a plain float32 sum
_ENDLESS_DEPTH = 1e30  # a cut-off further below the top may not fit in float32
# Below either of these, sorting all the classes costs no more than choosing some.
_MANY_CLASSES = 128
_MANY_VALUES = 1 << 14
_FEW_VALUES = 1 << 19  # up to this many logits, chunks gain nothing
_TINY_THRESHOLD = 1e-15  # nearer to 0, the classes that float32 cannot resolve may matter
_USUAL_MASS_LEFT_OUT = 0.004  # a guess for a positive threshold of RAPS, which does not tell it
_MOSTLY_CANCELLED = 0.2  # a sum below this share of one of its terms has lost precision
_FLOAT32_EXACT_COUNT = 1 << 24
_THREAD = threading.local()  # holds each thread's memory for _scratch


class CpuLACKernel(LACKernel):
    """Serves LAC: a class is in if its logit is at least logsumexp(logits) − threshold.

    A set's *depth* is how far that cut-off lies below the top logit. It is the threshold less the
    ``top_score``, which is −log p of the top class. A negative depth means an empty set.
    """

    def true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        if not is_readable(logits) or logits.dtype != torch.float32:
            return super().true_scores(logits, u, labels)
        laid_out = logits
        if logits.stride(0) != 1:  # else they are in column order already
            laid_out = in_column_order(logits)
        top = laid_out.amax(dim=1, keepdim=True)
        label_gap = logits.gather(1, labels) - top
        # The label's own odds stay out of the sum, so that they cannot swallow the others.
        others = float32_odds(laid_out - top).scatter_(1, labels, 0).sum(dim=1, keepdim=True)
        total_less_1 = float32_odds(label_gap.clone()).sub_(1).add_(others).numpy()
        top_score = np.log1p(total_less_1, out=total_less_1)
        scores = torch.from_numpy(top_score).double().sub_(label_gap)
        unsure = others[:, 0] < FLOAT32_TRUSTED
        return _redo_unsure(scores, unsure, super().true_scores, logits, u, labels)

    def region(self, logits: Tensor, u: Tensor, threshold: Tensor) -> Tensor:
        if is_readable(logits) and threshold.shape[1] == 1 and len(logits) > 0:
            # Moderate logits score between 0 and _ALL_IN, so clipping changes no set.
            thresholds = threshold.detach().numpy()[:, 0].clip(-1, _ALL_IN)
            sets, unsure = _moderate_lac_sets(logits, thresholds)
            if sets is not None:
                return _redo_unsure(sets, unsure, super().region, logits, u, threshold)
        return super().region(logits, u, threshold)

    def small_batch(self, logits: Tensor, threshold: float) -> Tensor | None:
        if threshold > _ALL_IN or logits.numel() > _FEW_VALUES:
            return None
        sets, unsure = _moderate_lac_sets(logits, threshold)
        if unsure is not None and unsure.any():
            return None
        return sets

    def one_sample(self, row: NDArray[Any], u: float | None, threshold: float) -> Tensor | None:
        top_class = row.argmax()
        top = row.item(top_class)
        bottom = row.item(row.argmin())  # faster than min
        if bottom > _LOWEST_MODERATE and top < _HIGHEST_MODERATE:
            odds = np.exp(row)  # their scale does not matter
        elif math.isfinite(top):
            odds = _odds_in_float64(row, top)
        else:
            return None
        top_odds = odds.item(top_class)
        odds[0, top_class] = 0  # it would swallow the others
        top_score = math.log1p(odds.dot(_ones(row.size)).item() / top_odds)
        depth = ties.highest_for_one_sample(threshold, top, bottom) - top_score
        if depth < 0:
            return torch.from_numpy(np.zeros(row.shape, bool))
        if depth < _ENDLESS_DEPTH:
            return torch.from_numpy(row >= top - depth)
        return None


class CpuAPSKernel(APSKernel):
    """Serves APS and RAPS: sums in float32, and sorts only the classes that may be in a set."""

    def chunks_at_once(self, n_classes: int) -> int:
        if n_classes < _MANY_CLASSES:
            return 1
        return 2

    def true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        if not is_readable(logits) or logits.dtype != torch.float32:
            return super().true_scores(logits, u, labels)
        laid_out = in_column_order(logits)
        label_logit = logits.gather(1, labels)
        top = laid_out.amax(dim=1, keepdim=True)
        odds = float32_odds(laid_out - top)
        label_odds = (label_logit.double() - top).exp_()
        total = odds.scatter_(1, labels, 0).sum(dim=1, keepdim=True) + label_odds
        no_likelier = torch.le(laid_out, label_logit, out=torch.empty_like(laid_out))
        odds_after_label = odds.mul_(no_likelier).sum(dim=1, keepdim=True)
        mass_left_out = (odds_after_label + (1 - u) * label_odds) / total
        scores = -mass_left_out

        # The floor under float32 odds distorts a tiny sum, unless no class comes after the label.
        n_no_likelier = _count_ones(no_likelier)
        unsure = (odds_after_label < FLOAT32_TRUSTED) & (n_no_likelier > 1)
        if self.cost is not None:
            scores = scores + self.cost.of(logits.shape[1] + 1 - n_no_likelier)
            # Where the cost all but cancels the mass, what remains is mostly rounding.
            unsure |= (scores.abs() < _MOSTLY_CANCELLED * mass_left_out).any(dim=1, keepdim=True)
        scores = infinite_if_masked(scores, label_logit, top)
        return _redo_unsure(scores, unsure[:, 0], super().true_scores, logits, u, labels)

    def region(self, logits: Tensor, u: Tensor | None, threshold: Tensor) -> Tensor:
        """Find each sample's cut-off by sorting only its likely classes.

        A sample whose set may reach beyond those classes is unsure, and is redone with a full sort.
        """
        n_classes = logits.shape[1]
        is_worth_choosing = (
            is_readable(logits)
            and n_classes >= _MANY_CLASSES
            and logits.numel() >= _MANY_VALUES
            and threshold.shape[1] == 1
        )
        if not is_worth_choosing:
            return super().region(logits, u, threshold)
        top = logits.amax(dim=1, keepdim=True)
        bottom = logits.amin(dim=1, keepdim=True)
        odds = float32_odds(logits - top)
        unlikely = _unlikely_classes(odds, threshold)
        n_likely = n_classes - _count_ones(unlikely).long()
        # With one more column, every sample gets some -inf padding, to stand for unlikely classes.
        width = int(n_likely.max()) + 1
        if width > n_classes // 3:  # too many are likely for the shorter sort to pay
            return super().region(logits, u, threshold)

        ascending = sort_rows(_likely_logits(logits, unlikely, n_likely, width))
        size = ties.logit_size(top, bottom).double()
        tolerance = ties.score_tolerance(size, self.randomized)
        if u is None:
            u = lowest_draws(top, _second_logit(logits, ascending, n_likely))
        omitted_odds = odds.mul_(unlikely).sum(dim=1, keepdim=True)
        sorted_entries = self._sorted_entries(ascending, u, tolerance, omitted_odds)
        cutoff, n_left_out = self._cutoff(ascending, sorted_entries, size, threshold)

        # The padding's entry is at most that of any class that it stands for. So if all the padding
        # is left out, so are those classes.
        unsure = (n_left_out < width - n_likely) | (threshold.abs() < _TINY_THRESHOLD)
        sets = not_below(logits, cutoff)
        return _redo_unsure(sets, unsure[:, 0], super().region, logits, u, threshold)

    def one_sample(self, row: NDArray[Any], u: float | None, threshold: float) -> Tensor | None:
        """Find the cut-off by bisection, which works out the entries of only a few classes."""
        ascending = row[0].copy()
        ascending.sort()
        top = ascending.item(-1)
        bottom = ascending.item(0)
        n_classes = row.size
        if self.include_last or not math.isfinite(top) or threshold == math.inf:
            return None
        if u is None:
            draw, draw_tolerance = draw_from_gap(top, ascending.item(-2))
            u = max(draw - draw_tolerance, 0.0)
        if bottom > _LOWEST_MODERATE and top < _HIGHEST_MODERATE:
            odds = np.exp(ascending)  # their scale does not matter
        else:
            odds = _odds_in_float64(ascending, top)
        cumulative = np.add.accumulate(odds, dtype=np.float64)
        size = ties.logit_size(top, bottom)
        odds_to_entry = -(1 + ties.score_tolerance(size, self.randomized)) / cumulative.item(-1)
        cost = self.cost

        def is_in_set(index: int) -> bool:
            odds_left_out = odds.item(index) * (1 - u)
            if index > 0:
                odds_left_out += cumulative.item(index - 1)
            entry = odds_left_out * odds_to_entry
            rank = n_classes - index
            if cost is not None and rank > cost.free:
                entry += cost.penalty * (rank - cost.free)
            return bool(entry <= threshold)

        n_left_out = bisect.bisect_left(range(n_classes), True, key=is_in_set)
        if n_left_out == n_classes:
            return torch.from_numpy(np.zeros(row.shape, bool))
        cutoff = max(ascending.item(n_left_out) - ties.gap_error(size), top - MASK_GAP)
        return torch.from_numpy(row >= cutoff)


def _redo_unsure(
    results: Tensor, unsure: Any, slow_route: Callable[..., Tensor], *inputs: Tensor
) -> Tensor:
    """Work out again, in place, the results of the samples that the mask ``unsure`` marks.

    The mask is a tensor or an array, or None if no sample is unsure.
    """
    if unsure is not None and unsure.any():
        results[unsure] = slow_route(*(values[unsure] for values in inputs))
    return results


def _moderate_lac_sets(logits: Tensor, threshold: Any) -> tuple[Tensor | None, Any]:
    """Give the sets by a plain exp, for a threshold that is a number or an ``(M,)`` array.

    It also gives a mask of the unsure samples, or None if there are none. If any logit is not
    moderate it gives ``(None, None)``, and the caller must take another route.
    """
    laid_out = in_column_order(logits)
    top: Any = laid_out.amax(dim=1).numpy()
    bottom: Any = laid_out.amin(dim=1).numpy()
    # For small arrays, argmin and item together are faster than min.
    are_moderate = (
        bottom.item(bottom.argmin()) > _LOWEST_MODERATE
        and top.item(top.argmax()) < _HIGHEST_MODERATE
    )
    if not are_moderate:
        return None, None
    exponentials = torch.mul(laid_out, LOG2_E, out=_scratch(laid_out)).exp2_()
    top_score = np.log(exponentials.sum(dim=1).numpy() / np.exp2(top * LOG2_E))
    tolerance = ties.score_tolerance(ties.logit_size(top, bottom), False)
    depth = ties.highest_with_tolerance(threshold, tolerance) - top_score
    # Rounding the cut-off loses no class, since the logits are numbers of that precision.
    cutoff = (top - depth).astype(top.dtype, copy=False)
    unsure = None
    all_tops_are_in = depth.item(depth.argmin()) > _SUM_ERROR
    if not all_tops_are_in:
        cutoff[depth < 0] = math.inf
        # At a depth near 0, the sum's rounding decides whether the top class is in. The tolerance
        # does not cover that where the class scores about 0, since it is a share of the score.
        unsure = ~(abs(depth) > _SUM_ERROR)
    return torch.from_numpy(numpy_view(logits) >= cutoff[:, None]), unsure


def _scratch(like: Tensor) -> Tensor:
    """Give memory that this thread reuses. Fresh pages would cost as much as the exponentials."""
    if not like.is_contiguous() or like.numel() > _FEW_VALUES:
        return torch.empty_like(like)
    if len(getattr(_THREAD, "scratch", ())) < like.nbytes:
        _THREAD.scratch = np.empty(like.nbytes, np.uint8)
    return torch.from_numpy(_THREAD.scratch[: like.nbytes]).view(like.dtype).view(like.shape)


def _odds_in_float64(logits: NDArray[Any], top: float) -> NDArray[np.float64]:
    with np.errstate(under="ignore", over="ignore"):
        odds: NDArray[np.float64] = np.exp(np.subtract(logits, top, dtype=np.float64))
    return odds


@functools.lru_cache(8)
def _ones(count: int) -> NDArray[np.float32]:
    """Give a vector of ones. A dot product with it is NumPy's fastest sum."""
    return np.ones(count, np.float32)


def _count_ones(flags: Tensor) -> Tensor:
    """Count the ones in each row, as ``(M, 1)`` float64.

    The flags are floats, since torch writes a comparison faster into floats than into bools.
    """
    if flags.shape[1] <= _FLOAT32_EXACT_COUNT:
        return flags.sum(dim=1, keepdim=True).double()
    return flags.sum(dim=1, keepdim=True, dtype=torch.float64)


def _unlikely_classes(odds: Tensor, threshold: Tensor) -> Tensor:
    """Mark with float ones the classes that are probably in no set.

    An APS threshold is negative: it is minus the probability that a set leaves out. A set seldom
    needs a class with less than 5 / K of that probability.
    """
    mass_left_out = (-threshold).where(threshold < 0, _USUAL_MASS_LEFT_OUT)
    least_odds = odds.sum(dim=1, keepdim=True) * mass_left_out * (5 / odds.shape[1])
    return torch.lt(odds, least_odds.to(odds.dtype), out=torch.empty_like(odds))


def _likely_logits(logits: Tensor, unlikely: Tensor, n_likely: Tensor, width: int) -> Tensor:
    """Pack each sample's likely logits into a row of ``width``, padded with -inf."""
    packed = logits.new_full((len(logits), width), -math.inf)
    flat_indices = np.flatnonzero(unlikely.numpy() == 0)
    packed.numpy()[np.arange(width) < n_likely.numpy()] = numpy_view(logits).take(flat_indices)
    return packed


def _second_logit(logits: Tensor, ascending: Tensor, n_likely: Tensor) -> Tensor:
    """Give each sample's second largest logit, which is mostly among its sorted likely ones."""
    second = ascending[:, -2:][:, :1].clone()  # there may be only one column
    lacks_second = n_likely[:, 0] < 2
    _, of_all_classes = top_two(logits[lacks_second])
    second[lacks_second] = of_all_classes
    return second
