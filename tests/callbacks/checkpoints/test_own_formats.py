"""Checkpoints wherever Lightning can keep them, and modules that save and load in their own way."""

import io
import uuid
import zlib

import fsspec
import lightning as L
import peft
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import torchcp_lite as cp
from tests.support.assertions import assert_same_state, weak_model_is_allowed
from tests.support.callbacks import aps, reference
from tests.support.data import class_rows, loader
from tests.support.modules import (
    Classifier,
    Data,
    KeepsAScale,
    Steps,
    classifier_net,
    quiet_trainer,
)
from tests.support.paths import FIXTURES
from torchcp_lite._math.digest import digest

pytestmark = [pytest.mark.slow, weak_model_is_allowed]


class OwnAsync(AsyncCheckpointIO):
    pass


def train(model, folder, *, filename=None, **options):
    callback, saver = aps(), ModelCheckpoint(folder, filename, save_top_k=-1)
    quiet_trainer(callback, saver, max_epochs=2, **options).fit(model, datamodule=Data())
    files, path = fsspec.core.url_to_fs(str(folder))
    names = sorted(name.rpartition("/")[2] for name in files.ls(path, detail=False))
    assert len(names) == 2
    return callback, [f"{folder}/{name}" for name in names]


@pytest.mark.parametrize("root", ["{local}", "memory://{remote}"])
@pytest.mark.parametrize(
    ("folder", "filename", "plugin"),
    [
        ("lr=[0.1]", None, None),
        ("a b*?#%20é", "[{epoch}]*", OwnAsync),
        ("long", "x" * 240 + "{epoch}", AsyncCheckpointIO),
    ],
)
def test_any_path_that_lightning_takes(root, folder, filename, plugin, tmp_path):
    root = root.format(local=tmp_path, remote=uuid.uuid4().hex)
    plugins = plugin and [plugin()]
    for path in train(Classifier(), f"{root}/{folder}", filename=filename, plugins=plugins)[1]:
        served = cp.ConformalModel.from_checkpoint(path, Classifier())
        assert_same_state(served, reference(Classifier.load_from_checkpoint(path)))


def test_a_missing_file_is_named(tmp_path):
    for path in (
        tmp_path / "absent.ckpt",
        f"file://{tmp_path}/absent.ckpt",
        "memory://absent.ckpt",
    ):
        with pytest.raises(FileNotFoundError, match=r"absent\.ckpt"):
            cp.ConformalModel.from_checkpoint(path, Classifier())


class Compressing(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        torch.save(checkpoint, buffer := io.BytesIO())
        with open(path, "wb") as file:
            file.write(zlib.compress(buffer.getvalue()))

    def load_checkpoint(self, path):
        with open(path, "rb") as file:
            return torch.load(io.BytesIO(zlib.decompress(file.read())))


def test_a_plugins_own_format_is_kept(tmp_path):
    model = Classifier()
    callback, paths = train(model, tmp_path, plugins=[OwnAsync(Compressing())])
    loaded = aps()
    loaded.load_state_dict(Compressing().load_checkpoint(paths[-1])["callbacks"][loaded.state_key])
    assert_same_state(loaded.wrap(model), callback.wrap(model))


class FineTuned(Classifier):
    """The base's BatchNorm statistics drift in training, and are not saved."""

    def __init__(self):
        with torch.random.fork_rng():
            torch.manual_seed(1)
            super().__init__()
        self.net[:4].requires_grad_(False)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {k: v for k, v in checkpoint["state_dict"].items() if ".4." in k}


class OwnStateDict(FineTuned):
    def state_dict(self, *args, **kwargs):
        return {k: v for k, v in super().state_dict(*args, **kwargs).items() if ".4." in k}


class Renames(Classifier):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {f"ema.{k}": v for k, v in checkpoint["state_dict"].items()}

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {k[4:]: v for k, v in checkpoint["state_dict"].items()}


class Annealed(KeepsAScale):
    """Its hook reads Lightning's own entries, and its last weights outlive their scale."""

    def __init__(self, step=1.0):
        super().__init__()
        self.save_hyperparameters()

    def on_train_end(self):
        self.scale = 0.25

    def on_save_checkpoint(self, checkpoint):
        pass

    def on_load_checkpoint(self, checkpoint):
        self.scale = 2 + checkpoint["epoch"] * checkpoint["hyper_parameters"]["step"]


class KeepsAHelper(Classifier):
    """Its hook edits an object in place."""

    def __init__(self):
        super().__init__()
        self.scales = [1.0]

    def forward(self, x):
        return self.net(x) + self.scales[0] * x[:, :3]

    def on_train_epoch_start(self):
        self.scales[0] += 1

    def on_train_end(self):
        self.scales[0] = 0.25

    def on_save_checkpoint(self, checkpoint):
        checkpoint["scales"] = self.scales

    def on_load_checkpoint(self, checkpoint):
        self.scales[:] = checkpoint["scales"]


class Lora(Classifier):
    """It saves and loads through PEFT, under other keys than its own."""

    def __init__(self):
        super().__init__()
        self.net = peft.get_peft_model(FineTuned().net, peft.LoraConfig(r=2, target_modules=["4"]))

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]
        checkpoint["adapter"] = peft.get_peft_model_state_dict(self.net)

    def on_load_checkpoint(self, checkpoint):
        peft.set_peft_model_state_dict(self.net, checkpoint["adapter"])
        checkpoint["state_dict"] = {}


