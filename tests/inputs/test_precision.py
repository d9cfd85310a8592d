"""A fit at one precision holds at another."""

import io

import pytest
import torch
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import SIGMAS, covered
from tests.support.data import calibrated_logits, dense_logits, multilabel_logits, seeded

N = 20_000
#: Chance moves a coverage of 0.9 by this much, with N samples on either side.
CHANCE = SIGMAS * (2 * 0.09 / N) ** 0.5
SCORES = {"LAC": cp.LAC, "APS": cp.APS, "RAPS": cp.RAPS, "SAPS": cp.SAPS, "PAS": cp.PAS}
CASTS = {
    "float32": lambda logits: logits,
    "bfloat16": torch.Tensor.bfloat16,
    "float16": torch.Tensor.half,
    "widened": lambda logits: logits.bfloat16().float(),
}


def coverage(rule, logits, labels, fit, serve):
    rule.fit(CASTS[fit](logits[:N]), labels[:N])
    return float(covered(rule(CASTS[serve](logits[N:])), labels[N:]).float().mean())


@pytest.mark.parametrize("offset", [15, 20, 40, -80])
@pytest.mark.parametrize("name", SCORES)
def test_both_directions_keep_the_coverage(name, offset):
    logits, labels = calibrated_logits(2 * N)
    # Tied classes enter a set together, which at a step of 0.5 covers about 0.01 more.
    ties = 0.015 * abs(offset) / 80
    for fit, serve in (("bfloat16", "float32"), ("float32", "bfloat16")):
        found = coverage(cp.SplitConformal(SCORES[name]()), logits + offset, labels, fit, serve)
        assert 0.9 - CHANCE <= found <= 0.9 + CHANCE + ties


@pytest.mark.parametrize(
    ("fit", "serve"),
    [("widened", "float32"), ("float32", "widened"), ("float16", "bfloat16")],
)
@pytest.mark.parametrize("offset", [20, -80])
def test_other_pairs_of_precisions(fit, serve, offset):
    logits, labels = calibrated_logits(2 * N)
    found = coverage(cp.SplitConformal(cp.APS()), logits + offset, labels, fit, serve)
    assert 0.9 - CHANCE <= found <= 0.915 + CHANCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("classes", [1, 2, 10])
@pytest.mark.parametrize("calibrator", [None, cp.TemperatureScaling, cp.PlattScaling])
def test_a_16_bit_fit_gives_finer_outputs_the_sets_of_their_rounding(calibrator, classes, dtype):
    logits, labels = calibrated_logits(2000, classes)
    logits = logits if classes == 1 else logits - 80
    options = {"calibrator": calibrator and calibrator()}
    wrapped = cp.ConformalModel(nn.Identity(), cp.SplitConformal(cp.APS()), **options)
    wrapped.fit([(logits[:1000].to(dtype), labels[:1000])], progress=False)
    result, expected = wrapped(logits[1000:]), wrapped(logits[1000:].to(dtype))["sets"]
    assert torch.equal(result["sets"], expected)
    assert torch.equal(wrapped(logits[1000:1001])["sets"], expected[:1])
    unrounded = wrapped.calibrator(logits[1000:]) if calibrator else logits[1000:]
    assert torch.equal(result["logits"], unrounded)


def tied_logits(kind):
    generator = seeded(0)
    if kind == "two classes":
        return calibrated_logits(2 * N, 2)
    if kind == "mirrored":
        gap, labels = calibrated_logits(2 * N, 1)
        return torch.stack([-gap, gap], dim=1) / 2, labels
    logits = calibrated_logits(6, 5, 2.0)[0][torch.randint(6, (2 * N,), generator=generator)]
    return logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


@pytest.mark.parametrize("offset", [0, 20, 40, -80])
@pytest.mark.parametrize("kind", ["two classes", "mirrored", "six inputs"])
@pytest.mark.parametrize("name", ["LAC", "APS", "SAPS"])
def test_outputs_that_tie_in_16_bits_are_covered(name, kind, offset):
    logits, labels = tied_logits(kind)
    rule = cp.SplitConformal(SCORES[name]())
    found = coverage(rule, logits + offset, labels, "float32", "bfloat16")
    ties_are_rare = offset == 0 and kind != "six inputs"
    assert 0.9 - CHANCE <= found <= (0.91 + CHANCE if ties_are_rare else 1)


