"""A LoRA text classifier, served by a pipeline.

Hugging Face's Trainer tunes an adapter to tell which library a sentence of documentation is from.
The model is then calibrated, merged with its adapter, saved, and served with sets in a new process.

pip install ".[examples,hf]" peft accelerate
python -m examples.language.lora_pipeline

It draws outputs/lora/set_sizes.png. It downloads the model, 90 MB. For your own texts and labels,
replace ``labelled_sentences``.
"""

import argparse
import importlib
import inspect
import json
import random
import subprocess
import sys
from pathlib import Path

import transformers

import torchcp_lite as cp

LIBRARIES = {
    "linear algebra": ["scipy.linalg", "scipy.sparse.linalg", "numpy.linalg"],
    "statistics": ["scipy.stats"],
    "signals": ["scipy.signal", "scipy.fft"],
    "plotting": ["matplotlib.pyplot"],
    "neural networks": ["torch.nn", "torch.optim"],
    "tables": ["pandas"],
}


def labelled_sentences() -> list[tuple[str, int]]:
    """Collect distinct sentences from the libraries' docstrings, each with its library's number."""
    found = {}
    for label, names in enumerate(LIBRARIES.values()):
        members = [m for name in names for m in inspect.getmembers(importlib.import_module(name))]
        docs = [inspect.getdoc(member) or "" for name, member in members if name[0] != "_"]
        pieces = {
            " ".join(p.split()) for doc in docs for p in doc.replace("\n\n", ". ").split(". ")
        }
        prose = sorted(p for p in pieces if 6 <= len(p.split()) <= 25 and not set(p) & set(">=-:"))
        found |= dict.fromkeys(random.Random(0).sample(prose, min(700, len(prose))), label)
    return random.Random(0).sample(sorted(found.items()), len(found))


def train(args: argparse.Namespace) -> None:
    import peft

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        args.model, id2label=dict(enumerate(LIBRARIES))
    )
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16))

    pairs = labelled_sentences()[: args.samples]
    samples = [{**tokenizer(text, truncation=True), "labels": label} for text, label in pairs]
    third = len(samples) // 3
    options = transformers.TrainingArguments(
        args.folder, num_train_epochs=args.epochs, learning_rate=2e-3, save_strategy="no"
    )
    trainer = transformers.Trainer(
        model, options, train_dataset=samples[:third], processing_class=tokenizer
    )
    trainer.train()

    rule = cp.SplitConformal(cp.LAC(), alpha=0.1)
    wrapped = cp.ConformalModel(model, rule, calibrator=cp.TemperatureScaling())
    wrapped.fit(trainer.get_eval_dataloader(samples[third : 2 * third]))
    before = wrapped.evaluate(trainer.get_eval_dataloader(samples[2 * third :]))
    print(f"with the adapter: accuracy {before['accuracy']:.3f}, coverage {before['coverage']:.3f}")

    example = tokenizer(
        [text for text, _ in pairs[:32]], padding=True, truncation=True, return_tensors="pt"
    )
    merged = wrapped.convert(lambda model: model.merge_and_unload(), example.to(model.device))
    merged.model.save_pretrained(args.folder)
    merged.save_calibration(args.folder)
    tokenizer.save_pretrained(args.folder)
    (args.folder / "test.json").write_text(json.dumps(pairs[2 * third :]))


def serve(folder: Path) -> None:
    classify = cp.hf.pipeline("text-classification", folder)
    texts, labels = zip(*json.loads((folder / "test.json").read_text()), strict=True)
    results, names = classify(list(texts), batch_size=32, truncation=True), list(LIBRARIES)
    hits = sum(names[k] in result["set"] for k, result in zip(labels, results, strict=True))
    size = sum(len(result["set"]) for result in results) / len(results)
    print(f"in the pipeline: coverage {hits / len(results):.3f} (target 0.9), set size {size:.2f}")
    print(f"{len(results)} test sentences, such as {texts[0]!a}:\n{results[0]}")
    sets = [[name in result["set"] for name in names] for result in results]
    cp.plots.plot_set_sizes(sets).figure.savefig(folder / "set_sizes.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--folder", type=Path, default=Path("outputs/lora"))
    parser.add_argument("--samples", type=int, default=4000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--serve", action="store_true", help="only load the folder, and test it")
    args = parser.parse_args()
    if args.serve:
        serve(args.folder)
    else:
        train(args)
        command = [sys.executable, __file__, "--serve", "--folder", args.folder]
        print(subprocess.check_output(command, text=True))
