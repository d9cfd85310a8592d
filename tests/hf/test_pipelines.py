"""Hugging Face's pipelines, on tiny models."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image

import torchcp_lite as cp
from tests.support.assertions import weak_model_is_allowed
from tests.support.text_models import NAMES, SIZES, TAGS, bert, drawn_labels, encoded, saved, texts
from tests.support.token_models import batches, gpt2, sequences, sharpened

pytestmark = weak_model_is_allowed


def with_temperature(model, rule=None, **options):
    rule = rule or cp.SplitConformal(cp.LAC(), alpha=0.2)
    return cp.ConformalModel(model, rule, calibrator=cp.TemperatureScaling(), **options)


def test_text_classification(tmp_path):
    model, inputs, new = bert("Sequence", NAMES), encoded(texts(300)), texts(7)
    wrapped = saved(with_temperature(model), inputs, drawn_labels(model, inputs), tmp_path)
    probs, sets = (wrapped(encoded(new))[key] for key in ("probs", "sets"))
    expected = [
        {
            "label": NAMES[p.argmax()],
            "score": pytest.approx(float(p.max()), abs=1e-5),
            "set": [NAMES[k] for k in p.argsort(descending=True) if inside[k]],
        }
        for p, inside in zip(probs, sets, strict=True)
    ]
    classify = cp.hf.pipeline("text-classification", tmp_path, device="cpu")
    assert classify(new) == expected == classify(new, batch_size=3)
    assert {len(one["set"]) for one in classify(new, alpha=0.005)} == {3}
    assert cp.hf.pipeline("text-classification", tmp_path, alpha=0.005)(new[0])[0]["set"][2]
    every = classify(new[0], top_k=None)
    assert [one["score"] for one in every] == pytest.approx(sorted(probs[0].tolist())[::-1], 1e-4)

    for task, message in (("ner", "class_axis=-1"), ("fill-mask", "postprocess")):
        with pytest.raises((ValueError, cp.StaleCalibrationError), match=f"{message}|weights"):
            cp.hf.pipeline(task, tmp_path)
    torch.nn.init.zeros_(classify.model.classifier.bias).data += 1
    with pytest.raises(cp.StaleCalibrationError):
        classify(new)
    classify.model.save_pretrained(tmp_path)
    with pytest.raises(cp.StaleCalibrationError):
        cp.hf.pipeline("text-classification", tmp_path)


@pytest.mark.parametrize("case", ["one logit", "multi-label", "calibrator alone", "abstaining"])
def test_other_heads_and_rules(case, tmp_path):
    model, inputs = bert("Sequence", ["x"] if case == "one logit" else NAMES), encoded(texts(300))
    logits = model(**inputs).logits.detach()
    labels, names = logits.argmax(dim=1), NAMES
    if case == "one logit":
        labels, names = logits[:, 0].sigmoid().bernoulli(), ["ham", "spam"]
        wrapped = cp.ConformalModel(model, cp.SplitConformal(cp.LAC()), class_names=names)
    elif case == "multi-label":
        labels = logits.sigmoid().bernoulli()
        wrapped = with_temperature(model, cp.SplitConformal(cp.MultiLabel(), alpha=0.4))
    elif case == "abstaining":
        wrapped = cp.ConformalModel(model, cp.SelectivePrediction(0.1))
    else:
        labels, wrapped = drawn_labels(model, inputs), cp.CalibratedModel(model, cp.VectorScaling())
    result = saved(wrapped, inputs, labels, tmp_path)(encoded(["a b c"]))
    probs = (result["probs"] if isinstance(result, dict) else result.softmax(dim=1))[0]
    probs = torch.cat([1 - probs, probs]) if case == "one logit" else probs
    expected = {"label": names[probs.argmax()], "score": pytest.approx(float(probs.max()), 1e-4)}
    if case == "abstaining":
        expected["accepted"] = bool(result["accepted"])
    elif case != "calibrator alone":
        expected["set"] = wrapped.to_names(result["sets"], result["probs"])[0]
    assert cp.hf.pipeline("text-classification", tmp_path, device="cpu")("a b c") == [expected]


def test_image_classification(tmp_path):
    config = transformers.ViTConfig(
        image_size=8, patch_size=4, id2label=dict(enumerate(NAMES)), **SIZES
    )
    model = sharpened(transformers.ViTForImageClassification(config))
    processor = transformers.ViTImageProcessor(size={"height": 8, "width": 8})
    images = [Image.fromarray(own) for own in torch.randint(255, (200, 9, 9, 3)).byte().numpy()]
    inputs = processor(images, return_tensors="pt")
    labels = drawn_labels(model, inputs)
    wrapped = saved(with_temperature(model), inputs, labels, tmp_path, processor)
    result = wrapped(processor(images[:3], return_tensors="pt"))
    found = cp.hf.pipeline("image-classification", tmp_path, device="cpu")(images[:3])
    assert [one[0]["set"] for one in found] == wrapped.to_names(result["sets"], result["probs"])
    scores = [[each["score"] for each in one] for one in found]
    np.testing.assert_allclose(scores, result["probs"].sort(descending=True)[0], atol=1e-5)


def test_token_classification_hides_no_tag_of_a_set(tmp_path):
    model, inputs, text = bert("Token", TAGS), encoded(texts(200)), " ".join(texts(4, 7))
    centre = model(**inputs).logits.detach().mean(dim=(0, 1))
    model.classifier.bias.data += torch.tensor([0.5, 0, 0, 0]) - centre
    labels = drawn_labels(model, inputs).masked_fill(inputs["input_ids"] < 5, -100)
    rule = cp.RiskControl(cp.LAC(), cp.miscoverage_rate, alpha=0.15)
    wrapped = saved(with_temperature(model, rule, class_axis=-1), inputs, labels, tmp_path)
    result = wrapped(encoded([text]))
    sets, probs = wrapped.to_names(result["sets"], result["probs"])[0], result["probs"][0]
    tops = [TAGS[k] for k in probs.argmax(dim=1)]
    shown = [i for i in range(1, len(sets) - 1) if {tops[i], *sets[i]} != {"O"}]

    tag = cp.hf.pipeline("token-classification", tmp_path, device="cpu")
    found = tag(text)
    assert [(t["index"], t["label"], t["set"]) for t in found] == [
        (i, tops[i], sets[i]) for i in shown
    ]
    assert [t["score"] for t in found] == pytest.approx(probs.amax(dim=1)[shown].tolist(), 1e-4)
    assert [t["set"] for t in tag([text, "a"], batch_size=2)[0]] == [t["set"] for t in found]
    assert len(tag(text, ignore_labels=[])) == len(sets) - 2

    groups = tag(text, aggregation_strategy="simple")
    for token in found:
        (group,) = [g for g in groups if g["start"] <= token["start"] < g["end"]]
        assert {name[-3:] for name in token["set"]} <= set(group["set"])
    long = tag(" ".join([text] * 9), aggregation_strategy="simple", stride=4)
    assert all("set" in group for group in long)
    assert long[-1]["end"] > 6 * len(text)


@pytest.mark.slow
def test_class_names_come_from_the_config_if_they_fit(tmp_path):
    model, inputs = bert("Sequence", NAMES), encoded(texts(50))
    names = [NAMES[k % 3] for k in range(50)]

    def fitted(labels=(0, 1) * 25, **options):
        wrapped = cp.ConformalModel(model, cp.SplitConformal(cp.LAC()), **options)
        return wrapped.fit([{**inputs, "labels": labels}])

    wrapped = fitted(names)
    assert wrapped.class_names == NAMES
    assert wrapped.rule.threshold == fitted(torch.arange(50) % 3).rule.threshold
    assert fitted(class_names=list("xyz")).class_names == list("xyz")
    assert fitted(output_fn=lambda net, **kw: net(**kw).logits.flip(1)).class_names is None

    wrapped.to_onnx(tmp_path / "m.onnx", inputs)
    session, other = onnxruntime.InferenceSession(tmp_path / "m.onnx"), encoded(["a b " * 8, "c"])
    metadata = session.get_modelmeta().custom_metadata_map
    assert [json.loads(metadata[key]) for key in ("class_names", "alpha")] == [NAMES, 0.1]
    (probs,) = session.run(["probs"], {key: value.numpy() for key, value in other.items()})
    np.testing.assert_allclose(probs, wrapped(other)["probs"], atol=1e-5)

    model.classifier = torch.nn.Linear(8, 5)
    assert fitted().class_names is None


def test_calibrations_that_transformers_cannot_serve_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="save_calibration"):
        cp.hf.pipeline("text-classification", tmp_path)
    model, inputs, labels = bert("Sequence", NAMES), encoded(texts(60)), torch.arange(60) % 3
    halved = with_temperature(model, output_fn=lambda net, **text: net(**text).logits / 2)
    saved(halved, inputs, labels, tmp_path)
    for use in (lambda: cp.hf.pipeline("ner", tmp_path), lambda: cp.hf.LogitsProcessor(halved)):
        with pytest.raises(ValueError, match="output_fn"):
            use()
    grouped = cp.ConformalModel(model, cp.SplitConformal(cp.LAC()))
    saved(grouped, {**inputs, "groups": labels}, labels, tmp_path)
    with pytest.raises(ValueError, match="groups="):
        cp.hf.pipeline("text-classification", tmp_path)
    model = cp.CalibratedModel(gpt2(), cp.TemperatureScaling(), class_axis=-1)
    with pytest.raises(TypeError, match="ConformalModel"):
        cp.hf.LogitsProcessor(model.fit(batches(sequences("gpt2", 20))))
