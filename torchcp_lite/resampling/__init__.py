"""Methods that need no calibration split, because they refit a learner."""

from .base import Resampler
from .cross_calibrated import CrossCalibrated
from .full import FullConformal
from .learners import LightningLearner, SklearnLearner
from .plus import CVPlus, JackknifePlus
from .ridge import Ridge

__all__ = [
    "CVPlus",
    "CrossCalibrated",
    "FullConformal",
    "JackknifePlus",
    "LightningLearner",
    "Resampler",
    "Ridge",
    "SklearnLearner",
]
