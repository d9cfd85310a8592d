"""The score for independent labels and binary masks."""

import math

import torch
from torch import Tensor

from .._inputs.logits import check_logits, class_count
from .._inputs.targets import class_labels
from .._math.ties import logit_tolerance, lowered_by_tolerance, sigmoid_logit_size
from .._torch.tensors import ArrayLike, on_device_of, per_sample
from .base import SetScore, read_output, read_threshold


class MultiLabel(SetScore):
    """The score for independent labels and for binary masks.

    A set has every label whose probability is high enough. With ``SplitConformal``, it contains
    *all* of a sample's true labels with probability 1 − α. With ``RiskControl``, it contains on
    average a share 1 − α of them.

    A sample's score is 1 − the lowest probability of any true label. A rule's ``threshold`` is on
    that scale too, so its sets have the labels with a probability of at least 1 − ``threshold``.
    If you call ``MultiLabel()`` or its ``region`` yourself, you get and pass negated logits
    instead, which rank the labels in the same order.

    Example:
        >>> MultiLabel().region([[2.0, -0.5, -3.0]], threshold=1.0)  # a logit of at least -1
        tensor([[ True,  True, False]])
    """

    multilabel = True

    def forward(self, output: ArrayLike, target: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """Return ``(N,)`` scores, with ``-inf`` for a sample that has no true label.

        Args:
            output: The model's outputs.
            target: The true label or value of each sample.
            u: Your own random number between 0 and 1 for each sample, for a randomised score such
                as ``APS``. By default it is a hash of the output. Other scores ignore it.
        """
        logits = read_output(output)
        labels = class_labels(target, logits, multilabel=True)
        check_logits(logits, multilabel=True)
        scores = (-logits.double()).masked_fill(labels != 1, -math.inf)
        return on_device_of(output, per_sample(scores).amax(dim=1))

    def entry_thresholds(self, output: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        scores = -read_output(output).double()
        tolerance = logit_tolerance(sigmoid_logit_size(per_sample(scores)))
        entries = lowered_by_tolerance(scores) - _along_samples(tolerance, scores)
        # A sample with NaN gets every label, whatever the threshold.
        has_nan = _along_samples(per_sample(scores).isnan().any(dim=1), scores)
        return on_device_of(output, entries.masked_fill(has_nan, -math.inf))

    def _label_scores(self, output: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        return on_device_of(output, -read_output(output).double())

    def region(self, output: ArrayLike, threshold: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """Return a bool for each logit: whether it is at least ``-threshold``.

        Args:
            output: The model's logits.
            threshold: A number, ``(L,)``, ``(N, 1)`` or ``(N, L)``.
            u: This score ignores it.
        """
        logits = read_output(output)
        thresholds = _broadcastable(read_threshold(threshold, logits), logits)
        return on_device_of(output, self.entry_thresholds(logits) <= thresholds)

    def published(self, threshold: Tensor) -> Tensor:
        # A threshold is minus a logit, so its sigmoid is 1 − p.
        return torch.where(threshold == math.inf, threshold, threshold.sigmoid())


def _broadcastable(threshold: Tensor, logits: Tensor) -> Tensor:
    """Check the shape of a threshold, and view it so that it broadcasts against the logits."""
    n_labels = class_count(logits)
    is_per_label = threshold.ndim == 1 and threshold.shape[0] == n_labels and n_labels > 1
    if is_per_label:
        return threshold.reshape(-1, *[1] * (logits.ndim - 2))
    if threshold.ndim == 0 or tuple(threshold.shape) in ((1,), (1, 1), (logits.shape[0], 1)):
        return _along_samples(threshold, logits)
    if tuple(threshold.shape) == (logits.shape[0], n_labels):
        return threshold.reshape(-1, n_labels, *[1] * (logits.ndim - 2))
    raise ValueError(
        f"threshold has shape {tuple(threshold.shape)}; expected a number, ({n_labels},) for "
        f"each label, (N, 1) for each sample, or (N, {n_labels})."
    )


def _along_samples(values: Tensor, like: Tensor) -> Tensor:
    """View one value, or one for each sample, so that it broadcasts against ``like``."""
    return values.reshape(-1, *[1] * (like.ndim - 1))
