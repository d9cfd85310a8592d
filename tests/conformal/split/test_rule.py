"""The split conformal rule: weights, groups, p-values, options and refusals."""

import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchcp_lite as cp
from tests.support.builders import lac_rule, on_scores
from tests.support.data import calibrated_logits, dense_logits


def test_too_few_rows_give_an_infinite_threshold_and_a_warning():
    with pytest.warns(cp.CalibrationWarning, match="9 samples are needed") as caught:
        rule = cp.SplitConformal(cp.Residual()).fit(torch.zeros(5), torch.arange(1.0, 6))
    assert caught[0].filename == __file__
    assert rule.threshold == math.inf
    assert rule([0.0]).tolist() == [[-math.inf, math.inf]]
    with pytest.warns(cp.CalibrationWarning, match="999 samples are needed"):
        on_scores(range(20))([0.0], alpha=0.001)


@pytest.mark.filterwarnings("ignore::torchcp_lite.CalibrationWarning")
@given(
    st.lists(
        st.tuples(st.integers(0, 9), st.integers(1, 5), st.integers(0, 2)), min_size=1, max_size=30
    ),
    st.integers(1, 99),
    st.integers(0, 5),
    st.integers(0, 3),
)
def test_weighted_group_quantile_follows_the_definition(rows, percent, new_weight, group):
    scores, weights, groups = zip(*rows, strict=True)
    rule = on_scores(scores, percent / 100, groups=groups, weights=weights)
    own = [(s, w) for s, w, g in rows if g == group]
    needed = (1 - Fraction(percent, 100)) * (sum(w for _, w in own) + new_weight)
    reached = [t for t, _ in own if sum(w for s, w in own if s <= t) >= needed]
    found = rule([0.0], groups=[group], weights=[new_weight])[0, 1]
    assert float(found) == pytest.approx(min(reached, default=math.inf))


def test_the_order_of_weighted_rows_does_not_matter():
    scores, weights, order = torch.rand(300), 0.5 + torch.rand(300), torch.randperm(300)
    shuffled = on_scores(scores[order], weights=weights[order])
    assert shuffled.threshold == on_scores(scores, weights=weights).threshold
    assert (
        on_scores(scores, weights=torch.full((300,), 0.1)).threshold == on_scores(scores).threshold
    )


def test_a_bad_weight_at_prediction_is_never_confident():
    rule = on_scores(range(50), weights=torch.ones(50))
    assert rule(torch.zeros(3), weights=[math.nan, -1, math.inf])[:, 1].isinf().all()


def test_a_tiny_effective_sample_warns():
    with pytest.warns(cp.CalibrationWarning, match=r"effective sample size of 1\.2 out of 100"):
        on_scores(range(100), weights=[1000.0] + [1.0] * 99)


