"""Jackknife+ and CV+.

In shapes, n counts the training samples and M the new samples. A *band* is what a regression score
makes of an output: a lower edge, an upper edge and a scale (see ``scores/bands.py``).
"""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._inputs.logits import check_same_classes, class_count
from .._inputs.samples import Samples
from .._inputs.targets import needs_float64
from .._math.arrays import CHUNK_VALUES, assemble, chunk_slices, kth_smallest
from .._torch.tensors import ArrayLike, on_device_of
from ..conformal.base import warn_if_impossible
from ..scores import Score
from ..scores.bands import Band
from ..scores.custom import check_custom_score
from .base import (
    MAX_REFITS,
    Learner,
    Outputs,
    Resampler,
    Room,
    check_unchanged,
    count_classes,
    ridge_tolerance,
)
from .folds import Folds, held_out_samples, reusable, training_samples
from .interval_ends import (
    FoldPredictions,
    RidgePredictions,
    has_few_folds,
)
from .ridge import RidgeFit
from .tables import Table, count_samples, take

#: A chunk counts at least so many numbers for each sample, since its features take memory too.
_LEAST_VALUES_PER_SAMPLE = 256


class CVPlus(Resampler):
    """Cross-validation+ (CV+): sets or intervals from cross-validation, with no calibration set.

    It trains one model per fold, and measures each training sample's error with the model that did
    not see it. For a new input, it takes that model's prediction, and subtracts and adds the error.
    That gives a low and a high value for each training sample. The interval runs from the α
    quantile of the low values to the 1 − α quantile of the high values. Classifiers get sets in a
    similar way.

    With n samples in folds of equal size, coverage is at least 1 − 2α − √(2/n), and usually near 1
    − α. Strictly, the proof does not cover stratified folds, which are the default for classes. To
    avoid them, pass your own ``folds``.

    Args:
        learner: A function ``learner(x, y)`` that trains a new model, and returns a function from
            inputs to outputs.
        alpha: The miss rate to aim at.
        folds: The number of folds, each sample's fold number, a list of (train, held-out) indices,
            or a scikit-learn splitter.
        score: ``Residual()`` by default; ``CQR()``, ``LAC()`` and the others work too.
        seed: The seed for the folds, and for randomised scores.
        max_refits: If more training runs than this are needed, it raises an error at once. It does
            not apply to ``Ridge``.
        progress: Show a progress bar in long runs.

    Example:
        >>> from torchcp_lite import Ridge
        >>> x = torch.linspace(0, 1, 50)[:, None]
        >>> CVPlus(Ridge()).fit(x, x[:, 0].sin())(x[:3]).shape
        torch.Size([3, 2])

    References:
        Barber, Candès, Ramdas and Tibshirani (2021). Predictive inference with the jackknife+.
        https://arxiv.org/abs/1905.02928

        For classifiers: Romano, Sesia and Candès (2020).
    """

    #: The models that were each fitted without one fold.
    _refits: "_Refits | _RidgeRefits"
    #: The held-out scores, fold after fold: ``(n, ...)``, with any axes of targets and tails.
    _scores: Tensor
    #: The scores for calls that give their own draws ``u``. It is None only in a pickle of format
    #: 1, whose ``_scores`` were made with such independent draws.
    _scores_for_u: Tensor | None = None
    #: How many of the scores each fold has.
    _sizes: list[int]
    #: The size of the outputs' second axis, such as the number of classes; 0 with ``Ridge``.
    _classes: int
    #: Whether the targets need float64, and so the intervals too.
    _float64: bool

    def __init__(
        self,
        learner: Learner,
        alpha: float = 0.1,
        *,
        folds: Folds = 10,
        score: Score | None = None,
        seed: int = 0,
        max_refits: int = MAX_REFITS,
        progress: bool = True,
    ) -> None:
        super().__init__(learner, score, alpha, seed, max_refits, progress)
        self.folds = reusable(folds)

    def _split_into_folds(self, x: Table, target: Tensor) -> list[Tensor]:
        return held_out_samples(self.folds, x, target, self.seed, self._has_one_class_each)

    def _fit(self, x: Table, y: Table, target: Tensor) -> None:
        self._check_bounds(target)
        folds = self._split_into_folds(x, target)
        if self._has_closed_form:
            fit = self._fit_ridge(x, y, target, folds)
        else:
            fit = self._fit_each_fold(x, y, target, folds)

        scores = fit.scores
        task = self.score._prediction_task()
        if task.multilabel:  # a sample without a label cannot be missed, and does not count
            is_counted = ~task.empty_samples(target).cpu()
            scores = scores[is_counted[torch.cat(folds)]]
            folds = [held_out[is_counted[held_out]] for held_out in folds]
        rank = self._rank(len(scores), None)  # warns if the samples are too few
        if not self._is_regression and rank <= len(scores):
            # This warns if labels of probability 0 are so many that the sets will be full.
            warn_if_impossible(kth_smallest(scores[:, 0], rank), self.alpha)

        self._refits = fit.refits
        self._classes = fit.n_classes
        # The last axis has two entries for a randomised score. Otherwise one entry serves as both.
        self._scores = scores[..., 0]
        self._scores_for_u = scores[..., -1]
        self._sizes = [len(held_out) for held_out in folds]
        self._float64 = needs_float64(target)
        self._room = fit.tolerance

    def _fit_ridge(self, x: Table, y: Table, target: Tensor, folds: list[Tensor]) -> "_CrossFit":
        """Fit once, and work out what leaving each fold out would change."""
        ridge = self.learner(x, y)
        assert isinstance(ridge, RidgeFit)
        residuals, changes = ridge.leave_out(folds)
        residuals = residuals.reshape(target.shape)[torch.cat(folds)]
        # The score depends only on truth − output, so a residual can stand in for the truth.
        scores = self.score(torch.zeros_like(residuals), residuals)[..., None]
        refits = _RidgeRefits(ridge, changes)
        return _CrossFit(refits, scores, n_classes=0, tolerance=ridge_tolerance(x, target))

    def _fit_each_fold(
        self, x: Table, y: Table, target: Tensor, folds: list[Tensor]
    ) -> "_CrossFit":
        """Train a model without each fold, and score that fold with it."""
        self._check_refits(
            len(folds), "CVPlus with fewer folds, SplitConformal, and Ridge as the learner"
        )
        n_classes = None
        if self._has_one_class_each:
            n_classes = count_classes(target)
        predictors = []
        fold_samples = []
        fold_scores = []
        for held_out in self._with_progress(folds, "fit"):
            train = training_samples(held_out, len(target))
            predictor = self._train(take(x, train), take(y, train), n_classes)
            output = predictor(take(x, held_out))
            if not self._is_regression and output.ndim > 2:
                raise ValueError(f"Got a dense output, {tuple(output.shape)}; use RiskControl.")
            samples = Samples(held_out, output, target[held_out].to(output.device))
            with (
                samples.numbering_errors()
            ):  # scored now, so that an error comes before the other refits
                fold_scores.append(self._held_out_scores(samples))
            predictors.append(predictor)
            fold_samples.append(samples)

        check_unchanged(predictors[0], take(x, folds[0]), fold_samples[0].output)
        joined = Samples.join(fold_samples)
        self.score._check_targets(joined.output, joined.target)
        self.score._check_outputs(joined.output, joined.target)
        check_custom_score(self.score, joined.output, joined.target)
        return _CrossFit(
            _Refits(predictors),
            torch.cat(fold_scores),
            n_classes=class_count(joined.output),
            tolerance=self._tolerance_for(joined.output),
        )

    def _held_out_scores(self, samples: Samples) -> Tensor:
        """Score a fold's samples, with a new last axis of size 1, or of 2 for a randomised score.

        The first entry serves calls without ``u``, and the last serves calls with ``u``.
        """
        if not self.score.randomized:
            return cast("Tensor", self.score(samples.output, samples.target)[..., None])
        return self.score._with_both_draws(samples, self.seed)

    def __call__(
        self, x: ArrayLike, *, alpha: float | None = None, u: ArrayLike | None = None
    ) -> Tensor:
        """Intervals ``(N, 2)`` or ``(N, D, 2)``, or bool sets ``(N, K)``.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
            alpha: A different miss rate for this call. It needs no new fit.
            u: Your own random number between 0 and 1 for each sample, for a randomised score such
                as ``APS``. By default it is a hash of the output. Other scores ignore it.
        """
        table = self._read_call_input(x)
        rank = self._rank(len(self._scores), alpha)
        if not self._is_regression:
            return on_device_of(x, self._sets(table, rank, u))
        return on_device_of(x, self._in_chunks(table, lambda chunk: self._intervals(chunk, rank)))

    def predict(self, x: ArrayLike) -> Tensor:
        """The mean output of the folds' models.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
        """
        table = self._read_call_input(x)
        mean = self._in_chunks(table, self._refits.mean)
        if not (self._float64 and self._is_regression):
            mean = mean.float()
        return on_device_of(x, mean)

    def _in_chunks(self, table: Table, function: Callable[[Table], Tensor]) -> Tensor:
        """Apply ``function`` to a few new samples at a time, so that memory stays bounded."""
        n_outputs = self._classes
        if n_outputs == 0:  # with Ridge
            n_outputs = self._scores[0].numel()
        values_per_sample = max(
            _LEAST_VALUES_PER_SAMPLE, self._refits.values_per_sample(self._sizes, n_outputs)
        )
        index = torch.arange(count_samples(table))
        chunks = list(chunk_slices(max(1, len(index)), values_per_sample, CHUNK_VALUES))
        results = (
            (chunk, function(take(table, index[chunk])))
            for chunk in self._with_progress(chunks, "chunk")
        )
        return assemble(results, len(index))

    def _intervals(self, table: Table, rank: int) -> Tensor:
        """Give the ``(M, ..., 2)`` intervals of M new samples."""
        predictions = self._refits.predictions(table, self._sizes)
        lower, upper, scale = self._band_of_each_fold(predictions.outputs)
        # The size of the largest edge over the folds, which the tolerance for ties follows.
        size = torch.maximum(-lower.amin(dim=-1), upper.amax(dim=-1))
        has_finite_edges = (lower.sum(dim=-1) + upper.sum(dim=-1)).isfinite()
        is_defined = has_finite_edges & (scale.amin(dim=-1) > 0)

        scores = self._scores.to(lower.device).movedim(0, -1)
        lower_scores = upper_scores = scores
        if self.score.tails == 2:  # each end has scores of its own
            lower_scores, upper_scores = scores.unbind(dim=-2)
        ends = [
            _interval_end(predictions, lower, scale, lower_scores, rank, sign=1),
            _interval_end(predictions, upper, scale, upper_scores, rank, sign=-1),
        ]
        intervals = self._room.widen(torch.stack(ends, dim=-1), size)
        intervals = _uncrossed(self._regression_score._with_open_end(intervals))
        intervals = intervals.masked_fill(~is_defined[..., None], math.nan)
        return self._finish_intervals(intervals, self._float64)

    def _band_of_each_fold(self, outputs: Tensor) -> Band:
        """Give the score's band for ``(M, folds, ...)`` outputs, as ``(M, ..., folds)``."""
        band = self._regression_score.band(outputs.flatten(0, 1))
        return Band(*(values.unflatten(0, outputs.shape[:2]).movedim(1, -1) for values in band))

    def _sets(self, table: Table, rank: int, u: ArrayLike | None) -> Tensor:
        """Give the ``(M, K)`` sets of M new samples.

        A label is out once ``rank`` training samples have a lower score than it has, each under the
        model that held that sample out.
        """
        assert isinstance(self._refits, _Refits)  # Ridge predicts no classes
        is_format_1 = self._scores_for_u is None
        scores = self._scores
        if u is not None and self._scores_for_u is not None:
            scores = self._scores_for_u
        folds = list(zip(self._refits.predictors, scores.split(self._sizes), strict=True))

        n_lower = None
        for predictor, fold_scores in self._with_progress(folds, "model"):
            output = predictor(table)
            check_same_classes(output, self._classes)
            if is_format_1:  # the draws are made for the first fold, and then serve all
                output, u = self.score._inputs(output, u, format_1=True)
            label_scores = self._entry_thresholds(output, u).contiguous()
            ordered = fold_scores.to(label_scores.device).sort().values
            n_lower_in_fold = torch.searchsorted(ordered, label_scores)
            n_lower = n_lower_in_fold if n_lower is None else n_lower + n_lower_in_fold
        assert n_lower is not None
        return n_lower < rank


