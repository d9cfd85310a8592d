"""Functions and None as models, and calibration files without their model."""

import copy
import functools
import logging
import pickle

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.linear_model import BayesianRidge, LogisticRegression
from torch import nn
from torch.testing import assert_close

import torchcp_lite as cp
from tests.support import stored_more
from tests.support.assertions import refused
from tests.support.data import class_rows
from tests.support.modules import Classifier
from tests.support.paths import FIXTURES
from tests.support.served import WRAPPERS, fitted, request

X, Y = class_rows(600, 0)
NEW_X, NEW_Y = class_rows(400, 1)
load = cp.ConformalModel.load_calibration
without_head = pytest.mark.parametrize("name", sorted(WRAPPERS.keys() - {"head", "depth"}))


def wrap(model, **options):
    return cp.ConformalModel(model, cp.SplitConformal(cp.LAC()), **options)


def by_the_rule_alone(output, target):
    return cp.SplitConformal(cp.LAC()).fit(output, target)


def stale(match):
    return pytest.raises(cp.StaleCalibrationError, match=match)


# Functions


def test_predict_proba_of_scikit_learn_on_a_data_frame_with_names():
    frame, names = pd.DataFrame(X.numpy(), columns=list("wxyz")), np.array(["a", "b", "c"])[Y]
    estimator = LogisticRegression().fit(frame[:200], names[:200])
    wrapped = wrap(estimator.predict_proba, from_logits=False, class_names=estimator.classes_)
    wrapped.fit(frame[200:], names[200:])
    logits = np.log(estimator.predict_proba(frame))
    expected = by_the_rule_alone(logits[200:], Y[200:])(logits)
    assert torch.equal(wrapped(frame)["sets"], expected)
    assert torch.equal(pickle.loads(pickle.dumps(wrapped))(frame)["sets"], expected)
    assert wrapped.model == estimator.predict_proba
    with refused("from_logits=False"):
        wrap(estimator.predict_proba).fit(frame, Y)


@pytest.mark.parametrize("convert", [np.asarray, pd.Series, pd.DataFrame, list, np.ndarray.tolist])
def test_a_function_may_give_any_usual_array(convert):
    x, y = X[:, 0].double().numpy(), (X[:, 0] + X[:, 1] / 2).numpy()
    wrapped = cp.ConformalModel(lambda x: convert(x), cp.SplitConformal(cp.Residual())).fit(x, y)
    assert float(wrapped.rule.threshold) == pytest.approx(np.sort(abs(y - x))[540], rel=1e-4)
    assert wrapped.to_records(wrapped(x[:1]))[0]["prediction"] == pytest.approx(x[0])


def test_a_function_may_give_a_mean_and_a_spread():
    x, y = X[:, :3].numpy(), (X[:, 0] + X[:, 3]).numpy()
    predict = functools.partial(BayesianRidge().fit(x, y).predict, return_std=True)
    wrapped = cp.ConformalModel(predict, cp.SplitConformal(cp.ScaledResidual())).fit(x, y)
    mean, spread = predict(x)
    expected = np.sort(abs(y - mean) / spread)[540]
    assert float(wrapped.rule.threshold) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "inputs",
    [X.numpy(), pd.DataFrame(X), {"x": X.numpy()}, [X.numpy()], ["text"] * 600, object()],
    ids=type,
)
@pytest.mark.parametrize("as_loader", [False, True])
def test_a_function_gets_its_inputs_untouched_whole_and_once(inputs, as_loader):
    got = []

    def predict(*args, **kwargs):
        got.append((args, kwargs))
        return X[:, :3]

    wrapped = wrap(predict, calibrator=cp.TemperatureScaling())
    data = ([(inputs, Y)],) if as_loader else (inputs, Y)
    wrapped.fit(*data, batch_size=7).evaluate(*data)
    wrapped(inputs)
    assert [(len(args), args[0] is inputs, kwargs) for args, kwargs in got] == [(1, True, {})] * 3


def test_a_function_is_not_put_in_eval_mode_and_its_weights_are_not_watched():
    model = nn.Linear(4, 3)
    wrapped = wrap(model.forward).fit(X, Y).eval().double()
    nn.init.zeros_(model.bias)
    assert (model.training, wrapped.stale) == (True, False)
    assert "no weights are watched" in str(wrapped)
    wrapped.model = nn.Linear(4, 3).forward
    with stale("model was changed"):
        wrapped(X)


