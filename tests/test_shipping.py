"""Calibration files, ONNX files, and serving them without Lightning."""

import errno
import json
import subprocess
import sys
import uuid
from pathlib import Path

import fsspec
import fsspec.implementations.local
import onnxruntime
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import torchcp_lite as cp

from . import styles
from .data import assert_same_state, calibrated_logits
from .modules import (
    Classifier,
    Data,
    Regressor,
    class_rows,
    classifier_net,
    line_rows,
    quiet_trainer,
)
from .served import WRAPPERS, fitted, request
from .test_callbacks import aps, cqr, lac

pytestmark = pytest.mark.filterwarnings("ignore:The model is no better")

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


def test_what_is_no_calibration_is_refused_and_nothing_is_lost(tmp_path):
    wrapped, path = fitted("lac"), tmp_path / "calibration.pt"
    wrapped.save_calibration(path)
    saved = path.read_bytes()
    with pytest.raises(ValueError, match=r"use ConformalModel\.load_calibration"):
        cp.CalibratedModel.load_calibration(path, wrapped.model)
    with pytest.raises(cp.NotFittedError):
        WRAPPERS["lac"][0]().save_calibration(path)
    nn.init.zeros_(wrapped.model.net[0].bias)
    wrapped.check_weights = False
    for ship in (wrapped.save_calibration, lambda path: wrapped.to_onnx(path, X)):
        with pytest.raises(cp.StaleCalibrationError):
            ship(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [saved]
    record = torch.load(path)
    for spoil, message in (
        (lambda: path.write_bytes(saved[:500]), "damaged or cut short"),
        (lambda: torch.save(wrapped.state_dict(), path), "not written by save_calibration"),
        (lambda: torch.save({**record, "format": 3}, path), "Upgrade torchcp_lite"),
    ):
        spoil()
        with pytest.raises(ValueError, match=message):
            cp.ConformalModel.load_calibration(path, wrapped.model)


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
    assert_close(run(session, input=X[:3]), {"logits": wrapped(X[:3])})


def run(session, **inputs):
    found = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return {o.name: torch.from_numpy(v) for o, v in zip(session.get_outputs(), found, strict=True)}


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
        run(onnxruntime.InferenceSession(tmp_path / "model.onnx"), **text),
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


EXPORT = """
import sys, torch
from torch import nn
from torchcp_lite import ConformalModel

net = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 3))
ConformalModel.from_checkpoint("last.ckpt", net).save_calibration("calibration.pt")
served = ConformalModel.load_calibration("calibration.pt", net)
served.to_onnx("model.onnx", torch.zeros(1, 4), u=torch.zeros(1))
assert not [name for name in sys.modules if "lightning" in name]
"""
SERVE = """
import json, sys, numpy, onnxruntime

session = onnxruntime.InferenceSession("model.onnx")
metadata = session.get_modelmeta().custom_metadata_map
names, alpha = numpy.array(json.loads(metadata["class_names"])), float(metadata["alpha"])
(sets,) = session.run(["sets"], {k: numpy.float32(v) for k, v in json.load(sys.stdin).items()})
json.dump([alpha, [names[row].tolist() for row in sets]], sys.stdout)
assert "torch" not in sys.modules
"""


def test_from_the_callback_to_onnxruntime_alone(tmp_path, monkeypatch):
    module, callback, u = Classifier(), aps(class_names=NAMES), torch.rand(200)
    quiet_trainer(callback, ModelCheckpoint(tmp_path, "last")).fit(module, datamodule=Data())
    monkeypatch.setenv("PYTHONPATH", str(Path(cp.__file__).parent.parent))
    options = {"cwd": tmp_path, "text": True}
    subprocess.check_output([sys.executable, "-c", EXPORT], **options)
    given = json.dumps({"input": X.tolist(), "u": u.tolist()})
    alpha, sets = json.loads(
        subprocess.check_output([sys.executable, "-c", SERVE], input=given, **options)
    )
    wrapped = callback.wrap(module)
    assert (alpha, sets) == (0.1, wrapped.to_names(wrapped(X, u=u)["sets"]))
    assert len(set(map(tuple, sets))) > 3


class TwoInputs(nn.Linear):
    def forward(self, logits, extra):
        return super().forward(logits + extra["shift"])


def test_names_constants_and_containers_in_onnx(tmp_path):
    wrapped = cp.ConformalModel(TwoInputs(4, 1), cp.SplitConformal(cp.Residual()))
    batch = {"inputs": (X, {"shift": X}), "target": X[:, 0], "groups": Y}
    wrapped.fit([batch]).to_onnx(tmp_path / "m.onnx", X, {"shift": X}, groups=Y, alpha=0.2)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert session.get_modelmeta().custom_metadata_map["alpha"] == "0.2"
    assert [slot.shape[0] for slot in session.get_outputs()] == ["batch", "batch"]
    found = run(session, logits=X[:7], groups=Y[:7], **{"extra.shift": -X[7:14]})
    assert_close(found, wrapped(X[:7], {"shift": -X[7:14]}, groups=Y[:7], alpha=0.2))
    with pytest.raises(ValueError, match="pass an example"):
        wrapped.to_onnx(tmp_path / "m.onnx")


class Pair(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x * mask)


ROWS = {0: "rows"}
ONE = {"input_names": ["x"], "args": (X,)}
TWO = {"input_names": ["x", "mask"], "args": (X, X.abs())}


@pytest.mark.parametrize(
    "call",
    [
        {**ONE, "dynamic_axes": {"x": ROWS, "sets": ROWS}},
        {**ONE, "dynamic_axes": {"x": ROWS}, "dynamo": False},
        {**ONE, "dynamic_shapes": (ROWS,)},
        {**ONE, "dynamic_shapes": ((ROWS,),)},
        {**TWO, "dynamic_axes": {"x": [0], "mask": [0]}},
        {**TWO, "dynamic_shapes": {"x": ROWS, "mask": ROWS}},
        {
            **TWO,
            "args": (),
            "kwargs": {"x": X, "mask": X.abs()},
            "dynamic_axes": {"x": ROWS, "mask": ROWS},
        },
    ],
)
def test_the_usual_onnx_export(call, tmp_path):
    inputs = dict(zip(call["input_names"], (X, X.abs()), strict=False))
    model = nn.Linear(4, 3) if len(inputs) == 1 else Pair(4, 3)
    wrapped = cp.ConformalModel(model, cp.SplitConformal(cp.LAC())).fit([(*inputs.values(), Y)])
    torch.onnx.export(
        wrapped, f=tmp_path / "m.onnx", output_names=["logits", "probs", "sets"], **call
    )
    few = {name: value[:7] for name, value in inputs.items()}
    assert_close(
        run(onnxruntime.InferenceSession(tmp_path / "m.onnx"), **few), wrapped(*few.values())
    )


def test_exporting_looks_at_the_weights():
    wrapped = fitted("temperature")
    wrapped.model.load_state_dict(wrapped.model.state_dict())
    assert_close(torch.export.export(wrapped, (X,)).module()(X), wrapped(X))
    nn.init.zeros_(wrapped.model.net[0].bias)
    with pytest.raises(cp.StaleCalibrationError):
        torch.export.export(wrapped, (X,))


def test_torch_export_takes_shapes_in_either_form():
    wrapped, rows, u = fitted("aps"), {0: Dim("rows")}, torch.rand(200)
    for shapes in (
        (rows, rows),
        ((rows,), rows),
        {"x": rows, "u": rows},
        {"inputs": (rows,), "u": rows},
    ):
        program = torch.export.export(wrapped, (X,), {"u": u}, dynamic_shapes=shapes)
        assert len(program.range_constraints) == 1
    with pytest.raises((RuntimeError, ValueError)) as caught:
        torch.onnx.export(
            wrapped, (X,), kwargs={"u": u}, input_names=["x", "u"], dynamic_axes={"x": ROWS}
        )
    assert "Use wrapped.to_onnx" in str(caught.getrepr())


def test_a_flipped_bit_is_harmless_or_called_damage(tmp_path):
    logits, labels = calibrated_logits(100)
    wrapped = cp.ConformalModel(nn.Identity(), cp.SplitConformal(cp.LAC()))
    wrapped.fit([(logits, labels)]).save_calibration(path := tmp_path / "calibration.pt")
    whole, expected, messages = path.read_bytes(), wrapped(logits)["sets"], []
    for place in torch.randint(8 * len(whole), (400,)).tolist():
        flipped = bytearray(whole)
        flipped[place // 8] ^= 1 << place % 8
        path.write_bytes(flipped)
        try:
            served = cp.ConformalModel.load_calibration(path, nn.Identity())
        except ValueError as error:
            messages.append(str(error))
        else:
            assert torch.equal(served(logits)["sets"], expected)
    assert len(messages) > 100
    assert all("is damaged" in message for message in messages)


def test_a_full_disk_raises_its_own_error_and_keeps_the_old_file(tmp_path, monkeypatch):
    def full(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    wrapped = cp.ConformalModel(nn.Identity(), cp.SplitConformal(cp.LAC()))
    wrapped.fit([calibrated_logits(100)]).save_calibration(tmp_path)
    before = (tmp_path / "calibration.pt").read_bytes()
    monkeypatch.setattr(fsspec.implementations.local.LocalFileOpener, "write", full)
    with pytest.raises(OSError, match="No space left"):
        wrapped.save_calibration(tmp_path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_named_groups_are_exported_as_indices(tmp_path):
    (logits, labels), sites = calibrated_logits(300), ["south", "north", "east"] * 100
    wrapped = cp.ConformalModel(nn.Identity(), cp.SplitConformal(cp.LAC()))
    wrapped.fit([{"inputs": logits, "target": labels, "groups": sites}])
    wrapped.to_onnx(tmp_path / "m.onnx", logits[:3], groups=sites[:3])
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    names = json.loads(session.get_modelmeta().custom_metadata_map["groups"])
    places = torch.tensor([*map(names.index, sites[:-2]), -1, 3])
    (sets,) = session.run(["sets"], {"input": logits.numpy(), "groups": places.numpy()})
    assert sets[:-2].tolist() == wrapped(logits, groups=sites)["sets"][:-2].tolist()
    assert sets[-2:].all()
