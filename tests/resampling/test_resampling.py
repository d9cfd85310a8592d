"""Jackknife+, CV+, full conformal and cross-validated calibration."""

import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from mapie.regression import CrossConformalRegressor
from scipy import sparse, stats
from sklearn import linear_model
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, LeaveOneOut, ShuffleSplit, StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import assert_mean_between, covered, refused
from tests.support.data import loader
from tests.support.modules import Regressor, quiet_trainer
from torchcp_lite.resampling import interval_ends, plus
from torchcp_lite.resampling.folds import held_out_samples


def mean_learner(x, y):
    return lambda new: y.double().mean().expand(len(new))


def centroid_learner(x, y):
    sums = torch.zeros(3, x.shape[1]).index_add(0, y, x)
    centres = sums / (y.bincount(minlength=3)[:, None] + 1)
    return lambda new: -(torch.cdist(new, centres) ** 2)


def blobs(n):
    y = torch.randint(3, (n,))
    return torch.randn(n, 2) + y[:, None], y


def design(kind, n=24):
    x = torch.randn(n + 6, {"wide": 60}.get(kind, 4), dtype=torch.float64)
    if kind == "collinear":
        x = torch.cat([x, x[:, :2], torch.ones(n + 6, 1), x[:, :1] + x[:, 1:2]], 1)
    if kind == "outliers":
        x[n:] *= 12
    y = 100 + x[:, 0] + torch.randn(n + 6, dtype=torch.float64)
    return x[:n], y[:n], x[n:]


def refitting(penalty, intercept=True):
    return cp.SklearnLearner(linear_model.Ridge(penalty, fit_intercept=intercept, solver="svd"))


def test_jackknife_plus_worked_example():
    y = torch.tensor([0.0, 1, 2, 3, 4, 5, 6, 7, 17])
    method = cp.JackknifePlus(mean_learner, 0.2).fit(torch.zeros(9, 1), y)
    assert method(torch.zeros(1, 1))[0].tolist() == pytest.approx([0, 11.25])
    with pytest.warns(cp.CalibrationWarning, match="19 samples are needed"):
        assert method(torch.zeros(1, 1), alpha=0.05).tolist() == [[-math.inf, math.inf]]


@pytest.mark.parametrize("kind", ["tall", "wide", "collinear"])
@pytest.mark.parametrize(("penalty", "intercept"), [(1e-6, True), (3.0, True), (3.0, False)])
@pytest.mark.parametrize("folds", [24, 5, 2])
def test_ridge_closed_forms_equal_refitting(kind, penalty, intercept, folds):
    x, y, new = design(kind)
    learners = cp.Ridge(penalty, intercept=intercept), refitting(penalty, intercept)
    fast, slow = (cp.CVPlus(learner, 0.2, folds=folds).fit(x, y) for learner in learners)
    torch.testing.assert_close(fast(new), slow(new), atol=1e-6, rtol=0)
    torch.testing.assert_close(fast.predict(new), slow.predict(new), atol=1e-6, rtol=0)


def test_ridge_refits_nothing_takes_several_targets_and_works_in_chunks(monkeypatch):
    x, y, new = design("tall")
    both = torch.stack([y, -3 * y], 1)
    whole = cp.JackknifePlus(cp.Ridge(), max_refits=1).fit(x, both)(new)
    torch.testing.assert_close(whole[:, 0], cp.JackknifePlus(refitting(1.0)).fit(x, y)(new))
    torch.testing.assert_close(whole[:, 1], -3 * whole[:, 0].flip(1))
    monkeypatch.setattr(plus, "CHUNK_VALUES", 100)
    monkeypatch.setattr(interval_ends, "CHUNK_VALUES", 10)
    torch.testing.assert_close(cp.JackknifePlus(cp.Ridge()).fit(x, both)(new), whole)


@pytest.mark.parametrize("splitter", [LeaveOneOut(), KFold(5, shuffle=True, random_state=0)])
def test_intervals_equal_mapies_on_the_same_folds(splitter):
    x, y, new = (values.numpy() for values in design("tall", 53))
    peer = CrossConformalRegressor(
        linear_model.Ridge(), confidence_level=0.9, method="plus", cv=splitter
    )
    expected = peer.fit_conformalize(x, y).predict_interval(new)[1][..., 0]
    for learner in (cp.Ridge(), refitting(1.0)):
        method = (
            cp.JackknifePlus(learner)
            if isinstance(splitter, LeaveOneOut)
            else cp.CVPlus(learner, folds=splitter)
        )
        np.testing.assert_allclose(method.fit(x, y)(new), expected, atol=1e-8)


