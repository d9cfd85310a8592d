"""Loading a folder's model, tokenizer and calibration as they were during the fit.

"Pipeline" here means transformers' own, except in ``wrapped.pipeline``, which is this library's
calibrator and rule.
"""

import functools
import os
from pathlib import Path
from typing import Any, cast

import torch
import transformers

from .._binding.files import read_record
from .._binding.records import has_rule, saved_settings
from .._errors import StaleCalibrationError
from .._running.calls import CallRecord
from .._storage.state_format import read_header
from ..calibration import Calibrator
from ..conformal import Rule
from ..wrappers import CalibratedModel, ConformalModel
from ..wrappers.files import WrapperWithFiles
from .pipelines import ImagePipeline, TextPipeline
from .tokens import TokenPipeline

_PIPELINES = {
    "text-classification": TextPipeline,
    "sentiment-analysis": TextPipeline,
    "image-classification": ImagePipeline,
    "token-classification": TokenPipeline,
    "ner": TokenPipeline,
}
_PREPROCESSOR_FILES = {
    "tokenizer": ("tokenizer_config.json", "tokenizer.json"),
    "image_processor": ("preprocessor_config.json",),
}


def pipeline(
    task: str,
    folder: str | os.PathLike[str],
    *,
    alpha: float | None = None,
    rule: Rule | None = None,
    calibrator: Calibrator | None = None,
    **kwargs: Any,
) -> Any:
    """Load a transformers pipeline whose results have a prediction set.

    Each result has the usual entries, and a ``"set"`` of class names with the likeliest first. With
    a calibrator, its ``"score"`` is a calibrated probability. The pipeline's ``save_pretrained``
    saves the calibration too. A calibration with groups or an ``output_fn`` is not supported.

    **Truncation.** Suppose that the longest calibration text had L tokens. If three or more texts
    had exactly L tokens, the pipeline assumes that they were truncated, and truncates new texts to
    L. It logs when it does so. For token classification, truncating loses entities, so the pipeline
    wants more evidence: there must be clearly more texts of L tokens (m) than of L − 1 tokens (k),
    with m − k > 2 √(m + k). If you pass a ``stride``, long texts are split into chunks of L tokens
    instead of being truncated.

    **One logit.** With ``id2label={0: "toxic"}``, every result has the label ``"toxic"`` and its
    probability, as in transformers. The set contains ``"toxic"``, ``"not toxic"`` or both. If the
    wrapper had two ``class_names``, the label is the likelier of the two.

    **Named entities.** Entities are formed as in transformers, from the calibrated probabilities.
    You also get the doubtful words: those whose likeliest tag is "O" (no entity), but whose set
    also has another tag. They keep the tag "O", so you can tell them from entities. An entity's set
    is the union of its tokens' sets, and the guarantee is about tokens, not whole entities. A word
    of several tokens gets only its first token's set if you pass ``aggregation_strategy="first"``.
    The same happens if the calibration set labelled only the first token of each word.

    Args:
        task: "text-classification", "image-classification" or "token-classification".
        folder: The folder where you saved the model or its PEFT adapter, its tokenizer or image
            processor, and the calibration.
        alpha: A different miss rate from the one used in ``fit``. You can also pass it when calling
            the pipeline.
        rule: If the saved rule uses code of your own, such as a loss, build it again and pass it.
        calibrator: If the saved calibrator is a class of your own, build it again and pass it.
        **kwargs: Passed on to ``transformers.pipeline``, such as ``device``, ``dtype`` or
            ``top_k``. ``max_length`` sets the length at which texts are truncated, and None turns
            truncation off.
    """
    if task not in _PIPELINES:
        raise ValueError(
            f"task is {task!r}; expected one of {list(_PIPELINES)}. For another, "
            "use load_calibration, and give the model's logits to the wrapper's postprocess."
        )
    record = read_record(folder)
    refuse_output_fn(saved_settings(record)["settings"]["uses_output_fn"])
    kind = ConformalModel if has_rule(record) else CalibratedModel
    wrap = functools.partial(kind.load_calibration, folder, rule=rule, calibrator=calibrator)

    options = {**_own_preprocessors(Path(folder)), **kwargs, "alpha": alpha}
    asked_dtype = _pop_dtype(options)
    # The saved state's "facts" hold how the model was called during the fit.
    fit = cast("CallRecord", read_header(record["state"])["facts"])
    try:
        loaded = _load(task, Path(folder), fit, options | {"dtype": _calibrated_dtype(fit)})
        wrapped = wrap(loaded.model)
    except StaleCalibrationError:
        # The weights are not those that were calibrated. The wrapper may have been cast after the
        # fit, and a PEFT adapter with it, so try again in the dtype that was asked for or saved.
        as_asked = options | {"dtype": asked_dtype or "auto"}
        loaded = _load(task, Path(folder), fit, as_asked, widens_adapter=False)
        wrapped = wrap(loaded.model)
    if asked_dtype is not None and asked_dtype != loaded.model.dtype:
        wrapped.to(asked_dtype)
    _refuse_unservable(task, wrapped)
    loaded.use_calibration(wrapped)
    if "max_length" not in options:
        loaded.cut_as_calibrated()
    return loaded


