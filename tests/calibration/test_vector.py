"""Vector scaling mends the biases of single classes."""

import torch
from torch.nn.functional import cross_entropy

import torchcp_lite as cp
from tests.support.data import calibrated_logits


def test_vector_scaling_mends_class_biases_that_temperature_cannot():
    true, labels = calibrated_logits(24000, 5, 2.0)
    logits = 2 * (true + torch.tensor([1.0, -1, 0, 0.5, 0]))
    vector, temperature = (
        cross_entropy(make().fit(logits[:4000], labels[:4000])(logits[4000:]), labels[4000:])
        for make in (cp.VectorScaling, cp.TemperatureScaling)
    )
    assert vector < cross_entropy(true[4000:], labels[4000:]) + 0.005 < temperature - 0.05


def test_vector_scaling_holds_with_a_thousand_classes_and_two_rows_of_each():
    true, labels = calibrated_logits(5000, 1000)
    fitted = cp.VectorScaling().fit(2 * true[:2000], labels[:2000])
    assert cross_entropy(fitted(2 * true[2000:]), labels[2000:]) < 1.005 * cross_entropy(
        true[2000:], labels[2000:]
    )
