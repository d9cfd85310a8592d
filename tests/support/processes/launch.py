"""Starting one of the scripts in this folder, which each run two gloo processes on loopback."""

import os
import subprocess
import sys

import torch

from tests.support.paths import ROOT

TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
)


def run_script(module, folder, *arguments, launcher=()):
    """Run a script that works in ``folder``, and give what each of its ranks saved there."""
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
        [sys.executable, *launcher, "-m", f"{__package__}.{module}", str(folder), *arguments],
        cwd=ROOT,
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
