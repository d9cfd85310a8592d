"""What every rule shares: fitting in two steps, so that data can be streamed and gathered."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._errors import warn
from .._inputs import candidates
from .._inputs.arguments import check_alpha, check_instance, check_integer
from .._inputs.logit_checks import suspect_share
from .._inputs.logits import check_same_classes, class_count
from .._inputs.precision import Precision, Predictor, probe_precision
from .._inputs.samples import Samples, SampleStatistics, n_learning_samples, split_keys
from .._inputs.targets import needs_float64, without_nan
from .._inputs.values import ADD_A_BATCH_AXIS, check_not_empty
from .._math.ties import typical_size
from .._storage.fitted_module import FitMetadata, FittedModule
from .._tasks.base import Measure, Task
from .._tasks.candidates import classification, fixed_classes_error
from .._torch.private import buffers
from .._torch.tensors import ArrayLike, is_readable, per_sample
from ..scores import RegressionScore, Score, SetScore
from ..scores.base import read_output
from ..scores.own import check_own_score
from .columns import warn_if_one_class
from .horizons import VARYING_HORIZON, with_one_horizon

_Self = TypeVar("_Self", bound="Rule")

#: The share of rows that a score which learns takes, when nothing else learns.
TUNING_SHARE = 0.25
#: In a layout or a fit: the score's bounds are in other units, and the pipeline applies them.
TRANSFORMED = "transformed"
#: In a fit: it was made by a release that wrote format 1.
FORMAT_1 = "format_1"
#: Ends the names of what a rule keeps for callers who give their own draws.
FOR_U = "_for_u"
#: A label's score from here on is that of a probability of 0, or of a mask such as -1e9.
IMPOSSIBLE = 1e8
#: In a layout: the outputs were probabilities or went through a calibrator, and so are log-odds.
CONVERTED = "converted"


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
    #: Present if the score's bounds are in other units, so that the pipeline applies them.
    transformed: bool
    #: The share of the calibration outputs that looked like probabilities instead of logits.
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
    """Turns held-out samples into a threshold for ``score``.

    A new rule defines ``_summarise``, ``_calibrate`` and ``forward``. One that gives something
    other than a region also sets ``answer_key`` and defines :meth:`measures`.

    Args:
        score: Says how badly a label fits an output.
        alpha: The miss rate.
        seed: For the random choices, so that they repeat.
    """

    ignore_index: int | None = None
    ignore_nan = padded = False
    #: Whether it has ``distribution(output, *, groups, weights, u)``.
    _gives_distributions = False
    #: Whether it is right for any increasing score, and not only for logits.
    _takes_any_scale = False
    #: What wrappers call its answer; by default the task's "sets" or "intervals".
    answer_key: str | None = None
    #: The columns of ``_summarise`` whose width depends on the rows.
    _ragged: tuple[str, ...] = ()
    #: Those among them that are 0 just where an entry is padding.
    _in_use: tuple[str, ...] = ()

    def __init__(self, score: Score, alpha: float, seed: int) -> None:
        super().__init__()
        check_instance(score, "score", Score, "LAC() or Residual()")
        # A score that learns holds state, which another rule must not overwrite.
        self.score = copy.deepcopy(score) if score.learns else score
        self.alpha = check_alpha(alpha)
        self.seed = check_integer(seed, "seed")

    @property
    def task(self) -> Task:
        """The kind of outputs and targets that it takes."""
        task = replace(self.score._prediction_task(self.ignore_index), ignore_nan=self.ignore_nan)
        return classification(task.multilabel, self.ignore_index, True) if self.padded else task

    def _set_padded(self, padded: bool, **class_options: object) -> None:
        if padded and not isinstance(self.score, SetScore):
            raise ValueError(
                f"padded=True is for sets of candidates, but {type(self.score).__name__} gives "
                "intervals. For targets with gaps, pass ignore_nan=True."
            )
        self.padded = bool(padded)
        class_options[type(self.score).__name__] = self.score._needs_fixed_classes
        if self.task.padded and (given := [name for name, on in class_options.items() if on]):
            raise fixed_classes_error(given[0])

    def _as_classes(self, rows: Samples) -> Samples:
        """Turn padded candidates into the classes that a score takes."""
        if not self.padded:
            return rows
        logits = candidates.as_classes(rows.output, multilabel := self.task.multilabel)
        if self._has_own_loss:
            return replace(rows, output=logits)
        labels = candidates.as_labels(rows.target, logits, multilabel, self.ignore_index)
        return replace(rows, output=logits, target=labels)

    def _of_candidates(self, found: Tensor, logits: Tensor) -> Tensor:
        """Undo :meth:`_as_classes` for sets or p-values."""
        return candidates.of_candidates(found, logits) if self.padded else found

    def _check_reach(self, alpha: float) -> bool:
        """Raise or warn where truths that are no candidate use up alpha; say if it has warned."""
        return self.padded and candidates.check_reach(self.fit_metadata["missed"], alpha)

    def _set_ignore_nan(self, ignore_nan: bool) -> None:
        self.ignore_nan = bool(ignore_nan)
        if ignore_nan and not self.task.regression:
            raise ValueError(
                f"ignore_nan=True is for regression, but got {type(self.score).__name__}. Drop "
                "unlabelled samples, or mark pixels and tokens with RiskControl's ignore_index."
            )

    def _with_padding(self, mark: int) -> "Rule":
        """This rule for tokens whose padding is ``mark``, if it takes tokens at all."""
        return self

    def _set_ignore_nan_by_target(self, ignore_nan: bool) -> None:
        """``ignore_nan``, for a rule with a threshold for each target."""
        self._set_ignore_nan(ignore_nan)
        if ignore_nan and self.task.whole_samples:
            raise ValueError(
                "joint=True covers all of a sample's targets at once, which samples with gaps "
                "cannot calibrate. Leave it or ignore_nan out."
            )

    @property
    def _takes_groups(self) -> bool:
        """Whether prediction needs each row's group."""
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

    def measures(self) -> dict[str, Measure]:
        """What a test logs and draws of its answers, by name."""
        from ..metrics.measures import region_measures  # serving does without torchmetrics

        return region_measures(self.task, self.alpha)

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
    def _n_samples(self) -> int:
        """How many calibration samples the threshold was set from."""
        return int(self.fit_metadata["rows"])

    def _threshold_counts(self, cells: str) -> int | list[int] | None:
        """How many rows set the threshold of each "class" or "group", where chance is known."""
        return None

    def _check_reachable(self, rows: int) -> None:
        """Raise if it cannot be fitted on so few rows, whatever they hold."""

    @abstractmethod
    def _summarise(self, rows: Samples) -> dict[str, Tensor]:
        """The few numbers of each row that the threshold needs, in place of its output."""

    @abstractmethod
    def _calibrate(self, statistics: SampleStatistics) -> None:
        """Set the threshold."""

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
        """The region of each sample.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            groups: Each sample's group, if ``fit`` had groups.
            weights: Each sample's weight, if ``fit`` had weights.
            alpha: Another miss rate than the fitted one. It needs no new fit.
            u: For a randomised score, your own uniform draw for each sample. By default the draw
                follows from the output, so that the same input gets the same set.
        """

    def _in_layout(self, output: Tensor, **options: Any) -> Tensor:
        """Give its answer for an output in the engine's layout; for most rules, that of a call."""
        answer: Tensor = self(output, **options)
        return answer

    def _for_caller(self, result: dict[str, Tensor], given: Any, *, calibrated: bool) -> Any:
        """Give a wrapper's result the form that its caller expects. Most rules keep the dict.

        ``given`` is a detector's own output, and ``calibrated`` says that a calibrator came first.
        """
        return result

    def _check_exportable(self) -> None:
        """Raise if a wrapper with this rule cannot be exported to ONNX."""

    def fit(
        self: _Self,
        output: ArrayLike,
        target: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> _Self:
        """Calibrate on the outputs of samples that the model has never learnt from.

        Args:
            output: The model's outputs: logits, predictions or quantiles, as the score expects.
            target: The truth for each sample.
            groups: An integer or a name for each sample, for a guarantee within each group.
            weights: For covariate shift, each sample's density under the new data over that under
                the calibration data, up to a constant.
        """
        rows = Samples.read(output, target, groups, weights)
        check_not_empty(len(rows))
        if self.task.regression:
            rows = self.task.in_layout(rows)
        self.score._inspect(rows.output, rows.target)
        self.score._inspect_outputs(rows.output, rows.target)
        self.score._warn_of_other_units(rows.output, rows.target)
        with self._transaction():
            if self.score.learns:
                order = split_keys(self.seed, rows.index).argsort()
                count = n_learning_samples(len(rows), TUNING_SHARE)
                self.tune(rows.take(order[:count]))
                rows = rows.take(order[count:].sort().values)
            self.calibrate(self._joined([self._calibration_scores(rows)]))
        return self

    def tune(self, rows: Samples) -> None:
        """Let the score learn from rows that will not set the threshold."""
        with rows.numbered():
            rows = self._as_classes(rows)
            self.score.tune(rows.output, rows.target, self.alpha, rows.uniforms(self.seed, "tune"))

    def _calibration_scores(self, rows: Samples) -> SampleStatistics:
        """Check some rows and reduce them to what :meth:`calibrate` needs."""
        suspects = self.score._suspect_samples(rows.output)
        probes = probe_precision(rows.output, rows.index)
        with rows.numbered():
            rows = self._as_classes(rows)
            columns = self._summarise(rows)
            self._check_bounds(rows)
        known = without_nan(rows.target) if self.ignore_nan else rows.target
        check_own_score(self.score, rows.output, known, self.ignore_index)
        if isinstance(self.score, RegressionScore):
            sizes = self.score.band(rows.output).size()
            # Targets have units of their own, but the pixels of an image share one.
            columns["sizes"] = sizes if sizes.ndim <= 2 else per_sample(sizes).amax(dim=1)
        if self.task.multilabel or self.ignore_index is not None or self.ignore_nan:
            columns["empty"] = self.task.empty_samples(rows.target)
        one_class_each = not (self.task.regression or self.task.multilabel or self.padded)
        if one_class_each and rows.target.numel() == len(rows) and rows.output.ndim <= 2:
            columns["class"] = rows.target.flatten().int()
        if suspects is not None:
            columns["suspect"] = suspects
        ragged = {name: 0.0 for name in self._ragged if name in columns}
        layout = self._layout(rows) | ({TRANSFORMED: True} if TRANSFORMED in rows.layout else {})
        return SampleStatistics(
            rows.index, columns, rows.groups, layout, ragged=ragged, probes=probes
        )

    def _joined(self, chunks: Sequence[SampleStatistics]) -> SampleStatistics:
        """Join what :meth:`_calibration_scores` gave, for :meth:`calibrate`."""
        if self.ignore_nan:
            chunks = with_one_horizon(chunks)
        if self._in_use:
            return SampleStatistics.join_unpadded(chunks, self._in_use)
        return SampleStatistics.join(chunks).in_order()

    def _check_bounds(self, rows: Samples) -> None:
        if isinstance(self.score, RegressionScore) and TRANSFORMED not in rows.layout:
            self.score._check_bounds(rows.target, self.ignore_index)

    def _scores(self, rows: Samples, *, both_draws: bool = False) -> Tensor:
        """The targets' scores; NaN for a missing target, and for a row without a true label.

        ``both_draws`` adds a last axis: for the outputs' own draws, and for independent ones.
        """
        output, target = rows.output, without_nan(rows.target) if self.ignore_nan else rows.target
        if both_draws:
            scores = self.score._with_both_draws(replace(rows, target=target), self.seed)
        else:
            scores = self.score(output, target, self.score._inputs(output, None)[1])[..., None]
        if self.ignore_nan:
            shape = (*scores.shape[:-2], 1) if self.score.tails == 2 else scores.shape[:-1]
            scores = scores.masked_fill(rows.target.isnan().reshape(*shape, 1), math.nan)
        elif self.task.multilabel:
            scores = scores.masked_fill(self.task.empty_samples(target)[:, None], math.nan)
        elif self.padded:
            scores = scores.masked_fill(target[:, None] == output.shape[1] - 1, math.inf)
        return scores if both_draws else scores[..., 0]

    def _test_draws(self, rows: Samples) -> Tensor | None:
        """The ``u`` for measuring it: none, as in serving, unless it would draw at random."""
        draws = FORMAT_1 in self.fit_metadata and self.score.randomized
        return rows.uniforms(self.seed, "test", self.ignore_index) if draws else None

    def _current_metadata(self, header: dict[str, Any]) -> dict[str, Any]:
        facts = super()._current_metadata(header)
        return {**facts, FORMAT_1: True} if facts and header["format"] == 1 else facts

    def _score_inputs(self, output: Tensor, u: ArrayLike | None) -> tuple[Tensor, ArrayLike | None]:
        return self.score._inputs(output, u, format_1=FORMAT_1 in self.fit_metadata)

    def calibrate(self, statistics: SampleStatistics) -> None:
        """Set the threshold from the statistics of all samples, in stream order."""
        with self._transaction():
            buffers(self).clear()
            self.fit_metadata = {**statistics.layout, "rows": len(statistics)}
            if "suspect" in statistics.columns:
                self.fit_metadata["suspect_share"] = suspect_share(statistics["suspect"])
            if statistics.probes is not None:
                self.fit_metadata |= Precision.from_probes(statistics.probes).as_metadata()
            if "sizes" in statistics.columns:
                self.store(output_size=typical_size(statistics["sizes"]))
            if "class" in statistics.columns:
                warn_if_one_class(statistics["class"])
            self._calibrate(statistics)
            self._take_snapshot()

    def _layout(self, rows: Samples) -> dict[str, Any]:
        if isinstance(self.score, RegressionScore):
            targets = list(self.score.band(rows.output[:0]).lower.shape[1:])
            return {
                "targets": self._fixed_sizes(targets),
                "float64": needs_float64(rows.target),
            }
        masks = self.task.multilabel and rows.output.ndim > 2
        return {"classes": None if masks or self.padded else class_count(rows.output)}

    def _fixed_sizes(self, targets: Sequence[int | None]) -> list[int | None]:
        """The shape of a row's targets, with None where new rows may differ from it."""
        return list(targets)

    @property
    def _longest_horizon(self) -> int | None:
        """The number of targets, if the fit saw batches that had fewer too."""
        return self.fit_metadata["targets"][0] if VARYING_HORIZON in self.fit_metadata else None

    def _without_unit_axis(self, output: Tensor) -> Tensor:
        """Drop an axis of size 1 that follows the axes of the fit's targets."""
        targets = self.fit_metadata.get("targets")
        if targets is None:
            return output
        axis = 1 + max(1, len(targets))
        if output.ndim > axis and output.shape[axis] == 1:
            return output.squeeze(axis)
        return output

    def _read(self, output: ArrayLike) -> Tensor:
        """A new output, checked against what ``fit`` saw."""
        self._require_fit()
        values = read_output(output)
        if isinstance(self.score, RegressionScore):
            values = self._without_unit_axis(values)
            found = self.score.band(values).lower.shape[1:]
            if self._fixed_sizes(found) != self._fixed_sizes(self.fit_metadata["targets"]):
                raise ValueError(
                    f"The output has shape {tuple(values.shape)}, but fit saw targets of shape "
                    f"{('N', *self.fit_metadata['targets'])}. Use the same model, or fit again. "
                    "Only RiskControl, without joint=True, takes images of any size. "
                    f"{ADD_A_BATCH_AXIS}"
                )
        elif self.fit_metadata["classes"] is not None:
            check_same_classes(values, self.fit_metadata["classes"])
        self.score._inspect_new(values, self.fit_metadata.get("suspect_share"))
        if self.padded:
            logits = candidates.as_classes(values, getattr(self.score, "multilabel", False))
            # The dtype tells how the output was rounded.
            return logits.to(values.dtype) if values.is_floating_point() else logits
        return values

    def _at_precision(
        self,
        precision: Precision | None,
        predictor: Predictor,
        output: Tensor,
        u: ArrayLike | None,
        widest: Callable[[Tensor, Tensor], Tensor] = torch.logical_or,
    ) -> Tensor:
        """Give a classifier's result, so that it holds at another precision than the fit's."""
        if precision is None:
            return predictor(output, u)
        if self.answer_key is not None:  # there is no larger set to fall back on
            return predictor(precision.rounded(output), u)
        return precision.predict(
            predictor,
            output,
            u,
            multilabel=getattr(self.score, "multilabel", False),
            own_draws=self.score.randomized and output.ndim <= 2,
            widest=widest,
        )

    def _region(self, output: Tensor, threshold: Tensor, u: ArrayLike | None) -> Tensor:
        precision = Precision.saved_in(self.fit_metadata)

        def sets(logits: Tensor, draws: Any) -> Tensor:
            logits, draws = self._score_inputs(logits, draws)
            return self.score.region(logits, threshold, draws)

        if not isinstance(self.score, RegressionScore):
            return self._at_precision(precision, sets, output, u)
        output, u = self._score_inputs(output, u)
        size, float64 = getattr(self, "output_size", None), self.fit_metadata["float64"]
        rounding = 0.0 if precision is None else precision.rounding_error(output)
        intervals = self.score._fitted_region(output, threshold, u, size, float64, rounding)
        return intervals if TRANSFORMED in self.fit_metadata else self.score._clipped(intervals)

    def _note_impossible(self, scores: Tensor) -> None:
        """Remember whether the model gave any calibration label a probability of 0."""
        if isinstance(self.score, SetScore) and (scores >= IMPOSSIBLE).any():
            self.fit_metadata["impossible"] = True

    def _warn_if_impossible(self, thresholds: Tensor, alpha: float) -> None:
        """Warn where such labels are too many for any threshold short of the full set."""
        if "impossible" in self.fit_metadata and is_readable(thresholds):
            warn_if_impossible(thresholds, alpha, self.padded)

    def _warn_of_labels_at_zero(self, share: float) -> None:
        """Warn if a calibrator has hidden that this share of the labels had a probability of 0."""
        if self.answer_key is None and share > self.alpha:
            warn_if_impossible(torch.tensor(IMPOSSIBLE, device="cpu"), self.alpha)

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
                    f"{type(self).__name__} gives no guarantee with {name}=. Leave it out, or use "
                    "SplitConformal."
                )


def warn_if_impossible(thresholds: Tensor, alpha: float, padded: bool = False) -> None:
    """Warn of thresholds that labels of probability 0 have pushed to the full set."""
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
