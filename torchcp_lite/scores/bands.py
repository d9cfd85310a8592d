"""What the scores for regression share: a band around the output, which a threshold widens."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._errors import warn
from .._inputs.arguments import check_choice, check_number
from .._inputs.targets import real_targets
from .._inputs.values import refuse_non_finite, refuse_samples
from .._math.ties import finite_size, relative_error, rounded_outwards
from .._tasks.base import Task
from .._tasks.regions import counted_positions
from .._tasks.regression import Regression
from .._torch.tensors import ArrayLike, on_device_of
from .base import Score, read_output, read_threshold

Side = Literal["both", "upper", "lower"]
Bounds = tuple[float | None, float | None]

_MOST_SPREADS = 5  # a model that always gave the targets' mean would err by less than one
_FEWEST_VALUES, _JUDGED_VALUES = 20, 1 << 16


class Band(NamedTuple):
    """What a threshold t widens: [lower − t·scale, upper + t·scale]."""

    lower: Tensor
    upper: Tensor
    scale: Tensor

    def size(self) -> Tensor:
        """How large its numbers are, which their rounding follows."""
        return torch.maximum(self.lower.abs(), self.upper.abs())

    def reach(self, threshold: Tensor, error: float, typical_size: Tensor | None) -> Tensor:
        """t·scale, and room for a tie between outputs that differ by a share ``error``."""
        reach, size = threshold * self.scale, self.size()
        size = size if typical_size is None else torch.maximum(size, typical_size.to(size.device))
        # A spread is an output too, and often the exponential of one.
        spread = reach.abs().masked_fill(reach.isinf() | (self.scale == 1), 0)
        return reach + error * torch.maximum(size, 2 * spread)


class RegressionScore(Score):
    """The base of the scores for intervals: max(lower − y, y − upper) / scale, for a target y.

    With several targets each has its own score and threshold. With ``joint=True`` a sample's score
    is the worst over its targets, after putting them on one scale that is learnt on samples apart
    from the threshold's, so that all targets are covered at once.

    Args:
        symmetric: If False, each end gets its own threshold, and each tail at most alpha / 2.
        joint: Cover all of a sample's targets at once.
        side: ``"upper"`` or ``"lower"`` for that one bound, at the full alpha.
        bounds: The least and the most that a target can be. Intervals are clipped to them.
    """

    centres: Tensor
    spreads: Tensor
    symmetric = True
    side = "both"
    bounds: Bounds = (None, None)

    def __init__(
        self,
        *,
        symmetric: bool = True,
        joint: bool = False,
        side: Side = "both",
        bounds: Bounds = (None, None),
    ) -> None:
        super().__init__()
        self.symmetric, self.joint = bool(symmetric), bool(joint)
        self.side = check_choice(side, "side", ("both", "upper", "lower"))
        self.bounds = _read_bounds(bounds)
        if not symmetric:
            if side != "both":
                raise ValueError(
                    f"symmetric=False divides alpha between two ends, but side={side!r} has one. "
                    "Leave one of them out."
                )
            self.tails = 2

    def _prediction_task(self, ignore_index: int | None = None) -> Task:
        open_ended = self.side != "both" and self.bounds[self.side == "lower"] is None
        return Regression(ignore_index, self.joint, side=self.side, open_ended=open_ended)

    @property
    def _covers_by_own_score(self) -> bool:
        return not self.joint and self._defined_by(RegressionScore, "region")

    @abstractmethod
    def _band(self, output: Tensor) -> Band:
        """The band of a float64 output."""

    def band(self, output: Tensor) -> Band:
        """Float64 edges and scale: ``(N,)`` for one target, ``(N, D)`` for several."""
        band = self._band(output.double())
        if band.lower.ndim == 2 and band.lower.shape[1] == 1:
            return Band(band.lower[:, 0], band.upper[:, 0], band.scale[:, 0])
        return band

    def _pair(self, output: Tensor, meaning: str) -> tuple[Tensor, Tensor]:
        if output.ndim < 2 or output.shape[-1] != 2:
            raise ValueError(
                f"{type(self).__name__} expects an output of shape (N, 2) or (N, D, 2), {meaning}, "
                f"but got {tuple(output.shape)}. For a point prediction use Residual(), or CQR() "
                "with head=QuantileHead(); for class logits use LAC() or APS(); of more than two "
                "quantiles pass output[..., [0, -1]]."
            )
        return output[..., 0], output[..., 1]

    def _per_target(self, output: ArrayLike, target: ArrayLike) -> Tensor:
        """The score of each target value; a last axis holds the two sides if they are apart."""
        values = read_output(output)
        lower, upper, scale = self.band(values)
        truth = real_targets(target, tuple(lower.shape), values).double()
        refuse_non_finite(values, "The output")
        refuse_samples(
            ~((scale > 0) & scale.isfinite()),
            "The spread is not a positive number",
            'If the model gives its logarithm, pass spread="log_std" or "log_variance".',
        )
        sides = torch.stack([lower - truth, truth - upper], dim=-1) / scale[..., None]
        if self.side != "both":
            return sides[..., int(self.side == "upper")]
        return sides if self.tails == 2 else sides.amax(dim=-1)

    def forward(self, output: ArrayLike, target: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """:meth:`per_target`, or for ``joint`` the worst of them in each sample.

        Args:
            output: The model's outputs.
            target: The truth for each sample.
            u: For a randomised score, your own uniform draw for each sample. By default the draw
                follows from the output, so that the same input gets the same set.
        """
        scores = self._per_target(output, target)
        if self.joint:
            self._require_fit()
            scores = (scores - self.centres.to(scores.device)) / self.spreads.to(scores.device)
            scores = self._over_targets(scores).amax(dim=1)
        return on_device_of(output, scores)

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        return {"spreads": self.centres.shape} if self.joint else {}

    def _over_targets(self, values: Tensor) -> Tensor:
        """Values shaped as :meth:`per_target`, with all the targets on axis 1."""
        sides = values.shape[-1:] if self.tails == 2 else ()
        return values.reshape(len(values), math.prod(values.shape[1:]) // self.tails, *sides)

    @property
    def learns(self) -> bool:
        return self.joint

    def tune(self, output: Tensor, target: Tensor, alpha: float, u: Tensor) -> None:
        scores = self._per_target(output, target)
        centres = scores.mean(dim=0)
        spreads = (scores - centres).abs().mean(dim=0)
        self.store(centres=centres, spreads=spreads.masked_fill(spreads == 0, 1))
        self.fit_metadata = {"tuned": True}

    def region(self, output: ArrayLike, threshold: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """``(N, 2)`` or ``(N, D, 2)``. ``threshold`` is a number, or shaped as the scores."""
        values = read_output(output)
        intervals = self._intervals(values, threshold, relative_error(values.dtype))
        return on_device_of(output, self._clipped(intervals))

    def _opened(self, ends: Tensor) -> Tensor:
        """Intervals with the end that ``side`` leaves out at infinity."""
        if self.side == "both":
            return ends
        lower, upper = ends.unbind(dim=-1)
        if self.side == "upper":
            return torch.stack([torch.full_like(lower, -math.inf), upper], dim=-1)
        return torch.stack([lower, torch.full_like(upper, math.inf)], dim=-1)

    def _clipped(self, values: Tensor) -> Tensor:
        """Within ``bounds``, as float64 and as float32 targets hold them."""
        for bound, inner, outer in zip(
            self.bounds, (torch.maximum, torch.minimum), (torch.minimum, torch.maximum), strict=True
        ):
            if bound is not None:
                limit = values.new_full((1,), bound)
                values = inner(values, outer(limit, limit.float().to(limit.dtype)))
        return values

    def _outside(self, highest: Tensor, lowest: Tensor) -> Tensor:
        """Which targets lie past ``bounds``, of those that are known to lie between these."""
        highest, lowest = highest.double(), lowest.double()
        return (self._clipped(highest) > highest) | (self._clipped(lowest) < lowest)

    def _refuse_outside(self, outside: Tensor) -> None:
        """Raise if any do."""
        remedy = "Clipped intervals could never hold it. Widen the bounds, or mend those samples."
        refuse_samples(outside, f"target is outside bounds={self.bounds}", remedy)

    def _check_bounds(self, target: Tensor, ignore_index: int | None = None) -> None:
        """Refuse targets past ``bounds``."""
        if self.bounds != (None, None):
            self._refuse_outside(
                self._outside(target, target) & counted_positions(target, ignore_index, False)
            )

    def _fitted_region(
        self,
        output: Tensor,
        threshold: Tensor,
        u: ArrayLike | None,
        typical_size: Tensor | None,
        float64: bool,
        rounding: float = 0.0,
    ) -> Tensor:
        """:meth:`region`, unclipped, given the calibration outputs' size and the targets' dtype.

        ``rounding`` is the share of its size by which the output is coarser than at the fit.
        """
        if self._defined_by(RegressionScore, "region"):
            # A fit that was saved without that size keeps the narrow room that it had.
            error = relative_error(output.dtype) / (8 if typical_size is None else 1)
            return self._intervals(output, threshold, error + rounding, typical_size, float64)
        draws = (u,) if self.randomized else ()
        return self.region(output.double() if float64 else output, threshold, *draws)

    def _intervals(
        self,
        output: Tensor,
        threshold: ArrayLike,
        error: float,
        typical_size: Tensor | None = None,
        float64: bool = False,
    ) -> Tensor:
        dtype = torch.float64 if float64 or output.dtype == torch.float64 else torch.float32
        band, limits = self.band(output), torch.finfo(dtype)
        below, above = (
            band.reach(side, error, typical_size)
            for side in self._sides(read_threshold(threshold, output), band.lower)
        )
        ends = self._opened(torch.stack([band.lower - below, band.upper + above], dim=-1))
        lower, upper = (
            rounded_outwards(ends[..., 0], -1, dtype),
            rounded_outwards(ends[..., 1], 1, dtype),
        )
        crossed = lower > upper  # a negative threshold can empty a narrow band
        middle = (
            torch.where(lower - upper < math.inf, ends.sum(dim=-1), band.lower + band.upper) / 2
        )
        largest = lower.new_full((1,), limits.max)  # or [inf, inf] would have a width of NaN
        ends = torch.stack([torch.minimum(lower, largest), torch.maximum(upper, -largest)], dim=-1)
        intervals = torch.where(crossed[..., None], middle[..., None], ends)
        defined = (band.lower + band.upper + band.scale).isfinite() & (band.scale > 0)
        return intervals.masked_fill(~defined[..., None], math.nan).to(dtype)

    def _sides(self, limit: Tensor, edge: Tensor) -> tuple[Tensor, Tensor]:
        """The thresholds of the lower and the upper side, ready to broadcast against ``edge``."""
        sides = (2,) if self.tails == 2 else ()
        one_row = (*(() if self.joint else edge.shape[1:]), *sides)
        shapes = ((), one_row, (1, *one_row), (edge.shape[0], *one_row))
        if not any(limit.ndim == len(shape) and tuple(limit.shape) == shape for shape in shapes):
            raise ValueError(
                f"threshold has shape {tuple(limit.shape)}; expected a number, {one_row} for all "
                f"samples, or {shapes[-1]}."
            )
        if self.joint:
            self._require_fit()
            if limit.ndim > len(sides):
                limit = limit.reshape(-1, *[1] * (edge.ndim - 1), *sides)
            centres = self.centres.to(limit.device)
            limit = centres + limit * self.spreads.to(limit.device)
            rounded = centres.abs() + finite_size(limit)
            limit = limit + relative_error(torch.float64) * rounded
        return (limit[..., 0], limit[..., 1]) if sides and limit.ndim else (limit, limit)

    def _inspect(self, output: Tensor, target: Tensor) -> None:
        if target.is_floating_point() or not ((target == 0) | (target == 1)).all():
            return
        # Rare counts are 0 or 1 too; Poisson counts with these odds would have shown some 2s.
        ones = int(target.sum())
        odds = ones / max(1, target.numel() - ones)
        if target.dtype == torch.bool or ones * odds / 2 > 4.5:
            raise ValueError(
                f"{type(self).__name__} is for regression, but every target is the integer 0 or 1, "
                "so the output seems to be class logits. Use LAC() or APS(); if this is "
                "regression after all, pass the targets as floats."
            )

    def _warn_of_other_units(self, output: Tensor, target: Tensor) -> None:
        stride = 1 + output.numel() // _JUDGED_VALUES  # the data may be sorted
        lower, upper, _ = self.band(output[::stride])
        target = target[::stride]
        if target.numel() != lower.numel():  # the fit reports that
            return
        # Each target has a unit of its own, but the pixels of an image share one.
        shape = (len(lower), -1) if lower.ndim <= 2 else (-1, 1)
        truth = target.reshape(shape).double()
        errors = torch.maximum(lower.reshape(shape) - truth, truth - upper.reshape(shape))
        spreads = (truth - truth.nanmean(dim=0)).square().nanmean(dim=0).sqrt()
        known = (~truth.isnan()).sum(dim=0)
        mostly_far = 2 * (errors > _MOST_SPREADS * spreads).sum(dim=0) > known
        far = mostly_far & (known >= _FEWEST_VALUES) & (spreads > 0)
        if far.any():
            place = int(far.nonzero()[0])
            warn(
                f"The model's errors are about {errors[:, place].nanmean():.3g}, and the targets "
                f"vary by only {spreads[place]:.3g}. Are they in other units? Give the targets as "
                "in training; inverse_transform then gives a wrapper's intervals in your units."
            )


def _read_bounds(bounds: Any) -> Bounds:
    if isinstance(bounds, str) or not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise TypeError(f"bounds must be (least, most), such as (0, None), got {bounds!r}.")
    least, most = (
        open_end if bound is None else check_number(bound, "Each of bounds")
        for bound, open_end in zip(bounds, (-math.inf, math.inf), strict=True)
    )
    if not least < most:
        raise ValueError(f"bounds must rise, as (0, 1) does, got {bounds!r}.")
    return None if math.isinf(least) else least, None if math.isinf(most) else most
