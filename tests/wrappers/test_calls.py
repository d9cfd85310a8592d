"""Calls of a wrapper as users first try them."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset
from transformers import BatchEncoding

import torchcp_lite as cp
from tests.support.assertions import weak_model_is_allowed
from tests.support.builders import conformal, lac_model, token_model
from tests.support.data import class_rows
from tests.support.modules import classifier_net, convolutions
from tests.support.token_models import batches, collate, sequences, tagger

pytestmark = weak_model_is_allowed

X, Y = class_rows(400, 0)
IMAGES = torch.linspace(-1, 1, 400 * 36).reshape(400, 1, 6, 6).mul(1e3).sin()


def test_a_tokenizers_output_is_spread_and_a_dict_for_the_model_is_not():
    wrapped = token_model(tagger()).fit(batches(sequences("tagger", 40)))
    text = BatchEncoding(collate(sequences("tagger", 3)))
    torch.testing.assert_close(wrapped(text), wrapped(**text))
    torch.testing.assert_close(wrapped.convert(copy.deepcopy, text)(text), wrapped(**text))
    whole = lac_model(nn.Linear(4, 3), output_fn=lambda model, x: model(x["x"])).fit(
        [({"x": X}, Y)]
    )
    torch.testing.assert_close(whole({"x": X})["logits"], whole.model(X))


class Samples(IterableDataset):
    def __init__(self, form):
        self.form = form

    def __iter__(self):
        return map(self.form, IMAGES, Y)


@pytest.mark.parametrize(
    "form", [lambda x, y: (x, y), lambda x, y: {"input": x.tolist(), "label": [int(y)]}]
)
def test_single_samples_are_told_from_batches(form):
    with pytest.raises(TypeError, match=r"one sample.*DataLoader"):
        lac_model(convolutions()).fit(Samples(form))


def test_results_require_grad_only_if_an_input_does():
    model = nn.Linear(4, 3)
    labels = torch.distributions.Categorical(logits=3 * model(X)).sample()
    wrapped = lac_model(model, calibrator=cp.TemperatureScaling()).fit([(X, labels)])
    for call in (wrapped, torch.compile(wrapped, backend="eager", fullgraph=True)):
        assert call(X)["probs"].numpy().shape == (400, 3)
        (slope,) = torch.autograd.grad(call(x := X.clone().requires_grad_())["logits"].sum(), x)
        expected = wrapped.model.weight.sum(dim=0) / wrapped.calibrator.temperature
        torch.testing.assert_close(slope[0], expected.float())
    assert torch.is_grad_enabled()


def test_numpy_inputs_are_taken_at_prediction_too():
    wrapped = conformal(classifier_net()).fit([(X.numpy(), Y.numpy())])
    torch.testing.assert_close(wrapped(X.numpy()), wrapped(X))


def test_an_output_fn_without_arguments_is_refused_with_the_form_to_use():
    wrapped = lac_model(nn.Linear(4, 3), output_fn=lambda: None)
    with pytest.raises(TypeError, match=r"output_fn\(model, \*inputs\)"):
        wrapped.fit([(torch.zeros(20, 4), torch.arange(20) % 3)])
