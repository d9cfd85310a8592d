"""Adding a calibration to a checkpoint without risk."""

import copy
import inspect
from typing import Any

import torch
from lightning.fabric.plugins import TorchCheckpointIO

from ..._binding.records import Record
from ..._model.weights import tensors_of
from ..._storage.checkpoints import SHARDED_META, is_folder
from ..._storage.files import replace_file
from ..lightning_private import lineage
from ..trainer_runtime import TrainerRuntime


class CheckpointFile:
    """A checkpoint of this run, which can be trusted with whatever the user put in it."""

    def __init__(self, runtime: TrainerRuntime, path: str) -> None:
        self._runtime, self._path, self._folder = runtime, path, None
        self._io: Any = runtime.trainer.strategy.checkpoint_io
        if runtime.is_fsdp and is_folder(path):
            self._folder, self._path, self._io = path, f"{path}/{SHARDED_META}", TorchCheckpointIO()
        elif "AsyncCheckpointIO" in lineage(self._io):
            self._io = copy.copy(self._io)  # it would raise a failed write's error ever after
        self.contents: dict[str, Any] = self._read()

    def _read(self) -> Any:
        if self._runtime.is_fsdp:  # mapped, so that each rank reads its part alone
            return torch.load(self._path, map_location="cpu", mmap=True, weights_only=False)
        inner = getattr(self._io, "checkpoint_io", self._io)
        asks = "weights_only" in inspect.signature(inner.load_checkpoint).parameters
        return self._io.load_checkpoint(self._path, **({"weights_only": False} if asks else {}))

    def with_weights(self) -> dict[str, Any]:
        """Give the contents. Shards are read straight into the module."""
        if self._folder is None:
            return self.contents
        from ..._storage.sharded_checkpoints import read_shards

        into = {k: v.detach() for k, v in tensors_of(self._runtime.module).items()}
        return {**self.contents, "state_dict": read_shards(self._folder, False, into)}

    def record(self, key: str) -> Record:
        """Give what it holds under ``key``, if anything."""
        found: Record = self.contents.get("callbacks", {}).get(key, {})
        return found

    def add(self, key: str, record: Record) -> None:
        """Replace it by a file that also holds ``record``, all at once or not at all."""
        self.contents.setdefault("callbacks", {})[key] = record
        replace_file(self._path, self._write)

    def _write(self, path: str) -> None:
        self._io.save_checkpoint(self.contents, path)
        self._io.teardown()  # waits for an asynchronous write
