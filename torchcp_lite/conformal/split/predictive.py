"""The distribution of new targets that a fitted ``ConformalDistribution`` gives."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..._inputs.values import refuse_samples
from ..._math.arrays import CHUNK_VALUES, chunk_slices, midpoint_levels
from ..._math.ties import finite_size, rounded_outwards
from ..._torch.tensors import ArrayLike, as_tensor, is_readable, on_device_of
from ..quantiles import ScoreCells

Map = Callable[[Tensor], Tensor]

#: ``even_quantiles`` gives at most so many.
_MOST_LEVELS = 4096
#: So many steps of a bisection exhaust the digits of float64.
_BISECTION_STEPS = 64


class PredictiveDistribution(Distribution):
    """The predicted distribution of each target, which ``ConformalDistribution`` makes.

    You get one from the ``distribution`` method of that rule or of its wrapper. It is a
    ``torch.distributions`` object without ``log_prob``.

    It consists of n values: the prediction plus each rescaled calibration error. The truth is
    equally likely to fall into any of the n + 1 gaps that these values leave. ``cdf`` and ``icdf``
    allow for the truth being below or above all of them. ``sample``, ``mean`` and ``variance`` use
    just the n values.

    Args:
        cells: The residuals of the calibration samples, in sorted lists called cells.
        cell_pairs: For each target, the indices of two cells on a last axis: the one that holds its
            residuals negated, and the one that holds them as they are.
        band: The location and the scale of each target.
        rounding: The relative error of the outputs, and their typical size.
        weights: ``(N,)`` weights of the new samples, if the fit had weights.
        u: ``(N,)`` uniform draws, with which ``cdf`` breaks ties.
        like: A tensor with the dtype and the device that results are to have.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real

    def __init__(
        self,
        cells: ScoreCells,
        cell_pairs: Tensor,
        band: tuple[Tensor, Tensor],
        rounding: tuple[float, Tensor],
        weights: Tensor | None,
        u: Tensor | None,
        like: Tensor,
    ) -> None:
        self._cells = cells
        self._cell = cell_pairs  # pickles hold these attributes under their short names
        self._location, self._scale = band
        self._error, self._size = rounding
        self._weights = _with_target_axes(weights, self._location)
        self._u = _with_target_axes(u, self._location)
        self._like = like
        #: Turns the model's units into those of the targets, where they differ.
        self._map: Map | None = None
        #: Brings targets within their bounds.
        self._clip: Map = lambda values: values
        super().__init__(self._location.shape, validate_args=False)

    def in_units(
        self, clip: Map, function: Map | None = None, sign: int = 1
    ) -> "PredictiveDistribution":
        """Change this distribution of y, in place, into that of ``clip(function(y))``.

        ``sign`` is 1 for a function that rises, and -1 for one that falls.
        """
        self._clip = clip
        self._map = function
        if function is not None and sign < 0:
            # A function that falls with y rises with −y, whose two tails are swapped.
            self._location = -self._location
            self._cell = self._cell.flip(-1)
            self._map = lambda values: function(-values)
        return self

    def cdf(self, value: ArrayLike) -> Tensor:
        """Return the probability that the target is at most ``value``.

        Suppose that b of the distribution's n values are below ``value``, and e are equal to it.
        The result is (b + e + ½) / (n + 1).

        If you passed random numbers ``u`` to ``distribution``, it is (b + u · (e + 1)) / (n + 1)
        instead. Then ``cdf(targets)`` is uniformly distributed even if errors tie, which a test of
        calibration may need.

        Args:
            value: A number, or one for each sample and target. With a single target, ``(N, 1)`` is
                read as one value per sample.
        """
        values = as_tensor(value, "value")
        is_column = len(self.batch_shape) == 1 and values.shape == (*self.batch_shape, 1)
        if is_column:
            values = values[:, 0]
        targets = self._read(values, "value").double()
        residuals = self._residuals(targets)
        tolerance = self._tie_tolerance(residuals)
        negated_cell, residual_cell = self._cell.unbind(dim=-1)
        least, greatest = self._clip(targets.new_tensor([-math.inf, math.inf]))

        # A p-value is the share of a cell at or above a value, so among the negated residuals it is
        # the share at or below. It always includes the new sample's own share, so the p-value of
        # +inf is exactly that share.
        share_at_most = self._cells.p_values(-residuals - tolerance, negated_cell, self._weights)
        if self._u is None:
            infinity = torch.full_like(self._location, math.inf)
            share_of_new_sample = self._cells.p_values(infinity, residual_cell, self._weights)
            shares = share_at_most - share_of_new_sample / 2
            shares = shares.masked_fill(targets >= greatest, 1)
        else:
            share_below = 1 - self._cells.p_values(
                residuals - tolerance, residual_cell, self._weights
            )
            shares = torch.lerp(share_below, share_at_most, self._u)
            shares = shares.masked_fill(targets > greatest, 1)
        shares = shares.masked_fill((targets < least) | targets.isneginf(), 0)
        shares = self._result(shares.masked_fill(targets.isnan(), math.nan))
        if is_column:
            return shares[:, None]
        return shares

    def icdf(self, value: ArrayLike) -> Tensor:
        """Return the q-quantile, for q = ``value``, rounded away from the median to be safe.

        For q ≥ ½, P(target ≤ quantile) ≥ q. For smaller q, P(target < quantile) ≤ q. Quantiles
        within 1 / (n + 1) of 0 or 1 are infinite, unless the score has ``bounds``.

        Args:
            value: The level q between 0 and 1: a number, or one for each sample and target.
        """
        levels = self._read(value, "value")
        if is_readable(levels):
            is_valid = (levels >= 0) & (levels <= 1)
            refuse_samples(~is_valid, "The level is outside [0, 1]", "Pass 0.9 for 90%.")
        # Take the levels as typed: float32's 0.8 is a little more, and would take the next rank.
        decimals = 15 if levels.dtype == torch.float64 else 7
        levels = levels.double().round(decimals=decimals)

        # A lower quantile is the upper quantile of the negated residuals, so both err outwards.
        is_upper = levels >= 0.5
        negated_cell, residual_cell = self._cell.unbind(dim=-1)
        cell = residual_cell.where(is_upper, negated_cell)
        new_weight = self._weights
        if new_weight is None:
            new_weight = torch.ones_like(levels)
        distances = self._cells.at_share(cell, levels.where(is_upper, 1 - levels), new_weight)
        direction = 2 * is_upper.double() - 1
        quantiles = self._targets(direction * (distances + self._tie_tolerance(distances)))
        return self._clip(self._result(rounded_outwards(quantiles, direction, self._like.dtype)))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw targets, with torch's global generator.

        Args:
            sample_shape: How many to draw for each sample and target, as leading axes.
        """
        shape = (*sample_shape, *self.batch_shape)
        levels = torch.rand(shape, dtype=torch.float64, device=self._location.device)
        # Rounding to the result's dtype may cross a bound, so it is clipped once more.
        return self._clip(self._result(self._empirical_quantiles(levels)))

    def even_quantiles(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the middles of m equal parts of [0, 1] with their quantiles, a few at a time.

        Where all cells have the same n ≤ 4096 samples and no weights, these are the n residuals.
        """
        cell_sizes = set(self._cells.counts) - {0}
        n_levels = _MOST_LEVELS
        if len(cell_sizes) == 1 and self._weights is None:
            n_levels = min(max(cell_sizes), _MOST_LEVELS)
        levels = midpoint_levels(n_levels, len(self.batch_shape), self._location.device)
        for chunk in chunk_slices(n_levels, self._location.numel(), CHUNK_VALUES):
            yield levels[chunk], self._empirical_quantiles(levels[chunk])

    @property
    def mean(self) -> Tensor:
        """The mean for each sample and target."""
        mean, _ = self._moments()
        return self._result(mean)

    @property
    def variance(self) -> Tensor:
        """The variance for each sample and target."""
        _, variance = self._moments()
        return self._result(variance)

    def __repr__(self) -> str:
        return f"PredictiveDistribution(batch_shape={tuple(self.batch_shape)})"

    def _read(self, value: ArrayLike, name: str) -> Tensor:
        """Broadcast an argument against the batch shape."""
        values = as_tensor(value, name).detach().to(self._location.device)
        try:
            return values.expand(torch.broadcast_shapes(values.shape, self.batch_shape))
        except RuntimeError:
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}; expected a number, or a shape that ends "
                f"in {tuple(self.batch_shape)} or broadcasts to it."
            ) from None

    def _result(self, values: Tensor) -> Tensor:
        """Give values the result's dtype and device, with NaN where the output was unusable."""
        is_defined = (self._location + self._scale).isfinite() & (self._scale > 0)
        values = values.masked_fill(~is_defined, math.nan).to(self._like.dtype)
        return on_device_of(self._like, values)

    def _targets(self, residuals: Tensor) -> Tensor:
        """Give the targets that have these residuals, before they are clipped."""
        values = self._location + self._scale * residuals
        if self._map is None:
            return values
        values = self._mapped(values)
        centre = self._mapped(self._location)
        # Past the range that the fit has checked, the function may have no value, or turn back.
        # The target is then taken to be infinite, on the side of its residual.
        is_broken = values.isnan() | ((values - centre) * residuals < 0)
        return values.where(~is_broken, torch.full_like(values, math.inf).copysign(residuals))

    def _mapped(self, values: Tensor) -> Tensor:
        """Apply ``_map``, which takes one sample axis, to values that may have several."""
        assert self._map is not None
        return self._map(values.reshape(-1, *self.batch_shape[1:])).reshape(values.shape)

    def _residuals(self, targets: Tensor) -> Tensor:
        """Invert :meth:`_targets`: give the largest residual that maps to at most each target."""
        if self._map is None:
            return (targets - self._location) / self._scale
        # The function has no known inverse, so bisect a range that holds all held-out residuals.
        largest = finite_size(self._cells.scores.to(targets.device)).amax()
        high = (2 * (largest + self._tie_tolerance(largest)) + 1e-30).expand_as(targets)
        low = -high
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            is_at_most = self._targets(middle) <= targets
            low = middle.where(is_at_most, low)
            high = high.where(is_at_most, middle)
        return low

    def _tie_tolerance(self, residuals: Tensor) -> Tensor:
        """Give how far rounding may have moved each residual from one that it ties with."""
        output_size = self._location.abs().maximum(self._size.to(residuals.device)) / self._scale
        return self._error * (output_size + finite_size(residuals))

    def _empirical_quantiles(self, levels: Tensor) -> Tensor:
        """Give quantiles of the held-out residuals, as targets; NaN for a group without samples.

        Unlike in :meth:`icdf`, the new sample has no weight, so that no level is out of reach.
        """
        _, cell = self._cell.unbind(dim=-1)
        cell = cell.expand(torch.broadcast_shapes(levels.shape, self.batch_shape))
        residuals = self._cells.at_share(cell, levels, new_weight=torch.zeros_like(levels))
        return self._clip(self._targets(residuals)).masked_fill(residuals.isinf(), math.nan)

    def _moments(self) -> tuple[Tensor, Tensor]:
        """Give the mean and the variance of each target, over all the residuals of its cell."""
        _, cell = self._cell.unbind(dim=-1)
        cell = cell.expand(self.batch_shape)
        device = self._location.device
        # These run over the residuals of all cells, and ``owner`` is the cell of each.
        owner, residuals, shares = (column.to(device) for column in self._cells.shares())
        infinities = torch.tensor([-math.inf, math.inf], device="cpu")
        is_linear = self._map is None and self._clip(infinities).isinf().all()
        if is_linear:
            return self._linear_moments(cell, owner, residuals, shares)
        return self._summed_moments(cell, residuals, shares)

    def _linear_moments(
        self, cell: Tensor, owner: Tensor, residuals: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Shift and scale the moments of each cell, where targets are linear in the residuals."""
        zeros = shares.new_zeros(len(self._cells.counts))
        mean = zeros.index_add(0, owner, shares * residuals)
        variance = zeros.index_add(0, owner, shares * (residuals - mean[owner]).square())
        total = zeros.index_add(0, owner, shares)[cell]  # 0 for a group without samples
        return self._targets(mean[cell] / total), self._scale.square() * variance[cell] / total

    def _summed_moments(
        self, cell: Tensor, residuals: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Turn every residual into a target, a few at a time, and sum up the moments of those."""
        device = self._location.device
        start = self._cells.starts.to(device)[cell]
        size = self._cells.sizes.to(device)[cell]
        largest_size = max(self._cells.counts)
        within_cell = torch.arange(largest_size, device=device).reshape(-1, *[1] * cell.ndim)
        # Offsets from a central target keep the variance from cancelling out.
        centre = self._clip(self._targets(residuals[start + size // 2]))
        power_sums = centre.new_zeros(3, *centre.shape)
        for chunk in chunk_slices(largest_size, centre.numel(), CHUNK_VALUES):
            # Each cell ends in a +inf with a share of 0. A smaller cell repeats that entry.
            entry = start + within_cell[chunk].minimum(size)
            share = shares[entry]
            offset = (self._clip(self._targets(residuals[entry])) - centre).where(share > 0, 0)
            power_sums += torch.stack([(share * offset**power).sum(dim=0) for power in range(3)])
        total, offset_sum, square_sum = power_sums
        mean_offset = offset_sum / total
        return centre + mean_offset, (square_sum / total - mean_offset.square()).clamp(min=0)


def _with_target_axes(values: Tensor | None, location: Tensor) -> Tensor | None:
    """Shape ``(N,)`` values, if there are any, so that they broadcast against ``location``."""
    if values is None:
        return None
    target_axes = [1] * (location.ndim - 1)
    return values.double().reshape(-1, *target_axes)
