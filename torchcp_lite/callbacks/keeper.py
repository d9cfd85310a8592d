"""A callback's calibration, and the weights that it belongs to."""

import copy

from torch import nn

from .._core.errors import NotFittedError, StaleCalibrationError
from .._core.networks import fingerprint
from .._core.state import check_format
from ..wrappers import CalibratedModel, ConformalModel
from ..wrappers.base import Wrapper
from ..wrappers.network import OutputFn
from ..wrappers.pipeline import Pipeline
from ..wrappers.records import Record, make_record, settings_difference
from .processes import Handoff


class Keeper:
    """Holds the pipeline, and hands it out only for the weights that it was fitted to."""

    def __init__(self, pipeline: Pipeline, output_fn: OutputFn | None) -> None:
        self._pipeline, self._output_fn = pipeline, output_fn
        self._weights: str | None = None  # the fingerprint, while there is a calibration
        self._refusal: str | None = None  # why the last record could not be taken
        self._wrapper: Wrapper | None = None
        self.trial_run = False  # made by fast_dev_run, from a few rows
        self.handoff = Handoff()

    def __getstate__(self) -> dict[str, object]:
        self._catch_up()
        return {**vars(self), "_wrapper": None}

    def _catch_up(self) -> None:
        record = self.handoff.receive()
        if record is not None:
            self.load(record)

    @property
    def pipeline(self) -> Pipeline:
        """The parts, with whatever another process has fitted."""
        self._catch_up()
        return self._pipeline

    def unshare(self) -> None:
        """Work on copies of the parts from now on."""
        self._pipeline, self._wrapper = copy.deepcopy(self._pipeline), None

    def clear(self) -> None:
        """There is no calibration now."""
        self._catch_up()
        self._weights = self._refusal = self._wrapper = None

    def mark(self, weights: str, trial_run: bool = False) -> None:
        """The pipeline has just been fitted to these weights."""
        self._weights, self._refusal, self._wrapper, self.trial_run = weights, None, None, trial_run

    def record(self) -> Record:
        """What to save; empty without a calibration."""
        pipeline = self.pipeline
        if self._weights is None or not pipeline.intact:
            return {}
        return {**make_record(pipeline, self._weights), "trial_run": self.trial_run}

    def load(self, record: Record) -> None:
        """Take a saved calibration, unless it was made with other settings."""
        check_format(record["format"])
        self.clear()
        difference = settings_difference(record, self._pipeline)
        if difference:
            self._refusal = f"The saved calibration has other settings ({difference})"
            return
        with self._pipeline.transaction():
            self._pipeline.load_state_dict(record["state"])
        self.mark(record["weights"], record.get("trial_run", False))

    def problem(self, weights: str) -> Exception | None:
        """Why the calibration cannot serve a model with this fingerprint, if it cannot."""
        if not self.pipeline.intact and self._weights is not None:
            return StaleCalibrationError("The callback's parts were fitted again elsewhere")
        if self._refusal is not None:
            return StaleCalibrationError(self._refusal)
        if self._weights is None:
            return NotFittedError("The callback has no calibration yet")
        if self._weights != weights:
            return StaleCalibrationError("The calibration was made with other weights")
        return None

    def wrap(self, model: nn.Module) -> Wrapper:
        """The fitted wrapper around ``model``, which checks its own weights from then on."""
        pipeline, known = self.pipeline, self._wrapper
        if known is not None and known.model is model and pipeline.intact and not known.stale:
            return known
        weights = fingerprint(model)
        problem = self.problem(weights)
        if problem is not None:
            raise type(problem)(
                f"{problem}. Run trainer.fit, trainer.test or trainer.predict on this model "
                "first, or use from_checkpoint."
            )
        kind = CalibratedModel if pipeline.rule is None else ConformalModel
        self._wrapper = kind.__new__(kind)
        Wrapper.__init__(self._wrapper, model, pipeline, self._output_fn)
        self._wrapper.bind_weights(weights)
        return self._wrapper
