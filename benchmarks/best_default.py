"""AutoCalibration beside probmetrics' default, and PAS beside other scores on a long tail.

python -m benchmarks.best_default FOLDER

FOLDER is as for benchmarks.classification, and also holds CASP.csv (UCI data set 265).
"""

import argparse
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch
from probmetrics.calibrators import get_calibrator
from sklearn.ensemble import RandomForestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import scale
from torch.nn.functional import cross_entropy, one_hot

import torchcp_lite as cp
from torchcp_lite import metrics

from .classification import Outputs, load
from .common import duration, print_table

SIZES, SPLITS = (100, 1000, 5000), 10


def outputs(folder: Path) -> Iterator[tuple[str, Outputs]]:
    yield "CIFAR-10", load(folder, "cifar10")
    yield "IMDB", load(folder, "imdb")
    table = pd.read_csv(folder / "CASP.csv").sample(25_000, random_state=0).to_numpy()
    for name, model, classes in (
        ("forest", RandomForestClassifier(60, random_state=0), 5),
        ("naive Bayes", GaussianNB(), 5),
        ("MLP", MLPClassifier((128, 64), max_iter=50, random_state=0), 12),
    ):
        x, y = scale(table[:, 1:]), pd.qcut(table[:, 0], classes, labels=False)
        probs = model.fit(x[:10_000], y[:10_000]).predict_proba(x[10_000:])
        yield f"CASP, {name}, {classes} classes", (cp.to_logits(probs), torch.tensor(y[10_000:]))


def calibrator_row(name: str, data: Outputs) -> list[object]:
    logits, labels, cells = data[0].float(), data[1], []
    for size in SIZES:
        found = []
        for seed in range(SPLITS):
            order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
            old, new, peer = order[:size], order[max(SIZES) :], get_calibrator("logistic")
            start = time.perf_counter()
            auto = cp.AutoCalibration().fit(logits[old], labels[old])
            middle = time.perf_counter()
            peer.fit(logits[old].softmax(1).numpy(), labels[old].numpy())
            times = [middle - start, time.perf_counter() - middle]
            theirs = torch.tensor(peer.predict_proba(logits[new].softmax(1).numpy())).log()
            losses = [float(cross_entropy(z, labels[new])) for z in (auto(logits[new]), theirs)]
            found.append(losses + times)
        ours, theirs, *times = torch.tensor(found).mean(0).tolist()
        cells.append(f"{ours:.4f} / {theirs:.4f}")
    return [name, *cells, " / ".join(map(duration, times))]


def long_tail_rows() -> Iterator[list[object]]:
    prior = 50.0 ** -torch.linspace(0, 1, 100)

    def draw(count: int, seed: int) -> Outputs:
        """The exact posterior, where each class shifts one coordinate of Gaussian noise by 3."""
        generator = torch.Generator().manual_seed(seed)
        labels = torch.multinomial(prior, count, replacement=True, generator=generator)
        x = torch.randn(count, 100, generator=generator) + 3 * one_hot(labels, 100)
        return 3 * x + prior.log(), labels

    logits, labels = draw(100_000, 10_000)
    scores = {"LAC": cp.LAC(), "APS": cp.APS(), "PAS, learnt": cp.PAS()}
    for name, score in (scores | {"PAS, given": cp.PAS(prior)}).items():
        found = []
        for seed in range(30):
            sets = cp.SplitConformal(score, seed=seed).fit(*draw(1000, seed))(logits)
            each = metrics.class_coverage(sets, labels, reduction="none").sort().values
            sizes = metrics.set_size(sets)
            found.append([metrics.coverage(sets, labels), sizes, each.mean(), each[:10].mean()])
        yield [name, *(f"{value:.3f}" for value in torch.tensor(found).mean(0))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print_table(
        ["log loss: ours / probmetrics", *(f"{size:,} samples" for size in SIZES), "time at 5,000"],
        (calibrator_row(*pair) for pair in outputs(folder)),
    )
    print_table(["score", "coverage", "size", "mean class", "worst tenth"], long_tail_rows())


if __name__ == "__main__":
    main()
