"""A guard around the global random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def isolated_generators(seed: int | None = None) -> Iterator[None]:
    """Put the global generators of torch, NumPy and Python back after the block.

    With a ``seed``, they are also seeded at the start of the block. Of the GPUs' generators, only
    the current GPU's is covered, and only if CUDA is in use already.
    """
    on_gpu = torch.cuda.is_initialized()
    gpus = []
    if on_gpu:
        gpus.append(torch.cuda.current_device())
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=gpus):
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
