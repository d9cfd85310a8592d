"""What follows the network, in wrappers and callbacks: a head or a calibrator, then a rule."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypedDict, cast

import torch
from torch import Tensor

from .._errors import NotFittedError, StaleCalibrationError
from .._inputs.arguments import check_class_axis, check_instance
from .._inputs.boxes import holds_boxes
from .._inputs.class_names import check_names
from .._inputs.containers import with_tensors
from .._inputs.precision import Precision
from .._inputs.samples import Samples
from .._model.network import Network
from .._running.texts import TextRecord
from .._storage import older_formats
from .._storage.fitted_module import FittedModule
from .._tasks.base import PADDING, Task
from .._tasks.classes import Classes
from .._torch.tensors import as_tensor, is_tracing, on_device_of
from ..calibration import Calibrator
from ..conformal import DriftMonitor, Rule
from ..conformal.horizons import with_horizon
from ..conformal.split.predictive import PredictiveDistribution
from ..heads import QuantileHead
from ..scores import RegressionScore, Residual
from .inverse_transform import InverseTransform
from .outputs import ModelOutput, find_output
from .parts import check_parts, check_token_parts, check_transformable
from .units import Units

POINT = Residual()  # reads what a head is given


class CallRecord(TypedDict, total=False):
    """How the model was called during a fit, which is how it must be called when serving."""

    #: The dtype of its output, if a rule read that, and the 16-bit types of its weights.
    dtype: str | None
    precision: list[str]
    #: The name of the ``output_fn``, if it has one.
    output_fn: str
    #: The submodule that was called, in a model without ``forward``.
    submodule: str
    #: Its arguments that are named like a rule's: the position, and whether the rule got it too.
    model_arguments: dict[str, list[Any]]
    #: Whether it is an encoder-decoder that was given its decoder's input.
    decoder_inputs: bool
    #: What its texts were like, if it was given ``input_ids``.
    texts: TextRecord
    #: Whether it holds a causal language model, which was given its tokens' positions.
    causal: bool
    #: The ``names`` of the classes and the ``pad_token_id`` in its Hugging Face config.
    config: dict[str, Any]


class Pipeline(FittedModule):
    """What follows the model: a head or a calibrator, then a rule. It does not hold the model.

    Those three are its parts. Without any, it hands outputs and targets on as they come.
    """

    _unpickled = (*FittedModule._unpickled, "task", "_adapts")
    #: Those that were given, or else those of a loaded state. They are saved with the fit.
    class_names: list[str] | None = None
    #: The model's. The parts always get the classes on the second axis.
    class_axis = 1
    inverse_transform: InverseTransform | None = None
    #: The name of its owner's ``output_fn``, which must be that of a fit that is loaded.
    output_fn_name: str | None = None

    def __init__(
        self,
        rule: Rule | None = None,
        calibrator: Calibrator | None = None,
        head: QuantileHead | None = None,
        from_logits: bool = True,
        uses_output_fn: bool = False,
        drift: DriftMonitor | None = None,
        class_axis: int = 1,
        inverse_transform: Any = None,
    ) -> None:
        super().__init__()
        check_parts(rule, calibrator, head, from_logits)
        if inverse_transform is not None:
            check_transformable(rule)
            self.inverse_transform = InverseTransform.read(inverse_transform)
        self.class_axis = check_class_axis(class_axis)
        if self.class_axis == -1:
            check_token_parts(rule, drift)
            own = None if calibrator is None else calibrator.task.ignore_index
            mark = PADDING if own is None else own
            if rule is not None:
                rule = rule._with_padding(mark)
            elif calibrator is not None:
                calibrator = calibrator._for_task(replace(calibrator.task, ignore_index=mark))
        if calibrator is not None and rule is not None:
            calibrator = calibrator._for_task(rule.task)
        self.rule, self.calibrator, self.head = rule, calibrator, head
        if drift is not None:
            check_instance(drift, "drift", DriftMonitor, "DriftMonitor()")
        self.drift = drift
        self.from_logits, self.uses_output_fn = bool(from_logits), uses_output_fn
        self._read_parts()
        self.task.check_options(
            calibrator,
            drift=drift is not None,
            class_axis=class_axis == -1,
            from_logits=not from_logits,
        )

    def parts(self) -> list[FittedModule]:
        """List the rule, the calibrator and the head, where present."""
        return [part for part in (self.rule, self.calibrator, self.head) if part is not None]

    def _read_parts(self) -> None:
        """Work out the task, once. Either part may have been given the ``ignore_index``."""
        rule, calibrator = self.rule, self.calibrator
        marks = [getattr(part, "ignore_index", None) for part in self.parts()]
        padding = PADDING if self.class_axis == -1 and rule is None else None
        mark = next((mark for mark in marks if mark is not None), padding)
        task = Task() if calibrator is None else calibrator.task
        self.task: Task = replace(
            task if rule is None else rule.task, ignore_index=mark, class_axis=self.class_axis
        )
        self._adapts = rule is not None and rule._adapts

    def _loaded(self, *, unpickled: bool) -> None:
        if not hasattr(self, "drift"):  # an older pickle
            vars(self)["drift"] = None
        self._read_parts()
        self.fit_metadata.pop("class_names", None)  # a pickle has them twice
        super()._loaded(unpickled=unpickled)

    def name_classes(self, names: Any) -> None:
        """Check and keep the user's ``class_names``."""
        self.class_names = check_names(names)
        self.task.check_names(self.class_names)

    def _saved_metadata(self) -> dict[str, Any]:
        saved = super()._saved_metadata()
        return {**saved, "class_names": self.class_names} if self.class_names else saved

    def other_names(self, facts: Mapping[str, Any]) -> str | None:
        """Say whether a saved fit has other class names, or an ``output_fn`` of another name."""
        given = {"class_names": self.class_names, "output_fn": self.output_fn_name}
        odd = [key for key, name in given.items() if name and facts.get(key, name) != name]
        return f"{odd[0]} was {facts[odd[0]]} and is {given[odd[0]]}" if odd else None

    def _adopt(self, header: dict[str, Any], state: Mapping[str, Tensor], prefix: str) -> None:
        if difference := self.other_names(header["facts"]):
            raise ValueError(
                f"This state was saved with other settings: {difference}. Build the object as it "
                "was saved: with the same class_names or none, and an output_fn of the same name."
            )
        saved = header["facts"].pop("class_names", None)
        super()._adopt(header, state, prefix)
        self.class_names = self.class_names or saved

    @property
    def call(self) -> CallRecord:
        """How the model was called during the fit. It is saved with the parts."""
        return cast("CallRecord", self.fit_metadata)

    @property
    def seed(self) -> int:
        """What seeds the splits and samples."""
        return 0 if self.rule is None else self.rule.seed

    def rule_options(self, groups: Any, weights: Any) -> dict[str, Any]:
        """Pick what the rule takes of a batch. Groups that its fit lacked are for metrics alone."""
        grouped = self.rule is not None and self.rule._takes_groups
        return (
            {} if self.rule is None else {"groups": groups if grouped else None, "weights": weights}
        )

    def run(self, network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelOutput:
        """Run the network, with features if the head needs them. Intervals never use autocast."""
        exact = self.task.regression and not older_formats.used_autocast(self.fit_metadata)
        call = network.call_without_autocast if exact else network.call
        if self.head is None:
            return self.model_output(call(args, kwargs))
        return network.run_with_features(lambda: self.read(call(args, kwargs)), self.layer)

    def model_output(self, output: Any) -> ModelOutput:
        """Read what the model gave, and keep a detector's own dicts beside the tensor."""
        if not isinstance(output, Tensor) and holds_boxes(output):
            return ModelOutput(self.read(output), detections=output)
        return ModelOutput(self.read(output))

    @property
    def layer(self) -> str | None:
        """The layer that feeds the head, where that is known."""
        given = None if self.head is None else self.head.layer
        layer: str | None = self.fit_metadata.get("layer", given)
        return layer

    def read(self, output: Any) -> Tensor:
        """Turn what the model gave into the tensor that the parts take."""
        if not isinstance(output, Tensor) and not is_tracing():
            output = with_tensors(output)
        if self.rule is not None and not isinstance(output, Tensor):
            output = (self.rule.score if self.head is None else POINT)._from_model(output)
        found = find_output(output)
        if not self.task.regression or self.rule is None:
            return found
        return self.rule._without_unit_axis(found)

    def in_layout(self, rows: Samples) -> Samples:
        """Bring a batch's outputs and targets into the form that the parts take."""
        rule = self.rule
        rows = self.task.in_layout(rows, own_loss=rule is not None and rule._has_own_loss)
        horizon = self._lacking_horizon(rows.output)
        if horizon is None or rows.target.ndim < 2:
            return rows
        target = with_horizon(rows.target.double(), horizon, math.nan)
        return replace(rows, output=with_horizon(rows.output, horizon, 1.0), target=target)

    def _lacking_horizon(self, output: Tensor) -> int | None:
        """Give the fit's longest horizon, if a forecast is shorter and may be."""
        if not self.task.regression or self.rule is None:
            return None
        horizon = self.rule._longest_horizon
        if horizon is None or output.ndim < 2 or output.shape[1] >= horizon:
            return None
        return horizon

    def logits(self, output: Tensor) -> Tensor:
        """Give the network's own logits, before any calibrator."""
        return output if self.from_logits else self.task.to_logits(output)

    def refined(self, output: Tensor, features: Tensor | None) -> Tensor:
        """Give what the rule sees: calibrated logits, or the head's outer quantiles."""
        head, calibrator = self.head, self.calibrator
        if head is not None:
            quantiles = head(features, output)
            return torch.stack([quantiles[..., 0], quantiles[..., -1]], dim=-1)
        logits = self.logits(output)
        return logits if calibrator is None else self.task.calibrated(calibrator, logits)

    def for_rule(self, output: Tensor, refined: Tensor) -> Tensor:
        """Give ``refined`` back the model's masks, which the calibrator has lifted."""
        calibrator = self.calibrator
        return (
            refined if calibrator is None else calibrator._with_masks(self.logits(output), refined)
        )

    def forward(self, output: Tensor, features: Tensor | None, **options: Any) -> dict[str, Tensor]:
        """Give a wrapper's result for a network's output; ``options`` go to the rule."""
        horizon = self._lacking_horizon(output)
        if horizon is not None:
            whole = self.forward(with_horizon(output, horizon, 1.0), features, **options)
            return {key: value[:, : output.shape[1]] for key, value in whole.items()}
        refined = self.refined(as_tensor(output, "output"), features)
        answer, rule = self.task.result_entries(output, refined), self.rule
        if rule is not None:
            key = rule.answer_key or self.task.region_key
            answer[key] = self._rule_result(rule, output, refined, options)
        if (units := self.units(output)) is not None:
            intervals = units.intervals(answer["intervals"])
            answer = {"prediction": units.prediction(), "intervals": intervals}
        if refined.device == output.device:
            return answer
        return {key: on_device_of(output, value) for key, value in answer.items()}

    @property
    def converts_logits(self) -> bool:
        """Whether a classifier's output is converted or calibrated before the rule gets it."""
        is_classifier = isinstance(self.task, Classes)
        return is_classifier and (self.calibrator is not None or not self.from_logits)

    def _rule_result(
        self, rule: Rule, output: Tensor, refined: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """Give the rule's result. ``refined`` is what became of ``output`` before the rule."""
        precision = Precision.saved_in(self.fit_metadata)
        if precision is None or precision.is_full_like(output):
            return rule._in_layout(self.for_rule(output, refined), **options)

        def result(given: Tensor, u: Any) -> Tensor:
            logits = refined if given is output else self.refined(given, None)
            return rule._in_layout(self.for_rule(given, logits), **{**options, "u": u})

        return rule._at_precision(precision, result, output, options.get("u"))

    def units(self, output: Tensor, target: Tensor | None = None) -> Units | None:
        """Give the way to the user's units, if they differ. A fit passes ``target``."""
        if self.inverse_transform is None or self.rule is None:
            return None
        score = cast("RegressionScore", self.rule.score)
        reader = score if self.head is None else POINT
        output = as_tensor(output, "output")
        fit = self.fit_metadata.get("units")
        if fit is None and target is None:
            raise NotFittedError("inverse_transform is checked at fit. Call this wrapper's fit.")
        fit = fit or {"column": target is not None and target.shape[1:] == (1,)}
        return Units(self.inverse_transform, output, reader, score, self.task, fit)

    def in_user_units(self, rows: Samples) -> Samples:
        """Map a regressor's predictions and targets through the ``inverse_transform``."""
        units = self.units(rows.output, rows.target)
        if units is None:
            return rows
        return replace(rows, output=units.prediction(), target=units.targets(rows.target))

    def distribution(
        self, output: Tensor, features: Tensor | None, **options: Any
    ) -> PredictiveDistribution:
        """Give the rule's predictive distribution, in the user's units."""
        refined = self.refined(as_tensor(output, "output"), features)
        found: PredictiveDistribution = cast("Any", self.rule).distribution(
            on_device_of(output, refined), **options
        )
        units = self.units(output)
        return (
            found
            if units is None
            else found.in_units(units.score._clipped, units.mapped, units.fit["sign"])
        )

    def own_monitor(self) -> DriftMonitor | None:
        """Give the drift monitor, unless another pipeline has fitted that object since."""
        own = self.fit_metadata.get("drift")
        if own is not None and self.drift and self.drift._mark not in (None, own):
            raise StaleCalibrationError(
                "This DriftMonitor was fitted again elsewhere, and would compare these outputs "
                "with another model's. Give each wrapper or callback its own, and fit again."
            )
        return self.drift

    @property
    def needs_targets(self) -> bool:
        """Whether a batch without targets is of no use."""
        learns = self.calibrator is not None and self.calibrator.learns
        return learns or self.rule is None or self.rule._needs_targets

    @property
    def takes_any_scale(self) -> bool:
        """Whether the first part is right for any increasing score, and not only for logits."""
        first = self.rule if self.calibrator is None else self.calibrator
        return first is not None and first._takes_any_scale

    @property
    def needs_unseen_samples(self) -> bool:
        """Whether it has a part that must not see the rows which the others learnt from."""
        return self.rule is not None or self.drift is not None

    def copy(self, *shared: object) -> "Pipeline":
        """Copy all but ``shared`` and a user's functions, which may be a model's methods."""
        shared = (*shared, getattr(self.rule, "loss", None), self.inverse_transform)
        with torch.inference_mode(False):  # or no later call with gradients could use its buffers
            return copy.deepcopy(self, {id(item): item for item in shared})
