"""The callbacks that many tests need, and what their checkpoints should hold."""

import torch

import torchcp_lite as cp
from tests.support.assertions import assert_same_state
from tests.support.data import binary_rows, class_rows, line_rows
from tests.support.modules import Classifier, Data, Regressor
from torchcp_lite.callbacks import CalibrationCallback, ConformalCallback


def aps(**options):
    return ConformalCallback(
        cp.SplitConformal(cp.APS()), calibrator=cp.TemperatureScaling(), **options
    )


def lac(**options):
    return ConformalCallback(cp.SplitConformal(cp.LAC()), **options)


def cqr(**options):
    return ConformalCallback(cp.SplitConformal(cp.CQR()), head=cp.QuantileHead(), **options)


def reference(model, rows=None):
    wrapped = cp.ConformalModel(
        model, cp.SplitConformal(cp.APS()), calibrator=cp.TemperatureScaling()
    )
    return wrapped.fit(rows or Data().calibration_dataloader())


def weights_in(path, kind=Classifier):
    model = kind()
    model.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    return model


def assert_carries_its_own(path):
    assert_same_state(
        cp.ConformalModel.from_checkpoint(path, Classifier()), reference(weights_in(path))
    )


PARTS = {
    "head": lambda: (cqr(), Regressor, line_rows),
    "adaptive": lambda: (
        ConformalCallback(cp.AdaptiveConformal(cp.Residual())),
        Regressor,
        line_rows,
    ),
    "options": lambda: (
        ConformalCallback(
            cp.SplitConformal(cp.RAPS("auto"), by_class=True, class_weights=[1, 2, 1]),
            calibrator=cp.VectorScaling(),
        ),
        Classifier,
        class_rows,
    ),
    "risk": lambda: (
        ConformalCallback(
            cp.RiskControl(cp.SAPS(), cp.miscoverage_rate, delta=0.2),
            calibrator=cp.IsotonicCalibration(),
        ),
        Classifier,
        class_rows,
    ),
    "drift": lambda: (cqr(drift=cp.DriftMonitor()), Regressor, line_rows),
    "selective": lambda: (ConformalCallback(cp.SelectivePrediction(0.6)), Classifier, class_rows),
    "operating point": lambda: (
        ConformalCallback(cp.OperatingPoint(false_positive_rate=0.2)),
        Regressor,
        binary_rows,
    ),
    "chain": lambda: (
        CalibrationCallback(
            cp.Chain([cp.UndersamplingCorrection(0.5), cp.PlattScaling(), cp.VennAbers()])
        ),
        Regressor,
        binary_rows,
    ),
}
