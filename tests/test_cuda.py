"""The same answers on a GPU, with no wait for it at prediction. Skipped where there is none."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close

import torchcp_lite as cp

from .data import calibrated_logits
from .modules import Classifier, Data, quiet_trainer
from .served import WRAPPERS, fitted, request
from .test_calibrator_suite import CALIBRATORS
from .test_callbacks import aps
from .test_metrics import METRICS
from .test_resampling import design

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_fit_and_predict_without_synchronising(name):
    wrapped, (x, extras) = fitted(name, "cuda"), request(name, 200, 1)
    inputs, options = x.cuda(), {key: value.cuda() for key, value in extras.items()}
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = wrapped(inputs, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(t.is_cuda for t in (found.values() if isinstance(found, dict) else [found]))
    assert_close(found, wrapped.cpu()(x, **extras), check_device=False, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", CALIBRATORS)
def test_calibrators(name):
    make, sizes = CALIBRATORS[name]
    logits, labels = calibrated_logits(1000, sizes[-1])
    found = make().fit(2 * logits.cuda(), labels.cuda())(logits.cuda())
    assert_close(found, make().fit(2 * logits, labels)(logits).cuda(), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("name", METRICS)
def test_metrics(name):
    make, function, options, prediction, target = METRICS[name]
    found = make(**options).cuda()(prediction.cuda(), target.cuda())
    assert_close(found, function(prediction, target, **options).cuda())


@pytest.mark.parametrize(
    "method",
    [
        cp.JackknifePlus(cp.Ridge()),
        cp.CVPlus(cp.Ridge()),
        cp.FullConformal(cp.Ridge(), cp.Residual()),
    ],
)
def test_ridge(method):
    x, y, new = design("outliers")
    assert_close(method.fit(x.cuda(), y.cuda())(new.cuda()), method.fit(x, y)(new).cuda())


@pytest.mark.filterwarnings("ignore::torchcp_lite.CalibrationWarning")
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_the_callback(precision, tmp_path):
    model, callback, saver = Classifier(), aps(), ModelCheckpoint(tmp_path)
    trainer = quiet_trainer(callback, saver, accelerator="cuda", devices=1, precision=precision)
    trainer.fit(model, datamodule=Data())
    assert 0.75 < trainer.test(model, datamodule=Data(), verbose=False)[0]["conformal/coverage"] < 1
    served = cp.ConformalModel.from_checkpoint(saver.best_model_path, Classifier())
    assert served.rule.threshold == callback.rule.threshold.cpu()
