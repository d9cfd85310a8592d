"""The one quantile routine: sorted, weighted scores in cells of (group, class or target)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._errors import warn
from .._inputs.groups import MOST_NAMED, name_some
from .._math.arrays import map_rows, search_sorted, sort_rows
from .._math.rank import conformal_rank, exact, fewest_samples, level_in_words
from .._storage.fitted_module import FittedModule
from .._torch.private import constant_when_compiled
from .._torch.tensors import is_tracing

_SLACK = 1e-10  # lets equal weights land on the unweighted rank, despite rounding


class ScoreCells(FittedModule):
    """Each cell's scores in ascending order, followed by +inf, which stands for the new row.

    With weights, ``keys`` is 2·cell + the share of the cell's weight up to each score, so that
    one binary search finds any quantile of any cell. A look-up costs nothing for the other cells.
    """

    scores: Tensor
    keys: Tensor
    totals: Tensor
    starts: Tensor
    sizes: Tensor
    size_places: Tensor

    def fill(self, tables: Tensor, cell: Tensor, cells: int, weights: Tensor | None) -> None:
        """Sort the scores in each row of ``tables`` into ``cells`` cells of that row's own."""
        counts: list[int] = cell.bincount(minlength=cells).tolist()
        padded = tables.new_full((len(tables), len(cell) + cells), torch.inf)
        spread = None if weights is None else torch.zeros_like(padded)
        for place, scores in enumerate(tables):
            if weights is None and counts[0] == len(scores):
                padded[place, : len(scores)] = sort_rows(scores)
                continue
            order = scores.argsort(stable=True)
            order = order[cell[order].argsort(stable=True)]
            slots = torch.arange(len(scores), device=scores.device) + cell[order]
            padded[place].scatter_(0, slots, scores[order])
            if weights is not None and spread is not None:
                spread[place].scatter_(0, slots, weights[order])
        self._forget()
        self.store(scores=padded.flatten())
        self.fit_metadata = {"counts": counts * len(tables)}
        self._derive()
        if spread is not None:
            ends = self.starts + self.sizes
            owner = torch.repeat_interleave(self.sizes + 1)
            running = running_sums(spread.flatten(), owner, max(counts) + 1)
            shares = (running / running[ends][owner].clamp(min=1e-300)).index_fill(0, ends, 1.5)
            self.store(keys=shares + 2 * owner, totals=running[ends])

    def _derive(self) -> None:
        counts = np.array(self.fit_metadata["counts"], dtype=np.int64)
        distinct, inverse = np.unique(counts, return_inverse=True)
        sizes, places = (torch.from_numpy(a).to(self.scores.device) for a in (counts, inverse))
        self._store_derived(
            starts=(sizes + 1).cumsum(dim=0) - sizes - 1,
            sizes=sizes,
            size_places=places,
            distinct_sizes=distinct.tolist(),
            counts=counts,
            one_cell=counts.tolist() in ([counts[0], 0], [counts[0], 0] * 2),
        )

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        cells, slots = len(self.counts), sum(self.counts) + len(self.counts)
        weighted = {"keys": (slots,), "totals": (cells,)} if hasattr(self, "keys") else {}
        return {"scores": (slots,), **weighted}

    @property
    def counts(self) -> list[int]:
        """The number of scores in each cell."""
        return list(self.fit_metadata["counts"])

    def shares(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each score its cell, its value and its share of the cell's weight; 0 for the +inf."""
        owner = torch.repeat_interleave(self.sizes + 1, output_size=len(self.scores))
        place = torch.arange(len(owner), device=owner.device) - self.starts[owner]
        real = place < self.sizes[owner]
        if hasattr(self, "keys"):
            reached = self.keys - 2 * owner
            shares = reached - reached.roll(1).masked_fill(place == 0, 0)
        else:
            shares = 1 / self.sizes[owner].double()
        return owner, self.scores.where(real, 0), shares.where(real, 0)

    def at_rank(self, cell: Tensor, alpha: float, delta: float | None, tails: int) -> Tensor:
        """The score of conformal rank in each given cell; infinite where it has too few."""
        ranks = torch.tensor(_ranks(self._derived["distinct_sizes"], alpha, delta, tails))
        own = cell.to(self.scores.device)
        rank = ranks.to(own.device, non_blocking=True)[self.size_places[own]]
        return self.scores[self.starts[own] + rank - 1].to(cell.device)

    def at_level(self, cell: Tensor, new_weight: Tensor, alpha: float) -> Tensor:
        """The first score that reaches 1 − α of the cell's weight plus the new row's own."""
        return self.at_share(cell, new_weight.new_full((1,), 1 - alpha), new_weight)

    def at_share(self, cell: Tensor, share: Tensor, new_weight: Tensor) -> Tensor:
        """The same for any ``share`` of that weight. Without weights, each score has one of 1."""
        if not hasattr(self, "keys"):
            start, size = self.starts.to(cell.device)[cell], self.sizes.to(cell.device)[cell]
            rank = ((size + new_weight) * (share - _SLACK)).ceil().long().clamp(min=1)
            return self.scores.to(cell.device)[start + rank.minimum(size + 1) - 1]
        total = self.totals.to(cell.device)[cell]
        level = (total + new_weight) / total * share - _SLACK
        # A weight that is NaN or negative, or an empty cell, asks for the infinite score.
        level = torch.where((level <= 1) & (new_weight >= 0), level, 1.25)
        found = search_sorted(self.keys.to(cell.device), level + 2 * cell)
        return self.scores.to(cell.device)[found]

    def p_values(self, scores: Tensor, cell: Tensor, new_weight: Tensor | None) -> Tensor:
        """The share of each cell's weight, the new row's included, on scores at least as high."""
        start, size = self.starts.to(cell.device)[cell], self.sizes.to(cell.device)[cell]
        below = map_rows(self._count_below, *torch.broadcast_tensors(scores, start, size))
        if new_weight is None:
            return (size - below + 1).double() / (size + 1)
        total, keys = self.totals.to(cell.device)[cell], self.keys.to(cell.device)
        above = total * (1 - (keys[start + below - 1] - 2 * cell).masked_fill(below == 0, 0))
        weight = new_weight.where(new_weight >= 0, torch.nan)
        # Rounded by _SLACK, so that a p-value equal to alpha is not taken to exceed it.
        return ((above + weight) / (total + weight)).nan_to_num(nan=1.0).round(decimals=10)

    def _count_below(self, queries: Tensor, start: Tensor, size: Tensor) -> Tensor:
        """A bisection for each query within its own cell, whose +inf stops it."""
        scores, count = self.scores.to(queries.device), torch.zeros_like(start)
        if self._derived["one_cell"]:  # in each table, beside the unseen group's
            length = self._derived["distinct_sizes"][-1]
            for first in range(0, len(scores), length + 2):
                found = search_sorted(scores[first : first + length + 1], queries)
                count = found.where(start == first, count)
            return count.minimum(size)
        for bit in reversed(range(self._derived["distinct_sizes"][-1].bit_length())):
            trial = (count + (1 << bit)).minimum(size + 1)
            count = torch.where(scores[start + trial - 1] < queries, trial, count)
        return count

    def warn_if_too_few_samples(
        self,
        alpha: float,
        delta: float | None,
        tails: int,
        groups: Sequence[object],
        width: int,
        each: str | None,
        learnt_from: int,
    ) -> bool:
        """Warn once of all the cells with too few rows, and say whether there are any.

        A group has ``width`` cells, which ``each`` names.
        """
        if is_tracing():
            return False
        # Without gaps the targets of a group all have its count, so the first speaks for them.
        step = tails if each else width
        counts = self._derived["counts"][: max(1, len(groups)) * width : step]
        scant = np.flatnonzero(counts < _fewest(alpha, delta, tails))

        def describe(cell: int) -> str:
            group, label = divmod(cell, width // step)
            names = [f"group {groups[group]!r}"] if groups else []
            names += [f"{each} {label}"] if each else []
            return f"{' '.join(names)} has {counts[cell]}" if names else f"got {counts[cell]}"

        if len(scant):
            named = [describe(cell) for cell in scant[:MOST_NAMED].tolist()]
            _warn_scant(alpha, delta, tails, name_some(named, len(scant)), learnt_from)
        return len(scant) > 0


def running_sums(values: Tensor, owner: Tensor, longest: int) -> Tensor:
    """Cumulative sums that start afresh with each owner, so that none rounds another's."""
    for bit in range((longest - 1).bit_length()):
        step = 1 << bit
        earlier = values[:-step] * (owner[:-step] == owner[step:])
        values = torch.cat([values[:step], values[step:] + earlier])
    return values


@constant_when_compiled
def _ranks(sizes: list[int], alpha: float, delta: float | None, tails: int) -> list[int]:
    share, delta = exact(alpha) / tails, None if delta is None else delta / tails
    return [min(conformal_rank(n, share, delta), n + 1) for n in sizes]


def _fewest(alpha: float, delta: float | None, tails: int) -> int:
    return fewest_samples(exact(alpha) / tails, None if delta is None else delta / tails)


def _warn_scant(
    alpha: float, delta: float | None, tails: int, found: str, learnt_from: int = 0
) -> None:
    split = (
        f" Another {learnt_from:,} samples went to the calibrator, head or score, and cannot set "
        "the threshold; a smaller learn_share leaves it more."
    )
    level = level_in_words(alpha, delta)
    warn(
        f"At {level}, {_fewest(alpha, delta, tails)} samples are needed for a finite threshold, "
        f"but {found}. There the threshold is infinite, and regions hold everything."
        + (split if learnt_from else "")
    )


def plain_rank(n: int, alpha: float, tails: int) -> int:
    """The conformal rank among ``n`` scores; ``n + 1``, with a warning, if they are too few."""
    (rank,) = _ranks([n], alpha, None, tails)
    if rank > n:
        _warn_scant(alpha, None, tails, f"got {n}")
    return rank
