"""The tasks of ``padded=True``, where each sample has candidates of its own."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._inputs import candidates
from .._inputs.logits import to_probs
from .._inputs.samples import Samples
from .._torch.tensors import ArrayLike, as_tensor, per_sample, widen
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

    def check_names(self, names: list[str] | None, output: Tensor | None = None) -> None:
        if names is not None:
            raise fixed_classes_error("class_names")

    def fits(self, names: list[str], output: Tensor) -> bool:
        return False

    def in_layout(self, rows: Samples, *, own_loss: bool = False) -> Samples:
        rows = super().in_layout(rows, own_loss=own_loss)
        each = (self.multilabel or own_loss) and rows.target.shape == rows.output.shape
        beside = {"target": 0} if each else {}
        return replace(rows, ragged={"output": -math.inf, **beside})

    def as_classes(self, output: ArrayLike, target: ArrayLike) -> tuple[Tensor, Tensor]:
        """Give ordinary logits and labels, whose last class is "none of the candidates"."""
        logits = candidates.as_classes(as_tensor(output, "output").detach(), self.multilabel)
        return logits, candidates.as_labels(target, logits, self.multilabel, self.ignore_index)

    def read(
        self, output: ArrayLike, target: ArrayLike, weights: ArrayLike | None = None
    ) -> Labelled:
        """Leave out what is no candidate, since probabilities are those among the candidates."""
        logits, labels = self.as_classes(output, target)
        absent = logits == -math.inf if self.multilabel else labels == logits.shape[1] - 1
        mark = PADDING if self.ignore_index is None else self.ignore_index
        labels = labels.long().masked_fill(absent, mark)
        return Labelled.read(logits, labels, weights, self.multilabel, mark)

    def hits(self, region: Tensor, target: ArrayLike) -> tuple[Tensor, Tensor]:
        return super().hits(*self.sets_as_classes(region, target))

    def sets_as_classes(self, sets: Tensor, target: ArrayLike) -> tuple[Tensor, Tensor]:
        """Give sets and labels with that last class, which no set holds."""
        wider = torch.cat([sets, torch.zeros_like(sets[:, :1])], dim=1)
        return wider, candidates.as_labels(target, wider, self.multilabel, self.ignore_index)

    def to_logits(self, probs: Tensor) -> Tensor:
        probs = widen(probs).clamp(min=0)
        return super().to_logits(probs) if self.multilabel else probs.log()

    def check_scale(self, output: Tensor, *, from_logits: bool, any_scale: bool) -> None:
        if not from_logits:  # batches were filled up with -inf, and a sample may have no candidate
            output = output.masked_fill(output == -math.inf, 0)
            output = output[per_sample(output).any(dim=1)]
        if output.shape[1:2] != (1,):
            super().check_scale(output, from_logits=from_logits, any_scale=any_scale)

    def result_entries(self, output: Tensor, refined: Tensor) -> dict[str, Tensor]:
        logits = candidates.as_classes(refined, self.multilabel)
        probs = candidates.of_candidates(to_probs(logits, self.multilabel), logits)
        return {"logits": logits[:, :-1], "probs": probs}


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
    """Give the task that these arguments describe."""
    if padded and ignore_index == candidates.NOT_A_CANDIDATE:
        raise ValueError(
            "With padded=True a target of -1 counts as a miss, so it cannot be the ignore_index. "
            f"Mark the targets to leave out with {PADDING}."
        )
    if padded:
        return (LabelledCandidates if multilabel else Candidates)(ignore_index)
    return (Labels if multilabel else Classes)(ignore_index)
