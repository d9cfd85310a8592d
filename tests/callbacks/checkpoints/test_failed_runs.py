"""Once training has finished, no failure of the callback costs the user anything."""

import errno
import math
import multiprocessing
import os
import signal

import pytest
import torch
from lightning.pytorch import callbacks as lc
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

import torchcp_lite as cp
from tests.support.assertions import assert_same_state, weak_model_is_allowed
from tests.support.callbacks import aps, assert_carries_its_own, reference, weights_in
from tests.support.data import class_rows, loader
from tests.support.modules import Classifier, Data, quiet_trainer
from torchcp_lite.callbacks import CalibrationCallback

pytestmark = weak_model_is_allowed


class Diverges(Classifier):
    def training_step(self, batch, index):
        return super().training_step(batch, index) * (math.nan if self.current_epoch == 2 else 1)


class Later(lc.Callback):
    ran = False

    def on_fit_end(self, trainer, module):
        self.ran = True


def test_a_run_that_diverges_keeps_its_good_checkpoint(tmp_path):
    model, callback, later = Diverges(), aps(), Later()
    saver = lc.ModelCheckpoint(tmp_path / "best", monitor="val_loss")
    last = lc.ModelCheckpoint(tmp_path / "last")
    stop = lc.EarlyStopping("val_loss", patience=9)
    trainer = quiet_trainer(callback, later, stop, saver, last, max_epochs=9)
    with pytest.warns(cp.CalibrationWarning) as caught:
        trainer.fit(model, datamodule=Data())
    (message,) = [str(w.message) for w in caught if w.category is cp.CalibrationWarning]
    assert (
        f"the trained weights, {last.best_model_path}: BadSamplesError: The output is NaN"
        in message
    )
    assert later.ran
    assert model.net[0].weight.isnan().all()
    assert_carries_its_own(saver.best_model_path)

    rows, cause = loader(*class_rows(50, 9)), "could not be calibrated.*output is NaN"
    trainer.save_checkpoint(tmp_path / "again.ckpt")
    for use in (
        lambda: callback.wrap(model),
        lambda: cp.ConformalModel.from_checkpoint(last.best_model_path, Classifier()),
        lambda: cp.ConformalModel.from_checkpoint(tmp_path / "again.ckpt", Classifier()),
        lambda: quiet_trainer(aps()).test(Classifier(), rows, ckpt_path=last.best_model_path),
    ):
        with pytest.raises(cp.NotFittedError, match=cause):
            use()
    with pytest.raises(cp.NotFittedError):
        callback.rule(torch.zeros(1, 3))  # it does not answer with the best checkpoint's threshold
    with pytest.raises(ValueError, match="output is NaN"):
        trainer.predict(model, rows)
    assert trainer.test(model, rows, ckpt_path="best", verbose=False)[0]["conformal/coverage"] > 0.5


def test_one_callbacks_failure_leaves_the_others_and_can_be_mended(tmp_path):
    x, y = class_rows(201, 2)
    y[150] = 7
    broken, sound = aps(dataloader=loader(x, y)), CalibrationCallback(cp.TemperatureScaling())
    model, saver = Classifier(), lc.ModelCheckpoint(tmp_path, save_weights_only=True)
    trainer = quiet_trainer(broken, sound, saver)
    with pytest.warns(cp.CalibrationWarning, match=r"(?s)'conformal' left.*first is sample 150"):
        trainer.fit(model, datamodule=Data())
    served = cp.CalibratedModel.from_checkpoint(saver.best_model_path, Classifier())
    assert_same_state(served, sound.wrap(model))
    with pytest.raises(cp.NotFittedError, match="first is sample 150"):
        cp.ConformalModel.from_checkpoint(saver.best_model_path, Classifier())
    y[150] = class_rows(201, 2)[1][150]
    trainer.test(model, datamodule=Data(), ckpt_path="best", verbose=False)
    trainer.save_checkpoint(tmp_path / "mended.ckpt")
    assert_carries_its_own(tmp_path / "mended.ckpt")


