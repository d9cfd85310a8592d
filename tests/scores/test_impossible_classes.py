"""Classes of probability 0: in no set where that is possible, and named where it is not."""

import math

import pytest
import torch

import torchcp_lite as cp
from tests.support.assertions import assert_coverage, covered
from tests.support.data import calibrated_logits, masked_logits, multilabel_logits

pytestmark = pytest.mark.slow

SCORES = {
    "LAC": cp.LAC,
    "APS": cp.APS,
    "APS-deterministic": lambda: cp.APS(randomized=False),
    "APS-include_last": lambda: cp.APS(include_last=True),
    "RAPS": lambda: cp.RAPS(0.1, 1),
    "RAPS-include_last": lambda: cp.RAPS(0.1, 1, include_last=True),
    "SAPS": cp.SAPS,
}
RULES = {
    "split": cp.SplitConformal,
    "risk": lambda score, alpha: cp.RiskControl(score, cp.miscoverage_rate, alpha),
    "own loss": lambda score, alpha: cp.RiskControl(
        score, lambda s, y: 1.0 * ~covered(s, y), alpha
    ),
    "adaptive": cp.AdaptiveConformal,
    "tracker": cp.QuantileTracker,
    "CV+": lambda score, alpha: cp.CVPlus(
        lambda x, y: lambda new: new, alpha, folds=2, score=score
    ),
}


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min, -1e4])
@pytest.mark.parametrize("classes", [5, 200])
@pytest.mark.parametrize("score", SCORES)
def test_an_impossible_class_is_in_no_set(score, classes, mask):
    (logits, labels, _), (new, truth, impossible) = (
        masked_logits(500, classes, mask, s) for s in (0, 1)
    )
    for name, make in RULES.items():
        rule = make(SCORES[score](), 0.02).fit(logits, labels)
        for sets in (rule(new), rule(new[:1]), rule(new, u=0.0)):
            assert not (sets & impossible[: len(sets)]).any(), name
    rule = cp.SplitConformal(SCORES[score](), 0.02).fit(logits, labels)
    assert (rule.p_values(new)[impossible] == 1 / 501).all()
    if score in ("LAC", "APS", "RAPS", "SAPS"):
        assert_coverage(covered(rule(new), truth), 500, 0.02)


def some_labels_impossible(n=400):
    logits, labels, _ = masked_logits(n, 5)
    return logits, labels.masked_fill(torch.arange(n) % 20 < 3, 4)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("score", SCORES)
def test_too_many_impossible_labels_give_full_sets_and_say_why(score, rule):
    logits, labels = some_labels_impossible()
    with pytest.warns(cp.CalibrationWarning, match="probability of 0"):
        fitted = RULES[rule](SCORES[score](), 0.1).fit(logits, labels)
    if rule != "tracker":  # which gets there by its updates
        assert fitted(logits).all()
        assert fitted(logits[:1]).all()


@pytest.mark.parametrize("rule", ["split", "risk"])
def test_they_are_named_at_the_level_that_they_put_out_of_reach(rule):
    logits, labels = some_labels_impossible()
    fitted = RULES[rule](cp.APS(), 0.3).fit(logits, labels)
    assert not fitted(logits, alpha=0.2).all(1).any()
    with pytest.warns(cp.CalibrationWarning, match="only full sets reach alpha=0.1"):
        fitted(logits, alpha=0.1)


@pytest.mark.parametrize("mask", [-math.inf, -1e9])
@pytest.mark.parametrize(
    "rule",
    [
        cp.OperatingPoint(recall=0.9),
        cp.SplitConformal(cp.MultiLabel()),
        cp.RiskControl(cp.MultiLabel(), cp.false_negative_rate),
        cp.RiskControl(cp.MultiLabel(), cp.false_negative_rate, by_class=True),
    ],
)
def test_a_recall_that_needs_everything_flagged_says_why(rule, mask):
    logits, target = multilabel_logits(1000, 1)
    logits = logits.masked_fill(torch.arange(1000)[:, None] % 5 == 0, mask)
    with pytest.warns(cp.CalibrationWarning, match="probability of 0"):
        assert rule.fit(logits, target)(logits).all()


@pytest.mark.filterwarnings("ignore:.*probability of 0")
@pytest.mark.parametrize("start", [0, 4000])
@pytest.mark.parametrize("neighbours", [1, 5])
@pytest.mark.parametrize("make", [cp.LAC, cp.APS])
def test_the_tracker_keeps_its_rate_where_the_true_class_can_have_no_votes(make, neighbours, start):
    true, labels = calibrated_logits(4100, 10, 1.0)
    votes = torch.distributions.Multinomial(neighbours, logits=true).sample()
    votes[torch.arange(4000, 4100), labels[4000:]] += 1  # a start that shows no sign of it
    logits = votes.log()
    rule = cp.QuantileTracker(make()).fit(logits[start : start + 100], labels[start : start + 100])
    misses = []
    for z, y in zip(logits[:2000].split(4), labels[:2000].split(4), strict=True):
        misses.append(~covered(issued := rule(z), y))
        rule.update(z, y, region=issued)
    # The rate is off by (the threshold's range) / (the sum of the steps), and steps vary a little.
    assert abs(torch.cat(misses).double().mean() - 0.1) < 3 / (0.1 * 2000)
