"""After an interruption, the run's earlier checkpoints are calibrated too, and no other run's."""

import pytest
import torch
from lightning.pytorch import callbacks as lc

import torchcp_lite as cp
from tests.support.assertions import weak_model_is_allowed
from tests.support.callbacks import aps, assert_carries_its_own, lac
from tests.support.modules import OLD_LIGHTNING, Classifier, Data, quiet_trainer

pytestmark = [pytest.mark.slow, weak_model_is_allowed]

FIRST_IS_BEST = {"monitor": "val_loss", "mode": "max", "save_last": True}
SAVERS = {
    "best": FIRST_IS_BEST,
    "top two": {**FIRST_IS_BEST, "save_top_k": 2},
    "one name": {**FIRST_IS_BEST, "filename": "best"},
    "all": {"save_top_k": -1, "save_last": True},
    "all, linked": {"save_top_k": -1, "save_last": "link"},
}


class Preempted(lc.Callback):
    def __init__(self, epoch, path=None):
        self.epoch, self.path = epoch, path

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == self.epoch:
            if self.path:  # as Lightning does before SLURM requeues a job
                trainer.save_checkpoint(self.path)
            raise TimeoutError


def interrupted(epoch, *callbacks, path=None, resume=None):
    with pytest.raises(TimeoutError):
        quiet_trainer(*callbacks, Preempted(epoch, path), max_epochs=5).fit(
            Classifier(), datamodule=Data(), ckpt_path=resume
        )


def finish(resume, *callbacks, epochs=5):
    trainer = quiet_trainer(*callbacks, max_epochs=epochs)
    trainer.fit(Classifier(), datamodule=Data(), ckpt_path=resume)


def contents(folder):
    return {path: path.read_bytes() for path in folder.glob("*.ckpt")}


@pytest.mark.parametrize("saver", SAVERS)
def test_two_interruptions_leave_no_file_without_its_calibration(saver, tmp_path):
    quiet_trainer(lc.ModelCheckpoint(tmp_path, "stranger")).fit(Classifier(), datamodule=Data())
    stranger = contents(tmp_path)

    def callbacks():
        return aps(), lc.ModelCheckpoint(tmp_path, **SAVERS[saver])

    interrupted(2, *callbacks())
    interrupted(4, *callbacks(), resume=tmp_path / "last.ckpt")
    finish(tmp_path / "last.ckpt", *callbacks())
    assert stranger.items() < contents(tmp_path).items()
    own = set(contents(tmp_path)) - set(stranger)
    assert min(torch.load(path)["epoch"] for path in own) == 0
    for path in own:
        assert_carries_its_own(path)


def test_a_requeued_job_calibrates_its_weights_only_files(tmp_path):
    def callbacks():
        return aps(), lc.ModelCheckpoint(tmp_path / "run", save_top_k=-1, save_weights_only=True)

    interrupted(2, *callbacks(), path=tmp_path / "hpc_ckpt_1.ckpt")
    outside = contents(tmp_path)
    finish(tmp_path / "hpc_ckpt_1.ckpt", *callbacks())
    assert contents(tmp_path) == outside
    assert len(contents(tmp_path / "run")) > 3
    for path in contents(tmp_path / "run"):
        assert_carries_its_own(path)


def test_a_run_that_began_without_the_callback(tmp_path):
    best, everything = tmp_path / "best", tmp_path / "all"
    interrupted(2, lc.ModelCheckpoint(best, **FIRST_IS_BEST))
    finish(best / "last.ckpt", aps(), lc.ModelCheckpoint(best, **FIRST_IS_BEST))
    for path in contents(best):
        assert_carries_its_own(path)

    interrupted(2, lc.ModelCheckpoint(everything, **SAVERS["all"]))
    before = contents(everything)
    with pytest.warns(cp.CalibrationWarning, match=r"epoch=0.*not known to own it") as caught:
        finish(everything / "last.ckpt", aps(), lc.ModelCheckpoint(everything, **SAVERS["all"]))
    for path, content in contents(everything).items():
        if any(str(path) in str(warning.message) for warning in caught):
            assert content == before[path]
        else:
            assert_carries_its_own(path)


def test_a_best_checkpoint_in_another_folder_is_named_and_left(tmp_path):
    interrupted(2, aps(), lc.ModelCheckpoint(tmp_path, **FIRST_IS_BEST))
    before = contents(tmp_path)
    with pytest.warns(cp.CalibrationWarning, match=r"epoch=0.*not known to own it"):
        finish(
            tmp_path / "last.ckpt",
            aps(),
            lc.ModelCheckpoint(tmp_path / "new", **FIRST_IS_BEST),
            epochs=1,
        )
    assert contents(tmp_path) == before


def test_files_written_after_the_resumed_one_are_named(tmp_path):
    interrupted(3, aps(), lc.ModelCheckpoint(tmp_path, save_top_k=-1))
    with pytest.warns(cp.CalibrationWarning, match=r"- [^,]*epoch=2-step=12.ckpt: this run is not"):
        finish(tmp_path / "epoch=1-step=8.ckpt", aps(), lc.ModelCheckpoint(tmp_path, save_top_k=-1))


def test_a_continued_run_recalibrates_earlier_files_only_for_other_settings(tmp_path):
    finish(None, aps(), lc.ModelCheckpoint(tmp_path, save_top_k=-1), epochs=2)
    before = contents(tmp_path)
    finish(max(before), aps(), lc.ModelCheckpoint(tmp_path, save_top_k=-1), epochs=3)
    assert before.items() < contents(tmp_path).items()
    finish(max(contents(tmp_path)), lac(), lc.ModelCheckpoint(tmp_path, save_top_k=-1), epochs=4)
    for path in contents(tmp_path):
        assert isinstance(cp.ConformalModel.from_checkpoint(path, Classifier()).rule.score, cp.LAC)


def test_another_fit_of_the_same_trainer_goes_on_with_its_run(tmp_path):
    model, stop = Classifier(), Preempted(2)
    trainer = quiet_trainer(aps(), stop, lc.ModelCheckpoint(tmp_path, save_top_k=-1), max_epochs=4)
    with pytest.raises(TimeoutError):
        trainer.fit(model, datamodule=Data())
    stop.epoch = None
    trainer.fit(model, datamodule=Data())
    assert len(contents(tmp_path)) == 4
    for path in contents(tmp_path):
        assert_carries_its_own(path)


@pytest.mark.skipif(OLD_LIGHTNING, reason="Lightning 2.5 links last.ckpt to itself")
def test_a_link_that_a_resume_replaces_leaves_its_target_known(tmp_path):
    options = {**FIRST_IS_BEST, "save_top_k": 2, "save_last": "link"}
    interrupted(2, aps(), lc.ModelCheckpoint(tmp_path, **options))
    finish("last", aps(), lc.ModelCheckpoint(tmp_path, **options))
    for path in contents(tmp_path):
        assert_carries_its_own(path)


def test_the_files_in_an_earlier_versions_folder_are_named(tmp_path):
    interrupted(2, aps(), lc.ModelCheckpoint(tmp_path / "0", save_top_k=-1))
    with pytest.warns(cp.CalibrationWarning, match=r"0/epoch=0.*0/epoch=1.*left alone"):
        finish(max(contents(tmp_path / "0")), aps(), lc.ModelCheckpoint(tmp_path / "1"))