@pytest.mark.parametrize("fit_rounded", [True, False])
def test_autocast_on_either_side_of_a_calibrator(fit_rounded):
    logits, labels = calibrated_logits(2 * N)
    net = nn.Linear(10, 10)
    net.weight.data, net.bias.data = 2 * torch.eye(10), torch.full((10,), 20.0)
    rule = cp.SplitConformal(cp.APS())
    wrapped = cp.ConformalModel(net, rule, calibrator=cp.TemperatureScaling())
    with torch.autocast("cpu", torch.bfloat16, enabled=fit_rounded):
        wrapped.fit([(logits[:N], labels[:N])], progress=False)
    with torch.autocast("cpu", torch.bfloat16, enabled=not fit_rounded):
        found = wrapped.evaluate([(logits[N:], labels[N:])], progress=False)["coverage"]
    assert found == pytest.approx(0.9, abs=1.1 * CHANCE + 0.004)


@pytest.mark.parametrize(("fit", "serve"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_pixels_and_labels(fit, serve):
    logits, labels = dense_logits(4000)
    rule = cp.RiskControl(cp.APS(), cp.miscoverage_rate)
    rule.fit(CASTS[fit](logits[:2000] + 20), labels[:2000])
    missed = cp.miscoverage_rate(rule(CASTS[serve](logits[2000:] + 20)), labels[2000:])
    assert float(missed.mean()) == pytest.approx(0.1, abs=CHANCE)
    logits, target = multilabel_logits(2 * N)
    rule = cp.SplitConformal(cp.MultiLabel()).fit(CASTS[fit](logits[:N]), target[:N])
    hits = covered(rule(CASTS[serve](logits[N:])), target[N:])[target[N:].any(1)]
    assert float(hits.float().mean()) == pytest.approx(0.9, abs=CHANCE)


def test_intervals_allow_for_a_rounded_prediction():
    prediction = 300 + 20 * torch.randn(2 * N, generator=seeded(0))
    target = prediction + 0.5 * torch.randn(2 * N, generator=seeded(1))
    rule = cp.SplitConformal(cp.Residual()).fit(prediction[:N], target[:N])
    exact, rounded = (rule(cast(prediction[N:])) for cast in (torch.clone, torch.Tensor.bfloat16))
    assert covered(rounded, target[N:])[covered(exact, target[N:])].all()


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize(("fit", "serve"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_the_sets_are_the_same_in_every_form(fit, serve, classes):
    logits, labels = calibrated_logits(3000, classes)
    wrapped = cp.ConformalModel(nn.Identity(), cp.SplitConformal(cp.APS()))
    wrapped.fit([(CASTS[fit](logits[:2000] - 80), labels[:2000])], progress=False)
    new = CASTS[serve](logits[2000:] - 80)
    sets = wrapped(new)["sets"]
    assert torch.equal(torch.cat([wrapped(one)["sets"] for one in new[:30].split(1)]), sets[:30])
    assert torch.equal(wrapped.rule.p_values(new) > 0.1, sets)
    torch.save(wrapped.state_dict(), file := io.BytesIO())
    loaded = cp.ConformalModel(nn.Identity(), cp.SplitConformal(cp.APS()))
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(loaded(new)["sets"], sets)
    assert torch.equal(torch.export.export(wrapped, (new,)).module()(new)["sets"], sets)


def test_round_numbers_are_not_taken_for_16_bits():
    logits = torch.randint(-8, 8, (500, 3), generator=seeded(0)) / 2
    rule = cp.SplitConformal(cp.LAC()).fit(logits, logits.argmax(1))
    new = calibrated_logits(5000, 3)[0] + 40
    assert torch.equal(rule(new), cp.LAC().region(new, rule.thresholds[0]))
