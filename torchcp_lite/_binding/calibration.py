"""``Calibration``: the one object that fits the parts, and knows which model they are for."""

import copy
import functools
import uuid
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from .._data.batches import Batch, BatchFn
from .._data.calibration_set import check_calibration_set
from .._data.loaders import Loader
from .._data.runtime import Runtime
from .._errors import NotFittedError, StaleCalibrationError
from .._fit.fitting import FitOptions, fit_pipeline
from .._fit.output_checks import CheckedOutputs, dry_run
from .._fit.outputs import ModelOutput
from .._fit.pipeline import Pipeline
from .._fit.sources import HeldOutputs, Source
from .._inputs.values import check_not_empty
from .._model.detector_settings import detector_settings, harmful_change
from .._model.identity import Identifier, Identity, compare_identity, depth, identify, unwatched
from .._model.network import Network
from .._model.side_effects import left_as_it_was, refuse_offloaded
from .._model.watch import ModelWatch
from .._model.weights import buffers_kept, on_host
from .._running.class_order import check_class_order
from .._running.delegation import InnerNetwork
from .._running.loader_outputs import LoaderOutputs
from .._running.reader import Reader
from .._running.texts import TextTally
from .._storage import older_formats
from .._storage.older_formats import NO_MODEL
from .._storage.settings import describe, first_difference
from .._storage.state_format import FORMAT_VERSION
from .._torch.modes import clear_caches
from .._torch.modules import device_of
from ..conformal.detection.rule import DetectionControl
from .loader_checks import check_loaders
from .records import (
    FitRecord,
    Record,
    check_record,
    failure_error,
    failure_record,
    fit_record_in,
    identity_in,
    settings_difference,
)

CONVERT_HINT = "To merge an adapter or fuse layers, do that through wrapped.convert(function, x)."
_CAST = (
    f"({CONVERT_HINT} To change a classifier's dtype, cast its whole wrapper. Cast a regressor "
    "before the fit.)"
)
_SHARED = "(Give each wrapper or callback objects of its own.)"
_ADAPTS = "(If the model is meant to go on learning under this rule, pass check_weights=False.)"


