"""Forecasts with an axis of size 1, and batches of different horizons, give the clean result."""

import math

import pytest
import torch
from torch import nn
from torch.distributions import AffineTransform
from torch.nn.functional import pad

import torchcp_lite as cp
from tests.support.data import seeded

POINT = torch.randn(300, 6, generator=seeded(0))
TRUTH = POINT + torch.randn(300, 6, generator=seeded(1)) * torch.arange(1, 7) / 6
BAND = torch.stack([POINT - 0.3, POINT + 0.3], dim=-1)
RULES = {
    "residual": (lambda **options: cp.SplitConformal(cp.Residual(), **options), POINT),
    "two tails": (lambda **options: cp.SplitConformal(cp.CQR(symmetric=False), **options), BAND),
    "risk": (lambda **o: cp.RiskControl(cp.Residual(), cp.miscoverage_rate, **o), POINT),
    "distribution": (lambda **options: cp.ConformalDistribution(cp.CQR(), **options), BAND),
    "tracker": (lambda **options: cp.QuantileTracker(cp.Residual(), **options), POINT),
}


def wrap(rule):
    return cp.ConformalModel(nn.Identity(), rule, inverse_transform=AffineTransform(3.0, 2.0))


@pytest.mark.parametrize("name", RULES)
def test_an_axis_of_size_1_on_either_side(name):
    make, output = RULES[name]
    expected = wrap(make()).fit([(output, TRUTH)])
    for given, target in ((output[:, :, None], TRUTH), (output, TRUTH[..., None])):
        wrapped = wrap(make()).fit([(given, target)])
        torch.testing.assert_close(wrapped(given), expected(output))
        assert wrapped.evaluate([(given, target)]) == expected.evaluate([(output, TRUTH)])
        torch.testing.assert_close(make().fit(given, target)(given), expected.rule(output))


@pytest.mark.parametrize("name", RULES)
def test_batches_of_different_horizons(name):
    make, output = RULES[name]
    parts = zip(output.split(100), TRUTH.split(100), (4, 6, 1), strict=True)
    ragged = [(own[:, :horizon], truth[:, :horizon]) for own, truth, horizon in parts]
    gaps = torch.cat([pad(truth, (0, 6 - truth.shape[1]), value=math.nan) for _, truth in ragged])
    wrapped = wrap(make(ignore_nan=True)).fit(ragged)
    expected = wrap(make(ignore_nan=True)).fit([(output, gaps)])
    for horizon in (6, 4, 1):
        whole = {key: value[:, :horizon] for key, value in expected(output).items()}
        torch.testing.assert_close(wrapped(output[:, :horizon]), whole, atol=1e-4, rtol=0)
    assert wrapped.evaluate(ragged) == pytest.approx(expected.evaluate([(output, gaps)]), 1e-4)
    with pytest.raises(ValueError, match="fit saw targets of shape"):
        wrapped(torch.cat([output, output], dim=1))
    with pytest.raises(ValueError, match="The batches do not agree"):
        wrap(make()).fit(ragged)


@pytest.mark.parametrize("series", [1, 2])
def test_different_horizons_of_several_series(series):
    output, truth = (torch.stack([t, 2 * t][:series], dim=-1) for t in (POINT, TRUTH))
    ragged = [(output[:150, :4], truth[:150, :4]), (output[150:], truth[150:])]
    gaps = truth.clone()
    gaps[:150, 4:] = math.nan
    wrapped, expected = (
        wrap(cp.SplitConformal(cp.Residual(), ignore_nan=True)).fit(data)
        for data in (ragged, [(output, gaps)])
    )
    found = wrapped(output[:, :4])["intervals"]
    torch.testing.assert_close(found, expected(output)["intervals"][:, :4], atol=1e-4, rtol=0)
    assert wrapped.evaluate(ragged) == pytest.approx(expected.evaluate([(output, gaps)]), 1e-4)
