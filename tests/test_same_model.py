"""A calibration holds for the same tensors and activations, whatever they are called."""

import contextlib
import copy
import pickle
import sys
from collections import OrderedDict
from inspect import CO_GENERATOR

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.nn.utils import prune

import torchcp_lite as cp
from torchcp_lite._model.identity import identify
from torchcp_lite.callbacks import CalibrationCallback

from . import styles, token_models
from .data import assert_same_state
from .modules import Classifier, Data, class_rows, classifier_net, line_rows, quiet_trainer
from .test_callbacks import lac
from .test_wrappers import conformal

X, Y = class_rows(300, 5)


def wide():
    """About 270 kB of weights, which one call's share of the reading does not cover."""
    return nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 256), nn.Linear(256, 3))


def fused_step(net):
    net(X.to(net[0].weight.device)).sum().backward()
    optimizer = torch.optim.SGD(net.parameters(), 0.01, fused=True)
    optimizer.step()
    optimizer.zero_grad()


UNCOUNTED = {
    "some rows": lambda net: net[2].weight.data[5:100].zero_(),
    "a mask": lambda net: net[2].weight.data.mul_(torch.arange(256) != 77),
    "one value": lambda net: net[2].weight.data[200, 13].add_(1e-6),
    "two rows swapped": lambda net: net[3].weight.data.copy_(net[3].weight.data[[1, 0, 2]]),
    "transposed": lambda net: setattr(net[2].weight, "data", net[2].weight.data.T),
    "a fused optimiser": fused_step,
}


@pytest.mark.parametrize("write", UNCOUNTED)
def test_the_first_call_reads_all_the_weights_and_later_calls_go_round_them(write):
    fitted = conformal(wide()).fit([(X, Y)])
    loaded, running = conformal(wide()), copy.deepcopy(fitted)
    loaded.load_state_dict(fitted.state_dict())
    for wrapped in (fitted, loaded):
        UNCOUNTED[write](wrapped.model)
        with pytest.raises(cp.StaleCalibrationError):
            wrapped(X[:1])
    for _ in range(3):
        running(X[:1])
    UNCOUNTED[write](running.model)
    with pytest.raises(cp.StaleCalibrationError):
        [running(X[:1]) for _ in range(25)]  # each reads 16 kB at least


def test_stale_reads_all_the_weights_whatever_their_strides():
    net = wide()
    net[2].weight = nn.Parameter(net[2].weight.detach().T)
    wrapped = conformal(net).fit([(X, Y)])
    wrapped(X), wrapped(X)
    net[2].weight.data[-1, -1] += 1
    assert wrapped.stale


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


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("part", [lambda net: net, lambda net: net[4]])
def test_weights_that_are_loaded_behind_a_compiled_wrapper_are_refused(part, fullgraph):
    torch.compiler.reset()
    wrapped = conformal(classifier_net()).fit([(X, Y)])
    compiled = torch.compile(wrapped, backend="eager", fullgraph=fullgraph)
    expected = compiled(X)
    wrapped.model.load_state_dict(wrapped.model.state_dict())  # the same values are no change
    torch.testing.assert_close(compiled(X), expected)
    twin = pickle.loads(pickle.dumps(wrapped))
    twin.model.load_state_dict(classifier_net().state_dict())
    torch.testing.assert_close(compiled(X), expected)
    part(wrapped.model).load_state_dict(part(classifier_net()).state_dict())
    # With fullgraph, torch raises an error of its own that quotes ours.
    with pytest.raises(RuntimeError if fullgraph else cp.StaleCalibrationError, match="not those"):
        compiled(X)


@pytest.mark.parametrize("rule", [cp.QuantileTracker, cp.AdaptiveConformal])
def test_a_rule_that_adapts_is_checked_unless_its_model_is_meant_to_learn(rule, tmp_path):
    x, y = line_rows(100, 0)
    checked, free = (
        cp.ConformalModel(nn.Linear(3, 1), rule(cp.Residual()), check_weights=check).fit([(x, y)])
        for check in (True, False)
    )
    for wrapped in (checked, free):
        nn.init.ones_(wrapped.model.weight)
    with pytest.raises(cp.StaleCalibrationError, match="check_weights=False"):
        checked(x)
    free.update(x, target=y, region=free(x)["intervals"]).save_calibration(tmp_path)
    free.load_state_dict(free.state_dict())
    torch.testing.assert_close(cp.ConformalModel.load_calibration(tmp_path, free.model)(x), free(x))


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


class Embeds(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(50, 8, max_norm=1), nn.Linear(8, 3))

    def forward(self, x):
        return super().forward((10 * x[:, 0]).long() % 50)


SELF_CHANGING = {
    "observers": lambda: nn.Sequential(nn.Linear(4, 3), FakeQuantize()),
    "max_norm": Embeds,
}


