"""``hf.pipeline`` serves the calibrated function: its tokenizer, cut, pieces, labels and dtype."""

import copy

import peft
import pytest
import torch
import transformers

import torchcp_lite as cp
from tests.support.text_models import (
    NAMES,
    TAGS,
    TOKENIZER,
    bert,
    bert_tokenizer,
    drawn_labels,
    encoded,
    saved,
    texts,
)
from tests.support.token_models import gpt2

pytestmark = pytest.mark.slow

TEXT, TOKENS = "text-classification", "token-classification"


def lac(model, alpha=0.3):
    return cp.ConformalModel(model, cp.SplitConformal(cp.LAC(), alpha=alpha))


def tagger():
    model = bert("Token", TAGS)
    centre = model(**encoded(texts(50))).logits.detach().mean(dim=(0, 1))
    model.classifier.bias.data += torch.tensor([0.5, 0, 0, 0]) - centre
    rule = cp.RiskControl(cp.LAC(), cp.miscoverage_rate, alpha=0.15)
    return cp.ConformalModel(model, rule, class_axis=-1)


def assert_serves(pipe, wrapped, new, tokenizer=TOKENIZER, call=None, **tokenizer_options):
    for text, found in zip(new, pipe(new, **(call or {})), strict=True):
        result = wrapped(tokenizer([text], return_tensors="pt", **tokenizer_options))
        assert found["score"] == pytest.approx(float(result["probs"].max()), abs=1e-5)
        assert found["set"] == wrapped.to_names(result["sets"], result["probs"])[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", ["spare tokens", "resized", "other classes"])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_is_served_with_its_own_tokenizer_and_dtype(case, dtype, tmp_path):
    base, folder, tokenizer = tmp_path / "base", tmp_path / "adapter", bert_tokenizer()
    model = bert("Sequence", NAMES if case in ("spare tokens", "resized") else ["x", "y"])
    if case == "spare tokens":
        model.resize_token_embeddings(len(tokenizer) + 1, mean_resizing=False)
    model.save_pretrained(base), tokenizer.save_pretrained(base)
    model = type(model).from_pretrained(
        base, dtype=dtype, id2label=dict(enumerate(NAMES)), ignore_mismatched_sizes=True
    )
    tokenizer.add_tokens(["zebra"])
    if case != "spare tokens":
        model.resize_token_embeddings(len(tokenizer) + 3, mean_resizing=False)
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    model = peft.get_peft_model(model, lora).eval()
    inputs = tokenizer([f"{t} zebra" for t in texts(100)], padding=True, return_tensors="pt")
    wrapped = saved(lac(model), inputs, torch.arange(100) % 3, folder, tokenizer)

    new = ["zebra", "a zebra b", "c d"]
    pipe = cp.hf.pipeline(TEXT, folder, device="cpu")
    assert_serves(pipe, wrapped, new, tokenizer)
    pipe.save_pretrained(tmp_path / "again")
    assert cp.hf.pipeline(TEXT, tmp_path / "again", device="cpu")(new) == pipe(new)

    cast = cp.hf.pipeline(TEXT, folder, device="cpu", dtype=torch.float16)
    cast.save_pretrained(tmp_path / "cast")
    again = cp.hf.pipeline(TEXT, tmp_path / "cast", device="cpu", dtype=torch.float16)
    assert [one["set"] for one in again(new)] == [one["set"] for one in cast(new)]
    next(weight for name, weight in model.named_parameters() if "lora" in name).data += 1
    model.save_pretrained(folder)
    with pytest.raises(cp.StaleCalibrationError):
        cp.hf.pipeline(TEXT, folder, device="cpu")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_keeps_the_name_and_the_padding_that_its_folder_lacks(tmp_path):
    gpt2().save_pretrained(base := tmp_path / "base")
    model = transformers.GPT2ForSequenceClassification.from_pretrained(
        base, id2label={0: "toxic"}, pad_token_id=TOKENIZER.pad_token_id
    )
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).eval()
    wrapped, new = saved(lac(model), encoded(texts(99)), torch.arange(99) % 2, tmp_path), texts(4)
    found = cp.hf.pipeline(TEXT, tmp_path, device="cpu")(new, batch_size=4)
    assert {one["label"] for one in found} == {"toxic"}
    expected = wrapped(encoded(new))["probs"].flatten().tolist()
    assert [one["score"] for one in found] == pytest.approx(expected, abs=1e-5)


