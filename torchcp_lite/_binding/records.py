"""A calibration as it is stored in a checkpoint or a file: tensors and plain values.

A checkpoint has it under ``checkpoint["callbacks"]["torchcp_lite/<name>"]``, with these keys:

- ``format`` and ``state``: the version, and the pipeline's state dict.
- Those of the model's ``Identity``, of which only ``weights`` is always there.
  It is ``ANY_MODEL`` if the fit saw no module, but only a function or outputs.
- Those of the :class:`FitRecord`. A calibration file has no ``run``.

For weights that could not be calibrated it has only ``format``, the ``failure``, and under ``part``
the description of the whole pipeline.
"""

import warnings
from typing import Any, TypedDict, cast

from .._data.runtime import RunRecord
from .._errors import CalibrationWarning, NotFittedError
from .._fit.inverse_transform import InverseTransform
from .._fit.pipeline import Pipeline
from .._model.identity import IDENTITY_KEYS, Identity
from .._model.weights import copy_to_cpu
from .._storage.settings import describe, first_difference, rebuild
from .._storage.state_format import FORMAT_VERSION, check_format, damaged_state, read_header

#: A calibration as it is stored: ``format``, the model's identity, a :class:`FitRecord`, ``state``.
Record = dict[str, Any]

#: In place of a digest of weights, for a calibration that belongs to no module yet.
ANY_MODEL = "any model"


class FitRecord(TypedDict, total=False):
    """What is known of a fit beside its parts and its model's identity."""

    #: The settings of the training loop.
    run: RunRecord
    #: The ``name`` and the identity of the submodule that alone predicts, if there is one.
    inner: dict[str, str]
    #: In an older state, the 16-bit types that the weights were cast to after the fit.
    rounded: str
    #: What a calibration file says of itself.
    file: "FileFacts"


class FileFacts(TypedDict):
    """When and by which version a calibration file was written, and the user's notes."""

    #: The time in UTC, in ISO 8601.
    created: str
    version: str
    #: As JSON text, so that nothing but JSON is ever stored.
    notes: str


def identity_in(record: Record) -> Identity:
    """Pick out the identity of the model that ``record`` was made with."""
    return {key: record[key] for key in IDENTITY_KEYS if key in record}


def fit_record_in(record: Record) -> FitRecord:
    """Pick out the entries of ``record`` that make up a :class:`FitRecord`."""
    keys = FitRecord.__annotations__
    return cast("FitRecord", {key: record[key] for key in keys if key in record})


def fitted_record(pipeline: Pipeline, entries: Record) -> Record:
    """Make the record of a fitted pipeline, with these entries about its model and its fit."""
    state = copy_to_cpu(pipeline.state_dict())  # a later fit may write in place
    return {"format": FORMAT_VERSION, **entries, "state": state}


def failure_record(pipeline: Pipeline, cause: str) -> Record:
    """Make what stands in for the record of weights that could not be calibrated."""
    return {"format": FORMAT_VERSION, "failure": cause, "part": describe(pipeline)}


def failure_error(cause: str) -> NotFittedError:
    """Make the error for a use of weights that could not be calibrated."""
    return NotFittedError(f"These weights could not be calibrated ({cause})")


def check_record(record: Record) -> None:
    """Refuse a record that is newer than this release, or not whole."""
    check_format(record.get("format", FORMAT_VERSION))
    needed = {"format", "weights", "state"}
    if "failure" in record:
        needed = {"format", "part"}
    missing = sorted(needed - set(record))
    if missing:
        raise damaged_state(f"the checkpoint's calibration lacks {missing}")


def saved_settings(record: Record) -> dict[str, Any]:
    """Give the description of the pipeline that made ``record``."""
    check_record(record)
    description: dict[str, Any] = record.get("part") or read_header(record["state"])["part"]
    return description


def has_rule(record: Record) -> bool:
    """Tell whether a record's pipeline has a conformal rule, and not only a calibrator."""
    return saved_settings(record)["settings"]["rule"] is not None


def uses_output_fn(record: Record) -> bool:
    """Tell whether a record's model was called through an ``output_fn``."""
    return bool(saved_settings(record)["settings"]["uses_output_fn"])


def settings_difference(record: Record, pipeline: Pipeline) -> str | None:
    """Say how ``pipeline`` differs from the one that made ``record``, if it does."""
    difference = first_difference(saved_settings(record), describe(pipeline))
    # "facts" is the stored name of the pipeline's fit_metadata.
    return difference or pipeline.other_names(read_header(record["state"])["facts"])


def rebuild_parts(record: Record, **passed: Any) -> dict[str, Any]:
    """Give the arguments for a wrapper like the one that made ``record``.

    Each keyword in ``passed``, such as ``rule``, is kept. If its value is None, that object is
    built from its saved settings, without a fit.
    """
    saved = saved_settings(record)["settings"]
    arguments = {"from_logits": saved["from_logits"], "class_axis": saved.get("class_axis", 1)}
    for name, part in passed.items():
        if part is None:
            part = _rebuilt(name, saved.get(name))
        arguments[name] = part
    return arguments


def _rebuilt(name: str, description: Any) -> Any:
    try:
        with warnings.catch_warnings():  # doubts about its settings were raised at the time
            warnings.simplefilter("ignore", CalibrationWarning)
            part = rebuild(description)
    except LookupError as unknown:
        raise ValueError(
            f"The saved {name} uses {unknown}, which is not in torchcp_lite and is never "
            f"imported from a file. Build it as it was, and pass it as {name}=."
        ) from None
    if isinstance(part, InverseTransform) and part.steps is None:
        raise ValueError(
            "This calibration was made with an inverse_transform of your own, and code is never "
            "saved. Pass that function as inverse_transform=."
        )
    return part
