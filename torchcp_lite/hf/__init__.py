"""Hugging Face's ``pipeline`` and ``generate`` with a calibration. It needs the ``hf`` extra."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad
from transformers.pipelines import AggregationStrategy

from .._core.checks import check_instance
from .._core.class_names import to_names
from .._engine.records import has_rule, read_record, saved_settings
from ..calibration import Calibrator
from ..conformal import Rule
from ..wrappers import CalibratedModel, ConformalModel
from ..wrappers.wrapper import Wrapper

__all__ = ["LogitsProcessor", "pipeline"]

_SAMPLE_TASKS = ("text-classification", "sentiment-analysis", "image-classification")
_TOKEN_TASKS = ("token-classification", "ner")
Result = dict[str, Any]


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

    Args:
        task: "text-classification", "image-classification" or "token-classification".
        folder: Where ``save_pretrained`` and ``save_calibration`` have written the model, its
            tokenizer or image processor, and the calibration.
        alpha: Another level than the fitted one. A call of the pipeline takes it too.
        rule: If the saved rule uses code of your own, such as a loss, build it again and pass it.
        calibrator: Likewise.
        kwargs: For ``transformers.pipeline``, such as ``device`` or ``top_k``.
    """
    if task not in (*_SAMPLE_TASKS, *_TOKEN_TASKS):
        raise ValueError(
            f"task is {task!r}; expected one of {[*_SAMPLE_TASKS, *_TOKEN_TASKS]}. For another, "
            "use load_calibration, and give the model's logits to the wrapper's postprocess."
        )
    record = read_record(folder)
    _refuse_other_calls(saved_settings(record)["settings"]["uses_output_fn"])
    kind = ConformalModel if has_rule(record) else CalibratedModel
    loaded = transformers.pipeline(task, model=os.fspath(folder), **kwargs)  # type: ignore[call-overload]
    wrapped = kind.load_calibration(folder, loaded.model, rule=rule, calibrator=calibrator)
    of_tokens, own_task = task in _TOKEN_TASKS, wrapped.pipeline.task
    if own_task.regression or of_tokens != (own_task.class_axis == -1):
        raise ValueError(
            f"The calibration in {os.fspath(folder)} is not for {task}, which needs one of classes "
            f"made with class_axis={-1 if of_tokens else 1}."
        )
    if getattr(wrapped.pipeline.rule, "groups", None):
        raise ValueError(
            "The calibration has a threshold for each group, and a pipeline knows no input's "
            "group. Use ConformalModel.load_calibration, and call the wrapper with groups=."
        )
    if wrapped.class_names:
        loaded.model.config.id2label = dict(enumerate(wrapped.class_names))
    calibrated = _token_results if of_tokens else _sample_results
    loaded.postprocess = functools.partial(calibrated, loaded, loaded.postprocess, wrapped)
    loaded._sanitize_parameters = functools.partial(_with_alpha, loaded._sanitize_parameters, alpha)
    return loaded


def _with_alpha(usual: Callable[..., Any], default: float | None, **options: Any) -> Any:
    """Sort a call's options. transformers would hand ``alpha`` to the tokenizer, which drops it."""
    alpha = options.pop("alpha", default)
    *earlier, last = usual(**options)
    return *earlier, {**last, "alpha": alpha}


def _refuse_other_calls(differs: bool) -> None:
    if differs:
        raise ValueError(
            "The calibration is for what an output_fn gives, but transformers hands on the model's "
            "own logits. Calibrate those: without output_fn, and for tokens with class_axis=-1."
        )


def _calibrated(
    loaded: Any, wrapped: Wrapper, logits: Tensor, alpha: float | None
) -> tuple[Tensor, list[Result]]:
    """Give one input's calibrated logits, and what the rule adds for it or for each token."""
    result = wrapped._postprocess(logits, {"alpha": alpha})
    result = result if isinstance(result, dict) else {"logits": result}
    logits, config = result.pop("logits"), loaded.model.config
    if logits.shape[-1] == 1 and not wrapped.pipeline.task.multilabel:
        logits = pad(logits, (1, 0))  # one logit stands for two classes
    if len(config.id2label) != logits.shape[-1]:
        config.id2label = {k: f"LABEL_{k}" for k in range(logits.shape[-1])}
    rows, names = logits.flatten(0, -2), [config.id2label[k] for k in range(logits.shape[-1])]
    added = {key: result[key].tolist() for key in ("accepted", "flagged") if key in result}
    if "sets" in result:
        added["set"] = to_names(result["sets"].flatten(0, -2), names, rows)
    return logits, [{key: own[row] for key, own in added.items()} for row in range(len(rows))]


