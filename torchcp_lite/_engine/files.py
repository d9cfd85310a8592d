"""Reading and replacing files through fsspec, whatever the characters of their paths."""

import glob
import os
import pickle
import shutil
import uuid
import zipfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem

Path = str | os.PathLike[str]
UNREADABLE = (pickle.UnpicklingError, EOFError, IndexError, KeyError, OSError, RuntimeError)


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


def read_file(path: Path, weights_only: bool) -> Any:
    """What ``torch.save`` wrote to a path or URL, on the CPU."""
    files, name = locate(path)
    with files.open(name, "rb") as file:
        try:
            return torch.load(file, map_location="cpu", weights_only=weights_only)
        except UNREADABLE as error:
            if isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(file):
                raise ValueError(
                    f"{os.fspath(path)} holds more than tensors and plain values (a Path among the "
                    "hyperparameters is enough). If you trust the file, pass weights_only=False."
                ) from error
            raise damaged_file(path) from error


def damaged_file(path: Path) -> ValueError:
    """The error for what cannot be read."""
    return ValueError(
        f"{os.fspath(path)} is damaged or cut short, or is no checkpoint. Copy it again, or use "
        "another checkpoint of the run."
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
