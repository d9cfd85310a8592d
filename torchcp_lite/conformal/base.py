"""What every rule shares.

A rule is fitted in two steps, so that data can be streamed and gathered. ``_calibration_scores``
reduces a batch to a few numbers for each sample, and ``calibrate`` sets the threshold from those of
all batches. Beside the numbers travels a *layout*: the plain values that hold for all the samples,
such as the number of classes. It becomes part of the fit's metadata. (That is not the layout of
``Task.in_layout``, which is an order of axes.)
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .._errors import warn
from .._inputs import candidates
from .._inputs.arguments import check_alpha, check_instance, check_integer
from .._inputs.logit_checks import suspect_share
from .._inputs.logits import check_same_classes
from .._inputs.precision import Precision, Predictor, probe_precision
from .._inputs.samples import Samples, SampleStatistics, n_learning_samples, split_keys
from .._inputs.targets import needs_float64
from .._inputs.values import ADD_A_BATCH_AXIS, check_not_empty
from .._math.ties import typical_size
from .._storage.fitted_module import FitMetadata, FittedModule
from .._tasks.base import Measure, Task, WrapperResult
from .._tasks.candidates import classification
from .._tasks.losses import Losses, class_misses, misses
from .._torch.private import buffers
from .._torch.tensors import ArrayLike, is_readable
from ..scores import RegressionScore, Score, SetScore
from ..scores.base import read_output
from ..scores.custom import check_custom_score
from .claims import Claim
from .columns import shared_columns, target_scores, warn_if_one_class
from .horizons import with_one_horizon

_Self = TypeVar("_Self", bound="Rule")

#: The share of the samples that a score which learns takes, when nothing else learns.
TUNING_SHARE = 0.25
#: A key of a layout: the pipeline has an ``inverse_transform``. The score's ``bounds`` are then in
#: other units than the rule's, so the pipeline applies them and the rule does not.
TRANSFORMED = "transformed"
#: A key of a layout: the outputs were probabilities or calibrated, and so are log-odds.
CONVERTED = "converted"
#: Ends the names of what a rule keeps for callers who give their own draws ``u``. Where outputs
#: repeat, such draws need another threshold than the draws that follow from the outputs.
FOR_U = "_for_u"
#: A score this high or higher is of a label with a probability of 0, or masked as with -1e9.
IMPOSSIBLE = 1e8
#: What to do about an option that a rule does not take.
_INSTEAD_OF = {
    "groups": "For a guarantee within each group, fit a rule of its own for each.",
    "weights": "Only SplitConformal and ConformalDistribution take weights; for other rules, "
    "calibrate on samples of the new data.",
    "alpha": "Build another rule for another level.",
}


class RuleMetadata(FitMetadata, total=False):
    """The plain values of every rule's fit."""

    #: How many calibration samples the threshold was set from.
    rows: int
    #: For a classifier, the size of the class axis. None where new outputs may have another.
    classes: int | None
    #: For regression, the shape of one sample's targets, with None for an axis of any size.
    targets: list[int | None]
    #: For regression, whether the targets need float64, and so the intervals too.
    float64: bool
    #: Present if the batches had different horizons, so that new outputs may be shorter.
    varying_horizon: bool
    #: Present if the layout had the key ``TRANSFORMED``.
    transformed: bool
    #: The share of the calibration outputs that looked like another kind of output: probabilities
    #: instead of logits, or quantiles in the wrong order.
    suspect_share: float
    #: The ``Precision`` of the calibration outputs, which that class writes and reads.
    output_precision: list[Any]
    #: Present if the model gave some calibration label a probability of 0.
    impossible: bool
    #: With ``padded``, how often the truth is no candidate, as ``candidates.miss_rate`` gives it.
    missed: list[list[float | str]]
    #: Present if the fit was made by a release that wrote format 1.
    format_1: bool


