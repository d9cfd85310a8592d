"""Tiny Hugging Face models built from a config, and padded batches for them."""

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

WORDS, TAGS = 23, 5


def sharpened(model):
    """Fresh weights give nearly uniform logits, on which every alignment looks alike."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 2:
                weight.normal_(std=0.4)
    return model.eval()


def tagger():
    config = transformers.BertConfig(
        vocab_size=WORDS,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        num_labels=TAGS,
    )
    return sharpened(transformers.BertForTokenClassification(config))


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=WORDS, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    return sharpened(transformers.GPT2LMHeadModel(config))


def bart():
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    both = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    config = transformers.BartConfig(vocab_size=WORDS, d_model=8, **both)
    return sharpened(transformers.BartForConditionalGeneration(config))


def t5():
    config = transformers.T5Config(
        vocab_size=WORDS,
        d_model=8,
        d_kv=8,
        d_ff=8,
        num_layers=1,
        num_heads=1,
        decoder_start_token_id=0,
    )
    return sharpened(transformers.T5ForConditionalGeneration(config))


MODELS = {"tagger": tagger, "gpt2": gpt2, "bart": bart, "t5": t5}


def sequences(kind, n, lengths=(4, 12)):
    """Pairs of input ids and labels."""
    rows = []
    for length, other in torch.randint(*lengths, (n, 2)).tolist():
        ids = torch.randint(3, WORDS, (length,))
        labels = {"tagger": torch.randint(TAGS, (length,)), "gpt2": ids}
        rows.append((ids, labels.get(kind, torch.randint(3, WORDS, (other,)))))
    return rows


def collate(rows):
    ids, labels = zip(*rows, strict=True)
    ids = pad_sequence(ids, batch_first=True, padding_value=1)
    labels = pad_sequence(labels, batch_first=True, padding_value=-100)
    return {"input_ids": ids, "attention_mask": (ids != 1).long(), "labels": labels}


def batches(rows, size=8):
    return torch.utils.data.DataLoader(rows, size, collate_fn=collate)


@torch.no_grad()
def by_hand(kind, model, rows):
    """Each sequence alone and unpadded: its ``(L, K)`` logits, and the labels that they are for."""
    for ids, labels in rows:
        logits = model(input_ids=ids[None], labels=labels[None]).logits[0]
        yield (logits[:-1], labels[1:]) if kind == "gpt2" else (logits, labels)
