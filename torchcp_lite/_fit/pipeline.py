"""The pipeline, which turns a model's output into the result that a user gets."""

import copy
import math
import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from .._errors import NotFittedError, StaleCalibrationError
from .._inputs.arguments import check_class_axis, check_instance
from .._inputs.boxes import holds_boxes
from .._inputs.class_names import check_names
from .._inputs.containers import is_pandas, outline, output_to_tensors
from .._inputs.frames import output_table, refuse_reordered
from .._inputs.precision import Precision
from .._inputs.samples import Samples
from .._storage.fitted_module import FitMetadata, FittedModule
from .._tasks.base import PADDING, Task
from .._tasks.classes import Classes
from .._torch.tensors import NUMERIC_KINDS, as_tensor, is_tracing, on_device_of
from ..calibration.base import Calibrator
from ..conformal.base import Rule
from ..conformal.drift.monitor import DriftMonitor
from ..conformal.horizons import with_horizon
from ..conformal.split.distribution import ConformalDistribution
from ..conformal.split.predictive import PredictiveDistribution
from ..heads import QuantileHead
from ..scores.bands import RegressionScore
from ..scores.base import Score
from ..scores.intervals import Residual
from .inverse_transform import InverseTransform
from .outputs import ModelOutput, SeveralOutputsError, find_output
from .parts import check_parts, check_token_parts, check_transformable
from .units import Units, UnitsFit

_POINT_SCORE = Residual()


class PipelineMetadata(FitMetadata, total=False):
    """The plain values of a pipeline's fit. A ``CallRecord`` is stored in the same dict."""

    #: The name of the layer whose input the head has learnt from.
    layer: str | None
    #: What is known of the ``inverse_transform``.
    units: UnitsFit
    #: A checksum of the drift monitor's fit, which shows if the monitor is fitted again elsewhere.
    drift: int | None
    #: The ``Precision`` of the model's outputs, if the rule gets them only after a conversion.
    output_precision: list[Any]
    #: How many samples the calibrator, the head or the score has learnt from.
    learnt_from: int
    #: Only a saved state has this key. A live pipeline has the attribute ``class_names`` instead.
    class_names: list[str]


