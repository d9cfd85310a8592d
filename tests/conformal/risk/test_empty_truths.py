"""By default, alpha is spent only on the samples that have a truth to miss."""

import pytest
import torch
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import assert_coverage, assert_mean_between, speaks
from tests.support.data import dense_logits, half_empty, loader


def masks(n, seed):
    return [rows.reshape(n, 1, 6, 6) for rows in half_empty(n, seed, 36)]


def tokens(n, seed):
    logits, labels = dense_logits(n, size=(20,), seed=seed)
    return logits, labels.masked_fill(torch.arange(n)[:, None] % 5 < 3, -100)


def holes(n, seed):
    point = torch.zeros(n, 20)
    return point, torch.randn(n, 20).masked_fill(torch.arange(n)[:, None] % 2 == 0, torch.nan)


RISKS = {
    "masks": (masks, lambda **o: cp.RiskControl(cp.MultiLabel(), cp.false_negative_rate, **o)),
    "tokens": (
        tokens,
        lambda **o: cp.RiskControl(cp.LAC(), cp.miscoverage_rate, ignore_index=-100, **o),
    ),
    "holes": (
        holes,
        lambda **o: cp.RiskControl(cp.Residual(), cp.miscoverage_rate, ignore_nan=True, **o),
    ),
}


@pytest.mark.parametrize("name", RISKS)
def test_risk_is_bounded_over_the_rows_that_have_a_truth(name):
    data, make = RISKS[name]
    default, over_all = [], []
    for seed in range(30):
        old, (output, target) = data(500, 2 * seed), data(200, 2 * seed + 1)
        rule, other = make().fit(*old), make(skip_empty=False).fit(*old)
        default.append(rule.losses(rule(output), target)[~rule.task.empty_samples(target)].mean())
        over_all.append(rule.losses(other(output), target).mean())
    for risks in (default, over_all):  # the bound is tight to 2 / (n + 1)
        assert_mean_between(risks, 0.1 - 2 / 201, 0.1)


def test_a_wrapper_for_tokens_leaves_out_sequences_without_a_label():
    logits, labels = tokens(200, 0)
    rule = cp.RiskControl(cp.LAC(), cp.miscoverage_rate)
    wrapped = cp.ConformalModel(nn.Identity(), rule, class_axis=-1)
    wrapped.fit([(logits.transpose(1, 2), labels)], progress=False)
    labelled = labels[:, 0] >= 0
    expected = cp.RiskControl(cp.LAC(), cp.miscoverage_rate).fit(logits[labelled], labels[labelled])
    torch.testing.assert_close(wrapped.rule.threshold, expected.threshold)


@pytest.mark.parametrize(
    "make",
    [
        cp.SplitConformal,
        cp.AdaptiveConformal,
        cp.QuantileTracker,
        lambda score: cp.CVPlus(lambda x, y: lambda new: new, folds=2, score=score),
    ],
)
def test_all_labels_are_covered_in_the_rows_that_have_any(make):
    (logits, target), (new, truth) = half_empty(400, 0), half_empty(100, 1)
    has_label, new_has_label = target.any(1), truth.any(1)
    rule = make(cp.MultiLabel()).fit(logits, target)
    expected = make(cp.MultiLabel()).fit(logits[has_label], target[has_label])
    assert torch.equal(rule(new), expected(new))
    if hasattr(rule, "update"):
        issued = rule(new)
        rule.update(new, truth, region=issued)
        expected.update(*(t[new_has_label] for t in (new, truth)), region=issued[new_has_label])
        torch.testing.assert_close(rule.threshold, expected.threshold)


def test_too_few_rows_with_a_truth_are_refused_by_that_name():
    logits, target = half_empty(100, 0)
    with pytest.raises(ValueError, match=r"Only \d of the 100 .* skip_empty=False"):
        RISKS["masks"][1]().fit(logits, target * (torch.arange(100) < 12)[:, None])
    with pytest.raises(ValueError, match="none has a label of 1"):
        cp.SplitConformal(cp.MultiLabel()).fit(logits, 0 * target)


def test_measured_coverage_is_about_the_same_rows():
    logits, target = half_empty(4000, 0)
    methods, groups = [cp.SplitConformal(cp.MultiLabel())], torch.arange(4000) % 3
    (found,) = (
        cp.report.compare(logits, target, methods=methods, groups=groups, repeats=5)
        .to_dict()
        .values()
    )
    # Half of the 1,900 rows with a label calibrate and half test: over five splits, 4 standard
    # errors are under 0.03. With the empty rows it would be 0.95.
    assert abs(found["coverage"] - 0.9) < 0.03
    assert found["worst_group_coverage"] <= found["coverage"]


def rare_positives(n):
    target = torch.rand(n) < 0.02
    return torch.randn(n) + 2 * target - 3, target


def own_miss(region, target):
    return (target & ~region).double()


@pytest.mark.parametrize("loss", [cp.false_negative_rate, cp.miscoverage_rate, own_miss])
def test_the_risk_of_a_rare_label_is_its_recall(loss):
    (logits, target), (new, truth) = rare_positives(10_000), rare_positives(100_000)
    rule = cp.RiskControl(cp.MultiLabel(), loss)
    if loss is own_miss:  # only its author knows whether rows without a label are meant to count
        with speaks("skip_empty=True"):
            rule.fit(logits, target)
        cp.RiskControl(cp.MultiLabel(), loss, skip_empty=False).fit(logits, target)
        rule = cp.RiskControl(cp.MultiLabel(), loss, skip_empty=True)
    wrapped = cp.ConformalModel(nn.Identity(), rule).fit(loader(logits, target, batch_size=999))
    assert_coverage(wrapped(new)["sets"][truth], int(target.sum()))
    with pytest.raises(ValueError, match="Only 0 of the 10000 calibration samples have a truth"):
        rule.fit(logits, target & False)


@pytest.mark.parametrize("make", [cp.SplitConformal, cp.AdaptiveConformal])
def test_other_rules_cover_a_rare_label_too(make):
    (logits, target), (new, truth) = rare_positives(10_000), rare_positives(100_000)
    assert_coverage(make(cp.MultiLabel()).fit(logits, target)(new)[truth], int(target.sum()))
