"""The tasks of classifiers: one class out of several, or any number of labels."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from .._errors import ClassAxisError
from .._inputs.class_names import count_problem, from_names, holds_names, require_names
from .._inputs.logit_checks import check_not_probabilities
from .._inputs.logits import check_probabilities, class_count, to_probs
from .._inputs.samples import Samples
from .._torch.tensors import ArrayLike, widen
from .base import PADDING, SMALLEST_IMAGE, Task
from .labelled import Labelled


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

    def in_layout(self, rows: Samples, *, own_loss: bool = False) -> Samples:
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

    def result_entries(self, output: Tensor, refined: Tensor) -> dict[str, Tensor]:
        logits = widen(refined)
        return {"logits": logits, "probs": to_probs(logits, self.multilabel)}

    def has_pictures(self, region: Tensor) -> bool:
        is_mask = region.ndim == 4 or (region.ndim == 3 and self.multilabel)
        return is_mask and self.class_axis == 1 and min(region.shape[-2:]) >= SMALLEST_IMAGE

    def extent(self, rows: Samples) -> tuple[int, int] | None:
        area = rows.output.shape[2:]
        # A target of another shape is reported by whatever reads it.
        dense = rows.output.ndim > 2 and rows.target.shape[-len(area) :] == area
        return (area.numel(), rows.output.shape[1]) if dense else None


@dataclass(frozen=True)
class Labels(Classes):
    """Independent labels or binary masks, each under a sigmoid."""

    multilabel = True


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


PASS_CLASS_AXIS = (
    "Pass class_axis=-1 to the wrapper or callback; for sets of tokens, the rule is "
    "RiskControl(LAC(), miscoverage_rate)."
)
