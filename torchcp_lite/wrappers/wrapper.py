"""The base of both wrappers: fitting, the check before each call, saving and loading."""

import os
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from .._checks.model import refuse_rounding
from .._core.checks import check_instance, check_rate
from .._core.class_names import to_names
from .._core.errors import NotFittedError, StaleCalibrationError, inform, warn
from .._core.kernels import MAX_VALUES
from .._core.modules import device_of, tell_lightning_modules
from .._core.state import FittedModule
from .._core.tensors import ArrayLike, as_tensor, is_tracing
from .._core.torch_private import constant_when_compiled
from .._engine.batches import Batch, BatchFn, from_arrays
from .._engine.calibration import Calibration
from .._engine.checkpoints import inner_weights, read_checkpoint, restore_model
from .._engine.fingerprint import weights_of
from .._engine.fitting import FitOptions
from .._engine.loaders import Loader
from .._engine.network import ModelOutput, Network, OutputFn, function_name
from .._engine.records import (
    Record,
    has_rule,
    pick_record,
    read_record,
    rebuild_parts,
    write_record,
)
from .._engine.runtime import HALF, Runtime
from .._engine.tokens import require_decoder_inputs
from .._engine.unpacking import Inputs
from ..calibration import Calibrator
from ..conformal import DriftMonitor, Rule
from ..heads import QuantileHead
from .onnx import write_onnx

_Self = TypeVar("_Self", bound="Wrapper")
INPUT_HOOKS = (
    "A batch-transfer hook changed the inputs that the model was calibrated on. A wrapper takes "
    "what forward takes, so apply the hook's work to its inputs when serving, or move that work "
    "into forward."
)
_PARTS = ("rule", "calibrator", "head", "inverse_transform")
#: By ``id``, since a function that runs while compiling takes only plain values.
_WRAPPERS: "weakref.WeakValueDictionary[int, Wrapper]" = weakref.WeakValueDictionary()


@constant_when_compiled
def _look_before_compiling(wrapper_id: int, exporting: bool) -> None:
    """Check the model for real while its call is traced. The graph itself cannot look."""
    wrapper = _WRAPPERS[wrapper_id]
    if wrapper._calibration.watch is not None and not exporting:
        wrapper._calibration.watch.look_before_compiling(wrapper.model)


