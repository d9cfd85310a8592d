"""Scores against their definitions, written out by brute force."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchcp_lite as cp
from tests.support.assertions import assert_coverage, covered
from tests.support.data import calibrated_logits, noisy_line

X, MEAN, STD, Y = noisy_line(200)

# Small integer masses give many ties, and some zeros.
masses = st.lists(st.integers(0, 4), min_size=2, max_size=7).filter(any)


def above(p, k):
    return sum(q for q in p if q > p[k])


def rank(p, k):
    return 1 + sum(q > p[k] for q in p)


DEFINITIONS = {
    "LAC": (cp.LAC(), lambda p, k, u: 1 - p[k]),
    "APS": (cp.APS(), lambda p, k, u: above(p, k) + u * p[k]),
    "APS-1": (cp.APS(randomized=False), lambda p, k, u: above(p, k) + p[k]),
    "RAPS": (
        cp.RAPS(0.1, 2),
        lambda p, k, u: above(p, k) + u * p[k] + 0.1 * max(0, rank(p, k) - 2),
    ),
    "SAPS": (
        cp.SAPS(0.3),
        lambda p, k, u: u * p[k] if rank(p, k) == 1 else max(p) + 0.3 * (rank(p, k) - 2 + u),
    ),
}


@pytest.mark.parametrize("name", DEFINITIONS)
@given(masses, st.sampled_from([0.125, 0.5, 0.8]))
def test_scores_and_regions_follow_the_definition(name, mass, u):
    score, definition = DEFINITIONS[name]
    p, count = [m / sum(mass) for m in mass], len(mass)
    logits, draws = cp.to_logits(torch.tensor([p] * count)), torch.full((count,), u)
    expected = torch.tensor([definition(p, k, u) for k in range(count)], dtype=torch.float64)
    expected[torch.tensor(p) == 0] = math.inf
    scores = score(logits, torch.arange(count), draws)
    published = score.published(scores)
    torch.testing.assert_close(published, expected, atol=1e-6, rtol=0)
    regions = expected[None] <= expected[:, None] + 1e-9
    # The same probabilities, rounded differently, through the per-row and the per-class paths.
    for threshold in (scores[:, None], scores[:, None].expand(-1, count)):
        assert torch.equal(score.region(logits + 3, threshold, draws), regions)


@given(masses, st.integers(1, 19))
def test_include_last_adds_classes_until_the_mass_is_reached(mass, twentieths):
    p, limit = [m / sum(mass) for m in mass], twentieths / 20
    region = cp.APS(include_last=True).region(cp.to_logits([p]), limit - 1)
    assert region[0].tolist() == [above(p, k) < limit - 1e-9 for k in range(len(p))]


EASY = [[0.95, 0.02, 0.03], [0.90, 0.05, 0.05], [0.85, 0.10, 0.05]]
LAC_ROWS = [[0.15, 0.6, 0.25], [0.15, 0.55, 0.3], [0.2, 0.5, 0.3], [0.15, 0.45, 0.4], [0.15, 0.4, 0.45], [0.25, 0.35, 0.4], [0.2, 0.45, 0.35]]  # fmt: skip  # noqa: E501
APS_ROWS = [[0.05, 0.85, 0.1], [0.05, 0.8, 0.15], [0.05, 0.75, 0.2], [0.1, 0.75, 0.15], [0.25, 0.4, 0.35], [0.1, 0.3, 0.6], [0.15, 0.3, 0.55]]  # fmt: skip  # noqa: E501


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("score", "rows", "threshold", "new"),
    [
        (cp.LAC(), LAC_ROWS, 0.65, [0.05, 0.35, 0.60]),
        (cp.APS(randomized=False), APS_ROWS, 0.95, [0.05, 0.45, 0.50]),
        (cp.APS(randomized=False, include_last=True), APS_ROWS, 0.95, [0.05, 0.45, 0.50]),
    ],
)
def test_worked_examples(score, rows, threshold, new, dtype):
    logits = cp.to_logits(torch.tensor(EASY + rows, dtype=dtype))
    rule = cp.SplitConformal(score).fit(logits, [0, 0, 0, 1, 1, 1, 1, 2, 2, 2])
    assert float(rule.threshold) == pytest.approx(threshold)
    assert rule(cp.to_logits(torch.tensor([new], dtype=dtype))).tolist() == [[False, True, True]]


@pytest.mark.parametrize("factor", [12, 50])
@pytest.mark.parametrize("score", [cp.LAC(), cp.APS(), cp.RAPS()])
def test_saturated_softmax_keeps_sets_small(score, factor):
    logits, labels = calibrated_logits(8000)
    rule = cp.SplitConformal(score, 0.05).fit(factor * logits[:4000], labels[:4000])
    sets = rule(factor * logits[4000:])
    assert 2 < sets.sum(1).float().mean() < 4
    assert_coverage(covered(sets, labels[4000:]), 4000, 0.05)


def test_deterministic_aps_resolves_the_mass_that_is_left():
    logits, labels = calibrated_logits(2000)
    log_p = (50 * logits).double().log_softmax(1)
    left = log_p[:, None, :].masked_fill(log_p[:, None, :] >= log_p[:, :, None], -math.inf)
    scores = -left.logsumexp(-1)
    threshold = scores[torch.arange(1000), labels[:1000]].kthvalue(951).values
    rule = cp.SplitConformal(cp.APS(randomized=False), 0.05).fit(50 * logits[:1000], labels[:1000])
    assert torch.equal(rule(50 * logits[1000:]), scores[1000:] <= threshold)


def test_lac_resolves_thresholds_among_top_classes_that_round_to_one():
    logits, labels = calibrated_logits(8000, 2, 10.0)
    rule = cp.SplitConformal(cp.LAC(), 0.4).fit(30 * logits[:4000], labels[:4000])
    assert_coverage(covered(rule(30 * logits[4000:]), labels[4000:]), 4000, 0.4)


@pytest.mark.parametrize("score", [cp.LAC(), cp.APS(False), cp.RAPS(0.1, 1, False)])
@pytest.mark.parametrize("alpha", [0.1, 0.3, 0.5])
def test_ties_in_steps_of_a_tenth_are_inside(score, alpha):
    probs = torch.distributions.Multinomial(10, torch.tensor([0.5, 0.3, 0.2])).sample([200]) / 10
    labels, logits = torch.multinomial(probs, 1)[:, 0], cp.to_logits(probs)
    sets = cp.SplitConformal(score, alpha).fit(logits, labels)(logits.flip(1) + 1).flip(1)
    assert covered(sets, labels).sum() >= math.ceil(201 * (1 - alpha))


@pytest.mark.parametrize("score", [cp.LAC(), cp.APS(), cp.RAPS(), cp.SAPS()])
def test_chunks_do_not_change_the_answer(score):
    (logits, labels), u = calibrated_logits(700, 500), torch.rand(700)
    parts = [slice(0, 100), slice(100, 700)]
    scores = score(logits, labels, u)
    torch.testing.assert_close(
        scores, torch.cat([score(logits[s], labels[s], u[s]) for s in parts])
    )
    sets = score.region(logits, scores.median(), u)
    assert torch.equal(sets, score.entry_thresholds(logits, u) <= scores.median())


def test_a_single_logit_is_two_classes_even_at_infinity():
    logit = torch.tensor([-math.inf, -1.0, 2.0, math.inf])
    expected = [[True, False], [True, True], [False, True], [False, True]]
    for output in (logit, logit[:, None]):
        assert cp.LAC().region(output, -math.log(0.2)).tolist() == expected


def test_raps_tunes_its_penalty_on_rows_apart_from_the_threshold():
    logits, labels = calibrated_logits(6000, 100, 2.5)
    shared = cp.RAPS("auto", k_reg=2)
    rule = cp.SplitConformal(shared).fit(2 * logits[:2000], labels[:2000])
    sets = rule(2 * logits[2000:])
    assert rule.cells.counts[0] == 1500
    assert not shared.fitted
    assert_coverage(covered(sets, labels[2000:]), 1500)
    fresh = cp.SplitConformal(cp.RAPS("auto", k_reg=2))
    fresh.load_state_dict(rule.state_dict())
    assert fresh.score.tuned_penalty == rule.score.tuned_penalty


def test_raps_tunes_to_sets_no_larger_than_a_fixed_penalty_gives():
    (logits, labels), u = calibrated_logits(499, 100, 2.5), torch.rand(499)
    tuned = cp.RAPS("auto", k_reg=2)
    tuned.tune(logits / 2, labels, 0.1, u)

    def size(score):
        return score.region(logits / 2, score(logits / 2, labels, u).kthvalue(450).values, u).sum()

    assert size(tuned) <= min(size(cp.RAPS(penalty, 2)) for penalty in (0, 0.01, 0.5))
    assert size(tuned) < max(size(cp.RAPS(penalty, 2)) for penalty in (0, 0.01, 0.5))


def test_regression_scores_follow_their_definitions():
    y = torch.tensor([0.0, 3.0, 10.0])
    band = torch.tensor([[1.0, 4.0]] * 3)
    assert cp.Residual()(torch.ones(3, 1), y).tolist() == [1, 2, 9]
    assert cp.CQR()(band, y).tolist() == [1, -1, 6]
    assert cp.CQR(symmetric=False)(band, y[:, None]).tolist() == [[1, -4], [-2, -1], [-9, 6]]
    for spread, value in [
        ("std", 2),
        ("variance", 4),
        ("log_std", math.log(2)),
        ("log_variance", math.log(4)),
    ]:
        scores = cp.ScaledResidual(spread)(torch.tensor([[1.0, value]] * 3), y)
        assert scores.tolist() == pytest.approx([0.5, 1, 4.5])


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_negative_threshold_never_crosses_an_interval(symmetric):
    y = torch.tensor([-1.0, 1.0] * 20)
    rule = cp.SplitConformal(cp.CQR(symmetric)).fit(torch.tensor([[-5.0, 5.0]] * 40), y)
    assert rule(torch.tensor([[-1.0, 1.0]])).tolist() == [[0, 0]]


def test_asymmetric_cqr_bounds_each_tail():
    y, band = torch.empty(24000).exponential_(), torch.tensor([[0.0, 2.0]]).expand(24000, 2)
    intervals = cp.SplitConformal(cp.CQR(symmetric=False)).fit(band[:4000], y[:4000])(band[4000:])
    assert_coverage(y[4000:] >= intervals[:, 0], 4000, 0.05)
    assert_coverage(y[4000:] <= intervals[:, 1], 4000, 0.05)


@pytest.mark.parametrize("kind", ["Residual", "CQR", "asymmetric"])
def test_several_targets_alone_and_jointly(kind):
    y = torch.randn(12000, 3) * torch.tensor([1.0, 100.0, 0.01])
    output = torch.zeros(12000, 3) if kind == "Residual" else torch.zeros(12000, 3, 2)

    def intervals(joint):
        score = (
            cp.Residual(joint=joint) if kind == "Residual" else cp.CQR(kind == "CQR", joint=joint)
        )
        return cp.SplitConformal(score).fit(output[:4000], y[:4000])(output[4000:])

    apart, joint = covered(intervals(False), y[4000:]), intervals(True)
    for column in apart.T:
        assert_coverage(column, 4000)
    assert apart.all(1).float().mean() < 0.76
    assert_coverage(covered(joint, y[4000:]).all(1), 3000)
    # Three independent normals are jointly covered at 90% by ±2.11 of each one's own scale.
    torch.testing.assert_close(joint[0, :, 1] / y.std(0), torch.full((3,), 2.11), atol=0.3, rtol=0)


def test_targets_keep_their_precision_beside_a_half_precision_model():
    y = 1e9 + 0.001 * torch.arange(1, 20, dtype=torch.float64)
    output = torch.zeros(19, dtype=torch.bfloat16)
    intervals = cp.SplitConformal(cp.Residual()).fit(output, y)(output)
    assert float(intervals[0, 1]) == pytest.approx(1e9 + 0.018, abs=1e-5)


def test_a_residual_tie_is_inside_however_it_was_rounded():
    prediction = torch.arange(100) / 10
    y = prediction + 0.3
    assert covered(cp.Residual().region(prediction, 0.3), y).all()


@pytest.mark.parametrize(
    ("score", "output", "target", "message"),
    [
        (cp.Residual(), torch.zeros(20, 3), torch.arange(20) % 3, "class logits, use the LAC"),
        (cp.Residual(), torch.zeros(20), torch.zeros(20, 3), r"expected \(20,\)"),
        (cp.CQR(), torch.randn(20, 2), torch.arange(20) % 2, "seems to be class logits"),
        (cp.CQR(), torch.zeros(20), torch.zeros(20), "QuantileHead"),
        (cp.CQR(), torch.zeros(20, 3, 2), torch.zeros(20), r"expected \(20, 3\)"),
        (cp.ScaledResidual(), -torch.ones(20, 2), torch.zeros(20), "log_variance"),
        (cp.LAC(), *noisy_line(20)[1::2], "fractional.*Residual"),
        (cp.LAC(), torch.full((20, 3), math.inf), torch.zeros(20), "softmax is undefined"),
    ],
)
def test_a_score_that_does_not_fit_the_output_is_refused(score, output, target, message):
    with pytest.raises(ValueError, match=message):
        cp.SplitConformal(score).fit(output, target)


def test_a_score_whose_regions_do_not_follow_it_is_refused():
    class Halved(cp.LAC):
        def forward(self, output, target, u=None):
            return super().forward(output, target, u) / 2

    class Shrunk(cp.Residual):
        def forward(self, output, target, u=None):
            return super().forward(output, target, u) / 2

    for score, rows in ((Halved(), calibrated_logits(99)), (Shrunk(), (MEAN, Y))):
        for rule in (cp.SplitConformal(score), cp.RiskControl(score, cp.miscoverage_rate)):
            with pytest.raises(ValueError, match="To change a score, define"):
                rule.fit(*rows)