@pytest.mark.parametrize("name", SELF_CHANGING)
def test_a_model_that_changes_as_it_runs_is_left_as_it_was_and_refused(name):
    net = SELF_CHANGING[name]()
    before = copy.deepcopy(net)
    with pytest.raises(ValueError, match=r"changes its own.*check_weights=False"):
        conformal(net).fit([(X, Y)])
    unchecked = conformal(net, check_weights=False).fit([(X, Y)])
    assert_same_state(net, before)
    assert torch.equal(unchecked(X)["sets"], unchecked(X)["sets"])

    def trained(*callbacks):
        torch.manual_seed(0)
        model = Classifier()
        model.net = SELF_CHANGING[name]()
        quiet_trainer(*callbacks).fit(model, datamodule=Data())
        return model

    with pytest.warns(cp.CalibrationWarning, match="changes its own"):
        assert_same_state(trained(lac()), trained())


def served_or_named(model, *callbacks, folder, fresh):
    saver = ModelCheckpoint(folder, save_top_k=-1)
    with pytest.warns(cp.CalibrationWarning, match="Training has finished") as caught:
        quiet_trainer(lac(), saver, *callbacks, max_epochs=3).fit(model, datamodule=Data())
    said = " ".join(str(warning.message) for warning in caught)
    unnamed = [path for path in sorted(folder.iterdir()) if path.name not in said]
    return [cp.ConformalModel.from_checkpoint(path, fresh()) for path in unnamed]


def test_checkpoints_from_before_pruning_are_named(tmp_path):
    def pruned():
        model = Classifier()
        for layer in (model.net[0], model.net[4]):
            prune.identity(layer, "weight")
        return model

    model = Classifier()
    pruning = ModelPruning(
        "l1_unstructured",
        [(model.net[0], "weight"), (model.net[4], "weight")],
        amount=lambda epoch: 0.5 * (epoch == 1),
        make_pruning_permanent=False,
        use_lottery_ticket_hypothesis=False,
    )
    assert len(served_or_named(model, pruning, folder=tmp_path, fresh=pruned)) == 2


class SwitchesItsWeights(Classifier):
    """As a schedule-free optimiser does, between the point that it trains and the one it serves."""

    anchors, switched = None, False

    def on_train_epoch_end(self):
        self.anchors = [torch.randn_like(parameter) for parameter in self.parameters()]

    def train(self, mode=True):
        if self.anchors and self.switched == mode:
            for parameter, anchor in zip(self.parameters(), self.anchors, strict=True):
                parameter.data.lerp_(anchor, 0.1 if mode else 1 - 1 / 0.9)
            self.switched = not mode
        return super().train(mode)


def test_a_train_method_that_switches_the_weights_is_named_and_test_then_serves(tmp_path):
    model = SwitchesItsWeights()
    served_or_named(model, folder=tmp_path, fresh=SwitchesItsWeights)
    quiet_trainer(callback := lac()).test(model.eval(), datamodule=Data(), verbose=False)
    assert callback.wrap(model)(X)["sets"].shape == (300, 3)


def fit_until(wrapped, rows, calls):
    """Press Ctrl-C at that call of one of the engine's functions, and count the calls."""
    made = []

    def interrupt(frame, event, argument):
        # Python swallows an interrupt in a generator that is being discarded.
        if "_engine" in (code := frame.f_code).co_filename and not code.co_flags & CO_GENERATOR:
            made.append(event)
            if len(made) == calls:
                raise KeyboardInterrupt

    sys.settrace(interrupt)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            wrapped.fit(rows)
    finally:
        sys.settrace(None)
    return len(made)


def test_an_interrupt_at_any_point_of_a_fit_leaves_the_earlier_one():
    wrapped = conformal(classifier_net(), calibrator=cp.TemperatureScaling()).fit([(X, Y)])
    expected, rows = wrapped(X), [(3 * X, Y)]
    total = fit_until(copy.deepcopy(wrapped), rows, 0)
    for calls in range(1, total - 5, total // 60):
        fit_until(wrapped, rows, calls)
        torch.testing.assert_close(wrapped(X), expected)
        assert wrapped.model.training


def test_a_lightning_module_within_learns_of_a_conversion():
    class Casting(Classifier):
        def forward(self, x):
            return self.net(x.to(self.device, self.dtype))

    wrapped = conformal(Casting()).fit([(X, Y)])
    assert wrapped.double()(X)["logits"].dtype == torch.float64
    assert wrapped.to("meta").model.device == torch.device("meta")


def test_a_method_that_two_last_layer_models_share_serves_only_the_later():
    (x, y), method = line_rows(60, 0), cp.JackknifePlus(cp.Ridge())
    first, second = (cp.LastLayerModel(styles.mlp(3, 1), method).fit([(x, y)]) for _ in range(2))
    torch.testing.assert_close(second(x.numpy()), second(x))
    with pytest.raises(cp.StaleCalibrationError, match="fitted again elsewhere"):
        first(x)


class Scale(cp.Calibrator):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()), requires_grad=False)

    def learn(self, data):
        self.scale.copy_(1 / data.values.std())

    def transform(self, logits):
        return logits * self.scale


def test_a_calibrator_that_learns_in_place_ends_with_the_fit_of_the_trained_weights(tmp_path):
    model, callback = Classifier(), CalibrationCallback(Scale())
    saver = ModelCheckpoint(tmp_path, monitor="val_loss", mode="max")
    quiet_trainer(callback, saver, max_epochs=3).fit(model, datamodule=Data())
    expected = 1 / model.eval()(class_rows(201, 2)[0]).std()
    torch.testing.assert_close(callback.calibrator.scale.data, expected.detach())
