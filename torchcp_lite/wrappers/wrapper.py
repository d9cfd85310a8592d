"""The base of both wrappers: fitting, measuring, converting, and the check before each call."""

import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from .._binding.calibration import Calibration
from .._binding.conversion import ATOL, convert_model
from .._binding.fitting import CalibrationData, fit_to_model
from .._binding.records import Record
from .._data.batches import BatchFn, Call
from .._data.loaders import Loader, check_loader
from .._data.signature import Inputs
from .._errors import NotFittedError, StaleCalibrationError, warn
from .._fit.fitting import FitOptions
from .._fit.outputs import ModelOutput
from .._inputs.class_names import to_names
from .._inputs.containers import arguments_to_tensors, copied, requires_grad
from .._math.arrays import MAX_VALUES
from .._model.network import Model, Network, OutputFn, check_model, function_name
from .._model.side_effects import buffers_kept
from .._model.watch import Look, ModelWatch
from .._model.weights import weights_of
from .._running.calls import (
    call_record,
    refuse_logits_for_probabilities,
    refuse_rounding,
    run_model,
)
from .._running.class_order import check_class_order
from .._running.decoder_inputs import require_decoder_inputs
from .._running.given_inputs import (
    BATCH_SIZE,
    Given,
    InputBatches,
    as_loader,
    convert_arrays,
    refuse_reordered_columns,
)
from .._running.loader_outputs import LoaderOutputs
from .._running.process_group import plain_loader, require_one_model, runtime_for
from .._running.reader import Reader, ReadingNotice
from .._storage.fitted_module import FittedModule
from .._torch.modes import switch_mode
from .._torch.modules import device_of, update_lightning_modules
from .._torch.private import constant_when_compiled, is_exporting
from .._torch.tensors import HALF_DTYPES, ArrayLike, as_tensor, is_tracing
from ..calibration import Calibrator
from ..conformal import DriftMonitor
from .info import gist, info_of
from .json_results import to_records

_Self = TypeVar("_Self", bound="Wrapper")
#: Every wrapper by its ``id``, since code that runs while compiling takes only plain values.
_WRAPPERS: "weakref.WeakValueDictionary[int, Wrapper]" = weakref.WeakValueDictionary()


@constant_when_compiled
def _look_before_compiling(wrapper_id: int) -> None:
    """Check the model for changes while its call is compiled, since the compiled graph cannot.

    The decorator has ``torch.compile`` run this function at once, instead of tracing it.
    """
    wrapper = _WRAPPERS[wrapper_id]
    if wrapper._calibration.watch is not None and not is_exporting():
        wrapper._calibration.watch.prepare_for_compiling(wrapper.model)


