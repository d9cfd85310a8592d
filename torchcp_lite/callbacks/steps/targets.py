"""Which of a batch's targets a recorded step measures, and whether it takes them as they are."""

import math

import torch
from torch import Tensor, nn

from ..._inputs.candidates import is_missing
from ..._inputs.containers import named_tensors
from ..._inputs.samples import Samples
from ..._model.tracer import Operation, Recording, Value
from ..._running.token_labels import ignored_label_problem
from ..._tasks.base import PADDING, Task
from .agreement import Comparison

_LEFT_OUT = -1


def _ignored_label(recording: Recording, operation: Operation) -> int | None:
    """Give the ``ignore_index`` of a cross-entropy, and None for any other operation."""
    if isinstance(operation.function, str):
        loss = recording.module.get_submodule(operation.function)
        return loss.ignore_index if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) else None
    is_loss = operation.name in ("cross_entropy", "nll_loss")
    return operation.kwargs.get("ignore_index", PADDING) if is_loss else None


def _places(recording: Recording, path: str) -> dict[Value, Tensor]:
    """For all that follows from the entry at ``path``, give the places in it that it depends on.

    They have the value's own shape as long as that can be followed. In doubt there are more.
    """
    entry = next(entry for entry in recording.entries if entry.path == path)
    device = None if entry.original is None else entry.original.device
    found = {entry: torch.arange(math.prod(entry.shape), device=device).view(entry.shape)}
    for operation in recording.operations:
        if not (parents := [parent for parent in operation.parents if parent in found]):
            continue
        places, several = found[parents[0]], len(parents) > 1
        replayed = {}
        if several and not all(torch.equal(found[parent], places) for parent in parents):
            places = torch.cat([found[parent].flatten() for parent in parents]).unique()
        elif operation.replay and operation.args[0] is parents[0] and not several:
            known = places.shape == parents[0].shape
            replayed = dict(named_tensors(operation.replay(places), "")) if known else {}
        elif (kept := _kept(recording, operation, parents)) is not None:
            fits = kept.numel() == places.numel()
            places = (
                places.where(kept.to(places.device).reshape(places.shape), _LEFT_OUT)
                if fits
                else places
            )
        for result in operation.results:
            alike = places.numel() == math.prod(result.shape)
            found[result] = replayed.get(
                result.path, places.reshape(result.shape) if alike else places
            )
    return found


def _kept(recording: Recording, operation: Operation, truths: list[Value]) -> Tensor | None:
    """Give the mask of a loss that ignores some labels, or of a product with ones and zeros."""
    if (mark := _ignored_label(recording, operation)) is not None:
        labels = truths[0].original
        return None if labels is None else labels != mark
    masks = [p.original for p in operation.parents if p not in truths and p.original is not None]
    if operation.name in ("mul", "rmul") and masks and ((masks[0] == 0) | (masks[0] == 1)).all():
        return masks[0] != 0
    return None


def target_problem(
    recording: Recording, compared: list[Comparison], target: Tensor, rows: Samples, task: Task
) -> str | None:
    """Say how the targets that a step measures differ from the labelled ones among ``rows``."""
    places = {k: v.to(target.device) for k, v in _places(recording, compared[0].path).items()}
    labelled = task.labelled(target) & (task.regression or target.long() != PADDING)
    if task.padded:  # no loss can count a truth that is not among the candidates
        labelled &= ~is_missing(target)
    for comparison in compared:
        mark, given = _ignored_label(recording, comparison.operation), comparison.truth.original
        if mark is not None and (labelled & (target == mark)).any():
            return ignored_label_problem("has a loss that", mark)
        own = places.get(comparison.truth)
        if mark is not None and given is not None and own is not None and own.shape == given.shape:
            given = given.to(target.device)
            relabelled = (given != mark) & (given != target.flatten()[own])
            if not given.is_floating_point() and 2 * relabelled.sum() > given.numel() > 1:
                return "gives its loss other labels than the batch has. Convert them in a batch_fn."
    used = {parent for operation in recording.operations for parent in operation.parents}
    ends = [value for value in places if value not in used]
    if not any(value.predicted and not value.shape for value in ends):
        return None  # it measures nothing here, and may only show a few samples
    seen = torch.zeros(target.numel() + 1, dtype=torch.bool, device=target.device)
    for value in ends:
        if value.predicted or math.prod(value.shape) == target.numel():  # or it keeps them all
            seen[places[value].flatten()] = True
    # We too leave some out, where labels are shifted to the position before.
    ours = task.labelled(rows.target) if rows.target.numel() == target.numel() else labelled
    count = int((seen[:_LEFT_OUT] & labelled.flatten()).sum())
    if count >= (total := int(min(ours.sum(), labelled.sum()))):
        return None
    return (
        f"compares only {count} of the batch's {total} labelled outputs, and the calibration "
        "would use all. Pick the same targets in a batch_fn, and the same outputs in an "
        "output_fn; or give the others the label that you pass as ignore_index."
    )
