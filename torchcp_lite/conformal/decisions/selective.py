"""Selective prediction: abstaining where the model cannot be trusted."""

from torch import Tensor

from ..._inputs.logits import MOST_LOG_ODDS, check_logits, top_class, top_log_odds, with_class_axis
from ..._inputs.samples import Samples, SampleStatistics
from ..._inputs.targets import class_labels
from ..._math import ties
from ..._tasks.base import Measure, WrapperResult
from ..._tasks.losses import Losses
from ..._torch.tensors import ArrayLike, on_device_of
from ...scores import LAC
from ..claims import Claim
from ..guarantees import percent, sentence
from .base import DecisionRule
from .learn_then_test import Certificate, certify_selection


class SelectivePrediction(DecisionRule):
    """Selective prediction (a reject option): accept only the confident predictions.

    It learns a threshold on the top class's probability, so that at most a share α of the accepted
    predictions is wrong. That holds with probability 1 − δ over the draw of the calibration
    samples, which must be independent. It picks some possible thresholds from 10% of the samples.
    On the other 90%, it counts the errors at each threshold, and keeps the most lenient one whose
    error rate is significantly below α.

    If there is no such threshold, you get a warning and nothing is accepted. The same goes for a
    group that is unseen or too small.

    Args:
        alpha: The highest allowed error rate among the accepted samples.
        delta: The allowed chance that the guarantee fails. With ``groups``, it applies to each
            group separately.
        seed: The seed for choosing those 10%.
        padded: True for multiple choice or reranking, where each sample has its own options and the
            logits are padded with -inf. A target of -1 means that no option is right, so the
            prediction is wrong. A sample without options is never accepted.

    Example:
        >>> import torch
        >>> logits = torch.linspace(-9, 9, 2000)
        >>> labels = torch.where(logits.abs() > 2, logits > 0, logits < 0)  # wrong when unsure
        >>> SelectivePrediction(alpha=0.05).fit(logits, labels)([8.0, 0.1, -8.0])
        tensor([ True, False,  True])

    References:
        Angelopoulos et al. (2021). Learn then Test: Calibrating Predictive Algorithms to Achieve
        Risk Control.
        https://arxiv.org/abs/2110.01052
    """

    answer_key = "accepted"

    def __init__(
        self, alpha: float = 0.02, *, delta: float = 0.1, seed: int = 0, padded: bool = False
    ) -> None:
        super().__init__(LAC(), alpha, delta, seed)
        self._set_padded(padded)

    def _guarantee(self) -> str:
        claim = f"The top class is wrong for at most {percent(self.alpha)} of the accepted samples"
        return sentence(claim, within=self._within_groups, delta=self.delta)

    def _summarise(self, samples: Samples) -> dict[str, Tensor]:
        self._refuse_options(weights=samples.weights)
        self._refuse_dense(samples.output)
        labels = class_labels(samples.target, samples.output)
        check_logits(samples.output)
        logits = with_class_axis(samples.output)
        return {
            "log_odds": self._confidence(logits),
            "wrong": self._is_wrong(logits, labels),
            # How large each sample's logits are, which sets the tolerance for ties.
            "size": ties.logit_size(logits.amax(dim=1).double(), logits.amin(dim=1).double()),
        }

    def _confidence(self, logits: Tensor) -> Tensor:
        """Give the log-odds of each sample's top class.

        With ``padded``, a sample that has no candidates gets ``-MOST_LOG_ODDS``, the lowest value.
        """
        log_odds = top_log_odds(logits)
        if not self.padded:
            return log_odds
        # Reading a padded output has added a last class, which stands for "none of the candidates".
        # Its logit is 0 for a sample without candidates, and otherwise -inf.
        has_no_candidates = logits[:, -1] == 0
        return log_odds.masked_fill(has_no_candidates, -MOST_LOG_ODDS)

    def _is_wrong(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Mark the samples whose top class is not the truth."""
        is_wrong = top_class(logits) != labels
        if not self.padded:
            return is_wrong
        # The last class is "none of the candidates". It is wrong even where it is the top class.
        truth_is_no_candidate = labels == logits.shape[1] - 1
        return is_wrong | truth_is_no_candidate

    def _certify(self, statistics: SampleStatistics) -> list[Certificate]:
        is_pilot = self._choose_pilot(statistics)
        certificate = certify_selection(
            statistics["log_odds"].numpy(),
            statistics["wrong"].numpy(),
            is_pilot.numpy(),
            self.alpha,
            self.delta,
            self._tie_tolerance(statistics["size"][is_pilot]),
        )
        return [certificate]

    @property
    def _goal_in_words(self) -> str:
        return f"an error of at most {self.alpha:g}"

    @property
    def _safe_outcome(self) -> str:
        return "no sample is accepted"

    def forward(
        self,
        output: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        alpha: float | None = None,
        u: ArrayLike | None = None,
    ) -> Tensor:
        """Return ``(N,)`` bools: whether to accept each prediction. A NaN is never accepted.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            groups: Each sample's group, if ``fit`` had groups.
            weights: This rule does not support it, so it must be None.
            alpha: This rule does not support it, so it must be None.
            u: Other rules take random numbers here. This one ignores them.
        """
        logits = self._read_call_input(output, weights, alpha)
        # A sample without candidates has a confidence of -MOST_LOG_ODDS. Stay above that, so that
        # not even a threshold of -inf accepts it.
        threshold = self._thresholds_for(groups, logits).clamp(min=1 - MOST_LOG_ODDS)
        return on_device_of(output, self._confidence(logits) >= threshold)

    def measures(self) -> dict[str, Measure]:
        from ...metrics.selective import selective_measures  # serving does without torchmetrics

        return selective_measures(self.alpha, self._confidence_and_errors)

    def _confidence_and_errors(
        self, result: WrapperResult, target: Tensor
    ) -> tuple[Tensor, Tensor]:
        samples = self._as_classes(Samples.read(result["logits"].cpu(), target))
        labels = class_labels(samples.target, samples.output)
        return self._confidence(samples.output), self._is_wrong(samples.output, labels)

    def _claims(self) -> list[Claim]:
        def losses(result: WrapperResult, target: Tensor) -> Losses:
            _, is_wrong = self._confidence_and_errors(result, target)
            return Losses.of(is_wrong, result["accepted"])

        def class_losses(result: WrapperResult, target: Tensor) -> Losses:
            return losses(result, target).in_cells(target)

        basis = self._basis(has_candidates=True)
        claim = Claim("accepted_error", self.alpha, losses, basis, is_loss=True)
        return [claim._replace(class_losses=None if self.padded else class_losses)]
