import gc
import logging
import os

import pytest
import torch
from hypothesis import settings

from tests.support.data import SEED
from tests.support.old_module_names import register_old_module_names

# The device suite changes torch, so project/test_devices.py runs it in a process of its own.
collect_ignore = ["support", "device_suite.py"]
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false"
)
torch.set_num_threads(1)
pytest.register_assert_rewrite("tests.support.assertions", "tests.support.processes.launch")
register_old_module_names()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Start the longest test first, so that the other worker is not left waiting for it."""
    items.sort(key=lambda item: item.path.name != "test_devices.py")


def pytest_collection_finish():
    gc.freeze()  # what is imported by now lives to the end, so no collection need visit it


@pytest.fixture(autouse=True)
def _seeded_and_quiet():
    torch.manual_seed(SEED)
    for name in ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
