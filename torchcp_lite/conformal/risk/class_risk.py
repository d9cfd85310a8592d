"""Risk control for each class: its missed share, over the rows that contain it.

Given which rows contain a class, those rows are exchangeable, so each class is a problem of its
own. A row keeps a staircase only for the classes in it, and memory does not grow with the others.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._errors import warn
from ..._inputs.groups import MOST_NAMED, name_some
from ..._math.arrays import sort_rows
from ..._math.rank import fewest_samples, level_in_words
from ..._torch.private import constant_when_compiled
from ..._torch.tensors import is_tracing, per_sample
from ..quantiles import running_sums
from .budget import loss_budget
from .loss_curves import STEPS

#: For each row, as many steps as it needs. A fall of 0 is no step.
COLUMNS = ("step_classes", "step_knots", "step_falls")


def class_steps(scores: Tensor, classes: Tensor, counted: Tensor) -> dict[str, Tensor]:
    """At which scores each class's missed share falls, and by how much. All are ``(N, ...)``."""
    device = scores.device
    scores, classes, counted = (per_sample(t).cpu() for t in (scores, classes, counted))
    samples = torch.arange(len(classes)).repeat_interleave(counted.sum(dim=1))
    owners, *steps = flat_class_steps(samples, classes[counted], scores[counted])
    columns = _by_row(owners, len(classes), *steps)
    return {name: column.to(device) for name, column in zip(COLUMNS, columns, strict=True)}


def flat_class_steps(samples: Tensor, classes: Tensor, scores: Tensor) -> list[Tensor]:
    """Give the same for a list of truths, each with its sample's number, in rising order of that.

    The result lists each step's sample, class, knot and fall.
    """
    count = int(samples[-1]) + 1 if len(samples) else 0
    width = int(classes.max()) + 1 if len(classes) else 1
    cell = classes + width * samples
    if count * width <= len(cell):  # counting is much faster than sorting
        sizes = cell.bincount()
        cells, own_size = torch.arange(len(sizes)), sizes[cell]
    else:
        cells, places, sizes = cell.unique(return_inverse=True, return_counts=True)
        own_size = sizes[places]
    few = own_size <= STEPS  # then every truth is a step
    parts = [(cell[few], scores[few], 1 / own_size[few].double())]
    starts = torch.searchsorted(samples, torch.arange(count + 1)).tolist()
    for large in cells[sizes > STEPS].tolist():
        row = slice(starts[large // width], starts[large // width + 1])
        ordered = sort_rows(scores[row][cell[row] == large])
        covered = (torch.arange(STEPS + 1) * len(ordered) + STEPS - 1) // STEPS
        falls = covered.diff().double() / len(ordered)
        parts.append((torch.full((STEPS,), large), ordered[covered[1:] - 1], falls))
    cell, knots, falls = map(torch.cat, zip(*parts, strict=True))
    return [cell // width, (cell % width).int(), knots, falls]


def _by_row(row: Tensor, rows: int, *values: Tensor) -> list[Tensor]:
    row, order = row.sort(stable=True)
    place = torch.arange(len(row)) - torch.searchsorted(row, row)
    width = int(place.max()) + 1 if len(place) else 0
    return [v.new_zeros(rows, width).index_put_((row, place), v[order]) for v in values]


def class_curves(
    owner: Tensor, knots: Tensor, falls: Tensor, classes: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Class after class, the ascending knots (the last is +inf) and the total loss from each on.

    Then for each class, how many rows contain it and where its knots end.
    """
    owner, knots, falls = (column[falls > 0] for column in (owner, knots, falls))
    owner = torch.cat([owner.long(), torch.arange(classes, device=owner.device)])
    knots = torch.cat([knots, knots.new_full((classes,), math.inf)])
    falls = torch.cat([falls, falls.new_zeros(classes)])
    order = knots.argsort(stable=True)
    order = order[owner[order].argsort(stable=True)]
    owner, steps = owner[order], owner.bincount()
    fallen, ends = running_sums(falls[order], owner, int(steps.max())), steps.cumsum(dim=0) - 1
    rows = fallen[ends]  # each row's share falls from 1 to 0
    return knots[order], rows[owner] - fallen, rows.round().long(), ends


@constant_when_compiled
def budgets(sizes: Sequence[int], alpha: float, delta: float | None) -> list[float]:
    """The total loss that so many rows allow; negative, so never met, where they are too few."""
    needed = fewest_samples(alpha, delta)
    return [loss_budget(n, 0.0, alpha, delta) if n >= needed else -1.0 for n in sizes]


def first_within(knots: Tensor, over: Tensor, ends: Tensor) -> Tensor:
    """Each class's first knot that is not ``over`` its budget, or else its last."""
    start = ends.new_zeros(1)
    skipped = torch.cat([start, over.long().cumsum(dim=0)[ends]])
    first = torch.cat([start, ends[:-1] + 1]) + skipped[1:] - skipped[:-1]
    return knots[first.minimum(ends)]


def warn_of_rare_classes(
    rows: Sequence[int], alpha: float, delta: float | None, learnt_from: int = 0
) -> bool:
    """Warn once of all the classes that are in too few rows, and say whether there are any."""
    if is_tracing():
        return False
    needed = fewest_samples(alpha, delta)
    if rare := [label for label, count in enumerate(rows) if count < needed]:
        named = [f"class {label} is in {rows[label]}" for label in rare[:MOST_NAMED]]
        level = level_in_words(alpha, delta)
        split = f" Another {learnt_from:,} samples went to the calibrator or score." * bool(
            learnt_from
        )
        warn(
            f"At {level}, a class must be in {needed} calibration samples for a finite threshold, "
            f"but {name_some(named, len(rare))}. Such a class is in every set.{split}"
        )
    return bool(rare)
