"""``convert`` carries a calibration over to a merged, fused or compiled model, or refuses."""

import copy
import io

import peft
import pytest
import torch
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.nn.utils.fusion import fuse_conv_bn_eval

import torchcp_lite as cp
from tests.support.assertions import weak_model_is_allowed
from tests.support.builders import lac_model
from tests.support.data import class_rows, noisy_line
from tests.support.modules import convolutions

pytestmark = weak_model_is_allowed

X, Y = class_rows(400, 0)
IMAGES = torch.linspace(-1, 1, 400 * 36).reshape(400, 1, 6, 6).mul(1e3).sin()


def fuse_in_place(model):
    model[0], model[1] = fuse_conv_bn_eval(model[0], model[1]), nn.Identity()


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
    wrapped = lac_model(convolutions(), calibrator=cp.VectorScaling(), class_names=list("abc"))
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
    wrapped = lac_model(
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
    wrapped = lac_model(model, cp.SplitConformal(cp.Residual())).fit([(x, scale * Y)])

    def shifted(net):
        net = copy.deepcopy(net)
        net.bias.data += shift
        return net

    with pytest.raises(ValueError, match=f"differ by up to {shift:.3g},.*atol"):
        wrapped.convert(shifted, x)
    assert not wrapped.stale
    assert wrapped.convert(shifted, x, atol=2 * shift).rule.threshold == wrapped.rule.threshold


def test_one_large_output_hides_no_change_of_the_others():
    masked = lac_model(
        nn.Linear(4, 3), output_fn=lambda net, x: torch.cat([net(x), x[:, :1] - 1e9], dim=1)
    )
    with pytest.raises(ValueError, match="differ"):
        masked.fit([(X, Y)]).convert(lambda _: nn.Linear(4, 3), X)
    model = nn.Linear(4, 2)
    model.bias.data[0] = 1e6
    wrapped = lac_model(model, cp.SplitConformal(cp.Residual())).fit(
        [(X, model(X).detach() + X[:, :2])]
    )
    with pytest.raises(ValueError, match=r"differ by up to 0\.5"):
        wrapped.convert(lambda net: net.bias.data[1:].add_(0.5) is None or None, X)


def test_convert_refuses_other_mistakes():
    wrapped = lac_model(nn.Linear(4, 3)).fit([(X, Y)])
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
    wrapped = lac_model(convolutions()).fit([(IMAGES, Y)]).convert(fuse_in_place, input=IMAGES)
    torch.save(wrapped.state_dict(), file := io.BytesIO())
    fuse_in_place(model := convolutions().eval())
    (served := lac_model(model)).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    torch.testing.assert_close(served(IMAGES), wrapped(IMAGES))
    nn.init.zeros_(wrapped.model[0].bias)
    assert wrapped.stale


class Tf32Convolution(nn.Conv1d):
    """Keeps 11 bits of its operands where cuDNN would."""

    def _conv_forward(self, x, weight, bias):
        if torch.backends.cudnn.allow_tf32:
            x, weight = x.half().float(), weight.half().float()
        return super()._conv_forward(x, weight, bias)


def test_fusing_is_compared_without_tf32():
    model = nn.Sequential(nn.Conv1d(1, 3, 4), nn.BatchNorm1d(3), nn.Flatten())
    model[1].running_var.fill_(0.003)
    fused = fuse(model.eval())
    model[0].__class__ = fused.get_submodule("0").__class__ = Tf32Convolution
    assert (model(X[:, None]) - fused(X[:, None])).abs().max() > 1e-3
    wrapped = cp.ConformalModel(model, cp.SplitConformal(cp.LAC())).fit([(X[:, None], Y)])
    before = torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision
    assert wrapped.convert(lambda _: fused, X[:, None]).model is fused
    assert torch.backends.cudnn.allow_tf32
    after = torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision
    assert after == before


def test_merging_into_16_bits_allows_for_their_rounding():
    import peft

    base = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 3)).bfloat16()
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    )
    x = X.bfloat16()
    wrapped = cp.ConformalModel(model, cp.SplitConformal(cp.LAC())).fit([(x, Y)])
    with pytest.raises(ValueError, match="outputs differ"):
        wrapped.convert(lambda own: copy.deepcopy(own).unload(), x)
    sets = wrapped(x)["sets"]
    merged = wrapped.convert(lambda own: own.merge_and_unload(), x)
    assert (merged(x)["sets"] == sets).float().mean() > 0.97


def test_a_conversion_that_casts_to_16_bits_gets_no_allowance():
    class Casting(nn.Linear):
        def forward(self, x):
            return super().forward(x.to(self.weight.dtype)).float()

    wrapped = cp.ConformalModel(Casting(4, 3), cp.SplitConformal(cp.LAC())).fit([(X, Y)])
    with pytest.raises(ValueError, match="outputs differ"):
        wrapped.convert(lambda model: model.bfloat16(), X[:32])