class JackknifePlus(CVPlus):
    """Jackknife+: :class:`CVPlus` with one fold per sample.

    Coverage is at least 1 − 2α, and usually near 1 − α. It trains once per sample, or only once
    with ``Ridge``. The learner must treat all samples alike, whatever their order.

    Args:
        learner: A function ``learner(x, y)`` that trains a new model, and returns a function from
            inputs to outputs.
        alpha: The miss rate to aim at.
        score: ``Residual()`` by default; ``CQR()``, ``LAC()`` and the others work too.
        seed: The seed for the random choices.
        max_refits: If more training runs than this are needed, it raises an error at once. It does
            not apply to ``Ridge``.
        progress: Show a progress bar.
    """

    def __init__(
        self,
        learner: Learner,
        alpha: float = 0.1,
        *,
        score: Score | None = None,
        seed: int = 0,
        max_refits: int = MAX_REFITS,
        progress: bool = True,
    ) -> None:
        super().__init__(
            learner,
            alpha,
            folds=None,
            score=score,
            seed=seed,
            max_refits=max_refits,
            progress=progress,
        )

    def _split_into_folds(self, x: Table, target: Tensor) -> list[Tensor]:
        if len(target) < 2:
            raise ValueError("Got 1 sample; expected at least 2, so that one can be left out.")
        return list(torch.arange(len(target)).split(1))


