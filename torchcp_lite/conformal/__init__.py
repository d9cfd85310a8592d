"""Rules pick a score's threshold."""

from .adaptive import AdaptiveConformal
from .base import Rule
from .losses import false_negative_rate, miscoverage_rate
from .risk import RiskControl
from .shift import DensityRatio, estimate_class_weights
from .split import SplitConformal

__all__ = [
    "AdaptiveConformal",
    "DensityRatio",
    "RiskControl",
    "Rule",
    "SplitConformal",
    "estimate_class_weights",
    "false_negative_rate",
    "miscoverage_rate",
]
