"""What the figures draw, and how they reach the loggers."""

import io
import sys

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchcp_lite as cp
from torchcp_lite import metrics, plots

from .data import calibrated_logits, covered
from .modules import Classifier, Data, Regressor, line_rows, quiet_trainer
from .test_callbacks import aps, cqr

pytestmark = pytest.mark.filterwarnings("ignore:The model is no better")

LOGITS, LABELS = calibrated_logits(2000, 3)
RULE = cp.SplitConformal(cp.LAC()).fit(LOGITS[:1000], LABELS[:1000])
ODD_NAMES = ["$5 to $10", r"$\broken{$", "_hidden"]


@pytest.fixture
def ax():
    yield Figure().subplots()
    pyplot.close("all")


def render(ax):
    ax.figure.savefig(io.BytesIO(), format="png")


def test_reliability_draws_each_curve_under_its_plain_name(ax):
    named = {name: (factor * LOGITS).softmax(1) for factor, name in enumerate(ODD_NAMES, 1)}
    assert plots.plot_reliability(named, LABELS, ax=ax, n_bins=5) is ax
    render(ax)
    for line, probs in zip(ax.lines[1:], named.values(), strict=True):
        curve = metrics.calibration_curve(probs, LABELS, 5)
        np.testing.assert_allclose(
            line.get_xydata().T, torch.stack([curve.predicted, curve.observed])
        )
    assert [text.get_text() for text in ax.get_legend().get_texts()][1:4] == ODD_NAMES
    assert sum(bar.get_height() for bar in ax.figure.axes[1].patches) == pytest.approx(3)


def test_set_sizes_and_coverage_against_alpha(ax):
    sets = RULE(LOGITS)
    bars = plots.plot_set_sizes(sets).patches
    assert [bar.get_height() for bar in bars] == pytest.approx(np.bincount(sets.sum(1)) / 2000)
    plots.plot_coverage(RULE, LOGITS[1000:], LABELS[1000:], alphas=(0.3, 0.1), ax=ax)
    expected = [
        covered(RULE(LOGITS[1000:], alpha=a), LABELS[1000:]).double().mean() for a in (0.1, 0.3)
    ]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), expected, atol=1e-6)


def test_conditional_coverage_has_the_binomial_band_and_plain_names(ax):
    sets = RULE(LOGITS)
    plots.plot_conditional_coverage(sets, LABELS, 0.1, names=ODD_NAMES, ax=ax)
    render(ax)
    assert [label.get_text() for label in ax.get_xticklabels()] == ODD_NAMES
    rates = metrics.class_coverage(sets, LABELS, reduction="none")
    np.testing.assert_allclose(ax.collections[0].get_offsets()[:, 1], rates, atol=1e-6)
    count = int((LABELS == 0).sum())
    assert ax.patches[0].get_y() == pytest.approx(stats.binom.ppf(0.025, count, 0.9) / count)
    for options, cells in (({"by": "size"}, 2), ({"groups": torch.arange(2000) % 50}, 40)):
        assert len(plots.plot_conditional_coverage(sets, LABELS, 0.1, **options).patches) == cells


def test_intervals_mark_the_misses_and_survive_infinity(ax):
    plots.plot_intervals([[0, 2], [-np.inf, np.inf], [4, 5]], [1.0, 0.0, 9.0], ax=ax)
    render(ax)
    assert ax.collections[2].get_offsets()[:, 1].tolist() == [9]
    assert ax.get_title() == "Coverage 0.667, mean width inf"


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
