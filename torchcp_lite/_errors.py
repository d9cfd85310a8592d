"""The package's own exceptions, warning and notices."""

import inspect
import logging
import os
import sys
import warnings
from pathlib import Path

_PACKAGE = str(Path(__file__).parent) + os.sep
_LOGGER = logging.getLogger("torchcp_lite")
if _LOGGER.level == logging.NOTSET:
    _LOGGER.setLevel(logging.INFO)


class NotFittedError(RuntimeError):
    """Something was used before its ``fit``."""


class StaleCalibrationError(RuntimeError):
    """The model, the rule or the calibrator has changed since the calibration was made."""


class NoSamplesError(ValueError):
    """There was nothing to learn from."""


class BadSamplesError(ValueError):
    """Some rows hold unusable values. Its args: the problem, their count, the first, the remedy."""

    def __str__(self) -> str:
        problem, count, first, remedy = self.args
        found = f"{count} sample{'s' * (count > 1)} (the first is sample {first})"
        return f"{problem} in {found}. {remedy}"


class CalibrationWarning(UserWarning):
    """The result is usable, but weaker than it looks."""


def warn(message: str) -> None:
    """Issue a :class:`CalibrationWarning` from the nearest line outside this package."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, CalibrationWarning, stacklevel=level)


def refuse_or_warn(problem: str, *, sure: bool) -> None:
    """Raise for input that is wrong beyond doubt, and warn of input that only may be."""
    if sure:
        raise ValueError(problem)
    warn(problem)


def inform(message: str) -> None:
    """A notice for the logger ``torchcp_lite``; on stderr where logging is not set up."""
    if _LOGGER.hasHandlers():
        _LOGGER.info(message)
    elif _LOGGER.isEnabledFor(logging.INFO):
        sys.stderr.write(f"{message}\n")


class ClassAxisError(ValueError):
    """``class_axis=-1`` is the remedy, so no advice on ``batch_fn`` or ``output_fn`` is added."""


def offloaded_error() -> ValueError:
    """Make the error for a model whose weights are not in memory."""
    return ValueError(
        "The model has weights on the meta device, as an offloaded one does, so they cannot be "
        "tied to a calibration. Load it whole, or collect its outputs and fit the rule on those."
    )
