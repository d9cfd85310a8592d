"""The callbacks measure from the steps that the Trainer runs anyway."""

import logging
import math

import pytest
import torch
from hydra.utils import instantiate
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from omegaconf import OmegaConf
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import torchcp_lite as cp
from torchcp_lite import metrics as m
from torchcp_lite.callbacks import CalibrationCallback, ConformalCallback

from . import styles
from .data import loader
from .modules import Classifier, Data, Regressor, class_rows, line_rows, quiet_trainer
from .test_callbacks import aps, cqr, lac

pytestmark = pytest.mark.filterwarnings("ignore:The model is no better")


class Counted(TensorDataset):
    loads = 0

    def __getitem__(self, index):
        self.loads += 1
        return super().__getitem__(index)


def count_rows(layer):
    seen = []
    layer.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    return seen


class Testing(Regressor):
    __test__ = False

    def test_step(self, batch, index):
        self.log("loss", self.loss(self(batch[0]), batch[1]))


class AugmentsOddBatches(styles.CallsSelf):
    def test_step(self, batch, batch_idx):
        cross_entropy(self(batch[0] + batch_idx % 2), batch[1])


@pytest.mark.parametrize(
    ("style", "make", "rows", "again"),
    [
        (styles.CallsSelf, aps, class_rows, 32),
        (styles.CallsNet, aps, class_rows, 32),
        (styles.Template, lambda **o: CalibrationCallback(cp.PlattScaling(), **o), class_rows, 32),
        (styles.Reshapes, aps, class_rows, 32),
        (styles.EditsItsBatch, aps, class_rows, 32),
        (styles.NoForward, aps, class_rows, 32),
        (Testing, cqr, line_rows, 32),
        (AugmentsOddBatches, aps, class_rows, 96),
        (styles.LogSoftmax, aps, class_rows, 151),
    ],
)
def test_a_test_is_one_pass_with_the_results_of_a_pass_of_our_own(style, make, rows, again):
    model, callback, data = style(), make(dataloader=loader(*rows(201, 2))), Counted(*rows(151, 3))
    trainer = quiet_trainer(callback)
    trainer.test(model, loader(*rows(3, 4)), verbose=False)
    seen = count_rows(model.net[-1])
    (logged,) = trainer.test(model, DataLoader(data, 32), verbose=False)
    assert (data.loads, sum(seen)) == (151, 151 + again)

    class Unwatchable(style):
        def test_step(self, dataloader_iter):
            next(dataloader_iter)

    model.__class__ = Unwatchable
    (own,) = quiet_trainer(callback).test(model, DataLoader(data, 32), verbose=False)
    assert data.loads == 3 * 151
    assert {key: logged[key] for key in own} == pytest.approx(own, rel=1e-6)


def test_two_callbacks_share_the_one_pass():
    model, trainer = styles.Template(), quiet_trainer(lac(), aps(name="other"))
    trainer.predict(model, datamodule=Data())
    seen = count_rows(model.net[-1])
    trainer.test(model, datamodule=Data(), verbose=False)
    assert sum(seen) == 151 + 2 * 32  # each compares the first batch with a call of its own


