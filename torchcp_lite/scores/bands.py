"""What the scores for regression share: a band around the output, which a threshold widens.

A *band* has a lower and an upper *edge*, which are equal for a point prediction. The interval that
results has two *ends*. ``tails`` is 2 if each end has its own threshold, and otherwise 1.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._errors import warn
from .._inputs.arguments import check_choice, check_number
from .._inputs.targets import regression_targets
from .._inputs.values import refuse_non_finite, refuse_samples
from .._math.ties import finite_size, relative_error, rounded_outwards
from .._storage.fitted_module import FitMetadata
from .._tasks.base import Task
from .._tasks.regions import counted_positions
from .._tasks.regression import Regression
from .._torch.tensors import ArrayLike, on_device_of
from .base import Score, read_output, read_threshold

Side = Literal["both", "upper", "lower"]
Bounds = tuple[float | None, float | None]

# Outputs seem to be in other units if most errors exceed this many standard deviations of the
# targets. A model that always gave the targets' mean would err by less than one.
_FAR_OFF = 5
# That check of the units needs this many targets, and looks at about this many outputs at most.
_FEWEST_JUDGED = 20
_MOST_JUDGED = 1 << 16
_SURPRISING_TWOS = 4.5  # counts that should show this many 2s show none only once in 90 times


class RegressionScoreMetadata(FitMetadata, total=False):
    """What a score with ``joint=True`` keeps beside its tensors."""

    #: Always true. It marks the score as fitted.
    tuned: bool


class Band(NamedTuple):
    """What a threshold t widens into an interval: [lower − t·scale, upper + t·scale]."""

    lower: Tensor
    upper: Tensor
    scale: Tensor

    def size(self) -> Tensor:
        """Give how large its edges are, which their rounding follows."""
        return torch.maximum(self.lower.abs(), self.upper.abs())

    def widening(self, threshold: Tensor, error: float, typical_size: Tensor | None) -> Tensor:
        """Give how far an edge moves outwards: t·scale, and a tolerance for ties.

        Rounding may move an output by a share ``error`` of its size, or of ``typical_size`` if that
        is larger.
        """
        widening = threshold * self.scale
        size = self.size()
        if typical_size is not None:
            size = torch.maximum(size, typical_size.to(size.device))
        # A scale other than 1 comes from the model too, often through exp, so it is also rounded.
        from_scale = widening.abs().masked_fill(widening.isinf() | (self.scale == 1), 0)
        return widening + error * torch.maximum(size, 2 * from_scale)


class RegressionScore(Score):
    """The base class of ``Residual``, ``ScaledResidual`` and ``CQR``.

    Each reads a lower end, an upper end and a scale from the model's output. For a point
    prediction, the two ends are equal and the scale is 1. The score of a target y is max(lower − y,
    y − upper) / scale.

    With several targets, each has its own score and threshold. With ``joint=True``, a sample's
    score is the worst of its targets' scores, so that all are covered at once. To make those
    comparable, each target's scores are first rescaled, using some of the calibration set (a
    quarter by default).

    Args:
        symmetric: If False, each end of the interval gets its own threshold, and is missed at most
            alpha / 2 of the time.
        joint: For a model with several targets, guarantee that all of them are covered at once.
        side: ``"upper"`` or ``"lower"`` gives a one-sided interval, whose other end is infinite.
        bounds: The lowest and highest possible target. Intervals are clipped to them.
    """

    fit_metadata: RegressionScoreMetadata
    #: With ``joint``, each target's mean score and mean deviation from it: the common scale.
    centres: Tensor
    spreads: Tensor

    # The defaults, for a pickle that lacks these settings.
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
        self.symmetric = bool(symmetric)
        self.joint = bool(joint)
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
        least, most = self.bounds
        open_below = self.side == "upper" and least is None
        open_above = self.side == "lower" and most is None
        open_ended = open_below or open_above
        return Regression(ignore_index, self.joint, side=self.side, open_ended=open_ended)

    @property
    def _covers_by_own_score(self) -> bool:
        return not self.joint and self._defined_by(RegressionScore, "region")

    @property
    def _ends_axis(self) -> tuple[int, ...]:
        """The last axis of scores and thresholds: ``(2,)`` if each end has its own, else none."""
        if self.tails == 2:
            return (2,)
        return ()

    @abstractmethod
    def _band(self, output: Tensor) -> Band:
        """Give the band of a float64 output."""

    def band(self, output: Tensor) -> Band:
        """Float64 edges and scale: ``(N,)`` for one target, ``(N, D)`` for several."""
        band = self._band(output.double())
        if band.lower.ndim == 2 and band.lower.shape[1] == 1:
            return Band(band.lower[:, 0], band.upper[:, 0], band.scale[:, 0])
        return band

    def _split_pair(self, output: Tensor, meaning: str) -> tuple[Tensor, Tensor]:
        """Give the two numbers on the output's last axis. ``meaning`` names them in the error."""
        if output.ndim < 2 or output.shape[-1] != 2:
            raise ValueError(
                f"{type(self).__name__} expects an output of shape (N, 2) or (N, D, 2), {meaning}, "
                f"but got {tuple(output.shape)}. For a point prediction use Residual(), or CQR() "
                "with head=QuantileHead(); for class logits use LAC() or APS(); for more than two "
                "quantiles use CQR(quantiles=...)."
            )
        return output[..., 0], output[..., 1]

    def forward(self, output: ArrayLike, target: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """Return the score of each target or, with ``joint``, each sample's worst score.

        Args:
            output: The model's outputs.
            target: The true label or value of each sample.
            u: Your own random number between 0 and 1 for each sample, for a randomised score such
                as ``APS``. By default it is a hash of the output. Other scores ignore it.
        """
        scores = self._per_target(output, target)
        if self.joint:
            self._require_fit()
            scores = (scores - self.centres.to(scores.device)) / self.spreads.to(scores.device)
            scores = self._over_targets(scores).amax(dim=1)
        return on_device_of(output, scores)

    def _per_target(self, output: ArrayLike, target: ArrayLike) -> Tensor:
        """Score each target value. Unless ``symmetric``, a last axis holds the two ends."""
        values = read_output(output)
        lower, upper, scale = self.band(values)
        truth = regression_targets(target, tuple(lower.shape), values).double()
        refuse_non_finite(values, "The output")
        refuse_samples(
            ~((scale > 0) & scale.isfinite()),
            "The spread is not a positive number",
            'If the model gives its logarithm, pass spread="log_std" or "log_variance".',
        )
        of_ends = torch.stack([lower - truth, truth - upper], dim=-1) / scale[..., None]
        if self.side == "lower":
            return of_ends[..., 0]
        if self.side == "upper":
            return of_ends[..., 1]
        if self.tails == 2:
            return of_ends
        return of_ends.amax(dim=-1)

    def _over_targets(self, values: Tensor) -> Tensor:
        """Reshape values like those of :meth:`_per_target`, so that all targets are on axis 1."""
        n_targets = math.prod(values.shape[1:]) // self.tails
        return values.reshape(len(values), n_targets, *self._ends_axis)

    @property
    def learns(self) -> bool:
        return self.joint

    def tune(self, output: Tensor, target: Tensor, alpha: float, u: Tensor) -> None:
        scores = self._per_target(output, target)
        centres = scores.mean(dim=0)
        spreads = (scores - centres).abs().mean(dim=0)
        self.store(centres=centres, spreads=spreads.masked_fill(spreads == 0, 1))
        self.fit_metadata = {"tuned": True}

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        if not self.joint:
            return {}
        return {"spreads": self.centres.shape}

    def region(self, output: ArrayLike, threshold: ArrayLike, u: ArrayLike | None = None) -> Tensor:
        """Return the intervals of all values whose score is at most ``threshold``.

        Args:
            output: The model's outputs.
            threshold: A number, or a tensor in the shape of the scores.
            u: This score ignores it.
        """
        values = read_output(output)
        intervals = self._intervals(values, threshold, relative_error(values.dtype))
        return on_device_of(output, self._clipped(intervals))

    def _as_sample_thresholds(self, thresholds: Tensor, output: Tensor) -> Tensor:
        if self.joint:
            return thresholds
        edge = self.band(output).lower
        return thresholds.reshape(-1, *[1] * (edge.ndim - 1)).expand_as(edge)

    def _fitted_region(
        self,
        output: Tensor,
        threshold: Tensor,
        u: ArrayLike | None,
        typical_size: Tensor | None,
        float64: bool,
        rounding: float = 0.0,
    ) -> Tensor:
        """Give the intervals of :meth:`region` for a fitted rule, which clips them itself.

        ``typical_size`` is how large the calibration outputs were, and ``float64`` says whether the
        calibration targets had that dtype. ``rounding`` is the relative error of this output's
        dtype if that is coarser than in the calibration, and otherwise 0.
        """
        if self._defined_by(RegressionScore, "region"):
            error = relative_error(output.dtype)
            if typical_size is None:  # a fit that was saved without it keeps its narrow tolerance
                error = error / 8
            return self._intervals(output, threshold, error + rounding, typical_size, float64)
        # A subclass has its own region, which must be the one that is used.
        if float64:
            output = output.double()
        if self.randomized:
            return self.region(output, threshold, u)
        return self.region(output, threshold)

    def _intervals(
        self,
        output: Tensor,
        threshold: ArrayLike,
        error: float,
        typical_size: Tensor | None = None,
        float64: bool = False,
    ) -> Tensor:
        """Widen the output's band into intervals, which are NaN where the band is undefined.

        :meth:`Band.widening` explains ``error`` and ``typical_size``. The result is float32, unless
        the output is float64 or ``float64`` asks for that dtype.
        """
        dtype = torch.float32
        if float64 or output.dtype == torch.float64:
            dtype = torch.float64
        band = self.band(output)
        for_lower, for_upper = self._end_thresholds(read_threshold(threshold, output), band.lower)
        below = band.widening(for_lower, error, typical_size)
        above = band.widening(for_upper, error, typical_size)
        ends = self._with_open_end(torch.stack([band.lower - below, band.upper + above], dim=-1))
        lower = rounded_outwards(ends[..., 0], -1, dtype)
        upper = rounded_outwards(ends[..., 1], 1, dtype)

        # A negative threshold can make the ends cross. The interval is then the point between them,
        # or the middle of the band if they are infinitely far apart.
        crossed = lower > upper
        middle = (
            torch.where(lower - upper < math.inf, ends.sum(dim=-1), band.lower + band.upper) / 2
        )
        # No lower end may be +inf, nor an upper one -inf, since [inf, inf] has a width of NaN.
        largest = lower.new_full((1,), torch.finfo(dtype).max)
        ends = torch.stack([torch.minimum(lower, largest), torch.maximum(upper, -largest)], dim=-1)
        intervals = torch.where(crossed[..., None], middle[..., None], ends)
        defined = (band.lower + band.upper + band.scale).isfinite() & (band.scale > 0)
        return intervals.masked_fill(~defined[..., None], math.nan).to(dtype)

    def _end_thresholds(self, threshold: Tensor, edge: Tensor) -> tuple[Tensor, Tensor]:
        """Give the thresholds of the lower and the upper end, to broadcast against ``edge``."""
        self._check_threshold_shape(threshold, edge)
        if self.joint:
            threshold = self._in_units_of_targets(threshold, edge)
        if self.tails == 2 and threshold.ndim > 0:
            return threshold[..., 0], threshold[..., 1]
        return threshold, threshold

    def _check_threshold_shape(self, threshold: Tensor, edge: Tensor) -> None:
        of_one_sample = self._ends_axis
        if not self.joint:
            of_one_sample = (*edge.shape[1:], *of_one_sample)
        of_each_sample = (edge.shape[0], *of_one_sample)
        for shape in ((), of_one_sample, (1, *of_one_sample), of_each_sample):
            if threshold.ndim == len(shape) and tuple(threshold.shape) == shape:
                return
        raise ValueError(
            f"threshold has shape {tuple(threshold.shape)}; expected a number, {of_one_sample} for "
            f"all samples, or {of_each_sample}."
        )

    def _in_units_of_targets(self, threshold: Tensor, edge: Tensor) -> Tensor:
        """Turn a joint threshold, which is on the common scale, into one for each target."""
        self._require_fit()
        ends_axis = self._ends_axis
        if threshold.ndim > len(ends_axis):  # it has an axis of samples
            threshold = threshold.reshape(-1, *[1] * (edge.ndim - 1), *ends_axis)
        centres = self.centres.to(threshold.device)
        threshold = centres + threshold * self.spreads.to(threshold.device)
        # The way to the common scale and back is rounded, which must not break a tie.
        size = centres.abs() + finite_size(threshold)
        return threshold + relative_error(torch.float64) * size

    def _with_open_end(self, ends: Tensor) -> Tensor:
        """Move the end of each interval that ``side`` leaves out to infinity."""
        if self.side == "both":
            return ends
        lower, upper = ends.unbind(dim=-1)
        if self.side == "upper":
            return torch.stack([torch.full_like(lower, -math.inf), upper], dim=-1)
        return torch.stack([lower, torch.full_like(upper, math.inf)], dim=-1)

    def _clipped(self, values: Tensor) -> Tensor:
        """Clip to ``bounds``, or to their float32 rounding where that is wider.

        A target that lies on a bound thus stays inside, whichever of the two dtypes it has.
        """
        least, most = self.bounds
        if least is not None:
            bound = values.new_full((1,), least)
            values = torch.maximum(values, torch.minimum(bound, bound.float().to(bound.dtype)))
        if most is not None:
            bound = values.new_full((1,), most)
            values = torch.minimum(values, torch.maximum(bound, bound.float().to(bound.dtype)))
        return values

    def _check_bounds(self, target: Tensor, ignore_index: int | None = None) -> None:
        """Refuse targets past ``bounds``."""
        if self.bounds != (None, None):
            outside = self._outside(target, target)
            self._refuse_outside(
                outside & counted_positions(target, ignore_index, multilabel=False)
            )

    def _outside(self, highest: Tensor, lowest: Tensor) -> Tensor:
        """Mark the targets surely past ``bounds``, given the most and least that each can be."""
        highest = highest.double()
        lowest = lowest.double()
        return (self._clipped(highest) > highest) | (self._clipped(lowest) < lowest)

    def _refuse_outside(self, outside: Tensor) -> None:
        """Raise if the mask marks any target as past ``bounds``."""
        remedy = "Clipped intervals could never hold it. Widen the bounds, or mend those samples."
        refuse_samples(outside, f"target is outside bounds={self.bounds}", remedy)

    def _check_targets(self, output: Tensor, target: Tensor) -> None:
        """Refuse integer targets that are all 0 or 1, if they are surely labels and not counts."""
        if target.is_floating_point() or not ((target == 0) | (target == 1)).all():
            return
        # Rare counts are 0 or 1 too, but Poisson counts with many 1s would have shown some 2s.
        n_ones = int(target.sum())
        poisson_rate = n_ones / max(1, target.numel() - n_ones)
        expected_twos = n_ones * poisson_rate / 2
        if target.dtype == torch.bool or expected_twos > _SURPRISING_TWOS:
            raise ValueError(
                f"{type(self).__name__} is for regression, but every target is the integer 0 or 1, "
                "so the output seems to be class logits. Use LAC() or APS(); if this is "
                "regression after all, pass the targets as floats."
            )

    def _warn_of_other_units(self, output: Tensor, target: Tensor) -> None:
        stride = 1 + output.numel() // _MOST_JUDGED  # spread out, since the samples may be sorted
        band = self.band(output[::stride])
        target = target[::stride]
        if target.numel() != band.lower.numel():  # scoring raises a better error for that
            return
        lower, upper, truth = in_columns_by_unit(band, target)
        errors = torch.maximum(lower - truth, truth - upper)
        target_std = (truth - truth.nanmean(dim=0)).square().nanmean(dim=0).sqrt()
        n_known = (~truth.isnan()).sum(dim=0)
        n_far_off = (errors > _FAR_OFF * target_std).sum(dim=0)
        is_suspect = (2 * n_far_off > n_known) & (n_known >= _FEWEST_JUDGED) & (target_std > 0)
        if is_suspect.any():
            column = int(is_suspect.nonzero()[0])
            warn(
                f"The model's errors are about {errors[:, column].nanmean():.3g}, and the targets "
                f"vary by only {target_std[column]:.3g}. Are they in other units? Give the targets "
                "as in training; inverse_transform then gives a wrapper's intervals in your units."
            )


def in_columns_by_unit(band: Band, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give a band's two edges and its targets as float64 matrices, with a column for each unit.

    A unit is one of measurement. Each of several targets has its own, but pixels all share one.
    """
    shape = (len(band.lower), -1)
    if band.lower.ndim > 2:
        shape = (-1, 1)
    return (
        band.lower.reshape(shape).double(),
        band.upper.reshape(shape).double(),
        target.reshape(shape).double(),
    )


def _read_bounds(bounds: Any) -> Bounds:
    """Check the argument ``bounds``, and give it with None for an end that is open or infinite."""
    if isinstance(bounds, str) or not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise TypeError(f"bounds must be (least, most), such as (0, None), got {bounds!r}.")
    first, second = bounds
    least = _as_number(first, if_none=-math.inf)
    most = _as_number(second, if_none=math.inf)
    if not least < most:
        raise ValueError(f"bounds must rise, as (0, 1) does, got {bounds!r}.")
    return _none_if_infinite(least), _none_if_infinite(most)


def _as_number(bound: Any, if_none: float) -> float:
    if bound is None:
        return if_none
    return check_number(bound, "Each of bounds")


def _none_if_infinite(bound: float) -> float | None:
    if math.isinf(bound):
        return None
    return bound
