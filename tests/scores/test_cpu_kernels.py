"""The CPU's short cuts against the formulas in float64, on logits of every kind."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

import torchcp_lite as cp
from tests.support.data import calibrated_logits
from torchcp_lite._math import arrays, ties
from torchcp_lite.scores import cpu_kernels
from torchcp_lite.scores.kernels import logit_sizes

SCORES = {
    "LAC": cp.LAC,
    "APS": cp.APS,
    "APS-deterministic": lambda: cp.APS(randomized=False),
    "RAPS": cp.RAPS,
    "RAPS-steep": lambda: cp.RAPS(0.2, 1),
}
KINDS = {
    "usual": lambda z: 5 * z,
    "flat": lambda z: 0.3 * z,
    "confident": lambda z: 9 * z + 25 * (z == z.amax(1, keepdim=True)),
    "far apart": lambda z: 60 * z,
    "offset": lambda z: 5 * z - 130,
    "tied": lambda z: (4 * z).round(),
    "masked": lambda z: (5 * z).masked_fill((z < -0.5) & (z < z.amax(1, keepdim=True)), -math.inf),
    "smoothed": lambda z: (5 * z).clamp(min=7) + 0.01 * z,
    "mixed": lambda z: z * torch.linspace(2, 12, len(z))[:, None],
    "float64": lambda z: 5 * z.double(),
    "by column": lambda z: (5 * z).T.contiguous().T,
}


def drawn(kind, rows, classes):
    logits = KINDS[kind](torch.randn(rows, classes))
    labels = torch.multinomial((logits / 1.5).softmax(1), 1)[:, 0]
    return logits, labels, torch.rand(rows).double()


def formula(score, logits, u):
    return score.all_scores(logits.double(), u[:, None] if score.randomized else 1 + 0 * u[:, None])


@pytest.mark.slow
@pytest.mark.parametrize("classes", [6, 600])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", SCORES)
def test_scores_and_sets_are_those_of_the_formula(name, kind, classes):
    score, (logits, labels, u) = SCORES[name](), drawn(kind, 260, classes)
    exact = formula(score, logits, u)
    own = exact.gather(1, labels[:, None])[:, 0]
    torch.testing.assert_close(score(logits, labels, u), own, rtol=3e-5, atol=0)
    entries = score.entry_thresholds(logits, u)
    for threshold in (*own.sort().values[[5, 130, 234, 258]].tolist(), math.inf, -math.inf):
        near = 3e-6 * abs(threshold) if math.isfinite(threshold) else 0
        near += 1e-6 * name.startswith("RAPS")  # there the threshold may be a difference near 0
        lowest = logits.where(entries <= threshold + near, math.inf).amin(1, keepdim=True)
        outside = logits < lowest - 1.1 * ties.gap_error(logit_sizes(logits))  # not even a near tie
        rows = zip(logits[:12].split(1), u[:12].split(1), strict=True)
        alone = torch.cat([score.region(row, threshold, draw) for row, draw in rows])
        for sets in (score.region(logits, threshold, u), alone):
            assert sets[exact[: len(sets)] <= threshold].all()
            assert sets[entries[: len(sets)] < threshold - near].all()
            assert not sets[outside[: len(sets)]].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [cp.APS, cp.RAPS])
@pytest.mark.parametrize("include_last", [False, True])
def test_sorting_the_likeliest_classes_gives_the_sets_of_sorting_all(
    make, include_last, kind, monkeypatch
):
    score, (logits, labels, u) = make(include_last=include_last), drawn(kind, 100, 600)
    logits[0, 3], logits[1, 5], logits[2] = math.nan, math.inf, -math.inf
    levels = score(logits[3:], labels[3:], u[3:]).sort().values[[10, 60, 90]]
    thresholds = [*levels, levels[torch.arange(100) % 3, None], -1e-30, 0.0]
    found = [score.region(logits, threshold, u) for threshold in thresholds]
    monkeypatch.setattr(cpu_kernels, "_MANY_CLASSES", 10**6)
    for sets, threshold in zip(found, thresholds, strict=True):
        assert sets[:3].all()
        assert (sets != score.region(logits, threshold, u)).sum() <= 1  # one may be on the edge


@pytest.mark.filterwarnings("ignore:Every calibration sample has")
def test_a_top_class_that_scores_nearly_nothing_is_judged_precisely():
    margins = torch.arange(5.0, 60)
    logits = torch.stack([margins, 0 * margins, 0 * margins - 1], dim=1)
    for level in (8.5, 15.5, 40.5):
        fitted_on = torch.tensor([[level, 0, -1]]).expand(30, -1)
        rule = cp.SplitConformal(cp.LAC()).fit(fitted_on, torch.zeros(30, dtype=torch.long))
        for sets in (rule(logits), torch.cat([rule(row) for row in logits.split(1)])):
            assert torch.equal(sets[:, 0], margins > level)
            assert not sets[:, 1:].any()


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_row_without_a_softmax_is_refused_at_fit(name, bad):
    logits, labels = calibrated_logits(300, 5)
    logits[[7, 290], slice(None) if bad < 0 else 4] = bad
    labels[7], labels[290] = 4, 0
    with pytest.raises(ValueError, match=r"2 samples \(the first is sample 7\)"):
        cp.SplitConformal(SCORES[name]()).fit(logits, labels)


@pytest.mark.parametrize("rows", [0, 1, 40])
@pytest.mark.parametrize("allow_empty", [False, True])
@pytest.mark.parametrize("name", SCORES)
def test_the_plain_call_follows_each_new_fit(name, allow_empty, rows):
    (logits, labels), u = calibrated_logits(200, 7), torch.rand(rows)
    rule, other = (cp.SplitConformal(SCORES[name](), 0.6, allow_empty=allow_empty) for _ in "ab")

    def check(rule, new):  # an array and a level both take the long way
        assert torch.equal(
            rule(new.clone().requires_grad_(), u=u), rule(new.numpy(), u=u, alpha=0.6)
        )

    with pytest.raises(cp.NotFittedError):
        rule(logits[:rows])
    check(rule.fit(logits, labels), logits[:rows])
    rule.load_state_dict(other.fit(logits[:, :3], labels % 3).state_dict())
    with torch.inference_mode():  # its tensors then count no writes
        served = pickle.loads(pickle.dumps(rule))
    for twin in (rule, copy.deepcopy(rule), served):
        check(twin, logits[:rows, :3])
    rule.thresholds.fill_(math.inf)  # as DDP's broadcast of buffers writes
    assert rule(logits[:rows, :3]).all()
    with pytest.raises(ValueError, match="fit saw 3"):
        rule(logits[:rows])
    for name, extra in (
        ("groups", torch.zeros(200, dtype=torch.long)),
        ("weights", torch.ones(200)),
    ):
        with pytest.raises(ValueError, match=f"fitted with {name}"):
            rule.fit(logits, labels, **{name: extra})(logits[:rows])


@pytest.mark.filterwarnings("ignore:alpha is the miss rate")
def test_the_plain_call_notices_a_changed_score_and_honours_a_region_of_its_own():
    class Everything(cp.LAC):
        def region(self, output, threshold, u=None):
            return torch.ones_like(output, dtype=torch.bool)

    logits, labels = calibrated_logits(200, 7)
    assert cp.SplitConformal(Everything(), 0.9).fit(logits, labels)(logits[:1]).all()
    rule = cp.SplitConformal(cp.RAPS()).fit(logits, labels)
    rule(logits[:1])
    rule.score.penalty = 0.5
    with pytest.raises(cp.StaleCalibrationError):
        rule(logits[:1])


@pytest.mark.parametrize("kind", KINDS)
def test_numpy_has_nothing_to_warn_of(kind):
    logits, labels, _ = drawn(kind, 60, 600)
    with np.errstate(all="raise"):
        for make in SCORES.values():
            rule = cp.SplitConformal(make()).fit(logits, labels)
            assert rule(logits).any()
            rule(logits[:1])


@pytest.mark.parametrize("classes", [6, 600])
@pytest.mark.parametrize("rows", [1, 300])
def test_lac_leaves_the_callers_buffer_resizable_and_reads_a_negated_view(rows, classes):
    logits, labels, _ = drawn("usual", 300, classes)
    buffer = logits[:rows].clone()
    rule = cp.SplitConformal(cp.LAC()).fit(logits, labels)
    sets = rule(buffer)
    assert torch.equal(rule(torch.complex(buffer, -buffer).conj().imag), sets)
    for tensor in (logits, buffer):
        assert tensor.resize_(400, classes).shape == (400, classes)


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.filterwarnings("ignore:alpha is the miss rate")
def test_sets_stay_on_the_cpu_under_another_default_device(name):
    logits, labels = calibrated_logits(200, 7)
    rule = cp.SplitConformal(SCORES[name](), 0.9).fit(logits, labels)
    with torch.device("meta"):
        sets = torch.cat([rule(row) for row in logits.split(1)])
    assert 0 < sets.any(1).sum() < 200


@pytest.mark.filterwarnings("ignore:alpha is the miss rate")
def test_a_subclass_of_the_rule_takes_the_long_way():
    class Everything(cp.SplitConformal):
        def _region(self, output, threshold, u):
            return super()._region(output, threshold, u) | True

    logits, labels = calibrated_logits(200, 7)
    assert Everything(cp.LAC(), 0.9).fit(logits, labels)(logits).all()


@pytest.mark.parametrize("threshold", [-1.0, 0.0, 1e-20, 0.3, 40.0, math.inf])
def test_the_room_of_one_row_is_that_of_a_batch(threshold):
    for top, bottom in [(0.01, 0.0), (3.0, -4.0), (-50.0, -math.inf), (1e6, 0.0)]:
        size = ties.logit_size(*torch.tensor([top, bottom], dtype=torch.float64))
        expected = ties.highest_with_tolerance(threshold, ties.score_tolerance(size, False))
        assert ties.highest_for_one_sample(threshold, top, bottom) == pytest.approx(
            float(expected), 1e-12
        )


def test_many_floats_are_put_in_order_by_their_bits(monkeypatch):
    monkeypatch.setattr(arrays, "_HAS_RADIX_SORT", True)
    values = torch.randn(300_000).mul(10).round().numpy() * 1e-3
    values[:5] = [math.inf, -math.inf, -0.0, 1e-42, -3e38]
    for flat in (values, np.repeat(values, 2)[::2], values.astype(np.float64)):
        assert np.array_equal(flat[arrays.argsort_floats(flat)], np.sort(flat))
