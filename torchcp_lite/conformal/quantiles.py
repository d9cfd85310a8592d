"""The one quantile routine: sorted, weighted scores in cells of (group, class or target)."""

import itertools

import torch
from torch import Tensor

from .._core.errors import warn
from .._core.groups import name_some
from .._core.kernels import search_sorted, sort_rows
from .._core.rank import conformal_rank, exact, fewest_rows
from .._core.state import Part
from .._core.tensors import constant_when_compiled, is_tracing

_SLACK = 1e-10  # lets equal weights land on the unweighted rank, despite rounding


class ScoreCells(Part):
    """Each cell's scores in ascending order, followed by +inf, which stands for the new row.

    With weights, ``keys`` is 2·cell + the share of the cell's weight up to each score, so that
    one binary search finds any quantile of any cell.
    """

    scores: Tensor
    keys: Tensor
    totals: Tensor

    def fill(self, scores: Tensor, cell: Tensor, cells: int, weights: Tensor | None) -> None:
        """Sort flat ``scores`` into ``cells`` cells."""
        counts: list[int] = cell.bincount(minlength=cells).tolist()
        if weights is None and counts[0] == len(scores):
            ordered = sort_rows(scores)
        else:
            order = scores.argsort(stable=True)
            order = order[cell[order].argsort(stable=True)]
            ordered, cell = scores[order], cell[order]
            weights = None if weights is None else weights[order]
        slots = torch.arange(len(scores), device=scores.device) + cell
        self.forget()
        self.store(
            scores=scores.new_full((len(scores) + cells,), torch.inf).scatter(0, slots, ordered)
        )
        self.facts = {"counts": counts}
        if weights is not None:
            running = [torch.cat([w.new_zeros(1), w.cumsum(0)]) for w in weights.split(counts)]
            totals = torch.stack([sums[-1] for sums in running])
            shares = [sums[1:] / sums[-1].clamp(min=1e-300) for sums in running]
            keys = [torch.cat([s, s.new_full((1,), 1.5)]) + 2 * i for i, s in enumerate(shares)]
            self.store(keys=torch.cat(keys), totals=totals)

    @property
    def counts(self) -> list[int]:
        """The number of scores in each cell."""
        return list(self.facts["counts"])

    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(count + 1 for count in self.counts[:-1])]

    def at_ranks(self, ranks: list[int]) -> Tensor:
        """The score of the given rank in each cell; a rank of n + 1 gives infinity."""
        slots = [start + rank - 1 for start, rank in zip(self._starts(), ranks, strict=True)]
        return self.scores[torch.tensor(slots).to(self.scores.device, non_blocking=True)]

    def at_level(self, cell: Tensor, new_weight: Tensor, alpha: float) -> Tensor:
        """The first score that reaches 1 − α of the cell's weight plus the new row's own."""
        total = self.totals.to(cell.device)[cell]
        level = (total + new_weight) / total * total.new_full((1,), 1 - alpha) - _SLACK
        # A weight that is NaN or negative, or an empty cell, asks for the infinite score.
        level = torch.where((level <= 1) & (new_weight >= 0), level, 1.25)
        found = search_sorted(self.keys.to(cell.device), level + 2 * cell)
        return self.scores.to(cell.device)[found]

    def p_values(self, scores: Tensor, cell: Tensor, new_weight: Tensor | None) -> Tensor:
        """The share of each cell's weight, the new row's included, on scores at least as high."""
        scores, cell = torch.broadcast_tensors(scores, cell)
        order = cell.flatten().argsort(stable=True)
        sizes = cell.flatten().bincount().tolist()
        queries, own = scores.flatten()[order].split(sizes), []
        starts, counts = self._starts(), self.counts
        for index, query in enumerate(queries):
            span = slice(starts[index], starts[index] + counts[index])
            below = torch.searchsorted(self.scores[span].to(query.device), query)
            if new_weight is None:
                total = query.new_tensor(counts[index])
                above = total - below
            else:
                total = self.totals[index].to(query.device)
                shares = torch.cat(
                    [query.new_zeros(1), self.keys[span].to(query.device) - 2 * index]
                )
                above = total * (1 - shares[below])
            own.append(torch.stack([above, total.expand_as(above)]))
        found = scores.new_empty(2, scores.numel())
        if own:
            found[:, order] = torch.cat(own, dim=1)
        above, total = found.reshape(2, *scores.shape).unbind()
        if new_weight is None:
            return (above + 1) / (total + 1)
        weight = new_weight.where(new_weight >= 0, torch.nan)
        # Rounded by _SLACK, so that a p-value equal to alpha is not taken to exceed it.
        return ((above + weight) / (total + weight)).nan_to_num(nan=1.0).round(decimals=10)


@constant_when_compiled
def cell_ranks(
    counts: list[int],
    alpha: float,
    delta: float | None,
    tails: int,
    groups: list[int] | list[str],
    by_class: bool,
) -> list[int]:
    """The rank in each cell, with one warning for all the cells that have too few rows."""
    share = exact(alpha) / tails
    delta = None if delta is None else delta / tails
    rank_of = {n: conformal_rank(n, share, delta) for n in set(counts)}
    width = len(counts) // (max(1, len(groups)) + 1)
    scant = {
        " ".join(
            ([f"group {groups[cell // width]!r}"] if groups else [])
            + ([f"class {cell % width}"] if by_class else [])
        ): n
        for cell, n in enumerate(counts[:-width])
        if rank_of[n] > n
    }
    if scant and not is_tracing():
        level = f"alpha={alpha}" + ("" if delta is None else f" and delta={delta * tails}")
        found = name_some([f"{name} has {n}" if name else f"got {n}" for name, n in scant.items()])
        warn(
            f"At {level}, {fewest_rows(share, delta)} rows are needed for a finite threshold, but "
            f"{found}. There the threshold is infinite, and regions hold everything."
        )
    return [min(rank_of[n], n + 1) for n in counts]


def plain_rank(n: int, alpha: float, tails: int) -> int:
    """:func:`cell_ranks`, and its warning, for ``n`` scores without groups or classes."""
    return cell_ranks([n, 0], alpha, None, tails, [], False)[0]
