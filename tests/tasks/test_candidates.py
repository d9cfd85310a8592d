"""``padded=True``: each sample has its own candidates, and may lack the right one."""

import math

import lightning as L
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad
from torch.testing import assert_close

import torchcp_lite as cp
from tests.support.assertions import assert_coverage, assert_mean_between
from tests.support.data import seeded
from tests.support.modules import quiet_trainer
from torchcp_lite import metrics
from torchcp_lite.callbacks import CalibrationCallback, ConformalCallback
from torchcp_lite.report import collect_outputs, compare

INF = math.inf


class Own(cp.scores.ClassScore):
    """Its score of a padded slot is finite."""

    def all_scores(self, logits, u):
        return 1 - logits.softmax(1)


SCORES = {
    "LAC": cp.LAC,
    "APS": cp.APS,
    "textbook APS": lambda: cp.APS(include_last=True),
    "RAPS": lambda: cp.RAPS(0.05, 1),
    "tuned RAPS": lambda: cp.RAPS("auto", 1),
    "SAPS": cp.SAPS,
    "own": Own,
}
RULES = {
    "split": lambda score, **options: cp.SplitConformal(score, padded=True, **options),
    "risk": lambda score, **options: cp.RiskControl(
        score, cp.miscoverage_rate, padded=True, **options
    ),
}


def questions(n, seed=0, missing=0.04, most=9, fewest=1):
    """Calibrated logits, given that the truth is a candidate."""
    generator = seeded(seed)
    counts = torch.randint(fewest, most + 1, (n, 1), generator=generator)
    logits = 2 * torch.randn(n, most, generator=generator)
    logits = logits.masked_fill(torch.arange(most) >= counts, -INF)
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    return logits, labels.masked_fill(torch.rand(n, generator=generator) < missing, -1)


def batches(logits, labels, size=3):
    """Each is as wide as its widest sample, so some have a single column."""
    pairs = zip(logits.split(size), labels.split(size), strict=True)
    return [(z[:, : max(1, int((z > -INF).sum(1).max()))], y) for z, y in pairs]


def found(sets, labels):
    return sets[torch.arange(len(labels)), labels] & (labels >= 0)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("score", SCORES)
def test_coverage_is_end_to_end_and_padding_is_in_no_set(rule, score):
    logits, labels = questions(20_000, 1, fewest=2)
    fitted = RULES[rule](SCORES[score](), alpha=0.2).fit(*questions(2000, fewest=2))
    sets = fitted(logits)
    assert not (sets & (logits == -INF)).any()
    if score == "textbook APS":
        assert 0.79 < found(sets, labels).float().mean() < 0.965
    else:
        assert_coverage(found(sets, labels), fitted.fit_metadata["rows"], 0.2)
    assert metrics.coverage(sets, labels) == pytest.approx(found(sets, labels).float().mean())


