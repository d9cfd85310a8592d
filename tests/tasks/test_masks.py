"""Segmentation as users bring it: binary masks, named batches and several sizes."""

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import CSVLogger
from torch import nn

import torchcp_lite as cp
from tests.support.data import calibrated_logits, dense_logits
from tests.support.modules import quiet_trainer
from torchcp_lite.report import collect_outputs, compare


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
