"""Finding writes that torch does not count, by reading a little of the weights at each call."""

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
from .._torch.tensors import is_plain_subclass, viewed

#: The share of the model's own time that is spent on this.
_TIME_SHARE = 0.02
#: Work is counted in bytes of the CPU's checksum, which reads about this many in a second.
_BYTES_PER_SECOND = 2e9
_LEAST_BYTES = 1 << 14  # for each call, however fast the model is
_MOST_CPU_BLOCKS = 4096
#: Off the CPU a block costs its few launches of kernels, whatever its size.
_DEVICE_BLOCK_COST, _DEVICE_BLOCK_TENSORS = 4 * _LEAST_BYTES, 8
_WORDS = {1: torch.uint8, 2: torch.int16}


def _words(tensor: Tensor) -> Tensor:
    """View the memory that a tensor spans as integers, whatever its strides."""
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    flat = tensor.detach().as_strided((span,), (1,))
    return flat.view(_WORDS.get(tensor.element_size(), torch.int32))


def has_own_memory(tensor: Tensor) -> bool:
    """Tell whether a tensor is plain values at an address, and no subclass that stands for some."""
    dense = is_plain_subclass(tensor) and tensor.layout == torch.strided
    return dense and not (tensor.is_quantized or tensor.is_meta)


class _CpuBlock:
    """Some stretches of ``views``, which hold only while their tensors keep their addresses."""

    def __init__(self, views: list[memoryview], stretches: list[tuple[int, slice]]) -> None:
        self._views, self._stretches = views, stretches
        self.cost = sum(part.stop - part.start for _, part in stretches)
        self._known = self._checksum()

    def _checksum(self) -> int:
        value = 0
        for number, part in self._stretches:
            value = zlib.crc32(self._views[number][part], value)
        return value

    def differs(self) -> bool:
        return self._checksum() != self._known


class _DeviceBlock:
    """Some stretches of tensors. It holds no view, which would keep a moved tensor's memory."""

    cost = _DEVICE_BLOCK_COST

    def __init__(self, stretches: list[tuple[Tensor, slice]]) -> None:
        self._stretches = stretches
        self._known = self._checksum()

    def _checksum(self) -> Tensor:
        words = torch.cat([_words(tensor)[part] for tensor, part in self._stretches])
        return (words * _factors(words.device)[: len(words)]).sum()

    def differs(self) -> Tensor:
        return self._checksum() != self._known


@functools.cache
def _factors(device: torch.device) -> Tensor:
    """Give a factor for each place in a block, so that values which change places are found."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, 1 << 30, (CHUNK_VALUES,), generator=generator, device="cpu").to(device)


def _packed(sizes: list[int], most: int, most_pieces: float) -> Iterator[list[tuple[int, slice]]]:
    """Cut and group things of these sizes into blocks of at most ``most``."""
    block: list[tuple[int, slice]] = []
    filled = 0
    for number, size in enumerate(sizes):
        for start in range(0, size, most):
            length = min(most, size - start)
            if filled + length > most or len(block) >= most_pieces:
                yield block
                block, filled = [], 0
            block.append((number, slice(start, start + length)))
            filled += length
    if block:
        yield block


def _memory_of(tensors: list[Tensor]) -> list[memoryview]:
    """View the bytes of those tensors that are on the CPU."""
    on_cpu = [tensor for tensor in tensors if tensor.is_cpu and has_own_memory(tensor)]
    return [viewed(_words(tensor).view(torch.uint8)).data for tensor in on_cpu]


def _blocks(readable: list[Tensor], views: list[memoryview]) -> Iterator[_CpuBlock | _DeviceBlock]:
    sizes = list(map(len, views))
    for block in _packed(sizes, max(_LEAST_BYTES, sum(sizes) // _MOST_CPU_BLOCKS), math.inf):
        yield _CpuBlock(views, block)
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in readable:
        with suppress(NotImplementedError, RuntimeError):  # a sparse or packed tensor has no words
            if not (tensor.is_cpu or tensor.is_meta) and len(_words(tensor)):
                by_device.setdefault(tensor.device, []).append(tensor)
    for own in by_device.values():
        for block in _packed([len(_words(t)) for t in own], CHUNK_VALUES, _DEVICE_BLOCK_TENSORS):
            yield _DeviceBlock([(own[number], part) for number, part in block])


class Checksums:
    """A checksum for each block of some tensors, and the block that is to be read next."""

    def __init__(self, tensors: list[Tensor]) -> None:
        distinct = {id(tensor): tensor for tensor in tensors}.values()
        self._readable = [
            t for t in distinct if t.numel() and not (is_shard(t) or inner_tensors(t))
        ]
        with torch.inference_mode(False):
            self._views = _memory_of(self._readable)
            self._blocks = list(_blocks(self._readable, self._views))
            kinds = [isinstance(block, _DeviceBlock) for block in self._blocks]
            # A device writes its verdicts here when it gets to them, so that nothing waits.
            self._verdicts = torch.zeros(
                len(kinds),
                dtype=torch.bool,
                device="cpu",
                pin_memory=any(t.is_cuda for t in tensors),
            )
        self._on_device, self._next = any(kinds), 0
        self._dense = list(filter(has_own_memory, tensors))
        self._strides = self._read_strides()
        self._credit = self._total = float(sum(block.cost for block in self._blocks))

    def _read_strides(self) -> list[tuple[int, ...]]:
        """List the strides, since the same memory is other weights once it is transposed."""
        return list(map(Tensor.stride, self._dense))

    def follow_moves(self) -> None:
        """Read the tensors at their new addresses from now on."""
        self._views[:] = _memory_of(self._readable)

    def all_unchanged(self) -> bool:
        """Read every block now, and wait for the device."""
        same = self._read_strides() == self._strides
        return same and not any(block.differs() for block in self._blocks)

    def next_unchanged(self) -> bool:
        """Read the next blocks: all at the first call, and later as many as there is time for.

        What a device finds may show only in a later call.
        """
        if (
            self._on_device
            and torch.cuda.is_initialized()
            and torch.cuda.is_current_stream_capturing()
        ):
            return True
        credit = min(self._credit + _LEAST_BYTES, self._total)
        while credit > 0:
            block = self._blocks[place := self._next]
            self._next, credit = (place + 1) % len(self._blocks), credit - block.cost
            if place == 0 and self._read_strides() != self._strides:
                return False
            if isinstance(block, _DeviceBlock):
                self._verdicts[place].copy_(block.differs(), non_blocking=True)
            elif block.differs():
                return False
        self._credit = credit
        return not (self._on_device and self._verdicts.any())

    def allow_for(self, seconds: float) -> None:
        """Note that the model has run for so long, which allows some more reading."""
        self._credit += seconds * _TIME_SHARE * _BYTES_PER_SECOND
