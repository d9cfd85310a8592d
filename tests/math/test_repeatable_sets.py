"""The same input gets the same set, and coverage holds whether or not outputs repeat."""

import io
import subprocess
import sys

import onnxruntime
import pytest
import torch
from scipy import stats
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import assert_mean_between, covered
from tests.support.data import calibrated_logits, dense_logits, disturbed, seeded
from tests.support.stored import STORED_PARTS, loaded

pytestmark = pytest.mark.slow


class Falling(cp.ClassScore):
    """A user's own, whose score falls as the draw rises."""

    randomized = True

    def all_scores(self, logits, u):
        return -logits.softmax(1) * u


class Whole(cp.scores.SetScore):
    """A user's own that shares none of ClassScore's code, and would draw by itself."""

    randomized = True

    def entry_thresholds(self, output, u=None):
        u = torch.rand(output.shape[0]) if u is None else torch.as_tensor(u)
        return (u.reshape(-1, 1) - output.softmax(1)).double() - 1e-4

    def forward(self, output, target, u=None):
        return self.entry_thresholds(output, u).gather(1, target[:, None])[:, 0] + 1e-4

    def region(self, output, threshold, u=None):
        return self.entry_thresholds(output, u) <= threshold


def as_given(x, y):
    return lambda new: new


SCORES = {"APS": cp.APS, "RAPS": cp.RAPS, "SAPS": cp.SAPS, "falling": Falling, "whole": Whole}
RULES = {
    "split": cp.SplitConformal,
    "risk": lambda score: cp.RiskControl(score, cp.miscoverage_rate),
    "CV+": lambda score: cp.CVPlus(as_given, folds=2, score=score, progress=False),
    "adaptive": cp.AdaptiveConformal,
    "tracker": cp.QuantileTracker,
}


@pytest.mark.parametrize("classes", [4, 300])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("score", SCORES)
def test_a_row_gets_one_set_in_any_batch_and_the_generator_is_left_alone(score, rule, classes):
    (logits, labels), new = (
        calibrated_logits(300, classes),
        calibrated_logits(70, classes, seed=1)[0],
    )
    order, state = torch.randperm(70), torch.get_rng_state()
    fitted = RULES[rule](SCORES[score]()).fit(logits, labels)
    sets = fitted(new)
    assert torch.equal(fitted(new[order]), sets[order])
    assert torch.equal(torch.cat([fitted(row) for row in new.split(1)]), sets)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(fitted(new, u=0.0), fitted(new, u=1.0))


def test_full_conformal_sets_repeat_too():
    logits, labels = calibrated_logits(40, 3)
    method, state = (
        cp.FullConformal(as_given, cp.APS(), 0.3).fit(logits, labels),
        torch.get_rng_state(),
    )
    assert torch.equal(method(logits[:20]), method(logits[:20].flip(0)).flip(0))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_tokens_set_does_not_depend_on_the_rest_of_its_sequence():
    logits, labels = dense_logits(40, size=(9,))
    rule = cp.RiskControl(cp.APS(), cp.miscoverage_rate).fit(logits, labels)
    assert torch.equal(rule(logits[..., 2:6]), rule(logits)[..., 2:6])


