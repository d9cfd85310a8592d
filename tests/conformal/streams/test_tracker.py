"""``QuantileTracker`` follows its paper, and keeps its miss rate on any sequence."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchcp_lite as cp
from tests.support.assertions import covered
from tests.support.streams import BOTH, STREAMS, longest_run, run_stream, stretches

pytestmark = pytest.mark.slow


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
