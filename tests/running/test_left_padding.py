"""Sequences that are padded on the left give the results of right padding."""

import lightning as L
import pytest
import torch
import transformers
from torch import nn

import torchcp_lite as cp
from tests.support.modules import quiet_trainer
from tests.support.token_fits import fitted, right_threshold, risk
from tests.support.token_models import WORDS, batches, collate, gpt2, sequences
from torchcp_lite._inputs.samples import Samples
from torchcp_lite.callbacks import ConformalCallback

pytestmark = pytest.mark.slow


def test_a_short_sequence_keeps_a_step_for_each_token_and_none_for_padding():
    logits, labels = torch.randn(30, 5, 400), torch.randint(5, (30, 400))
    labels[:, 8:] = -100
    rule = cp.RiskControl(cp.LAC(), cp.miscoverage_rate, ignore_index=-100)
    assert rule._calibration_scores(Samples.read(logits, labels))["knots"].shape == (30, 8)


def left_padded(rows, masks_labels=True):
    flipped = collate([(ids.flip(0), labels.flip(0)) for ids, labels in rows])
    batch = {name: value.flip(1) for name, value in flipped.items()}
    return batch if masks_labels else {**batch, "labels": batch["input_ids"]}


class Positional(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask=attention_mask).logits


@pytest.mark.parametrize("form", ["plain", "labels at the padding", "positional", "position_ids"])
def test_left_padding_gives_the_result_of_right_padding(form):
    model, rows = gpt2(), sequences("gpt2", 37)
    data = [left_padded(rows[k : k + 8], form != "labels at the padding") for k in range(0, 37, 8)]
    if form == "position_ids":
        data = [b | {"position_ids": (b["attention_mask"].cumsum(1) - 1).relu()} for b in data]
    inputs = {name: value for name, value in data[0].items() if name != "labels"}
    if form == "positional":
        data = [tuple(batch.values()) for batch in data]
    wrapped = fitted(Positional(model) if form == "positional" else model, data)
    assert wrapped.rule.threshold == right_threshold("gpt2", model, rows)
    expected = fitted(model, batches(rows)).evaluate(batches(rows), progress=False)
    assert wrapped.evaluate(data, progress=False) == pytest.approx(expected, rel=1e-3)
    result = wrapped(*inputs.values()) if form == "positional" else wrapped(**inputs)
    for (ids, _), logits in zip(rows, result["logits"], strict=False):
        torch.testing.assert_close(logits[-len(ids) :], model(ids[None]).logits[0])


def test_a_graph_from_right_padding_serves_left_padding():
    model, rows = Positional(gpt2()), sequences("gpt2", 37)
    wrapped = fitted(model, batches(rows))
    compiled = torch.compile(wrapped, backend="eager")
    for batch in (collate(rows[:4]), left_padded(rows[:4])):
        inputs, real = (batch["input_ids"], batch["attention_mask"]), batch["attention_mask"] == 1
        torch.testing.assert_close(
            compiled(*inputs)["logits"][real], wrapped(*inputs)["logits"][real]
        )


class TakesTheBatch(Positional):
    def forward(self, batch):
        return self.model(**batch)


class MasksByItself(Positional):
    def forward(self, ids):
        return self.model(ids, attention_mask=ids != 1).logits


@pytest.mark.parametrize("form", ["whole batch", "own mask", "adapter", "compiled", "cut"])
def test_left_padding_is_found_however_the_model_is_called(form):
    model, rows = gpt2(), sequences("gpt2", 37)
    expected, batch, options = right_threshold("gpt2", model, rows), left_padded(rows), {}
    if form == "whole batch":
        model = TakesTheBatch(model)
    elif form == "own mask":
        model, batch = MasksByItself(model), (batch["input_ids"], batch["labels"])
    elif form == "adapter":
        import peft

        lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        model = peft.get_peft_model(model, lora)
    elif form == "compiled":
        model = torch.compile(model, backend="eager")
    else:
        batch["labels"] = batch["labels"][:, 1:]
        options["output_fn"] = lambda model, **inputs: model(**inputs).logits[:, :-1]
    assert fitted(model, [batch], **options).rule.threshold == expected


def test_left_padding_behind_a_tuned_prefix():
    import peft

    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model, rows = peft.get_peft_model(gpt2(), prefix).eval(), sequences("gpt2", 37)
    expected = float(fitted(model, [collate(rows)]).rule.threshold)
    assert fitted(model, [left_padded(rows)]).rule.threshold == pytest.approx(expected, abs=1e-5)


def test_the_last_token_of_left_padded_prompts():
    def last(model, **inputs):
        return model(**inputs).logits[:, -1]

    model, rows, labels = gpt2(), sequences("gpt2", 37), torch.randint(WORDS, (37,))
    alone = torch.cat([last(model, input_ids=ids[None]) for ids, _ in rows]).detach()
    inputs = {name: value for name, value in left_padded(rows).items() if name != "labels"}
    wrapped = cp.ConformalModel(model, cp.SplitConformal(cp.LAC()), output_fn=last)
    wrapped.fit([{**inputs, "labels": labels}])
    expected = cp.SplitConformal(cp.LAC()).fit(alone, labels).threshold
    assert wrapped.rule.threshold == pytest.approx(float(expected), abs=1e-5)
    torch.testing.assert_close(wrapped(**inputs)["logits"], alone)
    assert not torch.allclose(last(model, **inputs), alone)  # the model itself is as it was


def test_left_padding_that_a_model_cannot_make_up_for_is_refused():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 8}
    config = transformers.BartConfig(vocab_size=WORDS, d_model=8, **sizes)
    model, rows = transformers.BartForCausalLM(config), sequences("gpt2", 37)
    with pytest.raises(ValueError, match="padded on the left"):
        fitted(model, [left_padded(rows)])
    assert fitted(model, batches(rows)).fitted


def test_a_callback_calibrates_left_padded_batches_as_right_padded_ones():
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = gpt2()

        def forward(self, input_ids, attention_mask, labels=None):
            return self.model(input_ids, attention_mask=attention_mask, labels=labels)

        def validation_step(self, batch):
            return self(**batch).loss

        test_step = validation_step

    module, rows = Module(), sequences("gpt2", 37)
    loader = torch.utils.data.DataLoader(rows, 8, collate_fn=left_padded)
    callback = ConformalCallback(risk(), class_axis=-1, dataloader=loader)
    others = torch.utils.data.DataLoader(sequences("gpt2", 37), 8, collate_fn=left_padded)
    (logged,) = quiet_trainer(callback).test(module, others, verbose=False)
    assert callback.rule.threshold == right_threshold("gpt2", module.model, rows)
    expected = fitted(module.model, batches(rows)).evaluate(batches(others.dataset), progress=False)
    assert logged["conformal/set_size"] == pytest.approx(expected["set_size"], rel=1e-3)
