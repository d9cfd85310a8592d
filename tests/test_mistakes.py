"""The wrong kind of input speaks, and the right kind never does."""

import warnings

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, LeaveOneOut
from torch import nn
from torch.utils import data

import torchcp_lite as cp
from torchcp_lite import metrics

from .data import assert_coverage, calibrated_logits, loader, noisy_line
from .modules import Classifier, Data, Regressor, class_rows, line_rows, quiet_trainer
from .test_callbacks import ConformalCallback, lac

X, MEAN, STD, Y = noisy_line(200)
BAND = torch.stack([MEAN - STD, MEAN + STD], 1)


def speaks(match):
    return pytest.warns(cp.CalibrationWarning, match=match)


def refused(match):
    return pytest.raises(ValueError, match=match)


HALF = np.arange(200) % 2 == 0


@pytest.mark.parametrize(
    "action",
    [
        lambda m: cp.SplitConformal(cp.Residual()).fit(MEAN, m(Y)),
        lambda m: cp.SplitConformal(cp.Residual()).fit(m(MEAN), Y),
        lambda m: cp.SplitConformal(cp.Residual()).fit(MEAN, Y, weights=m(1 + STD)),
        lambda m: cp.SplitConformal(cp.Residual()).fit(MEAN, Y, groups=m(np.array(["a"] * 200))),
        lambda m: cp.SplitConformal(cp.Residual()).fit(MEAN[None], [m(Y)]),
        lambda m: cp.PlattScaling().fit(MEAN, m(Y > 0)),
        lambda m: cp.JackknifePlus(cp.Ridge()).fit(X, m(Y)),
        lambda m: metrics.coverage(BAND, m(Y)),
        lambda m: cp.ConformalModel(nn.Identity(), cp.SplitConformal(cp.CQR())).fit([(BAND, m(Y))]),
    ],
)
@pytest.mark.filterwarnings("ignore:At alpha")
def test_a_mask_is_never_dropped(action):
    with pytest.raises(ValueError, match="masked entries"):
        action(lambda values: np.ma.array(np.asarray(values), mask=HALF))
    action(lambda values: np.ma.array(np.asarray(values), mask=False))


def test_a_correction_without_a_fit_knows_probabilities():
    logits = torch.randn(50, 2) - torch.tensor([0, 2])
    for values in (logits[:, 1].sigmoid(), logits[:1].softmax(1)):  # either may be chance
        with speaks("to_logits"):
            cp.UndersamplingCorrection(0.1)(values)
    with refused("to_logits"):
        cp.UndersamplingCorrection(0.1)(logits.softmax(1))
    for part in (*logits.split(1), *logits[:, 1].split(5)):
        assert cp.UndersamplingCorrection(0.1)(part).shape == part.shape


@pytest.mark.parametrize("classes", [1, 2, 3])
def test_a_weak_models_small_logits_are_no_false_alarm(classes):
    logits, labels = calibrated_logits(3000, classes, 0.4)
    logits = logits + 0.5
    rule = cp.SplitConformal(cp.LAC()).fit(logits[:500], labels[:500])
    for size in (1, 10):
        assert len([rule(part) for part in logits[500:1500].split(size)]) == 1000 / size
    assert len(rule(logits[:1].expand(50, *logits.shape[1:]))) == 50


def test_single_logits_that_keep_together_are_no_false_alarm():
    logits, labels = calibrated_logits(3000, 1)
    series = torch.as_tensor(lfilter([0.42], [1, -0.99], torch.randn(8000)))
    views = 0.5 + 0.03 * torch.randn(20, 32)
    batches = [*logits.sort().values.split(32), *series.split(8), *series.split(32), *views]
    for part in (cp.PlattScaling(), cp.SplitConformal(cp.LAC())):
        part.fit(logits, labels)
        assert sum(len(part(batch)) for batch in batches) == 19_640
        with refused("to_logits"):
            part(logits.sort().values.sigmoid())
    for batch in 0.4 + 0.3 * torch.randn(200, 16):
        cp.UndersamplingCorrection(0.1)(batch)


