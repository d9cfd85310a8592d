"""Getting a calibration out of a process that was spawned or forked for one call.

Under a strategy such as ``ddp_spawn``, the ranks end with the Trainer's call. The *launcher*, which
is the user's own process, goes on without having seen what they fitted.
"""

import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from .._binding.records import Record
from .lightning_private import ends_with_the_call


class Handoff:
    """Carries a record from a spawned or forked rank back to the launching process, by a file."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir()) / f"torchcp_lite-{uuid.uuid4().hex}.pt"
        #: The :meth:`_stamp` of the file that this process has last read or written.
        self._taken: tuple[int, int] | None = None
        weakref.finalize(self, _remove, self._path, os.getpid())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Handoff":
        return Handoff()  # the copy of a callback must not get the original's calibration

    def send(self, trainer: Trainer, record: Record) -> None:
        """Leave ``record`` for the launcher, if this process will not outlive the call."""
        if trainer.local_rank != 0 or not ends_with_the_call(trainer):
            return
        descriptor, draft = tempfile.mkstemp(dir=self._path.parent, prefix=self._path.stem)
        try:
            with os.fdopen(descriptor, "wb") as file:
                torch.save(record, file)
            Path(draft).replace(self._path)
        finally:
            Path(draft).unlink(missing_ok=True)
        self._taken = self._stamp()

    def receive(self) -> Record | None:
        """Give the record that another process has left, if any. Each is given only once."""
        stamp = self._stamp()
        if stamp is None or stamp == self._taken:
            return None
        self._taken = stamp
        record: Record = torch.load(self._path, weights_only=True)
        return record

    def _stamp(self) -> tuple[int, int] | None:
        """Give what tells this version of the file from others; None if there is no file."""
        if not self._path.exists():
            return None
        status = self._path.stat()
        return status.st_ino, status.st_mtime_ns


def _remove(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked rank must leave the file for the launcher
        path.unlink(missing_ok=True)
