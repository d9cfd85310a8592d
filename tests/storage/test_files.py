"""A calibration file goes where it was told to, and never costs another file."""

import errno

import fsspec
import fsspec.implementations.local
import pytest
import torch
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import weak_model_is_allowed
from tests.support.data import calibrated_logits, class_rows
from tests.support.served import WRAPPERS, fitted, request

X, Y = class_rows(200, 0)


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize("name", ["model::v2.pt", "model::a::b.pt", "model::v2/calibration.pt"])
def test_two_colons_are_part_of_a_name(scheme, name, tmp_path):
    wrapped = fitted("lac", rows=60)
    (tmp_path / "model").write_text("weights")
    wrapped.save_calibration(path := f"{scheme}{tmp_path}/{name}")
    assert (tmp_path / "model").read_text() == "weights"
    assert {p for p in tmp_path.rglob("*") if p.is_file()} == {tmp_path / "model", tmp_path / name}
    assert cp.ConformalModel.load_calibration(path, wrapped.model).fitted


@pytest.mark.parametrize("name", ["my_model", "Qwen2.5-7B", "whisper-tiny.en", "runs/v1.2"])
def test_a_new_name_without_a_files_ending_is_a_folder(name, tmp_path):
    wrapped, x = fitted("lac", rows=60), request("lac", 9, 1)[0]
    wrapped.save_calibration(tmp_path / name)
    assert (tmp_path / name / "calibration.pt").is_file()
    served = cp.ConformalModel.load_calibration(tmp_path / name, wrapped.model)
    torch.testing.assert_close(served(x), wrapped(x))


def test_a_calibration_file_that_exists_stays_a_file_whatever_its_name(tmp_path):
    wrapped = fitted("lac", rows=60)
    wrapped.save_calibration(tmp_path / "a.pt")
    path = (tmp_path / "a.pt").rename(tmp_path / "a")
    cp.ConformalModel.load_calibration(path, wrapped.model).save_calibration(path)
    assert path.is_file()


@pytest.mark.parametrize("name", ["c.safetensors", "c.pt.tmp", "c.PT", "c.pt.gz"])
def test_a_new_name_with_an_extension_is_a_file(name, tmp_path):
    fitted("lac", rows=60).save_calibration(tmp_path / name)
    assert (tmp_path / name).is_file()


def test_a_calibration_never_replaces_another_kind_of_file(tmp_path):
    wrapped, path = fitted("lac", rows=60), tmp_path / "model.pt"
    torch.save(wrapped.model.state_dict(), path)
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="no calibration file"):
        wrapped.save_calibration(path)
    assert path.read_bytes() == before


@weak_model_is_allowed
def test_what_is_no_calibration_is_refused_and_nothing_is_lost(tmp_path):
    wrapped, path = fitted("lac"), tmp_path / "calibration.pt"
    wrapped.save_calibration(path)
    saved = path.read_bytes()
    with pytest.raises(ValueError, match=r"use ConformalModel\.load_calibration"):
        cp.CalibratedModel.load_calibration(path, wrapped.model)
    with pytest.raises(cp.NotFittedError):
        WRAPPERS["lac"][0]().save_calibration(path)
    nn.init.zeros_(wrapped.model.net[0].bias)
    wrapped.check_weights = False
    for ship in (wrapped.save_calibration, lambda path: wrapped.to_onnx(path, X)):
        with pytest.raises(cp.StaleCalibrationError):
            ship(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [saved]
    record = torch.load(path)
    for spoil, message in (
        (lambda: path.write_bytes(saved[:500]), "damaged or cut short"),
        (lambda: torch.save(wrapped.state_dict(), path), "not written by save_calibration"),
        (lambda: torch.save({**record, "format": 3}, path), "Upgrade torchcp_lite"),
    ):
        spoil()
        with pytest.raises(ValueError, match=message):
            cp.ConformalModel.load_calibration(path, wrapped.model)


@weak_model_is_allowed
def test_a_full_disk_raises_its_own_error_and_keeps_the_old_file(tmp_path, monkeypatch):
    def full(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    wrapped = cp.ConformalModel(nn.Identity(), cp.SplitConformal(cp.LAC()))
    wrapped.fit([calibrated_logits(100)]).save_calibration(tmp_path)
    before = (tmp_path / "calibration.pt").read_bytes()
    monkeypatch.setattr(fsspec.implementations.local.LocalFileOpener, "write", full)
    with pytest.raises(OSError, match="No space left"):
        wrapped.save_calibration(tmp_path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]
