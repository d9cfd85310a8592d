"""Tied values that rounding must not lose. The suites ask this of every score and calibrator."""

import math

import pytest
import torch
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import covered
from tests.support.data import disturbed, loader, noisy_line
from tests.support.score_cases import own_miss_loss


@pytest.mark.parametrize("top", [2.0, 0.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_joint_intervals_cover_zero_inflated_targets(dtype, top):
    band = torch.tensor([0.0, top], dtype=dtype).expand(400, 2, 2)
    for _ in range(60):
        y = torch.rand(400, 2, dtype=dtype) * (torch.rand(400, 2) < 0.1)
        rule = cp.SplitConformal(cp.CQR(symmetric=False, joint=True)).fit(band, y)
        assert (rule(band[:1])[..., 0] <= 0).all()


def test_an_own_loss_gives_the_sets_of_the_built_in_one():
    for seed in range(30, 60):
        torch.manual_seed(seed)
        logits = (4 * torch.randn(2, 3))[torch.arange(200) % 2]
        labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
        own, built_in = (
            cp.RiskControl(cp.LAC(), loss).fit(logits, labels)
            for loss in (own_miss_loss, cp.miscoverage_rate)
        )
        assert torch.equal(own(logits), built_in(logits))
        assert own_miss_loss(own(logits), labels).mean() <= 0.1


class Rounding(nn.Module):
    """A network whose output for a row depends on the batch, as matrix products make it."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x) if len(x) > 1 else disturbed(self.net(x))


@pytest.mark.parametrize("from_logits", [True, False])
@pytest.mark.parametrize("score", [cp.LAC(), cp.APS(False), cp.RAPS(0.1, 1, False)])
def test_large_logits_give_one_row_the_sets_of_a_batch(score, from_logits):
    for _ in range(10):
        net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 3))
        nn.init.constant_(net[2].bias, 70)
        model = nn.Sequential(Rounding(net), nn.Identity() if from_logits else nn.Softmax(1))
        inputs = 5 * torch.randn(4, 8)
        x = inputs[torch.arange(512) % 4]
        y = torch.multinomial(net(x).softmax(1), 1)[:, 0]
        wrapped = cp.ConformalModel(model, cp.SplitConformal(score), from_logits=from_logits)
        wrapped.fit(loader(x, y, batch_size=256), progress=False)
        alone = torch.cat([wrapped(row[None])["sets"] for row in inputs])
        assert torch.equal(alone, wrapped(x[:256])["sets"][:4])


@pytest.mark.parametrize("score", [cp.APS(False), cp.RAPS(0.1, 1, False)])
def test_tied_classes_stay_together_when_rounding_orders_them(score):
    logits = torch.tensor([[0.46, 0.46, 0.08]]).log().expand(200, 3)
    rule = cp.SplitConformal(score).fit(logits, torch.arange(200) % 2)
    assert rule(disturbed(logits)).tolist() == [[True, True, False]] * 200
    assert (rule.p_values(disturbed(logits))[:, :2] > 0.1).all()


def as_given(x, y):
    return lambda new: new[:, 0]


METHODS = {
    "split": lambda x, y: cp.SplitConformal(cp.Residual()).fit(x, y),
    "adaptive": lambda x, y: cp.AdaptiveConformal(cp.Residual()).fit(x, y),
    "risk": lambda x, y: cp.RiskControl(cp.Residual(), cp.miscoverage_rate).fit(x, y),
    "CV+": lambda x, y: cp.CVPlus(as_given, folds=2).fit(x, y),
    "jackknife+": lambda x, y: cp.JackknifePlus(cp.Ridge(0)).fit(x, y),
    "full": lambda x, y: cp.FullConformal(cp.Ridge(0), cp.Residual()).fit(x, y),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", METHODS)
def test_exact_predictions_near_zero_have_the_room_of_the_larger_ones(name, dtype):
    x = torch.tensor([0.0, 0.0, 0.0, 64.0]).repeat(25)[:, None]
    y = x[:, 0].to(dtype)
    assert covered(METHODS[name](x, y)(disturbed(x)), y).all()


@pytest.mark.parametrize("offset", [0.0, 1000.0])
def test_intervals_are_hardly_wider_than_their_formula(offset):
    _, mean, _, y = noisy_line(999)
    mean, y = mean + offset, y + offset
    mean[0] = 1e12  # one wild output must not set the room
    half = (y - mean).abs().double().kthvalue(900).values
    widths = cp.SplitConformal(cp.Residual()).fit(mean, y)(mean[1:]).diff()
    assert ((widths >= 2 * half - 1e-4) & (widths <= 2 * half * 1.003)).all()


@pytest.mark.parametrize("make", [cp.APS, cp.RAPS, lambda **o: cp.RAPS(0.1, 1, **o)])
def test_include_last_takes_impossible_classes_only_when_it_must(make):
    logits = cp.to_logits([[0.6, 0.4, 0.0, 0.0]] * 20)
    rule = cp.SplitConformal(make(include_last=True))
    assert rule.fit(logits, [0] * 12 + [1] * 8)(logits[:1]).tolist() == [[True, True, False, False]]
    with pytest.warns(cp.CalibrationWarning, match="probability of 0"):
        assert rule.fit(logits, [0] * 12 + [2] * 8)(logits[:1]).all()


@pytest.mark.filterwarnings("ignore:alpha is the miss rate")
def test_raps_include_last_is_the_authors_rule():
    logits, labels = 2 * torch.randn(600, 20), torch.randint(20, (600,))
    probs, order = logits.double().softmax(1).sort(1, descending=True)
    running = probs.cumsum(1) + 0.05 * (torch.arange(1, 21) - 3).clamp(min=0)
    own = running.gather(1, order.argsort(1))[torch.arange(300), labels[:300]]
    for alpha in (0.5, 0.99):
        limit = own.kthvalue(math.ceil(301 * (1 - alpha))).values
        rule = cp.SplitConformal(cp.RAPS(0.05, 3, include_last=True), alpha)
        sizes = rule.fit(logits[:300], labels[:300])(logits[300:]).sum(1)
        fewest, most = ((running[300:] <= limit + gap).sum(1) + 1 for gap in (-2e-4, 2e-4))
        assert ((fewest <= sizes) & (sizes <= most)).all()
