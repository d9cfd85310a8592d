"""Noticing probabilities that were passed in place of logits, at ``fit`` and at prediction.

Real logits may lie between 0 and 1 by chance, so a check raises only where chance is ruled out, and
otherwise warns or stays silent. At ``fit`` there are many samples to judge by, but a prediction may
have only one. So the fit records its share of *suspects*, the samples that look like probabilities,
and a later batch is judged by how unlikely it is at that share.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._errors import refuse_or_warn, warn
from .._math.arrays import classes_last, indices_between
from .._torch.tensors import at_least_float32, is_readable
from .logits import RANGE_SLACK, SUM_SLACK, bad_sums, is_sigmoid, may_be_probabilities

_LIKE_PROBABILITIES = (
    "These logits look like probabilities. If they are, convert with to_logits(probs), or pass "
    "from_logits=False to the wrapper, callback, metric or compare."
)

#: A first look reads about this many values.
_PROBED_VALUES = 4096
#: At ``fit``, it reads at least this many samples, however large they are.
_LEAST_PROBED_SAMPLES = 16

# What counts as evidence of a softmax.
_MANY_CLASSES = 20  # this many logits never all lie between 0 and 1 and sum to about 1
_LEAST_FREE_VALUES = 8  # at prediction, fewer values may sum to 1 by chance

# What counts as evidence of a sigmoid.
_LEAST_VALUES = 8  # at fit, fewer values in [0, 1] do not even get a warning
_MANY_VALUES = 200  # this many single logits never fill [0, 1] and yet keep within it
_MANY_DISTINCT_VALUES = 32  # this many logits of one sample never all lie in [0, 1]
_FULL_SPAN = 0.9  # values that span more than this fill [0, 1]

# Judging a batch by the share of suspects at fit.
_MOST_CHANCE = 1e-6  # the highest chance of a false alarm in one call
_COMMON_SHARE = 0.8  # where suspects were more common than this, they tell nothing
_RARE_SHARE = 0.1  # where suspects were rarer than this, a single one may be proof
_MOST_SAMPLES = 64  # no more samples are needed to rule out chance
_LEAST_SAMPLES = 8  # fewer samples may be views of one image, or moments of one series
_COMPARED_VALUES = 8  # this many values of a sample tell it from a repeat of another


# At fit


def check_not_probabilities(
    logits: Tensor, multilabel: bool = False, *, any_scale: bool = False
) -> None:
    """Refuse the outputs of a softmax or a sigmoid in place of logits, or warn if it is unsure.

    ``any_scale`` says that values in [0, 1] are no reason for alarm, as when the caller works on
    any score that rises with the probability. Then only what is surely a softmax's output is
    refused, and there is no warning.
    """
    values_per_sample = math.prod(logits.shape[1:])
    n_probed = max(_PROBED_VALUES // values_per_sample, _LEAST_PROBED_SAMPLES)
    probed = logits[:n_probed].float()
    if probed.numel() == 0 or not (probed.amin() >= 0 and probed.amax() <= 1 + RANGE_SLACK):
        return
    if is_sigmoid(probed, multilabel):
        if any_scale or probed.numel() < _LEAST_VALUES:
            return
        lowest, highest = logits.aminmax()
        if may_be_probabilities(float(lowest), float(highest)):
            _report_sigmoid(logits)
    elif not bad_sums(probed).any():
        sure = _sum_beyond_chance(probed)
        if sure or not any_scale:
            _report_softmax(sure=sure)


def look_like_probabilities(logits: Tensor, multilabel: bool) -> Tensor:
    """Mark the samples whose logits could all be probabilities, as ``(N,)`` bools."""
    if not is_readable(logits):
        return _all_probabilities(logits, multilabel)
    if logits.ndim == 1:
        first_position = logits[:, None]
    else:  # an (N, K) view of each sample's first pixel or token, for any number of axes
        first_position = logits.as_strided(logits.shape[:2], logits.stride()[:2])
    # The first class rules out most samples, and the last few classes nearly all the rest.
    suspects = indices_between(at_least_float32(first_position[:, 0].detach()), 0, 1 + RANGE_SLACK)
    last_classes = first_position[:, -4:].index_select(0, suspects)
    # A few of the classes need not sum to 1, so multilabel=True has only their range checked.
    suspects = suspects[_all_probabilities(last_classes, multilabel=True)]
    suspects = suspects[_all_probabilities(logits[suspects], multilabel)]
    return torch.zeros(len(logits), dtype=torch.bool, device="cpu").index_fill_(0, suspects, True)


def _all_probabilities(logits: Tensor, multilabel: bool) -> Tensor:
    """Do what :func:`look_like_probabilities` does, by reading every value."""
    # The values get a class axis and at least one axis of positions.
    values = logits.reshape(len(logits), 1, 1) if logits.ndim == 1 else logits[..., None]
    is_suspect = (values.amin(dim=1) >= 0) & (values.amax(dim=1) <= 1 + RANGE_SLACK)
    if not is_sigmoid(logits, multilabel):
        is_suspect &= (values.sum(dim=1, dtype=torch.float32) - 1).abs() <= SUM_SLACK
    return is_suspect.flatten(1).all(dim=1)


def suspect_share(suspects: Tensor) -> float:
    """Estimate the share of samples that look wrong, from ``(N,)`` bools.

    One suspect and one other sample are added, so that the share is never 0 or 1.
    """
    return (int(suspects.sum()) + 1) / (len(suspects) + 2)


# At prediction


def check_still_logits(logits: Tensor, multilabel: bool, usual_share: float | None) -> None:
    """Raise or warn if new logits look like probabilities, and those at ``fit`` did not.

    ``usual_share`` is the :func:`suspect_share` of the fit, if that is known.
    """
    if usual_share is None or not is_readable(logits) or logits.numel() == 0:
        return
    # Four values nearly always rule out probabilities, and one strided view is the cheapest way to
    # read them. They are the first sample's first classes, or of (N,) logits the first samples.
    axis = min(1, logits.ndim - 1)
    first = logits.as_strided((min(4, logits.shape[axis]),), (logits.stride(axis),)).tolist()
    if not may_be_probabilities(min(first), max(first)):
        return

    def suspects(values: Tensor) -> Tensor:
        return look_like_probabilities(values, multilabel)

    def beyond_chance(values: Tensor) -> bool:
        if is_sigmoid(values, multilabel):
            first_values = values[0].flatten()[: 8 * _MANY_DISTINCT_VALUES]
            return len(first_values.unique()) >= _MANY_DISTINCT_VALUES
        return _sum_exactly(values)

    if not all_look_wrong(logits, usual_share, suspects, beyond_chance):
        return
    if not is_sigmoid(logits, multilabel):
        n_free_values = logits.numel() - logits[:, 0].numel()  # the sum fixes one class
        sure = n_free_values >= _LEAST_FREE_VALUES and _sum_beyond_chance(logits.detach())
        _report_softmax(sure=sure)
    elif not _may_be_in_range_by_chance(logits):
        _report_sigmoid(logits)


def all_look_wrong(
    output: Tensor,
    usual_share: float | None,
    suspects: Callable[[Tensor], Tensor],
    beyond_chance: Callable[[Tensor], bool] | None = None,
) -> bool:
    """Tell whether every sample of a batch looks wrong, and they are too many for chance.

    It is False where a look at the values would cost a wait for the device.

    Args:
        output: New outputs.
        usual_share: The :func:`suspect_share` of the fit, if that is known.
        suspects: Marks the samples that look wrong.
        beyond_chance: Tells whether such samples are proof enough, however few they are.
    """
    if usual_share is None or usual_share > _COMMON_SHARE:
        return False
    if not is_readable(output) or len(output) == 0:
        return False
    output = output.detach()
    if not suspects(output[:1]):  # one sample nearly always settles it
        return False
    if not suspects(output).all():
        return False
    n_distinct = _count_distinct(output[:_MOST_SAMPLES])
    if n_distinct >= _LEAST_SAMPLES and usual_share**n_distinct < _MOST_CHANCE:
        return True
    if beyond_chance is None:
        return False
    return usual_share < _RARE_SHARE and beyond_chance(output)


def _count_distinct(output: Tensor) -> int:
    """Count the samples that differ in their first few values."""
    first_values = output.reshape(len(output), -1)[:, :_COMPARED_VALUES]
    return len(first_values.double().unique(dim=0))


def _may_be_in_range_by_chance(logits: Tensor) -> bool:
    """Tell whether real logits of a sigmoid may all have fallen within [0, 1] by chance.

    They may if they are few, nearly equal, or a series in which each lies close to the one before.
    """
    values = logits.detach().flatten()[:_PROBED_VALUES].double()
    many_fill_the_range = len(values) >= 64 and values.max() - values.min() > _FULL_SPAN
    if many_fill_the_range:
        return False
    log_odds = values.logit(eps=1e-12)
    # For independent samples, the mean squared difference between neighbours is twice the variance
    # (von Neumann's ratio). In a series it is far less.
    are_in_series = log_odds.diff().square().mean() < 0.7 * log_odds.var()
    are_alike = log_odds.std() < 0.25
    are_few = len(values) < 24
    return bool(are_few or are_alike or are_in_series)


# Weighing the evidence, and reporting it


def _sum_beyond_chance(values: Tensor) -> bool:
    """Tell whether the classes sum to 1 exactly, or far more closely than the values vary."""
    values = classes_last(values).float()
    if values.shape[1] >= _MANY_CLASSES or _sum_exactly(values):
        return True
    spread = (values.amax(dim=0) - values.amin(dim=0)).amax()
    mean_error = (values.sum(dim=1) - 1).abs().mean()
    return bool(mean_error < 0.1 * spread - 0.01)


def _sum_exactly(values: Tensor) -> bool:
    """Tell whether the classes sum to 1 within the rounding of float32."""
    rounding = torch.finfo(torch.float32).eps * (2 + values.shape[1] ** 0.5)
    errors = (values.double().sum(dim=1) - 1).abs()
    return bool((errors <= rounding).all())


def _report_softmax(*, sure: bool) -> None:
    problem = _LIKE_PROBABILITIES
    if sure:
        problem += (
            " Their classes sum to 1; if they are logits all the same, pass their log_softmax."
        )
    refuse_or_warn(problem, sure=sure)


def _report_sigmoid(values: Tensor) -> None:
    """Refuse values in [0, 1] if they are many and fill it or crowd at an end, and else warn."""
    values = values.detach().float()
    span = float(values.amax() - values.amin())
    share_near_an_end = float(((values - 0.5).abs() > 0.4).float().mean())
    press_against_an_end = span > 0.5 and share_near_an_end > 0.1
    fill_the_range = span > _FULL_SPAN or press_against_an_end
    if values.numel() < _MANY_VALUES or not fill_the_range:
        warn(_LIKE_PROBABILITIES)
        return
    raise ValueError(
        f"{_LIKE_PROBABILITIES} They fill the range from 0 to 1, as a sigmoid's do. If they are "
        "similarities or other scores, put PlattScaling() first, which takes any scale."
    )
