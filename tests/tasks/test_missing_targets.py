"""Gaps in regression targets and holes in depth maps are left out."""

import math

import pytest
import torch
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import assert_coverage, assert_mean_between, covered
from tests.support.data import depth_with_holes, loader, noisy_line, with_gaps
from tests.support.modules import PassThrough, quiet_trainer
from torchcp_lite import metrics
from torchcp_lite.callbacks import ConformalCallback


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("option", [None, "groups", "weights"])
def test_each_target_is_calibrated_on_the_rows_that_have_it(symmetric, option):
    output, y = with_gaps(500)
    column = torch.arange(500) % 2 if option == "groups" else 1 + output[:, 0]

    def fit(output, y, rows, **options):
        rule = cp.SplitConformal(cp.Residual(symmetric=symmetric), **options)
        rule.fit(output[rows], y[rows], **({option: column[rows]} if option else {}))
        return rule(output, **({option: column} if option else {}))

    found = fit(output, y, slice(None), ignore_nan=True)
    for k in range(3):
        alone = fit(output[:, k], y[:, k], ~y[:, k].isnan())
        torch.testing.assert_close(found[:, k], alone, atol=1e-4, rtol=0)


def test_with_gaps_each_target_has_its_coverage_and_a_scant_one_is_named():
    rates = []
    for _ in range(200):
        rule = cp.SplitConformal(cp.Residual(), ignore_nan=True).fit(*with_gaps(100))
        output, y = with_gaps(100)
        rates.append(metrics.coverage(rule(output), y, ignore_nan=True, reduction="none"))
    for rate, rows in zip(torch.stack(rates).T, (100, 70, 40), strict=True):
        assert_mean_between(rate, 0.9, 0.9 + 1 / rows)
    y[5:, 1] = math.nan
    with pytest.warns(cp.CalibrationWarning, match="but target 1 has"):
        assert rule.fit(output, y)(output)[0].isinf().any(1).tolist() == [False, True, False]


def test_metrics_for_each_target_equal_those_of_its_column():
    output, y = with_gaps(300)
    rule = cp.SplitConformal(cp.Residual(), ignore_nan=True)
    callback = ConformalCallback(rule, dataloader=loader(*with_gaps(200)))
    (logged,) = quiet_trainer(callback).test(PassThrough(), loader(output, y), verbose=False)
    intervals = rule(output) * (1 + output[..., None])
    for kind in (
        metrics.Coverage,
        metrics.IntervalWidth,
        lambda **o: metrics.IntervalScore(0.1, **o),
    ):
        each = kind(ignore_nan=True, num_outputs=3)
        each.update(intervals[:99], y[:99]), each.update(intervals[99:], y[99:])
        alone = [kind()(intervals[known, k], y[known, k]) for k, known in enumerate(~y.isnan().T)]
        torch.testing.assert_close(each.compute(), torch.stack(alone))
    worst = metrics.coverage(rule(output), y, ignore_nan=True, reduction="none").min()
    assert logged["conformal/worst_target_coverage"] == pytest.approx(float(worst))


def test_the_head_learns_from_targets_with_gaps():
    def rows(n, seed):
        x, mean, std, _ = noisy_line(n, seed)
        y = mean[:, None] + std[:, None] * torch.randn(n, 2)
        return x, y.masked_fill(torch.rand(n, 2) < 0.3, math.nan)

    net = nn.Linear(3, 2)
    net.weight.data, net.bias.data = torch.tensor([[0.0, 2, -1]] * 2), torch.zeros(2)
    rule = cp.SplitConformal(cp.CQR(), ignore_nan=True)
    wrapped = cp.ConformalModel(net, rule, head=cp.QuantileHead()).fit([rows(2000, 0)])
    x, y = rows(3000, 1)
    intervals, known = wrapped(x)["intervals"], ~y[:, 1].isnan()
    assert_coverage(covered(intervals[known, 1], y[known, 1]), rule.cells.counts[1])
    widths = intervals.diff()[:, 1, 0]
    assert widths[x[:, 0] > 0.8].mean() > 2 * widths[x[:, 0] < 0.2].mean()


def heeding(region, target):
    return cp.miscoverage_rate(region, target, ignore_index=0)


def asking(region, target, ignore_index=None):
    return cp.miscoverage_rate(region, target, ignore_index)


@pytest.mark.parametrize("loss", [cp.miscoverage_rate, heeding, asking])
def test_holes_in_a_depth_map_are_left_out(loss):
    output, target = depth_with_holes(200)
    rule = cp.RiskControl(cp.Residual(), loss, ignore_index=0).fit(output, target)
    # The 0.9 to 0.905 quantile of |noise|, which 9,000 pixels give to within 0.0016.
    assert 0.1645 - 0.0064 < rule.threshold < 0.167 + 0.0064
    assert heeding(rule(output), target).mean() <= 0.1


def test_the_logged_metrics_leave_holes_out():
    rule = cp.RiskControl(cp.Residual(), cp.miscoverage_rate, ignore_index=0)
    callback, (output, target) = (
        ConformalCallback(rule, dataloader=loader(*depth_with_holes(100))),
        depth_with_holes(50),
    )
    (logged,) = quiet_trainer(callback).test(PassThrough(), loader(output, target), verbose=False)
    intervals, truth = rule(output)[target != 0], target[target != 0]
    assert logged["conformal/coverage"] == metrics.coverage(intervals, truth)
    assert logged["conformal/interval_score"] == pytest.approx(
        float(metrics.interval_score(intervals, truth, 0.1))
    )
