"""Finding the one tensor in whatever a model gives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, OneHotCategorical

from .._inputs.boxes import refuse_detections
from .._inputs.containers import outline

CLASS_DISTRIBUTIONS = (Bernoulli, Categorical, OneHotCategorical)


class ModelOutput(NamedTuple):
    """A model's output for one batch, as a tensor, and what came with it."""

    output: Tensor
    #: For a head, the input of one of the model's layers, and that layer's name.
    features: Tensor | None = None
    layer: str | None = None
    #: For a detector, the dicts that ``output`` was made from.
    detections: Any = None


class SeveralOutputsError(TypeError):
    """The model gave several things, and it is not known which is its prediction."""


def find_output(output: Any) -> Tensor:
    """Find the logits or the prediction in a tensor, a distribution, or a container."""
    if isinstance(output, Tensor) and output.ndim > 0:  # a scalar is reshaped below
        return output
    if isinstance(output, Distribution):
        return _class_logits(output)
    refuse_detections(output, "The model's output")

    logits = getattr(output, "logits", output)
    if isinstance(logits, Mapping):  # "out" is torchvision's key for segmentation
        logits = logits.get("logits", logits.get("out"))
    elif isinstance(logits, (list, tuple)):
        # In (loss, logits), the loss is None or the plain number 0 where no labels were given.
        entries = [x for x in logits if x is not None and not isinstance(x, (int, float))]
        if len(entries) == 1:
            logits = entries[0]
    if not isinstance(logits, Tensor):
        raise SeveralOutputsError(
            f"The model gave {outline(output)}; expected a tensor, or something with logits. Pass "
            "an output_fn that runs the model and returns one tensor (for two quantiles, or a mean "
            "and a spread, torch.stack them along a last axis). For example:\n\n"
            "    def output_fn(model, x):\n        return model(x)[0]"
        )
    if logits.ndim == 0:  # squeeze() has dropped the sample axis of a batch of one
        return logits.reshape(1)
    return logits


def _class_logits(output: Distribution) -> Tensor:
    """Give a distribution's logits, with the classes on the second axis if it has several."""
    logits: Tensor
    if isinstance(output, Bernoulli):
        logits = output.logits
    elif isinstance(output, (Categorical, OneHotCategorical)):
        logits = output.logits.movedim(-1, 1)
    else:  # the logits of a NegativeBinomial, say, are no prediction
        raise TypeError(
            f"The model gave a {type(output).__name__} distribution, which this pipeline cannot "
            "read. Residual() takes its mean, and ScaledResidual() its mean and spread. For CQR(), "
            "pass an output_fn that gives two quantiles, or a rough band such as:\n\n"
            "    def output_fn(model, *inputs, **kwargs):\n"
            "        law = model(*inputs, **kwargs)\n"
            "        return torch.stack([law.mean - law.stddev, law.mean + law.stddev], dim=-1)"
        )
    return logits