def test_another_process_gives_the_same_sets(tmp_path):
    logits, labels = calibrated_logits(500, 5)
    rule = cp.SplitConformal(cp.APS()).fit(logits, labels)
    torch.save((logits, labels, rule(logits)), tmp_path / "rows.pt")
    code = (
        "import sys, torch, torchcp_lite as cp; z, y, sets = torch.load(sys.argv[1]);"
        "assert torch.equal(cp.SplitConformal(cp.APS()).fit(z, y)(z), sets)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "rows.pt"]).returncode == 0


@pytest.mark.parametrize("score", ["SAPS", "falling", "whole"])
def test_each_onnxruntime_session_gives_the_sets_of_torch(score, tmp_path):
    logits, labels = calibrated_logits(500, 5)
    wrapped = cp.ConformalModel(nn.Identity(), cp.SplitConformal(SCORES[score]()))
    wrapped.fit([(logits, labels)], progress=False).to_onnx(tmp_path / "model.onnx", logits[:3])
    new = calibrated_logits(2000, 5, seed=1)[0]
    for _ in range(2):
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        (sets,) = session.run(["sets"], {"input": new.numpy()})
        assert torch.equal(torch.from_numpy(sets), wrapped(new)["sets"])


@pytest.mark.parametrize("score", ["APS", "RAPS", "SAPS"])
def test_rounding_changes_next_to_no_set(score):
    rule = cp.SplitConformal(SCORES[score]()).fit(*calibrated_logits(1000))
    new = calibrated_logits(20_000, seed=1)[0]
    rounded = new * (1 + 1.2e-7 * torch.randint(-1, 2, new.shape))
    # A gap moves by under 1e-6 on average, a draw by 48 times that at most, and a set with it.
    assert (rule(new) != rule(rounded)).any(1).sum() <= stats.poisson.ppf(1 - 1e-5, 20_000 * 48e-6)


@pytest.mark.parametrize(("classes", "spread"), [(1, 1.0), (1, 6.0), (10, 3.0), (10, 12.0)])
def test_on_continuous_outputs_the_draws_are_as_good_as_independent_ones(classes, spread):
    logits, labels = calibrated_logits(60_000, classes, spread)
    # On a calibrated model APS covers 0.9 at this threshold, however sure the model is.
    hits = covered(cp.APS().region(logits, -0.1), labels)
    sureness = logits.abs() if classes == 1 else logits.softmax(1).amax(1)
    assert_mean_between(hits.double(), 0.9, 0.902)
    for part in hits[sureness.argsort()].chunk(6):  # each holds five periods of the wave or more
        assert_mean_between(part.double(), 0.9 - 0.01, 0.9 + 0.01)


def repeated(n, seed):
    """Three distinct outputs of a calibrated model, which differ from trial to trial."""
    pool = calibrated_logits(3, 4, 2.0, seed)[0]
    logits = pool[torch.randint(3, (n,), generator=seeded(seed))]
    return logits, torch.multinomial(logits.softmax(1), 1, generator=seeded(seed + 1))[:, 0]


@pytest.mark.parametrize("rule", ["split", "risk", "CV+"])
@pytest.mark.parametrize("score", SCORES)
def test_on_repeated_outputs_coverage_holds_with_and_without_u(score, rule):
    own, given = [], []
    for seed in range(60):
        logits, labels = repeated(500, seed)
        fitted = RULES[rule](SCORES[score]()).fit(logits[:199], labels[:199])
        new, truth = disturbed(logits[199:]), labels[199:]
        own.append(covered(fitted(new), truth).double().mean())
        given.append(covered(fitted(new, u=torch.rand(301)), truth).double().mean())
    assert_mean_between(own, 0.9, 1)
    assert_mean_between(given, 0.9, 0.901)


@pytest.mark.parametrize("options", [{}, {"by_class": True}, {"class_weights": [1, 2, 1, 1]}])
def test_p_values_groups_and_levels_follow_the_kind_of_draw(options):
    (logits, labels), groups = repeated(2000, 3), torch.arange(2000) % 2
    logits = logits + 1e-3 * torch.arange(4) * groups[:, None]
    for given in ({}, {"groups": groups}):
        rule, other = (
            cp.SplitConformal(cp.APS(), alpha, **options).fit(logits, labels, **given)
            for alpha in (0.2, 0.3)
        )
        for u in (None, torch.rand(2000)):
            sets = other(logits, u=u, **given)
            assert torch.equal(rule(logits, u=u, alpha=0.3, **given), sets)
            assert torch.equal(rule.p_values(logits, u, **given) > 0.3, sets)


@pytest.mark.parametrize("name", ["SAPS on zeros", "SAPS risk", "SAPS stream"])
def test_a_state_of_format_1_goes_on_drawing_until_it_is_fitted_again(name):
    torch.save(loaded(name, STORED_PARTS[1][name]["state"]).state_dict(), file := io.BytesIO())
    rule = loaded(name, torch.load(io.BytesIO(file.getvalue())))
    logits, labels = calibrated_logits(2000, 5)
    with torch.random.fork_rng():
        u = torch.rand(2000)
    assert torch.equal(rule(logits), rule(logits, u=u))
    assert not torch.equal(rule(logits), rule(logits))
    rule.fit(logits, labels)
    assert torch.equal(rule(logits), rule(logits))


@pytest.mark.parametrize("rule", [cp.AdaptiveConformal, cp.QuantileTracker])
def test_on_repeated_outputs_a_stream_covers_from_the_start_with_u(rule):
    given = []
    for seed in range(60):
        logits, labels = repeated(500, seed)
        fitted = rule(cp.APS()).fit(logits[:199], labels[:199])
        sets = fitted(logits[199:], u=torch.rand(301, generator=seeded(seed + 7)))
        given.append(covered(sets, labels[199:]).double().mean())
    assert_mean_between(given, 0.9, 0.901)
