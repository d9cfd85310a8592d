"""Finding the one tensor in what a model gives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, OneHotCategorical

from .._inputs.boxes import refuse_detections
from .._inputs.containers import outline

CLASS_DISTRIBUTIONS = (Bernoulli, Categorical, OneHotCategorical)


class ModelOutput(NamedTuple):
    """A model's output, and if asked for, the input of the layer with this name."""

    output: Tensor
    features: Tensor | None = None
    layer: str | None = None
    #: For a detector, the dicts that ``output`` was made from.
    detections: Any = None


def find_output(output: Any) -> Tensor:
    """Find the one tensor in what a model gave."""
    if isinstance(output, Tensor) and output.ndim:
        return output
    if isinstance(output, Distribution):
        return _class_logits(output)
    refuse_detections(output, "The model's output")
    found = getattr(output, "logits", output)
    if isinstance(found, Mapping):  # "out" is torchvision's key for segmentation
        found = found.get("logits", found.get("out"))
    elif isinstance(found, (list, tuple)):  # (loss, logits) has None or 0 where no labels came
        others = [x for x in found if not (x is None or isinstance(x, (int, float)))]
        found = others[0] if len(others) == 1 else found
    if isinstance(found, Tensor):
        # A model that ends in squeeze() drops the row axis of a last batch of one row.
        return found.reshape(1) if found.ndim == 0 else found
    raise SeveralOutputsError(
        f"The model gave {outline(output)}; expected a tensor, or something with logits. Pass an "
        "output_fn that runs the model and returns one tensor (for two quantiles, or a mean and a "
        "spread, torch.stack them along a last axis). For example:\n\n"
        "    def output_fn(model, x):\n        return model(x)[0]"
    )


class SeveralOutputsError(TypeError):
    """The model gave several things, and it is not known which is its prediction."""


def _class_logits(output: Distribution) -> Tensor:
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
