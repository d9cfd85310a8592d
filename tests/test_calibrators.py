"""Each calibrator against closed forms, SciPy and scikit-learn."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.isotonic import IsotonicRegression
from torch.nn.functional import cross_entropy

import torchcp_lite as cp
from torchcp_lite.calibration.curve import along_curve, fit_curve

from .data import SIGMAS, calibrated_logits, multilabel_logits


class Given(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier whose decision values are its input."""

    def fit(self, x, y):
        self.classes_ = np.unique(y)
        return self

    def decision_function(self, x):
        return x[:, 0] if x.shape[1] == 1 else x

    def predict(self, x):
        return x.argmax(1)


def sklearn_probs(method, logits, labels):
    x, y = logits.double().reshape(len(labels), -1).numpy(), labels.numpy()
    peer = CalibratedClassifierCV(FrozenEstimator(Given().fit(x, y)), method=method).fit(x, y)
    return torch.from_numpy(peer.predict_proba(x)).float()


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


@pytest.mark.parametrize("make", [cp.PlattScaling, cp.IsotonicCalibration])
def test_classes_with_few_positives_share_a_map_unless_they_are_clearly_biased(make):
    true, labels = calibrated_logits(20_300, 10, 1.0)
    alike = torch.zeros(1, 10)
    shared = make().fit(2 * true[:300], labels[:300])(alike).softmax(1)
    torch.testing.assert_close(shared, alike + 0.1)
    biased = true + 4 * torch.eye(10)[0]
    fitted = make().fit(biased[:300], labels[:300])
    assert fitted(biased[300:]).softmax(1)[:, 0].mean() == pytest.approx(0.1, abs=0.07)


def test_a_link_of_a_chain_sees_the_zeros_and_not_their_floor():
    logits, labels = calibrated_logits(2000, 1)
    logits = logits.masked_fill(torch.arange(2000) < 40, -math.inf)
    chain = cp.Chain([cp.UndersamplingCorrection(0.5), cp.PlattScaling()]).fit(logits, labels)
    alone = cp.PlattScaling().fit(logits, labels)
    torch.testing.assert_close(chain(logits), alone(logits), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("rows", "scale"), [(30, 1.0), (2000, 1e-3), (2000, 1e4), (70000, 2.0)])
def test_platt_equals_scikit_learn(rows, scale):
    logits, labels = calibrated_logits(rows, 1)
    ours = cp.PlattScaling().fit(scale * (logits + 1), labels)(scale * (logits + 1)).sigmoid()
    torch.testing.assert_close(
        ours, sklearn_probs("sigmoid", logits + 1, labels)[:, 1], atol=1e-4, rtol=0
    )


def test_platt_for_classes_is_scikit_learns_on_the_odds_against_the_rest():
    logits, labels = calibrated_logits(1000, 4)
    logits = 20 * logits
    odds = [logits[:, k] - logits[:, torch.arange(4) != k].logsumexp(1) for k in range(4)]
    expected = sklearn_probs("sigmoid", torch.stack(odds, 1), labels)
    ours = cp.PlattScaling().fit(logits, labels)(logits).softmax(1)
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


def test_platt_leaves_small_calibrated_probabilities_alone():
    p = torch.tensor([0.01, 0.1]).repeat(50000)
    fitted = cp.PlattScaling().fit(cp.to_logits(p), torch.bernoulli(p))
    error = fitted(cp.to_logits(p[:2])).sigmoid() - p[:2]
    assert (error.abs() < SIGMAS * (p[:2] * (1 - p[:2]) / 50000).sqrt()).all()


@pytest.mark.parametrize("make", [cp.PlattScaling, cp.IsotonicCalibration])
def test_multilabel_is_one_binary_fit_for_each_label(make):
    logits, target = multilabel_logits(400, 3)
    logits, target = (
        logits * torch.tensor([0.5, 1, 4]),
        target.masked_fill(torch.rand(400, 3) < 0.1, -1),
    )
    result = make(multilabel=True, ignore_index=-1).fit(logits, target)(logits)
    for k in range(3):
        alone = make(ignore_index=-1).fit(logits[:, k], target[:, k])
        torch.testing.assert_close(result[:, k], alone(logits[:, k]), atol=1e-4, rtol=1e-4)


binary_rows = st.lists(
    st.tuples(st.integers(-6, 6), st.integers(0, 1), st.integers(1, 4)), min_size=1, max_size=25
)
GRID = np.arange(-7, 7.5, 0.5)


@pytest.mark.filterwarnings("ignore:These logits look like", "ignore:Every calibration sample")
@given(binary_rows)
def test_plain_isotonic_equals_scikit_learn(rows):
    x, y, w = np.array(rows, dtype=float).T
    expected = IsotonicRegression(out_of_bounds="clip").fit(x, y, w).predict(GRID)
    ours = cp.IsotonicCalibration(strict=False).fit(x, y, weights=w)(GRID).sigmoid()
    np.testing.assert_allclose(ours, expected, atol=1e-12)


