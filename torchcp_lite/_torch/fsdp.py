"""Models whose weights FSDP2 has divided among processes. Known by their methods, not by import."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def sharded_modules(modules: Iterable[nn.Module]) -> list[Any]:
    """Those that ``fully_shard`` was applied to."""
    return [module for module in modules if hasattr(type(module), "set_requires_gradient_sync")]


def reshard(model: nn.Module) -> None:
    """After a call without a backward pass, the outermost one still shows gathered copies."""
    for module in sharded_modules(model.modules()):
        module.reshard()


def is_shard(value: Any) -> bool:
    """Whether it is a ``DTensor``."""
    return hasattr(value, "full_tensor")


def gathered(tensor: Any) -> Tensor:
    """The whole of a tensor. For a shard, every process must ask at once."""
    if not is_shard(tensor):
        return tensor  # type: ignore[no-any-return]
    with torch.inference_mode(False):
        whole: Tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return whole


def fill_shard(shard: Any, whole: Tensor) -> None:
    """Copy this process's part of ``whole`` into ``shard``."""
    from torch.distributed.tensor import distribute_tensor

    part = distribute_tensor(whole, shard.device_mesh, shard.placements, src_data_rank=None)
    shard.to_local().copy_(part.to_local())
