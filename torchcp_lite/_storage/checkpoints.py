"""Reading a Lightning checkpoint, without Lightning."""

import os
from collections.abc import Mapping
from typing import Any

from .files import UNREADABLE, PathOrUrl, damaged_file, locate, read_file

#: Where in a sharded checkpoint's folder Lightning keeps all but the weights and the optimisers.
SHARDED_META = "meta.pt"


def read_checkpoint(path: PathOrUrl, weights_only: bool) -> Mapping[str, Any]:
    """Read a Lightning checkpoint, which may be a folder of shards, on the CPU."""
    if is_sharded_checkpoint(path):
        return _read_folder(os.fspath(path), weights_only)
    checkpoint: Mapping[str, Any] = read_file(path, weights_only)
    is_checkpoint = isinstance(checkpoint, Mapping) and (
        "state_dict" in checkpoint or "callbacks" in checkpoint
    )
    if not is_checkpoint:
        raise ValueError(
            f"{os.fspath(path)} is no Lightning checkpoint: it has no state_dict entry. For a "
            "wrapper's own state dict, build the wrapper and call load_state_dict."
        )
    return checkpoint


def is_sharded_checkpoint(path: PathOrUrl) -> bool:
    """Tell whether a path is the folder of a sharded checkpoint."""
    filesystem, name = locate(path)
    return not filesystem.isfile(name) and bool(filesystem.isfile(f"{name}/{SHARDED_META}"))


def _read_folder(folder: str, weights_only: bool) -> Mapping[str, Any]:
    from .sharded_checkpoints import read_shards  # imported late, since that takes a second

    all_but_weights = read_file(f"{folder}/{SHARDED_META}", weights_only)
    try:
        return {**all_but_weights, "state_dict": read_shards(folder, weights_only, into={})}
    except UNREADABLE as error:
        raise damaged_file(folder) from error
