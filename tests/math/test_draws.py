"""With the default seed, mean coverage over calibration sets is that of the theory."""

import math

import pytest
import torch
from scipy import stats
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import assert_mean_between, covered
from tests.support.data import calibrated_logits, dense_logits, loader
from torchcp_lite._inputs.samples import Samples

pytestmark = pytest.mark.slow


def confident(n, classes, seed):
    return calibrated_logits(n, classes, 12.0, seed)


def theory(n, alpha):
    return math.ceil((n + 1) * (1 - alpha) - 1e-9) / (n + 1)


def calibration_sets(n, classes, trials):
    logits, labels = confident(n * trials, classes, n)
    return zip(logits.split(n), labels.split(n), strict=True)


@pytest.mark.parametrize("classes", [10, 1])
@pytest.mark.parametrize(("n", "alpha"), [(30, 0.1), (300, 0.05), (1000, 0.1)])
def test_aps_on_a_confident_model(n, alpha, classes):
    logits, labels = confident(200_000, classes, 1)
    probs = (logits if classes > 1 else torch.stack([0 * logits, logits], 1)).double().softmax(1)
    own = probs.gather(1, labels[:, None])
    above = (probs * (probs > own)).sum(1, keepdim=True)
    # The draw of a new row is integrated out, and each calibration set has new rows of its own.
    rates = [
        ((cp.SplitConformal(cp.APS(), alpha).fit(*rows).threshold - a) / p).clamp(0, 1).mean()
        for rows, a, p in zip(
            calibration_sets(n, classes, 400), above.split(500), own.split(500), strict=True
        )
    ]
    assert_mean_between(rates, theory(n, alpha), theory(n, alpha), sigmas=3)


def as_given(x, y):
    return lambda new: new


FITS = {
    "RAPS": lambda z, y: cp.SplitConformal(cp.RAPS()).fit(z, y),
    "SAPS": lambda z, y: cp.SplitConformal(cp.SAPS()).fit(z, y),
    "adaptive": lambda z, y: cp.AdaptiveConformal(cp.APS()).fit(z, y),
    "risk": lambda z, y: cp.RiskControl(cp.APS(), cp.miscoverage_rate).fit(z, y),
    "CV+": lambda z, y: cp.CVPlus(as_given, folds=2, score=cp.APS(), progress=False).fit(z, y),
}


@pytest.mark.parametrize("name", FITS)
def test_every_rule_and_randomised_score(name):
    rates = [
        covered(FITS[name](z[:30], y[:30])(z[30:]), y[30:]).float().mean()
        for z, y in calibration_sets(130, 10, 200)
    ]
    assert_mean_between(rates, theory(30, 0.1), theory(30, 0.1))


@pytest.mark.parametrize("stage", ["calibrate", "test", "plot"])
@pytest.mark.parametrize("kind", ["classes", "zeros", "dense"])
def test_a_rows_draw_is_uniform_over_data_sets(kind, stage):
    logits, labels = dense_logits(2000) if kind == "dense" else confident(2000, 10, 0)
    if kind == "zeros":
        logits = logits.masked_fill(logits < logits.amax(1, keepdim=True) - 3, -math.inf)
    first_rows = Samples(torch.zeros(2000, dtype=torch.long), logits, labels)
    assert stats.kstest(first_rows.uniforms(0, stage), "uniform").pvalue > 1e-4


def test_rounding_seldom_changes_a_draw():
    logits, labels = calibrated_logits(100_000)
    rounded = logits + 1e-6 * torch.randn_like(logits)
    first, second = (Samples.read(z, labels).uniforms(0, "calibrate") for z in (logits, rounded))
    # A gap moves by 1.2e-6 on average, and there are 16 steps in a unit.
    assert (first != second).sum() <= stats.poisson.ppf(1 - 1e-5, 100_000 * 16 * 1.2e-6)


@pytest.mark.parametrize("batch_size", [1, 7, 60])
def test_a_fit_is_the_same_at_any_batch_size(batch_size):
    net, x, y = nn.Linear(8, 5).double(), torch.randn(60, 8).double(), torch.randint(5, (60,))
    wrapped = cp.ConformalModel(net, cp.SplitConformal(cp.APS()))
    wrapped.fit(loader(x, y, batch_size=batch_size), progress=False)
    expected = cp.SplitConformal(cp.APS()).fit(net(x), y)
    torch.testing.assert_close(wrapped.rule.cells.scores, expected.cells.scores)
