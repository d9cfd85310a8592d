"""What ``hf.pipeline`` and a drift monitor add to a prediction, around models that cost little.

python -m benchmarks.serving
"""

import string
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import nn

import torchcp_lite as cp

from .common import duration, overconfident_logits, print_table, timed

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def text(words: int) -> str:
    return " ".join(WORDS[k] for k in torch.randint(5, len(WORDS), (words,)))


def save_tiny_model(folder: str, *, of_tokens: bool) -> None:
    Path(folder, "vocab.txt").write_text("\n".join(WORDS))
    tokenizer = transformers.BertTokenizerFast.from_pretrained(folder, model_max_length=512)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(
        vocab_size=len(WORDS), intermediate_size=8, id2label=dict(enumerate(TAGS)), **sizes
    )
    if of_tokens:
        model = transformers.BertForTokenClassification(config).eval()
        rule = cp.RiskControl(cp.LAC(), cp.miscoverage_rate)
    else:
        model = transformers.BertForSequenceClassification(config).eval()
        rule = cp.SplitConformal(cp.LAC())
    inputs = tokenizer([text(5 + k) for k in range(100)], padding=True, return_tensors="pt")
    labels = torch.randint(len(TAGS), model(**inputs).logits.shape[:-1])
    wrapped = cp.ConformalModel(model, rule, class_axis=-1 if of_tokens else 1)
    wrapped.fit([{**inputs, "labels": labels}], progress=False).save_calibration(folder)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def compared(name: str, plain: Callable, ours: Callable, calls: int = 1) -> list[str]:
    rounds = [[timed(work, 1, calls)[0] for work in (plain, ours)] for _ in range(9)]
    theirs, own = (min(column) for column in zip(*rounds, strict=True))
    return [name, duration(theirs), duration(own), f"{own / theirs:.2f}"]


def pipeline_row(name: str, task: str, inputs: object, **options: object) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder, of_tokens=task == "ner")
        plain = transformers.pipeline(task, folder, device="cpu", **options)
        ours = cp.hf.pipeline(task, folder, device="cpu", **options)
    return compared(name, partial(plain, inputs), partial(ours, inputs))


def rows() -> Iterator[list[str]]:
    texts = [text(20) for _ in range(640)]
    yield pipeline_row("640 texts at batch size 64", "text-classification", texts, batch_size=64)
    for words in (4000, 40_000):
        options = {"aggregation_strategy": "simple", "stride": 32}
        yield pipeline_row(f"entities in {words:,} tokens", "ner", text(words), **options)
    logits, labels = overconfident_logits(1000, 10)
    wrapped = cp.ConformalModel(nn.Identity(), cp.SplitConformal(cp.LAC()), drift=cp.DriftMonitor())
    predict = partial(wrapped.fit([(logits, labels)], progress=False), logits[:1])
    update = partial(wrapped.drift.update, predict())
    yield compared("`drift.update` on one sample, beside its prediction", predict, update, 200)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print_table(["job", "plain", "ours", "ours ÷ plain"], rows())
