"""The engine works on outputs that are held, and takes a new rule without a change."""

import importlib.util
import pickle
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

import torchcp_lite as cp
from torchcp_lite import metrics
from torchcp_lite._binding.calibration import Calibration
from torchcp_lite._fit.evaluation import Evaluation
from torchcp_lite._fit.fitting import FitOptions
from torchcp_lite._fit.pipeline import Pipeline
from torchcp_lite._fit.sources import HeldOutputs
from torchcp_lite._inputs.samples import Samples
from torchcp_lite.callbacks import ConformalCallback

from .data import assert_coverage, assert_same_state, calibrated_logits, loader
from .modules import Classifier, Data, class_rows, quiet_trainer
from .test_serving import exported

TESTS = Path(__file__).parent


@pytest.mark.parametrize("max_values", [10**7, 30_000])
def test_held_outputs_give_what_a_model_with_a_loader_gives(max_values):
    (logits, labels), (new, truth) = (calibrated_logits(2000, 300, seed=s) for s in (0, 1))

    def parts():
        return {"rule": cp.SplitConformal(cp.LAC()), "calibrator": cp.TemperatureScaling()}

    pipeline = Pipeline(**parts(), head=None, from_logits=True, uses_output_fn=False)
    held = HeldOutputs(Samples.read(logits, labels))
    Calibration(pipeline).fit_outputs(held, FitOptions(None, max_values))
    wrapped = cp.ConformalModel(nn.Identity(), **parts())
    wrapped.fit(loader(logits, labels), max_values=max_values)
    assert_same_state(pipeline.rule, wrapped.rule, rtol=1e-6, atol=0)

    evaluation, answer = Evaluation(pipeline), wrapped(new)
    values = evaluation.values(evaluation.over(HeldOutputs(Samples.read(new, truth))))
    assert values["coverage"] == pytest.approx(float(metrics.coverage(answer["sets"], truth)))
    assert values["brier"] == pytest.approx(float(metrics.brier_score(answer["probs"], truth)))


def test_a_new_rule_is_one_file(tmp_path, monkeypatch):
    name = "torchcp_lite.conformal.sure"
    spec = importlib.util.spec_from_file_location(name, TESTS / "new_rule.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setattr(cp, "SureEnough", module.SureEnough, raising=False)  # the export line

    model, saver, x = Classifier(), ModelCheckpoint(tmp_path), class_rows(151, 3)[0]
    callback = ConformalCallback(cp.SureEnough(), calibrator=cp.PlattScaling())
    trainer = quiet_trainer(callback, saver, logger=CSVLogger(tmp_path))
    trainer.fit(model, datamodule=Data())
    wrapped = cp.ConformalModel(model, cp.SureEnough(), calibrator=cp.PlattScaling())
    answer = wrapped.fit(Data().calibration_dataloader())(x)
    assert list(answer) == ["logits", "probs", "accepted"]
    assert_coverage(answer["accepted"], 101, 0.2)

    (logged,) = trainer.test(model, datamodule=Data(), verbose=False)
    assert logged["conformal/accepted_share"] == pytest.approx(answer["accepted"].float().mean())
    assert "conformal/coverage" not in logged
    assert len(list(tmp_path.rglob("conformal_accepted_share.png"))) == 1
    torch.testing.assert_close(trainer.predict(model, loader(x, batch_size=151))[0], answer)
    served = cp.ConformalModel.from_checkpoint(saver.best_model_path, Classifier())
    for twin in (served, pickle.loads(pickle.dumps(served)), exported(served, x[:5], {}).module()):
        torch.testing.assert_close(twin(x), answer)
