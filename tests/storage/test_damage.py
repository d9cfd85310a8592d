"""A state, file or checkpoint that is damaged or cut short is refused."""

import copy
import itertools
import json
import pickle
from contextlib import suppress

import pytest
import torch
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import assert_same_state, weak_model_is_allowed
from tests.support.data import calibrated_logits
from tests.support.modules import Classifier
from tests.support.paths import FIXTURES
from tests.support.served import RELEASED, WRAPPERS, fitted, request

LOGITS, LABELS = calibrated_logits(300, 4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:At alpha")
@pytest.mark.parametrize(
    ("name", "released"), [*((n, False) for n in WRAPPERS), *((n, True) for n in RELEASED)]
)
def test_a_state_with_any_tensor_cut_short_or_missing_is_refused(name, released):
    wrapped, (x, extras) = fitted(name, rows=120), request(name, 20, 1)
    before, state = wrapped(x, **extras), wrapped.state_dict()
    if released:
        state = torch.load(FIXTURES / "format_1_states.pt", weights_only=True)[name]["state"]
    for key in (key for key in state if key.startswith("pipeline.")):
        cuts = [{k: v for k, v in state.items() if k != key}]
        cuts += [{**state, key: state[key][:-1]}] if state[key].ndim else []
        for cut in cuts[key == "pipeline.header" :]:
            with pytest.raises(ValueError, match="damaged"):
                wrapped.pipeline.load_state_dict(
                    {k.removeprefix("pipeline."): v for k, v in cut.items()}, strict=False
                )
    torch.testing.assert_close(wrapped(x, **extras), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:At alpha")
@pytest.mark.parametrize("lacks", ["facts", "part", "counts"])
def test_a_header_that_lacks_an_entry_is_refused(lacks):
    state = cp.SplitConformal(cp.LAC()).fit(*calibrated_logits(50)).state_dict()
    text = json.dumps(json.loads(bytes(state["cells.header"].tolist()))).replace(lacks, "other")
    state["cells.header"] = torch.tensor(list(text.encode()), dtype=torch.uint8)
    with pytest.raises(ValueError, match="damaged"):
        cp.SplitConformal(cp.LAC()).load_state_dict(state)


@pytest.mark.filterwarnings("ignore:At alpha")
@pytest.mark.parametrize("length", [0, 1, 3, 100, 5000, -10])
def test_a_truncated_checkpoint_is_refused(length, tmp_path):
    (tmp_path / "cut.ckpt").write_bytes((FIXTURES / "format_1.ckpt").read_bytes()[:length])
    with pytest.raises(ValueError, match="damaged or cut short"):
        cp.ConformalModel.from_checkpoint(tmp_path / "cut.ckpt", Classifier())


@pytest.mark.filterwarnings("ignore:At alpha")
def test_other_files_are_told_from_checkpoints(tmp_path):
    with pytest.raises(ValueError, match="no Lightning checkpoint"):
        cp.ConformalModel.from_checkpoint(FIXTURES / "format_1_states.pt", Classifier())
    with pytest.raises(FileNotFoundError):
        cp.ConformalModel.from_checkpoint(tmp_path / "absent.ckpt", Classifier())


def flipped(tensor, bit):
    raw = tensor.flatten().clone().view(torch.uint8)
    raw[bit // 8 % len(raw)] ^= 1 << bit % 8
    return raw.view(tensor.dtype).reshape(tensor.shape)


@pytest.mark.parametrize("name", ["raps", "head", "drift", "pixels_by_class"])
def test_one_flipped_bit_in_any_tensor_is_refused_and_the_fit_stays(name):
    wrapped, other = fitted(name, rows=120), fitted(name, rows=130)
    before, state = copy.deepcopy(wrapped.pipeline), other.pipeline.state_dict()
    holder = nn.ModuleDict({"own": wrapped.pipeline})  # its load_state_dict is not ours
    for key, bit in itertools.product(state, (3, 52, 1001)):
        broken = {**state, key: flipped(state[key], bit)}
        with pytest.raises(ValueError, match=r"damaged|Upgrade"):
            holder.load_state_dict({f"own.{k}": v for k, v in broken.items()})
    assert_same_state(wrapped.pipeline, before)


def test_no_bit_of_a_header_changes_the_fit_unseen():
    calibrator = cp.TemperatureScaling().fit(LOGITS, LABELS)
    state = calibrator.state_dict()
    for bit in range(8 * len(state["header"])):
        with suppress(ValueError):  # a float's last digit may change nothing
            calibrator.load_state_dict({**state, "header": flipped(state["header"], bit)})
        assert_same_state(calibrator, state)


def test_a_flipped_bit_in_a_file_or_a_pickle_is_refused(tmp_path):
    wrapped = fitted("lac")
    wrapped.save_calibration(path := tmp_path / "calibration.pt")
    threshold = wrapped.rule.thresholds[0].numpy().tobytes()
    other = flipped(wrapped.rule.thresholds[0], 51).numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(threshold, other))
    with pytest.raises(ValueError, match="damaged"):
        cp.ConformalModel.load_calibration(path, wrapped.model)
    with pytest.raises(ValueError, match="checksum"):
        pickle.loads(pickle.dumps(wrapped.rule).replace(threshold, other))


@weak_model_is_allowed
def test_a_flipped_bit_is_harmless_or_called_damage(tmp_path):
    logits, labels = calibrated_logits(100)
    wrapped = cp.ConformalModel(nn.Identity(), cp.SplitConformal(cp.LAC()))
    wrapped.fit([(logits, labels)]).save_calibration(path := tmp_path / "calibration.pt")
    whole, expected, messages = path.read_bytes(), wrapped(logits)["sets"], []
    for place in torch.randint(8 * len(whole), (400,)).tolist():
        flipped = bytearray(whole)
        flipped[place // 8] ^= 1 << place % 8
        path.write_bytes(flipped)
        try:
            served = cp.ConformalModel.load_calibration(path, nn.Identity())
        except ValueError as error:
            messages.append(str(error))
        else:
            assert torch.equal(served(logits)["sets"], expected)
    assert len(messages) > 100
    assert all("is damaged" in message for message in messages)
