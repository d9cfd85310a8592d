"""Knowing which checkpoints belong to a run, also across a resume.

Each checkpoint lists the files that its run had written, under ``"torchcp_lite/saved"``. A resumed
run calibrates those too if they lie in its ``ModelCheckpoint``'s folder, and touches no others.
"""

import os
import weakref
from contextlib import suppress
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer

from ..._storage.files import is_local, locate
from ..._torch.modules import restore
from ..trainer_runtime import TrainerRuntime
from .swapping import Baseline

#: Under this key a checkpoint lists the files that its run had written by then.
LOG_KEY = "torchcp_lite/saved"
#: The same for each Trainer whose fit was interrupted, since another call goes on with its run.
_UNFINISHED: "weakref.WeakKeyDictionary[Trainer, dict[str, Any]]" = weakref.WeakKeyDictionary()


def canonical(path: Any) -> str:
    """One spelling for each local file, with links resolved."""
    path = os.fspath(path)
    return os.path.realpath(locate(path)[1]) if is_local(path) else str(path)


def _exists(path: str) -> bool:
    return bool(get_filesystem(path).exists(path))


def _checkpoints_in(folder: Any) -> list[str]:
    if folder is None or not _exists(folder := canonical(folder)):
        return []
    names = map(os.path.basename, get_filesystem(folder).ls(folder, detail=False))
    paths = [canonical(f"{folder}/{name}") for name in names if name.endswith(".ckpt")]
    return list(filter(_exists, paths))


def is_within(path: str, saver: Any) -> bool:
    """Whether a :func:`canonical` path lies in a ``ModelCheckpoint``'s folder."""
    folder = getattr(saver, "dirpath", None)
    return folder is not None and path.startswith(os.path.join(canonical(folder), ""))


def _tracked(saver: Any) -> list[str]:
    single = [getattr(saver, name, "") for name in ("best_model_path", "last_model_path")]
    return [canonical(path) for path in (*getattr(saver, "best_k_models", ()), *single) if path]


class SaveLog:
    """Stands in for ``trainer.save_checkpoint`` during a fit, and notes what is saved.

    ``ModelCheckpoint``'s own lists miss files, and after a resume they may name another run's.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._save = trainer, trainer.save_checkpoint
        self._shadowed = vars(trainer).get("save_checkpoint")
        #: The global step at which each path was last written, in this call and before a resume.
        self.steps: dict[str, int] = {}
        self.earlier: dict[str, int] | None = None
        #: The checkpoints that were in its folders when the run first began.
        self.strangers: list[str] = []
        self.baseline: Baseline
        #: The files to which a callback has added its calibration.
        self.rewritten: list[str] = []

    @classmethod
    def attach(cls, trainer: Trainer) -> "SaveLog":
        """The trainer's log, which all callbacks share."""
        if not isinstance(vars(trainer).get("save_checkpoint"), cls):
            vars(trainer)["save_checkpoint"] = new = cls(trainer)
            new.resume_from(_UNFINISHED.get(trainer, {}))
        log: SaveLog = vars(trainer)["save_checkpoint"]
        return log

    def finish(self) -> None:
        """Training has come to its end."""
        self.detach()
        _UNFINISHED.pop(self._trainer, None)

    def detach(self) -> None:
        """Give the trainer its own method back."""
        if vars(self._trainer).get("save_checkpoint") is self:
            if self.steps:
                self.save_into(_UNFINISHED.setdefault(self._trainer, {}))
            restore(self._trainer, "save_checkpoint", self._shadowed)

    def __call__(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        # Noted first, so that it lists itself. The save replaces a link, and not what it points to.
        folder, name = os.path.split(os.fspath(filepath))
        path = os.path.join(canonical(folder or "."), name)
        self.steps.pop(path, None)
        self.steps[path] = self._trainer.global_step
        self._save(filepath, *args, **kwargs)

    def begin(self) -> None:
        """Before training, note what is not the run's doing."""
        self.baseline = Baseline(TrainerRuntime(self._trainer), self._trainer.lightning_module)
        if (
            self._trainer.ckpt_path is None
            and self.earlier is None
            and self._trainer.is_global_zero
        ):
            folders = [getattr(s, "dirpath", None) for s in self._trainer.checkpoint_callbacks]
            with suppress(OSError):  # a store may allow writing and not listing
                self.strangers = [path for folder in folders for path in _checkpoints_in(folder)]

    def save_into(self, checkpoint: dict[str, Any]) -> None:
        """For a run that resumes from ``checkpoint``."""
        own = {path: step for path, step in self.steps.items() if self._is_in_own_folder(path)}
        steps = {**(self.earlier or {}), **own}
        checkpoint[LOG_KEY] = {"steps": steps, "strangers": self.strangers}

    def resume_from(self, checkpoint: dict[str, Any]) -> None:
        """Take what :meth:`save_into` left."""
        if LOG_KEY in checkpoint:
            log = checkpoint[LOG_KEY]
            self.earlier, self.strangers = log["steps"], log["strangers"]

    def _is_in_own_folder(self, path: str) -> bool:
        return any(is_within(path, saver) for saver in self._trainer.checkpoint_callbacks)

    def _tracked(self) -> list[str]:
        return [path for saver in self._trainer.checkpoint_callbacks for path in _tracked(saver)]

    def kept(self) -> dict[str, int | None]:
        """The run's files that are still there, oldest first, with the step of each if known."""
        before: dict[str, int | None] = {**(self.earlier or {})}
        if self._trainer.ckpt_path is not None:  # these may have been written again since
            before |= dict.fromkeys(self._tracked())
        own = {path: step for path, step in before.items() if self._is_in_own_folder(path)}
        own = {path: step for path, step in own.items() if path not in self.steps}
        for path, step in self.steps.items():
            own.pop(canonical(path), None)
            own[canonical(path)] = step if path == canonical(path) else None
        return {path: step for path, step in own.items() if _exists(path)}

    def not_found(self) -> list[str]:
        """Paths that were saved and not removed, under which there is nothing."""
        return [path for path in set(self._tracked()) & set(self.steps) if not _exists(path)]

    def doubtful(self) -> list[str]:
        """Files from before this call that may be the run's, but not so surely as to rewrite."""
        found = set(filter(_exists, [*self._tracked(), *(self.earlier or ())]))
        resumed = canonical(self._trainer.ckpt_path) if self._trainer.ckpt_path else ""
        for saver in self._trainer.checkpoint_callbacks:
            if is_within(resumed, saver):
                found |= self._neighbours(saver, resumed)
        return sorted(found - set(self.kept()))

    def _neighbours(self, saver: Any, resumed: str) -> set[str]:
        """The checkpoints beside the resumed one, but for those that were there before the run."""
        if self.earlier is None and getattr(saver, "save_top_k", 1) != -1:
            return set(filter(_exists, [resumed]))
        return set(_checkpoints_in(os.path.dirname(resumed))) - set(self.strangers)


class WeightsOnlySave:
    """Stands in for ``strategy.save_checkpoint``, since ``weights_only`` leaves callbacks out."""

    def __init__(self, strategy: Any, callbacks: list[Any]) -> None:
        self._strategy, self._callbacks = strategy, callbacks

    def __call__(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "callbacks" not in checkpoint:
            states = {callback.state_key: callback.state_dict() for callback in self._callbacks}
            if states := {key: state for key, state in states.items() if state}:
                checkpoint["callbacks"] = states
        type(self._strategy).save_checkpoint(self._strategy, checkpoint, *args, **kwargs)
