"""``inverse_transform=``: regression in the user's units, while the fit stays in the model's."""

import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import refuse_or_warn
from .._inputs.values import refuse_samples
from .._math.arrays import CHUNK_VALUES
from .._math.draws import sample_uniforms
from .._math.ties import rounded_outwards
from .._tasks.base import Task
from .._torch.tensors import per_sample, widen
from ..scores import RegressionScore
from .inverse_transform import InverseTransform

_FEWEST_ROWS = 20


class Units(NamedTuple):
    """For one batch's ``output``, which ``reader`` reads. The rule's ``score`` has the bounds."""

    transform: InverseTransform
    output: Tensor
    reader: RegressionScore
    score: RegressionScore
    task: Task
    #: What :meth:`inspect` gave, or before that what is known of it.
    fit: Mapping[str, Any]

    def mapped(self, values: Tensor) -> Tensor:
        """``(M,)`` or ``(M, ...)`` values of the targets, in float64."""
        values = values.double()
        if self.transform.function is None:
            return self._call(values)
        # A scaler refuses what is not finite, and another function may make anything of it.
        found, sign = self._call(values.nan_to_num(0, 0, 0)), self.fit.get("sign", 1)
        for end, limit in zip(
            (-math.inf, math.inf), self.fit.get("limits", (None, None)), strict=True
        ):
            found = found.masked_fill(values == end, sign * end if limit is None else limit)
        return found.masked_fill(values.isnan(), math.nan)

    def _call(self, values: Tensor) -> Tensor:
        column = self.fit.get("column") or (self.output.ndim > 1 and self.output.shape[1] == 1)
        if values.ndim == 1 and column:  # as the model or the loader has them
            return self.transform(values[:, None])[:, 0]
        return self.transform(values)

    def prediction(self) -> Tensor:
        """A point, two quantiles, or the mean alone of a mean and a spread."""
        output, (lower, upper, _) = self.output, self.reader.band(self.output)
        found = self.mapped(lower)
        if self.reader._reads_quantiles:
            other = self.mapped(upper)
            found = torch.stack([found.minimum(other), found.maximum(other)], dim=-1)
        if math.prod(found.shape[1:]) == math.prod(output.shape[1:]):
            found = found.reshape(output.shape)
        return found.to(widen(output).dtype)

    def intervals(self, ends: Tensor) -> Tensor:
        """Their image, rounded outwards and clipped."""
        given, sign = ends.double().unbind(dim=-1), self.fit["sign"]
        lower, upper = (self.mapped(end) for end in given[::sign])
        if self.transform.function is not None:
            # Past the range that was checked it may have no value, or turn back.
            middle = self.mapped(ends.double().nan_to_num(0, 0, 0).sum(dim=-1) / 2)
            finite = [end.isfinite() for end in given[::sign]]
            middle = middle.where(finite[0] & finite[1], lower.where(finite[0], upper))
            known = ~given[0].isnan()
            lower = lower.masked_fill((lower.isnan() | (lower > middle)) & known, -math.inf)
            upper = upper.masked_fill((upper.isnan() | (upper < middle)) & known, math.inf)
        lower, upper = (
            rounded_outwards(lower, -1, ends.dtype),
            rounded_outwards(upper, 1, ends.dtype),
        )
        largest = lower.new_full((1,), torch.finfo(ends.dtype).max)
        found = torch.stack([lower.minimum(largest), upper.maximum(-largest)], dim=-1)
        return self.score._clipped(found.to(ends.dtype))

    def _shaped(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """Targets shaped as the band with its edge in their holes, and where they count."""
        edge = self.reader.band(self.output).lower.detach()
        self.score._prediction_task().check_targets(edge, target.nan_to_num(0))
        counted = self.task.labelled(target).reshape(edge.shape)
        return target.reshape(edge.shape).double().where(counted, edge), counted

    def targets(self, target: Tensor) -> Tensor:
        """In float64, with their holes as they were."""
        values, counted = self._shaped(target)
        found = self.mapped(values)
        if self.score.bounds != (None, None):  # what only rounding took past them comes back
            found = found.where(self._outside(values, target.dtype), self.score._clipped(found))
        return found.where(counted, target.reshape(found.shape).double()).reshape(target.shape)

    def _outside(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Which lie past the bounds in the user's units, however they were rounded to ``dtype``."""
        epsilon = torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
        room = 4 * max(epsilon, torch.finfo(torch.float32).eps) * values.abs().clamp(min=1)
        first, second = self.mapped(values + room), self.mapped(values - room)
        return self.score._outside(first.fmax(second), first.fmin(second))

    def check_bounds(self, target: Tensor) -> None:
        """Refuse targets past the score's bounds, which are in the user's units."""
        if self.score.bounds != (None, None):
            values, counted = self._shaped(target)
            self.score._refuse_outside(self._outside(values, target.dtype) & counted)

    def check_model_units(self, target: Tensor) -> None:
        """Object to targets that seem to be in the user's units already."""
        values, counted = self._shaped(target)
        lower, upper, _ = self.reader.band(self.output.detach())
        middle = (lower + upper) / 2
        if int(counted.sum()) >= _FEWEST_ROWS:
            own, other = ((values - m)[counted].abs() for m in (middle, self.mapped(middle)))
            # On skewed targets, any map that shrinks a mean gains by the median alone.
            nearer = other.norm() < 0.8 * own.norm()
            moved = (self.mapped(middle) - middle)[counted].norm()
            far = moved > 2 * (middle - middle.mean(dim=0))[counted].norm()
            # A weak model gains little, but a map that moves it this far gains nothing by chance.
            plain = bool(far and other.median() < 0.8 * own.median())
            if nearer and (plain or other.median() < own.median() / 2):
                refuse_or_warn(
                    "The targets are far nearer to the transformed predictions than to the model's "
                    "own, but are expected in the model's units, as in training; the guarantee is "
                    "false otherwise. If they are in yours, convert them in a batch_fn; or leave "
                    "inverse_transform out, and apply it in an output_fn.",
                    sure=plain
                    or bool(other.norm() < own.norm() / 2 or other.median() < own.median() / 4),
                )

    def inspect(self, target: Tensor) -> dict[str, Any]:
        """Refuse a map that is not monotone wherever an interval may end; what to save of it."""
        values, counted = self._shaped(target)
        remedy = "Targets are expected in the model's units, and the map must be defined on them."
        refuse_samples(
            ~self.mapped(values).isfinite() & counted, "inverse_transform is not finite", remedy
        )
        lower, upper, _ = self.reader.band(self.output.detach())
        axes = 0 if values.ndim <= 2 else tuple(range(values.ndim))
        reach = (
            torch.maximum(lower - values, values - upper).nan_to_num(0, 0, 0).abs().amax(dim=axes)
        )
        edges = torch.cat([lower, upper, values]).nan_to_num(0, 0, 0)
        low, high = edges.amin(dim=axes) - reach - 1e-3, edges.amax(dim=axes) + reach + 1e-3
        count = max(9, min(1025, CHUNK_VALUES // values.shape[1:].numel()))
        shares = torch.linspace(0, 1, count, dtype=low.dtype, device=low.device)
        grid = low + (high - low) * shares.reshape(-1, *[1] * (values.ndim - 1))
        grid = grid.expand(count, *values.shape[1:])
        found = per_sample(self.mapped(grid))
        self._refuse_mixing(grid, found)
        steps, noise = found.diff(dim=0), 1e-7 * found[1:].abs().nan_to_num(0, 0, 0)
        rises, falls = bool((steps > noise).any()), bool((steps < -noise).any())
        if not (rises or falls):  # an offset may dwarf the steps
            rises, falls = bool((steps > 0).any()), bool((steps < 0).any())
        if rises == falls or not (steps.abs() > 0).any(dim=0).all():
            raise ValueError(
                f"inverse_transform is not monotone between {float(low.min()):.3g} and "
                f"{float(high.max()):.3g}, where intervals may end; expected it to rise for every "
                "target, or to fall. Keep it to one branch, as lambda y: y.clamp(min=0) ** 2 does."
            )
        if falls and self.score.side != "both":
            raise ValueError(
                f"inverse_transform falls, so side={self.score.side!r} would bound the other side. "
                "Use a map that rises, or both sides."
            )
        sign, one_row = 1 if rises else -1, values[:1]
        limits = [
            self._limit(torch.full_like(one_row, end * math.inf), found, sign * end)
            for end in (-1, 1)
        ]
        return {**self.fit, "sign": sign, "limits": limits}

    def _refuse_mixing(self, grid: Tensor, found: Tensor) -> None:
        """Move a pseudo-random half of the values, and see that the others map as before."""
        kept = sample_uniforms(0, "units", torch.arange(grid.numel())).to(grid.device) < 0.5
        moved = self.mapped(grid.where(kept.reshape(grid.shape), grid[len(grid) // 3]))
        before, after = found.flatten()[kept], moved.flatten()[kept]
        if not torch.isclose(before, after, rtol=1e-6, atol=1e-9, equal_nan=True).all():
            raise ValueError(
                "inverse_transform mixes values, as a cumulative sum or a matrix does; expected it "
                "to act on each value alone, since the ends of intervals are mapped one by one. "
                "Apply it in an output_fn and to the targets instead."
            )

    def _limit(self, end: Tensor, inside: Tensor, direction: int) -> float | None:
        """The one finite value that the map has at that infinite end, as exp has 0."""
        with suppress(Exception), warnings.catch_warnings():  # the user's own, of any kind
            warnings.simplefilter("ignore")
            (limit,) = self._call(end).unique().tolist()
            if math.isfinite(limit) and not (direction * (inside - limit) > 0).any():
                return float(limit)
        return None
