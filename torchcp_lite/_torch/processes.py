"""The processes that share a fit: failing together, and exchanging values."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

_Value = TypeVar("_Value")


@dataclass
class Processes:
    """This process and the others that work with it. By default there are no others.

    Each process is a rank. Every rank must call the same methods in the same order, or the others
    wait for it. So whatever may raise on one rank alone runs within :meth:`failing_together`.
    """

    device: torch.device | None = None
    rank: int = 0
    world_size: int = 1
    #: Whether each rank holds a shard of the weights, so that all must run the model together.
    is_fsdp: bool = False

    @property
    def holds_weights(self) -> bool:
        """Whether this rank loads and keeps weights itself, and is not just sent rank 0's."""
        return self.rank == 0 or self.is_fsdp

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Wait until every rank has run the block. If it raised on any, raise on all."""
        with self._on_own_device():
            try:
                yield
            except Exception:
                # The ranks that have not failed receive this in their gather(None) below.
                self.gather(traceback.format_exc())
                raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                raise RuntimeError(f"Calibration failed on rank {rank}:\n{failure}")

    def gather(self, value: _Value) -> list[_Value]:
        """Give every rank's ``value`` to all of them, in the order of the ranks."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        with torch.inference_mode(False), self._on_own_device():
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: _Value, source: int = 0) -> _Value:
        """Give one rank's ``value`` to all. Unlike gathering, it takes no memory for each rank."""
        values = [value]
        if self.world_size > 1:
            with torch.inference_mode(False), self._on_own_device():
                dist.broadcast_object_list(values, source)
        return values[0]

    def on_rank_zero(self, work: Callable[[], _Value]) -> _Value:
        """Run ``work`` on rank 0 alone, and give its result on every rank."""
        result: Any = None
        with self.failing_together():
            if self.rank == 0:
                result = work()
        return cast("_Value", self.broadcast(result))

    def on_ranks_with_weights(self, work: Callable[[], _Value]) -> _Value:
        """Run ``work`` on the ranks that hold the weights, and give its result on every rank."""
        if not self.is_fsdp:
            return self.on_rank_zero(work)
        with self.failing_together():
            return work()

    def _on_own_device(self) -> AbstractContextManager[Any]:
        """Make the model's GPU the current one, which NCCL and ``isolated_generators`` use."""
        if self.device is None or self.device.type != "cuda":
            return nullcontext()
        return torch.cuda.device(self.device)


def in_process_group() -> bool:
    """Tell whether this is one of several processes of ``torch.distributed``."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
