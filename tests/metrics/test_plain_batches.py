"""The calibration error's fast path for plain batches gives what the general one gives."""

import math

import pytest
import torch

from torchcp_lite.metrics import ExpectedCalibrationError


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("classes", [2, 5, 40])
@pytest.mark.parametrize("bins", [1, 7, 10, 15, 20])
def test_ece_of_tensors_is_that_of_arrays_on_edges_and_ties(dtype, classes, bins):
    counts = torch.distributions.Multinomial(20, logits=3 * torch.randn(300, classes)).sample()
    probs, labels = counts.to(dtype) / 20, torch.randint(classes, (300,))
    probs[0], probs[0, 0] = 0, 1.0005
    for batch in (probs, probs.T.contiguous().T, probs[:1]):
        metric, truth = ExpectedCalibrationError(bins), labels[: len(batch)]
        expected = metric.statistics(batch.numpy(), truth.numpy())
        torch.testing.assert_close(metric.statistics(batch, truth), expected)


@pytest.mark.parametrize(
    ("value", "label", "message"),
    [
        (math.nan, 0, "NaN"),
        (-0.2, 0, r"outside \[0, 1\]"),
        (0.6, 0, "do not sum to 1"),
        (0.25, 4, "outside the classes"),
        (0.25, -1, "outside the classes"),
    ],
)
def test_ece_refuses_a_usual_batch_with_one_bad_row(value, label, message):
    probs, labels = torch.full((9, 4), 0.25), torch.zeros(9, dtype=torch.long)
    probs[5, 2], labels[5] = value, label
    with pytest.raises(ValueError, match=message):
        ExpectedCalibrationError().update(probs, labels)


def test_ece_leaves_the_callers_tensors_resizable():
    probs, labels = torch.full((9, 4), 0.25), torch.zeros(9, dtype=torch.long)
    ExpectedCalibrationError().update(probs, labels)
    assert (len(probs.resize_(50, 4)), len(labels.resize_(50))) == (50, 50)
