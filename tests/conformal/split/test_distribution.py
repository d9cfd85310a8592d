"""Conformal predictive distributions and CRPS, against crepes, closed forms and simulation."""

import math

import crepes
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from scipy import stats
from torch import nn
from torch.distributions import Distribution, Gamma, Normal

import torchcp_lite as cp
from tests.support.assertions import assert_coverage, assert_mean_between, covered
from tests.support.data import loader, noisy_line, points, quantiles, skewed, spreads, with_gaps
from tests.support.modules import PassThrough, quiet_trainer
from torchcp_lite import metrics, plots
from torchcp_lite.callbacks import ConformalCallback

CASES = [(cp.Residual, points), (cp.ScaledResidual, spreads), (cp.CQR, quantiles)]


def fitted(output, y, score=None, **options):
    return cp.ConformalDistribution(score or cp.Residual()).fit(output, y, **options)


@pytest.mark.parametrize("kind", ["plain", "scaled", "groups"])
def test_it_equals_crepes(kind):
    (mean, y), (new, truth) = ([v.double() for v in skewed(n)] for n in (250, 60))
    theirs = {
        "scaled": lambda m: {"sigmas": 1 + m.numpy()},
        "groups": lambda m: {"bins": (m > 0.5).numpy()},
    }
    theirs = theirs.get(kind, lambda m: {})
    peer = crepes.ConformalPredictiveSystem().fit((y - mean).numpy(), **theirs(mean))

    def ours(m):
        output = torch.stack([m, 1 + m], 1) if kind == "scaled" else m
        return output, {"groups": (m > 0.5).long()} if kind == "groups" else {}

    rule = fitted(
        ours(mean)[0], y, cp.ScaledResidual() if kind == "scaled" else None, **ours(mean)[1]
    )
    law = rule.distribution(ours(new)[0], u=1.0, **ours(new)[1])
    assert isinstance(law, Distribution)
    expected = peer.predict_p(new.numpy(), truth.numpy(), smoothing=False, **theirs(new))
    np.testing.assert_allclose(law.cdf(truth), expected, atol=1e-9)
    ends = peer.predict_percentiles(
        new.numpy(), lower_percentiles=[7], higher_percentiles=[83], **theirs(new)
    )
    np.testing.assert_allclose(law.icdf(torch.tensor([[0.07], [0.83]])).T, ends, atol=1e-9)
    atoms = peer.predict_cpds(new.numpy(), **theirs(new))
    pairs = [
        np.abs(a - t).mean() - np.abs(a[:, None] - a).mean() / 2
        for a, t in zip(atoms, truth.numpy(), strict=True)
    ]
    assert metrics.crps(law, truth) == pytest.approx(
        np.mean(pairs), rel=2e-3 if kind == "groups" else 1e-6
    )
    np.testing.assert_allclose(
        law.mean, [a.mean() for a in atoms], atol=2e-2 if kind == "groups" else 1e-9
    )


@pytest.mark.slow
@pytest.mark.parametrize(("score", "data"), CASES)
@pytest.mark.parametrize("tied", [False, True])
def test_the_cdf_at_the_truth_is_uniform_even_with_few_rows_and_ties(score, data, tied):
    output, y = data(300 * 21, 0)
    output, y = ((2 * output).ceil(), (2 * y).round()) if tied else (output, y)
    shares = [
        fitted(out[:20], truth[:20], score())
        .distribution(out[20:], u=torch.rand(1))
        .cdf(truth[20:])
        for out, truth in zip(output.split(21), y.split(21), strict=True)
    ]
    assert stats.kstest(torch.cat(shares), "uniform").pvalue > 1e-4


@pytest.mark.parametrize(("score", "data"), CASES)
def test_intervals_at_any_level_are_its_quantiles_and_cover(score, data):
    rule, (output, y) = fitted(*data(399, 0), score()), data(3000, 1)
    law = rule.distribution(output)
    for alpha in (0.05, 0.2, 0.5):
        intervals = rule(output, alpha=alpha)
        ends = torch.stack([law.icdf(alpha / 2), law.icdf(1 - alpha / 2)], 1)
        torch.testing.assert_close(intervals, ends, atol=1e-4, rtol=0)
        assert_coverage(covered(intervals, y), 399, alpha)
    assert law.icdf(0.0).isneginf().all()
    assert law.icdf(0.999).isposinf().all()
    assert (law.cdf(-math.inf).max(), law.cdf(math.inf).min()) == (0, 1)