def test_the_labels_of_a_causal_function_are_shifted_and_those_of_outputs_are_not():
    tokens = (np.arange(80)[:, None] + np.arange(12)) % 7

    def predict(ids):
        noise = np.random.default_rng(0).normal(size=(*ids.shape, 7))
        return 3 * np.eye(7)[(ids + 1) % 7] + noise

    def threshold(model, *data):
        rule = cp.RiskControl(cp.LAC(), cp.miscoverage_rate)
        return cp.ConformalModel(model, rule, class_axis=-1).fit(*data).rule.threshold

    shifted = np.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=-100)
    assert threshold(predict, tokens, tokens) == threshold(None, predict(tokens), shifted)
    assert threshold(None, predict(tokens), tokens) != threshold(None, predict(tokens), shifted)


# None


@without_head
@pytest.mark.filterwarnings("ignore::torchcp_lite.CalibrationWarning")
def test_a_file_serves_and_fits_without_its_model_as_with_it(name, tmp_path):
    wrapped = fitted(name, rows=200).eval()
    kind, model = type(wrapped), wrapped.model
    wrapped.save_calibration(tmp_path)
    opened = kind.load_calibration(tmp_path)
    x, extras = request(name, 200, 1)
    with torch.no_grad():
        outputs = model(x)
    assert_close(opened(outputs.numpy(), **extras), wrapped(x, **extras), equal_nan=True)

    columns = {key: value for key, value in extras.items() if key != "u"}
    y = WRAPPERS[name][1](x, class_rows(200, 1)[1])
    opened.fit(outputs, y, **columns).save_calibration(tmp_path)
    wrapped.fit(x, y, **columns)
    found = kind.load_calibration(tmp_path, model)
    assert_close(found(x, **extras), wrapped(x, **extras), equal_nan=True)
    measured = opened.evaluate(outputs, y, **columns)
    assert measured == pytest.approx(wrapped.evaluate(x, y, **columns), nan_ok=True)
    with stale("not those"):
        kind.load_calibration(tmp_path, WRAPPERS[name][0]().model)


@pytest.mark.parametrize(
    "data",
    [
        ([(X[:, :3], Y)],),
        ([(X[:, :3].tolist(), Y, torch.arange(600))],),
        ([{"logits": X[:, :3].numpy(), "labels": Y}],),
        (pd.DataFrame(X[:, :3]), pd.Series(Y)),
        (list(X[:, :3].numpy()), Y),
    ],
)
def test_outputs_in_any_usual_form(data):
    expected = by_the_rule_alone(X[:, :3], Y).threshold
    assert_close(wrap(None).fit(*data).rule.threshold, expected, rtol=1e-5, atol=0)


def test_detections_as_outputs():
    truth = [{"boxes": [[0, 0, 9, 9]], "labels": [1]}] * 99
    found = [{**truth[0], "scores": [k / 100]} for k in range(1, 100)]
    wrapped = cp.ConformalModel(None, cp.DetectionControl(alpha=0.1)).fit(found, truth)
    assert float(wrapped.rule.threshold) == pytest.approx(0.1)
    first, last = wrapped.to_records(wrapped([found[0], found[-1]]))
    assert first == {"boxes": [], "labels": [], "scores": []}
    assert last == {"boxes": [[0, 0, 9, 9]], "labels": [1], "scores": [pytest.approx(0.99)]}


@pytest.mark.parametrize("by_function", [False, True])
@pytest.mark.parametrize("output_fn", [None, lambda model, x: model(x)])
def test_a_file_without_a_module_goes_onto_any_and_then_belongs_to_it(
    by_function, output_fn, tmp_path, caplog
):
    model = nn.Linear(4, 3)
    logits = model(X).detach()
    source = wrap(model.forward).fit(X, Y) if by_function else wrap(None).fit(logits, Y)
    source.save_calibration(tmp_path)
    assert load(tmp_path, lambda x: x[:, :3])(X)["sets"].shape == (600, 3)
    with refused("5 on the class axis, but fit saw 3"):
        load(tmp_path, nn.Linear(4, 5))(X)

    caplog.clear()
    with caplog.at_level(logging.INFO, "torchcp_lite"):
        served = load(tmp_path, model, output_fn=output_fn)
        assert torch.equal(served(X)["sets"], by_the_rule_alone(logits, Y)(logits))
    assert caplog.text.count("taken on trust") == 1
    served.save_calibration(tmp_path)
    assert not load(tmp_path, model, output_fn=output_fn).stale
    with stale("not those"):
        load(tmp_path, nn.Linear(4, 3), output_fn=output_fn)
    nn.init.zeros_(model.weight)
    with stale("other weights"):
        served(X)


