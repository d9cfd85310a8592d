"""What every score offers, and the shape handling that class scores share.

A *draw* is the uniform number ``u`` that a randomised score takes for each sample. A class's
*entry* is the lowest threshold that puts it in the set. A *kernel* computes a class score and its
sets; see ``kernels.py``. *Format 1* is the older format of saved fits.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._inputs.logit_checks import (
    check_not_probabilities,
    check_still_logits,
    look_like_probabilities,
)
from .._inputs.logits import MASK_GAP, check_logits, is_sigmoid, with_class_axis
from .._inputs.samples import Samples
from .._inputs.targets import class_labels
from .._inputs.values import check_sample_axis, needs_no_closer_look, read_draws
from .._math.arrays import classes_last, classes_second, in_column_order, map_in_chunks
from .._math.draws import coarse_draws, output_draws, uniforms_by_label
from .._math.ties import lowered_by_tolerance
from .._storage.fitted_module import FittedModule
from .._tasks.base import Task
from .._tasks.candidates import classification
from .._torch.tensors import ArrayLike, as_tensor, at_least_float32, on_device_of
from .kernels import Kernel, RankedKernel, undefined_samples

_ENTRY_MARGIN = 2e-5  # twice the tolerance for the rounding of a score's own arithmetic


class Score(FittedModule, ABC):
    """The base class of scores, which say how badly a target fits an output. Higher is worse."""

    #: Whether it uses a draw ``u`` between 0 and 1 for each sample. Unless the caller gives one,
    #: that follows from the sample's output.
    randomized = False
    #: Whether it scores by the order of the classes, as APS and SAPS do. Such a score is infinite
    #: for a class of probability 0, but was finite when fits of format 1 were made.
    _ranks_classes = False
    #: Whether a column must be the same class in every sample.
    _needs_fixed_classes = False
    #: How many thresholds share alpha: 2 if each end of an interval has its own, and otherwise 1.
    tails = 1
    #: Whether the output is a lower and an upper quantile, as a head gives.
    _reads_quantiles = False

    def _prediction_task(self, ignore_index: int | None = None) -> Task:
        """Give the kind of outputs and targets that it scores."""
        return classification(getattr(self, "multilabel", False), ignore_index)

    def _from_model(self, output: Any) -> Any:
        """Turn a distribution or a pair that a model gave into the tensor that this score reads.

        Anything that it does not know comes back as it is.
        """
        return output

    @property
    def _is_plain_residual(self) -> bool:
        """Whether it reads y − prediction alone, for which ridge regression has closed forms."""
        return False

    @property
    def _covers_by_own_score(self) -> bool:
        """Whether a target is covered once the threshold reaches its score, whatever the others."""
        return True

    @abstractmethod
    def forward(self, output: ArrayLike, target: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """Return the score of each sample's target, in float64.

        Args:
            output: The model's outputs.
            target: The true label or value of each sample.
            u: Your own random number between 0 and 1 for each sample, for a randomised score such
                as ``APS``. By default it is a hash of the output. Other scores ignore it.
        """

    @abstractmethod
    def region(self, output: ArrayLike, threshold: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """Return the set or interval of all targets whose score is at most ``threshold``.

        Args:
            output: The model's outputs.
            threshold: The highest score to include, on the scale that calling the score returns. To
                apply a fitted rule, call the rule instead, since its ``threshold`` may be in other
                units.
            u: Your own random number between 0 and 1 for each sample, for a randomised score such
                as ``APS``. By default it is a hash of the output. Other scores ignore it.
        """

    @property
    def learns(self) -> bool:
        """Whether :meth:`tune` must see some samples, which then cannot set the threshold."""
        return False

    @property
    def _learns(self) -> bool:  # the name by which FittedModule asks
        return self.learns

    def tune(self, output: Tensor, target: Tensor, alpha: float, u: Tensor) -> None:
        """Learn the score's own parameters."""

    def published(self, threshold: Tensor) -> Tensor:
        """A threshold in the units of the score's paper. Only for reading: it may saturate."""
        return threshold

    def _at_alpha(self, alpha: float) -> "Score":
        """Give the score that a method of this miss rate is to use; for most, this very one."""
        return self

    def _as_sample_thresholds(self, thresholds: Tensor, output: Tensor) -> Tensor:
        """Give ``(N,)`` thresholds, one for each whole sample, the shape that ``region`` takes."""
        return thresholds[:, None]

    def _check_targets(self, output: Tensor, target: Tensor) -> None:
        """Object to targets or shapes that it cannot score, whatever the outputs' values."""

    def _check_outputs(self, output: Tensor, target: Tensor) -> None:
        """Object to a trained model's outputs if many samples show them to be of another kind."""

    def _warn_of_other_units(self, output: Tensor, target: Tensor) -> None:
        """Warn where a trained model's outputs are so far off that their units seem to differ."""

    def _suspect_samples(self, output: Tensor) -> Tensor | None:
        """Mark the ``(N,)`` samples that look like another kind of output, or else give None.

        Examples are probabilities in place of logits, and quantiles in the wrong order.
        """
        return None

    def _warn_if_suspect(self, output: Tensor, usual_share: float | None) -> None:
        """Warn if new outputs are all suspect, although only ``usual_share`` were at ``fit``."""

    def _inputs(
        self, output: Tensor, u: ArrayLike | None, *, format_1: bool = False
    ) -> tuple[Tensor, ArrayLike | None]:
        """Give the output and the draws that a rule is to hand to this score.

        The draws are None if the score needs none, or takes them from the output by itself.

        ``format_1`` says that the rule's fit was saved in that format. Its threshold holds only for
        independent draws, and for scores in which no class is impossible.
        """
        if format_1 and self._ranks_classes:
            output = _without_masks(output)
        if u is not None or not self.randomized:
            return output, u
        if format_1:
            return output, torch.rand(output.shape[0], dtype=torch.float32, device=output.device)
        if self._makes_its_draws:
            return output, None
        return output, coarse_draws(output)

    @property
    def _makes_its_draws(self) -> bool:
        """Whether, called without ``u``, it is known to take the draws from the output."""
        return False

    def _with_both_draws(self, samples: Samples, seed: int) -> Tensor:
        """Score the samples twice, along a last axis: with the outputs' draws and independent ones.

        A rule keeps a threshold for each kind, and uses the second for a caller's own ``u``. One
        would not serve both: equal outputs get equal draws, so where outputs repeat, the two kinds
        of scores are distributed differently.
        """
        _, from_outputs = self._inputs(samples.output, None)
        independent = samples.uniforms(seed, "calibrate")
        scores = [self(samples.output, samples.target, u) for u in (from_outputs, independent)]
        return torch.stack(scores, dim=-1)

    def _defined_by(self, owner: type, method: str) -> bool:
        """Tell whether ``method`` is the one that ``owner`` defines, and was not overridden.

        A short cut that bypasses the method is right only then.
        """
        return method not in self.__dict__ and getattr(type(self), method) is getattr(owner, method)


