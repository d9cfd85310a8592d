"""The quantile head, as a layer and fitted on a frozen network."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sklearn.metrics import mean_pinball_loss
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import SIGMAS, assert_coverage, covered
from tests.support.data import loader, noisy_line


class Point(nn.Module):
    """The true mean of noisy_line, in any units. Its layers are declared out of running order."""

    def __init__(self, scale=1.0, shift=0.0):
        super().__init__()
        self.last, self.first, self.rows_seen = nn.Linear(3, 1), nn.Linear(3, 3), 0
        with torch.no_grad():
            self.first.weight.copy_(100 * torch.eye(3))
            self.first.bias.zero_()
            self.last.weight.copy_(scale * torch.tensor([[0, 0.02, -0.01]]))
            self.last.bias.fill_(shift)

    def forward(self, x):
        self.rows_seen += len(x)
        return self.last(self.first(x))


def with_head(net, **options):
    return cp.ConformalModel(net, cp.SplitConformal(cp.CQR()), head=cp.QuantileHead(**options))


def test_pinball_loss_equals_scikit_learns():
    output, y = torch.randn(50, 2), torch.randn(50)
    expected = [mean_pinball_loss(y, output[:, k], alpha=q) for k, q in enumerate((0.1, 0.7))]
    for target in (y, y[:, None]):
        assert float(cp.pinball_loss(output, target, (0.1, 0.7))) == pytest.approx(
            sum(expected) / 2
        )
    with pytest.raises(ValueError, match="one column for each quantile"):
        cp.pinball_loss(output, output, (0.1, 0.7))


def test_quantiles_cannot_cross():
    head = cp.QuantileHead(5, (0.1, 0.5, 0.6, 0.9), n_targets=3)
    quantiles = head(1e4 * torch.randn(1000, 5))
    assert quantiles.shape == (1000, 3, 4)
    assert (quantiles.diff() >= 0).all()


def test_as_a_last_layer_it_learns_the_quantiles():
    head, y = cp.QuantileHead(1), torch.randn(4000)
    optimizer = torch.optim.Adam(head.parameters(), 0.05)
    for _ in range(300):
        optimizer.zero_grad()
        cp.pinball_loss(head(torch.ones(4000, 1)), y, head.quantiles).backward()
        optimizer.step()
    torch.testing.assert_close(
        head(torch.ones(1, 1))[0], y.quantile(torch.tensor([0.05, 0.95])), atol=0.05, rtol=0
    )


@pytest.mark.parametrize(("scale", "shift", "own_rows"), [(1.0, 0.0, False), (1e4, 1e6, True)])
def test_coverage_holds_in_every_fifth_of_the_noise_range(scale, shift, own_rows):
    (x, _, _, y), (new, _, _, truth), (train, _, _, known) = (
        noisy_line(n, n) for n in (4000, 30000, 3000)
    )
    y, truth, known, net = (
        scale * y + shift,
        scale * truth + shift,
        scale * known + shift,
        Point(scale, shift),
    )
    before, state = net(new), torch.get_rng_state()
    net.rows_seen = 0
    wrapped = with_head(net).fit(
        loader(x, y), head_loader=loader(train, known) if own_rows else None
    )
    assert net.rows_seen == (7000 if own_rows else 4000)
    assert torch.equal(torch.get_rng_state(), state)
    answer = wrapped(new)
    plain = cp.ConformalModel(net, cp.SplitConformal(cp.Residual())).fit(loader(x, y))(new)

    def worst_gap(intervals):
        hits, fifth = covered(intervals, truth).float(), (new[:, 0] * 5).long()
        return max(abs(hits[fifth == k].mean() - 0.9) for k in range(5))

    # A fifth's coverage has the noise of the rows that taught it, set the threshold and test it.
    rows = (0.85 * (3000 if own_rows else 2000) / 5, 4000 if own_rows else 2000, 30000 / 5)
    noise = math.sqrt(sum(0.9 * 0.1 / count for count in rows))
    assert worst_gap(answer["intervals"]) < SIGMAS * noise < 0.1 < worst_gap(plain["intervals"])
    assert_coverage(covered(answer["intervals"], truth), 4000 if own_rows else 2000)
    assert wrapped.rule.cells.counts[0] == (4000 if own_rows else 2000)
    assert torch.equal(answer["prediction"], before)
    assert wrapped.pipeline.fit_metadata["layer"] == "last"
    assert not any(module._forward_pre_hooks for module in net.modules())


def test_several_targets_a_named_layer_and_a_reload():
    def build():
        net = nn.Sequential(nn.Linear(3, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))
        head = cp.QuantileHead(quantiles=(0.05, 0.5, 0.95), layer="1")
        return cp.ConformalModel(net, cp.SplitConformal(cp.CQR(joint=True)), head=head)

    x, _, _, y = noisy_line(5000)
    y = torch.stack([y, 50 * torch.randn(5000)], 1)
    wrapped, fresh = build(), build()
    with torch.inference_mode():
        wrapped.fit(loader(x[:600], y[:600]))
    fresh.load_state_dict(wrapped.state_dict())
    intervals = fresh(x[600:])["intervals"]
    assert torch.equal(intervals, wrapped(x[600:])["intervals"])
    assert_coverage(covered(intervals, y[600:]).all(1), 300)


def test_threads_do_not_take_each_others_features():
    x, _, _, y = noisy_line(1000)
    wrapped = with_head(Point()).fit(loader(x, y)).eval()
    batches = list(x.split(10)) * 5
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda batch: wrapped(batch)["intervals"], batches))
    torch.testing.assert_close(found, [wrapped(batch)["intervals"] for batch in batches])


@pytest.mark.parametrize(
    ("net", "options", "message"),
    [
        (nn.AdaptiveAvgPool1d(1), {}, "Pass layer="),
        (Point(), {"layer": "fc"}, "no submodule named 'fc'"),
    ],
)
def test_missing_features_are_reported(net, options, message):
    with pytest.raises(ValueError, match=message):
        with_head(net, **options).fit(loader(*noisy_line(50)[::3]))


@pytest.mark.parametrize("alpha", [0.2, 0.5])
def test_a_heads_quantiles_follow_alpha(alpha):
    (x, _, _, y), (new, _, std, truth) = noisy_line(6000), noisy_line(20_000, 1)
    net = nn.Linear(3, 1)
    net.load_state_dict({"weight": torch.tensor([[0.0, 2, -1]]), "bias": torch.zeros(1)})
    wrapped = cp.ConformalModel(net, cp.SplitConformal(cp.CQR(), alpha), head=cp.QuantileHead())
    hits = covered(wrapped.fit([(x, y)], progress=False)(new)["intervals"], truth)
    assert wrapped.head.quantiles == (alpha / 2, 1 - alpha / 2)
    # The quietest fifth has 600 of the rows that the head learns from: 4 standard errors are 0.08.
    assert abs(hits[std.argsort()[:4000]].double().mean() - (1 - alpha)) < 0.09


def test_quantiles_that_were_given_stay():
    x, _, _, y = noisy_line(100)
    head = cp.QuantileHead(quantiles=(0.05, 0.95))
    cp.ConformalModel(nn.Linear(3, 1), cp.SplitConformal(cp.CQR(), 0.2), head=head).fit([(x, y)])
    assert head.quantiles == cp.QuantileHead(3).quantiles == (0.05, 0.95)
