"""Metrics against worked examples, brute force and scikit-learn."""

import itertools
import math

import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from sklearn import calibration as sk_calibration
from sklearn import metrics as sk_metrics
from torchmetrics import MetricCollection

import torchcp_lite as cp
from tests.support.data import calibrated_logits, dense_logits, multilabel_logits
from tests.support.metric_cases import INTERVALS, LABELS, LOGITS, METRICS, PROBS, SETS, Y
from torchcp_lite import metrics as m
from torchcp_lite import plots


@pytest.mark.parametrize("name", METRICS)
@pytest.mark.parametrize("batch_size", [1, 7, 120])
def test_any_batching_and_any_cast_give_the_functional_value(name, batch_size):
    make, function, options, prediction, target = METRICS[name]
    metric = make(**options)
    torch.nn.ModuleList([metric]).to(torch.bfloat16)
    metric.update(prediction[:0], target[:0])
    for batch in zip(prediction.split(batch_size), target.split(batch_size), strict=True):
        torch.testing.assert_close(metric(*batch), function(*batch, **options))
    torch.testing.assert_close(
        metric.compute(), function(prediction, target, **options), rtol=1e-6, atol=0
    )
    if name not in ("ece-mass", "mmce", "aurc"):
        assert metric.state.shape == make(**options).state.shape
    assert metric.plot()[1].lines


@pytest.mark.parametrize("name", METRICS)
def test_a_collection_takes_torchmetrics_keywords(name):
    make, function, options, prediction, target = METRICS[name]
    expected = function(prediction, target, **options)
    collection = torchmetrics.MetricCollection(
        {"ours": make(**options), "theirs": torchmetrics.MeanMetric()}
    )
    given = {"preds": prediction, "target": target, "value": 2.0}
    collection.update(**given)
    torch.testing.assert_close(collection(**given)["ours"], expected)
    assert collection.compute()["theirs"] == 2


def test_keywords_reach_ours_and_torchmetrics_own_alike():
    theirs = torchmetrics.CalibrationError("multiclass", num_classes=4)
    both = torchmetrics.MetricCollection({"ours": m.ExpectedCalibrationError(), "theirs": theirs})
    both.update(preds=PROBS, target=LABELS)
    assert both.compute()["ours"] == pytest.approx(float(both.compute()["theirs"]), abs=1e-5)
    by_group = m.GroupCoverage(4)(preds=SETS, target=LABELS, groups=LABELS)
    torch.testing.assert_close(by_group, m.class_coverage(SETS, LABELS))
    with pytest.raises(TypeError, match="Coverage got no target"):
        m.Coverage().update(preds=SETS)


@pytest.mark.parametrize("name", [name for name in METRICS if METRICS[name][4] is LABELS])
def test_dense_outputs_with_ignore_index_equal_their_counted_positions(name):
    _, function, options, prediction, _ = METRICS[name]
    counted = torch.rand(120) < 0.8
    dense = prediction.reshape(4, 6, 5, 4).movedim(-1, 1)
    masks = LABELS.masked_fill(~counted, 255).reshape(4, 6, 5).to(torch.uint8)
    expected = function(prediction[counted], LABELS[counted], **options)
    torch.testing.assert_close(function(dense, masks, ignore_index=255, **options), expected)


def test_worked_examples():
    assert m.expected_calibration_error([0.92, 1.0], [1, 0], 10) == pytest.approx(0.46)
    assert m.expected_calibration_error([0, 0, 0.8], [0, 1, 1], 2) == pytest.approx(0.4)
    assert m.brier_score([0.7, 0.7], [1, 1]) == pytest.approx(0.09)
    logits, labels = torch.tensor([-2, 0.3, 0.6, 3]), torch.tensor([0, 1, 0, 1])
    for size in (1, 2, 3, 4):
        metric = m.ExpectedCalibrationError(5, from_logits=True)
        for batch in zip(logits.split(size), labels.split(size), strict=True):
            metric.update(*batch)
        assert metric.compute() == pytest.approx(0.3095, abs=1e-4)


def test_four_million_rows_lose_no_precision():
    labels = torch.arange(4_000_000) % 10 > 0
    assert m.expected_calibration_error(torch.full((4_000_000,), 0.9), labels) < 1e-6


def test_rounded_probabilities_are_accepted():
    assert m.brier_score(LOGITS.bfloat16().softmax(1), LABELS) == pytest.approx(
        float(m.brier_score(LOGITS.softmax(1), LABELS)), abs=0.01
    )
    assert m.expected_calibration_error([[1.00001, 0.00001]], [0]) == 0
    assert m.log_loss([1.00001], [1]) == 0


