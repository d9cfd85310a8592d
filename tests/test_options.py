"""An option changes the result, or it is refused or reported."""

import pytest
import torch
from torch import nn

import torchcp_lite as cp
from torchcp_lite import metrics

from .data import calibrated_logits, dense_logits, loader, multilabel_logits
from .modules import quiet_trainer
from .release import FIXTURES
from .served import conformal
from .test_callbacks import ConformalCallback, PassThrough


def depth(n):
    truth = 5.5 + 0.1 * torch.randn(n, 8, 8)
    return torch.full_like(truth, 5.5), truth * (torch.rand(n, 8, 8) > 0.3)


def heeding(region, target):
    return cp.miscoverage_rate(region, target, ignore_index=0)


def asking(region, target, ignore_index=None):
    return cp.miscoverage_rate(region, target, ignore_index)


@pytest.mark.parametrize("loss", [cp.miscoverage_rate, heeding, asking])
def test_holes_in_a_depth_map_are_left_out(loss):
    output, target = depth(200)
    rule = cp.RiskControl(cp.Residual(), loss, ignore_index=0).fit(output, target)
    # The 0.9 to 0.905 quantile of |noise|, which 9,000 pixels give to within 0.0016.
    assert 0.1645 - 0.0064 < rule.threshold < 0.167 + 0.0064
    assert heeding(rule(output), target).mean() <= 0.1


def test_the_logged_metrics_leave_holes_out():
    rule = cp.RiskControl(cp.Residual(), cp.miscoverage_rate, ignore_index=0)
    callback, (output, target) = ConformalCallback(rule, dataloader=loader(*depth(100))), depth(50)
    (logged,) = quiet_trainer(callback).test(PassThrough(), loader(output, target), verbose=False)
    intervals, truth = rule(output)[target != 0], target[target != 0]
    assert logged["conformal/coverage"] == metrics.coverage(intervals, truth)
    assert logged["conformal/interval_score"] == pytest.approx(
        float(metrics.interval_score(intervals, truth, 0.1))
    )


def test_a_tuned_score_leaves_ignored_pixels_out():
    logits, labels = dense_logits(100)
    labels = labels.masked_fill(torch.rand(labels.shape) < 0.3, 255)
    rule = cp.RiskControl(cp.RAPS("auto", 1), cp.miscoverage_rate, ignore_index=255)
    assert rule.fit(logits, labels).score.fitted


def counting(region, target):
    return cp.miscoverage_rate(region, target)


def risk(score, loss=cp.miscoverage_rate, **options):
    return cp.RiskControl(score, loss, **options)


Z, Y = calibrated_logits(100, 3)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: risk(cp.Residual(), counting, ignore_index=0).fit(*depth(30)), "loss counts"),
        (lambda: risk(cp.LAC(), counting, ignore_index=0).fit(*dense_logits(30)), "loss counts"),
        (lambda: risk(cp.Residual(joint=True), ignore_index=0).fit(*depth(30)), "cannot learn"),
        (lambda: risk(cp.LAC(), skip_empty=True), "every sample has a truth"),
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


def test_an_old_state_loads_only_where_a_newer_option_has_its_default():
    state = torch.load(FIXTURES / "format_1_states.pt", weights_only=True)["masks"]["state"]
    state = {k.removeprefix("pipeline.rule."): v for k, v in state.items() if ".rule." in k}
    risk(cp.MultiLabel(), cp.false_negative_rate).load_state_dict(state)
    with pytest.raises(ValueError, match="skip_empty was False and is True"):
        risk(cp.MultiLabel(), cp.false_negative_rate, skip_empty=True).load_state_dict(state)
