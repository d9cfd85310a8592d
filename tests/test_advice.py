"""Refusals and warnings about outputs and targets, and that their advice is right when followed."""

import math

import lightning as L
import pytest
import torch
from torch import nn
from torch.distributions import AffineTransform
from torch.nn.functional import pad

import torchcp_lite as cp
from torchcp_lite import metrics

from .data import assert_coverage, calibrated_logits, covered, loader, multilabel_logits, seeded
from .modules import quiet_trainer


def wrap(rule, **options):
    return cp.ConformalModel(nn.Identity(), rule, **options)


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
        wrap(cp.SplitConformal(cp.LAC())).fit(old)
    for calibrator in (cp.PlattScaling(), cp.Chain([cp.PlattScaling(), cp.TemperatureScaling()])):
        wrapped = wrap(cp.SplitConformal(cp.LAC()), calibrator=calibrator).fit(old)
        assert_coverage(covered(wrapped(similarity[2000:])["sets"], labels[2000:]), 1000)
    flagged = wrap(cp.OperatingPoint(recall=0.9)).fit(old)(similarity[2000:])["flagged"]
    assert 0.87 < flagged[labels[2000:] == 1].float().mean() < 0.96


def test_logits_that_lie_between_0_and_1_by_chance_are_not_refused():
    logits = 0.5 + 0.08 * torch.randn(1000, generator=seeded(0))
    with pytest.warns(cp.CalibrationWarning, match="look like probabilities"):
        assert cp.SplitConformal(cp.LAC()).fit(logits, torch.arange(1000) % 2).fitted


def anomaly_scores(n, seed):
    return 20 + 180 * torch.rand(n, generator=seeded(seed))


@pytest.mark.parametrize(
    "batches",
    [
        lambda scores: [scores],
        lambda scores: scores.split(300),
        lambda scores: loader(scores),
        lambda scores: [{"input": scores}],
        lambda scores: [(scores, torch.zeros(len(scores)))],
    ],
)
def test_a_false_alarm_rate_from_normal_samples_alone(batches):
    scores, new = anomaly_scores(2000, 0), anomaly_scores(20_000, 1)
    rule = cp.OperatingPoint(false_positive_rate=0.05).fit(scores)
    assert torch.equal(rule(new), new >= rule.threshold)
    assert float(rule.threshold) == pytest.approx(20 + 180 * 0.956, abs=4 * 180 * 0.005)
    wrapped = wrap(cp.OperatingPoint(false_positive_rate=0.05)).fit(batches(scores))
    assert wrapped.rule.threshold == rule.threshold
    measured = wrapped.evaluate(batches(new))
    assert measured["false_positive_rate"] == pytest.approx(float(rule(new).float().mean()))
    assert not {"accuracy", "ece", "brier", "log_loss"} & measured.keys()


def test_labels_under_an_unknown_key_are_not_taken_for_negatives():
    scores, wrapped = anomaly_scores(2000, 0), wrap(cp.OperatingPoint(false_positive_rate=0.05))
    batch = {"input": scores, "is_fraud": scores > 150}
    with pytest.raises(ValueError, match="batch_fn"):
        wrapped.fit([batch])
    wrapped.fit([batch], batch_fn=lambda batch: (batch["input"], batch["is_fraud"]))
    assert wrapped(scores)["flagged"][scores > 150].all()
    assert wrapped.fit([{"input": scores, "image_id": torch.arange(2000)}]).fitted


@pytest.mark.parametrize("scale", [0.0003, 0.04, 1])
def test_scores_keep_their_units_beside_labelled_anomalies(scale):
    scores = scale * anomaly_scores(2000, 0)
    rule = cp.OperatingPoint(false_positive_rate=0.05).fit(scores, scores > 190 * scale)
    assert torch.equal(rule(scores), scores >= rule.threshold)


def test_a_callback_takes_normal_samples_without_targets():
    class Scorer(L.LightningModule):
        def forward(self, x):
            return x

    scores, new = anomaly_scores(2000, 0), anomaly_scores(500, 1)
    rule = cp.OperatingPoint(false_positive_rate=0.05)
    callback = cp.callbacks.ConformalCallback(rule, dataloader=loader(scores))
    results = quiet_trainer(callback).predict(Scorer(), loader(new))
    threshold = cp.OperatingPoint(false_positive_rate=0.05).fit(scores).threshold
    assert callback.rule.threshold == threshold
    assert torch.equal(torch.cat([result["flagged"] for result in results]), new >= threshold)


