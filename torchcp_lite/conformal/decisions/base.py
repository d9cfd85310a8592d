"""What the rules that say yes or no share."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..._errors import warn
from ..._inputs.arguments import check_rate
from ..._inputs.groups import list_in_words
from ..._inputs.samples import SampleStatistics, split_keys
from ..._math import ties
from ..._torch.tensors import ArrayLike
from ...scores import Score
from ..claims import Basis
from ..grouped import GroupedMetadata, GroupedRule
from .learn_then_test import MOST_CANDIDATES, PILOT_SHARE, Certificate

#: A warning lists at most so many labels or groups.
_MOST_LISTED = 10


class DecisionMetadata(GroupedMetadata, total=False):
    """The plain values of a :class:`DecisionRule`'s fit."""

    #: For each threshold in flat order, the errors in its test and the samples in it. An older fit
    #: lacks it.
    tests: list[list[int]]


class DecisionRule(GroupedRule):
    """A rule that says yes or no, at a threshold in log-odds that Learn then Test certifies."""

    fit_metadata: DecisionMetadata
    #: The threshold: one for each group if there are any, and for each label of ``OperatingPoint``.
    log_odds: Tensor

    def __init__(self, score: Score, alpha: float, delta: float, seed: int) -> None:
        super().__init__(score, alpha, seed)
        self.delta = check_rate(delta, "delta")

    @property
    def threshold(self) -> Tensor:
        """The lowest top-class probability that is accepted; infinite if nothing is accepted."""
        self._require_fit()
        return torch.where(self.log_odds == math.inf, self.log_odds, self.log_odds.sigmoid())

    # What each such rule defines

    @abstractmethod
    def _certify(self, statistics: SampleStatistics) -> list[Certificate]:
        """Certify a threshold for each label, or the only one, on the samples of one group."""

    @property
    @abstractmethod
    def _goal_in_words(self) -> str:
        """What a threshold is certified for, such as "recall=0.9"."""

    @property
    def _safe_threshold(self) -> float:
        """The threshold that needs no test, for where none is certified or a group is unseen."""
        return math.inf

    @property
    @abstractmethod
    def _safe_outcome(self) -> str:
        """What that threshold does, in words."""

    @property
    def _label_axis(self) -> tuple[int, ...]:
        """The last axis of the thresholds: ``(labels,)``, or none."""
        return ()

    # Fitting

    def _calibrate(self, statistics: SampleStatistics) -> None:
        device = statistics["size"].device
        n_labels = math.prod(self._label_axis)
        certificates = []
        for of_group in self._each_group(statistics.to("cpu"), n_labels):
            certificates += self._certify(of_group)
        self._warn_if_uncertified(certificates, n_labels)
        self.fit_metadata["tests"] = [[one.n_errors, one.n_tested] for one in certificates]
        safe_threshold = self._safe_threshold
        thresholds = [safe_threshold if c.threshold is None else c.threshold for c in certificates]
        log_odds = torch.tensor(thresholds, dtype=torch.float64).to(device)
        self.store(log_odds=log_odds.reshape(self._expected_shapes()["log_odds"]))
        self._derive()

    def _derive(self) -> None:
        self._store_derived(**self._group_lookup(self.log_odds.device))

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        return {"log_odds": (*self._group_axis, *self._label_axis)}

    def _warn_if_uncertified(self, certificates: list[Certificate], n_labels: int) -> None:
        """Warn once of all the thresholds that failed. They come group after group."""
        failed = [k for k, certificate in enumerate(certificates) if certificate.threshold is None]
        if not failed:
            return
        problem = (
            f"No threshold could be certified for {self._goal_in_words} with delta={self.delta:g}"
        )
        outcome = self._safe_outcome
        advice = certificates[failed[0]].advice
        if len(certificates) == 1:
            warn(f"{problem}, so {outcome}. {advice}.")
            return

        groups = self.groups
        names = [str(position) for position in failed[:_MOST_LISTED]]
        noun = "label"
        if groups:
            pairs = [divmod(position, n_labels) for position in failed[:_MOST_LISTED]]
            names = [repr(groups[slot]) for slot, _ in pairs]
            noun = "group"
            if n_labels > 1:
                names = [f"{label} of group {groups[slot]!r}" for slot, label in pairs]
                noun = "label"
        warn(
            f"{problem} for {len(failed)} of {len(certificates)} {noun}s "
            f"({list_in_words(names, len(failed), _MOST_LISTED)}), so {outcome} for those. "
            f"{noun.capitalize()} {names[0]}: {advice}."
        )

    @property
    def _outcome_for_unseen(self) -> str:
        return f"In them, {self._safe_outcome}"

    def _thresholds_for(self, groups: ArrayLike | None, output: Tensor) -> Tensor:
        """Give the thresholds, in a shape that broadcasts against the samples' log-odds."""
        return self._for_samples(self.log_odds, groups, output, self._safe_threshold)

    def _basis(self, *, has_candidates: bool) -> Basis | None:
        """Give the counts for a verdict, if the fit has kept them.

        A threshold that was picked among candidates may be the luckiest of them.
        """
        if "tests" not in self.fit_metadata:
            return None
        tests = np.array(self.fit_metadata["tests"], dtype=float)
        n_errors, n_tested = tests.T.reshape(2, max(1, len(self.groups)), -1)
        ranks = np.where(n_tested > 0, n_errors + 1, 0)
        return Basis(n_tested, ranks, self.groups, slack=MOST_CANDIDATES if has_candidates else 1.0)

    def _choose_pilot(self, statistics: SampleStatistics) -> Tensor:
        """Mark the pilot: the samples from which the candidate thresholds are chosen.

        The other samples test those thresholds. Only the seed and the samples' indices decide.
        """
        order = split_keys(self.seed, statistics.index).argsort()
        n_pilot = int(PILOT_SHARE * len(order))
        is_pilot = torch.zeros(len(order), dtype=torch.bool)
        return is_pilot.index_fill_(0, order[:n_pilot], True)

    def _tie_tolerance(self, logit_sizes: Tensor) -> float:
        """Give how far the rounding of another batch size may move a sample's log-odds.

        ``logit_sizes`` is ``(N,)``, and says how large each sample's logits are.
        """
        if len(logit_sizes) == 0:
            return 0.0
        return float(ties.logit_tolerance(ties.typical_size(logit_sizes)))

    def _refuse_dense(self, output: Tensor) -> None:
        if output.ndim > 2:
            raise ValueError(
                f"{type(self).__name__} got a dense output of shape {tuple(output.shape)}; "
                "expected (N,) or (N, K). The positions of one image are not independent, so its "
                "tests would not hold; use RiskControl."
            )

    def _read_call_input(
        self,
        output: ArrayLike,
        weights: ArrayLike | None,
        alpha: float | None,
    ) -> Tensor:
        """Check the arguments of a call, and give its output as a tensor.

        An output of a higher precision than the calibration outputs is rounded to theirs.
        """
        if alpha is not None:
            raise ValueError(
                f"{type(self).__name__} certifies its threshold for one level, so it takes no "
                "alpha= here. Fit another rule for another level."
            )
        self._refuse_options(weights=weights)
        values = self._read(output)
        self._refuse_dense(values)
        precision = self._fitted_precision
        if precision is None:  # the fit of an earlier release
            return values
        return precision.rounded(values)
