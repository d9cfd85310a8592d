"""Two real gloo processes on loopback give what one process gives."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import strategies

import torchcp_lite as cp

from . import styles
from .data import assert_same_state, loader
from .ddp_run import (
    TESTS,
    Counting,
    Wide,
    X,
    Y,
    detection_run,
    make_callbacks,
    make_sharded,
    share_of,
    watching,
)
from .modules import OLD_LIGHTNING, quiet_trainer
from .test_callbacks import lac, reference

pytestmark = pytest.mark.filterwarnings("ignore::torchcp_lite.CalibrationWarning")


def one_process(model, folder, callbacks):
    sharded = make_sharded()
    logged = quiet_trainer(*callbacks, default_root_dir=folder).test(model, TESTS, verbose=False)
    quiet_trainer(sharded).predict(model, TESTS[1])
    return {c.name: c.wrap(model).pipeline.state_dict() for c in (*callbacks, sharded)}, logged


def run_script(module, case, folder):
    scratch = folder / "tmp"
    scratch.mkdir()
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": loopback,
        "TMPDIR": str(scratch),
    }
    done = subprocess.run(
        [sys.executable, "-m", f"tests.{module}", case, str(folder)],
        cwd=Path(__file__).parent.parent,
        env=environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    errors = [
        f"--- {log.stem}\n{log.read_text()[-3000:]}" for log in sorted(folder.glob("rank-*.log"))
    ]
    assert done.returncode == 0, "\n".join([done.stderr[-3000:], *errors])
    assert not list(scratch.glob("torchcp_lite*"))
    return [torch.load(path, weights_only=True) for path in sorted(folder.glob("results-*.pt"))]


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_two_processes_equal_one(strategy, tmp_path):
    ranks = run_script("ddp_run", strategy, tmp_path)
    assert len(ranks) == (2 if strategy == "ddp" else 1)

    model = Counting()
    model.load_state_dict(ranks[0]["weights"])
    states, logged = one_process(model, tmp_path, share_of(strategy))
    for results in ranks:
        assert_same_state(results["states"], states, rtol=1e-5, atol=1e-6)
        for found, expected in zip(results["logged"], logged, strict=True):
            # The error of the accepted rows is NaN where there are none.
            assert found == pytest.approx(expected, rel=1e-5, abs=1e-6, nan_ok=True)
    alone, *together = (torch.load(path) for path in sorted(tmp_path.glob("metrics-*.pt")))
    assert together == [alone, alone]

    first = sorted((tmp_path / "checkpoints").iterdir())[0]
    served = cp.ConformalModel.from_checkpoint(first, Counting(), name="plain")
    assert_same_state(
        served.pipeline,
        one_process(served.model, tmp_path, make_callbacks()[:1])[0]["plain"],
        rtol=1e-7,
        atol=1e-7,
    )

    if strategy != "ddp_spawn":  # a failure after training reaches the launcher, as do the weights
        assert all("unreadable file" in results["failure"] for results in ranks)
        torch.testing.assert_close(*ranks[0]["after_failure"], rtol=0, atol=0)
        assert ranks[0]["after_failure"][0]["net.1.num_batches_tracked"] > 0

    if strategy == "ddp":
        assert [results["rows_seen"] for results in ranks] == [53, 48]
        assert [len(results["warnings"]) for results in ranks] == [1, 0]
        student = styles.NoForwardWithTeacher()
        student.load_state_dict(ranks[0]["student"])
        (alone,) = quiet_trainer(watching()).validate(student, TESTS[0], verbose=False)
        for results in ranks:
            assert results["validation"] == pytest.approx({k: alone[k] for k in alone if "/" in k})
            assert results["rows_counted"] == 101
            named = [reference(model, loader(X[start:], Y[start:])) for start in (60, 0)]
            thresholds = [wrapped.rule.threshold for wrapped in named]
            torch.testing.assert_close(results["own_samplers"], thresholds, rtol=1e-4, atol=0)
            assert ["also training samples" in text for text in results["overlaps"]] == [True, True]
            if not OLD_LIGHTNING:  # it has no WeightAveraging
                assert results["averaged"][0] == pytest.approx(results["averaged"][1], rel=1e-5)
            assert results["detection"] == pytest.approx(detection_run(), rel=1e-4)
            assert "sharded=True" in results["refusal"]
            assert results["largest_gathered"] < 100_000  # the weights have 4 MB
        for path in (tmp_path / "wide").iterdir():
            served = cp.ConformalModel.from_checkpoint(path, Wide())
            assert_same_state(
                served, reference(Wide.load_from_checkpoint(path)), rtol=1e-5, atol=1e-6
            )


@pytest.mark.parametrize("name", ["FSDPStrategy", "DeepSpeedStrategy"])
def test_sharded_strategies_are_refused_at_setup(name):
    # A Trainer cannot be built with these without a GPU, so it is the strategy alone that is real.
    kind, callback = getattr(strategies, name), lac()
    trainer = SimpleNamespace(strategy=kind.__new__(kind), callbacks=[callback])
    with pytest.raises(ValueError, match=rf"(?s){name} is not supported.*load_from_checkpoint"):
        callback.setup(trainer, Counting(), "fit")
