"""What a calibration belongs to: all of the model's state, and every part."""

import copy
import pickle
import pickletools
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torchmetrics import MeanMetric

import torchcp_lite as cp
from torchcp_lite._model import checksums
from torchcp_lite.callbacks import ConformalCallback

from .data import assert_coverage, calibrated_logits, covered, loader, multilabel_logits
from .modules import Classifier, Data, class_rows, classifier_net, quiet_trainer
from .served import WRAPPERS, fitted, request
from .test_callbacks import lac
from .test_wrappers import conformal

X, Y = class_rows(300, 0)
Z, LABELS = calibrated_logits(300, 3)


def assert_stale(wrapped, fresh, *inputs, match="fit again"):
    """Also after each way of copying it."""
    fresh.load_state_dict(wrapped.state_dict())
    for twin in (wrapped, copy.deepcopy(wrapped), fresh):
        assert twin.stale
        with pytest.raises(cp.StaleCalibrationError, match=match):
            twin(*inputs)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, batch_first=True)

    def forward(self, x):
        return self.lstm(x[:, None])[0][:, 0]


@pytest.mark.parametrize("make", [lambda: nn.Sequential(nn.Linear(4, 3)), Recurrent])
def test_quantised_weights_count(make):
    def quantised():
        return torch.ao.quantization.quantize_dynamic(make())

    wrapped, same = conformal(quantised()).fit([(X, Y)]), conformal(quantised())
    same.load_state_dict(wrapped.state_dict())
    assert torch.equal(same(X)["sets"], wrapped(X)["sets"])
    wrapped.model.load_state_dict(quantised().state_dict())
    assert_stale(wrapped, conformal(quantised()), X)


