"""The settings by which a torchvision detector drops detections are part of the model."""

import pytest
import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

import torchcp_lite as cp
from tests.support.detections import Replay, batches, numbered_images, scenes


class Thresholded(Replay):
    score_thresh = nms_thresh = detections_per_img = None

    def __init__(self, detections):
        super().__init__(detections)
        self.score_thresh, self.nms_thresh, self.detections_per_img, self.lr = 0.0, 0.5, 100, 0.1

    def forward(self, images):
        found = super().forward(images)
        return [{k: v[one["scores"] > self.score_thresh] for k, v in one.items()} for one in found]


@pytest.mark.parametrize("by_class", [False, True])
def test_a_detectors_own_settings(by_class, tmp_path):
    detections, targets = scenes(300, 0)
    model, samples = Thresholded(detections), numbered_images(targets)
    wrapped = cp.ConformalModel(model, cp.DetectionControl(by_class=by_class))
    wrapped.fit(batches(samples)).save_calibration(tmp_path)
    images, lowest = [image for image, _ in samples], float(wrapped.rule.threshold.min())
    expected = wrapped(images)
    for served in (wrapped, cp.ConformalModel.load_calibration(tmp_path, model)):
        for name, value in (
            ("score_thresh", 1.01 * lowest),
            ("nms_thresh", 0.6),
            ("detections_per_img", 99),
        ):
            before = getattr(model, name)
            setattr(model, name, value)
            assert served.stale
            with pytest.raises(cp.StaleCalibrationError, match=f"{name} was.*Set it back"):
                served(images)
            setattr(model, name, before)
            torch.testing.assert_close(served(images), expected)
    model.score_thresh, model.detections_per_img, model.lr = 0.99 * lowest, 300, 0.01
    assert not wrapped.stale
    torch.testing.assert_close(wrapped(images), expected)
    with pytest.raises(cp.StaleCalibrationError, match="score_thresh"):
        wrapped(images, alpha=0.05)


def test_the_settings_of_a_two_stage_detector():
    backbone = nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    options = {"min_size": 32, "max_size": 32, "box_score_thresh": 0.0, "box_detections_per_img": 5}
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    model = FasterRCNN(backbone, 2, rpn_anchor_generator=anchors, **options).eval()
    images = list(torch.rand(30, 3, 32, 32))
    with torch.no_grad():
        targets = [{key: one[key][:1] for key in ("boxes", "labels")} for one in model(images)]
    wrapped = cp.ConformalModel(model, cp.DetectionControl(0.2)).fit([(images, targets)])
    for module, value in ((model.roi_heads, 0.99), (model.rpn, 0.01)):
        module.score_thresh = value
        assert wrapped.stale
        module.score_thresh = 0.0
        assert not wrapped.stale
