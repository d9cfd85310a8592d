"""The few numbers of each row that a drift monitor watches. Any fixed choice keeps its promise."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._inputs.logits import check_logits, is_sigmoid, top_log_odds
from ..._inputs.targets import class_labels, real_targets
from ..._inputs.values import refuse_nan
from ..._math.arrays import classes_last
from ..._tasks.base import Task
from ..._tasks.regions import counted_positions
from ..._torch.tensors import per_sample

_MOST_COLUMNS = 8
_MOST_LOGIT = 100.0


class OutputSpec(NamedTuple):
    """What kind of outputs a monitor gets: their task, shape and precision."""

    #: None for single outputs that were fitted without their targets.
    regression: bool | None
    multilabel: bool
    ignore_index: int | None
    #: The shape of a row's output; None for the axes of an image, whose size may vary.
    shape: list[int | None]
    ignore_nan: bool = False
    #: Whether the outputs are float64.
    float64: bool = False

    @classmethod
    def guess(cls, output: Tensor, target: Tensor | None) -> "OutputSpec":
        """Without a rule to say. A wrong guess can only make a change harder to see."""
        if target is None:
            return cls.of(output, False, False, None)
        real = bool((target != target.long()).any())
        alike = target.shape == output.shape or target.numel() == output.numel()
        # Whole numbers beside outputs of their own shape are counts, unless they are all 0 or 1.
        others = target[(target != 0) & (target != 1)]
        # Beside two outputs, a single other value may be a mark or a label that counts from 1.
        pairs = output.shape[-1:] == (2,) and output.numel() == 2 * target.numel()
        regression = real or (alike and len(others) > 0) or (pairs and len(others.unique()) > 1)
        return cls.of(output, regression, alike and not regression, None)

    @classmethod
    def of(
        cls, output: Tensor, regression: bool, multilabel: bool, ignore_index: int | None
    ) -> "OutputSpec":
        """For outputs like this one."""
        shape: list[int | None] = [None] * (output.ndim - 1)
        if shape and not (regression and output.ndim > 2):
            shape[0] = output.shape[1]
        return cls(
            regression, multilabel, ignore_index, shape, float64=output.dtype == torch.float64
        )

    @classmethod
    def for_task(cls, output: Tensor, task: Task) -> "OutputSpec":
        """Describe outputs like this one, where a rule or a calibrator names their task."""
        spec = cls.of(output, task.regression, task.multilabel, task.ignore_index)
        return spec._replace(ignore_nan=task.ignore_nan)

    def undefined(self, output: Tensor) -> Tensor:
        """Mark the samples whose output holds NaN, or logits that have no softmax."""
        undefined = per_sample(output).isnan().any(dim=1)
        if self.regression or is_sigmoid(output, self.multilabel):
            return undefined
        return undefined | per_sample(output.amax(dim=1)).isinf().any(dim=1)

    def of_outputs(self, output: Tensor) -> dict[str, Tensor]:
        """``(N,)`` float64 values by name. An image gives the mean of its positions."""
        refuse_nan(output, "The output")
        columns = per_sample(output)
        if self.regression or columns.shape[1] == 1:
            columns = columns.double().clamp(-1e30, 1e30)
            if columns.shape[1] == 1:
                return {"the output": columns[:, 0]}
            if output.ndim == 2 and columns.shape[1] <= _MOST_COLUMNS:
                return {f"output {place}": column for place, column in enumerate(columns.T)}
            return {
                "the mean output": columns.mean(dim=1),
                "the outputs' spread": columns.std(dim=1),
            }
        if is_sigmoid(output, self.multilabel):
            logits = columns.clamp(-_MOST_LOGIT, _MOST_LOGIT).double()
            return {
                "the mean logit": logits.mean(dim=1),
                "the confidence": logits.abs().mean(dim=1),
            }
        check_logits(output)
        flat = classes_last(output)
        values = {
            "the confidence": top_log_odds(flat),
            "the size of the logits": flat.logsumexp(dim=1).double(),
            "the predicted class": flat.argmax(dim=1).double(),
        }
        if output.ndim == 2:
            return values
        return {name: value.reshape(len(output), -1).mean(dim=1) for name, value in values.items()}

    def of_targets(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        """How the truth stands to the output."""
        kept = per_sample(counted_positions(target, self.ignore_index, False))
        if self.regression is None:
            truth, point = (
                per_sample(t).double()
                for t in (real_targets(target, tuple(output.shape), output), output)
            )
            is_label, point = (truth == 0) | (truth == 1), point.clamp(-1e30, 1e30)
            name, values = (
                "the error",
                torch.where(is_label, (1 - 2 * truth) * point, truth - point),
            )
        elif self.regression:
            point = output[..., 0] if output.numel() == 2 * target.numel() else output
            name, truth = (
                "the error (truth − output)",
                real_targets(target, tuple(point.shape), output, self.ignore_nan),
            )
            values = per_sample(truth.double() - point.double().clamp(-1e30, 1e30))
        else:
            name, values = "the true label's log-odds", self._true_log_odds(output, target)
        return {name: values.masked_fill(~kept, 0).sum(dim=1) / kept.sum(dim=1).clamp(min=1)}

    def _true_log_odds(self, output: Tensor, target: Tensor) -> Tensor:
        labels = class_labels(
            target, output, multilabel=self.multilabel, ignore_index=self.ignore_index
        )
        if is_sigmoid(output, self.multilabel):
            log_odds = per_sample(output).where(per_sample(labels) == 1, -per_sample(output))
        else:
            index = labels.long().clamp(0, output.shape[1] - 1)[:, None]
            others = output.scatter(1, index, -torch.inf).logsumexp(dim=1)
            log_odds = per_sample(output.gather(1, index)[:, 0] - others)
        return log_odds.clamp(-_MOST_LOGIT, _MOST_LOGIT).double()
