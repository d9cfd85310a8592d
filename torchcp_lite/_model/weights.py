"""A model's tensors: listing them, copying them, and sending them to other ranks."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._torch.fsdp import is_shard, reshard
from .._torch.private import buffers, parameters, plain_name, unsaved_buffers
from .._torch.processes import Processes
from .._torch.tensors import HALF_DTYPES, is_plain_subclass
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
    """Give a model's parameters and saved buffers, by names that begin with ``model.``."""
    return {
        rename(f"{path}.{name}"): tensor
        for path, module in model.named_modules(prefix="model", remove_duplicate=remove_duplicate)
        for name, tensor in own_weights(module)
        if not is_lazy(tensor)
    }


def state_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Give the parameters and saved buffers, by their keys in a state dict.

    The keys lack the prefixes that compiling and activation checkpointing add.
    """
    reshard(model)
    weights = weights_of(model, remove_duplicate=False)
    return {name.removeprefix("model."): tensor for name, tensor in weights.items()}


def state_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Give the buffers among the :func:`state_tensors`."""
    tensors = state_tensors(model).items()
    return {name: tensor for name, tensor in tensors if not isinstance(tensor, nn.Parameter)}


def half_dtypes(model: nn.Module) -> list[str]:
    """Name the 16-bit types among the model's parameters, as in "bfloat16 weights"."""
    dtypes = {parameter.dtype for parameter in model.parameters()} & set(HALF_DTYPES)
    return sorted(f"{dtype} weights".removeprefix("torch.") for dtype in dtypes)


def plain_module_name(path: str) -> str:
    """Strip the marks of compiling and checkpointing from a module's path."""
    return plain_name(f"{path}.")[:-1]


def has_own_memory(tensor: Tensor) -> bool:
    """Tell whether a tensor is dense values at an address, unlike a sparse or quantised one."""
    is_dense = is_plain_subclass(tensor) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_quantized or tensor.is_meta)


def copy_to_cpu(state: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a state dict to the CPU, where it takes no memory on the device."""
    copies = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            copies[key] = value.detach().to("cpu", copy=True)
        else:
            copies[key] = copy.copy(value)
    return copies


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Give ``tensor`` these values.

    If it has them already, nothing is written, since a write makes ``ModelWatch`` take new digests.
    """
    values = values.to(tensor.device)
    if tensor.shape != values.shape:
        tensor.data = values.clone()
    elif tensor.layout != torch.strided or not torch.equal(tensor, values):
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(values)


def share_buffers(processes: Processes, model: nn.Module) -> None:
    """Send rank 0's buffers, such as BatchNorm statistics, to all ranks, since those get saved."""
    if processes.world_size > 1:
        saved = state_buffers(model).items()
        _broadcast(processes, {name: tensor for name, tensor in saved if not is_shard(tensor)})


def share_weights(processes: Processes, model: nn.Module) -> None:
    """Give every rank all of rank 0's state. Under FSDP each rank keeps its own shards."""
    if processes.world_size == 1 or processes.is_fsdp:
        return
    tensors = state_tensors(model)
    _broadcast(processes, tensors)
    state = model.state_dict()
    not_yet_sent = {
        key: value
        for key, value in state.items()
        if plain_name(key) not in tensors or value.layout != torch.strided
    }
    received = processes.broadcast(copy_to_cpu(not_yet_sent))
    with processes.failing_together():
        if received and processes.rank != 0:
            load_weights(model, {**state, **received})


def _broadcast(processes: Processes, tensors: dict[str, Tensor]) -> None:
    """Send rank 0's dense tensors one at a time, so that no rank has to hold a second model."""
    dense = {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.layout == torch.strided and not tensor.is_quantized
    }
    kinds = processes.broadcast({name: (t.shape, t.dtype) for name, t in dense.items()})
    for name, (shape, dtype) in kinds.items():
        with torch.inference_mode(False):
            values = torch.empty(shape, dtype=dtype, device=processes.device)
            if processes.rank == 0:
                values.copy_(dense[name].detach())
            if values.numel():  # as bytes, since backends lack some dtypes
                dist.broadcast(values.view(-1).view(torch.uint8), 0)
        if processes.rank != 0 and name in dense:
            overwrite(dense[name], values)