class Rule(FittedModule, ABC):
    """The base class of rules, which learn a threshold for ``score`` from a calibration set.

    Rules are modules of ``torch.nn``. To add one to the library, see "Adding to it" in the
    contributor's guide.

    Args:
        score: The score, which says how badly a label fits an output.
        alpha: The miss rate.
        seed: The seed for the random choices.
    """

    fit_metadata: RuleMetadata
    ignore_index: int | None = None
    ignore_nan = False
    padded = False
    #: What wrappers call its result; by default the task's "sets" or "intervals".
    answer_key: str | None = None
    #: Whether it has ``distribution(output, *, groups, weights, u)``.
    _gives_distributions = False
    #: Whether its fit takes ``groups``.
    _accepts_groups = False
    #: Whether it is right for any increasing score, and not only for logits.
    _takes_any_scale = False
    #: The columns of ``_summarise`` whose width depends on the samples. They are padded with 0.
    _ragged: tuple[str, ...] = ()
    #: The ragged columns that show the padding: an entry is padding if it is 0 in all of them. If
    #: any are named, ``_calibrate`` finds the ragged columns, flat, in ``statistics.entries``.
    _nonzero_columns: tuple[str, ...] = ()

    # Settings

    def __init__(self, score: Score, alpha: float, seed: int) -> None:
        super().__init__()
        check_instance(score, "score", Score, "LAC() or Residual()")
        if score.learns:  # it holds state, which another rule must not overwrite
            score = copy.deepcopy(score)
        self.score = score
        self.alpha = check_alpha(alpha)
        self.seed = check_integer(seed, "seed")

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("alpha", "score") and hasattr(self, "alpha"):  # a score may depend on alpha
            super().__setattr__("score", self.score._at_alpha(self.alpha))

    @property
    def task(self) -> Task:
        """The kind of outputs and targets that it takes."""
        task = self.score._prediction_task(self.ignore_index)
        if self.padded:
            return classification(task.multilabel, self.ignore_index, padded=True)
        return replace(task, ignore_nan=self.ignore_nan)

    def _set_padded(self, padded: bool, **class_options: object) -> None:
        """Set ``padded``, and refuse what does not go with it.

        ``class_options`` are settings such as ``by_class``, which need the same classes in all
        samples.
        """
        score_name = type(self.score).__name__
        if padded and not isinstance(self.score, SetScore):
            raise ValueError(
                f"padded=True is for sets of candidates, but {score_name} gives "
                "intervals. For targets with gaps, pass ignore_nan=True."
            )
        self.padded = bool(padded)
        class_options[score_name] = self.score._needs_fixed_classes
        self.task.check_class_options(class_options)

    def _set_ignore_nan(self, ignore_nan: bool) -> None:
        self.ignore_nan = bool(ignore_nan)
        if ignore_nan and not self.task.regression:
            raise ValueError(
                f"ignore_nan=True is for regression, but got {type(self.score).__name__}. Drop "
                "unlabelled samples, or mark pixels and tokens with RiskControl's ignore_index."
            )

    def _set_ignore_nan_by_target(self, ignore_nan: bool) -> None:
        """Set ``ignore_nan`` for a rule that has a threshold for each target."""
        self._set_ignore_nan(ignore_nan)
        if ignore_nan and self.task.whole_samples:
            raise ValueError(
                "joint=True covers all of a sample's targets at once, which samples with gaps "
                "cannot calibrate. Leave it or ignore_nan out."
            )

    # What every rule defines

    @abstractmethod
    def _summarise(self, samples: Samples) -> dict[str, Tensor]:
        """Give the few numbers of each sample that the threshold needs, as named columns."""

    @abstractmethod
    def _calibrate(self, statistics: SampleStatistics) -> None:
        """Set the threshold from the columns of all the samples."""

    @abstractmethod
    def forward(
        self,
        output: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        alpha: float | None = None,
        u: ArrayLike | None = None,
    ) -> Tensor:
        """Return each sample's prediction set or interval.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            groups: Each sample's group, if ``fit`` had groups.
            weights: Each sample's weight, if ``fit`` had weights.
            alpha: A different miss rate for this call. It needs no new fit.
            u: Your own random number between 0 and 1 for each sample, for a randomised score such
                as ``APS``. By default it is a hash of the output. Other scores ignore it.
        """

    # Fitting

    def fit(
        self: _Self,
        output: ArrayLike,
        target: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> _Self:
        """Calibrate on the outputs of samples that the model was not trained on.

        Args:
            output: The model's outputs: a classifier's logits or, for a rule that makes intervals,
                a regressor's predictions.
            target: The true label or value of each sample.
            groups: An integer or a name for each sample, for a guarantee within each group. With
                ``scale_by_group`` in ``SplitConformal``, the guarantee is instead an average over
                the groups. ``AdaptiveConformal`` and ``QuantileTracker`` do not take groups.
            weights: For covariate shift, how many times more common each sample's kind of input is
                in the new data than in the calibration set. ``DensityRatio`` estimates that. Only
                ``SplitConformal`` and ``ConformalDistribution`` take weights.
        """
        samples = Samples.read(output, target, groups, weights)
        check_not_empty(len(samples))
        if self.task.regression:
            samples = self.task.in_layout(samples)
        self.score._check_targets(samples.output, samples.target)
        self.score._check_outputs(samples.output, samples.target)
        self.score._warn_of_other_units(samples.output, samples.target)
        with self._transaction():
            if self.score.learns:
                order = split_keys(self.seed, samples.index).argsort()
                n_tuning = n_learning_samples(len(samples), TUNING_SHARE)
                self.tune(samples.take(order[:n_tuning]))
                samples = samples.take(order[n_tuning:].sort().values)
            self.calibrate(self._joined([self._calibration_scores(samples)]))
        return self

    def tune(self, samples: Samples) -> None:
        """Let the score learn from samples that will not set the threshold."""
        with samples.numbering_errors():
            samples = self._as_classes(samples)
            u = samples.uniforms(self.seed, "tune")
            self.score.tune(samples.output, samples.target, self.alpha, u)

    def _calibration_scores(self, samples: Samples) -> SampleStatistics:
        """Check a batch, and reduce it to what :meth:`calibrate` needs."""
        task = self.task
        suspects = self.score._suspect_samples(samples.output)
        probes = probe_precision(samples.output, samples.index)
        with samples.numbering_errors():
            samples = self._as_classes(samples)
            columns = self._summarise(samples)
            self._check_bounds(samples)
        target = task.without_gaps(samples.target)
        check_custom_score(self.score, samples.output, target, self.ignore_index)
        columns |= shared_columns(self.score, task, samples)
        if suspects is not None:
            columns["suspect"] = suspects

        layout = self._layout(samples)
        if TRANSFORMED in samples.layout:
            layout = {**layout, TRANSFORMED: True}
        fill_values = self._fill_values(columns)
        return SampleStatistics(
            samples.index, columns, samples.groups, layout, ragged=fill_values, probes=probes
        )

    def _as_classes(self, samples: Samples) -> Samples:
        """Turn any padded candidates into the classes that a score takes."""
        return self.task.for_score(samples, own_loss=self._has_own_loss)

    def _scores(self, samples: Samples, *, both_draws: bool = False) -> Tensor:
        """Give the targets' scores, as :func:`target_scores` describes them."""
        return target_scores(self.score, self.task, samples, self.seed, both_draws=both_draws)

    def _check_bounds(self, samples: Samples) -> None:
        if isinstance(self.score, RegressionScore) and TRANSFORMED not in samples.layout:
            self.score._check_bounds(samples.target, self.ignore_index)

    def _layout(self, samples: Samples) -> dict[str, Any]:
        """Give the plain values that must be the same for all batches, and for new outputs."""
        if not isinstance(self.score, RegressionScore):
            return {"classes": self.task.fixed_class_count(samples.output)}
        # The band is what a threshold widens into an interval. Its edges have the targets' shape.
        target_shape = self.score.band(samples.output[:0]).lower.shape[1:]
        return {
            "targets": self._fixed_sizes(target_shape),
            "float64": needs_float64(samples.target),
        }

    def _fixed_sizes(self, target_shape: Sequence[int | None]) -> list[int | None]:
        """Give the shape of a sample's targets, with None where new samples may differ from it."""
        return list(target_shape)

    def _fill_values(self, columns: dict[str, Tensor]) -> dict[str, float]:
        """Give the value that pads each of the ``columns`` whose width depends on the samples."""
        return {name: 0.0 for name in self._ragged if name in columns}

    def _joined(self, chunks: Sequence[SampleStatistics]) -> SampleStatistics:
        """Join what :meth:`_calibration_scores` gave, for :meth:`calibrate`."""
        if self.ignore_nan:
            chunks = with_one_horizon(chunks)
        if self._nonzero_columns:
            return SampleStatistics.join_unpadded(chunks, self._nonzero_columns)
        return SampleStatistics.join(chunks).in_order()

    def calibrate(self, statistics: SampleStatistics) -> None:
        """Set the threshold from the statistics of all samples, in stream order."""
        with self._transaction():
            buffers(self).clear()
            self.fit_metadata = _shared_metadata(statistics)
            if "sizes" in statistics.columns:
                self.store(output_size=typical_size(statistics["sizes"]))
            if "class" in statistics.columns:
                warn_if_one_class(statistics["class"])
            self._calibrate(statistics)
            self._take_snapshot()

    # What the fit found

    @property
    def _n_samples(self) -> int:
        """How many calibration samples the threshold was set from."""
        return int(self.fit_metadata["rows"])

    @property
    def _saw_impossible_labels(self) -> bool:
        """Whether the model gave some calibration label a probability of 0."""
        return "impossible" in self.fit_metadata

    @property
    def _is_transformed(self) -> bool:
        """Whether the score's bounds are in other units, so that the pipeline applies them."""
        return "transformed" in self.fit_metadata

    @property
    def _fitted_precision(self) -> Precision | None:
        """The precision of the calibration outputs, or None for the fit of an earlier release."""
        return Precision.saved_in(self.fit_metadata)

    @property
    def _longest_horizon(self) -> int | None:
        """The most steps ahead that the fit saw, or None if all batches had the same number."""
        if "varying_horizon" not in self.fit_metadata:
            return None
        return self.fit_metadata["targets"][0]

    @property
    def _is_format_1(self) -> bool:
        """Whether the fit is of format 1, which holds only for draws that are truly random."""
        return "format_1" in self.fit_metadata

    def _upgraded_metadata(self, header: dict[str, Any]) -> RuleMetadata:
        metadata = cast("RuleMetadata", super()._upgraded_metadata(header))
        if metadata and header["format"] == 1:
            return {**metadata, "format_1": True}
        return metadata

    # Prediction. torch 2.9 cannot build a task while it compiles, so none of this asks for one.

    def _read(self, output: ArrayLike) -> Tensor:
        """Check a new output against what ``fit`` saw, and give it as the score takes it."""
        self._require_fit()
        values = read_output(output)
        if isinstance(self.score, RegressionScore):
            values = self._without_unit_axis(values)
            target_shape = self.score.band(values).lower.shape[1:]
            fitted_shape = self.fit_metadata["targets"]
            if self._fixed_sizes(target_shape) != self._fixed_sizes(fitted_shape):
                raise _other_shape_error(values, fitted_shape)
        elif self.fit_metadata["classes"] is not None:
            check_same_classes(values, self.fit_metadata["classes"])
        self.score._warn_if_suspect(values, self.fit_metadata.get("suspect_share"))
        if self.padded:
            return candidates.as_classes_of_same_dtype(values, self._is_multilabel)
        return values

    @property
    def _is_multilabel(self) -> bool:
        return getattr(self.score, "multilabel", False)

    def _without_unit_axis(self, output: Tensor) -> Tensor:
        """Drop an axis of size 1 that follows the axes of the fit's targets.

        For targets ``(N, H)``, an output ``(N, H, 1)`` becomes ``(N, H)``. ``(N, 1)`` stays.
        """
        target_shape = self.fit_metadata.get("targets")
        if target_shape is None:
            return output
        axis = 1 + max(1, len(target_shape))
        if output.ndim > axis and output.shape[axis] == 1:
            return output.squeeze(axis)
        return output

    def _region(self, output: Tensor, threshold: Tensor, u: ArrayLike | None) -> Tensor:
        """Give the sets or intervals at ``threshold`` for an output that :meth:`_read` gave."""
        precision = self._fitted_precision

        def sets(logits: Tensor, draws: Any) -> Tensor:
            logits, draws = self._score_inputs(logits, draws)
            return self.score.region(logits, threshold, draws)

        if not isinstance(self.score, RegressionScore):
            return self._at_precision(precision, sets, output, u)

        output, u = self._score_inputs(output, u)
        output_size = getattr(self, "output_size", None)
        rounding_error = 0.0
        if precision is not None:
            rounding_error = precision.rounding_error(output)
        intervals = self.score._fitted_region(
            output, threshold, u, output_size, self.fit_metadata["float64"], rounding_error
        )
        if self._is_transformed:
            return intervals
        return self.score._clipped(intervals)

    def _score_inputs(self, output: Tensor, u: ArrayLike | None) -> tuple[Tensor, ArrayLike | None]:
        """Give the output and the draws to call the score with, as this fit's format needs them."""
        return self.score._inputs(output, u, format_1=self._is_format_1)

    def _at_precision(
        self,
        precision: Precision | None,
        predictor: Predictor,
        output: Tensor,
        u: ArrayLike | None,
        widest: Callable[[Tensor, Tensor], Tensor] = torch.logical_or,
    ) -> Tensor:
        """Call ``predictor(output, u)`` so that the guarantee holds at any precision of the logits.

        ``precision`` is that of the fit. Logits that were rounded more coarsely may take two calls,
        and ``widest`` joins their results into one that is at least as safe as either.
        """
        if precision is None:
            return predictor(output, u)
        if self.answer_key is not None:  # its result is no region, so there is no wider one
            return predictor(precision.rounded(output), u)
        return precision.predict(
            predictor,
            output,
            u,
            multilabel=self._is_multilabel,
            own_draws=self.score.randomized and output.ndim <= 2,
            widest=widest,
        )

    def _of_candidates(self, result: Tensor, logits: Tensor) -> Tensor:
        """Turn the sets or p-values of classes back into those of any padded candidates."""
        if self.padded:
            return candidates.of_candidates(result, logits)
        return result

    # Refusals and warnings

    def _refuse_dense(self, output: Tensor) -> None:
        if isinstance(self.score, SetScore) and output.ndim > 2:
            raise ValueError(
                f"{type(self).__name__} got a dense output of shape {tuple(output.shape)}; "
                "expected (N, K). The positions of one image or sequence are not exchangeable, so "
                "use RiskControl, whose unit is the whole sample."
            )

    def _refuse_options(self, **options: object) -> None:
        for name, value in options.items():
            if value is not None:
                raise ValueError(
                    f"{type(self).__name__} gives no guarantee with {name}=. Leave it out. "
                    f"{_INSTEAD_OF[name]}"
                )

    def _check_candidates_suffice(self, alpha: float) -> bool:
        """Raise if the truth is among the candidates too seldom for ``alpha``, or warn if nearly.

        The result says whether it has warned.
        """
        if "missed" not in self.fit_metadata:
            return False
        return candidates.check_reach(self.fit_metadata["missed"], alpha)

    def _note_impossible(self, scores: Tensor) -> None:
        """Remember whether the model gave any calibration label a probability of 0."""
        if isinstance(self.score, SetScore) and (scores >= IMPOSSIBLE).any():
            self.fit_metadata["impossible"] = True

    def _warn_if_impossible(self, thresholds: Tensor, alpha: float) -> None:
        """Warn where labels of probability 0 are too many for anything short of the full set."""
        if self._saw_impossible_labels and is_readable(thresholds):
            warn_if_impossible(thresholds, alpha, self.padded)

    def _warn_of_labels_at_zero(self, share: float) -> None:
        """Warn if the model gave a probability of 0 to a ``share`` of the labels above alpha.

        A calibrator raises such probabilities above 0, so that the rule's scores do not show them.
        """
        if self.answer_key is None and share > self.alpha:
            warn_if_impossible(torch.tensor(IMPOSSIBLE, device="cpu"), self.alpha)

    # What wrappers, callbacks and reports ask of a rule. The defaults suit most rules.

    @property
    def _takes_groups(self) -> bool:
        """Whether prediction needs each sample's group."""
        return False

    @property
    def _has_own_loss(self) -> bool:
        """Whether a function of the user's reads the targets, which must then stay as they came."""
        return False

    @property
    def _needs_targets(self) -> bool:
        """Whether samples must be labelled. If not, those without a target count as negatives."""
        return True

    @property
    def _has_plain_scores(self) -> bool:
        """Whether its fit took the outputs for scores that stand for no probability."""
        return False

    @property
    def _covers_each_target(self) -> bool:
        """Whether samples have several regression targets, which are not covered all at once."""
        has_several_targets = any(size != 1 for size in self.fit_metadata.get("targets", ()))
        return has_several_targets and not self.task.whole_samples

    def _guarantee(self) -> str | None:
        """State in a sentence what the fit guarantees for new samples like its own."""
        return None

    def _claims(self) -> list[Claim]:
        """List what a test set can check. By default that is coverage, without a verdict."""
        task = self.task
        if self.answer_key is not None:
            return []

        def losses(result: WrapperResult, target: Tensor) -> Losses:
            return misses(task, result[task.region_key], target)

        def class_losses(result: WrapperResult, target: Tensor) -> Losses:
            return class_misses(task, result["sets"], target)

        if task.regression:
            cell_kind = "target" if self._covers_each_target else None
            return [Claim("coverage", self.alpha, losses, cell_kind=cell_kind)]
        if task.padded:
            return [Claim("coverage", self.alpha, losses)]
        return [Claim("coverage", self.alpha, losses, class_losses=class_losses)]

    def measures(self) -> dict[str, Measure]:
        """What a test logs and draws of its results, by name."""
        from ..metrics.measures import region_measures  # serving does without torchmetrics

        return region_measures(self.task, self.alpha)

    def _with_padding(self, mark: int) -> "Rule":
        """Give a rule that leaves out the tokens labelled ``mark``; this one if it takes none."""
        return self

    def _check_enough_samples(self, n_samples: int) -> None:
        """Raise if it cannot be fitted on so few samples, whatever they hold."""

    def _check_exportable(self) -> None:
        """Raise if a wrapper with this rule cannot be exported to ONNX."""

    def _threshold_counts(self, per: str) -> int | list[int] | None:
        """Count the samples that set the threshold of each "class" or each "group".

        Plots show from this how far coverage may vary by chance. A single number means that all
        share one threshold, and None that the variation does not follow from a count.
        """
        return None

    def _test_draws(self, samples: Samples) -> Tensor | None:
        """Give the draws ``u`` with which to measure this rule; usually None, as in serving.

        Without ``u`` a fit of format 1 would draw at random, so it gets seeded draws.
        """
        if self._is_format_1 and self.score.randomized:
            return samples.uniforms(self.seed, "test", self.ignore_index)
        return None

    def _result_in_layout(self, output: Tensor, **options: Any) -> Tensor:
        """Give the result for an output that the task has laid out. Most rules are just called."""
        result: Tensor = self(output, **options)
        return result

    def _for_caller(self, result: dict[str, Tensor], detections: Any, *, calibrated: bool) -> Any:
        """Give a wrapper's result the form that its caller expects. Most rules keep the dict.

        ``detections`` is a detector's own output. ``calibrated`` says that a calibrator came first.
        """
        return result


def _shared_metadata(statistics: SampleStatistics) -> RuleMetadata:
    """Give the metadata that every rule's fit starts from."""
    metadata = {**statistics.layout, "rows": len(statistics)}
    if "suspect" in statistics.columns:
        metadata["suspect_share"] = suspect_share(statistics["suspect"])
    if statistics.probes is not None:
        metadata |= Precision.from_probes(statistics.probes).as_metadata()
    return cast("RuleMetadata", metadata)


def _other_shape_error(output: Tensor, fitted_shape: Sequence[int | None]) -> ValueError:
    return ValueError(
        f"The output has shape {tuple(output.shape)}, but fit saw targets of shape "
        f"{('N', *fitted_shape)}. Use the same model, or fit again. "
        "Only RiskControl, without joint=True, takes images of any size. "
        f"{ADD_A_BATCH_AXIS}"
    )


def warn_if_impossible(thresholds: Tensor, alpha: float, padded: bool = False) -> None:
    """Warn if labels of probability 0 have raised a threshold so far that sets hold everything."""
    if not (thresholds >= IMPOSSIBLE).any():
        return
    if padded:
        warn(
            f"The truth is so often not among the candidates that alpha={alpha} cannot be "
            "certified, though sets hold them all. Give each sample more candidates, or raise "
            "alpha."
        )
    else:
        warn(
            f"The model gives so many calibration labels a probability of 0 (a logit of -inf) that "
            f"only full sets reach alpha={alpha}. Check any masking of the logits, or raise alpha."
        )