def test_with_weights_it_follows_a_shift():
    def rows(x):
        return torch.zeros_like(x), x * 3 + torch.randn_like(x)

    shares, ends = [], []
    for _ in range(200):
        x, new = torch.rand(150), torch.rand(1).sqrt()
        output, y = rows(new)
        law = fitted(*rows(x), weights=2 * x).distribution(output, weights=2 * new, u=torch.rand(1))
        shares.append(law.cdf(y))
        ends.append(law.cdf(law.icdf(0.7)))
    assert stats.kstest(torch.cat(shares), "uniform").pvalue > 1e-4
    assert (torch.cat(ends) - 0.7).abs().max() < 0.06  # two rows' weights
    assert law.mean == pytest.approx(float((x * rows(x)[1]).sum() / x.sum()), abs=0.6)


def test_samples_bounds_and_a_later_fit():
    output, y = skewed(200)
    rule = fitted(output, y.clamp(0, 2), cp.Residual(bounds=(0, 2)))
    law, atoms = rule.distribution([0.1]), (0.1 + y.clamp(0, 2).double() - output).clamp(0, 2)
    rule.fit(output, output)
    draws = law.sample((4000,))
    assert draws.shape == (4000, 1)
    assert_mean_between(draws[:, 0], float(atoms.mean()), float(atoms.mean()))
    assert law.variance == pytest.approx(float(atoms.var(correction=0)), rel=1e-5)
    expected = [0, ((atoms == 0).sum().item() + 0.5) / 201, 1]
    assert law.cdf(torch.tensor([[-0.01], [0], [2]]))[:, 0].tolist() == pytest.approx(expected)
    assert law.icdf(torch.tensor([[0.0], [1]])).tolist() == [[0], [2]]


def test_several_targets_with_gaps_equal_each_alone():
    output, y = with_gaps(300)
    rule = cp.ConformalDistribution(cp.Residual(), ignore_nan=True).fit(output, y)
    law = rule.distribution(output)
    assert torch.equal(law.cdf(y).isnan(), y.isnan())
    each = metrics.crps(law, y, ignore_nan=True, reduction="none")
    for k, known in enumerate(~y.isnan().T):
        alone = fitted(output[known, k], y[known, k]).distribution(output[known, k])
        torch.testing.assert_close(law.cdf(y)[known, k], alone.cdf(y[known, k]))
        torch.testing.assert_close(law.icdf(0.3)[known, k], alone.icdf(0.3))
        assert each[k] == pytest.approx(float(metrics.crps(alone, y[known, k])), rel=3e-3)


def test_a_column_of_targets_is_not_broadcast_and_a_nan_row_is_never_confident():
    output, y = skewed(50)
    rule = fitted(output[:, None], y[:, None])
    output[3] = math.nan
    law = rule.distribution(output[:, None])
    torch.testing.assert_close(law.cdf(y[:, None])[:, 0], law.cdf(y), equal_nan=True)
    for values in (law.cdf(y), law.icdf(0.5), law.sample(), law.mean):
        assert values.isnan().nonzero().tolist() == [[3]]


def test_with_the_head_each_fifth_of_the_noise_is_covered_at_every_level():
    def rows(n):
        x = torch.rand(n, 2)
        return x, x[:, 1] + (0.1 + 0.9 * x[:, 0]) * torch.randn(n)

    net = nn.Linear(2, 1)
    net.weight.data, net.bias.data = torch.tensor([[0.0, 1]]), torch.zeros(1)
    wrapped = cp.ConformalModel(net, cp.ConformalDistribution(cp.CQR()), head=cp.QuantileHead())
    wrapped.fit([rows(3000)])
    x, y = rows(20_000)
    law = wrapped.distribution(x)
    for level in (0.5, 0.8, 0.95):
        hit = covered(wrapped(x, alpha=1 - level)["intervals"], y)
        assert (hit == ((law.cdf(y) - 0.5).abs() < level / 2)).double().mean() > 0.995
        for fifth in range(5):
            assert hit[(5 * x[:, 0]).long() == fifth].double().mean() == pytest.approx(
                level, abs=0.1
            )


