"""Each row's loss as a falling staircase in the threshold, so that no mask has to be kept.

A staircase has at most STEPS knots, and between knots it keeps the value of the one before. It is
therefore never below the true loss, and depends on its own row alone, so risk control on the
staircases is valid for the loss itself. It is exact for rows with fewer values than that.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._inputs.logits import check_logits
from ..._inputs.targets import class_labels, without_nan
from ..._math.arrays import sort_rows
from ..._tasks.base import Task
from ..._tasks.regions import counted_positions
from ..._torch.tensors import is_readable, per_sample
from ...scores import Score

STEPS = 256


class Staircases(NamedTuple):
    """``(N, M)``: from each ascending knot on, the loss is at most this. The first knot is -inf."""

    knots: Tensor
    losses: Tensor


def from_minus_infinity(knots: Tensor) -> Tensor:
    return torch.cat([torch.full_like(knots[:, :1], -math.inf), knots], dim=1)


def truth_scores(
    score: Score, output: Tensor, target: Tensor, u: Tensor | None, task: Task
) -> tuple[Tensor, Tensor, Tensor]:
    """The score of each position or label, its target, and whether it is a truth to cover."""
    if task.regression:
        scores = score(output, without_nan(target) if task.ignore_nan else target)
        values = target.reshape(scores.shape)
        return scores, values, task.labelled(values)
    labels = class_labels(
        target, output, multilabel=task.multilabel, ignore_index=task.ignore_index
    )
    counted = counted_positions(labels.long(), task.ignore_index, task.multilabel)
    if task.multilabel:
        check_logits(output, multilabel=True)
        return -output.double(), labels, counted
    scores = score(output, labels * counted, u)
    if task.padded:
        scores = scores.masked_fill(labels == output.shape[1] - 1, math.inf)
    return scores, labels, counted


def share_missed_curves(
    score: Score, output: Tensor, target: Tensor, u: Tensor | None, task: Task
) -> Staircases:
    """For the built-in losses, which fall by one share at each truth's own score."""
    scores, _, counted = truth_scores(score, output, target, u, task)
    ordered = sort_rows(per_sample(scores.masked_fill(~counted, math.inf)))
    truths = per_sample(counted).sum(dim=1, keepdim=True)
    # Padding needs no knots, but to see it on a device would cost a wait.
    count = min(STEPS, max(1, int(truths.max())) if is_readable(truths) else ordered.shape[1])
    covered = (torch.arange(count + 1, device=truths.device) * truths + count - 1) // count
    knots = ordered.gather(1, (covered[:, 1:] - 1).clamp(min=0))
    return Staircases(from_minus_infinity(knots), (truths - covered).double() / truths.clamp(min=1))