class BuiltLate(Steps, L.LightningModule):
    builds, loss = 0, staticmethod(nn.functional.cross_entropy)

    def configure_model(self):
        self.net, self.builds = classifier_net(), self.builds + 1


class BaseBuiltLate(FineTuned):
    def __init__(self):
        super().__init__()
        self.net[0] = nn.Identity()

    def configure_model(self):
        self.net[0] = FineTuned().net[0]


class Checkpointed(Classifier):
    def configure_model(self):
        self.net[0] = checkpoint_wrapper(self.net[0])


@pytest.mark.parametrize(
    "kind",
    [
        FineTuned,
        OwnStateDict,
        Renames,
        KeepsAScale,
        Annealed,
        KeepsAHelper,
        Lora,
        BuiltLate,
        BaseBuiltLate,
        Checkpointed,
    ],
)
def test_files_are_served_as_lightning_loads_them(kind, tmp_path):
    torch.manual_seed(0)
    callback, paths = train(model := kind(), tmp_path)
    torch.manual_seed(0)
    quiet_trainer(max_epochs=2).fit(plain := kind(), datamodule=Data())
    x, u = class_rows(20, 9)[0], torch.rand(20)
    torch.testing.assert_close(callback.wrap(model)(x, u=u), reference(plain)(x, u=u))
    for path in paths:
        expected = reference(kind.load_from_checkpoint(path, strict=False))
        served = cp.ConformalModel.from_checkpoint(path, kind())
        assert served.rule.threshold == expected.rule.threshold
        torch.testing.assert_close(served(x, u=u), expected(x, u=u))


def test_a_module_that_is_built_already_is_not_built_again(tmp_path):
    model = BuiltLate()
    model.configure_model()
    cp.ConformalModel.from_checkpoint(train(BuiltLate(), tmp_path)[1][0], model)
    assert model.builds == 1


def test_a_partial_file_refuses_another_base(tmp_path):
    with pytest.raises(cp.StaleCalibrationError, match="base model's weights"):
        cp.ConformalModel.from_checkpoint(train(FineTuned(), tmp_path)[1][0], Classifier())


def test_a_file_that_lacks_trained_weights_is_named(tmp_path):
    with pytest.warns(cp.CalibrationWarning, match="lacks trained weights such as net.0.weight"):
        train(FineTuned().requires_grad_(True), tmp_path)


def test_a_hook_does_not_spoil_a_calibration_that_was_made_without_it(tmp_path):
    class Resets(Classifier):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["net.4.bias"] = torch.zeros(3)

    class NeedsTrainer(Classifier):
        def on_load_checkpoint(self, checkpoint):
            self.trainer.should_stop = False

    path = train(Classifier(), tmp_path)[1][0]
    expected = reference(Classifier.load_from_checkpoint(path))
    assert_same_state(cp.ConformalModel.from_checkpoint(path, Resets()), expected)
    with pytest.warns(cp.CalibrationWarning, match="on_load_checkpoint failed"):
        assert_same_state(cp.ConformalModel.from_checkpoint(path, NeedsTrainer()), expected)
    released = cp.ConformalModel.from_checkpoint(FIXTURES / "format_1.ckpt", Annealed())
    assert released.model.scale == 1


def test_an_older_digest_of_checkpointed_layers_still_matches():
    model = nn.Sequential(checkpoint_wrapper(nn.Linear(4, 3)))
    wrapped = reference(model, loader(*class_rows(200, 0)))
    wrapped._calibration.bind_saved({"weights": digest(sorted(model.named_parameters("model")))})
    wrapped.load_state_dict(wrapped.state_dict())
    assert not wrapped.stale
    nn.init.zeros_(model[0].bias)
    assert wrapped.stale
