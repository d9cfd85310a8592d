"""Every method on Iris.

The classification methods predict the species, and the regression methods predict the petal width.
One table gives the coverage, size and time of each.

python -m examples.classification.iris

It draws outputs/iris.png. Each repeat holds out 30 of the 150 flowers. Split methods train on 40 of
the rest and calibrate on 80; the refitting methods use all 120. Times include the training.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import Tensor, nn

import torchcp_lite as cp
from torchcp_lite import metrics

ALPHA, TRAIN = 0.1, 40
#: From training rows, their targets, new rows and (for the adaptive rule) theirs, to regions.
Method = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

lda, ridge = cp.SklearnLearner(LinearDiscriminantAnalysis()), cp.Ridge(0.1)


class Network(nn.Module):
    """A fitted predictor as a module, with a layer whose input a head can use."""

    def __init__(self, predictor: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.predictor, self.features = predictor, nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.predictor(self.features(x))


def band(x: Tensor, y: Tensor) -> Callable[[Tensor], Tensor]:
    """A mean and a spread, the second fitted to the first's absolute residuals."""
    mean = ridge(x, y)
    spread = ridge(x, (y - mean(x)).abs())
    return lambda new: torch.stack([mean(new), spread(new).clamp(min=0.05)], dim=-1)


def quantiles(x: Tensor, y: Tensor) -> Callable[[Tensor], Tensor]:
    fitted = band(x, y)
    return lambda new: fitted(new) @ torch.tensor([[1.0, 1.0], [-2.0, 2.0]])


def split(
    learner: Callable, rule: cp.Rule, extras: Callable = lambda x: {}, **parts: object
) -> Method:
    def run(x: Tensor, y: Tensor, new: Tensor, truth: Tensor) -> Tensor:
        wrapped = cp.ConformalModel(Network(learner(x[:TRAIN], y[:TRAIN])), rule, **parts)
        wrapped.fit(
            [{"inputs": x[TRAIN:], "target": y[TRAIN:], **extras(x[TRAIN:])}], progress=False
        )
        regions = []
        online = isinstance(rule, cp.AdaptiveConformal)
        for rows, labels in zip(
            *(t.split(1 if online else len(t)) for t in (new, truth)), strict=True
        ):
            answer = wrapped(rows, **extras(rows))
            regions.append(answer.get("sets", answer.get("intervals")))
            if online:
                wrapped.update(rows, target=labels, region=regions[-1])
        return torch.cat(regions)

    return run


def plain(score: cp.Score, **options: object) -> cp.Rule:
    return cp.SplitConformal(score, ALPHA, **options)


def refit(method: Callable) -> Method:
    return lambda x, y, new, truth: method.fit(x, y)(new)


def cross_calibrated(x: Tensor, y: Tensor) -> Callable[[Tensor], Tensor]:
    return cp.CrossCalibrated(lda, cp.TemperatureScaling()).fit(x, y)


def one_hot_lda(x: Tensor, y: Tensor) -> Callable[[Tensor], Tensor]:
    fitted = lda(x, y.argmax(1))
    return lambda new: fitted(new).exp().logit()


