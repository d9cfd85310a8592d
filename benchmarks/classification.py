"""Calibration and coverage on real classifier outputs.

python -m benchmarks.classification FOLDER

FOLDER holds cifar10_test_set_pyx.npy, imdb_test_set_pyx.npy and their *_original_labels.npy, from
github.com/cleanlab/label-errors (Apache-2.0). The labels are those of the data sets' authors.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.naive_bayes import GaussianNB
from torch import Tensor

import torchcp_lite as cp
from torchcp_lite import metrics
from torchcp_lite.report import calibration_report

from .common import overconfident_logits, print_table
from .peers import sklearn_calibrator

Outputs = tuple[Tensor, Tensor]
CALIBRATORS = {
    "temperature": cp.TemperatureScaling,
    "Platt": cp.PlattScaling,
    "vector": cp.VectorScaling,
    "isotonic": cp.IsotonicCalibration,
    "auto": cp.AutoCalibration,
}


def load(folder: Path, name: str) -> Outputs:
    probs, labels = (
        np.load(folder / f"{name}_test_set_{part}.npy") for part in ("pyx", "original_labels")
    )
    return cp.to_logits(probs), torch.from_numpy(labels.astype(np.int64))


def halves(data: Outputs, seed: int = 0) -> tuple[Outputs, Outputs]:
    first, second = np.array_split(np.random.default_rng(seed).permutation(len(data[1])), 2)
    return (data[0][first], data[1][first]), (data[0][second], data[1][second])


def other_models() -> Iterator[tuple[str, Outputs]]:
    for name, model, classes in (
        ("random forest, 5 classes", RandomForestClassifier(30, random_state=0), 5),
        ("random forest, binary", RandomForestClassifier(30, random_state=0), 2),
        ("naive Bayes, 5 classes", GaussianNB(), 5),
    ):
        x, y = make_classification(
            14_000, 40, n_informative=10, n_redundant=25, n_classes=classes, random_state=0
        )
        probs = model.fit(x[:4000], y[:4000]).predict_proba(x[4000:])
        yield name, (cp.to_logits(probs), torch.from_numpy(y[4000:]))
    logits, labels = overconfident_logits(10_000, 10)
    yield "underconfident (T = 0.3)", (logits / 5, labels)
    logits, labels = overconfident_logits(10_000, 100)
    biased = logits + torch.linspace(-1, 1, 100)
    yield "100 classes, biased, float16", (cp.to_logits(biased.softmax(1).half()), labels)


def calibration_rows(name: str, data: Outputs, with_ece: bool) -> Iterator[list[object]]:
    fit, (logits, labels) = halves(data)
    fitted = {key: make().fit(*fit) for key, make in CALIBRATORS.items()}
    outputs = [logits, *(calibrator(logits) for calibrator in fitted.values())]
    choice = " + ".join(f"{share:.0%} {key}" for key, share in fitted["auto"].choice.items())
    choice = choice.replace("Scaling", "").replace("Calibration", "")
    yield [name, *(float(metrics.log_loss(z, labels, from_logits=True)) for z in outputs), choice]
    if with_ece:
        errors = (metrics.expected_calibration_error(z, labels, from_logits=True) for z in outputs)
        peer = sklearn_calibrator("temperature", *fit).calibrated_classifiers_[0].calibrators[0]
        note = f"T = {fitted['temperature'].temperature:.3f}, scikit-learn {1 / peer.beta_:.3f}"
        yield [f"{name}, ECE", *map(float, errors), note]


def set_rows(data: Outputs, splits: int) -> Iterator[list[object]]:
    for name, make in {
        "LAC": cp.LAC,
        "APS": cp.APS,
        "APS, temperature": cp.APS,
        "APS, deterministic": lambda: cp.APS(randomized=False),
        "APS, include_last": lambda: cp.APS(include_last=True),
        "RAPS": cp.RAPS,
        "RAPS, auto, k_reg=1": lambda: cp.RAPS("auto", k_reg=1),
        "SAPS": cp.SAPS,
    }.items():
        row: list[object] = [name]
        for by_class in (False, True):
            found = []
            for seed in range(splits):
                torch.manual_seed(seed)
                fit, (logits, labels) = halves(data, seed)
                rule = cp.SplitConformal(make(), by_class=by_class, seed=seed)
                if name.endswith("temperature"):
                    cooled = cp.TemperatureScaling()
                    wrapped = cp.ConformalModel(torch.nn.Identity(), rule, calibrator=cooled)
                    sets = wrapped.fit([fit], progress=False)(logits)["sets"]
                else:
                    sets = rule.fit(*fit)(logits)
                each = metrics.class_coverage(sets, labels, reduction="none")
                found.append([metrics.coverage(sets, labels), metrics.set_size(sets), *each])
            mean = torch.tensor(found).mean(0).tolist()
            row += [mean[0], f"{mean[1]:.2f}", min(mean[2:])]
        yield row


def few_rows_row(name: str, data: Outputs) -> list[object]:
    losses = []
    for seed in range(30):
        order = np.random.default_rng(seed).permutation(len(data[1]))
        fit, (logits, labels) = ([part[rows] for part in data] for rows in np.split(order, [200]))
        outputs = logits, cp.AutoCalibration().fit(*fit)(logits)
        losses.append([metrics.log_loss(z, labels, from_logits=True) for z in outputs])
    return [name, *torch.tensor(losses).mean(0).tolist()]


def already_calibrated_rows() -> Iterator[list[object]]:
    for classes in (1, 10, 100):

        def draw(rows: int, seed: int, classes: int = classes) -> Outputs:
            logits, labels = overconfident_logits(rows, classes, seed)
            return logits / 1.5, labels

        new, labels = draw(50_000, 10_000)
        best = metrics.log_loss(new, labels, from_logits=True)
        outputs = (cp.AutoCalibration().fit(*draw(1000, seed))(new) for seed in range(30))
        costs = torch.stack(
            [metrics.log_loss(z, labels, from_logits=True) / best - 1 for z in outputs]
        )
        reports = (
            calibration_report(test=draw(1000, s), from_logits=True, seed=s) for s in range(600)
        )
        alarms = np.mean([report["test"].miscalibrated for report in reports])
        yield [max(2, classes), f"{costs.mean():.2%}", f"{costs.max():.2%}", f"{alarms:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    real = {"CIFAR-10": load(folder, "cifar10"), "IMDB": load(folder, "imdb")}
    sources = [*real.items(), *other_models()]
    rows = (row for name, data in sources for row in calibration_rows(name, data, name in real))
    print_table(["log loss", "none", *CALIBRATORS, "what auto chose"], rows)
    print_table(["log loss", "none", "auto"], (few_rows_row(*pair) for pair in real.items()))
    columns = ["coverage", "size", "worst class"]
    print_table(
        ["score", *columns, *(f"by class: {c}" for c in columns)], set_rows(real["CIFAR-10"], 100)
    )
    print_table(
        ["classes", "auto's mean cost", "worst of 30", "false alarms in 600"],
        already_calibrated_rows(),
    )


if __name__ == "__main__":
    main()
