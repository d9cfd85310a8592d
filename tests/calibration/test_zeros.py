"""What calibrators make of masked classes and of probabilities of 0 and 1."""

import math

import pytest
import torch

import torchcp_lite as cp
from tests.support.assertions import assert_coverage, covered
from tests.support.data import calibrated_logits, masked_logits, seeded


@pytest.mark.parametrize("make", [cp.TemperatureScaling, cp.IsotonicCalibration])
def test_a_calibrator_lifts_masks_in_the_probabilities_and_not_into_the_sets(make):
    (logits, labels, _), (new, truth, impossible) = (masked_logits(1000, 5, seed=s) for s in (0, 1))
    rule = cp.SplitConformal(cp.SAPS(), 0.02)
    wrapped = cp.ConformalModel(torch.nn.Identity(), rule, calibrator=make())
    answer = wrapped.fit([(logits, labels)], progress=False)(new)
    assert (answer["probs"] > 0).all()
    assert not answer["sets"][impossible].any()
    assert_coverage(covered(answer["sets"], truth), rule.fit_metadata["rows"], 0.02)


@pytest.mark.parametrize("mask", [-1e4, -1e9])
@pytest.mark.parametrize("kind", [cp.TemperatureScaling, cp.VectorScaling, cp.PlattScaling])
def test_a_label_under_a_finite_mask_teaches_what_one_under_infinity_does(kind, mask):
    found = []
    for value in (mask, -math.inf):
        logits, labels, _ = masked_logits(2000, 5, value)
        labels[0] = 4
        found.append(kind().fit(logits, labels)(logits).softmax(1))
    torch.testing.assert_close(*found, atol=1e-3, rtol=0)


def test_full_sets_are_explained_behind_a_calibrator_too():
    logits, labels = calibrated_logits(1000, 5, 1.0)
    votes = cp.to_logits(torch.eye(5)[logits.argmax(1)])
    wrapped = cp.ConformalModel(
        torch.nn.Identity(), cp.SplitConformal(cp.LAC()), calibrator=cp.TemperatureScaling()
    )
    with pytest.warns(cp.CalibrationWarning, match="probability of 0"):
        wrapped.fit([(votes, labels)])
    assert wrapped(votes)["sets"].all()


def test_plain_isotonic_steps_stay_short_of_1_in_float32():
    logits = torch.linspace(-3, 3, 200)
    labels = (logits + torch.randn(200, generator=seeded(0)) > 0).long()
    assert cp.IsotonicCalibration(strict=False).fit(logits, labels)(logits).sigmoid().max() < 1


def test_smoothing_does_not_spoil_a_model_that_is_seldom_wrong():
    def draw(n, seed):
        generator = seeded(seed)
        top = torch.eye(10)[torch.randint(10, (n,), generator=generator)]
        logits = torch.randn(n, 10, generator=generator) + 9 * top
        return logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]

    new = draw(5000, 100)[0]
    truth, loss = new.softmax(1), torch.nn.functional.cross_entropy
    losses = [loss(cp.PlattScaling().fit(*draw(500, seed))(new), truth) for seed in range(20)]
    assert torch.stack(losses).median() < 1.05 * loss(new, truth)
