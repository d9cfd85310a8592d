"""A fitted wrapper gives the same results after it was saved, copied or cast."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import torchcp_lite as cp
from tests.support.builders import conformal
from tests.support.data import class_rows
from tests.support.modules import Classifier
from tests.support.served import WRAPPERS, each_wrapper, fitted, request

pytestmark = pytest.mark.slow

X, Y = class_rows(300, 0)


@each_wrapper
def test_state_dict_safetensors_copies_and_pickles(name, tmp_path):
    wrapped, (x, extras) = fitted(name), request(name, 50, 1)
    save_file(wrapped.state_dict(), tmp_path / "model.safetensors")
    fresh = WRAPPERS[name][0]()
    fresh.load_state_dict(load_file(tmp_path / "model.safetensors"))
    for twin in (
        fresh,
        copy.deepcopy(wrapped),
        pickle.loads(pickle.dumps(wrapped)),
        wrapped.to("cpu"),
    ):
        assert_close(twin(x, **extras), wrapped(x, **extras), rtol=0, atol=0)


@each_wrapper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_casting_changes_the_model_and_not_the_fit(name, dtype):
    wrapped, (x, extras) = fitted(name), request(name, 50, 1)
    cast = copy.deepcopy(copy.deepcopy(wrapped).to(dtype))
    assert_close(cast.pipeline.state_dict(), wrapped.pipeline.state_dict(), rtol=0, atol=0)
    expected = wrapped(x, **extras)
    if dtype == torch.bfloat16 and isinstance(expected, dict) and "intervals" in expected:
        with pytest.raises(cp.StaleCalibrationError, match="Call fit again"):
            cast(x.to(dtype), **extras)
        return
    found = cast(x.to(dtype), **extras)
    if isinstance(expected, dict):
        found, expected = (list(answer.values())[-1].float() for answer in (found, expected))
    assert found.float().isclose(expected, atol=0.1, rtol=0.05).float().mean() > 0.9


def test_a_lightning_module_within_learns_of_a_conversion():
    class Casting(Classifier):
        def forward(self, x):
            return self.net(x.to(self.device, self.dtype))

    wrapped = conformal(Casting()).fit([(X, Y)])
    assert wrapped.double()(X)["logits"].dtype == torch.float64
    assert wrapped.to("meta").model.device == torch.device("meta")