def test_swapped_columns_are_refused_and_a_few_crossed_rows_are_not():
    for make in (cp.SplitConformal, cp.AdaptiveConformal):
        with refused(r"flip\(-1\)"):
            make(cp.CQR()).fit(BAND.flip(1), Y)
        rule = make(cp.CQR()).fit(torch.cat([BAND[:20].flip(1), BAND[20:]]), Y)
        rule(BAND[:2].flip(1))
        with speaks(r"flip\(-1\)"):
            rule(BAND.flip(1))
    with refused(r"flip\(-1\)"):
        cp.SplitConformal(cp.CQR()).fit(
            torch.stack([BAND, BAND.flip(1)], 1), Y[:, None].expand(-1, 2)
        )
    with refused("mean, spread"):
        cp.SplitConformal(cp.ScaledResidual()).fit(torch.stack([STD, MEAN + 50], 1), Y + 50)


def test_an_untrained_model_is_no_false_alarm():
    class Quantiles(Regressor):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(3, 2)
            nn.init.zeros_(self.net.weight)
            self.net.bias.data = torch.tensor([0.01, 0.0])

        def loss(self, output, y):
            return cp.pinball_loss(output, y, (0.05, 0.95))

    callback = ConformalCallback(cp.SplitConformal(cp.CQR()))
    quiet_trainer(callback, max_epochs=2).fit(Quantiles(), datamodule=Data(line_rows))
    assert callback.rule.fitted


def test_quantiles_that_cross_without_making_a_band_only_speak():
    counts = (torch.rand(200) < 0.03).float()
    for output, target in ((torch.tensor([0.01, 0.0]), Y), (torch.tensor([1e-3, -1e-3]), counts)):
        with speaks("quantiles just cross"):
            cp.SplitConformal(cp.CQR()).fit(output.expand(200, 2), target)


class Swapped(Regressor):
    """Its quantiles start out as a swapped band, and training sorts them."""

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 2)
        nn.init.zeros_(self.net.weight)
        self.net.bias.data = torch.tensor([1.5, -0.5])

    def loss(self, output, y):
        return 30 * cp.pinball_loss(output, y, (0.05, 0.95))


