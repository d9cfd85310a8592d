"""Staircases for a loss that can only be called, such as the user's own.

A *staircase* is a sample's loss against the threshold, and its *knots* are the thresholds at which
the loss was looked at. ``loss_curves.py`` says why that keeps the guarantee.
"""

import inspect
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..._inputs.logits import check_logits
from ..._inputs.samples import Samples
from ..._inputs.values import refuse_samples
from ..._math.arrays import sort_rows
from ..._tasks.base import Task
from ..._torch.tensors import as_tensor, per_sample
from ...scores import RegressionScore, Score, SetScore
from .loss_curves import STEPS, Staircases, from_minus_infinity

#: Gives the regions of a batch at ``(N, 1)`` thresholds.
_RegionsAt = Callable[[Tensor], Tensor]

#: A loss may rise, or leave [0, 1], by this much through rounding alone.
_ROUNDING_TOLERANCE = 1e-6
#: The search starts from so many even steps, so that it notices a loss that rises somewhere.
_EVEN_STEPS = 16
#: So many thresholds lie evenly between an empty interval and one that covers all its targets.
_EVEN_THRESHOLDS = 4 * STEPS
#: So many more lie beyond the interval that covers all, at distances that double.
_DOUBLINGS = 32


def any_loss_curves(
    score: Score,
    task: Task,
    samples: Samples,
    u: Tensor | None,
    loss_of: Callable[[Tensor], Tensor],
) -> Staircases:
    """Find the staircases of any loss. ``loss_of(regions)`` gives the ``(N,)`` losses.

    Each sample has a long list of ascending thresholds, and up to STEPS of them become its knots.
    The search starts from a few that are evenly spread. It then keeps halving the stretch of the
    list over which the loss falls the most, for all the samples in one call of the loss.
    """
    if isinstance(score, SetScore):
        thresholds, regions_at = _set_thresholds(score, samples.output, u)
    else:
        assert isinstance(score, RegressionScore)
        target = task.without_gaps(samples.target)
        thresholds, regions_at = _interval_thresholds(score, samples.output, target)

    def loss_at(position: Tensor) -> Tensor:
        return _checked_loss(loss_of, regions_at(thresholds.gather(1, position)))[:, None]

    # ``positions`` holds each sample's knots so far, as ascending positions in its thresholds.
    last_position = thresholds.shape[1] - 1
    n_even = min(last_position, _EVEN_STEPS)
    even_positions = sorted({round(step * last_position / n_even) for step in range(n_even + 1)})
    zeros = torch.zeros_like(thresholds[:, :1], dtype=torch.long)
    losses = torch.cat([loss_at(zeros + position) for position in even_positions], dim=1)
    positions = zeros + torch.tensor(even_positions, device=zeros.device)

    n_knots = min(STEPS, last_position) + 1
    while positions.shape[1] < n_knots:
        can_be_halved = positions.diff(dim=1) > 1
        falls = (losses[:, :-1] - losses[:, 1:]) * can_be_halved
        if not (falls > 0).any():
            break
        steepest = falls.argmax(dim=1, keepdim=True)
        middle = (positions.gather(1, steepest) + positions.gather(1, steepest + 1)) // 2
        positions, order = torch.cat([positions, middle], dim=1).sort(dim=1)
        losses = torch.cat([losses, loss_at(middle)], dim=1).gather(1, order)
    refuse_samples(
        losses.diff(dim=1) > _ROUNDING_TOLERANCE,
        "The loss is not monotone: it rises as the region grows",
        "Risk control needs a loss that a larger region never makes worse, such as a miss rate.",
    )
    # Where the search ended early, the last knot is repeated.
    columns = torch.arange(n_knots, device=positions.device).clamp(max=positions.shape[1] - 1)
    return Staircases(thresholds.gather(1, positions)[:, columns], losses[:, columns])


def _set_thresholds(score: SetScore, output: Tensor, u: Tensor | None) -> tuple[Tensor, _RegionsAt]:
    """Give the ``(N, M)`` ascending thresholds at which each set grows, and the sets at those."""
    check_logits(output, score.multilabel)
    # These sets get no tolerance for ties. The sets of new samples do, and so are no smaller.
    label_scores = score._label_scores(output, u)
    other_axes = [1] * (label_scores.ndim - 1)

    def sets_at(threshold: Tensor) -> Tensor:
        return label_scores <= threshold.reshape(-1, *other_axes)

    return from_minus_infinity(sort_rows(per_sample(label_scores))), sets_at


