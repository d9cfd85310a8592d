"""The base of both wrappers: fitting, and the check before each call."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from .._core.checks import check_instance
from .._core.class_names import to_names
from .._core.errors import inform, warn
from .._core.kernels import MAX_VALUES
from .._core.modules import clear_caches, device_of
from .._core.state import FittedModule
from .._core.tensors import ArrayLike, as_tensor, is_tracing
from .._engine.batches import Batch, BatchFn, from_array
from .._engine.binding import Binding
from .._engine.fingerprint import Identifier, Identity, weights_of
from .._engine.fitting import FitOptions, check_loaders, fit_pipeline
from .._engine.loaders import Loader
from .._engine.network import ModelOutput, Network, OutputFn, sole_predictor
from .._engine.pipeline import Pipeline
from .._engine.precision import HALF
from .._engine.reader import Reader
from .._engine.tokens import require_decoder_inputs
from .._engine.unpacking import Inputs
from ..calibration import Calibrator
from ..conformal import DriftMonitor

_Self = TypeVar("_Self", bound="Wrapper")


class Wrapper(FittedModule):
    """A model, a pipeline, and the binding between them."""

    _has_rule: ClassVar[bool]
    _unpickled = (*FittedModule._unpickled, "_binding")
    _binding: Binding | None = None
    check_weights = True
    #: The submodule that alone predicts, where a callback has seen that.
    inner: str | None = None

    def __init__(
        self, model: nn.Module, pipeline: Pipeline, output_fn: OutputFn | None, check_weights: bool
    ) -> None:
        super().__init__()
        check_instance(model, "model", nn.Module, "your trained network")
        if output_fn is not None and not callable(output_fn):
            raise TypeError(f"output_fn must be a function of (model, *inputs), got {output_fn!r}.")
        # The pipeline comes first, so that a state which it refuses leaves the weights alone.
        self.pipeline, self.model, self.output_fn = pipeline, model, output_fn
        self.check_weights = bool(check_weights)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "output_fn" and self._binding is not None and value != self.output_fn:
            self.pipeline.fit_metadata["stale"] = "output_fn was changed after the fit"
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
    ) -> _Self:
        """Calibrate on rows that the model has never learnt from. The model is left as it was.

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
        """
        options = FitOptions(learn_share, max_values)
        check_loaders(self.pipeline, loader, head_loader, options)
        submodule = self.pipeline.fit_metadata.get("submodule")
        submodule = submodule or sole_predictor(self.model, self.output_fn)
        network = Network(self.model, self.output_fn, submodule=submodule)
        reader = Reader(network, batch_fn, progress, self.pipeline)

        def report(batch: Batch) -> None:
            if progress or batch.unused_fields:
                inform(f"{type(self).__name__} reads {batch.in_words()}.")

        reader.report = report
        clear_caches(self.model)
        identifier = Identifier(self.model)
        fit_pipeline(self.pipeline, reader.source(loader), reader.head_source(head_loader), options)
        self._bind(identifier.identity())
        self.inner = None
        if reader.alignment is not None and reader.alignment.problem:
            warn(reader.alignment.problem)
        return self

    def _bind(self, identity: Identity) -> None:
        """Tie the fit to the model, which has this identity, and move it to the model's device."""
        self._binding = Binding(self.pipeline, identity, self.model)
        self.pipeline.to(device_of(self.model))

    def _bound(self) -> Binding | None:
        if self._binding is None and not torch.compiler.is_dynamo_compiling():
            self._binding = Binding.inherited(self.pipeline)
        return self._binding

    @property
    def stale(self) -> bool:
        """Whether the model or a part is other than at the fit."""
        binding = self._bound()
        return bool(binding and (binding.parts_problem() or binding.model_difference(self.model)))

    def answer(
        self, inputs: tuple[Any, ...], model_kwargs: dict[str, Any], options: dict[str, Any]
    ) -> Any:
        """What a call gives, with the model's arguments and the rule's apart."""
        raise NotImplementedError

    def input_names(self) -> list[str]:
        """The names of the model's positional arguments, as far as Python can tell."""
        submodule = self.pipeline.fit_metadata.get("submodule")
        return Inputs(Network(self.model, self.output_fn, None, submodule).signature()).positional

    def _run(self, inputs: tuple[Any, ...], model_kwargs: dict[str, Any]) -> ModelOutput:
        binding, model, pipeline = self._bound(), self.model, self.pipeline
        if binding is not None:
            binding.require(model, look=self.check_weights)
        submodule = pipeline.fit_metadata.get("submodule")
        if "decoder_inputs" in pipeline.fit_metadata:
            places = self.input_names()[: len(inputs)] if inputs else []
            require_decoder_inputs(
                [*places, *(k for k, v in model_kwargs.items() if v is not None)]
            )
        if is_tracing():
            return pipeline.run(
                Network(model, self.output_fn, None, submodule), inputs, model_kwargs
            )
        # NumPy arrays are taken here as they are in batches.
        inputs = tuple(from_array(value, model) for value in inputs)
        model_kwargs = {key: from_array(value, model) for key, value in model_kwargs.items()}
        if binding is None:
            submodule = submodule or sole_predictor(model, self.output_fn)
            return pipeline.run(
                Network(model, self.output_fn, None, submodule), inputs, model_kwargs
            )
        signs = binding.watch.signs(model, checked=self.check_weights and not pipeline.adapts)
        ran = pipeline.run(
            Network(model, self.output_fn, signs.modules, submodule), inputs, model_kwargs
        )
        binding.warn_if_coarser(ran.output, signs.half_dtypes)
        return ran

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Wrapper":
        binding, dtypes = None if self.stale else self._bound(), _dtypes(self.model)
        super()._apply(fn, recurse)
        if device_of(self.model) == torch.device("meta"):
            self._binding = None
            for part in self.pipeline.parts():
                part.fitted_for = None
        elif binding is not None:
            rounding = (_dtypes(self.model) - dtypes) & set(HALF)
            self._binding = binding.after_conversion(self.model, rounding)
        return self

    def _saved_metadata(self) -> dict[str, Any]:
        binding = self._bound()
        return {"weights": None} if binding is None else binding.saved()

    def _check_loaded(
        self, shapes: dict[str, list[int]], state: Mapping[str, Tensor], prefix: str
    ) -> None:
        """A state may hold the pipeline or the model alone; the binding then notices."""

    def _loaded(self, *, unpickled: bool) -> None:
        identity, self.fit_metadata = self.fit_metadata, {}
        if identity:  # else a partial load brought no header, and the old binding goes on
            self._binding = identity["weights"] and Binding(self.pipeline, identity)
        if not unpickled:
            self.pipeline.to(device_of(self.model))
            if self._binding is not None:  # hashes now, and not at the first prediction
                self._binding.model_difference(self.model)


def _dtypes(model: nn.Module) -> set[torch.dtype]:
    return {tensor.dtype for tensor in weights_of(model).values()}