def test_bands_without_a_width_do_not_blow_up_the_others():
    rate = torch.where(torch.rand(4000) < 0.25, 0.04, 1 + torch.rand(4000))
    band, y = torch.tensor(stats.poisson.ppf([0.05, 0.95], rate[:, None])), torch.poisson(rate)
    law = fitted(band[:2000], y[:2000], cp.CQR()).distribution(band[2000:])
    plain = fitted(rate[:2000], y[:2000]).distribution(rate[2000:])
    assert law.mean.mean() == pytest.approx(float(y.mean()), abs=0.35)
    assert metrics.crps(law, y[2000:]) < 1.1 * metrics.crps(plain, y[2000:])


def test_an_unseen_group_is_not_certain():
    rule = fitted(*skewed(40), cp.Residual(bounds=(-50, 50)), groups=[0] * 40)
    with pytest.warns(cp.CalibrationWarning, match="not seen"):
        law = rule.distribution([0.0], groups=[1])
    assert law.icdf(torch.tensor([[0.4], [0.6]])).tolist() == [[-50], [50]]
    assert law.mean.isnan().all()


def test_crps_of_a_normal_is_its_closed_form_and_of_a_point_the_error():
    _, mean, std, y = noisy_line(200)
    z = ((y - mean) / std).numpy()
    each = std.numpy() * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - math.pi**-0.5)
    metric = metrics.CRPS()
    for part in (slice(0, 70), slice(70, None)):
        metric.update(Normal(mean[part], std[part]), y[part])
    assert metric.compute() == pytest.approx(each.mean(), rel=1e-3)
    assert metrics.crps(mean[:, None], y) == pytest.approx(float((y - mean).abs().mean()))


def test_the_callback_logs_crps_and_draws_and_the_plot_shows_each_truth(tmp_path):
    rule, (output, y) = cp.ConformalDistribution(cp.Residual()), skewed(150)
    callback = ConformalCallback(rule, dataloader=loader(*skewed(200)))
    trainer = quiet_trainer(callback, logger=CSVLogger(tmp_path))
    (logged,) = trainer.test(PassThrough(), loader(output, y), verbose=False)
    law = rule.distribution(output)
    assert logged["conformal/crps"] == pytest.approx(float(metrics.crps(law, y)))
    assert list(tmp_path.rglob("*pit_histogram*.png"))
    ax = plots.plot_distribution(law, y, max_rows=3)
    assert len(ax.lines) == 3
    np.testing.assert_allclose(ax.collections[0].get_offsets(), torch.stack([y, law.cdf(y)], 1)[:3])


def some():
    return fitted(*skewed(30)).distribution(torch.zeros(4))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: cp.ConformalDistribution(cp.LAC()), "for regression"),
        (lambda: cp.ConformalDistribution(cp.Residual(side="upper")), "use icdf"),
        (lambda: cp.ConformalDistribution(cp.Residual(joint=True)), "joint=True"),
        (lambda: some().icdf(90), "0.9 for 90%"),
        (lambda: some().cdf(torch.zeros(5)), r"ends in \(4,\)"),
        (lambda: metrics.crps(Gamma(torch.ones(2), 1), [1.0, 2]), "Pass samples"),
        (lambda: metrics.crps(torch.zeros(2), [1.0, 2]), "or samples"),
        (
            lambda: cp.ConformalModel(
                nn.Identity(), cp.SplitConformal(cp.Residual())
            ).distribution(),
            "alpha=",
        ),
    ],
)
def test_what_cannot_hold_is_refused(action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action()


@pytest.mark.parametrize("bounds", [(None, None), (None, 1e9)])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_mean_and_the_variance_are_those_of_all_the_residuals(weighted, bounds):
    errors, groups = (2 * torch.randn(20_000).double()).exp(), (torch.arange(20_000) < 6000).long()
    weights = torch.rand(20_000).double() if weighted else torch.ones(20_000).double()
    given = {"weights": weights} if weighted else {}
    rule = cp.ConformalDistribution(cp.Residual(bounds=bounds))
    rule.fit(0 * errors, errors, groups=groups, **given)
    new = {"weights": torch.ones(2)} if weighted else {}
    law = rule.distribution(torch.tensor([3.0, 3.0]).double(), groups=[0, 1], **new)
    for group in (0, 1):
        own, shares = (
            errors[groups == group],
            weights[groups == group] / weights[groups == group].sum(),
        )
        mean = shares @ own
        torch.testing.assert_close(law.mean[group], 3 + mean, rtol=1e-6, atol=0)
        torch.testing.assert_close(
            law.variance[group], shares @ (own - mean) ** 2, rtol=1e-6, atol=0
        )
