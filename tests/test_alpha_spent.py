"""By default, alpha is spent on rows that can be missed, and at the quantiles that it implies."""

import copy

import pytest
import torch
from torch import nn

import torchcp_lite as cp

from .data import assert_mean_between, covered, dense_logits, multilabel_logits, noisy_line
from .test_stored import STORED, loaded


def half_empty(n, seed, labels=4):
    logits, target = multilabel_logits(n, labels, seed)
    return logits, target * (torch.arange(n) % 2)[:, None]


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
        default.append(rule.losses(rule(output), target)[~rule.task.empty_rows(target)].mean())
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


@pytest.mark.parametrize("alpha", [0.2, 0.5])
def test_a_heads_quantiles_follow_alpha(alpha):
    (x, _, _, y), (new, _, std, truth) = noisy_line(6000), noisy_line(20_000, 1)
    net = nn.Linear(3, 1)
    net.load_state_dict({"weight": torch.tensor([[0.0, 2, -1]]), "bias": torch.zeros(1)})
    wrapped = cp.ConformalModel(net, cp.SplitConformal(cp.CQR(), alpha), head=cp.QuantileHead())
    hits = covered(wrapped.fit([(x, y)], progress=False)(new)["intervals"], truth)
    assert wrapped.head.quantiles == (alpha / 2, 1 - alpha / 2)
    # The quietest fifth has 600 of the rows that the head learns from: 4 standard errors are 0.08.
    assert abs(hits[std.argsort()[:4000]].double().mean() - (1 - alpha)) < 0.09


def test_quantiles_that_were_given_stay():
    x, _, _, y = noisy_line(100)
    head = cp.QuantileHead(quantiles=(0.05, 0.95))
    cp.ConformalModel(nn.Linear(3, 1), cp.SplitConformal(cp.CQR(), 0.2), head=head).fit([(x, y)])
    assert head.quantiles == cp.QuantileHead(3).quantiles == (0.05, 0.95)


def test_a_state_of_an_old_default_keeps_its_setting_until_the_next_fit():
    rule = loaded("share of labels", STORED[1]["share of labels"]["state"])
    assert loaded("share of labels", rule.state_dict()).skip_empty is False
    assert copy.deepcopy(rule).fit(*half_empty(100, 0)).skip_empty is True
    with pytest.raises(ValueError, match="skip_empty was False and is True"):
        loaded("recall", rule.state_dict())

    wrapped = loaded("head at 0.3", STORED[1]["head at 0.3"]["state"])
    assert wrapped.head.quantiles == (0.05, 0.95)
    wrapped.fit([(torch.randn(60, 4), torch.randn(60))], progress=False)
    assert loaded("head at 0.3", wrapped.state_dict()).head.quantiles == (0.15, 0.85)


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
