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

Path = str | os.PathLike[str]
UNREADABLE = (pickle.UnpicklingError, EOFError, IndexError, KeyError, OSError, RuntimeError)
_DAMAGED = (*UNREADABLE, AssertionError, TypeError, ValueError, zipfile.BadZipFile, zlib.error)
_FOLDER_BIT = 0x10


def locate(path: Path) -> tuple[Any, str]:
    """The file system and the path within it. ``fsspec.open`` would read "[1]" as a pattern."""
    # fsspec splits a chain of URLs at "::". With no URL after it, it is part of a file's name.
    chain, scheme, last = os.fspath(path).rpartition("://")
    token = uuid.uuid4().hex
    files, name = fsspec.core.url_to_fs(chain + scheme + last.replace("::", token))
    return files, name.replace(token, "::")


def is_local(path: Path) -> bool:
    """Whether it is on this machine's file system, with or without ``file://``."""
    return isinstance(locate(path)[0], LocalFileSystem)


class HoldsCodeError(ValueError):
    """A sound file holds more than ``weights_only=True`` loads."""


def read_file(path: Path, weights_only: bool, *, verify_tensors: bool = False) -> Any:
    """Give what ``torch.save`` wrote to a path or URL, on the CPU.

    torch does not compare the archive's checksums, so that is done here. Those of the tensors take
    a second read, and are compared only on request.
    """
    files, name = locate(path)
    with files.open(name, "rb") as file:
        is_archive = False
        try:
            is_archive = _verify_archive(file, verify_tensors)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=weights_only)
        except _DAMAGED as error:
            if isinstance(error, pickle.UnpicklingError) and is_archive:
                raise HoldsCodeError(
                    f"{os.fspath(path)} holds more than tensors and plain values (a Path among the "
                    "hyperparameters is enough). If you trust the file, pass weights_only=False."
                ) from error
            raise damaged_file(path) from error


def _verify_archive(file: Any, tensors_too: bool) -> bool:
    """Raise if a zip archive's entries do not match their checksums. Tell whether it is one."""
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if entry.external_attr & _FOLDER_BIT:  # torch would read it as random bytes
                raise zipfile.BadZipFile(f"{entry.filename} is marked as a folder")
            has_checksum = entry.CRC != 0  # torch can be told to write none
            if has_checksum and (tensors_too or entry.filename.endswith(".pkl")):
                archive.read(entry)
    return True


def damaged_file(path: Path) -> ValueError:
    """The error for what cannot be read."""
    return ValueError(
        f"{os.fspath(path)} is damaged or cut short, or was not written by torch. Copy it again, "
        "or use another checkpoint or calibration file."
    )


def replace_file(path: Path, write: Callable[[str], None]) -> None:
    """Have ``write`` make a draft beside ``path``, and put that in its place all at once."""
    files, target = locate(path)
    if is_local(path):
        path = target = os.path.realpath(target)
    # A short name of its own, since the file's may be as long as names can be.
    name = f"{uuid.uuid4().hex[:8]}.tmp"
    draft = os.fspath(path).removesuffix(os.path.basename(target)) + name
    source = locate(draft)[1]
    try:
        write(draft)
        if is_local(path):
            with open(source, "rb+") as file:
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(target, source)
            os.replace(source, target)
        elif glob.has_magic(source + target):  # mv would read "lr=[0.1]" as a pattern
            files.cp_file(source, target)
        else:
            files.mv(source, target)
    finally:
        with suppress(OSError):
            files.rm_file(source)


def write_file(path: Path, write: Callable[[Any], object]) -> None:
    """Likewise for a ``write`` that takes an open file. Missing folders are made."""

    def into(draft: str) -> None:
        files, name = locate(draft)
        files.makedirs(os.path.dirname(name), exist_ok=True)
        with files.open(name, "wb") as file:
            write(file)

    replace_file(path, into)
