"""The callbacks in one process: fit, early failure, test, predict and Trainer settings."""

import logging

import lightning as L
import pytest
import pytorch_lightning
import torch
from hydra.utils import instantiate
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader

import torchcp_lite as cp
from tests.support.assertions import assert_same_state, weak_model_is_allowed
from tests.support.callbacks import aps, cqr, lac, reference
from tests.support.data import class_rows, line_rows, loader
from tests.support.modules import Classifier, Data, Regressor, Steps, classifier_net, quiet_trainer
from torchcp_lite import metrics as m
from torchcp_lite.callbacks import CalibrationCallback, ConformalCallback

pytestmark = weak_model_is_allowed


def test_fit_test_and_predict():
    model, callback = Classifier(), aps()
    trainer = quiet_trainer(callback, max_epochs=2)
    trainer.fit(model, datamodule=Data())
    expected = reference(model)
    assert_same_state(callback.wrap(model), expected)

    (logged,) = trainer.test(model, datamodule=Data(), verbose=False)
    x, y = class_rows(151, 3)
    answer = expected(x)
    values = {
        "accuracy": (answer["probs"].argmax(1) == y).float().mean(),
        "ece": m.expected_calibration_error(answer["probs"], y),
        "ece_uncalibrated": m.expected_calibration_error(model.eval()(x).softmax(1), y),
        "brier": m.brier_score(answer["probs"], y),
        "log_loss": m.log_loss(answer["probs"], y),
        "coverage": m.coverage(answer["sets"], y),
        "set_size": m.set_size(answer["sets"]),
        "empty_rate": m.empty_rate(answer["sets"]),
        "worst_class_coverage": m.class_coverage(answer["sets"], y),
    }
    assert logged == pytest.approx(
        {f"conformal/{k}": float(v) for k, v in values.items()}, abs=1e-6
    )

    for rows in (loader(x, y), loader(x), DataLoader(x, 32)):
        batches = trainer.predict(model, rows)
        assert list(batches[0]) == ["logits", "probs", "sets"]
        torch.testing.assert_close(
            torch.cat([batch["probs"] for batch in batches]), answer["probs"]
        )
    assert "predict_step" not in vars(model)
    assert "save_checkpoint" not in vars(trainer)


def test_the_wrapper_that_predict_made_serves_with_gradients_too():
    model, callback, x = Regressor(), cqr(), line_rows(40, 4)[0][:32]
    batches = quiet_trainer(callback).predict(model, datamodule=Data(line_rows))
    torch.testing.assert_close(callback.wrap(model)(x), batches[0])


class Lazy(Classifier):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Dropout(), nn.LazyLinear(3))


@pytest.mark.parametrize(("kind", "workers"), [(Classifier, 0), (Classifier, 1), (Lazy, 0)])
def test_training_is_bit_for_bit_the_same(kind, workers):
    def train(*callbacks):
        torch.manual_seed(1)
        options = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
        model, rows = (
            kind(),
            (loader(*class_rows(128, 0), shuffle=True), loader(*class_rows(64, 1), **options)),
        )
        quiet_trainer(*callbacks, max_epochs=2, num_sanity_val_steps=0).fit(model, *rows)
        return model, torch.get_rng_state()

    plain, state = train()
    with pytest.warns(cp.CalibrationWarning, match="validation loader.*approximate"):
        model, other_state = train(aps())
    assert_same_state(model, plain)
    assert torch.equal(state, other_state)
    assert [part.training for part in model.modules()] == [
        part.training for part in plain.modules()
    ]


class NeverTrained(Classifier):
    def training_step(self, batch, index):
        raise AssertionError("training started")


