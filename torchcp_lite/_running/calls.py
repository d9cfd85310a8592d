"""Running a model as a pipeline needs it, and the record of how a fit has done so."""

from collections.abc import Callable
from typing import Any, TypedDict, cast

from torch import Tensor

from .._data.batches import Call
from .._errors import StaleCalibrationError
from .._fit.outputs import ModelOutput
from .._fit.pipeline import Pipeline, PipelineMetadata
from .._model.detector_settings import DetectorSettings
from .._model.features import Features
from .._model.network import HeadConfig, Network
from .._storage.older_formats import used_autocast
from .._torch.tensors import HALF_DTYPES, is_readable
from .texts import TextRecord

#: Runs a network on the arguments of one call. :func:`run_model` is the usual way.
RunModel = Callable[[Network, Call], ModelOutput]

#: The keywords of a wrapper's call that are meant for its rule.
RULE_ARGUMENTS = ("groups", "weights", "alpha", "u")
#: How far rounding may take a probability beyond 0 or 1.
_ROUNDING = 0.01


class CallRecord(TypedDict, total=False):
    """How the model was called during a fit, which is how it must be called when serving."""

    #: The dtype of the model's output; None for a pipeline without a rule.
    dtype: str | None
    #: The 16-bit types of its weights, such as "bfloat16 weights".
    precision: list[str]
    #: The name of the ``output_fn``, if it has one.
    output_fn: str
    #: The submodule that was called, in a model without ``forward``.
    submodule: str
    #: For each of the ``RULE_ARGUMENTS`` that the model took itself: its position, or None for a
    #: keyword, and whether the rule got it too.
    model_arguments: dict[str, list[Any]]
    #: Whether it is an encoder-decoder that was given its decoder's input.
    decoder_inputs: bool
    #: What its texts were like, if it was given ``input_ids``.
    texts: TextRecord
    #: Whether it holds a causal language model, which was given its tokens' positions.
    causal: bool
    #: The settings of a Hugging Face classifier's last layer.
    config: HeadConfig
    #: The settings by which a detector dropped detections.
    detector: list[DetectorSettings]
    #: Present if pandas objects and float64 arrays were turned into tensors of the weights' dtype.
    converts_arrays: bool
    #: The names of the columns of each data frame that was turned into a tensor.
    columns: list[list[str]]
    #: Present if the fit ran no model, and was given outputs.
    given_outputs: bool
    #: Present if no fit has run the module that the calibration belongs to.
    on_trust: bool


def call_record(pipeline: Pipeline) -> CallRecord:
    """Give the record of a pipeline's fit. It is saved within the pipeline's own metadata."""
    return cast("CallRecord", pipeline.fit_metadata)


def entries_about_the_model(pipeline: Pipeline) -> CallRecord:
    """Copy what the record says of the model and its calls, and not of the fit's own outputs."""
    keys = CallRecord.__annotations__.keys() - {"dtype", "given_outputs"}
    entries = {key: value for key, value in call_record(pipeline).items() if key in keys}
    return cast("CallRecord", entries)


def keep_call_record(pipeline: Pipeline, record: CallRecord) -> None:
    """Add the record to a pipeline's fit."""
    pipeline.replace_fit(cast("PipelineMetadata", {**record, **pipeline.copy_of_fit()}))


def run_model(pipeline: Pipeline, network: Network, call: Call) -> ModelOutput:
    """Run the network, and catch its features if there is a head.

    A regression runs without autocast, unless its fit is of format 1 and was made under autocast.
    """
    args, kwargs = call
    call_network = network.call
    if pipeline.task.regression and not used_autocast(call_record(pipeline)):
        call_network = network.call_without_autocast
    if not network.is_module:
        return pipeline.outside_output(call_network(args, kwargs))
    if pipeline.head is None:
        return pipeline.model_output(call_network(args, kwargs))
    features = Features(network, pipeline.layer)
    with features.catching():
        output = pipeline.output_tensor(call_network(args, kwargs))
    return features.beside(output)


def refuse_rounding(record: CallRecord, output: Tensor, half_dtypes: list[str]) -> None:
    """Refuse intervals from a model that runs in 16 bits, unless it was calibrated so."""
    causes = []
    if "precision" in record:  # format 1 does not say
        causes = [dtype for dtype in half_dtypes if dtype not in record["precision"]]
    if output.dtype in HALF_DTYPES and record.get("dtype") not in (None, str(output.dtype)):
        causes.append(f"{output.dtype} outputs")
    if causes:
        raise StaleCalibrationError(
            f"The model now has {causes[0]}, but its intervals were calibrated without that "
            "rounding, and no longer cover as promised. Call fit again at this precision."
        )


def refuse_logits_for_probabilities(pipeline: Pipeline, output: Tensor) -> None:
    """Refuse values outside [0, 1] where the fit was on probabilities, if looking costs no wait."""
    if pipeline.from_logits or not is_readable(output):
        return
    if ((output < -_ROUNDING) | (output > 1 + _ROUNDING)).any():
        raise ValueError(
            "This calibration was fitted on probabilities (from_logits=False), but got values "
            "outside [0, 1]. Apply the softmax or the sigmoid first; for a module, in an output_fn."
        )
