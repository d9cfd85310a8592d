"""The rules for streams keep their bounds on any sequence, with gaps, and from any thread."""

import copy
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchcp_lite as cp

from .data import assert_mean_between, covered
from .test_guarantees import run_stream


def longest_run(flags):
    return max(map(len, "".join(".x"[flag] for flag in flags.tolist()).split(".")))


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


#: The score, outputs and targets from small integers, and whether every truth can be missed.
STREAMS = {
    "Residual": (cp.Residual, lambda a, b: (a.float(), b.float()), False),
    "never exact": (cp.Residual, lambda a, b: (a.float(), b + 0.5), True),
    "CQR": (cp.CQR, lambda a, b: (torch.stack([-a, a], 1).float(), b - 1.0), False),
    "tails": (
        lambda: cp.CQR(symmetric=False),
        lambda a, b: (torch.stack([-a, a], 1).float(), b - 1.0),
        False,
    ),
    "LAC": (cp.LAC, lambda a, b: (a[:, None] * torch.tensor([-1.0, 0, 2]), b), True),
    "APS": (cp.APS, lambda a, b: (a[:, None] * torch.tensor([-1.0, 0, 2]), b), True),
    "include_last": (
        lambda: cp.APS(include_last=True),
        lambda a, b: (a[:, None] * torch.tensor([-1.0, 0, 2]), b),
        False,
    ),
    "MultiLabel": (
        cp.MultiLabel,
        lambda a, b: (a[:, None] * torch.tensor([-1.0, 2]) - 3, torch.stack([b > 0, b > 1], 1)),
        False,
    ),
}
stretches = st.lists(
    st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(1, 25)), min_size=1, max_size=4
)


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


def test_every_update_counts_from_several_threads():
    zero = torch.zeros(100)
    rule = cp.AdaptiveConformal(cp.Residual(), step=1e-4).fit(zero, torch.randn(100))

    def update(_):
        rule.update(zero[:1], [1.0], region=[[-2.0, 2.0]])
        state = rule.state_dict()
        return round((float(state["level"]) - 0.1) / 1e-5) == len(state["recent"]) - 100

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            whole = list(pool.map(update, range(800)))
    finally:
        sys.setswitchinterval(interval)
    assert all(whole)
    assert len(rule.recent) == 900
    assert rule.current_alpha == pytest.approx(0.1 + 800 * 1e-5)


def test_the_tracker_follows_the_papers_recursion():
    y, zero = torch.randn(400).double() * torch.linspace(1, 3, 400), torch.zeros(400).double()
    rule = cp.QuantileTracker(cp.Residual(), window=50).fit(zero[:99], y[:99])
    found = run_stream(rule, zero[99:], y[99:], 1)[:, 1]
    scores, expected = y.abs().tolist(), [float(y[:99].abs().sort().values[89])]
    for t in range(99, 399):
        step = 0.1 * max(*scores[t - 50 : t], expected[-1])
        expected.append(expected[-1] + step * ((scores[t] > expected[-1]) - 0.1))
    assert found.tolist() == pytest.approx(expected)


@pytest.mark.parametrize("name", STREAMS)
@given(stretches, st.integers(2, 5), st.integers(0, 2))
def test_the_tracker_is_never_infinite_on_any_sequence(name, runs, batch, delay):
    make, rows, _ = STREAMS[name]
    a, b, lengths = torch.tensor(runs).T
    output, target = rows(a.repeat_interleave(lengths), b.repeat_interleave(lengths))
    rule = cp.QuantileTracker(make(), 0.4, window=12).fit(
        *rows(torch.tensor([1]), torch.tensor([2]))
    )
    assert run_stream(rule, output, target, batch, delay).isfinite().all()
    assert rule.thresholds.isfinite().all()


@pytest.mark.parametrize(("batch", "delay"), [(1, 0), (4, 2)])
def test_the_trackers_miss_rate_is_alpha_however_the_scores_move(batch, delay):
    # Every fifth score is 1, so each step is 0.1, and the threshold stays within 0.1 a late label.
    y = torch.cat([torch.rand(500) / 10, torch.rand(500), torch.rand(500) ** 8]).double()
    y[::5], zero = 1, torch.zeros(1500).double()
    rule = cp.QuantileTracker(cp.Residual(), 0.3, window=10).fit(zero[:10], y[:10])
    misses, awaited = ~covered(run_stream(rule, zero, y, batch, delay), y), batch * (delay + 1)
    assert abs(misses.sum() - 0.3 * 1500) <= (1 + 0.1 * awaited) / 0.1 + awaited


