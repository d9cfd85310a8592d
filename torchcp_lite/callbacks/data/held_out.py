"""The part of a callback that finds its calibration set, and keeps that apart from training.

To tell a split that was drawn anew, ``setup`` runs on a deep copy of the datamodule with another
seed. A set that matches the fingerprint in ``checkpoint["torchcp_lite/samples"]`` needs no such
trial. Without one, these are missed: a ``setup`` that splits only at its first call, the module's
own ``setup``, and a datamodule that holds over 1 GB of arrays or cannot be copied.
"""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import Dataset, Subset

from ..._data.calibration_set import OPT_OUT_HINT, Fingerprint, check_calibration_set
from ..._data.indices import share_indices
from ..._data.loaders import Loader, reachable
from ..._errors import warn
from ..._math.draws import stage_seed
from ..._model.loading import overrides
from ..._torch.generators import isolated_generators
from ..both_packages import Callback
from ..lightning_private import validation_source
from ..trainer_runtime import TrainerRuntime
from .finding import NO_DATA, SET_UP_HERE, Found, find_calibration_rows, loaders_in, one_loader
from .overlap import TrainingOverlap, is_split_anew, overlap_error

#: Under this key a checkpoint has the fingerprint of each callback's calibration set.
SAMPLES_KEY = "torchcp_lite/samples"
_MOST_COPIED_BYTES = 1 << 30


class RedrawnError(ValueError):
    """The calibration set is not the one that was held out from training."""


