"""What format 2 stores beyond ``stored.py``: callbacks, checkpoints, detectors and the like.

``python -m tests.support.stored_more FOLDER`` wrote the two files in ``fixtures/``, with the
code of f349291. They are never written again.
"""

import pickle
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import torchcp_lite as cp
from tests.support import release
from tests.support.data import calibrated_logits, class_rows, line_rows, multilabel_logits
from tests.support.detections import scenes
from tests.support.modules import Classifier, Data, Regressor, quiet_trainer
from tests.support.served import RELEASED, WRAPPERS, fitted, request
from torchcp_lite.callbacks import CalibrationCallback, ConformalCallback

PICKLES, CHECKPOINT = "format_2_objects.pt", "format_2.ckpt"


def _rules():
    """Yield the name, the fitted object and the call of each."""
    (logits, labels), new = calibrated_logits(300, 5), calibrated_logits(40, 5, seed=1)[0]
    for score in (cp.LAC, cp.APS, cp.RAPS, cp.SAPS):
        name = score.__name__
        rule = cp.SplitConformal(score()).fit(logits + 40, labels)
        yield f"{name} with its own draws", rule, (new + 40,), {}
        yield f"{name} served in 16 bits", rule, ((new + 40).bfloat16(),), {}
        rule = cp.SplitConformal(score()).fit((logits + 40).bfloat16(), labels)
        yield f"{name} fitted in 16 bits", rule, (new + 40,), {}
    rule = cp.SplitConformal(cp.LAC()).fit(logits, labels, groups=["north", "south"] * 150)
    yield "named groups", rule, (new,), {"groups": ["north", "south"] * 20}
    rule = cp.RiskControl(cp.MultiLabel(), cp.false_negative_rate, padded=True)
    yield "padded risk", rule.fit(*multilabel_logits(300, 5)), (new,), {}
    detections, targets = scenes(200, 0)
    rule = cp.DetectionControl(0.2, box_alpha=0.2, by_class=True).fit(detections, targets)
    yield "detections", rule, (scenes(5, 1)[0],), {}
    wrapped = cp.ConformalModel(nn.Identity(), cp.DetectionControl(), calibrator=cp.PlattScaling())
    wrapped.fit([{"inputs": (detections,), "target": targets}])
    yield "detector", wrapped, (scenes(5, 1)[0],), {}
    for name in (*RELEASED, "pas", "candidates"):
        x, extras = request(name, 12, 1)
        extras.pop("u", None)
        yield name, fitted(name, rows=160), (x,), extras


def builder(name):
    """Give an unfitted twin for the wrappers whose state dict and file are kept too."""
    if name == "detector":
        return cp.ConformalModel(nn.Identity(), cp.DetectionControl(), calibrator=cp.PlattScaling())
    return WRAPPERS[name][0]() if name in WRAPPERS else None


def _callbacks(checkpoint):
    """Yield callbacks after a fit and a test, and write the first one's checkpoint."""
    classes = ConformalCallback(
        cp.SplitConformal(cp.APS()),
        calibrator=cp.TemperatureScaling(),
        drift=cp.DriftMonitor(),
        class_names=["a", "b", "c"],
        log_validation=True,
    )
    intervals = ConformalCallback(cp.SplitConformal(cp.CQR()), head=cp.QuantileHead())
    for name, callback, kind, samples in (
        ("classes", classes, Classifier, class_rows),
        ("intervals", intervals, Regressor, line_rows),
        ("probabilities", CalibrationCallback(cp.AutoCalibration()), Classifier, class_rows),
    ):
        model, plain, data = kind(), kind(), Data(samples)
        with tempfile.TemporaryDirectory() as folder:
            trainer = quiet_trainer(callback, saver := ModelCheckpoint(folder))
            trainer.fit(model, datamodule=data)
            trainer.test(model, datamodule=data, verbose=False)
            if callback is classes:
                shutil.copy(saver.best_model_path, checkpoint)
        plain.load_state_dict(model.state_dict())
        yield f"callback for {name}", callback, "wrap", (plain, samples(12, 1)[0]), {}


def _as_bytes(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def write(folder):
    assert not (folder / PICKLES).exists(), "A fixture is never written again."
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    objects = [case for case in release._objects() if not case[0].startswith("wrapper")]
    objects += [(name, item, "__call__", *call) for name, item, *call in _rules()]
    objects += _callbacks(folder / CHECKPOINT)
    cases = {}
    for name, item, *question in objects:
        case = {"pickle": _as_bytes(pickle.dumps([item, *question], protocol=4))}
        if builder(name) is not None:
            with tempfile.TemporaryDirectory() as saved:
                item.save_calibration(saved)
                case["file"] = _as_bytes((Path(saved) / "calibration.pt").read_bytes())
            case["state"] = item.state_dict()
        with torch.no_grad():
            cases[name] = {**case, "answer": release.ask(item, *question)}
    torch.save(cases, folder / PICKLES)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
