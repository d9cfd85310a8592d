"""Selective prediction: abstaining where the model cannot be trusted."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._errors import warn
from ..._inputs.logits import MOST_LOG_ODDS, check_logits, top_class, top_log_odds, with_class_axis
from ..._inputs.samples import Samples, SampleStatistics
from ..._inputs.targets import class_labels
from ..._math import ties
from ..._tasks.base import Measure, WrapperResult
from ..._torch.tensors import ArrayLike, on_device_of
from ...scores import LAC
from .base import DecisionRule
from .learn_then_test import certify_selection


class SelectivePrediction(DecisionRule):
    """Selective prediction (a reject option): accept a sample only where the error is at most α.

    With probability 1 − δ over independent calibration samples, the top class is wrong for at most
    a share α of the new samples that are accepted. Samples are accepted by that class's
    probability. A tenth of the calibration samples lays out the candidate thresholds, and the
    others test them.

    References:
        Learn then Test: Calibrating Predictive Algorithms to Achieve Risk Control
        https://arxiv.org/abs/2110.01052

    Args:
        alpha: The most that the error among accepted samples may be.
        delta: The chance, over the draw of the calibration samples, that it is more.
        seed: For the split of the calibration samples.
        padded: Each sample has its own candidates, as for ``SplitConformal``. The top one is wrong
            where the target is -1, and a sample without candidates is never accepted.

    Example:
        >>> logits = torch.linspace(-9, 9, 2000)
        >>> rule = SelectivePrediction(0.05).fit(logits, logits + (9 * logits).sin() * 4 > 0)
        >>> rule([8.0, 0.1, -8.0])
        tensor([ True, False,  True])
    """

    answer_key = "accepted"

    def __init__(
        self, alpha: float = 0.02, *, delta: float = 0.1, seed: int = 0, padded: bool = False
    ) -> None:
        super().__init__(LAC(), alpha, delta, seed)
        self._set_padded(padded)

    def _confidence(self, logits: Tensor) -> Tensor:
        log_odds = top_log_odds(logits)
        return log_odds.masked_fill(logits[:, -1] == 0, -MOST_LOG_ODDS) if self.padded else log_odds

    def _judged(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Give each sample's confidence, and whether its top class is wrong."""
        wrong = top_class(logits) != labels
        if self.padded:
            wrong = wrong | (labels == logits.shape[1] - 1)
        return self._confidence(logits), wrong

    def _summarise(self, rows: Samples) -> dict[str, Tensor]:
        self._refuse_options(groups=rows.groups, weights=rows.weights)
        self._refuse_dense(rows.output)
        labels = class_labels(rows.target, rows.output)
        check_logits(rows.output)
        logits = with_class_axis(rows.output)
        log_odds, wrong = self._judged(logits, labels)
        return {
            "log_odds": log_odds,
            "wrong": wrong,
            "size": ties.logit_size(logits.amax(dim=1).double(), logits.amin(dim=1).double()),
        }

    def _calibrate(self, statistics: SampleStatistics) -> None:
        device, statistics = statistics["wrong"].device, statistics.to("cpu")
        pilot = self._pilot(statistics)
        columns = (statistics["log_odds"].numpy(), statistics["wrong"].numpy(), pilot.numpy())
        found = certify_selection(
            *columns, self.alpha, self.delta, self._room(statistics["size"][pilot])
        )
        if found.threshold is None:
            warn(
                f"No threshold could be certified for an error of at most {self.alpha:g} with "
                f"delta={self.delta:g}, so no sample is accepted. {found.advice}."
            )
        limit = math.inf if found.threshold is None else found.threshold
        self.store(log_odds=torch.tensor(limit, dtype=torch.float64).to(device))

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        return {"log_odds": ()}

    def forward(
        self,
        output: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        alpha: float | None = None,
        u: ArrayLike | None = None,
    ) -> Tensor:
        """Bool ``(N,)``: whether to accept each sample's top class. A NaN sample is not accepted.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            groups: Must be None; this rule gives no guarantee with it.
            weights: Must be None; this rule gives no guarantee with it.
            alpha: Must be None; this rule gives no guarantee with it.
            u: It has no effect.
        """
        values = self._read_new(output, groups=groups, weights=weights, alpha=alpha)
        least = self.log_odds.to(values.device).clamp(min=1 - MOST_LOG_ODDS)
        return on_device_of(output, self._confidence(values) >= least)

    def measures(self) -> dict[str, Measure]:
        from ...metrics.selective import selective_measures

        def judged(answer: WrapperResult, target: Tensor) -> tuple[Tensor, Tensor]:
            rows = self._as_classes(Samples.read(answer["logits"].cpu(), target))
            return self._judged(rows.output, class_labels(rows.target, rows.output))

        return selective_measures(self.alpha, judged)