@pytest.mark.parametrize("kind", ["tall", "wide", "collinear", "outliers"])
@pytest.mark.parametrize("intercept", [True, False])
def test_exact_full_conformal_ends_where_refitting_changes_its_mind(kind, intercept):
    x, y, new = design(kind)
    intervals = cp.FullConformal(cp.Ridge(2.0, intercept=intercept), cp.Residual(), 0.2).fit(x, y)(
        new
    )

    def accepted(row, label):
        all_x, all_y = torch.cat([x, row[None]]), torch.cat([y, label[None]])
        residuals = (all_y - refitting(2.0, intercept)(all_x, all_y)(all_x)).abs()
        return bool(residuals[-1] <= residuals[:-1].kthvalue(20).values)

    for row, ends in zip(new, intervals, strict=True):
        for end, outward in zip(ends, (-1, 1), strict=True):
            if end.isinf():
                assert accepted(row, torch.tensor(outward * 1e7, dtype=torch.float64))
            else:
                # Far out, the new row's residual gains on the others' by only about 1 / |end| for
                # each unit, so the refit resolves an end to a share of its size.
                step = 1e-7 * max(1.0, abs(float(end)))
                assert accepted(row, end - outward * step)
                assert not any(
                    accepted(row, end + outward * (step + gap)) for gap in (0, 1, 10, 100, 1e4)
                )


def test_the_grid_encloses_the_exact_interval_within_a_step():
    x, y, new = design("tall")
    exact = cp.FullConformal(cp.Ridge(), cp.Residual()).fit(x, y)(new[:2])
    grid = torch.linspace(90, 110, 101)
    found = cp.FullConformal(refitting(1.0), cp.Residual(), candidates=grid).fit(x, y)(new[:2])
    outward = (found - exact) * torch.tensor([-1, 1])
    assert ((outward >= 0) & (outward <= 0.2001)).all()


def test_a_region_at_the_grids_end_warns_and_is_left_open():
    x, y = torch.zeros(20, 1), torch.linspace(-1, 1, 20)
    method = cp.FullConformal(mean_learner, cp.Residual(), candidates=torch.linspace(0, 3, 7)).fit(
        x, y
    )
    with pytest.warns(cp.CalibrationWarning, match="touches the grid's end"):
        assert method(x[:1]).tolist() == [[-math.inf, 1.5]]
    method = cp.FullConformal(mean_learner, cp.Residual(), candidates=[-50, 50]).fit(x, y)
    with pytest.warns(cp.CalibrationWarning, match="no candidate was accepted"):
        assert method(x[:1]).isinf().all()


@pytest.mark.slow
@pytest.mark.parametrize("score", [cp.LAC(), cp.APS()])
def test_full_conformal_sets_have_exact_coverage(score):
    rates = []
    for seed in range(120):
        x, y = blobs(18)
        sets = cp.FullConformal(centroid_learner, score, 0.2, seed=seed).fit(x[:14], y[:14])(x[14:])
        rates.append(covered(sets, y[14:]).float().mean())
    assert_mean_between(rates, 0.8, 0.8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "low", "high"),
    [
        (lambda: cp.FullConformal(cp.Ridge(), cp.Residual()), 0.9, 0.9 + 1 / 40),
        (lambda: cp.JackknifePlus(cp.Ridge()), 0.88, 0.95),
        (lambda: cp.CVPlus(cp.Ridge()), 0.88, 0.95),
    ],
)
def test_interval_coverage(make, low, high):
    rates = []
    for _ in range(200):
        x = torch.randn(139, 10)
        y = x.sum(1) + torch.randn(139)
        rates.append(covered(make().fit(x[:39], y[:39])(x[39:]), y[39:]).float().mean())
    assert_mean_between(rates, low, high)


def test_cv_plus_sets_follow_the_definition():
    (x, y), (new, _), folds = blobs(40), blobs(30), torch.arange(40) % 4
    beaten = torch.zeros(30, 3)
    for i in range(40):
        predictor = centroid_learner(x[folds != folds[i]], y[folds != folds[i]])
        beaten += (
            predictor(new).double().softmax(1)
            < predictor(x[i : i + 1]).double().softmax(1)[0, y[i]]
        )
    sets = cp.CVPlus(centroid_learner, folds=folds, score=cp.LAC()).fit(x, y)(new)
    assert torch.equal(sets, beaten < 0.9 * 41)


