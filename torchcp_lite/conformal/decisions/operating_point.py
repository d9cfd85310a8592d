"""A decision threshold with a guaranteed precision, recall or false-positive rate."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._errors import warn
from ..._inputs.arguments import check_rate
from ..._inputs.logits import check_logits, may_be_probabilities
from ..._inputs.samples import Samples, SampleStatistics
from ..._inputs.targets import class_labels
from ..._math import ties
from ..._math.rank import exact
from ..._tasks.base import Measure
from ..._torch.tensors import ArrayLike, as_tensor, on_device_of, per_sample
from ...scores import MultiLabel
from ..base import CONVERTED, IMPOSSIBLE
from .base import DecisionRule
from .learn_then_test import Array, Certificate, certify_selection, certify_tail

_Self = TypeVar("_Self", bound="OperatingPoint")

_LARGEST = 1e9
_HIGH_LOGIT = 10.0
_MOST_EXCESS = 0.25  # of the mean probability over the share of positives


class LabelLogits(MultiLabel):
    """One logit for each label, with a word for the softmax model that comes instead."""

    def _inspect(self, output: Tensor, target: Tensor) -> None:
        if output.ndim == 2 and output.shape[1] > 1 and target.numel() == len(output):
            raise ValueError(
                f"OperatingPoint got {output.shape[1]} logits and one label for each sample; "
                "expected one logit for each 0/1 target. For a softmax over two classes, pass "
                "logits[:, 1] - logits[:, 0], or to a wrapper or callback:\n\n    def "
                "output_fn(model, *inputs, **kwargs):\n        logits = model(*inputs, "
                "**kwargs)\n        return logits[:, 1] - logits[:, 0]"
            )
        super()._inspect(output, target)


class OperatingPoint(DecisionRule):
    """A threshold for a binary or multi-label model, with one guaranteed rate. Give one of three.

    With probability 1 − δ over independent calibration samples, the rate holds on new samples. Each
    label has a threshold of its own and an equal share of δ, so that it holds for all labels at
    once, and for their pooled counts too.

    It takes any score that rises towards the positives, such as an anomaly score. For
    ``false_positive_rate``, normal samples without targets are enough.

    References:
        Learn then Test: Calibrating Predictive Algorithms to Achieve Risk Control
        https://arxiv.org/abs/2110.01052

    Args:
        precision: At least this share of what is flagged is positive; as much as can be is flagged.
        recall: At least this share of the positives is flagged; as little else as can be.
        false_positive_rate: At most this share of the negatives is flagged.
        delta: The chance, over the draw of the calibration samples, that it does not hold.
        seed: For ``precision``, the choice of the tenth of the samples that lays out the
            candidates.

    Example:
        >>> logits = torch.linspace(-9, 9, 2000)
        >>> OperatingPoint(recall=0.9).fit(logits, logits > 0)([-3.0, 3.0])
        tensor([False,  True])
    """

    answer_key = "flagged"
    _takes_any_scale = True

    def __init__(
        self,
        *,
        precision: float | None = None,
        recall: float | None = None,
        false_positive_rate: float | None = None,
        delta: float = 0.1,
        seed: int = 0,
    ) -> None:
        rates = {
            "precision": precision,
            "recall": recall,
            "false_positive_rate": false_positive_rate,
        }
        given = {name: check_rate(rate, name) for name, rate in rates.items() if rate is not None}
        if len(given) != 1:
            raise ValueError(
                f"OperatingPoint got {' and '.join(given) or 'no rate'}; expected one of "
                "precision, recall and false_positive_rate. A threshold is certified for one."
            )
        ((self._goal, rate),) = given.items()
        alpha = rate if false_positive_rate is not None else float(1 - exact(rate))
        super().__init__(LabelLogits(), 0.5, delta, seed)
        self.alpha = alpha  # a named rate cannot be mistaken for a coverage, and gets no warning
        self.precision, self.recall, self.false_positive_rate = map(given.get, rates)

    @property
    def _needs_targets(self) -> bool:
        return self.false_positive_rate is None

    @property
    def _has_plain_scores(self) -> bool:
        return "plain_scores" in self.fit_metadata

    @property
    def threshold(self) -> Tensor:
        """The learnt threshold; infinite where nothing could be certified.

        For logits it is a probability. It is in the outputs' own units where they cannot be told
        to be logits: if no calibration sample was positive, or if the outputs are never negative
        and fill the range from 0 to 1, go far beyond it, or would as logits imply far more
        positives than there are.
        """
        if self._has_plain_scores:
            return self.log_odds.clone()
        return super().threshold

    def fit(
        self: _Self,
        output: ArrayLike,
        target: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> _Self:
        """Calibrate on the outputs of samples that the model has never learnt from.

        Args:
            output: A logit or another score for each label.
            target: A 0 or 1 for each of those. For ``false_positive_rate`` it may be left out, if
                all the samples are negatives.
            groups: Must be None; this rule gives no guarantee with it.
            weights: Must be None; this rule gives no guarantee with it.
        """
        if target is None:
            if self._needs_targets:
                raise TypeError(
                    f"OperatingPoint got no target, and {self._goal} is about the positives. Pass "
                    "their labels; with normal samples alone, ask for a false_positive_rate."
                )
            target = torch.zeros_like(as_tensor(output, "output"), dtype=torch.bool)
        return super().fit(output, target, groups=groups, weights=weights)

    def _layout(self, rows: Samples) -> dict[str, Any]:
        return super()._layout(rows) | {CONVERTED: CONVERTED in rows.layout}

    def _summarise(self, rows: Samples) -> dict[str, Tensor]:
        self._refuse_options(groups=rows.groups, weights=rows.weights)
        self._refuse_dense(rows.output)
        labels = class_labels(rows.target, rows.output, multilabel=True)
        check_logits(rows.output, multilabel=True)
        return {
            "log_odds": _finite(rows.output),
            "positive": per_sample(labels) != 0,
            "size": ties.free_logit_size(per_sample(rows.output))[:, 0],
        }

    def _calibrate(self, statistics: SampleStatistics) -> None:
        device, statistics = statistics["size"].device, statistics.to("cpu")
        may_be_logits = _may_be_logits(statistics["log_odds"], statistics["positive"])
        if not (may_be_logits or statistics.layout[CONVERTED]):
            self.fit_metadata["plain_scores"] = True
        pilot = self._pilot(statistics)
        room = self._room(statistics["size"][pilot if self.precision else slice(None)])
        labels = list(
            zip(statistics["log_odds"].T.numpy(), statistics["positive"].T.numpy(), strict=True)
        )
        delta = self.delta / len(labels)
        found = [self._certify(*label, pilot.numpy(), delta, room) for label in labels]
        if failed := [label for label, one in enumerate(found) if one.threshold is None]:
            self._warn(failed, len(found), found[failed[0]].advice)
        fallback = -math.inf if self.recall else math.inf
        limits = [fallback if one.threshold is None else one.threshold for one in found]
        self.store(log_odds=torch.tensor(limits, dtype=torch.float64).to(device))

    def _certify(
        self, scores: Array, positive: Array, pilot: Array, delta: float, room: float
    ) -> Certificate:
        """The room keeps a tie on the safe side of the threshold."""
        if self.precision:
            return certify_selection(scores, ~positive, pilot, self.alpha, delta, room)
        sign = -1 if self.recall else 1
        found = certify_tail(
            sign * scores[positive if self.recall else ~positive], self.alpha, delta
        )
        if found.threshold is None:
            kind = "positive" if self.recall else "negative"
            return Certificate(None, f"Give more {kind} samples, or ask for less. {found.advice}")
        if found.threshold >= IMPOSSIBLE:
            wrong = (
                "positives a probability of 0" if self.recall else "negatives a probability of 1"
            )
            return Certificate(None, f"The model gives too many {wrong}; ask for less")
        return Certificate(sign * math.nextafter(found.threshold + room, math.inf))

    def _warn(self, failed: list[int], labels: int, advice: str) -> None:
        shown = ", ".join(map(str, failed[:10])) + (", ..." if len(failed) > 10 else "")
        which = f" for {len(failed)} of {labels} labels ({shown})" if labels > 1 else ""
        warn(
            f"No threshold could be certified for {self._goal}={getattr(self, self._goal):g} with "
            f"delta={self.delta:g}{which}, so {'every' if self.recall else 'no'} sample is flagged"
            + (f" for those. Label {failed[0]}: " if which else ". ")
            + f"{advice}."
        )

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        return {"log_odds": (self.fit_metadata["classes"],)}

    def forward(
        self,
        output: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        alpha: float | None = None,
        u: ArrayLike | None = None,
    ) -> Tensor:
        """Bool, shaped as the logits. A NaN is flagged for ``recall``, and otherwise not.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            groups: Must be None; this rule gives no guarantee with it.
            weights: Must be None; this rule gives no guarantee with it.
            alpha: Must be None; this rule gives no guarantee with it.
            u: It has no effect.
        """
        values = self._read_new(output, groups=groups, weights=weights, alpha=alpha)
        scores, undefined = _finite(values), per_sample(values).isnan()
        flagged = scores >= self.log_odds.to(values.device)
        flagged = flagged | undefined if self.recall else flagged & ~undefined
        return on_device_of(output, flagged.reshape(values.shape))

    def measures(self) -> dict[str, Measure]:
        from ...metrics.measures import operating_point_measures

        return operating_point_measures()


def _may_be_logits(scores: Tensor, positive: Tensor) -> bool:
    """Tell whether a classifier may have given these as its logits for samples so labelled."""
    if not positive.any():
        return False
    lowest, highest = map(float, scores.aminmax())
    if lowest < 0:
        return True
    # Logits that are never negative call every sample positive, as only a weak model's do.
    excess = float(scores.sigmoid().mean() - positive.double().mean())
    like_probabilities = may_be_probabilities(lowest, highest) and highest - lowest > 0.5
    return excess < _MOST_EXCESS and highest <= _HIGH_LOGIT and not like_probabilities


def _finite(logits: Tensor) -> Tensor:
    """So that an infinite threshold flags nothing, or everything."""
    return per_sample(logits).double().clamp(-_LARGEST, _LARGEST)
