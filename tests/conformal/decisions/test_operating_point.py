"""Operating points: exact limits on recall and false alarms, also without labels."""

import lightning as L
import pytest
import torch
from scipy import stats

import torchcp_lite as cp
from tests.support.assertions import assert_rate_within
from tests.support.builders import wrap_identity
from tests.support.data import calibrated_logits, loader, multilabel_logits, seeded
from tests.support.modules import quiet_trainer

GOALS = {"precision": 0.8, "recall": 0.9, "false_positive_rate": 0.1}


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
    wrapped = wrap_identity(cp.OperatingPoint(false_positive_rate=0.05)).fit(batches(scores))
    assert wrapped.rule.threshold == rule.threshold
    measured = wrapped.evaluate(batches(new))
    assert measured["false_positive_rate"] == pytest.approx(float(rule(new).float().mean()))
    assert not {"accuracy", "ece", "brier", "log_loss"} & measured.keys()


def test_labels_under_an_unknown_key_are_not_taken_for_negatives():
    scores, wrapped = (
        anomaly_scores(2000, 0),
        wrap_identity(cp.OperatingPoint(false_positive_rate=0.05)),
    )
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
    wrapped = wrap_identity(cp.OperatingPoint(false_positive_rate=0.05), from_logits=False)
    flagged = wrapped.fit([logits.sigmoid()])(logits.sigmoid())["flagged"]
    assert torch.equal(flagged, logits.sigmoid() >= wrapped.rule.threshold)
    with pytest.raises(TypeError, match="false_positive_rate"):
        cp.OperatingPoint(recall=0.9).fit(logits)
    with pytest.raises(ValueError, match="no target"):
        wrap_identity(
            cp.OperatingPoint(false_positive_rate=0.05), calibrator=cp.PlattScaling()
        ).fit(loader(logits))


@pytest.mark.slow
@pytest.mark.parametrize("goal", ["recall", "false_positive_rate"])
def test_recall_and_false_positives_are_the_exact_tolerance_limit(goal):
    positive = torch.arange(300) < 100
    rows = 100 if goal == "recall" else 200
    misses = max(k for k in range(rows) if stats.binom.cdf(k, rows, 0.1) <= 0.1)
    broken = []
    for scores in torch.randn(500, 300):
        rule = cp.OperatingPoint(**{goal: GOALS[goal]}).fit(scores, positive)
        above = stats.norm.sf(rule.log_odds.item())
        broken.append(above < 0.9 if goal == "recall" else above > 0.1)
    wrong = (rule(scores) != positive)[positive if goal == "recall" else ~positive]
    assert misses - 1 <= wrong.sum() <= misses  # the room for ties may take in one more
    exact = stats.binom.cdf(misses, rows, 0.1)
    assert_rate_within(broken, 0.98 * exact, exact)


def test_labels_have_thresholds_of_their_own_and_share_delta():
    logits, target = multilabel_logits(2000, 3)
    together = cp.OperatingPoint(recall=0.8, delta=0.3).fit(logits, target)(logits)
    for label in range(3):
        alone = cp.OperatingPoint(recall=0.8, delta=0.1).fit(logits[:, label], target[:, label])
        assert (alone(logits[:, label]) != together[:, label]).sum() <= 2  # the room differs
