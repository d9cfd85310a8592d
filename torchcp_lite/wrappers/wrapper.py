"""The base of both wrappers: fitting, measuring, converting, and the check before each call."""

import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from .._binding.calibration import Calibration
from .._binding.conversion import ATOL, convert
from .._data.batches import Batch, BatchFn, Call
from .._data.loaders import Loader, check_loader
from .._data.signature import Inputs
from .._errors import NotFittedError, inform, warn
from .._fit.fitting import FitOptions
from .._fit.outputs import ModelOutput
from .._inputs.arguments import check_instance
from .._inputs.class_names import to_names
from .._inputs.containers import copied, from_arrays, requires_grad
from .._math.arrays import MAX_VALUES
from .._model.network import Network, OutputFn, function_name
from .._model.side_effects import refuse_rounding
from .._model.weights import weights_of
from .._running.class_order import check_class_order
from .._running.decoder_inputs import require_decoder_inputs
from .._running.process_group import plain_loader, require_one_model, runtime_for
from .._running.reader import Reader
from .._storage.fitted_module import FittedModule
from .._torch.modes import switch_mode
from .._torch.modules import device_of, tell_lightning_modules
from .._torch.private import constant_when_compiled, is_exporting
from .._torch.tensors import HALF, ArrayLike, as_tensor, is_tracing
from ..calibration import Calibrator
from ..conformal import DriftMonitor

_Self = TypeVar("_Self", bound="Wrapper")
#: By ``id``, since a function that runs while compiling takes only plain values.
_WRAPPERS: "weakref.WeakValueDictionary[int, Wrapper]" = weakref.WeakValueDictionary()


