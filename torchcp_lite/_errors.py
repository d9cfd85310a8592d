"""The package's exceptions, its warning, and the functions that tell a user of a problem."""

import inspect
import logging
import os
import sys
import warnings
from pathlib import Path

_PACKAGE_FOLDER = str(Path(__file__).parent) + os.sep
_LOGGER = logging.getLogger("torchcp_lite")
if _LOGGER.level == logging.NOTSET:
    _LOGGER.setLevel(logging.INFO)


class NotFittedError(RuntimeError):
    """A wrapper, rule or calibrator was used before its ``fit``."""


class StaleCalibrationError(RuntimeError):
    """The model has changed since calibration, or its rule or calibrator was refitted alone."""


class NoSamplesError(ValueError):
    """There was nothing to learn from."""


class BadSamplesError(ValueError):
    """Some samples hold unusable values.

    Its ``args`` are the problem, the number of such samples, the index of the first, and the
    remedy. The message is built from them only when it is shown, so that a caller can still
    replace the index within a batch by the index within the data set.
    """

    def __str__(self) -> str:
        problem, count, first, remedy = self.args
        noun = "samples" if count > 1 else "sample"
        return f"{problem} in {count} {noun} (the first is sample {first}). {remedy}"


class RefusedError(ValueError):
    """A check has found that the guarantee would not hold, and its message has the remedy."""


class ClassAxisError(ValueError):
    """The logits seem to have their classes last, and ``class_axis=-1`` is the remedy.

    Callers add advice on ``batch_fn`` or ``output_fn`` to other errors. This type tells them
    to add none.
    """


class CalibrationWarning(UserWarning):
    """This library's warning, for a result that may be less useful than it looks.

    Examples are sets that contain every class because there were too few calibration samples, and a
    test set on which the guarantee does not hold. The message says what to do.
    """


def warn(message: str) -> None:
    """Issue a :class:`CalibrationWarning` from the nearest line outside this package."""
    stacklevel = 1
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        stacklevel += 1
        frame = frame.f_back
    warnings.warn(message, CalibrationWarning, stacklevel=stacklevel)


def refuse_or_warn(problem: str, *, sure: bool) -> None:
    """Raise for input that is wrong beyond doubt, and warn of input that only may be."""
    if sure:
        raise ValueError(problem)
    warn(problem)


def inform(message: str) -> None:
    """Send a notice to the logger ``torchcp_lite``, or to stderr where logging is not set up."""
    if _LOGGER.hasHandlers():
        _LOGGER.info(message)
    elif _LOGGER.isEnabledFor(logging.INFO):
        sys.stderr.write(f"{message}\n")


def offloaded_error() -> ValueError:
    """Make the error for a model whose weights are not in memory."""
    return ValueError(
        "The model has weights on the meta device, as an offloaded one does, so they cannot be "
        "tied to a calibration. Load it whole, or collect its outputs and fit the rule on those."
    )
