"""Conformal risk control, for segmentation, multi-label and any monotone loss.

Each sample is reduced to the *staircase* of its loss against the threshold, which steps down at
thresholds called *knots* (``loss_curves.py``). The staircases add up to a total loss, and the
threshold is the first knot at which that total is within a budget (``budget.py``).

With ``by_class`` or groups, each *cell* has its own total and budget. A cell is a class, a group,
or a class within a group.

A randomised score has all of this twice. The second time is for callers who give their own draws
``u``, and its columns and buffers have the *suffix* ``FOR_U``.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._inputs.arguments import check_integer, check_rate
from ..._inputs.candidates import miss_rates
from ..._inputs.logits import class_count
from ..._inputs.samples import Samples, SampleStatistics, numbered_as
from ..._math.arrays import chunk_slices, classes_last, piece_values
from ..._math.rank import fewest_samples
from ..._tasks.base import Measure, WrapperResult
from ..._tasks.losses import Losses, class_misses
from ..._tasks.regions import truth_classes
from ..._torch.tensors import ArrayLike, is_tracing, on_device_of
from ...scores import ClassScore, Score, SetScore
from ..base import FOR_U
from ..claims import Basis, Claim
from ..grouped import GroupedMetadata, GroupedRule
from ..guarantees import percent, sentence
from . import class_risk, group_risk
from .any_loss import any_loss_curves, takes_argument, with_holes
from .budget import loss_budget
from .empty_samples import warn_if_mostly_empty, without_empty_samples
from .loss_curves import share_missed_curves, total_curve, truth_scores
from .losses import false_negative_rate, miscoverage_rate

_BUILT_IN_LOSSES = (false_negative_rate, miscoverage_rate)
#: The columns of ``_summarise`` that have an entry for each step of a sample's staircase. Those
#: of ``class_risk`` are for ``by_class``. Its "step_falls" are positive, and "falls" are negative.
_STEP_COLUMNS = (*class_risk.COLUMNS, "knots", "falls")
#: About how many numbers are in memory for each value of an output while its loss is worked out.
_WORKING_COPIES = 8
#: The staircase of even the smallest sample takes about so many numbers.
_LEAST_WORKING_VALUES = 8192


class RiskMetadata(GroupedMetadata, total=False):
    """The plain values of a fit of :class:`RiskControl`."""

    #: With one threshold, the total loss that the calibration samples have with full regions.
    least_loss: float
    #: Present if there is a second set of buffers, for calls with ``u``.
    two_tables: bool


class RiskControl(GroupedRule):
    """Conformal risk control: the smallest regions whose mean loss per sample is at most α.

    With n calibration samples, it takes the lowest threshold for which (total loss + 1) / (n + 1) ≤
    α. The two built-in losses are ``false_negative_rate`` and ``miscoverage_rate``.

    To save memory, ``fit`` records each sample's loss at up to 256 thresholds. Between them it
    assumes the higher loss, so the guarantee still holds. For the built-in losses, that overstates
    the loss by less than 1/256.

    Args:
        score: ``MultiLabel()`` for labels and binary masks, ``LAC()`` for a class at each pixel or
            token, or any other score. Scores for intervals must keep their default
            ``symmetric=True``.
        loss: A function ``loss(region, target)`` that returns ``(N,)`` values between 0 and 1. They
            must never rise as the region grows. A loss of your own is called up to 257 times per
            batch, with your targets unchanged.
        alpha: The highest allowed mean loss.
        delta: If given, your own calibration has a mean loss of at most α with probability 1 − δ.
            With ``groups``, that applies to each group separately.
        seed: The seed for the fit's random choices, such as which samples go to a calibrator.
        ignore_index: A target value to leave out. A loss of your own must leave it out itself; if
            the loss has an argument ``ignore_index``, it is passed this value.
        skip_empty: Whether to leave out the samples that have nothing to miss, such as an image
            with an empty mask. By default the built-in losses leave them out. With a binary
            classifier and ``false_negative_rate``, that leaves out all the negatives, so recall is
            guaranteed.
        by_class: Give each class or label its own threshold, and so its own guarantee over the
            samples that contain it. With ``delta``, that applies to each class separately.
        ignore_nan: Leave out the regression targets that are NaN.
        padded: True for multiple choice or reranking, where each sample has its own options and the
            logits are padded with -inf. With ``MultiLabel``, a true label whose logit is -inf
            counts as missed.

    Example:
        >>> from torchcp_lite import MultiLabel, false_negative_rate
        >>> logits = torch.tensor([[3.0, 1.0, -2.0]]).repeat(20, 1)
        >>> labels = torch.tensor([[1, 1, 0]]).repeat(20, 1)
        >>> rule = RiskControl(MultiLabel(), false_negative_rate, alpha=0.1).fit(logits, labels)
        >>> rule([[2.0, 0.0, 1.5]])  # a logit of 1 or more is in
        tensor([[ True, False,  True]])

    References:
        Angelopoulos, Bates, Fisch, Lei and Schuster (2024). Conformal Risk Control.
        https://arxiv.org/abs/2208.02814

        For ``delta``, which uses the Hoeffding-Bentkus bound on the mean loss: Bates, Angelopoulos,
        Lei, Malik and Jordan (2021).
    """

    fit_metadata: RiskMetadata
    #: The threshold at the fitted alpha. It has an axis for any groups, and one with ``by_class``.
    thresholds: Tensor
    #: The ascending thresholds at which the total loss falls; with cells, cell after cell.
    knots: Tensor
    #: The total loss of the calibration samples from each knot on.
    total_loss: Tensor
    #: With cells, how many samples each has, and the position of each one's last knot.
    class_rows: Tensor
    class_ends: Tensor
    #: With cells, for each knot the position of its cell's size in the "distinct_sizes" of
    #: :meth:`_derive`. It looks up the knot's budget.
    step_sizes: Tensor
    skip_empty = False
    by_class = False
    _ragged = (*_STEP_COLUMNS, *(name + FOR_U for name in _STEP_COLUMNS))
    _nonzero_columns = ("falls", "step_falls", "falls" + FOR_U, "step_falls" + FOR_U)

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
        if ignore_index is not None:
            ignore_index = check_integer(ignore_index, "ignore_index")
        self.ignore_index = ignore_index
        self._set_ignore_nan(ignore_nan)
        self._set_padded(padded, by_class=by_class)
        self.skip_empty = bool(skip_empty)
        if skip_empty and not self.task.may_have_empty_samples:
            raise ValueError(
                "skip_empty=True is for the MultiLabel score or for ignored targets, but here "
                "every sample has a truth. For padded tokens pass ignore_index=-100, or leave it "
                "out."
            )
        self.by_class = bool(by_class)
        if by_class:
            self._check_by_class()
        # ``_automatic`` names the arguments that were left at None, for the rule to choose.
        self._automatic = ("skip_empty",) if skip_empty is None else ()
        self._choose_skip_empty()

    def _choose_skip_empty(self) -> None:
        """Give ``skip_empty`` the value that suits the other settings, if it was left at None."""
        if not self._automatic:
            return
        skips = self.task.may_have_empty_samples and not (self._has_own_loss or self.by_class)
        # Plain assignment would count as the user's choice, and is refused once there is a fit.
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
        rule = self
        # A fit that met no padding holds with the mark too. It may be in use, so a copy is changed.
        if self.fitted:
            rule = copy.deepcopy(self, {id(self.loss): self.loss})  # the copy shares the loss
        vars(rule)["ignore_index"] = mark
        rule._choose_skip_empty()
        return rule

    @property
    def threshold(self) -> Tensor:
        """The learnt threshold, or a tensor with one for each group, each class, or both."""
        self._require_fit()
        return self.score.published(self.thresholds)

    def _guarantee(self) -> str:
        samples = "new samples"
        if self.skip_empty:
            samples += " that have a truth"
        within = []
        if self.by_class:
            within.append("class")
        if self._has_own_loss:
            loss = getattr(self.loss, "__name__", "the loss")
            claim = f"The mean of {loss} over {samples} is at most {self.alpha:g}"
        else:
            task = self.task
            truths = "true labels or object pixels" if task.multilabel else "true values"
            if not (task.multilabel or task.regression):
                truths = "true classes (of its pixels or tokens)"
            claim = (
                f"The {task.region_key} miss at most {percent(self.alpha)} of a sample's {truths}, "
                f"as a mean over {samples}"
            )
        return sentence(claim, within=within + self._within_groups, delta=self.delta)

    def _claims(self) -> list[Claim]:
        task = self.task

        def losses(result: WrapperResult, target: Tensor) -> Losses:
            values = self.losses(result[task.region_key], target)
            return Losses.of(values, ~task.empty_samples(target) if self.skip_empty else None)

        def class_losses(result: WrapperResult, target: Tensor) -> Losses:
            return class_misses(task, result["sets"], target)

        claim = Claim("risk", self.alpha, losses, self._basis(), is_loss=True)
        if self.by_class:
            return [claim._replace(losses=class_losses, cell_kind="class")]
        # A binary mask has no class axis, and the user's own loss may take targets of any form.
        has_classes = self.fit_metadata.get("classes") is not None and not self._has_own_loss
        return [claim._replace(class_losses=class_losses if has_classes else None)]

    def _basis(self) -> Basis:
        sizes = self._derived["cell_sizes"] if self._has_cells else [self._n_samples]
        by_group = np.reshape(sizes, (max(1, len(self.groups)), -1))
        return class_risk.basis(by_group, self.alpha, self.delta, self.groups)

    @property
    def _has_cells(self) -> bool:
        return self.by_class or self._takes_groups

    def losses(self, region: Tensor, target: Tensor) -> Tensor:
        """``loss`` on some regions, with ``ignore_index`` and ``ignore_nan`` if it takes them."""
        loss: Callable[..., Tensor] = self.loss
        task = self.task
        if not self._has_own_loss:
            region, target = task.sets_as_classes(region, target)
        marks = {}
        for name, mark in task.ignore_arguments.items():
            if mark is not None and takes_argument(loss, name):
                marks[name] = mark
        return torch.as_tensor(loss(region, target, **marks))

    @property
    def _has_own_loss(self) -> bool:
        return self.loss not in _BUILT_IN_LOSSES

    def measures(self) -> dict[str, Measure]:
        from ...metrics.measures import by_class_measures, found_measures

        def risk_sums(result: WrapperResult, target: Tensor) -> Tensor:
            losses = self.losses(result[self.task.region_key], target).double()
            if self.skip_empty:
                losses = losses[~self.task.empty_samples(target)]
            return torch.stack([losses, torch.ones_like(losses)]).sum(dim=1)

        measures = {**super().measures(), "risk": Measure(risk_sums)}
        if self.by_class:
            measures |= by_class_measures(self.task)
        if self.task.multilabel:
            measures |= found_measures(self.task)
        return measures

    def _threshold_counts(self, per: str) -> int | list[int] | None:
        if self.by_class and per == "class" and self.delta is None and not self._takes_groups:
            return list(self._derived["cell_sizes"])
        return None

    def _check_enough_samples(self, n_samples: int) -> None:
        if not self.by_class:  # with by_class, too few samples only cost a warning
            loss_budget(n_samples, 0.0, self.alpha, self.delta)  # it raises if they are too few

    # Reducing samples to staircases

    def tune(self, samples: Samples) -> None:
        if not isinstance(self.score, SetScore):
            may_have_holes = self.ignore_nan or self.ignore_index is not None
            if may_have_holes and not self.task.labelled(samples.target).all():
                raise ValueError(
                    "joint=True cannot learn from targets with holes (ignore_index or NaN). Leave "
                    "joint=True out, or drop those samples."
                )
        elif self.ignore_index is not None:
            # A score knows no ignore_index, so it gets each position that counts as a sample.
            labels = samples.target.flatten()
            is_labelled = labels != self.ignore_index
            logits = classes_last(samples.output)[is_labelled]
            samples = Samples(torch.arange(len(logits)), logits, labels[is_labelled])
        super().tune(samples)

    def _layout(self, samples: Samples) -> dict[str, Any]:
        if self.by_class:
            return {"classes": class_count(samples.output)}
        return super()._layout(samples)

    def _fixed_sizes(self, target_shape: Sequence[int | None]) -> list[int | None]:
        """Let images have any size, as long as they keep their channels."""
        n_axes = len(target_shape)
        is_joint = getattr(self.score, "joint", False)  # torch 2.9 cannot trace a task
        if n_axes < 2 or is_joint:
            return list(target_shape)
        if n_axes == 2:  # (H, W), without channels
            return [None, None]
        n_channels = target_shape[0]
        return [n_channels, *[None] * (n_axes - 1)]

    def _summarise(self, samples: Samples) -> dict[str, Tensor]:
        self._refuse_options(weights=samples.weights)
        samples = replace(samples, features=None)  # they would count in values_per_sample
        # A large batch is worked through in pieces, to limit the memory.
        most_values = piece_values(samples.output.device)
        pieces = []
        for piece_slice in chunk_slices(len(samples), self._working_values(samples), most_values):
            piece = samples.take(piece_slice)
            with numbered_as(torch.arange(len(samples))[piece_slice]):
                columns = self._steps_for_all_draws(piece)
            pieces.append(SampleStatistics(piece.index, columns, ragged=self._fill_values(columns)))
        return SampleStatistics.join(pieces).columns

    def _working_values(self, samples: Samples) -> int:
        """Estimate how many numbers are in memory for one sample while its steps are worked out."""
        n_copies = _WORKING_COPIES
        if isinstance(self.score, ClassScore) and not self._has_own_loss:
            # The classes of a position are reduced to one score at once, and only that is copied.
            n_copies = max(1, _WORKING_COPIES // class_count(samples.output))
        return max(_LEAST_WORKING_VALUES, samples.values_per_sample * n_copies)

    def _steps_for_all_draws(self, samples: Samples) -> dict[str, Tensor]:
        """Give the steps for the draws that follow from the outputs, and for independent ones."""
        _, output_draws = self.score._inputs(samples.output, None)
        columns = self._steps(samples, output_draws)
        if self.score.randomized:
            independent_draws = samples.uniforms(self.seed, "calibrate", self.ignore_index)
            for name, column in self._steps(samples, independent_draws).items():
                columns[name + FOR_U] = column
        return columns

    def _steps(self, samples: Samples, u: Tensor | None) -> dict[str, Tensor]:
        """Give as columns the thresholds at which each sample's loss falls, and by how much."""
        task = self.task
        # A built-in loss falls at the truths' scores, unless the score has regions that do not
        # follow from those, as with joint=True. In that case, too, the loss has to be called.
        if self._has_own_loss or not self.score._covers_by_own_score:

            def loss_of(region: Tensor) -> Tensor:
                return self.losses(self._of_candidates(region, samples.output), samples.target)

            knots, losses = any_loss_curves(self.score, task, samples, u, loss_of)
            if self.ignore_index is not None and self._has_own_loss:
                self._check_loss_ignores(samples, self.ignore_index)
        elif self.by_class:
            scores, labels, counted = truth_scores(self.score, task, samples, u)
            classes = truth_classes(labels, counted, task.multilabel)
            return class_risk.class_steps(scores, classes, counted)
        else:
            knots, losses = share_missed_curves(self.score, task, samples, u)
        # Only the steps matter: the loss at -inf, and then its change (0 or less) at each knot.
        columns = {"first_loss": losses[:, 0], "knots": knots[:, 1:], "falls": losses.diff()}
        if self.padded:  # even the full set misses a truth that is no candidate
            columns["least_loss"] = losses[:, -1]
        return columns

    def _check_loss_ignores(self, samples: Samples, ignore_index: int) -> None:
        """Refuse a loss of the user's own that changes with the region at ignored targets."""
        full = self.score.region(samples.output, math.inf, 1.0)  # any draw gives the full region
        full = self._of_candidates(full, samples.output)
        ignored = samples.target == ignore_index
        holed = with_holes(full, ignored, ignore_index, self.score)
        if not torch.equal(self.losses(full, samples.target), self.losses(holed, samples.target)):
            raise ValueError(
                f"The loss counts the targets that hold ignore_index={ignore_index}. Leave "
                "them out within it, or use miscoverage_rate or false_negative_rate."
            )

    # Setting the threshold

    def _calibrate(self, statistics: SampleStatistics) -> None:
        self._choose_skip_empty()
        # The groups are learnt first, so that one with only empty samples is known too.
        slots = self._learn_groups(statistics, self._n_class_cells)
        statistics = replace(statistics, columns={**statistics.columns, "slot": slots})
        if "empty" in statistics.columns and not self.by_class:
            if self.skip_empty:
                statistics = without_empty_samples(
                    statistics, fewest_samples(self.alpha, self.delta), self._has_own_loss
                )
                self.fit_metadata["rows"] = len(statistics)
            elif self._automatic:  # the user has not chosen skip_empty=False
                warn_if_mostly_empty(statistics)
        if "least_loss" in statistics.columns:
            self.fit_metadata["missed"] = miss_rates(
                statistics["least_loss"].cpu(), None, statistics["slot"], self.groups
            )
            self._check_candidates_suffice(self.alpha)

        suffixes = [""]
        if self.score.randomized:
            self.fit_metadata["two_tables"] = True
            suffixes.append(FOR_U)
        for suffix in suffixes:
            if self._has_cells:
                self._store_cell_curves(statistics, suffix)
            else:
                self._store_total_curve(statistics, suffix)
            self.store(**{"thresholds" + suffix: self._threshold_at(self.alpha, suffix)})
        self._warn_of_full_sets(self.thresholds.cpu(), self.alpha, statistics.n_learnt_from)

    @property
    def _n_class_cells(self) -> int:
        """How many cells a group has: one for each class with ``by_class``, and otherwise 1."""
        if not self.by_class:
            return 1
        fewest_classes = 1 if self._is_multilabel else 2  # a single logit stands for two classes
        return max(self.fit_metadata["classes"] or 0, fewest_classes)

    @property
    def _threshold_shape(self) -> tuple[int, ...]:
        if self.by_class:
            return (*self._group_axis, self._n_class_cells)
        return self._group_axis

    def _store_total_curve(self, statistics: SampleStatistics, suffix: str) -> None:
        """Add up the staircases of all the samples."""
        steps = statistics.entries  # the steps of all the samples in one list, without padding
        assert steps is not None
        knots, total_loss = total_curve(
            statistics["first_loss" + suffix], steps["knots" + suffix], steps["falls" + suffix]
        )
        self._note_impossible(knots)
        self.store(**{"knots" + suffix: knots, "total_loss" + suffix: total_loss})
        self.fit_metadata["least_loss"] = max(0.0, float(total_loss[-1]))

    def _store_cell_curves(self, statistics: SampleStatistics, suffix: str) -> None:
        """Add up the staircases of each cell."""
        steps = statistics.entries
        assert steps is not None
        n_cells = math.prod(self._threshold_shape)
        knots = steps[("step_knots" if self.by_class else "knots") + suffix]
        slots = statistics["slot"].to(knots.device)
        step_slots = slots[torch.searchsorted(statistics.index, steps.index).to(knots.device)]
        if self.by_class:
            cells = step_slots * self._n_class_cells + steps["step_classes" + suffix]
            curves = class_risk.class_curves(cells, knots, steps["step_falls" + suffix], n_cells)
        else:
            first_losses = statistics["first_loss" + suffix]
            curves = group_risk.group_curves(
                slots, first_losses, step_slots, knots, steps["falls" + suffix], n_cells
            )
        self._note_impossible(knots)
        self.store(**{"knots" + suffix: curves.knots, "total_loss" + suffix: curves.total_loss})
        # These follow from the labels and not from the draws, and so need no suffix.
        self.store(class_rows=curves.class_sizes, class_ends=curves.ends)
        self._derive()

    def _derive(self) -> None:
        if not self._has_cells:
            return
        # Budgets are worked out in Python, and so only once for each distinct size.
        distinct_sizes, size_of_cell = self.class_rows.unique(return_inverse=True)
        knots_per_cell = self.class_ends.diff(prepend=self.class_ends.new_full((1,), -1))
        self._store_derived(
            step_sizes=size_of_cell.repeat_interleave(knots_per_cell),
            distinct_sizes=distinct_sizes.tolist(),
            cell_sizes=self.class_rows.tolist(),
            least_losses=self.total_loss[self.class_ends].clamp(min=0).tolist(),
            **self._group_lookup(self.class_rows.device),
        )

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        return {"thresholds": self._threshold_shape, "total_loss": self.knots.shape}

    def _threshold_at(self, alpha: float, suffix: str) -> Tensor:
        """Give the first knot whose total loss is within the budget, for all or for each cell."""
        knots: Tensor = getattr(self, "knots" + suffix)
        total_loss: Tensor = getattr(self, "total_loss" + suffix)
        if self._has_cells:
            allowed = class_risk.budgets(self._derived["distinct_sizes"], alpha, self.delta)
            budgets = torch.tensor(allowed, dtype=torch.float64).to(knots.device, non_blocking=True)
            is_over = total_loss > budgets[self.step_sizes]
            thresholds = class_risk.first_within(knots, is_over, self.class_ends)
            return thresholds.reshape(self._threshold_shape)
        n_samples = self.fit_metadata["rows"]
        budget = loss_budget(n_samples, self.fit_metadata["least_loss"], alpha, self.delta)
        is_over = total_loss > total_loss.new_full((1,), budget)
        return knots.masked_fill(is_over, math.inf).amin(dim=0)

    def _warn_of_full_sets(self, thresholds: Tensor, alpha: float, n_learnt_from: int = 0) -> None:
        """Warn of cells that are too small, or else of too many labels with a probability of 0."""
        has_warned = False
        if self.by_class:
            has_warned = class_risk.warn_of_rare_classes(
                self._derived["cell_sizes"], alpha, self.delta, n_learnt_from, self.groups
            )
        elif self._takes_groups and not is_tracing():
            of_groups = self.groups, self._derived["cell_sizes"], self._derived["least_losses"]
            if not self.padded:  # _check_candidates_suffice speaks for padded candidates
                group_risk.refuse_unreachable(*of_groups, alpha)
            has_warned = group_risk.warn_of_small_groups(*of_groups, alpha, self.delta)
        if not has_warned:
            self._warn_if_impossible(thresholds, alpha)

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
        """Return each sample's prediction set, mask or intervals.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            groups: Each sample's group, if ``fit`` had groups.
            weights: This rule does not support it, so it must be None.
            alpha: A different miss rate for this call. It needs no new fit.
            u: Your own random number between 0 and 1 for each sample, for a randomised score such
                as ``APS``. By default it is a hash of the output. Other scores ignore it.
        """
        self._refuse_options(weights=weights)
        values = self._read(output)
        suffix = ""
        if u is not None and "two_tables" in self.fit_metadata:
            suffix = FOR_U
        if alpha is None:
            threshold = getattr(self, "thresholds" + suffix)
        else:
            alpha = check_rate(alpha, "alpha")
            self._check_candidates_suffice(alpha)
            threshold = self._threshold_at(alpha, suffix)
            self._warn_of_full_sets(threshold, alpha)
        threshold = self._for_samples(threshold, groups, values, if_unseen=math.inf)
        if groups is not None and not self.by_class:
            threshold = self.score._as_sample_thresholds(threshold, values)
        region = self._region(values, threshold, u)
        return on_device_of(output, self._of_candidates(region, values))