def test_probabilities_given_as_logits_are_refused():
    with pytest.raises(ValueError, match="from_logits=False"):
        m.brier_score(PROBS, LABELS, from_logits=True)


def brute_ece(stated, outcomes, cell, norm):
    gaps = [
        (np.mean(cell == c), abs(stated[cell == c].mean() - outcomes[cell == c].mean()))
        for c in set(cell)
    ]
    if norm == "max":
        return max(gap for _, gap in gaps)
    power = {"l1": 1, "l2": 2}[norm]
    return sum(share * gap**power for share, gap in gaps) ** (1 / power)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 1)), min_size=1, max_size=40),
    st.sampled_from([1, 4, 10]),
    st.sampled_from(["l1", "l2", "max"]),
)
def test_ece_follows_the_definition(dtype, rows, bins, norm):
    steps, y = np.array(rows).T
    cells = {
        "width": np.maximum(-(-steps * bins // 20), 1),
        "mass": np.searchsorted(np.quantile(steps, np.arange(1, bins) / bins) + 1e-9, steps),
    }
    for binning, cell in cells.items():
        p = torch.tensor(steps / 20, dtype=dtype)
        found = m.expected_calibration_error(p, y, bins, norm=norm, binning=binning)
        assert float(found) == pytest.approx(brute_ece(steps / 20, y, cell, norm), abs=1e-6)


@pytest.mark.parametrize("binning", ["width", "mass"])
def test_top_label_classwise_and_multilabel_ece_reduce_to_the_binary_one(binning):
    def ece(*data, **options):
        return m.expected_calibration_error(*data, binning=binning, **options)

    assert ece(PROBS, LABELS) == ece(PROBS.amax(1), PROBS.argmax(1) == LABELS)
    each = torch.stack([ece(PROBS[:, k], k == LABELS) for k in range(4)])
    torch.testing.assert_close(ece(PROBS, LABELS, classwise=True), each.mean())
    logits, target = multilabel_logits(100, 3)
    probs, target = logits.sigmoid(), target.masked_fill(torch.rand(100, 3) < 0.2, 9)
    options = {"multilabel": True, "ignore_index": 9}
    assert ece(probs, target, **options) == ece(probs[target != 9], target[target != 9])
    each = torch.stack([ece(probs[:, k], target[:, k], ignore_index=9) for k in range(3)])
    torch.testing.assert_close(ece(probs, target, classwise=True, **options), each.mean())


def test_brier_and_log_loss_equal_scikit_learns():
    probs = LOGITS.double().softmax(1)
    for data in ((probs, LABELS), (probs[:, 0], LABELS == 0)):
        assert float(m.brier_score(*data)) == pytest.approx(
            sk_metrics.brier_score_loss(*data[::-1])
        )
        assert float(m.log_loss(*data)) == pytest.approx(sk_metrics.log_loss(*data[::-1]))
    assert m.log_loss([0.0], [1]) == math.inf
    assert m.log_loss([-500.0], [1], from_logits=True) == 500


@pytest.mark.parametrize(("binning", "strategy"), [("width", "uniform"), ("mass", "quantile")])
@pytest.mark.parametrize("decimals", [1, 2, 9])
@pytest.mark.parametrize("bins", [5, 7, 10, 15, 20])
def test_calibration_curve_equals_scikit_learns(binning, strategy, decimals, bins):
    logits, labels = calibrated_logits(500, 1)
    probs = logits.double().sigmoid().round(decimals=decimals)
    expected = sk_calibration.calibration_curve(labels, probs, n_bins=bins, strategy=strategy)
    curve = m.calibration_curve(probs, labels, bins, binning=binning)
    np.testing.assert_allclose(torch.stack(curve[:2]), expected, atol=1e-12)
    assert curve.counts.sum() == 500


@pytest.mark.parametrize("bandwidth", [0.002, 0.4])
def test_mmce_and_its_gradient_equal_the_double_sum(bandwidth):
    logits = LOGITS.double().requires_grad_()
    stated, top = logits.softmax(1).max(1)
    errors = (top == LABELS).double() - stated
    expected = (
        errors @ (-(stated[:, None] - stated).abs() / bandwidth).exp() @ errors
    ).sqrt() / 120
    found = m.mmce(logits, LABELS, bandwidth, from_logits=True)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(value, logits)[0] for value in (found, expected))
    )


