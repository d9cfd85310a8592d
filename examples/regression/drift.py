"""Intervals for a drifting series.

Google's share price is predicted from the day before, and the daily changes grow with the price.
Intervals with a fixed threshold soon miss too often, while `AdaptiveConformal` widens them.

python -m examples.regression.drift

It draws outputs/drift.png. The prices are those of 2004 to 2008, as matplotlib ships them.
"""

from pathlib import Path

import torch
from matplotlib import cbook
from matplotlib.figure import Figure

from torchcp_lite import AdaptiveConformal, Residual, SplitConformal, metrics

START = 200

prices = torch.tensor(cbook.get_sample_data("goog.npz")["price_data"]["close"].copy())
forecast, truth = prices[:-1], prices[1:]
frozen = SplitConformal(Residual(), alpha=0.1).fit(forecast[:START], truth[:START])
adaptive = AdaptiveConformal(Residual(), alpha=0.1, window=START).fit(
    forecast[:START], truth[:START]
)

forecast, truth, issued = forecast[START:], truth[START:], []
for today, outcome in zip(forecast.split(1), truth.split(1), strict=True):
    issued.append(adaptive(today))
    adaptive.update(today, outcome, region=issued[-1])

figure = Figure(figsize=(10, 4), layout="constrained")
ax = figure.subplots()
ax.plot(truth - forecast, ".", color="0.3", markersize=3)
for name, intervals in {"frozen": frozen(forecast), "adaptive": torch.cat(issued)}.items():
    print(f"{name:9} coverage {metrics.coverage(intervals, truth):.3f} (target 0.9)")
    ax.fill_between(range(len(truth)), *(intervals.T - forecast), alpha=0.3, label=name)
ax.set(xlabel="trading day", ylabel="change in price")
ax.legend(loc="upper left")
Path("outputs").mkdir(exist_ok=True)
figure.savefig("outputs/drift.png", dpi=110)
print("Picture: outputs/drift.png")
