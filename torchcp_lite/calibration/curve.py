"""One rising curve on the log-probabilities of all classes: the first step of AutoCalibration.

The logits are first divided by a temperature. The curve then maps their log-probabilities along
straight pieces that meet at fixed *knots*, so that likely and unlikely classes may each get a
temperature of their own. It also has a level for *zeros*, which are classes of probability 0, and
adds a small probability, the *floor*, to every class. Classes keep their order.

A fitted curve is one vector: ``[inverse, lowest, log_floor, *coefficients]``. ``inverse`` is 1 / T,
and ``lowest`` is where log-probabilities are cut off. The coefficients are the slope of each piece,
and last how far zeros lie below the curve's value at ``lowest``.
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
# The penalties on a change of slope at a knot, on a slope other than 1, and on the level of zeros.
_BEND_PENALTY = 10.0
_SLOPE_PENALTY = 1e-3
_ZERO_PENALTY = 0.1
_LEAST_SLOPE = 0.05
_SLOPE_BELOW_FLOOR = 0.02
# Where the fit saw zeros, log-probabilities are cut off at the lowest other one, but no lower than
# the first of these. Where it saw none, they are cut off at the second.
_LOWEST_WITH_ZEROS = -30.0
_LOWEST_WITHOUT_ZEROS = -1e4
_MOST_POSITIONS = 20_000  # seven coefficients need no more
_MOST_RANKS = 48  # of more classes, the less likely ones are grouped by rank
_MOST_NEWTON_STEPS = 30
_STEP_SIZES = (1, 0.5, 0.2, 0.05, 0.01)
_LEAST_GAIN = 0.1  # in total log loss; a step that promises less ends the search


def fit_curve(data: Labelled) -> Tensor:
    """Fit the curve by a penalised logistic regression on the pieces between its knots."""
    data = data.pooled()
    n_classes = max(2, data.classes)
    floor = 1 / (10 * data.labels.numel() * n_classes)
    fewer = data.sample(_MOST_POSITIONS)
    if fewer.has_positions():  # thinning may have kept only ignored positions
        data = fewer
    inverse = fit_inverse_temperature(data)
    middles, group_sizes = _rank_groups(n_classes, data.values.device)
    log_probs, weights = _label_and_group_log_probs(data, inverse, middles)
    lowest = _lowest_log_prob(log_probs)
    # The axes are: the coefficients; the label and then the groups of classes; the samples.
    features = torch.stack(_features(log_probs.double(), lowest))
    coefficients = _newton(
        label_features=features[:, 0],
        group_features=features[:, 1:].contiguous(),
        log_group_sizes=group_sizes.log()[:, None],
        weights=weights,
    )
    return torch.cat([coefficients.new_tensor([inverse, lowest, math.log(floor)]), coefficients])


def along_curve(logits: Tensor, curve: Tensor, multilabel: bool) -> Tensor:
    """Apply a fitted curve to ``(M, K)`` logits, and give logits of the same shape."""
    sigmoid = multilabel or logits.shape[1] == 1
    inverse, lowest, log_floor, *coefficients = curve.to(logits).unbind()
    class_logits = logits
    if sigmoid:
        class_logits = with_class_axis(logits.reshape(-1, 1))
    log_probs = _tempered_log_probs(class_logits, inverse)
    first_term, *other_terms = (
        coefficient * feature
        for coefficient, feature in zip(coefficients, _features(log_probs, lowest), strict=True)
    )
    log_ratio = sum(other_terms, first_term).log_softmax(dim=1) - log_floor  # log(p / floor)
    # This is log(1 + p / floor), written so that nothing overflows. Beyond a distance of 50 from
    # the floor, the second term is too small to matter.
    distance = log_ratio.abs().clamp(max=50)
    curved = log_ratio.clamp(min=0) + (-distance).exp().log1p()
    # That is flat far below the floor. A slight slope there keeps those classes' order in float32.
    depth_below_floor = (-log_ratio).clamp(min=0)
    curved = curved - _SLOPE_BELOW_FLOOR * depth_below_floor.log1p()
    if sigmoid:
        return (curved[:, 1] - curved[:, 0]).reshape(logits.shape)
    return curved + log_floor


class AfterCurve(Labelled):
    """Samples whose logits came out of the curve, and so have a temperature already.

    ``VectorScaling.learn`` checks for this type, and then fits no second temperature.
    """

    @classmethod
    def of(cls, data: Labelled, curve: Tensor, multilabel: bool) -> "AfterCurve":
        """Apply a fitted curve to every position of ``data``."""
        curved = data.mapped(lambda logits: along_curve(logits, curve, multilabel))
        return cls(**vars(curved))


def _rank_groups(n_classes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Group classes that are sorted in ascending order: singly at the top, coarsely further down.

    The fit then sums over the groups in place of all the classes. This gives the index of each
    group's middle class, which stands for the whole group, and the float64 size of each group.
    """
    edges = torch.arange(n_classes + 1)
    if n_classes > _MOST_RANKS:
        ranks = torch.logspace(0, math.log10(n_classes), _MOST_RANKS).round().long()
        ranks = torch.cat([ranks.new_zeros(1), ranks]).clamp(max=n_classes)
        edges = (n_classes - ranks).unique()
    edges = edges.to(device)
    first = edges[:-1]
    last = edges[1:] - 1
    return (first + last) // 2, edges.diff().double()


