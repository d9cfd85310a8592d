"""``inverse_transform``: answers in the user's units, with the coverage of the model's."""

import math
import pickle

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.distributions import AffineTransform, ComposeTransform, ExpTransform, SigmoidTransform

import torchcp_lite as cp
from tests.support.assertions import assert_coverage, covered
from tests.support.data import line_rows, loader, points, quantiles, spreads
from tests.support.modules import Data, PassThrough, Regressor, quiet_trainer
from torchcp_lite import metrics
from torchcp_lite.callbacks import ConformalCallback

TRANSFORMS = {
    "affine": AffineTransform(torch.tensor([500.0]), 30.0),
    "falling": AffineTransform(1.0, -2.0),
    "inverse": AffineTransform(1.0, 4.0).inv,
    "logged": ComposeTransform([AffineTransform(3.0, 0.5), ExpTransform()]),
    "sigmoid": SigmoidTransform(),
    "own": torch.expm1,
    "numpy": lambda y: np.sinh(-y.numpy()),
}


def fitted(transform, data, rule=None, **options):
    rule = rule or cp.SplitConformal(cp.Residual())
    wrapped = cp.ConformalModel(nn.Identity(), rule, inverse_transform=transform, **options)
    return wrapped.fit([data], progress=False)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(
    ("score", "data"), [(cp.Residual, points), (cp.ScaledResidual, spreads), (cp.CQR, quantiles)]
)
def test_intervals_are_the_image_of_the_models_and_cover_as_often(name, score, data):
    def mapped(values):
        return torch.as_tensor(TRANSFORMS[name](values.double())).float()

    (output, y), rows = data(2000, 1), data(199, 0)
    answer = fitted(TRANSFORMS[name], rows, cp.SplitConformal(score()))(output)
    plain = cp.SplitConformal(score()).fit(*rows)(output)
    torch.testing.assert_close(answer["intervals"], mapped(plain).sort().values)
    assert_coverage(covered(answer["intervals"], mapped(y)), 199)
    expected = mapped(output[:, 0] if data is spreads else output)
    torch.testing.assert_close(
        answer["prediction"], expected.sort().values if data is quantiles else expected
    )


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_distribution_is_in_the_users_units(name):
    def mapped(values):
        return torch.as_tensor(TRANSFORMS[name](values.double()))

    (output, y), rows = points(100, 1), points(199, 0)
    law = fitted(TRANSFORMS[name], rows, cp.ConformalDistribution(cp.Residual())).distribution(
        output
    )
    atoms = mapped(output.double()[:, None] + (rows[1].double() - rows[0].double())).sort().values
    expected = ((atoms <= mapped(y)[:, None]).sum(1) + 0.5) / 200
    torch.testing.assert_close(law.cdf(mapped(y)), expected.float())
    torch.testing.assert_close(law.icdf(0.9), atoms[:, 179].float(), rtol=3e-5, atol=3e-5)
    torch.testing.assert_close(law.mean, atoms.mean(1).float())
    assert metrics.crps(law, mapped(y)) == pytest.approx(float(metrics.crps(atoms, mapped(y))))
    assert (law.icdf(0.0) <= atoms[:, 0].float()).all()


@pytest.mark.parametrize("targets", [1, 3])
def test_each_target_has_its_own_scale_as_a_transform_or_a_scaler(targets):
    raw = torch.randn(300, targets) * torch.tensor([1, 10, 100])[:targets] + 50
    scaler = StandardScaler().fit(raw)
    y = torch.tensor(scaler.transform(raw)).float()
    output = y + torch.randn_like(y) / 3
    affine = AffineTransform(torch.tensor(scaler.mean_), torch.tensor(scaler.scale_))
    first, second = (fitted(t, (output, y))(output) for t in (affine, scaler.inverse_transform))
    torch.testing.assert_close(first, second)
    assert first["prediction"].shape == output.shape
    assert metrics.coverage(first["intervals"], raw) == pytest.approx(271 / 300)


def counts(n):
    """Many are 0, which is the bound, and none comes back from float32 as it went in."""
    rate = 3 * torch.rand(n)
    raw = torch.poisson(rate)
    return (rate - 1.7) / 0.7, (raw - 1.7) / 0.7, raw


