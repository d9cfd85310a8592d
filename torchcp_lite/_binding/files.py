"""A calibration file, which holds one record without the model's weights."""

import io
import json
import os
import re
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

import torch

from .._storage.files import HoldsCodeError, PathOrUrl, locate, read_file, write_file
from .._version import __version__
from .records import FileFacts, Record

_FILE_NAME = "calibration.pt"
#: The endings by which a path that does not exist yet means a file. With any other it means a
#: folder, which may be named after a model, as in "Qwen2.5-7B" or "whisper-tiny.en".
_FILE_ENDING = re.compile(r"[^/]\.(pt|gz|[a-z]{3,})$", re.IGNORECASE)


def read_record(path: PathOrUrl) -> Record:
    """Read a calibration file, or the one in a folder."""
    path = _calibration_file(path)
    files, name = locate(path)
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


def file_facts(notes: Any) -> FileFacts:
    """Give what a file that is written now says of itself. ``notes`` is any JSON value."""
    try:
        text = json.dumps(notes, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"notes cannot be written as JSON ({error}); expected text, finite numbers, and lists "
            "and dicts of those. Convert dates with str, and tensors or arrays with tolist."
        ) from None
    now = datetime.now(timezone.utc)
    return {"created": now.isoformat(timespec="seconds"), "version": __version__, "notes": text}


def write_record(path: PathOrUrl, record: Record) -> None:
    """Write a calibration file, unless that would overwrite a file of another kind."""
    target = _calibration_file(path)
    files, name = locate(target)
    try:
        if files.isfile(name) and files.size(name):
            read_record(target)  # only to see whether it is a calibration file
    except ValueError:
        raise FileExistsError(
            f"{os.fspath(target)} exists and is no calibration file, so it would be lost. Give "
            "another name or a folder, or delete it first."
        ) from None
    buffer = io.BytesIO()  # torch would turn the OSError of a full disk into a RuntimeError
    torch.save(record, buffer)
    write_file(target, lambda file: file.write(buffer.getbuffer()))


def _calibration_file(path: PathOrUrl) -> PathOrUrl:
    """Give the path itself if it means a file, or else that of the file in this folder."""
    files, name = locate(path)
    text = os.fspath(path)
    is_new_file = _FILE_ENDING.search(text) and not files.isdir(name)
    if is_new_file or files.isfile(name):
        return path
    return f"{text.rstrip('/')}/{_FILE_NAME}"
