"""Ties among a statistic's values: keeping them in one cell, and breaking them at random."""

from typing import Any

import numpy as np
import torch

from ..._math.draws import keyed_uniforms, stage_start
from ..._math.ties import relative_error
from .martingale import CELLS
from .statistics import OutputSpec


def statistic_tolerance(values: Any, spec: OutputSpec) -> float:
    """Another batch size's rounding must not move a tied value into another cell."""
    size = float(np.quantile(np.abs(values), 0.99))
    # Log-odds are differences of logits, which may be far larger. Single outputs have any units.
    least = 1e-12 if spec.regression or spec.shape in ([], [1]) else 2e-5
    spread = float(np.subtract(*np.quantile(values, [0.99, 0.01])))
    most = least if spec.regression else 1e-3
    rounding = 4 * relative_error(torch.float32) * size
    if spec.float64:  # it may come from float32, but must not hide what only float64 resolves
        rounding = max(min(rounding, spread / 2000), 4 * relative_error(torch.float64) * size)
    return rounding + min(max(spread / 2000, least), most)


def running_digests(seed: int, cells: Any, seen: int, earlier: list[int]) -> Any:
    """For each statistic and after each of these samples, give a digest of its cells so far.

    Ties are broken by draws that follow from it. Draws by the row's number alone would be the same
    in every run, and where most rows tie, they alone would decide on an alarm.
    """
    keys = (seen + np.arange(cells.shape[1])) * CELLS + cells
    terms = (keyed_uniforms(stage_start(seed, "drift digest"), keys) * 2**32).astype(np.int64) + 1
    return (np.array(earlier)[:, None] + terms.cumsum(axis=1)) % 2**53
