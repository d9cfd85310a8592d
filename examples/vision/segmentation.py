"""Masks that miss little.

A torchvision FCN finds the ink in noisy digits, and its masks miss at most 10% of it on average. A
second network tells background, outline and ink apart, with a guarantee for each of these classes.

python -m examples.vision.segmentation

It draws outputs/segmentation.png.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.models.segmentation.fcn import FCN, FCNHead

from examples.common.image_data import digit_rows
from torchcp_lite import (
    LAC,
    ConformalModel,
    MultiLabel,
    RiskControl,
    false_negative_rate,
    miscoverage_rate,
)

torch.manual_seed(0)
clean = nn.functional.interpolate(digit_rows()[0], size=24, mode="bilinear")
images, masks = clean + torch.randn_like(clean), clean > 0.5
train, calibration, test = torch.randperm(len(images)).split([700, 600, 497])


def trained(classes: int, target: torch.Tensor, loss: Callable) -> FCN:
    body = nn.Sequential(
        nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 1, 1), nn.ReLU()
    )
    net = FCN(create_feature_extractor(body, {"3": "out"}), FCNHead(32, classes))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    for rows in train.repeat(6).split(50):
        optimizer.zero_grad()
        loss(net(images[rows])["out"], target[rows]).backward()
        optimizer.step()
    return net


net = trained(1, masks.float(), nn.functional.binary_cross_entropy_with_logits)
wrapped = ConformalModel(net, RiskControl(MultiLabel(), false_negative_rate, alpha=0.1))
wrapped.fit(DataLoader(TensorDataset(images[calibration], masks[calibration]), batch_size=50))
with torch.no_grad():
    answer = wrapped(images[test])

found = {"p > 0.5": answer["probs"] > 0.5, "risk control": answer["sets"]}
for name, region in found.items():
    missed = false_negative_rate(region, masks[test]).mean()
    print(
        f"{name:13} misses {missed:.3f} of the ink, marks {region.float().mean():.3f} of the image"
    )
figure = Figure(figsize=(9, 4.8), layout="constrained")
pictures = {"image": images[test], "true mask": masks[test], **found}
for axes, (name, shown) in zip(figure.subplots(4, 8), pictures.items(), strict=True):
    for ax, picture in zip(axes, shown, strict=False):
        ax.imshow(picture[0], cmap="gray_r")
        ax.set(xticks=[], yticks=[])
    axes[0].set_ylabel(name)
Path("outputs").mkdir(exist_ok=True)
figure.savefig("outputs/segmentation.png", dpi=110)
print("Picture: outputs/segmentation.png")

names = ["background", "outline", "ink"]
labels = torch.bucketize(clean[:, 0], torch.tensor([0.4, 0.55]))
net = trained(len(names), labels, nn.functional.cross_entropy)
print(f"\n{'missed share of':15}", *(f"{name:>10}" for name in ["all", *names, "set size"]))
for by_class in (False, True):
    rule = RiskControl(LAC(), miscoverage_rate, alpha=0.1, by_class=by_class)
    wrapped = ConformalModel(net, rule).fit(
        DataLoader(TensorDataset(images[calibration], labels[calibration]), batch_size=50),
        progress=False,
    )
    with torch.no_grad():
        sets = wrapped(images[test])["sets"]
    shares = [false_negative_rate(sets[:, k], labels[test] == k) for k in range(len(names))]
    figures = [miscoverage_rate(sets, labels[test]), *shares, sets.sum(dim=1).float()]
    print(f"{f'by_class={by_class}':15}", *(f"{values.mean():10.3f}" for values in figures))
