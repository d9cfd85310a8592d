"""Every kept checkpoint carries its own calibration, and nothing is ever lost."""

import functools
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch import callbacks as lc
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

import torchcp_lite as cp
from tests.support.assertions import assert_same_state, weak_model_is_allowed
from tests.support.builders import conformal
from tests.support.by_hand import by_hand, fitted_and_tested
from tests.support.callbacks import PARTS, aps, assert_carries_its_own, lac, reference, weights_in
from tests.support.data import class_rows, loader
from tests.support.modules import OLD_LIGHTNING, Classifier, Data, quiet_trainer
from torchcp_lite.callbacks import CalibrationCallback, ConformalCallback

pytestmark = [pytest.mark.slow, weak_model_is_allowed]


def ema():
    if OLD_LIGHTNING:
        pytest.skip("this Lightning has no WeightAveraging")
    return lc.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))


def swa():
    if "state_dict" not in vars(torch.optim.swa_utils.SWALR):
        pytest.skip("this torch pickles a method of SWALR, so its files need weights_only=False")
    return lc.StochasticWeightAveraging(0.01, 2, 1, device=None)


RUNS = {
    "top-k and last": (
        {"monitor": "val_loss", "mode": "max", "save_top_k": 2, "save_last": True},
        None,
        3,
    ),
    "all": ({"save_top_k": -1}, None, 4),
    "weights only": ({"monitor": "val_loss", "mode": "max", "save_weights_only": True}, None, 1),
    "link": ({"save_last": "link"}, None, 2),
    "early stopping": (
        {"monitor": "val_loss", "mode": "max"},
        lambda: lc.EarlyStopping("val_loss", mode="max", patience=1),
        1,
    ),
    "ema": ({"save_top_k": -1}, ema, 4),
    "swa": ({"save_top_k": -1}, swa, 5),  # it adds an epoch for BatchNorm
}


@pytest.mark.parametrize("run", RUNS)
def test_every_kept_checkpoint_has_a_calibration_of_its_own_weights(run, tmp_path):
    options, extra, files = RUNS[run]

    def train(folder, *ours):
        torch.manual_seed(0)
        model, others = Classifier(), [extra()] if extra else []
        quiet_trainer(
            *ours, *others, lc.ModelCheckpoint(tmp_path / folder, **options), max_epochs=4
        ).fit(model, datamodule=Data())
        return model, sorted((tmp_path / folder).iterdir())

    callback = aps()
    (model, paths), (plain, plain_paths) = train("with", callback), train("without")
    assert len(paths) == len(plain_paths) == files
    assert_same_state(model, plain)
    assert_same_state(callback.wrap(model), reference(model))
    for path, plain_path in zip(paths, plain_paths, strict=True):
        assert_carries_its_own(path)
        assert_same_state(weights_in(path), weights_in(plain_path))
        assert (path.is_symlink(), path.stat().st_mode) == (
            plain_path.is_symlink(),
            plain_path.stat().st_mode,
        )


@pytest.fixture
def run(tmp_path):
    """A finished run whose best checkpoint does not hold the final weights."""
    model, callback = Classifier(), aps()
    saver = lc.ModelCheckpoint(tmp_path, monitor="val_loss", mode="max", save_last=True)
    trainer = quiet_trainer(callback, saver, max_epochs=3)
    trainer.fit(model, datamodule=Data())
    return trainer, model, callback, saver.best_model_path


def test_test_and_predict_use_the_stored_calibration_without_data(run):
    trainer, model, callback, best = run
    live, rows = callback.rule.threshold, loader(*class_rows(50, 9))
    (logged,) = trainer.test(model, rows, ckpt_path="best", verbose=False)
    assert live != callback.rule.threshold == reference(weights_in(best)).rule.threshold
    assert quiet_trainer(aps()).test(Classifier(), rows, ckpt_path=best, verbose=False) == [logged]
    probs = quiet_trainer(aps()).predict(Classifier(), rows, ckpt_path=best)[0]["probs"]
    torch.testing.assert_close(probs, reference(weights_in(best))(rows.dataset[:32][0])["probs"])


