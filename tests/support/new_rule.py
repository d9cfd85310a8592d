"""A rule as the package would hold it: test_new_rule.py loads it as ``conformal/sure.py``."""

import torch

from .._math.rank import conformal_rank
from .._tasks.base import Measure
from ..scores import LAC
from .base import Rule


class SureEnough(Rule):
    """Accepts all but the share alpha of rows that the model is least sure of."""

    answer_key = "accepted"

    def __init__(self, alpha=0.2):
        super().__init__(LAC(), alpha, seed=0)

    def _summarise(self, rows):
        return {"doubt": -rows.output.log_softmax(1).amax(1)}

    def _calibrate(self, statistics):
        rank = conformal_rank(len(statistics), self.alpha)
        self.store(limit=statistics["doubt"].sort().values[rank - 1])

    def forward(self, output, **options):
        return -self._read(output).log_softmax(1).amax(1) <= self.limit

    def measures(self):
        def accepted(answer, target):
            return torch.stack([answer["accepted"].sum(), torch.tensor(len(target))]).double()

        def draw(ax, sums):
            ax.bar(["accepted", "all"], sums)

        return {"accepted_share": Measure(accepted, draw=draw)}