def _sample_results(
    loaded: Any, usual: Callable[..., Any], wrapped: Wrapper, output: Any, **options: Any
) -> Result | list[Result]:
    logits, (added,) = _calibrated(loaded, wrapped, output["logits"], options.pop("alpha", None))
    function = "sigmoid" if wrapped.pipeline.task.is_sigmoid(logits) else "softmax"
    found = usual({"logits": logits}, **{"function_to_apply": function, **options})
    return found | added if isinstance(found, dict) else [one | added for one in found]


def _token_results(
    loaded: Any,
    usual: Callable[..., Any],
    wrapped: Wrapper,
    chunks: list[Any],
    aggregation_strategy: AggregationStrategy = AggregationStrategy.NONE,
    ignore_labels: list[str] | None = None,
    alpha: float | None = None,
) -> list[Result]:
    """``chunks`` are the model's outputs for one text, which a ``stride`` may have divided."""
    ignored = ["O"] if ignore_labels is None else ignore_labels
    grouped = aggregation_strategy != AggregationStrategy.NONE
    text = {key: chunks[0].get(key) for key in ("sentence", "word_to_chars_map")}
    tokens: list[Result] = []

    def tag(name: str) -> str:
        return str(loaded.get_tag(name)[1]) if grouped else name

    for chunk in chunks:
        if chunk["offset_mapping"] is None:
            raise ValueError("The tokenizer gives no offsets. Save a fast tokenizer in the folder.")
        chunk["logits"], added = _calibrated(loaded, wrapped, chunk["logits"], alpha)
        own = {**chunk, **text, "offset_mapping": chunk["offset_mapping"].clone()}  # it is edited
        tokens += [t | added[t["index"]] for t in usual([own], AggregationStrategy.NONE, [])]

    entities = usual(chunks, aggregation_strategy, ignored)
    for token in tokens:
        # Leaving it out would say that its set holds nothing else.
        doubtful = not {*map(tag, token.get("set", ()))} <= {*ignored}
        if doubtful and not any(_lies_in(token, entity) for entity in entities):
            own = {key: token[key] for key in ("score", "word", "start", "end")}
            entities.append({"entity_group": tag(token["entity"]), **own} if grouped else token)
    for entity in entities:
        entity["label"] = entity["entity_group" if grouped else "entity"]
        if sets := [token["set"] for token in tokens if "set" in token and _lies_in(token, entity)]:
            entity["set"] = list(dict.fromkeys(tag(name) for own in sets for name in own))
    return sorted(entities, key=lambda entity: entity["start"])


def _lies_in(token: Result, entity: Result) -> bool:
    return bool(entity["start"] <= token["start"] and token["end"] <= entity["end"])


class LogitsProcessor(transformers.LogitsProcessor):
    """Lets ``generate`` choose only among the tokens in the prediction set, and the likeliest.

    The guarantee is about the true next token after **true** earlier ones, in text like that of the
    calibration. Once the model continues its own text, nothing is guaranteed: not that the text is
    correct, nor that a whole true continuation could be reached. It is then a way to cut off
    unlikely tokens, as ``top_p`` is, with a cut that was measured on real text.

    Args:
        wrapped: A fitted ``ConformalModel`` around the language model, with ``class_axis=-1``.
    """

    def __init__(self, wrapped: ConformalModel) -> None:
        check_instance(wrapped, "wrapped", ConformalModel, "a fitted ConformalModel")
        if wrapped.pipeline.task.regression or wrapped.rule.answer_key is not None:
            raise ValueError(
                f"LogitsProcessor needs a rule that gives sets of tokens, got {wrapped.rule!r}. "
                "Use RiskControl(LAC(), miscoverage_rate)."
            )
        _refuse_other_calls(wrapped.pipeline.uses_output_fn or not wrapped.pipeline.from_logits)
        wrapped._require_fit_parts()
        self.wrapped = wrapped

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        """Give ``scores`` with minus infinity for each token outside the set.

        Args:
            input_ids: The tokens so far.
            scores: The logits of the next token.
        """
        logits = scores[:, None] if self.wrapped.pipeline.class_axis == -1 else scores
        inside = self.wrapped.postprocess(logits)["sets"].reshape(scores.shape)
        inside = inside.scatter(1, scores.argmax(dim=1, keepdim=True), True)
        return scores.masked_fill(~inside, -torch.inf)
