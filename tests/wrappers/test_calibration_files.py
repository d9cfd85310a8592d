"""``save_calibration`` and ``load_calibration``: which models a file serves."""

import uuid

import fsspec
import fsspec.implementations.local
import onnxruntime
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.testing import assert_close

import torchcp_lite as cp
from tests.support import styles
from tests.support.assertions import assert_same_state, weak_model_is_allowed
from tests.support.callbacks import cqr, lac
from tests.support.data import class_rows, line_rows
from tests.support.exporting import run_onnx
from tests.support.modules import Classifier, Data, Regressor, classifier_net, quiet_trainer
from tests.support.served import WRAPPERS, fitted, request

pytestmark = [pytest.mark.slow, weak_model_is_allowed]

NAMES = ["dog", 'chat, "é"', "虎"]
X, Y = class_rows(200, 0)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_calibration_file_serves_its_own_weights_alone(name, tmp_path):
    wrapped, (x, extras), model = fitted(name), request(name, 50, 1), WRAPPERS[name][0]().model
    wrapped.save_calibration(path := tmp_path / "new folder" / "lr=[0.1].pt")
    assert not any("model" in key for key in torch.load(path, weights_only=True)["state"])
    with pytest.raises(cp.StaleCalibrationError, match="not those that this calibration"):
        type(wrapped).load_calibration(path, model)
    model.load_state_dict(wrapped.model.state_dict())
    served = type(wrapped).load_calibration(path, model)
    assert_same_state(served, wrapped)
    assert_close(served(x, **extras), wrapped(x, **extras), rtol=0, atol=0)


def test_a_calibration_that_needs_no_fit_and_a_url():
    wrapped = cp.CalibratedModel(
        nn.Linear(4, 1), cp.UndersamplingCorrection(0.1), class_names=["n", "y"]
    )
    wrapped.save_calibration(path := f"memory://{uuid.uuid4().hex}/[a].pt")
    served = cp.CalibratedModel.load_calibration(path, wrapped.model)
    assert served.class_names == ["n", "y"]
    assert_close(served(X), wrapped(X))
    wrapped.to_onnx(f"{path}.onnx", X.numpy())
    session = onnxruntime.InferenceSession(fsspec.filesystem("memory").cat_file(f"{path}.onnx"))
    assert_close(run_onnx(session, input=X[:3]), {"logits": wrapped(X[:3])})


class Text(Classifier):
    def __init__(self):
        super().__init__()
        sizes = {"vocab_size": 9, "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 1}
        config = transformers.DistilBertConfig(**sizes, num_labels=3, initializer_range=0.5)
        self.net = transformers.DistilBertForSequenceClassification(config)

    def forward(self, input_ids, attention_mask):
        return self.net(input_ids=input_ids, attention_mask=attention_mask).logits


def test_beside_save_pretrained(tmp_path):
    text = {"input_ids": torch.randint(9, (200, 6)), "attention_mask": torch.ones(200, 6).long()}
    module, callback = Text(), lac(dataloader=[{**text, "labels": Y}], class_names=NAMES)
    (expected,) = quiet_trainer(callback).predict(module, torch.utils.data.DataLoader([text], None))
    module.net.save_pretrained(tmp_path)
    callback.wrap(module).save_calibration(f"{tmp_path}/")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    served = cp.ConformalModel.load_calibration(tmp_path, model)
    assert_close(served(**text), expected)
    served.to_onnx(tmp_path / "model.onnx", **{key: value[:1] for key, value in text.items()})
    assert_close(
        run_onnx(onnxruntime.InferenceSession(tmp_path / "model.onnx"), **text),
        expected,
        atol=1e-4,
        rtol=1e-4,
    )


class Clamps(Classifier):
    def forward(self, x):
        return self.net(x.clamp(-99, 99))


class Cools(Classifier):
    def forward(self, x):
        return self.net(x).div_(2)


class Shifts(Classifier):
    def forward(self, x):
        return self.net(x.add_(0))


@pytest.mark.parametrize("kind", [Clamps, Cools, Shifts])
def test_the_inner_network_is_refused_where_forward_does_more(kind, tmp_path):
    module, callback, saver = kind(), lac(), ModelCheckpoint(tmp_path)
    quiet_trainer(callback, saver).fit(module, datamodule=Data())
    callback.wrap(module).save_calibration(tmp_path)
    with pytest.raises(cp.StaleCalibrationError):
        cp.ConformalModel.load_calibration(tmp_path, module.net)
    with pytest.raises(ValueError, match="do not fit this Sequential"):
        cp.ConformalModel.from_checkpoint(saver.best_model_path, classifier_net())


@pytest.mark.parametrize(
    ("kind", "make", "rows"),
    [(Regressor, cqr, line_rows), (styles.NoForwardWithTeacher, lac, class_rows)],
)
def test_the_inner_network_serves_where_it_alone_predicts(kind, make, rows, tmp_path):
    module, callback, saver, x = kind(), make(), ModelCheckpoint(tmp_path), rows(9, 9)[0]
    quiet_trainer(callback, saver).fit(module, datamodule=Data(rows))
    callback.wrap(module).save_calibration(tmp_path)
    for served in (
        cp.ConformalModel.load_calibration(tmp_path, module.net),
        cp.ConformalModel.from_checkpoint(saver.best_model_path, kind().net),
    ):
        assert_close(served(x), callback.wrap(module)(x))