class Shifted(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.options = {"shift": 0.0}

    def forward(self, x):
        return super().forward(x + self.options["shift"])

    def get_extra_state(self):
        return self.options

    def set_extra_state(self, state):
        self.options = dict(state)


def test_extra_state_counts_and_a_metrics_sums_do_not():
    model = Shifted()
    model.seen = MeanMetric()
    model.seen.persistent(True)
    wrapped = conformal(model).fit([(X, Y)])
    model.seen.update(3.0)
    assert not copy.deepcopy(wrapped).stale
    del model.seen
    assert not wrapped.stale
    model.options["shift"] = 1.0
    assert_stale(wrapped, conformal(Shifted()), X)


def test_the_active_adapter_counts():
    import peft

    def config():
        return peft.LoraConfig(target_modules=["0"], r=2, init_lora_weights=False)

    model = peft.get_peft_model(classifier_net(), config())
    model.add_adapter("other", config())
    wrapped = conformal(model).fit([(X, Y)])
    sets = wrapped(X)["sets"]
    with model.disable_adapter(), pytest.raises(cp.StaleCalibrationError, match="PEFT"):
        wrapped(X)
    model.set_adapter("other")
    assert_stale(wrapped, conformal(copy.deepcopy(model)), X, match="PEFT")
    model.set_adapter("default")
    assert torch.equal(wrapped(X)["sets"], sets)
    model.base_model.model[0].scale_layer(2.0)
    assert wrapped.stale


#: Each shows in one sign alone.
SIGNS = {
    "a counted write": lambda net: net[0].bias.detach().add_(1),
    "another address": lambda net: setattr(net[0].bias, "data", torch.ones(16)),
    "another tensor": lambda net: setattr(net[0], "bias", nn.Parameter(torch.ones(16))),
    "another module": lambda net: net.append(nn.Linear(3, 3)),
    "a first buffer": lambda net: net[2].register_buffer("scale", torch.ones(1)),
}


@pytest.mark.parametrize("sign", SIGNS)
def test_each_sign_of_a_change_is_enough(sign, monkeypatch):
    monkeypatch.setattr(checksums, "_blocks", lambda *_: [])
    wrapped = conformal(classifier_net().eval()).fit([(X, Y)])
    assert not wrapped.stale
    SIGNS[sign](wrapped.model)
    assert wrapped.stale


def test_a_model_that_is_put_back_is_known_again():
    model, callback = Classifier().eval(), lac(dataloader=loader(X, Y))
    trainer = quiet_trainer(callback)
    trainer.predict(model, loader(X))
    wrapped, bias, threshold = callback.wrap(model), model.net[4].bias, callback.rule.threshold
    before = bias.detach().clone()
    bias.detach().add_(1)
    assert wrapped.stale
    bias.data.copy_(before)  # a write that torch does not count
    assert not wrapped.stale
    callback.wrap(model)
    bias.data[0] += 1
    trainer.predict(model, loader(X))
    assert callback.rule.threshold != threshold


def test_an_unchanged_model_is_neither_hashed_nor_walked(monkeypatch):
    wrapped = conformal(classifier_net()).fit([(X, Y)])
    answer = wrapped(X)
    for name in ("named_modules", "state_dict"):
        monkeypatch.setattr(nn.Module, name, None)
    torch.testing.assert_close(wrapped(X), answer)


def test_check_weights_false_does_not_look_but_keeps_to_eval_mode():
    wrapped = conformal(classifier_net(), check_weights=False).fit([(X, Y)])
    wrapped.model[0].bias.detach().add_(1)
    wrapped.model.append(nn.Dropout())
    assert torch.equal(wrapped(X)["logits"], wrapped(X)["logits"])
    assert wrapped.stale
    other = conformal(copy.deepcopy(wrapped.model), check_weights=False)
    other.load_state_dict(wrapped.state_dict())  # loading always looks
    with pytest.raises(cp.StaleCalibrationError):
        other(X)


def chained():
    chain = cp.Chain([cp.UndersamplingCorrection([0.5, 1, 1]), cp.TemperatureScaling()])
    rule = cp.SplitConformal(cp.RAPS("auto"), class_weights=[1, 2, 1])
    return cp.ConformalModel(nn.Identity(), rule, calibrator=chain)


CHANGES = {
    "a link's fit": lambda w: w.calibrator.calibrators[1].fit(9 * Z, LABELS),
    "a link": lambda w: w.calibrator.calibrators.__setitem__(
        1, cp.TemperatureScaling().fit(9 * Z, LABELS)
    ),
    "the rule's fit": lambda w: w.rule.fit(9 * Z, LABELS),
    "the score's fit": lambda w: w.rule.score.tune(9 * Z, LABELS, 0.5, torch.rand(300)),
    "a load into the pipeline": lambda w: w.pipeline.load_state_dict(
        chained().fit([(9 * Z, LABELS)]).pipeline.state_dict()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_nested_fit_counts(change):
    wrapped = chained().fit([(Z, LABELS)])
    CHANGES[change](wrapped)
    assert_stale(wrapped, chained(), Z)
    assert not wrapped.fit([(Z, LABELS)]).stale


def test_nested_settings_count_on_tensors_too():
    rule = cp.SplitConformal(cp.SAPS()).fit(Z, LABELS)
    rule.score.weight = 0.1 + 0.1  # the same value is no change
    sets = rule(Z, u=0.5)
    rule.score.weight = 2.0
    loaded = cp.SplitConformal(cp.SAPS(2.0))
    loaded.load_state_dict(rule.state_dict())
    for twin in (rule, loaded, pickle.loads(pickle.dumps(rule))):
        with pytest.raises(cp.StaleCalibrationError, match=r"SAPS\.weight was changed"):
            twin(Z)
    assert not torch.equal(rule.fit(Z, LABELS)(Z, u=0.5), sets)

    chain = chained().calibrator.fit(Z, LABELS)
    chain.calibrators[0].keep_rate[0] = 0.1
    with pytest.raises(cp.StaleCalibrationError, match="keep_rate"):
        chain(Z)
    wrapped = conformal(nn.Identity()).fit([(Z, LABELS)])
    wrapped.output_fn = lambda model, z: 2 * z
    assert wrapped.stale


def test_a_threshold_holds_only_behind_the_parts_that_it_was_fitted_behind():
    net = nn.Identity()
    wrapped = conformal(net, calibrator=cp.TemperatureScaling()).fit([(3 * Z, LABELS)])
    again = cp.ConformalModel(net, wrapped.rule, calibrator=wrapped.calibrator)
    torch.testing.assert_close(again(Z), wrapped(Z))
    for calibrator in (None, cp.TemperatureScaling().fit(Z, LABELS)):
        with pytest.raises(cp.StaleCalibrationError, match="other components"):
            cp.ConformalModel(net, wrapped.rule, calibrator=calibrator)(Z)


@pytest.mark.parametrize("name", ["u", "alpha"])
@pytest.mark.parametrize("by_name", [True, False])
def test_an_argument_that_the_model_took_at_fit_reaches_it_again(name, by_name):
    class Controlled(L.LightningModule):
        def test_step(self, batch, index):
            pass

    class WithU(Controlled):
        def forward(self, x, u=None):
            return x if u is None else x + u

    class WithAlpha(Controlled):
        def forward(self, x, alpha=None):
            return x if alpha is None else x + alpha

    model, extra = {"u": WithU, "alpha": WithAlpha}[name](), torch.randn(300, 3)
    batch = {"x": Z - extra, name: extra, "y": LABELS} if by_name else ((Z - extra, extra), LABELS)
    wrapped = conformal(model).fit([batch])
    torch.testing.assert_close(wrapped(Z - extra, **{name: extra})["logits"], Z)
    torch.testing.assert_close(wrapped(Z - extra, extra, **{name: 0.5})["logits"], Z)
    rows = torch.utils.data.DataLoader([batch], batch_size=None)
    (answer,) = quiet_trainer(lac(dataloader=rows)).predict(model, rows)
    torch.testing.assert_close(answer["logits"], Z)


def test_building_a_wrapper_spoils_no_part_that_is_in_use():
    (logit, bit), (logits, target) = calibrated_logits(300, 1), multilabel_logits(300)
    binary, shared = cp.PlattScaling().fit(logit, bit), cp.UndersamplingCorrection(0.5)
    before = binary(logit), shared(logit)
    first = conformal(nn.Identity(), calibrator=shared).fit([(logit, bit)])
    second = conformal(nn.Identity(), calibrator=shared).fit([(2 * logit, bit)])
    chain = cp.Chain([shared, binary], multilabel=True)
    for calibrator in (binary, shared, chain):
        labels = conformal(nn.Identity(), cp.MultiLabel(), calibrator=calibrator)
        assert labels.fit([(logits, target)])(logits)["sets"].shape == logits.shape
    assert [first.stale, second.stale] == [False, False]
    torch.testing.assert_close((binary(logit), shared(logit)), before)


def test_one_score_serves_many_rules():
    score = cp.LAC()
    first = conformal(nn.Identity(), score).fit([(Z, LABELS)])
    conformal(nn.Identity(), score).fit([(2 * Z, LABELS)])
    assert not first.stale


@pytest.mark.parametrize("hook", ["on_test_start", "on_test_epoch_start", "on_predict_start"])
def test_weights_that_a_later_callback_swaps_in_are_calibrated(hook):
    model, averaged, rows = Classifier(), Classifier().state_dict(), class_rows(2000, 7)
    swap = type("Swap", (L.Callback,), {hook: lambda s, t, m: m.load_state_dict(averaged)})()
    trainer = quiet_trainer(lac(dataloader=loader(*class_rows(999, 8))), swap, max_epochs=4)
    trainer.fit(model, datamodule=Data())
    if "test" in hook:
        (logged,) = trainer.test(model, loader(*rows), verbose=False)
        hits = torch.arange(2000) < round(2000 * logged["conformal/coverage"])
    else:
        hits = covered(trainer.predict(model, loader(*rows, batch_size=2000))[0]["sets"], rows[1])
    assert_coverage(hits, 999)


def test_a_callbacks_parts_that_were_fitted_elsewhere_are_not_served_or_saved(tmp_path):
    model, callback = Classifier(), ConformalCallback(cp.SplitConformal(cp.LAC()))
    quiet_trainer(callback, ModelCheckpoint(tmp_path)).fit(model, datamodule=Data())
    callback.rule.fit(Z, LABELS)
    assert callback.state_dict() == {}
    for twin in (callback, pickle.loads(pickle.dumps(callback))):
        with pytest.raises(cp.StaleCalibrationError):
            twin.wrap(model)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_pickle_names_neither_a_device_nor_a_module_that_may_move(name):
    wrapped, (x, extras) = fitted(name, rows=160), request(name, 10, 1)
    answer = wrapped(x, **extras)
    for part in wrapped.modules():
        if hasattr(part, "_device"):
            part._device = torch.device("cuda:7")  # as after .to(), with the tensors mapped back
    stored = pickle.dumps(wrapped, protocol=2)
    named = {a.split()[0] for op, a, _ in pickletools.genops(stored) if op.name == "GLOBAL"}
    ours = {module for module in named if module.startswith("torchcp_lite")}
    assert ours <= {"torchcp_lite._storage.settings", "torchcp_lite.conformal.risk.losses"}
    torch.testing.assert_close(pickle.loads(stored).to("cpu")(x, **extras), answer)


@pytest.mark.parametrize(
    "make",
    [
        torch.jit.script,
        lambda net: torch.jit.trace(net.eval(), X),
        lambda net: nn.Sequential(torch.jit.script(net)),
    ],
)
@pytest.mark.parametrize("assign", [False, True])
def test_torchscript_models_are_fitted_and_watched(make, assign):
    net = classifier_net()
    expected, wrapped = conformal(net).fit([(X, Y)])(X), conformal(make(net)).fit([(X, Y)])
    torch.testing.assert_close(wrapped(X), expected)
    wrapped.model.load_state_dict(make(classifier_net()).state_dict(), assign=assign)
    assert wrapped.stale


def test_our_own_parts_within_the_model_count():
    def nested():
        quantised = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 2)))
        return cp.CalibratedModel(quantised, cp.UndersamplingCorrection(0.5))

    for change in (
        lambda inner: inner.model.load_state_dict(nested().model.state_dict()),
        lambda inner: setattr(inner.calibrator, "keep_rate", 0.1),
    ):
        wrapped = conformal(nested()).fit([(X, Y > 0)])
        assert not copy.deepcopy(wrapped).stale
        change(wrapped.model)
        assert wrapped.stale


