"""What counts as the same model: its tensors and activations, whatever they are called."""

import copy
from collections import OrderedDict
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torchmetrics import MeanMetric

import torchcp_lite as cp
from tests.support import styles, token_models
from tests.support.assertions import assert_stale
from tests.support.builders import conformal, fitted_lac
from tests.support.callbacks import lac
from tests.support.data import class_rows, line_rows, loader
from tests.support.modules import Classifier, classifier_net, quiet_trainer
from torchcp_lite._model.identity import identify

X, Y = class_rows(300, 0)


@pytest.mark.parametrize("layer", [nn.Tanh(), nn.Identity(), nn.MaxPool1d(1)])
def test_another_activation_is_refused(layer, tmp_path):
    wrapped = conformal(classifier_net()).fit([(X, Y)])
    wrapped.save_calibration(tmp_path)
    wrapped.model[2] = layer
    for use in (lambda: wrapped(X), lambda: wrapped.load_calibration(tmp_path, wrapped.model)):
        with pytest.raises(cp.StaleCalibrationError, match="activation or pooling"):
            use()


def test_other_types_change_harmlessly():
    wrapped = conformal(classifier_net()).fit([(X, Y)])
    expected = wrapped(X)
    wrapped.model = nn.SyncBatchNorm.convert_sync_batchnorm(wrapped.model)
    wrapped.model[2], wrapped.model[3] = type("Own", (nn.ReLU,), {})(inplace=True), nn.Identity()
    torch.testing.assert_close(wrapped(X), expected)


@pytest.fixture
def process_group(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


WRAPPINGS = {
    "Fabric": lambda net: L.Fabric(accelerator="cpu", devices=1).setup(net),
    "DDP": nn.parallel.DistributedDataParallel,
    "a holder": nn.Sequential,
    "other names": lambda net: nn.Sequential(OrderedDict(zip("edcba", net, strict=True))),
}


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("name", WRAPPINGS)
def test_the_same_tensors_under_other_names_are_accepted(name, tmp_path):
    net = classifier_net()
    for fitted, served in ((net, WRAPPINGS[name](net)), (WRAPPINGS[name](net), net)):
        wrapped = conformal(fitted).fit([(X, Y)])
        wrapped.save_calibration(tmp_path)
        loaded = cp.ConformalModel.load_calibration(tmp_path, served)
        torch.testing.assert_close(loaded(X), wrapped(X))
    with pytest.raises(cp.StaleCalibrationError):
        cp.ConformalModel.load_calibration(tmp_path, WRAPPINGS[name](classifier_net()))


def test_the_same_names_in_another_order_are_accepted():
    net = classifier_net()
    wrapped = conformal(net).fit([(X, Y)])
    prune.remove(prune.identity(net[0], "weight"), "weight")  # now it follows the bias
    assert not wrapped.stale


def test_a_head_finds_its_layer_within_a_new_wrapping(tmp_path):
    (x, y), net = line_rows(100, 0), styles.mlp(3, 1)
    wrapped = conformal(net, cp.CQR(), head=cp.QuantileHead()).fit([(x, y)])
    wrapped.save_calibration(tmp_path)
    loaded = cp.ConformalModel.load_calibration(tmp_path, nn.Sequential(net))
    torch.testing.assert_close(loaded(x), wrapped(x))


def test_the_network_within_a_module_that_does_more_is_refused(tmp_path):
    model = type("Halving", (styles.Base,), {"forward": lambda self, x: self.net(x / 2)})()
    conformal(model).fit([(X, Y)]).save_calibration(tmp_path)
    cp.ConformalModel.load_calibration(tmp_path, nn.Sequential(model))
    with pytest.raises(cp.StaleCalibrationError, match="outer modules"):
        cp.ConformalModel.load_calibration(tmp_path, model.net)


def test_an_adapter_is_known_however_it_was_loaded(tmp_path):
    import peft
    import transformers

    kind, base, folder = (
        transformers.AutoModelForSequenceClassification,
        tmp_path / "base",
        tmp_path,
    )
    transformers.BertModel(token_models.tagger().config).save_pretrained(base)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    model = peft.get_peft_model(kind.from_pretrained(base), config)
    ids = torch.randint(token_models.WORDS, (100, 6))
    wrapped = conformal(model).fit([{"input_ids": ids, "labels": ids[:, 0] % 5}])
    model.save_pretrained(folder), wrapped.save_calibration(folder)
    renamed = peft.PeftModel.from_pretrained(kind.from_pretrained(base), folder, "other")
    for served in (kind.from_pretrained(folder, num_labels=5), renamed):
        loaded = cp.ConformalModel.load_calibration(folder, served)
        torch.testing.assert_close(loaded(ids), wrapped(ids))
    with renamed.disable_adapter():
        assert loaded.stale


def test_digests_stay_as_they_were_stored():
    net = classifier_net()
    for tensor in net.state_dict().values():
        tensor.copy_(torch.arange(tensor.numel()).view_as(tensor))
    found = {name: value[:16] for name, value in identify(net).items()}
    assert found == {
        "weights": "6aa6c08a9b381d1f",
        "contents": "0e00772bf643d65c",
        "activations": "075477c1398e664c",
    }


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


def quantised(seed):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3))
    quantize_(model, Int8WeightOnlyConfig())
    return model


def test_a_model_that_torchao_has_quantised(tmp_path):
    wrapped = fitted_lac(model := quantised(0))
    wrapped.save_calibration(tmp_path)
    served = cp.ConformalModel.load_calibration(tmp_path, quantised(0))
    assert torch.equal(served(X)["sets"], wrapped(X)["sets"])
    other = quantised(0)
    other[0].weight = quantised(1)[0].weight
    for holder in (other, nn.Sequential(other)):
        with pytest.raises(cp.StaleCalibrationError):
            cp.ConformalModel.load_calibration(tmp_path, holder)
    inner = model[0].weight
    while hasattr(inner, "__tensor_flatten__"):
        inner = getattr(inner, inner.__tensor_flatten__()[0][0])
    inner.zero_()
    with pytest.raises(cp.StaleCalibrationError):
        wrapped(X)
