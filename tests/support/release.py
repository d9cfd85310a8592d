"""What the release offered, and objects that it pickled, with the question to put to each.

``write`` made the two files in ``fixtures/`` with the released code. They are never written again.
Of the signatures, only those of names that the release's docs show are kept.
"""

import importlib
import inspect
import json
import pickle
import warnings

import torch
from torch import nn

import torchcp_lite as cp
from tests.support.data import calibrated_logits, class_rows, multilabel_logits, noisy_line
from tests.support.modules import Classifier, Data, quiet_trainer
from tests.support.paths import FIXTURES
from tests.support.served import RELEASED, fitted, request
from torchcp_lite import metrics
from torchcp_lite.callbacks import CalibrationCallback, ConformalCallback
from torchcp_lite.report import calibration_report

SIGNATURES, PICKLES = FIXTURES / "release_signatures.json", FIXTURES / "format_1_pickles.pt"
MODULES = [
    "torchcp_lite",
    *(
        f"torchcp_lite.{name}"
        for name in (
            "calibration",
            "callbacks",
            "conformal",
            "metrics",
            "plots",
            "report",
            "resampling",
            "scores",
            "wrappers",
        )
    ),
]


def parameters(function):
    """Name, kind and default of each parameter."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _members(kind):
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("torchcp_lite"):
            for name in vars(base):
                member = inspect.getattr_static(kind, name)
                if name[0] != "_" or name in ("__init__", "__call__"):
                    is_method = inspect.isfunction(member) or isinstance(member, classmethod)
                    yield name, parameters(getattr(kind, name)) if is_method else None


def offered():
    """By ``module:name.member``, the parameters; None for what is only read."""
    found, seen = {}, set()
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            item, key = getattr(module, name), f"{module.__name__}:{name}"
            found[key] = parameters(item) if inspect.isfunction(item) else None
            if inspect.isclass(item) and item not in seen:
                seen.add(item)
                found |= {f"{key}.{member}": value for member, value in _members(item)}
    return found


def mean_learner(x, y):
    return Constant(y.mean())


class Constant:
    def __init__(self, value):
        self.value = value

    def __call__(self, x):
        return self.value.expand(len(x))


def logit_learner(x, y):
    return first_three


def first_three(x):
    return x[:, :3]


def ask(item, method, args, kwargs):
    """The answer of a pickled object."""
    if method == "wrap":
        return item.wrap(args[0])(*args[1:], **kwargs)
    return getattr(item, method)(*args, **kwargs)


def _objects():
    """Name, object, method, arguments and keyword arguments."""
    for name in RELEASED:
        x, extras = request(name, 12, 1)
        yield f"wrapper {name}", fitted(name, rows=160), "__call__", (x,), extras

    (z, y), (single, bit) = calibrated_logits(60, 3), calibrated_logits(60, 1)
    for make in (cp.TemperatureScaling, cp.PlattScaling, cp.VectorScaling, cp.AutoCalibration):
        yield make.__name__, make().fit(3 * z, y), "__call__", (z[:12],), {}
    chain = cp.Chain([cp.UndersamplingCorrection(0.5), cp.IsotonicCalibration()])
    yield "Chain", chain.fit(single, bit), "__call__", (single[:12] + 0.01,), {}
    yield "VennAbers", cp.VennAbers().fit(single, bit), "bounds", (single[:12] + 0.01,), {}

    new, u, sites = calibrated_logits(12, 3, seed=1)[0], torch.linspace(0.1, 0.9, 12), ["a", "b"]
    rule = cp.SplitConformal(cp.RAPS(0.1, 1)).fit(z, y, groups=sites * 30)
    yield "groups", rule, "__call__", (new,), {"u": u, "groups": sites * 6, "alpha": 0.3}
    rule = cp.SplitConformal(cp.APS()).fit(z, y, weights=1 + z[:, 0].sigmoid())
    yield "p_values", rule, "p_values", (new, u), {"weights": 1 + u}
    rule = cp.RiskControl(cp.MultiLabel(), cp.false_negative_rate).fit(*multilabel_logits(60, 3))
    yield "RiskControl", rule, "__call__", (new,), {"alpha": 0.3}
    x, mean, _, truth = noisy_line(40)
    rule = cp.AdaptiveConformal(cp.Residual()).fit(mean, truth)
    yield "AdaptiveConformal", rule.update(mean, truth, region=rule(mean)), "__call__", (u,), {}
    yield "DensityRatio", cp.DensityRatio().fit(x, x + 0.1), "__call__", (x[:5],), {}
    head = cp.QuantileHead().fit(x, mean, truth)
    yield "QuantileHead", head, "__call__", (x[:5], mean[:5]), {}
    yield "QuantileHead layer", cp.QuantileHead(3), "__call__", (x[:5],), {}

    for name, method in {
        "JackknifePlus": cp.JackknifePlus(cp.Ridge()),
        "CVPlus": cp.CVPlus(mean_learner, folds=3),
        "FullConformal exact": cp.FullConformal(cp.Ridge(), cp.Residual()),
        "FullConformal grid": cp.FullConformal(
            mean_learner, cp.Residual(), candidates=torch.linspace(-9, 9, 19)
        ),
    }.items():
        yield name, method.fit(x, truth), "__call__", (x[:3] + 0.1,), {}
    (rows, labels), later = class_rows(60, 0), class_rows(12, 1)[0]
    method = cp.CVPlus(logit_learner, folds=3, score=cp.APS()).fit(rows, labels)
    yield "CVPlus sets", method, "__call__", (later,), {"u": u}
    method = cp.CrossCalibrated(logit_learner, cp.PlattScaling()).fit(rows, labels)
    yield "CrossCalibrated", method, "predict_proba", (later,), {}
    last = cp.LastLayerModel(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))).fit([(x, truth)])
    yield "LastLayerModel", last, "__call__", (x[:3],), {}

    metric = metrics.ExpectedCalibrationError(from_logits=True)
    metric.update(z, y)
    yield "metric", metric, "compute", (), {}
    metric = metrics.GroupCoverage(sites)
    yield "group metric", metric, "__call__", (z > 0, y), {"groups": sites * 30}
    yield "interval metric", metrics.IntervalScore(0.1), "__call__", ([[0.0, 1.0]], [2.0]), {}
    yield "report", calibration_report(a=(z, y), from_logits=True), "__repr__", (), {}

    model = Classifier()
    callbacks = [
        ConformalCallback(cp.SplitConformal(cp.APS()), calibrator=cp.TemperatureScaling()),
        CalibrationCallback(cp.PlattScaling()),
    ]
    quiet_trainer(*callbacks).fit(model, datamodule=Data())
    plain = Classifier()
    plain.load_state_dict(model.state_dict())
    yield "ConformalCallback", callbacks[0], "wrap", (plain, later), {"u": u}
    yield "CalibrationCallback", callbacks[1], "wrap", (plain, later), {}


def write():
    assert not SIGNATURES.exists(), "The release's files are never written again."
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in offered().items())
    SIGNATURES.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    with torch.no_grad():
        cases = {}
        for name, *case in _objects():
            stored = torch.tensor(list(pickle.dumps(case, protocol=4)), dtype=torch.uint8)
            cases[name] = {"pickle": stored, "answer": ask(*case)}
    torch.save(cases, PICKLES)
