"""How well logits fit their labels: the log loss, and the number of mistakes."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._inputs.logits import with_class_axis
from .._math.arrays import top_gaps
from .._tasks.labelled import IGNORED, Block, Labelled


def true_log_probs(
    data: Labelled, calibrate: Callable[[Tensor], Tensor] | None
) -> tuple[Tensor, Tensor]:
    """The float64 log-probability of each counted truth after ``calibrate``, and its weight."""
    found, masses = [data.values.new_zeros(0, dtype=torch.float64)], []
    for logits, labels, weights in data.blocks():
        logits = logits if calibrate is None else calibrate(logits)
        logits = with_class_axis(logits.reshape(labels.numel(), -1))
        counted, each = labels.flatten() != IGNORED, labels.numel() // len(labels)
        true = logits.log_softmax(dim=1).gather(1, labels.reshape(-1, 1).clamp(min=0))
        found.append(true[counted, 0].double())
        ones = torch.ones_like(found[-1])
        masses.append(ones if weights is None else weights.repeat_interleave(each)[counted])
    return torch.cat(found), torch.cat([found[0], *masses])


def total_log_loss(data: Labelled, calibrate: Callable[[Tensor], Tensor] | None) -> float:
    log_probs, weights = true_log_probs(data, calibrate)
    return -float(weights @ log_probs)


def count_mistakes(data: Labelled, most: int) -> int:
    """How many labels are not the top class; the count stops once it is past ``most``."""
    count = 0
    for block in data.pooled().blocks():
        count += int((class_gaps(block).values.gather(1, block.labels[:, None]) < 0).sum())
        if count > most:
            break
    return count


def class_gaps(block: Block) -> Block:
    """Each logit less its row's largest, with two columns for a single logit."""
    return block._replace(values=top_gaps(with_class_axis(block.values)))
