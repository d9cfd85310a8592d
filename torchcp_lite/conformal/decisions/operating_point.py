"""A decision threshold with a guaranteed precision, recall or false-positive rate."""

import math
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ..._inputs.arguments import check_rate
from ..._inputs.logits import check_logits, may_be_probabilities
from ..._inputs.samples import Samples, SampleStatistics
from ..._inputs.targets import class_labels
from ..._math import ties
from ..._math.rank import as_typed_decimal
from ..._tasks.base import Measure, WrapperResult
from ..._tasks.losses import Losses
from ..._torch.tensors import ArrayLike, as_tensor, on_device_of, per_sample
from ...scores import MultiLabel
from ..base import CONVERTED, IMPOSSIBLE
from ..claims import Claim
from ..guarantees import percent, percent_of_rest, sentence
from .base import DecisionMetadata, DecisionRule
from .learn_then_test import Array, Certificate, certify_selection, certify_tail

_Self = TypeVar("_Self", bound="OperatingPoint")

#: Scores are kept within this, so that an infinite threshold flags nothing, or everything.
_LARGEST_SCORE = 1e9
#: Outputs that are never negative are not taken for logits if one of them is higher than this.
_HIGH_LOGIT = 10.0
#: Nor are they if the mean of their sigmoids exceeds the share of positives by this much.
_MOST_EXCESS = 0.25


class OperatingPointMetadata(DecisionMetadata, total=False):
    """The plain values of an :class:`OperatingPoint`'s fit."""

    #: Whether the outputs were probabilities or went through a calibrator, and so are log-odds.
    converted: bool
    #: Present if the outputs are no logits, so that the threshold is in their own units.
    plain_scores: bool


