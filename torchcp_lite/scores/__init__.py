"""Scores say how badly a label fits an output, and turn a threshold into a region."""

from .adaptive import APS, RAPS, SAPS
from .bands import RegressionScore
from .base import ClassScore, Score, SetScore
from .intervals import CQR, Residual, ScaledResidual
from .lac import LAC
from .multilabel import MultiLabel
from .pas import PAS

__all__ = [
    "APS",
    "CQR",
    "LAC",
    "PAS",
    "RAPS",
    "SAPS",
    "ClassScore",
    "MultiLabel",
    "RegressionScore",
    "Residual",
    "ScaledResidual",
    "Score",
    "SetScore",
]
