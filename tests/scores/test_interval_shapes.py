"""Signed, one-sided and bounded intervals."""

import math

import pytest
import torch
from scipy import stats
from sklearn.metrics import mean_pinball_loss
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import assert_coverage, assert_mean_between, covered
from tests.support.data import loader, noisy_line, skewed
from tests.support.modules import PassThrough, quiet_trainer
from torchcp_lite import metrics, plots
from torchcp_lite.callbacks import ConformalCallback
from torchcp_lite.report import compare


def test_each_end_is_an_order_statistic_of_the_signed_residuals():
    y, zero = torch.randperm(39) - 10.0, torch.zeros(39)
    expected = {"signed": [-9, 27], "upper": [-math.inf, 25], "lower": [-7, math.inf]}
    for name, ends in expected.items():
        score = cp.Residual(symmetric=False) if name == "signed" else cp.Residual(side=name)
        assert cp.SplitConformal(score).fit(zero, y)(zero)[0].tolist() == pytest.approx(ends)


def test_signed_residuals_miss_half_of_alpha_in_each_tail():
    tails = []
    for _ in range(300):
        rule, (new, y) = (
            cp.SplitConformal(cp.Residual(symmetric=False)).fit(*skewed(39)),
            skewed(99),
        )
        lower, upper = rule(new).unbind(-1)
        tails.append([(y < lower).double().mean(), (y > upper).double().mean()])
    for tail in torch.tensor(tails).T:
        assert_mean_between(tail, 0.05, 0.05)


@pytest.mark.parametrize(("side", "level"), [("upper", 0.7), ("lower", 0.3)])
def test_for_one_bound_the_head_learns_that_quantile(side, level):
    net = nn.Linear(3, 1)
    net.weight.data, net.bias.data = torch.tensor([[0.0, 2, -1]]), torch.zeros(1)
    (x, _, _, y), (new, mean, std, truth) = noisy_line(3000), noisy_line(4000, 1)
    rule = cp.SplitConformal(cp.CQR(side=side), alpha=0.3)
    wrapped = cp.ConformalModel(net, rule, head=cp.QuantileHead()).fit([(x, y)])
    intervals = wrapped(new)["intervals"]
    assert_coverage(covered(intervals, truth), 1500, 0.3)
    # The 0.95 quantile, shifted as a whole, would be 0.28 off on average.
    error = intervals[:, int(side == "upper")] - (mean + std * stats.norm.ppf(level))
    assert error.abs().mean() < 0.14


def positive(n):
    prediction = torch.rand(n)
    return prediction, (prediction + 0.5 * torch.randn(n)).clamp(0, 1.1)


@pytest.mark.parametrize(
    "make",
    [
        cp.SplitConformal,
        cp.AdaptiveConformal,
        lambda score: cp.RiskControl(score, cp.miscoverage_rate),
        lambda score: cp.CVPlus(cp.Ridge(), score=score),
        lambda score: cp.FullConformal(cp.Ridge(), score),
    ],
)
def test_bounds_clip_and_lose_no_target_and_refuse_one_outside(make):
    (x, y), (new, truth) = positive(200), positive(500)
    x, new = x[:, None].double(), new[:, None].double()
    free = make(cp.Residual()).fit(x, y)(new)
    clipped = make(cp.Residual(bounds=(0, 1.1))).fit(x, y)(new)
    torch.testing.assert_close(clipped, free.clamp(0, 1.1), atol=1e-6, rtol=0)
    assert (free[:, 0] < 0).any()
    assert torch.equal(covered(clipped, truth), covered(free, truth))
    with pytest.raises(ValueError, match=r"outside bounds=\(0.0, 1.0\)"):
        make(cp.Residual(bounds=(0, 1))).fit(x, y)


def test_holes_are_not_outside_the_bounds():
    output, target = (values.reshape(30, 4, 4) for values in positive(480))
    rule = cp.RiskControl(cp.Residual(bounds=(0, None)), cp.miscoverage_rate, ignore_index=-1)
    assert rule.fit(output, target.masked_fill(output < 0.2, -1))(output).min() == 0


