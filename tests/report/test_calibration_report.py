"""The report's figures and the rate of its false alarms."""

import json

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats
from sklearn.datasets import load_breast_cancer
from sklearn.isotonic import IsotonicRegression
from sklearn.svm import LinearSVC

import torchcp_lite as cp
from tests.support.assertions import weak_model_is_allowed
from tests.support.data import calibrated_logits
from torchcp_lite import metrics
from torchcp_lite.report import calibration_report


@pytest.mark.slow
@pytest.mark.parametrize("classes", [1, 5])
def test_false_alarms_come_at_the_stated_rate(classes):
    trials, options = 150, {"from_logits": True, "false_alarm_rate": 0.2, "n_bins": 5}
    splits = [
        calibration_report(test=calibrated_logits(200, classes, seed=seed), seed=seed, **options)[
            "test"
        ]
        for seed in range(trials)
    ]
    low, high = stats.binom.ppf([1e-3, 1 - 1e-3], trials, 0.2)
    assert low <= sum(split.miscalibrated for split in splits) <= high
    gaps = np.array([split.ece - split.ece_if_calibrated for split in splits])
    assert abs(gaps.mean()) < 4 * gaps.std() / np.sqrt(trials)


def test_verdicts_table_dict_and_figure():
    logits, labels = calibrated_logits(3000, 4)
    splits = {
        "train": ((3 * logits).softmax(1).numpy(), labels.numpy()),
        "$x$": ((logits / 3).softmax(1), labels),
    }
    report = calibration_report(splits, test=(logits.softmax(1), labels), false_alarm_rate=1e-3)
    assert "overconfident" in report["train"].verdict
    assert "underconfident" in report["$x$"].verdict
    assert "no sign" in report["test"].verdict
    assert report["train"].ece == pytest.approx(
        float(metrics.expected_calibration_error(*splits["train"]))
    )
    assert report["train"].observed_rate == pytest.approx(
        float((logits.argmax(1) == labels).float().mean())
    )
    assert json.loads(json.dumps(report.to_dict()))["test"]["rows"] == 3000
    assert f"{report['train'].log_loss:.4f}" in str(report)
    assert len(report.plot(Figure().subplots()).lines) == 4


def test_the_brier_parts_of_an_svm():
    x, y = load_breast_cancer(return_X_y=True)
    x = (x - x.mean(0))[:, :3] / x.std(0)[:3]
    decisions = LinearSVC().fit(x[::2], y[::2]).decision_function(x[1::2])
    y, probs = y[1::2], torch.from_numpy(decisions).sigmoid().numpy()
    split = calibration_report(test=(decisions, y), from_logits=True)["test"]
    best = np.mean((IsotonicRegression().fit_transform(probs, y) - y) ** 2)
    assert split.uncertainty == pytest.approx(y.var())
    assert split.resolution == pytest.approx(y.var() - best)
    assert split.reliability == pytest.approx(np.mean((probs - y) ** 2) - best, abs=1e-7)
    assert split.mean_prediction == pytest.approx(probs.mean())
    assert split.miscalibrated


def correlated_pixels(images, seed, factor=1.0):
    """A calibrated segmenter in which one draw decides a whole quarter of an image."""
    logits, labels = calibrated_logits(4 * images, 3, 2.0, seed)
    logits = logits.reshape(images, 4, 3).transpose(1, 2).repeat_interleave(25, dim=2)
    return factor * logits, labels.reshape(images, 4).repeat_interleave(25, dim=1)


@pytest.mark.slow
def test_pixels_that_err_together_raise_no_false_alarms_and_hide_no_fault():
    def alarms(runs, factor):
        splits = {str(seed): correlated_pixels(80, seed, factor) for seed in range(runs)}
        report = calibration_report(splits, from_logits=True, false_alarm_rate=0.2)
        return sum(split.miscalibrated for split in report.splits.values())

    low, high = stats.binom(100, 0.2).ppf([1e-4, 1 - 1e-4])
    assert low <= alarms(100, 1.0) <= high
    assert alarms(10, 4.0) == 10


@weak_model_is_allowed
def test_the_report_takes_class_names():
    logits, labels = calibrated_logits(200, 3)
    probs, names = logits.softmax(dim=1), ["dog", "cat", "fox"]
    named = cp.report.calibration_report(a=(probs, [names[k] for k in labels]), class_names=names)
    assert named.to_dict() == cp.report.calibration_report(a=(probs, labels)).to_dict()
    with pytest.raises(ValueError, match="2 class_names"):
        cp.report.calibration_report(a=(probs, labels), class_names=names[:2])
