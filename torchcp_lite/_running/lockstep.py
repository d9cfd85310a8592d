"""Keeping the ranks in step while they call a model that FSDP2 has divided among them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from .._data.batches import Call
from .._data.runtime import Runtime
from .._inputs.containers import moved
from .._model.network import Network
from .._torch.fsdp import reshard


class Lockstep:
    """Keeps the ranks calling a divided model together: one without work repeats another's call."""

    def __init__(self, runtime: Runtime, network: Network) -> None:
        self._runtime, self._network = runtime, network

    def announce(self, call: Call | None) -> bool:
        """Announce a call, or with None join in another rank's. Tell whether any rank had one."""
        runtime = self._runtime
        if not runtime.is_fsdp:
            return False
        busy = runtime.all_gather(lambda: call is not None)
        if any(busy) and not all(busy):
            leader = busy.index(True)
            own = moved(call, torch.device("cpu")) if runtime.rank == leader else None
            shared = runtime.broadcast(own, leader)
            if call is None:
                # If it fails, it does so on the leader too, which reports it.
                with suppress(Exception), torch.no_grad(), runtime.autocast():
                    self._network.call(*moved(shared, runtime.device))
        return any(busy)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Let no rank leave the block before all have made their last call."""
        try:
            yield
        finally:
            while self.announce(None):
                pass
            if self._runtime.is_fsdp:
                reshard(self._network.model)