class OperatingPoint(DecisionRule):
    """A decision threshold with a guaranteed precision, recall or false-positive rate.

    Pass exactly one of these three. The guarantee holds with probability 1 − δ over the draw of the
    calibration samples, which must be independent.

    It takes a logit, or any other number that is higher for positives, such as an anomaly score.
    For ``false_positive_rate``, normal samples without targets are enough.

    To apply the threshold in your own code, use the attribute ``log_odds``, and not ``threshold``.
    Despite its name, ``log_odds`` is in the same units as the numbers that you fitted the rule on.
    But if the rule is in a wrapper with a calibrator or ``from_logits=False``, compare ``log_odds``
    with the result's ``"logits"``. With groups and several labels, both attributes have the shape
    ``(groups, labels)``.

    For a multi-label model, each label gets its own threshold. With probability 1 − δ the guarantee
    holds for all the labels at once, and so for their micro-average too.

    If the calibration set cannot prove the rate for any threshold, you get a warning and the safe
    result: every sample is flagged for ``recall``, and none otherwise. The same goes for a group
    that is unseen or too small.

    Args:
        precision: At least this share of the flagged samples is positive. Within that limit, it
            flags as many samples as it can.
        recall: At least this share of the positives is flagged. Within that limit, it flags as few
            samples as it can.
        false_positive_rate: At most this share of the negatives is flagged.
        delta: The allowed chance that the guarantee fails. With ``groups``, it applies to each
            group separately.
        seed: For ``precision``, possible thresholds are picked from a random 10% of the
            calibration samples, and their precision is measured on the rest. This is the seed for
            that split.

    Example:
        >>> logits = torch.linspace(-9, 9, 2000)
        >>> OperatingPoint(recall=0.9).fit(logits, logits > 0)([-3.0, 3.0])
        tensor([False,  True])

    References:
        Angelopoulos et al. (2021). Learn then Test: Calibrating Predictive Algorithms to Achieve
        Risk Control.
        https://arxiv.org/abs/2110.01052
    """

    fit_metadata: OperatingPointMetadata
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
        arguments = {
            "precision": precision,
            "recall": recall,
            "false_positive_rate": false_positive_rate,
        }
        rates = {
            name: check_rate(rate, name) for name, rate in arguments.items() if rate is not None
        }
        if len(rates) != 1:
            raise ValueError(
                f"OperatingPoint got {' and '.join(rates) or 'no rate'}; expected one of "
                "precision, recall and false_positive_rate. A threshold is certified for one."
            )
        # The base class warns of a high alpha, which may be a coverage given by mistake. A named
        # rate cannot be such a mistake, so the base class gets a stand-in, which is replaced below.
        super().__init__(LabelLogits(), alpha=0.5, delta=delta, seed=seed)
        (goal,) = rates
        #: The name of the rate that is guaranteed.
        self._goal = goal
        # Here alpha is the share of errors that is allowed, such as 0.1 for a recall of 0.9.
        if goal == "false_positive_rate":
            self.alpha = rates[goal]
        else:
            self.alpha = float(1 - as_typed_decimal(rates[goal]))
        self.precision = rates.get("precision")
        self.recall = rates.get("recall")
        self.false_positive_rate = rates.get("false_positive_rate")

    @property
    def _needs_targets(self) -> bool:
        return self.false_positive_rate is None

    @property
    def _has_plain_scores(self) -> bool:
        return "plain_scores" in self.fit_metadata

    @property
    def threshold(self) -> Tensor:
        """The threshold for display. To apply it in your own code, use ``log_odds``.

        If the calibration outputs looked like logits, this is the sigmoid of ``log_odds``.
        Otherwise it equals ``log_odds``.

        The rule guesses whether outputs are logits from their range and the labels. Without a
        positive sample, it assumes that they are not.
        """
        if self._has_plain_scores:
            return self.log_odds.clone()
        return super().threshold

    def _guarantee(self) -> str:
        claim = f"The {self._goal} on new samples is at least {percent_of_rest(self.alpha)}"
        if self.false_positive_rate is not None:
            claim = f"At most {percent(self.alpha)} of new negative samples are flagged"
        return sentence(claim, within=self._within_groups, delta=self.delta)

    def _claims(self) -> list[Claim]:
        def losses(result: WrapperResult, target: Tensor) -> Losses:
            flagged = result["flagged"]
            is_positive = class_labels(target, flagged, multilabel=True) != 0
            if self.precision:
                return Losses.of(~is_positive, flagged)
            if self.recall:
                return Losses.of(~flagged, is_positive)
            return Losses.of(flagged, ~is_positive)

        claim = Claim(
            self._goal,
            self.alpha,
            losses,
            self._basis(has_candidates=self.precision is not None),
            is_loss=self.false_positive_rate is not None,
            cell_kind="label" if self.fit_metadata["classes"] != 1 else None,
        )
        return [claim]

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
            groups: An integer or a name for each sample, for a guarantee within each group.
            weights: This rule does not support it, so it must be None.
        """
        if target is None:
            if self._needs_targets:
                raise TypeError(
                    f"OperatingPoint got no target, and {self._goal} is about the positives. Pass "
                    "their labels; with normal samples alone, ask for a false_positive_rate."
                )
            target = torch.zeros_like(as_tensor(output, "output"), dtype=torch.bool)
        return super().fit(output, target, groups=groups, weights=weights)

    def _layout(self, samples: Samples) -> dict[str, Any]:
        # A pipeline puts this key in the samples' layout if it has turned the outputs to log-odds.
        return super()._layout(samples) | {CONVERTED: CONVERTED in samples.layout}

    def _summarise(self, samples: Samples) -> dict[str, Tensor]:
        self._refuse_options(weights=samples.weights)
        self._refuse_dense(samples.output)
        labels = class_labels(samples.target, samples.output, multilabel=True)
        check_logits(samples.output, multilabel=True)
        # "size" is ``(N,)``: how large a sample's logits are, which sets the tolerance for ties.
        # The others are ``(N, labels)``, and "log_odds" holds the outputs in whatever units.
        return {
            "log_odds": _finite_scores(samples.output),
            "positive": per_sample(labels) != 0,
            "size": ties.sigmoid_logit_size(per_sample(samples.output))[:, 0],
        }

    def _calibrate(self, statistics: SampleStatistics) -> None:
        may_be_logits = _may_be_logits(statistics["log_odds"].cpu(), statistics["positive"].cpu())
        if not (may_be_logits or statistics.layout[CONVERTED]):
            self.fit_metadata["plain_scores"] = True
        super()._calibrate(statistics)

    def _certify(self, statistics: SampleStatistics) -> list[Certificate]:
        """Certify a threshold for each label, with an equal share of δ."""
        scores_by_label = statistics["log_odds"].T.numpy()
        positives_by_label = statistics["positive"].T.numpy()
        labels = zip(scores_by_label, positives_by_label, strict=True)
        delta = self.delta / len(scores_by_label)
        if self.precision:
            is_pilot = self._choose_pilot(statistics)
            # The tolerance moves the candidates, so it too must come from the pilot alone.
            tolerance = self._tie_tolerance(statistics["size"][is_pilot])
            return [
                certify_selection(scores, ~positive, is_pilot.numpy(), self.alpha, delta, tolerance)
                for scores, positive in labels
            ]
        tolerance = self._tie_tolerance(statistics["size"])
        return [
            self._certify_monotone_rate(scores, positive, delta, tolerance)
            for scores, positive in labels
        ]

    def _certify_monotone_rate(
        self, scores: Array, is_positive: Array, delta: float, tolerance: float
    ) -> Certificate:
        """Certify one label's recall or false-positive rate, from ``(N,)`` scores.

        False positives are the upper tail of the negatives' scores. Missed positives are the lower
        tail of the positives' scores, and so the upper tail once those are negated.
        """
        if self.recall:
            sign = -1
            tail_scores = -scores[is_positive]
            kind = "positive"
            impossible = "positives a probability of 0"
        else:
            sign = 1
            tail_scores = scores[~is_positive]
            kind = "negative"
            impossible = "negatives a probability of 1"
        certificate = certify_tail(tail_scores, self.alpha, delta)
        threshold = certificate.threshold
        if threshold is None:
            advice = f"Give more {kind} samples, or ask for less. {certificate.advice}"
            return Certificate(None, advice)
        if threshold >= IMPOSSIBLE:  # it lies among the infinite or masked logits
            return Certificate(None, f"The model gives too many {impossible}; ask for less")
        # Only the scores above this threshold were counted as errors. Move it up, so that a score
        # which ties with it is no error however it is rounded, and then undo any negation.
        threshold = sign * math.nextafter(threshold + tolerance, math.inf)
        return certificate._replace(threshold=threshold)

    @property
    def _label_axis(self) -> tuple[int, ...]:
        return (cast("int", self.fit_metadata["classes"]),)  # None is only for dense outputs

    @property
    def _goal_in_words(self) -> str:
        return f"{self._goal}={getattr(self, self._goal):g}"

    @property
    def _safe_threshold(self) -> float:
        # Flagging every sample misses no positive, and flagging none raises no false alarm.
        return -math.inf if self.recall else math.inf

    @property
    def _safe_outcome(self) -> str:
        return "every sample is flagged" if self.recall else "no sample is flagged"

    def forward(
        self,
        output: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        alpha: float | None = None,
        u: ArrayLike | None = None,
    ) -> Tensor:
        """Return a bool for each logit: whether it is flagged as positive.

        A NaN is flagged if you asked for ``recall``, and otherwise not.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            groups: Each sample's group, if ``fit`` had groups.
            weights: This rule does not support it, so it must be None.
            alpha: This rule does not support it, so it must be None.
            u: Other rules take random numbers here. This one ignores them.
        """
        values = self._read_call_input(output, weights, alpha)
        is_nan = per_sample(values).isnan()
        flagged = _finite_scores(values) >= self._thresholds_for(groups, values)
        flagged = flagged | is_nan if self.recall else flagged & ~is_nan
        return on_device_of(output, flagged.reshape(values.shape))

    def measures(self) -> dict[str, Measure]:
        from ...metrics.measures import operating_point_measures

        return operating_point_measures()


class LabelLogits(MultiLabel):
    """The score of ``OperatingPoint``: ``MultiLabel``, with advice for a softmax model's logits."""

    def _check_targets(self, output: Tensor, target: Tensor) -> None:
        has_several_logits = output.ndim == 2 and output.shape[1] > 1
        if has_several_logits and target.numel() == len(output):
            raise ValueError(
                f"OperatingPoint got {output.shape[1]} logits and one label for each sample; "
                "expected one logit for each 0/1 target. For a softmax over two classes, pass "
                "logits[:, 1] - logits[:, 0], or to a wrapper or callback:\n\n    def "
                "output_fn(model, *inputs, **kwargs):\n        logits = model(*inputs, "
                "**kwargs)\n        return logits[:, 1] - logits[:, 0]"
            )
        super()._check_targets(output, target)


def _finite_scores(output: Tensor) -> Tensor:
    """Give an output as ``(N, labels)`` float64 scores, none of them infinite."""
    return per_sample(output).double().clamp(-_LARGEST_SCORE, _LARGEST_SCORE)


def _may_be_logits(scores: Tensor, is_positive: Tensor) -> bool:
    """Tell whether the scores may be a classifier's logits, and not, say, anomaly scores.

    Both arguments are ``(N, labels)``. This decides in which units ``threshold`` is reported.
    """
    if not is_positive.any():
        return False
    lowest, highest = map(float, scores.aminmax())
    if lowest < 0:
        return True
    # Logits that are never negative call every sample positive, as only a weak model's do.
    excess = float(scores.sigmoid().mean() - is_positive.double().mean())
    like_probabilities = may_be_probabilities(lowest, highest) and highest - lowest > 0.5
    return excess < _MOST_EXCESS and highest <= _HIGH_LOGIT and not like_probabilities
