"""Calibration, test metrics and serving run the model in one way, as Lightning would."""

import copy
import functools
import logging

import lightning as L
import monai
import pytest
import torch
import torch_geometric as pyg
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn import functional as F

import torchcp_lite as cp
from torchcp_lite import metrics
from torchcp_lite.callbacks import ConformalCallback

from . import styles
from .data import assert_same_state, covered, loader, seeded
from .modules import (
    OLD_LIGHTNING,
    Classifier,
    Data,
    Regressor,
    class_rows,
    line_rows,
    quiet_trainer,
    validated_with_averaging,
)
from .test_callbacks import lac
from .test_serving import exported
from .test_wrappers import conformal

(X, Y), (NEW, TRUTH) = class_rows(201, 2), class_rows(151, 3)  # as in Data


def by_hand(logits_of):
    """LAC's threshold and the test's log loss, for a function of the raw inputs."""
    with torch.no_grad():
        threshold = cp.SplitConformal(cp.LAC()).fit(logits_of(X), Y).threshold
        return float(threshold), float(F.cross_entropy(logits_of(NEW).double(), TRUTH))


def found(trainer, model, **options):
    (logged,) = trainer.test(model, datamodule=Data(), verbose=False, **options)
    return float(trainer.callbacks[0].rule.threshold), logged["conformal/log_loss"]


def test_hooks_run_in_eval_mode():
    class Augments(Classifier):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] + 5 * self.training * torch.randn_like(batch[0]), batch[1]]

    model, trainer = Augments(), quiet_trainer(lac())
    trainer.fit(model, datamodule=Data())
    assert model.training
    assert found(trainer, model) == pytest.approx(by_hand(model.eval()), rel=1e-5)


@pytest.mark.parametrize("entry", [0, 1])
def test_a_hook_that_changes_the_inputs_is_told_of_once(entry, tmp_path, caplog):
    class Hooked(Data):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            batch[entry] = (2 - batch[1]) if entry else batch[0].sub_(1)
            return batch

    saver = ModelCheckpoint(tmp_path, save_top_k=-1)
    with caplog.at_level(logging.INFO, "torchcp_lite"):
        quiet_trainer(lac(), saver, max_epochs=2).fit(Classifier(), datamodule=Hooked())
        assert caplog.text.count("when serving") == 1 - entry
        cp.ConformalModel.from_checkpoint(saver.best_model_path, Classifier())
    assert caplog.text.count("when serving") == 2 * (1 - entry)


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
@pytest.mark.filterwarnings("ignore:The model's errors are about")
def test_inputs_are_cast_before_the_hooks_and_targets_stay_exact(precision):
    class Projects(Regressor):
        def __init__(self):
            super().__init__()
            self.projection = nn.Linear(3, 3).requires_grad_(False)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [self.projection(batch[0]), batch[1]]

    model, (x, y) = Projects(), line_rows(99, 2)
    callback = ConformalCallback(cp.SplitConformal(cp.Residual()), dataloader=loader(x, y + 1000))
    quiet_trainer(callback, precision=precision).fit(model, loader(*line_rows(64, 0)))
    output = model(model.projection(x.to(model.dtype)))[:, 0].double()
    expected = (y + 1000 - output).abs().kthvalue(90).values.item()
    assert float(callback.rule.threshold) == pytest.approx(expected, abs=0.02)  # bfloat16 has 4s


class Prices(Regressor):
    """It predicts from 20 to 300, where bfloat16 has steps of up to 2."""

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 1).requires_grad_(False)
        self.net.weight.fill_(280 / 3), self.net.bias.fill_(20.3)
        self.idle = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.net(x).float() + 0 * self.idle


def prices(n, seed):
    x = torch.rand(n, 3, generator=seeded(seed))
    return x, x.sum(1) * 280 / 3 + 20.3 + 0.1 * torch.randn(n, generator=seeded(seed + 9))