@pytest.mark.filterwarnings("ignore:These logits look like", "ignore:Every calibration sample")
@given(binary_rows)
def test_isotonic_keeps_the_ranking_and_avoids_certainty(rows):
    x, y, w = np.array(rows, dtype=float).T
    fitted = cp.IsotonicCalibration().fit(x, y, weights=w)
    assert (fitted(GRID).float().sigmoid().diff() > 0).all()
    ends = fitted(torch.tensor([-math.inf, math.inf])).sigmoid()
    assert 0 < ends[0] < ends[1] < 1


def test_isotonic_separates_points_within_a_step():
    fitted = cp.IsotonicCalibration().fit(cp.to_logits([0.1, 0.2, 0.3, 0.4]), [0, 1, 0, 1])
    p = fitted(cp.to_logits([0.0, 0.22, 0.28, 1.0])).sigmoid()
    assert 0 < p[0] < p[1] < p[2] < p[3] < 1


@pytest.mark.filterwarnings("ignore:These logits look like", "ignore:Every calibration sample")
@given(binary_rows)
def test_venn_abers_equals_refitting_with_each_label(rows):
    x, y, w = np.array(rows, dtype=float).T
    new = GRID[::3]
    expected = np.array(
        [
            [
                IsotonicRegression().fit([*x, s], [*y, label], [*w, 1]).predict([s])[0]
                for label in (0, 1)
            ]
            for s in new
        ]
    )
    fitted = cp.VennAbers().fit(x, y, weights=w)
    np.testing.assert_allclose(fitted.bounds(new), expected, atol=1e-12)
    np.testing.assert_allclose(
        fitted(new).sigmoid(), expected[:, 1] / (1 - expected[:, 0] + expected[:, 1])
    )


def test_undersampling_correction_is_bayes_rule():
    correction = cp.UndersamplingCorrection(0.1)
    assert float(correction(cp.to_logits([0.5])).sigmoid()) == pytest.approx(1 / 11)
    assert float(correction(cp.to_logits([[0.5, 0.5]])).softmax(1)[0, 1]) == pytest.approx(1 / 11)
    true, kept = torch.tensor([[0.9, 0.07, 0.03]]), torch.tensor([0.05, 0.5, 1.0])
    restored = cp.UndersamplingCorrection(kept)((true * kept).log()).softmax(1)
    torch.testing.assert_close(restored, true)
    labels = cp.UndersamplingCorrection([0.1, 1.0], multilabel=True)(torch.zeros(1, 2)).sigmoid()
    assert labels[0].tolist() == pytest.approx([1 / 11, 0.5])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: cp.UndersamplingCorrection(10), r"pass \[0.1, 1.0\]"),
        (lambda: cp.UndersamplingCorrection(0.1)(torch.zeros(2, 3)), "one share for each"),
        (lambda: cp.VennAbers().fit(*calibrated_logits(50, 3)), "for binary models"),
        (lambda: cp.VectorScaling(multilabel=True).fit(*multilabel_logits(50)), "PlattScaling"),
        (lambda: cp.PlattScaling().fit(*multilabel_logits(50)), "multilabel=True"),
        (lambda: cp.to_logits([[2.0, -1.0]]), "logits already"),
        (lambda: cp.to_logits([[0.9, 0.8]]), "multilabel=True"),
    ],
)
def test_refusals_name_the_cause(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_a_chain_fits_each_link_on_the_one_before_and_fails_as_a_whole():
    logits, labels = calibrated_logits(500, 3)
    chain = cp.Chain([cp.TemperatureScaling(), cp.IsotonicCalibration()]).fit(3 * logits, labels)
    cooled = cp.TemperatureScaling().fit(3 * logits, labels)(3 * logits)
    torch.testing.assert_close(
        chain(3 * logits), cp.IsotonicCalibration().fit(cooled, labels)(cooled)
    )
    chain = cp.Chain([cp.TemperatureScaling(), cp.VennAbers()]).fit(*calibrated_logits(500, 2))
    before = chain(logits[:, :2])
    with pytest.raises(ValueError, match="binary"):
        chain.fit(logits, labels)
    assert torch.equal(chain(logits[:, :2]), before)


def test_vector_scaling_mends_class_biases_that_temperature_cannot():
    true, labels = calibrated_logits(24000, 5, 2.0)
    logits = 2 * (true + torch.tensor([1.0, -1, 0, 0.5, 0]))
    vector, temperature = (
        cross_entropy(make().fit(logits[:4000], labels[:4000])(logits[4000:]), labels[4000:])
        for make in (cp.VectorScaling, cp.TemperatureScaling)
    )
    assert vector < cross_entropy(true[4000:], labels[4000:]) + 0.005 < temperature - 0.05


def test_vector_scaling_holds_with_a_thousand_classes_and_two_rows_of_each():
    true, labels = calibrated_logits(5000, 1000)
    fitted = cp.VectorScaling().fit(2 * true[:2000], labels[:2000])
    assert cross_entropy(fitted(2 * true[2000:]), labels[2000:]) < 1.005 * cross_entropy(
        true[2000:], labels[2000:]
    )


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
