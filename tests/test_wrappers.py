"""The wrappers: what they read, what they leave alone, and which rows go where."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import torchcp_lite as cp

from .data import (
    assert_coverage,
    assert_same_state,
    calibrated_logits,
    covered,
    dense_logits,
    loader,
    multilabel_logits,
)
from .modules import class_rows, classifier_net

X, Y = class_rows(300, 0)


def conformal(model, score=None, **options):
    return cp.ConformalModel(model, cp.SplitConformal(score or cp.LAC()), **options)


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


class Spy(cp.TemperatureScaling):
    """Keeps T at 1, and notes the rows that it was shown by their first logit."""

    def learn(self, data):
        self.shown = set(data.values[:, 0, 0].tolist())
        self.store(inverse=torch.tensor(1.0))


class Reshuffling:
    def __init__(self, *tensors):
        self.tensors, self.passes = tensors, 0

    def __iter__(self):
        self.passes += 1
        order = torch.randperm(
            len(self.tensors[0]), generator=torch.Generator().manual_seed(self.passes)
        )
        return iter(loader(*(tensor[order] for tensor in self.tensors)))


@pytest.mark.parametrize(
    ("make", "max_values", "learnt", "scored"),
    [
        (loader, 10**6, 200, 800),
        (loader, 1000, 100, 900),
        (lambda *t: loader(*t, shuffle=True), 1000, 100, 900),
        (Reshuffling, 1000, 50, 50),
        (lambda *t: iter(loader(*t)), 1000, 50, 50),
    ],
)
def test_no_row_both_learns_and_sets_the_threshold(make, max_values, learnt, scored, recwarn):
    logits, labels = calibrated_logits(1000)
    labels, order = labels.sort()
    logits, spy = logits[order], Spy()
    wrapped = conformal(nn.Identity(), calibrator=spy).fit(
        make(logits, labels), max_values=max_values
    )
    kept = wrapped.rule.cells.scores[:-2]  # the last two stand for new rows
    nearest = (cp.LAC()(logits, labels) / kept[:, None]).log().abs().argmin(1)
    in_threshold = torch.zeros(1000, dtype=torch.bool).index_fill(0, nearest, True)
    assert len(kept) == scored
    in_lessons = torch.tensor([value in spy.shown for value in logits[:, 0].tolist()])
    assert (in_lessons.sum(), in_threshold.sum()) == (learnt, scored)
    assert not (in_lessons & in_threshold).any()
    assert len(labels[in_lessons].unique()) >= 9  # though the stream is sorted by class
    assert any("same order" in str(w.message) for w in recwarn) == (scored == 50)


def test_a_calibrator_that_does_not_learn_costs_no_rows():
    logits, labels = calibrated_logits(200, 1)
    wrapped = conformal(nn.Identity(), calibrator=cp.UndersamplingCorrection(0.2))
    assert wrapped.fit(loader(logits, labels)).rule.cells.counts[0] == 200
    assert {key: value.shape for key, value in wrapped(logits).items()} == {
        "logits": (200,), "probs": (200,), "sets": (200, 2),
    }  # fmt: skip


def test_coverage_holds_with_a_calibrator_that_overfits():
    logits, labels = calibrated_logits(20400, 20)
    wrapped = conformal(nn.Identity(), calibrator=cp.IsotonicCalibration())
    wrapped.fit(loader(logits[:400], labels[:400]))
    assert_coverage(covered(wrapped(logits[400:])["sets"], labels[400:]), 200)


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


class TwoInputs(nn.Module):
    def forward(self, left, right):
        return left + right


class Squeezing(nn.Module):
    def forward(self, x):
        return x.squeeze()


@pytest.mark.parametrize(
    ("model", "pack", "batch_fn"),
    [
        (nn.Identity(), lambda z, y: {"image": z, "label": y}, None),
        (nn.Identity(), lambda z, y: {"inputs": z, "target": y}, None),
        (nn.Identity(), lambda z, y: (z.numpy(), y.tolist()), None),
        (nn.Identity(), lambda z, y: (y, "path", z), lambda b: (b[2], b[0])),
        (Squeezing(), lambda z, y: (z, y), None),
        (TwoInputs(), lambda z, y: ((z, 0 * z), y), None),
        (TwoInputs(), lambda z, y: {"right": z, "left": 0 * z, "labels": y}, None),
    ],
)
@pytest.mark.parametrize("classes", [1, 4])
def test_usual_batches_are_read_with_a_last_batch_of_one_row(model, pack, batch_fn, classes):
    logits, labels = calibrated_logits(41, classes)
    batches = [pack(*batch) for batch in loader(logits, labels, batch_size=20)]
    wrapped = conformal(model).fit(batches, batch_fn=batch_fn)
    assert wrapped.rule.threshold == cp.SplitConformal(cp.LAC()).fit(logits, labels).threshold


def test_numpy_inputs_are_taken_at_prediction_too():
    wrapped = conformal(classifier_net()).fit([(X.numpy(), Y.numpy())])
    torch.testing.assert_close(wrapped(X.numpy()), wrapped(X))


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


def test_a_failed_fit_names_the_row_and_leaves_the_earlier_fit():
    logits, labels = calibrated_logits(300)
    wrapped = conformal(nn.Identity(), calibrator=cp.TemperatureScaling()).fit(
        loader(logits, labels)
    )
    before, bad = wrapped(logits), logits.clone()
    bad[[250, 290], 0] = math.nan
    with pytest.raises(ValueError, match=r"NaN in 2 samples \(the first is sample 250\)"):
        wrapped.fit(loader(bad, labels))
    for row in (298, 299):  # whichever stage gets it
        with pytest.raises(ValueError, match=f"first is sample {row}"):
            wrapped.fit(loader(2 * logits, labels.index_fill(0, torch.tensor(row), 10)))
    torch.testing.assert_close(wrapped(logits), before, rtol=0, atol=0)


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
        (lambda: conformal(nn.Identity()).fit(ROWS), "Wrap a data set in a DataLoader"),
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


@pytest.mark.parametrize(
    ("make", "score", "rows", "left"),
    [
        (cp.TemperatureScaling, cp.LAC(), 3000, 2400),
        (cp.TemperatureScaling, cp.LAC(), 300, 200),
        (cp.TemperatureScaling, cp.LAC(), 120, 60),
        (cp.TemperatureScaling, cp.RAPS("auto"), 3000, 2250),
        (lambda: cp.Chain([cp.TemperatureScaling()]), cp.LAC(), 3000, 2400),
        (lambda: cp.Chain([cp.TemperatureScaling(), cp.PlattScaling()]), cp.LAC(), 3000, 1500),
    ],
)
def test_each_learner_takes_the_share_that_it_needs(make, score, rows, left):
    wrapped = cp.ConformalModel(nn.Identity(), cp.SplitConformal(score), calibrator=make())
    assert wrapped.fit([calibrated_logits(rows, 4)]).rule.fit_metadata["rows"] == left


def test_the_warning_on_scant_classes_mentions_the_split():
    rule, batch = cp.SplitConformal(cp.LAC(), by_class=True), calibrated_logits(600, 60)
    with pytest.warns(cp.CalibrationWarning, match="Another 120 samples went to.*learn_share"):
        cp.ConformalModel(nn.Identity(), rule, calibrator=cp.TemperatureScaling()).fit([batch])