def test_intervals_never_use_autocast():
    model, (x, y) = Prices(), prices(151, 3)
    plain = conformal(model, cp.Residual()).fit(Data(prices).calibration_dataloader())
    expected = plain(x)["intervals"]
    callback = ConformalCallback(cp.SplitConformal(cp.Residual()))
    trainer = quiet_trainer(callback, precision="bf16-mixed")
    trainer.fit(model, datamodule=Data(prices))
    (logged,) = trainer.test(model, datamodule=Data(prices), verbose=False)
    assert logged["conformal/coverage"] == pytest.approx(covered(expected, y).float().mean())
    answers = [trainer.predict(model, loader(x, batch_size=151))[0], callback.wrap(model)(x)]
    with torch.autocast("cpu"):
        answers += [plain(x), torch.compile(plain, backend="eager", fullgraph=True)(x)]
        assert plain(x.bfloat16())["intervals"].dtype == torch.float32
    torch.testing.assert_close([answer["intervals"] for answer in answers], [expected] * 4)


@pytest.mark.parametrize("check_weights", [True, False])
def test_intervals_refuse_a_later_cast_to_sixteen_bits(check_weights):
    x, y = prices(99, 0)
    wrapped = conformal(Prices(), cp.Residual(), check_weights=check_weights).fit([(x, y)])
    assert not wrapped.double().float().stale
    for _ in range(2):  # the second time, the weights lose nothing
        with pytest.raises(cp.StaleCalibrationError, match="fit again"):
            wrapped.bfloat16()(x.bfloat16())
        assert covered(wrapped.fit([(x.bfloat16(), y)])(x.bfloat16())["intervals"], y).sum() >= 90
        wrapped.float().fit([(x, y)])
    assert wrapped._apply(torch.zeros_like).stale  # as to_empty does, but with known values
    with pytest.raises(cp.StaleCalibrationError, match="bfloat16 outputs"):
        conformal(nn.Identity(), cp.Residual()).fit([(y, y)])(y.bfloat16())


def test_sets_take_either_precision():
    model, callback = Classifier(), lac()
    quiet_trainer(callback).fit(model, datamodule=Data())
    threshold, wrapped = callback.rule.threshold, callback.wrap(model)
    quiet_trainer(callback, precision="bf16-mixed").test(model, datamodule=Data(), verbose=False)
    assert callback.rule.threshold == threshold
    sets = wrapped(NEW)["sets"]
    assert (wrapped.bfloat16()(NEW.bfloat16())["sets"] == sets).float().mean() > 0.95


class SwapsWeights(styles.CallsSelf):
    def test_step(self, batch, batch_idx):
        own = copy.deepcopy(self.state_dict())
        self.load_state_dict({name: 3 * value for name, value in own.items()})
        super().test_step(batch, batch_idx)
        self.load_state_dict(own)


class TurnsDropoutOn(styles.CallsSelf):
    def test_step(self, batch, batch_idx):
        self.net[2].train()
        super().test_step(batch, batch_idx)
        self.net[2].eval()


@pytest.mark.parametrize("style", [SwapsWeights, TurnsDropoutOn])
def test_the_metrics_are_the_served_models_whatever_the_test_step_does(style):
    model = style()
    with pytest.warns(cp.CalibrationWarning, match="test_step"):
        figures = found(quiet_trainer(lac()), model)
    assert figures == pytest.approx(by_hand(model.eval()), rel=1e-5)


@pytest.mark.parametrize("sanity", [0, 2])
def test_on_fit_start_may_make_what_forward_uses_and_forward_may_log(sanity):
    class Late(Classifier):
        def on_fit_start(self):
            self.shift = torch.ones(4)

        def forward(self, x):
            self.log("size", float(len(x)), on_step=False, on_epoch=True, reduce_fx="sum")
            return self.net(x + self.shift)

    model, trainer = Late(), quiet_trainer(lac(log_validation=True), num_sanity_val_steps=sanity)
    trainer.fit(model, datamodule=Data())
    assert trainer.callback_metrics["size"] in (64, 128)  # of validation or training alone
    assert "log" not in vars(model)
    expected = by_hand(lambda x: model.net.eval()(x + 1))
    assert found(trainer, model) == pytest.approx(expected, rel=1e-5)
    assert trainer.predict(model, loader(NEW))[0]["sets"].shape == (32, 3)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("hook", ["on_test_start", "on_test_epoch_start"])
def test_a_start_hook_of_the_test_may_change_what_forward_uses(hook, stored):
    methods = {
        "scale": 1.0,
        "forward": lambda self, x: self.scale * self.net(x),
        hook: lambda self: setattr(self, "scale", 5.0),
    }
    model, trainer = type("Scaling", (Classifier,), methods)(), quiet_trainer(lac())
    if stored:
        trainer.fit(model, datamodule=Data())
    assert found(trainer, model) == pytest.approx(by_hand(model.eval()), rel=1e-5)


