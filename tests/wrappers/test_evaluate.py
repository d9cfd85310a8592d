"""A wrapper's ``evaluate``."""

import copy

import pytest
import torch
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import weak_model_is_allowed
from tests.support.builders import lac_model, token_model
from tests.support.data import class_rows, loader
from tests.support.modules import Classifier, quiet_trainer
from tests.support.token_models import MODELS, batches, by_hand, sequences

pytestmark = weak_model_is_allowed

X, Y = class_rows(400, 0)


@pytest.mark.parametrize("conformal", [True, False])
def test_evaluate_gives_what_the_callback_logs(conformal):
    model, parts = Classifier(), {"calibrator": cp.TemperatureScaling()}
    parts |= {"rule": cp.SplitConformal(cp.APS()), "drift": cp.DriftMonitor()} if conformal else {}
    kind = cp.callbacks.ConformalCallback if conformal else cp.callbacks.CalibrationCallback
    callback, test = kind(**parts, dataloader=loader(X, Y), name="a"), loader(*class_rows(90, 1))
    (logged,) = quiet_trainer(callback).test(model, test, verbose=False)
    found = callback.wrap(model).evaluate(test)
    assert ("coverage" in found) == conformal
    assert found == pytest.approx({k[2:]: v for k, v in logged.items() if k[:2] == "a/"}, rel=1e-5)


@pytest.mark.parametrize("kind", MODELS)
def test_evaluate_leaves_padding_out_and_shifts_labels(kind):
    model, test = MODELS[kind](), sequences(kind, 30)
    wrapped = token_model(model).fit(batches(sequences(kind, 60)))
    sets, labels = zip(
        *((wrapped.postprocess(z[None])["sets"][0], y) for z, y in by_hand(kind, model, test)),
        strict=True,
    )
    missed = [1 - own[range(len(y)), y].float().mean() for own, y in zip(sets, labels, strict=True)]
    found = wrapped.evaluate(batches(test))
    assert found["risk"] == pytest.approx(float(sum(missed)) / 30, abs=1e-5)
    assert found["set_size"] == pytest.approx(float(torch.cat(sets).sum(dim=1).float().mean()))


def test_evaluate_measures_in_the_users_units_and_by_group():
    x, model = torch.randn(300, 3), nn.Linear(3, 1)
    y = model(x)[:, 0].detach() + 0.1 * torch.randn(300)
    wrapped = lac_model(model, cp.SplitConformal(cp.Residual()), inverse_transform=torch.exp)
    low, high = wrapped.fit([(x[:200], y[:200])])(x[200:])["intervals"].reshape(-1, 2).T
    hits = ((low <= y[200:].exp()) & (y[200:].exp() <= high)).float()
    found = wrapped.evaluate([{"inputs": x[200:], "target": y[200:], "groups": [0, 1] * 50}])
    assert found["interval_width"] == pytest.approx(float((high - low).mean()))
    assert found["worst_group_coverage"] == pytest.approx(float(hits.view(50, 2).mean(0).min()))


@pytest.mark.parametrize(
    "use",
    [
        lambda wrapped: wrapped.evaluate([(X, Y)]),
        lambda wrapped: wrapped.postprocess(X[:, :3]),
        lambda wrapped: wrapped.convert(copy.deepcopy, X),
    ],
)
def test_each_needs_a_fit_that_still_holds(use):
    with pytest.raises(cp.NotFittedError):
        use(wrapped := lac_model(nn.Linear(4, 3)))
    wrapped.fit([(X, Y)]).model.bias.data += 1
    with pytest.raises(cp.StaleCalibrationError, match=r"wrapped\.convert"):
        use(wrapped)


def test_evaluate_refuses_what_holds_no_batches():
    wrapped = lac_model(nn.Linear(4, 3)).fit([(X, Y)])
    with pytest.raises(ValueError, match="no samples"):
        wrapped.evaluate(iter([]))
    with pytest.raises(TypeError, match="DataLoader"):
        wrapped.evaluate((X, Y))
