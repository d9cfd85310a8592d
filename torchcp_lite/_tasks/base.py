"""Tasks: what outputs and targets mean, what counts as covered, and what answers are called."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._errors import ClassAxisError
from .._inputs import candidates
from .._inputs.arguments import refuse_nan
from .._inputs.class_names import (
    count_problem,
    from_names,
    holds_names,
    numbers_for_names,
    require_names,
)
from .._inputs.logits import (
    check_not_probabilities,
    check_probabilities,
    class_count,
    is_sigmoid,
    to_probs,
    unchecked_logits,
)
from .._inputs.samples import Rows
from .._inputs.targets import real_targets, refuse_nan_targets
from .._math.positions import at_positions, by_position, chosen_positions, is_feature_map
from .._torch.tensors import ArrayLike, as_tensor, widen
from .labelled import Labelled
from .regions import counted_positions, hits, per_row

Answer = Mapping[str, Tensor]

#: The label that torch's cross-entropy leaves out, and that Hugging Face's collators pad with.
PADDING = -100
PASS_CLASS_AXIS = (
    "Pass class_axis=-1 to the wrapper or callback; for sets of tokens, the rule is "
    "RiskControl(LAC(), miscoverage_rate)."
)
_SMALLEST_IMAGE = 8  # a smaller grid of targets is more likely horizons or coordinates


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
    def whole_rows(self) -> bool:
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

    def in_layout(self, rows: Rows, *, own_loss: bool = False) -> Rows:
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

    def answers(self, output: Tensor, refined: Tensor) -> dict[str, Tensor]:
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

    def empty_rows(self, target: Tensor) -> Tensor:
        """Mark the samples without a truth, which no region can miss."""
        return ~per_row(counted_positions(target, self.ignore_index, self.multilabel)).any(dim=1)

    def extent(self, rows: Rows) -> tuple[int, int] | None:
        """For pixels or tokens, count a sample's positions and the numbers that each holds."""
        return None

    def by_position(self, rows: Rows) -> Rows:
        """View samples that have an :meth:`extent` as ``(N, channels, positions)``."""
        output = rows.output.flatten(2)
        return replace(
            rows, output=output, target=rows.target.reshape(len(rows), -1, output.shape[2])
        )

    def some_positions(self, rows: Rows, count: int) -> Rows:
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


@dataclass(frozen=True)
class Classes(Task):
    """One class out of K under a softmax: for a sample, each pixel or token, or as one logit."""

    region_key = "sets"
    output_metrics = ("accuracy", "ece", "ece_uncalibrated", "brier", "log_loss")
    region_metrics = ("coverage", "set_size", "empty_rate")

    def read(
        self, output: ArrayLike, target: ArrayLike, weights: ArrayLike | None = None
    ) -> Labelled:
        """Check outputs and targets of any shape, and view them as samples, classes, positions."""
        return Labelled.read(output, target, weights, self.multilabel, self.ignore_index)

    def in_layout(self, rows: Rows, *, own_loss: bool = False) -> Rows:
        output, target = rows.output, rows.target
        if self.class_axis == -1 and output.ndim > 2:
            output, target = output.movedim(-1, 1), self._token_labels(output, target)
        elif not self.multilabel:
            _refuse_classes_last(output, target, own_loss)
        return replace(
            rows, output=output, target=target if own_loss else self.indices(output, target)
        )

    def _token_labels(self, output: Tensor, target: Tensor) -> Tensor:
        if target.shape == output.shape:  # multi-label, or one-hot
            target = target.movedim(-1, 1)
        elif target.shape != output.shape[:-1]:
            raise ValueError(
                f"target has shape {tuple(target.shape)}; expected {tuple(output.shape[:-1])} for "
                f"an output of shape {tuple(output.shape)} with class_axis=-1. Give a label for "
                f"each position, and {PADDING} where there is none. If the model adds positions, "
                "such as virtual tokens, cut them off in an output_fn. If the classes are on the "
                "second axis, leave class_axis out."
            )
        if self.ignore_index is None or self.ignore_index == PADDING:
            return target
        target = target if target.is_floating_point() else target.long()
        return target.masked_fill(target == PADDING, self.ignore_index)

    def indices(self, output: Tensor, target: Tensor) -> Tensor:
        """Turn exact one-hot labels into class indices, and leave other targets as they are."""
        if target.shape != output.shape or self.is_sigmoid(output):
            return target
        exact = ((target == 0) | (target == 1)).all() and (target.sum(dim=1) == 1).all()
        return target.byte().argmax(dim=1) if exact else target

    def from_names(self, target: Any, names: list[str] | None, output: Tensor) -> Any:
        if not holds_names(target, names):
            return target
        self.check_names(names := require_names(names, target), output)
        # A single logit's two names are classes, whatever reads it.
        return from_names(target, names, self.multilabel and len(names) == class_count(output))

    def check_names(self, names: list[str] | None, output: Tensor | None = None) -> None:
        if names is None or output is None:
            return
        if problem := count_problem(names, output, self.multilabel):
            raise ValueError(problem)

    def fits(self, names: list[str], output: Tensor) -> bool:
        return count_problem(names, self.from_model_layout(output), self.multilabel) is None

    def check_targets(self, output: Tensor, target: Tensor) -> None:
        self.read(output, target)

    def check_scale(self, output: Tensor, *, from_logits: bool, any_scale: bool) -> None:
        if from_logits:
            check_not_probabilities(output, self.multilabel, any_scale=any_scale)
        else:
            remedy = "If the model gives logits, leave from_logits=True."
            check_probabilities(output, self.multilabel, remedy)

    def answers(self, output: Tensor, refined: Tensor) -> dict[str, Tensor]:
        logits = widen(refined)
        return {"logits": logits, "probs": to_probs(logits, self.multilabel)}

    def has_pictures(self, region: Tensor) -> bool:
        is_mask = region.ndim == 4 or (region.ndim == 3 and self.multilabel)
        return is_mask and self.class_axis == 1 and min(region.shape[-2:]) >= _SMALLEST_IMAGE

    def extent(self, rows: Rows) -> tuple[int, int] | None:
        area = rows.output.shape[2:]
        # A target of another shape is reported by whatever reads it.
        dense = rows.output.ndim > 2 and rows.target.shape[-len(area) :] == area
        return (area.numel(), rows.output.shape[1]) if dense else None


