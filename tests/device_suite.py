"""The same answers on an accelerator as on the CPU, with no wait for it at prediction.

test_devices.py runs this in a process of its own, with TEST_DEVICE as simulated, cuda or mps.
"""

import contextlib
import copy
import functools
import os

import lightning as L
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import torchcp_lite as cp
from tests.support.calibrator_cases import CALIBRATORS
from tests.support.callbacks import PARTS, aps, cqr
from tests.support.data import calibrated_logits, class_rows, line_rows
from tests.support.detections import Replay, batches, numbered_images, scenes
from tests.support.metric_cases import METRICS
from tests.support.modules import Classifier, Data, Regressor, quiet_trainer
from tests.support.score_cases import CASES, RULES, each_rule
from tests.support.served import WRAPPERS, fitted, request
from torchcp_lite import metrics as m
from torchcp_lite import plots
from torchcp_lite.callbacks import CalibrationCallback
from torchcp_lite.report import calibration_report

KIND = os.environ.get("TEST_DEVICE", "simulated")
if KIND == "simulated":
    from tests.support import simulated_device
DEVICE = torch.device(KIND, 0)

pytestmark = pytest.mark.filterwarnings("ignore::torchcp_lite.CalibrationWarning")


@pytest.fixture(autouse=True, params=["cuda", "mps"] if KIND == "simulated" else [KIND])
def rules(request, monkeypatch):
    if KIND == "simulated":
        monkeypatch.setattr(simulated_device.RULES, "no_float64", request.param == "mps")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(request.param == "cuda")
    return request.param


@contextlib.contextmanager
def no_waiting(rules):
    """On MPS what follows the network is computed on the host, so there it does wait."""

    def switch(on):
        if KIND == "simulated":
            simulated_device.RULES.no_waiting = on and rules == "cuda"
        elif KIND == "cuda":
            torch.cuda.set_sync_debug_mode("error" if on else "default")

    switch(True)
    try:
        yield
    finally:
        switch(False)


def moved(value):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), value)


def assert_same(found, expected, tolerance=1e-3):
    """``found`` is on the device. A set's member may differ where a score is at the threshold."""
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert (ours.device, ours.shape) == (DEVICE, theirs.shape)
        close = ours.detach().cpu().double().isclose(theirs.double(), tolerance, tolerance, True)
        assert close.double().mean() >= (0.98 if theirs.dtype == torch.bool else 1)


@functools.cache
def fitted_on_cpu(name):
    torch.manual_seed(0)
    return fitted(name)


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers(name, rules, tmp_path):
    torch.manual_seed(0)
    wrapped = fitted(name, DEVICE)
    on_cpu, (x, extras) = fitted_on_cpu(name), request(name, 200, 1)
    inputs, options, expected = moved(x), moved(extras), on_cpu(x, **extras)
    wrapped.save_calibration(tmp_path)
    loaded = WRAPPERS[name][0]().to(DEVICE)
    loaded.load_state_dict(on_cpu.state_dict())
    from_file = type(wrapped).load_calibration(tmp_path, wrapped.model)
    for served in (wrapped, loaded, from_file, copy.deepcopy(on_cpu).to(DEVICE)):
        with no_waiting(rules):
            found = served(inputs, **options)
        assert_same(found, expected, 2e-2)
    assert_same(found, wrapped.cpu()(x, **extras), 2e-2)


@pytest.mark.parametrize(
    ("score", "rule"), [(name, rule) for name in CASES for rule, _ in each_rule(CASES[name][0])]
)
def test_rules(rule, score, rules):
    make, data = CASES[score]
    (output, target), new, u = data(200, 0), data(100, 1)[0], torch.rand(100)
    on_cpu = RULES[rule](make()).fit(output, target)
    on_device = RULES[rule](make()).fit(*moved((output, target)))
    given, options = moved(new), {"u": u} if make().randomized else {}
    draws = moved(options)
    with no_waiting(rules):
        found = on_device(given, **draws)
        assert on_device(given).device == DEVICE
    assert_same(found, on_cpu(new, **options))
    assert_same(on_cpu(given, **draws), on_cpu(new, **options))  # fitted elsewhere