class _Refits(NamedTuple):
    """The folds' models, as one predictor for each."""

    predictors: list[Outputs]

    def stacked(self, x: Table) -> Tensor:
        """Give every fold's outputs for M new samples, as ``(M, folds, ...)``."""
        return torch.stack([predictor(x) for predictor in self.predictors], dim=1)

    def mean(self, x: Table) -> Tensor:
        """Give the float64 mean of the folds' outputs, as ``(M, ...)``."""
        return self.stacked(x).double().mean(dim=1)

    def predictions(self, x: Table, sizes: list[int]) -> FoldPredictions:
        """Give the folds' outputs, in an object that finds the intervals' ends from them."""
        return FoldPredictions(self.stacked(x), sizes)

    def values_per_sample(self, sizes: list[int], n_outputs: int) -> int:
        """Count the numbers that :meth:`predictions` holds for each new sample."""
        return len(sizes) * n_outputs


class _RidgeRefits(NamedTuple):
    """The folds' ridge regressions, as one fit and each fold's change to it.

    It has the methods of :class:`_Refits`.
    """

    fit: RidgeFit
    #: ``(R, folds, targets)``: what leaving each fold out adds to ``fit.loadings``, which are the
    #: targets in the fit's basis of R vectors.
    changes: Tensor

    def stacked(self, x: Table) -> Tensor:
        coordinates = self.fit.coordinates(self.fit.centred(x))
        outputs: Tensor = torch.tensordot(coordinates, self.changes, dims=1)
        outputs += self.fit.mean(coordinates)[:, None]
        return outputs.reshape(*outputs.shape[:2], *self.fit.target_shape)

    def mean(self, x: Table) -> Tensor:
        # The outputs are linear in the changes, so one fold with the mean change gives their mean.
        mean_fold = _RidgeRefits(self.fit, self.changes.mean(dim=1, keepdim=True))
        return mean_fold.stacked(x)[:, 0]

    def predictions(self, x: Table, sizes: list[int]) -> FoldPredictions | RidgePredictions:
        if has_few_folds(sizes):
            return FoldPredictions(self.stacked(x), sizes)
        # Each of many folds changes the fit so little that most of their outputs are not needed.
        coordinates = self.fit.coordinates(self.fit.centred(x))
        outputs = self.fit.mean(coordinates).reshape(-1, 1, *self.fit.target_shape)
        return RidgePredictions(outputs, sizes, coordinates, self.changes)

    def values_per_sample(self, sizes: list[int], n_outputs: int) -> int:
        if has_few_folds(sizes):
            return len(sizes) * n_outputs
        return _LEAST_VALUES_PER_SAMPLE