class DataCallback(Callback):
    """Knows which samples to calibrate on."""

    name: str
    dataloader: Loader | None
    sharded: bool | None
    check_data = True
    #: The calibration set of the last fit or calibration, and the one that this call has checked.
    _rows: Found | None = None
    _checked: Found | None = None
    _loaded_at_epoch = 0
    #: The calibration set that was held out from training the present weights, if that is known.
    _held_out_fingerprint: Fingerprint | None = None
    _trained_module: int | None = None
    _overlap: TrainingOverlap | None = None
    _compared = False
    #: Why this call must not calibrate, where raising at once would have cost the training.
    _refusal: str | None = None

    def _runtime(self, trainer: Trainer) -> TrainerRuntime:
        return TrainerRuntime(trainer, self.sharded)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._refusal, self._loaded_at_epoch, self._compared = None, 0, False
        if id(pl_module) != self._trained_module:
            self._held_out_fingerprint = None

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._checked = self._overlap = None

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._held_out_fingerprint is not None:
            checkpoint.setdefault(SAMPLES_KEY, {})[self.name] = list(self._held_out_fingerprint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        stored = checkpoint.get(SAMPLES_KEY, {}).get(self.name)
        self._held_out_fingerprint, self._trained_module = (
            stored and Fingerprint(*stored),
            id(pl_module),
        )

    def _find_rows(self, trainer: Trainer, remembered: bool, quiet: bool = False) -> Found | None:
        """Find the calibration set. If ``remembered``, the last one will do."""
        if self.dataloader is not None:
            return Found(self.dataloader)
        found = self._runtime(trainer).on_each_rank(lambda: find_calibration_rows(trainer))
        found = found or (self._rows if remembered else None)
        if found is not None and found.is_validation and trainer.is_global_zero and not quiet:
            warn(
                f"{type(self).__name__} is calibrating on the validation loader. Samples that "
                f"chose the checkpoint or the settings make the guarantee approximate. {NO_DATA}"
            )
        return found

    def _find_held_out(self, trainer: Trainer) -> bool:
        """Find and check the calibration set for ``test`` or ``predict``; tell if there is one."""
        earlier, self._rows = self._rows, self._find_rows(trainer, remembered=True)
        try:
            self._check_samples(trainer)
        except RedrawnError:
            self._rows, runtime = earlier, self._runtime(trainer)
            # That of a fit in this process is still held out.
            known = earlier and check_calibration_set(runtime, earlier.loader)
            if known is None or any(
                runtime.all_gather(lambda: known != self._held_out_fingerprint)
            ):
                raise
            self._checked = earlier
        return self._rows is not None

    def _check_samples(self, trainer: Trainer) -> None:
        """Check the calibration set, unless this call has done so already."""
        rows, first = self._rows, self._checked is None
        if rows is None or rows is self._checked or not self.check_data:
            return
        runtime, fitting = self._runtime(trainer), trainer.state.fn == "fit"
        with runtime.evaluating():
            now = check_calibration_set(runtime, rows.loader)
        runtime.on_each_rank(lambda: self._check_labels(trainer, rows.loader))
        training = [] if fitting else _training_loaders(getattr(trainer, "datamodule", None))
        if any(runtime.all_gather(lambda: any(share_indices(rows.loader, t) for t in training))):
            raise overlap_error("Some of the calibration samples are also training samples")
        trained = first and (trainer.global_step > 0 or not fitting) and self.dataloader is None
        if trained and was_drawn_anew(runtime, rows, now, self._held_out_fingerprint):
            raise RedrawnError(
                "The split is drawn at random, and this call has drawn it anew since the model was "
                "trained. So calibration samples may well have been training samples, and the "
                "guarantee would not hold. Seed the split within setup as it was in training, as "
                "random_split(..., generator=torch.Generator().manual_seed(0)) does, or pass new "
                "samples as dataloader=. If it is the same split, as a global seed may make it, "
                "pass check_data=False."
            )
        self._checked = rows
        if fitting:
            self._held_out_fingerprint, self._trained_module = now, id(runtime.module)
            SET_UP_HERE.pop(id(getattr(trainer, "datamodule", None)), None)

    def _check_labels(self, trainer: Trainer, loader: Loader) -> None:
        """Refuse a loader whose labels do not mean the model's classes."""
        raise NotImplementedError

    def _compare_with_training(self, trainer: Trainer, batch: Any) -> None:
        """Refuse training samples among the calibration samples, early in the first epoch."""
        if self._compared or self._checked is None:
            return
        if self._overlap is None:
            runtime, training = self._runtime(trainer), loaders_in(trainer.train_dataloader)
            with runtime.evaluating():
                self._overlap = TrainingOverlap(runtime, self._checked.loader, training)
        if self._overlap.add(batch):
            self._overlap, self._compared = None, True

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._overlap is not None:
            overlap, self._overlap, self._compared = self._overlap, None, True
            overlap.raise_if_leaked()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        period = trainer.reload_dataloaders_every_n_epochs
        if period and trainer.current_epoch - self._loaded_at_epoch >= period:
            self._loaded_at_epoch = trainer.current_epoch
            try:
                self._rows = self._find_rows(trainer, remembered=True, quiet=True)
            except Exception as error:  # the user's own, of any kind
                self._refusal = f"The calibration loader could not be reloaded ({error!r})"
            training = loaders_in(trainer.train_dataloader) if self.check_data else []
            if self._rows and any(share_indices(self._rows.loader, other) for other in training):
                self._refusal = (
                    f"Reloaded calibration samples are also training samples. {OPT_OUT_HINT}"
                )


def _training_loaders(datamodule: Any) -> list[Loader]:
    """Give a datamodule's training loaders, if its present stage has prepared them."""
    with suppress(Exception), isolated_generators():
        loaders = loaders_in(datamodule.train_dataloader())
        return [own for own in loaders if getattr(own, "dataset", own) is not None]
    return []


def was_drawn_anew(
    runtime: TrainerRuntime, rows: Found, now: Fingerprint, trained_with: Fingerprint | None
) -> bool:
    """Tell by the calibration set of the training, if it is known, and by a trial of ``setup``."""
    trainer, gather = runtime.trainer, runtime.all_gather
    if trained_with is not None and all(gather(lambda: now == trained_with and now.sizes != "[]")):
        return False
    owner = getattr(trainer, "datamodule", None)
    hook = "val_dataloader" if rows.is_validation else "calibration_dataloader"
    if rows.is_validation and validation_source(trainer).instance is not owner:
        owner = None
    # A module's setup may build layers, so it is never run again.
    twin: Any = (
        _copy_of(owner, trainer) if hasattr(owner, hook) and overrides(owner, "setup") else None
    )
    found = None
    if not any(gather(lambda: twin is None)):
        # Without one of these signs, a setup that skips its work the second time has not run anew.
        afresh = id(owner) in SET_UP_HERE or trained_with is not None
        with suppress(Exception):  # the user's own, of any kind; then the trial shows nothing
            stage = None if afresh else trainer.state.fn
            again = runtime.on_each_rank(lambda: _set_up_again(twin, hook, stage))
            found = is_split_anew(runtime, [rows.loader, *_training_loaders(owner)], again)
    if found is None:
        found = trained_with is not None and now.is_other_split(trained_with)
    return any(gather(lambda: found))


def _set_up_again(datamodule: Any, hook: str, stage: str | None) -> list[Loader]:
    """Run ``setup`` with another seed, and give the calibration loader and any training loaders.

    Without a ``stage`` it is run as for a first ``fit``.
    """
    for value in vars(datamodule).values():
        if isinstance(value, torch.Generator):  # it may have been seeded in __init__
            value.manual_seed(value.initial_seed())
    with isolated_generators(stage_seed(0, "another split")):
        if stage is None:
            _forget_splits(
                datamodule, [hook, "train_dataloader", "val_dataloader", "test_dataloader"]
            )
        datamodule.setup(stage or "fit")
        return [one_loader(getattr(datamodule, hook)(), hook), *_training_loaders(datamodule)]


def _copy_of(datamodule: Any, trainer: Trainer) -> Any:
    """Copy a datamodule, whose ``setup`` may work in place; None if that is costly or fails."""
    own = {name: value for name, value in vars(datamodule).items() if value is not trainer}
    arrays = [item for item in reachable(own) if isinstance(item, Tensor | np.ndarray)]
    with suppress(Exception):  # it may hold an open file, say
        if sum(array.nbytes for array in arrays) < _MOST_COPIED_BYTES:
            shared = (trainer, trainer.lightning_module)
            return copy.deepcopy(datamodule, {id(item): item for item in shared})
    return None


def _forget_splits(datamodule: Any, hooks: list[str]) -> None:
    """Drop the data sets by which a ``setup`` may see that it has run already."""
    loaded = set()
    for hook in hooks:
        with suppress(Exception):
            loaded.add(id(getattr(datamodule, hook)().dataset))
    for name, value in vars(datamodule).items():
        items = value.values() if isinstance(value, dict) else value
        first = next(iter(items), None) if isinstance(value, list | tuple | dict) else value
        if isinstance(first, Subset) or (isinstance(first, Dataset) and id(first) in loaded):
            vars(datamodule)[name] = {} if isinstance(value, dict) else None
