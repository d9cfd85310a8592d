"""A wrapper's ``evaluate``, ``postprocess`` and ``convert``, and calls as users first try them."""

import copy
import io

import numpy as np
import onnxruntime
import peft
import pytest
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.utils.data import IterableDataset
from transformers import BatchEncoding

import torchcp_lite as cp

from .data import calibrated_logits, loader, noisy_line
from .modules import Classifier, class_rows, quiet_trainer
from .token_models import MODELS, batches, by_hand, collate, sequences, tagger

pytestmark = pytest.mark.filterwarnings("ignore:The model is no better")

X, Y = class_rows(400, 0)
IMAGES = torch.linspace(-1, 1, 400 * 36).reshape(400, 1, 6, 6).mul(1e3).sin()


def lac(model, rule=None, **options):
    return cp.ConformalModel(model, rule or cp.SplitConformal(cp.LAC()), **options)


def tokens(model, **options):
    return lac(model, cp.RiskControl(cp.LAC(), cp.miscoverage_rate, 0.2), class_axis=-1, **options)


def convolutions():
    norm = nn.BatchNorm2d(4)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return nn.Sequential(nn.Conv2d(1, 4, 3), norm, nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))


def fuse_in_place(model):
    model[0], model[1] = fuse_conv_bn_eval(model[0], model[1]), nn.Identity()


@pytest.mark.parametrize("conformal", [True, False])
def test_evaluate_gives_what_the_callback_logs(conformal):
    model, parts = Classifier(), {"calibrator": cp.TemperatureScaling()}
    parts |= {"rule": cp.SplitConformal(cp.APS()), "drift": cp.DriftMonitor()} if conformal else {}
    kind = cp.callbacks.ConformalCallback if conformal else cp.callbacks.CalibrationCallback
    callback, test = kind(**parts, dataloader=loader(X, Y), name="a"), loader(*class_rows(90, 1))
    (logged,) = quiet_trainer(callback).test(model, test, verbose=False)
    found = callback.wrap(model).evaluate(test)
    assert ("coverage" in found) == conformal
    assert found == pytest.approx({k[2:]: v for k, v in logged.items() if k[:2] == "a/"}, rel=1e-5)


@pytest.mark.parametrize("kind", MODELS)
def test_evaluate_leaves_padding_out_and_shifts_labels(kind):
    model, test = MODELS[kind](), sequences(kind, 30)
    wrapped = tokens(model).fit(batches(sequences(kind, 60)))
    sets, labels = zip(
        *((wrapped.postprocess(z[None])["sets"][0], y) for z, y in by_hand(kind, model, test)),
        strict=True,
    )
    missed = [1 - own[range(len(y)), y].float().mean() for own, y in zip(sets, labels, strict=True)]
    found = wrapped.evaluate(batches(test))
    assert found["risk"] == pytest.approx(float(sum(missed)) / 30, abs=1e-5)
    assert found["set_size"] == pytest.approx(float(torch.cat(sets).sum(dim=1).float().mean()))


def test_evaluate_measures_in_the_users_units_and_by_group():
    x, model = torch.randn(300, 3), nn.Linear(3, 1)
    y = model(x)[:, 0].detach() + 0.1 * torch.randn(300)
    wrapped = lac(model, cp.SplitConformal(cp.Residual()), inverse_transform=torch.exp)
    low, high = wrapped.fit([(x[:200], y[:200])])(x[200:])["intervals"].reshape(-1, 2).T
    hits = ((low <= y[200:].exp()) & (y[200:].exp() <= high)).float()
    found = wrapped.evaluate([{"inputs": x[200:], "target": y[200:], "groups": [0, 1] * 50}])
    assert found["interval_width"] == pytest.approx(float((high - low).mean()))
    assert found["worst_group_coverage"] == pytest.approx(float(hits.view(50, 2).mean(0).min()))


@pytest.mark.parametrize(
    "use",
    [
        lambda wrapped: wrapped.evaluate([(X, Y)]),
        lambda wrapped: wrapped.postprocess(X[:, :3]),
        lambda wrapped: wrapped.convert(copy.deepcopy, X),
    ],
)
def test_each_needs_a_fit_that_still_holds(use):
    with pytest.raises(cp.NotFittedError):
        use(wrapped := lac(nn.Linear(4, 3)))
    wrapped.fit([(X, Y)]).model.bias.data += 1
    with pytest.raises(cp.StaleCalibrationError, match=r"wrapped\.convert"):
        use(wrapped)


