"""The tasks of ``padded=True``, where each sample has candidates of its own.

Scores and calibrators see K candidates as K + 1 ordinary classes. The last class is "none of the
candidates", and no set holds it. ``_inputs/candidates.py`` converts in both directions.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._inputs import candidates
from .._inputs.logits import to_probs
from .._inputs.samples import Samples
from .._torch.tensors import ArrayLike, as_tensor, at_least_float32, per_sample
from .base import PADDING
from .classes import Classes, Labels
from .labelled import Labelled


@dataclass(frozen=True)
class Candidates(Classes):
    """One out of each sample's own candidates, as in multiple choice or reranking.

    A logit of -inf is no candidate, and a target of -1 says that the truth is none of them.
    """

    padded = True

    def check_options(self, calibrator: Any, **options: bool) -> None:
        if options["drift"]:
            raise fixed_classes_error("drift=")

    def check_class_options(self, options: Mapping[str, object]) -> None:
        for name, is_set in options.items():
            if is_set:
                raise fixed_classes_error(name)

    def check_names(self, names: list[str] | None, output: Tensor | None = None) -> None:
        if names is not None:
            raise fixed_classes_error("class_names")

    def has_one_name_per_class(self, names: list[str], output: Tensor) -> bool:
        return False

    def check_scale(self, output: Tensor, *, from_logits: bool, any_scale: bool) -> None:
        if not from_logits:
            # Batches were filled up with -inf, which stands for a probability of 0. A sample with
            # only zeros has no candidate, and is left out of the check.
            output = output.masked_fill(output == -math.inf, 0)
            output = output[per_sample(output).any(dim=1)]
        has_one_candidate = output.shape[1:2] == (1,)
        if not has_one_candidate:  # a single column would be taken for a binary model's output
            super().check_scale(output, from_logits=from_logits, any_scale=any_scale)

    def in_layout(self, samples: Samples, *, own_loss: bool = False) -> Samples:
        samples = super().in_layout(samples, own_loss=own_loss)
        fill_values = {"output": -math.inf}
        same_shape = samples.target.shape == samples.output.shape
        if same_shape and (self.multilabel or own_loss):  # there is a target for each candidate
            fill_values["target"] = 0
        return replace(samples, ragged=fill_values)

    def read(
        self, output: ArrayLike, target: ArrayLike, weights: ArrayLike | None = None
    ) -> Labelled:
        """Read outputs and targets, and mark each label that is of no candidate as ignored.

        A probability is one among the candidates, so it says nothing about such a label.
        """
        logits = candidates.as_classes(as_tensor(output, "output").detach(), self.multilabel)
        labels = self._labels(target, logits)
        mark = self.ignore_index
        if mark is None:
            mark = PADDING
        labels = labels.long().masked_fill(self._is_absent(labels, logits), mark)
        return Labelled.read(logits, labels, weights, self.multilabel, mark)

    def to_logits(self, probs: Tensor) -> Tensor:
        probs = at_least_float32(probs).clamp(min=0)
        if self.multilabel:
            return super().to_logits(probs)
        return probs.log()

    def for_score(self, samples: Samples, *, own_loss: bool = False) -> Samples:
        """Give ordinary logits and labels, whose last class is "none of the candidates"."""
        logits = candidates.as_classes(samples.output, self.multilabel)
        if own_loss:
            return replace(samples, output=logits)
        return replace(samples, output=logits, target=self._labels(samples.target, logits))

    def sets_as_classes(self, sets: Tensor, target: ArrayLike) -> tuple[Tensor, Tensor]:
        """Give sets and labels with the class "none of the candidates", which no set holds."""
        wider_sets = torch.cat([sets, torch.zeros_like(sets[:, :1])], dim=1)
        return wider_sets, self._labels(target, wider_sets)

    def with_unreachable_scores(self, scores: Tensor, labels: Tensor, logits: Tensor) -> Tensor:
        return scores.masked_fill(_is_none_class(labels, logits), math.inf)

    def with_unreachable_losses(self, knots: Tensor, losses: Tensor) -> Tensor:
        # A truth that is no candidate has a knot of +inf, but not even that threshold finds it.
        # So at such a knot the loss stays what it was at the knot before.
        return losses.masked_fill(knots == math.inf, math.inf).cummin(dim=1).values

    def fixed_class_count(self, output: Tensor) -> int | None:
        return None

    def sample_classes(self, samples: Samples) -> Tensor | None:
        return None

    def result_entries(self, output: Tensor, refined: Tensor) -> dict[str, Tensor]:
        logits = candidates.as_classes(refined, self.multilabel)
        probs = candidates.of_candidates(to_probs(logits, self.multilabel), logits)
        return {"logits": logits[:, :-1], "probs": probs}

    def hits(self, region: Tensor, target: ArrayLike) -> tuple[Tensor, Tensor]:
        sets, labels = self.sets_as_classes(region, target)
        return super().hits(sets, labels)

    def _is_absent(self, labels: Tensor, logits: Tensor) -> Tensor:
        """Mark the labels that belong to no candidate."""
        if self.multilabel:
            return logits == -math.inf
        return _is_none_class(labels, logits)

    def _labels(self, target: ArrayLike, logits: Tensor) -> Tensor:
        return candidates.as_labels(target, logits, self.multilabel, self.ignore_index)


@dataclass(frozen=True)
class LabelledCandidates(Candidates):
    """Any number of each sample's own candidates, as in retrieval with several right ones."""

    multilabel = True


def fixed_classes_error(what: str) -> ValueError:
    """Make the error for something that does not go with ``padded=True``."""
    return ValueError(
        f"{what} needs a column to be the same class in every sample, and with padded=True it is "
        "not. Leave it out. LAC, APS, RAPS, SAPS and TemperatureScaling take padded candidates."
    )


def classification(
    multilabel: bool, ignore_index: int | None = None, padded: bool = False
) -> Classes:
    """Give the task of a classifier that these arguments describe."""
    if not padded:
        if multilabel:
            return Labels(ignore_index)
        return Classes(ignore_index)
    if ignore_index == candidates.NOT_A_CANDIDATE:
        raise ValueError(
            "With padded=True a target of -1 counts as a miss, so it cannot be the ignore_index. "
            f"Mark the targets to leave out with {PADDING}."
        )
    if multilabel:
        return LabelledCandidates(ignore_index)
    return Candidates(ignore_index)


def _is_none_class(labels: Tensor, logits: Tensor) -> Tensor:
    """Mark the labels of the last class, which stands for "none of the candidates"."""
    return labels == logits.shape[1] - 1
