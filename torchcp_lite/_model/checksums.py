"""Finding writes that torch does not count, by reading a little of the weights at each call.

The weights are cut into *blocks*, each with a checksum. A block is a list of *stretches*, each a
slice of one tensor's memory. Each prediction reads the next few blocks, as far as a budget of bytes
allows. The budget grows with the time that the model runs, so reading takes a small share of that.
"""

import functools
import math
import zlib
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from .._math.arrays import CHUNK_VALUES
from .._math.digest import inner_tensors
from .._torch.fsdp import is_shard
from .._torch.tensors import numpy_view
from .weights import has_own_memory

_TIME_SHARE = 0.02  # of the model's own time
_BYTES_PER_SECOND = 2e9  # about the speed of the CPU's checksum
_LEAST_BYTES = 1 << 14  # for each call, however fast the model is
_MOST_CPU_BLOCKS = 4096
#: What a block on a device takes from the budget. Its time goes into launching a few kernels,
#: whatever its size.
_DEVICE_BLOCK_COST = 4 * _LEAST_BYTES
_DEVICE_BLOCK_TENSORS = 8  # the most stretches in a block on a device
#: By an element's size in bytes. Larger elements are read as int32.
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16}


class Checksums:
    """A checksum for each block of some tensors, and the block that is to be read next."""

    def __init__(self, tensors: list[Tensor]) -> None:
        distinct = {id(tensor): tensor for tensor in tensors}.values()
        self._readable = [
            t for t in distinct if t.numel() and not (is_shard(t) or inner_tensors(t))
        ]
        with torch.inference_mode(False):
            self._cpu_views = _cpu_views(self._readable)
            self._blocks = list(_blocks(self._readable, self._cpu_views))
            # A flag for each block. A device sets it in its own time, so the CPU need not wait.
            self._differs_on_device = torch.zeros(
                len(self._blocks),
                dtype=torch.bool,
                device="cpu",
                pin_memory=any(tensor.is_cuda for tensor in tensors),
            )
        self._has_device_blocks = any(isinstance(block, _DeviceBlock) for block in self._blocks)
        self._dense = list(filter(has_own_memory, tensors))
        self._strides = self._read_strides()
        self._next_block = 0
        self._total_cost = float(sum(block.cost for block in self._blocks))
        self._budget = self._total_cost  # so the first call reads everything

    def all_unchanged(self) -> bool:
        """Read every block now, and wait for the device."""
        if self._read_strides() != self._strides:
            return False
        return not any(block.differs() for block in self._blocks)

    def next_unchanged(self) -> bool:
        """Read the next blocks: all at the first call, and later as many as there is time for.

        What a device finds may show only in a later call.
        """
        if self._has_device_blocks and _is_capturing_cuda_graph():
            return True
        budget = min(self._budget + _LEAST_BYTES, self._total_cost)
        while budget > 0:
            number = self._next_block
            block = self._blocks[number]
            self._next_block = (number + 1) % len(self._blocks)
            budget -= block.cost
            if number == 0 and self._read_strides() != self._strides:
                return False
            if isinstance(block, _DeviceBlock):
                self._differs_on_device[number].copy_(block.differs(), non_blocking=True)
            elif block.differs():
                return False
        self._budget = budget
        return not (self._has_device_blocks and self._differs_on_device.any())

    def add_model_time(self, seconds: float) -> None:
        """Note that the model has run for so long, which allows some more reading."""
        self._budget += seconds * _TIME_SHARE * _BYTES_PER_SECOND

    def follow_moves(self) -> None:
        """Read the tensors at their new addresses from now on."""
        self._cpu_views[:] = _cpu_views(self._readable)  # in place, since the blocks share the list

    def _read_strides(self) -> list[tuple[int, ...]]:
        """List the strides, since the same memory is other weights once it is transposed."""
        return list(map(Tensor.stride, self._dense))


