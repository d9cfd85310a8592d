"""Unusual targets are read rightly, or refused with advice that works."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import pad

import torchcp_lite as cp
from tests.support.assertions import assert_coverage, covered
from tests.support.builders import wrap_identity
from tests.support.data import calibrated_logits, noisy_line, seeded
from torchcp_lite import metrics

X, MEAN, STD, Y = noisy_line(200)
BAND = torch.stack([MEAN - STD, MEAN + STD], 1)
HALF = np.arange(200) % 2 == 0


def test_a_calibration_set_of_one_class():
    logits, labels = calibrated_logits(6000, 3)
    by_class = labels[:3000].argsort()[:500]
    with pytest.warns(cp.CalibrationWarning, match="label 0.*Shuffle"):
        cp.SplitConformal(cp.LAC()).fit(logits[by_class], labels[by_class])
    rule = cp.SplitConformal(cp.LAC()).fit(logits[:500], labels[:500])
    assert_coverage(covered(rule(logits[3000:]), labels[3000:]), 500)


@pytest.mark.parametrize("classes", [1, 5])
def test_shares_of_votes(classes):
    logits = calibrated_logits(6000, classes, 1.5)[0]
    shares = (logits.sigmoid() * 2).round() / 2 if classes == 1 else logits.softmax(1)
    advice = "torch.bernoulli" if classes == 1 else "torch.multinomial"
    with pytest.raises(ValueError, match=f"draw one label for each sample, as {advice}") as error:
        cp.SplitConformal(cp.LAC()).fit(logits, shares)
    assert "argmax" not in str(error.value)
    if classes == 1:
        drawn = torch.bernoulli(shares).long()
    else:
        drawn = torch.multinomial(shares.float(), 1)[:, 0]
    rule = cp.SplitConformal(cp.LAC()).fit(logits[:3000], drawn[:3000])
    assert_coverage(covered(rule(logits[3000:]), drawn[3000:]), 3000)


@pytest.mark.parametrize("calibrator", [None, cp.TemperatureScaling])
def test_a_class_that_the_model_lacks_counts_as_a_miss(calibrator):
    logits, labels = calibrated_logits(10_000, 5)
    labels[torch.rand(10_000, generator=seeded(1)) < 0.04] = 5
    wrapped = wrap_identity(cp.SplitConformal(cp.LAC()), calibrator=calibrator and calibrator())
    with pytest.raises(ValueError, match=r"count as a miss.*pad\(logits, \(0, 1\)") as error:
        wrapped.fit([(logits, labels)])
    assert "drop" not in str(error.value).lower()
    wider = pad(logits, (0, 1), value=-math.inf)
    sets = wrapped.fit([(wider[:5000], labels[:5000])])(wider[5000:])["sets"]
    assert_coverage(covered(sets, labels[5000:]), 4000)
    assert not sets[:, 5].any()


@pytest.mark.parametrize(
    "action",
    [
        lambda m: cp.SplitConformal(cp.Residual()).fit(MEAN, m(Y)),
        lambda m: cp.SplitConformal(cp.Residual()).fit(m(MEAN), Y),
        lambda m: cp.SplitConformal(cp.Residual()).fit(MEAN, Y, weights=m(1 + STD)),
        lambda m: cp.SplitConformal(cp.Residual()).fit(MEAN, Y, groups=m(np.array(["a"] * 200))),
        lambda m: cp.SplitConformal(cp.Residual()).fit(MEAN[None], [m(Y)]),
        lambda m: cp.PlattScaling().fit(MEAN, m(Y > 0)),
        lambda m: cp.JackknifePlus(cp.Ridge()).fit(X, m(Y)),
        lambda m: metrics.coverage(BAND, m(Y)),
        lambda m: cp.ConformalModel(nn.Identity(), cp.SplitConformal(cp.CQR())).fit([(BAND, m(Y))]),
    ],
)
@pytest.mark.filterwarnings("ignore:At alpha")
def test_a_mask_is_never_dropped(action):
    with pytest.raises(ValueError, match="masked entries"):
        action(lambda values: np.ma.array(np.asarray(values), mask=HALF))
    action(lambda values: np.ma.array(np.asarray(values), mask=False))
