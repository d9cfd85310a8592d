"""Full conformal intervals for ridge regression, with no grid and no refit.

Add a row (x, y) and let τ be its residual in the new fit, so that y = μ(x) + (1 + g)·τ, where g
is x's leverage. Row i's residual becomes e_i − h_i·τ, with h_i its weight in μ(x). So y is in
the region when enough rows have |e_i − h_i·τ| ≥ |τ| (Nouretdinov, Melluish and Vovk, 2001).
"""

import math

import torch
from torch import Tensor

from .._math.arrays import CHUNK_VALUES, kth_smallest, row_slices
from .._torch.tensors import ArrayLike
from .ridge import RidgeFit


def exact_intervals(fit: RidgeFit, x: ArrayLike, rank: int) -> Tensor:
    """``(M, 2)``: the smallest intervals that hold the full conformal regions."""
    centred, residuals = fit.centred(x), fit.residuals[:, 0]
    intervals = centred.new_empty(len(centred), 2)
    for part in row_slices(len(centred), 4 * fit.n, CHUNK_VALUES):
        coordinates, leverage = fit.coordinates(centred[part]), fit.leverage(centred[part])
        pull = coordinates @ fit.basis.T
        reach = torch.stack(
            [-_furthest(-residuals, pull, rank), _furthest(residuals, pull, rank)], dim=1
        )
        unbounded = reach.new_tensor([-math.inf, math.inf])
        stretch = torch.where(leverage[:, None].isinf(), unbounded, (1 + leverage[:, None]) * reach)
        intervals[part] = fit.mean(coordinates) + stretch
    return intervals


def _furthest(residuals: Tensor, pull: Tensor, rank: int) -> Tensor:
    """The largest τ ≥ 0 at which fewer than ``rank`` rows have a smaller residual than τ."""
    if rank > len(residuals):
        return torch.full_like(pull[:, 0], math.inf)
    # Row i is the smaller for τ in (start, stop); it has a stop only if it is pulled past zero.
    size = residuals.abs()
    pull = pull * torch.where(residuals < 0, -1, 1)
    start = torch.where(pull > -1, size / (1 + pull), math.inf)
    furthest = kth_smallest(start, rank)
    far = (pull > 1).any(dim=1)
    if far.any():
        stop = torch.where(pull[far] > 1, size / (pull[far] - 1), math.inf)
        furthest[far] = _last_time_under(start[far], stop, rank)
    return furthest


def _last_time_under(start: Tensor, stop: Tensor, rank: int) -> Tensor:
    """The last τ at which fewer than ``rank`` of the spans (start, stop) are open."""
    times, order = torch.cat([start, stop], dim=1).sort(dim=1, stable=True)
    opens = order < start.shape[1]
    open_before = torch.where(opens, 1, -1).cumsum(dim=1) - torch.where(opens, 1, -1)
    finite = times.isfinite()
    last = torch.where(finite & (open_before < rank), times, 0).amax(dim=1)
    open_at_end = (torch.where(opens, 1, -1) * finite).sum(dim=1)
    return last.masked_fill(open_at_end < rank, math.inf)
