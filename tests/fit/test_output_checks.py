"""Outputs that do not suit the targets are reported, and an untrained model's are not."""

import warnings

import pytest
import torch
from torch import nn
from torch.distributions import AffineTransform

import torchcp_lite as cp
from tests.support.assertions import assert_coverage, covered, refused, speaks
from tests.support.builders import wrap_identity
from tests.support.data import line_rows, noisy_line, seeded
from tests.support.modules import Data, Regressor, quiet_trainer
from torchcp_lite.callbacks import ConformalCallback

X, MEAN, STD, Y = noisy_line(200)
BAND = torch.stack([MEAN - STD, MEAN + STD], 1)


def test_swapped_columns_are_refused_and_a_few_crossed_rows_are_not():
    for make in (cp.SplitConformal, cp.AdaptiveConformal):
        with refused(r"flip\(-1\)"):
            make(cp.CQR()).fit(BAND.flip(1), Y)
        rule = make(cp.CQR()).fit(torch.cat([BAND[:20].flip(1), BAND[20:]]), Y)
        rule(BAND[:2].flip(1))
        with speaks(r"flip\(-1\)"):
            rule(BAND.flip(1))
    with refused(r"flip\(-1\)"):
        cp.SplitConformal(cp.CQR()).fit(
            torch.stack([BAND, BAND.flip(1)], 1), Y[:, None].expand(-1, 2)
        )
    with refused("mean, spread"):
        cp.SplitConformal(cp.ScaledResidual()).fit(torch.stack([STD, MEAN + 50], 1), Y + 50)


def test_an_untrained_model_is_no_false_alarm():
    class Quantiles(Regressor):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(3, 2)
            nn.init.zeros_(self.net.weight)
            self.net.bias.data = torch.tensor([0.01, 0.0])

        def loss(self, output, y):
            return cp.pinball_loss(output, y, (0.05, 0.95))

    callback = ConformalCallback(cp.SplitConformal(cp.CQR()))
    quiet_trainer(callback, max_epochs=2).fit(Quantiles(), datamodule=Data(line_rows))
    assert callback.rule.fitted


def test_quantiles_that_cross_without_making_a_band_only_speak():
    counts = (torch.rand(200) < 0.03).float()
    for output, target in ((torch.tensor([0.01, 0.0]), Y), (torch.tensor([1e-3, -1e-3]), counts)):
        with speaks("quantiles just cross"):
            cp.SplitConformal(cp.CQR()).fit(output.expand(200, 2), target)


class Swapped(Regressor):
    """Its quantiles start out as a swapped band, and training sorts them."""

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 2)
        nn.init.zeros_(self.net.weight)
        self.net.bias.data = torch.tensor([1.5, -0.5])

    def loss(self, output, y):
        return 30 * cp.pinball_loss(output, y, (0.05, 0.95))


@pytest.mark.parametrize("options", [{"max_epochs": 3}, {"fast_dev_run": True}])
def test_a_model_is_not_refused_before_it_is_trained(options):
    model, rule = Swapped(), cp.SplitConformal(cp.CQR())
    with refused("swapped"):
        cp.ConformalModel(model, rule).fit([line_rows(200, 0)])
    callback = ConformalCallback(rule, log_validation=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*bands to a point")
        quiet_trainer(callback, **options).fit(model, datamodule=Data(line_rows))
    assert callback.rule.fitted


def test_targets_in_other_units():
    output = torch.randn(4000, generator=seeded(0))
    target = output + 0.5 * torch.randn(4000, generator=seeded(1))
    own = 150 + 20 * target
    with pytest.warns(cp.CalibrationWarning, match="other units.*inverse_transform"):
        cp.SplitConformal(cp.Residual()).fit(output, own)
    with pytest.warns(cp.CalibrationWarning, match="other units"):
        wrap_identity(cp.SplitConformal(cp.Residual())).fit([(output, own)])
    wrapped = wrap_identity(
        cp.SplitConformal(cp.Residual()), inverse_transform=AffineTransform(150.0, 20.0)
    )
    intervals = wrapped.fit([(output[:2000], target[:2000])])(output[2000:])["intervals"]
    assert_coverage(covered(intervals, own[2000:]), 2000)
    assert float(intervals.diff().mean()) == pytest.approx(2 * 1.645 * 10, rel=0.1)
