"""Each of several test or validation loaders is measured on its own."""

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader

import torchcp_lite as cp
from tests.support import styles
from tests.support.by_hand import NEW, TRUTH, X, Y
from tests.support.callbacks import lac
from tests.support.data import class_rows, loader
from tests.support.modules import Classifier, quiet_trainer
from torchcp_lite import metrics


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle"])
def test_loaders_whose_batches_are_merged_are_each_measured(mode):
    class Merged(Classifier):
        def test_step(self, batch, index):
            self.log("loss", sum(self.loss(self(x), y) for x, y in batch.values()), batch_size=1)

        validation_step = test_step

    model, parts = Merged(), {"a": loader(NEW, TRUTH), "b": loader(NEW[:40], TRUTH[:40])}
    trainer = quiet_trainer(lac(dataloader=loader(X, Y), log_validation=True))
    trainer.fit(model, loader(*class_rows(64, 0)), CombinedLoader(parts, mode))
    logged = dict(trainer.callback_metrics)
    trainer.test(model, CombinedLoader(parts, mode), verbose=False)
    logged |= trainer.callback_metrics
    for index, count in enumerate([151, 40]):
        expected = metrics.log_loss(model.eval()(NEW[:count]), TRUTH[:count], from_logits=True)
        for name in ("val_log_loss", "log_loss"):
            torch.testing.assert_close(logged[f"conformal/{name}/dataloader_idx_{index}"], expected)


@pytest.mark.parametrize("step", ["batch, index, dataloader_idx=0", "dataloader_iter"])
def test_a_test_loader_without_labels_is_left_out(step):
    model = styles.taking(styles.one)
    body = "next(dataloader_iter)" if "iter" in step else "None"
    type(model).test_step = eval(f"lambda self, {step}: {body}")
    trainer = quiet_trainer(lac(dataloader=loader(X, Y)))
    with pytest.warns(cp.CalibrationWarning, match="Test loader 1 gave no labelled samples"):
        trainer.test(model, [loader(NEW, TRUTH), loader(NEW)], verbose=False)
    assert 0.7 < trainer.callback_metrics["conformal/coverage/dataloader_idx_0"] <= 1
