"""Many series of very different magnitudes.

A small network forecasts a week of simulated sales for 300 series, each with only three past
forecasts to calibrate on. With `scale_by_group=True`, small series get narrow intervals and large
series get wide ones.

python -m examples.regression.many_series

It draws outputs/many_series.png.
"""

from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import nn

import torchcp_lite as cp

N_SERIES, N_DAYS, LOOKBACK, HORIZON, N_WINDOWS = 300, 200, 28, 7, 3

torch.manual_seed(0)
sizes = torch.logspace(0, 4, N_SERIES)[:, None]
weekly = 0.3 * torch.sin(2 * torch.pi * (torch.arange(N_DAYS) / 7 + torch.rand(N_SERIES, 1)))
drift = 0.02 * torch.randn(N_SERIES, N_DAYS).cumsum(dim=1)
noise = (0.03 + 0.1 * torch.rand(N_SERIES, 1)) * torch.randn(N_SERIES, N_DAYS)
sales = sizes * (weekly + drift + noise).exp()


def windows(origins: range) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Roll the origin: give the days before and after each one, and the number of each series."""
    past = torch.cat([sales[:, origin - LOOKBACK : origin] for origin in origins])
    future = torch.cat([sales[:, origin : origin + HORIZON] for origin in origins])
    return past, future, torch.arange(N_SERIES).repeat(len(origins))


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(LOOKBACK, 32), nn.ReLU(), nn.Linear(32, HORIZON))

    def forward(self, past: torch.Tensor) -> torch.Tensor:
        level = past.mean(dim=1, keepdim=True)
        return level * (1 + self.net(past / level - 1))


# The last week is the test, and the three before it calibrate.
# Training uses only the days before those.
test_origin = N_DAYS - HORIZON
first_origin = test_origin - N_WINDOWS * HORIZON
past, future, _ = windows(range(LOOKBACK, first_origin - HORIZON + 1, 10))
model = Forecaster()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(200):
    optimizer.zero_grad()
    ((model(past) - future).abs() / past.mean(dim=1, keepdim=True)).mean().backward()
    optimizer.step()

past, future, series = windows(range(first_origin, test_origin, HORIZON))
shared = cp.ConformalModel(model, cp.SplitConformal(cp.Residual()))
shared.fit(past, future, progress=False)
scaled = cp.ConformalModel(model, cp.SplitConformal(cp.Residual(), scale_by_group=True))
scaled.fit(past, future, groups=series, progress=False)

past, future, series = windows(range(test_origin, test_origin + 1))
index = pd.MultiIndex.from_product(
    [range(N_SERIES), range(1, HORIZON + 1)], names=["series", "day"]
)
table = pd.DataFrame({"truth": future.flatten()}, index=index)
figure = Figure(figsize=(9, 3.5), layout="constrained")
ax = figure.subplots()
for level, alpha in {80: 0.2, 95: 0.05}.items():
    result = scaled(past, groups=series, alpha=alpha)
    table["forecast"] = result["prediction"].detach().flatten()
    table[[f"low {level}", f"high {level}"]] = result["intervals"].flatten(0, 1).numpy()
    for name, wrapped in {"one threshold": shared(past, alpha=alpha), "scaled": result}.items():
        fifths = zip(wrapped["intervals"].chunk(5), future.chunk(5), strict=True)
        coverages = [float(cp.metrics.coverage(*fifth)) for fifth in fifths]
        listed = " ".join(f"{coverage:.2f}" for coverage in coverages)
        print(f"{level}%, {name:13}: coverage from the smallest fifth to the largest: {listed}")
        style = "o-" if name == "scaled" else "x--"
        ax.plot(range(1, 6), coverages, style, label=f"{name}, for {level}%")
print(table.loc[[0, N_SERIES - 1]].to_string(float_format="{:,.1f}".format))

ax.set(xlabel="fifth of the series, from small to large", ylabel="coverage", xticks=range(1, 6))
ax.legend()
Path("outputs").mkdir(exist_ok=True)
table.to_csv("outputs/many_series.csv")
figure.savefig("outputs/many_series.png", dpi=110)
print("Table: outputs/many_series.csv. Picture: outputs/many_series.png")
