"""The scores and rules that the tests of every score, and of devices, go through."""

import torch

import torchcp_lite as cp
from tests.support.assertions import covered
from tests.support.data import calibrated_logits, multilabel_logits, points, quantiles, spreads


def classes(n, seed):
    logits, labels = calibrated_logits(n, 6, 2.0, seed)
    return 1.5 * logits, labels


def confident(n, seed):
    return calibrated_logits(n, 6, 12.0, seed)


def binary(n, seed):
    return calibrated_logits(n, 1, 1.0, seed)


def labels(n, seed):
    return multilabel_logits(n, 12, seed)


def positive(n, seed):
    return [values.abs() for values in points(n, seed)]


class Margin(cp.ClassScore):
    """A score as a user would write it."""

    def all_scores(self, logits, u):
        return logits.mean(1, keepdim=True) - logits


class Penalised(cp.LAC):
    """A built-in score as a user would change it."""

    def all_scores(self, logits, u):
        return super().all_scores(logits, u) + torch.arange(logits.shape[1], device=logits.device)


CASES = {
    "LAC": (cp.LAC, classes),
    "LAC-binary": (cp.LAC, binary),
    "APS": (cp.APS, classes),
    "APS-binary": (cp.APS, binary),
    "APS-deterministic": (lambda: cp.APS(randomized=False), classes),
    "APS-include_last": (lambda: cp.APS(randomized=False, include_last=True), classes),
    "APS-confident": (cp.APS, confident),
    "RAPS": (lambda: cp.RAPS(0.05, 1), classes),
    "RAPS-include_last": (lambda: cp.RAPS(0.05, 1, include_last=True), classes),
    "SAPS": (cp.SAPS, classes),
    "PAS": (lambda: cp.PAS([50, 20, 9, 4, 2, 1]), classes),
    "PAS-binary": (lambda: cp.PAS([0.9, 0.1]), binary),
    "MultiLabel": (cp.MultiLabel, labels),
    "Residual": (cp.Residual, points),
    "ScaledResidual": (cp.ScaledResidual, spreads),
    "CQR": (cp.CQR, quantiles),
    "CQR-asymmetric": (lambda: cp.CQR(symmetric=False), quantiles),
    "Residual-signed": (lambda: cp.Residual(symmetric=False), points),
    "Residual-upper": (lambda: cp.Residual(side="upper"), points),
    "Residual-bounded": (lambda: cp.Residual(bounds=(0, None)), positive),
    "ScaledResidual-signed": (lambda: cp.ScaledResidual(symmetric=False), spreads),
    "ScaledResidual-lower": (lambda: cp.ScaledResidual(side="lower"), spreads),
    "CQR-upper": (lambda: cp.CQR(side="upper"), quantiles),
    "custom": (Margin, classes),
    "custom-LAC": (Penalised, classes),
}


def own_miss_loss(region, target):
    return 1 - covered(region, target).double()


RULES = {
    "split": cp.SplitConformal,
    "adaptive": cp.AdaptiveConformal,
    "tracker": cp.QuantileTracker,
    "risk": lambda score: cp.RiskControl(score, cp.miscoverage_rate),
    "own loss": lambda score: cp.RiskControl(score, own_miss_loss),
}


def each_rule(make):
    for name, rule in RULES.items():
        if make().tails == 1 or name in ("split", "adaptive", "tracker"):
            yield name, rule(make())
