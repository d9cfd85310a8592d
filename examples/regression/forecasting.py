"""Forecasts with labels that arrive late.

A share price is forecast for three horizons, so each label arrives some days after its forecast.
`QuantileTracker` learns from these late labels, and keeps its coverage when the market gets
rougher.

python -m examples.regression.forecasting

It draws outputs/forecasting.png. The series is Google's from 2004 to 2008, as matplotlib ships it,
with noise added from day 600 on. The model forecasts the logarithm, and the intervals are in
dollars.
"""

from pathlib import Path

import torch
from matplotlib import cbook
from matplotlib.figure import Figure
from torch import nn
from torch.distributions import ExpTransform

from torchcp_lite import ConformalModel, QuantileTracker, Residual, SplitConformal, metrics

HORIZONS, START, ROUGH = torch.tensor([1, 3, 7]), 200, 600

torch.manual_seed(0)
logged = torch.tensor(cbook.get_sample_data("goog.npz")["price_data"]["close"].copy()).log()
logged[ROUGH:] += 0.1 * torch.randn(len(logged) - ROUGH)
days = torch.arange(len(logged) - HORIZONS[-1])
x, y = logged[days, None], logged[days[:, None] + HORIZONS]


class LastValue(nn.Module):
    def forward(self, today: torch.Tensor) -> torch.Tensor:
        return today.expand(-1, len(HORIZONS))


# On day START the latest rows still lack their longer horizons.
known = y[:START].where(days[:START, None] + HORIZONS <= START, torch.nan)
frozen, tracked = (
    ConformalModel(
        LastValue(), kind(Residual(), alpha=0.1, ignore_nan=True), inverse_transform=ExpTransform()
    ).fit([(x[:START], known)], progress=False)
    for kind in (SplitConformal, QuantileTracker)
)

issued = {}
for today in range(START, len(days)):
    for horizon in HORIZONS.tolist():  # today's price is one label each of three earlier forecasts
        if (then := today - horizon) in issued:
            label = y[then, None].where(horizon == HORIZONS, torch.nan)
            tracked.update(x[then, None], target=label, region=issued[then])
    issued[today] = tracked(x[today, None])["intervals"]

prices = y[START:].exp()
found = {"frozen": frozen(x[START:])["intervals"], "tracked": torch.cat(list(issued.values()))}
for column, horizon in enumerate(HORIZONS.tolist()):
    print(f"{horizon} days ahead:", end="")
    for name, intervals in found.items():
        rate = metrics.coverage(intervals, prices, reduction="none")[column]
        width = metrics.interval_width(intervals, reduction="none")[column]
        print(f"   {name} {rate:.3f} at ${width:3.0f} wide", end="")
    print()

figure = Figure(figsize=(10, 4), layout="constrained")
ax = figure.subplots()
for name, intervals in found.items():
    ax.fill_between(days[START:], *intervals[:, -1].T, alpha=0.35, label=name)
ax.plot(days[START:], prices[:, -1], ".", color="0.2", markersize=3)
ax.set(xlabel="trading day", ylabel=f"price in dollars, {HORIZONS[-1]} days later")
ax.legend(loc="upper left")
Path("outputs").mkdir(exist_ok=True)
figure.savefig("outputs/forecasting.png", dpi=110)
print("Picture: outputs/forecasting.png")
