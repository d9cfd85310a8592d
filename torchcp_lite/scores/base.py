"""What every score offers, and the shape handling that class scores share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from .._core.kernels import classes_last, classes_second, map_rows
from .._core.labels import class_labels
from .._core.logits import check_has_rows, check_logits, warn_if_probabilities, with_class_axis
from .._core.randomness import prediction_uniforms
from .._core.state import Part
from .._core.tensors import ArrayLike, as_tensor, is_tracing, on_device_of, widen

#: Relative room for a tie whose two sides were rounded differently in float32.
TIE_TOLERANCE = 1e-5


def with_room_for_ties(scores: Tensor) -> Tensor:
    """Scores lowered by the tie tolerance, whatever their sign."""
    return scores * (1 - TIE_TOLERANCE * scores.sign())


class Score(Part, ABC):
    """How badly a target fits an output (higher is worse), in float64."""

    #: Whether it uses one uniform draw ``u`` for each row.
    randomized = False
    #: How many one-sided bounds share alpha.
    tails = 1

    @abstractmethod
    def forward(self, output: ArrayLike, target: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """The score of each row's target."""

    @abstractmethod
    def region(self, output: ArrayLike, threshold: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """Every target whose score is at most ``threshold``."""

    @property
    def learns(self) -> bool:
        """Whether :meth:`tune` must see some rows, which then cannot set the threshold."""
        return False

    def tune(self, output: Tensor, target: Tensor, alpha: float, u: Tensor) -> None:
        """Learn the score's own parameters."""

    def published(self, threshold: Tensor) -> Tensor:
        """A threshold in the units of the score's paper. Only for reading: it may saturate."""
        return threshold

    def inspect(self, output: Tensor, target: Tensor) -> None:
        """Object to data that only looks wrong over many rows."""


class SetScore(Score):
    """A score whose regions are bool masks over classes or labels."""

    multilabel = False

    @abstractmethod
    def entry_thresholds(self, output: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """For each label, the lowest threshold that puts it in the region."""

    def inspect(self, output: Tensor, target: Tensor) -> None:
        warn_if_probabilities(output, self.multilabel)


def read_output(output: ArrayLike) -> Tensor:
    """The output as a tensor outside autograd, in its own dtype."""
    values = as_tensor(output, "output").detach()
    check_has_rows(values, "output")
    return values


def read_threshold(threshold: ArrayLike, output: Tensor) -> Tensor:
    """A float64 threshold beside ``output``."""
    if isinstance(threshold, (int, float)):
        return torch.full((), threshold, dtype=torch.float64, device=output.device)
    return as_tensor(threshold, "threshold").to(output.device, torch.float64)


class ClassScore(SetScore):
    """A score for one class out of K. Subclasses see chunks of ``(M, K)`` logits only.

    To write your own, define :meth:`all_scores`; the other two hooks are there for speed.
    """

    _chunks_at_once = 1

    def all_scores(self, logits: Tensor, u: Tensor) -> Tensor:
        """``(M, K)`` scores of every class. ``u`` is ``(M, 1)``, and 1 unless ``randomized``."""
        raise NotImplementedError(f"{type(self).__name__} must define all_scores(logits, u).")

    def _true_scores(self, logits: Tensor, u: Tensor, labels: Tensor) -> Tensor:
        return self.all_scores(logits, u).gather(1, labels).double()

    def _entries(self, logits: Tensor, u: Tensor) -> Tensor:
        return with_room_for_ties(self.all_scores(logits, u).double())

    def _region(self, logits: Tensor, u: Tensor, threshold: Tensor) -> Tensor:
        return (self._entries(logits, u) <= threshold) | undefined_rows(logits)

    def forward(self, output: ArrayLike, target: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """``(N, ...)`` scores of the labels ``target`` under ``(N, K, ...)`` logits."""
        logits = read_output(output)
        labels = class_labels(target, logits).long()
        check_logits(logits)
        scores = self._map(self._true_scores, logits, u, labels.reshape(-1, 1))
        return on_device_of(output, scores[:, 0])

    def entry_thresholds(self, output: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        def entries(logits: Tensor, draws: Tensor) -> Tensor:
            return self._entries(logits, draws).masked_fill(undefined_rows(logits), -math.inf)

        return on_device_of(output, self._map(entries, read_output(output), u))

    def region(self, output: ArrayLike, threshold: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """Bool ``(N, K, ...)``. ``threshold`` is a number, ``(K,)``, ``(N, 1)`` or ``(N, K)``."""
        logits = read_output(output)
        limit = read_threshold(threshold, logits)
        rows, classes = logits.shape[0], max(2, math.prod(logits.shape[1:2]))
        limit = limit.reshape(1, -1) if limit.ndim < 2 else limit
        if limit.ndim > 2 or limit.shape[1] not in (1, classes) or limit.shape[0] not in (1, rows):
            raise ValueError(
                f"threshold has shape {tuple(limit.shape)}; expected a number, ({classes},) for "
                f"each class, ({rows}, 1) for each row, or ({rows}, {classes})."
            )
        limit = _for_each_position(limit.expand(rows, -1), logits)
        return on_device_of(output, self._map(self._region, logits, u, limit))

    def _map(
        self, hook: Callable[..., Tensor], logits: Tensor, u: ArrayLike | None, *others: Tensor
    ) -> Tensor:
        if self.randomized:
            draws = prediction_uniforms(u, logits).double()
        else:
            draws = logits.new_ones(logits.shape[0], dtype=torch.float64)
        logits = logits[:, None] if logits.ndim == 1 else logits
        result = map_rows(
            lambda part, *rest: hook(with_class_axis(widen(part)), *rest),
            classes_last(logits),
            _for_each_position(draws[:, None], logits),
            *others,
            chunks_at_once=self._chunks_at_once,
        )
        return classes_second(result, logits)


def _for_each_position(per_row: Tensor, logits: Tensor) -> Tensor:
    if logits.ndim <= 2:
        return per_row
    return per_row[:, None].expand(-1, math.prod(logits.shape[2:]), -1).flatten(0, 1)


def undefined_rows(logits: Tensor) -> Tensor:
    """``(M, 1)``: rows without a softmax, which get the full set."""
    undefined = ~logits.amax(dim=1, keepdim=True).isfinite()
    if is_tracing():  # other runtimes' maxima may skip NaN
        undefined = undefined | logits.isnan().any(dim=1, keepdim=True)
    return undefined
