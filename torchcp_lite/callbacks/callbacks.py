"""``CalibrationCallback`` and ``ConformalCallback``."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import nn

from .._fit.fitting import FitOptions
from .._fit.parts import check_calibrator, check_rule
from .._fit.pipeline import Pipeline
from .._math.arrays import MAX_VALUES
from ..calibration import Calibrator
from ..conformal import DriftMonitor, Rule
from ..heads import QuantileHead
from ..wrappers import CalibratedModel, ConformalModel
from .base import PipelineCallback


class CalibrationCallback(PipelineCallback):
    """A callback that gives any LightningModule calibrated probabilities.

    When ``trainer.fit`` ends, it calibrates the final weights and each saved checkpoint.
    ``trainer.test`` logs the accuracy, the Brier score, the log loss, and the ECE before and after
    calibration. ``trainer.predict`` returns calibrated logits. If the weights have no calibration
    yet, ``test`` and ``predict`` make one first.

    Args:
        calibrator: The calibrator, such as ``TemperatureScaling()``.
        name: The prefix of its logged metrics, and its key in checkpoints.
        dataloader: The calibration set. By default it uses ``calibration_dataloader()`` of the
            datamodule or the module, or else the validation loader.
        batch_fn: A function that takes a batch and returns ``(inputs, target)``. It is needed only
            for unusual batches.
        output_fn: A function ``output_fn(module, *inputs, **kwargs)`` that runs the module and
            returns the output to calibrate. By default the module is simply called.
        from_logits: False for a module that gives probabilities.
        max_values: The most logits to keep in memory for fitting. If there are more, a random
            subset of the samples is used.
        sharded: Required for an ``IterableDataset`` in distributed training. True if each rank
            yields different samples, and False if each yields them all.
        recalibrate: Calibrate at every ``test`` and ``predict``, even with a stored calibration.
        figures: Whether to send plots to the logger after ``test``.
        check_weights: Whether the wrappers that ``predict`` uses and ``wrap`` returns check the
            weights, as in ``ConformalModel``. Pass False for a module that changes its own weights
            or attributes as it runs.
        check_data: False skips the checks on the calibration set. They look for training samples,
            repeated samples, a changed random split and random augmentation, and make sure that
            your validation step uses the same inputs and targets as the callback.
        log_validation: Whether to log ``<name>/val_ece``, ``<name>/val_brier`` and
            ``<name>/val_log_loss`` at each validation epoch, for ``EarlyStopping`` or
            ``ModelCheckpoint`` to monitor. They measure the uncalibrated model on the validation
            samples.
        class_names: A name for each column of the output. Targets may then be these names.
        class_axis: The output's axis of classes. Pass -1 for the ``(N, L, K)`` logits of tokens;
            labels of -100 are then left out as padding.
        drift: A ``DriftMonitor()``, which is then fitted on the calibration set too.
    """

    def __init__(
        self,
        calibrator: Calibrator,
        *,
        name: str = "calibration",
        dataloader: Any = None,
        batch_fn: Callable[..., Any] | None = None,
        output_fn: Callable[..., Any] | None = None,
        from_logits: bool = True,
        max_values: int = MAX_VALUES,
        sharded: bool | None = None,
        recalibrate: bool = False,
        figures: bool = True,
        check_weights: bool = True,
        check_data: bool = True,
        log_validation: bool = False,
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
        super().__init__(
            pipeline,
            FitOptions(max_values=max_values),
            name=name,
            dataloader=dataloader,
            head_loader=None,
            batch_fn=batch_fn,
            output_fn=output_fn,
            sharded=sharded,
            recalibrate=recalibrate,
            figures=figures,
            check_weights=check_weights,
            check_data=check_data,
            log_validation=log_validation,
            class_names=class_names,
        )

    def wrap(self, model: nn.Module) -> CalibratedModel:
        """Return a wrapper that applies this callback's calibration to ``model``.

        Args:
            model: The module. It must have the weights that it had when it was calibrated.
        """
        return cast("CalibratedModel", self._wrap(model))


class ConformalCallback(PipelineCallback):
    """A callback that gives any LightningModule prediction sets or intervals.

    When ``trainer.fit`` ends, it calibrates the final weights and each saved checkpoint.
    ``trainer.test`` logs the coverage, the size of the sets or intervals, and other metrics.
    ``trainer.predict`` returns the same results as :class:`ConformalModel`. If the weights have no
    calibration yet, ``test`` and ``predict`` make one first.

    Args:
        rule: The rule that makes the sets or intervals, such as ``SplitConformal(APS(),
            alpha=0.1)``.
        calibrator: A calibrator to apply before the rule, such as ``TemperatureScaling()``. It is
            fitted on its own share of the calibration set.
        head: A ``QuantileHead()``, which learns a low and a high quantile for the ``CQR`` score.
        head_loader: A loader to fit the head on, or ``"train"`` for the training loader. By default
            the head takes half of the calibration set.
        name: The prefix of its logged metrics, and its key in checkpoints.
        dataloader: The calibration set. By default it uses ``calibration_dataloader()`` of the
            datamodule or the module, or else the validation loader.
        batch_fn: A function that unpacks an unusual batch, as in ``ConformalModel.fit``. It can
            also return ``groups`` and ``weights``.
        output_fn: A function ``output_fn(module, *inputs, **kwargs)`` that runs the module and
            returns the output to calibrate. By default the module is simply called.
        from_logits: False for a classifier that gives probabilities.
        learn_share: The share of the calibration set that fits the calibrator or head, as in
            ``ConformalModel.fit``.
        max_values: The most logits or features to keep in memory for the calibrator or head, as in
            ``ConformalModel.fit``.
        sharded: Required for an ``IterableDataset`` in distributed training. True if each rank
            yields different samples, and False if each yields them all.
        recalibrate: Calibrate at every ``test`` and ``predict``, even with a stored calibration.
        figures: Whether to send plots to the logger after ``test``.
        check_weights: Whether the wrappers that ``predict`` uses and ``wrap`` returns check the
            weights, as in ``ConformalModel``. Pass False for a module that changes its own weights
            or attributes as it runs.
        check_data: False skips the checks on the calibration set. They look for training samples,
            repeated samples, a changed random split and random augmentation, and make sure that
            your validation step uses the same inputs and targets as the callback.
        log_validation: Whether to log ``<name>/val_ece``, ``<name>/val_set_size`` and similar
            metrics at each validation epoch, for ``EarlyStopping`` or ``ModelCheckpoint`` to
            monitor. They use only the validation samples; see "Test metrics" in the Lightning
            guide.
        class_names: A name for each column of the output. Targets may then be these names.
        class_axis: The output's axis of classes. Pass -1 for the ``(N, L, K)`` logits of tokens;
            labels of -100 are then left out as padding.
        drift: A ``DriftMonitor()``, which is then fitted on the calibration set too.
        inverse_transform: For a regressor that was trained on transformed targets, the inverse of
            that transform, as in ``ConformalModel``.
    """

    def __init__(
        self,
        rule: Rule,
        *,
        calibrator: Calibrator | None = None,
        head: QuantileHead | None = None,
        head_loader: Any = None,
        name: str = "conformal",
        dataloader: Any = None,
        batch_fn: Callable[..., Any] | None = None,
        output_fn: Callable[..., Any] | None = None,
        from_logits: bool = True,
        learn_share: float | None = None,
        max_values: int = MAX_VALUES,
        sharded: bool | None = None,
        recalibrate: bool = False,
        figures: bool = True,
        check_weights: bool = True,
        check_data: bool = True,
        log_validation: bool = False,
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
        super().__init__(
            pipeline,
            FitOptions(learn_share, max_values),
            name=name,
            dataloader=dataloader,
            head_loader=head_loader,
            batch_fn=batch_fn,
            output_fn=output_fn,
            sharded=sharded,
            recalibrate=recalibrate,
            figures=figures,
            check_weights=check_weights,
            check_data=check_data,
            log_validation=log_validation,
            class_names=class_names,
        )

    @property
    def rule(self) -> Rule:
        """The rule, with its latest calibration."""
        return cast("Rule", self._stored.calibration.pipeline.rule)

    @property
    def head(self) -> QuantileHead | None:
        """The head, if there is one."""
        return self._stored.calibration.pipeline.head

    def wrap(self, model: nn.Module) -> ConformalModel:
        """Return a wrapper that applies this callback's calibration to ``model``.

        Args:
            model: The module. It must have the weights that it had when it was calibrated.
        """
        return cast("ConformalModel", self._wrap(model))
