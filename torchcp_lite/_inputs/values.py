"""Checks of the values and shapes that users pass for each sample.

To look at a value on a GPU, the host must wait for it. So within :func:`with_one_wait` a check only
notes a *doubt*, a bool on the device, and all the doubts of a batch are read together at its end.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch import Tensor

from .._errors import BadSamplesError, NoSamplesError
from .._torch.tensors import ArrayLike, as_tensor, is_readable, is_tracing

_Result = TypeVar("_Result")

ADD_A_BATCH_AXIS = "If this is a single sample, add a batch axis, as x[None] does."
#: The doubts noted so far within :func:`with_one_wait`, and None outside it.
_DOUBTS: ContextVar[list[Tensor] | None] = ContextVar("doubts", default=None)


# Values


def refuse_samples(bad: Tensor, problem: str, remedy: str) -> None:
    """Raise if any entry of the ``(N, ...)`` mask ``bad`` is set, and say in which samples."""
    if defer_check(bad, bad.any) or not bad.any():
        return
    bad_samples = bad.reshape(bad.shape[0], -1).any(dim=1).nonzero()[:, 0]
    raise BadSamplesError(problem, len(bad_samples), int(bad_samples[0]), remedy)


def refuse_nan(values: Tensor, name: str) -> None:
    """Raise if any value is NaN."""
    if defer_check(values, lambda: values.sum().isnan()) or needs_no_closer_look(values):
        return
    refuse_samples(values.isnan(), f"{name} is NaN", "Drop those samples, or mend what made them.")


def refuse_non_finite(values: Tensor, name: str) -> None:
    """Raise if any value is NaN or infinite."""
    if not needs_no_closer_look(values):
        refuse_nan(values, name)
        refuse_samples(values.isinf(), f"{name} is infinite", "Expected finite numbers.")


def needs_no_closer_look(values: Tensor) -> bool:
    """Tell in one pass, by their sum, that the values need no closer look for NaN or infinity.

    False does not prove that they hold NaN or infinity, since the sum may only have overflowed.
    Where the check is deferred, the result is True, and :func:`with_one_wait` judges the sum later.
    """
    if not values.is_floating_point():
        return True
    total = values.detach().sum()
    if defer_check(total, lambda: ~total.isfinite()):
        return True
    return math.isfinite(total)


# Waiting for a device only once


def with_one_wait(work: Callable[[], _Result], device: torch.device) -> _Result:
    """Run ``work`` with its checks deferred, so that the host waits for the device only once.

    If any check had a doubt, or ``work`` raised, it runs a second time, with checks that look and
    raise at once. So ``work`` must be safe to run twice.
    """
    if device.type == "cpu":
        return work()
    doubts: list[Tensor] = []
    token = _DOUBTS.set(doubts)
    try:
        result = work()
        failed = False
    except Exception:  # perhaps from values that a check would have refused
        failed = True
    finally:
        _DOUBTS.reset(token)
    if failed or (doubts and torch.stack(doubts).any()):
        return work()
    return result


def defer_check(values: Tensor, doubt: Callable[[], Tensor]) -> bool:
    """Note a check of ``values`` for later if that saves a wait, and tell whether it was noted.

    It is noted only within :func:`with_one_wait`, for values on a device, and the caller then skips
    its own check. ``doubt`` gives a single bool on that device, which is true if the values need a
    closer look.
    """
    if values.is_cpu or is_tracing():
        return False
    doubts = _DOUBTS.get()
    if doubts is None:
        return False
    doubts.append(doubt())
    return True


# Shapes


def check_not_empty(n_samples: int) -> None:
    """Require a sample to learn from."""
    if n_samples == 0:
        raise NoSamplesError(
            "Got no samples; expected at least one labelled sample. Is the data empty?"
        )


def check_sample_axis(values: Tensor, name: str) -> None:
    """Require an axis of samples, and at least one value for each sample."""
    if values.ndim == 0 or 0 in values.shape[1:]:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}; expected (N,) or (N, K, ...). "
            f"{ADD_A_BATCH_AXIS}"
        )


def check_same_length(output: Tensor, target: Tensor, name: str = "output") -> None:
    """Require the same number of samples in both. ``name`` is what errors call the output."""
    for argument, tensor in ((name, output), ("target", target)):
        if tensor.ndim == 0:
            raise ValueError(
                f"{argument} is a single number; expected one entry for each sample. "
                f"{ADD_A_BATCH_AXIS}"
            )
    if output.shape[0] != target.shape[0]:
        raise ValueError(
            f"{name} has {output.shape[0]} samples but target has {target.shape[0]}; "
            f"pass one target for each sample. {ADD_A_BATCH_AXIS}"
        )


# Arguments with one number for each sample


def one_per_sample(value: ArrayLike, name: str, like: Tensor) -> Tensor:
    """Give ``value`` as an ``(N,)`` tensor, with the length and the device of ``like``."""
    column = as_tensor(value, name)
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    if column.ndim != 1 or column.shape[0] != like.shape[0]:
        raise ValueError(
            f"{name} has shape {tuple(column.shape)}; expected ({like.shape[0]},), one per sample."
        )
    return column.to(like.device)


def check_weights(weights: ArrayLike, like: Tensor) -> Tensor:
    """Give one finite, non-negative float64 weight for each sample of ``like``."""
    column = one_per_sample(weights, "weights", like).detach().to(torch.float64)
    refuse_non_finite(column, "weights")
    refuse_samples(column < 0, "weights is negative", "Expected weights of zero or more.")
    return column


def read_draws(u: ArrayLike, like: Tensor) -> Tensor:
    """Give ``u``, a user's uniform draws for a randomised score, as an ``(N,)`` tensor.

    There is one for each sample of ``like``. A single number serves for all the samples.
    """
    if isinstance(u, (int, float)):
        u = torch.full((like.shape[0],), float(u), dtype=torch.float64, device=like.device)
    draws = one_per_sample(u, "u", like)
    if is_readable(draws) and not ((draws >= 0) & (draws <= 1)).all():
        raise ValueError("u has values outside [0, 1]; expected uniform draws, as from torch.rand.")
    return draws


def one_draw(u: ArrayLike | None) -> float | None:
    """Give the caller's ``u``, if there is one, as the plain float for a single sample."""
    if u is None:
        return None
    return read_draws(u, torch.empty(1, device="cpu")).item()
