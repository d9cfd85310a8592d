"""An ``inverse_transform`` as the user gave it, in a form that can be saved and exported."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import transforms

from .._storage.settings import Configured, new_object
from .._torch.tensors import as_tensor, without_autocast

#: One operation of the map, as JSON holds it: ``["affine", loc, scale]`` or ``["exp"]``.
Step = list[Any]


class InverseTransform(Configured):
    """A map from the model's units to the user's.

    torch's affine and exponential transforms become ``steps``, which are saved with a fit. Anything
    else is kept as a ``function``, which is not saved; ``steps`` is then None.
    """

    function: Callable[[Tensor], Any] | None = None

    def __init__(self, steps: list[Step] | None) -> None:
        self.steps = steps

    @classmethod
    def read(cls, transform: Any) -> "InverseTransform":
        """Check and convert what the user passed."""
        if isinstance(transform, cls):
            return transform
        if not callable(transform) or isinstance(transform, type):
            raise TypeError(
                f"inverse_transform must be a function or a transform, such as "
                f"AffineTransform(mean, std) or ExpTransform(), got {transform!r}."
            )
        converted = cls(_as_steps(transform))
        if converted.steps is None:
            converted.function = transform
        return converted

    def __call__(self, values: Tensor) -> Tensor:
        """Map float64 values, shaped as the model's predictions, to the user's units."""
        mapped = values
        if self.function is not None:
            with without_autocast(values.device):
                mapped = as_tensor(self.function(values.clone()), "What inverse_transform gave")
        for name, *arguments in self.steps or ():
            if name == "exp":
                mapped = mapped.exp()
            else:
                loc, scale = arguments
                mapped = _constant(loc, values) + _constant(scale, values) * mapped
        # A mean of shape (1, ...) may add a leading axis by broadcasting, which does no harm.
        if mapped.shape != values.shape and mapped.shape != (1, *values.shape):
            raise ValueError(
                f"inverse_transform made shape {tuple(mapped.shape)} of {tuple(values.shape)}; "
                "expected the same. Give it one mean and spread, or one for each target."
            )
        return mapped.reshape(values.shape).to(values)

    def __repr__(self) -> str:
        if self.function is None:
            return repr(self.steps)
        return repr(self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        # Name the class without its module, so that the class is free to move.
        return new_object, (type(self).__name__,), vars(self)


def _constant(value: float | list[Any], like: Tensor) -> Tensor:
    if not isinstance(value, list):
        value = [value]  # ONNX would round a bare number
    return torch.tensor(value, dtype=torch.float64).to(like.device, non_blocking=True)


def _as_steps(transform: Any) -> list[Step] | None:
    """Write one of torch's transforms as steps, or give None if that is not possible."""
    # Only the exact types count, since a subclass may compute something else.
    kind = type(transform)
    if kind is transforms.ExpTransform:
        return [["exp"]]
    if kind is transforms.AffineTransform:
        loc, scale = _loc_and_scale(transform)
        return [["affine", loc.tolist(), scale.tolist()]]
    if kind is transforms.ComposeTransform:
        composed: list[Step] = []
        for steps in [_as_steps(part) for part in transform.parts]:
            if steps is None:
                return None
            composed += steps
        return composed
    is_transform = isinstance(transform, transforms.Transform)
    if is_transform and type(transform.inv) is transforms.AffineTransform:
        # This is AffineTransform(loc, scale).inv, which computes (x - loc) / scale.
        loc, scale = _loc_and_scale(transform.inv)
        return [["affine", (-loc / scale).tolist(), (1 / scale).tolist()]]
    return None


def _loc_and_scale(affine: Any) -> tuple[Tensor, Tensor]:
    loc = as_tensor(affine.loc, "AffineTransform's number")
    scale = as_tensor(affine.scale, "AffineTransform's number")
    if not (loc.isfinite().all() and scale.isfinite().all()):
        raise ValueError(
            "inverse_transform has a loc or scale that is not finite. For targets with gaps, take "
            "the mean and the spread of those that are there."
        )
    return loc.detach().double(), scale.detach().double()
