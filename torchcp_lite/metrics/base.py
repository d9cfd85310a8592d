"""The base class of all metrics, and helpers that build their statistics.

A metric's state is either sums of a fixed size, or a list with a few numbers for each sample.
What one batch adds to that state is called its *statistics*.
"""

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

#: The most *cells* that a metric keeps sums for. A cell is a bin, a class, a group or a target.
MOST_CELLS = 1_000_000


def _gather_float64(state: Tensor, group: Any = None) -> list[Tensor]:
    # For a process without samples, torchmetrics makes up an empty tensor in float32, which is
    # cast here to match the other processes' states.
    # Pickled metrics refer to this function by its module and name.
    return gather_all_tensors(state.double(), group)


class ExactMetric(Metric):
    """A metric that is a function of float64 statistics, which no cast of the module rounds.

    A subclass defines :meth:`statistics`, and also :meth:`value` unless the metric is a mean.

    Args:
        settings: The values of all options that change the statistics. Their checksum goes into
            the state's name. Otherwise a ``MetricCollection`` would let two metrics with different
            options share a state, if their states happened to be equal after the first batch.
        shape: The shape of the sums; ``None`` to keep the statistics of every batch instead.
    """

    is_differentiable = False
    full_state_update = False
    _needs_target = True
    #: The device that the metric was last moved to, on which :meth:`compute` gives its value. The
    #: state is there too, except on MPS, which has no float64: then the state stays on the CPU.
    _result_device: torch.device | None = None

    def __init__(self, settings: Sequence[Any], shape: Sequence[int] | None, **kwargs: Any) -> None:
        super().__init__(**{"dist_sync_fn": _gather_float64, **kwargs})
        checksum = zlib.crc32(repr(tuple(settings)).encode())
        # The name of the attribute in which torchmetrics keeps this metric's only state.
        self._name = f"{type(self).__name__}_{checksum:08x}"
        if shape is None:
            self.add_state(self._name, [], dist_reduce_fx="cat")
        else:
            zeros = torch.zeros(*shape, dtype=torch.float64)
            self.add_state(self._name, zeros, dist_reduce_fx="sum")

    @abstractmethod
    def statistics(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        """Compute what one batch adds to the state."""

    def value(self, statistics: Tensor) -> Tensor:
        """Compute the metric from its statistics, which by default are a total and a count."""
        return statistics[0] / statistics[1]

    @property
    def state(self) -> Tensor:
        """The statistics of this process's samples so far."""
        state: Tensor | list[Tensor] = getattr(self, self._name)
        if not isinstance(state, list):
            return state
        if not state:
            return torch.zeros(0, dtype=torch.float64)
        return torch.cat(state)

    def _add(self, statistics: Tensor) -> None:
        state = getattr(self, self._name)
        if isinstance(state, list):
            state.append(statistics.detach())
        else:
            setattr(self, self._name, state + statistics.to(state.device))

    def update(self, preds: ArrayLike, target: ArrayLike = None) -> None:
        """Add one batch.

        Args:
            preds: The predictions. The description at the top of the metric's page gives their
                form.
            target: The true labels or values. Only metrics of size, such as ``SetSize``, can do
                without them.
        """
        self._require_target(target)
        self._add(self.statistics(preds, target))

    def _require_target(self, target: ArrayLike) -> None:
        if target is None and self._needs_target:
            name = type(self).__name__
            raise TypeError(f"{name} got no target; call it as update(preds, target).")

    def compute(self) -> Tensor:
        """Return the metric over all the samples so far, or NaN if there were none."""
        return self.value(self.state).float().to(self._result_device)

    def _evaluate_once(self, preds: ArrayLike, target: ArrayLike, **others: Any) -> Tensor:
        """Compute the metric of these samples alone, without touching the state."""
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
        """Follow ``.to()`` and the like to another device, but never to another dtype."""
        # ``fn`` does not say where it moves tensors, so try it on an empty one.
        self._result_device = fn(torch.empty(0, device=self._result_device)).device
        return super()._apply(device_only(fn), exclude_state)


def option_settings(**options: Any) -> list[str]:
    """List the options that are set, as ``"name=value"``, for a metric's ``settings``.

    An option that is None, False or 0 is left out, so that it does not change the name of the
    state, and a state that was saved without that option still loads.
    """
    return [f"{name}={value}" for name, value in options.items() if value]


def total_and_count(values: Tensor) -> Tensor:
    """Give the float64 sum of the values and their number, which are the statistics of a mean."""
    total = values.sum(dtype=torch.float64)
    return torch.stack([total, torch.full_like(total, values.numel())])


def share_among(events: Tensor, among: Tensor) -> Tensor:
    """Give the total and the count for the share of ``among`` that is also in ``events``.

    Both are bool masks.
    """
    return torch.stack([(events & among).sum(), among.sum()]).double()


def share_by_sample(hits: Tensor, counted: Tensor) -> Tensor:
    """Give the total and the count for the mean of each sample's share of hits.

    Both masks are ``(N, M)``, and ``hits`` must be False wherever ``counted`` is. Samples in which
    nothing is counted are left out.
    """
    counts = counted.sum(dim=1)
    shares = hits.sum(dim=1).double() / counts
    return total_and_count(shares[counts > 0])


def sums_shape(num_outputs: int | None) -> tuple[int, ...]:
    """Give the shape of a total and a count: over all targets, or for each of ``num_outputs``."""
    if num_outputs is None:
        return (2,)
    return (2, check_integer(num_outputs, "num_outputs", 1, MOST_CELLS))


def target_sums(values: Tensor, counted: Tensor, num_outputs: int | None) -> Tensor:
    """Give the total and the count of the ``(N, ...)`` values where the mask ``counted`` is set.

    The result is ``(2,)``, or with ``num_outputs``, ``(2, num_outputs)``: a column for each target.
    """
    terms = torch.stack([values.double().where(counted, 0), counted.double()])
    if num_outputs is None:
        return terms.flatten(1).sum(dim=1)
    n_targets = values.shape[1:].numel()
    if n_targets != num_outputs:
        raise ValueError(
            f"Got {n_targets} targets for each sample, but num_outputs={num_outputs}. "
            "Pass their number."
        )
    return terms.sum(dim=1).reshape(2, num_outputs)


def resolve_reduction(count_targets: Callable[[], int], options: dict[str, Any]) -> dict[str, Any]:
    """Turn the options of a functional metric into those of its class.

    ``reduction="none"`` becomes ``num_outputs=count_targets()``. The targets are counted only then,
    since ``count_targets`` may raise for predictions without separate targets, such as sets.
    """
    options = dict(options)
    reduction = check_choice(options.pop("reduction", "mean"), "reduction", ("mean", "none"))
    if reduction == "none":
        options["num_outputs"] = count_targets()
    return options