def _is_capturing_cuda_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class _CpuBlock:
    """Some stretches of CPU memory, each as an index into ``views`` and a slice of that view."""

    def __init__(self, views: list[memoryview], stretches: list[tuple[int, slice]]) -> None:
        self._views = views
        self._stretches = stretches
        self.cost = sum(stretch.stop - stretch.start for _, stretch in stretches)
        self._known = self._checksum()

    def _checksum(self) -> int:
        checksum = 0
        for number, stretch in self._stretches:
            checksum = zlib.crc32(self._views[number][stretch], checksum)
        return checksum

    def differs(self) -> bool:
        return self._checksum() != self._known


class _DeviceBlock:
    """Some stretches of tensors on one device.

    It holds the tensors themselves, since a view would keep a moved tensor's old memory alive.
    """

    cost = _DEVICE_BLOCK_COST

    def __init__(self, stretches: list[tuple[Tensor, slice]]) -> None:
        self._stretches = stretches
        self._known = self._checksum()

    def _checksum(self) -> Tensor:
        values = torch.cat([_as_integers(tensor)[stretch] for tensor, stretch in self._stretches])
        return (values * _factors(values.device)[: len(values)]).sum()

    def differs(self) -> Tensor:
        return self._checksum() != self._known


@functools.cache
def _factors(device: torch.device) -> Tensor:
    """Give a factor for each place in a block, so that values which change places are found."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, 1 << 30, (CHUNK_VALUES,), generator=generator, device="cpu").to(device)


def _blocks(tensors: list[Tensor], views: list[memoryview]) -> Iterator[_CpuBlock | _DeviceBlock]:
    """Cut the ``views`` of the tensors on the CPU, and the tensors on each device, into blocks."""
    sizes = list(map(len, views))
    block_size = max(_LEAST_BYTES, sum(sizes) // _MOST_CPU_BLOCKS)
    for stretches in _packed(sizes, block_size, most_stretches=math.inf):
        yield _CpuBlock(views, stretches)

    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        with suppress(NotImplementedError, RuntimeError):  # a sparse or packed one has no such view
            if not (tensor.is_cpu or tensor.is_meta) and len(_as_integers(tensor)):
                by_device.setdefault(tensor.device, []).append(tensor)
    for on_device in by_device.values():
        sizes = [len(_as_integers(tensor)) for tensor in on_device]
        for stretches in _packed(sizes, CHUNK_VALUES, most_stretches=_DEVICE_BLOCK_TENSORS):
            yield _DeviceBlock([(on_device[number], stretch) for number, stretch in stretches])


def _packed(
    sizes: list[int], block_size: int, most_stretches: float
) -> Iterator[list[tuple[int, slice]]]:
    """Cut large arrays and group small ones into blocks of at most ``block_size`` elements.

    Each block is a list of pairs: an array's index in ``sizes``, and a slice of that array.
    """
    block: list[tuple[int, slice]] = []
    filled = 0
    for number, size in enumerate(sizes):
        for start in range(0, size, block_size):
            length = min(block_size, size - start)
            if filled + length > block_size or len(block) >= most_stretches:
                yield block
                block = []
                filled = 0
            block.append((number, slice(start, start + length)))
            filled += length
    if block:
        yield block


def _cpu_views(tensors: list[Tensor]) -> list[memoryview]:
    """View the bytes of the tensors on the CPU. A view is valid only until its tensor moves."""
    on_cpu = [tensor for tensor in tensors if tensor.is_cpu and has_own_memory(tensor)]
    return [numpy_view(_as_integers(tensor).view(torch.uint8)).data for tensor in on_cpu]


def _as_integers(tensor: Tensor) -> Tensor:
    """View the memory that a tensor spans as a vector of integers, whatever its strides."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in axes)
    flat = tensor.detach().as_strided((span,), (1,))
    return flat.view(_INTEGERS_BY_SIZE.get(tensor.element_size(), torch.int32))
