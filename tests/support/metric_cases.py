"""The metrics that the tests of every metric, and of devices, go through."""

import torch

from tests.support.data import calibrated_logits
from torchcp_lite import metrics as m

LOGITS, LABELS = calibrated_logits(120, 4)
PROBS = (2 * LOGITS).softmax(1)
SETS = PROBS > 0.3
Y = torch.linspace(-2, 2, 120)
INTERVALS = torch.stack([-PROBS[:, 0] - 1, PROBS[:, 1] + 1], -1)

#: The class, its functional twin, the options, and the data.
METRICS = {
    "ece": (m.ExpectedCalibrationError, m.expected_calibration_error, {}, PROBS, LABELS),
    "ece-mass": (
        m.ExpectedCalibrationError,
        m.expected_calibration_error,
        {"binning": "mass"},
        PROBS,
        LABELS,
    ),
    "ece-classwise": (
        m.ExpectedCalibrationError,
        m.expected_calibration_error,
        {"classwise": True, "num_classes": 4},
        PROBS,
        LABELS,
    ),
    "brier": (m.BrierScore, m.brier_score, {}, PROBS, LABELS),
    "log_loss": (m.LogLoss, m.log_loss, {"from_logits": True}, LOGITS, LABELS),
    "mmce": (m.MMCE, m.mmce, {}, PROBS, LABELS),
    "aurc": (m.AURC, m.aurc, {}, PROBS, LABELS),
    "coverage": (m.Coverage, m.coverage, {}, SETS, LABELS),
    "set_size": (m.SetSize, m.set_size, {}, SETS, LABELS),
    "empty_rate": (m.EmptyRate, m.empty_rate, {}, PROBS > 0.8, LABELS),
    "class_coverage": (lambda **o: m.ClassCoverage(4, **o), m.class_coverage, {}, SETS, LABELS),
    "size_coverage": (m.SizeCoverage, m.size_coverage, {}, SETS, LABELS),
    "interval_coverage": (m.Coverage, m.coverage, {}, INTERVALS, Y),
    "width": (m.IntervalWidth, m.interval_width, {}, INTERVALS, Y),
    "interval_score": (m.IntervalScore, m.interval_score, {"alpha": 0.2}, INTERVALS, Y),
}
