"""Running a LightningModule outside the Trainer's loops, as the loops would."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._core.checks import check_not_empty
from .._core.randomness import stage_seed
from .._core.rows import Rows
from .._engine import fit_steps
from .._engine.batches import Batch, BatchFn, moved
from .._engine.loaders import Loader, replayed
from .._engine.network import ModelOutput, Network
from .._engine.pipeline import Pipeline
from .._engine.reader import Reader, Run, Shard
from .._engine.sources import Consumer, Result
from .delegation import run_and_watch
from .lightning_private import before_batch_transfer
from .lockstep import Lockstep
from .processes import all_gather, divides_the_model, on_rank_zero
from .sharding import Plan, is_indexed, is_sharded, plan_batches, planned_shard
from .weights import buffers_kept

_WATCHED_CALLS = 2


class TrainerReader(Reader):
    """With the Trainer's precision, the batch-transfer hooks, and rows shared among the ranks."""

    def __init__(
        self,
        trainer: Trainer,
        network: Network,
        batch_fn: BatchFn | None,
        pipeline: Pipeline,
        sharded: bool | None,
    ) -> None:
        bar = trainer.progress_bar_callback
        progress = bar is not None and trainer.is_global_zero and getattr(bar, "is_enabled", True)
        super().__init__(network, batch_fn, progress, pipeline)
        self.trainer, self.module, self.sharded = trainer, trainer.lightning_module, sharded
        self.dataloader_idx = 0
        #: How many batches of a loader all the ranks read together, if not all of them.
        self.most_batches: int | None = None
        #: If a list, it gets for the first calls the child that alone predicted, or None.
        self.handed_to: list[str | None] | None = None
        self._plan: Plan | None = None
        self.lockstep = Lockstep(trainer, self._call) if divides_the_model(trainer) else None

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with self.trainer.precision_plugin.forward_context():
            self.network.call(args, kwargs)

    def _call_again(self, batch: Batch) -> None:
        if self.lockstep is not None:
            self.lockstep.announce((batch.args, batch.kwargs))
        with buffers_kept(self.module), self.trainer.precision_plugin.forward_context():
            super()._call_again(batch)

    def keep_images(self) -> None:
        """Keep what the test's figure of dense regression needs."""
        regression = self.pipeline is not None and self.pipeline.task.regression
        self.keeps_images = regression and self.trainer.testing

    def sole_child(self) -> str | None:
        """The child that alone made every watched prediction, on all ranks."""
        name, *others = {n for own in self.all_gather(lambda: self.handed_to or []) for n in own}
        return None if others else name

    def running(self) -> AbstractContextManager[None]:
        return super().running() if self.lockstep is None else self.lockstep.kept()

    def all_gather(self, work: Callable[[], Result]) -> list[Result]:
        return all_gather(self.trainer, work)

    def read(
        self,
        loader: Loader,
        run: Run,
        seed: int,
        stage: str,
        consume: Consumer[Result],
    ) -> list[Result]:
        self._plan = None
        if self.trainer.world_size > 1:
            if is_sharded(loader, self.sharded):
                seed += self.trainer.global_rank  # rows made at random must differ between ranks
            elif is_indexed(loader):  # rank 0 decides, since a sampler may be seeded by rank
                with replayed(loader, stage_seed(seed, stage)) as source:
                    self._plan = on_rank_zero(self.trainer, lambda: plan_batches(source))
        return super().read(loader, run, seed, stage, consume)

    def dry_run(self, pipeline: Pipeline, loader: Loader) -> None:
        """Try the first batches, so that a set-up which cannot work fails before training."""
        self.most_batches = self.trainer.world_size
        # Running a lazy module would initialise it, and so change the training.
        lazy = any(map(is_lazy, self.module.parameters()))

        def run(network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelOutput:
            return pipeline.run(copy.deepcopy(network) if lazy else network, args, kwargs)

        def try_rows(stream: Iterator[Rows]) -> int:
            rows = next(stream, None)
            if rows is not None:
                fit_steps.dry_run(pipeline, rows)
            return 0 if rows is None else len(rows)

        check_not_empty(sum(self.read(loader, run, pipeline.seed, "Checking", try_rows)))

    def _shard(self, loader: Loader) -> Shard:
        rank, world, most = self.trainer.global_rank, self.trainer.world_size, self.most_batches
        if self._plan is not None:
            return planned_shard(loader, self._plan[:most], rank, world)
        if world > 1 and is_sharded(loader, self.sharded):
            own = None if most is None else -(-most // world)
            return Shard(loader, offset=rank, stride=world, most_batches=own)
        return Shard(loader, turn=(rank, world), most_batches=most)

    def _transfer(self, raw: Any) -> Any:
        raw = before_batch_transfer(self.module, raw, self.dataloader_idx)
        return self.trainer.strategy.batch_to_device(raw, dataloader_idx=self.dataloader_idx)

    def _cast(self, inputs: Any) -> Any:
        # The Trainer casts the whole batch first, which would round regression targets.
        return self.trainer.precision_plugin.convert_input(moved(inputs, None))

    def _run(self, run: Run, batch: Batch, index: Tensor) -> Rows:
        def announced(network: Network, *call: Any) -> ModelOutput:
            if self.lockstep is not None:
                self.lockstep.announce(call)
            if self.handed_to is None or len(self.handed_to) >= _WATCHED_CALLS:
                return run(network, *call)
            assert self.pipeline is not None
            read = self.pipeline.read
            ran, child = run_and_watch(network, lambda: run(network, *call), call, read)
            self.handed_to.append(child)
            return ran

        with self.trainer.precision_plugin.forward_context():
            return super()._run(announced, batch, index)


@contextmanager
def evaluating(trainer: Trainer, module: LightningModule) -> Iterator[None]:
    """The module on its device, and a stage at which hooks do not augment."""
    stage, device = trainer.state.stage, module.device
    if trainer.training:
        trainer.validating = True
    try:
        module.to(trainer.strategy.root_device)
        yield
    finally:
        trainer.state.stage = stage
        module.to(device)
