"""Programs written against the release keep working, and what it pickled still answers."""

import copy
import functools
import importlib
import json
import pickle

import pytest
import torch

import torchcp_lite as cp

from . import stored_more
from .modules import Classifier
from .release import FIXTURES, PICKLES, SIGNATURES, ask, parameters

RELEASED = json.loads(SIGNATURES.read_text(encoding="utf-8"))
STORED = torch.load(PICKLES, weights_only=True)
# Callbacks and LastLayerModel were pickled with other attributes later within the same format.
LATER = torch.load(FIXTURES / "format_1_later_pickles.pt", weights_only=True)
STORED |= {f"later {name}": case for name, case in LATER.items()}
FORMAT_2 = torch.load(FIXTURES / stored_more.PICKLES, weights_only=True)
STORED |= {f"format 2 {name}": case for name, case in FORMAT_2.items()}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")
#: Each has its upgrade step in CHANGELOG.md.
NEW_DEFAULTS, RENAMED = ("skip_empty", "quantiles"), {"prediction": "preds"}
REWORDED = {
    "rows   ": "samples",
    "A calibrated model is called miscalibrated": "By chance, this test flags a calibrated model",
}


def breaks(old, new):
    """How a call that fitted the old parameters can fail, or change, with the new ones."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
        elif kind in POSITIONAL and now[name][:2] != (place, kind):
            yield f"{name} moved"
        elif default not in (None, now[name][2]) and name not in NEW_DEFAULTS:
            yield f"{name} has another default"
    for name, kind, default in new:
        if default is None and "VAR" not in kind and name not in [row[0] for row in old]:
            yield f"{name} is new and required"


def test_every_released_name_takes_the_calls_that_it_took():
    problems = []
    for key, old in RELEASED.items():
        module, path = key.split(":")
        item = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        if old is not None and module.endswith(".metrics"):
            old = [[RENAMED.get(name, name), *rest] for name, *rest in old]
        if old is not None:
            problems += [f"{key}: {problem}" for problem in breaks(old, parameters(item))]
    assert problems == []


def test_breaks_are_told_from_additions():
    old = parameters(lambda a, b=1, *, c=2: None)
    assert not list(breaks(old, parameters(lambda a, b=1, d=0, *, e=3, c=2: None)))
    for changed in (
        lambda a, b=1: None,
        lambda a, d=0, b=1, *, c=2: None,
        lambda a, *, b=1, c=2: None,
        lambda a, b=1, *, c=3: None,
        lambda a, b=1, *, c=2, d: None,
    ):
        assert list(breaks(old, parameters(changed)))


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
