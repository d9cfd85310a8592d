"""Every private name of Lightning that the package reads. A test holds that each exists."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer


def lineage(value: object) -> set[str]:
    """The names of its class and bases, which are the same in both of Lightning's packages."""
    return {kind.__name__ for kind in type(value).__mro__}


def training_source(trainer: Trainer) -> Any:
    """Where the training loader comes from: ``is_defined()``, ``instance`` and ``dataloader()``."""
    return trainer.fit_loop._data_source


def validation_source(trainer: Trainer) -> Any:
    """The same for the validation loader."""
    return trainer.fit_loop.epoch_loop.val_loop._data_source


def running_loaders(trainer: Trainer) -> list[Any]:
    """The loaders of the test or validation in progress, in the order of ``dataloader_idx``."""
    loop: Any = trainer._active_loop
    return list(loop._combined_loader.flattened)


def before_batch_transfer(module: LightningModule, batch: Any, dataloader_idx: int) -> Any:
    """The ``on_before_batch_transfer`` hook, of the datamodule or the module."""
    return module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)


def ends_with_the_call(trainer: Trainer) -> bool:
    """Whether this process was spawned or forked for one ``fit``, ``test`` or ``predict``."""
    return "_MultiProcessingLauncher" in lineage(trainer.strategy.launcher)


def merges_batches(trainer: Trainer) -> bool:
    """Tell whether each step of the running loop gets a batch of every loader at once."""
    loop: Any = trainer._active_loop
    return bool(loop._combined_loader._mode != "sequential")