class SetScore(Score):
    """The base class of the scores whose regions are bool sets of classes or labels."""

    multilabel = False

    @abstractmethod
    def entry_thresholds(self, output: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """For each label, the lowest threshold that puts it in the region."""

    def _label_scores(self, output: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """Give each label's score: a threshold that puts it in the region even after rounding."""
        # Lowering the negated entries raises them, which undoes the tolerance that they include.
        return -lowered_by_tolerance(-self.entry_thresholds(output, u), _ENTRY_MARGIN)

    def _check_outputs(self, output: Tensor, target: Tensor) -> None:
        check_not_probabilities(output, self.multilabel, any_scale=self.multilabel)

    def _suspect_samples(self, output: Tensor) -> Tensor:
        return look_like_probabilities(output, self.multilabel)

    def _warn_if_suspect(self, output: Tensor, usual_share: float | None) -> None:
        check_still_logits(output, self.multilabel, usual_share)


class ClassScore(SetScore):
    """The base class of the scores for classification with one true class per sample.

    To write your own, or to change a built-in one, define :meth:`all_scores`. The rule's guarantee
    holds with any score. The manual's recipes have an example, under "Ordered classes".
    """

    def all_scores(self, logits: Tensor, u: Tensor) -> Tensor:
        """Return the ``(M, K)`` scores of every class. Lower means a better fit.

        Args:
            logits: ``(M, K)`` logits. Large inputs come in several calls, and pixels or tokens come
                flattened into M.
            u: ``(M, 1)`` random numbers between 0 and 1 if the score's attribute ``randomized`` is
                True, and otherwise ones.
        """
        raise NotImplementedError(f"{type(self).__name__} must define all_scores(logits, u).")

    def _kernel(self) -> Kernel:
        """Give what works out this score and its sets. Built-in scores have faster kernels."""
        return Kernel(self.all_scores, self.randomized)

    def forward(self, output: ArrayLike, target: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """Return the score of each true class, for ``(N, K, ...)`` logits.

        Args:
            output: The model's logits.
            target: The true label or value of each sample.
            u: Your own random number between 0 and 1 for each sample, for a randomised score such
                as ``APS``. By default it is a hash of the output. Other scores ignore it.
        """
        logits = read_output(output)
        labels = class_labels(target, logits).long()
        scores = self._checked_scores(self._kernel().true_scores, logits, u, labels)
        return on_device_of(output, scores[:, 0])

    def _checked_scores(
        self, score: Callable[..., Tensor], logits: Tensor, u: ArrayLike | None, labels: Tensor
    ) -> Tensor:
        """Apply ``score(logits, draws, labels)``, and refuse samples that have no softmax."""
        # Some kernels give such samples NaN. With those, the logits need a check only if some score
        # is not finite, which saves a pass over all of them.
        shows_undefined = self._kernel().shows_undefined
        if not shows_undefined:
            check_logits(logits)
        scores = self._map_chunks(score, logits, u, labels.reshape(-1, 1))
        if shows_undefined and not needs_no_closer_look(scores):
            check_logits(logits)
        return scores

    @property
    def _makes_its_draws(self) -> bool:
        return self._defined_by(ClassScore, "forward") and self._defined_by(ClassScore, "region")

    def _with_both_draws(self, samples: Samples, seed: int) -> Tensor:
        if not self._makes_its_draws:
            return super()._with_both_draws(samples, seed)
        labels = class_labels(samples.target, samples.output).long()
        kernel = self._kernel()

        def score_twice(logits: Tensor, shifts: Tensor, labels: Tensor) -> Tensor:
            """Score with both draws in one pass. A uniform shift makes a draw independent."""
            logits = in_column_order(logits)
            from_outputs, _ = output_draws(logits)
            draws = torch.cat([from_outputs, (from_outputs + shifts).frac_()], dim=1)
            return kernel.true_scores(logits, draws, labels)

        shifts = uniforms_by_label(seed, "calibrate", samples.index, labels)
        return self._checked_scores(score_twice, samples.output, shifts, labels)

    def entry_thresholds(self, output: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        def chunk_entries(logits: Tensor, draws: Tensor) -> Tensor:
            entries = self._kernel().entries(logits, draws)
            return entries.masked_fill(undefined_samples(logits), -math.inf)  # for the full set

        entries = self._map_chunks(chunk_entries, read_output(output), u, lenient=torch.minimum)
        return on_device_of(output, entries)

    def _label_scores(self, output: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        scores = self._map_chunks(self.all_scores, read_output(output), u)
        return on_device_of(output, scores.double())

    def region(self, output: ArrayLike, threshold: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """Return bool ``(N, K, ...)`` sets of the classes whose score is at most ``threshold``.

        Args:
            output: The model's logits.
            threshold: A number, ``(K,)``, ``(N, 1)`` or ``(N, K)``, on the scale that calling the
                score returns. To apply a fitted rule, call the rule instead, since its
                ``threshold`` may be in other units.
            u: Your own random number between 0 and 1 for each sample, for a randomised score such
                as ``APS``. By default it is a hash of the output. Other scores ignore it.
        """
        logits = read_output(output)
        thresholds = _for_each_sample(read_threshold(threshold, logits), logits)
        thresholds = _for_each_position(thresholds, logits)
        chunk_sets = self._kernel().region
        sets = self._map_chunks(chunk_sets, logits, u, thresholds, lenient=torch.logical_or)
        return on_device_of(output, sets)

    def _map_chunks(
        self,
        function: Callable[..., Tensor],
        logits: Tensor,
        u: ArrayLike | None,
        *others: Tensor,
        lenient: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Apply ``function(logits, draws, *others)`` to ``(N, K, ...)`` logits, chunk by chunk.

        The function gets ``(M, K)`` logits and ``(M, 1)`` draws, with a row for each position of
        each sample. ``others`` must have such rows already.

        Draws that follow from the logits move when those are rounded differently. To allow for
        that, pass ``lenient``. It joins the results for a slightly lower and a slightly higher draw
        in favour of larger sets: ``torch.minimum`` for entries, and ``torch.logical_or`` for sets.
        """
        kernel = self._kernel()
        if logits.ndim == 1:
            logits = logits[:, None]
        draws_from_logits = self.randomized and u is None
        if not draws_from_logits:
            if self.randomized:
                draws = read_draws(u, logits).double()
            else:
                draws = logits.new_ones(logits.shape[0], dtype=torch.float64)
            others = (_for_each_position(draws[:, None], logits), *others)

        def of_chunk(chunk: Tensor, *arguments: Tensor) -> Tensor:
            chunk = with_class_axis(at_least_float32(chunk))
            if not draws_from_logits:  # then the draws are the first of the arguments
                return function(chunk, *arguments)
            if lenient is not None and isinstance(kernel, RankedKernel):
                return function(chunk, None, *arguments)  # the kernel takes the lower draw itself
            chunk_draws, tolerance = output_draws(chunk)
            if lenient is None:
                return function(chunk, chunk_draws, *arguments)
            # Nothing is known of how this score changes with its draw, so try both directions.
            with_lower = function(chunk, (chunk_draws - tolerance).clamp(0, 1), *arguments)
            with_higher = function(chunk, (chunk_draws + tolerance).clamp(0, 1), *arguments)
            return lenient(with_lower, with_higher)

        chunks_at_once = kernel.chunks_at_once(logits.shape[1])
        result = map_in_chunks(
            of_chunk, classes_last(logits), *others, chunks_at_once=chunks_at_once
        )
        return classes_second(result, logits)


def read_output(output: ArrayLike) -> Tensor:
    """Give the output as a tensor outside autograd, in its own dtype."""
    values = as_tensor(output, "output")
    check_sample_axis(values, "output")
    if values.requires_grad:
        return values.detach()
    return values


def read_threshold(threshold: ArrayLike, output: Tensor) -> Tensor:
    """Give the threshold as a float64 tensor on the device of ``output``."""
    if isinstance(threshold, (int, float)):
        return torch.full((), threshold, dtype=torch.float64, device=output.device)
    return as_tensor(threshold, "threshold").to(output.device, torch.float64)


def _without_masks(logits: Tensor) -> Tensor:
    """Clamp extreme logits, so that none is low enough to mark its class as impossible."""
    logits = at_least_float32(logits)
    if is_sigmoid(logits):
        return logits.clamp(-MASK_GAP / 2, MASK_GAP / 2)
    return logits.maximum(logits.amax(dim=1, keepdim=True) - MASK_GAP / 2)


def _for_each_sample(threshold: Tensor, logits: Tensor) -> Tensor:
    """Check the shape of a threshold for sets, and view it as ``(N, 1)`` or ``(N, K)``."""
    n_samples = logits.shape[0]
    n_classes = max(2, math.prod(logits.shape[1:2]))
    if threshold.ndim < 2:
        threshold = threshold.reshape(1, -1)
    fits = (
        threshold.ndim == 2
        and threshold.shape[1] in (1, n_classes)
        and threshold.shape[0] in (1, n_samples)
    )
    if not fits:
        raise ValueError(
            f"threshold has shape {tuple(threshold.shape)}; expected a number, ({n_classes},) for "
            f"each class, ({n_samples}, 1) for each sample, or ({n_samples}, {n_classes})."
        )
    return threshold.expand(n_samples, -1)


def _for_each_position(per_sample: Tensor, logits: Tensor) -> Tensor:
    """Repeat each row of ``(N, C)`` values for every pixel or token that its sample has."""
    if logits.ndim <= 2:
        return per_sample
    n_positions = math.prod(logits.shape[2:])
    return per_sample[:, None].expand(-1, n_positions, -1).flatten(0, 1)
