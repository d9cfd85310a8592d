"""Segmentation as users bring it: binary masks, named batches, several sizes, and pictures."""

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import CSVLogger
from matplotlib import pyplot
from torch import nn

import torchcp_lite as cp
from torchcp_lite.report import collect_outputs, compare

from .data import calibrated_logits, dense_logits
from .modules import quiet_trainer


class Segmenter(LightningModule):
    def forward(self, x):
        return x

    def test_step(self, batch):
        pass


def binary_masks(n, seed, shape=(1, 9, 10)):
    logits, labels = calibrated_logits(n * int(np.prod(shape)), 1, seed=seed)
    return {"image": logits.reshape(n, *shape), "mask": labels.reshape(n, *shape)}


@pytest.mark.parametrize("shape", [(1, 9, 10), (9, 10), (2, 9, 10)])
def test_binary_masks_log_their_recall_and_the_share_flagged(shape, tmp_path):
    rule, test = cp.RiskControl(cp.MultiLabel(), cp.false_negative_rate), binary_masks(30, 1, shape)
    callback = cp.callbacks.ConformalCallback(
        rule, dataloader=[binary_masks(60, 0, shape)], name="a"
    )
    trainer, model = quiet_trainer(callback, logger=CSVLogger(tmp_path)), Segmenter()
    (logged,) = trainer.test(model, iter([test]), verbose=False)
    sets, truth = callback.wrap(model)(test["image"])["sets"].flatten(1), test["mask"].flatten(1)
    assert logged["a/recall"] == pytest.approx(float(((sets * truth).sum(1) / truth.sum(1)).mean()))
    assert logged["a/flagged_share"] == pytest.approx(float(sets.float().mean()))
    assert not {"a/coverage", "a/set_size"} & logged.keys()
    assert list(tmp_path.rglob("a_mask_sets.png"))


def test_a_mask_that_the_model_takes_is_no_target():
    class Inpainter(nn.Module):
        def forward(self, image, mask=None):
            return image

    wrapped = cp.ConformalModel(
        Inpainter(), cp.RiskControl(cp.MultiLabel(), cp.false_negative_rate)
    )
    with pytest.raises(ValueError, match="no target"):
        wrapped.fit([binary_masks(30, 0)])


def test_images_of_several_sizes_are_collected_and_compared():
    loader = [dense_logits(20, size=size, seed=sum(size)) for size in ((6, 5), (4, 9), (6, 5))]
    output, target = collect_outputs(nn.Identity(), [{"image": z, "mask": y} for z, y in loader])
    assert [tuple(one.shape) for one in output[19:21]] == [(4, 6, 5), (4, 4, 9)]
    found = compare(output, target, repeats=3).to_dict()

    def filled(values, **options):
        flat = [one.flatten(one.ndim - 2) for one in values]
        return torch.stack(
            [nn.functional.pad(one, (0, 36 - one.shape[-1]), **options) for one in flat]
        )

    rule = cp.RiskControl(cp.LAC(), cp.miscoverage_rate, ignore_index=9)
    padded = compare(filled(output), filled(target, value=9), repeats=3, methods={"LAC": rule})
    assert found["LAC"] == pytest.approx(padded.to_dict()["LAC"], rel=1e-4)


def test_the_picture_of_mask_sets():
    sets = torch.tensor([[[[1, 1], [0, 0]], [[1, 0], [1, 0]]]]).bool()
    ax = cp.plots.plot_mask_sets(torch.rand(1, 2, 2), sets, [[[0, 1], [1, 9]]], ignore_index=9)
    _, sizes, misses, _ = ax.child_axes
    assert sizes.images[0].get_array().tolist() == [[2, 1], [1, 0]]
    assert misses.get_xlabel() == "33.3% missed"
    binary = cp.plots.plot_mask_sets(None, sets[:, 0], [[[1, 0], [1, 0]]])
    assert binary.child_axes[1].get_xlabel() == "50.0% missed"
    assert len(cp.plots.plot_mask_sets(None, sets).child_axes) == 2
    with pytest.raises(ValueError, match="plot_mask_sets"):
        cp.plots.plot_image_sets(torch.rand(1, 2, 2), sets)
    with pytest.raises(ValueError, match="plot_image_sets"):
        cp.plots.plot_mask_sets(None, sets[:, :, 0, 0])
    pyplot.close("all")


def test_a_greyscale_image_is_not_inverted():
    (cell,) = cp.plots.plot_image_sets([torch.eye(2)], [[True, False]]).child_axes
    shown = cell.images[0].to_rgba(cell.images[0].get_array())
    assert shown[0, :, 0].tolist() == [1, 0]


def test_the_comparison_recommends_a_calibrator_that_is_free_and_draws_all_methods(tmp_path):
    logits, labels = calibrated_logits(4000, 5)
    methods = {"plain": cp.LAC(), "$cooled": (cp.LAC(), cp.TemperatureScaling())}
    assert compare(logits, labels, methods=methods, repeats=5).recommended == "plain"
    found = compare(2 * logits, labels, methods=methods, repeats=5)
    assert "calibrator=TemperatureScaling()" in found.code
    found.save(tmp_path / "page.html")
    assert 'alt="methods"' in (tmp_path / "page.html").read_text()
    assert [label.get_text() for label in found._overview().axes[0].get_yticklabels()] == [*methods]


def test_a_legend_hides_no_data():
    logits, labels = calibrated_logits(500, 5)
    ax = cp.plots.plot_reliability({"a": logits, "b": 2 * logits}, labels, from_logits=True)
    ax.figure.canvas.draw()
    legend = ax.get_legend().get_window_extent()
    assert 0 <= legend.y0 < legend.y1 <= ax.xaxis.label.get_window_extent().y0
