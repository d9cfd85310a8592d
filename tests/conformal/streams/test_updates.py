"""Updates of the rules for streams: with gaps, from any thread, and when interrupted."""

import copy
import math
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch

import torchcp_lite as cp
from tests.support.assertions import assert_mean_between, covered
from tests.support.data import calibrated_logits
from tests.support.streams import BOTH, run_stream

LOGITS, LABELS = calibrated_logits(300, 4)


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


def test_the_tracker_counts_every_update_from_several_threads():
    zero, one = torch.zeros(9), torch.ones(9)
    rule = cp.QuantileTracker(cp.Residual(), rate=1e-3).fit(zero, one)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: rule.update(zero[:1], one[:1], region=[[-2, 2]]), range(400)))
    assert rule.threshold == pytest.approx(1 - 400 * 1e-4)


@pytest.mark.slow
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


@pytest.mark.slow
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


ADAPTING = {
    "monitor": cp.DriftMonitor,
    "adaptive": lambda: cp.AdaptiveConformal(cp.LAC()),
    "tracker": lambda: cp.QuantileTracker(cp.LAC()),
}


def update(item):
    issued = {} if isinstance(item, cp.DriftMonitor) else {"region": torch.eye(4)[[0] * 20].bool()}
    return item.update(LOGITS[:20], LABELS[:20], **issued)


def at_each_line(action, callback):
    """Run ``action``, and call back before each line of the package that it runs."""

    def trace(frame, event, argument):
        if "torchcp_lite" not in frame.f_code.co_filename:
            return None
        if event == "line":
            callback()
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)


def contents(item):
    return [(key, value.numpy().tobytes()) for key, value in item.state_dict().items()]


@pytest.mark.parametrize("name", ADAPTING)
def test_at_every_line_of_an_update_the_state_is_the_old_or_the_new(name):
    item = ADAPTING[name]().fit(LOGITS, LABELS)
    old, new, seen = contents(item), contents(update(copy.deepcopy(item))), []

    def look():
        now = contents(item)
        seen.append("old" if now == old else "new" if now == new else "torn")

    at_each_line(lambda: update(item), look)
    assert set(seen) == {"old", "new"}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("name", ADAPTING)
def test_a_fork_or_an_interrupt_in_an_update_leaves_it_usable(name, monkeypatch):
    item = ADAPTING[name]().fit(LOGITS, LABELS)
    old, new = contents(item), contents(update(copy.deepcopy(item)))
    inside, go_on, store = threading.Event(), threading.Event(), type(item).store

    def store_and_wait(self, **tensors):
        store(self, **tensors)
        if threading.current_thread() is thread:
            inside.set()
            go_on.wait()
            raise KeyboardInterrupt

    def interrupted():
        with suppress(KeyboardInterrupt):
            update(item)

    monkeypatch.setattr(type(item), "store", store_and_wait)
    thread = threading.Thread(target=interrupted)
    thread.start()
    try:
        assert inside.wait(120)
        assert contents(item) == contents(copy.deepcopy(item)) == old
        if (child := os.fork()) == 0:
            signal.alarm(120)  # ends a child that hangs
            try:
                os._exit(int(contents(update(item)) != new))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    finally:
        go_on.set()
        thread.join()
    assert contents(item) == old
    assert contents(update(item)) == new


@pytest.mark.parametrize("kind", [cp.AdaptiveConformal, cp.QuantileTracker])
@pytest.mark.parametrize("classes", [3, 5])
def test_a_region_of_another_shape_is_refused(kind, classes):
    rule = kind(cp.LAC()).fit(LOGITS, LABELS)
    with pytest.raises(ValueError, match=rf"region has shape \(9, {classes}\); expected \(9, 4\)"):
        rule.update(LOGITS[:9], LABELS[:9] % 3, region=torch.ones(9, classes, dtype=torch.bool))
    rule = kind(cp.Residual()).fit(LOGITS, LOGITS + 1)
    with pytest.raises(ValueError, match=r"expected \(9, 4, 2\)"):
        rule.update(LOGITS[:9], LOGITS[:9], region=torch.zeros(9, classes, 2))
