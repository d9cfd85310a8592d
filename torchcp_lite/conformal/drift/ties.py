"""Ties among a statistic's values: keeping them in one cell, and breaking them at random.

A *statistic* is one number for each sample, and its range is cut into *cells* (``martingale.py``).
"""

import numpy as np
import torch

from ..._math.draws import keyed_uniforms, stage_start
from ..._math.ties import relative_error
from .martingale import CELLS, Array
from .statistics import OutputSpec

#: A statistic may move by this many times the rounding error of one output.
_ROUNDINGS = 4
#: The resolution of a statistic is the spread of its values divided by this.
_PARTS_OF_SPREAD = 2000
#: The least tolerance for outputs whose units are unknown.
_LEAST_IN_ANY_UNITS = 1e-12
#: Log-odds are differences of logits, which may be far larger and so have more rounding error. So
#: log-odds also get their resolution as a tolerance, kept within these two limits.
_LEAST_FOR_LOG_ODDS = 2e-5
_MOST_FOR_LOG_ODDS = 1e-3
#: Digests stay below this, where JSON and float64 hold every integer.
_DIGEST_MODULUS = 2**53


def statistic_tolerance(values: Array, spec: OutputSpec) -> float:
    """Give the distance within which a statistic's values count as tied.

    Another batch size's rounding must not move a tied value into another cell.
    """
    size = float(np.quantile(np.abs(values), 0.99))
    low, high = np.quantile(values, [0.01, 0.99])
    resolution = float(high - low) / _PARTS_OF_SPREAD

    rounding = _ROUNDINGS * relative_error(torch.float32) * size
    if spec.float64:
        # The outputs may have been computed in float32, so keep its tolerance, but only up to the
        # resolution: more would hide differences that only float64 can show.
        float64_rounding = _ROUNDINGS * relative_error(torch.float64) * size
        rounding = max(min(rounding, resolution), float64_rounding)

    if spec.regression:
        return rounding + _LEAST_IN_ANY_UNITS
    least = _LEAST_FOR_LOG_ODDS
    if spec.shape in ([], [1]):  # a single output need not be a logit
        least = _LEAST_IN_ANY_UNITS
    return rounding + min(max(resolution, least), _MOST_FOR_LOG_ODDS)


def running_digests(seed: int, cells: Array, n_seen: int, earlier: list[int]) -> Array:
    """For each statistic and after each of these samples, give a digest of its cells so far.

    ``cells`` and the result are ``(statistics, samples)``. ``earlier`` holds each statistic's
    digest after the ``n_seen`` samples before these.
    """
    # A digest is a running sum of pseudo-random integers, one for each sample's number and cell.
    keys = (n_seen + np.arange(cells.shape[1])) * CELLS + cells
    uniforms = keyed_uniforms(stage_start(seed, "drift digest"), keys)
    terms = (uniforms * 2**32).astype(np.int64) + 1
    digests: Array = (np.array(earlier)[:, None] + terms.cumsum(axis=1)) % _DIGEST_MODULUS
    return digests


def tie_breaking_draws(seed: int, stream: int, digests: Array) -> Array:
    """Give a uniform draw for each of the ``(statistics, samples)`` running digests.

    Draws by the sample's number alone would be the same in every run, and where most samples tie,
    they alone would decide on an alarm. A digest makes them depend on the data as well.
    """
    starts = [[stage_start(seed, f"drift {stream} {k}")] for k in range(len(digests))]
    draws: Array = keyed_uniforms(np.array(starts), digests)
    return draws