class _CrossFit(NamedTuple):
    """What fitting without each fold gives, before ``CVPlus`` takes it over."""

    refits: _Refits | _RidgeRefits
    #: The held-out scores, with the last axis that ``_held_out_scores`` describes.
    scores: Tensor
    n_classes: int
    tolerance: Room


def _interval_end(
    predictions: FoldPredictions | RidgePredictions,
    edges: Tensor,
    scales: Tensor,
    scores: Tensor,
    rank: int,
    sign: int,
) -> Tensor:
    """Give the intervals' lower ends for a ``sign`` of 1, or their upper ends for -1.

    ``edges`` holds that side of each fold's band. It and ``scales`` are ``(M, ..., folds)``, where
    the axes between are the targets'. ``scores`` is ``(..., n)``, and the result ``(M, ...)``.
    """
    n_scores = scores.shape[-1]
    if rank > n_scores:
        return torch.full_like(edges[..., 0], -sign * math.inf)
    # A lower end is the rank-th largest edge − scale · score, which is the k-th smallest. An upper
    # end is minus the lower end of the negated edges.
    k = n_scores + 1 - rank
    n_targets = edges.shape[1:-1].numel()
    shape = (len(edges), n_targets, edges.shape[-1])
    centres = (sign * edges).reshape(shape)
    scales = scales.reshape(shape)
    ends = [
        predictions.kth_value(centres[:, target], scales[:, target], target_scores, k, target, sign)
        for target, target_scores in enumerate(scores.reshape(n_targets, n_scores))
    ]
    return sign * torch.stack(ends, dim=1).reshape(edges.shape[:-1])


def _uncrossed(intervals: Tensor) -> Tensor:
    """Replace each interval whose ends have crossed by the point midway between them."""
    lower, upper = intervals.unbind(dim=-1)
    middle = (lower + upper) / 2
    return torch.stack([lower.fmin(middle), upper.fmax(middle)], dim=-1)
