"""One wide sample or one crowded image does not multiply the work of a fit.

Sizes are counted, and not timed: the largest tensor that a fit makes stands for its cost.
"""

import weakref

import numpy as np
import pytest
import torch
from torch import nn

import torchcp_lite as cp
from tests.support.counting import LargestTensor
from tests.support.data import calibrated_logits
from tests.support.detections import Replay, batches, numbered_images, scenes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("place", [0, 17, 40])
@pytest.mark.parametrize("calibrator", [None, cp.TemperatureScaling])
@pytest.mark.parametrize(
    "rule",
    [
        lambda: cp.SplitConformal(cp.APS(), padded=True),
        lambda: cp.RiskControl(cp.LAC(), cp.miscoverage_rate, padded=True),
    ],
)
def test_one_sample_with_many_candidates(rule, calibrator, place):
    logits, labels = calibrated_logits(4000)
    loader = list(zip(logits.split(100), labels.split(100), strict=True))
    loader.insert(place, calibrated_logits(1, 20_000))
    wrapped = cp.ConformalModel(nn.Identity(), rule(), calibrator=calibrator and calibrator())
    with LargestTensor() as largest:
        coverage = wrapped.fit(loader).evaluate(loader)["coverage"]
    assert largest.values <= 4 * (40_000 + 20_000)
    assert coverage == pytest.approx(0.9, abs=0.015)


def test_one_long_sequence():
    logits, labels = calibrated_logits(5000 * 4 + 400, 3)
    short = logits[400:].reshape(50, 100, 4, 3), labels[400:].reshape(50, 100, 4)
    loader = [(logits[None, :400], labels[None, :400]), *zip(*short, strict=True)]
    rule = cp.RiskControl(cp.LAC(), cp.miscoverage_rate)
    with LargestTensor() as largest:
        cp.ConformalModel(nn.Identity(), rule, class_axis=-1).fit(loader)
    assert largest.values <= 2 * logits.numel()


@pytest.mark.filterwarnings("ignore::torchcp_lite.CalibrationWarning")
def test_one_crowded_image():
    detections, targets = scenes(1000, 0, classes=5)
    corners = torch.rand(3000, 2) * 500
    labels = torch.zeros(3000, dtype=torch.long)
    targets[500] = {"boxes": torch.cat([corners, corners + 9], dim=1), "labels": labels}
    rules = [cp.DetectionControl(0.2, by_class=True, box_alpha=0.2) for _ in range(2)]
    wrapped = cp.ConformalModel(Replay(detections), rules[1])
    with LargestTensor() as largest:
        rules[0].fit(detections, targets)
        wrapped.fit(batches(numbered_images(targets), 2))
    assert largest.values < 1000 * 3000 / 3
    torch.testing.assert_close(rules[0].threshold, rules[1].threshold)


def test_a_crowded_image_is_matched_in_slices_as_it_is_whole(monkeypatch):
    from torchcp_lite._inputs import boxes
    from torchcp_lite._tasks import matching

    detections, targets = scenes(40, 0)
    targets[3]["iscrowd"] = torch.arange(len(targets[3]["labels"])) % 2
    tables = boxes.detection_table(detections), boxes.object_table(targets)
    expected = matching.match(*tables, 0.5)
    monkeypatch.setattr(matching, "CHUNK_VALUES", 100)
    torch.testing.assert_close(matching.match(*tables, 0.5), expected)

    monkeypatch.undo()
    corners, labels = torch.rand(3000, 2) * 5000, torch.zeros(3000, dtype=torch.long)
    crowd = {"boxes": torch.cat([corners, corners + 9], dim=1), "labels": labels}
    with LargestTensor() as largest:
        recall = cp.metrics.DetectionRecall()([crowd | {"scores": torch.rand(3000)}], [crowd])
    assert recall == 1
    assert largest.values < 3000 * 3000 / 3


def test_one_long_group_name():
    from torchcp_lite._inputs.groups import as_groups

    logits, labels = calibrated_logits(2000)
    groups = ["x" * 5000] * 20 + ["north", "south"] * 990
    for form in (groups, np.array(groups, dtype=object), [[name] for name in groups]):
        assert as_groups(form, 2000).nbytes <= 8 * 2000
    rule = cp.SplitConformal(cp.LAC()).fit(logits, labels, groups=np.array(groups))
    assert rule.groups == ["north", "south", "x" * 5000]
    assert (
        rule.threshold[0] == cp.SplitConformal(cp.LAC()).fit(logits[20::2], labels[20::2]).threshold
    )


def test_no_earlier_batch_is_alive_while_the_model_runs():
    inputs, alive = weakref.WeakValueDictionary(), []

    def batches():
        for number in range(5):
            yield inputs.setdefault(number, torch.randn(20, 3)), torch.arange(20) % 3

    model = torch.nn.Linear(3, 3)
    model.register_forward_pre_hook(lambda *_: alive.append(len(inputs)))
    cp.ConformalModel(model, cp.SplitConformal(cp.LAC())).fit(batches())
    assert alive[2:] == [1, 1, 1]  # the first two calls are traced
