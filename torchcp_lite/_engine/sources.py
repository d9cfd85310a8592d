"""Where fitting and evaluation get their outputs: memory, or a model with a loader."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TypeVar

from .._core.rows import Rows
from .pipeline import Pipeline

Result = TypeVar("Result")
Consumer = Callable[[Iterator[Rows]], Result]

LARGE_BATCH = 1 << 24  # values; such a batch is never copied whole
SHOWN_IMAGES = 4  # the first rows, which a figure of dense regression shows


class Source(ABC):
    """Numbered rows of outputs and targets, which several processes may share."""

    def all_gather(self, work: Callable[[], Result]) -> list[Result]:
        """What ``work`` gives in each process. If it fails in any, it fails in all."""
        return [work()]

    @abstractmethod
    def read(self, pipeline: Pipeline, stage: str, consume: Consumer[Result]) -> list[Result]:
        """What ``consume`` makes of each process's rows, in one pass."""


class HeldOutputs(Source):
    """Outputs that are in memory already."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def read(self, pipeline: Pipeline, stage: str, consume: Consumer[Result]) -> list[Result]:
        return [consume(self.rows.chunks())]


def is_large(rows: Rows) -> bool:
    """As a language model's batch is."""
    return rows.output.numel() > LARGE_BATCH


def in_pieces(rows: Rows) -> Iterator[Rows]:
    """``rows``, or copies of a few at a time if they are large."""
    return rows.chunks() if is_large(rows) else iter([rows])
