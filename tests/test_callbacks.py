"""The callbacks in one process: data, early failure, test, predict and Trainer settings."""

import itertools

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import torchcp_lite as cp
from torchcp_lite import metrics as m
from torchcp_lite.callbacks import CalibrationCallback, ConformalCallback

from .data import assert_same_state, dense_logits, loader
from .modules import (
    Classifier,
    Data,
    Regressor,
    Steps,
    class_rows,
    classifier_net,
    line_rows,
    quiet_trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore:The model is no better")


def aps(**options):
    return ConformalCallback(
        cp.SplitConformal(cp.APS()), calibrator=cp.TemperatureScaling(), **options
    )


def lac(**options):
    return ConformalCallback(cp.SplitConformal(cp.LAC()), **options)


def cqr(**options):
    return ConformalCallback(cp.SplitConformal(cp.CQR()), head=cp.QuantileHead(), **options)


def reference(model, rows=None):
    wrapped = cp.ConformalModel(
        model, cp.SplitConformal(cp.APS()), calibrator=cp.TemperatureScaling()
    )
    return wrapped.fit(rows or Data().calibration_dataloader())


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


def test_the_order_of_data_sources():
    class Provider(Classifier):
        def calibration_dataloader(self):
            return loader(*class_rows(77, 5))

    def rows_used(callback, **data):
        quiet_trainer(callback).fit(Provider(), **data)
        return callback.rule.fit_metadata["rows"]

    assert rows_used(lac(dataloader=loader(*class_rows(33, 6))), datamodule=Data()) == 33
    assert rows_used(lac(), datamodule=Data()) == 201
    assert rows_used(lac(), train_dataloaders=Data().train_dataloader()) == 77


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


def test_test_samples_that_are_calibration_samples_are_pointed_out():
    rows, model = loader(X, Y), Classifier()
    trainer = quiet_trainer(lac(dataloader=DataLoader(rows.dataset, 16)))
    with pytest.warns(cp.CalibrationWarning, match="also calibration samples"):
        trainer.test(model, rows, verbose=False)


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


def test_batch_transfer_hooks_run_but_do_not_augment():
    class Hooked(Data):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            noise = torch.randn_like(batch[0]) if self.trainer.training else 0
            return 2 * batch[0] + noise, batch[1]

    model, callback = Classifier(), aps()
    quiet_trainer(callback).fit(model, datamodule=Hooked())
    x, y = class_rows(201, 2)
    assert_same_state(callback.wrap(model), reference(model, loader(2 * x, y)))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_calibration_sees_what_prediction_gives_at_any_precision(precision):
    model, callback = Classifier(), lac()
    trainer = quiet_trainer(callback, aps(name="other"), precision=precision)
    trainer.fit(model, datamodule=Data())
    logits = torch.cat(
        [b["conformal"]["logits"] for b in trainer.predict(model, Data().calibration_dataloader())]
    )
    expected = cp.SplitConformal(cp.LAC()).fit(logits, class_rows(201, 2)[1])
    assert callback.rule.threshold == expected.threshold
    assert torch.equal(logits, logits.bfloat16().to(logits.dtype)) == precision.startswith("bf16")
    assert 0.75 < trainer.test(model, datamodule=Data(), verbose=False)[0]["conformal/coverage"] < 1


def test_regression_targets_are_not_rounded_to_the_trainers_precision():
    model, x = Regressor(), torch.zeros(20, 3)
    nn.init.zeros_(model.net[2].weight), nn.init.zeros_(model.net[2].bias)
    callback = ConformalCallback(
        cp.SplitConformal(cp.Residual()), dataloader=loader(x, torch.full((20,), 1234.567))
    )
    trainer = quiet_trainer(callback, precision="bf16-true")
    (logged,) = trainer.test(model, loader(x, torch.tensor([1234.5, 1234.6] * 10)), verbose=False)
    assert float(callback.rule.threshold) == pytest.approx(1234.567)
    assert logged["conformal/coverage"] == 0.5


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


class Stream(IterableDataset):
    def __init__(self, *tensors):
        self.tensors = tensors

    def __iter__(self):
        return zip(*self.tensors, strict=True)


def test_limits_several_loaders_and_iterable_data_sets():
    model, callback = Classifier(), lac(dataloader=DataLoader(Stream(*class_rows(201, 2)), 32))
    trainer = quiet_trainer(
        callback, limit_train_batches=1, limit_val_batches=0, limit_test_batches=2
    )
    trainer.fit(model, datamodule=Data())
    assert callback.rule.fit_metadata["rows"] == 201
    rows = [class_rows(100, 7), class_rows(100, 8)]
    logged = trainer.test(
        model, [loader(*rows[0]), DataLoader(Stream(*rows[1]), 32)], verbose=False
    )
    for index, (x, y) in enumerate(rows):
        expected = m.coverage(callback.wrap(model)(x[:64])["sets"], y[:64])
        assert logged[index][f"conformal/coverage/dataloader_idx_{index}"] == expected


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


class PassThrough(L.LightningModule):
    def forward(self, x):
        return x

    def test_step(self, batch, index):
        pass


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


def test_a_modules_own_setup_is_never_run_again():
    class Building(Classifier):
        def setup(self, stage):
            if stage == "fit":
                raise AssertionError("this would rebuild the layers")

        def calibration_dataloader(self):
            return self.built_in_setup

    with pytest.raises(ValueError, match="every stage of the module's setup"):
        quiet_trainer(lac()).test(Building(), loader(X, Y))


def test_an_endless_validation_stream_keeps_the_trainers_limit():
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.cycle(zip(*class_rows(500, 1), strict=True))

    callback = lac()
    with pytest.warns(cp.CalibrationWarning, match="validation loader"):
        quiet_trainer(callback, limit_val_batches=5).fit(
            Classifier(), loader(X, Y), DataLoader(Endless(), 10)
        )
    assert callback.rule.fit_metadata["rows"] == 50


def test_rare_counts_are_not_taken_for_class_labels():
    counts = torch.tensor([0, 0, 0, 0, 1] * 10 + [3, 2])
    callback = ConformalCallback(
        cp.SplitConformal(cp.Residual()), dataloader=loader(line_rows(52, 0)[0], counts)
    )
    quiet_trainer(callback).fit(Regressor(), datamodule=Data(line_rows))
    assert callback.rule.fit_metadata["rows"] == 52


def test_groups_may_be_there_for_the_metrics_alone():
    model, trainer = Classifier(), quiet_trainer(lac(dataloader=Data().calibration_dataloader()))
    batches = DataLoader([{"inputs": X, "target": Y, "groups": Y}], batch_size=None)
    assert "conformal/worst_group_coverage" in trainer.test(model, batches, verbose=False)[0]
    assert trainer.predict(model, batches)[0]["sets"].shape == (64, 3)
