"""transformers' pipeline for named entities, with a prediction set for each.

transformers joins tokens, the *pieces* of a word, into words, and words into *groups*, which are
the entities. Each of these is a dict. To trace an entity back to its tokens' sets, this file notes
a word's pieces under ``"tokens"`` and a group's words under ``"words"``. The tag "O" is no entity.
"""

import bisect
import math
from typing import TYPE_CHECKING, Any

import transformers
from torch.nn.functional import pad
from transformers.pipelines import AggregationStrategy

from .._running.calls import call_record
from .._running.texts import TextRecord
from .pipelines import CalibratedPipeline, Result, pop_option, with_negative_class

#: The strategies that do not join the pieces of a word, so that each token counts as a word.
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
        """Ask for stronger evidence than for whole texts, since cutting a text loses entities."""
        # Uncut texts would have the greatest length about as often as the length just below it.
        excess = texts["n_longest"] - texts["n_one_shorter"]
        standard_error = math.sqrt(texts["n_longest"] + texts["n_one_shorter"])
        return super()._were_cut(texts) and excess > 2 * standard_error

    def _sanitize_parameters(self, **options: Any) -> Any:
        """Hand a call's ``max_length`` to :meth:`preprocess`."""
        ours = pop_option(options, "max_length")
        for_preprocess, for_forward, for_postprocess = super()._sanitize_parameters(**options)
        return for_preprocess | ours, for_forward, for_postprocess

    def preprocess(self, sentence: Any, **options: Any) -> Any:
        """Tokenise a text. It is cut, or divided by a ``stride``, at the calibration's length."""
        length = options.pop("max_length", self.cut_length)
        tokenizer_options = dict(options.pop("tokenizer_params", {}))
        if length is not None:
            stride = tokenizer_options.get("stride", 0)
            n_text_tokens = length - self.tokenizer.num_special_tokens_to_add()
            if stride >= n_text_tokens:
                raise ValueError(
                    f"stride is {stride}, but texts are cut at {length} tokens, of which "
                    f"{n_text_tokens} are text. Pass a smaller stride, or another max_length."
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
        if ignore_labels is None:
            ignore_labels = ["O"]
        with_names = self._with_class_names()
        entities: list[Result] = []
        doubtful: list[Result] = []  # words with an ignored tag, whose sets hold another
        for chunk in chunks:
            tokens = self._tokens(chunk, chunks[0], aggregation_strategy)
            chunk_entities, chunk_doubtful = with_names._entities(
                tokens, aggregation_strategy, set(ignore_labels)
            )
            entities += chunk_entities
            doubtful += chunk_doubtful
        if len(chunks) > 1:
            entities = self.aggregate_overlapping_entities(entities)
            doubtful = _outside_entities(self.aggregate_overlapping_entities(doubtful), entities)
        return sorted(entities + doubtful, key=lambda entity: entity["start"])

    def _tokens(self, chunk: Any, first_chunk: Any, strategy: AggregationStrategy) -> list[Result]:
        """Give transformers' description of each token, with its ``set`` where there is a rule."""
        if chunk["offset_mapping"] is None:
            raise ValueError("The tokenizer gives no offsets. Save a fast tokenizer in the folder.")
        offsets = chunk["offset_mapping"][0]
        if not isinstance(offsets, list):
            offsets = offsets.tolist()
        logits = chunk["logits"][0].float()
        if logits.shape[-1] == 1:  # one logit stands for two classes
            logits = pad(logits, (1, 0))
        tokens: list[Result] = self.gather_pre_entities(
            first_chunk["sentence"],
            chunk["input_ids"][0].tolist(),
            logits.softmax(dim=-1).numpy(),
            offsets,
            chunk["special_tokens_mask"][0].tolist(),
            strategy,
            word_ids=chunk.get("word_ids"),
            word_to_chars_map=first_chunk.get("word_to_chars_map"),
        )
        if "sets" in chunk:
            self._add_sets(tokens, chunk, logits.tolist(), strategy)
        return tokens

    def _add_sets(
        self, tokens: list[Result], chunk: Any, logits: list[Any], strategy: AggregationStrategy
    ) -> None:
        """Give each token its ``set``.

        Where a word's first piece decides, the later pieces get the first one's set, and their
        ``has_own_set`` is False.
        """
        texts = call_record(self.wrapped.pipeline).get("texts")
        # Nothing is known about a later piece of a word if such pieces had no labels at the fit.
        were_unlabelled = texts is not None and texts["has_unlabelled_pieces"]
        first_piece_decides = were_unlabelled or strategy == AggregationStrategy.FIRST
        sets = chunk["sets"][0].tolist()
        word_ids = chunk.get("word_ids")
        names = None  # the class names in the latest set, which a later piece may take over
        for token in tokens:
            position = token["index"]
            is_later_piece = token["is_subword"]
            if word_ids and position > 0:  # the caller has said what the words are
                is_later_piece = word_ids[position] == word_ids[position - 1]
            token["has_own_set"] = names is None or not (first_piece_decides and is_later_piece)
            if token["has_own_set"]:
                names = self._names_in_set(sets[position], logits[position])
            token["set"] = names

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

        entities = []
        doubtful = []
        for group in groups:
            if _tag_of(group, is_grouped) not in ignored:
                entities.append(self._result(group, group["words"], is_grouped))
                continue
            # transformers would drop this group. A word whose set holds another tag is kept, since
            # leaving the word out would say that its set holds only ignored tags.
            for word in group["words"]:
                has_own_set = word["tokens"][0].get("has_own_set", False)
                if has_own_set and not ignored.issuperset(self._tags([word], is_grouped)):
                    doubtful.append(self._result(_as_own_group(word, group), [word], is_grouped))
        return entities, doubtful

    def aggregate_word(self, entities: list[Result], aggregation_strategy: Any) -> Result:
        """Join the pieces of a word as transformers does, and remember them."""
        return {**super().aggregate_word(entities, aggregation_strategy), "tokens": entities}

    def group_sub_entities(self, entities: list[Result]) -> Result:
        """Join the words of an entity as transformers does, and remember them."""
        return {**super().group_sub_entities(entities), "words": entities}

    def _tags(self, words: list[Result], is_grouped: bool) -> list[str]:
        """Give the union of some words' sets. With ``is_grouped``, "B-PER" becomes "PER"."""
        names = [name for word in words for token in word["tokens"] for name in token["set"]]
        if is_grouped:
            names = [self.get_tag(name)[1] for name in dict.fromkeys(names)]
        return list(dict.fromkeys(names))

    def _result(self, entity: Result, words: list[Result], is_grouped: bool) -> Result:
        """Give an entity as the user gets it: with its label and set, and no tokens or words."""
        result = {key: value for key, value in entity.items() if key not in ("tokens", "words")}
        result["label"] = _tag_of(entity, is_grouped)
        if "set" in words[0]["tokens"][0]:
            result["set"] = self._tags(words, is_grouped)
        return result


def _tag_of(entity: Result, is_grouped: bool) -> str:
    tag: str = entity["entity_group" if is_grouped else "entity"]
    return tag


def _as_own_group(word: Result, group: Result) -> Result:
    """Describe one word of a group as a group of its own, with the group's tag."""
    return group | {key: word[key] for key in ("score", "word", "start", "end")}


def _outside_entities(words: list[Result], entities: list[Result]) -> list[Result]:
    """Keep the words that start in none of the entities, which are sorted and do not overlap."""
    starts = [entity["start"] for entity in entities]
    kept = []
    for word in words:
        n_started = bisect.bisect_right(starts, word["start"])  # entities that start by this word
        if n_started == 0 or entities[n_started - 1]["end"] <= word["start"]:
            kept.append(word)
    return kept
