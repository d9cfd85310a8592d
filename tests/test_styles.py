"""Every style of module and batch gives the right sets, or a message whose advice does."""

import logging

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import distributions, nn
from torch.utils.data import DataLoader

import torchcp_lite as cp
from torchcp_lite.callbacks import ConformalCallback

from . import styles
from .data import assert_same_state, covered, loader, noisy_line
from .modules import Data, Regressor, class_rows, line_rows, quiet_trainer
from .test_callbacks import lac
from .test_serving import exported
from .test_wrappers import conformal

(X, Y), (NEW, TRUTH) = class_rows(201, 2), class_rows(151, 3)


def as_the_step(model, x):
    """The ``output_fn`` that a user writes from the advice."""
    return model.logits(x)


def right_sets(model):
    with torch.no_grad():
        return cp.SplitConformal(cp.LAC()).fit(model.eval().logits(X), Y)(model.logits(NEW))


def assert_serves(model, tmp_path, fit=True, **options):
    saver = ModelCheckpoint(tmp_path)
    trainer = quiet_trainer(lac(**options), saver)
    if fit:
        trainer.fit(model, datamodule=Data())
    (logged,) = trainer.test(model, datamodule=Data(), verbose=False)
    expected = right_sets(model)
    assert logged["conformal/coverage"] == pytest.approx(covered(expected, TRUTH).float().mean())
    accuracy = (model.logits(NEW).argmax(1) == TRUTH).float().mean()
    assert logged["conformal/accuracy"] == pytest.approx(accuracy)
    if "NoForward" in type(model).__name__:  # Lightning itself refuses to predict with these
        answers = [trainer.callbacks[0].wrap(model)(NEW)]
    else:
        answers = trainer.predict(model, loader(NEW))
    assert torch.equal(torch.cat([answer["sets"] for answer in answers]), expected)
    assert not {"forward", "test_step", "validation_step", "training_step"} & set(vars(model))
    if fit:
        served = cp.ConformalModel.from_checkpoint(saver.best_model_path, type(model)(), **options)
        assert torch.equal(served(NEW)["sets"], expected)


@pytest.mark.parametrize("fit", [True, False])
@pytest.mark.parametrize("style", styles.FITTING)
def test_one_line_is_enough(style, fit, tmp_path):
    assert_serves(style(), tmp_path, fit)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("style", [styles.Template, styles.LogSoftmax, styles.Ensemble])
def test_half_precision_is_no_false_alarm(style, precision):
    trainer = quiet_trainer(lac(), precision=precision)
    trainer.fit(model := style(), datamodule=Data())
    assert trainer.test(model, datamodule=Data(), verbose=False)[0]["conformal/coverage"] > 0.7


def test_a_model_that_is_random_in_eval_mode_is_no_false_alarm():
    trainer = quiet_trainer(callback := lac())
    trainer.fit(styles.Samples(), datamodule=Data())
    assert callback.rule.fitted


@pytest.mark.parametrize("style", [*styles.FITTING[:3], styles.NoForwardWithTeacher])
@pytest.mark.parametrize("sanity", [0, 2])
def test_training_is_bit_for_bit_the_same(style, sanity):
    def train(*callbacks):
        torch.manual_seed(1)
        trainer = quiet_trainer(*callbacks, max_epochs=2, num_sanity_val_steps=sanity)
        trainer.fit(model := style(), datamodule=Data())
        return model, torch.get_rng_state(), trainer.callback_metrics["val_loss"]

    (plain, *rest), (model, *others) = train(), train(lac(log_validation=True))
    assert_same_state(model, plain)
    torch.testing.assert_close(others, rest, rtol=0, atol=0)


@pytest.mark.parametrize("style", styles.DIFFERING)
def test_a_step_that_predicts_otherwise_is_refused_and_an_output_fn_serves(style, tmp_path):
    trainer = quiet_trainer(lac())
    with pytest.raises(ValueError, match=f"validation_step.*{styles.DIFFERING[style]}"):
        trainer.fit(style(), datamodule=Data())
    assert trainer.global_step == 0
    assert_serves(style(), tmp_path, output_fn=as_the_step)