def test_other_weights_or_settings_are_recalibrated_or_refused(run):
    _, _, callback, best = run
    other, rows = Classifier(), loader(*class_rows(50, 9))
    with pytest.raises(cp.StaleCalibrationError, match="other weights"):
        callback.wrap(other)
    loaded = aps()
    loaded.load_state_dict(callback.state_dict())
    with pytest.raises(cp.StaleCalibrationError, match=r"other weights.*no data"):
        quiet_trainer(loaded).test(other, rows)
    quiet_trainer(loaded).test(other, datamodule=Data(), verbose=False)
    assert_same_state(loaded.wrap(other), reference(other))

    stricter = ConformalCallback(
        cp.SplitConformal(cp.APS(), 0.05), calibrator=cp.TemperatureScaling()
    )
    with pytest.raises(cp.StaleCalibrationError, match=r"alpha was 0\.1 and is 0\.05"):
        quiet_trainer(stricter).test(other, rows, ckpt_path=best)
    fresh = aps(dataloader=loader(*class_rows(60, 10)), recalibrate=True)
    quiet_trainer(fresh).test(other, rows, ckpt_path=best, verbose=False)
    assert fresh.rule.fit_metadata["rows"] == 30


def test_from_checkpoint_refuses_edited_weights(run):
    checkpoint = torch.load(run[3], weights_only=True)
    checkpoint["state_dict"]["net.0.bias"] += 1
    torch.save(checkpoint, run[3])
    with pytest.raises(cp.StaleCalibrationError, match="not those that this calibration"):
        cp.ConformalModel.from_checkpoint(run[3], Classifier())
    with pytest.raises(ValueError, match="do not fit this Linear"):
        cp.ConformalModel.from_checkpoint(run[3], torch.nn.Linear(4, 3))


def test_resuming_rewrites_only_its_own_files_and_copies_no_old_calibration(run, tmp_path):
    class Peek(lc.Callback):
        def on_train_end(self, trainer, module):
            self.keys = [
                key
                for path in later.iterdir()
                for key in torch.load(path, weights_only=True)["callbacks"]
            ]

    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    later, peek = tmp_path / "later", Peek()
    savers = (
        lc.ModelCheckpoint(later, save_top_k=-1),
        lc.ModelCheckpoint(tmp_path, monitor="val_loss", mode="max"),
    )
    quiet_trainer(aps(), peek, *savers, max_epochs=5).fit(
        Classifier(), datamodule=Data(), ckpt_path=run[3]
    )
    assert peek.keys
    assert not any("torchcp" in key for key in peek.keys)
    assert all(path.read_bytes() == content for path, content in before.items())
    for path in later.iterdir():
        assert_carries_its_own(path)

    model, callback = Classifier(), aps()  # a finished run trains no further, and still calibrates
    quiet_trainer(callback, max_epochs=1).fit(model, datamodule=Data(), ckpt_path=run[3])
    assert_same_state(callback.wrap(model), reference(model))


def test_the_users_own_loading_needs_nothing_of_this_package(run):
    assert_same_state(Classifier.load_from_checkpoint(run[3], strict=True), weights_in(run[3]))
    with zipfile.ZipFile(run[3]) as archive:
        pickled = archive.read(
            next(name for name in archive.namelist() if name.endswith("data.pkl"))
        )
    imported = {
        argument.split()[0]
        for op, argument, _ in pickletools.genops(pickled)
        if op.name == "GLOBAL"
    }
    assert imported == {"torch", "torch._utils", "collections"}


def test_several_callbacks_are_told_apart_by_name(tmp_path):
    saver, model = lc.ModelCheckpoint(tmp_path), Classifier()
    callbacks = aps(name="wide"), lac(name="narrow"), CalibrationCallback(cp.AutoCalibration())
    quiet_trainer(*callbacks, saver).fit(model, datamodule=Data())
    path = saver.best_model_path
    for callback in callbacks[:2]:
        assert_same_state(
            cp.ConformalModel.from_checkpoint(path, Classifier(), name=callback.name),
            callback.wrap(model),
        )
    assert_same_state(
        cp.CalibratedModel.from_checkpoint(path, Classifier()), callbacks[2].wrap(model)
    )
    with pytest.raises(ValueError, match=r"found 2 among \['calibration', 'narrow', 'wide'\]"):
        cp.ConformalModel.from_checkpoint(path, Classifier())


def own_loss(sets, target):
    return cp.miscoverage_rate(sets, target)