CALIBRATORS = (
    cp.TemperatureScaling,
    cp.PlattScaling,
    cp.VectorScaling,
    cp.IsotonicCalibration,
    cp.AutoCalibration,
)
SPECIES = {
    **{
        type(s).__name__: split(lda, plain(s))
        for s in (cp.LAC(), cp.APS(), cp.RAPS(k_reg=1), cp.SAPS())
    },
    **{
        f"LAC, {kind.__name__}": split(lda, plain(cp.LAC()), calibrator=kind())
        for kind in CALIBRATORS
    },
    "LAC, CrossCalibrated": split(cross_calibrated, plain(cp.LAC())),
    "LAC, by_class": split(lda, plain(cp.LAC(), by_class=True)),
    "LAC, class_weights": split(lda, plain(cp.LAC(), class_weights=[1, 1, 1])),
    "LAC, delta=0.1": split(lda, plain(cp.LAC(), delta=0.1)),
    "AdaptiveConformal": split(lda, cp.AdaptiveConformal(cp.LAC(), ALPHA)),
    "RiskControl": split(lda, cp.RiskControl(cp.LAC(), cp.miscoverage_rate, ALPHA)),
    "JackknifePlus": refit(cp.JackknifePlus(lda, ALPHA, score=cp.LAC())),
    "CVPlus": refit(cp.CVPlus(lda, ALPHA, score=cp.LAC())),
    "FullConformal": refit(cp.FullConformal(lda, cp.LAC(), ALPHA)),
}
LABELS = {"MultiLabel": split(one_hot_lda, plain(cp.MultiLabel()))}
BINARY = {
    "LAC, VennAbers": split(lda, plain(cp.LAC()), calibrator=cp.VennAbers()),
    "LAC, UndersamplingCorrection": split(
        lda, plain(cp.LAC()), calibrator=cp.UndersamplingCorrection(1.0)
    ),
}
WIDTH = {
    "Residual": split(ridge, plain(cp.Residual())),
    "Residual, groups": split(ridge, plain(cp.Residual()), lambda x: {"groups": x[:, 2] > 2.5}),
    "Residual, weights": split(
        ridge, plain(cp.Residual()), lambda x: {"weights": torch.ones(len(x))}
    ),
    "ScaledResidual": split(band, plain(cp.ScaledResidual())),
    "CQR": split(quantiles, plain(cp.CQR())),
    "CQR, asymmetric": split(quantiles, plain(cp.CQR(symmetric=False))),
    "CQR, QuantileHead": split(ridge, plain(cp.CQR()), head=cp.QuantileHead(layer="features")),
    "AdaptiveConformal": split(ridge, cp.AdaptiveConformal(cp.Residual(), ALPHA)),
    "JackknifePlus": refit(cp.JackknifePlus(ridge, ALPHA)),
    "CVPlus": refit(cp.CVPlus(ridge, ALPHA)),
    "CVPlus, CQR": refit(cp.CVPlus(quantiles, ALPHA, score=cp.CQR())),
    "FullConformal": refit(cp.FullConformal(ridge, cp.Residual(), ALPHA)),
}


def measure(method: Method, x: Tensor, y: Tensor, repeats: int) -> np.ndarray:
    """Mean coverage, size and milliseconds."""
    found = []
    for seed in range(repeats):
        torch.manual_seed(seed)
        known, new = torch.randperm(len(y)).split([120, 30])
        start = time.perf_counter()
        region = method(x[known], y[known], x[new], y[new])
        elapsed = 1000 * (time.perf_counter() - start)
        size = metrics.set_size if region.dtype == torch.bool else metrics.interval_width
        found.append(
            [metrics.coverage(region, y[new], multilabel=y.ndim == 2), size(region), elapsed]
        )
    return np.mean(found, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=20)
    repeats = parser.parse_args().repeats
    features, species = (torch.tensor(array) for array in load_iris(return_X_y=True))
    x = features.float()
    print(f"{'target':19}{'method':30}{'coverage':>9}{'size':>7}{'ms':>8}")
    figure = Figure(figsize=(7, 7), layout="constrained")
    ax = figure.subplots()
    for target, methods, data in (
        ("species", SPECIES, (x, species)),
        ("species, as labels", LABELS, (x, nn.functional.one_hot(species))),
        ("is it virginica?", BINARY, (x, (species == 2).long())),
        ("petal width (cm)", WIDTH, (x[:, :3], x[:, 3])),
    ):
        for name, method in methods.items():
            coverage, size, milliseconds = measure(method, *data, repeats)
            print(f"{target:19}{name:30}{coverage:>9.3f}{size:>7.2f}{milliseconds:>8.1f}")
            ax.plot(coverage, f"{target}: {name}", "o", color="C0")
    ax.axvline(0.9, color="0.4", linestyle="--")
    ax.set(xlabel="coverage, for a target of 0.9")
    ax.invert_yaxis()
    Path("outputs").mkdir(exist_ok=True)
    figure.savefig("outputs/iris.png", dpi=100)


if __name__ == "__main__":
    main()
