"""Lightning callbacks. This is the only part of the package that imports Lightning."""

from . import both_packages  # noqa: F401  (it must be the first to import Lightning)
from .callbacks import CalibrationCallback, ConformalCallback

__all__ = ["CalibrationCallback", "ConformalCallback"]
