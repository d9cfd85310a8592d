"""One rising curve on the log-probabilities of all classes: the first step of AutoCalibration.

It is a temperature that may differ between likely and unlikely classes, a level for classes of
probability 0, and a floor. Classes keep their order. A fitted curve is one vector: the inverse
temperature, the lowest log-probability beside zeros, the log of the floor, and the weights.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor

from .._inputs.logits import with_class_axis
from .._math.arrays import sort_rows
from .._tasks.labelled import Labelled
from .temperature import fit_inverse_temperature
from .zeros import ZERO

#: The log-probabilities, after a temperature, at which the curve may bend.
_KNOTS = (-8.0, -5.0, -3.0, -1.5, -0.5)
_BEND_PENALTY, _SLOPE_PENALTY, _ZERO_PENALTY = 10.0, 1e-3, 0.1
_LEAST_SLOPE, _SLOPE_BELOW_FLOOR = 0.05, 0.02
_MOST_POSITIONS = 20_000  # seven weights need no more
_MOST_RANKS = 48  # of more classes, the less likely ones are grouped by rank


def fit_curve(data: Labelled) -> Tensor:
    """Fit the curve by a penalised logistic regression on the pieces between its knots."""
    data = data.pooled()
    floor = 1 / (10 * data.labels.numel() * max(2, data.classes))
    if (some := data.sample(_MOST_POSITIONS)).has_positions():
        data = some
    inverse = fit_inverse_temperature(data)
    first, last, counts = _rank_groups(max(2, data.classes), data.values.device)
    columns, masses = [], []
    for logits, labels, weights in data.blocks():
        x = _log_probs(with_class_axis(logits), inverse)
        ordered = x if len(counts) == x.shape[1] else sort_rows(x)[:, (first + last) // 2]
        columns.append(torch.cat([x.gather(1, labels[:, None]), ordered], dim=1))
        masses.append(torch.ones_like(x[:, 0]).double() if weights is None else weights)
    x = torch.cat(columns).T.contiguous()  # sums over a short last axis are slow
    zero = x <= ZERO
    lowest = max(-30.0, float(x.masked_fill(zero, 0).min())) if zero.any() else -1e4
    features = torch.stack(_features(x.double(), lowest))
    found = _newton(
        features[:, 0], features[:, 1:].contiguous(), counts.log()[:, None], torch.cat(masses)
    )
    return torch.cat([found.new_tensor([inverse, lowest, math.log(floor)]), found])


def along_curve(logits: Tensor, curve: Tensor, multilabel: bool) -> Tensor:
    """Apply a fitted curve to ``(M, K)`` logits."""
    sigmoid = multilabel or logits.shape[1] == 1
    inverse, lowest, floor, *weights = curve.to(logits).unbind()
    x = _log_probs(with_class_axis(logits.reshape(-1, 1)) if sigmoid else logits, inverse)
    first, *others = (weight * f for weight, f in zip(weights, _features(x, lowest), strict=True))
    above = sum(others, first).log_softmax(dim=1) - floor
    # This is log(p + floor), which goes on falling a little so that float32 keeps the order.
    below = (-above).clamp(min=0)
    bent = above.clamp(min=0) + (-above.abs().clamp(max=50)).exp().log1p()
    bent = bent - _SLOPE_BELOW_FLOOR * below.log1p()
    return (bent[:, 1] - bent[:, 0]).reshape(logits.shape) if sigmoid else bent + floor


def _log_probs(logits: Tensor, inverse: Tensor | float) -> Tensor:
    return (logits * inverse).log_softmax(dim=1).masked_fill(logits <= ZERO, -math.inf)


def _rank_groups(classes: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Group the places of sorted classes, finely at the top: give the ends and sizes of groups."""
    edges = torch.arange(classes + 1)
    if classes > _MOST_RANKS:
        growing = torch.logspace(0, math.log10(classes), _MOST_RANKS).round().long()
        edges = (classes - torch.cat([edges[:1], growing]).clamp(max=classes)).unique()
    edges = edges.to(device)
    return edges[:-1], edges[1:] - 1, edges.diff().double()


def _features(x: Tensor, lowest: Tensor | float) -> list[Tensor]:
    """Give how far each piece of the curve lies above a log-probability, and whether that is 0."""
    level, ends = x.clamp(min=lowest), (-math.inf, *_KNOTS, 0.0)
    pieces = [level.clamp(low, high) - high for low, high in pairwise(ends)]
    return [*pieces, -(x <= ZERO).to(x.dtype)]


def _newton(truth: Tensor, features: Tensor, log_counts: Tensor, masses: Tensor) -> Tensor:
    """Find the slope of each piece, and how far zeros lie below the lowest class."""
    identity = torch.eye(len(features), dtype=features.dtype, device=features.device)
    start = 1 - identity[-1]
    bends = identity.diff(dim=0)[:-1]
    penalty = _BEND_PENALTY * bends.T @ bends + _SLOPE_PENALTY * identity
    penalty[-1, -1] = _ZERO_PENALTY
    least, observed = start * _LEAST_SLOPE, truth @ masses

    def measure(weights: Tensor) -> tuple[Tensor, Tensor]:
        logits = torch.tensordot(weights, features, 1) + log_counts
        loss = masses @ logits.logsumexp(dim=0) - weights @ observed
        return loss + (weights - start) @ penalty @ (weights - start) / 2, logits

    weights = start
    loss, logits = measure(weights)
    for _ in range(30):
        probs = logits.softmax(dim=0)
        mean = (features * probs).sum(dim=1)
        gradient = mean @ masses - observed + penalty @ (weights - start)
        spread = ((features - mean[:, None]) * (probs * masses).sqrt()).flatten(1)
        free = ((weights > least) | (gradient < 0)).double()
        hessian = (spread @ spread.T + penalty) * free * free[:, None] + (1 - free).diag()
        step = torch.linalg.solve(hessian, gradient * free)
        if not step @ gradient > 0.1:
            break
        for size in (1, 0.5, 0.2, 0.05, 0.01):
            trial = (weights - size * step).maximum(least)
            if (tried := measure(trial))[0] < loss:
                break
        else:
            break
        weights, (loss, logits) = trial, tried
    return weights
