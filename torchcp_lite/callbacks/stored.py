"""A callback's calibration, which outlasts the Trainer's calls, and the wrappers made from it."""

from collections.abc import Iterable, Sequence

from torch import nn

from .._binding.calibration import Calibration
from .._binding.records import Record
from .._errors import StaleCalibrationError
from .._fit.fitting import FitOptions
from .._model.network import OutputFn
from .._model.watch import Look
from .._storage.fitted_module import FittedModule
from ..calibration.base import Calibrator
from ..conformal.drift.monitor import DriftMonitor
from ..wrappers.models import CalibratedModel, ConformalModel
from ..wrappers.wrapper import Wrapper
from .handoff import Handoff


class StoredCalibration:
    """Holds a callback's calibration and the options that it is fitted with."""

    def __init__(
        self, calibration: Calibration, options: FitOptions, check_weights: bool, handoff: Handoff
    ) -> None:
        self.options = options
        self.check_weights = check_weights
        self.handoff = handoff
        #: The class names that the user gave. Each load starts from these, so that names which
        #: came with one checkpoint do not carry over to the next.
        self.given_names: list[str] | None = None
        self._calibration = calibration
        self._wrapper: Wrapper | None = None

    @property
    def calibration(self) -> Calibration:
        """The calibration. Reading it first loads any that a spawned or forked rank has left."""
        record = self.handoff.receive()
        if record is not None:
            self._load(record)
        return self._calibration

    def load(self, record: Record) -> None:
        """Take the calibration that a checkpoint holds."""
        self.handoff.receive()  # discard any record that a rank has left, since it is older
        self._load(record)

    def _load(self, record: Record) -> None:
        self._calibration.pipeline.class_names = self.given_names
        self._calibration.load_record(record, strict=False)

    def name_classes(self, names: Sequence[str] | None) -> None:
        """Check and keep the user's ``class_names``."""
        pipeline = self.calibration.pipeline
        pipeline.name_classes(names)
        self.given_names = pipeline.class_names
        self._wrapper = None

    def stop_sharing_with(self, others: Iterable["StoredCalibration"]) -> None:
        """Go on with a copy, if another callback was given the same calibrator or rule."""
        if any(self._learning_parts() & other._learning_parts() for other in others):
            self._calibration = self.calibration.copy()

    def _learning_parts(self) -> set[FittedModule]:
        pipeline = self.calibration.pipeline
        nested = [m for m in pipeline.modules() if isinstance(m, Calibrator | DriftMonitor)]
        return {part for part in (*nested, *pipeline.parts()) if part._learns}

    def why_unusable(self, model: nn.Module) -> Exception | None:
        """Give an error that says why the calibration cannot serve ``model``; None if it can.

        It hashes the weights anew, so for a sharded model every rank must call it.
        """
        calibration = self.calibration
        if not calibration.is_bound:
            return calibration.unbound_error()
        staleness = calibration.staleness(model, Look.REHASH)
        if staleness is None:
            return None
        return StaleCalibrationError(staleness.cause)

    def wrap(self, model: nn.Module, output_fn: OutputFn | None) -> Wrapper:
        """Give the fitted wrapper around ``model``, which later calibrations leave as it is."""
        calibration = self.calibration
        wrapper = self._last_wrapper_of(model)
        # A predict_step may ask at each batch, so for a known wrapper a quick look will do.
        if wrapper is not None and self._still_holds(wrapper):
            return wrapper
        error = self.why_unusable(model)
        if error is not None:
            raise type(error)(
                f"{error}. Run trainer.fit, trainer.test or trainer.predict on this model "
                "first, or use from_checkpoint."
            )
        if wrapper is not None:  # the thorough check has found it sound after all
            return wrapper

        pipeline = calibration.pipeline
        # The updates of a rule that adapts must reach the callback and its checkpoints.
        shared = [pipeline.rule] if pipeline._adapts else []
        kind = CalibratedModel if pipeline.rule is None else ConformalModel
        copied_calibration = calibration.copy(*shared, model=model)
        self._wrapper = kind._around(model, copied_calibration, output_fn, self.check_weights)
        return self._wrapper

    def _last_wrapper_of(self, model: nn.Module) -> Wrapper | None:
        """Give the last wrapper, if it is around this model and of the present fit."""
        wrapper = self._wrapper
        if wrapper is None or wrapper.model is not model:
            return None
        # Each fit makes a new record, which the wrappers of that fit share.
        if wrapper._calibration.record is not self._calibration.record:
            return None
        return wrapper

    def _still_holds(self, wrapper: Wrapper) -> bool:
        """Tell by cheap checks alone whether the wrapper's model is still the calibrated one."""
        if self._calibration.staleness(wrapper.model, Look.NONE) is not None:
            return False
        look = Look.QUICK
        if self._calibration.pipeline._adapts and not self.check_weights:
            look = Look.NONE
        return wrapper._calibration.staleness(wrapper.model, look) is None
