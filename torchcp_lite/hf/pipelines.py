"""transformers' pipelines for whole texts and images, with a calibration behind the model.

Such a pipeline runs ``preprocess``, ``_forward`` and ``postprocess``. Here ``_forward`` also
applies the calibrator and the rule, and ``postprocess`` adds the rule's result to the usual one.
"""

import copy
import os
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import transformers
from torch import Tensor
from torch.nn.functional import pad

from .._errors import inform
from .._running.calls import call_record
from .._running.texts import TextRecord
from ..wrappers.files import WrapperWithFiles

Result = dict[str, Any]

#: The calibration texts seem to have been cut if at least this many have the greatest length.
_FEWEST_CUT_TEXTS = 3
#: The keys in a wrapper's result of the rules that decide yes or no, and give no sets.
_DECISIONS = ("accepted", "flagged")

if TYPE_CHECKING:  # hidden from mypy, since they differ between supported versions of transformers
    _Pipeline = _ImagePipeline = _TextPipeline = Any
else:
    _Pipeline = transformers.Pipeline
    _ImagePipeline = transformers.ImageClassificationPipeline
    _TextPipeline = transformers.TextClassificationPipeline


class CalibratedPipeline(_Pipeline):  # type: ignore[misc,valid-type]
    """Calibrates the logits of each batch. It is mixed into one of transformers' own pipelines."""

    wrapped: WrapperWithFiles
    #: The length in tokens at which the calibration texts were cut, if they were.
    cut_length: int | None = None

    def use_calibration(self, wrapped: WrapperWithFiles) -> None:
        """Serve ``wrapped``, which is around this pipeline's model."""
        self.wrapped = wrapped
        self._names = self._class_names()
        self._config = copy.copy(self.model.config)  # the model's own must stay as it is
        self._config.id2label = dict(enumerate(self._names))

    def cut_as_calibrated(self) -> None:
        """Cut new texts at the length at which those of the calibration were cut, if they were."""
        texts = call_record(self.wrapped.pipeline).get("texts")
        if texts is not None and self._were_cut(texts):
            self.cut_length = texts["longest"]
            inform(
                f"Texts are cut at {self.cut_length} tokens, as those of the calibration seem to "
                "have been. Pass max_length= for another length, or None to leave them whole."
            )

    def _class_names(self) -> list[str]:
        in_config = self.model.config.id2label
        return self.wrapped.class_names or [in_config[label] for label in range(len(in_config))]

    def _were_cut(self, texts: TextRecord) -> bool:
        """Guess whether the calibration texts were cut, from how many have the greatest length."""
        return texts["n_longest"] >= _FEWEST_CUT_TEXTS

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        """Save the model, its tokenizer or image processor, and the calibration into a folder."""
        os.makedirs(save_directory, exist_ok=True)
        self.wrapped.save_calibration(save_directory)
        super().save_pretrained(save_directory, **kwargs)

    def _sanitize_parameters(self, **options: Any) -> Any:
        """Divide a call's options among ``preprocess``, ``_forward`` and ``postprocess``.

        ``alpha`` goes to ``_forward``. Left to itself, transformers would hand it to the tokenizer.
        """
        ours = pop_option(options, "alpha")
        for_preprocess, for_forward, for_postprocess = super()._sanitize_parameters(**options)
        return for_preprocess, for_forward | ours, for_postprocess

    def _calibrated(self, logits: Tensor, alpha: float | None) -> dict[str, Tensor]:
        """Give a batch's calibrated ``logits``, and the rule's result for it."""
        result = self.wrapped._postprocess(logits, {"alpha": alpha})
        if not isinstance(result, dict):
            return {"logits": result}
        return {key: result[key] for key in ("logits", "sets", *_DECISIONS) if key in result}

    def _with_class_names(self) -> Any:
        """Give a copy of this pipeline, for postprocessing with the calibration's class names.

        transformers reads the names from ``self.model.config.id2label``, so the copy's ``model`` is
        a stand-in that holds only a config with those names.
        """
        stand_in = copy.copy(self)
        stand_in.model = types.SimpleNamespace(config=self._config)
        return stand_in

    def _names_in_set(self, members: Sequence[bool], logits: Sequence[float]) -> list[str]:
        """Name the members of one set, likeliest first."""
        names = self._names
        if len(members) > len(logits):  # one logit stands for two classes
            logits = [0.0, *logits]
            names = with_negative_class(names)
        labels = [label for label, is_member in enumerate(members) if is_member]
        labels.sort(key=lambda label: -logits[label])
        return [names[label] for label in labels]


def pop_option(options: dict[str, Any], name: str) -> dict[str, Any]:
    """Remove an option from ``options``, and give ``{name: value}``, or ``{}`` if it is absent."""
    if name in options:
        return {name: options.pop(name)}
    return {}


def with_negative_class(names: list[str]) -> list[str]:
    """Give two names for a model with one logit, whose config names only the positive class."""
    if len(names) == 1:
        return [f"not {names[0]}", names[0]]
    return names


class SamplePipeline(CalibratedPipeline):
    """The base of the pipelines that classify each text or image as a whole."""

    def _forward(self, model_inputs: Any, alpha: float | None = None) -> dict[str, Tensor]:
        return self._calibrated(super()._forward(model_inputs)["logits"], alpha)

    def postprocess(self, output: dict[str, Tensor], **options: Any) -> Result | list[Result]:
        """Give transformers' result for one input's calibrated logits, with its set or decision."""
        logits = output["logits"]
        added = {key: output[key].tolist()[0] for key in _DECISIONS if key in output}
        if "sets" in output:
            added["set"] = self._names_in_set(output["sets"].tolist()[0], logits.tolist()[0])
        if logits.shape[-1] < len(self._names):  # one logit, and a name for each class
            logits = pad(logits, (1, 0))  # the softmax of (0, z) gives the sigmoid of z
        is_sigmoid = self.wrapped.pipeline.task.is_sigmoid(logits)
        options.setdefault("function_to_apply", "sigmoid" if is_sigmoid else "softmax")
        # This is transformers' own method, bound to the copy that has the calibration's names.
        plain_postprocess = super(SamplePipeline, self._with_class_names()).postprocess
        result = plain_postprocess({"logits": logits}, **options)
        if isinstance(result, dict):
            return result | added
        return [of_label | added for of_label in result]  # with top_k, one for each label


class ImagePipeline(SamplePipeline, _ImagePipeline):  # type: ignore[misc,valid-type]
    """Classifies images."""


class TextPipeline(SamplePipeline, _TextPipeline):  # type: ignore[misc,valid-type]
    """Classifies whole texts."""

    def preprocess(self, inputs: Any, **tokenizer_options: Any) -> Any:
        """Tokenise a text, and cut it as the calibration texts were cut."""
        length = tokenizer_options.get("max_length", self.cut_length)
        if length is not None:
            tokenizer_options = {"truncation": True, **tokenizer_options, "max_length": length}
        return super().preprocess(inputs, **tokenizer_options)