def test_thresholds_of_logits_and_probabilities_stay_probabilities():
    logits, labels = calibrated_logits(2000, 1)
    rule = cp.OperatingPoint(false_positive_rate=0.05).fit(logits, labels)
    assert torch.equal(rule(logits), logits.double().sigmoid() >= rule.threshold)
    wrapped = wrap(cp.OperatingPoint(false_positive_rate=0.05), from_logits=False)
    flagged = wrapped.fit([logits.sigmoid()])(logits.sigmoid())["flagged"]
    assert torch.equal(flagged, logits.sigmoid() >= wrapped.rule.threshold)
    with pytest.raises(TypeError, match="false_positive_rate"):
        cp.OperatingPoint(recall=0.9).fit(logits)
    with pytest.raises(ValueError, match="no target"):
        wrap(cp.OperatingPoint(false_positive_rate=0.05), calibrator=cp.PlattScaling()).fit(
            loader(logits)
        )


@pytest.mark.parametrize(
    "make",
    [
        lambda alpha: cp.SplitConformal(cp.LAC(), alpha),
        lambda alpha: cp.RiskControl(cp.LAC(), cp.miscoverage_rate, alpha),
        lambda alpha: cp.ConformalDistribution(cp.Residual(), alpha),
        lambda alpha: cp.JackknifePlus(cp.Ridge(), alpha=alpha),
        cp.DetectionControl,
    ],
)
def test_an_alpha_that_looks_like_a_coverage(make):
    with pytest.warns(cp.CalibrationWarning, match=r"miss rate.*pass alpha=0\.05\.") as heard:
        make(0.95)
    assert len(heard) == 1
    assert make(0.05).alpha == 0.05
    assert cp.OperatingPoint(recall=0.1).recall == 0.1


def test_a_calibration_set_of_one_class():
    logits, labels = calibrated_logits(6000, 3)
    by_class = labels[:3000].argsort()[:500]
    with pytest.warns(cp.CalibrationWarning, match="label 0.*Shuffle"):
        cp.SplitConformal(cp.LAC()).fit(logits[by_class], labels[by_class])
    rule = cp.SplitConformal(cp.LAC()).fit(logits[:500], labels[:500])
    assert_coverage(covered(rule(logits[3000:]), labels[3000:]), 500)


def test_targets_in_other_units():
    output = torch.randn(4000, generator=seeded(0))
    target = output + 0.5 * torch.randn(4000, generator=seeded(1))
    own = 150 + 20 * target
    with pytest.warns(cp.CalibrationWarning, match="other units.*inverse_transform"):
        cp.SplitConformal(cp.Residual()).fit(output, own)
    with pytest.warns(cp.CalibrationWarning, match="other units"):
        wrap(cp.SplitConformal(cp.Residual())).fit([(output, own)])
    wrapped = wrap(cp.SplitConformal(cp.Residual()), inverse_transform=AffineTransform(150.0, 20.0))
    intervals = wrapped.fit([(output[:2000], target[:2000])])(output[2000:])["intervals"]
    assert_coverage(covered(intervals, own[2000:]), 2000)
    assert float(intervals.diff().mean()) == pytest.approx(2 * 1.645 * 10, rel=0.1)


@pytest.mark.parametrize("classes", [1, 5])
def test_shares_of_votes(classes):
    logits = calibrated_logits(6000, classes, 1.5)[0]
    shares = (logits.sigmoid() * 2).round() / 2 if classes == 1 else logits.softmax(1)
    advice = "torch.bernoulli" if classes == 1 else "torch.multinomial"
    with pytest.raises(ValueError, match=f"draw one label for each sample, as {advice}") as error:
        cp.SplitConformal(cp.LAC()).fit(logits, shares)
    assert "argmax" not in str(error.value)
    if classes == 1:
        drawn = torch.bernoulli(shares).long()
    else:
        drawn = torch.multinomial(shares.float(), 1)[:, 0]
    rule = cp.SplitConformal(cp.LAC()).fit(logits[:3000], drawn[:3000])
    assert_coverage(covered(rule(logits[3000:]), drawn[3000:]), 3000)


