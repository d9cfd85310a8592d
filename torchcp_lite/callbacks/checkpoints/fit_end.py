"""Calibrating the trained weights and each kept checkpoint, where no failure may stop ``fit``.

Each file is loaded through the module's ``on_load_checkpoint``. One that holds only the trainable
weights is calibrated with the frozen ones, and with the BatchNorm statistics from before training.
Under DDP, rank 0 reads each file and broadcasts it tensor by tensor.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from ..._binding.calibration import Calibration
from ..._binding.records import Record, failure_record, identity_in, settings_difference
from ..._errors import warn
from ..._model.identity import compare_identity
from ..._model.weights import share_buffers
from ..handoff import Handoff
from ..trainer_runtime import TrainerRuntime
from .file import CheckpointFile
from .save_log import SaveLog
from .swapping import WeightSwap

_TRAINED = "the trained weights"


def _in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(". :")


class FitEnd:
    """Every rank runs it. Whatever can fail does so on all ranks at once, so that none waits."""

    def __init__(
        self,
        runtime: TrainerRuntime,
        calibration: Calibration,
        key: str,
        saves: SaveLog,
        calibrate: Callable[[], None],
    ) -> None:
        """``calibrate`` fits ``calibration`` to the module as it is."""
        self._runtime, self._module, self._key, self._saves = runtime, runtime.module, key, saves
        self._calibration, self._calibrate = calibration, calibrate
        #: By cause, what is left without a calibration that can be used.
        self._problems: dict[str, list[str]] = {}
        self._records: dict[str, Record] = {}  # by identity: one pass for each set of weights

    def run(self, handoff: Handoff) -> None:
        """Calibrate the trained weights, then each checkpoint, and then go back to the former."""
        runtime = self._runtime
        with self._collecting_errors("the checkpoints"), ExitStack() as stack:
            try:
                runtime.on_each_rank(lambda: stack.enter_context(runtime.evaluating()))
                share_buffers(runtime, self._module)
                live = self._record_for(_TRAINED)
            except Exception as error:
                live = self._failed(_TRAINED, error)
            stack.callback(self._calibration.from_record, live)
            with self._collecting_errors("the launching process"):
                runtime.on_each_rank(lambda: handoff.send(runtime.trainer, live))
            if kept := runtime.on_rank_zero(self._saves.kept):
                swap = WeightSwap(runtime, self._module, self._saves.baseline)
                stack.callback(self._restore, swap)
                for path, step in kept.items():
                    with self._collecting_errors(path):
                        self._calibrate_checkpoint(swap, path, step)
        if runtime.rank == 0:
            self._name_the_rest()

    def _restore(self, swap: WeightSwap) -> None:
        with self._collecting_errors("the module, which may now hold some of a checkpoint's state"):
            swap.restore()

    def _failed(self, name: str, error: Exception) -> Record:
        self._note(name, _in_words(error))
        return failure_record(self._calibration.pipeline, _in_words(error))

    def _record_for(
        self, name: str, stored: Record | None = None, step: int | None = None
    ) -> Record:
        """Give the record of the module's present weights. ``stored`` serves if it is theirs.

        ``step`` tells apart equal weights with which a hook has loaded other things.
        """
        pipeline = self._calibration.pipeline
        known = identity_in(stored or {})
        look = functools.partial(compare_identity, self._module, known)
        identity, difference = self._runtime.on_ranks_with_weights(look)
        if stored and known and not (difference or settings_difference(stored, pipeline)):
            return stored
        if (key := f"{identity} {step}") not in self._records:
            try:
                self._calibrate()
                self._records[key] = self._calibration.to_record()
            except Exception as error:
                self._records[key] = failure_record(pipeline, _in_words(error))
        record = self._records[key]
        if "failure" in record:
            self._note(name, record["failure"])
        return record

    def _calibrate_checkpoint(self, swap: WeightSwap, path: str, step: int | None) -> None:
        runtime, opened = self._runtime, []

        def read() -> tuple[int | None, Record]:
            opened.append(CheckpointFile(runtime, path))
            return opened[0].contents.get("global_step", step), opened[0].record(self._key)

        found, stored = runtime.on_ranks_with_weights(read)
        if step not in (None, found):
            self._note(path, "another writer has replaced it since this run saved it")
            return
        try:
            lacking = swap.load(lambda: opened[0].with_weights())
            record = self._record_for(path, stored, found if swap.has_hook else None)
        except Exception as error:
            lacking, record = [], self._failed(path, error)
        if lacking:
            self._note(
                path, f"it lacks trained weights such as {lacking[0]}, so no new model can match"
            )
        # Never overwrite a valid calibration, from before a resume, with a failure record.
        if record is not stored and not ("failure" in record and "state" in stored):
            runtime.on_rank_zero(lambda: opened[0].add(self._key, record))
            self._saves.rewritten.append(path)

    def _name_the_rest(self) -> None:
        with self._collecting_errors("the files from before the resume"):
            for path in self._saves.not_found():
                self._note(path, "the Trainer's CheckpointIO wrote nothing under that path")
            for path in self._saves.doubtful():
                with self._collecting_errors(path):
                    if "state" not in CheckpointFile(self._runtime, path).record(self._key):
                        self._note(path, "this run is not known to own it, so it was left alone")

    def _note(self, name: str, cause: str) -> None:
        self._problems.setdefault(cause, []).append(name)

    @contextmanager
    def _collecting_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._note(name, _in_words(error))

    def report(self, callback: str) -> None:
        """Give one warning for all that is left without a calibration."""
        if self._problems and self._runtime.rank == 0:
            lines = [f"- {', '.join(names)}: {cause}" for cause, names in self._problems.items()]
            warn(
                f"Training has finished, but {callback} left these without a calibration:\n"
                + "\n".join(lines)
                + "\nOnce the cause is mended, trainer.test(model, ckpt_path=path) calibrates "
                "one, and trainer.save_checkpoint(new_path) keeps that."
            )
