"""Weights that are averaged, swapped or pruned are calibrated as they are saved."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning
from torch import nn
from torch.nn.utils import prune

import torchcp_lite as cp
from tests.support.assertions import assert_coverage, assert_same_state, covered
from tests.support.by_hand import by_hand, fitted_and_tested
from tests.support.callbacks import lac
from tests.support.data import class_rows, loader
from tests.support.modules import (
    OLD_LIGHTNING,
    Classifier,
    Data,
    quiet_trainer,
    validated_with_averaging,
)
from torchcp_lite.callbacks import CalibrationCallback

X, Y = class_rows(300, 0)


def served_or_named(model, *callbacks, folder, fresh):
    saver = ModelCheckpoint(folder, save_top_k=-1)
    with pytest.warns(cp.CalibrationWarning, match="Training has finished") as caught:
        quiet_trainer(lac(), saver, *callbacks, max_epochs=3).fit(model, datamodule=Data())
    said = " ".join(str(warning.message) for warning in caught)
    unnamed = [path for path in sorted(folder.iterdir()) if path.name not in said]
    return [cp.ConformalModel.from_checkpoint(path, fresh()) for path in unnamed]


def test_checkpoints_from_before_pruning_are_named(tmp_path):
    def pruned():
        model = Classifier()
        for layer in (model.net[0], model.net[4]):
            prune.identity(layer, "weight")
        return model

    model = Classifier()
    pruning = ModelPruning(
        "l1_unstructured",
        [(model.net[0], "weight"), (model.net[4], "weight")],
        amount=lambda epoch: 0.5 * (epoch == 1),
        make_pruning_permanent=False,
        use_lottery_ticket_hypothesis=False,
    )
    assert len(served_or_named(model, pruning, folder=tmp_path, fresh=pruned)) == 2


class SwitchesItsWeights(Classifier):
    """As a schedule-free optimiser does, between the point that it trains and the one it serves."""

    anchors, switched = None, False

    def on_train_epoch_end(self):
        self.anchors = [torch.randn_like(parameter) for parameter in self.parameters()]

    def train(self, mode=True):
        if self.anchors and self.switched == mode:
            for parameter, anchor in zip(self.parameters(), self.anchors, strict=True):
                parameter.data.lerp_(anchor, 0.1 if mode else 1 - 1 / 0.9)
            self.switched = not mode
        return super().train(mode)


def test_a_train_method_that_switches_the_weights_is_named_and_test_then_serves(tmp_path):
    model = SwitchesItsWeights()
    served_or_named(model, folder=tmp_path, fresh=SwitchesItsWeights)
    quiet_trainer(callback := lac()).test(model.eval(), datamodule=Data(), verbose=False)
    assert callback.wrap(model)(X)["sets"].shape == (300, 3)


class Scale(cp.Calibrator):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()), requires_grad=False)

    def learn(self, data):
        self.scale.copy_(1 / data.values.std())

    def transform(self, logits):
        return logits * self.scale


def test_a_calibrator_that_learns_in_place_ends_with_the_fit_of_the_trained_weights(tmp_path):
    model, callback = Classifier(), CalibrationCallback(Scale())
    saver = ModelCheckpoint(tmp_path, monitor="val_loss", mode="max")
    quiet_trainer(callback, saver, max_epochs=3).fit(model, datamodule=Data())
    expected = 1 / model.eval()(class_rows(201, 2)[0]).std()
    torch.testing.assert_close(callback.calibrator.scale.data, expected.detach())


@pytest.mark.skipif(OLD_LIGHTNING, reason="this Lightning has no WeightAveraging")
def test_a_checkpoint_with_averaged_weights_is_tested_and_saved_with_those(tmp_path):
    from lightning.pytorch.callbacks import EMAWeightAveraging

    model, saver = Classifier(), ModelCheckpoint(tmp_path)
    trainer = quiet_trainer(lac(), EMAWeightAveraging(decay=0.95), saver, max_epochs=3)
    trainer.fit(model, datamodule=Data())
    averaged = Classifier.load_from_checkpoint(saver.best_model_path).eval()
    assert fitted_and_tested(trainer, model, ckpt_path="best") == pytest.approx(
        by_hand(averaged), rel=1e-5
    )
    trainer.save_checkpoint(tmp_path / "again.ckpt")
    served = cp.ConformalModel.from_checkpoint(tmp_path / "again.ckpt", Classifier())
    assert_same_state(served.model, averaged)


@pytest.mark.skipif(OLD_LIGHTNING, reason="this Lightning has no WeightAveraging")
def test_a_validation_pass_of_our_own_meets_the_averaged_weights():
    callback = lac(log_validation=True, batch_fn=tuple)  # with it, 16 bits need such a pass
    ours, theirs = validated_with_averaging(callback, precision="bf16-true")
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.parametrize("hook", ["on_test_start", "on_test_epoch_start", "on_predict_start"])
def test_weights_that_a_later_callback_swaps_in_are_calibrated(hook):
    model, averaged, rows = Classifier(), Classifier().state_dict(), class_rows(2000, 7)
    swap = type("Swap", (L.Callback,), {hook: lambda s, t, m: m.load_state_dict(averaged)})()
    trainer = quiet_trainer(lac(dataloader=loader(*class_rows(999, 8))), swap, max_epochs=4)
    trainer.fit(model, datamodule=Data())
    if "test" in hook:
        (logged,) = trainer.test(model, loader(*rows), verbose=False)
        hits = torch.arange(2000) < round(2000 * logged["conformal/coverage"])
    else:
        hits = covered(trainer.predict(model, loader(*rows, batch_size=2000))[0]["sets"], rows[1])
    assert_coverage(hits, 999)