class Pipeline(FittedModule):
    """What follows a model: a head or a calibrator, then a rule. It knows no model.

    Those three are its parts. The head or the calibrator turns the model's output into the
    *refined* output, which is what the rule sees. Without any parts, it hands outputs and targets
    on as they come.
    """

    fit_metadata: PipelineMetadata
    _unpickled = (*FittedModule._unpickled, "task", "_adapts")
    #: The names that the user gave, or else those of a loaded state. They are saved with the fit.
    class_names: list[str] | None = None
    #: Where the model has its classes. The parts always get them on the second axis.
    class_axis = 1
    inverse_transform: InverseTransform | None = None
    #: The name of the ``output_fn`` of the wrapper or callback that holds this pipeline. Loading
    #: refuses a state that was fitted with an ``output_fn`` of another name.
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
        if self.class_axis == -1:  # the outputs are (N, tokens, classes)
            check_token_parts(rule, drift)
            rule, calibrator = _for_tokens(rule, calibrator)
        if calibrator is not None and rule is not None:
            calibrator = calibrator._for_task(rule.task)
        if drift is not None:
            check_instance(drift, "drift", DriftMonitor, "DriftMonitor()")

        self.rule = rule
        self.calibrator = calibrator
        self.head = head
        self.drift = drift
        self.from_logits = bool(from_logits)
        self.uses_output_fn = uses_output_fn
        self._take_task_from_parts()
        self.task.check_options(
            calibrator,
            drift=drift is not None,
            class_axis=class_axis == -1,
            from_logits=not from_logits,
        )

    def _take_task_from_parts(self) -> None:
        task = Task()
        if self.rule is not None:
            task = self.rule.task
        elif self.calibrator is not None:
            task = self.calibrator.task
        self.task: Task = replace(task, ignore_index=self._padding(), class_axis=self.class_axis)
        self._adapts = self.rule is not None and self.rule._adapts

    def _padding(self) -> int | None:
        """Find the ``ignore_index``, which the rule or the calibrator may have been given."""
        for part in (self.rule, self.calibrator):
            if part is not None and part.ignore_index is not None:
                return part.ignore_index
        if self.class_axis == -1 and self.rule is None:  # a rule got its padding in _for_tokens
            return PADDING
        return None

    def name_classes(self, names: Any) -> None:
        """Check and keep the user's ``class_names``."""
        self.class_names = check_names(names)
        self.task.check_names(self.class_names)

    def copy(self, *shared: object) -> "Pipeline":
        """Make a deep copy that shares the objects in ``shared`` with this pipeline.

        A user's loss and ``inverse_transform`` are shared too, since they may be a model's methods.
        """
        shared = (*shared, getattr(self.rule, "loss", None), self.inverse_transform)
        with torch.inference_mode(False):  # or no later call with gradients could use its buffers
            return copy.deepcopy(self, {id(item): item for item in shared})

    # What the parts need

    def parts(self) -> list[FittedModule]:
        """List the rule, the calibrator and the head, where present."""
        return [part for part in (self.rule, self.calibrator, self.head) if part is not None]

    @property
    def seed(self) -> int:
        """The seed of a fit's splits and draws."""
        if self.rule is None:
            return 0
        return self.rule.seed

    @property
    def calibrator_learns(self) -> bool:
        """Whether there is a calibrator that needs samples to learn from."""
        return self.calibrator is not None and self.calibrator.learns

    @property
    def needs_targets(self) -> bool:
        """Whether a batch without targets is of no use."""
        return self.calibrator_learns or self.rule is None or self.rule._needs_targets

    @property
    def needs_unseen_samples(self) -> bool:
        """Whether a rule or a monitor is to be fitted, on samples that nothing has learnt from."""
        return self.rule is not None or self.drift is not None

    @property
    def takes_any_scale(self) -> bool:
        """Whether the first part is right for any increasing score, and not only for logits."""
        if self.calibrator is not None:
            return self.calibrator._takes_any_scale
        return self.rule is not None and self.rule._takes_any_scale

    @property
    def converts_logits(self) -> bool:
        """Whether a classifier's output is converted or calibrated before the rule gets it."""
        is_classifier = isinstance(self.task, Classes)
        return is_classifier and (self.calibrator is not None or not self.from_logits)

    @property
    def output_score(self) -> Score:
        """The score that can read the model's own output.

        That is the rule's score, unless there is a head: then the rule reads the head's quantiles,
        and the model gives a point prediction.
        """
        assert self.rule is not None
        if self.head is None:
            return self.rule.score
        return _POINT_SCORE

    @property
    def layer(self) -> str | None:
        """The name of the layer that feeds the head: that of the fit, or else the one given."""
        if self.head is None:
            return None
        return self.fit_metadata.get("layer", self.head.layer)

    @property
    def n_learnt_from(self) -> int | None:
        """How many samples the parts learnt from; None if none did, or for an older fit."""
        return self.fit_metadata.get("learnt_from")

    def rule_options(self, groups: Any, weights: Any) -> dict[str, Any]:
        """Pick what the rule takes of a batch's groups and weights, as keyword arguments."""
        if self.rule is None:
            return {}
        if not self.rule._takes_groups:  # fitted without groups, so only metrics use them
            groups = None
        return {"groups": groups, "weights": weights}

    def own_monitor(self) -> DriftMonitor | None:
        """Give the drift monitor, and raise if another pipeline has fitted that object since."""
        mark = self.fit_metadata.get("drift")
        if mark is not None and self.drift is not None and self.drift._mark not in (None, mark):
            raise StaleCalibrationError(
                "This DriftMonitor was fitted again elsewhere, and would compare these outputs "
                "with another model's. Give each wrapper or callback its own, and fit again."
            )
        return self.drift

    # From a model's output to a result

    def model_output(self, output: Any) -> ModelOutput:
        """Read what the model gave, and keep a detector's own dicts beside the tensor."""
        if not isinstance(output, Tensor) and holds_boxes(output):
            return ModelOutput(self.output_tensor(output), detections=output)
        return ModelOutput(self.output_tensor(output))

    def outside_output(self, output: Any) -> ModelOutput:
        """Read an output that no module gave, which may also be a pandas object or a plain list."""
        if isinstance(output, dict) and _is_a_result(output):
            raise ValueError(
                "Got a wrapper's result, which is calibrated already; expected the model's "
                "raw output. Run the model yourself, and log and pass what it gives."
            )
        if self.class_names:
            refuse_reordered(output, [self.class_names])
        may_be_text = isinstance(output, np.ndarray) and output.dtype.kind not in NUMERIC_KINDS
        if may_be_text or is_pandas(output) or _is_list_of_samples(output, self.task):
            output = output_table(output)
        try:
            return self.model_output(output)
        except SeveralOutputsError:  # its advice is an output_fn, which is for a module
            raise SeveralOutputsError(
                f"The output is {outline(output)}; expected one tensor or array. Join batches with "
                "torch.cat and samples with torch.stack. Of several outputs, pick the prediction."
            ) from None

    def output_tensor(self, output: Any) -> Tensor:
        """Turn what the model gave into the tensor that the parts take."""
        if not isinstance(output, Tensor) and not is_tracing():
            output = output_to_tensors(output)
        if self.rule is not None and not isinstance(output, Tensor):
            output = self.output_score._from_model(output)
        tensor = find_output(output)
        if self.task.regression and self.rule is not None:
            return self.rule._without_unit_axis(tensor)
        return tensor

    def in_layout(self, samples: Samples) -> Samples:
        """Bring a batch's outputs and targets into the form that the parts take."""
        own_loss = self.rule is not None and self.rule._has_own_loss
        samples = self.task.in_layout(samples, own_loss=own_loss)
        horizon = self._horizon_to_fill(samples.output)
        if horizon is None or samples.target.ndim < 2:
            return samples
        # Lengthen a short forecast to the fit's horizon. The added targets are NaN, which is a gap.
        output = with_horizon(samples.output, horizon, 1.0)
        target = with_horizon(samples.target.double(), horizon, math.nan)
        return replace(samples, output=output, target=target)

    def _horizon_to_fill(self, output: Tensor) -> int | None:
        """Give the fit's longest horizon, if the fit saw several and this forecast is shorter."""
        if not self.task.regression or self.rule is None:
            return None
        horizon = self.rule._longest_horizon
        if horizon is None or output.ndim < 2 or output.shape[1] >= horizon:
            return None
        return horizon

    def logits(self, output: Tensor) -> Tensor:
        """Give the model's own logits, before any calibrator."""
        if self.from_logits:
            return output
        return self.task.to_logits(output)

    def refined(self, output: Tensor, features: Tensor | None) -> Tensor:
        """Give the calibrated logits, or the head's outer quantiles, or else the output itself."""
        head = self.head
        if head is not None:
            quantiles = head(features, output)
            return torch.stack([quantiles[..., 0], quantiles[..., -1]], dim=-1)
        calibrator = self.calibrator
        if calibrator is None:
            return self.logits(output)
        return self.task.calibrated(calibrator, self.logits(output))

    def for_rule(self, output: Tensor, refined: Tensor) -> Tensor:
        """Give the refined output as the rule gets it.

        A model may mask a class with a logit of -inf, which a calibrator makes finite. Such classes
        are masked again, so that they stay out of the sets.
        """
        calibrator = self.calibrator
        if calibrator is None:
            return refined
        return calibrator._with_masks(self.logits(output), refined)

    def forward(self, output: Tensor, features: Tensor | None, **options: Any) -> dict[str, Tensor]:
        """Give a wrapper's result for a model's output. The ``options`` go to the rule."""
        horizon = self._horizon_to_fill(output)
        if horizon is not None:  # lengthen a short forecast, and cut the result back
            filled = self.forward(with_horizon(output, horizon, 1.0), features, **options)
            return {key: value[:, : output.shape[1]] for key, value in filled.items()}

        refined = self.refined(as_tensor(output, "output"), features)
        result = self.task.result_entries(output, refined)
        rule = self.rule
        if rule is not None:
            key = rule.answer_key or self.task.region_key
            result[key] = self._rule_result(rule, output, refined, options)
        units = self.units(output)
        if units is not None:
            intervals = units.intervals(result["intervals"])
            result = {"prediction": units.prediction(), "intervals": intervals}
        if refined.device == output.device:
            return result
        return {key: on_device_of(output, value) for key, value in result.items()}

    def _rule_result(
        self, rule: Rule, output: Tensor, refined: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """Apply the rule, so that it holds even if ``output`` is not at the fit's precision."""
        precision = Precision.saved_in(self.fit_metadata)
        if precision is None or precision.is_full_like(output):
            return rule._result_in_layout(self.for_rule(output, refined), **options)

        def predict(rounded: Tensor, u: Any) -> Tensor:
            """Apply the rule to ``output`` or to a rounded copy of it, with the draws ``u``."""
            logits = refined
            if rounded is not output:
                logits = self.refined(rounded, None)
            return rule._result_in_layout(self.for_rule(rounded, logits), **{**options, "u": u})

        return rule._at_precision(precision, predict, output, options.get("u"))

    def distribution(
        self, output: Tensor, features: Tensor | None, **options: Any
    ) -> PredictiveDistribution:
        """Give the rule's predictive distribution, in the user's units."""
        refined = self.refined(as_tensor(output, "output"), features)
        rule = cast("ConformalDistribution", self.rule)
        distribution = rule.distribution(on_device_of(output, refined), **options)
        units = self.units(output)
        if units is None:
            return distribution
        return distribution.in_units(units.score._clipped, units.mapped, units.fit["sign"])

    def units(self, output: Tensor, target: Tensor | None = None) -> Units | None:
        """Give the conversion of this batch to the user's units; None if they are the model's.

        Until a fit has inspected the ``inverse_transform``, the ``target`` must be given.
        """
        if self.inverse_transform is None or self.rule is None:
            return None
        output = as_tensor(output, "output")
        fit = self.fit_metadata.get("units")
        if fit is None:
            if target is None:
                raise NotFittedError(
                    "inverse_transform is checked at fit. Call this wrapper's fit."
                )
            fit = {"column": target.shape[1:] == (1,)}
        output_score = cast("RegressionScore", self.output_score)
        score = cast("RegressionScore", self.rule.score)
        return Units(self.inverse_transform, output, output_score, score, self.task, fit)

    def in_user_units(self, samples: Samples) -> Samples:
        """Map a regressor's predictions and targets through the ``inverse_transform``."""
        units = self.units(samples.output, samples.target)
        if units is None:
            return samples
        return replace(samples, output=units.prediction(), target=units.targets(samples.target))

    # Keeping, saving and loading the fit

    def add_to_fit(self, values: PipelineMetadata) -> None:
        """Keep more plain values with the fit. That counts as a new fit."""
        self.fit_metadata = {**self.fit_metadata, **values}

    def copy_of_fit(self) -> PipelineMetadata:
        """Give a copy of the fit's plain values, in the form that :meth:`replace_fit` takes."""
        return self.fit_metadata.copy()

    def replace_fit(self, values: PipelineMetadata) -> None:
        """Replace the ``fit_metadata`` by a copy of ``values``. That counts as a new fit."""
        self.fit_metadata = values.copy()

    def rename_layer(self, name: str) -> None:
        """Note that the layer which feeds the head has another name in another model."""
        self.fit_metadata["layer"] = name

    def note_output_fn(self, *, is_used: bool) -> None:
        """Note whether the model that now gets this fit is called through an ``output_fn``."""
        vars(self)["uses_output_fn"] = is_used  # plain assignment is refused once there is a fit
        self._take_snapshot()

    def mark_stale(self, cause: str) -> None:
        """Note that the fit no longer holds, so that it is refused from now on."""
        self.fit_metadata["stale"] = cause

    def other_names(self, saved: Mapping[str, Any]) -> str | None:
        """Say how ``saved`` metadata differs in class names or ``output_fn``, or give None."""
        for key, present in (("class_names", self.class_names), ("output_fn", self.output_fn_name)):
            if present and key in saved and saved[key] != present:
                return f"{key} was {saved[key]} and is {present}"
        return None

    def _saved_metadata(self) -> dict[str, Any]:
        saved = super()._saved_metadata()
        if self.class_names:
            return {**saved, "class_names": self.class_names}
        return saved

    def _adopt_state(
        self, header: dict[str, Any], state: Mapping[str, Tensor], prefix: str
    ) -> None:
        saved_metadata = header["facts"]
        difference = self.other_names(saved_metadata)
        if difference:
            raise ValueError(
                f"This state was saved with other settings: {difference}. Build the object as it "
                "was saved: with the same class_names or none, and an output_fn of the same name."
            )
        saved_names = saved_metadata.pop("class_names", None)
        super()._adopt_state(header, state, prefix)
        self.class_names = self.class_names or saved_names

    def _finish_loading(self, *, unpickled: bool) -> None:
        if not hasattr(self, "drift"):  # a pickle of format 1
            vars(self)["drift"] = None
        self._take_task_from_parts()
        self.fit_metadata.pop("class_names", None)  # a pickle has them as an attribute too
        super()._finish_loading(unpickled=unpickled)


def _is_a_result(entries: dict[str, Any]) -> bool:
    """Tell whether a dict has the keys of what a wrapper returns."""
    if "prediction" in entries and "intervals" in entries:
        return True
    has_regions = any(key in entries for key in ("sets", "accepted", "flagged"))
    return has_regions and "logits" in entries and "probs" in entries


def _is_list_of_samples(output: Any, task: Task) -> bool:
    """Tell whether ``output`` is a list with an entry for each sample.

    The other kind of list has an entry for each output of the model, as onnxruntime returns.
    """
    if not isinstance(output, list) or not output:
        return False
    if isinstance(output[0], (list, numbers.Number)):
        return True
    n_axes = {getattr(entry, "ndim", None) for entry in output}
    if n_axes == {0}:
        return True
    # A single vector is the model's only output, and a regressor's two vectors are a pair.
    return n_axes == {1} and len(output) > 1 and not task.regression


def _for_tokens(
    rule: Rule | None, calibrator: Calibrator | None
) -> tuple[Rule | None, Calibrator | None]:
    """Tell the rule, or without one the calibrator, which label marks the padding of a sequence.

    That label is the calibrator's ``ignore_index``, or else -100.
    """
    padding = PADDING
    if calibrator is not None and calibrator.task.ignore_index is not None:
        padding = calibrator.task.ignore_index
    if rule is not None:
        return rule._with_padding(padding), calibrator
    if calibrator is not None:
        return None, calibrator._for_task(replace(calibrator.task, ignore_index=padding))
    return None, None
