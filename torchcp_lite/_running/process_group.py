"""The runtime of a wrapper: one process, or all those of a group that share a loader or a model."""

import copy
from collections.abc import Sized
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from .._data.loaders import Loader, is_indexed, is_stream
from .._data.runtime import Runtime
from .._errors import inform
from .._math.digest import digest
from .._model.weights import share_buffers, weights_of
from .._torch.fsdp import is_shard, sharded_modules
from .._torch.modules import device_of, in_process_group

_FRAMEWORKS = ("accelerate", "lightning", "lightning_fabric")
_UNSUPPORTED = ("FullyShardedDataParallel", "DeepSpeedEngine")


def _package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]  # Accelerate's loaders feign their __class__


def plain_loader(loader: Any) -> Any:
    """Give the DataLoader within one that Fabric or Accelerate has prepared.

    Theirs count epochs and communicate when they are read. Accelerate's division among the ranks is
    undone too, since it repeats samples that could not be told from the others.
    """
    held = getattr(loader, "__dict__", {}).values() if _package_of(loader) in _FRAMEWORKS else ()
    inner = [value for value in held if isinstance(value, DataLoader)]
    if not inner:
        return loader
    plain = copy.copy(inner[0])
    for name, whole in (("batch_sampler",) * 2, ("sampler", "batch_sampler"), ("dataset",) * 2):
        part = getattr(plain, name)
        if _package_of(part) == "accelerate" and hasattr(part, "process_index"):
            vars(plain)[name] = getattr(part, whole)  # DataLoader forbids setting it
    return plain


def _has_distributed_sampler(loader: Any) -> bool:
    batches = getattr(loader, "batch_sampler", None)
    samplers = (getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None))
    sizes = [getattr(s, name, 1) for s in samplers for name in ("num_replicas", "world_size")]
    return any(isinstance(size, int) and size > 1 for size in sizes)


def _may_be_a_share(loader: Any) -> bool:
    """Tell whether a loader may yield only this rank's samples, although nothing says so."""
    sized = is_indexed(loader) and all(
        isinstance(part, Sized) for part in (loader.sampler, loader.dataset)
    )
    return is_stream(loader) or (sized and len(loader.sampler) < len(loader.dataset))


def _is_otherwise_divided(model: nn.Module) -> bool:
    """Tell whether a model is divided among the ranks in another way than FSDP2's alone."""
    allowed = 1 if sharded_modules(model.modules()) else 0
    return any(type(module).__name__ in _UNSUPPORTED for module in model.modules()) or any(
        sum(not place.is_replicate() for place in weight.placements) > allowed  # type: ignore[attr-defined]
        for weight in filter(is_shard, model.parameters())
    )


def runtime_for(
    model: nn.Module, loader: Loader, *, progress: bool, sharded: bool | None
) -> Runtime:
    """Decide whether the ranks work together. This does not communicate, so one may be alone."""
    alone, plain = Runtime(device_of(model), progress), plain_loader(loader)
    if not in_process_group():
        return alone
    accelerated, unsupported = _package_of(loader) == "accelerate", _is_otherwise_divided(model)
    is_fsdp = bool(sharded_modules(model.modules())) and not unsupported
    divided = (accelerated or _has_distributed_sampler(plain)) if sharded is None else sharded
    if not (divided or is_fsdp):
        if sharded is None and _may_be_a_share(plain):
            inform(
                "This process reads its loader alone. If each rank's loader yields its own share "
                "of the samples, pass sharded=True on all of them, to gather the shares."
            )
        return alone
    if unsupported:
        raise ValueError(
            "A sharded loader needs DDP or FSDP2, but this model is divided by tensor parallelism, "
            "DeepSpeed or the first FSDP. Load its full weights in one process, and fit there."
        )
    if accelerated and is_stream(plain):
        # A stream is whole again, unless Accelerate gave this rank some of a data set's files.
        made_whole = plain.dataset is not loader.dataset  # type: ignore[attr-defined]
        sharded = not (made_whole or type(loader).__name__ == "DataLoaderDispatcher")
    rank = dist.get_rank()
    return Runtime(
        alone.device, progress and rank == 0, rank, dist.get_world_size(), is_fsdp, sharded
    )


def require_one_model(runtime: Runtime, model: nn.Module) -> None:
    """Give all ranks the buffers of rank 0, as DDP's next step would, and refuse other weights."""
    share_buffers(runtime, model)
    if runtime.world_size == 1 or runtime.is_fsdp:
        return
    if len(set(runtime.all_gather(lambda: digest(weights_of(model).items())))) > 1:
        raise ValueError(
            "The ranks hold different weights, so their outputs cannot be calibrated together. "
            "Load the same weights on each; for a calibration of each rank's own, pass "
            "sharded=False."
        )
