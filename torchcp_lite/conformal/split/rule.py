"""Split conformal prediction, with classes, groups and weights as options.

Thresholds are kept by *slot*. Each group has a slot (without groups, all samples share one), and a
last slot stands for the groups that the fit has not seen. A randomised score has all these slots a
second time, for callers who give their own draws ``u``; each such set of slots is a *table*. Within
a slot, each class, target or tail (one end of an asymmetric interval) that needs a threshold of its
own has a *cell* of scores in ``ScoreCells``. With ``scale_by_group`` all groups share one slot.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._errors import NoSamplesError
from ..._inputs.arguments import check_rate
from ..._inputs.candidates import miss_rates
from ..._inputs.logits import with_class_axis
from ..._inputs.samples import Samples, SampleStatistics
from ..._inputs.values import one_per_sample
from ..._math.ties import gap_error, logit_size
from ..._storage.settings import is_built_in
from ..._storage.state_format import damaged_state, read_header
from ..._tasks.base import WrapperResult
from ..._tasks.losses import Losses
from ..._torch.private import buffers, write_count
from ..._torch.tensors import ArrayLike, is_readable, is_tracing, on_device_of, per_sample
from ...scores import ClassScore, Score, SetScore
from ..base import FOR_U, Rule, RuleMetadata
from ..claims import Basis, Claim
from ..grouped import check_threshold_count, unlike_fit_error
from ..guarantees import percent_of_rest, sentence
from ..quantiles import ScoreCells
from . import group_scales
from .collapse import band_widths, collapsing_alpha, warn_if_collapsing, warn_if_inflated
from .grouping import GroupIndex
from .plain_sets import PlainSets
from .weights import check_effective_sample_size, check_one_weight_per_class, read_class_weights


class SplitMetadata(RuleMetadata, total=False):
    """The plain values of a fit of :class:`SplitConformal`."""

    #: The shape of one slot's thresholds. It is empty where a slot has a single one.
    shape: list[int]
    #: How many cells a slot has. With ``class_weights``, several thresholds may share one.
    width: int
    #: Whether the calibration samples had weights, so that new ones need them too.
    weighted: bool
    #: Present if there is a second set of slots, for calls with ``u``.
    two_tables: bool
    #: For CQR, about the least alpha at which many intervals shrink to a point.
    collapsing_alpha: float
    #: With ``scale_by_group``, the largest weight of a calibration score, and the least alpha that
    #: has finite thresholds.
    largest_weight: float
    least_alpha: float


class SplitConformal(Rule):
    """Split conformal prediction: regions that contain the truth at least 1 − α of the time.

    The threshold is the k-th smallest of the n calibration scores, where k is (n + 1)(1 − α),
    rounded up. The guarantee is an average over calibration sets and new samples. These must be
    exchangeable, unless you correct for a shift with ``weights`` or ``class_weights``. With
    ``MultiLabel``, the guarantee is for the samples that have a true label.

    Args:
        score: Such as ``LAC()``, ``APS()``, ``Residual()`` or ``CQR()``.
        alpha: The share of samples that may be missed: 0.1 for 90% coverage.
        by_class: Give each class its own threshold, and so its own guarantee.
        allow_empty: If False, a set that would be empty gets the most probable class.
        delta: If given, your own calibration reaches a coverage of 1 − α with probability 1 − δ. If
            classes, groups or regression targets have their own thresholds, that applies to each
            separately.
        class_weights: For label shift, each class's new frequency divided by its frequency in the
            calibration set. ``estimate_class_weights`` estimates them.
        seed: The seed for the fit's random choices, such as which samples go to a calibrator.
        ignore_nan: Calibrate each regression target on the samples where it is not NaN.
        padded: True if each sample has its own candidates, as in multiple choice or reranking. Pad
            the logits with -inf; batches may have different numbers of columns. A target of -1
            means that no candidate is right, and counts as a miss.
        scale_by_group: For ``Residual`` with many ``groups`` that have few samples each (at least
            two) and errors of different magnitudes, such as sales series. A group's *scale* is its
            mean error. Errors are divided by their scale, and all groups share the thresholds (one
            for each target). Coverage is guaranteed on average over groups, each counting equally.
            A scale of 0 is replaced by the 10th percentile of the other groups' scales.

    Example:
        >>> from torchcp_lite import Residual
        >>> rule = SplitConformal(Residual(), alpha=0.1).fit(torch.zeros(19), torch.arange(1.0, 20))
        >>> float(rule.threshold)
        18.0

    References:
        Vovk, Gammerman and Shafer (2005). Algorithmic Learning in a Random World.
    """

    fit_metadata: SplitMetadata
    #: ``(slots, thresholds of a slot)``, at the fitted alpha.
    thresholds: Tensor
    #: ``class_weights`` as a tensor.
    label_weights: Tensor
    #: With ``scale_by_group``, each group's mean error, in the order of ``groups``.
    scales: Tensor
    scale_by_group = False
    #: A cache of ``((fit id, writes to thresholds), fast path)``. The fast path is None for a fit
    #: that does not allow one.
    _plain: tuple[tuple[int, int] | None, PlainSets | None] = (None, None)
    _unpickled = (*Rule._unpickled, "_plain")
    _accepts_groups = True

    def __init__(
        self,
        score: Score,
        alpha: float = 0.1,
        *,
        by_class: bool = False,
        allow_empty: bool = True,
        delta: float | None = None,
        class_weights: Sequence[float] | None = None,
        seed: int = 0,
        ignore_nan: bool = False,
        padded: bool = False,
        scale_by_group: bool = False,
    ) -> None:
        super().__init__(score, alpha, seed)
        self._set_ignore_nan_by_target(ignore_nan)
        self._set_padded(padded, by_class=by_class, class_weights=class_weights is not None)
        self.by_class = bool(by_class)
        self.allow_empty = bool(allow_empty)
        self.delta = None if delta is None else check_rate(delta, "delta")
        self.class_weights = read_class_weights(class_weights)
        if (by_class or class_weights is not None) and not isinstance(score, ClassScore):
            raise ValueError(
                f"by_class and class_weights need a score for one class out of K, such as LAC(), "
                f"but got {type(score).__name__}. Pass groups= or weights= to fit instead."
            )
        if not allow_empty and not isinstance(score, SetScore):
            raise ValueError("allow_empty=False is for sets; an interval is never empty.")
        if class_weights is not None:
            self._refuse_delta_with_weights()
        self.scale_by_group = bool(scale_by_group)
        if scale_by_group:
            group_scales.check_settings(score, delta)
        self.cells = ScoreCells()
        self.group_index = GroupIndex()

    def _refuse_delta_with_weights(self) -> None:
        if self.delta is not None:
            raise ValueError(
                "delta does not combine with weights or class_weights: its bound holds for "
                "exchangeable samples only. Leave one of them out."
            )

    @property
    def groups(self) -> list[int] | list[str]:
        """The groups seen at ``fit``, in the order of their thresholds (or ``scales``)."""
        return list(self.group_index.names)

    @property
    def _takes_groups(self) -> bool:
        return self.group_index.fitted

    @property
    def _slot_groups(self) -> Sequence[Any]:
        """The groups that have thresholds of their own."""
        if self.scale_by_group:
            return ()
        return self.group_index.names

    @property
    def threshold(self) -> Tensor:
        """The learnt threshold, or a tensor with one for each group, class or target.

        With ``weights``, the threshold depends on the new sample's weight, and this is its value
        for an average weight. With ``scale_by_group``, multiply it by the attribute ``scales`` to
        get each group's own threshold.
        """
        self._require_fit()
        by_group = self.thresholds[: self._n_group_slots - 1]
        by_group = by_group.reshape(-1, *self.fit_metadata["shape"])
        if self._slot_groups:
            return self.score.published(by_group)
        return self.score.published(by_group[0])

    def _guarantee(self) -> str:
        task = self.task
        held = "the truth"
        if task.whole_samples:
            held = "all of a sample's truths"
        samples = "new samples"
        if task.multilabel:
            samples += " that have a true label"
        if self.class_weights is not None or self.fit_metadata["weighted"]:
            samples += ", under the shift that the weights describe"
        if self.scale_by_group:
            samples += " from a group that is picked at random (not from each group)"
        within = []
        if self.by_class:
            within.append("class")
        if self._slot_groups:
            within.append("group")
        if self._covers_each_target:
            within.append("target")
        coverage = percent_of_rest(self.alpha)
        claim = f"The {task.region_key} hold {held} for at least {coverage} of {samples}"
        return sentence(claim, within=within, delta=self.delta)

    def _claims(self) -> list[Claim]:
        (claim,) = super()._claims()
        claim = claim._replace(basis=self._basis())
        if not self.by_class:
            return [claim]

        def losses(result: WrapperResult, target: Tensor) -> Losses:
            return claim.losses(result, target).in_cells(target)

        return [claim._replace(losses=losses, cell_kind="class")]

    def _basis(self) -> Basis:
        """Count the samples behind each threshold. The tails of one interval count as one cell."""
        tails = self.score.tails
        n_groups = self._n_group_slots - 1
        sizes, ranks = self.cells.sizes_and_ranks(self.alpha, self.delta, tails)
        first_tails = slice(0, n_groups * self.fit_metadata["width"], tails)
        basis = Basis(
            n_calibration=sizes[first_tails].reshape(n_groups, -1),
            ranks=tails * ranks[first_tails].reshape(n_groups, -1),
            groups=self.group_index.names,
        )
        if self.scale_by_group:  # a group's mean loss is a fraction, as under risk control
            return basis._replace(slack=math.e**2, is_fractional=True, averages_groups=True)
        if not self.cells.is_weighted:
            return basis
        # A new sample may be of the heaviest class, so that counts as a weight of 1.
        totals = self.cells.totals.cpu().numpy() / max(self.class_weights or [1.0])
        return basis._replace(slack=math.e, total_weights=totals[first_tails].reshape(n_groups, -1))

    @property
    def _n_group_slots(self) -> int:
        """How many slots the groups take, with the last one for unseen groups."""
        return max(1, len(self._slot_groups)) + 1

    # Fitting

    def _summarise(self, samples: Samples) -> dict[str, Tensor]:
        self._refuse_dense(samples.output)
        if samples.weights is not None:
            self._refuse_delta_with_weights()
        if self.scale_by_group and (samples.groups is None or samples.weights is not None):
            raise ValueError(
                "scale_by_group=True needs each sample's group, and takes no weights. Pass groups= "
                "to fit; a wrapper or a callback takes them from a batch_fn that returns 'groups'."
            )
        if self.score.randomized:
            scores = self._scores(samples, both_draws=True)
            columns = {"scores": scores[..., 0], "scores" + FOR_U: scores[..., 1]}
        else:
            columns = {"scores": self._scores(samples)}
        if self.class_weights is not None:
            check_one_weight_per_class(self.class_weights, samples.output)
        widths = band_widths(self.score, samples.output)
        if widths is not None:
            columns["widths"] = widths
        if self.by_class or self.class_weights is not None:
            columns["labels"] = samples.target.flatten().long()
        if samples.weights is not None:
            columns["weights"] = samples.weights
        return columns

    def _calibrate(self, statistics: SampleStatistics) -> None:
        scores = per_sample(statistics["scores"])
        self._note_slot_shape(statistics, n_scores_per_sample=scores.shape[1])
        if self.scale_by_group:
            scores, weights = self._learn_scales(statistics)
            group = scores.new_zeros(len(scores), dtype=torch.long)
        else:
            group = self._learn_groups(statistics)
            check_threshold_count(self._n_group_slots - 1, math.prod(self.fit_metadata["shape"]))
            weights = self._calibration_weights(statistics)
        self._fill_cells(statistics, scores, group, weights)

        # With weights a threshold depends on the new sample, so store those for a mean weight.
        n_tables = 2 if self.score.randomized else 1
        all_slots = torch.arange(n_tables * self._n_group_slots, device=scores.device)
        mean_weight = None
        if "weights" in statistics.columns:
            mean_weight = statistics["weights"].mean().reshape(1)

        def thresholds_at(alpha: float) -> Tensor:
            return self._look_up(self._cells_of(all_slots, scores.device), mean_weight, alpha)

        self.store(thresholds=thresholds_at(self.alpha))

        self._note_impossible(scores)
        if self.padded:
            # A truth that is no candidate has an infinite score.
            missed = (scores == math.inf).double().masked_fill(scores.isnan(), math.nan)
            self.fit_metadata["missed"] = miss_rates(missed[:, 0], weights, group, self.groups)
        if not self._warn_if_out_of_reach(self.alpha, statistics.n_learnt_from):
            self._warn_if_impossible(self.thresholds[: self._n_group_slots - 1].cpu(), self.alpha)
        if "widths" in statistics.columns:
            least_alpha = collapsing_alpha(
                statistics["widths"], lambda alpha: thresholds_at(alpha)[group], self.alpha
            )
            self.fit_metadata["collapsing_alpha"] = least_alpha
            warn_if_collapsing(self.alpha, least_alpha)
        warn_if_inflated(self.score, self.thresholds)
        if self.scale_by_group:
            group_scales.warn_if_inflated(self.thresholds)

    def _note_slot_shape(self, statistics: SampleStatistics, n_scores_per_sample: int) -> None:
        """Note how many thresholds and cells a slot has, and whether they depend on weights."""
        shape = list(statistics["scores"].shape[1:])
        n_cells = n_scores_per_sample
        if "labels" in statistics.columns:  # each class has a threshold
            n_columns = self.fit_metadata["classes"]
            assert n_columns is not None
            n_classes = max(2, n_columns)  # a single logit stands for two classes
            shape = [n_classes]
            if self.by_class:
                n_cells = n_classes
        self.fit_metadata["shape"] = shape
        self.fit_metadata["width"] = n_cells
        self.fit_metadata["weighted"] = "weights" in statistics.columns

    def _learn_groups(self, statistics: SampleStatistics) -> Tensor:
        """Remember the groups, and give the ``(N,)`` slot of each calibration sample."""
        self.group_index._forget()
        scores = statistics["scores"]
        if statistics.groups is None:
            return scores.new_zeros(len(scores), dtype=torch.long)
        return self.group_index.learn(statistics.groups, scores.device)

    def _learn_scales(self, statistics: SampleStatistics) -> tuple[Tensor, Tensor | None]:
        """Remember the groups and their scales, and give the scores and weights for the cells."""
        statistics = group_scales.without_single_samples(statistics)
        slots = self._learn_groups(statistics)
        scaled = group_scales.scaled_scores(statistics, slots, self.seed)
        scales, scores, weights = scaled
        self.fit_metadata["least_alpha"] = self.score.tails * group_scales.least_alpha(scaled)
        # The tolerance for ties must not swamp the intervals of the smallest group.
        self.store(scales=scales, output_size=self.get_buffer("output_size").minimum(scales.min()))
        self.fit_metadata["rows"] = len(scores)
        least, largest = map(float, weights.aminmax())
        if least == largest:  # then the cells need no weights, which halves their size
            self.fit_metadata["largest_weight"] = 1.0
            return scores, None
        self.fit_metadata["largest_weight"] = largest
        return scores, weights

    def _calibration_weights(self, statistics: SampleStatistics) -> Tensor | None:
        """Give each calibration sample's weight times that of its class; None if neither is given.

        It also stores ``label_weights``.
        """
        weights = statistics.columns.get("weights")
        if self.class_weights is not None:
            self.store(label_weights=statistics["scores"].new_tensor(self.class_weights))
            label_weights = self.label_weights[statistics["labels"]]
            if weights is not None:
                label_weights = label_weights * weights
            weights = label_weights
        if weights is not None:
            check_effective_sample_size(weights, self.alpha)
        return weights

    def _fill_cells(
        self, statistics: SampleStatistics, scores: Tensor, group: Tensor, weights: Tensor | None
    ) -> None:
        """Sort the ``(N, M)`` scores into ``cells``. ``group`` and ``weights`` are ``(N,)``."""
        tables = scores.reshape(1, -1)
        if self.score.randomized:
            self.fit_metadata["two_tables"] = True
            tables = torch.cat([tables, statistics["scores" + FOR_U].reshape(1, -1)])
        cells_per_slot = self.fit_metadata["width"]
        if self.by_class:
            cell = group * cells_per_slot + statistics["labels"]
        else:
            cell = self._cells_of(group, scores.device).flatten()
        if weights is not None:
            weights = weights[:, None].expand_as(scores).flatten()

        if self.task.may_have_empty_samples:
            has_target = ~tables[0].isnan()
            tables = tables[:, has_target]
            cell = cell[has_target]
            if weights is not None:
                weights = weights[has_target]
            if len(cell) == 0:
                problem = "every one is NaN" if self.ignore_nan else "none has a label of 1"
                raise NoSamplesError(f"Got no samples with a target: {problem}.")
            if self.task.multilabel:  # each sample has one score, so count those that are left
                self.fit_metadata["rows"] = len(cell)
        self.cells.fill(tables, cell, self._n_group_slots * cells_per_slot, weights)

    def _warn_if_out_of_reach(self, alpha: float, n_learnt_from: int = 0) -> bool:
        """Warn where the candidates or the samples are too few for alpha; say if it has warned."""
        if self.scale_by_group:
            lacks_groups = alpha < self.fit_metadata["least_alpha"] and not is_tracing()
            if lacks_groups:
                group_scales.warn_of_too_few_groups(alpha, len(self.scales))
            return lacks_groups
        lacks_candidates = self._check_candidates_suffice(alpha)
        cells_per_slot = self.fit_metadata["width"]
        cell_noun = None
        if self.by_class:
            cell_noun = "class"
        elif self.ignore_nan and cells_per_slot > self.score.tails:
            cell_noun = "target"  # with gaps, each has a number of samples of its own
        lacks_samples = self.cells.warn_if_too_few_samples(
            alpha,
            self.delta,
            self.score.tails,
            groups=self.group_index.names,
            cells_per_group=cells_per_slot,
            cell_noun=cell_noun,
            n_learnt_from=n_learnt_from,
        )
        return lacks_candidates or lacks_samples

    def _threshold_counts(self, per: str) -> int | list[int] | None:
        uses_plain_rank = self.delta is None and not (self.cells.is_weighted or self.scale_by_group)
        if not uses_plain_rank or self.score.tails > 1 or self.ignore_nan:
            return None
        counts = torch.tensor(self.cells.counts).reshape(-1, self.fit_metadata["width"])
        counts = counts[: self._n_group_slots]
        if per == "class" and self.by_class:
            return counts.sum(dim=0).tolist()
        if per == "group" and self._takes_groups:
            counts_of_seen_groups = counts[:-1]
            if self.by_class:
                return counts_of_seen_groups.sum(dim=1).tolist()
            return counts_of_seen_groups[:, 0].tolist()
        return self._n_samples

    # Loading

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        slot_shape = self.fit_metadata["shape"]
        n_slots = max(2, len(self.thresholds))  # at least one group, and the unseen groups
        shapes: dict[str, Sequence[int]] = {"thresholds": (n_slots, math.prod(slot_shape))}
        if self.class_weights:
            shapes["label_weights"] = slot_shape
        return shapes

    def _check_loaded(
        self, shapes: dict[str, list[int]], state: Mapping[str, Tensor], prefix: str
    ) -> None:
        super()._check_loaded(shapes, state, prefix)
        # ``cells`` is loaded after this rule, so its counts are read from the state.
        n_cells = len(read_header(state, f"{prefix}cells.")["facts"]["counts"])
        if len(self.thresholds) * self.fit_metadata["width"] != n_cells:
            raise damaged_state(f"{prefix}thresholds lacks the samples of some groups")

    # Prediction

    def forward(
        self,
        output: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        alpha: float | None = None,
        u: ArrayLike | None = None,
    ) -> Tensor:
        """Return bool sets ``(N, K)``, or intervals ``(N, 2)`` or ``(N, D, 2)``.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            groups: Each sample's group, if ``fit`` had groups.
            weights: Each sample's weight, if ``fit`` had weights.
            alpha: A different miss rate for this call. It needs no new fit.
            u: Your own random number between 0 and 1 for each sample, for a randomised score such
                as ``APS``. By default it is a hash of the output. Other scores ignore it.
        """
        has_no_options = groups is None and weights is None and alpha is None
        if has_no_options and type(output) is Tensor and is_readable(output):
            sets = self._plain_sets(output, u)
            if sets is not None:
                return sets

        values, slot, sample_weights = self._read_call(output, groups, weights, u)
        if self.scale_by_group and slot is not None:
            shared = self._thresholds_for(None, None, alpha, values.device)
            threshold = group_scales.in_units_of_groups(shared, self.scales, slot)
        else:
            threshold = self._thresholds_for(slot, sample_weights, alpha, values.device)
        if not isinstance(self.score, SetScore):
            threshold = threshold.reshape(threshold.shape[0], *self.fit_metadata["shape"])
        region = self._region(values, threshold, u)
        if not self.allow_empty:
            region = _never_empty(region, values)
        return on_device_of(output, self._of_candidates(region, values))

    def p_values(
        self,
        output: ArrayLike,
        u: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> Tensor:
        """Return each class's conformal p-value, ``(N, K)``.

        A class's p-value is roughly the share of calibration scores that are at least as high as
        its own, so a plausible class has a high one. The set for a miss rate α has the classes
        whose p-value exceeds α, before any effect of ``delta`` or ``allow_empty``.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            u: Your own random number between 0 and 1 for each sample, for a randomised score such
                as ``APS``. By default it is a hash of the output. Other scores ignore it.
            groups: Each sample's group, if ``fit`` had groups.
            weights: Each sample's weight, if ``fit`` had weights.
        """
        if not isinstance(self.score, SetScore):
            raise TypeError(
                f"p_values needs a score for classes, but this has {type(self.score).__name__}."
                " For intervals at other levels, call the rule with alpha=."
            )
        values, slot, sample_weights = self._read_call(output, groups, weights, u)
        score = self.score

        def label_scores(logits: Tensor, draws: Any) -> Tensor:
            logits, draws = self._score_inputs(logits, draws)
            return score.entry_thresholds(logits, draws)

        # Of two scores the lower is the safer, since it gives the higher p-value.
        scores = self._at_precision(self._fitted_precision, label_scores, values, u, torch.minimum)
        result_shape = scores.shape
        if scores.ndim == 1:
            scores = scores[:, None]
        new_weight = self._new_weight(sample_weights, values.device)
        p_values = self.cells.p_values(scores, self._cells_of(slot, values.device), new_weight)
        return on_device_of(output, self._of_candidates(p_values.reshape(result_shape), values))

    def _read_call(
        self,
        output: ArrayLike,
        groups: ArrayLike | None,
        weights: ArrayLike | None,
        u: ArrayLike | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Check the arguments of a prediction, and give the output, the slots and the weights.

        The slots are ``(N,)``, or ``(1,)`` if all samples share a slot, or None for slot 0.
        """
        values = self._read(output)
        self._refuse_dense(values)
        needs_groups = self._takes_groups
        if (groups is not None) != needs_groups:
            raise unlike_fit_error("groups", needs_groups)
        needs_weights = self.fit_metadata["weighted"]
        if (weights is not None) != needs_weights:
            raise unlike_fit_error("weights", needs_weights)

        slot = None
        if groups is not None:
            slot = self.group_index(groups, values)
        if u is not None and "two_tables" in self.fit_metadata:
            if slot is None:
                slot = values.new_zeros(1, dtype=torch.long)
            slot = slot + self._n_group_slots  # the same group in the second table
        if weights is None:
            return values, slot, None
        return values, slot, one_per_sample(weights, "weights", values)

    def _thresholds_for(
        self, slot: Tensor | None, weights: Tensor | None, alpha: float | None, device: torch.device
    ) -> Tensor:
        """Give a row of thresholds for each new sample, or a single row that all share."""
        if alpha is None and weights is None:
            stored = self.thresholds.to(device)
            if slot is None:
                return stored[:1]
            return stored[slot]
        if alpha is None:
            return self._look_up(self._cells_of(slot, device), weights, self.alpha)

        alpha = check_rate(alpha, "alpha")
        warn_if_collapsing(alpha, self.fit_metadata.get("collapsing_alpha", 1.0))
        thresholds = self._look_up(self._cells_of(slot, device), weights, alpha)
        if not self._warn_if_out_of_reach(alpha):
            self._warn_if_impossible(thresholds, alpha)
        return thresholds

    def _cells_of(self, slot: Tensor | None, device: torch.device) -> Tensor:
        """Give the numbers of each slot's cells, as ``(slots, cells)``. None stands for slot 0."""
        cells_per_slot = self.fit_metadata["width"]
        first_cells = torch.arange(cells_per_slot, device=device)[None]
        if slot is None:
            return first_cells
        return slot[:, None] * cells_per_slot + first_cells

    def _target_cells(
        self, output: Tensor, groups: ArrayLike | None, weights: ArrayLike | None
    ) -> tuple[Tensor, Tensor | None]:
        """For regression, give the cell of each target's scores, and the checked weights."""
        values, slot, sample_weights = self._read_call(output, groups, weights)
        cell = self._cells_of(slot, values.device)
        return cell.reshape(len(cell), *self.fit_metadata["shape"]), sample_weights

    def _look_up(self, cell: Tensor, weights: Tensor | None, alpha: float) -> Tensor:
        """Give the threshold of each ``cell``, for new samples of these ``(N,)`` weights."""
        tail_alpha = alpha / self.score.tails
        new_weight = self._new_weight(weights, cell.device)
        if self.scale_by_group:
            weight = group_scales.new_sample_weight(self.fit_metadata["largest_weight"], tail_alpha)
            new_weight = torch.full((1,), weight, dtype=torch.float64, device=cell.device)
        if new_weight is None:
            return self.cells.at_rank(cell, alpha, self.delta, self.score.tails)
        return self.cells.at_alpha(cell, new_weight, tail_alpha)

    def _new_weight(self, weights: Tensor | None, device: torch.device) -> Tensor | None:
        """Give the weight that each new sample would have with each label.

        The result broadcasts to ``(N, K)``. It is None without ``weights`` and ``class_weights``.
        """
        if weights is not None:
            weights = weights.double()[:, None]
        if self.class_weights is None:
            return weights
        label_weights = self.label_weights.to(device)[None]
        if weights is None:
            return label_weights
        return label_weights * weights

    # The fast path for a server's usual call

    def _plain_sets(self, output: Tensor, u: ArrayLike | None) -> Tensor | None:
        """Give the sets by the fast path, or None if the fit or the output does not allow it."""
        self._require_fit()
        # The fast path holds the thresholds as floats, so it must notice a write to the tensor.
        thresholds = buffers(self)["thresholds"]
        if thresholds.is_inference():  # such a tensor does not count its writes
            this_fit = (self._fit_id, -1)
        else:
            this_fit = (self._fit_id, write_count(thresholds))
        prepared_for, plain_sets = self._plain
        if prepared_for != this_fit:
            plain_sets = self._prepare_plain_sets()
            self._plain = (this_fit, plain_sets)
        if plain_sets is None:
            return None
        sets = plain_sets.of(output, u)
        if sets is None or self.allow_empty:
            return sets
        return _never_empty(sets, output)

    def _prepare_plain_sets(self) -> PlainSets | None:
        """Give the fast path for this fit, or None if the fit needs the full one."""
        score = self.score
        if not (isinstance(score, ClassScore) and score._makes_its_draws):
            return None
        if self._is_format_1 and (score.randomized or score._ranks_classes):
            return None  # such a fit needs the draws and logits of _score_inputs
        if not is_built_in(type(self)):  # a subclass may have changed a step of the full path
            return None
        if self.fit_metadata["shape"] or self.fit_metadata["weighted"] or self._takes_groups:
            return None  # there is more than one threshold
        n_classes = self.fit_metadata["classes"]
        if n_classes is None or n_classes == 1:
            return None
        # Without groups a table has two slots: all samples, then unseen groups. So the slot
        # before the last is that of calls with ``u``, whether there is one table or two.
        return PlainSets(
            score=score,
            kernel=score._kernel(),
            threshold=float(self.thresholds[0]),
            threshold_for_u=float(self.thresholds[-2]),
            n_classes=n_classes,
            suspect_share=self.fit_metadata.get("suspect_share"),
            precision=self._fitted_precision,
        )


def as_rule(part: Rule | Score, alpha: float) -> Rule:
    """Give a rule as it is, and wrap a score in a ``SplitConformal`` at ``alpha``."""
    if isinstance(part, Rule):
        return part
    return SplitConformal(part, alpha)


def _never_empty(sets: Tensor, logits: Tensor) -> Tensor:
    """Put the top class into each set that is empty, along with any that tie with it."""
    if sets.ndim == 1:  # there is a single label, which is thus the top one
        return torch.ones_like(sets)
    if sets.shape != logits.shape:  # a single logit stands for two classes
        logits = with_class_axis(logits)
    top = logits.amax(dim=1, keepdim=True)
    is_top = (logits == top) | (logits >= top - gap_error(logit_size(top, top)))
    is_empty = ~sets.any(dim=1, keepdim=True)
    return sets | (is_top & is_empty)
