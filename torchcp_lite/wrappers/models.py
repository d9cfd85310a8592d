"""The wrappers for probability calibration and for conformal prediction."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .._binding.calibration import Calibration
from .._fit.outputs import ModelOutput
from .._fit.parts import check_calibrator, check_rule
from .._fit.pipeline import Pipeline
from .._fit.units import check_model_units
from .._inputs.samples import Samples
from .._model.network import Model, OutputFn
from .._running.calls import call_record
from .._torch.tensors import ArrayLike
from ..calibration import Calibrator
from ..conformal import DriftMonitor, Rule
from ..conformal.split.predictive import PredictiveDistribution
from ..conformal.streams.base import StreamRule
from ..heads import QuantileHead
from .export_signature import exportable
from .files import WrapperWithFiles


class CalibratedModel(WrapperWithFiles):
    """A wrapper that calibrates a classifier's logits. It always predicts in eval mode.

    Args:
        model: Any trained ``nn.Module``; or any other callable, such as ``predict_proba``, whose
            weights are not watched; or None, to work on a model's raw outputs.
        calibrator: Such as ``TemperatureScaling()``.
        output_fn: ``output_fn(model, *inputs, **kwargs)``, if ``model(...)`` is not the logits.
        from_logits: False for a model that gives probabilities.
        check_weights: False skips the check, at each call, that the weights are those of the fit.
        class_names: In the order of the output's columns. Targets may then be these names.
        class_axis: -1 for the ``(N, L, K)`` logits of tokens, with labels of -100 for padding.
        drift: A ``DriftMonitor()``, to be fitted with the rest.

    Example:
        >>> from torch import nn
        >>> from torchcp_lite import PlattScaling
        >>> x, y = torch.linspace(-3, 3, 200)[:, None], torch.arange(200) % 2
        >>> CalibratedModel(nn.Linear(1, 2), PlattScaling()).fit(x, y, progress=False)(x).shape
        torch.Size([200, 2])
    """

    _has_rule = False

    def __init__(
        self,
        model: Model,
        calibrator: Calibrator,
        *,
        output_fn: OutputFn | None = None,
        from_logits: bool = True,
        check_weights: bool = True,
        class_names: Sequence[str] | None = None,
        class_axis: int = 1,
        drift: DriftMonitor | None = None,
    ) -> None:
        check_calibrator(calibrator)
        pipeline = Pipeline(
            calibrator=calibrator,
            from_logits=from_logits,
            uses_output_fn=output_fn is not None,
            drift=drift,
            class_axis=class_axis,
        )
        pipeline.name_classes(class_names)
        super().__init__(model, Calibration(pipeline), output_fn, check_weights)

    @exportable
    def forward(self, *inputs: Any, **model_kwargs: Any) -> Tensor:
        """Calibrated logits, in the shape of the model's.

        Args:
            inputs: The model's positional arguments.
            model_kwargs: The model's keyword arguments.
        """
        return cast("Tensor", self._predict(inputs, model_kwargs, {}))

    def postprocess(self, output: Any) -> Tensor:
        """Give the calibrated logits for what the model gave elsewhere, such as in onnxruntime.

        Args:
            output: The model's **raw output**, as a tensor or a NumPy array. What this wrapper
                gives is calibrated already, and must not be passed in again.
        """
        return cast("Tensor", self._postprocess(output, {}))

    def _result(self, model_output: ModelOutput, options: dict[str, Any]) -> Tensor:
        pipeline = self.pipeline
        output = pipeline.task.from_model_layout(model_output.output)
        return pipeline.task.to_model_layout(pipeline.refined(output, None))


class ConformalModel(WrapperWithFiles):
    """Conformal prediction sets or intervals around a network, which always runs in eval mode.

    Args:
        model: Any trained ``nn.Module``; or any other callable, such as ``predict_proba``, whose
            weights are not watched; or None, to work on a model's raw outputs.
        rule: Such as ``SplitConformal(APS(), alpha=0.1)``.
        calibrator: Applied to the logits first, and fitted on samples apart from the threshold's.
        head: A ``QuantileHead()``, which learns a low and a high quantile for the ``CQR`` score.
        output_fn: ``output_fn(model, *inputs, **kwargs)``, if ``model(...)`` is not the output.
        from_logits: False for a classifier that gives probabilities.
        check_weights: False skips the check, at each call, that the weights are those of the fit.
        class_names: In the order of the output's columns. Targets may then be these names.
        class_axis: -1 for the ``(N, L, K)`` logits of tokens, with labels of -100 for padding.
        drift: A ``DriftMonitor()``, to be fitted with the rest.
        inverse_transform: For regression, a monotone map from the model's units to yours, such as
            ``AffineTransform(mean, std)``. Targets stay in the model's units. A function of your
            own gets float64 tensors shaped as the predictions, and must map each value alone. Where
            it is undefined or stops being monotone, that end of an interval is infinite.

    Example:
        >>> from torch import nn
        >>> from torchcp_lite import LAC, SplitConformal
        >>> x, y = torch.linspace(-3, 3, 200)[:, None], torch.arange(200) % 3
        >>> wrapped = ConformalModel(nn.Linear(1, 3), SplitConformal(LAC()))
        >>> list(wrapped.fit(x, y, progress=False)(x))
        ['logits', 'probs', 'sets']
    """

    _has_rule = True

    def __init__(
        self,
        model: Model,
        rule: Rule,
        *,
        calibrator: Calibrator | None = None,
        head: QuantileHead | None = None,
        output_fn: OutputFn | None = None,
        from_logits: bool = True,
        check_weights: bool = True,
        class_names: Sequence[str] | None = None,
        class_axis: int = 1,
        drift: DriftMonitor | None = None,
        inverse_transform: Callable[..., Any] | None = None,
    ) -> None:
        check_rule(rule)
        pipeline = Pipeline(
            rule,
            calibrator,
            head,
            from_logits=from_logits,
            uses_output_fn=output_fn is not None,
            drift=drift,
            class_axis=class_axis,
            inverse_transform=inverse_transform,
        )
        pipeline.name_classes(class_names)
        super().__init__(model, Calibration(pipeline), output_fn, check_weights)
        if not self._has_module:
            self._refuse_head()

    @property
    def rule(self) -> Rule:
        """The rule."""
        assert self.pipeline.rule is not None
        return self.pipeline.rule

    @property
    def head(self) -> QuantileHead | None:
        """The head, if there is one."""
        return self.pipeline.head

    @exportable
    def forward(
        self,
        *inputs: Any,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        alpha: float | None = None,
        u: ArrayLike | None = None,
        **model_kwargs: Any,
    ) -> dict[str, Tensor]:
        """Run the model, and give its prediction sets, its intervals or its kept detections.

        A classifier gives a dict of ``"logits"``, ``"probs"`` and ``"sets"``, and a regressor one
        of ``"prediction"`` and ``"intervals"``.

        ``logits`` and ``probs`` are calibrated, and ``prediction`` is a regressor's own output, in
        the units of any ``inverse_transform``. **Do not log these to fit on them later**: run the
        model yourself, log its raw output, and give that to :meth:`postprocess`.

        ``groups``, ``weights``, ``alpha`` and ``u`` go to the rule, unless the model took an
        argument of that name at ``fit``; everything else goes to the model.

        Args:
            inputs: The model's positional arguments.
            groups: Each sample's group, if ``fit`` had groups.
            weights: Each sample's weight, if ``fit`` had weights.
            alpha: Another miss rate than the fitted one. It needs no new fit.
            u: For a randomised score, your own uniform draw for each sample. By default the draw
                follows from the output, so that the same input gets the same set.
            model_kwargs: The model's keyword arguments.
        """
        options = {"groups": groups, "weights": weights, "alpha": alpha, "u": u}
        self._hand_to_model(options, len(inputs), model_kwargs)
        return cast("dict[str, Tensor]", self._predict(inputs, model_kwargs, options))

    def postprocess(
        self,
        output: Any,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        alpha: float | None = None,
        u: ArrayLike | None = None,
    ) -> dict[str, Tensor]:
        """Give a call's result for an output that was computed elsewhere, such as in onnxruntime.

        Args:
            output: The **raw output** of the model or the ``output_fn``, as tensors or NumPy
                arrays. A result's ``"logits"`` are calibrated already, and must not be passed.
            groups: Each sample's group, if ``fit`` had groups.
            weights: Each sample's weight, if ``fit`` had weights.
            alpha: Another miss rate than the fitted one. It needs no new fit.
            u: For a randomised score, your own uniform draw for each sample. By default the draw
                follows from the output, so that the same input gets the same set.
        """
        options = {"groups": groups, "weights": weights, "alpha": alpha, "u": u}
        return cast("dict[str, Tensor]", self._postprocess(output, options))

    def _hand_to_model(
        self, options: dict[str, Any], n_positional: int, model_kwargs: dict[str, Any]
    ) -> None:
        """Pass on to the model each of the rule's ``options`` that the model itself took at fit.

        Both dicts are changed in place. An option such as ``weights`` is put into ``model_kwargs``,
        and is set to None in ``options`` unless the rule got it at fit too.
        """
        if self.model is None:
            return
        model_arguments = call_record(self.pipeline).get("model_arguments", {})
        for name, (position, rule_got_it_too) in model_arguments.items():
            is_given_by_position = position is not None and position < n_positional
            if options.get(name) is None or is_given_by_position:
                continue
            model_kwargs[name] = options[name]
            if not rule_got_it_too:
                options[name] = None

    def distribution(
        self,
        *inputs: Any,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        u: ArrayLike | None = None,
        **model_kwargs: Any,
    ) -> PredictiveDistribution:
        """Give each sample's predictive distribution, if the rule is ``ConformalDistribution``.

        Args:
            inputs: The model's positional arguments.
            groups: Each sample's group, if ``fit`` had groups.
            weights: Each sample's weight, if ``fit`` had weights.
            u: A uniform draw for each sample, with which ``cdf`` breaks ties.
            model_kwargs: The model's keyword arguments.
        """
        if not self.rule._gives_distributions:
            raise TypeError(
                f"distribution needs a ConformalDistribution, but the rule is "
                f"{type(self.rule).__name__}. For intervals at another level, call with alpha=."
            )
        self.rule._require_fit()
        options = {"groups": groups, "weights": weights, "u": u}
        self._hand_to_model(options, len(inputs), model_kwargs)
        with torch.no_grad():
            model_output = self._run(inputs, model_kwargs)
            return self.pipeline.distribution(model_output.output, model_output.features, **options)

    def _result(self, model_output: ModelOutput, options: dict[str, Any]) -> Any:
        pipeline = self.pipeline
        if pipeline.class_axis == 1:
            result = pipeline.forward(model_output.output, model_output.features, **options)
            calibrated = pipeline.calibrator is not None
            return self.rule._for_caller(result, model_output.detections, calibrated=calibrated)
        # The model has its classes last, as in (N, L, K), and the pipeline wants them second.
        task = pipeline.task
        result = pipeline.forward(task.from_model_layout(model_output.output), None, **options)
        return {key: task.to_model_layout(value) for key, value in result.items()}

    def update(
        self, *inputs: Any, target: ArrayLike, region: ArrayLike, **model_kwargs: Any
    ) -> "ConformalModel":
        """Tell a time-series rule the truth about samples that it has predicted.

        Args:
            inputs: The model's positional arguments.
            target: The truth for each sample.
            region: The sets or intervals that were issued for these samples at the time.
            model_kwargs: The model's keyword arguments.
        """
        rule = self.rule
        if not rule._adapts:
            raise TypeError(
                "update needs an AdaptiveConformal rule or a QuantileTracker, but this is "
                f"{type(rule).__name__}. Call fit to calibrate afresh."
            )
        pipeline = self.pipeline
        stream_rule = cast("StreamRule", rule)
        with torch.no_grad():
            model_output = self._run(inputs, model_kwargs)
            output = model_output.output
            target = pipeline.task.from_names(target, self.class_names, output)
            refined = pipeline.for_rule(output, pipeline.refined(output, model_output.features))
            units = pipeline.units(output)
            if units is None:  # there is no inverse_transform
                stream_rule.update(refined, target, region=region)
                return self
            # The scores are in the model's units, and the issued regions in the user's.
            samples = Samples.read(refined, target)
            check_model_units(units, samples.target)
            units.check_bounds(samples.target)
            stream_rule._update_samples(samples, region, units.targets(samples.target))
        return self
