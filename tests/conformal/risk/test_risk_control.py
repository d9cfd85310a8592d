"""Risk control against brute force, and its guarantee by simulation."""

import functools

import pytest
import torch
from scipy import stats

import torchcp_lite as cp
from tests.support.assertions import assert_mean_between
from tests.support.data import calibrated_logits, dense_logits, multilabel_logits, noisy_line


def masks(n, size=8):
    """Large objects are easy and small ones hard, so that pixels and images disagree."""
    large = (torch.rand(n, 1, 1, 1) < 0.5).float()
    target = torch.rand(n, 1, size, size) < 0.08 + 0.7 * large
    return torch.randn(n, 1, size, size) + target * (1 + 3 * large) - 1, target


def own_fnr(region, target):
    truths = target.flatten(1).sum(1)
    return (target.bool() & ~region).flatten(1).sum(1).double() / truths.clamp(min=1)


def brute_threshold(logits, target, loss, alpha):
    n = len(logits)
    for threshold in (-logits).flatten().sort().values:
        if (loss(-logits <= threshold, target).double().sum() + 1) / (n + 1) <= alpha + 1e-9:
            return threshold
    raise AssertionError


@pytest.mark.parametrize("loss", [cp.false_negative_rate, own_fnr, lambda r, t: own_fnr(r, t) ** 2])
@pytest.mark.parametrize("data", [lambda: multilabel_logits(60, 7), lambda: masks(30, 6)])
def test_the_threshold_is_the_first_that_meets_the_bound(loss, data):
    logits, target = data()
    rule = cp.RiskControl(cp.MultiLabel(), loss, 0.1, skip_empty=False).fit(logits, target)
    for alpha in (None, 0.25):
        expected = brute_threshold(logits, target, loss, alpha or 0.1)
        assert torch.equal(rule(logits, alpha=alpha), -logits <= expected)


@pytest.mark.parametrize("loss", [cp.false_negative_rate, own_fnr])
def test_large_masks_lose_little_to_the_staircase(loss):
    logits, target = masks(30, 48)
    rule = cp.RiskControl(cp.MultiLabel(), loss, 0.2).fit(logits, target)
    allowed = (0.2 * 31 - 1) / 30
    assert allowed - 1 / 256 <= own_fnr(rule(logits), target).mean() <= allowed
    assert rule.knots.numel() <= 30 * 256 + 1


@pytest.mark.parametrize("score", [cp.LAC(), cp.APS(), cp.Residual()])
def test_miscoverage_of_one_label_is_split_conformal(score):
    output, target = (
        noisy_line(199)[1::2] if isinstance(score, cp.Residual) else calibrated_logits(199)
    )
    risk = cp.RiskControl(score, cp.miscoverage_rate).fit(output, target)
    assert risk.threshold == cp.SplitConformal(score).fit(output, target).threshold


def test_the_risk_of_an_image_is_controlled_where_pooling_pixels_fails():
    n, pooled, risks = 50, [], []
    for _ in range(150):
        (logits, target), (new, truth) = masks(n), masks(100)
        rule = cp.RiskControl(cp.MultiLabel(), cp.false_negative_rate).fit(logits, target)
        risks.append(own_fnr(rule(new), truth).mean())
        pixels = logits[target][:, None]
        plain = cp.SplitConformal(cp.MultiLabel()).fit(pixels, torch.ones_like(pixels))
        pooled.append(own_fnr(plain(new.reshape(-1, 1)).reshape(new.shape), truth).mean())
    assert torch.stack(pooled).mean() > 0.2
    assert_mean_between(risks, 0.1 - 2 / (n + 1), 0.1)


@pytest.mark.slow
def test_delta_bounds_the_chance_of_too_much_risk():
    new, truth = multilabel_logits(20000, 4, seed=1000)
    new, truth = new[truth.any(1)], truth[truth.any(1)]
    risks = {None: [], 0.1: []}
    for seed in range(150):
        for delta, found in risks.items():
            rule = cp.RiskControl(cp.MultiLabel(), cp.false_negative_rate, delta=delta)
            found.append(
                float(own_fnr(rule.fit(*multilabel_logits(500, 4, seed))(new), truth).mean())
            )
    assert sum(risk > 0.1 for risk in risks[None]) > 0.25 * 150
    assert sum(risk > 0.1 for risk in risks[0.1]) <= stats.binom.ppf(0.999, 150, 0.1)
    # Hoeffding's bound alone would give away this much; 15 rows in 16 have a label.
    assert_mean_between(risks[0.1], 0.1 - (torch.tensor(10.0).log() / (1000 * 15 / 16)).sqrt(), 0.1)


def test_classes_at_each_pixel_with_ignore_index():
    logits, labels = dense_logits(600)
    labels = labels.masked_fill(torch.rand(labels.shape) < 0.3, 255).to(torch.uint8)
    own = functools.partial(cp.miscoverage_rate, ignore_index=255)
    rule = cp.RiskControl(cp.APS(), cp.miscoverage_rate, ignore_index=255).fit(
        logits[:200], labels[:200]
    )
    slow = cp.RiskControl(cp.APS(), own, ignore_index=255).fit(logits[:200], labels[:200])
    assert rule.threshold == pytest.approx(float(slow.threshold), abs=1e-4)
    marked = cp.RiskControl(cp.LAC(), cp.miscoverage_rate, ignore_index=255).fit(logits, labels)
    unmarked = cp.RiskControl(cp.LAC(), own).fit(logits, labels)
    assert marked.threshold == pytest.approx(float(unmarked.threshold), abs=1e-4)
    assert rule(logits).shape == logits.shape
    assert_mean_between(own(rule(logits[200:]), labels[200:]), 0.09, 0.1)


def test_a_loss_that_falls_smoothly_with_an_interval():
    def distance_outside(intervals, y):
        return torch.maximum(intervals[:, 0] - y, y - intervals[:, 1]).clamp(0, 1)

    _, mean, _, y = noisy_line(300)
    rule = cp.RiskControl(cp.Residual(), distance_outside, 0.05).fit(mean, y)
    allowed = (0.05 * 301 - 1) / 300
    assert allowed - 0.004 < distance_outside(rule(mean), y).mean() <= allowed


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (lambda r, t: r.flatten(1).float().mean(1), {}, "not monotone"),
        (lambda r, t: (r != t).flatten(1).float().mean(1), {}, "not monotone"),
        (lambda r, t: (t & ~r).flatten(1).sum(1), {}, "not bounded"),
        (lambda r, t: own_fnr(r, t).mean(), {}, "one value for each sample"),
        (lambda r, t: 0.5 + own_fnr(r, t) / 2, {}, "cannot be reached: even the full region"),
        (cp.false_negative_rate, {"alpha": 0.01}, "99 samples are needed"),
        (cp.false_negative_rate, {"delta": 0.01}, "44 samples are needed"),
    ],
)
def test_refusals_name_the_cause(loss, options, message):
    with pytest.raises(ValueError, match=message):
        cp.RiskControl(cp.MultiLabel(), loss, **options).fit(*masks(30))
