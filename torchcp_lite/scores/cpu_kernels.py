"""Short cuts on the CPU, where values may steer the code and NumPy's calls cost less than torch's.

Each takes the usual case, and hands every row that it cannot settle to the kernel that it extends.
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
from .._math.arrays import LOG2_E, for_reducing, not_below, sort_rows, top_two
from .._math.draws import draw_from_gap
from .._torch.tensors import is_readable, viewed
from .kernels import (
    FLOAT32_TRUSTED,
    APSKernel,
    LACKernel,
    float32_odds,
    lowest_draws,
    unless_masked,
)

#: Between these logits, exp and its sums neither overflow nor underflow in float32.
_LOWEST, _HIGHEST = -80.0, 70.0
_ALL_IN = 200.0  # above any LAC score of such logits, and far from the end of float32
_SUM_ERROR = 4e-6  # well above the rounding of the log of a plain float32 sum
_MANY_CLASSES, _MANY_VALUES = 128, 1 << 14  # below either, sorting everything costs no more
_FEW_VALUES = 1 << 19  # up to here, chunks gain nothing
_TINY_THRESHOLD = 1e-15  # nearer to 0, the classes that float32 cannot resolve may matter
_THREAD = threading.local()


@functools.lru_cache(8)
def _ones(count: int) -> NDArray[np.float32]:
    """A dot product with these is NumPy's fastest sum."""
    return np.ones(count, np.float32)


def _scratch(like: Tensor) -> Tensor:
    """Give memory that this thread reuses. Fresh pages would cost as much as the exponentials."""
    if not like.is_contiguous() or like.numel() > _FEW_VALUES:
        return torch.empty_like(like)
    if len(getattr(_THREAD, "scratch", ())) < like.nbytes:
        _THREAD.scratch = np.empty(like.nbytes, np.uint8)
    return torch.from_numpy(_THREAD.scratch[: like.nbytes]).view(like.dtype).view(like.shape)


