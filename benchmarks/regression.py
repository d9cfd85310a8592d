"""Interval widths in the protocol of Romano, Patterson and Candès (2019).

python -m benchmarks.regression FOLDER [--seeds 20 5]

FOLDER holds Concrete_Data.csv (UCI 165, Yeh) and CASP.csv (UCI 265, Rana), as kept in
github.com/yromano/cqr. Rows go 40% to train a 64-64 ReLU network, 40% to calibrate and 20% to test;
x is standardised and y divided by mean |y| on the training part; alpha is 0.1.
"""

import argparse
import copy
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import torchcp_lite as cp
from torchcp_lite import metrics

from .common import print_table


def train_network(x: Tensor, y: Tensor) -> nn.Module:
    """Squared error with Adam, stopped early on a tenth of the training rows."""
    net = nn.Sequential(
        nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )
    optimizer, held = torch.optim.Adam(net.parameters(), 1e-3), len(x) // 10
    best, best_loss, stale = net, float("inf"), 0
    for _ in range(1000):
        for rows in (held + torch.randperm(len(x) - held)).split(64):
            optimizer.zero_grad()
            nn.functional.mse_loss(net(x[rows])[:, 0], y[rows]).backward()
            optimizer.step()
        loss, stale = nn.functional.mse_loss(net(x[:held])[:, 0], y[:held]).item(), stale + 1
        if loss < best_loss:
            best, best_loss, stale = copy.deepcopy(net), loss, 0
        elif stale > max(10, 20_000 // len(x)):
            break
    return best


def one_split(x: Tensor, y: Tensor, seed: int) -> list[list[float]]:
    torch.manual_seed(seed)
    train, calibration, test = torch.randperm(len(y)).tensor_split(
        [int(0.4 * len(y)), int(0.8 * len(y))]
    )
    x, y = (x - x[train].mean(0)) / x[train].std(0), y / y[train].abs().mean()
    net, found = train_network(x[train], y[train]), []
    for score, head, head_loader in (
        (cp.Residual(), None, None),
        (cp.CQR(), cp.QuantileHead(), [(x[train], y[train])]),
        (cp.CQR(), cp.QuantileHead(), None),
    ):
        wrapped = cp.ConformalModel(net, cp.SplitConformal(score, seed=seed), head=head)
        wrapped.fit([(x[calibration], y[calibration])], head_loader=head_loader, progress=False)
        intervals = wrapped(x[test])["intervals"]
        found.append(
            [metrics.coverage(intervals, y[test]).item(), metrics.interval_width(intervals).item()]
        )
    return found


def rows(folder: Path, seeds: list[int]) -> Iterator[list[object]]:
    sources = (("concrete", "Concrete_Data.csv", -1), ("bio", "CASP.csv", 0))
    for (name, file, target), count in zip(sources, seeds, strict=True):
        table = np.loadtxt(folder / file, delimiter=",", skiprows=1, dtype=np.float32)
        x, y = torch.tensor(np.delete(table, target, axis=1)), torch.tensor(table[:, target])
        means = np.mean([one_split(x, y, seed) for seed in range(count)], axis=0)
        methods = (
            "residual",
            "head on the training samples",
            "head on half the calibration samples",
        )
        for method, (coverage, width) in zip(methods, means, strict=True):
            yield [
                f"{name}, {count} seeds",
                method,
                f"{coverage:.3f}",
                f"{width:.3f}",
                f"{width / means[0, 1] - 1:+.1%}",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs=2, default=[20, 5], help="for concrete and bio")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print_table(
        ["data", "method", "coverage", "mean width", "against the residual"],
        rows(args.folder, args.seeds),
    )


if __name__ == "__main__":
    main()