def test_region_metrics_by_hand():
    sets = [[True, False, False], [True, True, False], [False, False, False], [True, True, True]]
    labels = [0, 2, 1, 2]
    assert (m.coverage(sets, labels), m.set_size(sets), m.empty_rate(sets)) == (0.5, 1.5, 0.25)
    assert m.class_coverage(sets, labels, reduction="none").tolist() == [1, 0, 0.5]
    assert m.class_coverage(sets, labels, min_rows=2) == 0.5
    assert m.size_coverage(sets, labels, edges=(0, 1), reduction="none").tolist() == [0, 1, 0.5]
    assert m.group_coverage(
        sets, labels, ["b", "a", "b", "b"], reduction="none"
    ).tolist() == pytest.approx([0, 2 / 3])
    labels = [[1, 0, 0], [1, 0, 1], [0, 0, 0], [0, 1, 1]]
    assert m.coverage(sets, labels, multilabel=True) == pytest.approx(2 / 3)
    intervals, y = [[[0, 1], [0, 4]], [[0, 2], [0, 1]]], [[1.0, 4.0], [-1.0, 0.0]]
    assert (m.coverage(intervals, y), m.coverage(intervals, y, joint=True)) == (0.75, 0.5)
    assert (m.interval_width(intervals), m.interval_score(intervals, y, 0.5)) == (2, 3)
    assert m.interval_score([[-math.inf, math.inf]], [0.0], 0.1) == math.inf


def test_a_collection_keeps_metrics_apart_that_agree_on_the_first_batch():
    collection = MetricCollection(
        {"coverage": m.Coverage(), "size": m.SetSize(), "worst": m.GroupCoverage(2)}
    )
    collection.update(torch.tensor([[True, False]]), torch.tensor([0]), groups=[0])
    collection.update(torch.tensor([[True, True]]), torch.tensor([0]), groups=[1])
    assert collection.compute() == {"coverage": 1, "size": 1.5, "worst": 1}
    norms = MetricCollection(
        {norm: m.ExpectedCalibrationError(norm=norm) for norm in ("l1", "max")}
    )
    for _ in range(2):
        norms.reset()
        for batch in zip(PROBS.split(50), LABELS.split(50), strict=True):
            norms.update(*batch)
        for norm, value in norms.compute().items():
            torch.testing.assert_close(
                value, m.expected_calibration_error(PROBS, LABELS, norm=norm)
            )


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: m.brier_score(LOGITS, LABELS), "from_logits=True"),
        (lambda: m.brier_score(LOGITS.sigmoid(), LABELS), "multilabel=True"),
        (lambda: m.log_loss([0.5, math.nan], [0, 1]), "NaN in 1 sample"),
        (lambda: m.log_loss(LABELS, PROBS), "swapped"),
        (lambda: m.log_loss(PROBS[:0], LABELS[:0]), "no samples"),
        (lambda: m.coverage(PROBS, LABELS), "must be bool"),
        (lambda: m.coverage(INTERVALS, INTERVALS), r"expected \(120,\)"),
        (lambda: m.coverage(INTERVALS.flip(1), Y), "lower end is above"),
        (
            lambda: m.coverage(
                cp.LAC().region(dense_logits(2)[0], 1.0), torch.full((2, 6, 5), 255)
            ),
            "ignore_index",
        ),
        (lambda: m.ExpectedCalibrationError(classwise=True), "num_classes"),
        (lambda: m.GroupCoverage(2).update(SETS, LABELS, groups=LABELS), "group is unknown"),
    ],
)
def test_refusals_name_the_cause(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_aurc_is_the_mean_over_every_order_of_ties():
    probs = torch.tensor([0.875, 0.125, 0.875, 0.75, 0.25, 0.625])
    labels = torch.tensor([1, 1, 1, 0, 0, 0])
    sure, wrong = torch.maximum(probs, 1 - probs), ((probs > 0.5) != labels).double()
    orders = [
        list(o) for o in itertools.permutations(range(6)) if (sure[list(o)].diff() <= 0).all()
    ]
    areas = [(wrong[order].cumsum(0) / torch.arange(1, 7)).mean() for order in orders]
    assert m.aurc(probs, labels) == pytest.approx(float(np.mean(areas)))
    curve = m.risk_coverage_curve(torch.stack([1 - probs, probs], 1), labels)
    expected = [[3 / 6, 5 / 6, 1], [1 / 3, 2 / 5, 3 / 6], [0.875, 0.75, 0.625]]
    assert torch.stack(list(curve)).tolist() == [pytest.approx(row) for row in expected]
    logits, labels = calibrated_logits(500, 4)
    area = m.aurc(logits.double().softmax(1), labels)
    assert m.aurc(logits, labels, from_logits=True) == pytest.approx(float(area), abs=1e-5)
    ax = plots.plot_risk_coverage({"$a_b$": logits}, labels, alpha=0.1, from_logits=True)
    assert ax.get_legend().get_texts()[0].get_text() == f"$a_b$ (AURC {area:.4f})"
