"""Switching a model to eval mode and back, also where its layers keep caches or observers."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from timm.models.levit import Attention
from torch import nn
from torch.ao import quantization

import torchcp_lite as cp
from tests.support.assertions import assert_same_state, weak_model_is_allowed
from tests.support.builders import conformal, fitted_lac
from tests.support.callbacks import lac
from tests.support.data import class_rows, loader
from tests.support.modules import Classifier, Data, Steps, classifier_net, quiet_trainer

X, Y = class_rows(300, 0)


class CachesAtFirstUse(nn.Linear):
    cache = None

    def train(self, mode=True):
        self.cache = None if mode else self.cache
        return super().train(mode)

    def forward(self, x):
        if not self.training and self.cache is None:
            self.cache = self.weight.detach().clone()
        return x @ (self.weight if self.training else self.cache).T


class CachesInEval(nn.Linear):
    def train(self, mode=True):
        self.cache = None if mode else self.weight.detach().clone()
        return super().train(mode)

    def forward(self, x):
        return x @ (self.weight if self.training else self.cache).T


def levit(inputs, outputs):
    attention = Attention(4, 2, num_heads=1, resolution=2)
    nn.init.normal_(attention.attention_biases)
    nn.init.ones_(attention.proj.ln.bn.weight)
    tokens = nn.Linear(inputs, 16), nn.Unflatten(1, (4, 4))
    return nn.Sequential(*tokens, attention, nn.Flatten(), nn.Linear(16, outputs))


each_layer = pytest.mark.parametrize("layer", [CachesAtFirstUse, CachesInEval, levit])


class Caching(Steps, L.LightningModule):
    def __init__(self, layer):
        super().__init__()
        self.net, self.loss = layer(4, 3), nn.CrossEntropyLoss()


def unused(layer, weights):
    model = Caching(layer)
    model.load_state_dict(weights)
    return model.eval()


def threshold_of(model):
    x, y = class_rows(201, 2)
    return cp.SplitConformal(cp.LAC()).fit(model(x).detach(), y).threshold


@weak_model_is_allowed
@each_layer
def test_each_checkpoint_is_calibrated_with_its_own_predictions(layer, tmp_path):
    def train(*callbacks):
        torch.manual_seed(0)
        model, trainer = Caching(layer), quiet_trainer(*callbacks, max_epochs=3)
        trainer.fit(model, datamodule=Data())
        return model, trainer

    callback, x = lac(), class_rows(9, 5)[0]
    (model, trainer), (plain, alone) = (
        train(callback, ModelCheckpoint(tmp_path, save_top_k=-1)),
        train(),
    )
    assert_same_state(model, plain)
    assert trainer.callback_metrics == alone.callback_metrics
    live = unused(layer, model.state_dict())
    torch.testing.assert_close(callback.wrap(model)(x)["logits"], live(x))
    for path in sorted(tmp_path.iterdir()):
        expected = unused(layer, torch.load(path)["state_dict"])
        served = cp.ConformalModel.from_checkpoint(path, live)  # its cache is full
        torch.testing.assert_close(served.rule.threshold, threshold_of(expected))
        torch.testing.assert_close(served(x)["logits"], expected(x))
        (logged,) = trainer.test(model, datamodule=Data(), ckpt_path=path, verbose=False)
        assert [logged] == quiet_trainer(lac()).test(expected, datamodule=Data(), verbose=False)


@weak_model_is_allowed
@each_layer
@pytest.mark.parametrize("training", [True, False])
def test_wrappers_do_not_meet_a_cache_of_other_weights(layer, training):
    (x, y), weights = class_rows(201, 2), Caching(layer).state_dict()
    expected, used = unused(layer, weights), [Caching(layer).eval() for _ in range(2)]
    for model in used:
        model(x)
        for module in model.modules():  # as Lightning restores modes after validation
            module.training = training
    used[0].load_state_dict(weights)
    fitted, loaded = (cp.ConformalModel(model, cp.SplitConformal(cp.LAC())) for model in used)
    loaded.load_state_dict(fitted.fit([(x, y)], progress=False).state_dict())
    for wrapped in (fitted, loaded):
        torch.testing.assert_close(wrapped.rule.threshold, threshold_of(expected))
        torch.testing.assert_close(wrapped(x)["logits"], expected(x))
        assert {module.training for module in wrapped.model.modules()} == {training}


class Freezing(nn.Sequential):
    def train(self, mode=True):
        self[1].requires_grad_(False)
        return super().train(mode)


class TrainsItself(nn.Linear):
    def train(self, loader):
        raise AssertionError


class MergesInEval(nn.Linear):
    merged = False

    def train(self, mode=True):
        self.weight.data += 1
        return super().train(mode)


@weak_model_is_allowed
def test_other_effects_of_an_own_train_method_are_left_out():
    frozen = CachesInEval(4, 4).eval()
    model = nn.Sequential(Freezing(frozen, nn.Linear(4, 4)), TrainsItself(4, 4), MergesInEval(4, 3))
    before, (x, y) = copy.deepcopy(model), class_rows(50, 0)
    cp.ConformalModel(model, cp.SplitConformal(cp.LAC())).fit([(x, y)], progress=False)(x)
    assert_same_state(model, before)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model(x), before(x))


class Quantised(Classifier):
    """Its observers follow the inputs in eval mode too, until they are switched off."""

    def __init__(self, frozen_from):
        super().__init__()
        self.net, self.frozen_from = nn.Sequential(nn.Linear(4, 3)), frozen_from
        self.net.qconfig = quantization.get_default_qat_qconfig("x86")
        quantization.prepare_qat(self.net, inplace=True)

    def on_train_epoch_start(self):
        if self.current_epoch == self.frozen_from:
            self.apply(quantization.disable_observer)


@weak_model_is_allowed
@pytest.mark.parametrize("frozen_from", [1, None])
def test_quantisation_aware_training_is_the_same(frozen_from):
    def train(*callbacks):
        torch.manual_seed(0)
        quiet_trainer(*callbacks, max_epochs=2).fit(
            model := Quantised(frozen_from), datamodule=Data()
        )
        return model

    told = pytest.warns(cp.CalibrationWarning, match="disable_observer")
    with contextlib.nullcontext() if frozen_from else told:
        assert_same_state(train(lac(log_validation=True)), train())


class StartsATraining(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(4, 3), nn.Dropout())

    def forward(self, x):
        return self.model(x)

    def train(self, trainer=None, **options):
        raise AssertionError("a training was started")

    def eval(self):
        self.model.eval()
        return self


class Holds(nn.Sequential):
    def train(self, mode=True):
        return super().train(mode)


@pytest.mark.parametrize("holder", [lambda model: model, Holds])
def test_a_train_method_that_runs_a_training_is_never_called(holder, tmp_path):
    model = holder(StartsATraining())
    wrapped = fitted_lac(model)
    assert torch.equal(wrapped(X)["logits"], wrapped(X)["logits"])
    assert all(module.training for module in model.modules())
    wrapped.save_calibration(tmp_path)
    served = cp.ConformalModel.load_calibration(tmp_path, model)
    assert not any(module.training for module in served.modules())
    assert all(module.training for module in served.train().modules())


def test_threads_share_a_model_that_was_left_in_train_mode():
    wrapped = conformal(classifier_net()).fit(loader(X, Y))
    expected = wrapped(X)["probs"]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: wrapped(X)["probs"], range(300)))
    torch.testing.assert_close(found, [expected] * 300)
    assert all(module.training for module in wrapped.model.modules())
