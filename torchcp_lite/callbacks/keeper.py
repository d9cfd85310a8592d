"""A callback's calibration: keeping, saving and loading it, and handing out wrappers."""

from typing import Any

from torch import nn

from .._core import released
from .._core.errors import NotFittedError, StaleCalibrationError
from .._engine.binding import Binding
from .._engine.fingerprint import Identity
from .._engine.inner import inner_in
from .._engine.network import OutputFn
from .._engine.pipeline import Pipeline
from .._engine.records import (
    Record,
    check_record,
    failure_in,
    identity_in,
    load_record,
    make_record,
    settings_difference,
)
from ..wrappers import CalibratedModel, ConformalModel
from ..wrappers.wrapper import Wrapper
from .processes import Handoff


class Keeper:
    """Holds the pipeline, and hands it out only for the model that it is bound to."""

    binding: Binding | None = None
    _wrapper: Wrapper | None = None
    _check_weights = True
    _failure: Record | None = None
    _inner: Record = {}  # noqa: RUF012
    _given_names: list[str] | None = None

    def __init__(self, pipeline: Pipeline, output_fn: OutputFn | None, check_weights: bool) -> None:
        self._pipeline, self._output_fn, self._check_weights = pipeline, output_fn, check_weights
        self._refusal: str | None = None  # why the last record could not be taken
        #: The Trainer's ``precision`` and ``fast_dev_run`` when the calibration was made.
        self.run: dict[str, Any] = {}
        self.handoff = Handoff()

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up()
        state = {k: v for k, v in vars(self).items() if k not in ("binding", "_wrapper")}
        return {**state, "identity": self.binding and self.binding.saved()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if "identity" in state else released.upgraded_keeper(state))
        if identity := vars(self).pop("identity"):
            self.bind(identity, self.run)

    def _catch_up(self) -> None:
        record = self.handoff.receive()
        if record is not None:
            self.load(record)

    @property
    def pipeline(self) -> Pipeline:
        """The parts, with whatever another process has fitted."""
        self._catch_up()
        return self._pipeline

    def name_classes(self, names: Any) -> None:
        """Take ``class_names``."""
        self.pipeline.name_classes(names)
        self._given_names, self._wrapper = self._pipeline.class_names, None

    def unshare(self) -> None:
        """Work on copies of the parts from now on."""
        identity, self._pipeline = (
            self.binding and self.binding.saved(),
            self.pipeline.copy(),
        )
        if identity:
            self.bind(identity, self.run)

    def clear(self) -> None:
        """There is no calibration now."""
        self._catch_up()
        self.binding = self._refusal = self._wrapper = self._failure = None

    def bind(self, identity: Identity, run: dict[str, Any], inner: Record | None = None) -> None:
        """The pipeline has just been fitted to the model with this identity."""
        self._inner = self._inner if inner is None else inner
        self.binding, self.run = Binding(self._pipeline, identity), run
        self._refusal = self._wrapper = self._failure = None

    def record(self) -> Record:
        """What to save; empty without a calibration."""
        pipeline = self.pipeline
        if self.binding is None or self.binding.parts_problem():
            return self._failure or {}
        inner = {"inner": self._inner} if self._inner else {}
        return {**make_record(pipeline, self.binding.saved()), "run": self.run, **inner}

    def load(self, record: Record) -> None:
        """Take a saved calibration, unless it was made with other settings."""
        check_record(record)
        self.clear()
        if failure_in(record):
            self._failure = record
            self._pipeline.forget()  # or the callback's rule would answer for other weights
            return
        self._pipeline.class_names = self._given_names  # not those of an earlier record
        if difference := settings_difference(record, self._pipeline):
            self._refusal = f"The saved calibration has other settings ({difference})"
            return
        load_record(self._pipeline, record)
        self.bind(identity_in(record), record["run"], inner_in(record))

    def problem(self, model: nn.Module, *, thorough: bool) -> Exception | None:
        """Why the calibration cannot serve this model, if it cannot."""
        self._catch_up()
        if self._refusal is not None:
            return StaleCalibrationError(self._refusal)
        if self.binding is None:
            failure = failure_in(self._failure or {})
            return failure or NotFittedError("The callback has no calibration yet")
        if problem := self.binding.parts_problem():
            return StaleCalibrationError(problem)
        if difference := self.binding.watch.difference(model, thorough=thorough):
            return StaleCalibrationError(f"The calibration was made with other {difference}")
        return None

    def wrap(self, model: nn.Module) -> Wrapper:
        """The fitted wrapper around ``model``, which later calibrations leave as it is."""
        self._catch_up()
        known, pipeline = self._wrapper, self._pipeline
        known = known if known is not None and known.model is model else None
        problem = None if known and pipeline.adapts else self.problem(model, thorough=not known)
        if problem is not None:
            raise type(problem)(
                f"{problem}. Run trainer.fit, trainer.test or trainer.predict on this model "
                "first, or use from_checkpoint."
            )
        if known is not None:
            return known
        assert self.binding is not None
        # Updates of a rule that adapts must reach the callback, and its checkpoints.
        own = pipeline.copy(pipeline.rule if pipeline.adapts else None)
        kind = CalibratedModel if pipeline.rule is None else ConformalModel
        self._wrapper = kind.__new__(kind)
        Wrapper.__init__(self._wrapper, model, own, self._output_fn, self._check_weights)
        self._wrapper.inner = self._inner.get("name")
        self._wrapper._bind(self.binding.watch.identity)
        return self._wrapper
