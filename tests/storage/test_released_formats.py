"""What each released format stored still loads, and gives the results that it gave."""

import copy
import io
import pickle

import pytest
import torch
from torch.testing import assert_close

import torchcp_lite as cp
from tests.support import stored_in_use, stored_more
from tests.support.builders import risk_rule
from tests.support.data import class_rows, half_empty, loader
from tests.support.modules import Classifier, Data, quiet_trainer
from tests.support.paths import FIXTURES
from tests.support.release import PICKLES, ask
from tests.support.served import RELEASED, WRAPPERS
from tests.support.stored import STORED_PARTS, answer, loaded

STORED = torch.load(PICKLES, weights_only=True)
# Callbacks and LastLayerModel were pickled with other attributes later within the same format.
LATER = torch.load(FIXTURES / "format_1_later_pickles.pt", weights_only=True)
STORED |= {f"later {name}": case for name, case in LATER.items()}
FORMAT_2 = torch.load(FIXTURES / stored_more.PICKLES, weights_only=True)
STORED |= {f"format 2 {name}": case for name, case in FORMAT_2.items()}
REWORDED = {
    "rows   ": "samples",
    "A calibrated model is called miscalibrated": "By chance, this test flags a calibrated model",
}


@pytest.mark.parametrize("name", STORED)
def test_released_pickles_answer_as_they_did_and_can_be_stored_again(name):
    item, *question = pickle.loads(STORED[name]["pickle"].numpy().tobytes())
    expected = STORED[name]["answer"]
    if name == "report":
        for old, new in REWORDED.items():
            expected = expected.replace(old, new)
    for twin in (pickle.loads(pickle.dumps(item)), copy.deepcopy(item), item):
        if isinstance(expected, str):
            assert ask(twin, *question) == expected
        else:  # float32 arithmetic on another CPU, and the room left for ties
            torch.testing.assert_close(ask(twin, *question), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in FORMAT_2 if "state" in FORMAT_2[name]])
def test_states_and_files_of_format_2_answer_as_they_did(name, tmp_path):
    case = FORMAT_2[name]
    _, *question = pickle.loads(case["pickle"].numpy().tobytes())
    from_state = stored_more.builder(name)
    from_state.load_state_dict(case["state"])
    (tmp_path / "calibration.pt").write_bytes(case["file"].numpy().tobytes())
    from_file = type(from_state).load_calibration(tmp_path, from_state.model)
    for wrapped in (from_state, from_file):
        torch.testing.assert_close(ask(wrapped, *question), case["answer"], rtol=1e-4, atol=1e-4)


def test_a_checkpoint_of_format_2_answers_as_it_did():
    served = cp.ConformalModel.from_checkpoint(FIXTURES / stored_more.CHECKPOINT, Classifier())
    case = FORMAT_2["callback for classes"]
    _, _, (_, x), _ = pickle.loads(case["pickle"].numpy().tobytes())
    torch.testing.assert_close(served(x), case["answer"], rtol=1e-4, atol=1e-4)
    assert served.class_names == ["a", "b", "c"]


@pytest.mark.parametrize("name", RELEASED)
def test_format_1_states_load_and_answer_as_they_did(name):
    saved = torch.load(FIXTURES / "format_1_states.pt", weights_only=True)[name]
    wrapped = WRAPPERS[name][0]()
    wrapped.load_state_dict(saved["state"])
    assert_close(wrapped(saved["x"], **saved["extras"]), saved["answer"])


def test_a_format_1_checkpoint_loads_and_answers_as_it_did():
    saved = torch.load(FIXTURES / "format_1_states.pt", weights_only=True)["checkpoint"]
    served = cp.ConformalModel.from_checkpoint(FIXTURES / "format_1.ckpt", Classifier())
    assert_close(served(saved["x"], **saved["extras"]), saved["answer"])


