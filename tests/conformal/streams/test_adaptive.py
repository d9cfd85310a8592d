"""``AdaptiveConformal`` follows a drift, and keeps its bound on any sequence."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import torchcp_lite as cp
from tests.support.assertions import covered
from tests.support.data import gaussian_classes, noisy_line
from tests.support.streams import STREAMS, longest_run, run_stream, stretches

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("batch", "delay"), [(1, 0), (5, 3)])
def test_adaptive_intervals_follow_tripled_noise_and_stay_finite(batch, delay):
    steps, start = 3000, torch.randn(500)
    y, zero = 3 * torch.randn(steps), torch.zeros(steps)
    frozen = cp.SplitConformal(cp.Residual()).fit(zero[:500], start)(zero)
    intervals = run_stream(
        cp.AdaptiveConformal(cp.Residual()).fit(zero[:500], start), zero, y, batch, delay
    )
    assert covered(frozen, y).float().mean() < 0.5
    bound = (1 + batch * (delay + 1) * 0.005) / (steps * 0.005)
    assert abs(covered(intervals, y).float().mean() - 0.9) < min(bound, 0.01)
    assert intervals.isinf().any(1).float().mean() < 0.02


def test_adaptive_sets_follow_label_drift():
    start, (logits, labels) = (
        gaussian_classes(500, (0.85, 0.1, 0.05)),
        gaussian_classes(3000, (0.2, 0.4, 0.4)),
    )
    frozen = covered(cp.SplitConformal(cp.APS()).fit(*start)(logits), labels)
    assert frozen.sum() < stats.betabinom.ppf(1e-3, 3000, 451, 50)  # lower than chance explains
    sets = run_stream(cp.AdaptiveConformal(cp.APS()).fit(*start), logits, labels, 4)
    assert covered(sets, labels).float().mean() == pytest.approx(0.9, abs=0.01)


def test_adaptive_tracks_each_target_and_tail():
    y, band = torch.randn(3300, 2), torch.zeros(3300, 2, 2)
    y[300:, 0] += 2
    rule = cp.AdaptiveConformal(cp.CQR(symmetric=False), 0.2).fit(band[:300], y[:300])
    intervals = run_stream(rule, band[300:], y[300:], 5)
    misses = (
        torch.stack([y[300:] < intervals[..., 0], y[300:] > intervals[..., 1]], -1).double().mean(0)
    )
    # The update rule makes this an identity.
    torch.testing.assert_close(misses, 0.1 - (rule.current_alpha - 0.1) / (3000 * 0.005))
    assert (misses - 0.1).abs().max() < 0.02


def test_the_running_alpha_is_not_clipped_and_the_state_resumes():
    _, mean, _, y = noisy_line(400)
    make = lambda: cp.AdaptiveConformal(cp.Residual(), step=0.05, window=50)  # noqa: E731
    rule = make().fit(mean[:100], y[:100])
    rule.update(mean[:10], y[:10] + 99, region=rule(mean[:10]))
    assert rule.current_alpha == pytest.approx(0.1 - 10 * 0.05 * 0.9)
    assert rule(mean[:1]).tolist() == [[-math.inf, math.inf]]
    resumed = make()
    resumed.load_state_dict(rule.state_dict())
    assert torch.equal(*(run_stream(r, mean[100:], y[100:], 3) for r in (rule, resumed)))
    assert len(rule.recent) == 50
    rule.update(mean, y, region=torch.tensor([[-99.0, 99.0]] * 400))
    assert rule.current_alpha > 1
    assert rule(torch.ones(1)).tolist() == [[1, 1]]


def test_adaptive_refuses_what_it_cannot_promise():
    rule = cp.AdaptiveConformal(cp.LAC())
    logits, labels = gaussian_classes(50, (0.4, 0.3, 0.3))
    with pytest.raises(ValueError, match="no guarantee with groups="):
        rule.fit(logits, labels, groups=labels)
    with pytest.raises(ValueError, match="use RiskControl"):
        rule.fit(logits[..., None], labels[:, None])
    with pytest.raises(ValueError, match="no guarantee with alpha="):
        rule.fit(logits, labels)(logits, alpha=0.2)


@pytest.mark.parametrize("start", [torch.zeros, torch.randn])
def test_exact_predictions_leave_no_debt_to_pay(start):
    rule = cp.AdaptiveConformal(cp.Residual()).fit(torch.zeros(100), start(100))
    zero, noise = torch.zeros(5000), torch.randn(1000)
    assert covered(run_stream(rule, zero, zero, 10), zero).all()
    assert rule.current_alpha == pytest.approx(0.1)
    misses = ~covered(run_stream(rule, zero[:1000], noise, 1), noise)
    # The level falls by 0.0045 with each miss, and the threshold is infinite below 0.
    assert longest_run(misses) <= 23
    assert misses.float().mean() <= 0.1 + 0.105 / (1000 * 0.005)


@pytest.mark.parametrize("name", STREAMS)
@given(stretches, st.integers(2, 5), st.integers(0, 2), st.sampled_from([0.05, 0.3]))
def test_the_bound_holds_on_any_sequence(name, runs, batch, delay, step):
    make, rows, two_sided = STREAMS[name]
    a, b, lengths = torch.tensor(runs).T
    output, target = rows(a.repeat_interleave(lengths), b.repeat_interleave(lengths))
    rule = cp.AdaptiveConformal(make(), 0.4, step=step, window=12)
    rule.fit(*rows(torch.arange(12) % 3, torch.arange(12) % 2 + 1))
    regions = run_stream(rule, output, target, batch, delay)
    updated = sum(map(len, target.split(batch)[: -delay or None]))
    awaited, tails = batch * (delay + 1), make().tails
    assert not regions.float().isnan().any()
    assert (rule.current_alpha <= 1 + awaited * step).all()
    excess = float((~covered(regions, target))[:updated].sum()) - 0.4 * updated
    bound = tails * (1 + awaited * step) / step
    assert excess <= bound
    assert excess >= -bound or not two_sided
