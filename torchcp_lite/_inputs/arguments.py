"""Checks of arguments and values. Each error says what came, what was expected and what to do."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._errors import BadRowsError, NoRowsError, warn
from .._torch.tensors import ArrayLike, as_tensor, is_tracing

ADD_A_BATCH_AXIS = "If this is a single sample, add a batch axis, as x[None] does."
_HIGHEST_USUAL_ALPHA = 0.75

_Result = TypeVar("_Result")
_DOUBTS: ContextVar[list[Tensor] | None] = ContextVar("doubts", default=None)


def check_number(value: Any, name: str) -> float:
    """``value`` as the decimal that was typed: float32's 0.1 is 0.1, not 0.10000000149."""
    if type(value) is float:
        if torch.compiler.is_compiling():  # ranks need the number itself, not a symbol for it
            return float(torch.fx.experimental.symbolic_shapes.guard_scalar(value))
        return value
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.detach().cpu().numpy().reshape(())[()]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    return float(value) if isinstance(value, numbers.Rational) else float(str(value))


def check_rate(value: Any, name: str) -> float:
    """A number strictly between 0 and 1."""
    rate = check_number(value, name)
    if 0 < rate < 1:
        return rate
    hint = ""
    if name == "alpha" and 50 <= rate < 100:
        hint = f" For {rate:g}% coverage, pass alpha={(100 - rate) / 100:g}."
    elif 1 < rate < 100:
        hint = f" For {rate:g}%, pass {name}={rate / 100:g}."
    raise ValueError(f"{name} must lie strictly between 0 and 1, got {value!r}.{hint}")


def check_alpha(value: Any, name: str = "alpha") -> float:
    """Check a miss rate, and warn of one so high that the coverage was probably meant."""
    alpha = check_rate(value, name)
    if alpha > _HIGHEST_USUAL_ALPHA:
        warn(
            f"{name} is the miss rate, so {name}={alpha:g} asks for a coverage of only "
            f"{1 - alpha:.3g}. For a coverage of {alpha:g}, pass {name}={1 - alpha:.3g}."
        )
    return alpha


def check_positive(value: Any, name: str, *, or_zero: bool = False) -> float:
    """A finite number above zero."""
    number = check_number(value, name)
    if not math.isfinite(number) or number < 0 or (number == 0 and not or_zero):
        expected = "zero or more" if or_zero else "above zero"
        raise ValueError(f"{name} must be finite and {expected}, got {value!r}.")
    return number


def check_integer(value: Any, name: str, least: int | None = None, most: int | None = None) -> int:
    """A whole number from ``least`` to ``most``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}.")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} is {value:,}, past the limit of {most:,}. Use a smaller one.")
    return int(value)


def check_choice(value: str, name: str, choices: tuple[str, ...]) -> str:
    """One of a few words."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def check_class_axis(class_axis: object) -> int:
    """Refuse any class axis but 1 and -1."""
    if class_axis is True or class_axis not in (1, -1):
        raise ValueError(
            f"class_axis is {class_axis!r}; expected 1 for (N, K, ...) logits, or -1 for the "
            "(N, L, K) logits of tokens."
        )
    return 1 if class_axis == 1 else -1


def check_instance(value: Any, name: str, kind: type, example: str) -> None:
    """An instance of ``kind``, with a hint for the forgotten parentheses."""
    if isinstance(value, type) and issubclass(value, kind):
        raise TypeError(f"{name} is the class {value.__name__}; pass {value.__name__}() instead.")
    if not isinstance(value, kind):
        raise TypeError(
            f"{name} must be a {kind.__name__} such as {example}, got {type(value).__name__}."
        )


def in_class_order(values: Any, name: str) -> list[Any]:
    """One entry for each class, from any list, or from any mapping whose keys are the classes."""
    if isinstance(values, Mapping):
        by_class = {str(key): value for key, value in values.items()}
        if set(by_class) == set(map(str, range(len(by_class)))):
            return [by_class[str(label)] for label in range(len(by_class))]
    elif not isinstance(values, str | set | frozenset) and isinstance(values, Iterable):
        return list(values)
    raise TypeError(
        f"{name} must be a list in class order, or a mapping from 0, 1, ...; got {values!r}."
    )


def check_rows(output: Tensor, target: Tensor, name: str = "output") -> None:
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
        raise NoRowsError(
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


def is_put_off(values: Tensor, doubt: Callable[[], Tensor]) -> bool:
    """Within :func:`with_one_wait`, note the ``doubt`` about values on a device for later."""
    if values.is_cpu or is_tracing() or (doubts := _DOUBTS.get()) is None:
        return False
    doubts.append(doubt())
    return True


def refuse_rows(bad: Tensor, problem: str, remedy: str) -> None:
    """Raise if any entry of ``bad`` is set, with the count of such rows and the first."""
    if not is_put_off(bad, bad.any) and bad.any():
        found = bad.reshape(bad.shape[0], -1).any(dim=1).nonzero()[:, 0]
        raise BadRowsError(problem, len(found), int(found[0]), remedy)


def all_finite(values: Tensor) -> bool:
    """A one-pass screen. False means "look closer": the sum may only have overflowed."""
    if not values.is_floating_point():
        return True
    total = values.detach().sum()
    return is_put_off(total, lambda: ~total.isfinite()) or math.isfinite(total)


def refuse_nan(values: Tensor, name: str) -> None:
    """No NaN."""
    if not is_put_off(values, lambda: values.sum().isnan()) and not all_finite(values):
        refuse_rows(values.isnan(), f"{name} is NaN", "Drop those samples, or mend what made them.")


def refuse_non_finite(values: Tensor, name: str) -> None:
    """No NaN and no infinity."""
    if not all_finite(values):
        refuse_nan(values, name)
        refuse_rows(values.isinf(), f"{name} is infinite", "Expected finite numbers.")


def one_per_row(value: ArrayLike, name: str, like: Tensor) -> Tensor:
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
    column = one_per_row(weights, "weights", like).detach().to(torch.float64)
    refuse_non_finite(column, "weights")
    refuse_rows(column < 0, "weights is negative", "Expected weights of zero or more.")
    return column
