"""Samples on their way through a fit, each with its place in the whole stream."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .._errors import BadSamplesError
from .._math.arrays import CHUNK_VALUES, row_slices
from .._math.draws import labelled_uniforms, sample_uniforms
from .._torch.tensors import ArrayLike, as_tensor, sent
from .groups import as_groups
from .values import check_same_length, check_sample_axis, check_weights

_Table = TypeVar("_Table", bound="SampleTable")

_TENSORS = ("output", "target", "weights", "features", "images")
_FREE_PADDING = 1 << 14  # so few values cost less than one more table does


class SampleTable(ABC):
    """Columns of equal length. ``index`` stays on the CPU; ``layout`` holds for all the rows."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    index: Tensor
    groups: np.ndarray[Any, Any] | None
    layout: dict[str, Any]
    #: The columns whose second axis may vary between tables, each with the value that fills it up.
    ragged: Mapping[str, float]

    @abstractmethod
    def _tensors(self) -> dict[str, Tensor]:
        """Every column but ``index`` and ``groups``."""

    @abstractmethod
    def _with_tensors(self: _Table, tensors: dict[str, Any]) -> _Table:
        """With these in place of :meth:`_tensors`."""

    @property
    @abstractmethod
    def values_per_sample(self) -> int:
        """How many numbers a row holds, for limits on memory."""

    @classmethod
    def join(cls: type[_Table], parts: Sequence[_Table]) -> _Table:
        """One after the other. They must be :meth:`alike`."""
        first = parts[0]
        if len(parts) == 1:
            return first
        for part in parts:
            if not first.alike(part):
                raise ValueError(
                    f"The batches do not agree: one gave {first._outline()} and another "
                    f"{part._outline()}. Every batch must hold the same things, in the same "
                    "shapes beyond the sample axis."
                )
        tensors = [part._tensors() for part in parts]
        joined = first._with_tensors(
            {k: _cat([t[k] for t in tensors], first.ragged.get(k)) for k in tensors[0]}
        )
        if first.groups is not None:
            joined = replace(joined, groups=np.concatenate([np.asarray(p.groups) for p in parts]))
        return replace(joined, index=torch.cat([part.index for part in parts]))

    def __len__(self) -> int:
        return len(self.index)

    def _outline(self) -> dict[str, Any]:
        tensors = self._tensors().items()
        shapes = {name: tuple(v.shape[1 + (name in self.ragged) :]) for name, v in tensors}
        return {**shapes, **self.layout, **({} if self.groups is None else {"groups": ()})}

    @property
    def ragged_width(self) -> int:
        """How many numbers a sample holds in the columns that are padded to the widest."""
        tensors = self._tensors()
        return sum(tensors[name].shape[1:].numel() for name in self.ragged)

    def alike(self, other: "SampleTable") -> bool:
        """Whether the two can be joined."""
        return self._outline() == other._outline()

    def map(self: _Table, function: Callable[[Tensor], Tensor]) -> _Table:
        """With ``function`` applied to every tensor but ``index``."""
        return self._with_tensors({k: function(v) for k, v in self._tensors().items()})

    def to(self: _Table, device: torch.device | str) -> _Table:
        """On another device."""
        return self.map(lambda column: column.to(device))

    def take(self: _Table, which: Tensor | slice) -> _Table:
        """Give copies of the rows that a CPU mask or index picks, or views for a slice."""
        if isinstance(which, Tensor) and which.dtype == torch.bool:
            which = which.nonzero()[:, 0]

        def picked(column: Tensor) -> Tensor:
            return column[which if isinstance(which, slice) else sent(which, column.device)]

        places = which if isinstance(which, slice) else which.numpy()
        groups = None if self.groups is None else self.groups[places]
        return replace(self.map(picked), index=self.index[which], groups=groups)

    def where(self: _Table, mask: Tensor) -> _Table:
        """As :meth:`take`, but give this very table if the mask holds all its rows."""
        return self if mask.all() else self.take(mask)

    def chunks(self: _Table, budget: int = CHUNK_VALUES) -> Iterator[_Table]:
        """Yield views of consecutive rows, with about ``budget`` numbers in each."""
        return map(self.take, row_slices(len(self), self.values_per_sample, budget))

    def in_order(self: _Table) -> _Table:
        """As one process would have met them."""
        ordered = bool((self.index[1:] >= self.index[:-1]).all())
        return self if ordered else self.take(self.index.argsort(stable=True))


class PaddingTally:
    """Counts samples that are to be joined, and so padded to the widest of them."""

    def __init__(self) -> None:
        self._count = self._widest = self._own_values = 0

    def add(self, count: int, width: int) -> None:
        """Count so many samples of this width."""
        self._count += count
        self._widest = max(self._widest, width)
        self._own_values += count * width

    def can_add(self, count: int, width: int) -> bool:
        """Tell whether the joined samples would still be no more than about half padding."""
        padded = (self._count + count) * max(self._widest, width)
        return padded <= 2 * (self._own_values + count * width) + _FREE_PADDING


def _cat(columns: list[Tensor], fill: float | None) -> Tensor:
    if fill is not None:
        width, later_axes = max(c.shape[1] for c in columns), (0, 0) * (columns[0].ndim - 2)
        columns = [pad(c, (*later_axes, 0, width - c.shape[1]), value=fill) for c in columns]
    return torch.cat(columns)