@constant_when_compiled
def _look_before_compiling(wrapper_id: int) -> None:
    """Check the model for real while its call is traced. The graph itself cannot look."""
    wrapper = _WRAPPERS[wrapper_id]
    if wrapper._calibration.watch is not None and not is_exporting():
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
        """The drift monitor, if there is one. Give its ``update`` this wrapper's results."""
        return self.pipeline.own_monitor()

    @property
    def class_names(self) -> list[str] | None:
        """The class names that were given, or that came with a loaded calibration."""
        return self.pipeline.class_names

    def to_names(self, sets: ArrayLike, probs: ArrayLike | None = None) -> list[Any]:
        """List the names in each set: of a sample in ``(N, K)``, or of a token in ``(N, L, K)``.

        They come in the order of the classes or, given the result's ``probs``, likeliest first.

        Args:
            sets: The ``"sets"`` of a result.
            probs: The ``"probs"`` of the same result, to order the names by.
        """
        if self.class_names is None:
            raise ValueError(
                "There are no class names. Pass class_names= to the wrapper or callback."
            )
        members = as_tensor(sets["sets"] if isinstance(sets, Mapping) else sets, "sets")
        if self.pipeline.class_axis == -1 and members.ndim > 2:
            each = [None] * len(members) if probs is None else probs
            return [self.to_names(*pair) for pair in zip(members, each, strict=True)]
        return to_names(members, self.class_names, probs)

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
        sharded: bool | None = None,
    ) -> _Self:
        """Calibrate on samples that the model was not trained on. The model is left as it was.

        Args:
            loader: An iterable of batches: ``(*inputs, target, *extras)``, mappings or objects.
            batch_fn: For other batches: returns ``(inputs, target)``, or a mapping with those keys
                and optionally ``groups`` and ``weights``.
            head_loader: Samples for the head to learn from, such as the training data.
            learn_share: The share of the samples that is set aside to fit a calibrator, a head or a
                score that needs tuning. The others set the threshold. The default is 0.2 for a
                temperature, 0.25 for a score, and 0.5 for all else. By default a calibrator gets at
                least 100 samples, or half of them if there are under 200.
            max_values: The most logits or features that are kept in memory to learn from. If there
                are more, a random subset of the samples is kept, and the loader is read twice.
            progress: Show a progress bar, and say what was taken as input and as target.
            check_data: False skips the checks for repeated and for randomly augmented samples, and
                of the order of the data set's classes.
            sharded: Whether each process of a group reads its own share of the samples. If so, all
                must call this, and they end with the same calibration. By default that holds for a
                loader with a distributed sampler, and for one that Accelerate has prepared.
        """
        runtime = runtime_for(self.model, loader, progress=progress, sharded=sharded)
        require_one_model(runtime, self.model)

        def report(batch: Batch) -> None:
            if (progress or batch.unused_fields) and runtime.rank == 0:
                inform(f"{type(self).__name__} reads {batch.in_words()}.")

        self._calibration.fit(
            self._network(),
            runtime,
            plain_loader(loader),
            plain_loader(head_loader),
            batch_fn=batch_fn,
            options=FitOptions(learn_share, max_values),
            report=report,
            check_weights=self.check_weights,
            check_data=check_data,
        )
        return self

    def evaluate(
        self,
        loader: Loader,
        *,
        batch_fn: BatchFn | None = None,
        progress: bool = True,
        check_data: bool = True,
        sharded: bool | None = None,
    ) -> dict[str, float]:
        """Measure coverage, set size, calibration error and the like on a test set.

        The keys are those that a callback logs after its own name, such as ``"coverage"``. Padding
        is left out, and a causal language model's labels are shifted. The arguments are as for
        :meth:`fit`; pass samples that neither training nor the calibration has seen.

        Args:
            loader: An iterable of batches, such as a ``DataLoader``.
            batch_fn: Unpacks a batch, as in ``ConformalModel.fit``.
            progress: Show a progress bar.
            check_data: False skips the check of the order of the data set's classes.
            sharded: Whether each process reads its own share, as in ``ConformalModel.fit``.
        """
        from .._fit.evaluation import evaluate  # it loads torchmetrics

        runtime = runtime_for(self.model, loader, progress=progress, sharded=sharded)
        runtime.on_each_rank(self._require_fit_parts)
        runtime.on_each_rank(lambda: check_loader(loader, "loader", self.pipeline.needs_targets))
        runtime.on_each_rank(lambda: self._current().check(self.model, look=self.check_weights))
        reader = Reader(self.pipeline, self._network(), runtime, batch_fn)
        loader = plain_loader(loader)
        if check_data:
            runtime.on_each_rank(lambda: check_class_order(reader, loader))
        return evaluate(reader, loader)

    def convert(
        self: _Self,
        function: Callable[[Any], nn.Module | None],
        /,
        *example_inputs: Any,
        atol: float = ATOL,
        **example_keywords: Any,
    ) -> _Self:
        """Carry the calibration over to a model that computes the same, and give its wrapper.

        Use it to merge a LoRA adapter, fuse convolutions or compile. A model that gives other
        outputs, as a quantised one does, is refused: calibrate that one itself.

        Args:
            function: Takes the model, and returns the new one or changes it in place.
            example_inputs: A batch of real inputs, as for a call, on which the two are compared.
            atol: How far an output may move, beyond the rounding of the model's dtype.
            example_keywords: The model's keyword arguments for that batch.
        """
        if not (example_inputs or example_keywords):
            raise TypeError("convert got no inputs; pass a batch of them after the function.")
        self._require_fit_parts()
        with torch.no_grad():
            call = self._model_call(example_inputs, example_keywords)
            self._run(*copied(call))  # it checks the model and the call
        model, calibration = convert(self._calibration, self._network(), function, call, atol)
        wrapper = self._around(model, calibration, self.output_fn, self.check_weights)
        wrapper.training = self.training
        return wrapper

    @classmethod
    def _around(
        cls: type[_Self],
        model: nn.Module,
        calibration: Calibration,
        output_fn: OutputFn | None,
        check_weights: bool,
    ) -> _Self:
        """Make a wrapper of a model and a calibration that exists already."""
        wrapper = cls.__new__(cls)
        Wrapper.__init__(wrapper, model, calibration, output_fn, check_weights)
        calibration.pipeline.to(device_of(model))
        return wrapper

    def _require_fit_parts(self) -> None:
        unfitted = any(part._learns and not part.fitted for part in self.pipeline.parts())
        if self._current().watch is None and unfitted:
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit first.")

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
        call = self.pipeline.call
        network = Network(self.model, self.output_fn, modules, call.get("submodule"))
        return network.with_backbones() if "causal" in call else network

    def _input_names(self) -> list[str]:
        """Name the model's positional arguments, as far as Python can tell."""
        return Inputs(self._network().signature()).positional

    def _predict(
        self, inputs: tuple[Any, ...], model_kwargs: dict[str, Any], options: dict[str, Any]
    ) -> Any:
        """Give what a call gives, with the model's arguments and the rule's ``options`` apart."""
        if torch.is_grad_enabled() and not _needs_graph((inputs, model_kwargs)):
            with torch.no_grad():
                return self._predict(inputs, model_kwargs, options)
        if self._calibration.watch is None and self.pipeline.rule is not None:
            self.pipeline.rule._require_fit()
        return self._result(self._run(inputs, model_kwargs, options.get("alpha")), options)

    def _result(self, ran: ModelOutput, options: dict[str, Any]) -> Any:
        """Turn the model's output into what a call gives."""
        raise NotImplementedError

    def _postprocess(self, output: Any, options: dict[str, Any]) -> Any:
        pipeline = self.pipeline
        if pipeline.head is not None:
            raise TypeError(
                "A head reads the model's features, which its output does not hold. Call the "
                "wrapper itself, or export it whole with to_onnx."
            )
        self._require_fit_parts()
        self._calibration.check(self.model, look=self.check_weights)
        # A list of arrays is a runtime's outputs, unless they are vectors: one for each sample.
        first = output[0] if isinstance(output, list) and output else None
        vectors = (
            getattr(first, "ndim", 0) == 1 and len(output) > 1 and not pipeline.task.regression
        )
        is_plain = vectors or isinstance(first, list | float | int)
        ran = pipeline.model_output(as_tensor(output, "output") if is_plain else output)
        if pipeline.task.regression:
            refuse_rounding(pipeline.call, ran.output, [])
        return self._result(ran._replace(output=ran.output.detach()), options)

    def _model_call(self, inputs: tuple[Any, ...], model_kwargs: dict[str, Any]) -> Call:
        """Read a call as a batch is read: NumPy arrays as tensors, a tokenizer's output by name."""
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            takes, named = Inputs(self._network().signature()), {**inputs[0], **model_kwargs}
            if set(takes.names) & set(inputs[0]) and takes.accept((), named):
                try:  # a model may take the mapping whole, although it has a key of that name
                    self._network().call(*copied((inputs, model_kwargs)))
                except Exception:
                    inputs, model_kwargs = (), named
        return from_arrays(inputs, model_kwargs, self.model)

    def _run(
        self, inputs: tuple[Any, ...], model_kwargs: dict[str, Any], alpha: float | None = None
    ) -> ModelOutput:
        """Check the calibration, and run the model as it was run during the fit."""
        calibration, model, pipeline = self._current(), self.model, self.pipeline
        if self.check_weights and torch.compiler.is_dynamo_compiling() and calibration.watch:
            _look_before_compiling(id(self))
            assert not calibration.watch.loaded_since  # the graph is compiled again once it is true
        calibration.check(model, look=self.check_weights, alpha=alpha)
        if not is_tracing():
            inputs, model_kwargs = self._model_call(inputs, model_kwargs)
        if "decoder_inputs" in pipeline.call:
            places = self._input_names()[: len(inputs)] if inputs else []
            require_decoder_inputs(
                [*places, *(k for k, v in model_kwargs.items() if v is not None)]
            )
        if is_tracing():
            return pipeline.run(self._network(), inputs, model_kwargs)
        if calibration.watch is None:
            return pipeline.run(self._network().with_callee(), inputs, model_kwargs)
        detector = calibration.watch.detector(model, checked=self.check_weights)
        start = time.perf_counter()
        ran = pipeline.run(self._network(detector.modules), inputs, model_kwargs)
        detector.checksums.allow_for(time.perf_counter() - start)
        if self.check_weights:
            detector.follow_own_moves()
        if pipeline.task.regression and "rounded" in calibration.record:
            warn(
                f"Intervals were cast to {calibration.record['rounded']} after the fit; fit again."
            )
        elif pipeline.task.regression:
            refuse_rounding(pipeline.call, ran.output, detector.half_dtypes)
        return ran

    def _difference(self) -> str | None:
        watch = self._calibration.watch
        return None if watch is None else watch.look_after_loading(self.model)

    def train(self: _Self, mode: bool = True) -> _Self:
        """Set the mode as any module does, but never call a ``train`` that runs a training.

        Args:
            mode: True for training mode. The wrapper predicts in eval mode either way.
        """
        self.pipeline.train(mode)
        switch_mode(self.model, mode)
        self.training = mode
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Wrapper":
        current, dtypes = self._current().watch and not self.stale, _dtypes(self.model)
        super()._apply(fn, recurse)
        tell_lightning_modules(self.model, fn)
        if device_of(self.model) == torch.device("meta"):
            self._calibration.clear()
            for part in self.pipeline.parts():
                part._fitted_for = None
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


def _needs_graph(call: Any) -> bool:
    """Tell whether an input requires grad. An exporter's graph is left as the caller has set it."""
    return is_exporting() or requires_grad(call)


def _dtypes(model: nn.Module) -> set[torch.dtype]:
    return {tensor.dtype for tensor in weights_of(model).values()}
