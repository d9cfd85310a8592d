"""Tasks: what outputs and targets mean, what counts as covered, and what answers are called."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from .._inputs.class_names import (
    numbers_for_names,
)
from .._inputs.logits import (
    is_sigmoid,
    unchecked_logits,
)
from .._inputs.samples import Samples
from .._inputs.values import refuse_nan
from .._math.positions import at_positions, chosen_positions
from .._torch.tensors import ArrayLike, per_sample, widen
from .regions import counted_positions, hits

WrapperResult = Mapping[str, Tensor]

#: The label that torch's cross-entropy leaves out, and that Hugging Face's collators pad with.
PADDING = -100
SMALLEST_IMAGE = 8  # a smaller grid of targets is more likely horizons or coordinates


def _mean(sums: Tensor) -> Tensor:
    return sums[0] / sums[1]


class Measure(NamedTuple):
    """A metric of a pipeline's answers, as sums that batches and processes can add up."""

    #: One batch's sums, from the answer and the target.
    statistics: Callable[[WrapperResult, Tensor], Tensor]
    #: What to log, from the sums: by default total ÷ count. None logs nothing.
    value: Callable[[Tensor], Tensor] | None = _mean
    #: Draws a figure from the sums on matplotlib axes.
    draw: Callable[[Any, Tensor], object] | None = None


