"""A calibration never meets other weights or parts silently."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torchcp_lite as cp

from .data import covered, loader
from .modules import Classifier, Data, class_rows, classifier_net, quiet_trainer
from .test_callbacks import lac
from .test_wrappers import conformal

X, Y = class_rows(300, 0)


def step(wrapped, **options):
    wrapped.model.eval()(X).sum().backward()
    optimizer = torch.optim.SGD(wrapped.model.parameters(), 0.01, **options)
    optimizer.step()
    optimizer.zero_grad()


CHANGES = {
    "step": step,
    "fused step": lambda w: step(w, fused=True),
    "through .data": lambda w: w.model[0].weight.data.mul_(0.5),
    "batch norm": lambda w: w.model(X),
    "load": lambda w: w.model.load_state_dict(classifier_net().state_dict()),
    "assign": lambda w: w.model.load_state_dict(classifier_net().state_dict(), assign=True),
    "partial load": lambda w: w.load_state_dict({"model.0.bias": torch.ones(16)}, strict=False),
    "new layer": lambda w: w.model.__setitem__(0, nn.Linear(4, 16)),
    "new model": lambda w: setattr(w, "model", classifier_net()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_refused_also_in_copies(change):
    wrapped = conformal(classifier_net()).fit(loader(X, Y))
    wrapped.model.load_state_dict(wrapped.model.state_dict())  # the same values are no change
    wrapped(X)
    CHANGES[change](wrapped)
    copied, reloaded = copy.deepcopy(wrapped), conformal(classifier_net())
    reloaded.load_state_dict(wrapped.state_dict())
    for stale in (wrapped, copied.double().float(), reloaded):
        with pytest.raises(cp.StaleCalibrationError, match="Call fit again"):
            stale(X)
        assert covered(stale.fit(loader(X, Y))(X)["sets"], Y).sum() >= 271


def test_a_fit_loaded_without_its_weights_is_refused():
    state = conformal(classifier_net()).fit(loader(X, Y)).state_dict()
    other = conformal(classifier_net())
    other.load_state_dict(
        {k: v for k, v in state.items() if not k.startswith("model.")}, strict=False
    )
    with pytest.raises(cp.StaleCalibrationError):
        other(X)


def test_parts_serve_only_the_model_that_they_were_fitted_with():
    rule, net = cp.SplitConformal(cp.LAC()), classifier_net()
    first, second = cp.ConformalModel(net, rule), cp.ConformalModel(classifier_net(), rule)
    sets = first.fit(loader(X, Y))(X)["sets"]
    assert torch.equal(cp.ConformalModel(net, rule)(X)["sets"], sets)
    with pytest.raises(cp.StaleCalibrationError, match="not those"):
        second(X)
    second.fit(loader(X, Y))
    with pytest.raises(cp.StaleCalibrationError, match="objects of its own"):
        first(X)
    on_tensors = cp.SplitConformal(cp.LAC()).fit(net.eval()(X), Y)
    assert torch.equal(cp.ConformalModel(net, on_tensors)(X)["sets"], sets)


def test_a_wrapper_keeps_its_calibration_when_the_callback_moves_on():
    callback, wrappers, answers = lac(), [], []
    for model in (Classifier(), Classifier()):
        quiet_trainer(callback).fit(model, datamodule=Data())
        wrappers.append(callback.wrap(model))
        answers.append(wrappers[-1](X))
    torch.testing.assert_close([wrapped(X) for wrapped in wrappers], answers)
    assert wrappers[0].rule.threshold != wrappers[1].rule.threshold


def test_threads_share_a_model_that_was_left_in_train_mode():
    wrapped = conformal(classifier_net()).fit(loader(X, Y))
    expected = wrapped(X)["probs"]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: wrapped(X)["probs"], range(300)))
    torch.testing.assert_close(found, [expected] * 300)
    assert all(module.training for module in wrapped.model.modules())