def _label_and_group_log_probs(
    data: Labelled, inverse: float, middles: Tensor
) -> tuple[Tensor, Tensor]:
    """Give the log-probabilities of the label and then of G groups, and the samples' weights.

    The log-probabilities are ``(1 + G, M)``, because sums over a short last axis are slow.
    """
    all_log_probs = []
    all_weights = []
    for logits, labels, weights in data.blocks():
        log_probs = _tempered_log_probs(with_class_axis(logits), inverse)
        of_groups = log_probs
        if len(middles) != log_probs.shape[1]:  # else each class is a group, in any order
            of_groups = sort_rows(log_probs)[:, middles]
        all_log_probs.append(torch.cat([log_probs.gather(1, labels[:, None]), of_groups], dim=1))
        if weights is None:
            weights = torch.ones_like(log_probs[:, 0]).double()
        all_weights.append(weights)
    return torch.cat(all_log_probs).T.contiguous(), torch.cat(all_weights)


def _tempered_log_probs(logits: Tensor, inverse: Tensor | float) -> Tensor:
    """Give the log-probabilities after the temperature 1 / ``inverse``, with -inf for zeros."""
    return (logits * inverse).log_softmax(dim=1).masked_fill(logits <= ZERO, -math.inf)


def _lowest_log_prob(log_probs: Tensor) -> float:
    """Choose the curve's ``lowest``, at which log-probabilities are cut off."""
    is_zero = log_probs <= ZERO
    if not is_zero.any():
        return _LOWEST_WITHOUT_ZEROS
    return max(_LOWEST_WITH_ZEROS, float(log_probs.masked_fill(is_zero, 0).min()))


def _features(log_probs: Tensor, lowest: Tensor | float) -> list[Tensor]:
    """Give what each coefficient multiplies, in the shape of ``log_probs``.

    The way from 0 down to a log-probability is split at the knots, into one negative length for
    each piece. The last feature is -1 for a probability of 0, and otherwise 0.
    """
    clamped = log_probs.clamp(min=lowest)
    edges = (-math.inf, *_KNOTS, 0.0)
    pieces = [clamped.clamp(low, high) - high for low, high in pairwise(edges)]
    return [*pieces, -(log_probs <= ZERO).to(log_probs.dtype)]


def _newton(
    label_features: Tensor, group_features: Tensor, log_group_sizes: Tensor, weights: Tensor
) -> Tensor:
    """Find the F coefficients of least penalised log loss, by Newton steps within lower bounds.

    For M samples and G groups of classes, the arguments are ``(F, M)``, ``(F, G, M)``, ``(G, 1)``
    and ``(M,)``.
    """
    identity = torch.eye(
        len(group_features), dtype=group_features.dtype, device=group_features.device
    )
    # The search starts at the bare temperature, [1, ..., 1, 0]: every slope is 1, and zeros lie at
    # the curve's value at ``lowest``.
    start = 1 - identity[-1]
    bends = identity.diff(dim=0)[:-1]  # each row takes the change of slope at one knot
    penalty = _BEND_PENALTY * bends.T @ bends + _SLOPE_PENALTY * identity
    penalty[-1, -1] = _ZERO_PENALTY
    lower_bounds = start * _LEAST_SLOPE  # the last one, for the level of zeros, is 0
    observed = label_features @ weights

    def loss_and_logits(coefficients: Tensor) -> tuple[Tensor, Tensor]:
        logits = torch.tensordot(coefficients, group_features, 1) + log_group_sizes
        log_loss = weights @ logits.logsumexp(dim=0) - coefficients @ observed
        change = coefficients - start
        return log_loss + change @ penalty @ change / 2, logits

    coefficients = start
    loss, logits = loss_and_logits(coefficients)
    for _ in range(_MOST_NEWTON_STEPS):
        probs = logits.softmax(dim=0)
        expected = (group_features * probs).sum(dim=1)
        gradient = expected @ weights - observed + penalty @ (coefficients - start)
        deviations = ((group_features - expected[:, None]) * (probs * weights).sqrt()).flatten(1)
        # A coefficient that presses against its bound stays out of the step.
        free = ((coefficients > lower_bounds) | (gradient < 0)).double()
        hessian = (deviations @ deviations.T + penalty) * free * free[:, None] + (1 - free).diag()
        step = torch.linalg.solve(hessian, gradient * free)
        is_promising = step @ gradient > _LEAST_GAIN
        if not is_promising:
            break
        for size in _STEP_SIZES:
            trial = (coefficients - size * step).maximum(lower_bounds)
            trial_loss, trial_logits = loss_and_logits(trial)
            if trial_loss < loss:
                break
        else:  # no size of step lowers the loss
            break
        coefficients = trial
        loss = trial_loss
        logits = trial_logits
    return coefficients
