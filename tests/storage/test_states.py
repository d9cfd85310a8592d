"""What a state or a pickle may hold, and which ones are refused."""

import json
import pickle
import pickletools

import pytest
import torch

import torchcp_lite as cp
from tests.support.builders import lac_rule
from tests.support.data import calibrated_logits
from tests.support.served import WRAPPERS, fitted, request

LOGITS, LABELS = calibrated_logits(40, 3)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lac_rule(alpha=0.05), "alpha was 0.1 and is 0.05"),
        (cp.SplitConformal(cp.APS()), "LAC and is APS"),
    ],
)
def test_state_with_other_settings_is_refused(other, message):
    with pytest.raises(ValueError, match=message):
        other.load_state_dict(lac_rule().fit(LOGITS, LABELS).state_dict())
    assert not other.fitted


def test_newer_or_rounded_state_is_refused():
    state = lac_rule().fit(LOGITS, LABELS).state_dict()
    header = {**json.loads(bytes(state["header"].tolist())), "format": 3}
    newer = {**state, "header": torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8)}
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        lac_rule().load_state_dict(newer)
    with pytest.raises(ValueError, match="without casting"):
        lac_rule().load_state_dict({**state, "thresholds": state["thresholds"].half()})


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_pickle_names_neither_a_device_nor_a_module_that_may_move(name):
    wrapped, (x, extras) = fitted(name, rows=160), request(name, 10, 1)
    answer = wrapped(x, **extras)
    for part in wrapped.modules():
        if hasattr(part, "_device"):
            part._device = torch.device("cuda:7")  # as after .to(), with the tensors mapped back
    stored = pickle.dumps(wrapped, protocol=2)
    named = {a.split()[0] for op, a, _ in pickletools.genops(stored) if op.name == "GLOBAL"}
    ours = {module for module in named if module.startswith("torchcp_lite")}
    assert ours <= {"torchcp_lite._storage.settings", "torchcp_lite.conformal.risk.losses"}
    torch.testing.assert_close(pickle.loads(stored).to("cpu")(x, **extras), answer)