def test_a_state_of_an_old_default_keeps_its_setting_until_the_next_fit():
    rule = loaded("share of labels", STORED_PARTS[1]["share of labels"]["state"])
    assert loaded("share of labels", rule.state_dict()).skip_empty is False
    assert copy.deepcopy(rule).fit(*half_empty(100, 0)).skip_empty is True
    with pytest.raises(ValueError, match="skip_empty was False and is True"):
        loaded("recall", rule.state_dict())

    wrapped = loaded("head at 0.3", STORED_PARTS[1]["head at 0.3"]["state"])
    assert wrapped.head.quantiles == (0.05, 0.95)
    wrapped.fit([(torch.randn(60, 4), torch.randn(60))], progress=False)
    assert loaded("head at 0.3", wrapped.state_dict()).head.quantiles == (0.15, 0.85)


def test_an_old_state_loads_only_where_a_newer_option_has_its_default():
    state = torch.load(FIXTURES / "format_1_states.pt", weights_only=True)["masks"]["state"]
    state = {k.removeprefix("pipeline.rule."): v for k, v in state.items() if ".rule." in k}
    risk_rule(cp.MultiLabel(), cp.false_negative_rate).load_state_dict(state)
    with pytest.raises(ValueError, match="skip_empty was False and is True"):
        risk_rule(cp.MultiLabel(), cp.false_negative_rate, skip_empty=True).load_state_dict(state)


def opened(name, case, tmp_path):
    """The object from each form in which it was stored, and from its state saved again."""
    yield loaded(name, case["state"])
    yield pickle.loads(case["pickle"].numpy().tobytes())
    torch.save(loaded(name, case["state"]).state_dict(), file := io.BytesIO())
    yield loaded(name, torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    yield pickle.loads(pickle.dumps(loaded(name, case["state"])))
    if "file" in case:
        (tmp_path / "calibration.pt").write_bytes(case["file"].numpy().tobytes())
        wrapped = loaded(name, case["state"])
        yield type(wrapped).load_calibration(tmp_path, wrapped.model)


@pytest.mark.parametrize(
    ("version", "name"), [(v, name) for v in STORED_PARTS for name in STORED_PARTS[v]]
)
def test_it_answers_as_it_did(version, name, tmp_path):
    case = STORED_PARTS[version][name]
    for item in opened(name, case, tmp_path):
        found = answer(item, case["x"], case["extras"])
        torch.testing.assert_close(found, case["answer"], rtol=1e-4, atol=1e-4)


def in_use(version, name):
    stored = torch.load(FIXTURES / f"format_{version}_in_use.pt", weights_only=True)
    return pickle.loads(stored[name].numpy().tobytes())


@pytest.mark.parametrize("version", [1, 2])
def test_every_public_class_and_function_can_be_unpickled_by_reference(version):
    released = in_use(version, "names")
    assert len(released) > 50
    assert released.items() <= stored_in_use.public_names().items()


@pytest.mark.parametrize("version", [1, 2])
def test_a_callback_that_was_pickled_during_a_fit_can_fit_again(version):
    callback, model = in_use(version, "callback during fit"), Classifier()
    quiet_trainer(callback).fit(model, datamodule=Data())
    expected = cp.ConformalModel(model, cp.SplitConformal(cp.LAC()))
    assert callback.rule.threshold == expected.fit(Data().calibration_dataloader()).rule.threshold


def test_a_callback_of_format_1_still_has_its_calibration_loader():
    callback, other_weights = in_use(1, "callback after a fit on a stream"), Classifier()
    with pytest.warns(cp.CalibrationWarning, match="calibrating on the validation loader"):
        quiet_trainer(callback).predict(other_weights, loader(*class_rows(5, 2)))
    assert not callback.wrap(other_weights).stale
    assert callback.rule.fit_metadata["rows"] == 60


def test_a_module_that_was_pickled_during_predict_predicts_as_it_did():
    module, batch, expected = in_use(2, "module during predict")
    assert_close(module.predict_step(batch), expected, rtol=1e-4, atol=1e-4)


def test_a_distribution_in_other_units_keeps_them():
    distribution, mean = in_use(2, "distribution in other units")
    assert_close(distribution.mean, mean, rtol=1e-4, atol=1e-4)
