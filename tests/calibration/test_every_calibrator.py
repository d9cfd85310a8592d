"""What every calibrator must do. A new one joins by a line in support/calibrator_cases.py."""

import copy
import functools
import math
import pickle

import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import LinearSVC
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

import torchcp_lite as cp
from tests.support.assertions import covered
from tests.support.calibrator_cases import ANY, CALIBRATORS
from tests.support.data import calibrated_logits, dense_logits, disturbed, multilabel_logits


@pytest.fixture(
    params=[(name, k) for name, (_, sizes) in CALIBRATORS.items() for k in sizes],
    ids=lambda param: f"{param[0]}-{param[1]}",
)
def case(request):
    name, classes = request.param
    return CALIBRATORS[name][0], classes


def probs(logits):
    return logits.sigmoid() if logits.ndim == 1 or logits.shape[1] == 1 else logits.softmax(1)


def loss(logits, labels):
    if logits.ndim == 1:
        return binary_cross_entropy_with_logits(logits, labels.float())
    return cross_entropy(logits, labels)


def distorted(case, n, seed=0, factor=3.0):
    """Outputs with the fault that the calibrator is for, the labels, and the true logits."""
    make, classes = case
    true, labels = calibrated_logits(n, classes, 1.5, seed)
    if make().learns:
        return factor * true, labels, true
    return true + math.log(2) * (1 if classes == 1 else torch.tensor([0, 1])), labels, true


@pytest.mark.parametrize("factor", [0.01, 3.0, 100.0])
def test_it_nearly_reaches_the_true_log_loss(case, factor):
    calibrator = case[0]().fit(*distorted(case, 4000, 0, factor)[:2])
    logits, labels, true = distorted(case, 20000, 1, factor)
    best = loss(true, labels)
    # One against the rest cannot undo a temperature exactly once there are several classes.
    assert best - 0.002 < loss(calibrator(logits), labels) < best + (0.01 if case[1] < 3 else 0.025)


def test_a_constant_added_to_a_row_changes_nothing(case):
    logits, labels, _ = distorted(case, 500)
    if logits.ndim == 1:
        logits = torch.stack([torch.zeros(500), logits], 1)
    logits = logits.double()
    shifted = logits + 50 * torch.randn(500, 1)
    first, second = (
        probs(case[0]().fit(z[:300], labels[:300])(z[300:])) for z in (logits, shifted)
    )
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_shapes_and_dtypes(case, dtype):
    logits, labels, _ = distorted(case, 300)
    logits = logits.to(dtype).reshape(300, -1)
    original = logits.clone()
    result = case[0]().fit(logits, labels)(logits)
    assert result.shape == logits.shape
    assert result.dtype == torch.promote_types(dtype, torch.float32)
    assert torch.equal(logits, original)
    wide = case[0]().fit(logits.float(), labels)(logits.float())
    torch.testing.assert_close(probs(result).float(), probs(wide), atol=0.02, rtol=0)


def test_state_survives_reloading_copying_and_casting(case, tmp_path):
    logits, labels, _ = distorted(case, 300)
    calibrator = case[0]().fit(logits, labels)
    torch.save(calibrator.state_dict(), tmp_path / "state.pt")
    fresh = case[0]()
    fresh.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for twin in (fresh, pickle.loads(pickle.dumps(calibrator)), copy.deepcopy(calibrator).half()):
        assert torch.equal(twin(logits), calibrator(logits))


def test_a_weight_counts_a_row_that_often(case):
    logits, labels, _ = distorted(case, 300)
    if isinstance(case[0](), cp.AutoCalibration):  # its folds are of rows; zeros must still count
        weights, labels = (torch.arange(300) < 200).long(), torch.cat([labels[:200], labels[:100]])
        tolerance = 0.1
    else:
        weights, tolerance = torch.randint(4, (300,)), 1e-3
    repeated = case[0]().fit(
        logits.repeat_interleave(weights, 0), labels.repeat_interleave(weights)
    )
    weighted = case[0]().fit(logits, labels, weights=weights)
    torch.testing.assert_close(
        probs(weighted(logits)), probs(repeated(logits)), atol=tolerance, rtol=0
    )


def test_zero_probabilities_are_legal_and_do_not_dominate(case):
    logits, labels, _ = distorted(case, 3000)
    clean, spoilt = case[0]().fit(logits, labels), logits.clone()
    if logits.ndim == 1:
        spoilt[:3] = torch.where(labels[:3] == 1, -math.inf, math.inf)
    else:
        spoilt[torch.arange(3), labels[:3]] = -math.inf
    calibrator = case[0]().fit(spoilt, labels)
    assert not calibrator(spoilt).isnan().any()
    assert (probs(calibrator(logits)) - probs(clean(logits))).abs().mean() < 0.01


