"""Reranking with a cross-encoder.

A retriever picks passages, and the set keeps the few among them that may be the right one. If the
retriever misses the right passage, that counts as a miss, so the guarantee includes its failures.

pip install ".[examples,hf]"
python -m examples.language.reranking

It draws outputs/reranking.png. It downloads two models, 180 MB.
"""

import argparse

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import torchcp_lite as cp
from examples.common.countries import draw_set_sizes, print_coverage, questions


class Retriever:
    """Finds the passages whose embeddings are nearly as close to a query as the best one's."""

    def __init__(self, name: str, passages: list[str]) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModel.from_pretrained(name)
        self.passages, self.index = passages, self.embed(passages)

    @torch.no_grad()
    def embed(self, texts: list[str]) -> Tensor:
        tokens = self.tokenizer(texts, padding=True, return_tensors="pt")
        states = self.model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
        return nn.functional.normalize(states.sum(dim=1))

    def __call__(self, query: str) -> list[str]:
        closest = (self.index @ self.embed([query])[0]).topk(min(40, len(self.passages)))
        return [
            self.passages[k] for k in closest.indices[closest.values > closest.values[0] - 0.25]
        ]


class Reranker(nn.Module):
    """Gives the cross-encoder's logit for each of a query's passages, and -inf as padding."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(name)

    def forward(self, query: list[str], passages: list[list[str]]) -> Tensor:
        pairs = [(one, text) for one, own in zip(query, passages, strict=True) for text in own]
        logits = self.model(**self.tokenizer(pairs, padding=True, return_tensors="pt")).logits
        scores = logits[:, 0].split([len(own) for own in passages])
        return pad_sequence(scores, batch_first=True, padding_value=-torch.inf)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--retriever", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--questions", type=int, help="how many; by default all")
    parser.add_argument("--splits", type=int, default=500, help="for the mean coverage")
    args = parser.parse_args()
    asked, batches = questions(args.questions), []
    retrieve = Retriever(args.retriever, [question.passage for question in asked])
    for some in (asked[start : start + 8] for start in range(0, len(asked), 8)):
        found = [retrieve(question.text) for question in some]
        pairs = zip(some, found, strict=True)
        labels = torch.tensor(
            [own.index(q.passage) if q.passage in own else -1 for q, own in pairs]
        )
        batches.append({"query": [q.text for q in some], "passages": found, "labels": labels})

    model, rule = Reranker(args.model), cp.SplitConformal(cp.LAC(), alpha=0.1, padded=True)
    wrapped = cp.ConformalModel(model, rule, calibrator=cp.TemperatureScaling()).fit(batches)

    passages = retrieve(query := "What money do people pay with in Krakow?")
    (kept,) = wrapped([query], [passages])["sets"]
    print(query, [passage for passage, keep in zip(passages, kept, strict=True) if keep])
    logits, labels = cp.report.collect_outputs(model, batches)
    print_coverage(logits, labels, rule, args.splits)
    draw_set_sizes(wrapped, logits, "reranking")


if __name__ == "__main__":
    main()