@pytest.mark.parametrize("calibrator", [None, cp.TemperatureScaling])
def test_a_class_that_the_model_lacks_counts_as_a_miss(calibrator):
    logits, labels = calibrated_logits(10_000, 5)
    labels[torch.rand(10_000, generator=seeded(1)) < 0.04] = 5
    wrapped = wrap(cp.SplitConformal(cp.LAC()), calibrator=calibrator and calibrator())
    with pytest.raises(ValueError, match=r"count as a miss.*pad\(logits, \(0, 1\)") as error:
        wrapped.fit([(logits, labels)])
    assert "drop" not in str(error.value).lower()
    wider = pad(logits, (0, 1), value=-math.inf)
    sets = wrapped.fit([(wider[:5000], labels[:5000])])(wider[5000:])["sets"]
    assert_coverage(covered(sets, labels[5000:]), 4000)
    assert not sets[:, 5].any()


def test_a_name_that_the_model_lacks_counts_as_a_miss():
    logits, labels = calibrated_logits(500, 2)
    names = [["cat", "dog"][label] for label in labels[:-10]] + ["fox"] * 10
    with pytest.raises(ValueError, match="count as a miss: add its name"):
        wrap(cp.SplitConformal(cp.LAC()), class_names=["cat", "dog"]).fit([(logits, names)])
    wrapped = wrap(
        cp.SplitConformal(cp.LAC()),
        class_names=["cat", "dog", "fox"],
        output_fn=lambda model, x: pad(model(x), (0, 1), value=-math.inf),
    )
    sets = wrapped.fit([(logits, names)])(logits)["sets"]
    assert covered(sets[:-10], labels[:-10]).sum() == 451


def test_saturated_sigmoids():
    logits, labels = calibrated_logits(4000, 5, 12.0)
    with pytest.raises(ValueError, match="ask the model for its logits"):
        cp.SplitConformal(cp.LAC()).fit(cp.to_logits(logits.sigmoid(), multilabel=True), labels)
    rule = cp.SplitConformal(cp.LAC()).fit(logits[:2000], labels[:2000])
    assert_coverage(covered(rule(logits[2000:]), labels[2000:]), 2000)


def test_a_whole_result_or_a_single_sample():
    logits, labels = calibrated_logits(300, 4)
    wrapped = wrap(cp.SplitConformal(cp.LAC())).fit([(logits, labels)])
    result = wrapped(logits)
    with pytest.raises(TypeError, match=r'pass result\["sets"\]'):
        metrics.coverage(result, labels)
    assert metrics.coverage(preds=result["sets"], target=labels) == pytest.approx(271 / 300)
    for single in (
        lambda: wrapped(logits[0]),
        lambda: wrapped.rule(logits[0]),
        lambda: cp.TemperatureScaling().fit(logits, labels)(logits[0]),
        lambda: cp.SplitConformal(cp.Residual()).fit(logits, logits + 1)(logits[0]),
        lambda: metrics.coverage(result["sets"][0], labels[0]),
    ):
        with pytest.raises(ValueError, match="add a batch axis"):
            single()
    assert torch.equal(wrapped(logits[0][None])["sets"], result["sets"][:1])


def test_coverage_leaves_out_samples_without_a_label_as_evaluate_does():
    logits, target = multilabel_logits(2000, 3)
    target[::2] = 0
    wrapped = wrap(cp.SplitConformal(cp.MultiLabel())).fit([(logits, target)])
    sets = wrapped(logits)["sets"]
    expected = float(covered(sets, target)[target.any(1)].float().mean())
    assert metrics.coverage(sets, target, multilabel=True) == pytest.approx(expected)
    assert wrapped.evaluate([(logits, target)])["coverage"] == pytest.approx(expected)
    assert metrics.coverage(torch.zeros_like(sets), target, multilabel=True) == 0


@pytest.mark.parametrize("length", [4, 16])
def test_the_sets_of_tokens_are_measured_as_evaluate_does(length):
    logits, labels = calibrated_logits(100 * length, 4)
    logits, labels = logits.reshape(100, length, 4), labels.reshape(100, length)
    labels[::2, -1] = -100
    rule = cp.RiskControl(cp.LAC(), cp.miscoverage_rate)
    wrapped = wrap(rule, class_axis=-1).fit([(logits, labels)])
    sets, measured = wrapped(logits)["sets"], wrapped.evaluate([(logits, labels)])
    with pytest.raises(ValueError, match="class_axis=-1"):
        metrics.set_size(sets)
    assert metrics.set_size(sets, class_axis=-1) == pytest.approx(sets.sum(-1).float().mean())
    options = {"class_axis": -1} if length == 4 else {}
    for name in ("set_size", "coverage", "empty_rate"):
        assert getattr(metrics, name)(sets, labels, **options) == pytest.approx(measured[name])
