"""A guard around the global random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def isolated_generators(seed: int | None = None) -> Iterator[None]:
    """Leave the global generators of torch, NumPy and Python as they were; seed them inside."""
    on_gpu = torch.cuda.is_initialized()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if on_gpu else []):
        try:
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed % 2**32)
                torch.default_generator.manual_seed(seed % 2**63)
                if on_gpu:
                    torch.cuda.manual_seed(seed % 2**63)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
