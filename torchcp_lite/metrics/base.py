"""The two kinds of metric state: sums of a fixed size, and one entry for each row."""

import zlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from .._inputs.arguments import check_choice, check_integer
from .._inputs.values import check_not_empty
from .._storage.fitted_module import device_only
from .._torch.tensors import ArrayLike, on_device_of

#: The most bins, classes or groups that a metric keeps sums for.
MOST_CELLS = 1_000_000


def _gather_float64(state: Tensor, group: Any = None) -> list[Tensor]:
    # For a process without rows, torchmetrics makes up an empty tensor in float32.
    return gather_all_tensors(state.double(), group)


class ExactMetric(Metric):
    """A metric that is a function of float64 statistics, which no cast of the module rounds.

    Args:
        settings: Whatever changes the statistics. They go into the state's name, because a
            ``MetricCollection`` merges metrics whose states are equal after the first batch.
        shape: The shape of the sums; ``None`` to keep the statistics of every batch instead.
    """

    is_differentiable = False
    full_state_update = False
    _needs_target = True
    _result_device: torch.device | None = None  # for MPS, the state itself stays on the CPU

    def __init__(self, settings: Sequence[Any], shape: Sequence[int] | None, **kwargs: Any) -> None:
        super().__init__(**{"dist_sync_fn": _gather_float64, **kwargs})
        self._name = f"{type(self).__name__}_{zlib.crc32(repr(tuple(settings)).encode()):08x}"
        if shape is None:
            self.add_state(self._name, [], dist_reduce_fx="cat")
        else:
            self.add_state(
                self._name, torch.zeros(*shape, dtype=torch.float64), dist_reduce_fx="sum"
            )

    @abstractmethod
    def statistics(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        """One batch's share of the state."""

    def value(self, statistics: Tensor) -> Tensor:
        """The metric, from the state. By default that is (total, count)."""
        return statistics[0] / statistics[1]

    @property
    def state(self) -> Tensor:
        """The statistics of this process's rows so far."""
        state: Tensor | list[Tensor] = getattr(self, self._name)
        if isinstance(state, list):
            return torch.cat(state) if state else torch.zeros(0, dtype=torch.float64)
        return state

    def _add(self, statistics: Tensor) -> None:
        state = getattr(self, self._name)
        if isinstance(state, list):
            state.append(statistics.detach())
        else:
            setattr(self, self._name, state + statistics.to(state.device))

    def update(self, preds: ArrayLike, target: ArrayLike = None) -> None:
        """Count one batch.

        Args:
            preds: The predictions, in the form that the class describes.
            target: The truth for each sample.
        """
        self._require(target)
        self._add(self.statistics(preds, target))

    def _require(self, target: ArrayLike) -> None:
        if target is None and self._needs_target:
            name = type(self).__name__
            raise TypeError(f"{name} got no target; call it as update(preds, target).")

    def compute(self) -> Tensor:
        """The metric over all the samples so far; NaN if none counted."""
        return self.value(self.state).float().to(self._result_device)

    def _once(self, preds: ArrayLike, target: ArrayLike, **others: Any) -> Tensor:
        """The metric of these rows alone, without touching the state."""
        statistics = self.statistics(preds, target, **others)
        check_not_empty(len(preds))
        return on_device_of(preds, self.value(statistics).float())

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot one value or a series of them, as torchmetrics does. Returns figure and axes.

        Args:
            val: The values to plot. By default the current one.
            ax: The matplotlib axes to draw on. By default it makes a new figure.
        """
        return self._plot(val, ax)

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> Any:
        self._result_device = fn(torch.empty(0, device=self._result_device)).device
        return super()._apply(device_only(fn), exclude_state)


def named(**options: Any) -> list[str]:
    """Those that are set, as settings. The others leave a state's name, and so its saves, alone."""
    return [f"{name}={value}" for name, value in options.items() if value]


def total_and_count(values: Tensor) -> Tensor:
    """The statistics of a mean."""
    total = values.sum(dtype=torch.float64)
    return torch.stack([total, torch.full_like(total, values.numel())])


def share_by_sample(hits: Tensor, counted: Tensor) -> Tensor:
    """The statistics of the mean share of hits, over the samples in which anything is counted."""
    counts = counted.sum(dim=1)
    return total_and_count((hits.sum(dim=1).double() / counts)[counts > 0])


def sums_shape(num_outputs: int | None) -> tuple[int, ...]:
    """That of a total and a count, over all targets or for each."""
    return (
        (2,)
        if num_outputs is None
        else (2, check_integer(num_outputs, "num_outputs", 1, MOST_CELLS))
    )


def target_sums(values: Tensor, counted: Tensor, num_outputs: int | None) -> Tensor:
    """The statistics of a mean of the counted ``(N, ...)`` values, in that shape."""
    both = torch.stack([values.double().where(counted, 0), counted.double()])
    if num_outputs is None:
        return both.flatten(1).sum(dim=1)
    if values.shape[1:].numel() != num_outputs:
        raise ValueError(
            f"Got {values.shape[1:].numel()} targets for each sample, but "
            f"num_outputs={num_outputs}. Pass their number."
        )
    return both.sum(dim=1).reshape(2, num_outputs)


def for_each_target(count: Callable[[], int], options: dict[str, Any]) -> dict[str, Any]:
    """A function's options, where ``reduction="none"`` stands for ``num_outputs=count()``."""
    options = dict(options)
    if check_choice(options.pop("reduction", "mean"), "reduction", ("mean", "none")) == "none":
        options["num_outputs"] = count()
    return options


def share_among(events: Tensor, among: Tensor) -> Tensor:
    return torch.stack([(events & among).sum(), among.sum()]).double()