@pytest.mark.parametrize("symmetric", [True, False])
def test_cross_validated_cqr_follows_the_definition(symmetric):
    def learner(x, y):
        return lambda new: y.quantile(torch.tensor([0.2, 0.8])) * (1 + new)

    x, y, new = torch.rand(39, 1), torch.randn(39), torch.rand(5, 1)
    lows, highs = [], []
    for i in range(39):
        predictor = learner(None, y[torch.arange(39) != i])
        sides = (predictor(x[i]) - y[i]) * torch.tensor([1, -1])
        sides = sides.max().expand(2) if symmetric else sides
        lows.append(predictor(new)[:, 0] - sides[0])
        highs.append(predictor(new)[:, 1] + sides[1])
    k = 4 if symmetric else 2
    expected = [
        torch.stack(lows).kthvalue(k, 0).values,
        torch.stack(highs).kthvalue(40 - k, 0).values,
    ]
    found = cp.JackknifePlus(learner, score=cp.CQR(symmetric)).fit(x, y)(new)
    torch.testing.assert_close(found, torch.stack(expected, 1))


def test_folds_are_seeded_and_stratified():
    y = torch.tensor([0] * 40 + [1] * 5)
    first, again, other = (held_out_samples(5, None, y, seed, stratify=True) for seed in (0, 0, 1))
    assert [y[rows].bincount().tolist() for rows in first] == [[8, 1]] * 5
    assert torch.equal(torch.cat(first), torch.cat(again))
    assert not torch.equal(torch.cat(first), torch.cat(other))


def test_cross_calibrated_equals_scikit_learn():
    x, y = load_iris(return_X_y=True)
    y, folds = (y == 1).astype(int), StratifiedKFold(3)
    expected = CalibratedClassifierCV(LinearSVC(), cv=folds).fit(x, y).predict_proba(x)
    ours = cp.CrossCalibrated(cp.SklearnLearner(LinearSVC()), cp.PlattScaling(), folds=folds).fit(
        x, y
    )
    np.testing.assert_allclose(ours.predict_proba(x), expected, atol=1e-4)
    single = cp.CrossCalibrated(
        lambda a, b: LinearSVC().fit(a, b).decision_function, cp.PlattScaling(), folds=folds
    )
    np.testing.assert_allclose(single.fit(x, y)(x).sigmoid(), expected[:, 1], atol=1e-4)


def test_data_frames_reach_the_learner_and_a_fold_may_lack_a_class():
    x, y = load_iris(return_X_y=True, as_frame=True)
    x, y = x.iloc[29:101], y.iloc[29:101]  # one row of the last class
    learner = cp.SklearnLearner(linear_model.LogisticRegression())
    new = pd.DataFrame(x.iloc[:2])
    for method in (
        cp.CVPlus(learner, folds=3, score=cp.LAC()),
        cp.FullConformal(learner, cp.LAC()),
    ):
        assert method.fit(x, y)(new).tolist() == [[True, False, False]] * 2


def test_a_multilabel_estimator_is_calibrated_label_by_label():
    x = torch.randn(600, 2)  # enough for each label to get a map of its own
    y, folds, learner = (
        x + 3 * torch.randn(600, 2) > 0,
        torch.arange(600) % 3,
        cp.SklearnLearner(KNeighborsClassifier(99)),
    )
    both = cp.CrossCalibrated(learner, cp.PlattScaling(multilabel=True), folds=folds).fit(x, y)
    first = cp.CrossCalibrated(learner, cp.PlattScaling(), folds=folds).fit(x, y[:, 0])
    torch.testing.assert_close(both.predict_proba(x)[:, 0], first.predict_proba(x)[:, 1])


def test_a_lightning_module_is_a_learner():
    x = torch.randn(440, 3)
    y, state = x[:, 0] + 0.1 * torch.randn(440), torch.get_rng_state()
    learner = cp.LightningLearner(Regressor, lambda: quiet_trainer(max_epochs=12), batch_size=8)
    intervals = cp.CVPlus(learner, folds=2).fit(x[:40].numpy(), y[:40].numpy())(x[40:])
    assert torch.equal(torch.get_rng_state(), state)
    # The rank is 37 of 40, and CV+ is in practice no lower than a split with those scores.
    assert covered(intervals, y[40:]).sum() >= stats.betabinom.ppf(1e-4, 400, 37, 4)
    assert intervals.diff().mean() < 2  # half of what the targets' own spread would need


def test_one_call_puts_jackknife_plus_on_a_frozen_networks_features():
    backbone, (x, y, new) = nn.Sequential(nn.Linear(4, 16), nn.Tanh()).double(), design("tall")
    network = nn.Sequential(backbone, nn.Dropout(), nn.Linear(16, 1000).double())
    wrapped = cp.LastLayerModel(network).fit(loader(x, y, batch_size=5))
    expected = cp.JackknifePlus(refitting(1.0)).fit(backbone(x), y)(backbone(new))
    torch.testing.assert_close(wrapped(new)["intervals"], expected)
    assert network.training


