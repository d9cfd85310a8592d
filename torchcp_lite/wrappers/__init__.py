"""Wrappers add a model and a loader to calibrators and rules."""

from .last_layer import LastLayerModel
from .models import CalibratedModel, ConformalModel

__all__ = ["CalibratedModel", "ConformalModel", "LastLayerModel"]
