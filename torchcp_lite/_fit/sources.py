"""Where a fit or an evaluation gets its outputs: from memory, or from a model with a loader."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch

from .._data.runtime import Result, Runtime
from .._inputs.samples import Samples
from .._inputs.values import check_not_empty

Consumer = Callable[[Iterator[Samples]], Result]


class Source(ABC):
    """Numbered samples with their outputs and targets, which several processes may share."""

    runtime: Runtime

    @abstractmethod
    def read(self, stage: str, consume: Consumer[Result]) -> list[Result]:
        """Go through the samples once, and give what ``consume`` makes of each process's share.

        ``stage`` names the pass, for the progress bar and for its seed.
        """

    def collected(self, stage: str) -> list[Samples]:
        """Read all the samples into memory, on the CPU. The chunks may differ in shape."""
        shares = self.read(stage, lambda stream: [rows.map(_copy_on_cpu) for rows in stream])
        check_not_empty(len(chunks := [chunk for share in shares for chunk in share]))
        return chunks


class HeldOutputs(Source):
    """Outputs that are in memory already, in one table for each size of image."""

    def __init__(self, *tables: Samples) -> None:
        self.tables, self.runtime = tables, Runtime()

    def read(self, stage: str, consume: Consumer[Result]) -> list[Result]:
        return [consume(chunk for rows in self.tables for chunk in rows.chunks())]


def _copy_on_cpu(column: torch.Tensor) -> torch.Tensor:
    return column.to("cpu", copy=True)
