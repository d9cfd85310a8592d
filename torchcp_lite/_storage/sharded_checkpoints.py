"""Reading the weights in a sharded checkpoint, a folder that ``torch.distributed`` has written.

Such a folder has a pickled index, ``.metadata``. torch has flattened the nested checkpoint to one
key for each leaf, and the index gives each key's path, such as ``("state_dict", "layer.weight")``.
"""

import dataclasses
import enum
import io
import pickle
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.state_dict_loader import load

from .._torch.private import plain_name
from .files import locate

#: What an index may name under ``weights_only``, beside the dtypes, dataclasses and enums of the
#: ``_INDEX_MODULES``.
_HARMLESS_NAMES = {
    "torch.Size",
    "torch.serialization._get_layout",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "pathlib._local.PosixPath",
    "pathlib._local.WindowsPath",
}
_INDEX_MODULES = {
    "torch",
    "torch.distributed.checkpoint.metadata",
    "torch.distributed.checkpoint.filesystem",
}


def read_shards(folder: str, weights_only: bool, into: Mapping[str, Tensor]) -> dict[str, Any]:
    """Read the model's state dict from a folder, in one process.

    Where ``into`` has a tensor under a weight's :func:`plain_name`, that tensor is filled in place.
    The other weights are read into new tensors.
    """
    index = _read_index(folder, weights_only)
    paths = {}  # for each flat key, the path within the state dict
    for key, (section, *path) in index.planner_data.items():
        if section == "state_dict":
            paths[key] = path

    leaves: dict[str, Any] = {}
    for key, path in paths.items():
        entry = index.state_dict_metadata[key]
        name = plain_name(path[0])
        if name in into:
            leaves[key] = into[name]
        elif hasattr(entry, "size"):
            leaves[key] = torch.empty(entry.size, dtype=entry.properties.dtype)
        else:  # it is no tensor, and _Planner.load_bytes replaces this None
            leaves[key] = None
    _fill(leaves, folder, weights_only)
    return _unflattened(leaves, paths)


def _read_index(folder: str, weights_only: bool) -> Any:
    filesystem, name = locate(folder)
    with filesystem.open(f"{name}/.metadata", "rb") as file:
        if weights_only:
            return _IndexUnpickler(file).load()
        return pickle.Unpickler(file).load()


class _IndexUnpickler(pickle.Unpickler):
    """Refuses an index that holds code. torch reads it with plain pickle, which would run that."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in _HARMLESS_NAMES:
            return super().find_class(module, name)
        if module in _INDEX_MODULES and name.isidentifier():
            named = super().find_class(module, name)
            if isinstance(named, torch.dtype | enum.EnumMeta) or dataclasses.is_dataclass(named):
                return named
        raise ValueError(
            f"The checkpoint's index holds more than plain values ({module}.{name}). If you trust "
            "it, pass weights_only=False."
        )


def _fill(leaves: dict[str, Any], folder: str, weights_only: bool) -> None:
    """Have torch read the value of each of ``leaves``, in place."""
    try:
        with warnings.catch_warnings():
            # torch warns that it is reading in a single process.
            warnings.filterwarnings("ignore", "torch.distributed is")
            load(leaves, checkpoint_id=folder, planner=_Planner(weights_only), no_dist=True)
    except CheckpointException as error:
        # This is a BaseException, which ``except Exception`` misses. Raise the error that it wraps.
        cause, _ = next(iter(error.failures.values()))
        raise cause from None


class _Planner(DefaultLoadPlanner):
    """Loads a flat dict, and honours ``weights_only`` for the values that are no tensors."""

    def __init__(self, weights_only: bool) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.weights_only = weights_only

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        entry = torch.load(value, map_location="cpu", weights_only=self.weights_only)
        self.state_dict[read_item.dest_index.fqn] = entry


def _unflattened(leaves: dict[str, Any], paths: dict[str, list[Any]]) -> dict[str, Any]:
    """Put each leaf at its path. Only a module's extra state is nested more than one level deep."""
    state: dict[Any, Any] = {}
    for key, (*parents, last) in paths.items():
        container = state
        for parent in parents:
            container = container.setdefault(parent, {})
        container[last] = leaves[key]
    return {key: _with_lists(value) for key, value in state.items()}


def _with_lists(value: Any) -> Any:
    """Turn each dict within ``value`` whose keys are 0, 1, ... back into the list that it was."""
    if not isinstance(value, dict):
        return value
    items = {key: _with_lists(item) for key, item in value.items()}
    if list(items) == list(range(len(items))):
        return list(items.values())
    return items
