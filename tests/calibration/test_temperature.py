"""Temperature scaling, against closed forms, SciPy and scikit-learn."""

import math

import pytest
import torch
from scipy.optimize import minimize_scalar
from sklearn.calibration import CalibratedClassifierCV
from torch.nn.functional import cross_entropy

import torchcp_lite as cp
from tests.support.assertions import SIGMAS
from tests.support.data import calibrated_logits
from tests.support.peers import sklearn_probs


@pytest.mark.parametrize(
    ("logits", "labels", "expected"),
    [
        ([[8.0, 0.0]] * 100, [0] * 80 + [1] * 20, 8 / math.log(4)),
        ([20.0] * 100, [True] * 80 + [False] * 20, 20 / math.log(4)),
    ],
)
def test_temperature_closed_forms(logits, labels, expected):
    assert float(cp.TemperatureScaling().fit(logits, labels).temperature) == pytest.approx(expected)


def test_a_model_worse_than_chance_gets_a_finite_temperature_and_a_warning():
    with pytest.warns(cp.CalibrationWarning, match="worse than chance"):
        fitted = cp.TemperatureScaling().fit([[2.0, 0.0]] * 100, [0] * 30 + [1] * 70)
    assert 100 < fitted.temperature < math.inf


def test_a_model_that_is_always_right_is_sharpened_only_where_that_is_surprising():
    # The first would be right 100 times with a chance of 3e-6, and the second of 0.97.
    fitted = cp.TemperatureScaling().fit([[2.0, 0.0], [0.0, 2.0]] * 50, [0, 1] * 50)
    assert float(fitted([[2.0, 0.0]]).softmax(1)[0, 1]) == pytest.approx(0.01, rel=1e-3)
    assert cp.TemperatureScaling().fit([[8.0, 0.0], [0.0, 8.0]] * 50, [0, 1] * 50).temperature == 1


@pytest.mark.parametrize("factor", [1e-6, 0.1, 3, 8, 50, 1e6])
def test_temperature_recovers_any_scale(factor):
    logits, labels = calibrated_logits(10000)
    p = logits.softmax(1)
    information = ((p * logits**2).sum(1) - (p * logits).sum(1) ** 2).sum()
    found = cp.TemperatureScaling().fit(factor * logits, labels).temperature
    assert abs(found / factor - 1) < SIGMAS / information.sqrt()


@pytest.mark.parametrize(("rows", "classes"), [(300, 4), (5000, 1000)])
def test_temperature_is_the_optimum(rows, classes):
    logits, labels = calibrated_logits(rows, classes)
    wide = logits.double()
    best = minimize_scalar(
        lambda b: float(cross_entropy(b * wide, labels)), bracket=(0.9, 1.1), tol=1e-7
    )
    found = cp.TemperatureScaling().fit(logits, labels).temperature
    assert float(found) == pytest.approx(1 / best.x, rel=2e-5)


def test_temperature_equals_scikit_learn():
    if "temperature" not in CalibratedClassifierCV.__doc__:
        pytest.skip("this scikit-learn has no temperature scaling")
    logits, labels = calibrated_logits(1000, 5)
    ours = cp.TemperatureScaling().fit(2 * logits, labels)(2 * logits).softmax(1)
    torch.testing.assert_close(
        ours, sklearn_probs("temperature", 2 * logits, labels), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("make", [cp.TemperatureScaling, cp.PlattScaling, cp.VectorScaling])
@pytest.mark.parametrize("classes", [1, 4])
def test_zeros_get_the_rate_at_which_they_come_true(make, classes):
    probs = torch.tensor([[1.0, 0, 0, 0], [0, 1.0, 0, 0]] * 1000)[:, : max(2, classes)]
    labels = probs.argmax(1).where(torch.arange(2000) >= 60, 1 - probs.argmax(1))
    logits = cp.to_logits(probs if classes > 1 else probs[:, 1])
    found = make().fit(logits, labels)(logits)
    top = found.softmax(1).amax(1) if classes > 1 else found.abs().sigmoid()
    torch.testing.assert_close(1 - top, torch.full((2000,), 60.5 / 2000.5), rtol=0.02, atol=0)


@pytest.mark.parametrize("make", [cp.TemperatureScaling, cp.AutoCalibration])
def test_zeros_of_half_precision_stay_below_every_other_probability(make):
    true, labels = calibrated_logits(5000, 100, 4.5)
    probs = (1.2 * true).softmax(1).half()
    logits, zero = cp.to_logits(probs), probs[1000:] == 0
    assert zero.float().mean() > 0.2
    fitted = (make([cp.TemperatureScaling()]) if make is cp.AutoCalibration else make()).fit(
        logits[:1000], labels[:1000]
    )
    found = fitted(logits[1000:])
    assert (
        found.masked_fill(~zero, -math.inf).amax(1) < found.masked_fill(zero, math.inf).amin(1)
    ).all()
    default = make().fit(logits[:1000], labels[:1000])(logits[1000:])
    assert cross_entropy(default, labels[1000:]) < 1.01 * cross_entropy(true[1000:], labels[1000:])
