"""transformers' pipeline for named entities, with a prediction set for each."""

import bisect
import math
from typing import TYPE_CHECKING, Any

import transformers
from torch.nn.functional import pad
from transformers.pipelines import AggregationStrategy

from .._running.calls import call_record
from .._running.texts import TextRecord
from .pipelines import CalibratedPipeline, Result, with_negative_class

_BY_TOKEN = (AggregationStrategy.NONE, AggregationStrategy.SIMPLE)

if TYPE_CHECKING:
    _TokenPipeline = Any
else:
    _TokenPipeline = transformers.TokenClassificationPipeline


class TokenPipeline(CalibratedPipeline, _TokenPipeline):  # type: ignore[misc]
    """Gives transformers' entities, and the other words whose sets hold more than "O"."""

    def _class_names(self) -> list[str]:
        return with_negative_class(super()._class_names())

    def _were_cut(self, texts: TextRecord) -> bool:
        """Ask for more texts at the greatest length than chance gives: cutting loses entities."""
        longest, shorter = texts["n_longest"], texts["n_one_shorter"]
        return super()._were_cut(texts) and longest - shorter > 2 * math.sqrt(longest + shorter)

    def _sanitize_parameters(self, **options: Any) -> Any:
        own = {"max_length": options.pop("max_length")} if "max_length" in options else {}
        before, forward, after = super()._sanitize_parameters(**options)
        return before | own, forward, after

    def preprocess(self, sentence: Any, **options: Any) -> Any:
        """Tokenise a text. It is cut, or divided by a ``stride``, at the calibration's length."""
        length = options.pop("max_length", self.cut_length)
        tokenizer_options = dict(options.pop("tokenizer_params", {}))
        if length is not None:
            stride = tokenizer_options.get("stride", 0)
            words = length - self.tokenizer.num_special_tokens_to_add()
            if stride >= words:
                raise ValueError(
                    f"stride is {stride}, but texts are cut at {length} tokens, of which {words} "
                    "are text. Pass a smaller stride, or another max_length."
                )
            tokenizer_options["max_length"] = length
        return super().preprocess(sentence, tokenizer_params=tokenizer_options, **options)

    def _forward(self, model_inputs: Any, alpha: float | None = None) -> Any:
        output = super()._forward(model_inputs)
        return output | self._calibrated(output["logits"], alpha)

    def postprocess(
        self,
        chunks: list[Any],
        aggregation_strategy: AggregationStrategy = AggregationStrategy.NONE,
        ignore_labels: list[str] | None = None,
    ) -> list[Result]:
        """List the entities of one text, which a ``stride`` may have divided into ``chunks``."""
        ignored = {"O"} if ignore_labels is None else set(ignore_labels)
        named = self._with_class_names()
        entities: list[Result] = []
        doubtful: list[Result] = []
        for chunk in chunks:
            tokens = self._tokens(chunk, chunks[0], aggregation_strategy)
            found, left_out = named._entities(tokens, aggregation_strategy, ignored)
            entities += found
            doubtful += left_out
        if len(chunks) > 1:
            entities = self.aggregate_overlapping_entities(entities)
            doubtful = _outside(self.aggregate_overlapping_entities(doubtful), entities)
        return sorted(entities + doubtful, key=lambda entity: entity["start"])

    def _tokens(self, chunk: Any, first_chunk: Any, strategy: AggregationStrategy) -> list[Result]:
        """Give transformers' description of each token, with its ``set`` where there is a rule."""
        if chunk["offset_mapping"] is None:
            raise ValueError("The tokenizer gives no offsets. Save a fast tokenizer in the folder.")
        logits, offsets = chunk["logits"][0].float(), chunk["offset_mapping"][0]
        if logits.shape[-1] == 1:  # one logit stands for two classes
            logits = pad(logits, (1, 0))
        tokens: list[Result] = self.gather_pre_entities(
            first_chunk["sentence"],
            chunk["input_ids"][0].tolist(),
            logits.softmax(dim=-1).numpy(),
            offsets if isinstance(offsets, list) else offsets.tolist(),
            chunk["special_tokens_mask"][0].tolist(),
            strategy,
            word_ids=chunk.get("word_ids"),
            word_to_chars_map=first_chunk.get("word_to_chars_map"),
        )
        if "sets" not in chunk:
            return tokens
        texts = call_record(self.wrapped.pipeline).get("texts")
        were_unlabelled = texts is not None and texts["has_unlabelled_pieces"]
        by_first_piece = were_unlabelled or strategy == AggregationStrategy.FIRST
        sets, values = chunk["sets"][0].tolist(), logits.tolist()
        names, word_ids = None, chunk.get("word_ids")
        for token in tokens:
            is_later_piece, place = token["is_subword"], token["index"]
            if word_ids and place > 0:  # the caller has said what the words are
                is_later_piece = word_ids[place] == word_ids[place - 1]
            # Nothing is known about a piece that had no label, so it has the set of its word.
            token["has_own_set"] = names is None or not (by_first_piece and is_later_piece)
            if token["has_own_set"]:
                names = self._set_names(sets[place], values[place])
            token["set"] = names
        return tokens

    def _entities(
        self, tokens: list[Result], strategy: AggregationStrategy, ignored: set[str]
    ) -> tuple[list[Result], list[Result]]:
        """Give transformers' entities, and the ignored words whose sets hold another tag."""
        if strategy in _BY_TOKEN:
            words = self.aggregate(tokens, AggregationStrategy.NONE)
            for word, token in zip(words, tokens, strict=True):
                word["tokens"] = [token]
        else:
            words = self.aggregate_words(tokens, strategy)
        is_grouped = strategy != AggregationStrategy.NONE
        if is_grouped:
            groups = self.group_entities(words)
        else:
            groups = [word | {"words": [word]} for word in words]

        entities, doubtful = [], []
        for group in groups:
            if group["entity_group" if is_grouped else "entity"] not in ignored:
                entities.append(self._result(group, group["words"], is_grouped))
                continue
            for word in group["words"]:  # leaving it out would say that its set holds nothing else
                is_judged = word["tokens"][0].get("has_own_set", False)
                if is_judged and not ignored.issuperset(self._tags([word], is_grouped)):
                    doubtful.append(self._result(_alone(word, group), [word], is_grouped))
        return entities, doubtful

    def aggregate_word(self, entities: list[Result], aggregation_strategy: Any) -> Result:
        """Join the pieces of a word as transformers does, and remember them."""
        return {**super().aggregate_word(entities, aggregation_strategy), "tokens": entities}

    def group_sub_entities(self, entities: list[Result]) -> Result:
        """Join the words of an entity as transformers does, and remember them."""
        return {**super().group_sub_entities(entities), "words": entities}

    def _tags(self, words: list[Result], is_grouped: bool) -> list[str]:
        """Give the union of some words' sets. An entity's tags have no "B-" or "I-"."""
        names = [name for word in words for token in word["tokens"] for name in token["set"]]
        if is_grouped:
            names = [self.get_tag(name)[1] for name in dict.fromkeys(names)]
        return list(dict.fromkeys(names))

    def _result(self, entity: Result, words: list[Result], is_grouped: bool) -> Result:
        result = {key: value for key, value in entity.items() if key not in ("tokens", "words")}
        result["label"] = entity["entity_group" if is_grouped else "entity"]
        if "set" in words[0]["tokens"][0]:
            result["set"] = self._tags(words, is_grouped)
        return result


def _alone(word: Result, group: Result) -> Result:
    """Describe one word of a group in the group's form."""
    return group | {key: word[key] for key in ("score", "word", "start", "end")}


def _outside(words: list[Result], entities: list[Result]) -> list[Result]:
    """Keep the words that start in none of the entities, which are sorted and do not overlap."""
    starts = [entity["start"] for entity in entities]
    kept = []
    for word in words:
        before = bisect.bisect_right(starts, word["start"])
        if before == 0 or entities[before - 1]["end"] <= word["start"]:
            kept.append(word)
    return kept
