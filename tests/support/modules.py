"""Small models and LightningModules that know nothing of the package, and data for them."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support.data import class_rows, loader

OLD_LIGHTNING = L.__version__.startswith("2.5.")


def quiet_trainer(*callbacks, package=L, **options):
    defaults = {
        "max_epochs": 1,
        "accelerator": "cpu",
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any("Checkpoint" in type(c).__name__ for c in callbacks),
    }
    return package.Trainer(callbacks=list(callbacks), **{**defaults, **options})


class Steps:
    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return self.loss(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(self(batch[0]), batch[1]), sync_dist=True)

    def test_step(self, batch, index, dataloader_idx=0):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def classifier_net():
    return nn.Sequential(
        nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3)
    )


class Classifier(Steps, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.loss = classifier_net(), nn.CrossEntropyLoss()


class KeepsAScale(Classifier):
    """Its predictions depend on something that is saved outside the state dict."""

    scale = 1.0

    def forward(self, x):
        return self.net(x) + self.scale * x[:, :3]

    def on_train_epoch_start(self):
        self.scale += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["scale"] = self.scale

    def on_load_checkpoint(self, checkpoint):
        self.scale = checkpoint["scale"]


class Regressor(Steps, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))

    def loss(self, output, y):
        return nn.functional.mse_loss(output[:, 0], y)


class Data(L.LightningDataModule):
    def __init__(self, rows=class_rows):
        super().__init__()
        self.rows = rows

    def train_dataloader(self):
        return loader(*self.rows(128, 0), shuffle=True)

    def val_dataloader(self):
        return loader(*self.rows(64, 1))

    def calibration_dataloader(self):
        return loader(*self.rows(201, 2))

    def test_dataloader(self):
        return loader(*self.rows(151, 3))

    def predict_dataloader(self):
        return loader(*self.rows(40, 4))


def validated_with_averaging(*callbacks, **options):
    """The callback's log loss of the last validation, and the step's own."""
    averaging = L.pytorch.callbacks.EMAWeightAveraging(decay=0.95)
    trainer = quiet_trainer(averaging, *callbacks, max_epochs=2, **options)
    trainer.fit(Classifier(), datamodule=Data())
    return [float(trainer.callback_metrics[k]) for k in ("conformal/val_log_loss", "val_loss")]


X, Y = class_rows(1000, 7)
ALL, TEST = TensorDataset(X, Y), loader(*class_rows(40, 8))


class Splitting(L.LightningDataModule):
    """``split`` gives the training set and the calibration set."""

    train = held_out = None

    def __init__(self, split, when="fit"):
        super().__init__()
        self.split, self.when = split, when

    def setup(self, stage):
        if self.when in (stage, "always") or (self.when == "once" and self.train is None):
            self.train, self.held_out = self.split()

    def train_dataloader(self):
        return DataLoader(self.train, 100, shuffle=True)

    def calibration_dataloader(self):
        return DataLoader(self.held_out, 100)

    def test_dataloader(self):
        return TEST


class PassThrough(L.LightningModule):
    def forward(self, x):
        return x

    def test_step(self, batch, index):
        pass


def convolutions():
    norm = nn.BatchNorm2d(4)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return nn.Sequential(nn.Conv2d(1, 4, 3), norm, nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))
