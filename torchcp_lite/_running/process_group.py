"""The runtime of a wrapper: one process, or all those of a group that share a loader or a model."""

from collections.abc import Sized
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from .._data.loaders import Loader, data_set_length, is_indexed, is_stream, with_attributes
from .._data.runtime import Runtime
from .._errors import inform
from .._math.digest import digest
from .._model.weights import share_buffers, weights_of
from .._torch.fsdp import is_shard, sharded_modules
from .._torch.modules import device_of
from .._torch.processes import Processes, in_process_group

_FRAMEWORKS = ("accelerate", "lightning", "lightning_fabric")
_UNSUPPORTED = ("FullyShardedDataParallel", "DeepSpeedEngine")
#: Each attribute of a DataLoader that Accelerate may wrap to divide it among the ranks, and the
#: attribute of that wrapping object which holds the undivided original.
_DIVIDED_BY_ACCELERATE = {
    "batch_sampler": "batch_sampler",
    "sampler": "batch_sampler",
    "dataset": "dataset",
}


def runtime_for(
    model: nn.Module, loader: Loader, *, progress: bool, sharded: bool | None
) -> Runtime:
    """Give a runtime of all the ranks if the loader or the model is divided, or else of one.

    This does not communicate, so a single rank may call it without the others.
    """
    alone = Runtime(device=device_of(model), progress=progress)
    if not in_process_group():
        return alone

    plain = plain_loader(loader)
    by_accelerate = _package_of(loader) == "accelerate"
    is_unsupported = _is_divided_otherwise(model)
    is_fsdp = bool(sharded_modules(model.modules())) and not is_unsupported
    is_loader_divided = sharded
    if sharded is None:
        is_loader_divided = by_accelerate or _has_distributed_sampler(plain)

    if not (is_loader_divided or is_fsdp):
        if sharded is None and _may_be_a_share(plain):
            inform(
                "This process reads its loader alone. If each rank's loader yields its own share "
                "of the samples, pass sharded=True on all of them, to gather the shares."
            )
        return alone
    if is_unsupported:
        raise ValueError(
            "A sharded loader needs DDP or FSDP2, but this model is divided by tensor parallelism, "
            "DeepSpeed or the first FSDP. Load its full weights in one process, and fit there."
        )
    if by_accelerate and is_stream(plain):
        # For an iterable data set, the runtime must know whether each rank reads its own share.
        # plain_loader has undone the division, unless Accelerate gave each rank its own files.
        was_made_whole = plain.dataset is not loader.dataset  # type: ignore[attr-defined]
        sharded = not (was_made_whole or type(loader).__name__ == "DataLoaderDispatcher")
    return Runtime(
        device=alone.device,
        rank=dist.get_rank(),
        world_size=dist.get_world_size(),
        is_fsdp=is_fsdp,
        progress=progress and dist.get_rank() == 0,
        sharded=sharded,
    )


def plain_loader(loader: Any) -> Any:
    """Give the DataLoader within one that Fabric or Accelerate has prepared.

    Their loaders count epochs and communicate when they are read. Accelerate's division among the
    ranks is undone too, since it repeats samples that could not be told from the others.
    """
    if _package_of(loader) not in _FRAMEWORKS:
        return loader
    attributes = getattr(loader, "__dict__", {}).values()
    inner = next((value for value in attributes if isinstance(value, DataLoader)), None)
    if inner is None:
        return loader
    undivided = {}
    for name, name_of_whole in _DIVIDED_BY_ACCELERATE.items():
        attribute = getattr(inner, name)
        if _package_of(attribute) == "accelerate" and hasattr(attribute, "process_index"):
            undivided[name] = getattr(attribute, name_of_whole)
    return with_attributes(inner, **undivided)


def require_one_model(processes: Processes, model: nn.Module) -> None:
    """Give all ranks rank 0's buffers, as DDP's next step would. Raise if weights still differ."""
    share_buffers(processes, model)
    if processes.world_size == 1 or processes.is_fsdp:
        return
    with processes.failing_together():
        own_digest = digest(weights_of(model).items())
    if len(set(processes.gather(own_digest))) > 1:
        raise ValueError(
            "The ranks hold different weights, so their outputs cannot be calibrated together. "
            "Load the same weights on each; for a calibration of each rank's own, pass "
            "sharded=False."
        )


def _package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]  # Accelerate's loaders feign their __class__


def _has_distributed_sampler(loader: Any) -> bool:
    batch_sampler = getattr(loader, "batch_sampler", None)
    inner_sampler = getattr(batch_sampler, "sampler", None)
    for sampler in (getattr(loader, "sampler", None), batch_sampler, inner_sampler):
        for name in ("num_replicas", "world_size"):
            n_ranks = getattr(sampler, name, None)
            if isinstance(n_ranks, int) and n_ranks > 1:
                return True
    return False


def _may_be_a_share(loader: Any) -> bool:
    """Tell whether a loader may yield only this rank's samples, although nothing says so."""
    if not is_indexed(loader):
        return is_stream(loader)
    return isinstance(loader.sampler, Sized) and len(loader.sampler) < data_set_length(loader)


def _is_divided_otherwise(model: nn.Module) -> bool:
    """Tell whether a model is divided among the ranks in another way than by FSDP2 alone."""
    if any(type(module).__name__ in _UNSUPPORTED for module in model.modules()):
        return True
    # FSDP2 divides a weight along one axis of the device mesh. Any more is tensor parallelism.
    n_axes_of_fsdp = int(bool(sharded_modules(model.modules())))
    weight: Any
    for weight in filter(is_shard, model.parameters()):
        n_divided_axes = sum(not placement.is_replicate() for placement in weight.placements)
        if n_divided_axes > n_axes_of_fsdp:
            return True
    return False
