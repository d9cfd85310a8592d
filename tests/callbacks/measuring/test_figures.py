"""How a callback's figures reach the loggers."""

import sys

import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchcp_lite as cp
from tests.support.assertions import weak_model_is_allowed
from tests.support.callbacks import aps, cqr
from tests.support.data import calibrated_logits, line_rows
from tests.support.modules import Classifier, Data, Regressor, quiet_trainer
from torchcp_lite import plots

pytestmark = weak_model_is_allowed

LOGITS, LABELS = calibrated_logits(2000, 3)
RULE = cp.SplitConformal(cp.LAC()).fit(LOGITS[:1000], LABELS[:1000])
ODD_NAMES = ["$5 to $10", r"$\broken{$", "_hidden"]


def test_figures_reach_tensorboard_and_other_loggers_folders(tmp_path):
    loggers = [TensorBoardLogger(tmp_path / "board"), CSVLogger(tmp_path / "csv")]
    quiet_trainer(aps(class_names=ODD_NAMES), logger=loggers).test(
        Classifier(), datamodule=Data(), verbose=False
    )
    names = ["class_coverage", "reliability", "set_sizes"]
    tags = EventAccumulator(loggers[0].log_dir).Reload().Tags()
    assert sorted(tags["images"]) == [f"conformal/{name}" for name in names]
    assert "conformal/coverage" in tags["scalars"]
    assert sorted(path.stem for path in tmp_path.rglob("*.png")) == [
        f"conformal_{name}" for name in names
    ]
    quiet_trainer(cqr(name="../up"), logger=CSVLogger(tmp_path / "line")).test(
        Regressor(), datamodule=Data(line_rows), verbose=False
    )
    assert [path.name for path in (tmp_path / "line").rglob("*.png")] == ["___up_intervals.png"]


def test_the_callback_does_without_matplotlib(tmp_path, monkeypatch):
    for name in ("matplotlib", "matplotlib.figure", "matplotlib.pyplot"):
        monkeypatch.setitem(sys.modules, name, None)
    (logged,) = quiet_trainer(aps(), logger=CSVLogger(tmp_path)).test(
        Classifier(), datamodule=Data(), verbose=False
    )
    assert "conformal/coverage" in logged
    assert not list(tmp_path.rglob("*.png"))
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plots.plot_set_sizes(RULE(LOGITS))