def test_the_cut_is_noted_within_a_module_of_the_users_own(tmp_path):
    class Own(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = bert("Sequence", NAMES)

        def forward(self, ids, mask):
            return self.net(ids, attention_mask=mask).logits

    cut = {"truncation": True, "max_length": 8}
    inputs, model = TOKENIZER(texts(99, 20), padding=True, return_tensors="pt", **cut), Own()
    wrapped = lac(model).fit(
        [(inputs["input_ids"], inputs["attention_mask"], torch.arange(99) % 3)]
    )
    wrapped.save_calibration(tmp_path), model.net.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    pipe = cp.hf.pipeline(TEXT, tmp_path, device="cpu")
    assert pipe("a b c d e f g h i") == pipe("a b c d e f")


@pytest.mark.parametrize(
    "how", [{"dtype": torch.bfloat16}, {"model_kwargs": {"dtype": "bfloat16"}}]
)
def test_a_classifier_is_cast_as_its_wrapper_is(how, tmp_path):
    model, inputs = bert("Sequence", NAMES), encoded(texts(100))
    wrapped = saved(lac(model), inputs, drawn_labels(model, inputs), tmp_path)
    pipe, new = cp.hf.pipeline(TEXT, tmp_path, device="cpu", **how), texts(9)
    assert pipe.model.dtype == torch.bfloat16
    assert_serves(pipe, wrapped.bfloat16(), new)
    pipe.save_pretrained(tmp_path / "cast")
    assert cp.hf.pipeline(TEXT, tmp_path / "cast", device="cpu", **how)(new) == pipe(new)


def test_a_model_that_was_calibrated_in_16_bits_is_loaded_in_them(tmp_path):
    bert("Sequence", NAMES).save_pretrained(tmp_path), TOKENIZER.save_pretrained(tmp_path)
    model = transformers.BertForSequenceClassification.from_pretrained(tmp_path, dtype="bfloat16")
    wrapped = lac(model).fit([{**encoded(texts(100)), "labels": torch.arange(100) % 3}])
    wrapped.save_calibration(tmp_path)
    assert_serves(cp.hf.pipeline(TEXT, tmp_path, device="cpu"), wrapped, texts(9))


def test_texts_are_cut_where_the_calibrations_were(tmp_path):
    model, cut = bert("Sequence", NAMES), {"truncation": True, "max_length": 8}
    inputs = TOKENIZER(texts(100, 20), padding=True, return_tensors="pt", **cut)
    wrapped, new = saved(lac(model), inputs, drawn_labels(model, inputs), tmp_path), texts(9, 20)
    pipe = cp.hf.pipeline(TEXT, tmp_path, device="cpu")
    assert_serves(pipe, wrapped, new, **cut)
    assert_serves(pipe, wrapped, new, call={"batch_size": 4}, **cut)
    assert_serves(pipe, wrapped, new, call={"max_length": 5}, truncation=True, max_length=5)
    assert_serves(cp.hf.pipeline(TEXT, tmp_path, device="cpu", max_length=None), wrapped, new)


def test_one_longest_text_is_no_cut_although_it_is_read_twice(tmp_path):
    model, inputs = bert("Sequence", NAMES), encoded([*texts(98), "a " * 12, "b " * 12])
    wrapped = cp.ConformalModel(model, cp.SplitConformal(cp.LAC()), calibrator=cp.VectorScaling())
    wrapped.fit([{**inputs, "labels": drawn_labels(model, inputs)}], max_values=120)
    wrapped.save_calibration(tmp_path), model.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    assert_serves(cp.hf.pipeline(TEXT, tmp_path, device="cpu"), wrapped, ["a b c " * 9])


def test_tokens_are_cut_there_too_or_divided_by_a_stride(tmp_path):
    wrapped, text = tagger(), "a b c d e f g h i j k l"
    inputs = TOKENIZER(
        texts(99, 20), padding=True, truncation=True, max_length=8, return_tensors="pt"
    )
    saved(wrapped, inputs, drawn_labels(wrapped.model, inputs), tmp_path)
    result = wrapped(TOKENIZER([text], truncation=True, max_length=8, return_tensors="pt"))
    tag = cp.hf.pipeline(TOKENS, tmp_path, device="cpu", ignore_labels=[])
    expected = wrapped.to_names(result["sets"], result["probs"])[0][1:-1]
    assert [token["set"] for token in tag(text)] == expected
    assert len(tag(text, max_length=None)) == 12
    assert tag(text, aggregation_strategy="simple", stride=2)[-1]["end"] == len(text)
    with pytest.raises(ValueError, match="smaller stride"):
        tag(text, aggregation_strategy="simple", stride=6)


@pytest.mark.parametrize("strategy", ["none", "simple", "first", "average", "max"])
@pytest.mark.parametrize("options", [{}, {"is_split_into_words": True}, {"batch_size": 2}])
def test_entities_are_transformers_own_and_unlabelled_pieces_add_none(strategy, options, tmp_path):
    def with_pieces(n):
        endings = ["", "", "a", "ba"]
        return [[w + endings[torch.randint(4, ())] for w in text.split()] for text in texts(n)]

    wrapped, inputs = tagger(), encoded([" ".join(words) for words in with_pieces(200)])
    is_word_start = (inputs["input_ids"] >= 5) & (inputs["input_ids"] < 17)
    labels = drawn_labels(wrapped.model, inputs).masked_fill(~is_word_start, -100)
    saved(wrapped, inputs, labels, tmp_path)
    split = with_pieces(12)
    new = [" ".join(words) for words in split]
    ours, theirs = (
        load(TOKENS, str(tmp_path), device="cpu", aggregation_strategy=strategy)(
            split if "is_split_into_words" in options else new, **options
        )
        for load in (cp.hf.pipeline, transformers.pipeline)
    )
    added = 0
    for text, found, expected in zip(new, ours, theirs, strict=True):
        entities = [{k: e[k] for k in expected[0]} for e in found if e["label"] != "O"]
        assert entities == [e | {"score": pytest.approx(e["score"], abs=1e-5)} for e in expected]
        tokens = TOKENIZER([text], return_offsets_mapping=True, return_tensors="pt")
        starts = tokens.pop("offset_mapping")[0, 1:-1, 0].tolist()
        sets = wrapped.to_names(wrapped(tokens)["sets"])[0][1:-1]
        words = {s: own for s, own in zip(starts, sets, strict=True) if f" {text}"[s] == " "}
        short = (lambda name: name) if strategy == "none" else (lambda name: name[-3:])
        for start, own in words.items():
            around = [e for e in found if e["start"] <= start < e["end"]]
            assert set(map(short, own)) <= (set(around[0]["set"]) if around else {"O"})
        for entity in (e for e in found if e["label"] == "O"):
            assert set(entity["set"]) == set(map(short, words[entity["start"]])) != {"O"}
            added += 1
    assert added > 0


def test_one_logit_keeps_its_name_and_the_config_and_saves_whole(tmp_path):
    model, inputs, new = bert("Sequence", ["toxic"]), encoded(texts(200)), texts(9)
    labels = model(**inputs).logits[:, 0].sigmoid().bernoulli().detach()
    wrapped = saved(lac(model), inputs, labels, tmp_path)
    pipe = cp.hf.pipeline(TEXT, tmp_path, device="cpu")
    config, found = copy.deepcopy(pipe.model.config.to_dict()), pipe(new)
    plain = transformers.pipeline(TEXT, str(tmp_path), device="cpu")(new)
    for one, usual, members in zip(found, plain, wrapped(encoded(new))["sets"], strict=True):
        assert (one["label"], one["score"]) == ("toxic", pytest.approx(usual["score"], abs=1e-5))
        assert [name in one["set"] for name in ("not toxic", "toxic")] == members.tolist()
    assert pipe.model.config.to_dict() == config
    pipe.save_pretrained(again := tmp_path / "v1.0")
    assert transformers.pipeline(TEXT, str(again), device="cpu")(new) == plain
    assert cp.hf.pipeline(TEXT, again, device="cpu")(new) == found


def test_class_names_of_the_wrapper_leave_the_config_alone(tmp_path):
    model, inputs = bert("Sequence", NAMES), encoded(texts(50))
    wrapped = cp.ConformalModel(model, cp.SplitConformal(cp.LAC()), class_names=list("xyz"))
    saved(wrapped, inputs, torch.arange(50) % 3, tmp_path)
    pipe = cp.hf.pipeline(TEXT, tmp_path, device="cpu")
    assert {one["label"] for one in pipe("a b", top_k=None)} == set("xyz")
    assert list(pipe.model.config.id2label.values()) == NAMES
