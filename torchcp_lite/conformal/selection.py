"""Conformal selection: choosing from a whole pool, with a bound on the share of bad choices."""

import numpy as np
import torch
from torch import Tensor

from .._errors import warn
from .._inputs.arguments import check_alpha
from .._inputs.values import refuse_samples
from .._math.rank import as_typed_decimal, fewest_samples
from .._torch.tensors import ArrayLike, as_tensor, on_device_of


def conformal_select(
    scores: ArrayLike, good: ArrayLike, new_scores: ArrayLike, alpha: float = 0.1
) -> Tensor:
    """Pick as many new samples as possible, while the expected share of wrong picks is at most α.

    That share is the false discovery rate, and counts as 0 if nothing is picked. The new samples
    must be exchangeable with the calibration samples. Pass all the new samples in one call, since
    the guarantee does not hold for the picks of several calls together.

    Each new sample gets a p-value, and the Benjamini-Hochberg procedure picks the smallest. With n
    calibration samples, the p-value is (1 + c) / (n + 1), where c counts those that are not
    ``good`` and score at least as high.

    Args:
        scores: ``(n,)``, a number for each calibration sample that is higher if it is a better
            pick, such as a confidence. The model must not have been trained on these samples.
        good: ``(n,)`` bools, True where picking that calibration sample would have been right. When
            you look for outliers, it is True for outliers, and may be all False.
        new_scores: ``(m,)``, the scores of the new samples. A NaN is never picked.
        alpha: The highest allowed expected share of wrong picks.

    Returns:
        ``(m,)`` bools, True for the selected samples.

    Example:
        >>> scores = torch.arange(100.0)
        >>> conformal_select(scores, scores > 40, [99.0, 70.0, 10.0], alpha=0.1)
        tensor([ True,  True, False])

    References:
        Jin and Candès (2023). Selection by Prediction with Conformal p-values.
        https://arxiv.org/abs/2210.01408
    """
    alpha = check_alpha(alpha)
    old, new = _comparable(_one_axis(scores, "scores"), _one_axis(new_scores, "new_scores"))
    refuse_samples(old.isnan(), "scores is NaN", "Mend those samples, or drop them.")
    is_good = _read_good(good, len(old))
    n_needed = fewest_samples(alpha, None)
    if len(old) < n_needed:
        warn(
            f"At alpha={alpha}, {n_needed} calibration samples are needed to select anything, but "
            f"got {len(old)}. Nothing is selected."
        )

    bad_scores = old[~is_good].sort().values
    n_as_high = len(bad_scores) - torch.searchsorted(bad_scores, new)
    n_as_high = n_as_high.masked_fill(new.isnan(), len(old))  # a p-value of 1
    most = _most_that_pass(n_as_high, len(old), alpha)
    return on_device_of(new_scores, n_as_high <= most)


def _most_that_pass(n_as_high: Tensor, n_calibration: int, alpha: float) -> int:
    """Give the largest count whose p-value Benjamini and Hochberg's procedure selects, or −1."""
    frequencies = np.bincount(n_as_high.numpy())
    counts = np.flatnonzero(frequencies)
    n_selected = frequencies.cumsum()[counts]
    # The test is p ≤ α · selected / pool. Python's integers decide a tie exactly.
    level = as_typed_decimal(alpha) * (n_calibration + 1)
    left = (counts + 1).astype(object) * (len(n_as_high) * level.denominator)
    passes = left <= n_selected.astype(object) * level.numerator
    return int(counts[passes].max(initial=-1))


def _one_axis(values: ArrayLike, name: str) -> Tensor:
    tensor = as_tensor(values, name).detach().cpu()
    if tensor.ndim == 0 or tensor.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; expected (N,), one value for each sample. "
            "Of a classifier's logits, a good score is logits.softmax(1).amax(1)."
        )
    return tensor.flatten()


def _comparable(old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Round both to the coarser precision, so that scores which tie stay tied."""
    if not (old.is_floating_point() or new.is_floating_point()):
        return old.long(), new.long()
    dtypes = [values.dtype for values in (old, new) if values.is_floating_point()]
    coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    return old.to(coarsest).double(), new.to(coarsest).double()


def _read_good(good: ArrayLike, n_samples: int) -> Tensor:
    marks = _one_axis(good, "good")
    if len(marks) != n_samples:
        raise ValueError(
            f"good has {len(marks)} values, and scores has {n_samples}; expected one of each for "
            "every calibration sample."
        )
    remedy = "Pass whether each sample is worth selecting, such as prediction == label."
    refuse_samples((marks != 0) & (marks != 1), "good is neither True nor False", remedy)
    return marks.bool()