SHARED = linear_model.Ridge()


def never(x, y):
    raise AssertionError("a refused job must not start")


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda x, y: cp.JackknifePlus(never, max_refits=10).fit(x, y),
            "24 refits.*CVPlus.*max_refits=24",
        ),
        (
            lambda x, y: cp.FullConformal(mean_learner, cp.Residual()).fit(x, y)(x.repeat(5, 1)),
            "12,000 refits",
        ),
        (lambda x, y: cp.CVPlus(never, folds=y).fit(x, y), "folds is fractional"),
        (lambda x, y: cp.CVPlus(never, folds=30).fit(x, y), "at least 30 samples"),
        (lambda x, y: cp.CVPlus(never, folds=ShuffleSplit(3)).fit(x, y), "exactly once"),
        (lambda x, y: cp.CVPlus(linear_model.Ridge()), "SklearnLearner"),
        (
            lambda x, y: cp.CVPlus(lambda a, b: linear_model.Ridge().fit(a, b)).fit(x, y),
            "predict method",
        ),
        (lambda x, y: cp.CVPlus(cp.Ridge(), score=cp.LAC()), "Residual score"),
        (lambda x, y: cp.CVPlus(never, score=cp.RAPS("auto")), "none to spare"),
        (lambda x, y: cp.CVPlus(never).fit(x, y[1:]), "24 samples but y has 23"),
        (lambda x, y: cp.CVPlus(never)(x), "not fitted"),
        (
            lambda x, y: cp.CVPlus(cp.Ridge()).fit(pd.DataFrame(x), y)(
                pd.DataFrame(x).iloc[:, ::-1]
            ),
            "same order",
        ),
        (
            lambda x, y: cp.CrossCalibrated(cp.SklearnLearner(LinearSVC()), cp.PlattScaling()).fit(
                x, x[:, 0].sign()
            ),
            "pass y > 0",
        ),
        (lambda x, y: cp.CVPlus(lambda a, b: SHARED.fit(a, b).predict).fit(x, y), "a new model"),
        (lambda x, y: cp.JackknifePlus(cp.Ridge(0)).fit(torch.randn(24, 50), y), "larger penalty"),
    ],
)
def test_refusals_name_the_cause(action, message):
    with pytest.raises((ValueError, TypeError, cp.NotFittedError), match=message):
        action(*design("tall")[:2])


@pytest.mark.parametrize(
    "method", [cp.CVPlus(cp.Ridge()), cp.FullConformal(cp.Ridge(), cp.Residual())]
)
def test_a_nan_row_gives_a_nan_interval(method):
    x, y, new = design("tall")
    new[1, 0] = math.nan
    assert method.fit(x, y)(new).isnan().all(1).tolist() == [
        False,
        True,
        False,
        False,
        False,
        False,
    ]


def test_a_tie_is_inside_however_it_was_rounded():
    x, y = torch.zeros(100, 1), torch.tensor([0.2] * 65 + [0.9] * 35, dtype=torch.float64)
    for method in (
        cp.CVPlus(lambda a, b: lambda new: b.median().expand(len(new))),
        cp.FullConformal(cp.Ridge(), cp.Residual()),
    ):
        assert covered(method.fit(x, y)(x), y).all()


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pd.Categorical])
@pytest.mark.parametrize(
    "make",
    [
        lambda learner: cp.CrossCalibrated(learner, cp.TemperatureScaling()),
        lambda learner: cp.CVPlus(learner, score=cp.LAC(), folds=4),
        lambda learner: cp.JackknifePlus(learner, score=cp.LAC()),
        lambda learner: cp.FullConformal(learner, cp.LAC()),
    ],
)
def test_string_labels_give_what_their_sorted_numbers_give(make, form):
    from sklearn.linear_model import RidgeClassifier

    names, y = np.array(["ant", "bee", "cow"]), np.arange(30)[::-1] % 3
    x = torch.randn(30, 3).numpy() + np.eye(3)[y]
    named, numbered = (
        make(cp.SklearnLearner(RidgeClassifier(class_weight={key: 3}))) for key in ("bee", 1)
    )
    torch.testing.assert_close(
        named.fit(x, form(names[y].tolist()))(x[:2]), numbered.fit(x, y)(x[:2])
    )
    assert (named.classes_.tolist(), numbered.classes_.tolist()) == (names.tolist(), [0, 1, 2])
    with pytest.raises(ValueError, match="None"):
        named.fit(x, [*names[y[1:]].tolist(), None])
    with pytest.raises(ValueError, match=r"bee|NaN"):
        named.fit(x * np.nan, ["p", "q"] * 15)
    assert named.classes_.tolist() == names.tolist()


