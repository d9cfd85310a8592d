"""``AutoCalibration`` mends what is miscalibrated, and leaves the rest alone."""

import math

import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from torch.nn.functional import cross_entropy

import torchcp_lite as cp
from tests.support.data import calibrated_logits
from torchcp_lite.calibration.curve import along_curve, fit_curve

pytestmark = pytest.mark.slow


def test_auto_costs_little_on_calibrated_outputs_and_mostly_leaves_them_alone():
    new, new_labels = calibrated_logits(20000, 5, seed=99)
    fits = [cp.AutoCalibration().fit(*calibrated_logits(1000, 5, seed=seed)) for seed in range(6)]
    assert all(
        cross_entropy(f(new), new_labels) < 1.01 * cross_entropy(new, new_labels) for f in fits
    )
    assert sum(f.choice == {"unchanged": 1.0} for f in fits) >= 4


def test_auto_says_what_it_chose():
    true, labels = calibrated_logits(4000, 1)
    fitted = cp.AutoCalibration().fit(true**3, labels)  # no line undoes a cube
    assert max(fitted.choice, key=fitted.choice.get) == "IsotonicCalibration"
    assert min(fitted.losses, key=fitted.losses.get) == "IsotonicCalibration"
    assert "% IsotonicCalibration" in repr(fitted)


def test_auto_is_finite_where_a_forest_gives_zeros():
    x, y = load_digits(return_X_y=True)
    forest = RandomForestClassifier(5, random_state=0).fit(x[:500], y[:500])
    logits, y = cp.to_logits(forest.predict_proba(x[500:])).float(), torch.from_numpy(y[500:])
    assert cross_entropy(logits[700:], y[700:]) == math.inf
    probs = cp.AutoCalibration().fit(logits[:700], y[:700])(logits[700:]).softmax(1)
    assert (probs > 0).all()
    assert cross_entropy(probs.log(), y[700:]) < 1.0
    certain = cp.AutoCalibration().fit(*calibrated_logits(500, 1))(torch.tensor([-math.inf, 1e4]))
    assert 0 < certain.sigmoid()[0] < certain.sigmoid()[1] < 1


def test_auto_calibration_with_few_rows_seldom_leaves_an_overconfident_model_alone():
    fits = (calibrated_logits(150, 4, seed=seed) for seed in range(20))
    choices = [cp.AutoCalibration().fit(1.4 * logits, labels).choice for logits, labels in fits]
    # A useless temperature is two standard errors worse in at most about a tenth of the fits.
    assert choices.count({"unchanged": 1.0}) <= 4


def test_auto_calibration_gives_zeros_the_rate_at_which_they_come_true():
    probs = torch.tensor([[1.0, 0.0]] * 1000 + [[1.0, 1e-30]] + [[0.3, 0.7]] * 1000)
    labels = torch.cat([torch.arange(1000) < 50, torch.zeros(1), torch.arange(1000) < 700]).long()
    auto = cp.AutoCalibration([cp.TemperatureScaling()]).fit(cp.to_logits(probs), labels)
    assert auto(cp.to_logits(probs[:1])).softmax(1)[0, 1] == pytest.approx(0.05, abs=0.005)


def test_auto_mends_classes_that_are_confused_with_each_other():
    true, labels = calibrated_logits(24_000, 5, 2.0)
    mixed = true + 0.5 * true.roll(1, dims=1)
    fits = [
        make().fit(mixed[:4000], labels[:4000]) for make in (cp.AutoCalibration, cp.VectorScaling)
    ]
    auto, vector = (cross_entropy(fitted(mixed[4000:]), labels[4000:]) for fitted in fits)
    best = cross_entropy(true[4000:], labels[4000:])
    assert auto - best < (vector - best) / 4


def test_auto_undoes_a_large_bias_of_each_class_also_after_loading():
    generator = torch.Generator().manual_seed(0)
    true = 2 * torch.randn(8000, 10, generator=generator)
    labels = torch.multinomial(true.softmax(dim=1), 1, generator=generator)[:, 0]
    biased = true + torch.linspace(-4, 4, 10)
    auto = cp.AutoCalibration().fit(biased[:4000], labels[:4000])
    loaded = cp.AutoCalibration()
    loaded.load_state_dict(auto.state_dict())
    for found in (auto(biased[4000:]), loaded(biased[4000:])):
        excess = true[4000:].softmax(1) * (true[4000:].log_softmax(1) - found.log_softmax(1))
        assert excess.sum(1).mean() < 0.015  # twenty fitted numbers cost about 10 / 4000


def test_the_curve_of_auto_undoes_a_bend_and_zeros_and_keeps_the_order():
    true, labels = calibrated_logits(24_000, 60, 3.0)
    log_probs = true.log_softmax(1)
    bent = log_probs.where(log_probs > -3, -3 + 4 * (log_probs + 3))
    bent = bent.masked_fill(bent < -22, -math.inf)
    curve = fit_curve(cp.AutoCalibration().task.read(bent[:4000], labels[:4000]))
    found = along_curve(bent[4000:], curve, False)
    assert cross_entropy(found, labels[4000:]) < 1.01 * cross_entropy(true[4000:], labels[4000:])
    assert (found.gather(1, bent[4000:].argsort(dim=1)).diff(dim=1) >= -1e-5).all()
