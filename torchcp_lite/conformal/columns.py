"""What rules keep of their calibration samples in place of the outputs.

A *column* is a named tensor of ``SampleStatistics``, with the samples on its first axis.
"""

import math
from dataclasses import replace

from torch import Tensor

from .._errors import warn
from .._inputs.samples import Samples
from .._tasks.base import Task
from .._torch.tensors import per_sample
from ..scores import RegressionScore, Score

#: Fewer samples than this may all have the same label by chance.
_FEWEST_OF_ONE_CLASS = 20


def target_scores(
    score: Score, task: Task, samples: Samples, seed: int, *, both_draws: bool = False
) -> Tensor:
    """Score the targets of ``samples``.

    A score is NaN for a missing target and for a sample without a true label, and infinite for a
    truth that is no candidate. ``both_draws`` adds a last axis of size 2: the scores with the draws
    that follow from the outputs, and with independent ones.
    """
    output = samples.output
    target = task.without_gaps(samples.target)
    # Both branches give a last axis for the kinds of draw. One of size 1 is dropped at the end.
    if both_draws:
        scores = score._with_both_draws(replace(samples, target=target), seed)
    else:
        _, u = score._inputs(output, None)  # None if the score needs no draws or makes its own
        scores = score(output, target, u)[..., None]

    if task.ignore_nan:
        gap_shape = (*scores.shape[:-1], 1)
        if score.tails == 2:  # a target has a score for each tail
            gap_shape = (*scores.shape[:-2], 1, 1)
        scores = scores.masked_fill(samples.target.isnan().reshape(gap_shape), math.nan)
    elif task.multilabel:
        scores = scores.masked_fill(task.empty_samples(target)[:, None], math.nan)
    else:
        scores = task.with_unreachable_scores(scores, target[:, None], output)

    if both_draws:
        return scores
    return scores[..., 0]


def shared_columns(score: Score, task: Task, samples: Samples) -> dict[str, Tensor]:
    """Give the columns that every rule keeps beside its own, as far as they apply.

    "sizes" is how large a regressor's outputs are, which sets the tolerance for ties. "empty" marks
    the samples without a truth. "class" is each sample's true class.
    """
    columns = {}
    if isinstance(score, RegressionScore):
        sizes = score.band(samples.output).size()
        # Separate targets may differ in their units, and keep a size each. An image keeps just one.
        if sizes.ndim > 2:
            sizes = per_sample(sizes).amax(dim=1)
        columns["sizes"] = sizes
    if task.may_have_empty_samples:
        columns["empty"] = task.empty_samples(samples.target)
    classes = task.sample_classes(samples)
    if classes is not None:
        columns["class"] = classes
    return columns


def warn_if_one_class(labels: Tensor) -> None:
    """Warn if the "class" column holds a single class, as a slice of sorted data does."""
    if len(labels) >= _FEWEST_OF_ONE_CLASS and (labels == labels[0]).all():
        warn(
            f"Every calibration sample has the label {int(labels[0])}, so the guarantee holds for "
            "that class alone. Is the data sorted by class? Shuffle it before you split it."
        )
