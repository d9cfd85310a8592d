"""Logits and probabilities: converting between them, and telling when one is the other."""

import math
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from .._errors import refuse_or_warn, warn
from .._math.arrays import classes_last, indices_between, log_sigmoid
from .._torch.tensors import ArrayLike, as_float, is_readable, on_device_of, widen
from .arguments import ADD_A_BATCH_AXIS, all_finite, refuse_nan, refuse_rows
from .logit_checks import is_mistaken

#: A logit further below the largest is a mask, such as -inf or -1e4: its class is impossible.
MASK_GAP = 5000.0
_RANGE_SLACK = 1e-3  # saved softmax outputs reach 1.00001
_SUM_SLACK = 0.02  # bfloat16 rows
_PRINTED_STEPS = (1e-2, 1e-3, 1e-4)
_MANY_CLASSES = 20  # so many logits never all lie between 0 and 1 and sum to about 1
_FEWEST_PROOFS = 8  # at prediction, fewer free values may sum to 1 by chance
_MANY_VALUES = 200  # so many single logits never fill [0, 1] and yet keep within it
_LIKE_PROBABILITIES = (
    "These logits look like probabilities. If they are, convert with to_logits(probs), or pass "
    "from_logits=False to the wrapper, callback, metric or compare."
)


def is_sigmoid(values: Tensor, multilabel: bool = False) -> bool:
    """Whether each value stands alone, or shares a softmax along the class axis."""
    return multilabel or values.ndim == 1 or values.shape[1] == 1


def to_logits(probs: ArrayLike, *, multilabel: bool = False) -> Tensor:
    """Logits that give back ``probs``. A probability of zero becomes ``-inf``, which is legal.

    Args:
        probs: ``(N, K, ...)`` probabilities, or the positive class's, ``(N,)`` or ``(N, 1)``.
        multilabel: Each entry is the probability of its own label.

    Example:
        >>> to_logits([0.5, 0.0]).tolist()
        [0.0, -inf]
    """
    values = as_float(probs, "probs")
    check_has_rows(values, "probs")
    check_probabilities(values, multilabel, "If these are logits already, use them as they are.")
    return on_device_of(probs, unchecked_logits(values, multilabel))


def unchecked_logits(probs: Tensor, multilabel: bool) -> Tensor:
    """:func:`to_logits` without a look at the values, for prediction."""
    if is_sigmoid(probs, multilabel):
        probs = probs.clamp(0, 1)
        return probs.log() - (-probs).log1p()
    return probs.clamp(min=0).log()


def to_probs(logits: Tensor, multilabel: bool = False) -> Tensor:
    """Probabilities in the shape of ``logits``."""
    return logits.sigmoid() if is_sigmoid(logits, multilabel) else logits.softmax(dim=1)


def to_log_probs(logits: Tensor, sigmoid: bool) -> Tensor:
    """Their log-softmax; of logits that stand alone, log(1 − p) and log p along a first axis."""
    return log_sigmoid(torch.stack([-logits, logits])) if sigmoid else logits.log_softmax(dim=1)


def with_class_axis(logits: Tensor) -> Tensor:
    """``(N, K, ...)`` with K ≥ 2: a single logit becomes two columns, and ±inf stays legal."""
    if logits.ndim == 1:
        logits = logits[:, None]
    if logits.shape[1] > 1:
        return logits
    return torch.cat([(-logits).clamp(max=0), logits.clamp(max=0)], dim=1)


def class_count(output: Tensor) -> int:
    """The size of the class axis: 1 for a single logit."""
    return 1 if output.ndim == 1 else int(output.shape[1])


def check_has_rows(values: Tensor, name: str) -> None:
    """There is a row axis, and something in each row."""
    if values.ndim == 0 or 0 in values.shape[1:]:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}; expected (N,) or (N, K, ...). "
            f"{ADD_A_BATCH_AXIS}"
        )


def check_same_classes(output: Tensor, fitted: int) -> None:
    """As many classes as at ``fit``."""
    if class_count(output) != fitted:
        raise ValueError(
            f"The output has shape {tuple(output.shape)}, with {class_count(output)} on the class "
            f"axis, but fit saw {fitted}. Use the same model, or fit again. {ADD_A_BATCH_AXIS}"
        )


