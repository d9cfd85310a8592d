"""The wrappers: what they read, and what they leave alone."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import torchcp_lite as cp
from tests.support.assertions import assert_coverage, assert_same_state, covered
from tests.support.builders import conformal
from tests.support.data import (
    calibrated_logits,
    class_rows,
    dense_logits,
    loader,
    multilabel_logits,
)
from tests.support.modules import classifier_net

X, Y = class_rows(300, 0)


@pytest.mark.parametrize("batch_size", [1, 7, 300])
def test_a_wrapper_is_the_tensor_api_at_any_batch_size(batch_size):
    logits, labels = calibrated_logits(300)
    wrapped = conformal(nn.Identity(), cp.APS()).fit(loader(logits, labels, batch_size=batch_size))
    assert_same_state(wrapped.rule, cp.SplitConformal(cp.APS()).fit(logits, labels))
    calibrated = cp.CalibratedModel(nn.Identity(), cp.PlattScaling())
    calibrated.fit(loader(logits, labels, batch_size=batch_size))
    assert torch.equal(calibrated(logits), cp.PlattScaling().fit(logits, labels)(logits))


@pytest.mark.parametrize("own", [None, torch.Generator()])
def test_fitting_leaves_weights_modes_and_generators_as_they_were(own, capsys):
    def snapshot():
        generators = torch.get_rng_state(), (own or torch.default_generator).get_state()
        tensors = [t.tolist() for t in (*generators, *net.state_dict().values())]
        return (
            tensors,
            [m.training for m in net.modules()],
            random.getstate(),
            np.random.get_state()[2],
        )

    def noisy(batch):
        return batch[0] + 0.01 * random.random() * np.random.rand(), batch[1]

    net = nn.Sequential(classifier_net(), nn.BatchNorm1d(3).eval())
    before = snapshot()
    wrapped = conformal(net, cp.APS(), calibrator=cp.PlattScaling())
    wrapped.fit(loader(X, Y, shuffle=True, generator=own), batch_fn=noisy)
    assert torch.equal(wrapped(X, u=0.5)["probs"], wrapped(X, u=0.5)["probs"])
    assert snapshot() == before
    assert "Calibrating" in capsys.readouterr().err


def test_a_model_that_ends_in_softmax():
    logits, labels = calibrated_logits(200)
    with pytest.raises(ValueError, match="from_logits=False"):
        conformal(nn.Softmax(1), calibrator=cp.TemperatureScaling()).fit(loader(logits, labels))
    wrapped = conformal(nn.Softmax(1), from_logits=False).fit(loader(logits, labels))
    assert torch.equal(
        wrapped(logits)["sets"], cp.SplitConformal(cp.LAC()).fit(logits, labels)(logits)
    )
    with pytest.raises(ValueError, match="from_logits=True"):
        conformal(nn.Identity(), from_logits=False).fit(loader(logits, labels))


def test_torchvision_timm_and_hugging_face_need_no_functions():
    import timm
    import torchvision
    import transformers

    images, labels = torch.randn(12, 3, 32, 32), torch.arange(12) % 3
    for net in (
        torchvision.models.resnet18(num_classes=3),
        timm.create_model("resnet10t", num_classes=3),
    ):
        answer = conformal(net).fit(loader(images, labels, batch_size=11))(images)
        torch.testing.assert_close(answer["logits"], net.eval()(images))
        assert covered(answer["sets"], labels).all()
    config = transformers.DistilBertConfig(
        vocab_size=50, dim=8, n_layers=1, n_heads=1, hidden_dim=8, num_labels=3
    )
    bert = transformers.DistilBertForSequenceClassification(config)
    inputs = {"input_ids": torch.randint(50, (12, 6)), "attention_mask": torch.ones(12, 6).long()}
    answer = conformal(bert).fit([transformers.BatchEncoding({**inputs, "labels": labels})])(
        **inputs
    )
    torch.testing.assert_close(answer["logits"], bert.eval()(**inputs).logits)


def test_groups_and_weights_travel_with_their_rows():
    logits, labels = calibrated_logits(400, 3)
    extras = {"groups": ["ab"[i % 3 == 0] for i in range(400)], "weights": 0.5 + torch.rand(400)}
    rows = [
        {"inputs": logits[i], "target": labels[i], **{k: v[i] for k, v in extras.items()}}
        for i in range(400)
    ]
    wrapped = conformal(nn.Identity()).fit(DataLoader(rows, 32, shuffle=True))
    expected = cp.SplitConformal(cp.LAC()).fit(logits, labels, **extras)(logits, **extras)
    assert torch.equal(wrapped(logits, **extras)["sets"], expected)


def test_a_multilabel_score_makes_the_calibrator_multilabel():
    logits, target = multilabel_logits(6000)
    wrapped = conformal(nn.Identity(), cp.MultiLabel(), calibrator=cp.PlattScaling())
    answer = wrapped.fit(loader(3 * logits[:2000], target[:2000].float()))(3 * logits[2000:])
    assert (answer["probs"] - logits[2000:].sigmoid()).abs().mean() < 0.02
    assert_coverage(covered(answer["sets"], target[2000:]), 1000)


@pytest.mark.parametrize("max_values", [10**7, 30000])
def test_segmentation_streams_images_of_different_sizes(max_values):
    batches = [dense_logits(10, 4, (6 + i % 3, 9), seed=i) for i in range(40)]
    batches = [(2 * z, y.masked_fill(torch.rand(y.shape) < 0.1, 255)) for z, y in batches]
    rule = cp.RiskControl(cp.LAC(), cp.miscoverage_rate, ignore_index=255)
    wrapped = cp.ConformalModel(nn.Identity(), rule, calibrator=cp.TemperatureScaling())
    wrapped.fit(batches, max_values=max_values)
    new, truth = dense_logits(500, seed=99)
    assert float(wrapped.calibrator.temperature) == pytest.approx(2, rel=0.08)
    assert rule.fit_metadata["rows"] == 300
    assert 0.08 < cp.miscoverage_rate(wrapped(2 * new)["sets"], truth).mean() < 0.11


def test_an_adaptive_wrapper_updates():
    wrapped = cp.ConformalModel(nn.Identity(), cp.AdaptiveConformal(cp.Residual()))
    wrapped.fit(loader(torch.zeros(50), torch.randn(50)))
    x = torch.zeros(2)
    wrapped.update(x, target=[9.0, 9.0], region=wrapped(x)["intervals"])
    assert wrapped.rule.current_alpha == pytest.approx(0.1 - 2 * 0.005 * 0.9)


ROWS = TensorDataset(X, X[:, 0])


def with_head():
    return conformal(nn.Linear(4, 1), cp.CQR(), head=cp.QuantileHead())


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: conformal(nn.Identity()).fit([(X, (Y, Y))]), r"(?s)int64\[300\].*def batch_fn"),
        (lambda: conformal(nn.Identity()).fit(loader(X)), "no target"),
        (
            lambda: conformal(nn.Identity()).fit([{"a": X, "b": X, "label": Y}]),
            "both fit",
        ),
        (lambda: conformal(nn.LSTM(4, 3)).fit(loader(X, Y)), "def output_fn"),
        (lambda: conformal(nn.Identity()).fit("data.csv"), "expected a DataLoader"),
        (lambda: conformal(nn.Identity()).fit([]), "no samples"),
        (lambda: conformal(nn.Identity()).fit((X, Y)), r"\[\(x, y\)\] is one batch"),
        (
            lambda: conformal(nn.Identity()).fit([{"image": X, "label": Y % 2, "site": Y}]),
            r"inputs: batch\['image'\].*inputs: batch\['site'\].*both fit",
        ),
        (
            lambda: conformal(nn.Identity(), output_fn=lambda m, x: (x.sum(), x)).fit([(X, Y)]),
            r"gave \(float32\[\], float32\[300, 4\]\).*output_fn",
        ),
        (lambda: conformal(nn.Identity()).fit([{"x": X, "y": Y, "weights": Y}]), "for the loss"),
        (lambda: conformal(nn.Identity())(X), "not fitted"),
        (
            lambda: conformal(nn.Identity(), cp.CQR(), calibrator=cp.PlattScaling()),
            "for classifiers",
        ),
        (lambda: conformal(nn.Identity(), head=cp.QuantileHead()), "needs the CQR score"),
        (lambda: cp.ConformalModel(nn.Identity(), cp.LAC()), "such as SplitConformal"),
        (
            lambda: conformal(nn.Identity()).fit(
                [(X, Y)], batch_fn=lambda b: {"inputs": b[0], "target": b[1], "group": b[1]}
            ),
            "unknown keys",
        ),
        (
            lambda: with_head().fit(
                DataLoader(Subset(ROWS, range(99))), head_loader=DataLoader(ROWS)
            ),
            "guarantee false",
        ),
    ],
)
def test_refusals_name_the_cause(action, message):
    with pytest.raises((ValueError, TypeError, cp.NotFittedError), match=message):
        action()
