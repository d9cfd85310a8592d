"""Probabilities that are given as logits are reported, and real logits never are."""

import pytest
import torch
from scipy.signal import lfilter
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import assert_coverage, covered, refused, speaks
from tests.support.builders import wrap_identity
from tests.support.data import calibrated_logits, seeded
from torchcp_lite import metrics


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


@pytest.mark.parametrize("shape", [(2000,), (2000, 1), (400, 5), (20, 1, 10, 10)])
@pytest.mark.parametrize("shift", [0, -5])
def test_a_sigmoids_outputs_are_refused_and_can_be_converted(shape, shift):
    logits = 2 * torch.randn(shape, generator=seeded(0)) + shift
    target = torch.bernoulli(logits.sigmoid(), generator=seeded(1))
    multilabel = len(shape) > 2 or shape[-1] == 5

    def calibrated(**options):
        calibrator = cp.TemperatureScaling(multilabel=multilabel)
        return cp.CalibratedModel(nn.Sigmoid(), calibrator, **options).fit([(logits, target)])

    with pytest.raises(ValueError, match=r"from_logits=False.*fill the range"):
        calibrated()
    with pytest.raises(ValueError, match="to_logits"):
        cp.TemperatureScaling(multilabel=multilabel).fit(logits.sigmoid(), target)
    expected = cp.TemperatureScaling(multilabel=multilabel).fit(logits, target)(logits)
    torch.testing.assert_close(calibrated(from_logits=False)(logits), expected, atol=1e-2, rtol=0)


def test_similarities_work_behind_platt_scaling():
    similarity = torch.rand(6000, generator=seeded(0))
    labels = torch.bernoulli((8 * similarity - 4).sigmoid(), generator=seeded(1)).long()
    old = [(similarity[:2000], labels[:2000])]
    with pytest.raises(ValueError, match=r"PlattScaling\(\) first"):
        wrap_identity(cp.SplitConformal(cp.LAC())).fit(old)
    for calibrator in (cp.PlattScaling(), cp.Chain([cp.PlattScaling(), cp.TemperatureScaling()])):
        wrapped = wrap_identity(cp.SplitConformal(cp.LAC()), calibrator=calibrator).fit(old)
        assert_coverage(covered(wrapped(similarity[2000:])["sets"], labels[2000:]), 1000)
    flagged = wrap_identity(cp.OperatingPoint(recall=0.9)).fit(old)(similarity[2000:])["flagged"]
    assert 0.87 < flagged[labels[2000:] == 1].float().mean() < 0.96


def test_logits_that_lie_between_0_and_1_by_chance_are_not_refused():
    logits = 0.5 + 0.08 * torch.randn(1000, generator=seeded(0))
    with pytest.warns(cp.CalibrationWarning, match="look like probabilities"):
        assert cp.SplitConformal(cp.LAC()).fit(logits, torch.arange(1000) % 2).fitted


def test_saturated_sigmoids():
    logits, labels = calibrated_logits(4000, 5, 12.0)
    with pytest.raises(ValueError, match="ask the model for its logits"):
        cp.SplitConformal(cp.LAC()).fit(cp.to_logits(logits.sigmoid(), multilabel=True), labels)
    rule = cp.SplitConformal(cp.LAC()).fit(logits[:2000], labels[:2000])
    assert_coverage(covered(rule(logits[2000:]), labels[2000:]), 2000)


@pytest.mark.parametrize("rounded", [torch.Tensor.half, lambda p: p.round(decimals=2)])
def test_rounded_probabilities_of_many_classes_are_refused_as_logits(rounded):
    logits, labels = calibrated_logits(200, 100, 1.0)
    with pytest.raises(ValueError, match="look like probabilities"):
        cp.TemperatureScaling().fit(rounded(logits.softmax(1)), labels)
