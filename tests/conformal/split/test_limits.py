"""Cost follows the samples and not the groups, and what is too large is refused at once."""

import math
import sys
import warnings

import pytest
import torch

import torchcp_lite as cp
from tests.support.counting import LargestTensor
from tests.support.data import calibrated_logits
from torchcp_lite import metrics, plots
from torchcp_lite.report import calibration_report


def steps(work):
    """How many lines of Python it runs: a measure of cost that no clock disturbs."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    work()
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.filterwarnings("ignore:At alpha")
@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("named", [False, True])
def test_nothing_loops_over_the_cells(by_class, weighted, named):
    def costs(count):
        (logits, labels), groups = calibrated_logits(2 * count, 5), torch.arange(2 * count) // 2
        given = {"groups": groups.numpy().astype(str) if named else groups}
        given |= {"weights": torch.ones(2 * count)} if weighted else {}
        rule = cp.SplitConformal(cp.LAC(), by_class=by_class)
        fit = steps(lambda: rule.fit(logits, labels, **given))
        last = {key: column[-1:] for key, column in given.items()}
        calls = (rule, rule.p_values, lambda z, **o: rule(z, alpha=0.2, **o))
        return fit, max(steps(lambda call=call: call(logits[-1:], **last)) for call in calls)

    (few_fit, few_call), (many_fit, many_call) = costs(30), costs(3000)
    assert many_call < 1.2 * few_call
    assert many_fit < 1.2 * few_fit + 3 * 3000  # each name is put in a table once


@pytest.mark.filterwarnings("ignore:At alpha")
def test_weighted_p_values_follow_the_definition_in_every_cell():
    (logits, labels), groups = calibrated_logits(90, 3), torch.arange(90) % 3
    weights = (0.5 + torch.rand(90)).double() * 1e9 ** (groups - 1.0)
    rule = cp.SplitConformal(cp.LAC(), by_class=True)
    with pytest.warns(cp.CalibrationWarning):
        rule.fit(logits[:60], labels[:60], groups=groups[:60], weights=weights[:60])
    found = rule.p_values(logits[60:], groups=groups[60:], weights=weights[60:])
    scores = -logits.double().log_softmax(1)
    for row in range(60, 90):
        for k in range(3):
            mass = weights[:60] * ((groups[:60] == groups[row]) & (labels[:60] == k))
            low, high = (
                (mass[scores[:60, k] >= scores[row, k] * share].sum() + weights[row])
                / (mass.sum() + weights[row])
                for share in (1, 0.999)  # the room for ties
            )
            assert low - 1e-9 <= found[row - 60, k] <= high + 1e-9


P, Y = [0.2, 0.9], [0, 1]


@pytest.mark.filterwarnings("ignore:At alpha")
@pytest.mark.parametrize(
    "action",
    [
        lambda: metrics.ExpectedCalibrationError(10**9),
        lambda: metrics.ExpectedCalibrationError(10**5, classwise=True, num_classes=10**5),
        lambda: metrics.calibration_curve(P, Y, 10**9),
        lambda: metrics.ClassCoverage(10**9),
        lambda: metrics.GroupCoverage(10**9),
        lambda: plots.plot_reliability(P, Y, n_bins=10**9),
        lambda: calibration_report(test=(P, Y), n_bins=10**6),
        lambda: cp.AutoCalibration(folds=10**6),
        lambda: cp.rows_needed(tolerance=1e-12),
        lambda: cp.rows_needed(1e-300, tolerance=0.1),
        lambda: cp.CVPlus(max, folds=2, score=cp.LAC()).fit([[0.0], [1.0]], [0, 10**12]),
    ],
)
def test_sizes_past_a_limit_are_refused(action):
    with pytest.raises(ValueError, match="limit"):
        action()


@pytest.mark.filterwarnings("ignore:At alpha")
def test_too_many_thresholds_are_refused():
    logits, labels = calibrated_logits(10_001, 1000)
    groups = torch.arange(10_001)
    with (
        pytest.raises(ValueError, match="past the limit of 10,000,000"),
        LargestTensor() as largest,
    ):
        cp.SplitConformal(cp.LAC(), by_class=True).fit(logits, labels, groups=groups)
    assert largest.values <= logits.numel()
    rule = cp.SplitConformal(cp.LAC()).fit(logits, labels, groups=groups)
    assert (rule.threshold == math.inf).all()


def test_unseen_groups_leave_few_distinct_warnings():
    logits, labels = calibrated_logits(100)
    rule = cp.SplitConformal(cp.LAC()).fit(logits, labels, groups=["known"] * 100)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for number in range(300):
            assert rule(logits[:1], groups=[f"user {number}"]).all()
    assert len(heard) == 300
    assert "'user 0'" in str(heard[0].message)
    assert len({str(warning.message) for warning in heard}) == 21
