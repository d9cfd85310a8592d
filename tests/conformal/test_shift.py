"""Weights restore coverage under covariate shift and label shift."""

import pytest
import torch

import torchcp_lite as cp
from tests.support.assertions import assert_mean_between, covered
from tests.support.data import gaussian_classes

pytestmark = pytest.mark.slow


def shifted_rows(n, shift):
    x = torch.randn(n) + shift
    return x, torch.randn(n) * (0.5 * x).exp()


@pytest.mark.parametrize("estimated", [False, True])
def test_weights_restore_coverage_under_covariate_shift(estimated):
    plain, weighted, largest = [], [], []
    for _ in range(60 if estimated else 200):
        (x, y), (new_x, new_y) = shifted_rows(500, 0.0), shifted_rows(300, 0.8)
        ratio = (
            cp.DensityRatio().fit(x, shifted_rows(500, 0.8)[0])
            if estimated
            else lambda v: (0.8 * v).exp()
        )
        rule = cp.SplitConformal(cp.Residual())
        plain.append(covered(rule.fit(0 * x, y)(0 * new_x), new_y).float().mean())
        intervals = rule.fit(0 * x, y, weights=ratio(x))(0 * new_x, weights=ratio(new_x))
        weighted.append(covered(intervals, new_y).float().mean())
        largest.append(ratio(x).max() / ratio(x).sum())
    assert torch.stack(plain).mean() < 0.82
    assert_mean_between(weighted, 0.9, 0.9 + float(torch.stack(largest).mean()))


def test_density_ratio_recovers_a_known_shift():
    old, new = torch.randn(20000, 2), torch.randn(10000, 2) + torch.tensor([0.5, 0.0])
    x = torch.tensor([[0.0, 1.0], [1.0, -1.0]])
    expected = (0.5 * x[:, 0] - 0.125).exp().double()
    torch.testing.assert_close(cp.DensityRatio().fit(old, new)(x), expected, rtol=0.06, atol=0)


@pytest.mark.parametrize("estimated", [False, True])
def test_class_weights_restore_coverage_under_label_shift(estimated):
    old, new = (0.85, 0.1, 0.05), (0.3, 0.4, 0.3)
    weights = torch.tensor(new) / torch.tensor(old)
    if estimated:
        found = cp.estimate_class_weights(
            *gaussian_classes(50000, old), gaussian_classes(50000, new)[0]
        )
        torch.testing.assert_close(found.float(), weights, rtol=0.12, atol=0)
        weights = found
    plain, weighted = [], []
    for _ in range(100):
        calibration, (logits, labels) = gaussian_classes(1000, old), gaussian_classes(300, new)
        for rates, options in ((plain, {}), (weighted, {"class_weights": weights})):
            sets = cp.SplitConformal(cp.LAC(), **options).fit(*calibration)(logits)
            rates.append(covered(sets, labels).float().mean())
    assert torch.stack(plain).mean() < 0.7
    assert_mean_between(weighted, 0.9, 0.9 + float(weights.max()) / 1000)
