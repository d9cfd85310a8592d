"""Platt scaling, against scikit-learn."""

import pytest
import torch

import torchcp_lite as cp
from tests.support.assertions import SIGMAS
from tests.support.data import calibrated_logits, multilabel_logits
from tests.support.peers import sklearn_probs


@pytest.mark.parametrize("make", [cp.PlattScaling, cp.IsotonicCalibration])
def test_classes_with_few_positives_share_a_map_unless_they_are_clearly_biased(make):
    true, labels = calibrated_logits(20_300, 10, 1.0)
    alike = torch.zeros(1, 10)
    shared = make().fit(2 * true[:300], labels[:300])(alike).softmax(1)
    torch.testing.assert_close(shared, alike + 0.1)
    biased = true + 4 * torch.eye(10)[0]
    fitted = make().fit(biased[:300], labels[:300])
    assert fitted(biased[300:]).softmax(1)[:, 0].mean() == pytest.approx(0.1, abs=0.07)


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
