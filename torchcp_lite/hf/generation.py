"""Keeping ``generate`` within the prediction sets."""

from typing import Any

import torch
import transformers
from torch import Tensor

from .._inputs.arguments import check_instance
from ..wrappers import ConformalModel
from .loading import refuse_output_fn


class LogitsProcessor(transformers.LogitsProcessor):
    """Make ``generate`` choose from the prediction set. The likeliest token is always allowed.

    The guarantee is about the true next token of real text like the calibration set, as in teacher
    forcing. Nothing is guaranteed once the model continues its own text. The processor is a
    sampling cut-off that was measured on real text.

    Args:
        wrapped: A fitted ``ConformalModel`` around the language model, with ``class_axis=-1``.
    """

    def __init__(self, wrapped: ConformalModel) -> None:
        check_instance(wrapped, "wrapped", ConformalModel, "a fitted ConformalModel")
        # ``answer_key`` is None for sets and intervals, and else names a result like "accepted".
        if wrapped.pipeline.task.regression or wrapped.rule.answer_key is not None:
            raise ValueError(
                f"LogitsProcessor needs a rule that gives sets of tokens, got {wrapped.rule!r}. "
                "Use RiskControl(LAC(), miscoverage_rate)."
            )
        refuse_output_fn(wrapped.pipeline.uses_output_fn or not wrapped.pipeline.from_logits)
        wrapped._require_fitted_parts()
        self.wrapped = wrapped

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        """Give ``scores`` with minus infinity for each token outside the set.

        Args:
            input_ids: The tokens so far.
            scores: The logits of the next token.
        """
        logits = scores
        if self.wrapped.pipeline.class_axis == -1:
            logits = scores[:, None]  # a sequence of one token
        inside = self.wrapped.postprocess(logits)["sets"].reshape(scores.shape)
        # A set may be empty, so the likeliest token is always allowed.
        inside = inside.scatter(1, scores.argmax(dim=1, keepdim=True), True)
        return scores.masked_fill(~inside, -torch.inf)
