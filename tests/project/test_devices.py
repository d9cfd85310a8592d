"""device_suite.py on each device at hand. The simulated one changes torch for a whole process."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils import backend_registration

from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

AT_HAND = {
    "simulated": hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    "cuda": torch.cuda.is_available(),
    "mps": torch.backends.mps.is_available(),
}


@pytest.mark.parametrize("device", AT_HAND)
def test_the_device_suite(device):
    if not AT_HAND[device]:
        pytest.skip(f"no {device} device here")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/device_suite.py"],
        cwd=ROOT,
        env={**os.environ, "TEST_DEVICE": device},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:]
