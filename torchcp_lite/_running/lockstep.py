"""Keeping the ranks in step while they call a model that FSDP2 has divided among them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from .._data.batches import Call
from .._data.runtime import Runtime
from .._inputs.containers import moved_to
from .._model.network import Network
from .._torch.fsdp import reshard


class Lockstep:
    """Makes every rank take part in each call of a divided model, since each holds a shard.

    A rank without a batch of its own repeats another rank's call. Without FSDP this does nothing.
    """

    def __init__(self, runtime: Runtime, network: Network) -> None:
        self._runtime = runtime
        self._network = network

    def announce(self, call: Call) -> None:
        """Tell the other ranks that this one is about to call the model."""
        if self._runtime.is_fsdp:
            self._take_part(call)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Let no rank leave the block before all have made their last call."""
        try:
            yield
        finally:
            if self._runtime.is_fsdp:
                while self._take_part(None):
                    pass
                reshard(self._network.model)

    def _take_part(self, own_call: Call | None) -> bool:
        """Agree with the other ranks on the next call, and tell whether any rank has one.

        A rank with an ``own_call`` makes that call itself afterwards. A rank without one repeats,
        here, the call of the *leader*: the first rank that has one.
        """
        runtime = self._runtime
        has_call = runtime.gather(own_call is not None)
        if all(has_call) or not any(has_call):
            return any(has_call)
        leader = has_call.index(True)
        leaders_call: Any = None
        if runtime.rank == leader:
            leaders_call = moved_to(own_call, torch.device("cpu"))
        leaders_call = runtime.broadcast(leaders_call, leader)
        if own_call is None:
            # A call that fails here fails on the leader too, which raises the error.
            with suppress(Exception), torch.no_grad(), runtime.autocast():
                self._network.call(*moved_to(leaders_call, runtime.device))
        return True
