"""Lightning callbacks. This is the only part of the package that imports Lightning."""

from .callbacks import CalibrationCallback, ConformalCallback

__all__ = ["CalibrationCallback", "ConformalCallback"]
