"""An option changes the result, or it is refused or reported."""

import pytest
import torch
from torch import nn

import torchcp_lite as cp
from tests.support.builders import risk_rule
from tests.support.data import calibrated_logits, dense_logits, depth_with_holes, multilabel_logits
from tests.support.served import conformal
from torchcp_lite import metrics


def test_a_tuned_score_leaves_ignored_pixels_out():
    logits, labels = dense_logits(100)
    labels = labels.masked_fill(torch.rand(labels.shape) < 0.3, 255)
    rule = cp.RiskControl(cp.RAPS("auto", 1), cp.miscoverage_rate, ignore_index=255)
    assert rule.fit(logits, labels).score.fitted


def counting(region, target):
    return cp.miscoverage_rate(region, target)


Z, Y = calibrated_logits(100, 3)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda: risk_rule(cp.Residual(), counting, ignore_index=0).fit(*depth_with_holes(30)),
            "loss counts",
        ),
        (
            lambda: risk_rule(cp.LAC(), counting, ignore_index=0).fit(*dense_logits(30)),
            "loss counts",
        ),
        (
            lambda: risk_rule(cp.Residual(joint=True), ignore_index=0).fit(*depth_with_holes(30)),
            "cannot learn",
        ),
        (lambda: risk_rule(cp.LAC(), skip_empty=True), "every sample has a truth"),
        (lambda: cp.Chain([cp.PlattScaling(ignore_index=1)], ignore_index=2), "Give it once"),
        (lambda: metrics.set_size(Z > 0, ignore_index=1), "needs the target"),
        (lambda: metrics.interval_width([[0, 1]], ignore_index=1), "needs the target"),
        (lambda: metrics.ExpectedCalibrationError(num_classes=5)(Z.softmax(1), Y), "num_classes"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action()


@pytest.mark.parametrize(
    "action",
    [
        lambda: cp.FullConformal(cp.Ridge(), cp.Residual(), candidates=[0, 1]),
        lambda: conformal(1, cp.SplitConformal(cp.CQR()), head=cp.QuantileHead(8)),
        lambda: cp.CalibratedModel(nn.Identity(), cp.PlattScaling()).fit([(Z, Y)], learn_share=0.3),
        lambda: cp.ConformalModel(nn.Identity(), cp.SplitConformal(cp.LAC())).fit(
            [(Z, Y)], learn_share=0.3
        ),
    ],
)
def test_an_option_that_is_harmless_but_idle_is_reported(action, caplog):
    action()
    assert "no effect" in caplog.text


def test_candidates_options_reach_auto_calibration():
    logits, target = multilabel_logits(300)
    target = target.masked_fill(torch.rand(target.shape) < 0.2, 9)
    inner = cp.AutoCalibration([cp.PlattScaling(multilabel=True, ignore_index=9)])
    outer = cp.AutoCalibration([cp.PlattScaling()], multilabel=True, ignore_index=9)
    assert torch.equal(*(auto.fit(3 * logits, target)(logits) for auto in (inner, outer)))
