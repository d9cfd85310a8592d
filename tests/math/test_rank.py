"""The exact rank of the threshold, and how many samples it needs."""

import numpy as np
import pytest
import torch
from scipy import stats

import torchcp_lite as cp
from tests.support.builders import on_scores


@pytest.mark.parametrize(
    ("n", "alpha", "threshold"),
    [
        (19, 0.1, 18),
        (9, 0.1, 9),
        (9, 0.7, 3),
        (99, 0.45, 55),
        (9, np.float32(0.7), 3),
        (9, torch.tensor(0.7), 3),
    ],
)
def test_ranks_are_exact(n, alpha, threshold):
    assert on_scores(range(1, n + 1), alpha).threshold == threshold


@pytest.mark.parametrize(
    ("n", "alpha", "delta"), [(100, 0.1, 0.1), (1000, 0.05, 0.01), (29, 0.1, 0.05)]
)
def test_delta_takes_the_smallest_rank_that_is_safe(n, alpha, delta):
    rank = int(on_scores(range(1, n + 1), alpha, delta=delta).threshold)
    assert stats.binom.sf(rank - 1, n, 1 - alpha) <= delta < stats.binom.sf(rank - 2, n, 1 - alpha)


def test_rows_needed_is_what_it_takes():
    for options in ({}, {"delta": 0.05}):
        n = cp.rows_needed(0.1, **options)
        assert on_scores(range(n), **options).threshold == n - 1
        with pytest.warns(cp.CalibrationWarning, match=f"{n} samples are needed"):
            on_scores(range(n - 1), **options)
    n = cp.rows_needed(0.1, tolerance=0.01)
    assert n == pytest.approx(0.09 * (stats.norm.ppf(0.95) / 0.01) ** 2, rel=0.03)
