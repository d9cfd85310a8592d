"""What each format version stored loads into the same constructor call, and answers as it did."""

import io
import pickle

import pytest
import torch

from .release import FIXTURES
from .stored import BUILDERS, answer

STORED = {
    version: torch.load(FIXTURES / f"format_{version}_parts.pt", weights_only=True)
    for version in (1, 2)
}


def loaded(name, state):
    item = BUILDERS[name]()
    item.load_state_dict(state)
    return item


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


@pytest.mark.parametrize(("version", "name"), [(v, name) for v in STORED for name in STORED[v]])
def test_it_answers_as_it_did(version, name, tmp_path):
    case = STORED[version][name]
    for item in opened(name, case, tmp_path):
        found = answer(item, case["x"], case["extras"])
        torch.testing.assert_close(found, case["answer"], rtol=1e-4, atol=1e-4)
