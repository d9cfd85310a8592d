"""Simulated detectors, matching by its definition, and a tiny detector of torchvision's."""

import lightning as L
import numpy as np
import torch
from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import box_iou

from tests.support.data import SEED


def scenes(n, seed, *, classes=3, most=12, never=0.01, sharp_when_sure=True):
    """Detections and targets. An image's difficulty moves all its scores and boxes together."""
    rng, detections, targets = np.random.default_rng([seed, SEED]), [], []
    for _ in range(n):
        count, wrong, hard = rng.integers(most + 1), rng.integers(4), rng.normal()
        start = 100 * np.stack(np.divmod(rng.permutation(25)[:count], 5), axis=1)
        size = rng.uniform(20, 60, (count, 2))
        boxes, labels = np.c_[start, start + size], rng.integers(classes, size=count)
        scores = 1 / (1 + np.exp(1.5 * hard + labels - 2 + rng.normal(size=count)))
        spread = 0.01 + 0.04 * (1 - scores if sharp_when_sure else scores)
        noise = (rng.normal(size=4) + rng.normal(size=(count, 4))).clip(-2.5, 2.5)
        seen = rng.random(count) >= never
        found = (boxes + noise * spread[:, None] * np.tile(size, 2))[seen]
        stray = np.tile(rng.uniform(600, 700, (wrong, 2)), 2) + np.array([0, 0, 30, 30])
        detections.append(
            {
                "boxes": torch.tensor(np.r_[found, stray]).float(),
                "labels": torch.tensor(np.r_[labels[seen], rng.integers(classes, size=wrong)]),
                "scores": torch.tensor(np.r_[scores[seen], rng.random(wrong) ** 0.5]).float(),
            }
        )
        targets.append({"boxes": torch.tensor(boxes).float(), "labels": torch.tensor(labels)})
    return detections, targets


def finders(found, truth, iou=0.5):
    """For each object, the place of the detection that finds it, or -1."""
    overlap, taken = box_iou(found["boxes"], truth["boxes"]), [-1] * len(truth["boxes"])
    for place in found["scores"].argsort(descending=True, stable=True).tolist():
        alike = (truth["labels"] == found["labels"][place]) & (overlap[place] >= iou)
        if free := [k for k in alike.nonzero()[:, 0].tolist() if taken[k] < 0]:
            taken[max(free, key=lambda k: overlap[place, k])] = place
    return torch.tensor(taken, dtype=torch.long)


def object_scores(detections, targets):
    """For each image, the score at which each object is found, or -1."""
    pairs = zip(detections, targets, strict=True)
    return [torch.cat([d["scores"], -torch.ones(1)])[finders(d, t)] for d, t in pairs]


class Replay(nn.Module):
    """A detector that looks up what it gives by the number in each image."""

    def __init__(self, detections):
        super().__init__()
        self.detections, self.weight = detections, nn.Parameter(torch.ones(1))

    def forward(self, images, targets=None):
        return [dict(self.detections[int(image[0, 0, 0])]) for image in images]


def numbered_images(targets, first=0):
    images = (torch.full((3, 4 + k % 3, 5), float(first + k)) for k in range(len(targets)))
    return list(zip(images, targets, strict=True))


def batches(samples, size=8, **options):
    return torch.utils.data.DataLoader(samples, size, collate_fn=as_tuples, **options)


def as_tuples(samples):
    return tuple(zip(*samples, strict=True))


def tiny_fcos():
    backbone = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.ReLU())
    backbone.out_channels = 32
    anchors = AnchorGenerator(((8,),), ((1.0,),))
    options = {"score_thresh": 0.0, "nms_thresh": 0.9, "min_size": 32, "max_size": 48}
    model = FCOS(backbone, 2, anchor_generator=anchors, **options)
    nn.init.constant_(model.head.regression_head.bbox_reg.bias, 1.0)  # boxes like the squares
    return model


def squares(n, seed):
    """Images of several sizes, some without an object."""
    rng, samples = np.random.default_rng([seed, SEED]), []
    for _ in range(n):
        image = torch.tensor(rng.random((3, 32, rng.integers(32, 41)))).float() / 4
        corners = rng.integers(16, size=(rng.integers(3), 2))
        for x, y in corners:
            image[:, y : y + 16, x : x + 16] += 0.5
        boxes = torch.tensor(np.c_[corners, corners + 16]).float()
        samples.append((image, {"boxes": boxes, "labels": torch.ones(len(boxes)).long()}))
    return samples


class Detector(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = tiny_fcos()

    def forward(self, images, targets=None):
        return self.net(images, targets)

    def training_step(self, batch):
        return sum(self(*batch).values())

    def validation_step(self, batch):
        images, targets = batch
        pairs = zip(self(images), targets, strict=True)
        best = [box_iou(found["boxes"], truth["boxes"]).sum() for found, truth in pairs]
        self.log("overlap", sum(best), batch_size=len(images), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)
