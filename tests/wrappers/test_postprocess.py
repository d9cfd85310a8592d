"""A wrapper's ``postprocess``, for outputs that were computed elsewhere."""

import pytest
import torch
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import weak_model_is_allowed
from tests.support.builders import lac_model, token_model
from tests.support.data import calibrated_logits, class_rows, noisy_line
from tests.support.token_models import batches, collate, sequences, tagger

pytestmark = weak_model_is_allowed

X, Y = class_rows(400, 0)


@pytest.mark.parametrize(
    "form", [lambda z: z, torch.Tensor.numpy, torch.Tensor.tolist, list, lambda z: [z.numpy()]]
)
def test_postprocess_gives_what_a_call_gives(form):
    model, groups = nn.Linear(4, 3).requires_grad_(False), Y % 2
    wrapped = lac_model(model, cp.SplitConformal(cp.APS()), calibrator=cp.VectorScaling())
    wrapped.fit([{"inputs": X, "target": Y, "groups": groups}])
    options = {"groups": groups, "alpha": 0.3, "u": torch.rand(400)}
    found, close = wrapped.postprocess(form(model(X)), **options), {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(found, wrapped(X, **options), check_dtype=False, **close)
    alone = cp.CalibratedModel(model, cp.PlattScaling()).fit([(X, Y)])
    torch.testing.assert_close(alone.postprocess(form(model(X))).float(), alone(X), **close)


def test_postprocess_takes_a_models_whole_output_and_refuses_what_it_cannot_serve():
    wrapped = token_model(model := tagger()).fit(batches(sequences("tagger", 40)))
    ids = collate(sequences("tagger", 3))["input_ids"]
    torch.testing.assert_close(wrapped.postprocess(model(ids)), wrapped(ids))
    with pytest.raises(ValueError, match="7 on the class axis"):
        wrapped.postprocess(torch.randn(3, 4, 7))
    x, *_, y = noisy_line(300)
    plain = lac_model(nn.Linear(3, 1), cp.SplitConformal(cp.Residual())).fit([(x, y)])
    with pytest.raises(cp.StaleCalibrationError, match="float16"):
        plain.postprocess(plain.model(x).half())
    head = lac_model(nn.Linear(3, 1), cp.SplitConformal(cp.CQR()), head=cp.QuantileHead()).fit(
        [(x, y)]
    )
    with pytest.raises(TypeError, match="features"):
        head.postprocess(head.model(x))


def test_a_runtimes_own_outputs_can_be_calibrated(tmp_path):
    logits, labels = calibrated_logits(300)
    coarse = (4 * logits).round().numpy() / 4
    lac_model(nn.Identity()).fit([(coarse, labels)]).save_calibration(tmp_path)
    served = cp.ConformalModel.load_calibration(tmp_path, nn.Identity())
    through = lac_model(nn.Identity(), output_fn=lambda _, z: [(4 * z).round().numpy() / 4])
    expected = cp.SplitConformal(cp.LAC()).fit(coarse, labels)(coarse)
    assert torch.equal(served.postprocess(coarse)["sets"], expected)
    assert torch.equal(through.fit([(logits, labels)])(logits)["sets"], expected)
