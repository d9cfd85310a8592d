"""Isotonic calibration and Venn-Abers, against scikit-learn and refitting."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.isotonic import IsotonicRegression

import torchcp_lite as cp

binary_rows = st.lists(
    st.tuples(st.integers(-6, 6), st.integers(0, 1), st.integers(1, 4)), min_size=1, max_size=25
)
GRID = np.arange(-7, 7.5, 0.5)


@pytest.mark.filterwarnings("ignore:These logits look like", "ignore:Every calibration sample")
@given(binary_rows)
def test_plain_isotonic_equals_scikit_learn(rows):
    x, y, w = np.array(rows, dtype=float).T
    expected = IsotonicRegression(out_of_bounds="clip").fit(x, y, w).predict(GRID)
    ours = cp.IsotonicCalibration(strict=False).fit(x, y, weights=w)(GRID).sigmoid()
    np.testing.assert_allclose(ours, expected, atol=1e-12)


@pytest.mark.filterwarnings("ignore:These logits look like", "ignore:Every calibration sample")
@given(binary_rows)
def test_isotonic_keeps_the_ranking_and_avoids_certainty(rows):
    x, y, w = np.array(rows, dtype=float).T
    fitted = cp.IsotonicCalibration().fit(x, y, weights=w)
    assert (fitted(GRID).float().sigmoid().diff() > 0).all()
    ends = fitted(torch.tensor([-math.inf, math.inf])).sigmoid()
    assert 0 < ends[0] < ends[1] < 1


def test_isotonic_separates_points_within_a_step():
    fitted = cp.IsotonicCalibration().fit(cp.to_logits([0.1, 0.2, 0.3, 0.4]), [0, 1, 0, 1])
    p = fitted(cp.to_logits([0.0, 0.22, 0.28, 1.0])).sigmoid()
    assert 0 < p[0] < p[1] < p[2] < p[3] < 1


@pytest.mark.filterwarnings("ignore:These logits look like", "ignore:Every calibration sample")
@given(binary_rows)
def test_venn_abers_equals_refitting_with_each_label(rows):
    x, y, w = np.array(rows, dtype=float).T
    new = GRID[::3]
    expected = np.array(
        [
            [
                IsotonicRegression().fit([*x, s], [*y, label], [*w, 1]).predict([s])[0]
                for label in (0, 1)
            ]
            for s in new
        ]
    )
    fitted = cp.VennAbers().fit(x, y, weights=w)
    np.testing.assert_allclose(fitted.bounds(new), expected, atol=1e-12)
    np.testing.assert_allclose(
        fitted(new).sigmoid(), expected[:, 1] / (1 - expected[:, 0] + expected[:, 1])
    )
