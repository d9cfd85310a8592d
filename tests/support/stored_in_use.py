"""Pickles of public names by reference, and of objects in the middle of their use.

``python -m tests.support.stored_in_use FILE`` wrote ``fixtures/format_1_in_use.pt`` with the code
of 63ba826, and ``fixtures/format_2_in_use.pt`` with that of f349291. They are never written again.
"""

import importlib
import io
import pickle
import sys
import warnings

import torch
from lightning.pytorch import Callback, Trainer
from torch import nn
from torch.distributions import AffineTransform
from torch.utils.data import DataLoader, IterableDataset

import torchcp_lite as cp
from tests.support.data import class_rows, line_rows, loader
from tests.support.modules import Classifier, quiet_trainer
from torchcp_lite.callbacks import ConformalCallback

PUBLIC_MODULES = ("", ".callbacks", ".metrics", ".plots", ".report", ".scores")


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*class_rows(100, 1), strict=True)


class WithNewTrainer(pickle.Pickler):
    """Leaves out the Trainer's own state, which only one version of Lightning could open."""

    def reducer_override(self, item):
        return (quiet_trainer, ()) if isinstance(item, Trainer) else NotImplemented


def dumps(item):
    file = io.BytesIO()
    WithNewTrainer(file).dump(item)
    return file.getvalue()


class Pickler(Callback):
    """Pickles the other callback during a fit, and the module during predict."""

    def on_train_epoch_end(self, trainer, module):
        self.callback = dumps(trainer.callbacks[0])

    def on_predict_batch_end(self, trainer, module, outputs, batch, *_):
        self.module = dumps((module, batch, outputs))


def public_names():
    modules = [importlib.import_module(f"torchcp_lite{name}") for name in PUBLIC_MODULES]
    return {(m.__name__, name): getattr(m, name) for m in modules for name in m.__all__}


def _pickles():
    yield "names", dumps(public_names())

    model, pickler = Classifier(), Pickler()
    callback = ConformalCallback(cp.SplitConformal(cp.LAC()))
    trainer = quiet_trainer(callback, pickler, limit_val_batches=2)
    trainer.fit(model, loader(*class_rows(60, 0)), DataLoader(Stream(), batch_size=30))
    yield "callback during fit", pickler.callback
    yield "callback after a fit on a stream", dumps(callback)

    if hasattr(cp, "ConformalDistribution"):
        trainer.predict(model, loader(*class_rows(5, 2)))
        yield "module during predict", pickler.module
        x, y = line_rows(60, 0)
        rule, units = cp.ConformalDistribution(cp.Residual()), AffineTransform(1.0, 2.0)
        wrapped = cp.ConformalModel(nn.Linear(x.shape[1], 1), rule, inverse_transform=units)
        distribution = wrapped.fit([(x, y)]).distribution(x[:5])
        yield "distribution in other units", dumps((distribution, distribution.mean))


if __name__ == "__main__":
    from tests.support import stored_in_use  # so that the pickles do not name __main__

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    stored = {
        name: torch.tensor(list(data), dtype=torch.uint8) for name, data in stored_in_use._pickles()
    }
    torch.save(stored, sys.argv[1])
