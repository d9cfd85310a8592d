"""Checks of the values that users pass for each sample, which wait for a device only once."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch import Tensor

from .._errors import BadSamplesError, NoSamplesError
from .._torch.tensors import ArrayLike, as_tensor, is_readable, is_tracing

ADD_A_BATCH_AXIS = "If this is a single sample, add a batch axis, as x[None] does."
_Result = TypeVar("_Result")
_DOUBTS: ContextVar[list[Tensor] | None] = ContextVar("doubts", default=None)


def check_same_length(output: Tensor, target: Tensor, name: str = "output") -> None:
    """Both have a row axis, of one length."""
    for label, tensor in ((name, output), ("target", target)):
        if tensor.ndim == 0:
            raise ValueError(
                f"{label} is a single number; expected one entry for each sample. "
                f"{ADD_A_BATCH_AXIS}"
            )
    if output.shape[0] != target.shape[0]:
        raise ValueError(
            f"{name} has {output.shape[0]} samples but target has {target.shape[0]}; "
            f"pass one target for each sample. {ADD_A_BATCH_AXIS}"
        )


def check_not_empty(rows: int) -> None:
    """There is something to learn from."""
    if rows == 0:
        raise NoSamplesError(
            "Got no samples; expected at least one labelled sample. Is the data empty?"
        )


def with_one_wait(work: Callable[[], _Result], device: torch.device) -> _Result:
    """Run ``work`` with its checks put off, so that the host waits once for the device.

    If one of them would have looked closer, ``work`` runs again and they do.
    """
    if device.type == "cpu":
        return work()
    doubts: list[Tensor] = []
    token = _DOUBTS.set(doubts)
    try:
        result = work()
    except Exception:  # perhaps from values that a check would have refused
        doubts = [torch.ones((), dtype=torch.bool)]
    finally:
        _DOUBTS.reset(token)
    return work() if doubts and torch.stack(doubts).any() else result


def defer_check(values: Tensor, doubt: Callable[[], Tensor]) -> bool:
    """Within :func:`with_one_wait`, note the ``doubt`` about values on a device for later."""
    if values.is_cpu or is_tracing() or (doubts := _DOUBTS.get()) is None:
        return False
    doubts.append(doubt())
    return True


def refuse_samples(bad: Tensor, problem: str, remedy: str) -> None:
    """Raise if any entry of ``bad`` is set, with the count of such rows and the first."""
    if not defer_check(bad, bad.any) and bad.any():
        found = bad.reshape(bad.shape[0], -1).any(dim=1).nonzero()[:, 0]
        raise BadSamplesError(problem, len(found), int(found[0]), remedy)


def all_finite(values: Tensor) -> bool:
    """A one-pass screen. False means "look closer": the sum may only have overflowed."""
    if not values.is_floating_point():
        return True
    total = values.detach().sum()
    return defer_check(total, lambda: ~total.isfinite()) or math.isfinite(total)


def refuse_nan(values: Tensor, name: str) -> None:
    """No NaN."""
    if not defer_check(values, lambda: values.sum().isnan()) and not all_finite(values):
        refuse_samples(
            values.isnan(), f"{name} is NaN", "Drop those samples, or mend what made them."
        )


def refuse_non_finite(values: Tensor, name: str) -> None:
    """No NaN and no infinity."""
    if not all_finite(values):
        refuse_nan(values, name)
        refuse_samples(values.isinf(), f"{name} is infinite", "Expected finite numbers.")


def one_per_sample(value: ArrayLike, name: str, like: Tensor) -> Tensor:
    """``value`` as an ``(N,)`` tensor on the device of ``like``."""
    column = as_tensor(value, name)
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    if column.ndim != 1 or column.shape[0] != like.shape[0]:
        raise ValueError(
            f"{name} has shape {tuple(column.shape)}; expected ({like.shape[0]},), one per sample."
        )
    return column.to(like.device)


def check_weights(weights: ArrayLike, like: Tensor) -> Tensor:
    """One finite, non-negative float64 weight for each row of ``like``."""
    column = one_per_sample(weights, "weights", like).detach().to(torch.float64)
    refuse_non_finite(column, "weights")
    refuse_samples(column < 0, "weights is negative", "Expected weights of zero or more.")
    return column


def check_sample_axis(values: Tensor, name: str) -> None:
    """There is a row axis, and something in each row."""
    if values.ndim == 0 or 0 in values.shape[1:]:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}; expected (N,) or (N, K, ...). "
            f"{ADD_A_BATCH_AXIS}"
        )


def read_draws(u: ArrayLike, like: Tensor) -> Tensor:
    """The caller's ``u``, as one draw for each row of ``like``."""
    if isinstance(u, (int, float)):
        u = torch.full((like.shape[0],), float(u), dtype=torch.float64, device=like.device)
    draws = one_per_sample(u, "u", like)
    if is_readable(draws) and not ((draws >= 0) & (draws <= 1)).all():
        raise ValueError("u has values outside [0, 1]; expected uniform draws, as from torch.rand.")
    return draws


def one_draw(u: ArrayLike | None) -> float | None:
    """:func:`read_draws` for a single row on the CPU."""
    return None if u is None else read_draws(u, torch.empty(1, device="cpu")).item()
