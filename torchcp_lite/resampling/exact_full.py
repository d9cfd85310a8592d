"""Full conformal intervals for ridge regression, with no grid and no refit.

Add a sample (x, y) and let τ be its residual in the new fit, so that y = μ(x) + (1 + g)·τ, where g
is x's leverage and μ the fit without it. Training sample i's residual e_i becomes e_i − h_i·τ,
where the *hat weight* h_i is the weight of its target in μ(x). So y is in the region when enough
samples have |e_i − h_i·τ| ≥ |τ| (Nouretdinov, Melluish and Vovk, 2001). Below, M counts the new
samples and N the training samples.
"""

import math

import torch
from torch import Tensor

from .._math.arrays import CHUNK_VALUES, chunk_slices, kth_smallest
from .._torch.tensors import ArrayLike
from .ridge import RidgeFit


def exact_intervals(fit: RidgeFit, x: ArrayLike, rank: int) -> Tensor:
    """Give the smallest ``(M, 2)`` intervals that hold the full conformal regions.

    ``rank`` is the conformal rank: y is ruled out once so many training residuals are smaller than
    its own.
    """
    centred = fit.centred(x)
    residuals = fit.residuals[:, 0]  # FullConformal takes only one target
    intervals = centred.new_empty(len(centred), 2)
    for chunk in chunk_slices(len(centred), 4 * fit.n, CHUNK_VALUES):
        coordinates = fit.coordinates(centred[chunk])
        leverage = fit.leverage(centred[chunk])[:, None]
        hat_weights = coordinates @ fit.basis.T
        lowest_tau = -_highest_tau(-residuals, hat_weights, rank)  # the mirror image
        highest_tau = _highest_tau(residuals, hat_weights, rank)
        tau = torch.stack([lowest_tau, highest_tau], dim=1)
        unbounded = tau.new_tensor([-math.inf, math.inf])
        offsets = torch.where(leverage.isinf(), unbounded, (1 + leverage) * tau)
        intervals[chunk] = fit.mean(coordinates) + offsets
    return intervals


def _highest_tau(residuals: Tensor, hat_weights: Tensor, rank: int) -> Tensor:
    """Give the highest τ ≥ 0 at which fewer than ``rank`` residuals are smaller than τ in size.

    ``residuals`` holds the ``(N,)`` e_i and ``hat_weights`` the ``(M, N)`` h_i. The result is
    ``(M,)``.
    """
    if rank > len(residuals):
        return torch.full_like(hat_weights[:, 0], math.inf)
    # As τ grows, residual i has the size |size_i − pull_i·τ|. That is below τ while τ lies in a
    # span (start, stop), which is then called open.
    size = residuals.abs()
    pull = hat_weights * torch.where(residuals < 0, -1, 1)
    start = torch.where(pull > -1, size / (1 + pull), math.inf)
    highest = kth_smallest(start, rank)
    # A span stops only if its residual passes zero and then outgrows τ, which is rare.
    has_stops = (pull > 1).any(dim=1)
    if has_stops.any():
        stop = torch.where(pull[has_stops] > 1, size / (pull[has_stops] - 1), math.inf)
        highest[has_stops] = _last_with_few_open(start[has_stops], stop, rank)
    return highest


def _last_with_few_open(start: Tensor, stop: Tensor, rank: int) -> Tensor:
    """Give for each row the last τ at which fewer than ``rank`` spans (start, stop) are open."""
    events, order = torch.cat([start, stop], dim=1).sort(dim=1, stable=True)
    change = torch.where(order < start.shape[1], 1, -1)  # a start opens a span, a stop closes one
    n_open_before = change.cumsum(dim=1) - change
    happens = events.isfinite()
    last = torch.where(happens & (n_open_before < rank), events, 0).amax(dim=1)
    n_open_for_ever = (change * happens).sum(dim=1)
    return last.masked_fill(n_open_for_ever < rank, math.inf)
