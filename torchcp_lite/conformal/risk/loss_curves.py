"""Each sample's loss as a falling staircase in the threshold, so that no mask has to be kept.

A *knot* is a threshold at which the staircase steps down. A staircase starts at -inf and has at
most STEPS further knots. Between two knots it keeps the loss of the lower knot. It is therefore
never below the true loss, and depends on its own sample alone, so risk control on the staircases is
valid for the loss itself. It is exact for samples with no more than STEPS truths.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._inputs.logits import check_logits
from ..._inputs.samples import Samples
from ..._inputs.targets import class_labels
from ..._math.arrays import sort_rows
from ..._tasks.base import Task
from ..._tasks.regions import counted_positions
from ..._torch.tensors import is_readable, per_sample
from ...scores import Score

STEPS = 256


class Staircases(NamedTuple):
    """One staircase for each sample."""

    #: ``(N, M)`` ascending thresholds, of which the first is -inf.
    knots: Tensor
    #: ``(N, M)``: from each knot on, the loss is at most this.
    losses: Tensor


def share_missed_curves(score: Score, task: Task, samples: Samples, u: Tensor | None) -> Staircases:
    """Give the staircases of a built-in loss, the share of a sample's truths that is missed."""
    scores, _, counted = truth_scores(score, task, samples, u)
    sorted_scores = sort_rows(per_sample(scores.masked_fill(~counted, math.inf)))
    n_truths = per_sample(counted).sum(dim=1, keepdim=True)
    most_truths = sorted_scores.shape[1]
    # No more knots are needed than a sample has truths, but on a device that count costs a wait.
    if is_readable(n_truths):
        most_truths = max(1, int(n_truths.max()))

    n_covered = truths_covered(n_truths, min(STEPS, most_truths), n_truths.device)
    # A step's knot is the score of the last truth that it covers.
    knots = sorted_scores.gather(1, (n_covered[:, 1:] - 1).clamp(min=0))
    knots = from_minus_infinity(knots)
    losses = (n_truths - n_covered).double() / n_truths.clamp(min=1)
    return Staircases(knots, task.with_unreachable_losses(knots, losses))


def truth_scores(
    score: Score, task: Task, samples: Samples, u: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Give the score of each position or label, its target, and whether it is a truth to cover."""
    output = samples.output
    if task.regression:
        scores = score(output, task.without_gaps(samples.target))
        targets = samples.target.reshape(scores.shape)
        return scores, targets, task.labelled(targets)

    labels = class_labels(
        samples.target, output, multilabel=task.multilabel, ignore_index=task.ignore_index
    )
    counted = counted_positions(labels.long(), task.ignore_index, task.multilabel)
    if task.multilabel:
        check_logits(output, multilabel=True)
        return -output.double(), labels, counted  # a label's score is its negated logit
    # An ignored label may be no class, so class 0 is scored in its place.
    scores = score(output, labels * counted, u)
    return task.with_unreachable_scores(scores, labels, output), labels, counted


def truths_covered(n_truths: Tensor | int, n_steps: int, device: torch.device) -> Tensor:
    """Count the truths that are covered after 0, 1, ... ``n_steps`` even steps, rounding up."""
    return (torch.arange(n_steps + 1, device=device) * n_truths + n_steps - 1) // n_steps


def from_minus_infinity(knots: Tensor) -> Tensor:
    """Put a knot of -inf before each sample's ``(N, M)`` knots."""
    return torch.cat([torch.full_like(knots[:, :1], -math.inf), knots], dim=1)


def total_curve(first_losses: Tensor, knots: Tensor, changes: Tensor) -> tuple[Tensor, Tensor]:
    """Add up staircases into one: its ascending knots from -inf, and the total loss from each on.

    Args:
        first_losses: ``(N,)``, each sample's loss at -inf.
        knots: ``(M,)``, the knots of all the samples, in any order.
        changes: ``(M,)``, how its sample's loss changes at each knot; negative for a fall.
    """
    steps = changes.nonzero()[:, 0]
    knots, order = knots.take(steps).sort(stable=True)
    changes = changes.take(steps[order])
    del steps, order  # there may be many millions
    first_total = first_losses.sum().reshape(1)
    total_loss = torch.cat([first_total, changes.cumsum_(dim=0).add_(first_total)])
    knots = torch.cat([torch.full_like(first_total, -math.inf), knots])
    return knots, total_loss
