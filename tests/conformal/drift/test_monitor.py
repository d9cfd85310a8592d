"""The drift monitor: exact p-values, fair bets, its rate of false alarms, and what it sees."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from scipy import integrate, stats
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import assert_same_state
from tests.support.callbacks import lac
from tests.support.data import (
    SEED,
    calibrated_logits,
    class_rows,
    dense_logits,
    disturbed,
    loader,
    multilabel_logits,
    noisy_line,
)
from tests.support.modules import Classifier, Data, PassThrough, quiet_trainer
from torchcp_lite.callbacks import CalibrationCallback
from torchcp_lite.conformal.drift import martingale

RARELY = 1e-6  # for tests in which any alarm is a failure
STREAMS = {
    "classes": lambda n, seed: calibrated_logits(n, 5, 2.0, seed),
    "binary": lambda n, seed: calibrated_logits(n, 1, 2.0, seed),
    "labels": lambda n, seed: multilabel_logits(n, 6, seed),
    "pixels": lambda n, seed: dense_logits(n, seed=seed),
    "points": lambda n, seed: tuple(1000 + t for t in noisy_line(n, seed)[1::2]),
    "spreads": lambda n, seed: (torch.stack(noisy_line(n, seed)[1:3], 1), noisy_line(n, seed)[3]),
}
each_stream = pytest.mark.parametrize("kind", STREAMS)


def test_p_values_and_the_martingale_equal_their_definitions():
    generator = np.random.default_rng(SEED)
    cells, draws = generator.integers(9, size=700), generator.random(600)
    counts = np.bincount(cells[:100], minlength=martingale.CELLS)
    (found,) = martingale.p_values(counts[None], cells[None, 100:], draws[None])
    expected = [
        ((cells[: i + 1] < cells[i]).sum() + draws[i - 100] * (cells[: i + 1] == cells[i]).sum())
        / (i + 1)
        for i in range(100, 700)
    ]
    np.testing.assert_allclose(found, expected)
    returns = martingale.log_returns(found[:40])
    path = martingale.log_capital(np.full(len(martingale.BETS), -np.inf), returns, 0)
    joined = sum(np.exp(returns[t - 1 :].sum(0)).mean() / (t * (t + 1)) for t in range(1, 41))
    assert math.exp(martingale.log_martingale(path, 0)[-1]) == pytest.approx(joined + 1 / 41)


def test_every_bet_is_fair():
    means = integrate.quad_vec(
        lambda p: np.exp(martingale.log_returns(np.array([p]))[0]), 0, 1, points=[0.5], epsabs=1e-4
    )[0]
    np.testing.assert_allclose(means, 1, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_false_alarms_keep_to_the_rate(tied):
    # At a rate this high, p-values that were only a little off would show.
    alarms = 0
    for seed in range(150):
        logits, labels = calibrated_logits(500, 3, 2.0, seed)
        logits = logits.sign() if tied else logits
        monitor = cp.DriftMonitor(0.5, seed=seed).fit(logits[:60], labels[:60])
        alarms += monitor.update(logits[60:]).update(logits[60:], labels[60:]).alarm
    assert alarms <= stats.binom.isf(1e-4, 150, 0.5)


@each_stream
@pytest.mark.parametrize("labelled_fit", [True, False])
def test_a_change_is_found_after_a_long_calm(kind, labelled_fit):
    (output, target), (new, _) = STREAMS[kind](500, 0), STREAMS[kind](2300, 1)
    monitor = cp.DriftMonitor(RARELY).fit(output, target if labelled_fit else None)
    assert not monitor.update(new[:2000]).alarm
    assert monitor.evidence < 1 / RARELY
    size = len(pickle.dumps(monitor))
    assert monitor.update(new[2000:] + 3 * new.std()).alarm
    assert monitor.evidence >= 1 / RARELY
    assert monitor.reason.startswith("After 2,")
    assert "is higher than before" in monitor.reason
    assert monitor.update(new[:500]).alarm
    assert len(pickle.dumps(monitor)) < size + 200
    assert_same_state(
        monitor.reset(), cp.DriftMonitor(RARELY).fit(output, target if labelled_fit else None)
    )


@each_stream
def test_labels_show_what_the_outputs_do_not(kind):
    monitor, (new, truth) = (
        cp.DriftMonitor(RARELY).fit(*STREAMS[kind](500, 0)),
        STREAMS[kind](1500, 1),
    )
    assert not monitor.update(new).update(new[:500], truth[:500]).alarm
    assert monitor.update(new[500:], truth[500:].roll(1, 0)).alarm
    assert " labelled samples, the " in monitor.reason
    assert "true label" in monitor.reason or "error" in monitor.reason


@pytest.mark.parametrize("kind", ["classes", "binary", "points"])
def test_labels_may_begin_after_the_fit(kind):
    monitor, (new, truth) = (
        cp.DriftMonitor(RARELY).fit(STREAMS[kind](500, 0)[0]),
        STREAMS[kind](4000, 1),
    )
    assert not monitor.update(new[:1000], truth[:1000]).alarm
    assert monitor.update(new[1000:], truth[1000:].roll(1, 0)).alarm


def test_batches_saves_and_threads_change_nothing():
    (new, truth), fitted = (
        STREAMS["classes"](600, 1),
        cp.DriftMonitor().fit(*STREAMS["classes"](500, 0)),
    )
    new[300:] *= 3
    whole, parts = copy.deepcopy(fitted).update(new, truth), copy.deepcopy(fitted)
    for batch in zip(new.split(7), truth.split(7), strict=True):
        state, parts = parts.state_dict(), cp.DriftMonitor()
        parts.load_state_dict(state)
        parts.update(*(tensor.numpy() for tensor in batch)).update(new[:0])
    assert parts.reason == whole.reason is not None
    assert parts.evidence == pytest.approx(whole.evidence)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fitted.update, new.split(5)))
    assert fitted.counts[0, 0].sum() == 400 + 600


@pytest.mark.parametrize("kind", ["classes", "points"])
def test_rounding_of_tied_outputs_is_no_drift(kind):
    few, truths = STREAMS[kind](4, 0)
    old, new = torch.randint(4, (500,)), torch.randint(4, (3000,))
    monitor = cp.DriftMonitor(RARELY).fit(few[old], truths[old])
    assert not monitor.update(disturbed(few[new]), truths[new]).alarm


@pytest.mark.parametrize(
    ("rows", "make"),
    [
        (300_000, lambda n: torch.randn(n, 3)),
        (2000, lambda n: 1e-4 * (1 + torch.randn(n))),
        (500, lambda n: torch.randn(n, 3, 32, 32)),
    ],
)
def test_many_rows_and_close_values_keep_their_resolution(rows, make):
    monitor = cp.DriftMonitor().fit(make(rows))
    shares = monitor.calibration_counts[0] / monitor.calibration_counts[0].sum()
    assert shares.max() < 0.2
    assert monitor.update(0.5 * make(300)).alarm


def test_a_monitor_that_another_wrapper_has_fitted_is_refused():
    (logits, labels), monitor = calibrated_logits(500), cp.DriftMonitor()
    first, second = (
        cp.ConformalModel(nn.Identity(), cp.SplitConformal(cp.LAC()), drift=monitor).fit([batch])
        for batch in ((logits, labels), (logits / 2, labels))
    )
    assert second.drift.fit(logits) is monitor  # one's own fit is meant
    second.fit([(logits / 2, labels)])
    with pytest.raises(cp.StaleCalibrationError, match="fitted again elsewhere"):
        first.drift.update(logits)


def test_update_takes_the_targets_that_the_wrapper_took():
    logits, labels = calibrated_logits(500, 3)
    options = {"drift": cp.DriftMonitor(), "class_names": list("abc")}
    wrapped = cp.CalibratedModel(nn.Identity(), cp.PlattScaling(), **options).fit(
        [(logits, labels)]
    )
    wrong = labels.roll(1)
    forms = wrong, ["abc"[k] for k in wrong], nn.functional.one_hot(wrong)
    (evidence,) = {wrapped.drift.reset().update(wrapped(logits), y).evidence for y in forms}
    assert evidence > 100


def test_bad_rows_are_refused_and_not_counted():
    logits, labels = STREAMS["classes"](100, 0)
    with pytest.raises(cp.NotFittedError):
        cp.DriftMonitor().update(logits)
    with pytest.warns(cp.CalibrationWarning, match="will miss most changes"):
        cp.DriftMonitor().fit(logits[:1])
    monitor = cp.DriftMonitor().fit(logits, labels)
    before = copy.deepcopy(monitor)
    for rows, message in (
        ((logits[:, :4],), "fit saw samples of shape"),
        ((logits[0],), "fit saw samples of shape"),
        ((logits, labels + 3), "outside the classes"),
        ((logits, labels[:9]), "100 samples but target has 9"),
    ):
        with pytest.raises(ValueError, match=message):
            monitor.update(*rows)
    assert_same_state(monitor, before)


@pytest.mark.parametrize("rule", [None, cp.SplitConformal(cp.LAC())])
def test_a_wrappers_monitor_never_sees_the_calibrators_rows(rule, tmp_path):
    parts = {"calibrator": cp.IsotonicCalibration(), "drift": cp.DriftMonitor(RARELY)}
    kind, first = (cp.ConformalModel, [rule]) if rule else (cp.CalibratedModel, [])
    wrapped = kind(nn.Identity(), *first, **parts).fit(
        [STREAMS["classes"](1000, 0)], learn_share=0.5
    )
    assert wrapped.drift.calibration_counts[0].sum() == 400
    (new, truth), before = STREAMS["classes"](3000, 1), copy.deepcopy(wrapped)
    answer = wrapped(new)
    assert_same_state(wrapped, before)
    assert not wrapped.drift.update(answer, truth).alarm
    assert wrapped.drift.update(wrapped(new / 9)).alarm
    assert not wrapped.stale
    wrapped.save_calibration(tmp_path)
    assert kind.load_calibration(tmp_path, nn.Identity()).drift.reason == wrapped.drift.reason
    with pytest.raises(ValueError, match="drift was DriftMonitor and is None"):
        kind(nn.Identity(), *first, calibrator=parts["calibrator"]).load_state_dict(
            wrapped.state_dict()
        )


def test_a_sorted_test_loader_is_no_drift():
    (new, truth), rows = STREAMS["classes"](3000, 1), loader(*STREAMS["classes"](1000, 0))
    order, callback = truth.argsort(), lac(dataloader=rows, drift=cp.DriftMonitor(RARELY))
    model, trainer = PassThrough(), quiet_trainer(callback)
    calm, shifted = (
        trainer.test(model, loader(x, truth[order], batch_size=500), verbose=False)[0]
        for x in (new[order], new[order] / 2)
    )
    assert (calm["conformal/drift_alarm"], shifted["conformal/drift_alarm"]) == (0, 1)
    assert shifted["conformal/drift_log10_evidence"] >= 6
    monitor = callback.wrap(model).drift
    assert monitor.evidence == 1
    assert monitor.update(new[order]).alarm


def test_the_monitor_travels_in_checkpoints(tmp_path):
    callback = CalibrationCallback(cp.PlattScaling(), drift=cp.DriftMonitor())
    quiet_trainer(callback, saver := ModelCheckpoint(tmp_path), max_epochs=3).fit(
        Classifier(), datamodule=Data()
    )
    served = cp.CalibratedModel.from_checkpoint(saver.best_model_path, Classifier())
    assert served.drift.update(served(class_rows(300, 7)[0] * 0)).alarm


@pytest.mark.parametrize("seed", [0, 9])
def test_false_alarms_keep_their_rate_under_one_seed_where_nearly_all_rows_tie(seed):
    runs = (torch.rand(100, 2000) < 0.01).float()
    alarms = sum(
        cp.DriftMonitor(0.1, seed=seed).fit(run[:500]).update(run[500:]).alarm for run in runs
    )
    assert alarms <= stats.binom(100, 0.1).ppf(1 - 1e-4)


@pytest.mark.parametrize("labelled", [False, True])
def test_float64_outputs_are_watched_at_their_own_precision(labelled):
    outputs = 1e6 + torch.randn(2000, dtype=torch.float64)
    monitor = cp.DriftMonitor().fit(outputs[:1000], outputs[:1000] + 0.5 if labelled else None)
    assert not monitor.update(outputs[1000:1500]).alarm
    assert monitor.update(outputs[1500:1530] + 5).alarm


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("labelled", [False, True])
def test_a_sample_without_a_defined_output_is_skipped(value, labelled):
    wrapped = cp.ConformalModel(nn.Identity(), cp.SplitConformal(cp.LAC()), drift=cp.DriftMonitor())
    wrapped.fit([STREAMS["classes"](500, 0)])
    (logits, labels), expected = STREAMS["classes"](50, 1), copy.deepcopy(wrapped.drift)
    logits[7, 2], others = value, torch.arange(50) != 7
    wrapped.drift.update(wrapped(logits), labels if labelled else None)
    wrapped.drift.update(wrapped(logits[7:8]))
    expected.update(logits[others], labels[others] if labelled else None)
    assert_same_state(wrapped.drift, expected)
