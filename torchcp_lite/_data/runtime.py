"""Where and how a model runs: its device, its precision, and the processes that share the work."""

import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .._inputs.containers import moved
from .._math.digest import digest
from .loaders import Loader, batch_indices, first_item, is_indexed, is_stream, seeded_loader
from .shares import Shard, planned_shard

Result = TypeVar("Result")


class RunRecord(TypedDict, total=False):
    """What a calibration remembers of the training loop that made it."""

    #: The Trainer's settings of these names.
    precision: str
    fast_dev_run: int
    #: Whether the weights had gone through the module's ``on_load_checkpoint``.
    load_hook: bool
    #: Whether batch-transfer hooks changed the model's inputs.
    input_hooks: bool
    #: Which entries of a batch were the model's inputs.
    inputs: list[str]


@dataclass
class Runtime:
    """Runs a model as plain PyTorch does. A training loop overrides what it has a say in.

    With several processes, every rank must call each method that takes ``work`` or a loader, in
    the same order.
    """

    device: torch.device | None = None
    #: Whether this process shows a progress bar.
    progress: bool = False
    rank: int = 0
    world_size: int = 1
    #: Whether each rank holds a part of the weights, so that all must run the model together.
    is_fsdp: bool = False
    #: Whether each rank's loader has a data set of its own. Of a stream, only the user can know.
    sharded: bool | None = None

    #: Whether :meth:`transfer` runs code of the user's, which may change a batch.
    has_hooks: bool = False

    def made_by_hooks(self) -> list[Tensor]:
        """List the tensors of the last :meth:`transfer` whose values the loader did not give."""
        return []

    def transfer(self, batch: Any, loader_index: int) -> Any:
        """Prepare a whole batch, as the training loop does before each step."""
        return batch

    def cast(self, inputs: Any) -> Any:
        """Give the model's inputs its device and dtype. Targets keep their precision."""
        return moved(inputs, self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        """Give the context in which the model is called."""
        return nullcontext()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Get ready to run the model without gradients, on tensors that a fit may learn from."""
        with torch.inference_mode(False), torch.no_grad():
            yield

    def settings(self) -> RunRecord:
        """Say what a calibration should remember of the training loop."""
        return {}

    def all_gather(self, work: Callable[[], Result]) -> list[Result]:
        """Run ``work`` on each rank, and give all the results. If it fails on any, all raise."""
        with self._on_own_device():
            return [work()] if self.world_size == 1 else self._gathered(work)

    def _on_own_device(self) -> AbstractContextManager[Any]:
        """Make the model's GPU the current one, which NCCL and the guard of generators go by."""
        if self.device is None or self.device.type != "cuda":
            return nullcontext()
        return torch.cuda.device(self.device)

    def _gathered(self, work: Callable[[], Result]) -> list[Result]:
        result, failure, report = None, None, None
        try:
            result = work()
        except Exception as error:
            failure, report = error, traceback.format_exc()
        gathered: list[Any] = [None] * self.world_size
        with torch.inference_mode(False):
            dist.all_gather_object(gathered, (result, report))
        if failure is not None:
            raise failure
        for rank, (_, report) in enumerate(gathered):
            if report is not None:
                raise RuntimeError(f"Calibration failed on rank {rank}:\n{report}")
        return [result for result, _ in gathered]

    def on_rank_zero(self, work: Callable[[], Result]) -> Result:
        """Run ``work`` on rank 0, and give its result on every rank."""
        return cast("Result", self.all_gather(lambda: None if self.rank else work())[0])

    def on_each_rank(self, work: Callable[[], Result]) -> Result:
        """Run ``work`` on each rank, and give this rank's result once all have succeeded."""
        own: list[Result] = []
        self.all_gather(lambda: own.append(work()))
        return own[0]

    @property
    def holds_weights(self) -> bool:
        """Whether this rank's weights count. The others are sent those of rank 0."""
        return self.rank == 0 or self.is_fsdp

    def on_ranks_with_weights(self, work: Callable[[], Result]) -> Result:
        """Run ``work`` on the ranks that hold the weights, and give its result on every rank."""
        return (self.on_each_rank if self.is_fsdp else self.on_rank_zero)(work)

    def broadcast(self, value: Result, source: int = 0) -> Result:
        """Give one rank's ``value`` to all. Unlike gathering, it takes no memory for each rank."""
        box = [value]
        if self.world_size > 1:
            with torch.inference_mode(False), self._on_own_device():
                dist.broadcast_object_list(box, source)
        return box[0]

    def shard(self, loader: Loader, seed: int, most_batches: int | None) -> Shard:
        """Give this rank its share of a loader, so that every sample counts exactly once."""
        rank, world = self.rank, self.world_size
        if world > 1 and self._has_own_data(loader):
            own = None if most_batches is None else math.ceil(most_batches / world)
            # Samples that are made at random must differ between the ranks.
            return Shard(loader, seed + rank, offset=rank, stride=world, most_batches=own)
        if world > 1 and is_indexed(loader):
            with seeded_loader(loader, seed) as source:
                plans = self.all_gather(lambda: batch_indices(source))
            return planned_shard(loader, seed, plans, rank, most_batches)
        # Each rank may meet these samples in another order, so they cannot take turns.
        return Shard(loader if rank == 0 else [], seed, most_batches=most_batches)

    def _has_own_data(self, loader: Loader) -> bool:
        if is_stream(loader) and self.sharded is None:
            raise ValueError(
                "With several processes and an iterable data set, only you know which samples each "
                "rank gets. Pass sharded=True if each yields its own share, or sharded=False if "
                "each yields all the samples."
            )
        if is_stream(loader) or not self.sharded:
            return bool(self.sharded)
        # Of one data set that all ranks hold, no sample may count twice.
        return len(set(self.all_gather(lambda: digest([("", first_item(loader))])))) > 1
