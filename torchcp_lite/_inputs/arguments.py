"""Checks of single arguments. Each error says what came, what was expected and what to do."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._errors import warn

#: Whoever passes a higher ``alpha`` has probably typed the coverage in its place.
_HIGHEST_USUAL_ALPHA = 0.75


def check_number(value: Any, name: str) -> float:
    """Give a number as the decimal that was typed: float32's 0.1 is 0.1, not 0.10000000149."""
    if type(value) is float:
        if torch.compiler.is_compiling():
            # A compiler may put a symbol in its place, but the conformal rank needs the number.
            return float(torch.fx.experimental.symbolic_shapes.guard_scalar(value))
        return value
    if isinstance(value, Tensor) and value.numel() == 1:
        if value.dtype == torch.bfloat16:  # NumPy has no such type
            value = value.float()
        value = value.detach().cpu().numpy().reshape(())[()]  # a NumPy scalar of the same dtype
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if isinstance(value, numbers.Rational):
        return float(value)
    # The text of a NumPy float is the shortest decimal that gives the same number in its dtype.
    return float(str(value))


def check_rate(value: Any, name: str) -> float:
    """Require a number strictly between 0 and 1, with a hint for one that is a percentage."""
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
    """Require a finite number above zero, or with ``or_zero`` one that is not negative."""
    number = check_number(value, name)
    if or_zero:
        expected = "zero or more"
        is_in_range = number >= 0
    else:
        expected = "above zero"
        is_in_range = number > 0
    if not (math.isfinite(number) and is_in_range):
        raise ValueError(f"{name} must be finite and {expected}, got {value!r}.")
    return number


def check_integer(value: Any, name: str, least: int | None = None, most: int | None = None) -> int:
    """Require a whole number from ``least`` to ``most``, both included."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}.")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} is {value:,}, past the limit of {most:,}. Use a smaller one.")
    return int(value)


def check_choice(value: str, name: str, choices: tuple[str, ...]) -> str:
    """Require one of a few words."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def check_class_axis(class_axis: object) -> int:
    """Refuse any class axis but 1 and -1."""
    if class_axis is True or class_axis not in (1, -1):  # True would pass as equal to 1
        raise ValueError(
            f"class_axis is {class_axis!r}; expected 1 for (N, K, ...) logits, or -1 for the "
            "(N, L, K) logits of tokens."
        )
    if class_axis == 1:
        return 1
    return -1


def check_instance(value: Any, name: str, kind: type, example: str) -> None:
    """Require an instance of ``kind``, with a hint for a class whose parentheses were forgotten."""
    if isinstance(value, type) and issubclass(value, kind):
        raise TypeError(f"{name} is the class {value.__name__}; pass {value.__name__}() instead.")
    if not isinstance(value, kind):
        raise TypeError(
            f"{name} must be a {kind.__name__} such as {example}, got {type(value).__name__}."
        )


def in_class_order(values: Any, name: str) -> list[Any]:
    """List an entry for each class, from a sequence or from a mapping whose keys are 0, 1, ..."""
    if isinstance(values, Mapping):
        by_class = {str(key): value for key, value in values.items()}
        labels = [str(label) for label in range(len(by_class))]
        if set(by_class) == set(labels):
            return [by_class[label] for label in labels]
    elif not isinstance(values, str | set | frozenset) and isinstance(values, Iterable):
        return list(values)
    raise TypeError(
        f"{name} must be a list in class order, or a mapping from 0, 1, ...; got {values!r}."
    )