def test_a_rule_or_a_state_without_a_module_goes_onto_one_too():
    source, model = wrap(None).fit(X[:, :3], Y), nn.Linear(4, 3)
    from_state = wrap(model)
    from_state.load_state_dict(source.state_dict(), strict=False)
    from_rule = cp.ConformalModel(model, source.rule)
    assert (from_state.stale, from_rule.stale) == (False, False)
    nn.init.zeros_(model.weight)
    assert (from_state.stale, from_rule.stale, source.stale) == (True, True, False)


def test_a_module_s_calibration_is_refused_for_a_function(tmp_path):
    wrapped = wrap(nn.Linear(4, 3)).fit(X, Y)
    wrapped.save_calibration(tmp_path)
    with stale("belongs to an nn.Module"):
        load(tmp_path, wrapped.model.forward)
    with stale("belongs to an nn.Module"):
        cp.ConformalModel(wrapped.model.forward, wrapped.rule)(X)


def test_a_rule_that_once_served_a_module_is_free_after_a_fit_on_outputs():
    wrapped = cp.ConformalModel(None, wrap(nn.Linear(4, 3)).fit(X, Y).rule)
    assert wrapped.info["model"] is not None
    for twin in (copy.deepcopy(wrapped), wrapped):
        assert twin.fit(X[:, :3], Y).info["model"] is None


def first_three(model, x):
    return model(x)[:, :3]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))])
def test_an_opened_file_keeps_the_name_of_its_output_fn(duplicate, tmp_path):
    model = nn.Linear(4, 5)
    wrap(model, output_fn=first_three).fit(X, Y).save_calibration(tmp_path)
    opened = duplicate(load(tmp_path)).fit(first_three(model, NEW_X), NEW_Y)
    assert (opened.info["output_fn"], opened.info["fitted_on"]) == ("first_three", "outputs")
    opened.save_calibration(tmp_path)
    assert not load(tmp_path, model, output_fn=first_three).stale
    for other in (None, torch.add):
        with refused("other settings"):
            load(tmp_path, model, output_fn=other)


def test_an_opened_checkpoint_still_goes_onto_the_bare_network(tmp_path):
    path, module = FIXTURES / stored_more.CHECKPOINT, Classifier()
    expected = cp.ConformalModel.from_checkpoint(path, module)(X)
    opened = cp.ConformalModel.from_checkpoint(path)
    assert_close(opened(module(X).detach()), expected)
    opened.fit(module(X), Y).save_calibration(tmp_path)
    assert_close(load(tmp_path, module.net)(X), opened(module(X).detach()))


def test_a_checkpoint_of_format_1_opens_without_its_model():
    path, module = FIXTURES / "format_1.ckpt", Classifier()
    served = cp.ConformalModel.from_checkpoint(path, module)
    opened, u = cp.ConformalModel.from_checkpoint(path), X[:, 0].sigmoid()
    assert_close(opened(module(X).detach(), u=u), served(X, u=u))
    assert opened.info["thresholds"] == served.info["thresholds"]


def test_files_of_format_2_open_without_their_model(tmp_path):
    cases = torch.load(FIXTURES / stored_more.PICKLES, weights_only=True)
    files = {name: case["file"] for name, case in cases.items() if "file" in case}
    assert files
    for name, data in files.items():
        (tmp_path / "calibration.pt").write_bytes(data.numpy().tobytes())
        built = stored_more.builder(name)
        built.load_state_dict(cases[name]["state"])
        info = type(built).load_calibration(tmp_path).info
        assert info == built.info
        assert info["model"] is not None
        assert info["created"] is None