def test_seeded_fits_repeat_and_leave_the_global_generator_alone():
    (logits, labels), u = calibrated_logits(300), torch.rand(300)
    state = torch.get_rng_state()
    first, second, other = (
        cp.SplitConformal(cp.APS(), seed=s).fit(logits, labels) for s in (3, 3, 4)
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert first.threshold == second.threshold == other.threshold  # the seed is for calls with u
    assert torch.equal(first.p_values(logits, u), second.p_values(logits, u))
    assert not torch.equal(first.p_values(logits, u), other.p_values(logits, u))


@pytest.mark.parametrize("score", [cp.LAC(), cp.APS()])
def test_allow_empty_false_only_fills_empty_sets(score):
    logits, labels = calibrated_logits(500, 3, 20.0)
    new, u = cp.to_logits(torch.tensor([[0.97, 0.02, 0.01]] * 100)), torch.rand(100)
    free, filled = (
        cp.SplitConformal(score, 0.3, allow_empty=allow).fit(logits, labels)(new, u=u)
        for allow in (True, False)
    )
    assert not free.any(1).all()
    assert torch.equal(filled, free | torch.tensor([True, False, False]))


@pytest.mark.parametrize("score", [cp.LAC(), cp.APS(), cp.APS(include_last=True), cp.SAPS()])
@pytest.mark.parametrize("options", [{}, {"by_class": True}, {"class_weights": [1, 2, 0.5]}])
@pytest.mark.parametrize("extras", [(), ("groups",), ("groups", "weights")])
def test_sets_are_the_classes_whose_p_value_exceeds_alpha(score, options, extras):
    (logits, labels), u = calibrated_logits(600, 3), torch.rand(600)
    columns = {"groups": torch.arange(600) % 2, "weights": 0.5 + torch.rand(600)}
    given = {name: columns[name] for name in extras}
    rule = cp.SplitConformal(score, **options).fit(logits, labels, **given)
    new = logits.roll(1, 0) * 0.9
    p_values = rule.p_values(new, u, **given)
    for alpha in (0.1, 0.37):
        assert torch.equal(p_values > alpha, rule(new, alpha=alpha, u=u, **given))


def test_p_values_count_the_calibration_scores():
    logits, labels = calibrated_logits(60, 3)
    scores = 1 - logits.double().softmax(1)
    calibration = scores[torch.arange(40), labels[:40]]
    expected = (1 + (calibration >= scores[40:, :, None]).sum(-1)).double() / 41
    rule = cp.SplitConformal(cp.LAC()).fit(logits[:40], labels[:40])
    torch.testing.assert_close(rule.p_values(logits[40:]), expected)


@pytest.mark.filterwarnings("ignore:Every calibration sample has")
def test_by_class_is_a_separate_fit_for_each_class():
    logits, labels = calibrated_logits(600, 3)
    rule = cp.SplitConformal(cp.LAC(), by_class=True).fit(logits, labels)
    for k in range(3):
        alone = cp.SplitConformal(cp.LAC()).fit(logits[labels == k], labels[labels == k])
        assert rule.threshold[k] == alone.threshold
        assert torch.equal(rule(logits)[:, k], alone(logits)[:, k])


def test_scant_classes_and_groups_are_named_in_one_warning():
    logits, labels = torch.randn(45, 4), torch.tensor([0] * 20 + [1] * 3 + [3] * 22)
    with pytest.warns(cp.CalibrationWarning, match="class 1 has 3, class 2 has 0") as caught:
        rule = cp.SplitConformal(cp.LAC(), by_class=True).fit(logits, labels)
    assert len(caught) == 1
    assert rule(logits)[:, 1:3].all()
    with pytest.warns(cp.CalibrationWarning, match="group 'north' has 2"):
        on_scores(range(22), groups=["south"] * 20 + ["north"] * 2)


@pytest.mark.parametrize(
    ("groups", "new"),
    [(torch.tensor([-4, 70] * 20), torch.tensor([70, 5])), (["a", "b"] * 20, ["b", "c"])],
)
def test_an_unseen_group_gets_everything(groups, new):
    rule = on_scores(range(40), groups=groups)
    with pytest.warns(cp.CalibrationWarning, match="not seen in calibration"):
        intervals = rule(torch.zeros(2), groups=new)
    assert intervals[:, 1].tolist() == pytest.approx([37, math.inf])


LOGITS, LABELS = calibrated_logits(40, 3)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: lac_rule(alpha=90), "For 90% coverage, pass alpha=0.1"),
        (lambda: lac_rule(alpha=0), "strictly between 0 and 1"),
        (lambda: lac_rule(alpha="0.1"), "must be a number"),
        (lambda: cp.SplitConformal(cp.LAC), r"pass LAC\(\) instead"),
        (lambda: lac_rule().fit(LOGITS, LABELS + 1), "outside the classes 0 to 2"),
        (lambda: lac_rule().fit(LOGITS, LABELS[:-1]), "40 samples but target has 39"),
        (lambda: lac_rule().fit(LOGITS[:0], LABELS[:0]), "no samples"),
        (lambda: lac_rule().fit(LOGITS, LABELS.float().log()), "target is fractional|NaN"),
        (lambda: lac_rule().fit(LOGITS, LABELS)(torch.zeros(2, 4)), "fit saw 3"),
        (lambda: lac_rule().fit(LOGITS, LABELS)(LOGITS[0]), r"add a batch axis"),
        (lambda: lac_rule()(LOGITS), "not fitted. Call fit"),
        (lambda: lac_rule().fit(*dense_logits(20)), "use RiskControl"),
        (lambda: lac_rule(delta=0.1, class_weights=[1, 1, 1]), "delta does not combine"),
        (lambda: lac_rule(delta=0.1).fit(LOGITS, LABELS, weights=torch.ones(40)), "delta does not"),
        (lambda: lac_rule().fit(LOGITS, LABELS, weights=torch.ones(40))(LOGITS), "with weights"),
        (lambda: lac_rule().fit(LOGITS, LABELS)(LOGITS, weights=torch.ones(40)), "without weights"),
        (lambda: lac_rule().fit(LOGITS, LABELS, groups=[0] * 40)(LOGITS), "with groups"),
        (lambda: lac_rule().fit(LOGITS, LABELS, weights=-torch.ones(40)), "weights is negative"),
        (lambda: lac_rule().fit(LOGITS, LABELS, groups=torch.rand(40)), "groups is fractional"),
        (lambda: lac_rule().fit(LOGITS, LABELS, groups=torch.ones(40) / 0), "groups is infinite"),
        (lambda: lac_rule(class_weights=[1, 2]).fit(LOGITS, LABELS), "one for each class"),
        (lambda: cp.SplitConformal(cp.CQR(), by_class=True), "groups="),
        (lambda: cp.SplitConformal(cp.APS()).fit(LOGITS, LABELS)(LOGITS, u=[0.5]), r"\(40,\)"),
        (lambda: setattr(lac_rule().fit(LOGITS, LABELS), "alpha", 0.05), "cannot change after fit"),
    ],
)
def test_refusals_name_the_cause(action, message):
    with pytest.raises((ValueError, TypeError, AttributeError, cp.NotFittedError), match=message):
        action()


def test_probabilities_given_as_logits_are_refused():
    with pytest.raises(ValueError, match="to_logits"):
        lac_rule().fit(LOGITS.softmax(1), LABELS)
