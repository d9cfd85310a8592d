"""``by_class``, groups and ``delta`` keep their promises where the plain rule fails."""

import pytest
import torch
from scipy import stats

import torchcp_lite as cp
from tests.support.assertions import assert_coverage, covered
from tests.support.data import gaussian_classes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("score", [cp.LAC(), cp.APS(), cp.RAPS(0.05, 1), cp.SAPS()])
def test_by_class_covers_a_rare_class(score):
    (logits, labels), (new, truth) = (gaussian_classes(n, (0.85, 0.1, 0.05)) for n in (6000, 40000))
    plain = covered(cp.SplitConformal(score).fit(logits, labels)(new), truth)
    hits = covered(cp.SplitConformal(score, by_class=True).fit(logits, labels)(new), truth)
    assert plain[truth == 1].float().mean() < 0.75
    for k in range(3):
        assert_coverage(hits[truth == k], int((labels == k).sum()))


def test_groups_cover_a_noisy_minority():
    groups = (torch.rand(24000) < 0.15).long()
    y, zero = torch.randn(24000) * (1 + 3 * groups), torch.zeros(24000)
    plain = cp.SplitConformal(cp.Residual()).fit(zero[:4000], y[:4000])(zero[4000:])
    rule = cp.SplitConformal(cp.Residual()).fit(zero[:4000], y[:4000], groups=groups[:4000])
    hits = covered(rule(zero[4000:], groups=groups[4000:]), y[4000:])
    assert covered(plain, y[4000:])[groups[4000:] == 1].float().mean() < 0.6
    for group in (0, 1):
        assert_coverage(hits[groups[4000:] == group], int((groups[:4000] == group).sum()))


def test_delta_bounds_the_chance_of_an_unlucky_calibration_set():
    # With uniform scores, the threshold is the coverage.
    draws, zero = torch.rand(600, 200), torch.zeros(200)
    short = {
        delta: sum(
            float(cp.SplitConformal(cp.Residual(), delta=delta).fit(zero, y).threshold) < 0.9
            for y in draws
        )
        for delta in (None, 0.1)
    }
    assert short[None] > 0.35 * 600
    one_rank = stats.binom.pmf(range(185, 188), 200, 0.9).max()  # the most that rounding gives away
    assert (
        stats.binom.ppf(1e-4, 600, 0.1 - one_rank)
        <= short[0.1]
        <= stats.binom.ppf(1 - 1e-4, 600, 0.1)
    )
