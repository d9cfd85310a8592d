"""Metrics, each a ``torchmetrics.Metric``. Most have a function of the same name too.

All update with ``(preds, target)``, and ``GroupCoverage`` also with ``groups``. Their state is in
float64, so a result does not depend on how the samples were batched or divided among processes.
"""

from .calibration_error import ExpectedCalibrationError, expected_calibration_error
from .conditional import (
    ClassCoverage,
    GroupCoverage,
    SizeCoverage,
    class_coverage,
    group_coverage,
    size_coverage,
)
from .curve import Curve, calibration_curve
from .detection import DetectionCalibrationError, DetectionRecall
from .distributions import CRPS, crps
from .kernel import MMCE, mmce
from .proper import BrierScore, LogLoss, brier_score, log_loss
from .regions import (
    Coverage,
    EmptyRate,
    IntervalScore,
    IntervalWidth,
    SetSize,
    coverage,
    empty_rate,
    interval_score,
    interval_width,
    set_size,
)
from .selective import AURC, RiskCoverage, aurc, risk_coverage_curve

__all__ = [
    "AURC",
    "CRPS",
    "MMCE",
    "BrierScore",
    "ClassCoverage",
    "Coverage",
    "Curve",
    "DetectionCalibrationError",
    "DetectionRecall",
    "EmptyRate",
    "ExpectedCalibrationError",
    "GroupCoverage",
    "IntervalScore",
    "IntervalWidth",
    "LogLoss",
    "RiskCoverage",
    "SetSize",
    "SizeCoverage",
    "aurc",
    "brier_score",
    "calibration_curve",
    "class_coverage",
    "coverage",
    "crps",
    "empty_rate",
    "expected_calibration_error",
    "group_coverage",
    "interval_score",
    "interval_width",
    "log_loss",
    "mmce",
    "risk_coverage_curve",
    "set_size",
    "size_coverage",
]