@pytest.mark.parametrize("options", [{"symmetric": False}, {"side": "upper"}, {"side": "lower"}])
def test_jackknife_plus_takes_them_too(options):
    x, y = (values.double() for values in skewed(39))
    x, new = x[:, None], torch.rand(3, 1).double()
    fits = [cp.Ridge()(x[keep], y[keep]) for keep in ~torch.eye(39, dtype=torch.bool)]
    ends = torch.stack([f(new) + y[i] - f(x[i : i + 1]) for i, f in enumerate(fits)]).sort(0).values
    expected = ends[[3, 35] if "side" in options else [1, 37]].T
    if "side" in options:
        expected[:, int(options["side"] == "lower")] = math.inf * (options["side"] == "lower" or -1)
    found = cp.JackknifePlus(cp.Ridge(), score=cp.Residual(**options)).fit(x, y)(new)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cp.Residual(side="left"), "side"),
        (lambda: cp.Residual(bounds=0), r"such as \(0, None\)"),
        (lambda: cp.Residual(bounds=(1, 0)), "must rise"),
        (lambda: cp.Residual(bounds=(math.nan, 0)), "must rise"),
        (lambda: cp.FullConformal(cp.Ridge(), cp.Residual(side="upper")), "JackknifePlus"),
        (lambda: cp.FullConformal(cp.Ridge(), cp.Residual(symmetric=False)), "JackknifePlus"),
        (lambda: cp.SplitConformal(cp.Residual(joint=True), ignore_nan=True), "at once"),
        (lambda: cp.SplitConformal(cp.LAC(), ignore_nan=True), "for regression"),
        (
            lambda: cp.SplitConformal(cp.Residual(), ignore_nan=True).fit([0.0], [math.nan]),
            "no samples",
        ),
        (lambda: metrics.interval_width([[0, 1]], side="upper"), "needs the target"),
        (lambda: metrics.coverage([[0, 1]], [0], num_outputs=2), "num_outputs=2"),
    ],
)
def test_what_cannot_hold_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(("side", "level"), [("upper", 0.9), ("lower", 0.1)])
def test_one_bound_is_measured_by_its_margin_and_its_pinball_loss(side, level):
    callback = ConformalCallback(
        cp.SplitConformal(cp.Residual(side=side)), dataloader=loader(*skewed(200))
    )
    output, y = skewed(300)
    (logged,) = quiet_trainer(callback).test(PassThrough(), loader(output, y), verbose=False)
    intervals = callback.rule(output)
    bound = intervals[:, int(side == "upper")]
    loss = mean_pinball_loss(y, bound, alpha=level)
    assert logged["conformal/interval_score"] == pytest.approx(loss / 0.1, rel=1e-4)
    assert logged["conformal/interval_width"] == pytest.approx(
        abs((bound - y).mean().item()), abs=1e-5
    )
    assert plots.plot_intervals(intervals, y).get_title().endswith("one-sided")


def test_one_bound_is_not_ranked_against_two():
    methods = {"both": cp.Residual(), "upper": cp.Residual(side="upper")}
    assert compare(*skewed(300), methods=methods, repeats=2).recommended == "both"


@pytest.mark.parametrize("symmetric", [True, False])
def test_cqr_speaks_where_it_shrinks_bands_to_points(symmetric):
    _, mean, std, y = noisy_line(4000)
    band = mean[:, None] + std[:, None] * torch.tensor([-1.645, 1.645])
    rule = cp.SplitConformal(cp.CQR(symmetric)).fit(band, y)
    assert (rule(band, alpha=0.2).diff() > 0).all()
    with pytest.warns(cp.CalibrationWarning, match="ConformalDistribution"):
        assert (rule(band, alpha=0.5).diff() == 0).double().mean() > 0.05
    with pytest.warns(cp.CalibrationWarning, match="0.25 and 0.75"):
        cp.SplitConformal(cp.CQR(symmetric), 0.5).fit(band, y)
    narrow = mean[:, None] + std[:, None] * torch.tensor([-0.674, 0.674])
    assert cp.SplitConformal(cp.CQR(symmetric), 0.5).fit(narrow, y).fitted