class Counting(Classifier):
    def __init__(self):
        super().__init__()
        self.state = SimpleNamespace(shift=0.0, rows=0, sizes=[])

    def forward(self, x):
        self.state.rows += len(x)
        self.state.sizes.append(len(x))
        return self.net(x + self.state.shift)

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = copy.deepcopy(state)


def test_extra_state_counts_but_for_what_running_the_model_changes():
    model, callback = Counting(), lac(dataloader=loader(X, Y))
    quiet_trainer(callback).predict(model, loader(X))
    wrapped = conformal(model).fit([(X, Y)])
    for twin in (wrapped, callback.wrap(model), copy.deepcopy(wrapped).double().float()):
        assert torch.equal(twin(X)["sets"], wrapped(X)["sets"])
    model.state.shift = 1.0
    assert_stale(wrapped, conformal(Counting()), X, match="extra state")


class Weighted(cp.scores.ClassScore):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.net, self.metadata = weight, nn.Linear(3, 3), {"author": "a user"}

    def all_scores(self, logits, u=None):
        noise = 1e-3 * torch.rand_like(logits)
        return -(self.net(logits) * torch.as_tensor(self.weight) + noise).double()


@pytest.mark.parametrize("kind", [torch.ones, np.ones])
@pytest.mark.parametrize("change", ["weight", "net"])
def test_the_tensors_of_a_users_score_count(kind, change):
    for _ in range(20):  # its noise must not fail the check of users' scores
        rule = cp.SplitConformal(Weighted(kind(3))).fit(Z, LABELS)
    assert copy.deepcopy(rule).to("cpu")(Z).shape == rule(Z).shape
    assert rule.score.metadata == {"author": "a user"}
    if change == "weight":
        rule.score.weight[0] = 0.01
    else:
        rule.score.net.load_state_dict(nn.Linear(3, 3).state_dict())
    with pytest.raises(cp.StaleCalibrationError, match="Weighted"):
        rule(Z)
