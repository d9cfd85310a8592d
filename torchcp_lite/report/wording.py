"""How a model report speaks of each kind of result, to a reader who knows none of the terms."""

from typing import NamedTuple

from .._fit.pipeline import Pipeline
from .._tasks.detection import Detection
from ..conformal.claims import Claim


class Wording(NamedTuple):
    """The words for one model."""

    #: What the model gives for an input.
    result: str
    #: The name of the guaranteed figure, and what it is.
    figure: str = ""
    meaning: str = ""


_MEANINGS = {
    "accepted_error": ("error among the accepted", "the share of accepted samples that are wrong"),
    "precision": ("precision", "the share of flagged samples that are truly positive"),
    "recall": ("recall", "the share of positive samples that are flagged"),
    "false_positive_rate": ("false-alarm rate", "the share of negative samples that are flagged"),
}


def wording_for(pipeline: Pipeline, claim: Claim | None, *, is_dense: bool) -> Wording:
    """Choose the words. ``is_dense`` says that the results are for the pixels of images."""
    task = pipeline.task
    if claim is None:
        return Wording("For each input, the model gives a probability for each class.")
    if isinstance(task, Detection):
        return Wording(
            "For each image, the model gives boxes around the objects that it finds.",
            "recall",
            "the share of an image's objects that is found, as a mean over the images",
        )
    if claim.metric == "accepted_error":
        result = "The model names a class where it is sure enough, and passes other inputs on."
        return Wording(result, *_MEANINGS[claim.metric])
    if claim.metric in _MEANINGS:
        result = "The model flags each input that it takes for a positive case."
        return Wording(result, *_MEANINGS[claim.metric])

    result, truths = _regions(pipeline, is_dense=is_dense)
    if claim.metric == "coverage":
        region = "interval" if task.regression else "set of possible classes"
        return Wording(result, "coverage", f"how often the model's {region} holds the truth")
    if pipeline.rule is not None and pipeline.rule._has_own_loss:
        return Wording(result, "risk", "the mean of the loss that the guarantee names")
    meaning = f"the share of a sample's {truths} that is missed, as a mean over the samples"
    return Wording(result, "missed share", meaning)


def _regions(pipeline: Pipeline, *, is_dense: bool) -> tuple[str, str]:
    """Describe the sets or the intervals, and name a sample's truths."""
    task = pipeline.task
    if task.regression:
        each = "pixel" if is_dense else "value that it predicts"
        result = (
            f"For each {each}, the model gives an interval: a range that should hold the truth."
        )
        return result, "true values"
    if task.multilabel and is_dense:
        result = (
            "For each image, the model gives a set of pixels, a mask, that should hold the object."
        )
        return result, "object pixels"
    if task.multilabel:
        return (
            "For each input, the model gives a set of labels that should hold the true ones.",
            "labels",
        )
    each = "input"
    if is_dense or task.class_axis == -1:
        each = "pixel" if is_dense else "token (a word, or a piece of one)"
    result = (
        f"For each {each}, the model gives a set of classes that should hold the true one: one "
        "class where it is sure, and several where it is not."
    )
    return result, {"input": "true classes", "pixel": "pixels"}.get(each, "tokens")


def percent(share: float) -> str:
    """Write a share with one decimal, or with two if it is near 0 or 1."""
    is_extreme = 0 < min(share, 1 - share) < 0.01
    if is_extreme:
        return f"{share:.2%}"
    # Rounded before it is multiplied by 100, so that a tie has the same digits as in a warning.
    return f"{round(float(share), 3):.1%}"
