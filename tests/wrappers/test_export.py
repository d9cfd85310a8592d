"""``to_onnx``, ``torch.export`` and ``torch.jit.trace``: names, shapes and refusals."""

import json
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import torchcp_lite as cp
from tests.support.assertions import weak_model_is_allowed
from tests.support.builders import lac_model
from tests.support.callbacks import aps
from tests.support.data import calibrated_logits, class_rows
from tests.support.exporting import run_onnx
from tests.support.modules import Classifier, Data, quiet_trainer
from tests.support.served import fitted

pytestmark = [pytest.mark.slow, weak_model_is_allowed]
IMAGES = torch.linspace(-1, 1, 400 * 36).reshape(400, 1, 6, 6).mul(1e3).sin()

NAMES = ["dog", 'chat, "é"', "虎"]
X, Y = class_rows(200, 0)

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
    found = run_onnx(session, logits=X[:7], groups=Y[:7], **{"extra.shift": -X[7:14]})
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
        run_onnx(onnxruntime.InferenceSession(tmp_path / "m.onnx"), **few), wrapped(*few.values())
    )


def test_exporting_looks_at_the_weights():
    wrapped = fitted("temperature")
    wrapped.model.load_state_dict(wrapped.model.state_dict())
    assert_close(torch.export.export(wrapped, (X,)).module()(X), wrapped(X))
    nn.init.zeros_(wrapped.model.net[0].bias)
    with pytest.raises(cp.StaleCalibrationError):
        torch.export.export(wrapped, (X,))


def test_torch_export_takes_shapes_by_position_or_by_name():
    wrapped, rows, u = fitted("aps"), {0: Dim("rows")}, torch.rand(200)
    for shapes in ((rows, rows), {"x": rows, "u": rows}):
        program = torch.export.export(wrapped, (X,), {"u": u}, dynamic_shapes=shapes)
        assert len(program.range_constraints) == 1
    with pytest.raises((RuntimeError, ValueError)) as caught:
        torch.onnx.export(
            wrapped, (X,), kwargs={"u": u}, input_names=["x", "u"], dynamic_axes={"x": ROWS}
        )
    assert "Use wrapped.to_onnx" in str(caught.getrepr())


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


@pytest.mark.parametrize("score", [cp.LAC, cp.APS])
def test_jit_trace_works_or_says_what_to_do(score):
    wrapped = lac_model(nn.Linear(4, 3), cp.SplitConformal(score()), calibrator=cp.PlattScaling())
    with pytest.raises(RuntimeError, match="strict=False"):
        torch.jit.trace(wrapped.fit([(X, Y)]), X[:5])
    torch.testing.assert_close(torch.jit.trace(wrapped, X[:5], strict=False)(X), wrapped(X))


class Flattening(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(x.shape[0], -1))


class Pooling(nn.Conv2d):
    """Its export has a kernel for the example's width, which at another would drop a column."""

    def forward(self, x):
        return nn.functional.adaptive_avg_pool1d(super().forward(x).mean(dim=2), 2).diff()[..., 0]


@pytest.mark.parametrize(
    ("make", "dynamic", "other"),
    [
        (lambda: nn.Conv2d(1, 3, 3, padding=1), [True, False, True, True], (3, 1, 9, 5)),
        (lambda: Flattening(36, 3), [True, False, False, False], (5, 1, 6, 6)),
        (lambda: Pooling(1, 3, 1), [True, False, True, False], (3, 1, 9, 6)),
    ],
)
def test_onnx_axes_are_dynamic_where_the_graph_follows_the_model(make, dynamic, other, tmp_path):
    model, x = make(), torch.randn(other)
    wrapped = lac_model(model, cp.RiskControl(cp.LAC(), cp.miscoverage_rate))
    wrapped.fit([(IMAGES, model(IMAGES).argmax(dim=1))]).to_onnx(tmp_path / "m.onnx", IMAGES[:4])
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (given,) = session.get_inputs()
    assert [isinstance(size, str) for size in given.shape] == dynamic
    (probs,) = session.run(["probs"], {given.name: x.numpy()})
    torch.testing.assert_close(torch.tensor(probs), wrapped(x)["probs"])