class Wrapper(FittedModule):
    """A model and its :class:`Calibration`, as one module."""

    _has_rule: ClassVar[bool]
    _unpickled = (*FittedModule._unpickled, "_calibration")
    check_weights = True

    def __init__(
        self,
        model: nn.Module,
        calibration: Calibration,
        output_fn: OutputFn | None,
        check_weights: bool,
    ) -> None:
        super().__init__()
        check_instance(model, "model", nn.Module, "your trained network")
        if output_fn is not None and not callable(output_fn):
            raise TypeError(f"output_fn must be a function of (model, *inputs), got {output_fn!r}.")
        # The pipeline comes first, so that a state which it refuses leaves the weights alone.
        self.pipeline, self.model, self.output_fn = calibration.pipeline, model, output_fn
        self._calibration, self.check_weights = calibration, bool(check_weights)
        _WRAPPERS[id(self)] = self

    def __setattr__(self, name: str, value: Any) -> None:
        calibration = vars(self).get("_calibration")
        if name == "output_fn" and calibration and calibration.watch and value != self.output_fn:
            self.pipeline.fit_metadata["stale"] = "output_fn was changed after the fit"
        if name == "output_fn":
            self.pipeline.output_fn_name = function_name(value)
        super().__setattr__(name, value)

    def settings(self) -> dict[str, Any]:
        return {}

    @property
    def fitted(self) -> bool:
        return self.pipeline.fitted

    @property
    def calibrator(self) -> Calibrator | None:
        """The calibrator, if there is one."""
        return self.pipeline.calibrator

    @property
    def drift(self) -> DriftMonitor | None:
        """The drift monitor, if there is one. Give its ``update`` this wrapper's answers."""
        return self.pipeline.own_monitor()

    @property
    def class_names(self) -> list[str] | None:
        """Those that were given, or that came with a loaded calibration."""
        return self.pipeline.class_names

    def to_names(self, sets: ArrayLike) -> list[Any]:
        """The names in each set: a list for each row of ``(N, K)``, or token of ``(N, L, K)``."""
        if self.class_names is None:
            raise ValueError(
                "There are no class names. Pass class_names= to the wrapper or callback."
            )
        members = as_tensor(sets["sets"] if isinstance(sets, Mapping) else sets, "sets")
        if self.pipeline.class_axis == -1 and members.ndim > 2:
            return [self.to_names(row) for row in members]
        return to_names(members, self.class_names)

    def fit(
        self: _Self,
        loader: Loader,
        *,
        batch_fn: BatchFn | None = None,
        head_loader: Loader | None = None,
        learn_share: float | None = None,
        max_values: int = MAX_VALUES,
        progress: bool = True,
        check_data: bool = True,
    ) -> _Self:
        """Calibrate on samples that the model was not trained on. The model is left as it was.

        Args:
            loader: An iterable of batches: ``(*inputs, target, *extras)``, mappings or objects.
            batch_fn: For other batches: returns ``(inputs, target)``, or a mapping with those keys
                and optionally ``groups`` and ``weights``.
            head_loader: Rows for the head to learn from, such as the training data.
            learn_share: With a rule, the share of rows that goes to whatever learns: by default 0.2
                for a temperature, 0.25 for a score, and else 0.5. The others set the threshold.
            max_values: The most logits or features held for whatever learns. Past it, that is a
                uniform sample of the rows, and a second pass scores the others.
            progress: Show a progress bar, and say what was taken as input and as target.
            check_data: False skips the checks for repeated and for randomly augmented samples.
        """

        def report(batch: Batch) -> None:
            if progress or batch.unused_fields:
                inform(f"{type(self).__name__} reads {batch.in_words()}.")

        self._calibration.fit(
            self._network(),
            Runtime(device_of(self.model), progress),
            loader,
            head_loader,
            batch_fn=batch_fn,
            options=FitOptions(learn_share, max_values),
            report=report,
            check_weights=self.check_weights,
            check_data=check_data,
        )
        return self

    @property
    def stale(self) -> bool:
        """Whether the model, the calibrator, the head or the rule has changed since the fit."""
        calibration = self._current()
        return bool(calibration.watch and calibration.problem(self.model, thorough=False))

    def _current(self) -> Calibration:
        """Give the calibration, which parts that were fitted elsewhere may have brought along."""
        calibration = self._calibration
        if calibration.watch is None and not torch.compiler.is_dynamo_compiling():
            calibration.inherit()
        return calibration

    def _network(self, modules: list[nn.Module] | None = None) -> Network:
        return Network(self.model, self.output_fn, modules, self.pipeline.call.get("submodule"))

    def _input_names(self) -> list[str]:
        """Name the model's positional arguments, as far as Python can tell."""
        return Inputs(self._network().signature()).positional

    def _predict(
        self, inputs: tuple[Any, ...], model_kwargs: dict[str, Any], options: dict[str, Any]
    ) -> Any:
        """Give what a call gives, with the model's arguments and the rule's ``options`` apart."""
        raise NotImplementedError

    def _run(self, inputs: tuple[Any, ...], model_kwargs: dict[str, Any]) -> ModelOutput:
        """Check the calibration, and run the model as it was run during the fit."""
        calibration, model, pipeline = self._current(), self.model, self.pipeline
        if self.check_weights and torch.compiler.is_dynamo_compiling() and calibration.watch:
            _look_before_compiling(id(self), torch.compiler.is_exporting())
            assert not calibration.watch.loaded_since  # the graph is compiled again once it is true
        calibration.check(model, look=self.check_weights)
        if "decoder_inputs" in pipeline.call:
            places = self._input_names()[: len(inputs)] if inputs else []
            require_decoder_inputs(
                [*places, *(k for k, v in model_kwargs.items() if v is not None)]
            )
        if is_tracing():
            return pipeline.run(self._network(), inputs, model_kwargs)
        inputs, model_kwargs = from_arrays(inputs, model_kwargs, model)
        if calibration.watch is None:
            return pipeline.run(self._network().with_callee(), inputs, model_kwargs)
        detector = calibration.watch.detector(model, checked=self.check_weights)
        start = time.perf_counter()
        ran = pipeline.run(self._network(detector.modules), inputs, model_kwargs)
        detector.checksums.allow_for(time.perf_counter() - start)
        if pipeline.task.regression and "rounded" in calibration.record:
            warn(
                f"Intervals were cast to {calibration.record['rounded']} after the fit; fit again."
            )
        elif pipeline.task.regression:
            refuse_rounding(pipeline.call, ran.output, detector.half_dtypes)
        return ran

    @classmethod
    def _from_record(
        cls: type[_Self],
        record: Record,
        model: nn.Module,
        given: dict[str, Any],
        output_fn: OutputFn | None,
        check_weights: bool,
    ) -> _Self:
        """Build the wrapper that a stored record describes. The model is not checked yet."""
        if not cls._has_rule:
            if any(part is not None for name, part in given.items() if name != "calibrator"):
                inform(
                    f"{cls.__name__} has no rule or head and no inverse_transform, so those have "
                    "no effect. Leave them out."
                )
            given = {"calibrator": given["calibrator"]}
        parts = rebuild_parts(record, **given, drift=None)
        wrapper = cls(model, **parts, output_fn=output_fn, check_weights=check_weights)
        wrapper._calibration.from_record(record)
        return wrapper

    def _difference(self) -> str | None:
        watch = self._calibration.watch
        return None if watch is None else watch.difference(self.model)

    def _ready(self: _Self, remedy: str) -> _Self:
        """Refuse a model that a loaded calibration is not for, and else get ready to serve."""
        if difference := self._difference():
            raise StaleCalibrationError(
                f"The model's {difference} are not those that this calibration was made with. "
                f"{remedy} If the weights have changed, calibrate again."
            )
        self.pipeline.to(device_of(self.model))
        return self.eval()

    @classmethod
    def from_checkpoint(
        cls: type[_Self],
        path: str | os.PathLike[str],
        model: nn.Module,
        *,
        name: str | None = None,
        rule: Rule | None = None,
        calibrator: Calibrator | None = None,
        head: QuantileHead | None = None,
        output_fn: OutputFn | None = None,
        weights_only: bool = True,
        check_weights: bool = True,
        inverse_transform: Callable[..., Any] | None = None,
    ) -> _Self:
        """Rebuild the predictor from a Lightning checkpoint, with no Trainer and no data.

        Args:
            path: A checkpoint of a run with the callback: a file, a folder of shards, or a URL.
            model: A module of the trained class. The checkpoint's weights are loaded into it. Where
                that only hands its inputs on to one submodule, a network like that one will do.
            name: Which callback's calibration, if there were several.
            rule: Only if it holds code of your own, such as a loss: a fresh one like the saved.
            calibrator: Likewise.
            head: Likewise.
            output_fn: Needed if the callback had one.
            weights_only: Passed to ``torch.load``. False runs code from the file.
            check_weights: As for the wrapper. The weights are checked once here in any case.
            inverse_transform: Needed if the callback had a function of your own.
        """
        checkpoint = read_checkpoint(path, weights_only)
        record = pick_record(checkpoint, name, cls._has_rule)
        given = dict(zip(_PARTS, (rule, calibrator, head, inverse_transform), strict=True))
        wrapper = cls._from_record(record, model, given, output_fn, check_weights)
        inner = record.get("inner", {}).get("name")
        if weights := inner and inner_weights(checkpoint.get("state_dict", {}), inner, model):
            checkpoint = {"state_dict": weights}
            wrapper._calibration.narrow_to_inner()
        with_hook = record.get("run", {}).get("load_hook", False)
        if record.get("run", {}).get("input_hooks"):
            inform(INPUT_HOOKS)
        restore_model(model, checkpoint, lambda: not wrapper._difference(), with_hook)
        return wrapper._ready(
            "Pass the trained class in float32 (cast the wrapper afterwards), and with the base "
            "model's weights where the file holds only some."
        )

    def save_calibration(self, path: str | os.PathLike[str]) -> None:
        """Write the fit and a fingerprint of the weights, but not the weights, to a small file.

        Args:
            path: A file such as "calibration.pt", or a folder, which gets a file of that name and
                is made if need be. Either may be a URL.
        """
        calibration, parts = self._current(), self.pipeline.parts()
        if calibration.watch is None and any(part.learns and not part.fitted for part in parts):
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit first.")
        write_record(path, calibration.to_file_record(self.model, check_weights=self.check_weights))

    @classmethod
    def load_calibration(
        cls: type[_Self],
        path: str | os.PathLike[str],
        model: nn.Module,
        *,
        rule: Rule | None = None,
        calibrator: Calibrator | None = None,
        head: QuantileHead | None = None,
        output_fn: OutputFn | None = None,
        check_weights: bool = True,
        inverse_transform: Callable[..., Any] | None = None,
    ) -> _Self:
        """Rebuild the predictor around a model that already has the calibrated weights.

        ``path`` is what :meth:`save_calibration` was given; the rest is as for
        :meth:`from_checkpoint`. Other weights raise ``StaleCalibrationError``.
        """
        record = read_record(path)
        if has_rule(record) != cls._has_rule:
            other = "CalibratedModel" if cls._has_rule else "ConformalModel"
            raise ValueError(
                f"{os.fspath(path)} was saved by a {other}; use {other}.load_calibration."
            )
        given = dict(zip(_PARTS, (rule, calibrator, head, inverse_transform), strict=True))
        wrapper = cls._from_record(record, model, given, output_fn, check_weights)
        if "inner" in record and wrapper._difference():
            wrapper._calibration.narrow_to_inner()
        return wrapper._ready(
            "Load the weights that were saved with it, in their dtype, before this call."
        )

    def to_onnx(
        self, path: str | os.PathLike[str], /, *example_inputs: Any, **keywords: Any
    ) -> None:
        """Export to ONNX, with a dynamic batch, and ``class_names`` and ``alpha`` as JSON metadata.

        The outputs are named as the answer's keys, and the inputs as the model's arguments. With
        ``class_axis=-1`` the length is dynamic too. It needs the ``onnx`` extra.

        Args:
            path: A file or a URL.
            example_inputs: As for a call.
            keywords: Likewise. Tensors, such as ``u`` and ``groups``, become inputs; other values,
                such as ``alpha``, are fixed.
        """
        rule, alpha = self.pipeline.rule, None
        if rule is not None:
            alpha = rule.alpha
            own = "alpha" not in self.pipeline.call.get("model_arguments", {})
            if own and keywords.get("alpha") is not None:
                alpha = keywords["alpha"] = check_rate(keywords["alpha"], "alpha")
        metadata = {"class_names": self.class_names, "alpha": alpha}
        tokens = self.pipeline.class_axis == -1
        write_onnx(self, path, (example_inputs, keywords), self._input_names(), metadata, tokens)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Wrapper":
        current, dtypes = self._current().watch and not self.stale, _dtypes(self.model)
        super()._apply(fn, recurse)
        tell_lightning_modules(self.model, fn)
        if device_of(self.model) == torch.device("meta"):
            self._calibration.clear()
            for part in self.pipeline.parts():
                part.fitted_for = None
        elif current:
            rounding = (_dtypes(self.model) - dtypes) & set(HALF)
            self._calibration.follow_conversion(self.model, rounded=bool(rounding))
        return self

    def _saved_metadata(self) -> dict[str, Any]:
        return self._current().saved_identity()

    def __getstate__(self) -> dict[str, Any]:
        inner = self._calibration.record.get("inner", {}).get("name")
        return {**super().__getstate__(), "inner": inner}

    def _check_loaded(
        self, shapes: dict[str, list[int]], state: Mapping[str, Tensor], prefix: str
    ) -> None:
        """A state may hold the pipeline or the model alone; the calibration then notices."""

    def _loaded(self, *, unpickled: bool) -> None:
        saved, self.fit_metadata, _WRAPPERS[id(self)] = self.fit_metadata, {}, self
        if saved:  # else a partial load brought no header, and the old calibration goes on
            inner = vars(self).pop("inner", None)
            # A new object, so that a load which fails later on can put the old one back.
            self._calibration = Calibration(self.pipeline)
            self._calibration.bind_saved(saved | ({"inner": {"name": inner}} if inner else {}))
        if not unpickled:
            self.pipeline.to(device_of(self.model))
            self._difference()  # hashes now, and not at the first prediction


def _dtypes(model: nn.Module) -> set[torch.dtype]:
    return {tensor.dtype for tensor in weights_of(model).values()}
