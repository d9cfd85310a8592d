"""The metrics that a callback logs in a test and in validation."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import torchcp_lite as cp
from tests.support.assertions import weak_model_is_allowed
from tests.support.callbacks import cqr, lac
from tests.support.counting import count_rows
from tests.support.data import Counted, class_rows, dense_logits, line_rows, loader
from tests.support.modules import Classifier, Data, PassThrough, Regressor, quiet_trainer
from torchcp_lite import metrics as m
from torchcp_lite.callbacks import ConformalCallback

pytestmark = weak_model_is_allowed

X, Y = class_rows(64, 0)


def test_groups_and_classes_are_logged():
    def batch_fn(batch):
        return {"inputs": batch[0], "target": batch[1], "groups": batch[0][:, 3] > 0}

    model = Classifier()
    callback = ConformalCallback(cp.SplitConformal(cp.LAC(), by_class=True), batch_fn=batch_fn)
    trainer, (x, y) = quiet_trainer(callback), class_rows(151, 3)
    (logged,) = trainer.test(model, datamodule=Data(), verbose=False)
    sets = torch.cat([batch["sets"] for batch in trainer.predict(model, loader(x, y))])
    assert logged["conformal/worst_class_coverage"] == m.class_coverage(sets, y)
    assert logged["conformal/worst_group_coverage"] == m.group_coverage(sets, y, x[:, 3] > 0)


def test_segmentation_logs_its_risk():
    logits, labels = dense_logits(120)
    labels = labels.masked_fill(torch.rand(labels.shape) < 0.2, 255)
    rule, model = cp.RiskControl(cp.LAC(), cp.miscoverage_rate, ignore_index=255), PassThrough()
    callback = ConformalCallback(
        rule, calibrator=cp.VectorScaling(), dataloader=loader(logits[:80], labels[:80])
    )
    (logged,) = quiet_trainer(callback).test(model, loader(logits[80:], labels[80:]), verbose=False)
    expected = cp.miscoverage_rate(
        callback.wrap(model)(logits[80:])["sets"], labels[80:], 255
    ).mean()
    assert logged["conformal/risk"] == pytest.approx(float(expected))


def test_metrics_work_in_self_log():
    class Logging(Classifier):
        def __init__(self):
            super().__init__()
            self.ece = m.ExpectedCalibrationError(from_logits=True)

        def validation_step(self, batch, index):
            self.ece(self(batch[0]), batch[1])
            self.log("ece", self.ece)

    model, trainer = Logging(), quiet_trainer(max_epochs=2)
    trainer.fit(model, datamodule=Data())
    x, y = class_rows(64, 1)
    expected = m.expected_calibration_error(model.eval()(x), y, from_logits=True)
    torch.testing.assert_close(trainer.callback_metrics["ece"], expected)


def test_groups_may_be_there_for_the_metrics_alone():
    model, trainer = Classifier(), quiet_trainer(lac(dataloader=Data().calibration_dataloader()))
    batches = DataLoader([{"inputs": X, "target": Y, "groups": Y}], batch_size=None)
    assert "conformal/worst_group_coverage" in trainer.test(model, batches, verbose=False)[0]
    assert trainer.predict(model, batches)[0]["sets"].shape == (64, 3)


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
