"""``fit(inputs, targets)`` and data sets give what a loader gives."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torchcp_lite as cp
from tests.support.assertions import refused
from tests.support.data import class_rows
from tests.support.served import WRAPPERS, each_wrapper, request

X, Y = class_rows(600, 0)
NAMES = ["a", "b", "c"]


def wrap(model, **options):
    rule = cp.SplitConformal(cp.APS())
    return cp.ConformalModel(model, rule, calibrator=cp.TemperatureScaling(), **options)


def assert_same(wrapped, other, x=X):
    assert_close(wrapped.rule.threshold, other.rule.threshold, rtol=1e-4, atol=1e-5)
    assert_close(wrapped(x)["probs"], other(X)["probs"], rtol=1e-4, atol=1e-5)


@each_wrapper
@pytest.mark.filterwarnings("ignore::torchcp_lite.CalibrationWarning")
def test_every_wrapper_fits_and_measures_as_on_a_loader(name):
    make, target, _ = WRAPPERS[name]
    x, extras = request(name, 200, 0)
    extras.pop("u", None)
    y = target(x, class_rows(200, 0)[1])
    columns = {"inputs": x, "target": y, **extras}
    batches = [
        {key: value[i : i + 64] for key, value in columns.items()} for i in range(0, 200, 64)
    ]
    torch.manual_seed(0)
    expected = make().fit(batches)
    torch.manual_seed(0)
    found = make().fit(x, y, batch_size=64, **extras)
    assert_close(found.state_dict(), expected.state_dict(), equal_nan=True)
    measured = found.evaluate(x, y, batch_size=64, **extras)
    assert measured == pytest.approx(expected.evaluate(batches), nan_ok=True)


SHUFFLED_INDEX = np.random.default_rng(0).permutation(600)
FORMS = {
    "float32 arrays": (X.numpy(), Y.numpy()),
    "float64 arrays": (X.double().numpy(), Y.tolist()),
    "pandas": (pd.DataFrame(X.double(), index=SHUFFLED_INDEX), pd.Series(Y, index=SHUFFLED_INDEX)),
    "categories": (pd.DataFrame(X), pd.Series([NAMES[y] for y in Y], dtype="category")),
    "nullable": (pd.DataFrame(X.double()).convert_dtypes(), pd.Series(Y, dtype="Int64")),
    "a tuple of names": (X, tuple(NAMES[y] for y in Y)),
}


@pytest.mark.parametrize("form", FORMS)
def test_arrays_and_pandas_objects_serve_in_fit_and_in_calls(form, tmp_path):
    x, y = FORMS[form]
    model = nn.Linear(4, 3)
    expected = wrap(model).fit([(X, Y)])
    found = wrap(model, class_names=NAMES).fit(x, y)
    found.save_calibration(tmp_path)
    assert_same(cp.ConformalModel.load_calibration(tmp_path, model), expected, x)
    assert found.evaluate(x, y) == pytest.approx(expected.evaluate([(X, Y)]), abs=2e-3)


def test_a_data_set_is_batched():
    model, sizes = nn.Linear(4, 3), []
    expected = wrap(model).fit([(X, Y)])
    model.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    found = wrap(model).fit(TensorDataset(X, Y), batch_size=250)
    assert sizes == [250, 250, 100]
    assert_same(found, expected)
    assert found.evaluate(TensorDataset(X, Y)) == pytest.approx(found.evaluate(X, Y))


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, first, second, scale=1.0):
        return scale * self.layer(first.sub_(second))


@pytest.mark.parametrize(
    "inputs", [(X, X.flip(1), 2.0), {"scale": 2.0, "second": X.flip(1), "first": X}], ids=type
)
def test_a_tuple_is_several_arguments_and_a_mapping_is_keywords_and_none_is_changed(inputs):
    model, before = Several(), X.clone()
    found = wrap(model).fit(inputs, Y)
    assert torch.equal(X, before)
    expected = wrap(None).fit(model(X.clone(), X.flip(1), 2.0).detach(), Y)
    assert_close(found.rule.threshold, expected.rule.threshold, rtol=1e-4, atol=1e-5)


def test_inputs_that_are_not_all_by_sample_are_passed_whole():
    class Graph(nn.Module):
        def forward(self, x, edges):
            return x[:, :3].index_add(0, edges[0], x[edges[1], :3])

    inputs = (X, torch.arange(1000).reshape(2, 500) % 600)
    expected = wrap(None).fit(Graph()(*inputs), Y)
    assert wrap(Graph()).fit(inputs, Y).rule.threshold == expected.rule.threshold


@pytest.mark.parametrize("model", [nn.Identity(), None, torch.as_tensor])
def test_a_bare_array_is_inputs_for_a_rule_that_needs_no_targets(model):
    scores = X[:, 0].numpy()
    wrapped = cp.ConformalModel(model, cp.OperatingPoint(false_positive_rate=0.1)).fit(scores)
    expected = cp.OperatingPoint(false_positive_rate=0.1).fit(scores, torch.zeros(600))
    assert wrapped.rule.threshold == expected.threshold


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X,), {}, r"without targets.*fit\(x, y\)"),
        (((X, Y),), {}, r"fit\(x, y\)"),
        ((X, Y[:-1]), {}, "600 inputs and 599 targets"),
        (([X, X], Y), {}, "go in a tuple"),
        ((X, {"y": Y}), {}, "an entry for each sample"),
        ((X, 1), {}, "an entry for each sample"),
        ((X, Y), {"groups": Y[:5]}, r"expected \(600,\)"),
        ((X, Y), {"weights": torch.ones(601)}, r"expected \(600,\)"),
        ((X, Y), {"batch_size": 0}, "batch_size"),
        ((X, Y), {"batch_fn": tuple}, "leave it out"),
        (([(X, Y)],), {"groups": Y}, "not with a loader"),
        ((TensorDataset(X, Y),), {"weights": Y}, "not with a loader"),
        ((DataLoader(TensorDataset(X, Y)), Y), {}, "and also targets"),
        ((X[:0], Y[:0]), {}, "no samples"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wrap(nn.Linear(4, 3)).fit(*arguments, **options)


def test_an_error_names_the_sample_by_its_place_in_the_inputs():
    with refused("sample 400"):
        wrap(nn.Linear(4, 3)).fit(X, Y.index_fill(0, torch.tensor(400), 7))