def test_a_string_label_that_a_fold_lacks_keeps_its_column():
    from sklearn.naive_bayes import GaussianNB

    x, labels = torch.randn(41, 2), ["ant"] + ["bee", "cow"] * 20
    named = cp.JackknifePlus(cp.SklearnLearner(GaussianNB()), score=cp.LAC())
    expected = named.fit(x, [0] + [1, 2] * 20)(x)
    assert torch.equal(named.fit(x, labels)(x), expected)
    for method in (cp.CVPlus(named.learner), cp.CVPlus(lambda x, y: None, score=cp.LAC())):
        with pytest.raises(TypeError, match=r"SklearnLearner.*score=LAC"):
            method.fit(x, labels)


@pytest.mark.parametrize("seed", range(6))
def test_the_search_through_folds_finds_the_order_statistic(seed, monkeypatch):
    monkeypatch.setattr(interval_ends, "CHUNK_VALUES", 10)
    torch.manual_seed(seed)
    sizes = [300, 1, 57, 120][: 1 + seed % 4]
    scores = torch.randn(sum(sizes)).double().round(decimals=1 + seed // 3 * 9)
    centres, scales = (
        seed * torch.randn(20, len(sizes)).double(),
        torch.rand(20, len(sizes)).double(),
    )
    centres[0], fold = math.nan, torch.repeat_interleave(torch.tensor(sizes))
    values = (centres[:, fold] - scales[:, fold] * scores).sort().values
    for k in (1, 2, 31, sum(sizes) - 1, sum(sizes)):
        found = interval_ends.kth_of_folds(centres, scales, scores, sizes, k)
        torch.testing.assert_close(found[1:], values[1:, k - 1], rtol=0, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("folds", [5, 60, 700])
@pytest.mark.parametrize("options", [{}, {"symmetric": False}, {"side": "upper"}])
def test_ridge_intervals_of_many_samples_equal_the_definition(folds, options):
    torch.manual_seed(0)
    x, new = torch.randn(700, 6).double(), torch.randn(1600, 6).double()
    x[:3], new[:9] = 30 * x[:3], 50 * new[:9]  # these move predictions the most
    y, fold = (x.sum(1) + torch.randn(700) ** 3).round(), torch.arange(700) % folds
    fits = [cp.Ridge()(x[fold != k], y[fold != k]) for k in range(folds)]
    outputs = torch.stack([fit(torch.cat([x, new])) for fit in fits], dim=1)[:, fold]
    errors, outputs = y - outputs[:700].diagonal(), outputs[700:]
    rank = math.ceil(701 * (0.95 if "symmetric" in options else 0.9))
    lower = (outputs + (errors if options else -errors.abs())).kthvalue(701 - rank).values
    upper = (outputs + (errors if options else errors.abs())).kthvalue(rank).values
    method = cp.CVPlus(cp.Ridge(), folds=fold, score=cp.Residual(**options)).fit(x, y)
    expected = torch.stack([lower - (math.inf if "side" in options else 0), upper], dim=1)
    torch.testing.assert_close(method(new), expected)


@pytest.mark.parametrize("calibrator", [cp.PlattScaling, cp.IsotonicCalibration])
@pytest.mark.parametrize("folds", [LeaveOneOut(), KFold(3), KFold(2)])
def test_folds_that_lack_classes_are_refused(folds, calibrator):
    x, y = load_iris(return_X_y=True)
    step = 5 if isinstance(folds, LeaveOneOut) else 1
    learner = cp.SklearnLearner(LogisticRegression(max_iter=20))
    with refused("folds=3"):
        cp.CrossCalibrated(learner, calibrator(), folds=folds).fit(x[::step], y[::step])
    with warnings.catch_warnings():
        warnings.simplefilter("error", cp.CalibrationWarning)
        cp.CrossCalibrated(learner, calibrator(), folds=KFold(3, shuffle=True, random_state=0)).fit(
            x, y
        )


def test_full_conformal_gives_a_sparse_matrix_the_sets_of_its_array():
    x, y = (array[::5] for array in load_iris(return_X_y=True))

    def sets(convert):
        method = cp.FullConformal(
            cp.SklearnLearner(KNeighborsClassifier(algorithm="brute")), cp.LAC()
        )
        return method.fit(convert(x.round()), y)(convert(x[::6].round()))

    assert torch.equal(sets(sparse.csr_matrix), sets(np.asarray))
