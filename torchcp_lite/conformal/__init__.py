"""Rules pick a score's threshold."""

from .adaptive import AdaptiveConformal
from .base import Rule
from .detection import DetectionControl
from .distribution import ConformalDistribution
from .drift import DriftMonitor
from .losses import false_negative_rate, miscoverage_rate
from .operating_point import OperatingPoint
from .risk import RiskControl
from .selective import SelectivePrediction
from .shift import DensityRatio, estimate_class_weights
from .split import SplitConformal
from .tracker import QuantileTracker

__all__ = [
    "AdaptiveConformal",
    "ConformalDistribution",
    "DensityRatio",
    "DetectionControl",
    "DriftMonitor",
    "OperatingPoint",
    "QuantileTracker",
    "RiskControl",
    "Rule",
    "SelectivePrediction",
    "SplitConformal",
    "estimate_class_weights",
    "false_negative_rate",
    "miscoverage_rate",
]