class MonteCarlo(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 32), nn.Dropout(0.5), nn.Linear(32, 1))

    def forward(self, x):
        draws = torch.cat([nn.Sequential.forward(self, x) for _ in range(4)], dim=1)
        return torch.stack([draws.mean(1), draws.std(1)], dim=1)


class InTrain(MonteCarlo):
    def train(self, mode=True):
        super().train(mode)
        self[1].train()
        return self


class InEval(MonteCarlo):
    def eval(self):
        super().eval()
        self[1].train()
        return self


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", [InTrain, InEval])
def test_dropout_that_the_models_own_eval_keeps_on_stays_on(kind, training):
    torch.compiler.reset()
    model, (x, y) = kind() if training else kind().eval(), line_rows(99, 0)
    modes = [module.training for module in model.modules()]
    wrapped = conformal(model, cp.ScaledResidual()).fit([(x, y)])
    compiled = torch.compile(wrapped, backend="eager", fullgraph=True)
    for served in (wrapped, compiled, exported(wrapped, x[:5], {}).module()):
        assert (served(x)["prediction"][:, 1] > 0).all()
    assert [module.training for module in model.modules()] == modes


@pytest.mark.skipif(OLD_LIGHTNING, reason="this Lightning has no WeightAveraging")
def test_a_checkpoint_with_averaged_weights_is_tested_and_saved_with_those(tmp_path):
    from lightning.pytorch.callbacks import EMAWeightAveraging

    model, saver = Classifier(), ModelCheckpoint(tmp_path)
    trainer = quiet_trainer(lac(), EMAWeightAveraging(decay=0.95), saver, max_epochs=3)
    trainer.fit(model, datamodule=Data())
    averaged = Classifier.load_from_checkpoint(saver.best_model_path).eval()
    assert found(trainer, model, ckpt_path="best") == pytest.approx(by_hand(averaged), rel=1e-5)
    trainer.save_checkpoint(tmp_path / "again.ckpt")
    served = cp.ConformalModel.from_checkpoint(tmp_path / "again.ckpt", Classifier())
    assert_same_state(served.model, averaged)


@pytest.mark.skipif(OLD_LIGHTNING, reason="this Lightning has no WeightAveraging")
def test_a_validation_pass_of_our_own_meets_the_averaged_weights():
    callback = lac(log_validation=True, batch_fn=tuple)  # with it, 16 bits need such a pass
    ours, theirs = validated_with_averaging(callback, precision="bf16-true")
    assert ours == pytest.approx(theirs, rel=0.01)


def test_a_weights_only_save_after_fit_keeps_the_calibration(tmp_path):
    model, trainer = Classifier(), quiet_trainer(callback := lac())
    trainer.fit(model, datamodule=Data())
    trainer.save_checkpoint(path := tmp_path / "small.ckpt", weights_only=True)
    assert "optimizer_states" not in torch.load(path)
    served = cp.ConformalModel.from_checkpoint(path, Classifier.load_from_checkpoint(path))
    assert_same_state(served, callback.wrap(model))


def plain(model, x, scale=1):
    return scale * model(x)


def flips(model, x):
    return model(x) + model(x.flip(1))


@pytest.mark.parametrize(
    ("fitted", "other"),
    [(flips, plain), (functools.partial(plain, scale=2), functools.partial(plain, scale=3))],
)
def test_an_output_fn_of_another_name_is_refused(fitted, other, tmp_path):
    model, saver = Classifier(), ModelCheckpoint(tmp_path)
    quiet_trainer(callback := lac(output_fn=fitted), saver).fit(model, datamodule=Data())
    wrapped, path, kind = callback.wrap(model), saver.best_model_path, cp.ConformalModel
    wrapped.save_calibration(tmp_path)
    for load in (
        lambda fn: kind.from_checkpoint(path, Classifier(), output_fn=fn),
        lambda fn: kind.load_calibration(tmp_path, model, output_fn=fn),
        lambda fn: conformal(Classifier(), output_fn=fn).load_state_dict(wrapped.state_dict()),
    ):
        load(fitted), load(lambda model, x: fitted(model, x))
        with pytest.raises(
            ValueError, match=r"output_fn was (flips|plain\(scale=2\)) and is plain"
        ):
            load(other)
    trainer = quiet_trainer(lac(output_fn=other))
    expected = by_hand(functools.partial(other, model.eval()))
    assert found(trainer, model, ckpt_path=path) == pytest.approx(expected, rel=1e-5)


