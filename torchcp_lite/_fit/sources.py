"""Where a fit or an evaluation gets its outputs from."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from .._inputs.samples import Samples
from .._inputs.values import check_not_empty
from .._torch.processes import Processes

#: A source may keep the inputs of the first so many images, for a figure.
SHOWN_IMAGES = 4


class Source(ABC):
    """Numbered samples with their outputs and targets, which several processes may share."""

    processes: Processes

    @abstractmethod
    def open(self, stage: str) -> AbstractContextManager[Iterator[Samples]]:
        """Begin a pass over this process's share of the samples, which come in batches.

        If the block raises in one process, it raises in all. ``stage`` names the pass, for the
        progress bar and for its seed.
        """

    def read_all(self, stage: str) -> list[Samples]:
        """Read the samples of all processes into memory, on the CPU, in batches of any shapes."""
        with self.open(stage) as stream:
            share = [samples.map(_copy_to_cpu) for samples in stream]
        batches = list(itertools.chain.from_iterable(self.processes.gather(share)))
        check_not_empty(len(batches))
        return batches


class HeldOutputs(Source):
    """Outputs that are in memory already: one ``Samples``, or several if images differ in size."""

    def __init__(self, *tables: Samples) -> None:
        self.processes = Processes()
        self._tables = tables

    def open(self, stage: str) -> AbstractContextManager[Iterator[Samples]]:
        return nullcontext(chunk for table in self._tables for chunk in table.chunks())


def _copy_to_cpu(column: Tensor) -> Tensor:
    return column.to("cpu", copy=True)
