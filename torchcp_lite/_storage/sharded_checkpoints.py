"""Reading the weights in a sharded checkpoint, which is a folder of ``torch.distributed``'s."""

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

_PLAIN = {"torch.Size", "torch.serialization._get_layout"}
_PLAIN |= {f"pathlib{m}.{kind}Path" for m in ("", "._local") for kind in ("Posix", "Windows")}
_OWN_MODULES = {f"torch.distributed.checkpoint.{name}" for name in ("metadata", "filesystem")}


class _IndexUnpickler(pickle.Unpickler):
    """torch reads the folder's index with plain pickle, which would run any code in it."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in _PLAIN:
            return super().find_class(module, name)
        if module in ("torch", *_OWN_MODULES) and name.isidentifier():
            found = super().find_class(module, name)
            if isinstance(found, torch.dtype | enum.EnumMeta) or dataclasses.is_dataclass(found):
                return found
        raise ValueError(
            f"The checkpoint's index holds more than plain values ({module}.{name}). If you trust "
            "it, pass weights_only=False."
        )


class _Planner(DefaultLoadPlanner):
    def __init__(self, weights_only: bool) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.weights_only = weights_only

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        entry = torch.load(value, map_location="cpu", weights_only=self.weights_only)
        self.state_dict[read_item.dest_index.fqn] = entry


def read_shards(folder: str, weights_only: bool, into: Mapping[str, Tensor]) -> dict[str, Any]:
    """The model's state dict. What ``into`` has under a plain name is read in place."""
    files, path = locate(folder)
    with files.open(f"{path}/.metadata", "rb") as file:
        index = (_IndexUnpickler if weights_only else pickle.Unpickler)(file).load()
    places = {key: place for key, place in index.planner_data.items() if place[0] == "state_dict"}
    flat: dict[str, Any] = dict.fromkeys(places)
    for key, place in places.items():
        entry = index.state_dict_metadata[key]
        if (name := plain_name(place[1])) in into:
            flat[key] = into[name]
        elif hasattr(entry, "size"):
            flat[key] = torch.empty(entry.size, dtype=entry.properties.dtype)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # that one process reads
            load(flat, checkpoint_id=folder, planner=_Planner(weights_only), no_dist=True)
    except CheckpointException as error:  # it is no Exception
        raise next(iter(error.failures.values()))[0] from None
    state: dict[Any, Any] = {}
    for key, (_, *parents, last) in places.items():  # extra state was saved leaf by leaf
        holder = state
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[last] = flat[key]
    return {key: _with_lists(value) for key, value in state.items()}


def _with_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    items = {key: _with_lists(item) for key, item in value.items()}
    return list(items.values()) if list(items) == list(range(len(items))) else items
