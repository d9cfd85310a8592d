"""A calibration as it is stored in a checkpoint or a file: tensors and plain values.

A checkpoint has it under ``checkpoint["callbacks"]["torchcp_lite/<name>"]``, with these keys:

- ``format`` and ``state``: the version, and the state dict without the network.
- ``weights``: a SHA-256 of the network's named parameters and buffers, as float32. Beside it are
  ``other_state``, ``adapters`` and ``unwatched``, for a model that has those.
- ``contents`` and ``activations``: digests of all that in its order and without names, and of the
  activations' types. A record without them is checked by name.
- ``depth``: how many modules lie around all the weights, where those may not be taken away.
- ``inner``: where one submodule predicts, its ``name`` and digests.
- ``run``: the Trainer's ``precision`` and ``fast_dev_run``, which entries of a batch were the
  ``inputs``, whether ``input_hooks`` changed them, and ``load_hook`` if the fit came after
  ``on_load_checkpoint``. A calibration file has no ``run``.

For weights that could not be calibrated it has ``format``, ``part`` and the ``failure``.
"""

import io
import os
import re
import warnings
from collections.abc import Mapping
from typing import Any, TypedDict, cast

import torch

from .._data.runtime import RunRecord
from .._errors import CalibrationWarning, NotFittedError
from .._fit.pipeline import Pipeline
from .._model.identity import IDENTITY_KEYS, Identity
from .._storage.files import HoldsCodeError, Path, locate, read_file, write_file
from .._storage.settings import describe, first_difference, rebuild
from .._storage.state_format import FORMAT_VERSION, check_format, damaged, read_header

#: A calibration as it is stored: ``format``, the model's identity, a :class:`FitRecord`, ``state``.
Record = dict[str, Any]

_KEY_PREFIX = "torchcp_lite/"
_FILE_NAME = "calibration.pt"
# Other endings may be part of a model's name, as in "Qwen2.5-7B" or "whisper-tiny.en".
_FILE_ENDING = re.compile(r"[^/]\.(pt|gz|[a-z]{3,})$", re.IGNORECASE)


class FitRecord(TypedDict, total=False):
    """What is known of a fit beside its parts and its model's identity."""

    run: RunRecord
    #: The ``name`` and the identity of the submodule that alone predicts, if there is one.
    inner: dict[str, str]
    #: In an older state, the 16-bit types that the weights were cast to after the fit.
    rounded: str


def state_key(name: str) -> str:
    """Give the key in ``checkpoint["callbacks"]`` of the callback called ``name``."""
    return _KEY_PREFIX + name


def identity_in(record: Record) -> Identity:
    """Pick out the identity of the model that ``record`` was made with."""
    return {key: record[key] for key in IDENTITY_KEYS if key in record}


def fit_record_in(record: Record) -> FitRecord:
    """Pick out what else it knows of the fit."""
    keys = FitRecord.__annotations__
    return cast("FitRecord", {key: record[key] for key in keys if key in record})


def failure_record(pipeline: Pipeline, cause: str) -> Record:
    """Make what stands in for the record of weights that could not be calibrated."""
    return {"format": FORMAT_VERSION, "failure": cause, "part": describe(pipeline)}


def failure_error(cause: str) -> NotFittedError:
    """Make the error for a use of weights that could not be calibrated."""
    return NotFittedError(f"These weights could not be calibrated ({cause})")


def check_record(record: Record) -> None:
    """Refuse a record that is newer than this release, or not whole."""
    check_format(record.get("format", FORMAT_VERSION))
    needed = {"format", "part"} if "failure" in record else {"format", "weights", "state"}
    if missing := sorted(needed - set(record)):
        raise damaged(f"the checkpoint's calibration lacks {missing}")


def saved_settings(record: Record) -> dict[str, Any]:
    """Give the description of the pipeline that made ``record``."""
    check_record(record)
    description: dict[str, Any] = record.get("part") or read_header(record["state"])["part"]
    return description


def has_rule(record: Record) -> bool:
    """Tell whether it is of a conformal wrapper or callback, and not of a calibrator alone."""
    return saved_settings(record)["settings"]["rule"] is not None