def test_the_threshold_is_that_of_the_definition():
    logits, labels = questions(499)
    own = -logits.double().log_softmax(1)[torch.arange(499), labels]
    expected = own.masked_fill(labels < 0, INF).sort().values[449]
    for make in RULES.values():
        threshold = make(cp.LAC()).fit(logits, labels).threshold
        assert threshold == pytest.approx(1 - math.exp(-expected))


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("mask", [-INF, -1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_set_does_not_depend_on_the_padding(score, mask):
    rule = RULES["split"](SCORES[score]()).fit(*questions(1000))
    logits = questions(60, 1)[0]
    sets = rule(logits)
    wider = pad(logits, (0, 200), value=-INF).nan_to_num(neginf=mask)
    assert torch.equal(rule(wider), pad(sets, (0, 200)))
    for row, expected in zip(logits, sets, strict=True):
        assert torch.equal(rule(row[row > -INF][None])[0], expected[row > -INF])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.filterwarnings("ignore:alpha is the miss rate")
def test_even_an_infinite_threshold_and_nan_leave_the_padding_out(rule):
    fitted = RULES[rule](cp.APS()).fit(*questions(300, missing=0))
    rows = torch.tensor([[0, math.nan, -INF], [-INF] * 3, [1, -INF, 0]])
    assert fitted(rows)[:2].tolist() == [[True, True, False], [False] * 3]
    if rule == "split":
        with pytest.warns(cp.CalibrationWarning, match="needed"):
            assert fitted(rows, alpha=1e-4)[1:].tolist() == [[False] * 3, [True, False, True]]
        assert (fitted.p_values(rows[1:])[rows[1:] == -INF] == 0).all()
        filled = RULES[rule](cp.LAC(), alpha=0.9, allow_empty=False).fit(*questions(300))
        assert filled(rows[1:]).tolist() == [[False] * 3, [True, False, False]]


@pytest.mark.parametrize("rule", RULES)
def test_a_sample_without_candidates_or_with_its_label_on_padding_is_missed(rule):
    logits, labels = questions(1000, missing=0, most=8)
    marked = labels.clone().index_fill_(0, torch.arange(40), -1)
    expected = RULES[rule](cp.LAC()).fit(logits, marked).threshold
    logits = pad(logits, (0, 1), value=-INF)
    logits[:20], marked[20:40] = -INF, 8
    assert RULES[rule](cp.LAC()).fit(logits, marked).threshold == pytest.approx(float(expected))


def with_misses(count, n=1000):
    logits, labels = questions(n, missing=0)
    return logits, labels.index_fill(0, torch.arange(count), -1)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("score", ["LAC", "APS", "own"])
def test_too_many_missing_truths_give_the_reachable_coverage(rule, score):
    with pytest.raises(ValueError, match=r"0\.9 cannot be reached.* reach 0\.850"):
        RULES[rule](SCORES[score]()).fit(*with_misses(150))
    with pytest.warns(cp.CalibrationWarning, match=r"0\.910 ± 0\.009, within sampling error"):
        RULES[rule](SCORES[score]()).fit(*with_misses(90))
    fitted = RULES[rule](SCORES[score]()).fit(*with_misses(60))
    with pytest.raises(ValueError, match=r"0\.95 cannot be reached.* reach 0\.940"):
        fitted(questions(5)[0], alpha=0.05)


def test_groups_weights_and_delta_count_missing_truths_too():
    data, first = with_misses(50), torch.arange(1000) < 150
    with pytest.raises(ValueError, match=r"in group 'a'.* 0\.667"):
        RULES["split"](cp.LAC()).fit(*data, groups=["a" if f else "b" for f in first])
    with pytest.raises(ValueError, match="cannot be reached"):
        RULES["split"](cp.LAC()).fit(*data, weights=1 + 3 * first)
    with pytest.warns(cp.CalibrationWarning, match="cannot be certified"):
        RULES["split"](cp.LAC(), delta=1e-6).fit(*with_misses(75))


def test_a_group_of_one_missing_truth_does_not_stop_the_fit():
    with pytest.warns(cp.CalibrationWarning) as caught:
        rule = RULES["split"](cp.LAC()).fit(*with_misses(1), groups=["a"] + ["b"] * 999)
    assert any("'a'" in str(warning.message) for warning in caught)
    assert rule(questions(9)[0], groups=["b"] * 9).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_masks_alone_are_no_candidates_but_very_low_logits_are(dtype):
    rule = RULES["split"](cp.LAC()).fit(*questions(1000))
    masks = torch.tensor([[-1e4, -1e4], [-1e4, -INF], [-65504, -65504]], dtype=dtype)
    assert not rule(masks).any()
    assert rule(torch.tensor([[-12_000, -13_000]], dtype=dtype)).tolist() == [[True, False]]


def test_a_column_of_targets_goes_with_a_batch_of_one_candidate():
    logits, labels = questions(1000)
    batches = [(logits, labels), (logits[:8, :1], torch.zeros(8, dtype=torch.long))]
    thresholds = [
        cp.ConformalModel(
            torch.nn.Identity(), RULES["split"](cp.LAC()), calibrator=cp.TemperatureScaling()
        )
        .fit([(x, y.reshape(shape)) for x, y in batches])
        .rule.threshold
        for shape in ((-1,), (-1, 1))
    ]
    assert_close(*thresholds)


def test_temperature_is_that_of_the_candidates_and_lifts_no_padding():
    logits, labels = questions(2000)
    fitted = cp.TemperatureScaling(padded=True).fit(3 * logits, labels)
    known = labels >= 0
    grid = torch.linspace(2, 4, 201)
    losses = torch.stack([cross_entropy(3 * logits[known] / t, labels[known]) for t in grid])
    assert fitted.temperature == pytest.approx(float(grid[losses.argmin()]), abs=0.01)
    for rows in (logits[:9, :1], pad(logits, (0, 3), value=-INF)):
        assert_close(fitted(rows.nan_to_num(neginf=-1e4)), rows / fitted.temperature.float())
    first = logits.scatter(1, labels.clamp(min=0)[:, None], logits[:, :1])
    first[:, 0] = logits[torch.arange(2000), labels.clamp(min=0)]
    again = cp.TemperatureScaling(padded=True).fit(3 * first, labels.clamp(max=0))
    assert again.temperature == pytest.approx(float(fitted.temperature), rel=1e-4)


def test_abstention_counts_a_missing_truth_as_an_error():
    errors = []
    logits, labels = questions(20_000, 99)
    for seed in range(10):
        rule = cp.SelectivePrediction(0.1, padded=True).fit(*questions(3000, seed))
        errors.append((logits.argmax(1) != labels)[rule(logits)].float().mean())
    assert_mean_between(errors, 0.06, 0.1)
    assert rule([[-INF, -INF], [0.3, -INF]]).tolist() == [False, True]


def test_several_right_candidates_and_a_loss_of_ones_own():
    def draw(seed):
        logits = questions(2000, seed)[0]
        chance = logits.sigmoid().masked_fill(logits == -INF, 0.01)  # some were not retrieved
        return logits, torch.bernoulli(chance, generator=seeded(seed + 1)).long()

    def share_missed(sets, right):
        return (right * ~sets).sum(1) / right.sum(1).clamp(min=1)

    (logits, right), thresholds = draw(5), []
    for loss in (cp.false_negative_rate, share_missed):
        rule = cp.RiskControl(cp.MultiLabel(), loss, padded=True, skip_empty=True).fit(*draw(0))
        assert not (rule(logits) & (logits == -INF)).any()
        thresholds.append(float(rule.threshold))
        assert_mean_between(share_missed(rule(logits), right)[right.any(1)], 0.1, 0.1, sigmas=6)
    assert thresholds[0] == pytest.approx(thresholds[1])
    ragged = [(z[:, :width], y[:, :width]) for width, z, y in [(5, *draw(0)), (9, *draw(2))]]
    wrapped = cp.ConformalModel(nn.Identity(), rule, calibrator=cp.TemperatureScaling()).fit(ragged)
    assert wrapped.evaluate(ragged)["risk"] == pytest.approx(0.1, abs=0.02)


def test_each_position_of_a_sequence_may_have_its_own_candidates():
    def draw(seed):
        logits, labels = questions(3000, seed)
        labels = labels.reshape(1000, 3).masked_fill(torch.eye(3).repeat(334, 1)[:1000] > 0, -100)
        return logits.reshape(1000, 3, 9), labels

    wrapped = cp.ConformalModel(
        nn.Identity(), RULES["risk"](cp.LAC()), calibrator=cp.TemperatureScaling(), class_axis=-1
    )
    logits, labels = draw(0)
    wrapped.fit([(logits, labels), (pad(logits[:9, :2], (0, 2), value=-INF), labels[:9, :2])])
    logits, labels = draw(1)
    hits = found(wrapped(logits)["sets"].flatten(0, 1), labels.flatten().clamp(min=-1))
    missed = 1 - hits.reshape(1000, 3).sum(1) / 2
    assert_mean_between(missed, 0.1, 0.1, sigmas=6)
    assert wrapped.evaluate([(logits, labels)])["risk"] == pytest.approx(float(missed.mean()))


@pytest.mark.parametrize("max_values", [10**7, 3000])
@pytest.mark.parametrize("rule", RULES)
def test_a_wrapper_takes_batches_of_any_width(rule, max_values):
    def fitted(loader):
        own = RULES[rule](cp.RAPS("auto", 1))
        wrapped = cp.ConformalModel(nn.Identity(), own, calibrator=cp.TemperatureScaling())
        return wrapped.fit(loader, max_values=max_values)

    data, (logits, labels) = questions(900), questions(300, 1)
    logits[0], labels[0] = -INF, -1
    wrapped = fitted(batches(*data))
    if max_values > 3000:
        assert wrapped.rule.threshold == pytest.approx(float(fitted([data]).rule.threshold))
    result, known = wrapped(logits), labels >= 0
    assert_close(result["probs"], result["logits"].softmax(1).nan_to_num(0))
    assert wrapped(logits[1:3, :1])["probs"].tolist() == [[1.0], [1.0]]
    measured = wrapped.evaluate(
        [(z, y, y * 0) for z, y in batches(logits, labels, 1)], batch_fn=_groups
    )
    expected = {
        "coverage": found(result["sets"], labels).float().mean(),
        "worst_group_coverage": found(result["sets"], labels).float().mean(),
        "set_size": result["sets"].sum(1).float().mean(),
        "accuracy": (logits.argmax(1) == labels).float().mean(),
        "log_loss": cross_entropy(result["logits"][known], labels[known]),
        "ece": metrics.expected_calibration_error(result["probs"][known], labels[known]),
    }
    for key, value in expected.items():
        assert measured[key] == pytest.approx(float(value), abs=1e-5), key
    assert "worst_class_coverage" not in measured


def _groups(batch):
    return {"input": batch[0], "target": batch[1], "groups": batch[2]}


def test_probabilities_padded_with_zeros():
    logits, labels = questions(600)
    loader = [(z.softmax(1), y) for z, y in batches(logits, labels)]
    wrapped = cp.ConformalModel(nn.Identity(), RULES["split"](cp.LAC()), from_logits=False)
    sets = wrapped.fit(loader)(logits.softmax(1))["sets"]
    assert torch.equal(sets, RULES["split"](cp.LAC()).fit(logits, labels)(logits))
    with pytest.raises(ValueError, match="look like probabilities"):
        RULES["split"](cp.LAC()).fit(logits.softmax(1), labels)


class Ranker(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return (x.nan_to_num(neginf=0) * self.scale).masked_fill(x == -INF, -INF)

    def training_step(self, batch, index):
        return cross_entropy(self(batch[0]), batch[1], ignore_index=-1)

    def validation_step(self, batch, index):
        self.log("val_loss", cross_entropy(self(batch[0]), batch[1], ignore_index=-1))

    def test_step(self, batch, index):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


@pytest.mark.slow
def test_callbacks_checkpoints_and_onnx(tmp_path):
    train, validation, held_out, test = (
        torch.utils.data.DataLoader(batches(*questions(n, seed), 8), batch_size=None)
        for seed, n in enumerate((40, 200, 1000, 400))
    )
    options = {"dataloader": held_out, "log_validation": True}
    callbacks = [
        ConformalCallback(RULES["split"](cp.APS()), calibrator=cp.TemperatureScaling(), **options),
        ConformalCallback(cp.SelectivePrediction(0.2, padded=True), name="abstain", **options),
        CalibrationCallback(cp.TemperatureScaling(padded=True), **options),
    ]
    model, trainer = (
        Ranker(),
        quiet_trainer(*callbacks, logger=L.pytorch.loggers.TensorBoardLogger(tmp_path)),
    )
    trainer.fit(model, train, validation)
    (logged,) = trainer.test(model, test, verbose=False)
    logits, labels = questions(400, 3)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    served = cp.ConformalModel.from_checkpoint(tmp_path / "last.ckpt", Ranker(), name="conformal")
    sets = served(logits)["sets"]
    assert logged["conformal/coverage"] == pytest.approx(float(found(sets, labels).float().mean()))
    accepted = callbacks[1].wrap(model)(logits)["accepted"]
    wrong = (logits.argmax(1) != labels)[accepted].float().mean()
    assert logged["abstain/accepted_error"] == pytest.approx(float(wrong))
    served.to_onnx(tmp_path / "model.onnx", logits[:4, :6])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for rows in (logits, logits[:, :1], torch.full((2, 40), -INF)):
        probs, sets = session.run(["probs", "sets"], {"x": rows.contiguous().numpy()})
        assert_close(torch.from_numpy(probs), served(rows)["probs"])
        assert torch.equal(torch.from_numpy(sets), served(rows)["sets"])


def test_compare_takes_padded_rules():
    methods = [RULES["split"](cp.LAC()), (RULES["split"](cp.APS()), cp.TemperatureScaling())]
    outputs = collect_outputs(nn.Identity(), batches(*questions(2000, fewest=2)))
    assert_close(outputs, questions(2000, fewest=2))
    comparison = compare(*outputs, methods=methods, repeats=3)
    assert all(0.87 < row["coverage"] < 0.93 for row in comparison.to_dict().values())
    assert "padded=True" in comparison.code
    assert str(comparison)


def around(**options):
    return cp.ConformalModel(nn.Identity(), RULES["split"](cp.LAC()), **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: RULES["split"](cp.LAC(), by_class=True),
        lambda: RULES["split"](cp.LAC(), class_weights=[1, 2]),
        lambda: RULES["risk"](cp.LAC(), by_class=True),
        lambda: RULES["split"](cp.PAS()),
        lambda: around(calibrator=cp.PlattScaling()),
        lambda: around(calibrator=cp.AutoCalibration()),
        lambda: around(calibrator=cp.UndersamplingCorrection(0.5)),
        lambda: around(class_names=["a", "b"]),
        lambda: around(drift=cp.DriftMonitor()),
        lambda: cp.Chain([cp.TemperatureScaling(padded=True), cp.PlattScaling()]),
    ],
)
def test_what_needs_fixed_classes_is_refused(make):
    with pytest.raises(ValueError, match="same class in every sample"):
        make()


def test_other_mistakes_are_named():
    logits, labels = questions(100)
    padded = cp.TemperatureScaling(padded=True)
    for call, message in [
        (lambda: cp.SplitConformal(cp.LAC()).fit(*with_misses(3)), "pass padded=True"),
        (lambda: RULES["split"](cp.LAC()).fit(logits[:, 0], labels), "pad_sequence"),
        (lambda: RULES["split"](cp.LAC()).fit(logits, labels + 9), "outside the classes"),
        (lambda: RULES["split"](cp.Residual()), "ignore_nan"),
        (lambda: RULES["risk"](cp.LAC(), ignore_index=-1), "counts as a miss"),
        (lambda: metrics.class_coverage(logits > 0, labels * 0 - 1), "ignore_index=-1"),
        (
            lambda: cp.ConformalModel(
                nn.Identity(), cp.SplitConformal(cp.LAC()), calibrator=padded
            ),
            "Pass it to both",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
