"""An interval for each pixel: any size, holes, the head on a feature map, and the figure."""

import io
import math

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from matplotlib.figure import Figure
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import assert_mean_between
from tests.support.data import loader
from tests.support.modules import quiet_trainer
from torchcp_lite import metrics, plots
from torchcp_lite.callbacks import ConformalCallback

pytestmark = pytest.mark.slow


def risk(score=None, loss=cp.miscoverage_rate, **options):
    return cp.RiskControl(score or cp.Residual(), loss, **options)


def scenes(n, size=(12, 16), by="brightness", holes=0.2):
    """Smooth images, and a depth that is their brightness plus noise that varies across them."""
    images = nn.functional.interpolate(torch.rand(n, 1, 2, 2), size, mode="bilinear")
    cause = images if by == "brightness" else torch.linspace(0, 1, size[1])
    depth = images + (0.02 + cause**3) * torch.randn_like(images)
    return images, depth.masked_fill(torch.rand_like(depth) < holes, math.nan)


def missed(intervals, depth):
    outside = (depth < intervals[..., 0]) | (depth > intervals[..., 1])
    return outside.flatten(1).sum(1) / (~depth.isnan()).flatten(1).sum(1)


class Depth(L.LightningModule):
    """It gives the brightness, from a map of half the size if ``halved``."""

    def __init__(self, halved=False):
        super().__init__()
        self.gate, self.first, self.last = nn.Linear(1, 1), nn.Conv2d(1, 4, 1), nn.Conv2d(4, 1, 1)
        self.halved = halved
        with torch.no_grad():
            self.first.weight.fill_(1), self.first.bias.zero_()
            self.last.weight.fill_(0.25), self.last.bias.zero_()

    def forward(self, x):
        self.gate(x.mean((2, 3)))  # as in a squeeze-and-excitation block
        small = nn.functional.avg_pool2d(x, 2, ceil_mode=True) if self.halved else x
        return nn.functional.interpolate(self.last(self.first(small)), x.shape[2:], mode="bilinear")

    def test_step(self, batch, index):
        self(batch[0])

    validation_step = test_step


def own(region, target, ignore_nan=False):
    return cp.miscoverage_rate(region, target, ignore_nan=ignore_nan)


@pytest.mark.parametrize("loss", [cp.miscoverage_rate, own])
def test_the_threshold_is_the_first_that_meets_the_bound_with_either_kind_of_hole(loss):
    output, depth = scenes(30, (4, 5))
    errors = (depth.double() - output).abs()
    for threshold in errors[~depth.isnan()].sort().values:
        shares = (errors > threshold).flatten(1).sum(1) / (~depth.isnan()).flatten(1).sum(1)
        if (shares.double().sum() + 1) / 31 <= 0.1 + 1e-8:
            break
    found = risk(loss=loss, ignore_nan=True).fit(output, depth).threshold
    assert found == pytest.approx(float(threshold), rel=1e-4)
    marked = risk(ignore_index=-9).fit(output, depth.nan_to_num(-9)).threshold
    assert marked == pytest.approx(float(threshold), rel=1e-4)


def test_the_risk_holds_on_images_of_many_sizes():
    risks = []
    for _ in range(100):
        wrapped = cp.ConformalModel(nn.Identity(), risk(ignore_nan=True))
        wrapped.fit([scenes(30, (6, 6)), scenes(30, (4, 9))], progress=False)
        images, depth = scenes(50, (8, 5))
        risks.append(missed(wrapped(images)["intervals"], depth).mean())
    assert_mean_between(risks, 0.1 - 2 / 61, 0.1)


@pytest.mark.parametrize(
    ("by", "halved", "max_values"), [("brightness", True, 10**7), ("place", False, 60_000)]
)
def test_the_head_follows_noise_that_varies_across_the_image(by, halved, max_values):
    batches = [scenes(40, size, by) for size in ((12, 16), (12, 16) if halved else (15, 11)) * 4]
    images, depth = scenes(400, (12, 16), by)
    widths = []
    for score, head in ((cp.Residual(), None), (cp.CQR(), cp.QuantileHead())):
        wrapped = cp.ConformalModel(Depth(halved), risk(score, ignore_nan=True), head=head)
        intervals = wrapped.fit(batches, max_values=max_values, progress=False)(images)["intervals"]
        assert wrapped(torch.rand(2, 1, 31, 20))["intervals"].shape == (2, 1, 31, 20, 2)
        shares = missed(intervals, depth)
        assert abs(shares.mean() - 0.097) < 0.005 + 4 * shares.std() * (1 / 400 + 1 / 160) ** 0.5
        widths.append(metrics.interval_width(intervals))
    assert wrapped.pipeline.layer == "last"
    assert widths[1] < widths[0]
    cause = images if by == "brightness" else torch.linspace(0, 1, 16).expand_as(images)
    pair = torch.stack([intervals.diff().flatten(), cause.flatten() ** 3])
    assert pair.corrcoef()[0, 1] > 0.9


