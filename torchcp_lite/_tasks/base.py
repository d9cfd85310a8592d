"""Tasks: what outputs and targets mean, what counts as covered, and what results are called.

A *truth* is one thing that a region is to hold: a target value, the class of a sample or of a
position, or a label that is 1. A *gap* is a regression target that is NaN, under ``ignore_nan``.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from .._inputs.class_names import numbers_for_names
from .._inputs.logits import class_count, is_sigmoid, unchecked_logits
from .._inputs.samples import Samples
from .._inputs.targets import nan_as_zero
from .._inputs.values import refuse_nan
from .._math.positions import at_positions, chosen_positions
from .._torch.tensors import ArrayLike, at_least_float32, per_sample
from .regions import counted_positions, hits

WrapperResult = Mapping[str, Tensor]

#: The label that torch's cross-entropy leaves out, and that Hugging Face's collators pad with.
PADDING = -100
#: The least side of an image. A smaller grid of targets is more likely horizons or coordinates.
SMALLEST_IMAGE = 8


@dataclass(frozen=True)
class Task:
    """A kind of prediction, which tells the engine how to read outputs and targets.

    The *engine* is the code that fits, predicts and measures. Within it, samples are on the first
    axis, classes on the second, and the positions of pixels or tokens after that. A task brings a
    model's output into that layout, and says which positions count. This base class hands
    everything on as it comes.
    """

    #: The target value that marks a position to leave out.
    ignore_index: int | None = None
    #: For regression, whether NaN also marks a target to leave out.
    ignore_nan: bool = field(default=False, kw_only=True)
    #: Which ends of an interval are calibrated: "both", "lower" or "upper".
    side: str = field(default="both", kw_only=True)
    #: Whether the end that is not calibrated is infinite.
    open_ended: bool = field(default=False, kw_only=True)
    #: Where the model has its classes: 1, or -1 for the logits of tokens.
    class_axis: int = field(default=1, kw_only=True)

    multilabel: ClassVar[bool] = False
    regression: ClassVar[bool] = False
    #: Whether each sample has candidates of its own, in place of classes that all share. Their
    #: logits are padded to one width, which has nothing to do with the targets' :attr:`padding`.
    padded: ClassVar[bool] = False
    #: Whether its output can be compared with what a traced validation step computes.
    follows_steps: ClassVar[bool] = True
    #: The key of a rule's regions in a wrapper's result.
    region_key: ClassVar[str]
    #: The names of the metrics that are measured on outputs.
    output_metrics: ClassVar[tuple[str, ...]]
    #: The names of the metrics that are measured on regions.
    region_metrics: ClassVar[tuple[str, ...]]

    # Checks

    def check_options(self, calibrator: Any, **options: bool) -> None:
        """Raise for an option of a wrapper that does not go with this task.

        ``options`` says of each whether it was changed from its default, as in ``drift=True``.
        """

    def check_class_options(self, options: Mapping[str, object]) -> None:
        """Raise if one of the ``options`` is set, but each sample has candidates of its own.

        The options, such as ``{"by_class": True}``, need a column to be one class in all samples.
        """

    def check_targets(self, output: Tensor, target: Tensor) -> None:
        """Raise unless ``target`` has a shape and values that suit ``output``."""

    def refuse_nan_targets(self, target: Tensor) -> None:
        """Raise for NaN among the targets, unless it marks a gap."""
        refuse_nan(target, "target")

    def check_scale(self, output: Tensor, *, from_logits: bool, any_scale: bool) -> None:
        """Raise or warn for probabilities that were given as logits, and the reverse.

        ``any_scale`` says that any increasing score will do, so that fewer outputs are suspect.
        """

    # The order of the axes

    def from_model_layout(self, values: Tensor) -> Tensor:
        """Move the classes from where the model has them to the second axis."""
        if self.class_axis == -1 and values.ndim > 2:
            return values.movedim(values.ndim - 1, 1)
        return values

    def to_model_layout(self, values: Tensor) -> Tensor:
        """Move the classes back to where the model has them."""
        if self.class_axis == -1 and values.ndim > 2:
            return values.movedim(1, values.ndim - 1)
        return values

    def in_layout(self, samples: Samples, *, own_loss: bool = False) -> Samples:
        """Bring a batch's outputs and targets into the engine's layout.

        With ``own_loss``, a loss of the user's reads the targets, so they keep their form.
        """
        return samples

    # Class names

    def from_names(self, target: Any, names: list[str] | None, output: Tensor) -> Any:
        """Turn targets that are class names into numbers, and leave others as they are."""
        return numbers_for_names(target, names)

    def check_names(self, names: list[str] | None, output: Tensor | None = None) -> None:
        """Raise if this task takes no class names, or if their number does not suit ``output``."""

    def has_one_name_per_class(self, names: list[str], output: Tensor) -> bool:
        """Tell whether there is one name for each class of an output in the model's layout."""
        return False

    # For calibrators

    def to_logits(self, probs: Tensor) -> Tensor:
        """Convert a classifier's probabilities to logits, without a look at their values."""
        return unchecked_logits(at_least_float32(probs), self.multilabel)

    def is_sigmoid(self, logits: Tensor) -> bool:
        """Tell whether each logit stands alone, as opposed to sharing a softmax with others."""
        return is_sigmoid(logits, self.multilabel)

    def for_calibrator(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Give the logits and the labels that a calibrator learns from."""
        return logits, target

    def calibrated(self, calibrator: Callable[[Tensor], Tensor], logits: Tensor) -> Tensor:
        """Apply a fitted calibrator."""
        return calibrator(logits)

    # For rules

    def for_score(self, samples: Samples, *, own_loss: bool = False) -> Samples:
        """Give the samples as a score takes them. With ``own_loss``, the targets stay the same."""
        return samples

    def sets_as_classes(self, sets: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Give regions and targets as the built-in losses take them."""
        return sets, target

    def with_unreachable_scores(self, scores: Tensor, labels: Tensor, logits: Tensor) -> Tensor:
        """Make the score infinite for each truth that no region can hold.

        ``labels`` and ``logits`` come from :meth:`for_score`; ``labels`` broadcasts to ``scores``.
        """
        return scores

    def with_unreachable_losses(self, knots: Tensor, losses: Tensor) -> Tensor:
        """Keep each sample's loss from falling for a truth that no region can hold.

        Both tensors are ``(N, M)``: ascending thresholds, and the loss from each threshold on.
        """
        return losses

    def fixed_class_count(self, output: Tensor) -> int | None:
        """Count the classes of an output, or give None if other outputs may have more or fewer."""
        is_mask = self.multilabel and output.ndim > 2
        if is_mask:  # its second axis may be the height of an image
            return None
        return class_count(output)

    def sample_classes(self, samples: Samples) -> Tensor | None:
        """Give the ``(N,)`` true classes, if each sample has one class and no own candidates."""
        return None

    # Results

    def result_entries(self, output: Tensor, refined: Tensor) -> dict[str, Tensor]:
        """Give the entries of a wrapper's result, other than the regions.

        ``refined`` is what the head or the calibrator, if there is one, made of ``output``.
        """
        return {"prediction": output}

    def has_pictures(self, region: Tensor) -> bool:
        """Tell whether these regions are best shown over their images."""
        return False

    # Which targets count

    @property
    def whole_samples(self) -> bool:
        """Whether a sample is covered only if all its truths are."""
        return self.multilabel

    @property
    def ignore_arguments(self) -> dict[str, Any]:
        """The arguments with which a metric leaves out the same targets."""
        arguments: dict[str, Any] = {"ignore_index": self.ignore_index}
        if self.ignore_nan:
            arguments["ignore_nan"] = True
        return arguments

    @property
    def padding(self) -> float | None:
        """A target value that does not count, if there is one."""
        if self.ignore_index is None and self.ignore_nan:
            return math.nan
        return self.ignore_index

    @property
    def may_have_empty_samples(self) -> bool:
        """Whether a sample can be without any truth."""
        return self.multilabel or self.ignore_nan or self.ignore_index is not None

    def hits(self, region: Tensor, target: ArrayLike) -> tuple[Tensor, Tensor]:
        """Give masks of the truths that are covered, and of all truths."""
        return hits(region, target, self.ignore_index, self.multilabel, self.ignore_nan)

    def labelled(self, target: Tensor) -> Tensor:
        """Give a mask of the targets that are neither NaN nor marked to be left out."""
        return counted_positions(target, self.ignore_index, multilabel=False)

    def empty_samples(self, target: Tensor) -> Tensor:
        """Mark the samples without a truth, which no region can miss."""
        is_truth = counted_positions(target, self.ignore_index, self.multilabel)
        return ~per_sample(is_truth).any(dim=1)

    def without_gaps(self, target: Tensor) -> Tensor:
        """Put numbers in place of any NaN that marks a gap, so that a score takes the targets."""
        if self.ignore_nan:
            return nan_as_zero(target)
        return target

    # Pixels and tokens

    def position_counts(self, samples: Samples) -> tuple[int, int] | None:
        """Count a sample's pixels or tokens, and the numbers that are held for each of them.

        None means that the samples have no positions that :meth:`keep_positions` could thin out.
        """
        return None

    def by_position(self, samples: Samples) -> Samples:
        """View samples of pixels or tokens as ``(N, channels, positions)``."""
        output = samples.output.flatten(2)
        target = samples.target.reshape(len(samples), -1, output.shape[2])
        return replace(samples, output=output, target=target)

    def keep_positions(self, samples: Samples, count: int) -> Samples:
        """Keep ``count`` pseudo-random positions of each sample, the labelled ones first.

        Samples with fewer positions are filled up with :attr:`padding`. If that is None, ``count``
        must not exceed their positions.
        """
        flat = self.by_position(samples)
        is_labelled = self.labelled(flat.target).any(dim=1)
        n_positions = is_labelled.shape[1]
        positions = chosen_positions(samples.index, is_labelled, min(count, n_positions))
        target = at_positions(flat.target, positions)

        n_missing = count - positions.shape[1]
        if n_missing:
            # The targets' own dtype may not hold the padding.
            target = target.double() if self.regression else target.long()
            target = pad(target, (0, n_missing), value=self.padding)
            positions = pad(positions, (0, n_missing))  # the padding repeats position 0's output

        holds_class_indices = not (self.regression or self.multilabel) and target.shape[1] == 1
        if holds_class_indices:
            target = target[:, 0]
        output = at_positions(flat.output, positions)
        features = None
        if flat.features is not None:
            features = at_positions(flat.features, positions)
        return replace(samples, output=output, target=target, features=features)


def _mean(sums: Tensor) -> Tensor:
    """Divide the first of the sums, a total, by the second, a count."""
    return sums[0] / sums[1]


class Measure(NamedTuple):
    """A metric of a wrapper's results, as sums that batches and processes can add up."""

    #: Gives one batch's sums, from the result and the target.
    statistics: Callable[[WrapperResult, Tensor], Tensor]
    #: Gives what to log from the sums: by default total ÷ count. None logs nothing.
    value: Callable[[Tensor], Tensor] | None = _mean
    #: Draws a figure from the sums on matplotlib axes.
    draw: Callable[[Any, Tensor], object] | None = None
