"""What running a model may change in it: undoing that, or refusing a model that does it."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import offloaded_error
from .._math.digest import digest
from .._torch.fsdp import is_shard
from .._torch.private import buffers, write_count
from .._torch.processes import Processes
from .checksums import Checksums
from .identity import is_metric
from .weights import copy_to_cpu, has_own_memory, overwrite, state_buffers, state_tensors

#: Attributes in which torch and Lightning note the mode and the running hook.
_BOOKKEEPING = ("training", "_current_fx_name")


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[list[str]]:
    """Undo what the block does to buffers, and to embeddings with ``max_norm``.

    It yields an empty list. When the block ends, that list gets the names of the tensors that were
    changed and put back, such as the buffers of quantisation's observers.
    """
    before = copy_to_cpu(_written_in_eval_mode(model))
    changed: list[str] = []
    try:
        yield changed
    finally:
        if before:
            changed += _put_back(model, before)


def _written_in_eval_mode(model: nn.Module) -> dict[str, Tensor]:
    """Give the tensors that layers are known to write to in eval mode."""
    tensors = state_buffers(model)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            tensors[f"{name}.weight"] = layer.weight
    return {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.layout == torch.strided and not (is_shard(tensor) or tensor.is_meta)
    }


def _put_back(model: nn.Module, before: dict[str, Tensor]) -> list[str]:
    """Give the tensors their values from ``before``, and name those that had changed."""
    changed = []
    for name, tensor in _written_in_eval_mode(model).items():
        if name in before and not _same_values(tensor.cpu(), before[name]):
            changed.append(name)
            overwrite(tensor, before[name])
    return changed


def _same_values(first: Tensor, second: Tensor) -> bool:
    # The digests are for NaN, which equals nothing.
    return torch.equal(first, second) or digest([("", first)]) == digest([("", second)])


@contextmanager
def left_as_it_was(model: nn.Module, processes: Processes, *, refuse: bool) -> Iterator[None]:
    """Undo the block's changes as :func:`buffers_kept` does.

    With ``refuse``, raise afterwards if buffers or parameters were changed on any process. Other
    parameters than those of embeddings with ``max_norm`` are only checked, and not put back.
    """
    watched: list[Tensor] = []
    if refuse:
        watched = [t for t in state_tensors(model).values() if isinstance(t, nn.Parameter)]
    addresses = _addresses(watched)
    checksums = Checksums(watched)
    with buffers_kept(model) as changed:
        yield
    # Checksums can be read only where the tensors have stayed at their addresses.
    if not changed and _addresses(watched) == addresses and not checksums.all_unchanged():
        changed.append("parameters")
    names = list(itertools.chain.from_iterable(processes.gather(changed)))
    if names and refuse:
        raise ValueError(
            f"The model changes its own {names[0]} when it is run in eval mode, so a calibration "
            "would be stale after one call. Apply disable_observer after quantisation-aware "
            "training; renormalise an embedding once and set its max_norm to None; call eval() "
            "first where that switches the weights. If the change is harmless, pass "
            "check_weights=False."
        )


def _addresses(tensors: list[Tensor]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors if has_own_memory(tensor)]


def refuse_offloaded(model: nn.Module) -> None:
    """Refuse a model whose weights are offloaded, and so appear to be on the meta device.

    A model with all its parameters there may just be empty. It counts as offloaded only if some
    module's ``forward`` has been replaced, as offloading does.
    """
    is_missing = [parameter.is_meta for parameter in model.parameters()]
    if not any(is_missing):
        return
    if not all(is_missing) or any("forward" in vars(module) for module in model.modules()):
        raise offloaded_error()


def plain_attributes(model: nn.Module) -> list[Any]:
    """List the modules' numbers, strings and tensors, to see later if a hook changed any."""
    attributes: list[Any] = []
    for module in model.modules():
        if is_metric(module):
            continue
        for name, value in {**vars(module), **buffers(module)}.items():
            if isinstance(value, Tensor):
                n_writes = 0 if value.is_inference() else write_count(value)
                attributes.append((name, id(value), n_writes))
            elif isinstance(value, int | float | str) and name not in _BOOKKEEPING:
                attributes.append((name, value))
    return attributes
