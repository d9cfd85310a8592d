"""Coverage where the fit and the serving differ in precision, on distilgpt2's own logits.

It downloads the model, and needs transformers.

python -m benchmarks.precision
"""

from collections.abc import Iterator

import torch
import transformers
from torch import Tensor

import torchcp_lite as cp

from .common import print_table
from .tokens import LENGTH, MODEL, paragraphs

SAMPLES, CLASSES, SPLITS = 12_000, 1000, 20


@torch.no_grad()
def next_token_logits() -> tuple[Tensor, Tensor, Tensor]:
    """Give logits in float32 and under bfloat16 autocast, and labels, for the commonest tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    texts = [tokenizer(p, truncation=True, max_length=LENGTH)["input_ids"] for p in paragraphs()]
    common = torch.tensor([token for text in texts for token in text]).bincount().topk(CLASSES)[1]
    exact, rounded, labels = [], [], []
    for text in map(torch.tensor, texts):
        positions, own_labels = (text[1:, None] == common).nonzero(as_tuple=True)
        exact.append(model(text[None]).logits[0, positions][:, common])
        with torch.autocast("cpu", torch.bfloat16):
            rounded.append(model(text[None]).logits[0, positions][:, common])
        labels.append(own_labels)
        if sum(map(len, labels)) >= SAMPLES:
            break
    return torch.cat(exact), torch.cat(rounded), torch.cat(labels)


def rows() -> Iterator[list[str]]:
    exact, rounded, labels = next_token_logits()
    print(f"{len(labels):,} tokens; the median top logit is {exact.amax(dim=1).median():.0f}")
    pairs = [(exact, exact), (rounded, rounded), (rounded, exact), (exact, rounded)]
    for score in (cp.LAC, cp.APS, cp.RAPS, cp.SAPS):
        cells = []
        for fitted_on, served in pairs:
            covered = []
            for seed in range(SPLITS):
                old, new = torch.randperm(len(labels), generator=torch.manual_seed(seed)).chunk(2)
                rule = cp.SplitConformal(score()).fit(fitted_on[old], labels[old])
                covered.append(float(cp.metrics.coverage(rule(served[new]), labels[new])))
            cells.append(f"{sum(covered) / SPLITS:.3f}")
        yield [score.__name__, *cells]


if __name__ == "__main__":
    columns = ["float32", "bfloat16", "bfloat16, then float32", "float32, then bfloat16"]
    print_table(["score", *columns], rows())