@pytest.mark.filterwarnings("ignore::torchcp_lite.CalibrationWarning")
def test_what_needs_the_model_is_refused(tmp_path):
    fitted("head", rows=100).save_calibration(tmp_path)
    opened = load(tmp_path)
    assert "QuantileHead" in str(opened)
    rule, head = cp.SplitConformal(cp.CQR()), cp.QuantileHead()
    for message, attempt in [
        ("A head reads", lambda: opened(X[:, 0])),
        ("A head reads", lambda: opened.fit(X[:, 0], X[:, 1])),
        ("A head reads", lambda: cp.ConformalModel(None, rule, head=head)),
        ("A head reads", lambda: cp.ConformalModel(abs, rule, head=head)),
        ("opened without its model", lambda: opened.stale),
        ("no nn.Module", lambda: opened.convert(copy.copy, X)),
        ("cannot export a function", lambda: wrap(abs).to_onnx(tmp_path / "a.onnx", X)),
        ("no model for it to call", lambda: wrap(None, output_fn=first_three)),
        ("predict_proba", lambda: wrap(LogisticRegression())),
        ("the class Linear", lambda: wrap(nn.Linear)),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            attempt()


def test_a_result_is_no_raw_output():
    wrapped = wrap(None, calibrator=cp.TemperatureScaling()).fit(X[:, :3], Y)
    result = wrapped(X[:, :3])
    for attempt in (wrapped, wrapped.postprocess, lambda result: wrapped.fit(result, Y)):
        with refused("calibrated already"):
            attempt(result)


@pytest.mark.slow
def test_an_onnx_session_is_a_model_and_a_wrapper_of_outputs_can_be_exported(tmp_path):
    wrapped = wrap(None, calibrator=cp.TemperatureScaling()).fit(X[:, :3], Y)
    logits = X[:, :3].numpy().copy()
    wrapped.to_onnx(tmp_path / "a.onnx", logits[:8])
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    around = wrap(lambda x: session.run(["logits"], {"outputs": x})).fit(logits, Y)
    expected = by_the_rule_alone(wrapped(logits)["logits"], Y).threshold
    assert_close(around.rule.threshold, expected, rtol=1e-4, atol=1e-5)
    compiled = torch.compile(wrapped, fullgraph=True, backend="eager")
    assert torch.equal(compiled(X[:, :3])["sets"], wrapped(logits)["sets"])


def test_columns_in_another_order_are_refused(tmp_path):
    frame, model = pd.DataFrame(X.double(), columns=list("abcd")), nn.Linear(4, 4)
    swapped = frame[list("abdc")]
    on_outputs = wrap(None).fit(frame, Y)
    on_inputs = wrap(model).fit(frame, Y)
    on_inputs.save_calibration(tmp_path)
    load(tmp_path).fit(frame.add_prefix("logit "), Y).save_calibration(tmp_path)
    for attempt in (
        lambda: on_outputs(swapped),
        lambda: on_outputs.postprocess(swapped),
        lambda: on_inputs(swapped),
        lambda: on_inputs.evaluate(swapped, Y),
        lambda: load(tmp_path, model)(swapped),
        lambda: load(tmp_path).fit(swapped.add_prefix("logit "), Y),
        lambda: wrap(lambda _: swapped, class_names=list("abcd")).fit(X, Y),
    ):
        with refused("d' as column 2, where '.*c' is expected"):
            attempt()
    assert on_outputs.fit(swapped, Y)(swapped)["sets"].shape == (600, 4)


def test_a_module_that_got_a_calibration_from_outputs_takes_data_frames(tmp_path):
    model = nn.Linear(4, 3)
    wrap(None).fit(pd.Series(model(X).tolist()), Y).save_calibration(tmp_path)
    served = load(tmp_path, model)
    assert_close(served(pd.DataFrame(X.double())), served(X))


@pytest.mark.parametrize("output", [np.array(["a"] * 600), pd.DataFrame(X).assign(label="a")])
def test_text_among_the_outputs_is_refused_with_advice(output):
    with pytest.raises(TypeError, match=r"predict_proba.*select the columns"):
        wrap(lambda _: output).fit(X, Y)


def test_a_function_s_file_remembers_its_output_fn(tmp_path):
    wrap(abs, output_fn=first_three).fit(X, Y).save_calibration(tmp_path)
    assert load(tmp_path, abs, output_fn=first_three).info["output_fn"] == "first_three"
    with refused("other settings"):
        load(tmp_path, abs)


def test_a_fit_on_probabilities_refuses_logits(tmp_path):
    model = nn.Linear(4, 3)
    wrap(lambda x: model(x).softmax(1), from_logits=False).fit(X, Y).save_calibration(tmp_path)
    for wrapped in (load(tmp_path, model), load(tmp_path), load(tmp_path, model.forward)):
        with refused("fitted on probabilities"):
            wrapped(X[:, :3] if wrapped.model is None else X)
    served = load(tmp_path, model, output_fn=lambda model, x: model(x).softmax(1))
    assert served(X * torch.nan)["sets"].all()
    assert "on trust" in str(served)
    assert not served.fit(X, Y).info["on_trust"]


def test_a_function_may_take_a_data_set():
    wrapped = wrap(lambda data: data.tensors[0][:, :3]).fit(torch.utils.data.TensorDataset(X), Y)
    assert wrapped.rule.threshold == by_the_rule_alone(X[:, :3], Y).threshold


def test_unclear_outputs_get_advice_that_needs_no_model():
    labels = pd.Series(Y)
    for message, attempt in [
        ("torch.cat", lambda: wrap(None).fit(list(X.split(100)), Y)),
        ("without targets", lambda: wrap(None).fit(X.tolist())),
        ("only the outputs", lambda: wrap(None).fit(X, Y)(X, Y)),
        ("same index in different orders", lambda: wrap(None).fit(pd.DataFrame(X), labels[::-1])),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            attempt()