def test_the_tracker_owes_nothing_after_exact_predictions_and_returns_after_an_outlier():
    zero, y = torch.zeros(1500), torch.randn(1500)
    rule = cp.QuantileTracker(cp.Residual()).fit(zero[:100], y[:100])
    run_stream(rule, zero, zero, 10)
    y[200] = 1e3
    regions = run_stream(rule, zero, y, 1)
    assert longest_run(~covered(regions, y)[:200]) <= 10
    assert 1 < regions[-200:, 1].median() < 2.5


BOTH = pytest.mark.parametrize("kind", [cp.AdaptiveConformal, cp.QuantileTracker])


@BOTH
def test_a_batch_of_labels_equals_one_at_a_time_and_survives_saving(kind):
    zero, y = torch.zeros(80), torch.randn(80)
    whole = kind(cp.Residual(symmetric=False), window=30).fit(zero[:40], y[:40])
    single, issued = copy.deepcopy(whole), whole(zero[40:])
    whole.update(zero[40:], y[40:], region=issued)
    for row in range(40):
        state, single = single.state_dict(), kind(cp.Residual(symmetric=False), window=30)
        single.load_state_dict(state)
        single.update(zero[:1], y[40 + row, None], region=issued[row, None])
    torch.testing.assert_close(single.threshold, whole.threshold)


def test_the_tracker_counts_every_update_from_several_threads():
    zero, one = torch.zeros(9), torch.ones(9)
    rule = cp.QuantileTracker(cp.Residual(), rate=1e-3).fit(zero, one)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: rule.update(zero[:1], one[:1], region=[[-2, 2]]), range(400)))
    assert rule.threshold == pytest.approx(1 - 400 * 1e-4)


@BOTH
@pytest.mark.parametrize("symmetric", [True, False])
def test_each_horizon_learns_as_its_own_label_arrives(kind, symmetric):
    y, zero = torch.randn(160, 3) * torch.tensor([1, 2, 4]), torch.zeros(160, 3)
    y[torch.rand(160, 3) < 0.2] = math.nan
    make = lambda **options: kind(cp.Residual(symmetric=symmetric), 0.3, window=40, **options)  # noqa: E731
    rule = make(ignore_nan=True).fit(zero[:40], y[:40])
    alone = [
        make().fit(zero[: int(k.sum()), 0], c[k])
        for c, k in zip(y[:40].T, ~y[:40].T.isnan(), strict=True)
    ]
    issued = {}
    for now in range(40, 160):
        issued[now] = rule(zero[:1])
        torch.testing.assert_close(issued[now], torch.stack([r(zero[:1, 0]) for r in alone], 1))
        for horizon in (h for h in range(3) if now - h in issued):
            truth, region = y[now - horizon, None], issued[now - horizon]
            rule.update(zero[:1], truth.where(torch.arange(3) == horizon, math.nan), region=region)
            if not truth[0, horizon].isnan():
                alone[horizon].update(zero[:1, 0], truth[:, horizon], region=region[:, horizon])
    make(ignore_nan=True).load_state_dict(rule.state_dict())


@BOTH
def test_one_bound_within_bounds_misses_alpha_in_the_long_run(kind):
    rates, rule = [], kind(cp.Residual(side="upper", bounds=(0, None)))
    for _ in range(12):
        y, one = torch.empty(600).exponential_(), torch.ones(600)
        regions = run_stream(rule.fit(one[:199], y[:199]), one[199:], y[199:], 4)
        rates.append(covered(regions, y[199:]).double().mean())
    assert_mean_between(rates, 0.9, 0.9)
    assert (regions[:, 0] == 0).all()
    with pytest.raises(ValueError, match="outside bounds"):
        rule.update(one[:1], [-1.0], region=regions[:1])


@pytest.mark.parametrize("window", [1, 7, 500])
def test_the_trackers_window_holds_the_latest_scores_with_ties_and_gaps(window):
    y = torch.randn(300).double().round(decimals=1).masked_fill(torch.rand(300) < 0.2, math.nan)
    zero, score = torch.zeros(300).double(), cp.Residual(side="upper")
    rule = cp.QuantileTracker(score, window=window, ignore_nan=True).fit(zero[:50], y[:50])
    issued, threshold = rule(zero[50:]), float(rule.threshold)
    for t in (~y.isnan()).nonzero()[:, 0].tolist():
        if t >= 50:
            recent, miss = sorted(y[:t][~y[:t].isnan()].tolist()[-window:]), y[t] > issued[0, 1]
            base = min(0, recent[len(recent) // 2])
            size = max(recent[-1] - base or abs(y[t]), (base - threshold) * (1 if miss else -1))
            threshold += 0.1 * float(size) * (int(miss) - 0.1)
    assert rule.update(zero[50:], y[50:], region=issued).threshold == pytest.approx(threshold)