@pytest.mark.parametrize("fit", [True, False])
@pytest.mark.parametrize("style", styles.DIFFERING)
def test_a_difference_that_shows_only_after_training_has_begun_warns_once(style, fit):
    model = style()
    trainer = quiet_trainer(lac(), lac(name="other"), max_epochs=2, num_sanity_val_steps=0)
    with pytest.warns(cp.CalibrationWarning, match=styles.DIFFERING[style]) as caught:  # noqa: PT031
        if fit:
            trainer.fit(model, datamodule=Data())
        trainer.test(model, datamodule=Data(), verbose=False)
    (warning,) = (w for w in caught if w.category is cp.CalibrationWarning)
    assert ("validation_step" if fit else "test_step") in str(warning.message)


@pytest.mark.parametrize("stage", ["fit", "test"])
@pytest.mark.parametrize("style", styles.FAILING)
def test_a_call_that_cannot_work_fails_and_an_output_fn_serves(style, stage, tmp_path):
    trainer = quiet_trainer(lac())
    with pytest.raises((TypeError, ValueError), match="output_fn"):
        getattr(trainer, stage)(style(), datamodule=Data())
    assert trainer.global_step == 0
    assert_serves(style(), tmp_path, output_fn=as_the_step)


def test_without_validation_the_training_step_shows_which_submodule_predicts():
    model, callback = styles.NoForwardWithTeacher(), lac(dataloader=loader(X, Y))
    quiet_trainer(callback).fit(model, Data().train_dataloader())
    served = callback.wrap(model)
    assert torch.equal(served(NEW)["sets"], right_sets(model))
    assert torch.equal(exported(served, NEW[:5], {}).module()(NEW)["sets"], right_sets(model))
    plain = styles.NoForward()
    assert torch.equal(conformal(plain).fit([(X, Y)])(NEW)["sets"], right_sets(plain))


def test_a_regressor_whose_step_changes_the_units_is_refused():
    class Unscaling(Regressor):
        def validation_step(self, batch, index):
            self.log("mae", (self(batch[0]).squeeze(1) * 7 + 2 - batch[1]).abs().mean())

    model, callback = Unscaling(), ConformalCallback(cp.SplitConformal(cp.Residual()))
    with pytest.raises(ValueError, match=r"computes more from that \(squeeze, mul, add\)"):
        quiet_trainer(callback).fit(model, datamodule=Data(line_rows))


def in_batches(pack, *columns):
    return DataLoader([pack(*batch) for batch in loader(*columns)], None, collate_fn=lambda b: b)


def assert_read(style, **options):
    function, labelled, unlabelled = style
    model = styles.taking(function)
    trainer, expected = (
        quiet_trainer(lac(dataloader=in_batches(labelled, X, Y), **options)),
        right_sets(model),
    )
    (logged,) = trainer.test(model, in_batches(labelled, NEW, TRUTH), verbose=False)
    assert logged["conformal/coverage"] == pytest.approx(covered(expected, TRUTH).float().mean())
    for batches in (in_batches(labelled, NEW, TRUTH), in_batches(unlabelled, NEW)):
        assert torch.equal(
            torch.cat([b["sets"] for b in trainer.predict(model, batches)]), expected
        )
    wrapped = conformal(model).fit(in_batches(labelled, X, Y), **options)
    assert torch.equal(wrapped.rule(model.logits(NEW)), expected)


@pytest.mark.parametrize("name", styles.BATCHES)
def test_batches_are_read_without_help(name):
    assert_read(styles.BATCHES[name])


@pytest.mark.parametrize("name", styles.UNCLEAR)
def test_an_unclear_batch_is_asked_about_and_a_batch_fn_serves(name):
    function, labelled, _ = styles.UNCLEAR[name]
    batches = in_batches(labelled, X, Y)
    with pytest.raises(ValueError, match="def batch_fn"):
        quiet_trainer(lac(dataloader=batches)).test(styles.taking(function), batches)
    with pytest.raises(ValueError, match="def batch_fn"):
        conformal(styles.taking(function)).fit(batches)
    assert_read(styles.UNCLEAR[name], batch_fn=styles.BATCH_FNS[name])


