"""Staircases for a loss that can only be called, such as the user's own."""

import inspect
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..._inputs.logits import check_logits
from ..._inputs.targets import without_nan
from ..._inputs.values import refuse_samples
from ..._math.arrays import sort_rows
from ..._torch.tensors import as_tensor, per_sample
from ...scores.bands import RegressionScore
from ...scores.base import Score, SetScore
from .loss_curves import STEPS, Staircases, from_minus_infinity

Loss = Callable[[Tensor, Tensor], Tensor]
_ROUNDING = 1e-6


def any_loss_curves(
    score: Score, loss: Loss, output: Tensor, target: Tensor, u: Tensor | None, ignore_nan: bool
) -> Staircases:
    """For any loss: keep halving the stretch of thresholds over which it falls the most."""
    candidates, region_at = _candidates(
        score, output, without_nan(target) if ignore_nan else target, u
    )
    last = candidates.shape[1] - 1

    def loss_at(place: Tensor) -> Tensor:
        return _checked_loss(loss, region_at(candidates.gather(1, place)), target)[:, None]

    count = min(STEPS, last)
    places = torch.zeros_like(candidates[:, :1], dtype=torch.long)
    # Some evenly spread places first, so that a loss which rises somewhere is seen to.
    first = sorted({round(i * last / min(last, 16)) for i in range(min(last, 16) + 1)})
    losses = torch.cat([loss_at(places + place) for place in first], dim=1)
    places = places + torch.tensor(first, device=places.device)
    while places.shape[1] <= count:
        falls = (losses[:, :-1] - losses[:, 1:]) * (places.diff(dim=1) > 1)
        if not (falls > 0).any():
            break
        steepest = falls.argmax(dim=1, keepdim=True)
        place = (places.gather(1, steepest) + places.gather(1, steepest + 1)) // 2
        places, order = torch.cat([places, place], dim=1).sort(dim=1)
        losses = torch.cat([losses, loss_at(place)], dim=1).gather(1, order)
    refuse_samples(
        losses.diff(dim=1) > _ROUNDING,
        "The loss is not monotone: it rises as the region grows",
        "Risk control needs a loss that a larger region never makes worse, such as a miss rate.",
    )
    padding = torch.arange(count + 1, device=places.device).clamp(max=places.shape[1] - 1)
    return Staircases(candidates.gather(1, places)[:, padding], losses[:, padding])


def _candidates(
    score: Score, output: Tensor, target: Tensor, u: Tensor | None
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Each row's ascending thresholds at which its region changes, and the region at one."""
    if isinstance(score, SetScore):
        check_logits(output, score.multilabel)
        # Without the room for ties, which new rows' regions then have to spare.
        labels = score._label_scores(output, u)
        candidates = from_minus_infinity(sort_rows(per_sample(labels)))
        return candidates, lambda at: labels <= at.reshape(-1, *[1] * (labels.ndim - 1))
    assert isinstance(score, RegressionScore)
    scores = per_sample(score(output, target))
    # An interval also grows between its targets' scores, where a loss may go on falling.
    top = scores.amax(dim=1, keepdim=True)
    lower, upper, scale = (per_sample(side) for side in score.band(output))
    bottom = torch.minimum(((lower - upper) / scale / 2).amin(dim=1, keepdim=True), top)
    shares = torch.linspace(0, 1, 4 * STEPS, dtype=top.dtype, device=top.device)
    beyond = 2 ** torch.arange(1, 33, dtype=top.dtype, device=top.device) / 2 + 0.25
    between = bottom + (top - bottom) * torch.cat([shares, beyond])
    candidates = sort_rows(torch.cat([scores, between, torch.full_like(top, math.inf)], dim=1))
    one_row = score(output[:0], target[:0]).shape[1:]

    def region_at(at: Tensor) -> Tensor:
        threshold = at.reshape(-1, *[1] * len(one_row)).expand(-1, *one_row)
        ends = score.region(output.double(), threshold)
        # An interval that was emptied is a point, which holds a truth by luck and without room.
        early = (at < top).reshape(-1, *[1] * (ends.ndim - 1))
        emptied = early & (ends[..., :1] == ends[..., 1:])
        return torch.where(emptied, ends.nextafter(ends.new_tensor(math.inf)), ends)

    return from_minus_infinity(candidates), region_at


def _checked_loss(loss: Loss, region: Tensor, target: Tensor) -> Tensor:
    values = as_tensor(loss(region, target), "The loss").to(region.device, torch.float64)
    if values.shape != region.shape[:1]:
        raise ValueError(
            f"The loss gave shape {tuple(values.shape)}; expected ({len(region)},), one value for "
            "each sample. Reduce over every axis but the first."
        )
    refuse_samples(
        ~((values >= -_ROUNDING) & (values <= 1 + _ROUNDING)),
        "The loss is not bounded: it is NaN or outside [0, 1]",
        "Divide it by its largest possible value, and define it for empty and infinite regions.",
    )
    return values.clamp(0, 1)


def takes_argument(loss: Callable[..., Tensor], name: str) -> bool:
    try:
        return name in inspect.signature(loss).parameters
    except ValueError:  # a function written in C has no signature
        return False
