"""Going through a user's loader without leaving a trace."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
)

from .._core.randomness import isolated_generators
from .._core.torch_private import drop_workers

Loader = Iterable[Any]


def detached(loader: Loader) -> Loader:
    """A DataLoader with workers of its own: starting persistent ones changes its later draws."""
    if isinstance(loader, DataLoader):
        loader = copy.copy(loader)
        drop_workers(loader)
    return loader


@contextmanager
def replayed(loader: Loader, seed: int) -> Iterator[Loader]:
    """``loader`` in the same order every time, with every generator left as it was."""
    loader = detached(loader)
    batch_sampler = getattr(loader, "batch_sampler", None)
    holders = (
        loader,
        batch_sampler,
        *(getattr(h, "sampler", None) for h in (loader, batch_sampler)),
    )
    generators = [getattr(holder, "generator", None) for holder in holders]
    states = [(g, g.get_state()) for g in generators if isinstance(g, torch.Generator)]
    try:
        with isolated_generators(seed):
            yield loader
    finally:
        for generator, state in states:
            generator.set_state(state)
