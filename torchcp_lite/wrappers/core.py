"""A wrapper as a module: its state, and running its model with a check before each call."""

import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from .._binding.calibration import Calibration
from .._binding.records import Record
from .._data.batches import Call
from .._data.signature import Inputs
from .._errors import NotFittedError, warn
from .._fit.outputs import ModelOutput
from .._inputs.containers import arguments_to_tensors, copied, requires_grad
from .._model.network import Model, Network, OutputFn, check_model, function_name
from .._model.watch import Look, ModelWatch
from .._model.weights import weights_of
from .._running.calls import (
    call_record,
    refuse_logits_for_probabilities,
    refuse_rounding,
    run_model,
)
from .._running.decoder_inputs import require_decoder_inputs
from .._running.given_inputs import (
    convert_arrays,
    refuse_reordered_columns,
)
from .._storage.fitted_module import FittedModule
from .._torch.modes import switch_mode
from .._torch.modules import device_of, update_lightning_modules
from .._torch.private import constant_when_compiled, is_exporting
from .._torch.tensors import HALF_DTYPES, is_tracing

_Self = TypeVar("_Self", bound="WrapperCore")
#: Every wrapper by its ``id``, since code that runs while compiling takes only plain values.
_WRAPPERS: "weakref.WeakValueDictionary[int, WrapperCore]" = weakref.WeakValueDictionary()


@constant_when_compiled
def _look_before_compiling(wrapper_id: int) -> None:
    """Check the model for changes while its call is compiled, since the compiled graph cannot.

    The decorator has ``torch.compile`` run this function at once, instead of tracing it.
    """
    wrapper = _WRAPPERS[wrapper_id]
    if wrapper._calibration.watch is not None and not is_exporting():
        wrapper._calibration.watch.prepare_for_compiling(wrapper.model)


class WrapperCore(FittedModule):
    """A model and its :class:`Calibration`, as one module.

    ``Wrapper`` adds fitting and measuring, ``WrapperWithFiles`` saving and loading, and the two
    public classes add what a call gives.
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
        WrapperCore.__init__(wrapper, model, calibration, output_fn, check_weights)
        if isinstance(model, nn.Module):
            calibration.pipeline.to(device_of(model))
        return wrapper

    # Whether it is fitted, and whether that still holds

    @property
    def stale(self) -> bool:
        """Whether the model, the calibrator, the head or the rule has changed since the fit.

        It cannot see the weights behind a function. If a module's calibration was loaded without
        the module, it raises a ``TypeError``.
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "WrapperCore":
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
