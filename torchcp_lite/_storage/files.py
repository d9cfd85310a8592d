"""Reading and replacing files through fsspec, whatever the characters of their paths."""

import glob
import os
import pickle
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem

#: A local path, or a URL that fsspec knows.
PathOrUrl = str | os.PathLike[str]
#: What torch raises for a file that it cannot read.
UNREADABLE = (pickle.UnpicklingError, EOFError, IndexError, KeyError, OSError, RuntimeError)
#: What reading a damaged archive may raise.
_DAMAGED = (*UNREADABLE, AssertionError, TypeError, ValueError, zipfile.BadZipFile, zlib.error)
#: This bit of ``external_attr`` marks an entry of a zip archive as a folder.
_FOLDER_BIT = 0x10


class HoldsCodeError(ValueError):
    """An undamaged file holds more than ``weights_only=True`` loads."""


def locate(path: PathOrUrl) -> tuple[Any, str]:
    """Give the fsspec file system of a path, and the name within it.

    ``fsspec.open`` would not do, since it reads a name with "[1]" as a pattern.
    """
    # fsspec splits a chain of URLs at "::". After the last "://", a "::" belongs to a file's name
    # instead, so there it is hidden from fsspec behind a placeholder.
    before, separator, last = os.fspath(path).rpartition("://")
    placeholder = uuid.uuid4().hex
    filesystem, name = fsspec.core.url_to_fs(before + separator + last.replace("::", placeholder))
    return filesystem, name.replace(placeholder, "::")


def is_local(path: PathOrUrl) -> bool:
    """Tell whether a path is on the local file system, with or without ``file://``."""
    filesystem, _ = locate(path)
    return isinstance(filesystem, LocalFileSystem)


def read_file(path: PathOrUrl, weights_only: bool, *, verify_tensors: bool = False) -> Any:
    """Give what ``torch.save`` wrote to a path or URL, on the CPU.

    torch does not compare the archive's checksums, so that is done here. Those of the tensors take
    a second read, and are compared only with ``verify_tensors``.
    """
    filesystem, name = locate(path)
    with filesystem.open(name, "rb") as file:
        is_sound_archive = False
        try:
            if zipfile.is_zipfile(file):
                _verify_archive(file, verify_tensors)
                is_sound_archive = True
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=weights_only)
        except _DAMAGED as error:
            # If the checksums were right, the pickle is whole and weights_only has refused it.
            if isinstance(error, pickle.UnpicklingError) and is_sound_archive:
                raise HoldsCodeError(
                    f"{os.fspath(path)} holds more than tensors and plain values (a Path among the "
                    "hyperparameters is enough). If you trust the file, pass weights_only=False."
                ) from error
            raise damaged_file(path) from error


def _verify_archive(file: Any, verify_tensors: bool) -> None:
    """Raise if a zip archive's entries do not match their checksums."""
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if entry.external_attr & _FOLDER_BIT:  # torch would read it as random bytes
                raise zipfile.BadZipFile(f"{entry.filename} is marked as a folder")
            has_checksum = entry.CRC != 0  # torch can be told to write none
            if has_checksum and (verify_tensors or entry.filename.endswith(".pkl")):
                archive.read(entry)  # this compares the checksum


def damaged_file(path: PathOrUrl) -> ValueError:
    """Make the error for a file that cannot be read."""
    return ValueError(
        f"{os.fspath(path)} is damaged or cut short, or was not written by torch. Copy it again, "
        "or use another checkpoint or calibration file."
    )


def write_file(path: PathOrUrl, write: Callable[[Any], object]) -> None:
    """Replace ``path`` all at once by what ``write`` puts into an open binary file.

    Missing folders are made.
    """

    def write_draft(draft: str) -> None:
        filesystem, name = locate(draft)
        filesystem.makedirs(os.path.dirname(name), exist_ok=True)
        with filesystem.open(name, "wb") as file:
            write(file)

    replace_file(path, write_draft)


def replace_file(path: PathOrUrl, write: Callable[[str], None]) -> None:
    """Have ``write`` make a draft beside ``path``, and put that in its place all at once.

    So a failure or an interrupt leaves the old file whole. ``write`` gets the draft's path or URL.
    """
    filesystem, target_name = locate(path)
    if is_local(path):  # replace the file that a link points to, and not the link
        target_name = os.path.realpath(target_name)
        path = target_name
    # The draft gets a short name of its own, since the target's may be as long as names can be.
    folder = os.fspath(path).removesuffix(os.path.basename(target_name))
    draft = f"{folder}{uuid.uuid4().hex[:8]}.tmp"
    _, draft_name = locate(draft)
    try:
        write(draft)
        if is_local(path):
            with open(draft_name, "rb+") as file:
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(target_name, draft_name)
            os.replace(draft_name, target_name)
        elif glob.has_magic(draft_name + target_name):  # mv would read "lr=[0.1]" as a pattern
            filesystem.cp_file(draft_name, target_name)
        else:
            filesystem.mv(draft_name, target_name)
    finally:  # the draft is still there after a failure or a copy
        with suppress(OSError):
            filesystem.rm_file(draft_name)