def test_an_encoding_keeps_its_type_and_reaches_the_device():
    from transformers import BatchEncoding

    class OnMeta(nn.Linear):
        def forward(self, encoding):
            assert isinstance(encoding, BatchEncoding)
            assert encoding.input_ids.is_meta
            raise InterruptedError

    with pytest.raises(InterruptedError):
        conformal(OnMeta(4, 3, device="meta")).fit([(BatchEncoding({"input_ids": X}), Y)])


def test_what_was_read_is_reported_once(caplog):
    batches = in_batches(styles.BATCHES["mapping"][1], X, Y)
    with caplog.at_level(logging.INFO, "torchcp_lite"):
        quiet_trainer(lac(dataloader=batches), max_epochs=2).fit(
            styles.CallsNet(), loader(NEW, TRUTH)
        )
        conformal(nn.Linear(4, 3), calibrator=cp.PlattScaling()).fit(batches, max_values=90)
    aside = "left aside: batch['path'], batch['id']"
    said = f"reads inputs: batch['image']; target: batch['label']; {aside}."
    ours = [record.message for record in caplog.records if record.name == "torchcp_lite"]
    assert ours == [f"ConformalCallback {said}", f"ConformalModel {said}"]


class Giving(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self, x):
        return self.make(x[:, 0], x[:, 1])


@pytest.mark.parametrize(
    ("make", "score", "expected"),
    [
        (lambda m, s: (m, s**2), cp.ScaledResidual("variance"), lambda m, s: [m, s**2]),
        (lambda m, s: [m - s, m + s], cp.CQR(), lambda m, s: [m - s, m + s]),
        (distributions.Normal, cp.ScaledResidual("log_variance"), lambda m, s: [m, 2 * s.log()]),
        (distributions.Normal, cp.ScaledResidual(), lambda m, s: [m, s]),
        (
            lambda m, s: distributions.NegativeBinomial(5, logits=m),
            cp.Residual(),
            lambda m, s: [5 * m.exp()],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The model's errors are about")
def test_pairs_and_distributions_are_read_as_the_score_needs(make, score, expected):
    _, mean, std, y = noisy_line(200)
    x, output = torch.stack([mean, std], 1), torch.stack(expected(mean, std), 1)
    intervals = conformal(Giving(make), score).fit([(x, y)])(x)["intervals"]
    torch.testing.assert_close(intervals, cp.SplitConformal(score).fit(output, y)(output))


@pytest.mark.parametrize(
    ("make", "score", "output_fn"),
    [
        (distributions.Normal, cp.CQR(), lambda m, x: m(x).icdf(torch.tensor([[0.2], [0.8]])).T),
        (lambda m, s: (m, s), cp.Residual(), lambda m, x: m(x)[0]),
    ],
)
def test_an_output_that_the_score_cannot_read_asks_for_an_output_fn(make, score, output_fn):
    _, mean, std, y = noisy_line(200)
    x = torch.stack([mean, std], 1)
    with pytest.raises(TypeError, match="def output_fn"):
        conformal(Giving(make), score).fit([(x, y)])
    wrapped = conformal(Giving(make), score, output_fn=output_fn)
    assert covered(wrapped.fit([(x, y)])(x)["intervals"], y).sum() == 181


def test_a_categorical_gives_its_logits_and_a_count_model_does_not():
    wrapped = conformal(nn.Identity(), output_fn=lambda m, z: distributions.Categorical(logits=z))
    torch.testing.assert_close(wrapped.fit([(X, Y)])(X)["probs"], X.softmax(1))
    with pytest.raises(TypeError, match="NegativeBinomial"):
        conformal(Giving(lambda m, s: distributions.NegativeBinomial(5, logits=m))).fit(
            [(X, Y > 0)]
        )
