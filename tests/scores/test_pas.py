"""``PAS``, the prevalence-adjusted softmax."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import torchcp_lite as cp
from tests.support.assertions import assert_coverage, covered
from tests.support.data import seeded
from torchcp_lite import metrics
from torchcp_lite.report import compare

PRIOR = 50.0 ** -torch.linspace(0, 1, 40)


def long_tail(n, seed):
    generator = seeded(seed)
    logits = 4 * torch.randn(n, 40, generator=generator) + PRIOR.log()
    return logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


@pytest.mark.parametrize("counts", [PRIOR, PRIOR.numpy() * 900, dict(enumerate(PRIOR.tolist()))])
def test_sets_are_those_of_the_definition(counts):
    (logits, labels), new = long_tail(499, 0), long_tail(300, 1)[0]
    rule = cp.SplitConformal(cp.PAS(counts)).fit(logits, labels)

    def scores(z):
        return (PRIOR / PRIOR.sum()).double().log() - z.double().log_softmax(1)

    threshold = scores(logits)[torch.arange(499), labels].sort().values[449]
    assert rule.threshold == pytest.approx(float(threshold), abs=1e-5)
    clear = (scores(new) - threshold).abs() > 1e-3
    loaded = cp.SplitConformal(cp.PAS(counts))
    loaded.load_state_dict(rule.state_dict())
    for twin in (rule, loaded, copy.deepcopy(rule), pickle.loads(pickle.dumps(rule))):
        assert torch.equal(twin(new)[clear], (scores(new) <= threshold)[clear])
        assert torch.equal(twin(new[:1]), rule(new)[:1])


def test_a_learnt_prevalence_lifts_the_rare_classes_and_keeps_the_guarantee():
    logits, labels = long_tail(40_000, 1)
    worst = {}
    for score in (cp.LAC(), cp.PAS()):
        rule = cp.SplitConformal(score).fit(*long_tail(4000, 0))
        assert_coverage(covered(sets := rule(logits), labels), 3000 if score.learns else 4000)
        each = metrics.class_coverage(sets, labels, reduction="none")
        worst[score.learns] = each.sort().values[:4].mean()
    assert worst[True] > worst[False]
    shares = labels.bincount() / len(labels)
    assert_close(rule.score.log_prevalence.exp().float(), shares, atol=0.02, rtol=0.2)


def test_a_model_whose_scores_round_to_the_prevalence_is_still_covered():
    labels = torch.arange(300) % 3
    logits = 60 * torch.eye(3)[labels]
    assert covered(cp.SplitConformal(cp.PAS([7, 2, 1])).fit(logits, labels)(logits), labels).all()


def test_compare_includes_it():
    assert "PAS, temperature" in compare(*long_tail(300, 0), repeats=1).to_dict()


def test_a_wrong_prevalence_is_refused():
    for prevalence, message in [([3, 0], "prevalence"), ([1], "each class"), (0.3, "class order")]:
        with pytest.raises((ValueError, TypeError), match=message):
            cp.PAS(prevalence)
    with pytest.raises(ValueError, match="for 2 classes, but the output has 40"):
        cp.SplitConformal(cp.PAS([3, 1])).fit(*long_tail(50, 0))
    with pytest.raises(cp.NotFittedError):
        cp.PAS()(*long_tail(5, 0))