@pytest.mark.filterwarnings("ignore:These logits look like", "ignore:No threshold could be")
@pytest.mark.parametrize("parts", PARTS)
def test_every_kind_of_part_is_rebuilt(parts, tmp_path):
    (callback, kind, rows), saver = PARTS[parts](), lc.ModelCheckpoint(tmp_path)
    model = kind()
    quiet_trainer(callback, saver).fit(model, datamodule=Data(rows))
    wrapped = callback.wrap(model)
    assert_same_state(type(wrapped).from_checkpoint(saver.best_model_path, kind()), wrapped)


def test_users_own_parts_are_passed_in(tmp_path):
    def output_fn(module, x):
        return 2 * module(x)

    rule = lambda: cp.RiskControl(cp.LAC(), own_loss)  # noqa: E731
    model, callback, saver = (
        Classifier(),
        ConformalCallback(rule(), output_fn=output_fn),
        lc.ModelCheckpoint(tmp_path),
    )
    quiet_trainer(callback, saver).fit(model, datamodule=Data())
    path = saver.best_model_path
    with pytest.raises(ValueError, match=r"uses own_loss.*pass it as rule="):
        cp.ConformalModel.from_checkpoint(path, Classifier())
    with pytest.raises(ValueError, match="output_fn"):
        cp.ConformalModel.from_checkpoint(path, Classifier(), rule=rule())
    served = cp.ConformalModel.from_checkpoint(path, Classifier(), rule=rule(), output_fn=output_fn)
    x = class_rows(20, 9)[0]
    torch.testing.assert_close(served(x), callback.wrap(model)(x))


@pytest.mark.parametrize("variant", ["bf16-true", "64-true", "compiled", "async", "path"])
def test_unusual_runs_load_into_a_plain_module(variant, tmp_path):
    model, callback, saver = Classifier(), aps(), lc.ModelCheckpoint(tmp_path)
    options = {"precision": variant} if "true" in variant else {}
    if variant == "compiled":
        model.net = torch.compile(model.net, backend="eager")
    elif variant == "async":
        options["plugins"] = [AsyncCheckpointIO()]
    elif variant == "path":
        model.save_hyperparameters({"root": Path("data")})
    quiet_trainer(callback, saver, **options).fit(model, datamodule=Data())
    if variant == "path":
        with pytest.raises(ValueError, match="weights_only=False"):
            cp.ConformalModel.from_checkpoint(saver.best_model_path, Classifier())
    served = cp.ConformalModel.from_checkpoint(
        saver.best_model_path, Classifier(), weights_only=variant != "path"
    )
    assert served.rule.threshold == callback.rule.threshold


def plain(model, x, scale=1):
    return scale * model(x)


def flips(model, x):
    return model(x) + model(x.flip(1))


@pytest.mark.parametrize(
    ("fitted", "other"),
    [(flips, plain), (functools.partial(plain, scale=2), functools.partial(plain, scale=3))],
)
def test_an_output_fn_of_another_name_is_refused(fitted, other, tmp_path):
    model, saver = Classifier(), ModelCheckpoint(tmp_path)
    quiet_trainer(callback := lac(output_fn=fitted), saver).fit(model, datamodule=Data())
    wrapped, path, kind = callback.wrap(model), saver.best_model_path, cp.ConformalModel
    wrapped.save_calibration(tmp_path)
    for load in (
        lambda fn: kind.from_checkpoint(path, Classifier(), output_fn=fn),
        lambda fn: kind.load_calibration(tmp_path, model, output_fn=fn),
        lambda fn: conformal(Classifier(), output_fn=fn).load_state_dict(wrapped.state_dict()),
    ):
        load(fitted), load(lambda model, x: fitted(model, x))
        with pytest.raises(
            ValueError, match=r"output_fn was (flips|plain\(scale=2\)) and is plain"
        ):
            load(other)
    trainer = quiet_trainer(lac(output_fn=other))
    expected = by_hand(functools.partial(other, model.eval()))
    assert fitted_and_tested(trainer, model, ckpt_path=path) == pytest.approx(expected, rel=1e-5)


def test_a_subclass_may_choose_its_own_state_key(tmp_path):
    class Keyed(ConformalCallback):
        state_key = "own key"

    saver = ModelCheckpoint(tmp_path)
    quiet_trainer(Keyed(cp.SplitConformal(cp.LAC())), saver).fit(Classifier(), datamodule=Data())
    assert "state" in torch.load(saver.best_model_path)["callbacks"]["own key"]
