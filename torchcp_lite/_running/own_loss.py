"""A model's own loss for some token labels, and how far it lies from our log loss."""

import functools
import inspect
import math
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from .._data.batches import Batch
from .._data.signature import forward_signature
from .._inputs.containers import named_tensors
from .._model.network import uncompiled_code
from .._tasks.base import PADDING
from .._tasks.classes import Classes
from .._torch.generators import isolated_generators
from .._torch.modules import intercepted_forwards
from .batch_runner import BatchRunner

#: The tolerance for a model that reports several losses, since an auxiliary one, such as that of a
#: mixture of experts' router, may be included in the main one.
_AUXILIARY_SHARE = 0.02
_CPU_TOLERANCE = 1e-4
_DEVICE_TOLERANCE = 2e-3  # TF32 is coarser


class OwnLoss(NamedTuple):
    """A loss that the model has computed itself."""

    value: float
    #: The relative gap to our log loss that is still no disagreement.
    tolerance: float
    #: Whether it came with the very logits that are calibrated.
    of_our_logits: bool


def own_losses(runner: BatchRunner, batch: Batch, labels: Tensor, logits: Tensor) -> list[OwnLoss]:
    """Run the model on a batch once more, with these labels for each module that takes ``labels``.

    It gives the losses that those modules return. ``logits`` are the ones that get calibrated for
    the same batch, as ``(N, classes, positions)``.
    """
    model = runner.network.model
    losses: list[OwnLoss] = []

    def with_labels(signature: inspect.Signature, forward: Any, args: Any, kwargs: Any) -> Any:
        arguments = signature.bind_partial(*args, **kwargs).arguments
        is_given_by_position = "labels" in arguments and "labels" not in kwargs
        if arguments.get("labels") is None and not is_given_by_position:
            kwargs = {**kwargs, "labels": labels.clone()}
        result = forward(*args, **kwargs)
        losses.extend(_losses_in(result, logits))
        return result

    interceptors = {}
    for module in model.modules():
        signature = forward_signature(module)
        if "labels" in signature.parameters:
            interceptors[module] = functools.partial(with_labels, signature)
    if interceptors:
        # The model may fail on these labels, or its outer code on a result that now has a loss.
        # The losses that were seen until then still count.
        with (
            suppress(Exception),
            isolated_generators(),
            intercepted_forwards(interceptors),
            uncompiled_code(model.modules()),
        ):
            runner.run_for_hooks(batch)
    return losses


def _losses_in(result: Any, logits: Tensor) -> list[OwnLoss]:
    """List the losses in a module's result, taking each finite scalar tensor for one."""
    tensors = [tensor for _, tensor in named_tensors(result, "") if tensor.is_floating_point()]
    has_our_classes = any(logits.shape[1] in tensor.shape[1:] for tensor in tensors)
    if len(tensors) != 1 and not has_our_classes:  # a backbone's loss may be about other classes
        return []
    values = [float(tensor) for tensor in tensors if tensor.ndim == 0 and tensor.isfinite()]

    epsilon = max(torch.finfo(tensor.dtype).eps for tensor in (*tensors, logits))
    tolerance = max(_CPU_TOLERANCE, 4 * epsilon)
    if logits.device.type != "cpu":
        tolerance = max(tolerance, _DEVICE_TOLERANCE)
    if len(values) > 1:
        tolerance = max(tolerance, _AUXILIARY_SHARE)
    of_our_logits = any(_are_our_logits(tensor, logits, tolerance) for tensor in tensors)
    return [OwnLoss(value, tolerance, of_our_logits) for value in values]


def _are_our_logits(tensor: Tensor, logits: Tensor, tolerance: float) -> bool:
    forms = [form for form in (logits, logits.movedim(1, -1)) if form.shape == tensor.shape]
    return any(torch.allclose(form.to(tensor), tensor, tolerance, tolerance) for form in forms)


def mean_and_total_loss(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """Give the mean and the sum of the log loss of the labels that are no padding."""
    total = 0.0
    count = 0
    for block in Classes(PADDING).read(logits, labels).blocks():
        total += float(cross_entropy(block.values, block.labels, reduction="sum"))
        count += len(block.labels)
    if count == 0:
        return math.inf, math.inf
    return total / count, total


def loss_gap(logits: Tensor, label_variants: list[Tensor], losses: list[OwnLoss]) -> float:
    """Give the least gap between our log loss, for any of these labels, and any of the model's.

    The gap is in units of the loss's tolerance, so a gap of up to 1 means that they agree. Both our
    mean and our sum are tried, since the model may report either.
    """
    ours = [value for labels in label_variants for value in mean_and_total_loss(logits, labels)]
    return min(
        abs(value - loss.value) / (loss.tolerance * abs(loss.value) + 1e-5)
        for value in ours
        for loss in losses
    )
