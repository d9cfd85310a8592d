"""Jackknife+ and CV+."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._inputs.logits import check_same_classes, class_count
from .._inputs.samples import Samples
from .._inputs.targets import needs_float64
from .._math.arrays import CHUNK_VALUES, assemble, kth_smallest, row_slices
from .._torch.tensors import ArrayLike, on_device_of
from ..conformal.base import warn_if_impossible
from ..scores import RegressionScore, Score
from ..scores.own import check_own_score
from .base import (
    MAX_REFITS,
    Learner,
    Outputs,
    Resampler,
    check_unchanged,
    count_classes,
    ridge_room,
)
from .folds import Folds, held_out_rows, other_rows
from .interval_ends import has_few_folds, kth_of_folds, kth_of_ridge
from .ridge import RidgeFit
from .tables import Table, row_count, take

_LEAST_WIDTH = 256  # numbers for each sample in a chunk, since its features take memory too


class _Refits(NamedTuple):
    """One predictor for each fold."""

    predictors: list[Outputs]

    def stacked(self, x: Table) -> Tensor:
        """``(M, folds, ...)``."""
        return torch.stack([predictor(x) for predictor in self.predictors], dim=1)

    def mean(self, x: Table) -> Tensor:
        return self.stacked(x).double().mean(dim=1)


class _RidgeRefits(NamedTuple):
    """The same predictions, from one fit and each fold's change to it."""

    fit: RidgeFit
    changes: Tensor

    def stacked(self, x: Table) -> Tensor:
        coordinates = self.fit.coordinates(self.fit.centred(x))
        outputs: Tensor = torch.tensordot(coordinates, self.changes, dims=1)
        outputs += self.fit.mean(coordinates)[:, None]
        return outputs.reshape(*outputs.shape[:2], *self.fit.target_shape)

    def mean(self, x: Table) -> Tensor:
        return self._replace(changes=self.changes.mean(dim=1, keepdim=True)).stacked(x)[:, 0]


