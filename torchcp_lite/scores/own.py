"""A check of the scores that users write."""

import torch
from torch import Tensor

from .._torch.generators import isolated_generators
from .bands import RegressionScore
from .base import ClassScore, Score, SetScore

_ROWS = 16


def check_own_score(
    score: Score, output: Tensor, target: Tensor, ignore_index: int | None = None
) -> None:
    """Refuse a score whose regions do not follow it, as when ``forward`` alone was overridden."""
    built_in = type(score).__module__.startswith("torchcp_lite.")
    if built_in or len(output) == 0 or not isinstance(score, SetScore | RegressionScore):
        return
    output, target = output[:_ROWS], target[:_ROWS]
    if ignore_index is not None:
        target = target.masked_fill(target == ignore_index, 0)
    u = output.new_full((len(output),), 0.5, dtype=torch.float64)
    with isolated_generators(0):  # a score that breaks ties at random must draw alike both times
        scores = score(output, target, u)
    highest = scores.amax() if isinstance(score, SetScore) else scores.amax(dim=0)
    with isolated_generators(0):
        region = score.region(output, highest * (1 + 1e-6 * highest.sign()), u)
    covered, counted = score._prediction_task().hits(region, target)
    if (counted & ~covered).any():
        hook = "all_scores" if isinstance(score, ClassScore) else "both forward and region"
        raise ValueError(
            f"{type(score).__name__} leaves targets out of the region at their own score, so no "
            f"guarantee would hold. To change a score, define {hook}."
        )
