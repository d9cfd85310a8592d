"""Conformal risk control, for segmentation, multi-label and any monotone loss."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._errors import NoSamplesError, warn
from ..._inputs.arguments import check_integer, check_rate
from ..._inputs.candidates import miss_rate
from ..._inputs.logits import class_count
from ..._inputs.samples import Samples, SampleStatistics
from ..._math.arrays import classes_last, piece_values, row_slices
from ..._math.rank import fewest_samples
from ..._tasks.base import Measure, WrapperResult
from ..._tasks.candidates import Candidates
from ..._tasks.regions import truth_classes
from ..._torch.tensors import ArrayLike, on_device_of
from ...scores import ClassScore, Score, SetScore
from ..base import FOR_U, Rule
from . import class_risk
from .any_loss import any_loss_curves, takes_argument
from .budget import loss_budget
from .loss_curves import share_missed_curves, truth_scores
from .losses import false_negative_rate, miscoverage_rate

_BUILT_IN = (false_negative_rate, miscoverage_rate)
_MOST_EMPTY = 2 / 3  # past this, the other rows may lose three times as much as alpha says


class RiskControl(Rule):
    """Conformal risk control: the smallest regions whose expected loss on a sample is at most α.

    The threshold is the first with (Σ loss + 1) / (n + 1) ≤ α (Angelopoulos, Bates, Fisch, Lei
    and Schuster, 2024). With ``delta`` it is the first whose Hoeffding-Bentkus bound is at most α
    (Bates, Angelopoulos, Lei, Malik and Jordan, 2021). Of each sample only a staircase of up to 256
    steps is kept, which overstates the built-in losses by less than 1/256.

    References:
        Conformal Risk Control
        https://arxiv.org/abs/2208.02814

    Args:
        score: ``MultiLabel()`` for labels and binary masks, ``LAC()`` for a class at each pixel,
            or any other score with one threshold.
        loss: ``loss(region, target)``, giving ``(N,)`` values in [0, 1] that never rise as the
            region grows. Your own is called up to 257 times for each batch, with the targets as
            they came.
        alpha: The most that the expected loss may be.
        delta: Hold the risk with probability 1 − δ over the calibration samples.
        seed: For the random choices of the fit, such as how it splits the calibration set.
        ignore_index: A target value to leave out. Your own loss is given it if it has an argument
            of that name, and must leave such targets out itself.
        skip_empty: Average only over the samples that have a truth: a positive label, or a target
            that is not ignored. With one label for each sample, that bounds 1 − recall. It is the
            default with the built-in losses, for which the other samples can never be missed.
        by_class: A threshold for each class or label, which bounds that class's missed share over
            the samples that contain it. With ``delta``, that holds for each class separately.
        ignore_nan: Leave out the regression targets that are NaN, as for ``ignore_index``.
        padded: Each sample has its own candidates, as for ``SplitConformal``. With ``MultiLabel``,
            a true label whose logit is -inf counts as missed.

    Example:
        >>> from torchcp_lite import MultiLabel, false_negative_rate
        >>> rule = RiskControl(MultiLabel(), false_negative_rate, alpha=0.1)
    """

    thresholds: Tensor
    knots: Tensor
    total_loss: Tensor
    class_rows: Tensor
    class_ends: Tensor
    step_sizes: Tensor
    skip_empty = by_class = False
    _ragged = tuple(
        name + end for name in (*class_risk.COLUMNS, "knots", "falls") for end in ("", FOR_U)
    )
    _in_use = ("falls", "step_falls", "falls" + FOR_U, "step_falls" + FOR_U)

    def __init__(
        self,
        score: Score,
        loss: Callable[[Tensor, Tensor], Tensor],
        alpha: float = 0.1,
        *,
        delta: float | None = None,
        seed: int = 0,
        ignore_index: int | None = None,
        skip_empty: bool | None = None,
        by_class: bool = False,
        ignore_nan: bool = False,
        padded: bool = False,
    ) -> None:
        super().__init__(score, alpha, seed)
        if not callable(loss):
            raise TypeError(
                f"loss must be a function such as false_negative_rate, got {loss!r}. The order is "
                "RiskControl(score, loss, alpha)."
            )
        if score.tails != 1:
            raise ValueError("RiskControl sets one threshold; leave symmetric=False out.")
        if loss is false_negative_rate and not self.task.multilabel:
            raise ValueError(
                f"false_negative_rate goes with the MultiLabel score, but got "
                f"{type(score).__name__}. Use MultiLabel(), or the loss miscoverage_rate."
            )
        self.loss = loss
        self.delta = None if delta is None else check_rate(delta, "delta")
        self.ignore_index = (
            None if ignore_index is None else check_integer(ignore_index, "ignore_index")
        )
        self._set_ignore_nan(ignore_nan)
        self._set_padded(padded, by_class=by_class)
        self.skip_empty = bool(skip_empty)
        if skip_empty and not self._may_have_empty_rows:
            raise ValueError(
                "skip_empty=True is for the MultiLabel score or for ignored targets, but here "
                "every sample has a truth. For padded tokens pass ignore_index=-100, or leave it "
                "out."
            )
        self.by_class = bool(by_class)
        if by_class:
            self._check_by_class()
        self._automatic = ("skip_empty",) if skip_empty is None else ()
        self._choose_skip_empty()

    @property
    def _may_have_empty_rows(self) -> bool:
        return self.task.multilabel or self.ignore_nan or self.ignore_index is not None

    def _choose_skip_empty(self) -> None:
        if self._automatic:
            skips = self._may_have_empty_rows and not (self._has_own_loss or self.by_class)
            vars(self)["skip_empty"] = skips

    def _check_by_class(self) -> None:
        if self.task.regression or self._has_own_loss:
            raise ValueError(
                "by_class=True bounds each class's missed share, but got "
                f"{type(self.score).__name__} and {getattr(self.loss, '__name__', self.loss)}. Use "
                "LAC() with miscoverage_rate, or MultiLabel() with false_negative_rate."
            )
        if self.skip_empty:
            raise ValueError(
                "by_class=True already averages only over the samples that contain a class. Leave "
                "skip_empty out."
            )

    def _with_padding(self, mark: int) -> "RiskControl":
        if self.ignore_index is not None:
            return self
        # A fit that met no padding holds with the mark too, but may be in use without it.
        own = copy.deepcopy(self, {id(self.loss): self.loss}) if self.fitted else self
        vars(own)["ignore_index"] = mark
        own._choose_skip_empty()
        return own

    @property
    def threshold(self) -> Tensor:
        """The learnt threshold: a number, or one for each class."""
        self._require_fit()
        return self.score.published(self.thresholds)

    def losses(self, region: Tensor, target: Tensor) -> Tensor:
        """``loss`` on some regions, with ``ignore_index`` and ``ignore_nan`` if it takes them."""
        loss: Callable[..., Tensor] = self.loss
        if isinstance(task := self.task, Candidates) and not self._has_own_loss:
            region, target = task.sets_as_classes(region, target)
        marks = {
            k: v for k, v in self.task.marks.items() if v is not None and takes_argument(loss, k)
        }
        return torch.as_tensor(loss(region, target, **marks))

    @property
    def _has_own_loss(self) -> bool:
        return self.loss not in _BUILT_IN

    def measures(self) -> dict[str, Measure]:
        def risk(answer: WrapperResult, target: Tensor) -> Tensor:
            losses = self.losses(answer[self.task.region_key], target).double()
            losses = losses[~self.task.empty_samples(target)] if self.skip_empty else losses
            return torch.stack([losses, torch.ones_like(losses)]).sum(dim=1)

        from ...metrics.measures import by_class_measures, found_measures

        own = by_class_measures(self.task) if self.by_class else {}
        own |= found_measures(self.task) if self.task.multilabel else {}
        return {**super().measures(), "risk": Measure(risk), **own}

    def _threshold_counts(self, cells: str) -> int | list[int] | None:
        known = self.by_class and cells == "class" and self.delta is None
        return list(self._derived["class_rows"]) if known else None

    def tune(self, rows: Samples) -> None:
        if not isinstance(self.score, SetScore):
            marked = self.ignore_nan or self.ignore_index is not None
            if marked and not self.task.labelled(rows.target).all():
                raise ValueError(
                    "joint=True cannot learn from targets with holes (ignore_index or NaN). Leave "
                    "joint=True out, or drop those samples."
                )
        elif self.ignore_index is not None:
            kept = rows.target.flatten() != self.ignore_index
            output = classes_last(rows.output)[kept]
            rows = Samples(torch.arange(len(output)), output, rows.target.flatten()[kept])
        super().tune(rows)

    def _check_reachable(self, rows: int) -> None:
        if not self.by_class:  # there, too few rows only cost a warning
            loss_budget(rows, 0.0, self.alpha, self.delta)

    def _layout(self, rows: Samples) -> dict[str, Any]:
        return {"classes": class_count(rows.output)} if self.by_class else super()._layout(rows)

    def _fixed_sizes(self, targets: Sequence[int | None]) -> list[int | None]:
        if len(targets) < 2 or getattr(self.score, "joint", False):  # torch 2.9 cannot trace a task
            return list(targets)
        channels = len(targets) - 2 if len(targets) < 4 else 1
        return [*targets[:channels], *[None] * (len(targets) - channels)]

    def _summarise(self, rows: Samples) -> dict[str, Tensor]:
        self._refuse_options(groups=rows.groups, weights=rows.weights)
        pieces = []
        local = replace(rows, features=None)
        # Unless each position is reduced to one score at once, every value is copied in float64.
        reduced = isinstance(self.score, ClassScore) and not self._has_own_loss
        cost = local.values_per_sample * (max(1, 8 // class_count(rows.output)) if reduced else 8)
        for part in row_slices(len(rows), max(8192, cost), piece_values(rows.output.device)):
            places = torch.arange(len(rows))[part]
            piece = local.take(part)
            with replace(piece, index=places).numbered():
                columns = self._steps(piece, self.score._inputs(piece.output, None)[1])
                if self.score.randomized:
                    others = self._steps(
                        piece, piece.uniforms(self.seed, "calibrate", self.ignore_index)
                    )
                    columns |= {name + FOR_U: column for name, column in others.items()}
            ragged = {name: 0.0 for name in self._ragged if name in columns}
            pieces.append(SampleStatistics(piece.index, columns, ragged=ragged))
        return SampleStatistics.join(pieces).columns

    def _steps(self, rows: Samples, u: Tensor | None) -> dict[str, Tensor]:
        data = rows.output, rows.target, u
        if self._has_own_loss or not self.score._covers_by_own_score:
            knots, losses = any_loss_curves(
                self.score,
                lambda region, target: self.losses(
                    self._of_candidates(region, rows.output), target
                ),
                *data,
                self.ignore_nan,
            )
            self._check_loss_ignores(rows)
        elif self.by_class:
            scores, labels, counted = truth_scores(self.score, *data, self.task)
            return class_risk.class_steps(
                scores, truth_classes(labels, counted, self.task.multilabel), counted
            )
        else:
            knots, losses = share_missed_curves(self.score, *data, self.task)
            if self.padded:  # not even the infinite threshold finds these
                losses = losses.masked_fill(knots == math.inf, math.inf).cummin(dim=1).values
        # Only the steps matter: the fall at each knot, after the loss at -inf.
        steps = {"first_loss": losses[:, 0], "knots": knots[:, 1:], "falls": losses.diff()}
        if self.padded:
            steps["least_loss"] = losses[:, -1]
        return steps

    def _check_loss_ignores(self, rows: Samples) -> None:
        """Refuse a loss of the user's own that changes with the region at ignored targets."""
        if self.ignore_index is None or self.loss in _BUILT_IN:
            return
        whole = self._of_candidates(self.score.region(rows.output, math.inf, 1.0), rows.output)
        ignored = rows.target == self.ignore_index
        if isinstance(self.score, SetScore):
            classes = whole.shape[1:2] if self.task.multilabel else (1,)
            holed = whole & ~ignored.reshape(len(whole), *classes, *whole.shape[2:])
        else:
            holed = whole.masked_fill(ignored.reshape(*whole.shape[:-1], 1), self.ignore_index + 1)
        if not torch.equal(self.losses(whole, rows.target), self.losses(holed, rows.target)):
            raise ValueError(
                f"The loss counts the targets that hold ignore_index={self.ignore_index}. Leave "
                "them out within it, or use miscoverage_rate or false_negative_rate."
            )

    def _calibrate(self, statistics: SampleStatistics) -> None:
        self._choose_skip_empty()
        if not self.by_class:
            statistics = self._rows_that_count(statistics)
        if self.padded:
            self.fit_metadata["missed"] = [miss_rate(statistics["least_loss"])]
            self._check_reach(self.alpha)
        if self.score.randomized:
            self.fit_metadata["two_tables"] = True
        for table in ("", FOR_U)[: 1 + self.score.randomized]:
            (self._calibrate_classes if self.by_class else self._calibrate_all)(statistics, table)
            self.store(**{"thresholds" + table: self._threshold_at(self.alpha, table)})
        self._warn_of_full_sets(self.thresholds.cpu(), self.alpha, statistics.learnt_from)

    def _warn_of_full_sets(self, thresholds: Tensor, alpha: float, learnt_from: int = 0) -> None:
        rows = self._derived["class_rows"] if self.by_class else []
        if not class_risk.warn_of_rare_classes(rows, alpha, self.delta, learnt_from):
            self._warn_if_impossible(thresholds, alpha)

    def _calibrate_classes(self, statistics: SampleStatistics, table: str) -> None:
        classes = max(self.fit_metadata["classes"], 1 if self.task.multilabel else 2)
        assert statistics.entries is not None
        owner, knots, falls = (statistics.entries[name + table] for name in class_risk.COLUMNS)
        self._note_impossible(knots)
        knots, total_loss, rows, ends = class_risk.class_curves(owner, knots, falls, classes)
        self.store(**{"knots" + table: knots, "total_loss" + table: total_loss})
        self.store(class_rows=rows, class_ends=ends)  # these follow from the labels alone
        self._derive()

    def _derive(self) -> None:
        if self.by_class:
            sizes, places = self.class_rows.unique(return_inverse=True)
            steps = self.class_ends.diff(prepend=self.class_ends.new_full((1,), -1))
            self._store_derived(step_sizes=places.repeat_interleave(steps), sizes=sizes.tolist())
            self._derived["class_rows"] = self.class_rows.tolist()

    def _rows_that_count(self, statistics: SampleStatistics) -> SampleStatistics:
        if "empty" not in statistics.columns:
            return statistics
        if self.skip_empty:
            counted = statistics.where(~statistics["empty"].cpu())
            needed = fewest_samples(self.alpha, self.delta)
            if len(counted) < needed <= len(statistics):
                raise NoSamplesError(
                    f"Only {len(counted)} of the {len(statistics)} calibration samples have a "
                    f"truth (a positive label, or a target that is not ignored); {needed} are "
                    "needed. Give more such samples, or pass skip_empty=False to average over all "
                    "samples."
                )
            self.fit_metadata["rows"] = len(counted)
            if not self._has_own_loss:  # then the other samples have no steps
                return counted
            entries = statistics.entries
            assert entries is not None
            return replace(counted, entries=entries.where(torch.isin(entries.index, counted.index)))
        share = float((statistics["empty"] & (statistics["first_loss"] == 0)).double().mean())
        if self._automatic and share > _MOST_EMPTY:
            warn(
                f"{share:.0%} of the calibration samples have no positive label, or only ignored "
                "targets, and your loss is 0 for them whatever the region. Pass skip_empty=True to "
                "bound it over the other samples, or skip_empty=False if they are meant to count."
            )
        return statistics

    def _calibrate_all(self, statistics: SampleStatistics, table: str) -> None:
        assert statistics.entries is not None
        knots, changes = statistics.entries["knots" + table], statistics.entries["falls" + table]
        steps = changes.nonzero()[:, 0]
        knots, order = knots.take(steps).sort(stable=True)
        changes = changes.take(steps[order])
        del steps, order  # there may be many millions
        self._note_impossible(knots)
        start = statistics["first_loss" + table].sum().reshape(1)
        total = torch.cat([start, changes.cumsum_(dim=0).add_(start)])
        knots = torch.cat([torch.full_like(start, -math.inf), knots])
        self.store(**{"knots" + table: knots, "total_loss" + table: total})
        self.fit_metadata |= {"least_loss": max(0.0, float(total[-1]))}

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        each = self.class_rows.shape if self.by_class else ()
        return {"thresholds": each, "total_loss": self.knots.shape}

    def _threshold_at(self, alpha: float, table: str) -> Tensor:
        knots: Tensor = getattr(self, "knots" + table)
        total_loss: Tensor = getattr(self, "total_loss" + table)
        if self.by_class:
            allowed = class_risk.budgets(self._derived["sizes"], alpha, self.delta)
            limits = torch.tensor(allowed, dtype=torch.float64).to(knots.device, non_blocking=True)
            over = total_loss > limits[self.step_sizes]
            return class_risk.first_within(knots, over, self.class_ends)
        budget = loss_budget(
            self.fit_metadata["rows"], self.fit_metadata["least_loss"], alpha, self.delta
        )
        over = total_loss > total_loss.new_full((1,), budget)
        return knots.masked_fill(over, math.inf).amin(dim=0)

    def forward(
        self,
        output: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        alpha: float | None = None,
        u: ArrayLike | None = None,
    ) -> Tensor:
        """The region of each sample. Another ``alpha`` needs no new fit.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            groups: Must be None; this rule gives no guarantee with it.
            weights: Must be None; this rule gives no guarantee with it.
            alpha: Another miss rate than the fitted one. It needs no new fit.
            u: For a randomised score, your own uniform draw for each sample. By default the draw
                follows from the output, so that the same input gets the same set.
        """
        self._refuse_options(groups=groups, weights=weights)
        values = self._read(output)
        table = FOR_U if u is not None and "two_tables" in self.fit_metadata else ""
        threshold = getattr(self, "thresholds" + table)
        if alpha is not None:
            self._check_reach(alpha := check_rate(alpha, "alpha"))
            threshold = self._threshold_at(alpha, table)
            self._warn_of_full_sets(threshold, alpha)
        return on_device_of(output, self._of_candidates(self._region(values, threshold, u), values))