@pytest.mark.parametrize("options", [{"max_epochs": 3}, {"fast_dev_run": True}])
def test_a_model_is_not_refused_before_it_is_trained(options):
    model, rule = Swapped(), cp.SplitConformal(cp.CQR())
    with refused("swapped"):
        cp.ConformalModel(model, rule).fit([line_rows(200, 0)])
    callback = ConformalCallback(rule, log_validation=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*bands to a point")
        quiet_trainer(callback, **options).fit(model, datamodule=Data(line_rows))
    assert callback.rule.fitted


PROBS, CLASSES = (lambda z, y: (z.softmax(1), y))(*calibrated_logits(400, 20))
AS_LOGITS = {
    "rule": lambda p: cp.SplitConformal(cp.APS()).fit(p, CLASSES),
    "selective": lambda p: cp.SelectivePrediction(0.9).fit(p, CLASSES),
    "calibrator": lambda p: cp.PlattScaling().fit(p, CLASSES),
    "wrapper": lambda p: cp.CalibratedModel(nn.Identity(), cp.TemperatureScaling()).fit(
        [(p, CLASSES)]
    ),
    "refits": lambda p: cp.CVPlus(lambda x, y: lambda new: new, folds=2, score=cp.LAC()).fit(
        p, CLASSES
    ),
    "metric": lambda p: metrics.log_loss(p, CLASSES, from_logits=True),
    "shift": lambda p: cp.estimate_class_weights(p, CLASSES, p),
    "compare": lambda p: cp.report.compare(p, CLASSES, methods=[cp.LAC()], repeats=2),
}


@pytest.mark.parametrize("name", AS_LOGITS)
@pytest.mark.filterwarnings("ignore:alpha is the miss rate")
def test_a_softmax_in_place_of_logits_is_refused_and_similarities_are_not(name):
    for probs in (PROBS, PROBS.bfloat16().float(), PROBS.round(decimals=2)):
        with refused("to_logits"):
            AS_LOGITS[name](probs)
    AS_LOGITS[name](PROBS**0.1)


def test_single_scores_between_0_and_1_speak_only_where_their_scale_matters():
    logits, labels = calibrated_logits(500, 1)
    for part in (cp.PlattScaling(), cp.IsotonicCalibration(), cp.OperatingPoint(recall=0.8)):
        part.fit(logits.sigmoid(), labels)(logits.sigmoid())
    rule, batches = cp.SplitConformal(cp.LAC()), [(logits.sigmoid(), labels)]
    cp.ConformalModel(nn.Identity(), rule, calibrator=cp.PlattScaling()).fit(batches)
    for part in (cp.TemperatureScaling(), rule):
        with refused("to_logits"):
            part.fit(logits.sigmoid(), labels)


@pytest.mark.parametrize(("classes", "decimals"), [(10, 2), (100, 2), (1000, 3)])
def test_probabilities_rounded_as_in_a_csv_file_are_accepted(classes, decimals):
    logits, labels = calibrated_logits(5000, classes, 2.0)
    probs = logits.double().softmax(1).round(decimals=decimals)
    assert (probs.sum(1) - 1).abs().max() > 0.02
    for values in (probs, probs.float()):
        assert torch.equal(cp.to_logits(values).argmax(1), values.argmax(1))
        exact = metrics.brier_score(logits, labels, from_logits=True)
        assert abs(metrics.brier_score(values, labels) - exact) < 0.01
    with refused("multilabel=True"):
        cp.to_logits(logits.sigmoid().round(decimals=decimals))


def rare_positives(n):
    target = torch.rand(n) < 0.02
    return torch.randn(n) + 2 * target - 3, target


def own_miss(region, target):
    return (target & ~region).double()


@pytest.mark.parametrize("loss", [cp.false_negative_rate, cp.miscoverage_rate, own_miss])
def test_the_risk_of_a_rare_label_is_its_recall(loss):
    (logits, target), (new, truth) = rare_positives(10_000), rare_positives(100_000)
    rule = cp.RiskControl(cp.MultiLabel(), loss)
    if loss is own_miss:  # only its author knows whether rows without a label are meant to count
        with speaks("skip_empty=True"):
            rule.fit(logits, target)
        cp.RiskControl(cp.MultiLabel(), loss, skip_empty=False).fit(logits, target)
        rule = cp.RiskControl(cp.MultiLabel(), loss, skip_empty=True)
    wrapped = cp.ConformalModel(nn.Identity(), rule).fit(loader(logits, target, batch_size=999))
    assert_coverage(wrapped(new)["sets"][truth], int(target.sum()))
    with pytest.raises(ValueError, match="Only 0 of the 10000 calibration samples have a truth"):
        rule.fit(logits, target & False)


@pytest.mark.parametrize("make", [cp.SplitConformal, cp.AdaptiveConformal])
def test_other_rules_cover_a_rare_label_too(make):
    (logits, target), (new, truth) = rare_positives(10_000), rare_positives(100_000)
    assert_coverage(make(cp.MultiLabel()).fit(logits, target)(new)[truth], int(target.sum()))


ROWS = data.TensorDataset(*class_rows(100, 0))


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": data.WeightedRandomSampler(torch.rand(100), 100)},
        {"sampler": data.WeightedRandomSampler(torch.rand(100), 50, replacement=False)},
        {"sampler": data.RandomSampler(ROWS, replacement=True)},
        {"sampler": data.RandomSampler(ROWS, num_samples=150)},
        {"sampler": [*range(50), *range(50)]},
        {"sampler": data.SubsetRandomSampler(torch.arange(80) % 60)},
        {"batch_sampler": [list(range(60)), list(range(40, 100))]},
        {"dataset": data.Subset(ROWS, [*range(50), *range(20)])},
        {"batch_sampler": [np.arange(60), np.arange(40, 100)]},
        {"batch_sampler": [tuple(range(60)), tuple(range(40, 100))]},
        {"dataset": ROWS + data.Subset(ROWS, range(9)) + data.Subset(ROWS, range(9))},
    ],
)
def test_a_loader_that_repeats_rows_is_refused(options):
    rows = data.DataLoader(**{"dataset": ROWS, **options})
    with pytest.raises(ValueError, match="repeats samples"):
        cp.ConformalModel(nn.Linear(4, 3), cp.SplitConformal(cp.LAC())).fit(rows)
    with pytest.raises(ValueError, match="repeats samples"):
        cp.LastLayerModel(nn.Linear(4, 3)).fit(rows)
    with pytest.raises(ValueError, match="repeats samples"):
        quiet_trainer(lac(dataloader=rows)).fit(Classifier(), datamodule=Data())


