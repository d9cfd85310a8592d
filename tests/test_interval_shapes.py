"""Signed, one-sided and bounded intervals, and gaps in the targets."""

import math

import pytest
import torch
from scipy import stats
from sklearn.metrics import mean_pinball_loss
from torch import nn

import torchcp_lite as cp
from torchcp_lite import metrics, plots
from torchcp_lite.report import compare

from .data import assert_coverage, assert_mean_between, covered, loader, noisy_line
from .modules import quiet_trainer
from .test_callbacks import ConformalCallback, PassThrough


def skewed(*shape):
    prediction = torch.rand(shape)
    return prediction, prediction + torch.empty(shape).exponential_() - 0.3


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


def with_gaps(n):
    output, y = skewed(n, 3)
    return output, (y * torch.tensor([1, 2, 4])).masked_fill(
        torch.rand(n, 3) < torch.tensor([0, 0.3, 0.6]), math.nan
    )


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
