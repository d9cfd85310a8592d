"""A model's own loss for some labels, and how far it lies from our log loss."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from .._inputs.containers import named_tensors
from .._model.network import uncompiled_code
from .._tasks.base import PADDING
from .._tasks.classes import Classes
from .._torch.generators import isolated_generators
from .._torch.modules import intercepted
from .decoder_inputs import signature_of

_AUXILIARY_SHARE = 0.02  # what a second loss that it reports, such as a router's, may add


class Loss(NamedTuple):
    """A model's own loss, and the relative error that is no disagreement with ours."""

    value: float
    tolerance: float
    #: Whether it came with the very logits that are calibrated.
    of_our_logits: bool


def own_losses(
    model: nn.Module, call: Callable[[], object], labels: Tensor, logits: Tensor
) -> list[Loss]:
    """Collect the losses of the modules that take ``labels``, when one call hands them these."""
    takers = {m: s for m in model.modules() if "labels" in (s := signature_of(m)).parameters}
    found: list[Loss] = []

    def with_labels(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given = takers[module].bind_partial(*args, **kwargs).arguments
        if given.get("labels") is None and ("labels" in kwargs or "labels" not in given):
            kwargs = {**kwargs, "labels": labels.clone()}
        result = forward(*args, **kwargs)
        tensors = [t for _, t in named_tensors(result, "") if t.is_floating_point()]
        # A backbone's loss may be about other classes.
        if any(logits.shape[1] in t.shape[1:] for t in tensors) or len(tensors) == 1:
            losses = [float(t) for t in tensors if t.ndim == 0 and t.isfinite()]
            epsilon = max(torch.finfo(t.dtype).eps for t in (*tensors, logits))
            floor = 1e-4 if logits.device.type == "cpu" else 2e-3  # TF32 is coarser
            tolerance = max(floor, 4 * epsilon, _AUXILIARY_SHARE * (len(losses) > 1))
            ours = any(_same_logits(tensor, logits, tolerance) for tensor in tensors)
            found.extend(Loss(loss, tolerance, ours) for loss in losses)
        return result

    if takers:
        routes = {module: functools.partial(with_labels, module) for module in takers}
        # Labels that it cannot take, or a result that the code around it does not expect.
        with (
            suppress(Exception),
            isolated_generators(),
            intercepted(routes),
            uncompiled_code(model.modules()),
        ):
            call()
    return found


def _same_logits(given: Tensor, logits: Tensor, tolerance: float) -> bool:
    forms = [form for form in (logits, logits.movedim(1, -1)) if form.shape == given.shape]
    return any(torch.allclose(form.to(given), given, tolerance, tolerance) for form in forms)


def log_loss(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """Give the mean and the sum of the log loss of the labels that are no padding."""
    total, count = 0.0, 0
    for block in Classes(PADDING).read(logits, labels).blocks():
        total += float(cross_entropy(block.values, block.labels, reduction="sum"))
        count += len(block.labels)
    return (total / count, total) if count else (math.inf, math.inf)


def loss_error(logits: Tensor, ways: list[Tensor], own: list[Loss]) -> float:
    """Give the least gap between our log loss and the model's, where 1 is what rounding does."""
    ours = [value for labels in ways for value in log_loss(logits, labels)]
    return min(
        abs(value - loss.value) / (loss.tolerance * abs(loss.value) + 1e-5)
        for value in ours
        for loss in own
    )