@pytest.mark.parametrize("side", ["both", "upper"])
def test_bounds_are_in_the_users_units_and_the_logs_too(side):
    rule = cp.SplitConformal(cp.Residual(side=side, bounds=(0, None)))
    callback = ConformalCallback(
        rule, dataloader=loader(*counts(199)[:2]), inverse_transform=AffineTransform(1.7, 0.7)
    )
    (output, y, raw), module = counts(1000), PassThrough()
    (logged,) = quiet_trainer(callback).test(module, loader(output, y), verbose=False)
    intervals = callback.wrap(module)(output)["intervals"]
    assert intervals.min() == 0
    assert_coverage(covered(intervals, raw), 199)
    assert logged["conformal/coverage"] == pytest.approx(float(metrics.coverage(intervals, raw)))
    assert logged["conformal/interval_width"] == pytest.approx(float(intervals.diff().mean()))
    with pytest.raises(ValueError, match="outside bounds"):
        fitted(AffineTransform(1.6, 0.7), (output, y), rule)


def test_an_infinite_end_stays_infinite_whatever_the_function_makes_of_it():
    output, y = (values / 10 + 3 for values in points(99, 0))
    wrapped = fitted(torch.square, (output, y), cp.SplitConformal(cp.Residual(side="upper")))
    assert wrapped(output)["intervals"][:, 0].isneginf().all()
    assert wrapped(output)["intervals"][:, 1].isfinite().all()
    assert wrapped(torch.tensor([math.nan]))["intervals"][0, 1].isnan()


@pytest.mark.parametrize("kind", [cp.AdaptiveConformal, cp.QuantileTracker])
def test_a_stream_learns_from_regions_in_the_users_units(kind):
    (output, y), transform = points(160, 0), TRANSFORMS["logged"]
    plain, own = (fitted(t, (output[:99], y[:99]), kind(cp.Residual())) for t in (None, transform))
    for x, truth in zip(output[99:].split(3), y[99:].split(3), strict=True):
        for wrapped in (plain, own):
            wrapped.update(x, target=truth, region=wrapped(x)["intervals"])
    assert own.rule.threshold == plain.rule.threshold


def test_depth_with_holes_and_a_drift_monitor_are_in_those_units():
    output = torch.rand(200, 1, 4, 4)
    y = (output + torch.randn_like(output) / 5).masked_fill(torch.rand_like(output) < 0.2, -9)
    rule = cp.RiskControl(cp.Residual(bounds=(0.1, None)), cp.miscoverage_rate, ignore_index=-9)
    answer = fitted(ExpTransform(), (output, y), rule)(output)
    missed = cp.miscoverage_rate(answer["intervals"], y.exp().where(y != -9, -9), -9).mean()
    assert 0.09 < missed <= 0.1
    wrapped = fitted(TRANSFORMS["affine"], points(500, 0), drift=cp.DriftMonitor(1e-4))
    output, y = points(500, 1)
    assert not wrapped.drift.update(wrapped(output), 500 + 30 * y).alarm


@pytest.mark.parametrize("name", ["logged", "own"])
def test_it_is_saved_or_asked_for(name, tmp_path):
    transform, saver, module = TRANSFORMS[name], ModelCheckpoint(tmp_path), Regressor()
    callback = ConformalCallback(
        cp.ConformalDistribution(cp.CQR()),
        head=cp.QuantileHead(),
        inverse_transform=transform,
        log_validation=True,
    )
    quiet_trainer(callback, saver).fit(module, datamodule=Data(line_rows))
    wrapped, x = callback.wrap(module), line_rows(9, 9)[0]
    wrapped.save_calibration(tmp_path)
    given = {"inverse_transform": transform} if name == "own" else {}
    for twin in (
        cp.ConformalModel.from_checkpoint(saver.best_model_path, Regressor(), **given),
        cp.ConformalModel.load_calibration(tmp_path, module, **given),
        pickle.loads(pickle.dumps(wrapped)),
    ):
        torch.testing.assert_close(twin(x), wrapped(x))
        torch.testing.assert_close(twin.distribution(x).cdf(1.0), wrapped.distribution(x).cdf(1.0))
    with pytest.raises(ValueError, match="Pass that function" if given else "other settings"):
        cp.ConformalModel.load_calibration(
            tmp_path, module, inverse_transform=None if given else ExpTransform()
        )


def segments(n):
    rate = torch.tensor([0.5, 1.0, 3.0])[torch.randint(3, (n,))]
    return rate, torch.poisson(rate)


@pytest.mark.parametrize(
    ("forward", "inverse"),
    [
        (torch.sqrt, lambda y: y.clamp(min=0) ** 2),
        (torch.log1p, torch.expm1),
        (lambda y: (y - 1.7) / 0.7, AffineTransform(1.7, 0.7)),
    ],
)
def test_tied_counts_keep_their_quantiles_and_a_uniform_cdf(forward, inverse):
    (rate, y), (new, truth) = segments(3000), segments(1500)
    rule = cp.ConformalDistribution(cp.Residual())
    wrapped = fitted(inverse, (0.9 * forward(rate), forward(y)), rule)
    law = wrapped.distribution(0.9 * forward(new), u=torch.rand(1500))
    error = 4 * 0.5 * (1 / 3000 + 1 / 1500) ** 0.5
    for level in (0.1, 0.3, 0.5, 0.7, 0.9):
        assert (law.cdf(truth) < level).double().mean() == pytest.approx(level, abs=error)
        inside = truth <= law.icdf(level) if level >= 0.5 else truth >= law.icdf(level)
        assert inside.double().mean() > max(level, 1 - level) - error