@pytest.mark.parametrize(
    "make",
    [
        lambda: data.SubsetRandomSampler(range(20, 90)),
        lambda: data.RandomSampler(ROWS, num_samples=70),
        lambda: iter(range(70)),
    ],
)
def test_samplers_that_take_each_row_once_pass(make):
    wrapped = cp.ConformalModel(nn.Linear(4, 3), cp.SplitConformal(cp.LAC()))
    assert wrapped.fit(data.DataLoader(ROWS, 8, sampler=make())).rule.cells.counts[0] == 70


class Resumable(data.Sampler):
    def __init__(self):
        self.place, self.waiting = 0, list(range(100))

    def __iter__(self):
        while self.place < 70:
            self.place += 1
            yield self.waiting.pop()


def by_keys(keys):
    return data.Subset(dict(zip(keys, ROWS, strict=False)), keys)


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"dataset": ROWS, "sampler": Resumable()},
        lambda: {"dataset": by_keys([f"id{row}" for row in range(70)])},
        lambda: {"dataset": by_keys([divmod(row, 10) for row in range(70)])},
        lambda: {"dataset": data.Subset(ROWS, range(30)) + data.Subset(ROWS, range(30, 70))},
        lambda: {"dataset": data.Subset(ROWS, range(35)) + data.TensorDataset(*ROWS[:35])},
    ],
)
def test_unusual_loaders_are_neither_spent_nor_suspected(make):
    wrapped = cp.ConformalModel(nn.Linear(4, 3), cp.SplitConformal(cp.LAC()))
    assert wrapped.fit(data.DataLoader(**make(), batch_size=8)).rule.cells.counts[0] == 70


def test_rows_that_training_shares_through_a_concatenation_are_refused():
    held_out = data.DataLoader(data.Subset(ROWS, range(50, 100)), 8)
    training = data.DataLoader(data.Subset(ROWS, range(9)) + data.Subset(ROWS, range(9, 56)), 8)
    with pytest.raises(ValueError, match="also training samples"):
        quiet_trainer(lac(dataloader=held_out)).fit(Classifier(), training)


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


def test_a_score_whose_regions_do_not_follow_it_is_refused():
    class Halved(cp.LAC):
        def forward(self, output, target, u=None):
            return super().forward(output, target, u) / 2

    class Shrunk(cp.Residual):
        def forward(self, output, target, u=None):
            return super().forward(output, target, u) / 2

    for score, rows in ((Halved(), calibrated_logits(99)), (Shrunk(), (MEAN, Y))):
        for rule in (cp.SplitConformal(score), cp.RiskControl(score, cp.miscoverage_rate)):
            with pytest.raises(ValueError, match="To change a score, define"):
                rule.fit(*rows)