@dataclass(frozen=True)
class Labels(Classes):
    """Independent labels or binary masks, each under a sigmoid."""

    multilabel = True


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

    def in_layout(self, rows: Rows, *, own_loss: bool = False) -> Rows:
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
            output = output[per_row(output).any(dim=1)]
        if output.shape[1:2] != (1,):
            super().check_scale(output, from_logits=from_logits, any_scale=any_scale)

    def answers(self, output: Tensor, refined: Tensor) -> dict[str, Tensor]:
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

    def in_layout(self, rows: Rows, *, own_loss: bool = False) -> Rows:
        """Drop an axis of size 1 that the output has after the target's, as in ``(N, H, 1)``."""
        output, axes = rows.output, rows.target.ndim
        if axes > 1 and output.shape[: axes + 1] == (*rows.target.shape, 1):
            return replace(rows, output=output.squeeze(axes))
        return rows

    def from_names(self, target: Any, names: list[str] | None, output: Tensor) -> Any:
        return target

    def check_names(self, names: list[str] | None, output: Tensor | None = None) -> None:
        if names is not None:
            raise ValueError(
                "class_names is for classifiers, and this is regression. Leave it out."
            )

    def check_targets(self, output: Tensor, target: Tensor) -> None:
        pairs = output.ndim > 1 and output.shape[-1] == 2 and output.numel() == 2 * target.numel()
        real_targets(
            target, tuple(output.shape[:-1] if pairs else output.shape), output, self.ignore_nan
        )

    def has_pictures(self, region: Tensor) -> bool:
        return region.ndim in (4, 5) and min(region.shape[-3:-1]) >= _SMALLEST_IMAGE

    def refuse_nan_targets(self, target: Tensor) -> None:
        if not self.ignore_nan:
            refuse_nan_targets(target)

    def extent(self, rows: Rows) -> tuple[int, int] | None:
        output, target, features = rows.output, rows.target, rows.features
        each, rest = divmod(output.shape[1:].numel(), target.shape[1:].numel())
        if self.joint or target.ndim < 3 or rest or each not in (1, 2):
            return None
        if features is None:
            return target.shape[1:].numel(), each
        if each != 1 or not is_feature_map(features, output):
            return None
        positions = output.shape[2 - features.ndim :].numel()
        return positions, features.shape[1] + output.shape[1:].numel() // positions

    def by_position(self, rows: Rows) -> Rows:
        if rows.features is None:  # a pair of outputs stays on the last axis
            target = rows.target.reshape(len(rows), 1, -1)
            output = rows.output.reshape(*target.shape, -1).squeeze(-1)
            return replace(rows, output=output, target=target)
        features, output = by_position(rows.features, rows.output)
        target = rows.target.reshape(output.shape)
        return replace(rows, output=output, target=target, features=features)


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


def _refuse_classes_last(output: Tensor, target: Tensor, own_loss: bool) -> None:
    """Raise for logits whose target fits them only if the class axis is the last."""
    fits = (len(output), *output.shape[2:]), (len(output), 1, *output.shape[2:])
    if output.ndim < 3 or target.shape != output.shape[:-1] or target.shape in fits:
        return
    if own_loss and ((target == 0) | (target == 1)).all():  # it may say which classes an image has
        return
    raise classes_last_error(output, target)


def classes_last_error(output: Tensor, target: Tensor) -> ClassAxisError:
    """Make the error for token logits that came without ``class_axis``."""
    return ClassAxisError(
        f"The output has shape {tuple(output.shape)} and the target {tuple(target.shape)}, with "
        f"the classes on the last axis; expected them on the second. {PASS_CLASS_AXIS}"
    )