class Nodes(L.LightningModule):
    def __init__(self, pick):
        super().__init__()
        self.net, self.pick = pyg.nn.GCNConv(4, 3), pick

    def forward(self, x, edge_index):
        return self.net(x, edge_index)

    def training_step(self, graph, index):
        nodes = self.pick(graph)
        return F.cross_entropy(self(graph.x, graph.edge_index)[nodes], graph.y[nodes])

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def graph_loader(seed, **entries):
    (x, y), edges = class_rows(201, seed), torch.randint(201, (2, 300), generator=seeded(seed))
    return torch.utils.data.DataLoader([pyg.data.Data(x, edges, y=y, **entries)], None)


HALF = torch.arange(201) % 2 == 0


@pytest.mark.parametrize(
    ("entries", "pick", "cause"),
    [
        ({"train_mask": HALF, "val_mask": ~HALF}, lambda g: g.val_mask, "only some of its nodes"),
        ({"batch_size": 50}, lambda g: slice(g.batch_size), "only some of its nodes"),
        ({"fold": ~HALF}, lambda g: g.fold, "only 100 of the batch's 201"),
        ({"roots": 50}, lambda g: slice(g.roots), "only 50 of the batch's 201"),
    ],
)
def test_a_step_that_compares_only_some_nodes_is_refused(entries, pick, cause):
    model, (train, held) = Nodes(pick), (graph_loader(seed, **entries) for seed in (0, 1))
    trainer = quiet_trainer(lac(dataloader=held))
    with pytest.raises(ValueError, match=cause):
        trainer.fit(model, train, held)
    assert trainer.global_step == 0
    with pytest.raises(ValueError, match=cause):
        quiet_trainer(lac(dataloader=held)).test(model, train, verbose=False)
    callback = lac(
        dataloader=held,
        batch_fn=lambda g: ((g,), g.y[pick(g)]),
        output_fn=lambda module, g: module(g.x, g.edge_index)[pick(g)],
    )
    quiet_trainer(callback).fit(model, train, held)
    (graph,) = held
    logits = model(graph.x, graph.edge_index).detach()
    expected = cp.SplitConformal(cp.LAC()).fit(logits[pick(graph)], graph.y[pick(graph)])
    assert callback.rule.threshold == pytest.approx(expected.threshold)


def test_without_a_sanity_check_such_a_step_costs_the_calibration_and_not_the_training():
    train, held = (graph_loader(seed, fold=HALF) for seed in (0, 1))
    model, callback = Nodes(lambda graph: graph.fold), lac(dataloader=held)
    with pytest.warns(cp.CalibrationWarning, match="compares only 101"):
        quiet_trainer(callback, num_sanity_val_steps=0).fit(model, train, held)
    with pytest.raises(cp.NotFittedError, match="compares only 101"):
        callback.wrap(model)


@pytest.mark.parametrize(
    "loss",
    [nn.CrossEntropyLoss(ignore_index=0), functools.partial(F.cross_entropy, ignore_index=0)],
)
def test_a_label_that_only_the_steps_loss_leaves_out_is_refused(loss):
    model = Classifier()
    del model.loss
    model.loss = loss
    with pytest.raises(ValueError, match="pass ignore_index=0"):
        quiet_trainer(lac()).fit(model, datamodule=Data())
    rule = cp.RiskControl(cp.LAC(), cp.miscoverage_rate, ignore_index=0)
    quiet_trainer(ConformalCallback(rule)).fit(model, datamodule=Data())


