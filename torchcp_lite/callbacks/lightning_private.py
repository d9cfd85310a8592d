"""Every private name of Lightning that the package reads. A test holds that each exists."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer


def class_names_of(value: object) -> set[str]:
    """Give the names of an object's class and of its bases.

    Unlike ``isinstance``, a test by name holds for both ``lightning`` and ``pytorch_lightning``.
    """
    return {kind.__name__ for kind in type(value).__mro__}


def training_source(trainer: Trainer) -> Any:
    """Give the training loader's source, with ``is_defined()``, ``instance``, ``dataloader()``."""
    return trainer.fit_loop._data_source


def validation_source(trainer: Trainer) -> Any:
    """Give the validation loader's source, which is like :func:`training_source`'s."""
    return trainer.fit_loop.epoch_loop.val_loop._data_source


def running_loaders(trainer: Trainer) -> list[Any]:
    """List the loaders of the test or validation in progress, by ``dataloader_idx``."""
    loop: Any = trainer._active_loop
    return list(loop._combined_loader.flattened)


def before_batch_transfer(module: LightningModule, batch: Any, dataloader_idx: int) -> Any:
    """Run the ``on_before_batch_transfer`` hook of the datamodule or of the module."""
    return module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)


def ends_with_the_call(trainer: Trainer) -> bool:
    """Tell whether this process was spawned or forked for one ``fit``, ``test`` or ``predict``."""
    return "_MultiProcessingLauncher" in class_names_of(trainer.strategy.launcher)


def merges_batches(trainer: Trainer) -> bool:
    """Tell whether each step of the running loop gets a batch of every loader at once."""
    loop: Any = trainer._active_loop
    return bool(loop._combined_loader._mode != "sequential")
