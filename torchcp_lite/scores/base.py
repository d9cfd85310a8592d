"""What every score offers, and the shape handling that class scores share."""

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
from .._inputs.values import all_finite, check_sample_axis, read_draws
from .._math.arrays import classes_last, classes_second, for_reducing, map_rows
from .._math.draws import coarse_draws, label_uniforms, output_draws
from .._math.ties import with_tolerance
from .._storage.fitted_module import FittedModule
from .._tasks.base import Task
from .._tasks.candidates import classification
from .._torch.tensors import ArrayLike, as_tensor, on_device_of, widen
from .kernels import Kernel, RankedKernel, undefined_rows


class Score(FittedModule, ABC):
    """How badly a target fits an output (higher is worse), in float64."""

    #: Whether it uses a draw ``u`` between 0 and 1 for each row. Unless the caller gives one, that
    #: follows from the row's output.
    randomized = False
    #: Whether format 1 gave impossible classes the score of the least likely ones.
    _ranks_classes = False
    #: Whether a column must be the same class in every sample.
    _needs_fixed_classes = False
    #: How many one-sided bounds share alpha.
    tails = 1
    #: Whether the output is a lower and an upper quantile, as a head gives.
    _reads_quantiles = False

    def _prediction_task(self, ignore_index: int | None = None) -> Task:
        """The kind of outputs and targets that it scores."""
        return classification(getattr(self, "multilabel", False), ignore_index)

    def _from_model(self, output: Any) -> Any:
        """A distribution or a pair that a model gave, as the tensor that this score reads.

        Anything that it does not know comes back as it is.
        """
        return output

    @property
    def _is_plain_residual(self) -> bool:
        """Whether it reads y − prediction alone, for which ridge regression has closed forms."""
        return False

    @property
    def _covers_by_own_score(self) -> bool:
        """Whether each truth of a row is covered from its own score on, whatever the others'."""
        return True

    @abstractmethod
    def forward(self, output: ArrayLike, target: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """The score of each sample's target.

        Args:
            output: The model's outputs.
            target: The truth for each sample.
            u: For a randomised score, your own uniform draw for each sample. By default the draw
                follows from the output, so that the same input gets the same set.
        """

    @abstractmethod
    def region(self, output: ArrayLike, threshold: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """Give the set or interval of all targets whose score is at most ``threshold``.

        Args:
            output: The model's outputs.
            threshold: The highest score that is in the region.
            u: For a randomised score, your own uniform draw for each sample. By default the draw
                follows from the output, so that the same input gets the same set.
        """

    @property
    def learns(self) -> bool:
        """Whether :meth:`tune` must see some rows, which then cannot set the threshold."""
        return False

    @property
    def _learns(self) -> bool:
        return self.learns

    def tune(self, output: Tensor, target: Tensor, alpha: float, u: Tensor) -> None:
        """Learn the score's own parameters."""

    def published(self, threshold: Tensor) -> Tensor:
        """A threshold in the units of the score's paper. Only for reading: it may saturate."""
        return threshold

    def _inspect(self, output: Tensor, target: Tensor) -> None:
        """Object to targets or shapes that it cannot score, whatever the outputs' values."""

    def _inspect_outputs(self, output: Tensor, target: Tensor) -> None:
        """Object to a trained model's outputs where, over many rows, they are of another kind."""

    def _warn_of_other_units(self, output: Tensor, target: Tensor) -> None:
        """Warn where a trained model's outputs are so far off that their units seem to differ."""

    def _suspect_samples(self, output: Tensor) -> Tensor | None:
        """``(N,)``: the rows that look like another kind of output, if that can be told."""
        return None

    def _inspect_new(self, output: Tensor, usual_share: float | None) -> None:
        """Warn of new outputs that are all suspect, where only that share was at ``fit``."""

    def _inputs(
        self, output: Tensor, u: ArrayLike | None, *, format_1: bool = False
    ) -> tuple[Tensor, ArrayLike | None]:
        """The output and the draws that a rule hands to this score.

        A fit of format 1 holds only for independent draws, and for the scores of that time.
        """
        if format_1 and self._ranks_classes:
            output = widen(output)
            if is_sigmoid(output):
                output = output.clamp(-MASK_GAP / 2, MASK_GAP / 2)
            else:
                output = output.maximum(output.amax(dim=1, keepdim=True) - MASK_GAP / 2)
        if u is not None or not self.randomized:
            return output, u
        if format_1:
            return output, torch.rand(output.shape[0], dtype=torch.float32, device=output.device)
        return output, None if self._makes_its_draws else coarse_draws(output)

    @property
    def _makes_its_draws(self) -> bool:
        """Whether, called without ``u``, it is known to take the draws from the output."""
        return False

    def _with_both_draws(self, rows: Samples, seed: int) -> Tensor:
        """Along a last axis, the scores with the outputs' own draws and with independent ones.

        A caller's ``u`` is like the second, and where outputs repeat, unlike the first.
        """
        draws = self._inputs(rows.output, None)[1], rows.uniforms(seed, "calibrate")
        return torch.stack([self(rows.output, rows.target, u) for u in draws], dim=-1)

    def _defined_by(self, owner: type, method: str) -> bool:
        """Whether ``method`` is still that of ``owner``, so that a short cut may replace it."""
        return method not in self.__dict__ and getattr(type(self), method) is getattr(owner, method)


class SetScore(Score):
    """A score whose regions are bool masks over classes or labels."""

    multilabel = False

    @abstractmethod
    def entry_thresholds(self, output: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """For each label, the lowest threshold that puts it in the region."""

    def _label_scores(self, output: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """For each label its score: a threshold that puts it in the region, with room to spare."""
        return -with_tolerance(-self.entry_thresholds(output, u), 2e-5)

    def _inspect_outputs(self, output: Tensor, target: Tensor) -> None:
        check_not_probabilities(output, self.multilabel, any_scale=self.multilabel)

    def _suspect_samples(self, output: Tensor) -> Tensor:
        return look_like_probabilities(output, self.multilabel)

    def _inspect_new(self, output: Tensor, usual_share: float | None) -> None:
        check_still_logits(output, self.multilabel, usual_share)


def read_output(output: ArrayLike) -> Tensor:
    """The output as a tensor outside autograd, in its own dtype."""
    values = as_tensor(output, "output")
    check_sample_axis(values, "output")
    return values.detach() if values.requires_grad else values


def read_threshold(threshold: ArrayLike, output: Tensor) -> Tensor:
    """A float64 threshold beside ``output``."""
    if isinstance(threshold, (int, float)):
        return torch.full((), threshold, dtype=torch.float64, device=output.device)
    return as_tensor(threshold, "threshold").to(output.device, torch.float64)


class ClassScore(SetScore):
    """A score for one class out of K. Subclasses see chunks of ``(M, K)`` logits only.

    To write your own, or to change a built-in one, define :meth:`all_scores`.
    """

    def all_scores(self, logits: Tensor, u: Tensor) -> Tensor:
        """``(M, K)`` scores of every class. ``u`` is ``(M, 1)``, and 1 unless ``randomized``.

        Args:
            logits: ``(M, K)`` logits.
            u: A draw between 0 and 1 for each sample.
        """
        raise NotImplementedError(f"{type(self).__name__} must define all_scores(logits, u).")

    def _kernel(self) -> Kernel:
        return Kernel(self.all_scores, self.randomized)

    def forward(self, output: ArrayLike, target: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """``(N, ...)`` scores of the labels ``target`` under ``(N, K, ...)`` logits.

        Args:
            output: The model's outputs.
            target: The truth for each sample.
            u: For a randomised score, your own uniform draw for each sample. By default the draw
                follows from the output, so that the same input gets the same set.
        """
        logits = read_output(output)
        labels = class_labels(target, logits).long()
        return on_device_of(
            output, self._checked(self._kernel().true_scores, logits, u, labels)[:, 0]
        )

    def _checked(
        self, hook: Callable[..., Tensor], logits: Tensor, u: ArrayLike | None, labels: Tensor
    ) -> Tensor:
        """The labels' scores by ``hook``, refusing rows that have no softmax."""
        shows_undefined = self._kernel().shows_undefined
        if not shows_undefined:
            check_logits(logits)
        scores = self._map(hook, logits, u, labels.reshape(-1, 1))
        if shows_undefined and not all_finite(scores):
            check_logits(logits)
        return scores

    @property
    def _makes_its_draws(self) -> bool:
        return self._defined_by(ClassScore, "forward") and self._defined_by(ClassScore, "region")

    def _with_both_draws(self, rows: Samples, seed: int) -> Tensor:
        if not self._makes_its_draws:
            return super()._with_both_draws(rows, seed)
        labels, kernel = class_labels(rows.target, rows.output).long(), self._kernel()

        def both(logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:  # in one pass
            own = output_draws(logits := for_reducing(logits))[0]
            return kernel.true_scores(logits, torch.cat([own, (own + u).frac_()], dim=1), labels)

        return self._checked(
            both, rows.output, label_uniforms(seed, "calibrate", rows.index, labels), labels
        )

    def entry_thresholds(self, output: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        def entries(logits: Tensor, draws: Tensor) -> Tensor:
            found = self._kernel().entries(logits, draws)
            return found.masked_fill(undefined_rows(logits), -math.inf)

        return on_device_of(output, self._map(entries, read_output(output), u, best=torch.minimum))

    def _label_scores(self, output: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        return on_device_of(output, self._map(self.all_scores, read_output(output), u).double())

    def region(self, output: ArrayLike, threshold: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """Bool ``(N, K, ...)``. ``threshold`` is a number, ``(K,)``, ``(N, 1)`` or ``(N, K)``."""
        logits = read_output(output)
        limit = read_threshold(threshold, logits)
        rows, classes = logits.shape[0], max(2, math.prod(logits.shape[1:2]))
        limit = limit.reshape(1, -1) if limit.ndim < 2 else limit
        if limit.ndim > 2 or limit.shape[1] not in (1, classes) or limit.shape[0] not in (1, rows):
            raise ValueError(
                f"threshold has shape {tuple(limit.shape)}; expected a number, ({classes},) for "
                f"each class, ({rows}, 1) for each sample, or ({rows}, {classes})."
            )
        limit = _for_each_position(limit.expand(rows, -1), logits)
        sets = self._map(self._kernel().region, logits, u, limit, best=torch.logical_or)
        return on_device_of(output, sets)

    def _map(
        self,
        hook: Callable[..., Tensor],
        logits: Tensor,
        u: ArrayLike | None,
        *others: Tensor,
        best: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """``hook(logits, draws, *others)`` on chunks of ``(M, K)`` logits.

        ``best`` picks from two results. With it, the outputs' own draws get room for rounding.
        """
        kernel, own_draws = self._kernel(), self.randomized and u is None
        logits = logits[:, None] if logits.ndim == 1 else logits
        if not own_draws:
            ones = logits.new_ones(logits.shape[0], dtype=torch.float64)
            draws = read_draws(u, logits).double() if self.randomized else ones
            others = (_for_each_position(draws[:, None], logits), *others)

        def of_chunk(part: Tensor, *rest: Tensor) -> Tensor:
            part = with_class_axis(widen(part))
            if not own_draws:
                return hook(part, *rest)
            if best is not None and isinstance(kernel, RankedKernel):
                return hook(part, None, *rest)
            draws, room = output_draws(part)
            if best is None:
                return hook(part, draws, *rest)
            # Nothing is known of how this score changes with its draw.
            return best(*(hook(part, u.clamp(0, 1), *rest) for u in (draws - room, draws + room)))

        chunks = kernel.chunks_at_once(logits.shape[1])
        result = map_rows(of_chunk, classes_last(logits), *others, chunks_at_once=chunks)
        return classes_second(result, logits)


def _for_each_position(per_sample: Tensor, logits: Tensor) -> Tensor:
    if logits.ndim <= 2:
        return per_sample
    return per_sample[:, None].expand(-1, math.prod(logits.shape[2:]), -1).flatten(0, 1)
