"""Deciding when a callback calibrates the module's present weights, and doing so."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._binding.fitting import fit_to_model, try_first_batches
from .._binding.loader_checks import check_enough_samples, check_loaders
from .._data.runtime import Runtime
from .._errors import BadSamplesError, StaleCalibrationError, inform
from .._model.loading import overrides
from .._model.network import NoForwardError
from .._model.side_effects import plain_attributes
from .._model.weights import share_buffers
from .._running.reader import ReadingNotice
from ..wrappers.files import INPUT_HOOKS
from .data.finding import NO_DATA
from .data.held_out import CalibrationSet, RedrawnError
from .run_state import RunState

_UNLIKE_THE_STEP = (
    "The callback calls the module on the first entries of a batch. If your own step takes other "
    "entries, pass a batch_fn. If it does more than call the module, pass an output_fn."
)


class Fitter:
    """Tries a fit before training, and calibrates after it or before ``test`` and ``predict``."""

    def __init__(self, state: RunState, calibration_set: CalibrationSet) -> None:
        self._state = state
        self._calibration_set = calibration_set
        self._has_tried_batches = False
        self._has_reported_hooks = False
        #: Whether a ``test`` or ``predict`` has yet to make sure that it has a calibration.
        self._is_due = False
        #: A snapshot of the module's numbers, strings and tensors, to see if its own start hooks
        #: change any. It is None if the module has no such hook.
        self._attributes_before_hooks: list[Any] | None = None

    # Before training

    def check_before_training(self) -> None:
        """Drop the old calibration, find the calibration set, and check what needs no batch."""
        state = self._state
        state.calibration.clear()
        self._calibration_set.find_for_fit()
        data = self._calibration_set.data()
        pipeline = state.calibration.pipeline
        check_loaders(pipeline, data.loader, data.head_loader, state.stored.options)
        check_enough_samples(pipeline, data.loader, data.head_loader, state.stored.options)

    def try_batches_once(self) -> None:
        """Try a batch, once the module's own start hooks have made all that its forward needs."""
        if not self._has_tried_batches:
            self._has_tried_batches = True
            with self.first_call():
                self._try_batches()

    def _try_batches(self) -> None:
        state = self._state
        data = self._calibration_set.data()
        notice = ReadingNotice(state.callback_class)
        try_first_batches(
            state.calibration.pipeline, state.network(), state.runtime(), data, notice
        )
        self._calibration_set.check()

    @contextmanager
    def first_call(self) -> Iterator[None]:
        """Surround the first call of the module, which may be unlike that of its own step.

        If the module has no ``forward``, the ``with`` block is abandoned. :meth:`resume_after_step`
        does its work once a step has shown which submodule predicts. To a general error, such as a
        mismatch of shapes, this adds advice on ``batch_fn`` and ``output_fn``.
        """
        try:
            yield
        except NoForwardError:
            self._state.awaits_step = True
        except (RuntimeError, TypeError, ValueError) as error:
            # Any other subclass, such as that for a lack of memory, names its cause already.
            is_general = type(error) in (RuntimeError, TypeError, ValueError, BadSamplesError)
            if self._state.settings.output_fn is not None or not is_general:
                raise
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{error}\n\n{_UNLIKE_THE_STEP}") from error

    def resume_after_step(self) -> None:
        """Do what :meth:`first_call` put off. Raise if the step showed no predicting submodule."""
        if not self._state.awaits_step:
            return
        self._state.awaits_step = False
        if self._state.trainer.testing:
            self._ensure_calibrated()
        else:
            self._try_batches()

    # Calibrating

    def calibrate(self, notice: ReadingNotice | None = None) -> None:
        """Fit the calibration to the module's present weights."""
        state = self._state
        self.raise_if_refused()
        self._calibration_set.check()
        fit_to_model(
            state.calibration,
            state.network(),
            state.runtime(),
            self._calibration_set.data(),
            state.stored.options,
            notice=notice,
            check_weights=state.stored.check_weights,
            check_data=False,  # checked above, only once however many checkpoints follow
        )
        if state.calibration.run_record["input_hooks"] and not self._has_reported_hooks:
            self._has_reported_hooks = True
            if state.trainer.is_global_zero:
                inform(INPUT_HOOKS)

    def raise_if_refused(self) -> None:
        """Raise on all ranks if any of them has noted a reason not to calibrate."""
        for refusal in self._state.runtime().gather(self._state.refusal):
            if refusal:
                self._state.calibration.clear()
                raise ValueError(refusal)

    # Before test and predict

    def begin_test_or_predict(self) -> None:
        """Note that a calibration will be needed. Hooks after ours may yet change the module."""
        module = self._state.module
        stage = "test" if self._state.trainer.testing else "predict"
        self._is_due = True
        if overrides(module, f"on_{stage}_start") or overrides(module, f"on_{stage}_epoch_start"):
            self._attributes_before_hooks = plain_attributes(module)

    def calibrate_if_due(self) -> None:
        """Make sure, once in a ``test`` or ``predict``, that there is a calibration that holds."""
        if not self._is_due:
            return
        self._is_due = False
        before = self._attributes_before_hooks
        hooks_changed_module = before is not None and plain_attributes(self._state.module) != before
        self._ensure_calibrated(hooks_changed_module=hooks_changed_module)

    def recalibrate_if_weights_changed(self) -> bool:
        """Calibrate again if hooks that ran after ours put in other weights, and tell if so."""
        runtime = self._state.runtime()
        with runtime.failing_together():
            is_unusable = self._state.stored.why_unusable(self._state.module) is not None
        if not any(runtime.gather(is_unusable)):
            return False
        self._ensure_calibrated()
        return True

    def _ensure_calibrated(self, *, hooks_changed_module: bool = False) -> None:
        """Calibrate if that is needed, or if hooks have changed the module and there is data."""
        state = self._state
        runtime = state.runtime()
        share_buffers(runtime, state.module)
        reason = self._reason_to_calibrate(runtime)
        is_needed = any(runtime.gather(reason is not None))
        if not is_needed and not any(runtime.gather(hooks_changed_module)):
            return

        try:
            has_data = self._calibration_set.find_held_out()
        except RedrawnError:  # the split has been drawn anew since training
            if is_needed:
                raise
            has_data = False
        if is_needed and not has_data:
            reason = reason or StaleCalibrationError("Another rank has no calibration")
            raise type(reason)(f"{reason}, and there is no data to calibrate on. {NO_DATA}")
        if not has_data:  # only the hooks spoke for a new calibration, so the stored one stays
            return

        self.calibrate(ReadingNotice(state.callback_class))
        state.stored.handoff.send(state.trainer, state.calibration.to_record())
        if state.trainer.is_global_zero:
            inform(
                f"{state.callback_class} has calibrated these weights now, and no checkpoint holds "
                'that. To keep it, call trainer.save_checkpoint("calibrated.ckpt") afterwards.'
            )

    def _reason_to_calibrate(self, runtime: Runtime) -> Exception | None:
        """Say why a new calibration is needed, or give None if the stored one will do.

        The reason is an error, which the caller raises if there is no data to calibrate on.
        """
        state = self._state
        error = state.stored.why_unusable(state.module)
        if error is not None:
            return error
        if (
            state.calibration.run_record.get("fast_dev_run")
            and not runtime.settings()["fast_dev_run"]
        ):
            return StaleCalibrationError("The calibration comes from a fast_dev_run")
        if state.settings.recalibrate:
            return ValueError("recalibrate=True asks for a new calibration")
        return None
