"""Assertions with bounds from theory, and short ways to expect a warning or an error."""

import copy
import json
import math

import pytest
import torch
from scipy import stats

import torchcp_lite as cp

#: Statistical tests allow this many standard errors on each side.
SIGMAS = 4
#: For tests of a tiny model that is hardly trained, and so may be no better than chance.
weak_model_is_allowed = pytest.mark.filterwarnings("ignore:The model is no better")


def covered(region, target):
    """Written apart from the package's metrics: whether each row's truth is in its region."""
    if region.dtype != torch.bool:
        target = target.reshape(region.shape[:-1])
        return (region[..., 0] <= target) & (target <= region[..., 1])
    if region.shape == target.shape:
        return (region | (target == 0)).all(1)
    return region[torch.arange(len(target)), target]


def assert_coverage(hits, calibration_rows, alpha=0.1):
    """One calibration's coverage on fresh rows follows a beta-binomial law."""
    rank = math.ceil((calibration_rows + 1) * (1 - alpha) - 1e-9)
    law = stats.betabinom(hits.numel(), rank, calibration_rows + 1 - rank)
    low, high = law.ppf([1e-4, 1 - 1e-4])
    assert low <= int(hits.sum()) <= high, f"coverage {hits.float().mean():.4f}"


def assert_mean_between(values, low, high, sigmas=SIGMAS):
    values = torch.as_tensor(values, dtype=torch.float64)
    slack = sigmas * values.std() / math.sqrt(len(values))
    assert low - slack <= values.mean() <= high + slack, f"{values.mean():.4f} ± {slack:.4f}"


def assert_same_state(first, second, **tolerance):
    """Of two modules, state dicts or dicts of those. Checksums differ where last bits may."""
    first, second = (s if isinstance(s, dict) else s.state_dict() for s in (first, second))
    assert first.keys() == second.keys()
    for key, value in first.items():
        if isinstance(value, dict):
            assert_same_state(value, second[key], **tolerance)
        elif tolerance and key.endswith("header"):
            ours, theirs = (json.loads(bytes(state[key].tolist())) for state in (first, second))
            assert ours | {"checksum": None} == theirs | {"checksum": None}
        else:
            torch.testing.assert_close(value, second[key], **(tolerance or {"rtol": 0, "atol": 0}))


def speaks(match):
    return pytest.warns(cp.CalibrationWarning, match=match)


def refused(match):
    return pytest.raises(ValueError, match=match)


def assert_stale(wrapped, fresh, *inputs, match="fit again"):
    """Also after each way of copying it."""
    fresh.load_state_dict(wrapped.state_dict())
    for twin in (wrapped, copy.deepcopy(wrapped), fresh):
        assert twin.stale
        with pytest.raises(cp.StaleCalibrationError, match=match):
            twin(*inputs)


def assert_rate_within(events, low, high):
    """Bounds that chance passes once in 10,000 runs."""
    draws = len(events)
    assert stats.binom.ppf(1e-4, draws, low) <= sum(events) <= stats.binom.isf(1e-4, draws, high)