def _redo(found: Tensor, unsure: Any, route: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """``found``, with any rows in the mask ``unsure`` worked out again by a slower route."""
    if unsure is not None and unsure.any():
        found[unsure] = route(*(values[unsure] for values in inputs))
    return found


class CpuLACKernel(LACKernel):
    """A class is in if its logit is at least logsumexp(logits) − threshold."""

    def true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        if not is_readable(logits) or logits.dtype != torch.float32:
            return super().true_scores(logits, u, labels)
        # The label's own odds stay out of the sum, so that they cannot swallow the others.
        laid_out = logits if logits.stride(0) == 1 else for_reducing(logits)
        top = laid_out.amax(dim=1, keepdim=True)
        gap = logits.gather(1, labels) - top
        others = float32_odds(laid_out - top).scatter_(1, labels, 0).sum(dim=1, keepdim=True)
        total = float32_odds(gap.clone()).sub_(1).add_(others).numpy()
        scores = torch.from_numpy(np.log1p(total, out=total)).double().sub_(gap)
        return _redo(scores, others[:, 0] < FLOAT32_TRUSTED, super().true_scores, logits, u, labels)

    def region(self, logits: Tensor, u: Tensor, threshold: Tensor) -> Tensor:
        if is_readable(logits) and threshold.shape[1] == 1 and len(logits):
            found = _moderate_lac_sets(logits, threshold.detach().numpy()[:, 0].clip(-1, _ALL_IN))
            if found is not None:
                return _redo(*found, super().region, logits, u, threshold)
        return super().region(logits, u, threshold)

    def small_batch(self, logits: Tensor, threshold: float) -> Tensor | None:
        if threshold > _ALL_IN or logits.numel() > _FEW_VALUES:
            return None
        found = _moderate_lac_sets(logits, threshold)
        return None if found is None or (found[1] is not None and found[1].any()) else found[0]

    def one_row(self, row: NDArray[Any], u: float | None, threshold: float) -> Tensor | None:
        first = row.argmax()
        top, bottom = row.item(first), row.item(row.argmin())
        if bottom > _LOWEST and top < _HIGHEST:
            odds = np.exp(row)
        elif math.isfinite(top):
            odds = _shifted_odds(row, top)
        else:
            return None
        top_odds = odds.item(first)
        odds[0, first] = 0  # it would swallow the others
        top_score = math.log1p(odds.dot(_ones(row.size)).item() / top_odds)
        deepest_gap = ties.highest_in_row(threshold, top, bottom) - top_score
        if deepest_gap < 0:
            return torch.from_numpy(np.zeros(row.shape, bool))
        if not deepest_gap < 1e30:
            return None
        return torch.from_numpy(row >= top - deepest_gap)


def _moderate_lac_sets(logits: Tensor, threshold: Any) -> tuple[Tensor, Any] | None:
    """The sets and a mask of any unsure rows, unless a logit is too far from 0 for a plain exp."""
    laid_out = for_reducing(logits)
    top: Any = laid_out.amax(dim=1).numpy()
    bottom: Any = laid_out.amin(dim=1).numpy()
    if not (bottom.item(bottom.argmin()) > _LOWEST and top.item(top.argmax()) < _HIGHEST):
        return None
    odds = torch.mul(laid_out, LOG2_E, out=_scratch(laid_out)).exp2_()
    top_score = np.log(odds.sum(dim=1).numpy() / np.exp2(top * LOG2_E))
    tolerance = ties.score_tolerance(ties.logit_size(top, bottom), False)
    deepest_gap = ties.highest_with_tolerance(threshold, tolerance) - top_score
    # Rounding the cut-off loses no class, since the logits are numbers of that precision.
    cutoff = (top - deepest_gap).astype(top.dtype, copy=False)
    unsure = None
    if not deepest_gap.item(deepest_gap.argmin()) > _SUM_ERROR:
        cutoff[deepest_gap < 0] = math.inf
        # The room for ties covers the sum's rounding, but for a top class that scores about 0.
        unsure = ~(abs(deepest_gap) > _SUM_ERROR)
    return torch.from_numpy(viewed(logits) >= cutoff[:, None]), unsure


def _shifted_odds(row: NDArray[Any], top: float) -> NDArray[np.float64]:
    with np.errstate(under="ignore", over="ignore"):
        odds: NDArray[np.float64] = np.exp(np.subtract(row, top, dtype=np.float64))
    return odds


class CpuAPSKernel(APSKernel):
    """Sums in float32, and sorts only the classes that are likely enough to be in a set."""

    def chunks_at_once(self, classes: int) -> int:
        return 1 if classes < _MANY_CLASSES else 2

    def true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        if not is_readable(logits) or logits.dtype != torch.float32:
            return super().true_scores(logits, u, labels)
        laid_out, own_logit = for_reducing(logits), logits.gather(1, labels)
        top = laid_out.amax(dim=1, keepdim=True)
        odds, own = float32_odds(laid_out - top), (own_logit.double() - top).exp_()
        total = odds.scatter_(1, labels, 0).sum(dim=1, keepdim=True) + own
        no_likelier = torch.le(laid_out, own_logit, out=torch.empty_like(laid_out))
        after = odds.mul_(no_likelier).sum(dim=1, keepdim=True)
        left = (after + (1 - u) * own) / total
        # The floor tells in a tiny sum, unless it is empty; rounding tells where a cost cancels it.
        count = _count(no_likelier)
        unsure, scores = (after < FLOAT32_TRUSTED) & (count > 1), -left
        if self.cost is not None:
            scores = scores + self.cost.of(logits.shape[1] + 1 - count)
            unsure |= (scores.abs() < 0.2 * left).any(dim=1, keepdim=True)
        scores = unless_masked(scores, own_logit, top)
        return _redo(scores, unsure[:, 0], super().true_scores, logits, u, labels)

    def region(self, logits: Tensor, u: Tensor | None, threshold: Tensor) -> Tensor:
        classes = logits.shape[1]
        if (
            not is_readable(logits)
            or classes < _MANY_CLASSES
            or logits.numel() < _MANY_VALUES
            or threshold.shape[1] > 1
        ):
            return super().region(logits, u, threshold)
        top, bottom = logits.amax(dim=1, keepdim=True), logits.amin(dim=1, keepdim=True)
        odds = float32_odds(logits - top)
        # APS leaves out a mass of −threshold, and so seldom needs a class below a few K-ths of it.
        mass = (-threshold).where(threshold < 0, 0.004)
        least = (odds.sum(dim=1, keepdim=True) * mass * (5 / classes)).to(odds.dtype)
        unlikely = torch.lt(odds, least, out=torch.empty_like(odds))
        counts = classes - _count(unlikely).long()
        width = int(counts.max()) + 1
        if width > classes // 3:
            return super().region(logits, u, threshold)
        likeliest = logits.new_full((len(logits), width), -math.inf)
        found = np.flatnonzero(unlikely.numpy() == 0)
        likeliest.numpy()[np.arange(width) < counts.numpy()] = viewed(logits).take(found)
        ascending, size = sort_rows(likeliest), ties.logit_size(top, bottom).double()
        tolerance = ties.score_tolerance(size, self.randomized)
        if u is None:  # the second class is mostly among the likeliest
            second, alone = ascending[:, -2:][:, :1].clone(), counts[:, 0] < 2
            second[alone] = top_two(logits[alone])[1]
            u = lowest_draws(top, second)
        beneath = odds.mul_(unlikely).sum(dim=1, keepdim=True)
        entries = self._sorted_entries(ascending, u, tolerance, beneath)
        cutoff, left_out = self._cutoff(ascending, entries, size, threshold)
        # The padding's entry is at most that of any class that it stands for.
        unsure = (left_out < width - counts) | (threshold.abs() < _TINY_THRESHOLD)
        return _redo(not_below(logits, cutoff), unsure[:, 0], super().region, logits, u, threshold)

    def one_row(self, row: NDArray[Any], u: float | None, threshold: float) -> Tensor | None:
        ascending = row[0].copy()
        ascending.sort()
        top, bottom, classes = ascending.item(-1), ascending.item(0), row.size
        if self.include_last or not math.isfinite(top) or threshold == math.inf:
            return None
        if u is None:
            draw, room = draw_from_gap(top, ascending.item(-2))
            u = max(draw - room, 0.0)
        moderate = bottom > _LOWEST and top < _HIGHEST
        odds = np.exp(ascending) if moderate else _shifted_odds(ascending, top)
        through = np.add.accumulate(odds, dtype=np.float64)
        size = ties.logit_size(top, bottom)
        unit = -(1 + ties.score_tolerance(size, self.randomized)) / through.item(-1)
        penalty, free = self.cost or (0.0, 0)

        def is_in(k: int) -> bool:
            left = odds.item(k) * (1 - u) + (through.item(k - 1) if k else 0.0)
            paid = classes - k - free
            return bool(left * unit + (penalty * paid if paid > 0 else 0.0) <= threshold)

        left_out = bisect.bisect_left(range(classes), True, key=is_in)
        if left_out == classes:
            return torch.from_numpy(np.zeros(row.shape, bool))
        return torch.from_numpy(
            row >= max(ascending.item(left_out) - ties.gap_error(size), top - MASK_GAP)
        )


def _count(flags: Tensor) -> Tensor:
    """``(M, 1)``: the ones among float ones and zeros, which torch makes faster than bools."""
    exact = flags.shape[1] <= 1 << 24
    return flags.sum(dim=1, keepdim=True, dtype=None if exact else torch.float64).double()
