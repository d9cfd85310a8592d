"""Split conformal prediction, with classes, groups and weights as options."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._errors import NoSamplesError, warn
from ..._inputs.arguments import check_rate
from ..._inputs.candidates import miss_rate
from ..._inputs.logits import with_class_axis
from ..._inputs.precision import Precision
from ..._inputs.samples import Samples, SampleStatistics
from ..._inputs.values import one_per_sample
from ..._math.ties import gap_error, logit_size
from ..._storage.settings import is_built_in
from ..._storage.state_format import damaged, read_header
from ..._torch.private import buffers, version
from ..._torch.tensors import ArrayLike, is_readable, on_device_of, per_sample
from ...scores import ClassScore, Score, SetScore
from ..base import FOR_U, FORMAT_1, Rule
from ..quantiles import ScoreCells
from .collapse import band_widths, collapsing_alpha, warn_if_collapsing
from .grouping import GroupIndex
from .plain_sets import PlainSets
from .weights import read_class_weights

_MOST_THRESHOLDS = 10_000_000


class SplitConformal(Rule):
    """Split conformal prediction: regions that hold the truth with probability at least 1 − α.

    The threshold is the ⌈(n + 1)(1 − α)⌉-th smallest of n held-out scores (Vovk, Gammerman and
    Shafer, 2005). The probability is over calibration and new samples alike, which must be
    exchangeable, apart from any shift that ``weights`` or ``class_weights`` describe.
    With ``MultiLabel``, the guarantee is over the samples that have a true label.

    Args:
        score: Such as ``LAC()``, ``APS()``, ``Residual()`` or ``CQR()``.
        alpha: The share of samples that may be missed: 0.1 for 90% coverage.
        by_class: A threshold, and so a guarantee, for each class.
        allow_empty: If False, a set that would be empty gets the most probable class.
        delta: Reach 1 − α with probability 1 − δ over the calibration samples, not only on average.
            With classes, groups or targets, that holds for each of them separately.
        class_weights: For label shift, each class's new frequency over its calibration frequency.
        seed: For the random choices of the fit, such as how it splits the calibration set.
        ignore_nan: Calibrate each regression target on the samples where it is not NaN.
        padded: Each sample has its own candidates, as in multiple choice or reranking. A logit of
            -inf is no candidate, and widths may differ between batches. A target of -1 means that
            the truth is not among them, and counts as a miss.

    Example:
        >>> from torchcp_lite import Residual
        >>> rule = SplitConformal(Residual(), alpha=0.1).fit(torch.zeros(19), torch.arange(1.0, 20))
        >>> float(rule.threshold)
        18.0
    """

    thresholds: Tensor
    label_weights: Tensor
    #: The fit that it was prepared for, and the short way to sets if that fit has one.
    _plain: tuple[tuple[int, int] | None, PlainSets | None] = (None, None)
    _unpickled = (*Rule._unpickled, "_plain")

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
    ) -> None:
        super().__init__(score, alpha, seed)
        self._set_ignore_nan_by_target(ignore_nan)
        self._set_padded(padded, by_class=by_class, class_weights=class_weights is not None)
        self.by_class, self.allow_empty = bool(by_class), bool(allow_empty)
        self.delta = None if delta is None else check_rate(delta, "delta")
        self.class_weights = None if class_weights is None else read_class_weights(class_weights)
        if (by_class or class_weights is not None) and not isinstance(score, ClassScore):
            raise ValueError(
                f"by_class and class_weights need a score for one class out of K, such as LAC(), "
                f"but got {type(score).__name__}. Pass groups= or weights= to fit instead."
            )
        if not allow_empty and not isinstance(score, SetScore):
            raise ValueError("allow_empty=False is for sets; an interval is never empty.")
        self._check_delta(class_weights is not None)
        self.cells, self.group_index = ScoreCells(), GroupIndex()

    def _check_delta(self, weighted: bool) -> None:
        if weighted and self.delta is not None:
            raise ValueError(
                "delta does not combine with weights or class_weights: its bound holds for "
                "exchangeable samples only. Leave one of them out."
            )

    @property
    def groups(self) -> list[int] | list[str]:
        """The groups seen at ``fit``, in the order of ``threshold``'s first axis."""
        return self.group_index.names

    @property
    def _takes_groups(self) -> bool:
        return self.group_index.fitted

    @property
    def threshold(self) -> Tensor:
        """The learnt threshold: one number, or one for each group, class or target.

        After a fit with ``weights`` it is that of a new sample of the mean calibration weight.
        """
        self._require_fit()
        table = self.thresholds[: self._places - 1].reshape(-1, *self.fit_metadata["shape"])
        return self.score.published(table if self.groups else table[0])

    @property
    def _places(self) -> int:
        """The groups, and one for unseen groups. As many again follow for calls with ``u``."""
        return max(1, len(self.group_index.fit_metadata.get("names", ()))) + 1

    def _summarise(self, rows: Samples) -> dict[str, Tensor]:
        self._refuse_dense(rows.output)
        self._check_delta(rows.weights is not None)
        scores = self._scores(rows, both_draws=self.score.randomized)
        classes = with_class_axis(rows.output[:0].float()).shape[1]
        if self.class_weights is not None and len(self.class_weights) != classes:
            raise ValueError(
                f"class_weights has {len(self.class_weights)} entries, but the output has "
                f"{classes} classes. Pass one for each class."
            )
        columns = {"scores": scores}
        if self.score.randomized:
            columns = {"scores": scores[..., 0], "scores" + FOR_U: scores[..., 1]}
        if (widths := band_widths(self.score, rows.output)) is not None:
            columns["widths"] = widths
        if self.by_class or self.class_weights is not None:
            columns["labels"] = rows.target.flatten().long()
        return columns if rows.weights is None else {**columns, "weights": rows.weights}

    def _calibrate(self, statistics: SampleStatistics) -> None:
        scores, own_weights = per_sample(statistics["scores"]), statistics.columns.get("weights")
        shape = list(statistics["scores"].shape[1:])
        if "labels" in statistics.columns:
            shape = [max(2, self.fit_metadata["classes"])]
        width = shape[0] if self.by_class else scores.shape[1]
        self.fit_metadata |= {"shape": shape, "width": width, "weighted": own_weights is not None}
        self.group_index._forget()
        group = scores.new_zeros(len(scores), dtype=torch.long)
        if statistics.groups is not None:
            group = self.group_index.learn(statistics.groups, scores.device)
        _check_threshold_count(self._places - 1, math.prod(shape))
        tables = scores.reshape(1, -1)
        if self.score.randomized:
            self.fit_metadata["two_tables"] = True
            tables = torch.cat([tables, statistics["scores" + FOR_U].reshape(1, -1)])
        places = torch.arange(len(tables) * self._places, device=scores.device)
        cell = (
            group * width + statistics["labels"] if self.by_class else self._cells_of(group, scores)
        )
        weights = self._calibration_weights(statistics)
        spread = None if weights is None else weights[:, None].expand_as(scores).flatten()
        cells = cell.flatten()
        if self.ignore_nan or self.task.multilabel:
            known = ~tables[0].isnan()
            tables, cells = tables[:, known], cells[known]
            spread = None if spread is None else spread[known]
            if len(cells) == 0:
                problem = "every one is NaN" if self.ignore_nan else "none has a label of 1"
                raise NoSamplesError(f"Got no samples with a target: {problem}.")
            if self.task.multilabel:
                self.fit_metadata["rows"] = len(cells)
        self.cells.fill(tables, cells, self._places * width, spread)
        typical = None if own_weights is None else own_weights.mean().reshape(1)

        def table(alpha: float) -> Tensor:
            return self._look_up(self._cells_of(places, scores), typical, alpha)

        self.store(thresholds=table(self.alpha))
        self._note_impossible(tables[0])
        if self.padded:
            self._note_missed(scores[:, 0], group, weights)
        warned = self._check_reach(self.alpha)
        if not (self._warn_if_scant(self.alpha, statistics.learnt_from) or warned):
            self._warn_if_impossible(self.thresholds[: self._places - 1].cpu(), self.alpha)
        if "widths" in statistics.columns:
            level = collapsing_alpha(statistics["widths"], lambda a: table(a)[group], self.alpha)
            self.fit_metadata["collapsing_alpha"] = level
            warn_if_collapsing(self.alpha, level)

    def _note_missed(self, scores: Tensor, group: Tensor, weights: Tensor | None) -> None:
        """Keep how often the truth is no candidate: in all, and in each group where it happens."""
        missed, known = scores == math.inf, ~scores.isnan()
        weights = known.double() if weights is None else weights * known
        rates = [miss_rate(missed, weights)]
        for place in group[missed].unique().tolist() if self._takes_groups else ():
            own, where = group == place, f" in group {self.groups[place]!r}"
            rates.append(miss_rate(missed[own], weights[own], where))
        self.fit_metadata["missed"] = rates

    def _threshold_counts(self, cells: str) -> int | list[int] | None:
        if (
            self.delta is not None
            or "keys" in dict(self.cells.named_buffers())
            or self.score.tails > 1
            or self.ignore_nan
        ):
            return None
        counts = torch.tensor(self.cells.counts).reshape(-1, self.fit_metadata["width"])
        counts = counts[: self._places]
        if cells == "class" and self.by_class:
            return counts.sum(dim=0).tolist()
        if cells == "group" and self._takes_groups:
            return counts[:-1].sum(dim=1).tolist() if self.by_class else counts[:-1, 0].tolist()
        return int(self.fit_metadata["rows"])

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        shapes = {
            "thresholds": (max(2, len(self.thresholds)), math.prod(self.fit_metadata["shape"]))
        }
        return {
            **shapes,
            **({"label_weights": self.fit_metadata["shape"]} if self.class_weights else {}),
        }

    def _check_loaded(
        self, shapes: dict[str, list[int]], state: Mapping[str, Tensor], prefix: str
    ) -> None:
        super()._check_loaded(shapes, state, prefix)
        cells = len(read_header(state, f"{prefix}cells.")["facts"]["counts"])
        if len(self.thresholds) * self.fit_metadata["width"] != cells:
            raise damaged(f"{prefix}thresholds lacks the samples of some groups")

    def _warn_if_scant(self, alpha: float, learnt_from: int = 0) -> bool:
        groups, width = self.group_index.fit_metadata.get("names", ()), self.fit_metadata["width"]
        gaps = self.ignore_nan and width > self.score.tails
        return self.cells.warn_if_too_few_samples(
            alpha,
            self.delta,
            self.score.tails,
            groups,
            width,
            "class" if self.by_class else "target" if gaps else None,
            learnt_from,
        )

    def _calibration_weights(self, statistics: SampleStatistics) -> Tensor | None:
        weights = statistics.columns.get("weights")
        if self.class_weights is not None:
            self.store(label_weights=statistics["scores"].new_tensor(self.class_weights))
            weights = self.label_weights[statistics["labels"]] * (1 if weights is None else weights)
        if weights is None:
            return None
        if not weights.any():
            raise ValueError("Every calibration sample has a weight of 0; expected some above 0.")
        shares = weights / weights.sum()
        effective = float(1 / shares.square().sum())
        if effective < min(len(weights) / 2, max(50, 5 / self.alpha)):
            warn(
                f"The weights leave an effective sample size of {effective:.1f} out of "
                f"{len(weights)} samples, so regions will be erratic and often infinite. Collect "
                "calibration samples closer to the new data."
            )
        return weights

    def _cells_of(self, group: Tensor | None, like: Tensor) -> Tensor:
        width: int = self.fit_metadata["width"]
        first = torch.arange(width, device=like.device)[None]
        return first if group is None else group[:, None] * width + first

    def _new_weight(self, weights: Tensor | None, device: torch.device) -> Tensor | None:
        """The new row's own weight, for each candidate label."""
        own = None if weights is None else weights.double()[:, None]
        if self.class_weights is None:
            return own
        return self.label_weights.to(device)[None] * (1 if own is None else own)

    def _look_up(self, cell: Tensor, weights: Tensor | None, alpha: float) -> Tensor:
        new_weight = self._new_weight(weights, cell.device)
        if new_weight is None:
            return self.cells.at_rank(cell, alpha, self.delta, self.score.tails)
        return self.cells.at_level(cell, new_weight, alpha / self.score.tails)

    def _read_rows(
        self,
        output: ArrayLike,
        groups: ArrayLike | None,
        weights: ArrayLike | None,
        u: ArrayLike | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The checked output, each row's place in ``thresholds`` (None for 0), and the weights."""
        values = self._read(output)
        self._refuse_dense(values)
        for name, given, needed in (
            ("groups", groups is not None, self.group_index.fitted),
            ("weights", weights is not None, self.fit_metadata["weighted"]),
        ):
            if given != needed:
                raise ValueError(
                    f"This rule was fitted {'with' if needed else 'without'} {name}, so its "
                    f"guarantee holds only when predicting {'with' if needed else 'without'} "
                    f"them. Pass {name}= to both fit and the call, or to neither. A wrapper or a "
                    f"callback fits on batches: give it a batch_fn that returns {name!r}."
                )
        group = None if groups is None else self.group_index(groups, values)
        if u is not None and "two_tables" in self.fit_metadata:
            first = values.new_zeros(1, dtype=torch.long) if group is None else group
            group = first + self._places
        return (
            values,
            group,
            None if weights is None else one_per_sample(weights, "weights", values),
        )

    def _cells_of_rows(
        self, output: Tensor, groups: ArrayLike | None, weights: ArrayLike | None
    ) -> tuple[Tensor, Tensor | None]:
        """For regression, where in ``cells`` each target's scores are; and the checked weights."""
        values, group, own_weights = self._read_rows(output, groups, weights)
        cell = self._cells_of(group, values)
        return cell.reshape(len(cell), *self.fit_metadata["shape"]), own_weights

    def forward(
        self,
        output: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        alpha: float | None = None,
        u: ArrayLike | None = None,
    ) -> Tensor:
        """Bool sets ``(N, K)``, or intervals ``(N, 2)`` or ``(N, D, 2)``.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            groups: Each sample's group, if ``fit`` had groups.
            weights: Each sample's weight, if ``fit`` had weights.
            alpha: Another miss rate than the fitted one. It needs no new fit.
            u: For a randomised score, your own uniform draw for each sample. By default the draw
                follows from the output, so that the same input gets the same set.
        """
        plain = groups is None and weights is None and alpha is None and type(output) is Tensor
        if plain and is_readable(output) and (sets := self._plain_sets(output, u)) is not None:
            return sets
        values, group, own_weights = self._read_rows(output, groups, weights, u)
        if alpha is None and own_weights is None:
            table = self.thresholds.to(values.device)
            threshold = table[:1] if group is None else table[group]
        elif alpha is None:
            threshold = self._look_up(self._cells_of(group, values), own_weights, self.alpha)
        else:
            alpha = check_rate(alpha, "alpha")
            warn_if_collapsing(alpha, self.fit_metadata.get("collapsing_alpha", 1.0))
            threshold = self._look_up(self._cells_of(group, values), own_weights, alpha)
            warned = self._check_reach(alpha)
            if not (self._warn_if_scant(alpha) or warned):
                self._warn_if_impossible(threshold, alpha)
        if not isinstance(self.score, SetScore):
            threshold = threshold.reshape(threshold.shape[0], *self.fit_metadata["shape"])
        region = self._region(values, threshold, u)
        region = region if self.allow_empty else _never_empty(region, values)
        return on_device_of(output, self._of_candidates(region, values))

    def _plain_sets(self, output: Tensor, u: ArrayLike | None) -> Tensor | None:
        """The sets by the short way, where the fit and the output allow it."""
        self._require_fit()
        (prepared_for, plain), table = self._plain, buffers(self)["thresholds"]
        now = (self._fit_id, table.is_inference() or version(table))
        if prepared_for != now:
            plain = self._prepare_plain_sets()
            self._plain = (now, plain)
        sets = None if plain is None else plain.of(output, u)
        return sets if sets is None or self.allow_empty else _never_empty(sets, output)

    def _prepare_plain_sets(self) -> PlainSets | None:
        fit, score = self.fit_metadata, self.score
        if not (isinstance(score, ClassScore) and score._makes_its_draws):
            return None
        if FORMAT_1 in fit and (score.randomized or score._ranks_classes):
            return None
        if not is_built_in(type(self)):  # a subclass may have changed a step of the long way
            return None
        if fit["shape"] or fit["weighted"] or self._takes_groups or fit["classes"] in (1, None):
            return None
        precision = Precision.saved_in(fit)
        return PlainSets(
            score,
            score._kernel(),
            (float(self.thresholds[0]), float(self.thresholds[-2])),
            fit["classes"],
            fit.get("suspect_share"),
            precision,
        )

    def p_values(
        self,
        output: ArrayLike,
        u: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> Tensor:
        """``(N, K)`` conformal p-values. The set at level α is the classes whose p exceeds α.

        They take no account of ``delta`` or ``allow_empty``.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            u: For a randomised score, your own uniform draw for each sample. By default the draw
                follows from the output, so that the same input gets the same set.
            groups: Each sample's group, if ``fit`` had groups.
            weights: Each sample's weight, if ``fit`` had weights.
        """
        if not isinstance(self.score, SetScore):
            raise TypeError(
                f"p_values needs a score for classes, but this has {type(self.score).__name__}."
                " For intervals at other levels, call the rule with alpha=."
            )
        values, group, own_weights = self._read_rows(output, groups, weights, u)
        score, precision = self.score, Precision.saved_in(self.fit_metadata)

        def entry_thresholds(logits: Tensor, draws: Any) -> Tensor:
            return score.entry_thresholds(*self._score_inputs(logits, draws))

        entries = self._at_precision(precision, entry_thresholds, values, u, torch.minimum)
        new_weight = self._new_weight(own_weights, values.device)
        columns = entries[:, None] if entries.ndim == 1 else entries
        found = self.cells.p_values(columns, self._cells_of(group, values), new_weight)
        return on_device_of(output, self._of_candidates(found.reshape(entries.shape), values))


def _check_threshold_count(groups: int, each: int) -> None:
    if groups > 1 and groups * each > _MOST_THRESHOLDS:
        raise ValueError(
            f"{groups:,} groups with {each:,} classes or targets each need {groups * each:,} "
            f"thresholds, past the limit of {_MOST_THRESHOLDS:,}. Join small groups, or leave out "
            "by_class and class_weights."
        )


def _never_empty(sets: Tensor, logits: Tensor) -> Tensor:
    if sets.ndim == 1:
        return torch.ones_like(sets)
    logits = logits if sets.shape == logits.shape else with_class_axis(logits)
    top = logits.amax(dim=1, keepdim=True)
    is_top = (logits == top) | (logits >= top - gap_error(logit_size(top, top)))
    return sets | (is_top & ~sets.any(dim=1, keepdim=True))


def as_rule(part: Rule | Score, alpha: float) -> Rule:
    """A rule as it is, or split conformal prediction with a score."""
    return part if isinstance(part, Rule) else SplitConformal(part, alpha)
