"""Calibrators map logits to better logits."""

from .auto import AutoCalibration
from .base import Calibrator
from .chain import Chain
from .isotonic import IsotonicCalibration
from .platt import PlattScaling
from .temperature import TemperatureScaling
from .undersampling import UndersamplingCorrection
from .vector import VectorScaling
from .venn_abers import VennAbers

__all__ = [
    "AutoCalibration",
    "Calibrator",
    "Chain",
    "IsotonicCalibration",
    "PlattScaling",
    "TemperatureScaling",
    "UndersamplingCorrection",
    "VectorScaling",
    "VennAbers",
]
