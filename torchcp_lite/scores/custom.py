"""A check of the scores that users write."""

import torch
from torch import Tensor

from .._torch.generators import isolated_generators
from .bands import RegressionScore
from .base import ClassScore, Score, SetScore

_SAMPLES_TRIED = 16
_MARGIN = 1e-6  # the share by which the threshold lies above the highest score


def check_custom_score(
    score: Score, output: Tensor, target: Tensor, ignore_index: int | None = None
) -> None:
    """Refuse a user's score whose ``region`` does not match its ``forward``.

    That happens where a subclass overrides only ``forward``. The test is to score a few samples,
    and take a threshold just above their highest score. Their regions must then hold every target.
    """
    is_built_in = type(score).__module__.startswith("torchcp_lite.")
    if is_built_in or len(output) == 0 or not isinstance(score, SetScore | RegressionScore):
        return
    output = output[:_SAMPLES_TRIED]
    target = target[:_SAMPLES_TRIED]
    if ignore_index is not None:
        target = target.masked_fill(target == ignore_index, 0)
    u = output.new_full((len(output),), 0.5, dtype=torch.float64)
    with isolated_generators(0):  # a score that breaks ties at random must draw alike both times
        scores = score(output, target, u)
    # Sets take one threshold, and intervals one for each target.
    highest = scores.amax() if isinstance(score, SetScore) else scores.amax(dim=0)
    threshold = highest * (1 + _MARGIN * highest.sign())
    with isolated_generators(0):
        region = score.region(output, threshold, u)
    # `counted` marks the entries of the target that are a truth to cover.
    covered, counted = score._prediction_task().hits(region, target)
    if (counted & ~covered).any():
        methods = "both forward and region"
        if isinstance(score, ClassScore):
            methods = "all_scores"
        raise ValueError(
            f"{type(score).__name__} leaves targets out of the region at their own score, so no "
            f"guarantee would hold. To change a score, define {methods}."
        )