def test_evaluate_refuses_what_holds_no_batches():
    wrapped = lac(nn.Linear(4, 3)).fit([(X, Y)])
    with pytest.raises(ValueError, match="no samples"):
        wrapped.evaluate(iter([]))
    with pytest.raises(TypeError, match="DataLoader"):
        wrapped.evaluate(torch.utils.data.TensorDataset(X, Y))


@pytest.mark.parametrize(
    "form", [lambda z: z, torch.Tensor.numpy, torch.Tensor.tolist, list, lambda z: [z.numpy()]]
)
def test_postprocess_gives_what_a_call_gives(form):
    model, groups = nn.Linear(4, 3).requires_grad_(False), Y % 2
    wrapped = lac(model, cp.SplitConformal(cp.APS()), calibrator=cp.VectorScaling())
    wrapped.fit([{"inputs": X, "target": Y, "groups": groups}])
    options = {"groups": groups, "alpha": 0.3, "u": torch.rand(400)}
    found, close = wrapped.postprocess(form(model(X)), **options), {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(found, wrapped(X, **options), check_dtype=False, **close)
    alone = cp.CalibratedModel(model, cp.PlattScaling()).fit([(X, Y)])
    torch.testing.assert_close(alone.postprocess(form(model(X))).float(), alone(X), **close)


def test_postprocess_takes_a_models_whole_output_and_refuses_what_it_cannot_serve():
    wrapped = tokens(model := tagger()).fit(batches(sequences("tagger", 40)))
    ids = collate(sequences("tagger", 3))["input_ids"]
    torch.testing.assert_close(wrapped.postprocess(model(ids)), wrapped(ids))
    with pytest.raises(ValueError, match="7 on the class axis"):
        wrapped.postprocess(torch.randn(3, 4, 7))
    x, *_, y = noisy_line(300)
    plain = lac(nn.Linear(3, 1), cp.SplitConformal(cp.Residual())).fit([(x, y)])
    with pytest.raises(cp.StaleCalibrationError, match="float16"):
        plain.postprocess(plain.model(x).half())
    head = lac(nn.Linear(3, 1), cp.SplitConformal(cp.CQR()), head=cp.QuantileHead()).fit([(x, y)])
    with pytest.raises(TypeError, match="features"):
        head.postprocess(head.model(x))


def test_a_runtimes_own_outputs_can_be_calibrated(tmp_path):
    logits, labels = calibrated_logits(300)
    coarse = (4 * logits).round().numpy() / 4
    lac(nn.Identity()).fit([(coarse, labels)]).save_calibration(tmp_path)
    served = cp.ConformalModel.load_calibration(tmp_path, nn.Identity())
    through = lac(nn.Identity(), output_fn=lambda _, z: [(4 * z).round().numpy() / 4])
    expected = cp.SplitConformal(cp.LAC()).fit(coarse, labels)(coarse)
    assert torch.equal(served.postprocess(coarse)["sets"], expected)
    assert torch.equal(through.fit([(logits, labels)])(logits)["sets"], expected)


@pytest.mark.parametrize(
    "function",
    [
        fuse_in_place,
        lambda model: fuse_in_place(twin := copy.deepcopy(model)) or twin,
        lambda model: torch.compile(model, backend="eager"),
        lambda model: torch.jit.trace(model, IMAGES[:2]),
        lambda model: torch.export.export(
            model, (IMAGES,), dynamic_shapes=({0: torch.export.Dim.AUTO},)
        ).module(),
    ],
)
def test_convert_carries_the_calibration_over(function, tmp_path):
    wrapped = lac(convolutions(), calibrator=cp.VectorScaling(), class_names=list("abc"))
    expected = wrapped.fit([(IMAGES, Y)])(IMAGES)
    converted = wrapped.convert(function, IMAGES[:16])
    assert wrapped.stale == (function is fuse_in_place)
    assert converted.class_names == ["a", "b", "c"]
    torch.testing.assert_close(converted(IMAGES)["probs"], expected["probs"], rtol=0, atol=1e-5)
    assert converted.rule.threshold == wrapped.rule.threshold
    converted.save_calibration(tmp_path)
    served = cp.ConformalModel.load_calibration(tmp_path, converted.model)
    torch.testing.assert_close(served(IMAGES), converted(IMAGES))
    with pytest.raises(cp.StaleCalibrationError, match="convert"):
        cp.ConformalModel.load_calibration(tmp_path, convolutions())


def test_a_merged_adapter_keeps_its_calibration_and_a_head_its_layer():
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    x, *_, y = noisy_line(3000)
    wrapped = lac(
        peft.get_peft_model(model, config), cp.SplitConformal(cp.CQR()), head=cp.QuantileHead()
    )
    expected = wrapped.fit([(x, y)])(x)
    merged = wrapped.convert(lambda adapted: adapted.merge_and_unload(), x)
    assert merged.model is model
    torch.testing.assert_close(merged(x), expected, rtol=1e-4, atol=1e-4)

    def rescale_features(net):  # the same output from other features
        net[1] = nn.Sequential(nn.Tanh(), nn.Linear(8, 8, bias=False))
        net[1][1].weight.data, net[2].weight.data = 2 * torch.eye(8), net[2].weight / 2

    with pytest.raises(ValueError, match="differ by up to"):
        merged.convert(rescale_features, x)


@pytest.mark.parametrize(("scale", "shift"), [(1.0, 0.25), (1e-7, 2e-8), (1e4, 0.5)])
def test_convert_refuses_a_real_change_with_its_size(scale, shift):
    model, x = nn.Linear(4, 1), X.sign()
    model.weight.data, model.bias.data = torch.full((1, 4), scale / 4), torch.zeros(1)
    wrapped = lac(model, cp.SplitConformal(cp.Residual())).fit([(x, scale * Y)])

    def shifted(net):
        net = copy.deepcopy(net)
        net.bias.data += shift
        return net

    with pytest.raises(ValueError, match=f"differ by up to {shift:.3g},.*atol"):
        wrapped.convert(shifted, x)
    assert not wrapped.stale
    assert wrapped.convert(shifted, x, atol=2 * shift).rule.threshold == wrapped.rule.threshold


def test_one_large_output_hides_no_change_of_the_others():
    masked = lac(
        nn.Linear(4, 3), output_fn=lambda net, x: torch.cat([net(x), x[:, :1] - 1e9], dim=1)
    )
    with pytest.raises(ValueError, match="differ"):
        masked.fit([(X, Y)]).convert(lambda _: nn.Linear(4, 3), X)
    model = nn.Linear(4, 2)
    model.bias.data[0] = 1e6
    wrapped = lac(model, cp.SplitConformal(cp.Residual())).fit([(X, model(X).detach() + X[:, :2])])
    with pytest.raises(ValueError, match=r"differ by up to 0\.5"):
        wrapped.convert(lambda net: net.bias.data[1:].add_(0.5) is None or None, X)


def test_convert_refuses_other_mistakes():
    wrapped = lac(nn.Linear(4, 3)).fit([(X, Y)])
    for arguments, error, message in [
        ((copy.deepcopy,), TypeError, "no inputs"),
        ((lambda model: model.forward, X), TypeError, "postprocess"),
        ((lambda model: torch.jit.freeze(torch.jit.script(model)), X), TypeError, "frozen"),
        ((lambda model: nn.Linear(4, 2), X), ValueError, "shape"),
        ((copy.deepcopy, X * torch.nan), ValueError, "NaN"),
        ((lambda model: nn.Sequential(model, nn.Threshold(0, torch.nan)), X), ValueError, "nan"),
        ((lambda model: model.reset_parameters(), X), ValueError, "differ"),
    ]:
        with pytest.raises(error, match=message):
            wrapped.convert(*arguments)
    assert wrapped.stale


def test_a_converted_wrapper_is_checked_and_saved_like_any():
    wrapped = lac(convolutions()).fit([(IMAGES, Y)]).convert(fuse_in_place, input=IMAGES)
    torch.save(wrapped.state_dict(), file := io.BytesIO())
    fuse_in_place(model := convolutions().eval())
    (served := lac(model)).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    torch.testing.assert_close(served(IMAGES), wrapped(IMAGES))
    nn.init.zeros_(wrapped.model[0].bias)
    assert wrapped.stale


def test_a_tokenizers_output_is_spread_and_a_dict_for_the_model_is_not():
    wrapped = tokens(tagger()).fit(batches(sequences("tagger", 40)))
    text = BatchEncoding(collate(sequences("tagger", 3)))
    torch.testing.assert_close(wrapped(text), wrapped(**text))
    torch.testing.assert_close(wrapped.convert(copy.deepcopy, text)(text), wrapped(**text))
    whole = lac(nn.Linear(4, 3), output_fn=lambda model, x: model(x["x"])).fit([({"x": X}, Y)])
    torch.testing.assert_close(whole({"x": X})["logits"], whole.model(X))


class Samples(IterableDataset):
    def __init__(self, form):
        self.form = form

    def __iter__(self):
        return map(self.form, IMAGES, Y)


@pytest.mark.parametrize(
    "form", [lambda x, y: (x, y), lambda x, y: {"input": x.tolist(), "label": [int(y)]}]
)
def test_single_samples_are_told_from_batches(form):
    with pytest.raises(TypeError, match=r"one sample.*DataLoader"):
        lac(convolutions()).fit(Samples(form))


@pytest.mark.parametrize("score", [cp.LAC, cp.APS])
def test_jit_trace_works_or_says_what_to_do(score):
    wrapped = lac(nn.Linear(4, 3), cp.SplitConformal(score()), calibrator=cp.PlattScaling())
    with pytest.raises(RuntimeError, match="strict=False"):
        torch.jit.trace(wrapped.fit([(X, Y)]), X[:5])
    torch.testing.assert_close(torch.jit.trace(wrapped, X[:5], strict=False)(X), wrapped(X))


def test_results_require_grad_only_if_an_input_does():
    model = nn.Linear(4, 3)
    labels = torch.distributions.Categorical(logits=3 * model(X)).sample()
    wrapped = lac(model, calibrator=cp.TemperatureScaling()).fit([(X, labels)])
    for call in (wrapped, torch.compile(wrapped, backend="eager", fullgraph=True)):
        assert call(X)["probs"].numpy().shape == (400, 3)
        (slope,) = torch.autograd.grad(call(x := X.clone().requires_grad_())["logits"].sum(), x)
        expected = wrapped.model.weight.sum(dim=0) / wrapped.calibrator.temperature
        torch.testing.assert_close(slope[0], expected.float())
    assert torch.is_grad_enabled()


def test_names_come_likeliest_first():
    wrapped = lac(nn.Identity(), class_names=list("abc"))
    sets, probs = [[True, True, True], [False] * 3, [True, False, True]], [[0.2, 0.5, 0.3]] * 3
    assert wrapped.to_names(sets, probs) == [["b", "c", "a"], [], ["c", "a"]]
    of_tokens = tokens(nn.Identity(), class_names=list("abc"))
    assert of_tokens.to_names([sets], np.array([probs])) == [[["b", "c", "a"], [], ["c", "a"]]]
    binary = lac(nn.Identity(), class_names=["no", "yes"])
    assert binary.to_names([[True] * 2] * 2, [0.8, 0.1]) == [["yes", "no"], ["no", "yes"]]
    with pytest.raises(ValueError, match="same call"):
        wrapped.to_names(sets, probs[:2])


class Flattening(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(x.shape[0], -1))


class Pooling(nn.Conv2d):
    """Its export has a kernel for the example's width, which at another would drop a column."""

    def forward(self, x):
        return nn.functional.adaptive_avg_pool1d(super().forward(x).mean(dim=2), 2).diff()[..., 0]


@pytest.mark.parametrize(
    ("make", "dynamic", "other"),
    [
        (lambda: nn.Conv2d(1, 3, 3, padding=1), [True, False, True, True], (3, 1, 9, 5)),
        (lambda: Flattening(36, 3), [True, False, False, False], (5, 1, 6, 6)),
        (lambda: Pooling(1, 3, 1), [True, False, True, False], (3, 1, 9, 6)),
    ],
)
def test_onnx_axes_are_dynamic_where_the_graph_follows_the_model(make, dynamic, other, tmp_path):
    model, x = make(), torch.randn(other)
    wrapped = lac(model, cp.RiskControl(cp.LAC(), cp.miscoverage_rate))
    wrapped.fit([(IMAGES, model(IMAGES).argmax(dim=1))]).to_onnx(tmp_path / "m.onnx", IMAGES[:4])
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (given,) = session.get_inputs()
    assert [isinstance(size, str) for size in given.shape] == dynamic
    (probs,) = session.run(["probs"], {given.name: x.numpy()})
    torch.testing.assert_close(torch.tensor(probs), wrapped(x)["probs"])


def test_the_report_takes_class_names():
    logits, labels = calibrated_logits(200, 3)
    probs, names = logits.softmax(dim=1), ["dog", "cat", "fox"]
    named = cp.report.calibration_report(a=(probs, [names[k] for k in labels]), class_names=names)
    assert named.to_dict() == cp.report.calibration_report(a=(probs, labels)).to_dict()
    with pytest.raises(ValueError, match="2 class_names"):
        cp.report.calibration_report(a=(probs, labels), class_names=names[:2])
