"""Calibrating the trained weights and each kept checkpoint, where no failure may stop ``fit``.

Each file is loaded through the module's ``on_load_checkpoint``. One that holds only the trainable
weights is calibrated with the frozen ones, and with the BatchNorm statistics from before training.
Under DDP, rank 0 reads each file and broadcasts it tensor by tensor.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..._binding.records import Record, failure_record, identity_in, settings_difference
from ..._errors import warn
from ..._model.identity import compare_identity
from ..._model.weights import share_buffers
from ..fitter import Fitter
from ..run_state import RunState
from .file import CheckpointFile
from .save_log import SaveLog
from .swapping import WeightSwap

_TRAINED = "the trained weights"


class FitEnd:
    """The work at the end of a fit. Every rank runs it, and a failure on one is shared by all."""

    def __init__(self, state: RunState, fitter: Fitter, saves: SaveLog) -> None:
        self._state = state
        self._fitter = fitter
        self._saves = saves
        self._runtime = state.runtime()
        self._calibration = state.calibration
        self._key = state.settings.state_key
        #: For each cause, the names (mostly paths) of what it left without a usable calibration.
        self._problems: dict[str, list[str]] = {}
        #: The record for each set of weights so far, so that equal weights are calibrated once.
        self._records: dict[str, Record] = {}

    def calibrate_all(self) -> None:
        """Calibrate the trained weights, then each checkpoint, and put the trained ones back."""
        runtime = self._runtime
        with self._noting_errors("the checkpoints"), ExitStack() as on_exit:
            try:
                with runtime.failing_together():
                    on_exit.enter_context(runtime.evaluating())
                share_buffers(runtime, self._state.module)
                trained = self._record_of_module(_TRAINED)
            except Exception as error:
                trained = self._failure(_TRAINED, error)
            on_exit.callback(self._calibration.load_record, trained)
            with self._noting_errors("the launching process"), runtime.failing_together():
                self._state.stored.handoff.send(runtime.trainer, trained)

            steps_by_path = runtime.on_rank_zero(self._saves.kept_files)
            if steps_by_path:
                swap = WeightSwap(runtime, self._state.module, self._saves.baseline)
                on_exit.callback(self._restore, swap)
                for path, step in steps_by_path.items():
                    with self._noting_errors(path):
                        self._calibrate_checkpoint(swap, path, step)
        if runtime.rank == 0:
            self._report_skipped_checkpoints()

    def warn_of_problems(self) -> None:
        """Give one warning for all that is left without a calibration."""
        if not self._problems or self._runtime.rank != 0:
            return
        callback = f"{self._state.callback_class} {self._state.settings.name!r}"
        lines = [f"- {', '.join(names)}: {cause}" for cause, names in self._problems.items()]
        warn(
            f"Training has finished, but {callback} left these without a calibration:\n"
            + "\n".join(lines)
            + "\nOnce the cause is mended, trainer.test(model, ckpt_path=path) calibrates "
            "one, and trainer.save_checkpoint(new_path) keeps that."
        )

    def _calibrate_checkpoint(self, swap: WeightSwap, path: str, saved_step: int | None) -> None:
        """Add a calibration to one file, which this run saved at ``saved_step``, if known."""
        runtime = self._runtime
        file = None
        step = saved_step
        stored: Record = {}  # the record that the file holds already, if any
        with runtime.failing_together():
            if runtime.holds_weights:
                file = CheckpointFile(runtime, path)
                step = file.contents.get("global_step", saved_step)
                stored = file.record(self._key)
        step, stored = runtime.broadcast((step, stored))
        if saved_step is not None and step != saved_step:
            self._note(path, "another writer has replaced it since this run saved it")
            return

        try:
            lacking = swap.load(file)
            # An on_load_checkpoint may make different models of equal weights. With such a hook,
            # only files of the same global step share a calibration.
            record = self._record_of_module(path, stored, step if swap.has_hook else None)
        except Exception as error:
            lacking = []
            record = self._failure(path, error)
        if lacking:
            self._note(
                path, f"it lacks trained weights such as {lacking[0]}, so no new model can match"
            )

        # A calibration from before a resume is never overwritten with a failure. Only the record of
        # a successful fit has a "state".
        would_lose_a_fit = "failure" in record and "state" in stored
        if record is stored or would_lose_a_fit:
            return
        with runtime.failing_together():
            if runtime.rank == 0 and file is not None:
                file.add(self._key, record)
        self._saves.rewritten.append(path)

    def _record_of_module(
        self, name: str, stored: Record | None = None, step: int | None = None
    ) -> Record:
        """Give the record for the module's present weights, which messages call ``name``.

        A checkpoint's ``stored`` record is given back if it is for these weights and settings.
        Otherwise the module is calibrated, once for each pair of weights and ``step``.
        """
        pipeline = self._calibration.pipeline
        stored_identity = identity_in(stored or {})
        identity, difference = self._runtime.on_ranks_with_weights(
            functools.partial(compare_identity, self._state.module, stored_identity)
        )
        is_for_these_weights = bool(stored_identity) and difference is None
        if stored and is_for_these_weights and not settings_difference(stored, pipeline):
            return stored

        key = f"{identity} {step}"
        if key not in self._records:
            try:
                self._fitter.calibrate()
                self._records[key] = self._calibration.to_record()
            except Exception as error:
                self._records[key] = failure_record(pipeline, _in_words(error))
        record = self._records[key]
        if "failure" in record:
            self._note(name, record["failure"])
        return record

    def _restore(self, swap: WeightSwap) -> None:
        with self._noting_errors("the module, which may now hold some of a checkpoint's state"):
            swap.restore()

    def _report_skipped_checkpoints(self) -> None:
        with self._noting_errors("the files from before the resume"):
            for path in self._saves.missing_files():
                self._note(path, "the Trainer's CheckpointIO wrote nothing under that path")
            for path in self._saves.doubtful_files():
                with self._noting_errors(path):
                    if "state" not in CheckpointFile(self._runtime, path).record(self._key):
                        self._note(path, "this run is not known to own it, so it was left alone")

    def _failure(self, name: str, error: Exception) -> Record:
        """Note the error for the final warning, and give the record that stands for it."""
        self._note(name, _in_words(error))
        return failure_record(self._calibration.pipeline, _in_words(error))

    def _note(self, name: str, cause: str) -> None:
        self._problems.setdefault(cause, []).append(name)

    @contextmanager
    def _noting_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._note(name, _in_words(error))


def _in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(". :")
