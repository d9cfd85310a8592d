"""``Calibration``: a fitted pipeline, the model that it is for, and whether that still holds."""

import uuid
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypedDict, cast

from torch import nn

from .._data.runtime import RunRecord
from .._errors import NotFittedError, StaleCalibrationError, inform
from .._fit.pipeline import Pipeline, PipelineMetadata
from .._model.detector_settings import detector_settings, harmful_change
from .._model.identity import Identity, compare_identity, depth, identify, unwatched
from .._model.network import Model, Network
from .._model.watch import Look, ModelWatch
from .._model.weights import half_dtypes
from .._running.calls import call_record
from .._storage.older_formats import NO_MODEL, add_precision
from .._storage.settings import describe, first_difference
from ..conformal.detection.rule import DetectionControl
from .records import (
    ANY_MODEL,
    FitRecord,
    Record,
    check_record,
    failure_error,
    failure_record,
    fit_record_in,
    fitted_record,
    identity_in,
    settings_difference,
)

CONVERT_HINT = "To merge an adapter or fuse layers, do that through wrapped.convert(function, x)."
_CAST_HINT = (
    f"({CONVERT_HINT} To change a classifier's dtype, cast its whole wrapper. Cast a regressor "
    "before the fit.)"
)
_SHARED_HINT = "(Give each wrapper or callback objects of its own.)"
_ADAPTS_HINT = (
    "(If the model is meant to go on learning under this rule, pass check_weights=False.)"
)
_NOT_FOR_A_FUNCTION = (
    "This calibration belongs to an nn.Module, whose weights a function would hide",
    ". Pass that module, with an output_fn if need be; or None, to work on its outputs.",
)
#: The keys of a ``FitRecord`` that describe the model, and not one fit of it.
_OWNER_KEYS = ("inner", "rounded")
_ON_TRUST = (
    "This calibration was fitted without a module, so it is taken on trust that this model gives "
    "the same outputs."
)
_FIT_AGAIN = ", so the calibration does not hold. Call fit again."


class Staleness(NamedTuple):
    """Why a calibration no longer holds."""

    #: What has changed since the fit, as a sentence without its full stop.
    cause: str
    #: How the message goes on, for the user of a wrapper.
    advice: str
    #: What has changed in the model, such as "active PEFT adapters"; None for any other cause.
    model_change: str | None = None


class _Origin(TypedDict, total=False):
    """What each fitted part remembers of its calibration, in case another wrapper is given it."""

    #: The model's identity, as it is saved.
    model: Record
    #: The description and the metadata of the pipeline, and a random ID of that one fit. Format 1
    #: has none of these three.
    pipeline: Any
    metadata: PipelineMetadata
    fit: str