@dataclass(frozen=True)
class SampleStatistics(SampleTable):
    """The few numbers that a rule keeps of each row in place of its output, by name."""

    index: Tensor
    columns: dict[str, Tensor]
    groups: np.ndarray[Any, Any] | None = None
    layout: dict[str, Any] = field(default_factory=dict)
    #: How many other calibration rows went to the parts that learn.
    learnt_from: int = 0
    ragged: Mapping[str, float] = field(default_factory=dict)
    #: What ``probe_precision`` gave for the first samples of the calibration set, in any order.
    probes: Tensor | None = None
    #: After :meth:`join_unpadded`, the entries of the ragged columns, each with its sample's index.
    entries: "SampleStatistics | None" = None

    @classmethod
    def join_unpadded(
        cls, parts: Sequence["SampleStatistics"], in_use: Sequence[str]
    ) -> "SampleStatistics":
        """Join tables in order, and list their ragged columns as flat ``entries``.

        So one wide sample widens no other. An entry is padding if it is 0 in all of ``in_use``.
        """
        narrow, flat = [], []
        for part in parts:
            marks = [part[name] != 0 for name in in_use if name in part.columns]
            samples, places = functools.reduce(torch.logical_or, marks).nonzero(as_tuple=True)
            ragged = {name: part[name][samples, places] for name in part.ragged}
            flat.append(cls(part.index[samples.cpu()], ragged))
            others = {name: part[name] for name in part.columns if name not in ragged}
            narrow.append(replace(part, columns=others, ragged={}))
        return replace(cls.join(narrow).in_order(), entries=cls.join(flat).in_order())

    @classmethod
    def join(cls, parts: Sequence["SampleStatistics"]) -> "SampleStatistics":
        probes = [part.probes for part in parts if part.probes is not None]
        joined = super().join(parts)
        return replace(joined, probes=torch.cat(probes)) if probes else joined

    def to(self, device: torch.device | str) -> "SampleStatistics":
        probes = None if self.probes is None else self.probes.to(device)
        return replace(super().to(device), probes=probes)

    def __getitem__(self, name: str) -> Tensor:
        return self.columns[name]

    def _tensors(self) -> dict[str, Tensor]:
        return self.columns

    def _with_tensors(self, tensors: dict[str, Any]) -> "SampleStatistics":
        return replace(self, columns=tensors)

    @property
    def values_per_sample(self) -> int:
        return sum(column.shape[1:].numel() for column in self.columns.values())


@dataclass(frozen=True)
class Samples(SampleTable):
    """A model's outputs, and what came with them."""

    index: Tensor
    output: Tensor
    target: Tensor
    groups: np.ndarray[Any, Any] | None = None
    weights: Tensor | None = None
    features: Tensor | None = None
    layout: dict[str, Any] = field(default_factory=dict)
    #: The inputs, for the few rows that a figure shows.
    images: Tensor | None = None
    ragged: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def read(
        cls,
        output: ArrayLike,
        target: ArrayLike,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> "Samples":
        """Samples numbered from 0, with their lengths and weights checked."""
        values = as_tensor(output, "output").detach()
        check_sample_axis(values, "output")
        truth = as_tensor(target, "target").detach().to(values.device)
        check_same_length(values, truth)
        return cls(
            torch.arange(len(values)),
            values,
            truth,
            None if groups is None else as_groups(groups, len(values)),
            None if weights is None else check_weights(weights, values),
        )

    def _tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in _TENSORS if getattr(self, name) is not None}

    def _with_tensors(self, tensors: dict[str, Any]) -> "Samples":
        return replace(self, **tensors)

    @property
    def values_per_sample(self) -> int:
        features = 0 if self.features is None else self.features.shape[1:].numel()
        return self.output.shape[1:].numel() + features

    def uniforms(self, seed: int, stage: str, padding: float | None = None) -> Tensor:
        """One seeded draw for each row, beside the output."""
        draws = labelled_uniforms(seed, stage, self.index, self.output, self.target, padding)
        return draws.to(self.output.device)

    def numbered(self) -> AbstractContextManager[None]:
        """Make errors about these samples give their number in the whole stream."""
        return numbered_as(self.index)


@contextmanager
def numbered_as(index: Tensor) -> Iterator[None]:
    """Make errors about the samples of a batch give the numbers in ``index``."""
    try:
        yield
    except BadSamplesError as error:
        problem, count, first, remedy = error.args
        error.args = (problem, count, int(index[first]), remedy)
        raise


def append_chunk(chunks: list[_Table], rows: _Table) -> None:
    """Append ``rows``, and merge chunks of like size, so that few allocations stay alive.

    One small survivor for each batch would keep the allocator from reusing that batch's memory.
    """
    chunks.append(rows)
    while len(chunks) > 1 and len(chunks[-2]) <= 2 * len(chunks[-1]):
        last_two = chunks[-2:]
        values = sum(len(chunk) * chunk.values_per_sample for chunk in last_two)
        if values > CHUNK_VALUES or not rows.alike(last_two[0]):
            return
        (earlier, later), padding = last_two, PaddingTally()
        padding.add(len(earlier), earlier.ragged_width)
        if not padding.can_add(len(later), later.ragged_width):
            return
        chunks[-2:] = [rows.join(last_two)]


def split_keys(seed: int, index: Tensor) -> Tensor:
    """A seeded shuffle of the stream: rows with the lowest keys go to whatever learns."""
    return sample_uniforms(seed, "split", index)


def n_learning_samples(total: int, share: float) -> int:
    """How many of ``total`` rows learn, leaving one at least on each side."""
    if total < 2:
        raise ValueError(
            f"Got {total} sample; expected at least 2, since what learns and the threshold need "
            "samples of their own. Give more calibration samples."
        )
    return min(total - 1, max(1, int(total * share)))
