"""A module's tensors: copying them, keeping them as they are, and sending them to other ranks."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._data.runtime import Runtime
from .._math.digest import digest
from .._torch.fsdp import is_shard, reshard
from .._torch.private import buffers, parameters, plain_name, unsaved_buffers
from .._torch.tensors import HALF
from .loading import load_weights


def own_weights(module: nn.Module) -> list[tuple[str, Tensor]]:
    """List a module's parameters and saved buffers, without its children's."""
    return [
        (name, tensor)
        for name, tensor in (*parameters(module).items(), *buffers(module).items())
        if tensor is not None and name not in unsaved_buffers(module)
    ]


def weights_of(
    model: nn.Module, remove_duplicate: bool = True, rename: Callable[[str], str] = plain_name
) -> dict[str, Tensor]:
    """Give a model's parameters and saved buffers, by name."""
    return {
        rename(f"{path}.{name}"): tensor
        for path, module in model.named_modules(prefix="model", remove_duplicate=remove_duplicate)
        for name, tensor in own_weights(module)
        if not nn.parameter.is_lazy(tensor)
    }


def half_dtypes(model: nn.Module) -> list[str]:
    """Name the 16-bit types among the model's parameters, as a :class:`CallRecord` has them."""
    dtypes = {parameter.dtype for parameter in model.parameters()} & set(HALF)
    return sorted(f"{dtype} weights".removeprefix("torch.") for dtype in dtypes)


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Give the parameters and saved buffers, by their plain keys in a state dict."""
    reshard(module)
    named = weights_of(module, remove_duplicate=False)
    return {name.removeprefix("model."): tensor for name, tensor in named.items()}


def buffers_of(module: nn.Module) -> dict[str, Tensor]:
    """Give the saved buffers among those."""
    return {k: v for k, v in tensors_of(module).items() if not isinstance(v, nn.Parameter)}


def on_host(state: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a state dict to the CPU, where it takes no memory on the device."""
    return {
        key: value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.copy(value)
        for key, value in state.items()
    }


def share_buffers(runtime: Runtime, module: nn.Module) -> None:
    """Give every rank the BatchNorm statistics of rank 0, which are the ones that get saved."""
    if runtime.world_size > 1:
        _share(runtime, {k: v for k, v in buffers_of(module).items() if not is_shard(v)})


def _share(runtime: Runtime, tensors: dict[str, Tensor]) -> None:
    """Broadcast rank 0's, one at a time, so that no rank needs room for a second model."""
    dense = {k: v for k, v in tensors.items() if v.layout == torch.strided and not v.is_quantized}
    shapes = runtime.on_rank_zero(lambda: {k: (v.shape, v.dtype) for k, v in dense.items()})
    for name, (shape, dtype) in shapes.items():
        with torch.inference_mode(False):
            sent = torch.empty(shape, dtype=dtype, device=runtime.device)
            if runtime.rank == 0:
                sent.copy_(dense[name].detach())
            if sent.numel():  # as bytes, since backends lack some dtypes
                dist.broadcast(sent.view(-1).view(torch.uint8), 0)
        if runtime.rank != 0 and name in dense:
            overwrite(dense[name], sent)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Give ``tensor`` these values. A write that changes nothing would only cost a new digest."""
    values = values.to(tensor.device)
    if tensor.shape != values.shape:
        tensor.data = values.clone()
    elif tensor.layout != torch.strided or not torch.equal(tensor, values):
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(values)


def share_weights(runtime: Runtime, module: nn.Module) -> None:
    """Give every rank all of rank 0's state."""
    if runtime.world_size == 1 or runtime.is_fsdp:
        return
    _share(runtime, tensors := tensors_of(module))
    state = module.state_dict()
    rest = {
        k: v for k, v in state.items() if plain_name(k) not in tensors or v.layout != torch.strided
    }
    rest = runtime.broadcast(on_host(rest))
    sent = bool(rest) and runtime.rank != 0
    runtime.on_each_rank(lambda: load_weights(module, {**state, **rest}) if sent else None)


def _self_changing(module: nn.Module) -> dict[str, Tensor]:
    """Give the tensors that layers are known to write to in eval mode."""
    found = buffers_of(module)
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            found[f"{name}.weight"] = layer.weight
    return {
        name: tensor
        for name, tensor in found.items()
        if tensor.layout == torch.strided and not (is_shard(tensor) or tensor.is_meta)
    }


@contextmanager
def buffers_kept(module: nn.Module) -> Iterator[list[str]]:
    """Undo what the block does to buffers, and to embeddings with ``max_norm``.

    The list gets the names of those that it had changed, as quantisation's observers do.
    """
    before = on_host(_self_changing(module))
    changed: list[str] = []
    try:
        yield changed
    finally:
        for name, tensor in _self_changing(module).items() if before else ():
            if name in before and not _same_values(tensor, before[name]):
                changed.append(name)
                overwrite(tensor, before[name])


def _same_values(now: Tensor, before: Tensor) -> bool:
    now = now.cpu()
    return torch.equal(now, before) or digest([("", now)]) == digest([("", before)])  # with NaN