def test_nan_stays_nan_is_refused_at_fit_and_the_earlier_fit_stays(case):
    logits, labels, _ = distorted(case, 200)
    calibrator = case[0]().fit(logits, labels)
    before, bad = calibrator(logits), logits.clone()
    bad.view(200, -1)[5, 0] = math.nan
    assert probs(calibrator(bad))[5].isnan().all()
    with pytest.raises(ValueError, match=r"NaN in 1 sample \(the first is sample 5\)"):
        calibrator.fit(bad, labels)
    assert torch.equal(calibrator(logits), before)


def test_dense_outputs_equal_their_counted_positions(case):
    logits, labels = dense_logits(20, case[1])
    labels = labels.masked_fill(torch.rand(labels.shape) < 0.2, 255).to(torch.uint8)
    dense = case[0](ignore_index=255).fit(2 * logits, labels)(2 * logits)
    flat, counted = 2 * logits.movedim(1, -1).flatten(0, -2), labels.flatten() != 255
    expected = case[0]().fit(flat[counted], labels.flatten()[counted])(flat)
    assert dense.shape == logits.shape
    tolerance = 0.06 if isinstance(case[0](), cp.AutoCalibration) else 1e-3  # folds are by image
    torch.testing.assert_close(
        probs(dense).movedim(1, -1).flatten(0, -2), probs(expected), atol=tolerance, rtol=0
    )


@pytest.mark.filterwarnings("ignore::torchcp_lite.CalibrationWarning")
@pytest.mark.parametrize("kind", ["one row", "one class", "constant", "separable"])
def test_degenerate_data_gives_finite_logits(case, kind):
    logits, labels, _ = distorted(case, 50)
    if kind == "one row":
        logits, labels = logits[:1], labels[:1]
    elif kind == "one class":
        labels = torch.zeros_like(labels)
    elif kind == "constant":
        logits = torch.full_like(logits, 2.0)
    else:
        labels = (logits > 0).long() if logits.ndim == 1 else logits.argmax(1)
    assert case[0]().fit(logits, labels)(distorted(case, 50, 1)[0]).isfinite().all()


def test_it_fits_in_inference_mode_and_then_passes_gradients(case):
    logits, labels, _ = distorted(case, 200)
    with torch.inference_mode():
        calibrator = case[0]().fit(logits, labels)
    result = calibrator(logits.requires_grad_())
    if result.requires_grad:  # a step function has no gradient
        result.sum().backward()
        assert logits.grad.isfinite().all()
    assert result.isfinite().all()


def test_misuse_is_refused(case):
    logits, labels, _ = distorted(case, 200)
    if case[0]().learns:
        with pytest.raises(cp.NotFittedError):
            case[0]()(logits)
    with pytest.raises(ValueError, match="fit saw"):
        case[0]().fit(logits, labels)(torch.zeros(3, 7))
    with pytest.raises(ValueError, match="no samples"):
        case[0]().fit(logits, labels, weights=torch.zeros(200))
    if logits.ndim > 1:
        with pytest.raises(ValueError, match="look like probabilities"):
            case[0]().fit(probs(logits), labels)
        case[0]().fit(logits.sigmoid(), labels)  # as similarities, which do not sum to 1


def assert_ties_survive(make, classes, distinct, offset):
    """Calibrate a model with a few distinct outputs, whose last batch is rounded otherwise."""
    pool = calibrated_logits(distinct, classes, 1.5, distinct)[0]
    pool = pool + (offset if classes > 1 else 0)
    logits = pool[torch.randint(distinct, (400,))]
    labels = torch.distributions.Categorical(logits=with_two_columns(logits)).sample()
    wrapped = cp.ConformalModel(torch.nn.Identity(), cp.SplitConformal(cp.LAC()), calibrator=make())
    wrapped.fit([(logits[:380], labels[:380]), (disturbed(logits[380:]), labels[380:])])
    clean, rounded = wrapped(logits), wrapped(disturbed(logits))
    torch.testing.assert_close(rounded["probs"], clean["probs"], atol=1e-3, rtol=0)
    assert (covered(rounded["sets"], labels) | ~covered(clean["sets"], labels)).all()


def with_two_columns(logits):
    return logits if logits.ndim > 1 else torch.stack([0 * logits, logits], 1)


@pytest.mark.filterwarnings("ignore::torchcp_lite.CalibrationWarning")
@pytest.mark.parametrize(("distinct", "offset"), [(1, 0), (3, 0), (4, 70)])
def test_a_tied_output_keeps_its_set_when_it_is_rounded_otherwise(case, distinct, offset):
    assert_ties_survive(*case, distinct, offset)
    if case[0] is cp.IsotonicCalibration:
        assert_ties_survive(lambda: cp.IsotonicCalibration(strict=False), case[1], distinct, offset)