def test_skewed_targets_in_the_models_units_are_not_warned_of():
    y = torch.poisson(torch.full((500,), 0.3)).sqrt()
    assert fitted(lambda y: y.clamp(min=0) ** 2, (y.mean().expand(500), y)).fitted


def test_a_scaler_gets_finite_columns_and_exp_keeps_its_limit():
    (output, y), upper = quantiles(99, 0), cp.SplitConformal(cp.CQR(side="upper"))
    inverse = StandardScaler().fit([[1.0], [9.0]]).inverse_transform
    lower, bound = fitted(inverse, (output, y[:, None]), upper)(output)["intervals"].unbind(1)
    assert lower.isneginf().all()
    assert (4 * y + 5 <= bound).sum() == 90
    assert (fitted(torch.exp, (output, y), upper)(output)["intervals"][:, 0] == 0).all()


def test_a_step_that_converts_the_target_is_not_advised_to_convert_twice():
    class Standardising(PassThrough):
        def test_step(self, batch, index):
            nn.functional.mse_loss(self(batch[0]), (batch[1] - 500) / 30)

    (output, y), (new, truth) = points(99, 0), points(30, 1)
    callback = ConformalCallback(
        cp.SplitConformal(cp.Residual()),
        dataloader=loader(output, 500 + 30 * y),
        inverse_transform=TRANSFORMS["affine"],
    )
    with pytest.raises(ValueError, match="batch_fn") as caught:
        quiet_trainer(callback).test(Standardising(), loader(new, 500 + 30 * truth), verbose=False)
    assert "def output_fn" not in str(caught.value)


def test_targets_in_the_users_units_are_refused():
    output, y = points(99, 0)
    with pytest.raises(ValueError, match="expected in the model's units"):
        fitted(TRANSFORMS["affine"], (output, 500 + 30 * y))


def own_loss(region, target):
    return cp.miscoverage_rate(region, target)


@pytest.mark.parametrize(
    ("transform", "rule", "message"),
    [
        (torch.square, None, "not monotone"),
        (torch.sin, None, "not monotone"),
        (lambda y: 0 * y, None, "not monotone"),
        (AffineTransform(1.0, 0.0), None, "not monotone"),
        (torch.log, None, "not finite"),
        (AffineTransform(math.nan, 1.0), None, "not finite"),
        (lambda y: y.mean(), None, "expected the same"),
        (ExpTransform, None, "must be a function"),
        (torch.neg, cp.SplitConformal(cp.Residual(side="upper")), "falls"),
        (torch.exp, cp.SplitConformal(cp.LAC()), "for regression"),
        (torch.exp, cp.RiskControl(cp.Residual(), own_loss), "loss of your own"),
    ],
)
def test_what_cannot_hold_is_refused(transform, rule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fitted(transform, points(99, 0), rule)


@pytest.mark.parametrize(
    "mixing",
    [
        lambda y: y.cumsum(-1),
        lambda y: y.cumsum(0),
        lambda y: y + 0.01 * y.mean(-1, keepdim=True),
        lambda y: y.flip(-1),
    ],
)
@pytest.mark.parametrize("horizons", [2, 12])
def test_a_map_that_mixes_values_is_refused(mixing, horizons):
    x = torch.randn(200, horizons)
    wrapped = cp.ConformalModel(
        nn.Identity(), cp.SplitConformal(cp.Residual()), inverse_transform=mixing
    )
    with pytest.raises(ValueError, match="act on each value alone"):
        wrapped.fit([(x, x + 0.1 * torch.randn_like(x))])


def test_targets_in_the_users_units_are_refused_for_a_weak_model_too():
    x, noise = torch.randn(2, 600, generator=torch.Generator().manual_seed(0))
    rule = cp.SplitConformal(cp.Residual())
    wrapped = cp.ConformalModel(torch.nn.Identity(), rule, inverse_transform=lambda v: v * 50)
    with pytest.raises(ValueError, match="expected in the model's units"):
        wrapped.fit([(x, (x + 0.7 * noise) * 50)])
    assert wrapped.fit([(x, x + 0.7 * noise)]).fitted