class CVPlus(Resampler):
    """CV+: every sample trains, and every sample is scored by a model that did not see it.

    Barber, Candès, Ramdas and Tibshirani (2021). With R_i the held-out score of sample i and μ₋ᵢ
    the model without its fold, the interval runs from the ⌊α(n + 1)⌋-th smallest μ₋ᵢ(x) − R_i to
    the ⌈(1 − α)(n + 1)⌉-th smallest μ₋ᵢ(x) + R_i. Class sets follow Romano, Sesia and Candès
    (2020).

    The guarantee is 1 − 2α − √(2/n), for folds of equal size; coverage is usually near 1 − α.
    Stratified folds look at the labels, which the proof does not allow for: give ``folds`` of
    your own to keep to its letter.

    References:
        Predictive inference with the jackknife+
        https://arxiv.org/abs/1905.02928

    Args:
        learner: ``learner(x, y)`` returns a function from x to outputs.
        alpha: The nominal miss rate.
        folds: A count (seeded, and stratified for classes), each sample's fold, a list of (train,
            held-out) indices, or a scikit-learn splitter.
        score: ``Residual()`` by default; ``CQR()``, ``LAC()`` and the others work too.
        seed: For the folds, and for the scores that serve calls with ``u``.
        max_refits: A larger job is refused before it starts. ``Ridge`` needs none.
        progress: Show a progress bar in long runs.

    Example:
        >>> from torchcp_lite import Ridge
        >>> x = torch.linspace(0, 1, 50)[:, None]
        >>> CVPlus(Ridge()).fit(x, x[:, 0].sin())(x[:3]).shape
        torch.Size([3, 2])
    """

    #: The scores for calls with ``u``. A pickle of format 1 has those alone, as ``_scores``.
    _scores_for_u: Tensor | None = None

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
        self.folds = list(folds) if isinstance(folds, Iterator) else folds

    def _held_out(self, x: Table, target: Tensor) -> list[Tensor]:
        return held_out_rows(self.folds, x, target, self.seed, self._one_class)

    def _fit(self, x: Table, y: Table, target: Tensor) -> None:
        self._check_bounds(target)
        folds = self._held_out(x, target)
        refits: _Refits | _RidgeRefits
        if self._exact:
            fit = self.learner(x, y)
            assert isinstance(fit, RidgeFit)
            residuals, changes = fit.left_out(folds)
            refits, classes = _RidgeRefits(fit, changes), 0
            residuals = residuals.reshape(target.shape)[torch.cat(folds)]
            scores = self.score(torch.zeros_like(residuals), residuals)[..., None]
            room = ridge_room(x, target)
        else:
            self._allow(
                len(folds), "CVPlus with fewer folds, SplitConformal, and Ridge as the learner"
            )
            refits, scores, outputs = self._refit(x, y, target, folds)
            classes, room = class_count(outputs), self._room_for(outputs)
        if (
            task := self.score._prediction_task()
        ).multilabel:  # a row without a label is not missed
            counted = ~task.empty_samples(target).cpu()
            scores, folds = scores[counted[torch.cat(folds)]], [f[counted[f]] for f in folds]
        rank = self._rank(len(scores), None)
        if not self._regression and rank <= len(scores):
            warn_if_impossible(kth_smallest(scores[:, 0], rank), self.alpha)
        self._refits, self._classes = refits, classes
        self._scores, self._scores_for_u = scores[..., 0], scores[..., -1]
        self._sizes = [len(rows) for rows in folds]
        self._float64, self._room = needs_float64(target), room

    def _refit(
        self, x: Table, y: Table, target: Tensor, folds: list[Tensor]
    ) -> tuple[_Refits, Tensor, Tensor]:
        classes = count_classes(target) if self._one_class else None
        predictors, pieces, scores = [], [], []
        for held in self._with_progress(folds, "fit"):
            train = other_rows(held, len(target))
            predictors.append(self._train(take(x, train), take(y, train), classes))
            output = predictors[-1](take(x, held))
            if not self._regression and output.ndim > 2:
                raise ValueError(f"Got a dense output, {tuple(output.shape)}; use RiskControl.")
            pieces.append(Samples(held, output, target[held].to(output.device)))
            with pieces[-1].numbered():  # fold by fold, so that a misfit shows at once
                scores.append(self._held_out_scores(pieces[-1]))
        check_unchanged(predictors[0], take(x, folds[0]), pieces[0].output)
        everything = Samples.join(pieces)
        self.score._inspect(everything.output, everything.target)
        self.score._inspect_outputs(everything.output, everything.target)
        check_own_score(self.score, everything.output, everything.target)
        return _Refits(predictors), torch.cat(scores), everything.output

    def _held_out_scores(self, rows: Samples) -> Tensor:
        """Along a last axis, the scores for a call without ``u`` and, if they differ, with it."""
        if not self.score.randomized:
            return cast("Tensor", self.score(rows.output, rows.target)[..., None])
        return self.score._with_both_draws(rows, self.seed)

    def __call__(
        self, x: ArrayLike, *, alpha: float | None = None, u: ArrayLike | None = None
    ) -> Tensor:
        """Intervals ``(N, 2)`` or ``(N, D, 2)``, or bool sets ``(N, K)``.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
            alpha: Another miss rate than the fitted one. It needs no new fit.
            u: For a randomised score, your own uniform draw for each sample. By default the draw
                follows from the output, so that the same input gets the same set.
        """
        table = self._new_rows(x)
        rank = self._rank(len(self._scores), alpha)
        if not self._regression:
            return on_device_of(x, self._sets(table, rank, u))
        return on_device_of(x, self._in_chunks(table, lambda part: self._intervals(part, rank)))

    @property
    def _moves_little(self) -> bool:
        """Whether the folds are many, and each changes a ridge regression by a bounded amount."""
        return isinstance(self._refits, _RidgeRefits) and not has_few_folds(self._sizes)

    def _in_chunks(self, table: Table, function: Callable[[Table], Tensor]) -> Tensor:
        rows, outputs = torch.arange(row_count(table)), self._classes or self._scores[0].numel()
        width = (
            _LEAST_WIDTH if self._moves_little else max(_LEAST_WIDTH, len(self._sizes) * outputs)
        )
        parts = list(row_slices(max(1, len(rows)), width, CHUNK_VALUES))
        pieces = ((p, function(take(table, rows[p]))) for p in self._with_progress(parts, "chunk"))
        return assemble(pieces, len(rows))

    def predict(self, x: ArrayLike) -> Tensor:
        """The mean output of the folds' models.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
        """
        table = self._new_rows(x)
        mean = self._in_chunks(table, self._refits.mean)
        return on_device_of(x, mean if self._float64 and self._regression else mean.float())

    def _intervals(self, table: Table, rank: int) -> Tensor:
        refits, n = self._refits, len(self._scores)
        if self._moves_little:
            assert isinstance(refits, _RidgeRefits)
            coordinates = refits.fit.coordinates(refits.fit.centred(table))
            outputs = refits.fit.mean(coordinates).reshape(-1, 1, *refits.fit.target_shape)
        else:
            outputs = refits.stacked(table)
        lower, upper, scale = (
            side.unflatten(0, outputs.shape[:2]).movedim(1, -1)
            for side in self._band(outputs.flatten(0, 1))
        )
        size = torch.maximum(-lower.amin(dim=-1), upper.amax(dim=-1))
        undefined = ~(lower.sum(dim=-1) + upper.sum(dim=-1)).isfinite() | ~(scale.amin(dim=-1) > 0)
        scores = self._scores.to(lower.device).movedim(0, -1)
        below, above = scores.unbind(dim=-2) if self.score.tails == 2 else (scores, scores)
        targets = lower.shape[1:-1].numel()

        def end(edge: Tensor, scores: Tensor, sign: int) -> Tensor:
            """Give the lower end for a ``sign`` of 1; the upper one is its mirror image."""
            if rank > n:
                return torch.full_like(edge[..., 0], -sign * math.inf)
            shape, k, found = (len(edge), targets, edge.shape[-1]), n + 1 - rank, []
            centres, scales = (sign * edge).reshape(shape), scale.reshape(shape)
            for d, own in enumerate(scores.reshape(targets, n)):
                if self._moves_little:
                    changes = sign * cast("_RidgeRefits", refits).changes[..., d]
                    found += [
                        kth_of_ridge(centres[:, d, 0], coordinates, changes, own, self._sizes, k)
                    ]
                else:
                    found += [kth_of_folds(centres[:, d], scales[:, d], own, self._sizes, k)]
            return sign * torch.stack(found, dim=1).reshape(edge.shape[:-1])

        ends = [end(lower, below, 1), end(upper, above, -1)]
        found = self._room.around(torch.stack(ends, dim=-1), size)
        lower, upper = cast("RegressionScore", self.score)._opened(found).unbind(dim=-1)
        middle = (lower + upper) / 2
        intervals = torch.stack([lower.fmin(middle), upper.fmax(middle)], dim=-1)
        intervals = intervals.masked_fill(undefined[..., None], math.nan)
        return self._finished(intervals, self._float64)

    def _sets(self, table: Table, rank: int, u: ArrayLike | None) -> Tensor:
        """A label is out once ``rank`` rows have a lower score under their own fold's model."""
        assert isinstance(self._refits, _Refits)
        beaten = None
        held_out = self._scores if u is None or self._scores_for_u is None else self._scores_for_u
        folds = list(zip(self._refits.predictors, held_out.split(self._sizes), strict=True))
        for predictor, scores in self._with_progress(folds, "model"):
            output = predictor(table)
            check_same_classes(output, self._classes)
            if self._scores_for_u is None:
                output, u = self.score._inputs(output, u, format_1=True)
            entries = self._entries(output, u).contiguous()
            lower = torch.searchsorted(scores.to(entries.device).sort().values, entries)
            beaten = lower if beaten is None else beaten + lower
        assert beaten is not None
        return beaten < rank


class JackknifePlus(CVPlus):
    """Jackknife+: :class:`CVPlus` with a fold for each sample, which guarantees 1 − 2α.

    Coverage is usually near 1 − α. It refits n times, or not at all with ``Ridge``. The learner
    must treat its samples symmetrically.

    Args:
        learner: ``learner(x, y)`` trains a new model, and returns a function from x to outputs.
        alpha: The nominal miss rate.
        score: ``Residual()`` by default; ``CQR()``, ``LAC()`` and the others work too.
        seed: For the random choices, so that they repeat.
        max_refits: A larger job is refused before it starts. ``Ridge`` needs none.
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

    def _held_out(self, x: Table, target: Tensor) -> list[Tensor]:
        if len(target) < 2:
            raise ValueError("Got 1 sample; expected at least 2, so that one can be left out.")
        return list(torch.arange(len(target)).split(1))
