"""Losses for risk control: ``loss(region, target)`` gives one number in [0, 1] for each sample."""

from torch import Tensor

from ..._storage.settings import register
from ..._tasks.regions import as_sets, hits
from ..._torch.tensors import ArrayLike, per_sample


@register
def false_negative_rate(
    region: ArrayLike, target: ArrayLike, ignore_index: int | None = None
) -> Tensor:
    """Return the share of each sample's true labels or mask pixels that its set leaves out.

    A sample without any true label has a loss of 0.

    Args:
        region: Bool sets or masks.
        target: A 0 or 1 for each of their entries.
        ignore_index: A target value to leave out.

    Example:
        >>> false_negative_rate([[True, False, True]], [[1, 1, 0]]).tolist()
        [0.5]
    """
    covered, counted = hits(as_sets(region), target, ignore_index, multilabel=True)
    return _share_missed(covered, counted)


@register
def miscoverage_rate(
    region: ArrayLike,
    target: ArrayLike,
    ignore_index: int | None = None,
    *,
    ignore_nan: bool = False,
) -> Tensor:
    """Return the share of each sample's pixels, tokens or targets that its region misses.

    Args:
        region: The prediction sets or intervals.
        target: The true label or value of each sample.
        ignore_index: A target value to leave out.
        ignore_nan: Leave out the targets that are NaN.

    Example:
        >>> miscoverage_rate([[True, False], [True, False]], [0, 1]).tolist()
        [0.0, 1.0]
    """
    covered, counted = hits(region, target, ignore_index, ignore_nan=ignore_nan)
    return _share_missed(covered, counted)


def _share_missed(covered: Tensor, counted: Tensor) -> Tensor:
    n_missed = per_sample(counted & ~covered).sum(dim=1)
    n_truths = per_sample(counted).sum(dim=1)
    return n_missed.double() / n_truths.clamp(min=1)