class Calibration:
    """The parts that follow a model, the identity of that model, and the record of their fit.

    Wrappers and callbacks each hold one. It does not hold the model, so that a callback can
    calibrate one set of weights after another.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.clear()

    def clear(self) -> None:
        """Mark the parts as valid for no model."""
        self.record: FitRecord = {}
        #: Knows the identity of the calibrated model; None while there is none.
        self.watch: ModelWatch | None = None
        #: Why the last weights could not be calibrated.
        self.failure: str | None = None
        self._refusal: str | None = None  # why the last record could not be taken

    def fit(
        self,
        network: Network,
        runtime: Runtime,
        loader: Loader,
        head_loader: Loader | None = None,
        *,
        batch_fn: BatchFn | None = None,
        options: FitOptions,
        report: Callable[[Batch], None] | None = None,
        check_weights: bool = True,
        check_data: bool = True,
    ) -> None:
        """Fit the parts to a model, which is left as it was. If anything fails, nothing changes.

        Args:
            network: The model, and how to call it.
            runtime: The device, the precision and the processes.
            loader: The calibration set.
            head_loader: Other samples, for the head to learn from.
            batch_fn: Unpacks a batch.
            options: How the samples are divided among the parts.
            report: Is told how the first batch was unpacked.
            check_weights: Refuse a model that changes its own weights when it runs.
            check_data: Refuse a loader that repeats samples, and warn of random ones.
        """
        model, pipeline, run = network.model, self.pipeline, runtime.settings()
        refuse_offloaded(model)
        runtime.on_each_rank(lambda: check_loaders(pipeline, loader, head_loader, options))
        reader = Reader(pipeline, network, runtime, batch_fn, report)
        if check_data:
            check_calibration_set(runtime, loader)
            runtime.on_each_rank(lambda: check_class_order(reader, loader))
        inner = InnerNetwork(reader, self._run)
        reader.run = inner.run  # it runs the model as self._run does, and traces the first calls
        texts = reader.texts = TextTally()
        fast_dev_run_batches = max(2, count) if (count := run.get("fast_dev_run")) else None
        reader.alignment.raises_if_ambiguous = not fast_dev_run_batches

        def outputs(loader: Loader) -> Source:
            source = LoaderOutputs(reader, loader, fast_dev_run_batches)
            return CheckedOutputs(source, pipeline, trained=not fast_dev_run_batches)

        with self._all_or_nothing():
            clear_caches(model)
            identifier = Identifier(model)
            with runtime.evaluating(), left_as_it_was(model, runtime, refuse=check_weights):
                head_outputs = None if head_loader is None else outputs(head_loader)
                self._fit_parts(outputs(loader), head_outputs, options)
                pipeline.to(device_of(model))
            # A process may have had no samples.
            calls = runtime.all_gather(lambda: (reader.call, reader.unpack.choice, reader.names))
            call, inputs, names = next(seen for seen in calls if seen[0])
            pipeline.fit_metadata = {**call, **pipeline.fit_metadata}
            pipeline.class_names = names
            text_record = TextTally.record(runtime.all_gather(texts.on_cpu))
            if text_record is not None:
                pipeline.call["texts"] = text_record
            config = network.own_config()
            if config is not None:
                pipeline.call["config"] = config
            if isinstance(pipeline.rule, DetectionControl):
                pipeline.fit_metadata["detector"] = detector_settings(model)
            identity, (name, computes) = (
                runtime.on_ranks_with_weights(identifier.identity),
                inner.found(),
            )
            if computes or "submodule" in call or "layer" in pipeline.fit_metadata:
                identity["depth"] = str(depth(model))
            record = runtime.on_ranks_with_weights(
                lambda: self._inner_record(model, name, identity)
            )
            hooked = any(runtime.all_gather(lambda: reader.hooks_change_inputs))
            record["run"] = {**run, "inputs": list(inputs), "input_hooks": hooked}
            self._bind(identity, record, model if runtime.world_size == 1 else None)

    def fit_outputs(self, held: HeldOutputs, options: FitOptions, *, trained: bool = True) -> None:
        """Fit the parts to outputs that are in memory. They are then tied to no model."""
        with self._all_or_nothing(), Runtime().evaluating():
            self.clear()
            source = CheckedOutputs(held, self.pipeline, trained)
            self._fit_parts(source, None, options)

    def _run(self, network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelOutput:
        return self.pipeline.run(network, args, kwargs)

    def _fit_parts(self, source: Source, head_source: Source | None, options: FitOptions) -> None:
        fit_pipeline(self.pipeline, source, head_source, options)

    def _all_or_nothing(self) -> AbstractContextManager[None]:
        return self.pipeline._transaction(vars(self))

    def try_first_batches(
        self,
        network: Network,
        runtime: Runtime,
        loaders: Iterable[Loader],
        batch_fn: BatchFn | None,
        report: Callable[[Batch], None] | None,
    ) -> None:
        """Raise now, before training, what a fit would raise about the batches of these loaders."""
        model, try_rows = network.model, functools.partial(dry_run, self.pipeline)
        refuse_offloaded(model)
        with buffers_kept(model), runtime.evaluating():
            # Running a lazy module would initialise it, and so change the training.
            own = copy.deepcopy(network) if any(map(is_lazy, model.parameters())) else network
            reader = Reader(self.pipeline, own, runtime, batch_fn, report)
            for loader in loaders:
                source = LoaderOutputs(reader, loader, most_batches=runtime.world_size)
                check_not_empty(sum(source.read("Checking", try_rows)))
        clear_caches(model)

    def _inner_record(self, model: nn.Module, name: str | None, whole: Identity) -> FitRecord:
        """Identify the submodule that alone predicts, unless the fit uses more of the model."""
        layer, prefix = self.pipeline.fit_metadata.get("layer", name), f"model.{name}."
        uses_more = "model_arguments" in self.pipeline.call
        if name is None or uses_more or not f"model.{layer}.".startswith(prefix):
            return {}
        own = [key for key in unwatched(whole) if key.startswith(prefix)]
        left_out = [f"model.{key.removeprefix(prefix)}" for key in own]
        return {"inner": {"name": name, **identify(model.get_submodule(name), left_out)}}

    def _bind(self, identity: Identity, record: FitRecord, model: nn.Module | None = None) -> None:
        """Mark the parts as valid for this identity. Pass ``model`` only if it has that one."""
        pipeline = self.pipeline
        self.clear()
        self.watch, self.record = ModelWatch(identity, model), record
        self._fit_id = pipeline._fit_id
        if pipeline._changed_part() is not None:
            return
        pipeline._take_snapshot()
        # The parts carry all this along, in case another wrapper is given them.
        mark = {
            "model": self.saved_identity(),
            "pipeline": describe(pipeline),
            "metadata": dict(pipeline.fit_metadata),
            "fit": uuid.uuid4().hex,
        }
        for part in pipeline.parts():
            if part._learns and part.fitted:
                part._fitted_for = mark

    def inherit(self) -> None:
        """Without a fit of its own, take over the one that its parts were given elsewhere."""
        pipeline = self.pipeline
        learning = [part for part in pipeline.parts() if part._learns]
        marks = [part._fitted_for for part in learning]
        first = next(filter(None, marks), None)
        if first is None or not all(part.fitted for part in learning):
            return
        # A threshold holds only behind the very parts that it was fitted behind.
        if pipeline.rule is not None and pipeline.rule._fitted_for is first and "fit" in first:
            difference = first_difference(first["pipeline"], describe(pipeline))
            difference = difference or pipeline.other_names(first["metadata"])
            if difference or any((mark or {}).get("fit") != first["fit"] for mark in marks):
                cause = difference or "one was fitted again"
                pipeline.fit_metadata = {
                    "stale": f"The rule was fitted with other components ({cause})"
                }
            else:
                pipeline.fit_metadata = dict(first["metadata"])
        self.bind_saved(first["model"])

    def changed_parts(self) -> str | None:
        """Say why the parts are no longer those of the fit, if they are not."""
        if self.pipeline._fit_id != self._fit_id:
            return "The rule or the calibrator was fitted again elsewhere"
        return self.pipeline._changed_part()

    def problem(self, model: nn.Module, *, thorough: bool) -> Exception | None:
        """Give the reason why the calibration cannot serve ``model``, if there is one."""
        if self._refusal is not None:
            return StaleCalibrationError(self._refusal)
        if self.failure is not None:
            return failure_error(self.failure)
        if self.watch is None:
            return NotFittedError("There is no calibration yet")
        change = self._change(functools.partial(self.watch.difference, model, thorough=thorough))
        change = change or self.detector_change(model)
        return StaleCalibrationError(change) if change else None

    def check(self, model: nn.Module, *, look: bool, alpha: float | None = None) -> None:
        """Raise before a prediction if the parts or the model have changed since the fit.

        Without a ``look`` at the model's weights, what was found when they were loaded stands.
        """
        if self.watch and (change := self._change(lambda: self.difference(model, look=look))):
            remedy = _ADAPTS if self.pipeline._adapts else _CAST
            raise StaleCalibrationError(
                f"{change}, so the calibration does not hold. Call fit again. "
                f"{_SHARED if self.changed_parts() else remedy}"
            )
        if self.watch and (change := self.detector_change(model, alpha)):
            raise StaleCalibrationError(f"{change}. Set it back, or call fit again.")

    def detector_change(self, model: nn.Module, alpha: float | None = None) -> str | None:
        """Say if a detector would now drop detections that the rule keeps at this ``alpha``."""
        fitted = self.pipeline.fit_metadata.get("detector")
        if not fitted:
            return None
        present = detector_settings(model)
        if present == fitted:
            return None
        rule = self.pipeline.rule
        assert isinstance(rule, DetectionControl)
        return harmful_change(fitted, present, rule._lowest_kept(alpha))

    def _change(self, model_difference: Callable[[], str | None]) -> str | None:
        if change := self.changed_parts():
            return change
        other = model_difference()
        return other and f"The model has other {other}, and not those that it was calibrated with"

    def difference(self, model: nn.Module, *, look: bool) -> str | None:
        """Say what of the model has changed, as far as a quick ``look`` shows."""
        assert self.watch is not None
        follows_its_model = self.pipeline._adapts and not look
        return None if follows_its_model else self.watch.verdict(model, look=look)

    def follow_conversion(self, model: nn.Module, *, rounded: bool) -> None:
        """Stay valid for a model whose wrapper was moved, or ``rounded`` to 16 bits."""
        assert self.watch is not None
        before, record = self.watch.identity, self.record
        now, difference = compare_identity(model, before)
        # Rounding does sets no harm. Intervals lose coverage, as does anything after to_empty.
        if difference is None or (rounded and not self.pipeline.task.regression):
            self._bind(now, record, model)
        else:
            self._bind(before, record)

    def saved_identity(self) -> dict[str, Any]:
        """Give the identity to store. If the parts have changed, it matches no model."""
        if self.watch is None or self.changed_parts():
            return {"weights": self.watch and NO_MODEL}
        rounded = self.record.get("rounded")
        return dict(sorted(self.watch.identity.items())) | ({"rounded": rounded} if rounded else {})

    def bind_saved(self, saved: Record) -> None:
        """Mark the parts, which are loaded already, as valid for the model that ``saved`` names."""
        if saved["weights"] is None:
            self.clear()
        else:
            self._bind(identity_in(saved), fit_record_in(saved))

    def to_record(self) -> Record:
        """Give the whole calibration as tensors and plain values; nothing if there is none."""
        if self.failure is not None:
            return failure_record(self.pipeline, self.failure)
        if self.watch is None or self.changed_parts():
            return {}
        return self._with_state({**self.watch.identity, **self.record})

    def check_before_writing(self, model: nn.Module, *, check_weights: bool) -> None:
        """Raise if a file would hold a stale calibration, even where calls do not check."""
        follows = self._follows_its_model(check_weights)
        if self.watch is not None and not follows:
            self.watch.difference(model)
        self.check(model, look=not follows)

    def _follows_its_model(self, check_weights: bool) -> bool:
        """Tell whether the parts are for any weights, as an unchecked rule that adapts is."""
        return self.watch is None or (self.pipeline._adapts and not check_weights)

    def to_file_record(self, model: nn.Module, *, check_weights: bool) -> Record:
        """Give what a calibration file holds, for ``model`` as it is now."""
        self.check_before_writing(model, check_weights=check_weights)
        follows = self._follows_its_model(check_weights)
        identity = identify(model) if follows else self.saved_identity()
        name = self.record.get("inner", {}).get("name") or self.pipeline.call.get("submodule")
        return self._with_state({**identity, **self._inner_record(model, name, identity)})

    def _with_state(self, entries: Record) -> Record:
        state = on_host(self.pipeline.state_dict())  # copies, since a later fit may write in place
        return {"format": FORMAT_VERSION, **entries, "state": state}

    def from_record(self, record: Record, *, strict: bool = True) -> None:
        """Take what :meth:`to_record` gave.

        A record with other settings is refused: at once if ``strict``, and else at its first use.
        """
        check_record(record)
        if "failure" in record:
            self.clear()
            self.failure = record["failure"]
            self.pipeline._forget()  # or its rule would answer for other weights
        elif not strict and (difference := settings_difference(record, self.pipeline)):
            self.clear()
            self._refusal = f"The saved calibration has other settings ({difference})"
        else:
            self.pipeline.load_state_dict(record["state"])
            older_formats.add_precision(self.pipeline.fit_metadata, record.get("run"))
            self.bind_saved(record)

    def narrow_to_inner(self) -> None:
        """Become the calibration of the submodule that alone predicts, without its holder."""
        inner, fit = self.record["inner"], self.pipeline.fit_metadata
        fit.pop("submodule", None)
        if "layer" in fit:
            fit["layer"] = fit["layer"].removeprefix(inner["name"]).removeprefix(".")
        self.bind_saved({k: v for k, v in self.record.items() if k != "inner"} | inner)

    def copy(self, *shared: object, model: nn.Module | None = None) -> "Calibration":
        """Copy the parts, but for ``shared``. Pass ``model`` only if it is the calibrated one."""
        twin = Calibration(self.pipeline.copy(*shared))
        if self.watch is not None:
            twin._bind(identity_in(self.saved_identity()), self.record, model)
        return twin

    def for_equivalent(
        self, pipeline: Pipeline, model: nn.Module, identity: Identity
    ) -> "Calibration":
        """Tie a copy of the parts to another model, which was seen to give the same outputs."""
        twin = Calibration(pipeline)
        if self.watch is not None and "depth" in self.watch.identity:
            identity = identity | {"depth": str(depth(model))}
        twin._bind(identity, {"run": self.record.get("run", {})}, model)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        saved = {**self.record, **self.saved_identity()}
        return Calibration, (self.pipeline,), (saved, self.failure, self._refusal)

    def __setstate__(self, state: tuple[Record, str | None, str | None]) -> None:
        self.bind_saved(state[0])
        self.failure, self._refusal = state[1:]