def test_an_output_fn_is_not_taken_for_idle_because_it_was_on_one_batch():
    x, y = class_rows(64, 3)
    x = torch.cat([x[:32], 500 * x[32:]])
    model, callback = styles.CallsSelf(), lac(output_fn=lambda module, x: module(x).clamp(-9, 9))
    trainer = quiet_trainer(callback)
    trainer.predict(model, datamodule=Data())
    (logged,) = trainer.test(model, loader(x, y), verbose=False)
    expected = cross_entropy(model.eval()(x).clamp(-9, 9), y).item()
    assert logged["conformal/log_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_step_that_fails_leaves_no_trace():
    class Failing(styles.CallsSelf):
        def test_step(self, batch, batch_idx):
            raise InterruptedError(self(batch[0]))

    model = Failing()
    with pytest.raises(InterruptedError):
        quiet_trainer(lac(), lac(name="other")).test(model, datamodule=Data())
    assert not any({"forward", "test_step"} & set(vars(part)) for part in model.modules())
    assert not torch.overrides.has_torch_function((torch.ones(1),))


class CountedData(Data):
    def __init__(self, rows=class_rows):
        super().__init__(rows)
        self.held_out, self.validation = Counted(*rows(201, 2)), Counted(*rows(99, 1))

    def calibration_dataloader(self):
        return DataLoader(self.held_out, 32)

    def val_dataloader(self):
        return DataLoader(self.validation, 32)


def test_validation_metrics_come_from_the_validation_rows_alone(tmp_path):
    class PeekingCheckpoint(ModelCheckpoint):
        def on_train_end(self, trainer, module):
            self.seen = data.held_out.loads, data.validation.loads, sum(rows), callback.state_dict()

    model, callback, data = Classifier(), lac(log_validation=True), CountedData()
    saver, rows = (
        PeekingCheckpoint(tmp_path, monitor="conformal/val_set_size"),
        count_rows(model.net[-1]),
    )
    stopping = EarlyStopping("conformal/val_log_loss", patience=9)
    trainer = quiet_trainer(saver, stopping, callback, max_epochs=3, num_sanity_val_steps=0)
    trainer.fit(model, datamodule=data)
    # Before training one batch is tried, 16 samples are fetched twice, and all are digested.
    # Each epoch's first validation batch is run again.
    assert saver.seen == (32 + 2 * 16 + 201, 3 * 99, 3 * (128 + 99 + 32) + 32, {})
    x, y = class_rows(99, 1)
    logits = model.eval()(x).detach()
    expected = {
        "ece": m.expected_calibration_error(logits, y, from_logits=True),
        "brier": m.brier_score(logits, y, from_logits=True),
        "log_loss": cross_entropy(logits, y),
        "set_size": m.set_size(cp.SplitConformal(cp.LAC()).fit(logits, y)(logits)),
    }
    found = {name: trainer.callback_metrics[f"conformal/val_{name}"] for name in expected}
    torch.testing.assert_close(found, expected)
    assert saver.best_model_score <= expected["set_size"]


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_validation_widths_are_those_of_the_targets_as_they_are(precision):
    callback = ConformalCallback(cp.SplitConformal(cp.Residual()), log_validation=True)
    model, (x, y) = Regressor(), line_rows(99, 1)
    trainer = quiet_trainer(callback, cqr(name="cqr", log_validation=True), precision=precision)
    (logged,) = trainer.validate(model, loader(x, y + 1000), verbose=False)
    residuals = (y + 1000 - model(x.to(model.dtype))[:, 0].float()).abs()
    width = 2 * residuals.kthvalue(90).values.item()
    assert logged["conformal/val_interval_width"] == pytest.approx(width, rel=1e-5)
    assert 0 < logged["cqr/val_interval_width"] < width
    assert callback.state_dict() == {}
    assert not callback.rule.fitted


def test_a_diverged_epoch_logs_nan():
    model = Classifier()
    torch.nn.init.constant_(model.net[4].bias, math.nan)
    (logged,) = quiet_trainer(lac(log_validation=True)).validate(
        model, datamodule=Data(), verbose=False
    )
    assert [math.isnan(v) for k, v in logged.items() if "conformal" in k] == [True] * 4


CONFIG = """
_target_: torchcp_lite.callbacks.ConformalCallback
rule:
  _target_: torchcp_lite.SplitConformal
  score: {_target_: torchcp_lite.LAC}
  class_weights: WEIGHTS
calibrator:
  _target_: torchcp_lite.Chain
  calibrators:
    - {_target_: torchcp_lite.UndersamplingCorrection, keep_rate: [0.5, 1, 1]}
    - {_target_: torchcp_lite.AutoCalibration, candidates: [{_target_: torchcp_lite.PlattScaling}]}
class_names: NAMES
"""


@pytest.mark.parametrize(
    ("weights", "names"), [("[3, 2, 1]", "[a, b, c]"), ("{2: 1, 0: 3, 1: 2}", "{1: b, 0: a, 2: c}")]
)
def test_hydras_lists_and_mappings(weights, names, tmp_path):
    config = OmegaConf.create(CONFIG.replace("WEIGHTS", weights).replace("NAMES", names))
    callback, saver = (
        instantiate(config, dataloader=[loader(*class_rows(201, 2))]),
        ModelCheckpoint(tmp_path),
    )
    quiet_trainer(callback, saver).fit(Classifier(), Data().train_dataloader())
    served = cp.ConformalModel.from_checkpoint(saver.best_model_path, Classifier())
    assert (served.rule.class_weights, callback.class_names) == ([3, 2, 1], ["a", "b", "c"])
    with pytest.raises(TypeError, match="mapping from 0"):
        cp.SplitConformal(cp.LAC(), class_weights=OmegaConf.create({"cat": 1, "dog": 2}))


def test_a_test_says_how_to_keep_the_calibration_that_it_made(tmp_path, caplog):
    quiet_trainer(saver := ModelCheckpoint(tmp_path)).fit(Classifier(), datamodule=Data())
    trainer, kept = quiet_trainer(callback := lac()), tmp_path / "kept.ckpt"
    with caplog.at_level(logging.INFO, "torchcp_lite"):
        trainer.test(
            Classifier(), datamodule=Data(), ckpt_path=saver.best_model_path, verbose=False
        )
        trainer.save_checkpoint(kept)
        quiet_trainer(lac()).test(Classifier(), datamodule=Data(), ckpt_path=kept, verbose=False)
    assert caplog.text.count("trainer.save_checkpoint(") == 1
    assert (
        cp.ConformalModel.from_checkpoint(kept, Classifier()).rule.threshold
        == callback.rule.threshold
    )
