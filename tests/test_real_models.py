"""Models as other people build, quantise and configure them."""

import copy

import pytest
import torch
from PIL import Image
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

import torchcp_lite as cp
from torchcp_lite._model import watch
from torchcp_lite.callbacks import ConformalCallback

from .data import calibrated_logits
from .detections import Replay, batches, numbered_images, scenes
from .modules import Classifier, Data, class_rows, quiet_trainer

X, Y = class_rows(300, 0)


def fitted(model, **options):
    wrapped = cp.ConformalModel(model, cp.SplitConformal(cp.LAC()), **options)
    return wrapped.fit([(X, Y)], progress=False)


class Thresholded(Replay):
    score_thresh = nms_thresh = detections_per_img = None

    def __init__(self, detections):
        super().__init__(detections)
        self.score_thresh, self.nms_thresh, self.detections_per_img, self.lr = 0.0, 0.5, 100, 0.1

    def forward(self, images):
        found = super().forward(images)
        return [{k: v[one["scores"] > self.score_thresh] for k, v in one.items()} for one in found]


@pytest.mark.parametrize("by_class", [False, True])
def test_a_detectors_own_settings(by_class, tmp_path):
    detections, targets = scenes(300, 0)
    model, samples = Thresholded(detections), numbered_images(targets)
    wrapped = cp.ConformalModel(model, cp.DetectionControl(by_class=by_class))
    wrapped.fit(batches(samples)).save_calibration(tmp_path)
    images, lowest = [image for image, _ in samples], float(wrapped.rule.threshold.min())
    expected = wrapped(images)
    for served in (wrapped, cp.ConformalModel.load_calibration(tmp_path, model)):
        for name, value in (
            ("score_thresh", 1.01 * lowest),
            ("nms_thresh", 0.6),
            ("detections_per_img", 99),
        ):
            before = getattr(model, name)
            setattr(model, name, value)
            assert served.stale
            with pytest.raises(cp.StaleCalibrationError, match=f"{name} was.*Set it back"):
                served(images)
            setattr(model, name, before)
            torch.testing.assert_close(served(images), expected)
    model.score_thresh, model.detections_per_img, model.lr = 0.99 * lowest, 300, 0.01
    assert not wrapped.stale
    torch.testing.assert_close(wrapped(images), expected)
    with pytest.raises(cp.StaleCalibrationError, match="score_thresh"):
        wrapped(images, alpha=0.05)


def test_the_settings_of_a_two_stage_detector():
    backbone = nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    options = {"min_size": 32, "max_size": 32, "box_score_thresh": 0.0, "box_detections_per_img": 5}
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    model = FasterRCNN(backbone, 2, rpn_anchor_generator=anchors, **options).eval()
    images = list(torch.rand(30, 3, 32, 32))
    with torch.no_grad():
        targets = [{key: one[key][:1] for key in ("boxes", "labels")} for one in model(images)]
    wrapped = cp.ConformalModel(model, cp.DetectionControl(0.2)).fit([(images, targets)])
    for module, value in ((model.roi_heads, 0.99), (model.rpn, 0.01)):
        module.score_thresh = value
        assert wrapped.stale
        module.score_thresh = 0.0
        assert not wrapped.stale


NAMES = ["red", "green", "blue"]


def folder_of(root, names, **options):
    for name in names:
        (root / name).mkdir()
        for number in range(20):
            Image.new("RGB", (1, 1), name).save(root / name / f"{number}.png")
    return ImageFolder(root, transforms.ToTensor(), **options)


@pytest.mark.parametrize(
    ("names", "folders"), [(NAMES, NAMES), (sorted(NAMES), ["blue", "red"])], ids=["order", "gap"]
)
def test_an_image_folder_that_numbers_its_classes_otherwise(names, folders, tmp_path):
    data = folder_of(tmp_path, folders)
    loader, classes = DataLoader(Subset(data, range(1, len(data))), 8), data.classes
    wrapped = cp.ConformalModel(
        nn.Flatten(),
        cp.SplitConformal(cp.LAC()),
        class_names=names,
        output_fn=lambda model, x: 20 * model(x)[:, [NAMES.index(name) for name in names]],
    )
    for batch_fn in (None, lambda batch: (batch[0], batch[1])):
        with pytest.raises(ValueError, match=r"(?s)The data set calls.*def batch_fn"):
            wrapped.fit(loader, batch_fn=batch_fn)

    def batch_fn(batch):
        return batch[0], [classes[label] for label in batch[1]]

    measured = wrapped.fit(loader, batch_fn=batch_fn).evaluate(loader, batch_fn=batch_fn)
    assert (measured["accuracy"], measured["set_size"]) == (1, 1)
    with pytest.raises(ValueError, match="The data set calls"):
        wrapped.evaluate(loader)
    assert wrapped.evaluate(loader, check_data=False)["accuracy"] < 0.6
    data.target_transform = lambda label: names.index(classes[label])
    assert wrapped.fit(loader).evaluate(loader)["accuracy"] == 1