def test_probabilities_at_prediction_speak(case):
    logits, labels, _ = distorted(case, 200)
    calibrator = case[0]().fit(logits, labels)
    with pytest.raises(ValueError, match="to_logits"):
        calibrator(probs(logits))


def test_rows_of_one_class_speak_and_change_nothing(case):
    logits, labels, _ = distorted(case, 600)
    if case[0]().learns:
        with pytest.warns(cp.CalibrationWarning, match="Every calibration sample has the label 1"):
            calibrator = case[0]().fit(logits[labels == 1], labels[labels == 1])
        assert_unchanged(calibrator, logits)


def assert_unchanged(calibrator, logits):
    """But for a link that learns nothing."""
    fixed = [part for part in calibrator.modules() if isinstance(part, cp.UndersamplingCorrection)]
    torch.testing.assert_close(
        probs(calibrator(logits)), probs(fixed[0](logits) if fixed else logits)
    )


LEARNING = [name for name, (make, _) in CALIBRATORS.items() if make().learns]


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "classes"), [(2000, 1000), (1000, 100)])
@pytest.mark.parametrize("name", [name for name in LEARNING if CALIBRATORS[name][1] == ANY])
def test_it_does_no_harm_with_many_classes_and_few_rows(name, rows, classes):
    logits, labels = calibrated_logits(rows + 2000, classes, 3.5)
    (old, new), (known, truth) = logits.split([rows, 2000]), labels.split([rows, 2000])
    found = CALIBRATORS[name][0]().fit(old, known)(new)
    # Each fitted number costs about 1 / (2 rows), and an isotonic map has some twenty steps.
    assert loss(found, truth) < loss(new, truth) + 30 / rows
    assert (found.argmax(1) == truth).sum() >= 0.98 * (new.argmax(1) == truth).sum()
    unseen = torch.bincount(known, minlength=classes) == 0
    assert unseen[found.argmax(1)].sum() >= 0.8 * unseen[new.argmax(1)].sum()


@pytest.mark.parametrize("name", ["temperature", "platt", "isotonic", "auto"])
def test_it_does_no_harm_with_many_rare_labels(name):
    logits = multilabel_logits(2500, 200)[0] / 2 - 6.5
    target = torch.bernoulli(logits.sigmoid())
    found = CALIBRATORS[name][0](multilabel=True).fit(logits[:500], target[:500])(logits[500:])
    own, calibrated = (loss(z.flatten(), target[500:].flatten()) for z in (logits[500:], found))
    assert calibrated < own + 30 / (500 * 200)


@pytest.mark.parametrize("rows", [40, 500])
def test_a_sure_model_that_is_always_right_is_left_as_it_is(case, rows):
    logits = calibrated_logits(rows, case[1])[0]
    labels = with_two_columns(logits).argmax(1)
    logits = logits + 7 * (2 * labels - 1 if case[1] == 1 else torch.eye(case[1])[labels])
    assert_unchanged(case[0]().fit(logits, labels), distorted(case, 100, 1)[0])


@functools.cache
def outputs_of(estimator, classes):
    """Held-out outputs on digits, as logits, and their labels."""
    x, y = load_digits(return_X_y=True)
    y = y % max(2, classes)
    if estimator == "svm":
        logits = torch.tensor(
            LinearSVC().fit(x[:500] / 16, y[:500]).decision_function(x[500:] / 16)
        )
        return with_two_columns(logits) if classes > 1 else logits, torch.tensor(y[500:])
    model = GaussianNB() if estimator == "bayes" else RandomForestClassifier(10, random_state=0)
    p = model.fit(x[:500], y[:500]).predict_proba(x[500:]).astype("float32")
    return cp.to_logits(p if classes > 1 else p[:, 1]), torch.tensor(y[500:])


@pytest.mark.parametrize("estimator", ["forest", "bayes", "svm"])
def test_the_log_loss_is_finite_and_no_worse_on_other_estimators(case, estimator):
    logits, labels = outputs_of(estimator, case[1])
    found = loss(case[0]().fit(logits[::2], labels[::2])(logits[1::2]), labels[1::2])
    assert found.isfinite()
    if case[0]().learns:
        own = loss(logits[1::2], labels[1::2]).nan_to_num(math.inf, math.inf)
        assert found < min(own + 30 / 650, math.log(max(2, case[1])))


def test_a_zero_that_the_fit_never_saw_has_a_finite_loss(case):
    calibrator = case[0]().fit(*distorted(case, 300)[:2])
    zeros = torch.tensor([-math.inf, math.inf]) if case[1] == 1 else torch.eye(case[1]).log()
    assert calibrator(zeros).isfinite().all()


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
