"""Models whose weights FSDP2 has divided among processes.

A *shard* is one process's piece of a weight, held as a ``DTensor``. Sharded modules and shards are
recognised by their methods, so that FSDP need not be imported.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def sharded_modules(modules: Iterable[nn.Module]) -> list[Any]:
    """List the modules that ``fully_shard`` was applied to."""
    return [module for module in modules if hasattr(type(module), "set_requires_gradient_sync")]


def reshard(model: nn.Module) -> None:
    """Make the parameters of every sharded module be its shards again.

    After a call without a backward pass, the outermost module still holds the whole weights that
    were gathered for that call.
    """
    for module in sharded_modules(model.modules()):
        module.reshard()


def is_shard(value: Any) -> bool:
    """Tell whether a value is a ``DTensor``, of which each process holds a piece."""
    return hasattr(value, "full_tensor")


def full_tensor(tensor: Any) -> Tensor:
    """Give the whole of a tensor. For a shard, every process must call this at the same time."""
    if not is_shard(tensor):
        return tensor  # type: ignore[no-any-return]
    with torch.inference_mode(False):
        whole: Tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return whole


def fill_shard(shard: Any, whole: Tensor) -> None:
    """Copy this process's piece of ``whole`` into ``shard``."""
    from torch.distributed.tensor import distribute_tensor

    # With src_data_rank=None nothing is sent: each process cuts its piece from its own ``whole``.
    divided = distribute_tensor(whole, shard.device_mesh, shard.placements, src_data_rank=None)
    shard.to_local().copy_(divided.to_local())
