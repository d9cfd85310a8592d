"""Knowing which checkpoints belong to a run, also across a resume.

Each checkpoint lists the files that its run had written, under ``"torchcp_lite/saved"``. A resumed
run calibrates those too if they lie in its ``ModelCheckpoint``'s folder, and touches no others.

Here a *run* is a whole training with all its resumes, a *step* is the Trainer's ``global_step``,
and a *saver* is one of the Trainer's ``ModelCheckpoint`` callbacks.
"""

import os
import weakref
from contextlib import suppress
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer

from ..._storage.files import is_local, locate
from ..._storage.older_formats import upgraded_save_log
from ..._torch.modules import restore_attribute
from ..trainer_runtime import TrainerRuntime
from .swapping import Baseline

#: Under this key a checkpoint lists the files that its run had written by then.
LOG_KEY = "torchcp_lite/saved"
#: For each Trainer whose fit was interrupted, a dict that has this list as a checkpoint would.
#: Another ``fit`` of that Trainer goes on with the same run.
_UNFINISHED: "weakref.WeakKeyDictionary[Trainer, dict[str, Any]]" = weakref.WeakKeyDictionary()


class SaveLog:
    """Stands in for ``trainer.save_checkpoint`` during a fit, and notes what is saved.

    ``ModelCheckpoint``'s own lists miss files, and after a resume they may name another run's.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._save = trainer.save_checkpoint
        #: Any ``save_checkpoint`` that was set on the Trainer object itself, to be put back.
        self._shadowed = vars(trainer).get("save_checkpoint")
        #: The global step at which each path was last written in this call, oldest first.
        self._steps: dict[str, int] = {}
        #: The same from before a resume; None if the resumed checkpoint has no such list.
        self._earlier_steps: dict[str, int] | None = None
        #: The checkpoints that were in the savers' folders when the run first began.
        self._files_of_others: list[str] = []
        #: The module before training. :meth:`begin` sets it.
        self.baseline: Baseline
        #: The files to which a callback has added its calibration.
        self.rewritten: list[str] = []

    @classmethod
    def attach(cls, trainer: Trainer) -> "SaveLog":
        """Give the Trainer's log, which all callbacks share, and put one in place if need be."""
        log = vars(trainer).get("save_checkpoint")
        if not isinstance(log, SaveLog):
            log = cls(trainer)
            log.resume_from(_UNFINISHED.get(trainer, {}))
            vars(trainer)["save_checkpoint"] = log
        return log

    def begin(self) -> None:
        """Before training, note the module's state and the files that are not this run's."""
        trainer = self._trainer
        self.baseline = Baseline(TrainerRuntime(trainer), trainer.lightning_module)
        is_resumed = trainer.ckpt_path is not None or self._earlier_steps is not None
        if is_resumed or not trainer.is_global_zero:
            return
        folders = [getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks]
        with suppress(OSError):  # a store may allow writing and not listing
            self._files_of_others = [path for f in folders for path in _checkpoints_in(f)]

    def __call__(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        # Only the folder's links are resolved, since a save replaces a link and not its target.
        folder, name = os.path.split(os.fspath(filepath))
        path = os.path.join(canonical(folder or "."), name)
        # It is noted before the save, so that the file lists itself.
        self._steps.pop(path, None)
        self._steps[path] = self._trainer.global_step
        self._save(filepath, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgraded_save_log(state))

    def finish(self) -> None:
        """Detach the log once training has come to its end, so that no later fit continues it."""
        self.detach()
        _UNFINISHED.pop(self._trainer, None)

    def detach(self) -> None:
        """Give the Trainer its own method back, and remember the files in case it goes on."""
        if vars(self._trainer).get("save_checkpoint") is self:
            if self._steps:
                self.save_into(_UNFINISHED.setdefault(self._trainer, {}))
            restore_attribute(self._trainer, "save_checkpoint", self._shadowed)

    def save_into(self, checkpoint: dict[str, Any]) -> None:
        """List the run's files in a checkpoint, for a run that resumes from it."""
        steps = dict(self._earlier_steps or {})
        for path, step in self._steps.items():
            if self._is_in_own_folder(path):
                steps[path] = step
        checkpoint[LOG_KEY] = {"steps": steps, "strangers": self._files_of_others}

    def resume_from(self, checkpoint: dict[str, Any]) -> None:
        """Take what :meth:`save_into` left."""
        if LOG_KEY in checkpoint:
            self._earlier_steps = checkpoint[LOG_KEY]["steps"]
            self._files_of_others = checkpoint[LOG_KEY]["strangers"]

    def kept_files(self) -> dict[str, int | None]:
        """Give the run's remaining files, oldest first, with the step of each if known."""
        earlier: dict[str, int | None] = {**(self._earlier_steps or {})}
        if self._trainer.ckpt_path is not None:
            # The savers' files may have been written again since, so their steps are unknown.
            earlier |= dict.fromkeys(self._files_of_savers())
        steps = {
            path: step
            for path, step in earlier.items()
            if self._is_in_own_folder(path) and path not in self._steps
        }
        for path, step in self._steps.items():
            resolved = canonical(path)
            steps.pop(resolved, None)  # so that it moves to the end
            is_a_link = resolved != path
            steps[resolved] = None if is_a_link else step
        return {path: step for path, step in steps.items() if _exists(path)}

    def missing_files(self) -> list[str]:
        """List the paths that this call saved and a saver still tracks, but that do not exist."""
        expected = set(self._files_of_savers()) & set(self._steps)
        return [path for path in expected if not _exists(path)]

    def doubtful_files(self) -> list[str]:
        """List the older files that may be this run's, but not so surely as to be rewritten."""
        paths = set(filter(_exists, [*self._files_of_savers(), *(self._earlier_steps or ())]))
        if self._trainer.ckpt_path:
            resumed = canonical(self._trainer.ckpt_path)
            for saver in self._trainer.checkpoint_callbacks:
                if is_within(resumed, saver):
                    paths |= self._files_beside(resumed, saver)
        return sorted(paths - set(self.kept_files()))

    def _files_beside(self, resumed: str, saver: Any) -> set[str]:
        """Give the checkpoints in the resumed one's folder, except those from before the run.

        If the resumed checkpoint has no list of files, and the saver does not keep every
        checkpoint, only the resumed one is given.
        """
        keeps_all = getattr(saver, "save_top_k", 1) == -1
        if self._earlier_steps is None and not keeps_all:
            return set(filter(_exists, [resumed]))
        return set(_checkpoints_in(os.path.dirname(resumed))) - set(self._files_of_others)

    def _is_in_own_folder(self, path: str) -> bool:
        return any(is_within(path, saver) for saver in self._trainer.checkpoint_callbacks)

    def _files_of_savers(self) -> list[str]:
        """List the files that the Trainer's ``ModelCheckpoint`` callbacks keep track of."""
        paths: list[str] = []
        for saver in self._trainer.checkpoint_callbacks:
            paths += getattr(saver, "best_k_models", ())
            paths += [getattr(saver, name, "") for name in ("best_model_path", "last_model_path")]
        return [canonical(path) for path in paths if path]


class WeightsOnlySave:
    """Stands in for ``strategy.save_checkpoint``, to add the calibrations to a checkpoint.

    A checkpoint that is saved with ``weights_only=True`` would otherwise hold no callback's state.
    """

    def __init__(self, strategy: Any, callbacks: list[Any]) -> None:
        self._strategy = strategy
        self._callbacks = callbacks

    @classmethod
    def attach(cls, strategy: Any, callbacks: list[Any]) -> None:
        """Put one in place for these callbacks, unless the strategy has a stand-in already."""
        vars(strategy).setdefault("save_checkpoint", cls(strategy, callbacks))

    def __call__(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "callbacks" not in checkpoint:
            for callback in self._callbacks:
                record = callback.state_dict()
                if record:
                    checkpoint.setdefault("callbacks", {})[callback.state_key] = record
        type(self._strategy).save_checkpoint(self._strategy, checkpoint, *args, **kwargs)


def canonical(path: Any) -> str:
    """Give one spelling for each local file, with links resolved. A URL stays as it is."""
    if not is_local(path):
        return str(os.fspath(path))
    _, name = locate(path)
    return os.path.realpath(name)


def is_within(path: str, saver: Any) -> bool:
    """Tell whether a :func:`canonical` path lies in the folder of a ``ModelCheckpoint``."""
    folder = getattr(saver, "dirpath", None)
    return folder is not None and path.startswith(os.path.join(canonical(folder), ""))


def _exists(path: str) -> bool:
    return bool(get_filesystem(path).exists(path))


def _checkpoints_in(folder: Any) -> list[str]:
    if folder is None:
        return []
    folder = canonical(folder)
    if not _exists(folder):
        return []
    names = map(os.path.basename, get_filesystem(folder).ls(folder, detail=False))
    paths = [canonical(f"{folder}/{name}") for name in names if name.endswith(".ckpt")]
    return list(filter(_exists, paths))
