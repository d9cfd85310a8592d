"""The metrics of sets and intervals read results and targets as ``evaluate`` does."""

import pytest
import torch

import torchcp_lite as cp
from tests.support.assertions import covered
from tests.support.builders import wrap_identity
from tests.support.data import calibrated_logits, multilabel_logits
from torchcp_lite import metrics


def test_a_whole_result_or_a_single_sample():
    logits, labels = calibrated_logits(300, 4)
    wrapped = wrap_identity(cp.SplitConformal(cp.LAC())).fit([(logits, labels)])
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
    wrapped = wrap_identity(cp.SplitConformal(cp.MultiLabel())).fit([(logits, target)])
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
    wrapped = wrap_identity(rule, class_axis=-1).fit([(logits, labels)])
    sets, measured = wrapped(logits)["sets"], wrapped.evaluate([(logits, labels)])
    with pytest.raises(ValueError, match="class_axis=-1"):
        metrics.set_size(sets)
    assert metrics.set_size(sets, class_axis=-1) == pytest.approx(sets.sum(-1).float().mean())
    options = {"class_axis": -1} if length == 4 else {}
    for name in ("set_size", "coverage", "empty_rate"):
        assert getattr(metrics, name)(sets, labels, **options) == pytest.approx(measured[name])