class Wrapper(FittedModule):
    """A model and its :class:`Calibration`, as one module.

    ``WrapperWithFiles`` adds saving and loading, and the two public classes add what a call gives.
    """

    _has_rule: ClassVar[bool]
    #: The attributes that a pickle leaves out. ``_finish_loading`` makes the calibration anew.
    _unpickled = (*FittedModule._unpickled, "_calibration")
    check_weights = True
    #: What the user gave: an ``nn.Module``, any other callable, or None.
    model: Any

    def __init__(
        self,
        model: Model,
        calibration: Calibration,
        output_fn: OutputFn | None,
        check_weights: bool,
    ) -> None:
        super().__init__()
        check_model(model)
        if model is None and output_fn is not None:
            raise ValueError(
                "Got an output_fn but no model for it to call. Leave it out, and pass the outputs "
                "that it would give."
            )
        if output_fn is not None and not callable(output_fn):
            raise TypeError(f"output_fn must be a function of (model, *inputs), got {output_fn!r}.")
        # The pipeline comes first, so that a state which it refuses leaves the weights alone.
        self.pipeline = calibration.pipeline
        self.model = model
        self.output_fn = output_fn
        self.check_weights = bool(check_weights)
        self._calibration = calibration
        _WRAPPERS[id(self)] = self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("model", "output_fn") and "_calibration" in vars(self):
            # Another module is known by its weights, but nothing else would show this change.
            is_watched = name == "model" and self._has_module
            if not is_watched and self._calibration.is_bound and value != getattr(self, name):
                self.pipeline.mark_stale(f"{name} was changed after the fit")
        if name == "output_fn":
            self.pipeline.output_fn_name = function_name(value)
        super().__setattr__(name, value)

    def settings(self) -> dict[str, Any]:
        return {}

    @property
    def _has_module(self) -> bool:
        """Whether the model is an ``nn.Module``, and so has weights to watch."""
        return isinstance(self.model, nn.Module)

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
        if isinstance(sets, Mapping):  # a whole result
            sets = sets["sets"]
        members = as_tensor(sets, "sets")
        are_tokens = self.pipeline.class_axis == -1 and members.ndim > 2
        if not are_tokens:
            return to_names(members, self.class_names, probs)
        if probs is None:
            return [self.to_names(sequence) for sequence in members]
        return [self.to_names(*pair) for pair in zip(members, probs, strict=True)]

    def to_records(self, result: Any) -> list[dict[str, Any]]:
        """Give a dict for each sample of a result, in strict JSON, as a server would send it.

        A classifier's has the likeliest ``"label"``, its ``"probability"``, and the ``"set"`` with
        the likeliest first; all by name if there are ``class_names``. A regressor's has
        ``"prediction"``, which is a pair if the model gives one, ``"lower"`` and ``"upper"``. A
        rule that decides adds ``"accepted"`` or ``"flagged"``. A number that is not finite, such as
        an unbounded end, is None.

        Several targets or tokens give lists. With several labels, ``"label"`` lists those with a
        probability over a half. A detector's record is its dict, with lists. Masks are refused.

        Args:
            result: What a call of this wrapper, or its ``postprocess``, has returned.
        """
        return to_records(self.pipeline, result)

    @property
    def info(self) -> dict[str, Any]:
        """What this calibration is, in strict JSON values. ``print`` gives the gist.

        An entry is None where it does not apply, or where an older file does not say.

        - ``guarantee``, ``alpha``: The guarantee in a sentence, and the rule's miss rate.
        - ``problem``: Why a call would be refused, as after a change. There is no guarantee then.
        - ``thresholds``, ``groups``: The rule's ``threshold``, with None for an infinite one, and
          any groups in the order of its first axis. It is in the units of the score.
        - ``samples``: How many set the threshold or, without a rule, the calibrator.
        - ``learning_samples``: How many a calibrator, a head or a tuned score has learnt from.
        - ``parts``, ``class_names``: The rule and the other components as code, and the names.
        - ``from_logits``: False if the model gives probabilities.
        - ``model``, ``output_fn``: A digest of the module's weights that it belongs to, and that
          function's name.
        - ``fitted_on``: ``"model"`` if the last fit ran one, and else ``"outputs"``.
        - ``on_trust``: Whether it was put onto a module that no fit has run.
        - ``created``, ``version``, ``notes``: For a loaded file, when it was written (in UTC), by
          which version, and the notes that ``save_calibration`` was given.
        """
        problem = None
        try:
            self._require_fitted_parts()
            self._calibration.refuse_if_stale(self.model, self._look_at_calls)
        except (NotFittedError, StaleCalibrationError) as error:
            problem = str(error)
        return info_of(self._calibration, problem)

    def __str__(self) -> str:
        return "\n  ".join([type(self).__name__, *gist(self.info, self.model)])

    def fit(
        self: _Self,
        loader: Any,
        targets: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        batch_size: int = BATCH_SIZE,
        batch_fn: BatchFn | None = None,
        head_loader: Loader | Dataset[Any] | None = None,
        learn_share: float | None = None,
        max_values: int = MAX_VALUES,
        progress: bool = True,
        check_data: bool = True,
        sharded: bool | None = None,
    ) -> _Self:
        """Calibrate on samples that the model was not trained on. The model is left as it was.

        Call it as ``fit(inputs, targets)`` or as ``fit(loader)``. Without a model, the inputs are
        the model's **raw outputs**. A result's ``"logits"`` are calibrated already, and a fit on
        those gives a guarantee that is false.

        Args:
            loader: With ``targets``, the inputs: tensors, arrays or pandas objects. A tuple is
                several arguments and, for a module, a mapping is keywords. Without ``targets``, a
                ``Dataset``, or an iterable of batches: ``(*inputs, target, *extras)``, mappings or
                objects.
            targets: The truth for each of the inputs, in their order.
            groups: With inputs, an integer or a name for each, for a guarantee within each group.
            weights: With inputs, each one's weight for covariate shift, as for the rule.
            batch_size: For a ``Dataset``, and for a module's inputs. A function gets its inputs in
                one call.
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
        network = self._network()
        given = Given(loader, targets, groups, weights, batch_size, batch_fn)
        loader = as_loader(given, network, needs_targets=self.pipeline.needs_targets)
        if self.model is None and self._calibration.belongs_to_a_module:
            refuse_reordered_columns(given.data, call_record(self.pipeline))
        head_batches = None
        if head_loader is not None:
            head_batches = as_loader(Given(head_loader, batch_size=batch_size), network)
        notice = None
        if not isinstance(loader, InputBatches):
            notice = ReadingNotice(type(self).__name__, always=progress)
        runtime = runtime_for(network.model, loader, progress=progress, sharded=sharded)
        require_one_model(runtime, network.model)
        fit_to_model(
            self._calibration,
            network,
            runtime,
            CalibrationData(plain_loader(loader), plain_loader(head_batches), batch_fn),
            FitOptions(learn_share, max_values),
            notice=notice,
            check_weights=self.check_weights,
            check_data=check_data,
        )
        return self

    def evaluate(
        self,
        loader: Any,
        targets: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        batch_size: int = BATCH_SIZE,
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
            loader: With ``targets``, the inputs. Else a ``Dataset``, or an iterable of batches.
            targets: The truth for each of the inputs.
            groups: With inputs, each one's group, which adds the worst group's coverage.
            weights: With inputs, each one's weight, if ``fit`` had weights.
            batch_size: For a ``Dataset``, and for a module's inputs.
            batch_fn: Unpacks a batch, as in ``ConformalModel.fit``.
            progress: Show a progress bar.
            check_data: False skips the check of the order of the data set's classes.
            sharded: Whether each process reads its own share, as in ``ConformalModel.fit``.
        """
        from .._fit.evaluation import Evaluation  # it loads torchmetrics

        network = self._network()
        given = Given(loader, targets, groups, weights, batch_size, batch_fn)
        loader = as_loader(given, network, needs_targets=self.pipeline.needs_targets)
        runtime = runtime_for(network.model, loader, progress=progress, sharded=sharded)
        with runtime.failing_together():
            self._require_fitted_parts()
            check_loader(loader, "loader", self.pipeline.needs_targets)
        with runtime.failing_together():
            self._calibration.refuse_if_stale(self.model, self._look_at_calls)
            refuse_reordered_columns(given.data, call_record(self.pipeline))
        # The network is asked for again, since an inherited fit has only now said how to call it.
        reader = Reader(self.pipeline, self._network(), runtime, batch_fn, is_trained=True)
        loader = plain_loader(loader)
        if check_data:
            with runtime.failing_together():
                check_class_order(reader, loader)

        evaluation = Evaluation(self.pipeline)
        with runtime.evaluating(), buffers_kept(network.model):
            summary = evaluation.over(LoaderOutputs(reader, loader))
        if not summary.sums:
            raise ValueError(
                "The loader gave no samples to measure. A generator can be read only once."
            )
        return evaluation.values(summary)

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
        if not self._has_module:
            raise TypeError(
                "convert compares two modules, but this wrapper's model is no nn.Module. Load its "
                "calibration onto the module first."
            )
        if not (example_inputs or example_keywords):
            raise TypeError("convert got no inputs; pass a batch of them after the function.")
        self._require_fitted_parts()
        with torch.no_grad():
            call = self._read_call(example_inputs, example_keywords)
            self._run(*copied(call))  # it checks the model and the call
        model, calibration = convert_model(self._calibration, self._network(), function, call, atol)
        wrapper = self._around(model, calibration, self.output_fn, self.check_weights)
        wrapper.training = self.training
        return wrapper

    @classmethod
    def _around(
        cls: type[_Self],
        model: Model,
        calibration: Calibration,
        output_fn: OutputFn | None,
        check_weights: bool,
    ) -> _Self:
        """Make a wrapper of a model and a calibration that exists already."""
        wrapper = cls.__new__(cls)
        Wrapper.__init__(wrapper, model, calibration, output_fn, check_weights)
        if isinstance(model, nn.Module):
            calibration.pipeline.to(device_of(model))
        return wrapper

    # Whether it is fitted, and whether that still holds

    @property
    def stale(self) -> bool:
        """Whether the model, the calibrator, the head or the rule has changed since the fit.

        A function's weights are not watched. A file that was opened without its model cannot tell,
        and raises.
        """
        calibration = self._calibration_in_use()
        if calibration.staleness(self.model, Look.FULL) is not None:
            return True
        if self.model is None and calibration.belongs_to_a_module:
            raise TypeError(
                "stale compares a model's weights with those of the fit, but this calibration was "
                "opened without its model. Pass the model to load_calibration."
            )
        return False

    @property
    def _look_at_calls(self) -> Look:
        """How closely each call checks the model for changes."""
        if self.check_weights:
            return Look.QUICK
        return Look.NONE

    def _calibration_in_use(self) -> Calibration:
        """Give the calibration. If that is tied to no model yet, first let it inherit a fit.

        A rule or a calibrator that was fitted in another wrapper or callback remembers its model.
        """
        calibration = self._calibration
        # The watch notices changes of the model. It is None before a fit or a load.
        if calibration.watch is None and not torch.compiler.is_dynamo_compiling():
            calibration.inherit()
            calibration.adopt(Network.of(self.model, self.output_fn))
        return calibration

    def _require_fitted_parts(self) -> None:
        has_unfitted_part = any(part._learns and not part.fitted for part in self.pipeline.parts())
        if not self._calibration_in_use().is_bound and has_unfitted_part:
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit first.")

    # Predicting

    def _predict(
        self, inputs: tuple[Any, ...], model_kwargs: dict[str, Any], options: dict[str, Any]
    ) -> Any:
        """Give what a call gives. The model's arguments come apart from the rule's ``options``."""
        if torch.is_grad_enabled() and not _needs_graph((inputs, model_kwargs)):
            with torch.no_grad():
                return self._predict(inputs, model_kwargs, options)
        if self._calibration.watch is None and self.pipeline.rule is not None:
            self.pipeline.rule._require_fit()
        model_output = self._run(inputs, model_kwargs, options.get("alpha"))
        return self._result(model_output, options)

    def _result(self, model_output: ModelOutput, options: dict[str, Any]) -> Any:
        """Turn the model's output into what a call gives."""
        raise NotImplementedError

    def _run(
        self, inputs: tuple[Any, ...], model_kwargs: dict[str, Any], alpha: float | None = None
    ) -> ModelOutput:
        """Check the calibration, and run the model as it was run during the fit."""
        calibration = self._calibration_in_use()
        pipeline = calibration.pipeline
        watch = calibration.watch
        if not self._has_module:
            if self.model is None and (len(inputs) != 1 or model_kwargs):
                raise TypeError(
                    f"Got {len(inputs)} arguments and the keywords {list(model_kwargs)}; without a "
                    "model, pass only the outputs, by position. A pair of them goes in a tuple."
                )
            calibration.refuse_if_stale(self.model, Look.NONE)
            return self._run_outside(self._network(), (inputs, model_kwargs))
        if self.check_weights and watch is not None and torch.compiler.is_dynamo_compiling():
            _look_before_compiling(id(self))
            # Reading this flag makes it a guard of the graph. A load_state_dict sets it, and so has
            # the graph compiled again, and the model checked again.
            assert not watch.loaded_since_compiling
        calibration.refuse_if_stale(self.model, self._look_at_calls, alpha)

        call = (inputs, model_kwargs)
        if not is_tracing():
            call = self._read_call(inputs, model_kwargs)
        if "decoder_inputs" in call_record(pipeline):
            require_decoder_inputs(self._argument_names(call))
        if is_tracing():
            return run_model(pipeline, self._network(), call)
        if watch is None:
            return run_model(pipeline, self._network().with_sole_submodule(), call)
        return self._run_watched(watch, call)

    def _run_watched(self, watch: ModelWatch, call: Call) -> ModelOutput:
        """Run the model, keep its watch up to date, and check the precision of intervals."""
        pipeline = self.pipeline
        # The signs of change list the model's modules and 16-bit dtypes, which saves a walk here.
        signs = watch.signs(self.model, just_looked=self.check_weights)
        start = time.perf_counter()
        model_output = run_model(pipeline, self._network(signs.modules), call)
        # The longer the model runs, the more of its weights the next check may read.
        signs.checksums.add_model_time(time.perf_counter() - start)
        if self.check_weights:
            signs.follow_own_moves()
        if "on_trust" in call_record(pipeline):
            refuse_logits_for_probabilities(pipeline, model_output.output)
        if pipeline.task.regression:
            rounded_to = self._calibration.record.get("rounded")
            if rounded_to is None:
                refuse_rounding(call_record(pipeline), model_output.output, signs.half_dtypes)
            else:
                warn(f"Intervals were cast to {rounded_to} after the fit; fit again.")
        return model_output

    def _run_outside(self, network: Network, call: Call) -> ModelOutput:
        """Run a function, or take outputs as they come, and check the precision of intervals."""
        pipeline = self.pipeline
        refuse_reordered_columns(call, call_record(pipeline))
        model_output = run_model(pipeline, network, call)
        refuse_logits_for_probabilities(pipeline, model_output.output)
        if pipeline.task.regression:
            refuse_rounding(call_record(pipeline), model_output.output, half_dtypes=[])
        return model_output

    def _postprocess(self, output: Any, options: dict[str, Any]) -> Any:
        """Give a call's result for an output of the model that was computed elsewhere."""
        self._refuse_head()
        self._require_fitted_parts()
        self._calibration.refuse_if_stale(self.model, self._look_at_calls)
        model_output = self._run_outside(Network.of(None), ((output,), {}))
        return self._result(model_output._replace(output=model_output.output.detach()), options)

    def _refuse_head(self) -> None:
        """Raise if there is a head, where only a model's outputs are at hand."""
        if self.pipeline.head is not None:
            raise TypeError(
                "A head reads the model's features, which its output does not hold. Give the "
                "wrapper the nn.Module and call the wrapper itself, or export it with to_onnx."
            )

    def _network(self, modules: list[nn.Module] | None = None) -> Network:
        if not self._has_module:
            self._refuse_head()
            return Network.of(self.model, self.output_fn)
        record = call_record(self.pipeline)
        network = Network(self.model, self.output_fn, modules, record.get("submodule"))
        if "causal" in record:  # a causal language model, which needs its tokens' positions
            return network.with_backbones()
        return network

    def _read_call(self, inputs: tuple[Any, ...], model_kwargs: dict[str, Any]) -> Call:
        """Read a call as a batch is read: NumPy arrays as tensors, a tokenizer's output by name."""
        record = call_record(self.pipeline)
        if "converts_arrays" in record:
            refuse_reordered_columns((inputs, model_kwargs), record)
            inputs, model_kwargs = convert_arrays((inputs, model_kwargs), self.model)
        is_one_mapping = len(inputs) == 1 and isinstance(inputs[0], Mapping)
        if is_one_mapping and self._takes_as_keywords(inputs[0], model_kwargs):
            return arguments_to_tensors((), {**inputs[0], **model_kwargs}, self.model)
        return arguments_to_tensors(inputs, model_kwargs, self.model)

    def _takes_as_keywords(self, mapping: Mapping[str, Any], model_kwargs: dict[str, Any]) -> bool:
        """Tell whether the model takes a mapping's entries by name, and cannot take it whole.

        To find out the latter, it runs the model on a copy of the whole mapping.
        """
        inputs = Inputs(self._network().signature())
        names_an_argument = bool(set(inputs.names) & set(mapping))
        if not (names_an_argument and inputs.accept((), {**mapping, **model_kwargs})):
            return False
        try:
            self._network().call(*copied(((mapping,), model_kwargs)))
        except Exception:
            return True
        return False

    def _input_names(self) -> list[str]:
        """Name the model's positional arguments, as far as Python can tell."""
        return Inputs(self._network().signature()).positional

    def _argument_names(self, call: Call) -> list[str]:
        """Name the arguments that a call fills."""
        args, kwargs = call
        names = [name for name, value in kwargs.items() if value is not None]
        if args:
            names = self._input_names()[: len(args)] + names
        return names

    # As an nn.Module: modes, casts, saving and loading

    def train(self: _Self, mode: bool = True) -> _Self:
        """Set the mode as any module does, but never call a ``train`` that runs a training.

        Args:
            mode: True for training mode. The wrapper predicts in eval mode either way.
        """
        self.pipeline.train(mode)
        if self._has_module:
            switch_mode(self.model, mode)
        self.training = mode
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Wrapper":
        """Move or cast the wrapper, as for ``.to`` or ``.half``, and let the calibration follow."""
        if not self._has_module:
            super()._apply(fn, recurse)
            return self
        was_valid = self._calibration_in_use().is_bound and not self.stale
        dtypes_before = _dtypes(self.model)
        super()._apply(fn, recurse)
        update_lightning_modules(self.model, fn)
        if device_of(self.model) == torch.device("meta"):  # the weights' values are gone
            self._calibration.clear()
            for part in self.pipeline.parts():
                part._fitted_for = None
        elif was_valid:
            new_dtypes = _dtypes(self.model) - dtypes_before
            self._calibration.follow_cast(
                self.model, rounded=not new_dtypes.isdisjoint(HALF_DTYPES)
            )
        return self

    def _saved_metadata(self) -> dict[str, Any]:
        return self._calibration_in_use().saved_identity()

    def __getstate__(self) -> dict[str, Any]:
        # Unlike a state dict, a pickle keeps all that was read from a file or a checkpoint.
        calibration = self._calibration
        return {
            **super().__getstate__(),
            "inner": calibration.record.get("inner"),
            "file": calibration.record.get("file"),
            "is_inherited": calibration.is_inherited,
        }

    def _check_loaded(
        self, shapes: dict[str, list[int]], state: Mapping[str, Tensor], prefix: str
    ) -> None:
        """Allow a state with only the pipeline or only the model.

        If the two then do not belong together, the calibration is found to be stale.
        """

    def _finish_loading(self, *, unpickled: bool) -> None:
        _WRAPPERS[id(self)] = self
        # Loading has put the model's saved identity (see _saved_metadata) into fit_metadata. It
        # belongs in the calibration, so it is moved there.
        saved: Record = dict(self.fit_metadata)
        self.fit_metadata = {}
        of_a_pickle = {key: vars(self).pop(key, None) for key in ("inner", "file")}
        if isinstance(of_a_pickle["inner"], str):  # an older pickle has only the submodule's name
            of_a_pickle["inner"] = {"name": of_a_pickle["inner"]}
        if saved:  # else a partial load brought no header, and the old calibration goes on
            saved |= {key: value for key, value in of_a_pickle.items() if value}
            # A new object, so that a load which fails later on can put the old one back.
            self._calibration = Calibration(self.pipeline)
            self._calibration.bind_saved(saved)
            self._calibration.is_inherited = vars(self).pop("is_inherited", False)
        if not unpickled and self._has_module:
            self._calibration.adopt(Network(self.model, self.output_fn))
            self.pipeline.to(device_of(self.model))
            # The digests are taken now, and not at the first prediction.
            self._calibration.staleness(self.model, Look.AFTER_LOAD)


def _needs_graph(call: Call) -> bool:
    """Tell whether to leave gradients on: for an input that requires grad, or during an export."""
    return is_exporting() or requires_grad(call)


def _dtypes(model: nn.Module) -> set[torch.dtype]:
    return {tensor.dtype for tensor in weights_of(model).values()}
