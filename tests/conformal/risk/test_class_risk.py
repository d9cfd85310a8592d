"""Risk control for each class: against brute force, by simulation, and on every path."""

import math
import pickle

import pytest
import torch
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import assert_mean_between
from tests.support.data import calibrated_logits, dense_logits, loader, multilabel_logits
from tests.support.modules import PassThrough, quiet_trainer
from torchcp_lite.callbacks import ConformalCallback


def by_class(score=None, alpha=0.1, **options):
    return cp.RiskControl(score or cp.LAC(), cp.miscoverage_rate, alpha, by_class=True, **options)


def scenes(n, size=6):
    """An easy background, and two hard classes that are in about half of the images."""
    present = torch.rand(n, 3, 1, 1) < torch.tensor([1, 0.5, 0.6])[:, None, None]
    odds = torch.rand(n, 3, size, size) * torch.tensor([3.0, 1, 1])[:, None, None]
    labels = (odds * present).argmax(1)
    truth = nn.functional.one_hot(labels, 3).movedim(-1, 1)
    ease = torch.tensor([4.0, 1, 1.5])[:, None, None] + torch.randn(n, 1, 1, 1)
    return torch.randn(n, 3, size, size) + truth * ease, labels


def missed(sets, truths):
    """Of one class, the missed share in each row that contains it."""
    sets, truths = sets.reshape(len(sets), -1), truths.reshape(len(sets), -1)
    return ((truths & ~sets).sum(1).double() / truths.sum(1))[truths.any(1)]


def holed(logits, labels):
    return logits, labels.masked_fill(torch.rand(labels.shape) < 0.2, 255).byte()


def label_masks():
    logits, target = multilabel_logits(40, 3 * 16)
    return logits.reshape(40, 3, 4, 4), target.reshape(40, 3, 4, 4)


@pytest.mark.parametrize(
    ("score", "data"),
    [
        (cp.LAC(), lambda: scenes(70, 4)),
        (cp.LAC(), lambda: holed(*dense_logits(40))),
        (cp.LAC(), lambda: calibrated_logits(100, 3)),
        (cp.LAC(), lambda: calibrated_logits(100, 1)),
        (cp.MultiLabel(), lambda: multilabel_logits(60, 4)),
        (cp.MultiLabel(), lambda: holed(*label_masks())),
    ],
)
def test_each_threshold_is_the_first_that_meets_its_bound(score, data):
    logits, target = data()
    rule = by_class(score, 0.2, ignore_index=255).fit(logits, target)
    columns = torch.stack([0 * logits, logits], 1) if logits.ndim == 1 else logits
    scores = -columns.double() if score.multilabel else -columns.double().log_softmax(1)
    for alpha in (None, 0.35):
        sets = rule(logits, alpha=alpha)
        for k in range(scores.shape[1]):
            own, truths = scores[:, k], target[:, k] == 1 if score.multilabel else target == k
            for threshold in own[truths].sort().values:
                losses = missed(own <= threshold, truths)
                if (losses.sum() + 1) / (len(losses) + 1) <= (alpha or 0.2) + 1e-9:
                    break
            assert sets[:, k][own <= threshold].all()
            assert not sets[:, k][own > threshold + 1e-3].any()


def test_large_masks_lose_little_to_the_staircase():
    logits, labels = scenes(60, 64)
    sets = by_class(alpha=0.2).fit(logits, labels)(logits)
    for k in range(3):
        losses = missed(sets[:, k], labels == k)
        allowed = (0.2 * (len(losses) + 1) - 1) / len(losses)
        assert allowed - 1.1 / 256 <= losses.mean() <= allowed


@pytest.mark.slow
def test_each_class_meets_its_bound_where_the_marginal_rule_fails():
    risks = {"each": [], "marginal": []}
    for _ in range(150):
        old, (logits, labels) = scenes(120), scenes(100)
        rules = {"each": by_class(), "marginal": cp.RiskControl(cp.LAC(), cp.miscoverage_rate)}
        for name, rule in rules.items():
            sets = rule.fit(*old)(logits)
            risks[name].append([missed(sets[:, k], labels == k).mean() for k in range(3)])
    each, marginal = (torch.tensor(found).T for found in risks.values())
    for found, rows in zip(each, (120, 45, 45), strict=True):  # the bound is tight to 2 / (n + 1)
        assert_mean_between(found, 0.1 - 2 / (rows + 1), 0.1)
    assert_mean_between(marginal[1], 0.3, 1, sigmas=0)


