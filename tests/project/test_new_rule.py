"""A new rule is one file, and works everywhere without any other change."""

import importlib.util
import pickle

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import torchcp_lite as cp
from tests.support.assertions import assert_coverage
from tests.support.data import class_rows, loader
from tests.support.exporting import exported
from tests.support.modules import Classifier, Data, quiet_trainer
from tests.support.paths import ROOT
from torchcp_lite.callbacks import ConformalCallback


def test_a_new_rule_is_one_file(tmp_path, monkeypatch):
    name = "torchcp_lite.conformal.sure"
    spec = importlib.util.spec_from_file_location(name, ROOT / "tests" / "support" / "new_rule.py")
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