def test_a_callback_refuses_such_a_data_set_before_training():
    data = torch.utils.data.TensorDataset(X, Y)
    data.classes, model = ["b", "a", "c"], Classifier()
    options = {"dataloader": DataLoader(data, 32), "class_names": ["a", "b", "c"]}
    trainer = quiet_trainer(ConformalCallback(cp.SplitConformal(cp.LAC()), **options))
    with pytest.raises(ValueError, match="The data set calls"):
        trainer.fit(model, datamodule=Data())
    assert trainer.global_step == 0


class StartsATraining(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(4, 3), nn.Dropout())

    def forward(self, x):
        return self.model(x)

    def train(self, trainer=None, **options):
        raise AssertionError("a training was started")

    def eval(self):
        self.model.eval()
        return self


class Holds(nn.Sequential):
    def train(self, mode=True):
        return super().train(mode)


@pytest.mark.parametrize("holder", [lambda model: model, Holds])
def test_a_train_method_that_runs_a_training_is_never_called(holder, tmp_path):
    model = holder(StartsATraining())
    wrapped = fitted(model)
    assert torch.equal(wrapped(X)["logits"], wrapped(X)["logits"])
    assert all(module.training for module in model.modules())
    wrapped.save_calibration(tmp_path)
    served = cp.ConformalModel.load_calibration(tmp_path, model)
    assert not any(module.training for module in served.modules())
    assert all(module.training for module in served.train().modules())


def test_an_unchecked_wrapper_goes_on_serving(tmp_path):
    wrapped = fitted(model := nn.Linear(4, 3), check_weights=False)
    state = copy.deepcopy(wrapped.state_dict())
    nn.init.normal_(model.weight)
    assert wrapped.stale
    assert torch.equal(wrapped(X)["logits"], model(X))
    assert torch.equal(wrapped.to("cpu")(X)["logits"], model(X))
    with pytest.raises(cp.StaleCalibrationError):
        wrapped.save_calibration(tmp_path)
    assert torch.equal(wrapped(X)["logits"], model(X))
    wrapped.load_state_dict({**state, "model.weight": model.weight})
    with pytest.raises(cp.StaleCalibrationError):  # a load is checked in any case
        wrapped(X)
    model.weight.data = state["model.weight"]
    assert torch.equal(wrapped(X)["logits"], model(X))


def quantised(seed):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3))
    quantize_(model, Int8WeightOnlyConfig())
    return model


def test_a_model_that_torchao_has_quantised(tmp_path):
    wrapped = fitted(model := quantised(0))
    wrapped.save_calibration(tmp_path)
    served = cp.ConformalModel.load_calibration(tmp_path, quantised(0))
    assert torch.equal(served(X)["sets"], wrapped(X)["sets"])
    other = quantised(0)
    other[0].weight = quantised(1)[0].weight
    for holder in (other, nn.Sequential(other)):
        with pytest.raises(cp.StaleCalibrationError):
            cp.ConformalModel.load_calibration(tmp_path, holder)
    inner = model[0].weight
    while hasattr(inner, "__tensor_flatten__"):
        inner = getattr(inner, inner.__tensor_flatten__()[0][0])
    inner.zero_()
    with pytest.raises(cp.StaleCalibrationError):
        wrapped(X)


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


class HandsOn(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Identity()

    def forward(self, *args, **kwargs):
        return self.net(*args, **kwargs)


def test_a_conversion_that_casts_to_16_bits_gets_no_allowance():
    class Casting(nn.Linear):
        def forward(self, x):
            return super().forward(x.to(self.weight.dtype)).float()

    wrapped = cp.ConformalModel(Casting(4, 3), cp.SplitConformal(cp.LAC())).fit([(X, Y)])
    with pytest.raises(ValueError, match="outputs differ"):
        wrapped.convert(lambda model: model.bfloat16(), X[:32])


def test_a_forward_that_takes_anything_is_called_as_it_first_was():
    logits, labels = calibrated_logits(200)
    parts = zip(logits.split(100), labels.split(100), strict=True)
    wrapped = cp.ConformalModel(HandsOn(), cp.SplitConformal(cp.LAC()))
    wrapped.fit([{"image": x, "label": y} for x, y in parts])
    assert wrapped.rule.threshold == cp.SplitConformal(cp.LAC()).fit(logits, labels).threshold


class Flattens(nn.Linear):
    """Moves its weights at each call, as ``flatten_parameters`` does on a GPU."""

    def forward(self, x):
        with torch.no_grad():
            self.weight.set_(self.weight.clone())
        return super().forward(x)


def test_weights_that_a_call_moves_are_not_hashed_again(monkeypatch):
    wrapped, hashed = fitted(model := Flattens(4, 3)), []
    compare = watch.compare_identity
    monkeypatch.setattr(watch, "compare_identity", lambda *a: hashed.append(1) or compare(*a))
    for _ in range(5):
        wrapped(X)
    assert not hashed
    model.weight.data.mul_(2)
    with pytest.raises(cp.StaleCalibrationError):
        wrapped(X)
