"""``Chain``, and the correction for undersampling that is often its first link."""

import math

import pytest
import torch

import torchcp_lite as cp
from tests.support.data import calibrated_logits


def test_a_link_of_a_chain_sees_the_zeros_and_not_their_floor():
    logits, labels = calibrated_logits(2000, 1)
    logits = logits.masked_fill(torch.arange(2000) < 40, -math.inf)
    chain = cp.Chain([cp.UndersamplingCorrection(0.5), cp.PlattScaling()]).fit(logits, labels)
    alone = cp.PlattScaling().fit(logits, labels)
    torch.testing.assert_close(chain(logits), alone(logits), atol=1e-3, rtol=1e-3)


def test_undersampling_correction_is_bayes_rule():
    correction = cp.UndersamplingCorrection(0.1)
    assert float(correction(cp.to_logits([0.5])).sigmoid()) == pytest.approx(1 / 11)
    assert float(correction(cp.to_logits([[0.5, 0.5]])).softmax(1)[0, 1]) == pytest.approx(1 / 11)
    true, kept = torch.tensor([[0.9, 0.07, 0.03]]), torch.tensor([0.05, 0.5, 1.0])
    restored = cp.UndersamplingCorrection(kept)((true * kept).log()).softmax(1)
    torch.testing.assert_close(restored, true)
    labels = cp.UndersamplingCorrection([0.1, 1.0], multilabel=True)(torch.zeros(1, 2)).sigmoid()
    assert labels[0].tolist() == pytest.approx([1 / 11, 0.5])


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
