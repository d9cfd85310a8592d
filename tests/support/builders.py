"""Short ways to build the rules and wrappers that many tests need."""

import torch
from torch import nn

import torchcp_lite as cp
from tests.support.data import class_rows


def lac_model(model, rule=None, **options):
    return cp.ConformalModel(model, rule or cp.SplitConformal(cp.LAC()), **options)


def token_model(model, **options):
    return lac_model(
        model, cp.RiskControl(cp.LAC(), cp.miscoverage_rate, 0.2), class_axis=-1, **options
    )


X, Y = class_rows(300, 0)


def fitted_lac(model, **options):
    wrapped = cp.ConformalModel(model, cp.SplitConformal(cp.LAC()), **options)
    return wrapped.fit([(X, Y)], progress=False)


def on_scores(scores, alpha=0.1, *, groups=None, weights=None, **options):
    scores = torch.as_tensor(scores, dtype=torch.float64)
    rule = cp.SplitConformal(cp.Residual(), alpha, **options)
    return rule.fit(torch.zeros_like(scores), scores, groups=groups, weights=weights)


def lac_rule(**options):
    return cp.SplitConformal(cp.LAC(), **options)


def wrap_identity(rule, **options):
    return cp.ConformalModel(nn.Identity(), rule, **options)


def risk_rule(score, loss=cp.miscoverage_rate, **options):
    return cp.RiskControl(score, loss, **options)


def conformal(model, score=None, **options):
    return cp.ConformalModel(model, cp.SplitConformal(score or cp.LAC()), **options)
