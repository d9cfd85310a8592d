"""A calibration holds only with the very parts, and the model, that it was fitted with."""

import copy
import pickle

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import torchcp_lite as cp
from tests.support import styles
from tests.support.assertions import assert_stale
from tests.support.builders import conformal
from tests.support.callbacks import lac
from tests.support.data import calibrated_logits, class_rows, line_rows, loader, multilabel_logits
from tests.support.modules import Classifier, Data, classifier_net, quiet_trainer
from torchcp_lite.callbacks import ConformalCallback

X, Y = class_rows(300, 0)
Z, LABELS = calibrated_logits(300, 3)


def chained():
    chain = cp.Chain([cp.UndersamplingCorrection([0.5, 1, 1]), cp.TemperatureScaling()])
    rule = cp.SplitConformal(cp.RAPS("auto"), class_weights=[1, 2, 1])
    return cp.ConformalModel(nn.Identity(), rule, calibrator=chain)


CHANGES = {
    "a link's fit": lambda w: w.calibrator.calibrators[1].fit(9 * Z, LABELS),
    "a link": lambda w: w.calibrator.calibrators.__setitem__(
        1, cp.TemperatureScaling().fit(9 * Z, LABELS)
    ),
    "the rule's fit": lambda w: w.rule.fit(9 * Z, LABELS),
    "the score's fit": lambda w: w.rule.score.tune(9 * Z, LABELS, 0.5, torch.rand(300)),
    "a load into the pipeline": lambda w: w.pipeline.load_state_dict(
        chained().fit([(9 * Z, LABELS)]).pipeline.state_dict()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_nested_fit_counts(change):
    wrapped = chained().fit([(Z, LABELS)])
    CHANGES[change](wrapped)
    assert_stale(wrapped, chained(), Z)
    assert not wrapped.fit([(Z, LABELS)]).stale


def test_nested_settings_count_on_tensors_too():
    rule = cp.SplitConformal(cp.SAPS()).fit(Z, LABELS)
    rule.score.weight = 0.1 + 0.1  # the same value is no change
    sets = rule(Z, u=0.5)
    rule.score.weight = 2.0
    loaded = cp.SplitConformal(cp.SAPS(2.0))
    loaded.load_state_dict(rule.state_dict())
    for twin in (rule, loaded, pickle.loads(pickle.dumps(rule))):
        with pytest.raises(cp.StaleCalibrationError, match=r"SAPS\.weight was changed"):
            twin(Z)
    assert not torch.equal(rule.fit(Z, LABELS)(Z, u=0.5), sets)

    chain = chained().calibrator.fit(Z, LABELS)
    chain.calibrators[0].keep_rate[0] = 0.1
    with pytest.raises(cp.StaleCalibrationError, match="keep_rate"):
        chain(Z)
    wrapped = conformal(nn.Identity()).fit([(Z, LABELS)])
    wrapped.output_fn = lambda model, z: 2 * z
    assert wrapped.stale


def test_a_threshold_holds_only_behind_the_parts_that_it_was_fitted_behind():
    net = nn.Identity()
    wrapped = conformal(net, calibrator=cp.TemperatureScaling()).fit([(3 * Z, LABELS)])
    again = cp.ConformalModel(net, wrapped.rule, calibrator=wrapped.calibrator)
    torch.testing.assert_close(again(Z), wrapped(Z))
    for calibrator in (None, cp.TemperatureScaling().fit(Z, LABELS)):
        with pytest.raises(cp.StaleCalibrationError, match="other components"):
            cp.ConformalModel(net, wrapped.rule, calibrator=calibrator)(Z)


def test_building_a_wrapper_spoils_no_part_that_is_in_use():
    (logit, bit), (logits, target) = calibrated_logits(300, 1), multilabel_logits(300)
    binary, shared = cp.PlattScaling().fit(logit, bit), cp.UndersamplingCorrection(0.5)
    before = binary(logit), shared(logit)
    first = conformal(nn.Identity(), calibrator=shared).fit([(logit, bit)])
    second = conformal(nn.Identity(), calibrator=shared).fit([(2 * logit, bit)])
    chain = cp.Chain([shared, binary], multilabel=True)
    for calibrator in (binary, shared, chain):
        labels = conformal(nn.Identity(), cp.MultiLabel(), calibrator=calibrator)
        assert labels.fit([(logits, target)])(logits)["sets"].shape == logits.shape
    assert [first.stale, second.stale] == [False, False]
    torch.testing.assert_close((binary(logit), shared(logit)), before)


def test_one_score_serves_many_rules():
    score = cp.LAC()
    first = conformal(nn.Identity(), score).fit([(Z, LABELS)])
    conformal(nn.Identity(), score).fit([(2 * Z, LABELS)])
    assert not first.stale


def test_a_callbacks_parts_that_were_fitted_elsewhere_are_not_served_or_saved(tmp_path):
    model, callback = Classifier(), ConformalCallback(cp.SplitConformal(cp.LAC()))
    quiet_trainer(callback, ModelCheckpoint(tmp_path)).fit(model, datamodule=Data())
    callback.rule.fit(Z, LABELS)
    assert callback.state_dict() == {}
    for twin in (callback, pickle.loads(pickle.dumps(callback))):
        with pytest.raises(cp.StaleCalibrationError):
            twin.wrap(model)


class Weighted(cp.scores.ClassScore):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.net, self.metadata = weight, nn.Linear(3, 3), {"author": "a user"}

    def all_scores(self, logits, u=None):
        noise = 1e-3 * torch.rand_like(logits)
        return -(self.net(logits) * torch.as_tensor(self.weight) + noise).double()


@pytest.mark.parametrize("kind", [torch.ones, np.ones])
@pytest.mark.parametrize("change", ["weight", "net"])
def test_the_tensors_of_a_users_score_count(kind, change):
    for _ in range(20):  # its noise must not fail the check of users' scores
        rule = cp.SplitConformal(Weighted(kind(3))).fit(Z, LABELS)
    assert copy.deepcopy(rule).to("cpu")(Z).shape == rule(Z).shape
    assert rule.score.metadata == {"author": "a user"}
    if change == "weight":
        rule.score.weight[0] = 0.01
    else:
        rule.score.net.load_state_dict(nn.Linear(3, 3).state_dict())
    with pytest.raises(cp.StaleCalibrationError, match="Weighted"):
        rule(Z)


def test_parts_serve_only_the_model_that_they_were_fitted_with():
    rule, net = cp.SplitConformal(cp.LAC()), classifier_net()
    first, second = cp.ConformalModel(net, rule), cp.ConformalModel(classifier_net(), rule)
    sets = first.fit(loader(X, Y))(X)["sets"]
    assert torch.equal(cp.ConformalModel(net, rule)(X)["sets"], sets)
    with pytest.raises(cp.StaleCalibrationError, match="not those"):
        second(X)
    second.fit(loader(X, Y))
    with pytest.raises(cp.StaleCalibrationError, match="objects of its own"):
        first(X)
    on_tensors = cp.SplitConformal(cp.LAC()).fit(net.eval()(X), Y)
    assert torch.equal(cp.ConformalModel(net, on_tensors)(X)["sets"], sets)


def test_a_wrapper_keeps_its_calibration_when_the_callback_moves_on():
    callback, wrappers, answers = lac(), [], []
    for model in (Classifier(), Classifier()):
        quiet_trainer(callback).fit(model, datamodule=Data())
        wrappers.append(callback.wrap(model))
        answers.append(wrappers[-1](X))
    torch.testing.assert_close([wrapped(X) for wrapped in wrappers], answers)
    assert wrappers[0].rule.threshold != wrappers[1].rule.threshold


def test_a_method_that_two_last_layer_models_share_serves_only_the_later():
    (x, y), method = line_rows(60, 0), cp.JackknifePlus(cp.Ridge())
    first, second = (cp.LastLayerModel(styles.mlp(3, 1), method).fit([(x, y)]) for _ in range(2))
    torch.testing.assert_close(second(x.numpy()), second(x))
    with pytest.raises(cp.StaleCalibrationError, match="fitted again elsewhere"):
        first(x)
