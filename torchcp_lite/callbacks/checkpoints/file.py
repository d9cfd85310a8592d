"""Reading one of a run's checkpoints, and adding a calibration to it without risk."""

import copy
import inspect
from typing import Any

import torch
from lightning.fabric.plugins import TorchCheckpointIO

from ..._binding.records import Record
from ..._model.weights import state_tensors
from ..._storage.checkpoints import SHARDED_META, is_sharded_checkpoint
from ..._storage.files import replace_file
from ..lightning_private import class_names_of
from ..trainer_runtime import TrainerRuntime


class CheckpointFile:
    """A checkpoint of the run, read into ``contents``.

    It is trusted, and so loaded with ``weights_only=False``: the user may have put anything in it.
    """

    def __init__(self, runtime: TrainerRuntime, path: str) -> None:
        self._runtime = runtime
        self._path = path
        #: The folder of a sharded checkpoint, or None. ``_path`` is then the file in that folder
        #: which holds all but the weights.
        self._folder: str | None = None
        self._io: Any = runtime.trainer.strategy.checkpoint_io
        if runtime.is_fsdp and is_sharded_checkpoint(path):
            self._folder = path
            self._path = f"{path}/{SHARDED_META}"
            self._io = TorchCheckpointIO()
        elif "AsyncCheckpointIO" in class_names_of(self._io):
            # Use a copy, or the Trainer's own would raise the error of a failed write ever after.
            self._io = copy.copy(self._io)
        self.contents: dict[str, Any] = self._read()

    def _read(self) -> Any:
        if self._runtime.is_fsdp:  # memory-mapped, so that each rank reads only its own shard
            return torch.load(self._path, map_location="cpu", mmap=True, weights_only=False)
        innermost_io = getattr(self._io, "checkpoint_io", self._io)
        if "weights_only" in inspect.signature(innermost_io.load_checkpoint).parameters:
            return self._io.load_checkpoint(self._path, weights_only=False)
        return self._io.load_checkpoint(self._path)

    def contents_with_weights(self) -> dict[str, Any]:
        """Give the whole checkpoint. A sharded one's weights are read straight into the module."""
        if self._folder is None:
            return self.contents
        from ..._storage.sharded_checkpoints import read_shards  # it takes a second to import

        tensors = state_tensors(self._runtime.module)
        into = {name: tensor.detach() for name, tensor in tensors.items()}
        weights = read_shards(self._folder, weights_only=False, into=into)
        return {**self.contents, "state_dict": weights}

    def record(self, key: str) -> Record:
        """Give the file's record for the callback with this state key; empty if it has none."""
        record: Record = self.contents.get("callbacks", {}).get(key, {})
        return record

    def add(self, key: str, record: Record) -> None:
        """Replace the file by one that also holds ``record``, all at once or not at all."""
        self.contents.setdefault("callbacks", {})[key] = record
        replace_file(self._path, self._write)

    def _write(self, path: str) -> None:
        self._io.save_checkpoint(self.contents, path)
        self._io.teardown()  # waits for an asynchronous write