def test_a_write_that_torch_does_not_count_is_found_without_waiting(rules):
    wrapped, (x, _) = fitted("lac", DEVICE), request("lac", 8, 1)
    weight, inputs = next(wrapped.model.parameters()), moved(x)
    with no_waiting(rules):
        wrapped(inputs)
    weight.data.copy_(weight.data.flip(0))
    with pytest.raises(cp.StaleCalibrationError):
        [wrapped(inputs)["sets"].cpu() for _ in range(10)]


class Passes(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * self.scale


def risk_of(calibrator=None):
    rule = cp.RiskControl(cp.LAC(), cp.miscoverage_rate, 0.3, ignore_index=-100)
    return cp.ConformalModel(Passes().to(DEVICE), rule, calibrator=calibrator)


@pytest.mark.skipif(KIND != "simulated", reason="only the simulated device counts")
@pytest.mark.parametrize("shape", [(16, 300), (8, 3000, 50), (4, 19, 128, 128)])
def test_a_fit_waits_once_for_a_batch_and_takes_it_whole(shape, rules):
    def cost(size, batches):
        logits = torch.randn(size * shape[0], *shape[1:])
        loader, counts = [moved((logits, logits.argmax(1)))] * batches, simulated_device.RULES
        counts.waits = counts.operations = 0
        risk_of().fit(loader, progress=False, check_data=False)
        return torch.tensor([counts.waits, counts.operations])

    if rules == "cuda":
        cost(1, 1)  # the first fit of a process prepares some things
        small, large = (cost(size, 3) - cost(size, 1) for size in (1, 2))
        assert small[0] <= 2
        assert torch.equal(small, large)


@pytest.mark.parametrize("calibrator", [None, cp.TemperatureScaling()])
def test_checks_that_were_put_off_still_name_the_sample(calibrator):
    logits, labels = calibrated_logits(300, 4)
    place = torch.tensor([77])
    for data, message in [
        ((logits.index_fill(0, place, torch.nan), labels), "output is NaN.* 77"),
        (
            (logits.index_fill(0, place, -torch.inf), labels),
            ("output is NaN" if calibrator else "but -inf") + ".* 77",
        ),
        ((logits, labels.index_fill(0, place, 4)), "outside the classes.* 77"),
        ((logits, labels.float().index_fill(0, place, 0.5)), "fractional.* 77"),
    ]:
        with pytest.raises(ValueError, match=message):
            risk_of(calibrator).fit([moved(data)], progress=False)


def test_options_of_rules(rules):
    (logits, labels), u = calibrated_logits(400, 4), torch.rand(400)
    extras = {"groups": labels % 2, "weights": logits[:, 0].sigmoid()}
    for options in ({}, extras):
        rule = cp.SplitConformal(cp.APS(), by_class=True, allow_empty=False)
        twin = copy.deepcopy(rule).fit(logits, labels, **options)
        rule.fit(moved(logits), labels.numpy(), **moved(options))
        given, keywords = moved(logits), moved({**options, "u": u})
        with no_waiting(rules):
            found = rule(given, alpha=0.2, **keywords)
        assert_same(found, twin(logits, alpha=0.2, u=u, **options))
        assert_same(rule.p_values(given, **keywords), twin.p_values(logits, u=u, **options), 0.05)
    streams = [cp.AdaptiveConformal(cp.LAC()) for _ in range(2)]
    for stream, (x, y) in zip(streams, (moved((logits, labels)), (logits, labels)), strict=True):
        stream.fit(x[:200], y[:200]).update(x[200:], y[200:], region=stream(x[200:]))
    assert_same(streams[0](moved(logits)), streams[1](logits))


def test_a_detectors_results_are_on_its_device():
    detections, targets = scenes(200, 0)
    wrapped = cp.ConformalModel(
        Replay(detections), cp.DetectionControl(0.2, box_alpha=0.2), calibrator=cp.PlattScaling()
    )
    wrapped.fit(batches(numbered_images(targets)), progress=False)
    expected = wrapped.postprocess(detections[:5])
    assert {"outer_boxes", "probs"} <= expected[0].keys()
    assert_same(wrapped.to(DEVICE).postprocess(moved(detections[:5])), expected)


def test_distributions_and_updates_in_other_units():
    x, options = request("distribution", 50, 1)
    found = []
    for place in (moved, lambda value: value):
        torch.manual_seed(0)
        device = place(x).device
        law = fitted("distribution", device).distribution(place(x), **place(options))
        tracker, y = fitted("tracker", device), place(x[:, :2].abs())
        tracker.update(place(x), target=y[:, 0], region=tracker(place(x))["intervals"])
        found.append([law.cdf(y), law.icdf(0.7), law.mean, m.crps(law, y), tracker(place(x))])
        assert law.sample().device == device
    assert_same(*found, 2e-2)


@pytest.mark.parametrize("name", CALIBRATORS)
def test_calibrators(name, rules):
    make, sizes = CALIBRATORS[name]
    for size in {sizes[0], sizes[-1]}:
        logits, labels = calibrated_logits(500, size)
        calibrator, given = make().fit(*moved((2 * logits, labels))), moved(logits)
        with no_waiting(rules):
            found = calibrator(given)
        assert_same(found, make().fit(2 * logits, labels)(logits), 1e-2)


@pytest.mark.parametrize("name", METRICS)
def test_metrics(name):
    make, function, options, *rows = METRICS[name]
    expected, metric = function(*rows, **options), make(**options).to(DEVICE)
    assert_same(function(*moved(rows), **options), expected)
    assert_same([metric(*moved(rows)), metric.compute()], [expected, expected])


def test_shift_plots_and_the_report():
    logits, labels = calibrated_logits(400, 4)

    def results(logits, labels):
        sets = cp.SplitConformal(cp.LAC()).fit(logits, labels)(logits)
        plots.plot_reliability(logits, labels, from_logits=True)
        plots.plot_set_sizes(sets)
        plots.plot_conditional_coverage(sets, labels, 0.1, by="class")
        plots.plot_intervals(logits[:, :2].sort().values, logits[:, 2])
        assert "test" in str(calibration_report(test=(logits.softmax(1), labels)))
        return (
            m.group_coverage(sets, labels, labels % 2),
            cp.to_logits(logits.softmax(1)),
            cp.DensityRatio().fit(logits[:200], logits[200:] + 0.2)(logits),
            cp.estimate_class_weights(logits[:200], labels[:200], logits[200:]),
            cp.pinball_loss(logits[:, :2], logits[:, 2], (0.1, 0.9)),
        )

    assert_same(results(*moved((logits, labels))), results(logits, labels))


def mean_learner(x, y):
    assert x.device == y.device
    return lambda new: y.mean() + new[:, 0]


def centroid_learner(x, y):
    centres = nn.functional.one_hot(y, 3).to(x).T @ x / len(x)
    return lambda new: new @ centres.T


@pytest.mark.parametrize(
    ("method", "rows"),
    [
        (lambda: cp.JackknifePlus(cp.Ridge()), line_rows),
        (lambda: cp.JackknifePlus(mean_learner), line_rows),
        (lambda: cp.CVPlus(cp.Ridge()), line_rows),
        (lambda: cp.CVPlus(centroid_learner, score=cp.LAC()), class_rows),
        (lambda: cp.FullConformal(cp.Ridge(), cp.Residual()), line_rows),
        (lambda: cp.FullConformal(mean_learner, cp.Residual(), candidates=range(-9, 9)), line_rows),
        (lambda: cp.FullConformal(centroid_learner, cp.LAC()), class_rows),
        (lambda: cp.CrossCalibrated(centroid_learner, cp.TemperatureScaling()), class_rows),
    ],
)
def test_refitting(method, rows):
    (x, y), new = rows(30, 0), rows(3, 1)[0]
    assert_same(method().fit(*moved((x, y)))(moved(new)), method().fit(x, y)(new))


def test_the_last_layer():
    (x, y), model = line_rows(60, 0), Regressor()
    expected = cp.LastLayerModel(model).fit([(x, y)], progress=False)(x)
    assert_same(
        cp.LastLayerModel(model.to(DEVICE)).fit([(x, y)], progress=False)(moved(x)), expected
    )


class Simulated(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_on_device(*callbacks, **options):
    if KIND != "simulated":
        return quiet_trainer(*callbacks, accelerator=KIND, devices=1, **options)
    strategy = SingleDeviceStrategy(DEVICE, accelerator=Simulated())
    return quiet_trainer(*callbacks, accelerator="auto", strategy=strategy, **options)


CALLBACKS = {
    **PARTS,
    "aps": lambda: (aps(log_validation=True), Classifier, class_rows),
    "validated head": lambda: (cqr(log_validation=True), Regressor, line_rows),
    "temperature": lambda: (CalibrationCallback(cp.TemperatureScaling()), Classifier, class_rows),
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_callbacks(name, tmp_path):
    (callback, kind, rows), saver = CALLBACKS[name](), ModelCheckpoint(tmp_path, save_top_k=-1)
    model, data, logger = kind(), Data(rows), L.pytorch.loggers.CSVLogger(tmp_path)
    trainer = trainer_on_device(callback, saver, max_epochs=2, logger=logger)
    trainer.fit(model, datamodule=data)
    first = min(tmp_path.glob("*.ckpt"))
    (logged,) = trainer.test(model, datamodule=data, ckpt_path=first, verbose=False)
    assert list(tmp_path.rglob("*.png"))
    predicted = trainer.predict(model, datamodule=data)[0]

    served = type(callback.wrap(model)).from_checkpoint(first, kind())
    twin = CALLBACKS[name]()[0]
    (expected,) = quiet_trainer(twin).test(served.model, datamodule=data, verbose=False)
    assert logged == pytest.approx(expected, rel=0.03, abs=0.03)
    x = rows(40, 4)[0][:32]
    for answer in (served(x), callback.wrap(model)(x)):  # the module is back on the CPU
        first_of = [tree_leaves(value)[0].detach() for value in (answer, predicted)]
        torch.testing.assert_close(*first_of, rtol=1e-2, atol=1e-2)


@pytest.mark.skipif(KIND != "cuda", reason="autocast is not simulated")
def test_mixed_precision(tmp_path):
    model, callback, saver = Classifier(), aps(), ModelCheckpoint(tmp_path)
    trainer = trainer_on_device(callback, saver, precision="16-mixed")
    trainer.fit(model, datamodule=Data())
    assert 0.75 < trainer.test(model, datamodule=Data(), verbose=False)[0]["conformal/coverage"] < 1
    served = cp.ConformalModel.from_checkpoint(saver.best_model_path, Classifier())
    assert served.rule.threshold == callback.rule.threshold.cpu()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda scores: scores + torch.zeros(4), "same device"),
        (lambda scores: scores + torch.zeros(4).to(scores.device), "synchronizing"),
        (lambda scores: scores - scores.min().item(), "synchronizing"),
        (lambda scores: scores if scores.isfinite().all() else -scores, "synchronizing"),
        (lambda scores: scores + scores[scores > 0].sum(), "synchronizing"),
        (lambda scores: torch.from_numpy(scores.numpy()), "to numpy"),
    ],
)
def test_a_planted_fault_is_caught(fault, message, rules, monkeypatch):
    if rules == "mps":
        with pytest.raises(TypeError, match="float64"):
            moved(torch.ones(1)).double()
        return
    forward = cp.TemperatureScaling.forward
    fitted_on = moved(calibrated_logits(100, 4))
    calibrator = cp.TemperatureScaling().fit(*fitted_on)
    monkeypatch.setattr(cp.TemperatureScaling, "forward", lambda *a: fault(forward(*a)))
    with pytest.raises((RuntimeError, TypeError), match=message), no_waiting(rules):
        calibrator(fitted_on[0])