class Calibration:
    """A pipeline, the identity of the model that it was fitted to, and the record of that fit.

    Wrappers and callbacks each hold one. It does not hold the model, so that a callback can
    calibrate one set of weights after another.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.clear()

    def clear(self) -> None:
        """Mark the pipeline as valid for no model."""
        #: Knows the identity of the calibrated model; None while there is none.
        self.watch: ModelWatch | None = None
        self.record: FitRecord = {}
        #: Why the last weights could not be calibrated.
        self.failure: str | None = None
        #: Why ``load_record`` refused the last record; :meth:`unbound_error` reports it later.
        self._refusal: str | None = None
        #: Whether the fit was not made or loaded here, but came with the parts.
        self.is_inherited = False

    @property
    def is_bound(self) -> bool:
        """Whether it has been tied to a model, by a fit or a load."""
        return self.watch is not None

    @property
    def belongs_to_a_module(self) -> bool:
        """Whether it is tied to a module's weights, unlike a fit on a function or on outputs."""
        return self.watch is not None and self.watch.identity["weights"] != ANY_MODEL

    @property
    def run_record(self) -> RunRecord:
        """What is remembered of the training loop that made this calibration."""
        return self.record.get("run", {})

    @property
    def inner_submodule(self) -> str | None:
        """The name of the submodule that alone made the model's predictions, if one did."""
        return self.record.get("inner", {}).get("name")

    # Whether the calibration holds

    def staleness(self, model: Model, look: Look, alpha: float | None = None) -> Staleness | None:
        """Say what has changed since the fit: the parts, the model, or a detector's settings.

        This is the one place to ask. ``look`` says how closely the model's weights are looked at,
        and ``alpha`` is the level of the prediction at hand. Without a fit, nothing is stale.
        A model that is no module has no weights to look at.
        """
        if self.watch is None:
            return None
        changed_parts = self._changed_parts()
        if changed_parts is not None:
            return Staleness(changed_parts, f"{_FIT_AGAIN} {_SHARED_HINT}")
        if not isinstance(model, nn.Module):
            if model is not None and self.belongs_to_a_module:
                return Staleness(*_NOT_FOR_A_FUNCTION)
            return None

        # A rule that goes on adapting in use holds for any model. So with check_weights=False, even
        # a change that was found at loading is let pass.
        if not (look is Look.NONE and self.pipeline._adapts):
            change = self.watch.find_change(model, look)
            if change is not None:
                cause = f"The model has other {change}, and not those that it was calibrated with"
                hint = _ADAPTS_HINT if self.pipeline._adapts else _CAST_HINT
                return Staleness(cause, f"{_FIT_AGAIN} {hint}", change)

        changed_setting = self._changed_detector_setting(model, alpha)
        if changed_setting is not None:
            return Staleness(changed_setting, ". Set it back, or call fit again.")
        return None

    def refuse_if_stale(self, model: Model, look: Look, alpha: float | None = None) -> None:
        """Raise the :meth:`staleness`, if there is any."""
        staleness = self.staleness(model, look, alpha)
        if staleness is not None:
            raise StaleCalibrationError(staleness.cause + staleness.advice)

    def unbound_error(self) -> Exception:
        """Make the error that says why this calibration is tied to no model."""
        if self._refusal is not None:
            return StaleCalibrationError(self._refusal)
        if self.failure is not None:
            return failure_error(self.failure)
        return NotFittedError("There is no calibration yet")

    def _changed_parts(self) -> str | None:
        """Say how the pipeline has changed since :meth:`bind`, or give None."""
        if self.pipeline._fit_id != self._bound_fit_id:
            return "The rule or the calibrator was fitted again elsewhere"
        return self.pipeline._change_since_fit()

    def _changed_detector_setting(self, model: nn.Module, alpha: float | None) -> str | None:
        fitted = call_record(self.pipeline).get("detector")
        if not fitted:
            return None
        present = detector_settings(model)
        if present == fitted:
            return None
        rule = cast("DetectionControl", self.pipeline.rule)
        return harmful_change(fitted, present, rule._lowest_kept_score(alpha))

    # Tying it to a model

    def all_or_nothing(self) -> AbstractContextManager[None]:
        """If the block fails, put back the earlier fit and the model that it was tied to."""
        return self.pipeline._transaction(vars(self))

    def bind(self, identity: Identity, record: FitRecord, model: nn.Module | None = None) -> None:
        """Mark the pipeline as valid for the model with this identity.

        Pass ``model`` only if it is known to have that identity. The first check then need not take
        the digests again.
        """
        pipeline = self.pipeline
        self.clear()
        self.watch = ModelWatch(identity, model)
        self.record = record
        self._bound_fit_id = pipeline._fit_id
        if pipeline._change_since_fit() is not None:  # it was stale when it was saved, and stays so
            return
        pipeline._take_snapshot()  # later changes of the parts are found by comparing with this
        origin: _Origin = {
            "model": self.saved_identity(),
            "pipeline": describe(pipeline),
            "metadata": pipeline.copy_of_fit(),
            "fit": uuid.uuid4().hex,
        }
        for part in pipeline.parts():
            if part._learns and part.fitted:
                part._fitted_for = cast("dict[str, Any]", origin)

    def bind_saved(self, saved: Record) -> None:
        """Mark the pipeline, which is loaded already, as valid for the model in ``saved``."""
        if saved["weights"] is None:  # it was saved while tied to no model
            self.clear()
        else:
            self.bind(identity_in(saved), fit_record_in(saved))

    def inherit(self) -> None:
        """Take over the fit that the pipeline's parts got in another wrapper or callback."""
        learning_parts = [part for part in self.pipeline.parts() if part._learns]
        origins = [cast("_Origin", part._fitted_for or {}) for part in learning_parts]
        known_origins = [origin for origin in origins if origin]
        if not known_origins or not all(part.fitted for part in learning_parts):
            return
        first = known_origins[0]
        # A rule comes first among the parts. An origin of format 1 has no "fit", and no metadata.
        is_origin_of_rule = self.pipeline.rule is not None and origins[0] is first
        if is_origin_of_rule and "fit" in first:
            self._inherit_metadata(first, origins)
        self.bind_saved(first["model"])
        self.is_inherited = True

    def _inherit_metadata(self, of_rule: _Origin, of_all_parts: list[_Origin]) -> None:
        """Take the earlier pipeline's metadata, if the rule was fitted with these very parts.

        Otherwise mark the pipeline as stale.
        """
        pipeline = self.pipeline
        difference = first_difference(of_rule["pipeline"], describe(pipeline))
        if not difference:
            difference = pipeline.other_names(of_rule["metadata"])
        if not difference and any(origin.get("fit") != of_rule["fit"] for origin in of_all_parts):
            difference = "one was fitted again"
        if difference:
            pipeline.replace_fit(
                {"stale": f"The rule was fitted with other components ({difference})"}
            )
        else:
            pipeline.replace_fit(of_rule["metadata"])

    def adopt(self, network: Network) -> None:
        """Tie a fit that was made on a function or on outputs to a module, which is trusted.

        A function is trusted too, but nothing can be tied to it. Any other calibration is left.
        """
        if not self.is_bound or self.belongs_to_a_module or network.takes_outputs:
            return
        if not network.is_module:
            inform(f"{_ON_TRUST} Nothing shows if it is another function.")
            return
        model = network.model
        submodule = network.with_sole_submodule().submodule
        inform(f"{_ON_TRUST} From now on it belongs to these weights.")
        # The record must say how this module is called, as that of a fit on it would.
        record = call_record(self.pipeline)
        record.pop("model_arguments", None)  # those were the function's
        record["precision"] = half_dtypes(model)
        record["converts_arrays"] = True
        record["on_trust"] = True
        if submodule is not None:
            record["submodule"] = submodule
        if self.pipeline.output_fn_name is not None:
            record["output_fn"] = self.pipeline.output_fn_name
        if isinstance(self.pipeline.rule, DetectionControl):
            record["detector"] = detector_settings(model)
        self.pipeline.note_output_fn(is_used=network.output_fn is not None)
        # No call has shown whether the outer modules compute, so they may not be taken away.
        identity = {**identify(model), "depth": str(depth(model))}
        self.bind(identity, self.record, model)

    def follow_cast(self, model: nn.Module, *, rounded: bool) -> None:
        """Tie the calibration to the model again, after its wrapper was moved or cast.

        ``rounded`` says that the cast was to 16 bits.
        """
        assert self.watch is not None
        identity, difference = compare_identity(model, self.watch.identity)
        # Rounding does no harm to prediction sets, so they accept the rounded weights. After any
        # other change (rounding for intervals, or to_empty) the old identity stays, and is stale.
        if difference is None or (rounded and not self.pipeline.task.regression):
            self.bind(identity, self.record, model)
        else:
            self.bind(self.watch.identity, self.record)

    def submodule_record(self, model: nn.Module, name: str | None, whole: Identity) -> FitRecord:
        """Give a record whose ``inner`` identifies the submodule ``name``, which alone predicts.

        ``whole`` is the identity of ``model``. The record is empty if there is no such submodule,
        or if the fit depends on the outer model too: on its arguments, or on a layer for the head.
        """
        if name is None or "model_arguments" in call_record(self.pipeline):
            return {}
        layer = self.pipeline.layer
        if layer is not None and not f"{layer}.".startswith(f"{name}."):
            return {}
        prefix = f"model.{name}."
        unwatched_within = [key for key in unwatched(whole) if key.startswith(prefix)]
        left_out = [f"model.{key.removeprefix(prefix)}" for key in unwatched_within]
        return {"inner": {"name": name, **identify(model.get_submodule(name), left_out)}}

    def narrow_to_submodule(self) -> None:
        """Become the calibration of the submodule that alone predicts, as a model by itself."""
        inner = self.record["inner"]
        call_record(self.pipeline).pop("submodule", None)
        layer = self.pipeline.layer
        if layer is not None:
            self.pipeline.rename_layer(layer.removeprefix(inner["name"]).removeprefix("."))
        others = {key: value for key, value in self.record.items() if key != "inner"}
        self.bind_saved(others | inner)  # the submodule's identity becomes the model's

    def copy(self, *shared: object, model: nn.Module | None = None) -> "Calibration":
        """Make a deep copy that shares the objects in ``shared``. ``model`` is as for ``bind``."""
        copied_calibration = Calibration(self.pipeline.copy(*shared))
        if self.is_bound:
            copied_calibration.bind(identity_in(self.saved_identity()), self.record, model)
        return copied_calibration

    # Saving and loading

    def saved_identity(self) -> Record:
        """Give the identity to store. If the parts have changed, it matches no model."""
        if self.watch is None:
            return {"weights": None}
        if self._changed_parts():
            return {"weights": NO_MODEL}
        identity = dict(sorted(self.watch.identity.items()))
        if self.record.get("rounded"):
            identity["rounded"] = self.record["rounded"]
        return identity

    def owner(self) -> Record:
        """Give all that is stored of the module that this belongs to, or else ``ANY_MODEL``."""
        if self.watch is None:
            return {"weights": ANY_MODEL}
        of_owner = {key: value for key, value in self.record.items() if key in _OWNER_KEYS}
        return {**self.watch.identity, **of_owner}

    def to_record(self) -> Record:
        """Give the whole calibration as tensors and plain values; nothing if there is none."""
        if self.failure is not None:
            return failure_record(self.pipeline, self.failure)
        if self.watch is None or self._changed_parts():
            return {}
        return fitted_record(self.pipeline, {**self.watch.identity, **self.record})

    def look_for_writing(self, check_weights: bool) -> Look:
        """Say how closely to look at the model before a file is written.

        The look is full even without ``check_weights``, unless the rule adapts to any model.
        """
        if self.is_bound and (check_weights or not self.pipeline._adapts):
            return Look.FULL
        return Look.NONE

    def to_file_record(self, model: Model, *, check_weights: bool) -> Record:
        """Give what a calibration file holds, for ``model`` as it is now."""
        look = self.look_for_writing(check_weights)
        self.refuse_if_stale(model, look)
        if not isinstance(model, nn.Module):
            return fitted_record(self.pipeline, self.owner())
        identity = self.saved_identity()
        if look is Look.NONE:  # the rule holds for any weights, so the file names the present ones
            identity = identify(model)
        submodule = self.inner_submodule or call_record(self.pipeline).get("submodule")
        entries = {**identity, **self.submodule_record(model, submodule, identity)}
        return fitted_record(self.pipeline, entries)

    def load_record(self, record: Record, *, strict: bool = True) -> None:
        """Load a record that :meth:`to_record` gave.

        A record with other settings is refused: at once if ``strict``, and else at its first use.
        """
        check_record(record)
        if "failure" in record:
            self.clear()
            self.failure = record["failure"]
            self.pipeline._forget()  # or the rule would keep a fit that was made for other weights
            return
        if not strict:
            difference = settings_difference(record, self.pipeline)
            if difference:
                self.clear()
                self._refusal = f"The saved calibration has other settings ({difference})"
                return
        self.pipeline.load_state_dict(record["state"])
        add_precision(call_record(self.pipeline), record.get("run"))  # an older record lacks it
        self.bind_saved(record)

    def __reduce__(self) -> tuple[Any, ...]:
        saved = {**self.record, **self.saved_identity()}
        return Calibration, (self.pipeline,), (saved, self.failure, self._refusal)

    def __setstate__(self, state: tuple[Record, str | None, str | None]) -> None:
        saved, failure, refusal = state
        self.bind_saved(saved)
        self.failure = failure
        self._refusal = refusal