@dataclass(frozen=True)
class Task:
    """A kind of prediction, which tells the engine how to read outputs and targets.

    Within the engine, samples are on the first axis, classes on the second, and the positions of
    pixels or tokens after that. A task brings a model's output into that layout, and says which
    positions count. This base class hands everything on as it comes.
    """

    #: The target value that marks a position to leave out.
    ignore_index: int | None = None
    #: For regression, whether NaN marks it too.
    ignore_nan: bool = field(default=False, kw_only=True)
    #: Which ends of an interval are calibrated, and whether the other is then infinite.
    side: str = field(default="both", kw_only=True)
    open_ended: bool = field(default=False, kw_only=True)
    #: Where the model has its classes: 1, or -1 for the logits of tokens.
    class_axis: int = field(default=1, kw_only=True)
    multilabel: ClassVar[bool] = False
    regression: ClassVar[bool] = False
    padded: ClassVar[bool] = False
    #: Whether its output can be compared with what a traced validation step computes.
    follows_steps: ClassVar[bool] = True
    #: The key of a rule's regions in a wrapper's result, and the metrics of outputs and of regions.
    region_key: ClassVar[str]
    output_metrics: ClassVar[tuple[str, ...]]
    region_metrics: ClassVar[tuple[str, ...]]

    @property
    def whole_samples(self) -> bool:
        """Whether a sample is covered only if all its truths are."""
        return self.multilabel

    def check_options(self, calibrator: Any, **options: bool) -> None:
        """Raise for a calibrator or an option of a wrapper that does not go with this task."""

    def from_model_layout(self, values: Tensor) -> Tensor:
        """Move the classes from where the model has them to the second axis."""
        moves = self.class_axis == -1 and values.ndim > 2
        return values.movedim(values.ndim - 1, 1) if moves else values

    def to_model_layout(self, values: Tensor) -> Tensor:
        """Move the classes back to where the model has them."""
        moves = self.class_axis == -1 and values.ndim > 2
        return values.movedim(1, values.ndim - 1) if moves else values

    def in_layout(self, rows: Samples, *, own_loss: bool = False) -> Samples:
        """Bring a batch's outputs and targets into the engine's layout.

        For a loss of the user's own, targets keep the form in which they came.
        """
        return rows

    def from_names(self, target: Any, names: list[str] | None, output: Tensor) -> Any:
        """Turn targets that are class names into numbers, and leave others as they are."""
        return numbers_for_names(target, names)

    def check_names(self, names: list[str] | None, output: Tensor | None = None) -> None:
        """Raise unless ``names`` can be the class names, and those of ``output`` if it is given."""

    def fits(self, names: list[str], output: Tensor) -> bool:
        """Tell whether there is one name for each class of an output in the model's layout."""
        return False

    def check_targets(self, output: Tensor, target: Tensor) -> None:
        """Raise unless these can be the targets of this output."""

    def refuse_nan_targets(self, target: Tensor) -> None:
        """Raise for NaN among the targets, unless it marks a gap."""
        refuse_nan(target, "target")

    def check_scale(self, output: Tensor, *, from_logits: bool, any_scale: bool) -> None:
        """Object to probabilities that were given as logits, and the reverse."""

    def to_logits(self, probs: Tensor) -> Tensor:
        """Convert a classifier's probabilities to logits, without a look at their values."""
        return unchecked_logits(widen(probs), self.multilabel)

    def is_sigmoid(self, logits: Tensor) -> bool:
        """Tell whether each logit stands alone, or shares a softmax with the other classes."""
        return is_sigmoid(logits, self.multilabel)

    def for_calibrator(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Give the logits and the labels that a calibrator learns from."""
        return logits, target

    def calibrated(self, calibrator: Callable[[Tensor], Tensor], logits: Tensor) -> Tensor:
        """Apply a fitted calibrator."""
        return calibrator(logits)

    def has_pictures(self, region: Tensor) -> bool:
        """Tell whether these regions are best shown over their images."""
        return False

    def result_entries(self, output: Tensor, refined: Tensor) -> dict[str, Tensor]:
        """Give what a wrapper returns beside regions. ``refined`` is what the rule saw."""
        return {"prediction": output}

    def hits(self, region: Tensor, target: ArrayLike) -> tuple[Tensor, Tensor]:
        """Give masks of the truths that are covered, and of all truths."""
        return hits(region, target, self.ignore_index, self.multilabel, self.ignore_nan)

    @property
    def marks(self) -> dict[str, Any]:
        """The arguments with which a metric leaves out the same targets."""
        return {"ignore_index": self.ignore_index} | (
            {"ignore_nan": True} if self.ignore_nan else {}
        )

    @property
    def padding(self) -> float | None:
        """A target value that does not count, if there is one."""
        return math.nan if self.ignore_index is None and self.ignore_nan else self.ignore_index

    def labelled(self, target: Tensor) -> Tensor:
        """Give a mask of the targets that are neither NaN nor marked to be left out."""
        return counted_positions(target, self.ignore_index, False)

    def empty_samples(self, target: Tensor) -> Tensor:
        """Mark the samples without a truth, which no region can miss."""
        return ~per_sample(counted_positions(target, self.ignore_index, self.multilabel)).any(dim=1)

    def extent(self, rows: Samples) -> tuple[int, int] | None:
        """For pixels or tokens, count a sample's positions and the numbers that each holds."""
        return None

    def by_position(self, rows: Samples) -> Samples:
        """View samples that have an :meth:`extent` as ``(N, channels, positions)``."""
        output = rows.output.flatten(2)
        return replace(
            rows, output=output, target=rows.target.reshape(len(rows), -1, output.shape[2])
        )

    def some_positions(self, rows: Samples, count: int) -> Samples:
        """Keep ``count`` pseudo-random positions of each such sample, the labelled ones first.

        Samples with fewer positions are filled up with :attr:`padding`.
        """
        flat = self.by_position(rows)
        labelled = self.labelled(flat.target).any(dim=1)
        places = chosen_positions(rows.index, labelled, min(count, labelled.shape[1]))
        target = at_positions(flat.target, places)
        if missing := count - places.shape[1]:
            wide = target.double() if self.regression else target.long()
            target, places = pad(wide, (0, missing), value=self.padding), pad(places, (0, missing))
        is_index = not (self.regression or self.multilabel) and target.shape[1] == 1
        return replace(
            rows,
            output=at_positions(flat.output, places),
            target=target[:, 0] if is_index else target,
            features=None if flat.features is None else at_positions(flat.features, places),
        )
