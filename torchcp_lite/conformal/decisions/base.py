"""What the rules that say yes or no share."""

import math

import torch
from torch import Tensor

from ..._inputs.arguments import check_rate
from ..._inputs.precision import Precision
from ..._inputs.samples import SampleStatistics, split_keys
from ..._math import ties
from ..._torch.tensors import ArrayLike
from ...scores import Score
from ..base import Rule
from .learn_then_test import PILOT_SHARE


class DecisionRule(Rule):
    """A rule that answers yes or no, at a threshold in log-odds that Learn then Test certifies."""

    log_odds: Tensor

    def __init__(self, score: Score, alpha: float, delta: float, seed: int) -> None:
        super().__init__(score, alpha, seed)
        self.delta = check_rate(delta, "delta")

    @property
    def threshold(self) -> Tensor:
        """The learnt threshold, as a probability; infinite where nothing could be certified."""
        self._require_fit()
        return torch.where(self.log_odds == math.inf, self.log_odds, self.log_odds.sigmoid())

    def _pilot(self, statistics: SampleStatistics) -> Tensor:
        """A seeded choice of rows by their number alone."""
        order = split_keys(self.seed, statistics.index).argsort()
        pilot = torch.zeros(len(order), dtype=torch.bool)
        return pilot.index_fill_(0, order[: int(PILOT_SHARE * len(order))], True)

    def _room(self, sizes: Tensor) -> float:
        """How far another batch size may move the log-odds of rows like these."""
        return float(ties.logit_tolerance(ties.typical_size(sizes))) if len(sizes) else 0.0

    def _refuse_dense(self, output: Tensor) -> None:
        if output.ndim > 2:
            raise ValueError(
                f"{type(self).__name__} got a dense output of shape {tuple(output.shape)}; "
                "expected (N,) or (N, K). The positions of one image are not independent, so its "
                "tests would not hold; use RiskControl."
            )

    def _read_new(self, output: ArrayLike, **options: object) -> Tensor:
        if options.pop("alpha") is not None:
            raise ValueError(
                f"{type(self).__name__} certifies its threshold for one level, so it takes no "
                "alpha= here. Fit another rule for another level."
            )
        self._refuse_options(**options)
        values = self._read(output)
        self._refuse_dense(values)
        precision = Precision.saved_in(self.fit_metadata)
        return values if precision is None else precision.rounded(values)
