"""Fitted objects in every form that users store, with the answers that they gave.

``python -m tests.support.stored FILE`` writes them with the code at hand. That is done once for
each format version, and a file in ``fixtures/`` is never written again.
"""

import math
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import torchcp_lite as cp
from tests.support.data import calibrated_logits, half_empty, noisy_line, points
from tests.support.paths import FIXTURES
from tests.support.served import RELEASED, WRAPPERS, conformal, fitted, request

U = torch.linspace(0.05, 0.95, 40)


def with_zeros(n, seed):
    """The two least likely of five classes are at -inf, and so are some labels."""
    logits, labels = calibrated_logits(n, 5, 1.0, seed)
    return logits.masked_fill(logits < logits.sort(1).values[:, 2:3], -math.inf), labels


def line(n, seed):
    x, _, _, y = noisy_line(n, seed)
    return torch.cat([x, x[:, :1]], dim=1), y


#: How to build each, and the data that it is fitted and asked on.
PARTS = {
    "APS on zeros": (lambda: cp.SplitConformal(cp.APS(), 0.05), with_zeros),
    "RAPS on zeros": (lambda: cp.SplitConformal(cp.RAPS(include_last=True), 0.2), with_zeros),
    "SAPS on zeros": (lambda: cp.SplitConformal(cp.SAPS(), 0.05), with_zeros),
    "SAPS risk": (lambda: cp.RiskControl(cp.SAPS(), cp.miscoverage_rate, 0.05), with_zeros),
    "SAPS stream": (lambda: cp.AdaptiveConformal(cp.SAPS(), 0.05), with_zeros),
    "LAC tracker": (lambda: cp.QuantileTracker(cp.LAC(), 0.3), with_zeros),
    "temperature on zeros": (cp.TemperatureScaling, with_zeros),
    "Platt on zeros": (cp.PlattScaling, with_zeros),
    "auto on zeros": (cp.AutoCalibration, with_zeros),
    "all labels": (lambda: cp.SplitConformal(cp.MultiLabel()), half_empty),
    "share of labels": (
        lambda: cp.RiskControl(cp.MultiLabel(), cp.false_negative_rate),
        half_empty,
    ),
    "recall": (
        lambda: cp.RiskControl(cp.MultiLabel(), cp.false_negative_rate, skip_empty=True),
        half_empty,
    ),
    "distribution rule": (lambda: cp.ConformalDistribution(cp.Residual()), points),
    "monitor": (cp.DriftMonitor, points),
}
BUILDERS = {
    **{name: make for name, (make, _) in PARTS.items()},
    **{name: make for name, (make, *_) in WRAPPERS.items() if name not in RELEASED},
    "head at 0.3": lambda: conformal(1, cp.SplitConformal(cp.CQR(), 0.3), head=cp.QuantileHead()),
}


def answer(item, x, extras):
    """A monitor's answer is its evidence; then it is given ``x``, and must raise an alarm."""
    if not isinstance(item, cp.DriftMonitor):
        return item(x, **extras)
    return torch.tensor([item.evidence, item.alarm, item.update(x + 5).alarm])


def _cases():
    for name, (make, data) in PARTS.items():
        item, (x, target) = make().fit(*data(300, 0)), data(40, 1)
        if isinstance(item, cp.DriftMonitor):
            item.update(x, target)
        yield name, item, x, {"u": U} if isinstance(item, cp.Rule) else {}
    for name in WRAPPERS.keys() & BUILDERS.keys():
        yield name, fitted(name, rows=160), *request(name, 12, 1)
    head = BUILDERS["head at 0.3"]().fit([line(200, 0)], progress=False)
    yield "head at 0.3", head, line(12, 1)[0], {}


def _bytes(data):
    return torch.tensor(list(data), dtype=torch.uint8)


def write(path):
    assert not path.exists(), "A fixture is never written again."
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    cases = {}
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for name, item, x, extras in _cases():
            case = {"state": item.state_dict(), "pickle": _bytes(pickle.dumps(item, protocol=4))}
            if hasattr(item, "save_calibration"):
                item.save_calibration(folder)
                case["file"] = _bytes((Path(folder) / "calibration.pt").read_bytes())
            cases[name] = {**case, "x": x, "extras": extras, "answer": answer(item, x, extras)}
    torch.save(cases, path)


if __name__ == "__main__":
    write(Path(sys.argv[1]))

STORED_PARTS = {
    version: torch.load(FIXTURES / f"format_{version}_parts.pt", weights_only=True)
    for version in (1, 2)
}


def loaded(name, state):
    item = BUILDERS[name]()
    item.load_state_dict(state)
    return item
