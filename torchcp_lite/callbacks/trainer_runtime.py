"""How a Trainer runs a model: its strategy, its precision plugin and the batch-transfer hooks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from .._data.runtime import RunRecord, Runtime
from .._inputs.containers import moved, named_tensors
from .._model.loading import overrides
from .._torch.modes import eval_mode
from .lightning_private import before_batch_transfer, lineage

_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class TrainerRuntime(Runtime):
    """Runs a LightningModule outside the Trainer's loops, as those loops would."""

    def __init__(self, trainer: Trainer, sharded: bool | None = None) -> None:
        bar = trainer.progress_bar_callback
        shown = bar is not None and trainer.is_global_zero and getattr(bar, "is_enabled", True)
        super().__init__(
            device=trainer.strategy.root_device,
            progress=shown,
            rank=trainer.global_rank,
            world_size=trainer.world_size,
            is_fsdp="ModelParallelStrategy" in lineage(trainer.strategy),
            sharded=sharded,
        )
        self.trainer, self.module = trainer, trainer.lightning_module
        owners = (self.module, getattr(trainer, "datamodule", None))
        self.has_hooks = any(overrides(owner, hook) for owner in owners for hook in _BATCH_HOOKS)
        self._made: list[Tensor] = []

    def made_by_hooks(self) -> list[Tensor]:
        return self._made

    def transfer(self, batch: Any, loader_index: int) -> Any:
        """Cast the batch and run the hooks, in Lightning's order, but let targets stay exact."""
        strategy, convert = self.trainer.strategy, self.trainer.precision_plugin.convert_input
        if not self.has_hooks:
            return strategy.batch_to_device(batch, dataloader_idx=loader_index)
        given = [tensor.clone() for _, tensor in named_tensors(batch, "")]  # hooks may edit it
        with eval_mode(self.module):  # or they might augment
            batch = before_batch_transfer(self.module, convert(batch), loader_index)
            batch = strategy.batch_to_device(batch, dataloader_idx=loader_index)
        sources = {id(t): _source(t, given) for _, t in named_tensors(batch, "")}
        self._made = [t for _, t in named_tensors(batch, "") if sources[id(t)] is None]

        def unrounded(tensor: Tensor) -> Tensor:
            source = sources.get(id(tensor))
            if source is None or not source.dtype != tensor.dtype == convert(source).dtype:
                return tensor
            return source.to(tensor.device)

        rounds = str(self.trainer.precision).endswith("16-true")
        return apply_to_collection(batch, Tensor, unrounded) if rounds else batch

    def cast(self, inputs: Any) -> Any:
        return self.trainer.precision_plugin.convert_input(moved(inputs, None))

    def autocast(self) -> AbstractContextManager[Any]:
        return self.trainer.precision_plugin.forward_context()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Also put the module on its device, and set a stage at which hooks do not augment."""
        stage, device = self.trainer.state.stage, self.module.device
        if self.trainer.training:
            self.trainer.validating = True
        try:
            with super().evaluating():
                self._move_to(self.device)
                yield
        finally:
            self.trainer.state.stage = stage
            with super().evaluating():
                self._move_to(device)

    def _move_to(self, device: torch.device | None) -> None:
        if self.module.device != device:  # else a part that the user keeps elsewhere stays there
            self.module.to(device)

    def settings(self) -> RunRecord:
        return {
            "precision": str(self.trainer.precision),
            "fast_dev_run": int(getattr(self.trainer, "fast_dev_run", 0)),
            "load_hook": True,
        }


def _source(tensor: Tensor, given: list[Tensor]) -> Tensor | None:
    """Find the tensor of which ``tensor`` is only a copy or a cast."""
    for other in given:
        if other.shape == tensor.shape and other.layout == tensor.layout == torch.strided:
            cast = other.to(tensor)
            if ((cast == tensor) | (cast.isnan() & tensor.isnan())).all():
                return other
    return None


def check_strategy(trainer: Trainer) -> None:
    """Refuse all strategies but one device, DDP and FSDP2."""
    kinds, name = lineage(trainer.strategy), type(trainer.strategy).__name__
    if kinds & {"SingleDeviceStrategy", "DDPStrategy"} and "DeepSpeedStrategy" not in kinds:
        return
    mesh = (
        getattr(trainer.strategy, "device_mesh", None) if "ModelParallelStrategy" in kinds else None
    )
    if mesh is not None:
        if (size := mesh["tensor_parallel"].size()) == 1:
            return
        name += f" with tensor_parallel_size={size}"
    raise ValueError(
        f"{name} is not supported; expected one device, DDP, or FSDP2 through "
        "ModelParallelStrategy(data_parallel_size=..., tensor_parallel_size=1). Otherwise train "
        "without this callback, save the full weights, and calibrate from them on one device:\n\n"
        "    model = MyModule.load_from_checkpoint(path)\n"
        "    trainer = Trainer(devices=1, callbacks=[callback])\n"
        "    trainer.test(model, datamodule=data)\n"
        '    trainer.save_checkpoint("calibrated.ckpt")'
    )
