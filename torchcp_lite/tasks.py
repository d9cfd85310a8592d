"""Tasks: what outputs and targets mean, what counts as covered, and what answers are called."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ._core.labelled import Labelled
from ._core.labels import real_targets
from ._core.logits import is_sigmoid, to_probs
from ._core.regions import counted_positions, hits, per_row
from ._core.tensors import ArrayLike, widen

Answer = Mapping[str, Tensor]


def _mean(sums: Tensor) -> Tensor:
    return sums[0] / sums[1]


class Measure(NamedTuple):
    """A metric of a pipeline's answers, as sums that batches and processes can add up."""

    #: One batch's sums, from the answer and the target.
    statistics: Callable[[Answer, Tensor], Tensor]
    #: What to log, from the sums: by default total ÷ count. None logs nothing.
    value: Callable[[Tensor], Tensor] | None = _mean
    #: Draws a figure from the sums on matplotlib axes.
    draw: Callable[[Any, Tensor], object] | None = None


@dataclass(frozen=True)
class Task(ABC):
    """A kind of prediction, with the target value that marks what to leave out."""

    ignore_index: int | None = None
    #: For regression, whether NaN marks it too.
    ignore_nan: bool = field(default=False, kw_only=True)
    #: Which ends of an interval are calibrated, and whether the other is then infinite.
    side: str = field(default="both", kw_only=True)
    open_ended: bool = field(default=False, kw_only=True)
    multilabel: ClassVar[bool] = False
    regression: ClassVar[bool] = False
    #: The key of a rule's regions in an answer, and the metrics of outputs and of regions.
    region_key: ClassVar[str]
    output_metrics: ClassVar[tuple[str, ...]]
    region_metrics: ClassVar[tuple[str, ...]]

    @property
    def whole_rows(self) -> bool:
        """Whether a row is covered only if all its truths are."""
        return self.multilabel

    @abstractmethod
    def answers(self, output: Tensor, refined: Tensor) -> dict[str, Tensor]:
        """What is answered beside regions, from the model's output and what the rule saw."""

    def targets(self, output: Tensor, target: Tensor) -> Tensor:
        """A batch's targets in the form that the parts take."""
        return target

    @abstractmethod
    def check_targets(self, output: Tensor, target: Tensor) -> None:
        """Raise unless these can be the targets of this output."""

    def hits(self, region: Tensor, target: ArrayLike) -> tuple[Tensor, Tensor]:
        """Masks of the truths that are covered, and of all truths."""
        return hits(region, target, self.ignore_index, self.multilabel, self.ignore_nan)

    @property
    def marks(self) -> dict[str, Any]:
        """What a metric must be told, to leave out the same targets."""
        return {"ignore_index": self.ignore_index} | (
            {"ignore_nan": True} if self.ignore_nan else {}
        )

    def judged_rows(self, target: Tensor) -> Tensor:
        """``(N,)``: the rows that coverage is about; of multi-label ones, those with a label."""
        every = target.new_ones(len(target), dtype=torch.bool)
        return ~self.empty_rows(target) if self.multilabel else every

    def empty_rows(self, target: Tensor) -> Tensor:
        """``(N,)``: the rows without a truth, which no region can miss."""
        return ~per_row(counted_positions(target, self.ignore_index, self.multilabel)).any(dim=1)


@dataclass(frozen=True)
class Classes(Task):
    """One class out of K under a softmax: for a row, for each pixel or token, or as one logit."""

    region_key = "sets"
    output_metrics = ("accuracy", "ece", "ece_uncalibrated", "brier", "log_loss")
    region_metrics = ("coverage", "set_size", "empty_rate")

    def read(
        self, output: ArrayLike, target: ArrayLike, weights: ArrayLike | None = None
    ) -> Labelled:
        """Every shape of output in one layout: rows, classes, positions."""
        return Labelled.read(output, target, weights, self.multilabel, self.ignore_index)

    def targets(self, output: Tensor, target: Tensor) -> Tensor:
        """Exact one-hot labels as indices."""
        if self.multilabel or target.shape != output.shape or is_sigmoid(output):
            return target
        exact = ((target == 0) | (target == 1)).all() and (target.sum(dim=1) == 1).all()
        return target.byte().argmax(dim=1) if exact else target

    def check_targets(self, output: Tensor, target: Tensor) -> None:
        self.read(output, target)

    def answers(self, output: Tensor, refined: Tensor) -> dict[str, Tensor]:
        logits = widen(refined)
        return {"logits": logits, "probs": to_probs(logits, self.multilabel)}


@dataclass(frozen=True)
class Labels(Classes):
    """Independent labels or binary masks, each under a sigmoid."""

    multilabel = True


@dataclass(frozen=True)
class Regression(Task):
    """One or more real targets, which with ``joint`` are to be covered at once."""

    joint: bool = False
    regression = True
    region_key = "intervals"
    output_metrics = ()
    region_metrics = ("coverage", "interval_width", "interval_score")

    @property
    def whole_rows(self) -> bool:
        return self.joint

    def answers(self, output: Tensor, refined: Tensor) -> dict[str, Tensor]:
        return {"prediction": output}

    def check_targets(self, output: Tensor, target: Tensor) -> None:
        pairs = output.ndim > 1 and output.shape[-1] == 2 and output.numel() == 2 * target.numel()
        real_targets(
            target, tuple(output.shape[:-1] if pairs else output.shape), output, self.ignore_nan
        )


def classification(multilabel: bool, ignore_index: int | None = None) -> Classes:
    """The task that these two arguments describe."""
    return (Labels if multilabel else Classes)(ignore_index)