X, Y = class_rows(64, 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lac, "found no calibration data"),
        (lambda: lac(dataloader=[]), "no samples"),
        (lambda: lac(dataloader=[(X, (Y, None))]), "def batch_fn"),
        (lambda: lac(dataloader=loader(X, Y + 1)), "outside the classes"),
        (lambda: lac(dataloader=loader(X, Y), from_logits=False), "from_logits=True"),
        (lambda: lac(dataloader=iter(loader(X, Y))), "used up"),
        (
            lambda: ConformalCallback(cp.SplitConformal(cp.Residual()), dataloader=loader(X, Y)),
            "LAC or APS",
        ),
        (lambda: cqr(dataloader=loader(X, Y)), "LAC or APS"),
        (
            lambda: ConformalCallback(
                cp.RiskControl(cp.LAC(), cp.miscoverage_rate, 0.01), dataloader=loader(X, Y)
            ),
            "99 samples are needed",
        ),
        (lambda: CalibrationCallback(cp.VennAbers(), dataloader=loader(X, Y)), "binary"),
    ],
)
def test_a_set_up_that_cannot_work_fails_before_training(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quiet_trainer(make()).fit(NeverTrained(), Data().train_dataloader())


class Staged(Data):
    def setup(self, stage):
        if stage == "fit":
            self.held_out = super().calibration_dataloader()

    def calibration_dataloader(self):
        return self.held_out


@pytest.mark.parametrize("stage", ["test", "predict"])
@pytest.mark.parametrize("data", [Data, Staged])
def test_a_trained_model_is_calibrated_without_fit(stage, data):
    model, callback = Classifier(), aps()
    with pytest.raises(cp.NotFittedError, match=r"trainer\.fit"):
        callback.wrap(model)
    with pytest.raises(cp.NotFittedError, match="no data to calibrate on"):
        getattr(quiet_trainer(callback), stage)(model, loader(X, Y))
    getattr(quiet_trainer(callback), stage)(model, datamodule=data())
    assert_same_state(callback.wrap(model), reference(model))


def test_a_users_own_predict_step_is_left_alone_and_can_wrap():
    callback = lac()

    class Own(Classifier):
        def predict_step(self, batch, index):
            return callback.wrap(self)(batch[0], alpha=0.5)["sets"].sum(1)

    model = Own()
    sizes = torch.cat(quiet_trainer(callback).predict(model, datamodule=Data()))
    assert torch.equal(sizes, callback.wrap(model)(class_rows(40, 4)[0], alpha=0.5)["sets"].sum(1))


def test_two_callbacks_may_share_a_calibrator_object():
    shared, model = cp.TemperatureScaling(), Classifier()
    first, second = (
        CalibrationCallback(shared),
        ConformalCallback(cp.SplitConformal(cp.APS()), calibrator=shared),
    )
    trainer = quiet_trainer(first, second)
    trainer.fit(model, datamodule=Data())
    assert_same_state(second.wrap(model), reference(model))
    batch = trainer.predict(model, datamodule=Data())[0]
    alone = cp.CalibratedModel(model, cp.TemperatureScaling()).fit(Data().calibration_dataloader())
    torch.testing.assert_close(batch["calibration"], alone(class_rows(40, 4)[0][:32]))
    assert "sets" in batch["conformal"]
    assert len(trainer.test(model, datamodule=Data(), verbose=False)[0]) == 5 + 9


@pytest.mark.parametrize(
    ("head_loader", "precision"), [(None, "32-true"), ("train", "bf16-true"), (None, "bf16-mixed")]
)
def test_a_quantile_head_is_fitted_inside_test(head_loader, precision):
    model, callback, data = Regressor(), cqr(head_loader=head_loader), Data(line_rows)
    trainer = quiet_trainer(callback, precision=precision)
    (logged,) = trainer.test(model, datamodule=data, verbose=False)
    intervals = torch.cat(
        [batch["intervals"] for batch in trainer.predict(model, data.test_dataloader())]
    )
    y = line_rows(151, 3)[1]
    expected = (
        m.coverage(intervals, y),
        m.interval_width(intervals),
        m.interval_score(intervals, y, 0.1),
    )
    names = [f"conformal/{name}" for name in ("coverage", "interval_width", "interval_score")]
    assert logged == pytest.approx(dict(zip(names, map(float, expected), strict=True)), rel=1e-5)
    assert callback.rule.fit_metadata["rows"] == (201 if head_loader else 101)


@pytest.mark.slow
def test_a_compiled_module():
    model, callback, data = Regressor(), cqr(), Data(line_rows)
    compiled, trainer = torch.compile(model, backend="eager"), quiet_trainer(callback)
    trainer.fit(compiled, datamodule=data)
    intervals = trainer.predict(compiled, datamodule=data)[0]["intervals"]
    plain = Regressor()
    plain.load_state_dict(model.state_dict())
    expected = cp.ConformalModel(plain, cp.SplitConformal(cp.CQR()), head=cp.QuantileHead())
    x = line_rows(40, 4)[0][:32]
    torch.testing.assert_close(
        intervals, expected.fit(data.calibration_dataloader())(x)["intervals"]
    )
    torch.testing.assert_close(intervals, callback.wrap(compiled)(x)["intervals"])


def test_fast_dev_run_is_quick_and_its_calibration_is_not_reused():
    model, callback = Classifier(), lac()
    trainer = quiet_trainer(callback, fast_dev_run=True)
    trainer.fit(model, datamodule=Data())
    assert "conformal/coverage" in trainer.test(model, datamodule=Data(), verbose=False)[0]
    assert callback.rule.fit_metadata["rows"] == 64
    quiet_trainer(callback).test(model, datamodule=Data(), verbose=False)
    assert callback.rule.fit_metadata["rows"] == 201


def test_a_prediction_writer_gets_the_sets():
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            self.sets = torch.cat([batch["sets"] for batch in predictions])

    writer, callback, model = Writer("epoch"), lac(), Classifier()
    quiet_trainer(writer, callback).predict(model, datamodule=Data(), return_predictions=False)
    assert torch.equal(writer.sets, callback.wrap(model)(class_rows(40, 4)[0])["sets"])


def test_the_other_import_name(tmp_path):
    class Old(Steps, pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.loss = classifier_net(), nn.CrossEntropyLoss()

    model, callback = Old(), aps(dataloader=Data().calibration_dataloader())
    saver = pytorch_lightning.callbacks.ModelCheckpoint(tmp_path)
    trainer = quiet_trainer(callback, saver, package=pytorch_lightning)
    trainer.fit(model, Data().train_dataloader())
    assert isinstance(callback, L.Callback)
    assert isinstance(callback, pytorch_lightning.Callback)
    assert "conformal/coverage" in trainer.test(model, loader(X, Y), verbose=False)[0]
    assert "sets" in trainer.predict(model, loader(X, Y))[0]
    assert_same_state(
        cp.ConformalModel.from_checkpoint(saver.best_model_path, Old()), reference(model)
    )


def test_rare_counts_are_not_taken_for_class_labels():
    counts = torch.tensor([0, 0, 0, 0, 1] * 10 + [3, 2])
    callback = ConformalCallback(
        cp.SplitConformal(cp.Residual()), dataloader=loader(line_rows(52, 0)[0], counts)
    )
    quiet_trainer(callback).fit(Regressor(), datamodule=Data(line_rows))
    assert callback.rule.fit_metadata["rows"] == 52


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
