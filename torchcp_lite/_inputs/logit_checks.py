"""Telling, at prediction, outputs of the wrong kind from those that only look so by chance."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._errors import refuse_or_warn, warn
from .._math.arrays import classes_last, indices_between
from .._torch.tensors import is_readable, widen
from .logits import RANGE_SLACK, SUM_SLACK, bad_sums, is_sigmoid, may_be_probabilities

_MOST_CHANCE = 1e-6  # of a false alarm, for each call
_MOST_ROWS = 64
_LEAST_ROWS = 8  # fewer may be views of one image, or moments of one series


def suspect_share(suspects: Tensor) -> float:
    """The share of rows that look wrong at ``fit``, which is never taken to be 0."""
    return (int(suspects.sum()) + 1) / (len(suspects) + 2)


def is_mistaken(
    output: Tensor,
    usual_share: float | None,
    suspects: Callable[[Tensor], Tensor],
    beyond_chance: Callable[[Tensor], bool] | None = None,
) -> bool:
    """Whether all rows look wrong, and too many for chance. False where looking would cost a wait.

    Args:
        output: New outputs.
        usual_share: :func:`suspect_share` at ``fit``, if that is known.
        suspects: Which rows look wrong.
        beyond_chance: Whether one such row is proof enough.
    """
    if usual_share is None or usual_share > 0.8 or not is_readable(output) or len(output) == 0:
        return False
    output = output.detach()
    if not (suspects(output[:1]) and suspects(output).all()):
        return False
    first = output[:_MOST_ROWS]
    distinct = len(first.reshape(len(first), -1)[:, :8].double().unique(dim=0))
    if distinct >= _LEAST_ROWS and usual_share**distinct < _MOST_CHANCE:
        return True
    return usual_share < 0.1 and beyond_chance is not None and beyond_chance(output)


_MANY_CLASSES = 20  # so many logits never all lie between 0 and 1 and sum to about 1
_FEWEST_PROOFS = 8  # at prediction, fewer free values may sum to 1 by chance
_MANY_VALUES = 200  # so many single logits never fill [0, 1] and yet keep within it
_LIKE_PROBABILITIES = (
    "These logits look like probabilities. If they are, convert with to_logits(probs), or pass "
    "from_logits=False to the wrapper, callback, metric or compare."
)


def check_not_probabilities(
    logits: Tensor, multilabel: bool = False, *, any_scale: bool = False
) -> None:
    """Refuse the outputs of a softmax or a sigmoid in place of logits.

    A few single logits between 0 and 1 may be just that, and so only get a warning. With
    ``any_scale`` the caller's result is right for any increasing score, and they get neither.
    """
    head = logits[: max(1, 4096 // math.prod(logits.shape[1:]), min(16, len(logits)))].float()
    if head.numel() == 0 or not (head.amin() >= 0 and head.amax() <= 1 + RANGE_SLACK):
        return
    if not is_sigmoid(head, multilabel):
        if not bad_sums(head).any() and ((sure := _sum_beyond_chance(head)) or not any_scale):
            _report_softmax(sure=sure)
    elif (
        not any_scale and head.numel() >= 8 and may_be_probabilities(*map(float, logits.aminmax()))
    ):
        _report_sigmoid(logits)


def _sum_exactly(values: Tensor) -> bool:
    rounding = torch.finfo(torch.float32).eps * (2 + values.shape[1] ** 0.5)
    return bool(((values.double().sum(dim=1) - 1).abs() <= rounding).all())


def _sum_beyond_chance(values: Tensor) -> bool:
    """Whether the sums keep to 1 exactly, or at least far more closely than the values vary."""
    values = classes_last(values).float()
    spread = (values.amax(dim=0) - values.amin(dim=0)).amax()
    if values.shape[1] >= _MANY_CLASSES:
        return True
    return _sum_exactly(values) or bool((values.sum(dim=1) - 1).abs().mean() < 0.1 * spread - 0.01)


def _report_sigmoid(values: Tensor) -> None:
    """Refuse values in [0, 1] if they are many and press against its ends, and else warn."""
    values = values.detach().float()
    span = float(values.amax() - values.amin())
    near_an_end = float(((values - 0.5).abs() > 0.4).float().mean())
    fills = span > 0.9 or (span > 0.5 and near_an_end > 0.1)
    if values.numel() < _MANY_VALUES or not fills:
        warn(_LIKE_PROBABILITIES)
        return
    raise ValueError(
        f"{_LIKE_PROBABILITIES} They fill the range from 0 to 1, as a sigmoid's do. If they are "
        "similarities or other scores, put PlattScaling() first, which takes any scale."
    )


def _report_softmax(*, sure: bool) -> None:
    proof = " Their classes sum to 1; if they are logits all the same, pass their log_softmax."
    refuse_or_warn(_LIKE_PROBABILITIES + proof * sure, sure=sure)


def look_like_probabilities(logits: Tensor, multilabel: bool) -> Tensor:
    """``(N,)``: which rows could be probabilities."""
    if not is_readable(logits):
        return _all_probabilities(logits, multilabel)
    # A few values rule out most rows.
    some = (
        logits[:, None]
        if logits.ndim == 1
        else logits.as_strided(logits.shape[:2], logits.stride()[:2])
    )
    found = indices_between(widen(some[:, 0].detach()), 0, 1 + RANGE_SLACK)
    found = found[_all_probabilities(some[:, -4:].index_select(0, found), True)]
    found = found[_all_probabilities(logits[found], multilabel)]
    return torch.zeros(len(logits), dtype=torch.bool, device="cpu").index_fill_(0, found, True)


def _all_probabilities(logits: Tensor, multilabel: bool) -> Tensor:
    values = logits.reshape(len(logits), 1, 1) if logits.ndim == 1 else logits[..., None]
    found = (values.amin(dim=1) >= 0) & (values.amax(dim=1) <= 1 + RANGE_SLACK)
    if not is_sigmoid(logits, multilabel):
        found &= (values.sum(dim=1, dtype=torch.float32) - 1).abs() <= SUM_SLACK
    return found.flatten(1).all(dim=1)


def check_still_logits(logits: Tensor, multilabel: bool, usual_share: float | None) -> None:
    """Object at prediction where the logits look like probabilities, unlike those at ``fit``."""
    if usual_share is None or not (is_readable(logits) and logits.numel()):
        return
    axis = min(1, logits.ndim - 1)
    first = logits.as_strided((min(4, logits.shape[axis]),), (logits.stride(axis),)).tolist()
    if not may_be_probabilities(min(first), max(first)):  # as nearly always, and cheap to see
        return

    def beyond_chance(values: Tensor) -> bool:
        if is_sigmoid(values, multilabel):
            return len(values[0].flatten()[:256].unique()) >= 32
        return _sum_exactly(values)

    if not is_mistaken(
        logits, usual_share, lambda z: look_like_probabilities(z, multilabel), beyond_chance
    ):
        return
    if not is_sigmoid(logits, multilabel):
        free_values = logits.numel() - logits[:, 0].numel()
        _report_softmax(sure=free_values >= _FEWEST_PROOFS and _sum_beyond_chance(logits.detach()))
    elif not _looks_autocorrelated(logits):
        _report_sigmoid(logits)


def _looks_autocorrelated(values: Tensor) -> bool:
    """Whether single logits may all lie in [0, 1] because they are few, alike or in a series."""
    values = values.detach().flatten()[:4096].double()
    if len(values) >= 64 and values.max() - values.min() > 0.9:
        return False
    log_odds = values.logit(1e-12)
    # Independent rows give a mean squared step of twice their variance (von Neumann's ratio).
    in_series = log_odds.diff().square().mean() < 0.7 * log_odds.var()
    return len(values) < 24 or bool(log_odds.std() < 0.25 or in_series)
