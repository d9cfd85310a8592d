"""A tiny tokenizer, texts for it, and BERT classifiers that are saved as users save them."""

import tempfile
from pathlib import Path

import torch
import transformers

from tests.support.token_models import sharpened

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijkl", "##a", "##b"]


def bert_tokenizer(longest=32, words=VOCABULARY):
    """transformers 4 takes a file of words, and 5 a dict; both read a folder."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.txt").write_text("\n".join(words))
        return transformers.BertTokenizerFast.from_pretrained(folder, model_max_length=longest)


TOKENIZER = bert_tokenizer()
NAMES, TAGS = ["spam", "news", "sport"], ["O", "B-PER", "I-PER", "B-LOC"]
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def texts(n, longest=9):
    lengths = torch.randint(2, longest, (n,)).tolist()
    return [" ".join(VOCABULARY[k] for k in torch.randint(5, 17, (own,))) for own in lengths]


def encoded(text):
    return TOKENIZER(text, padding=True, return_tensors="pt")


def bert(kind, names, **options):
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY), id2label=dict(enumerate(names)), **SIZES, **options
    )
    return sharpened(getattr(transformers, f"BertFor{kind}Classification")(config))


def drawn_labels(model, inputs):
    return torch.distributions.Categorical(logits=2 * model(**inputs).logits).sample()


def saved(wrapped, inputs, labels, folder, processor=TOKENIZER):
    wrapped.fit([{**inputs, "labels": labels}]).save_calibration(folder)
    wrapped.model.save_pretrained(folder), processor.save_pretrained(folder)
    return wrapped
