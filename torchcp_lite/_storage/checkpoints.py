"""Reading a Lightning checkpoint, without Lightning."""

import os
from collections.abc import Mapping
from typing import Any

from .files import UNREADABLE, Path, damaged_file, locate, read_file

#: Where in a sharded checkpoint's folder Lightning keeps all but the weights and the optimisers.
SHARDED_META = "meta.pt"


def is_folder(path: Path) -> bool:
    """Tell whether it is a sharded checkpoint."""
    files, name = locate(path)
    return not files.isfile(name) and bool(files.isfile(f"{name}/{SHARDED_META}"))


def read_checkpoint(path: Path, weights_only: bool) -> Mapping[str, Any]:
    """Read a Lightning checkpoint, which may be a folder of shards, on the CPU."""
    if is_folder(path):
        from .sharded_checkpoints import read_shards  # it takes a second to import

        rest = read_file(f"{os.fspath(path)}/{SHARDED_META}", weights_only)
        try:
            return {**rest, "state_dict": read_shards(os.fspath(path), weights_only, {})}
        except UNREADABLE as error:
            raise damaged_file(path) from error
    checkpoint = read_file(path, weights_only)
    if not isinstance(checkpoint, Mapping) or not {"state_dict", "callbacks"} & set(checkpoint):
        raise ValueError(
            f"{os.fspath(path)} is no Lightning checkpoint: it has no state_dict entry. For a "
            "wrapper's own state dict, build the wrapper and call load_state_dict."
        )
    return checkpoint