def test_delta_holds_for_each_class():
    logits, labels = scenes(4000)
    broken = []
    for _ in range(40):
        sets = by_class(delta=0.1).fit(*scenes(300))(logits)
        broken += [missed(sets[:, k], labels == k).mean() > 0.1 for k in range(3)]
    assert sum(broken) <= 12
    assert missed(sets[:, 0], labels == 0).mean() > 0.03


def test_rare_classes_are_named_once_and_always_included():
    logits, labels = dense_logits(30, 5)
    labels = labels % 3
    labels[:4, 0, 0] = 3
    with pytest.warns(
        cp.CalibrationWarning, match="in 9 .*class 3 is in 4, class 4 is in 0"
    ) as said:
        rule = by_class().fit(logits, labels)
    assert len(said) == 1
    assert rule(logits)[:, 3:].all()
    assert rule.threshold.isinf().tolist() == [False] * 3 + [True] * 2
    with pytest.warns(cp.CalibrationWarning, match="class 0 is in 30"):
        assert rule(logits, alpha=0.01).all()


def test_a_stream_of_other_sizes_equals_one_fit_and_survives_saving():
    logits, labels = scenes(100, 20)
    labels[:50, 10:] = 255
    batches = [
        *loader(logits[:50, :, :10], labels[:50, :10], batch_size=7),
        (logits[50:], labels[50:]),
    ]
    wrapped = cp.ConformalModel(nn.Identity(), by_class(ignore_index=255))
    whole = by_class(ignore_index=255).fit(logits, labels)
    loaded = by_class(ignore_index=255)
    loaded.load_state_dict(wrapped.fit(batches, progress=False).rule.state_dict())
    for rule in (wrapped.rule, loaded, pickle.loads(pickle.dumps(whole))):
        assert torch.equal(rule(logits, alpha=0.3), whole(logits, alpha=0.3))
    with pytest.raises(ValueError, match="by_class was True and is False"):
        cp.RiskControl(cp.LAC(), cp.miscoverage_rate, ignore_index=255).load_state_dict(
            whole.state_dict()
        )


@pytest.mark.filterwarnings("ignore:At alpha")
def test_memory_does_not_grow_with_the_classes_that_a_row_lacks():
    rule = by_class().fit(torch.randn(20, 5000, 4), torch.randint(5000, (20, 4)))
    assert len(rule.knots) == 20 * 4 + 5000


@pytest.mark.parametrize("each", [False, True])
@pytest.mark.parametrize(
    ("score", "data"), [(cp.LAC(), lambda: scenes(80)), (cp.MultiLabel(), label_masks)]
)
def test_the_callback_logs_the_worst_class(score, data, each):
    rule = cp.RiskControl(score, cp.miscoverage_rate, by_class=each)
    callback, (logits, target) = ConformalCallback(rule, dataloader=loader(*data())), data()
    (logged,) = quiet_trainer(callback).test(PassThrough(), loader(logits, target), verbose=False)
    sets = rule(logits)
    truths = [target[:, k] == 1 if score.multilabel else target == k for k in range(3)]
    pooled = min(sets[:, k][truth].double().mean() for k, truth in enumerate(truths))
    assert logged["conformal/worst_class_coverage"] == pytest.approx(float(pooled))
    worst = max(missed(sets[:, k], truth).mean() for k, truth in enumerate(truths))
    expected = float(worst) if each else math.inf
    assert logged.get("conformal/worst_class_risk", math.inf) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: by_class(cp.Residual()), "got Residual"),
        (lambda: cp.RiskControl(cp.LAC(), missed, by_class=True), "and missed"),
        (lambda: by_class(cp.MultiLabel(), skip_empty=True), "already averages"),
        (
            lambda: by_class(cp.MultiLabel()).fit(*label_masks())(torch.zeros(1, 2, 4, 4)),
            "fit saw 3",
        ),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()
