"""An interval for each pixel.

A network denoises enlarged digits whose bright pixels are the noisier ones, as on a camera. Each
pixel gets an interval, and on average these cover 90% of an image's labelled pixels.

python -m examples.vision.denoising

It draws outputs/denoising.png.
"""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from examples.common.image_data import digit_rows
from torchcp_lite import CQR, ConformalModel, QuantileHead, Residual, RiskControl, miscoverage_rate
from torchcp_lite.plots import plot_image_intervals

torch.manual_seed(0)
clean = nn.functional.interpolate(digit_rows()[0], size=24, mode="bilinear")
clean = clean + 0.02 * torch.randn_like(clean)
noisy = clean + (0.03 + 0.4 * clean.clamp(min=0)) * torch.randn_like(clean)
known = clean.masked_fill(torch.rand_like(clean) < 0.05, torch.nan)
train, calibration, test = torch.randperm(len(clean)).split([700, 600, 497])

net = nn.Sequential(
    nn.Conv2d(1, 12, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(12, 12, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(12, 1, 1),
)
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
for rows in train.repeat(8).split(50):
    optimizer.zero_grad()
    nn.functional.mse_loss(net(noisy[rows]), clean[rows]).backward()
    optimizer.step()

held_out = DataLoader(TensorDataset(noisy[calibration], known[calibration]), batch_size=50)
for name, score, head in (("residual", Residual(), None), ("head", CQR(), QuantileHead())):
    rule = RiskControl(score, miscoverage_rate, alpha=0.1, ignore_nan=True)
    wrapped = ConformalModel(net, rule, head=head).fit(held_out, max_values=50_000, progress=False)
    with torch.no_grad():
        intervals = wrapped(noisy[test])["intervals"]
    missed = miscoverage_rate(intervals, known[test], ignore_nan=True).mean()
    print(
        f"{name:8} misses {missed:.3f} of the pixels, at a mean width {intervals.diff().mean():.3f}"
    )

Path("outputs").mkdir(exist_ok=True)
ax = plot_image_intervals(noisy[test], intervals, known[test], ignore_nan=True)
ax.figure.savefig("outputs/denoising.png", dpi=110)
print("Picture: outputs/denoising.png")
