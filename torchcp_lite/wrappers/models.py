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
    """A wrapper that calibrates a classifier's logits. It always runs the model in eval mode.

    Args:
        model: A trained ``nn.Module``, any other function such as ``predict_proba``, or None to
            work on a model's raw outputs.
        calibrator: The calibrator, such as ``TemperatureScaling()``.
        output_fn: A function ``output_fn(model, *inputs, **kwargs)`` that runs the model and
            returns the output to calibrate. By default the model is simply called.
        from_logits: False for a model that gives probabilities.
        check_weights: Whether a call raises an error if the weights have changed since ``fit``.
            Only an ``nn.Module`` can be checked.
        class_names: A name for each column of the output. Targets may then be these names.
        class_axis: The output's axis of classes. Pass -1 for the ``(N, L, K)`` logits of tokens;
            labels of -100 are then left out as padding.
        drift: A ``DriftMonitor()``, which is then fitted on the calibration set too.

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
        """Run the model, and return its calibrated logits.

        Args:
            *inputs: The model's positional arguments.
            **model_kwargs: The model's keyword arguments.
        """
        return cast("Tensor", self._predict(inputs, model_kwargs, {}))

    def postprocess(self, output: Any) -> Tensor:
        """Calibrate an output that was computed elsewhere, such as in onnxruntime.

        Args:
            output: The model's **raw output**, as a tensor or a NumPy array. Never pass what this
                wrapper returned, since that is calibrated already.
        """
        return cast("Tensor", self._postprocess(output, {}))

    def _result(self, model_output: ModelOutput, options: dict[str, Any]) -> Tensor:
        pipeline = self.pipeline
        output = pipeline.task.from_model_layout(model_output.output)
        return pipeline.task.to_model_layout(pipeline.refined(output, None))


class ConformalModel(WrapperWithFiles):
    """A wrapper that adds prediction sets or intervals. It always runs the model in eval mode.

    Args:
        model: A trained ``nn.Module``, any other function such as ``predict_proba``, or None to
            work on a model's raw outputs.
        rule: The rule that makes the sets or intervals, such as ``SplitConformal(APS(),
            alpha=0.1)``.
        calibrator: A calibrator to apply before the rule, such as ``TemperatureScaling()``. It is
            fitted on its own share of the calibration set.
        head: A ``QuantileHead()``, which learns a low and a high quantile for the ``CQR`` score.
        output_fn: A function ``output_fn(model, *inputs, **kwargs)`` that runs the model and
            returns the output to calibrate. By default the model is simply called.
        from_logits: False for a classifier that gives probabilities.
        check_weights: Whether a call raises an error if the weights have changed since ``fit``.
            Only an ``nn.Module`` can be checked.
        class_names: A name for each column of the output. Targets may then be these names.
        class_axis: The output's axis of classes. Pass -1 for the ``(N, L, K)`` logits of tokens;
            labels of -100 are then left out as padding.
        drift: A ``DriftMonitor()``, which is then fitted on the calibration set too.
        inverse_transform: For a regressor that was trained on transformed targets, the inverse of
            that transform, such as ``torch.distributions.AffineTransform(mean, std)``. Results are
            then in the original units, but you still pass transformed targets to ``fit`` and
            ``evaluate``. A function of your own gets float64 tensors, and must be elementwise and
            monotone. If it returns NaN at an interval's end, or has stopped being monotone there,
            that end is made infinite, to be safe.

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
        """Run the model, and return a dict with its prediction sets or intervals.

        A classifier's result has the calibrated ``"logits"`` and ``"probs"``, and ``"sets"``. A
        regressor's result has ``"prediction"`` and ``"intervals"``, after any
        ``inverse_transform``. With ``DetectionControl``, the result is a list with a dict for each
        image.

        If you log outputs to recalibrate on later, **do not log this result**. Run the model
        yourself, log its raw output, and get the result from :meth:`postprocess`.

        The keyword arguments ``groups``, ``weights``, ``alpha`` and ``u`` go to the rule, and all
        others go to the model. But if your model has its own argument called ``weights``, say, and
        got it during ``fit``, then that keyword keeps going to the model.

        Args:
            *inputs: The model's positional arguments.
            groups: Each sample's group, if ``fit`` had groups.
            weights: Each sample's weight, if ``fit`` had weights.
            alpha: A different miss rate for this call. It needs no new fit.
            u: Your own random number between 0 and 1 for each sample, for a randomised score such
                as ``APS``. By default it is a hash of the output. Other scores ignore it.
            **model_kwargs: The model's keyword arguments.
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
        """Return the wrapper's result for an output that was computed elsewhere.

        Args:
            output: The **raw output** of the model or the ``output_fn``, as tensors or NumPy
                arrays. Never pass the wrapper's own ``"logits"``, since those are calibrated
                already.
            groups: Each sample's group, if ``fit`` had groups.
            weights: Each sample's weight, if ``fit`` had weights.
            alpha: A different miss rate for this call. It needs no new fit.
            u: Your own random number between 0 and 1 for each sample, for a randomised score such
                as ``APS``. By default it is a hash of the output. Other scores ignore it.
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
            *inputs: The model's positional arguments.
            groups: Each sample's group, if ``fit`` had groups.
            weights: Each sample's weight, if ``fit`` had weights.
            u: Optional, and seldom needed: a random number between 0 and 1 for each sample. See
                ``PredictiveDistribution`` for how its ``cdf`` uses them.
            **model_kwargs: The model's keyword arguments.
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
        """Pass newly arrived labels to ``QuantileTracker`` or ``AdaptiveConformal``.

        Args:
            *inputs: The model's positional arguments.
            target: The true label or value of each sample.
            region: The sets or intervals that the wrapper returned for these samples at the time.
            **model_kwargs: The model's keyword arguments.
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