def settings_difference(record: Record, pipeline: Pipeline) -> str | None:
    """Say how ``pipeline`` differs from the one that made ``record``, if it does."""
    difference = first_difference(saved_settings(record), describe(pipeline))
    return difference or pipeline.other_names(read_header(record["state"])["facts"])


def pick_record(checkpoint: Mapping[str, Any], name: str | None, conformal: bool) -> Record:
    """Find a checkpoint's record called ``name``, or else the only one of the wanted kind."""
    records = {
        key.removeprefix(_KEY_PREFIX): record
        for key, record in checkpoint.get("callbacks", {}).items()
        if isinstance(key, str) and key.startswith(_KEY_PREFIX)
    }
    if not records:
        raise ValueError(
            "This checkpoint holds no calibration: it was written without the callback, or by a "
            "fit that did not finish. Load its weights, and fit a wrapper on held-out samples."
        )
    fitting = [
        key
        for key, record in records.items()
        if name in (None, key) and has_rule(record) == conformal
    ]
    if len(fitting) != 1:
        wanted = "ConformalCallback" if conformal else "CalibrationCallback"
        raise ValueError(
            f"Expected one calibration by a {wanted}{'' if name is None else f' named {name!r}'}, "
            f"but found {len(fitting)} among {sorted(records)}. Choose with name=, and load with "
            "the wrapper that matches the callback."
        )
    record: Record = records[fitting[0]]
    if "failure" in record:
        failure = failure_error(record["failure"])
        raise NotFittedError(
            f"{failure}. Use another checkpoint, or mend that and calibrate again."
        )
    return record


def rebuild_parts(record: Record, **given: Any) -> dict[str, Any]:
    """Give a wrapper's arguments: each part as given, or else built from its description."""
    saved = saved_settings(record)["settings"]
    parts = {"from_logits": saved["from_logits"], "class_axis": saved.get("class_axis", 1)}
    for name, part in given.items():
        try:
            with warnings.catch_warnings():  # doubts about its settings were raised at the time
                warnings.simplefilter("ignore", CalibrationWarning)
                parts[name] = rebuild(saved.get(name)) if part is None else part
        except LookupError as unknown:
            raise ValueError(
                f"The saved {name} uses {unknown}, which is not in torchcp_lite and is never "
                f"imported from a file. Build it as it was, and pass it as {name}=."
            ) from None
    transform = parts.get("inverse_transform")
    if given.get("inverse_transform") is None and transform and transform.steps is None:
        raise ValueError(
            "This calibration was made with an inverse_transform of your own, and code is never "
            "saved. Pass that function as inverse_transform=."
        )
    return parts


def _calibration_file(path: Path) -> Path:
    (files, name), text = locate(path), os.fspath(path)
    is_file = not files.isdir(name) if _FILE_ENDING.search(text) else files.isfile(name)
    return path if is_file else f"{text.rstrip('/')}/{_FILE_NAME}"


def read_record(path: Path) -> Record:
    """Read a calibration file, or the one in a folder."""
    files, name = locate(path := _calibration_file(path))
    if not files.exists(name):
        raise FileNotFoundError(f"There is no {os.fspath(path)}. Write it with save_calibration.")
    try:
        record = read_file(path, weights_only=True, verify_tensors=True)
    except HoldsCodeError:
        record = None
    if not isinstance(record, Mapping) or "format" not in record:
        raise ValueError(
            f"{os.fspath(path)} was not written by save_calibration. For a Lightning checkpoint "
            "use from_checkpoint, and for a wrapper's state dict, load_state_dict."
        )
    return dict(record)


def write_record(path: Path, record: Record) -> None:
    """Write a calibration file, unless that would overwrite a file of another kind."""
    files, name = locate(target := _calibration_file(path))
    try:
        if files.isfile(name) and files.size(name):
            read_record(target)
    except ValueError:
        raise FileExistsError(
            f"{os.fspath(target)} exists and is no calibration file, so it would be lost. Give "
            "another name or a folder, or delete it first."
        ) from None
    buffer = io.BytesIO()  # torch would turn the OSError of a full disk into a RuntimeError
    torch.save(record, buffer)
    write_file(target, lambda file: file.write(buffer.getbuffer()))
