"""Object detection with a guaranteed recall.

A tiny FCOS detector learns to find digits on a canvas. The callback picks the confidence threshold
for a recall of 90%, and adds enlarged boxes that contain 90% of the found digits.

python -m examples.vision.detection

It draws outputs/detections.png. It takes about a minute on a CPU.
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead

import torchcp_lite as cp
from examples.common.image_data import digit_rows

SIDE = 64


def canvases(digits: torch.Tensor, labels: torch.Tensor, count: int) -> list[tuple]:
    """Make noisy images, each with up to four digits of any size and brightness."""
    samples = []
    for _ in range(count):
        image, boxes, names = 0.3 * torch.rand(1, SIDE, SIDE), [], []
        for quarter in torch.randperm(4)[: torch.randint(5, ())].tolist():
            which, size = int(torch.randint(len(digits), ())), int(torch.randint(14, 29, ()))
            x, y = (32 * q + int(torch.randint(33 - size, ())) for q in divmod(quarter, 2))
            digit = nn.functional.interpolate(digits[which, None], size, mode="bilinear")[0]
            image[:, y : y + size, x : x + size] += (0.4 + 0.6 * torch.rand(())) * digit
            boxes.append([x, y, x + size, y + size])
            names.append(int(labels[which]))
        corners = torch.tensor(boxes).float().reshape(-1, 4)
        samples.append((image, {"boxes": corners, "labels": torch.tensor(names).long()}))
    return samples


def loader(samples: list[tuple], **options: bool) -> DataLoader:
    return DataLoader(samples, 16, collate_fn=lambda own: tuple(zip(*own, strict=True)), **options)


class Detector(L.LightningModule):
    """An ordinary module around torchvision's detector. It knows nothing of the callback."""

    def __init__(self) -> None:
        super().__init__()
        layers = []
        for before, after, stride in ((1, 16, 2), (16, 32, 2), (32, 64, 2), (64, 64, 1)):
            layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
        backbone = nn.Sequential(*layers)
        backbone.out_channels = 64
        self.net = FCOS(
            backbone,
            num_classes=None,
            min_size=SIDE,
            max_size=SIDE,
            image_mean=[0.0],
            image_std=[1.0],
            anchor_generator=AnchorGenerator(((8,),), ((1.0,),)),
            head=FCOSHead(64, 1, num_classes=10, num_convs=1),
            score_thresh=0.01,  # low, so that the calibration has all the detections to choose from
        )

    def forward(self, images, targets=None):
        return self.net(images, targets)

    def training_step(self, batch):
        return sum(self(*batch).values())

    def test_step(self, batch):
        self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--images", type=int, default=2000, help="to train on")
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--alpha", type=float, default=0.1)
parser.add_argument("--output", type=Path, default=Path("outputs/detections.png"))
args = parser.parse_args()

torch.manual_seed(0)
digits, labels = digit_rows()
seen, unseen = torch.randperm(len(labels)).split([1000, 797])
train = canvases(digits[seen], labels[seen], args.images)
held_out, test = (canvases(digits[unseen], labels[unseen], args.images // 2) for _ in range(2))

rule = cp.DetectionControl(args.alpha, box_alpha=0.1)
callback = cp.callbacks.ConformalCallback(
    rule, calibrator=cp.PlattScaling(), dataloader=loader(held_out)
)
options = {"logger": False, "enable_checkpointing": False, "devices": 1}
model, trainer = Detector(), L.Trainer(max_epochs=args.epochs, callbacks=[callback], **options)
trainer.fit(model, loader(train, shuffle=True))
(logged,) = trainer.test(model, loader(test), verbose=False)

print(f"score threshold  {rule.threshold:.3f}")
print(f"recall           {logged['conformal/recall']:.3f} (target {1 - args.alpha:g})")
print(f"precision        {logged['conformal/precision']:.3f}")
print(f"in outer boxes   {logged['conformal/box_coverage']:.3f} (target 0.9)")
print(f"margin           {rule.margin:.3f} of a box's sides")
print(
    f"ECE              {logged['conformal/ece_uncalibrated']:.3f} -> {logged['conformal/ece']:.3f}"
)

images, targets = zip(*test[:8], strict=True)
args.output.parent.mkdir(parents=True, exist_ok=True)
cp.plots.plot_detections(images, callback.wrap(model)(images), targets).figure.savefig(args.output)
