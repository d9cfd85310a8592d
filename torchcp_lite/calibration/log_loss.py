"""How well logits fit their labels: the log loss, and the number of mistakes."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._inputs.logits import with_class_axis
from .._math.arrays import minus_top_logit
from .._tasks.labelled import IGNORED, Block, Labelled


def total_log_loss(data: Labelled, calibrate: Callable[[Tensor], Tensor] | None) -> float:
    """Sum the weighted log loss after ``calibrate``, or for None that of the model itself."""
    log_probs, weights = true_log_probs(data, calibrate)
    return -float(weights @ log_probs)


def true_log_probs(
    data: Labelled, calibrate: Callable[[Tensor], Tensor] | None
) -> tuple[Tensor, Tensor]:
    """Give the log-probability of each counted label after ``calibrate``, and its weight.

    With ``calibrate=None`` the logits are taken as they are. Both results are flat float64 tensors.
    Of multi-label data, each label of a sample has an entry.
    """
    empty = data.values.new_zeros(0, dtype=torch.float64)  # there may be no block at all
    all_log_probs = [empty]
    all_weights = [empty]
    for logits, labels, weights in data.blocks():
        if calibrate is not None:
            logits = calibrate(logits)
        logits = with_class_axis(logits.reshape(labels.numel(), -1))
        counted = labels.flatten() != IGNORED
        # IGNORED is negative. It is clamped to a valid index here, and dropped in the next line.
        log_probs = logits.log_softmax(dim=1).gather(1, labels.reshape(-1, 1).clamp(min=0))
        log_probs = log_probs[counted, 0].double()
        all_log_probs.append(log_probs)
        if weights is None:
            all_weights.append(torch.ones_like(log_probs))
        else:
            labels_per_position = labels.numel() // len(labels)
            all_weights.append(weights.repeat_interleave(labels_per_position)[counted])
    return torch.cat(all_log_probs), torch.cat(all_weights)


def count_mistakes(data: Labelled, most: int) -> int:
    """Count the labels that are not the top class, and stop once the count is past ``most``."""
    n_mistakes = 0
    for block in data.pooled().blocks():
        label_gaps = class_gaps(block).gather(1, block.labels[:, None])
        n_mistakes += int((label_gaps < 0).sum())
        if n_mistakes > most:
            break
    return n_mistakes


def class_gaps(block: Block) -> Tensor:
    """Give each logit less the top one of its sample: ``(M, K)``, or ``(M, 2)`` for one logit."""
    return minus_top_logit(with_class_axis(block.values))