def refuse_output_fn(was_used: bool) -> None:
    """Raise if ``was_used`` says that the calibration is not of the model's own logits."""
    if was_used:
        raise ValueError(
            "The calibration is for what an output_fn gives, but transformers hands on the model's "
            "own logits. Calibrate those: without output_fn, and for tokens with class_axis=-1."
        )


def _own_preprocessors(folder: Path) -> dict[str, Any]:
    """Give the options that make transformers load the folder's tokenizer or image processor.

    Without them, for a PEFT adapter, it would load those of the base model.
    """
    return {
        option: os.fspath(folder)
        for option, names in _PREPROCESSOR_FILES.items()
        if any((folder / name).exists() for name in names)
    }


def _pop_dtype(options: dict[str, Any]) -> torch.dtype | None:
    """Take the dtype that was asked for out of the options, wherever transformers accepts one."""
    options["model_kwargs"] = dict(options.get("model_kwargs") or {})
    asked = []
    for place in (options, options["model_kwargs"]):
        asked += [place.pop("dtype", None), place.pop("torch_dtype", None)]
    dtype: Any = next((dtype for dtype in asked if dtype not in (None, "auto")), None)
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype)
    return cast("torch.dtype | None", dtype)


def _calibrated_dtype(fit: CallRecord) -> str:
    """Name the dtype that the weights had during the fit, or "auto" if it is unknown or mixed."""
    half_dtypes = fit.get("precision")  # such as ["bfloat16 weights"]; empty if none had 16 bits
    if half_dtypes is None or len(half_dtypes) > 1:
        return "auto"
    if not half_dtypes:
        return "float32"
    return half_dtypes[0].removesuffix(" weights")


def _load(
    task: str,
    folder: Path,
    fit: CallRecord,
    options: dict[str, Any],
    *,
    widens_adapter: bool = True,
) -> Any:
    """Load transformers' pipeline from a folder that holds a whole model or a PEFT adapter.

    With ``widens_adapter``, the adapter is kept in float32, as PEFT keeps it during training.
    """
    load: Any = functools.partial(transformers.pipeline, task, pipeline_class=_PIPELINES[task])
    model_options = dict(options["model_kwargs"])  # a copy, since transformers edits this dict
    if not (folder / "adapter_config.json").exists():
        return load(os.fspath(folder), **options | {"model_kwargs": model_options})
    import peft

    base = peft.PeftConfig.from_pretrained(os.fspath(folder)).base_model_name_or_path
    loaded = load(base, **options | {"model_kwargs": _head_options(fit) | model_options})
    _add_saved_tokens(loaded.model, peft.load_peft_weights(os.fspath(folder), device="cpu"))
    loaded.model = peft.PeftModel.from_pretrained(
        loaded.model, os.fspath(folder), autocast_adapter_dtype=widens_adapter
    )
    return loaded


def _head_options(fit: CallRecord) -> dict[str, Any]:
    """Give the options that load an adapter's base model with the classes that were calibrated.

    The base model's own config may have other classes, and so a last layer of another size.
    """
    if "config" not in fit:
        return {}
    names = fit["config"]["names"]
    options = {
        "id2label": dict(enumerate(names)),
        "label2id": {name: label for label, name in enumerate(names)},
        "ignore_mismatched_sizes": True,
    }
    if fit["config"]["pad_token_id"] is not None:
        options["pad_token_id"] = fit["config"]["pad_token_id"]
    return options


def _add_saved_tokens(model: Any, saved: dict[str, torch.Tensor]) -> None:
    """Resize the model's token embedding to match the one among the adapter's ``saved`` weights.

    They differ if tokens were added for fine-tuning. Most adapters hold no embedding at all.
    """
    embedding = model.get_input_embeddings()
    if not isinstance(embedding, torch.nn.Embedding):
        return
    path = next(name for name, module in model.named_modules() if module is embedding)
    for key, weight in saved.items():
        is_embedding = f"{path}." in key and key.endswith(".weight") and "lora_" not in key
        if is_embedding and len(weight) != embedding.num_embeddings:
            model.resize_token_embeddings(len(weight), mean_resizing=False)
            return


def _refuse_unservable(task: str, wrapped: WrapperWithFiles) -> None:
    """Raise for a calibration that was made for another kind of output, or that needs groups."""
    class_axis = -1 if _PIPELINES[task] is TokenPipeline else 1
    if wrapped.pipeline.task.regression or wrapped.pipeline.class_axis != class_axis:
        raise ValueError(
            f"The calibration is not for {task}, which needs one of classes made with "
            f"class_axis={class_axis}."
        )
    if getattr(wrapped.pipeline.rule, "groups", None):
        raise ValueError(
            "The calibration has a threshold for each group, and a pipeline knows no input's "
            "group. Use ConformalModel.load_calibration, and call the wrapper with groups=."
        )
