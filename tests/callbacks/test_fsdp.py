"""A model that FSDP2 has divided between two gloo processes gives what one process gives."""

import os
import pickle

import pytest
import torch

import torchcp_lite as cp
from tests.support.assertions import assert_same_state
from tests.support.data import loader
from tests.support.modules import quiet_trainer
from tests.support.processes.ddp_run import TESTS, X, make_callbacks, one_process, share_of
from tests.support.processes.fsdp_run import CASES, Sharded
from tests.support.processes.launch import run_script

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::torchcp_lite.CalibrationWarning"),
]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """The folder of one launch that runs every case, and each rank's results by case."""
    folder = tmp_path_factory.mktemp("fsdp")
    return folder, run_script("fsdp_run", folder)


@pytest.mark.parametrize("case", CASES)
def test_two_shards_equal_one_process(case, launch, tmp_path):
    folder, results_by_rank = launch
    ranks = [results[case] for results in results_by_rank]
    model = Sharded()
    model.load_state_dict(ranks[0]["weights"], strict=False)
    torch.testing.assert_close(ranks[0]["weights"], ranks[0]["plain_weights"], rtol=0, atol=0)
    states, logged = one_process(model, tmp_path, share_of(case))
    sets = quiet_trainer(make_callbacks()[8]).predict(model, loader(X[:8]))[0]["sets"]
    for rank, results in enumerate(ranks):
        assert_same_state(results["states"], states, rtol=1e-5, atol=1e-6)
        for found, expected in zip(results["logged"], logged, strict=True):
            # The error of the accepted rows is NaN where there are none.
            assert found == pytest.approx(expected, rel=1e-5, abs=1e-6, nan_ok=True)
        assert torch.equal(results["sets"], sets[rank::2])
        assert "tensor_parallel_size=2 is not supported" in results["refusal"]
    failure, step = ranks[0]["warnings"]
    assert "unreadable file" in failure
    assert "def output_fn" in step

    paths = sorted((folder / case / "checkpoints").iterdir())
    assert [path.is_dir() for path in paths] == [case == "folder"] * 3
    for path in reversed(paths):
        served = cp.ConformalModel.from_checkpoint(path, Sharded(), name="plain")
        alone = make_callbacks()[0]
        (tested,) = quiet_trainer(alone).test(served.model, TESTS[0], verbose=False)
        expected = alone.wrap(served.model).pipeline.state_dict()
        assert_same_state(served.pipeline, expected, rtol=1e-5, atol=1e-6)
    assert ranks[0]["restored"][0] == pytest.approx(tested, rel=1e-5, abs=1e-6)

    if case == "folder":
        (paths[0] / ".metadata").write_bytes(pickle.dumps(os.getcwd))
        with pytest.raises(ValueError, match=r"getcwd.*weights_only=False"):
            cp.ConformalModel.from_checkpoint(paths[0], Sharded(), name="plain")
        for shard in paths[1].glob("*.distcp"):
            os.truncate(shard, 100)
        with pytest.raises(ValueError, match="damaged or cut short"):
            cp.ConformalModel.from_checkpoint(paths[1], Sharded(), name="plain")