def test_files_that_others_have_spoilt_are_named_and_left(tmp_path):
    class Spoils(lc.Callback):
        def on_train_end(self, trainer, module):
            cut, replaced, reshaped, _ = sorted((tmp_path / "run").iterdir())
            os.truncate(cut, 100)
            torch.save({**torch.load(replaced), "global_step": 99}, replaced)
            contents = torch.load(reshaped)
            contents["state_dict"]["net.4.bias"] = torch.zeros(9)
            torch.save(contents, reshaped)
            self.before = [path.read_bytes() for path in (cut, replaced)]

    model, callback, spoils = Classifier(), aps(), Spoils()
    saver = lc.ModelCheckpoint(tmp_path / "run", save_top_k=-1)
    causes = r"(?s)epoch=0.*Error.*epoch=1.*another writer.*epoch=2.*size mismatch"
    with pytest.warns(cp.CalibrationWarning, match=causes):
        quiet_trainer(callback, spoils, saver, max_epochs=4).fit(model, datamodule=Data())
    *spoilt, _, last = sorted((tmp_path / "run").iterdir())
    assert [path.read_bytes() for path in spoilt] == spoils.before
    assert_carries_its_own(last)
    assert_same_state(callback.wrap(model), reference(weights_in(last)))


def test_a_plugin_that_writes_elsewhere_is_reported(tmp_path):
    class Renames(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            super().save_checkpoint(checkpoint, f"{path}.gz")

    trainer = quiet_trainer(aps(), lc.ModelCheckpoint(tmp_path), plugins=[Renames()])
    with pytest.warns(cp.CalibrationWarning, match="wrote nothing under that path"):
        trainer.fit(Classifier(), datamodule=Data())


class FailingIO(TorchCheckpointIO):
    """Stops halfway through the second file that the callback writes."""

    def __init__(self, fail):
        self.fail, self.drafts = fail, 0

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, path)
        self.drafts += any("torchcp" in key for key in checkpoint["callbacks"])
        if self.drafts == 2:
            os.truncate(path, 100)
            self.fail()


def train_until(folder, *ours, **options):
    torch.manual_seed(0)
    model = Classifier()
    trainer = quiet_trainer(
        *ours, lc.ModelCheckpoint(folder, save_top_k=-1), max_epochs=3, **options
    )
    return model, lambda: trainer.fit(model, datamodule=Data())


def assert_nothing_lost(tmp_path, model=None):
    plain, fit = train_until(tmp_path / "plain")
    fit()
    for path in (tmp_path / "plain").iterdir():
        assert_same_state(weights_in(tmp_path / "run" / path.name), weights_in(path))
    if model is not None:
        assert_same_state(model, plain)
        assert len(list((tmp_path / "run").iterdir())) == 3


@pytest.mark.parametrize(
    ("error", "batches"), [(RuntimeError, 3), (RuntimeError, 12), (KeyboardInterrupt, 18)]
)
def test_an_exception_during_calibration_loses_nothing(error, batches, tmp_path):
    calls = iter(range(100))

    def batch_fn(batch):
        if next(calls) == batches:
            raise error
        return batch

    model, fit = train_until(tmp_path / "run", aps(batch_fn=batch_fn))
    handler = signal.getsignal(signal.SIGINT)
    told = pytest.warns(cp.CalibrationWarning, match="RuntimeError")
    with told if error is RuntimeError else pytest.raises(SystemExit):
        fit()
    signal.signal(signal.SIGINT, handler)
    assert_nothing_lost(tmp_path, model)


@pytest.mark.parametrize("wrap", [lambda plugin: plugin, AsyncCheckpointIO])
def test_a_full_disk_loses_nothing(wrap, tmp_path):
    def disk_full():
        raise OSError(errno.ENOSPC, "No space left on device")

    callback = aps()
    model, fit = train_until(tmp_path / "run", callback, plugins=[wrap(FailingIO(disk_full))])
    with pytest.warns(cp.CalibrationWarning, match=r"- [^,]*epoch=1[^,]*: OSError.*No space"):
        fit()
    for path in (tmp_path / "run").glob("epoch=[02]*"):
        assert_carries_its_own(path)
    assert_nothing_lost(tmp_path, model)
    assert_same_state(callback.wrap(model), reference(model))


def train_and_be_killed(folder):
    plugin = FailingIO(lambda: os.kill(os.getpid(), signal.SIGKILL))
    _, fit = train_until(folder, aps(), plugins=[plugin])
    fit()


@pytest.mark.slow
def test_a_kill_loses_nothing(tmp_path):
    # A forked process cannot train if an earlier test has made autograd start its threads.
    context = multiprocessing.get_context("spawn")
    child = context.Process(target=train_and_be_killed, args=[tmp_path / "run"])
    child.start()
    child.join(400)
    assert child.exitcode == -signal.SIGKILL
    assert_nothing_lost(tmp_path)
    assert_carries_its_own(sorted((tmp_path / "run").glob("*.ckpt"))[0])
