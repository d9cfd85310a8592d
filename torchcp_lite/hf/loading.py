"""Loading a folder's model, tokenizer and calibration as they were during the fit."""

import functools
import json
import os
import re
from pathlib import Path
from typing import Any

import torch
import transformers

from .._core.class_names import check_names
from .._core.errors import StaleCalibrationError
from .._core.state_format import read_header
from .._engine.records import has_rule, read_record, saved_settings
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
_HEAD_SETTINGS = ("label2id", "pad_token_id", "problem_type")


def pipeline(
    task: str,
    folder: str | os.PathLike[str],
    *,
    alpha: float | None = None,
    rule: Rule | None = None,
    calibrator: Calibrator | None = None,
    **kwargs: Any,
) -> Any:
    """Load a transformers pipeline whose scores are calibrated, and whose results have a ``"set"``.

    Each result has the usual entries, and the names in its prediction set, likeliest first. A token
    that the pipeline would leave out as "O" is listed if its set holds another tag. The set of
    several tokens that form one entity is the union of theirs; the guarantee is about tokens, and
    not about whole entities. A calibration with groups or an ``output_fn`` is refused.

    If the calibration texts were cut at some length, new ones are cut there too. The pipeline's
    ``save_pretrained`` writes the calibration as well.

    Args:
        task: "text-classification", "image-classification" or "token-classification".
        folder: Where ``save_pretrained`` and ``save_calibration`` have written the model or its
            PEFT adapter, its tokenizer or image processor, and the calibration.
        alpha: Another level than the fitted one. A call of the pipeline takes it too.
        rule: If the saved rule uses code of your own, such as a loss, build it again and pass it.
        calibrator: Likewise.
        kwargs: For ``transformers.pipeline``, such as ``device``, ``dtype`` or ``top_k``.
            ``max_length`` cuts texts at another number of tokens, and None leaves them whole.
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
    fit = read_header(record["state"])["facts"]
    try:
        loaded = _load_as_calibrated(task, Path(folder), fit, options)
        wrapped = wrap(loaded.model)
    except StaleCalibrationError as stale:
        try:  # the wrapper was cast after the fit, or transformers added the adapter itself
            loaded = _load(task, os.fspath(folder), {**options, "dtype": asked_dtype or "auto"})
            wrapped = wrap(loaded.model)
        except RuntimeError:
            raise stale from None
    if asked_dtype is not None and asked_dtype != loaded.model.dtype:
        wrapped.to(asked_dtype)
    _refuse_unservable(task, wrapped)
    loaded.use_calibration(wrapped)
    if "max_length" not in options:
        loaded.cut_as_calibrated()
    return loaded


def refuse_output_fn(was_used: bool) -> None:
    """Refuse a calibration of other outputs than transformers hands on."""
    if was_used:
        raise ValueError(
            "The calibration is for what an output_fn gives, but transformers hands on the model's "
            "own logits. Calibrate those: without output_fn, and for tokens with class_axis=-1."
        )


def _own_preprocessors(folder: Path) -> dict[str, Any]:
    """Name the folder's tokenizer. For an adapter, transformers would take the base model's."""
    return {
        option: os.fspath(folder)
        for option, names in _PREPROCESSOR_FILES.items()
        if any((folder / name).exists() for name in names)
    }


def _pop_dtype(options: dict[str, Any]) -> torch.dtype | None:
    """Take the dtype that was asked for out of the options, wherever transformers accepts one."""
    model_options = options["model_kwargs"] = dict(options.get("model_kwargs") or {})
    given = [
        place.pop(name, None)
        for place in (options, model_options)
        for name in ("dtype", "torch_dtype")
    ]
    for dtype in given:
        if dtype not in (None, "auto"):
            found: torch.dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
            return found
    return None


def _calibrated_dtype(fit: dict[str, Any]) -> str:
    """Name the dtype that the weights had during the fit."""
    half_dtypes = fit.get("precision")
    if half_dtypes is None or len(half_dtypes) > 1:
        return "auto"
    return half_dtypes[0].removesuffix(" weights") if half_dtypes else "float32"


def _load(task: str, model: str, options: dict[str, Any]) -> Any:
    own = {**options, "model_kwargs": dict(options["model_kwargs"])}  # transformers edits them
    return transformers.pipeline(task, model=model, pipeline_class=_PIPELINES[task], **own)  # type: ignore[call-overload]


def _load_as_calibrated(
    task: str, folder: Path, fit: dict[str, Any], options: dict[str, Any]
) -> Any:
    """Load the pipeline in the fit's dtype, and an adapter as PEFT does: in float32."""
    options = {**options, "dtype": _calibrated_dtype(fit)}
    if not (folder / "adapter_config.json").exists():
        return _load(task, os.fspath(folder), options)
    import peft

    base = str(peft.PeftConfig.from_pretrained(os.fspath(folder)).base_model_name_or_path)
    saved = peft.load_peft_weights(os.fspath(folder), device="cpu")
    # The adapter brings its own last layer, which may have other classes than the base model's.
    head = {"ignore_mismatched_sizes": True, **_head_options(folder, saved, fit.get("class_names"))}
    loaded = _load(task, base, {**options, "model_kwargs": head | options["model_kwargs"]})
    _add_saved_tokens(loaded.model, saved)
    loaded.model = peft.PeftModel.from_pretrained(loaded.model, os.fspath(folder))
    return loaded


def _head_options(
    folder: Path, saved: dict[str, torch.Tensor], names: list[str] | None
) -> dict[str, Any]:
    """Say which classes an adapter has: by a config beside it, or else by the calibration."""
    if (folder / "config.json").exists():
        config = json.loads((folder / "config.json").read_bytes())
        if "id2label" in config:
            given = {key: config[key] for key in _HEAD_SETTINGS if key in config}
            return given | {"id2label": dict(enumerate(check_names(config["id2label"]) or ()))}
    head = [weight for key, weight in saved.items() if re.search(r"\.(classifier|score)\.", key)]
    if any(len(weight) == 1 for weight in head):
        return {"num_labels": 1}
    if names is None:
        return {}
    return {"id2label": dict(enumerate(names)), "label2id": {n: k for k, n in enumerate(names)}}


def _add_saved_tokens(model: Any, saved: dict[str, torch.Tensor]) -> None:
    """Make the embedding as large as the one that was saved with the adapter, if one was."""
    embedding = model.get_input_embeddings()
    if not isinstance(embedding, torch.nn.Embedding):
        return
    path = next(name for name, module in model.named_modules() if module is embedding)
    for key, weight in saved.items():
        is_table = f"{path}." in key and key.endswith(".weight") and "lora_" not in key
        if is_table and len(weight) != embedding.num_embeddings:
            model.resize_token_embeddings(len(weight), mean_resizing=False)
            return


def _refuse_unservable(task: str, wrapped: WrapperWithFiles) -> None:
    of_tokens, own_task = _PIPELINES[task] is TokenPipeline, wrapped.pipeline.task
    if own_task.regression or of_tokens != (own_task.class_axis == -1):
        raise ValueError(
            f"The calibration is not for {task}, which needs one of classes made with "
            f"class_axis={-1 if of_tokens else 1}."
        )
    if getattr(wrapped.pipeline.rule, "groups", None):
        raise ValueError(
            "The calibration has a threshold for each group, and a pipeline knows no input's "
            "group. Use ConformalModel.load_calibration, and call the wrapper with groups=."
        )
