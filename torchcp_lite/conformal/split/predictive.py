"""The distribution of new targets that a fitted ``ConformalDistribution`` gives."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..._inputs.values import refuse_samples
from ..._math.arrays import CHUNK_VALUES, middle_levels, row_slices
from ..._math.ties import finite_size, rounded_outwards
from ..._torch.tensors import ArrayLike, as_tensor, is_readable, on_device_of
from ..quantiles import ScoreCells

Map = Callable[[Tensor], Tensor]

_MOST_LEVELS = 4096
_HALVINGS = 64


class PredictiveDistribution(Distribution):
    """For each row and target, location + scale · (one of the n held-out residuals).

    The n + 1 gaps between the residuals are equally likely to hold the truth. ``cdf`` and ``icdf``
    allow for the two outer ones; ``sample``, ``mean`` and ``variance`` use the residuals alone.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real

    def __init__(
        self,
        cells: ScoreCells,
        cell: Tensor,
        band: tuple[Tensor, Tensor],
        rounding: tuple[float, Tensor],
        weights: Tensor | None,
        u: Tensor | None,
        like: Tensor,
    ) -> None:
        """A last axis of ``cell`` holds the cells of −residuals and of residuals.

        ``rounding`` is the relative error of the outputs, and their typical size.
        """
        self._error, self._size = rounding
        self._cells, self._cell, self._like = cells, cell, like
        self._location, self._scale = band
        shape = (-1, *[1] * (self._location.ndim - 1))
        self._weights, self._u = (
            v if v is None else v.double().reshape(shape) for v in (weights, u)
        )
        self._map: Map | None = None
        self._clip: Map = lambda values: values
        super().__init__(self._location.shape, validate_args=False)

    def in_units(
        self, clip: Map, function: Map | None = None, sign: int = 1
    ) -> "PredictiveDistribution":
        """Let the targets be ``clip(function(y))``, for a function that rises if ``sign`` is 1."""
        self._clip, self._map = clip, function
        if function is not None and sign < 0:
            self._location, self._cell = -self._location, self._cell.flip(-1)
            self._map = lambda values: function(-values)
        return self

    def _read(self, value: ArrayLike, name: str) -> Tensor:
        values = as_tensor(value, name).detach().to(self._location.device)
        try:
            return values.expand(torch.broadcast_shapes(values.shape, self.batch_shape))
        except RuntimeError:
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}; expected a number, or a shape that ends "
                f"in {tuple(self.batch_shape)} or broadcasts to it."
            ) from None

    def _result(self, values: Tensor) -> Tensor:
        undefined = ~((self._location + self._scale).isfinite() & (self._scale > 0))
        return on_device_of(
            self._like, values.masked_fill(undefined, math.nan).to(self._like.dtype)
        )

    def _mapped(self, values: Tensor) -> Tensor:
        assert self._map is not None
        return self._map(values.reshape(-1, *self.batch_shape[1:])).reshape(values.shape)

    def _targets(self, residuals: Tensor) -> Tensor:
        values = self._location + self._scale * residuals
        if self._map is not None:
            # Past the range that was checked it may have no value, or turn back.
            values, centre = self._mapped(values), self._mapped(self._location)
            wrong = values.isnan() | ((values - centre) * residuals < 0)
            values = values.where(~wrong, torch.full_like(values, math.inf).copysign(residuals))
        return values

    def _room(self, residuals: Tensor) -> Tensor:
        """How far rounding may have moved a residual from one that it ties with."""
        size = self._location.abs().maximum(self._size.to(residuals.device)) / self._scale
        return self._error * (size + finite_size(residuals))

    def _residuals(self, targets: Tensor) -> Tensor:
        """The largest whose target is at most this one."""
        if self._map is None:
            return (targets - self._location) / self._scale
        scores = self._cells.scores.to(targets.device)
        largest = finite_size(scores).amax()
        high = (2 * (largest + self._room(largest)) + 1e-30).expand_as(targets)
        low = -high
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            within = self._targets(middle) <= targets
            low, high = middle.where(within, low), high.where(within, middle)
        return low

    def cdf(self, value: ArrayLike) -> Tensor:
        """P(y ≤ value) = (residuals at or below it + ½) / (n + 1). A column is one for each row.

        With draws ``u`` it is (those below + u · (those equal + 1)) / (n + 1), which for the true
        targets is exactly uniform.
        """
        values = as_tensor(value, "value")
        column = len(self.batch_shape) == 1 and values.shape == (*self.batch_shape, 1)
        targets = self._read(values[:, 0] if column else values, "value").double()
        residuals, cells, weights = self._residuals(targets), self._cells, self._weights
        of_negatives, of_residuals = self._cell.unbind(dim=-1)
        room = self._room(residuals)
        at_most = cells.p_values(
            -residuals - room, of_negatives, weights
        )  # and the new row's share
        ends = self._clip(targets.new_tensor([-math.inf, math.inf]))
        if self._u is None:
            own = cells.p_values(torch.full_like(self._location, math.inf), of_residuals, weights)
            shares = (at_most - own / 2).masked_fill(targets >= ends[1], 1)
        else:
            shares = torch.lerp(
                1 - cells.p_values(residuals - room, of_residuals, weights), at_most, self._u
            )
            shares = shares.masked_fill(targets > ends[1], 1)
        shares = shares.masked_fill((targets < ends[0]) | targets.isneginf(), 0)
        shares = self._result(shares.masked_fill(targets.isnan(), math.nan))
        return shares[:, None] if column else shares

    def icdf(self, value: ArrayLike) -> Tensor:
        """Quantiles that keep their promise: from ½ up y ≤ icdf(q) with probability at least q.

        Below ½, y < icdf(q) with probability at most q. Within 1 / (n + 1) of 0 and 1 they are
        infinite, unless there are bounds.
        """
        levels = self._read(value, "value")
        if is_readable(levels):
            refuse_samples(
                ~((levels >= 0) & (levels <= 1)), "The level is outside [0, 1]", "Pass 0.9 for 90%."
            )
        # As typed: float32's 0.8 is a little more, and would take the next rank.
        levels = levels.double().round(decimals=15 if levels.dtype == torch.float64 else 7)
        upper = levels >= 0.5
        cell = self._cell[..., 1].where(upper, self._cell[..., 0])
        own = torch.ones_like(levels) if self._weights is None else self._weights
        found = self._cells.at_share(cell, levels.where(upper, 1 - levels), own)
        outwards = 2 * upper.double() - 1
        ends = self._targets(outwards * (found + self._room(found)))
        return self._clip(self._result(rounded_outwards(ends, outwards, self._like.dtype)))

    def _empirical(self, levels: Tensor) -> Tensor:
        cell = self._cell[..., 1].expand(torch.broadcast_shapes(levels.shape, self.batch_shape))
        found = self._cells.at_share(cell, levels, torch.zeros_like(levels))
        return self._clip(self._targets(found)).masked_fill(found.isinf(), math.nan)  # no rows

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws from torch's global generator."""
        shape, device = (*sample_shape, *self.batch_shape), self._location.device
        return self._clip(
            self._result(self._empirical(torch.rand(shape, dtype=torch.float64, device=device)))
        )

    def even_quantiles(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Levels in the middle of m equal parts of [0, 1] with their quantiles, a few at a time.

        Where all thresholds have the same n ≤ 4096 rows and no weights, these are the n residuals.
        """
        counts = set(self._cells.counts) - {0}
        exact = len(counts) == 1 and self._weights is None and max(counts) <= _MOST_LEVELS
        count = max(counts) if exact else _MOST_LEVELS
        levels = middle_levels(count, len(self.batch_shape), self._location.device)
        for part in row_slices(count, self._location.numel(), CHUNK_VALUES):
            yield levels[part], self._empirical(levels[part])

    def _moments(self) -> tuple[Tensor, Tensor]:
        """The mean and the variance, over all the residuals."""
        cell, device = self._cell[..., 1].expand(self.batch_shape), self._location.device
        owner, residuals, shares = (t.to(device) for t in self._cells.shares())
        ends = torch.tensor([-math.inf, math.inf], device="cpu")
        if self._map is None and self._clip(ends).isinf().all():  # then the targets are a line
            zeros = shares.new_zeros(len(self._cells.counts))
            mean = zeros.index_add(0, owner, shares * residuals)
            variance = zeros.index_add(0, owner, shares * (residuals - mean[owner]).square())
            total = zeros.index_add(0, owner, shares)[cell]  # 0 for a group without rows
            return self._targets(mean[cell] / total), self._scale.square() * variance[cell] / total
        start, size = self._cells.starts.to(device)[cell], self._cells.sizes.to(device)[cell]
        steps = torch.arange(max(self._cells.counts), device=device).reshape(-1, *[1] * cell.ndim)
        centre = self._clip(self._targets(residuals[start + size // 2]))
        sums = centre.new_zeros(3, *centre.shape)
        for part in row_slices(len(steps), centre.numel(), CHUNK_VALUES):
            slot = start + steps[part].minimum(size)
            share = shares[slot]
            offset = (self._clip(self._targets(residuals[slot])) - centre).where(share > 0, 0)
            sums += torch.stack([(share * offset**power).sum(dim=0) for power in range(3)])
        shift = sums[1] / sums[0]
        return centre + shift, (sums[2] / sums[0] - shift.square()).clamp(min=0)

    @property
    def mean(self) -> Tensor:
        return self._result(self._moments()[0])

    @property
    def variance(self) -> Tensor:
        return self._result(self._moments()[1])

    def __repr__(self) -> str:
        return f"PredictiveDistribution(batch_shape={tuple(self.batch_shape)})"
