"""An ``inverse_transform`` as the user gave it, in a form that can be saved and exported."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import transforms

from .._storage.settings import Configured, new_object
from .._torch.tensors import as_tensor, without_autocast

Step = list[Any]


class InverseTransform(Configured):
    """Steps that can be saved and exported, ``["affine", loc, scale]`` or ``["exp"]``.

    Without them it is a function of the user's, which is not saved.
    """

    function: Callable[[Tensor], Any] | None = None

    def __init__(self, steps: list[Step] | None) -> None:
        self.steps = steps

    def __repr__(self) -> str:
        return repr(self.steps if self.function is None else self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        return new_object, (type(self).__name__,), vars(self)  # by name, not by module

    @classmethod
    def read(cls, given: Any) -> "InverseTransform":
        """Of what the user passed."""
        if isinstance(given, cls):
            return given
        if not callable(given) or isinstance(given, type):
            raise TypeError(
                f"inverse_transform must be a function or a transform, such as "
                f"AffineTransform(mean, std) or ExpTransform(), got {given!r}."
            )
        own = cls(_steps(given))
        own.function = given if own.steps is None else None
        return own

    def __call__(self, values: Tensor) -> Tensor:
        """Float64 values that are shaped as the model's predictions, in the user's units."""
        mapped = values
        if self.function is not None:
            with without_autocast(values.device):
                mapped = as_tensor(self.function(values.clone()), "What inverse_transform gave")
        for name, *numbers in self.steps or ():
            if name == "exp":
                mapped = mapped.exp()
            else:
                loc, scale = (_constant(number, values) for number in numbers)
                mapped = loc + scale * mapped
        if mapped.shape != values.shape and mapped.shape != (1, *values.shape):
            raise ValueError(
                f"inverse_transform made shape {tuple(mapped.shape)} of {tuple(values.shape)}; "
                "expected the same. Give it one mean and spread, or one for each target."
            )
        return mapped.reshape(values.shape).to(values)


def _constant(number: Any, like: Tensor) -> Tensor:
    listed = number if isinstance(number, list) else [number]  # ONNX would round a bare number
    return torch.tensor(listed, dtype=torch.float64).to(like.device, non_blocking=True)


def _steps(transform: Any) -> list[Step] | None:
    kind = type(transform)
    if kind is transforms.ExpTransform:
        return [["exp"]]
    if kind is transforms.ComposeTransform:
        parts = [_steps(part) for part in transform.parts]
        return None if None in parts else [step for part in parts for step in part or ()]
    if kind is transforms.AffineTransform:
        return [["affine", *(value.tolist() for value in _numbers(transform))]]
    inverse = transform.inv if isinstance(transform, transforms.Transform) else None
    if type(inverse) is transforms.AffineTransform:
        loc, scale = _numbers(inverse)
        return [["affine", (-loc / scale).tolist(), (1 / scale).tolist()]]
    return None


def _numbers(affine: Any) -> list[Tensor]:
    found = [as_tensor(value, "AffineTransform's number") for value in (affine.loc, affine.scale)]
    if not all(value.isfinite().all() for value in found):
        raise ValueError(
            "inverse_transform has a loc or scale that is not finite. For targets with gaps, take "
            "the mean and the spread of those that are there."
        )
    return [value.detach().double() for value in found]