def check_probabilities(probs: Tensor, multilabel: bool, remedy: str) -> None:
    """Within [0, 1] and, under a softmax, summing to 1."""
    if probs.numel() == 0:
        return
    probs = probs.detach()
    if not (float(probs.amin()) >= -_RANGE_SLACK and float(probs.amax()) <= 1 + _RANGE_SLACK):
        refuse_nan(probs, "The probability")
        outside = (probs < -_RANGE_SLACK) | (probs > 1 + _RANGE_SLACK)
        refuse_rows(outside, "Expected probabilities, but got values outside [0, 1]", remedy)
    if not is_sigmoid(probs, multilabel):
        refuse_rows(
            _bad_sums(probs),
            "The class probabilities do not sum to 1",
            f"For independent labels, pass multilabel=True. {remedy}",
        )


def _bad_sums(probs: Tensor) -> Tensor:
    """Where the classes do not sum to 1, allowing for values printed to a few decimals."""
    excess = probs.sum(dim=1).sub_(1)
    bad = excess.abs() > _SUM_SLACK
    for step in _PRINTED_STEPS if bad.any() else ():
        if ((probs / step).round() * step - probs).abs().amax() < 1e-6:
            # Each value moved by up to half a step, and a zero can only have been rounded down.
            raised = (probs > 0).sum(dim=1)
            too_low = (excess < -probs.shape[1] * step / 2 - 1e-6) | (raised == 0)
            return bad & (too_low | (excess > raised * step / 2 + 1e-6))
    return bad


def are_probabilities(probs: NDArray[Any]) -> bool:
    """Whether ``(N, K)`` rows pass :func:`check_probabilities`, at less cost."""
    values = probs.ravel(order="K")
    if not may_be_probabilities(values.item(values.argmin()), values.item(values.argmax())):
        return False
    errors = abs(probs.sum(axis=1) - 1)
    return bool(errors.item(errors.argmax()) <= _SUM_SLACK)


def check_logits(logits: Tensor, multilabel: bool = False) -> None:
    """No NaN, and under a softmax no row without a defined distribution."""
    if all_finite(logits):
        return
    refuse_nan(logits, "The output")
    if not is_sigmoid(logits, multilabel):
        refuse_rows(
            logits.amax(dim=1).isinf(),
            "The logits hold +inf, or nothing but -inf,",
            "Their softmax is undefined. If to_logits made them of sigmoids that were rounded to 0 "
            "or 1, ask the model for its logits instead. Otherwise it may have overflowed.",
        )


def check_not_probabilities(
    logits: Tensor, multilabel: bool = False, *, any_scale: bool = False
) -> None:
    """Refuse the outputs of a softmax or a sigmoid in place of logits.

    A few single logits between 0 and 1 may be just that, and so only get a warning. With
    ``any_scale`` the caller's result is right for any increasing score, and they get neither.
    """
    head = logits[: max(1, 4096 // math.prod(logits.shape[1:]), min(16, len(logits)))].float()
    if head.numel() == 0 or not (head.amin() >= 0 and head.amax() <= 1 + _RANGE_SLACK):
        return
    if not is_sigmoid(head, multilabel):
        if not _bad_sums(head).any() and ((sure := _sum_beyond_chance(head)) or not any_scale):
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


def probability_rows(logits: Tensor, multilabel: bool) -> Tensor:
    """``(N,)``: which rows could be probabilities."""
    if not is_readable(logits):
        return _all_probabilities(logits, multilabel)
    # A few values rule out most rows.
    some = (
        logits[:, None]
        if logits.ndim == 1
        else logits.as_strided(logits.shape[:2], logits.stride()[:2])
    )
    found = indices_between(widen(some[:, 0].detach()), 0, 1 + _RANGE_SLACK)
    found = found[_all_probabilities(some[:, -4:].index_select(0, found), True)]
    found = found[_all_probabilities(logits[found], multilabel)]
    return torch.zeros(len(logits), dtype=torch.bool, device="cpu").index_fill_(0, found, True)


def _all_probabilities(logits: Tensor, multilabel: bool) -> Tensor:
    values = logits.reshape(len(logits), 1, 1) if logits.ndim == 1 else logits[..., None]
    found = (values.amin(dim=1) >= 0) & (values.amax(dim=1) <= 1 + _RANGE_SLACK)
    if not is_sigmoid(logits, multilabel):
        found &= (values.sum(dim=1, dtype=torch.float32) - 1).abs() <= _SUM_SLACK
    return found.flatten(1).all(dim=1)


def may_be_probabilities(one: float, other: float) -> bool:
    """Whether two values leave it open that their row holds probabilities."""
    return 0 <= one <= 1 + _RANGE_SLACK and 0 <= other <= 1 + _RANGE_SLACK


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
        logits, usual_share, lambda z: probability_rows(z, multilabel), beyond_chance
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