def _interval_thresholds(
    score: RegressionScore, output: Tensor, target: Tensor
) -> tuple[Tensor, _RegionsAt]:
    """Give ``(N, M)`` ascending thresholds that are worth trying, and the intervals at those.

    They are the targets' scores, and a grid: an interval also grows between and beyond those
    scores, where a loss may go on falling.
    """
    scores = per_sample(score(output, target))
    # At these (N, 1) thresholds, a sample's intervals cover all its targets or all have no width.
    covers_all = scores.amax(dim=1, keepdim=True)
    lower, upper, scale = (per_sample(values) for values in score.band(output))
    empties_all = ((lower - upper) / scale / 2).amin(dim=1, keepdim=True)
    start = torch.minimum(empties_all, covers_all)

    # The grid, in multiples of the way from ``start`` to ``covers_all``.
    dtype = covers_all.dtype
    device = covers_all.device
    between = torch.linspace(0, 1, _EVEN_THRESHOLDS, dtype=dtype, device=device)
    exponents = torch.arange(1, _DOUBLINGS + 1, dtype=dtype, device=device)
    beyond = 2**exponents / 2 + 0.25  # 1.25, 2.25, 4.25, ...
    grid = start + (covers_all - start) * torch.cat([between, beyond])
    infinity = torch.full_like(covers_all, math.inf)
    thresholds = sort_rows(torch.cat([scores, grid, infinity], dim=1))
    score_shape = score(output[:0], target[:0]).shape[1:]

    def intervals_at(threshold: Tensor) -> Tensor:
        per_target = threshold.reshape(-1, *[1] * len(score_shape)).expand(-1, *score_shape)
        intervals = score.region(output.double(), per_target)
        # An interval that was emptied is a point. A point holds a truth only by luck, without any
        # tolerance for ties, so it is moved to the next float, where it misses such a truth.
        may_miss = (threshold < covers_all).reshape(-1, *[1] * (intervals.ndim - 1))
        is_emptied = may_miss & (intervals[..., :1] == intervals[..., 1:])
        moved = intervals.nextafter(intervals.new_tensor(math.inf))
        return torch.where(is_emptied, moved, intervals)

    return from_minus_infinity(thresholds), intervals_at


def _checked_loss(loss_of: Callable[[Tensor], Tensor], region: Tensor) -> Tensor:
    """Call the loss, and raise unless it gives one number in [0, 1] for each sample."""
    losses = as_tensor(loss_of(region), "The loss").to(region.device, torch.float64)
    if losses.shape != region.shape[:1]:
        raise ValueError(
            f"The loss gave shape {tuple(losses.shape)}; expected ({len(region)},), one value for "
            "each sample. Reduce over every axis but the first."
        )
    is_bounded = (losses >= -_ROUNDING_TOLERANCE) & (losses <= 1 + _ROUNDING_TOLERANCE)
    refuse_samples(
        ~is_bounded,
        "The loss is not bounded: it is NaN or outside [0, 1]",
        "Divide it by its largest possible value, and define it for empty and infinite regions.",
    )
    return losses.clamp(0, 1)


def with_holes(region: Tensor, ignored: Tensor, ignore_index: int, score: Score) -> Tensor:
    """Change a region so that it misses the targets which ``ignored`` marks, and only those."""
    if not isinstance(score, SetScore):
        # Such a target equals ignore_index, so its interval becomes a point beside that.
        return region.masked_fill(ignored.reshape(*region.shape[:-1], 1), ignore_index + 1)
    if score.multilabel:
        return region & ~ignored.reshape(region.shape)
    return region & ~ignored.reshape(len(region), 1, *region.shape[2:])


def takes_argument(loss: Callable[..., Tensor], name: str) -> bool:
    """Tell whether ``loss`` has an argument of this name."""
    try:
        return name in inspect.signature(loss).parameters
    except ValueError:  # a function written in C has no signature
        return False
