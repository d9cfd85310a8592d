"""Which of a batch's targets a recorded step measures, and whether it takes them as they are.

To tell, each number of the target is followed through the step by its flat position in the target.
"""

import math

import torch
from torch import Tensor, nn

from ..._inputs.candidates import is_missing
from ..._inputs.containers import named_tensors
from ..._inputs.samples import Samples
from ..._model.tracer import Operation, Recording, Value
from ..._running.token_labels import ignored_label_problem
from ..._tasks.base import PADDING, Task
from .agreement import TruthComparison

_LEFT_OUT = -1  # in place of a position that a loss or a mask has dropped


def target_problem(
    recording: Recording,
    compared: list[TruthComparison],
    target: Tensor,
    samples: Samples,
    task: Task,
) -> str | None:
    """Say how the targets that a step measures differ from the labelled ones among ``samples``.

    The text goes on from the step's name, and is None if no difference is found. ``target`` is the
    batch's own entry, and ``compared`` lists where the step compares a prediction with it.
    """
    positions = {
        value: value_positions.to(target.device)
        for value, value_positions in _follow_positions(recording, compared[0].path).items()
    }
    is_labelled = task.labelled(target)
    if not task.regression:
        is_labelled = is_labelled & (target.long() != PADDING)
    # Where each sample has its own candidates, no loss can count a truth that is not among them.
    if task.padded:
        is_labelled = is_labelled & ~is_missing(target)

    for comparison in compared:
        ignored = _ignored_label(recording, comparison.operation)
        if ignored is None:
            continue
        if (is_labelled & (target == ignored)).any():
            return ignored_label_problem("has a loss that", ignored)
        if _is_relabelled(comparison.truth, positions.get(comparison.truth), target, ignored):
            return "gives its loss other labels than the batch has. Convert them in a batch_fn."

    is_measured = _measured_positions(recording, positions, target)
    if is_measured is None:
        return None
    n_measured = int((is_measured & is_labelled.flatten()).sum())
    n_labelled = int(is_labelled.sum())
    # The calibration too drops some labels, where it shifts those of a causal language model.
    if samples.target.numel() == target.numel():
        n_labelled = min(n_labelled, int(task.labelled(samples.target).sum()))
    if n_measured >= n_labelled:
        return None
    return (
        f"compares only {n_measured} of the batch's {n_labelled} labelled outputs, and the "
        "calibration would use all. Pick the same targets in a batch_fn, and the same outputs in "
        "an output_fn; or give the others the label that you pass as ignore_index."
    )


def _is_relabelled(truth: Value, positions: Tensor | None, target: Tensor, ignored: int) -> bool:
    """Tell whether most of the labels that a loss got differ from the batch's at their places."""
    labels = truth.original
    if labels is None or positions is None or positions.shape != labels.shape:
        return False
    if labels.is_floating_point() or labels.numel() <= 1:
        return False
    labels = labels.to(target.device)
    differs = (labels != ignored) & (labels != target.flatten()[positions])
    return bool(2 * differs.sum() > labels.numel())


def _measured_positions(
    recording: Recording, positions: dict[Value, Tensor], target: Tensor
) -> Tensor | None:
    """Mark the target's flat positions that reach a value from which the step computes no more.

    It gives None if no such value is a loss or a metric: a single number that is predicted.
    """
    used = {parent for operation in recording.operations for parent in operation.parents}
    last_values = [value for value in positions if value not in used]
    if not any(value.predicted and not value.shape for value in last_values):
        return None  # the step may only display a few samples
    # The extra entry at the end is where _LEFT_OUT points.
    is_measured = torch.zeros(target.numel() + 1, dtype=torch.bool, device=target.device)
    for value in last_values:
        keeps_all_targets = math.prod(value.shape) == target.numel()
        if value.predicted or keeps_all_targets:
            is_measured[positions[value].flatten()] = True
    return is_measured[:-1]


def _follow_positions(recording: Recording, path: str) -> dict[Value, Tensor]:
    """For each value that follows from the entry at ``path``, give the positions that it holds.

    The positions have the value's own shape for as long as that can be followed. Where it is not
    clear what an operation does with them, all are kept.
    """
    entry = next(entry for entry in recording.entries if entry.path == path)
    device = getattr(entry.original, "device", None)
    positions = {entry: torch.arange(math.prod(entry.shape), device=device).view(entry.shape)}
    for operation in recording.operations:
        parents = [parent for parent in operation.parents if parent in positions]
        if not parents:
            continue
        incoming = positions[parents[0]]
        rearranged = {}
        if not all(torch.equal(positions[other], incoming) for other in parents[1:]):
            incoming = torch.cat([positions[parent].flatten() for parent in parents]).unique()
        elif operation.replay and len(parents) == 1 and operation.args[0] is parents[0]:
            # The operation picks or rearranges targets, so do the same to their positions.
            if incoming.shape == parents[0].shape:
                rearranged = dict(named_tensors(operation.replay(incoming), ""))
        else:
            incoming = _without_dropped(incoming, _kept_mask(recording, operation, parents))

        for result in operation.results:
            if result.path in rearranged:
                positions[result] = rearranged[result.path]
            elif incoming.numel() == math.prod(result.shape):
                positions[result] = incoming.reshape(result.shape)
            else:
                positions[result] = incoming
    return positions


def _without_dropped(positions: Tensor, is_kept: Tensor | None) -> Tensor:
    if is_kept is None or is_kept.numel() != positions.numel():
        return positions
    return positions.where(is_kept.to(positions.device).reshape(positions.shape), _LEFT_OUT)


def _kept_mask(recording: Recording, operation: Operation, truths: list[Value]) -> Tensor | None:
    """Mark the targets that an operation keeps; None if it is not known to drop any.

    A loss drops the labels that it ignores, and a product with ones and zeros those at the zeros.
    """
    ignored = _ignored_label(recording, operation)
    if ignored is not None:
        labels = truths[0].original
        return None if labels is None else labels != ignored
    others = [p.original for p in operation.parents if p not in truths and p.original is not None]
    if operation.name not in ("mul", "rmul") or not others:
        return None
    factor = others[0]
    if ((factor == 0) | (factor == 1)).all():
        return factor != 0
    return None


def _ignored_label(recording: Recording, operation: Operation) -> int | None:
    """Give the ``ignore_index`` of a cross-entropy, and None for any other operation."""
    if isinstance(operation.function, str):
        submodule = recording.module.get_submodule(operation.function)
        if isinstance(submodule, nn.CrossEntropyLoss | nn.NLLLoss):
            return submodule.ignore_index
    elif operation.name in ("cross_entropy", "nll_loss"):
        ignore_index: int = operation.kwargs.get("ignore_index", PADDING)
        return ignore_index
    return None
