"""Getting a calibration out of a process that was spawned or forked for one call."""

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
        self._taken: tuple[int, int] | None = None
        weakref.finalize(self, _remove, self._path, os.getpid())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Handoff":
        return Handoff()

    def send(self, trainer: Trainer, record: Record) -> None:
        """Leave ``record`` for the launcher, if this process will not outlive the call."""
        if trainer.local_rank == 0 and ends_with_the_call(trainer):
            descriptor, name = tempfile.mkstemp(dir=self._path.parent, prefix=self._path.stem)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    torch.save(record, file)
                Path(name).replace(self._path)
            finally:
                Path(name).unlink(missing_ok=True)
            self._taken = self._stamp()

    def _stamp(self) -> tuple[int, int] | None:
        status = self._path.stat() if self._path.exists() else None
        return None if status is None else (status.st_ino, status.st_mtime_ns)

    def receive(self) -> Record | None:
        """Give the record that was left since the last look, if any."""
        stamp = self._stamp()
        if stamp in (None, self._taken):
            return None
        self._taken = stamp
        record: Record = torch.load(self._path, weights_only=True)
        return record


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