def test_meta_tensors_are_read_as_plain_ones():
    def items(x, y):
        pairs = zip(map(monai.data.MetaTensor, x), map(monai.data.MetaTensor, y), strict=True)
        return monai.data.DataLoader([{"image": a, "label": b} for a, b in pairs], batch_size=8)

    x = torch.randn(60, 2, 4, 4)
    y, model = (x[:, :1] > 0).long(), nn.Conv2d(2, 2, 1)

    def make():
        rule = cp.RiskControl(cp.APS(), cp.miscoverage_rate)
        return cp.ConformalModel(model, rule, calibrator=cp.TemperatureScaling())

    wrapped, expected = make().fit(items(x, y)), make().fit(loader(x, y, batch_size=8))
    assert_same_state(wrapped, expected)
    sets = wrapped(next(iter(items(x, y)))["image"])["sets"]
    assert type(sets) is torch.Tensor
    assert torch.equal(sets, expected(x[:8])["sets"])


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle"])
def test_loaders_whose_batches_are_merged_are_each_measured(mode):
    class Merged(Classifier):
        def test_step(self, batch, index):
            self.log("loss", sum(self.loss(self(x), y) for x, y in batch.values()), batch_size=1)

        validation_step = test_step

    model, parts = Merged(), {"a": loader(NEW, TRUTH), "b": loader(NEW[:40], TRUTH[:40])}
    trainer = quiet_trainer(lac(dataloader=loader(X, Y), log_validation=True))
    trainer.fit(model, loader(*class_rows(64, 0)), CombinedLoader(parts, mode))
    logged = dict(trainer.callback_metrics)
    trainer.test(model, CombinedLoader(parts, mode), verbose=False)
    logged |= trainer.callback_metrics
    for index, count in enumerate([151, 40]):
        expected = metrics.log_loss(model.eval()(NEW[:count]), TRUTH[:count], from_logits=True)
        for name in ("val_log_loss", "log_loss"):
            torch.testing.assert_close(logged[f"conformal/{name}/dataloader_idx_{index}"], expected)


@pytest.mark.parametrize("part", [lambda net: net, lambda net: net[2]])
def test_an_offloaded_model_is_refused_before_any_batch_is_loaded(part):
    import accelerate

    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    accelerate.cpu_offload(part(net), torch.device("cpu"))
    with pytest.raises(ValueError, match="offloaded"):
        conformal(net).fit(1 / 0 for _ in "a")


def stepping(step, base=Classifier):
    return type(
        "Stepping", (base,), {"validation_step": lambda self, batch, i: step(self, *batch)}
    )()


def each_loss(model, x, y):
    return F.cross_entropy(model(x), y, reduction="none")


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda m, x, y: F.cross_entropy(m(x), y.where(x[:, 3] > 0, -100)), "compares only"),
        (lambda m, x, y: F.cross_entropy(m(x), y.masked_fill(x[:, 3] > 0, -100)), "compares only"),
        (lambda m, x, y: (each_loss(m, x, y) * (x[:, 3] > 0)).sum(), "compares only"),
        (lambda m, x, y: each_loss(m, x, y)[x[:, 3] > 0].mean(), "compares only"),
        (lambda m, x, y: F.cross_entropy(m(x), (y + 1) % 3), "other labels"),
        (
            lambda m, x, y: F.cross_entropy(m(torch.cat([x, x.flip(1)])).view(2, -1, 3).mean(0), y),
            "flip",
        ),
    ],
)
def test_a_step_that_measures_other_targets_or_views_is_refused(step, cause):
    with pytest.raises(ValueError, match=cause):
        quiet_trainer(lac()).fit(stepping(step), datamodule=Data())


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, y: (m(x)[:8].argmax(1) == y[:8], m(x), y),
        lambda m, x, y: (losses := each_loss(m, x, y))[losses > losses.median()].mean(),
        lambda m, x, y: (each_loss(m, x, y) * x[:, 0].sigmoid()).mean(),
    ],
)
def test_a_preview_and_a_loss_of_hard_or_weighted_samples_are_no_false_alarm(step):
    quiet_trainer(callback := lac()).fit(stepping(step), datamodule=Data())
    assert callback.rule.fitted


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, y: (m(x)[:, 0].exp().pow(0.5) - y * m(x)[:, 0].exp().pow(-0.5)).mean(),
        lambda m, x, y: F.l1_loss(m(x)[:, 0].expm1(), y.expm1()),
        lambda m, x, y: (m(x)[:, 0] * (y - y.mean())).mean(),
    ],
)
def test_a_likelihood_and_a_map_of_both_sides_are_no_false_alarm(step):
    callback = ConformalCallback(cp.SplitConformal(cp.Residual()))
    quiet_trainer(callback).fit(stepping(step, Regressor), datamodule=Data(line_rows))
    assert callback.rule.fitted