@pytest.mark.parametrize("size", [(40,), (6, 6), (4, 4, 4)])
def test_a_head_on_maps_of_any_rank_and_several_channels(size):
    features, point = torch.rand(60, 3, *size), torch.zeros(60, 2, *size)
    truth = point + torch.tensor([0.0, 5]).reshape(2, *[1] * len(size)) + torch.randn_like(point)
    head = cp.QuantileHead().fit(features, point, truth)
    quantiles = head(features[:5, ..., :3], point[:5, ..., :3])
    assert quantiles.shape == (5, 2, *size[:-1], 3, 2)
    expected = torch.tensor([[-1.645, 1.645], [3.355, 6.645]])
    torch.testing.assert_close(
        quantiles.transpose(0, 1).reshape(2, -1, 2).mean(1), expected, atol=0.25, rtol=0
    )


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_the_callback_logs_and_draws(precision, tmp_path):
    rule, test = risk(cp.CQR(), ignore_nan=True), [scenes(3, (9, 9)), scenes(20)]
    options = {"head": cp.QuantileHead(), "log_validation": True, "drift": cp.DriftMonitor(1e-6)}
    callback = ConformalCallback(rule, dataloader=loader(*scenes(160, (4, 4))), **options)
    trainer = quiet_trainer(callback, logger=CSVLogger(tmp_path), precision=precision)
    model, rows = Depth(), torch.utils.data.DataLoader(test, None)
    (logged,) = trainer.test(model, rows, verbose=False)
    wrapped = callback.wrap(model)
    shares = [missed(wrapped(x.to(model.dtype))["intervals"], depth) for x, depth in test]
    assert logged["conformal/risk"] == pytest.approx(float(torch.cat(shares).mean()), abs=1e-3)
    assert len(list(tmp_path.rglob("*image_intervals*"))) == 1
    assert 0 < trainer.validate(model, rows, verbose=False)[0]["conformal/val_interval_width"] < 9


def test_the_figure_shows_the_input_the_width_and_the_misses():
    images, depth = scenes(3)
    intervals = torch.stack([0.5 * images, 1.5 * images], -1)
    ax = plots.plot_image_intervals(
        images, intervals, depth, ignore_nan=True, ax=Figure().subplots()
    )
    ax.figure.savefig(io.BytesIO(), format="png")
    _, width, misses = (torch.tensor(cell.images[0].get_array()) for cell in ax.child_axes[3:6])
    torch.testing.assert_close(width.float(), images[1, 0])
    assert torch.equal(misses[..., 1] < 0.5, ((depth - images).abs() > images / 2)[1, 0])
    assert torch.equal(misses[..., 0] < 0.8, depth[1, 0].isnan())


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: risk().fit(*scenes(20)), "ignore_nan=True"),
        (lambda: cp.ConformalModel(Depth(), risk()).fit([scenes(20)]), "ignore_nan=True"),
        (lambda: metrics.coverage([[0, 1]], [math.nan]), "ignore_nan=True"),
        (lambda: risk(cp.LAC(), ignore_nan=True), "for regression"),
        (lambda: metrics.coverage([[True, False]], [0], ignore_nan=True), "for intervals"),
        (lambda: risk(cp.Residual(joint=True), ignore_nan=True).fit(*scenes(40)), "cannot learn"),
        (lambda: risk().fit(*scenes(20, holes=0))(torch.zeros(2, 3, 5, 5)), "fit saw"),
        (
            lambda: cp.SplitConformal(cp.Residual()).fit(*scenes(20, holes=0))(
                scenes(1, (5, 5))[0]
            ),
            "Only RiskControl",
        ),
    ],
)
def test_refusals(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_the_head_passes_over_torchvisions_auxiliary_branch():
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.segmentation import FCN

    body = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Conv2d(2, 2, 1))
    backbone = IntermediateLayerGetter(body, {"0": "aux", "1": "out"})
    net = FCN(backbone, nn.Conv2d(2, 1, 1), nn.Conv2d(2, 1, 1))
    wrapped = cp.ConformalModel(net, risk(cp.CQR()), head=cp.QuantileHead())
    assert wrapped.fit([scenes(24, (2, 2), holes=0)]).pipeline.layer == "classifier"
