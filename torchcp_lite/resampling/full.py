"""Full conformal prediction."""

import math

import torch
from torch import Tensor

from .._errors import inform, warn
from .._inputs.samples import Samples
from .._inputs.targets import needs_float64
from .._inputs.values import read_draws, refuse_non_finite
from .._math.draws import shuffled
from .._math.ties import with_tolerance
from .._torch.tensors import ArrayLike, as_tensor, on_device_of
from ..scores import Score
from ..scores.own import check_own_score
from .base import MAX_REFITS, Learner, Resampler, count_classes, ridge_room
from .exact_full import exact_intervals
from .ridge import RidgeFit
from .tables import Table, append, as_text, row_count, take

_GRID_POINTS = 100


class FullConformal(Resampler):
    """Full conformal prediction: refit with each candidate label, and keep those that conform.

    Vovk, Gammerman and Shafer (2005). **The learner must treat its samples symmetrically**: neither
    their order nor which one is new may matter to it. Samples are shuffled before each new sample's
    refits, which sees to that for training by minibatches.

    For regression the interval reaches to the first rejected grid point on each side, so that
    nothing between points is lost. Where the region touches the grid's end there is a warning,
    and that side is infinite. ``Ridge`` with ``Residual()`` is exact and needs no grid.

    Args:
        learner: ``learner(x, y)`` returns a function from x to outputs.
        score: Such as ``Residual()``, ``CQR()``, ``LAC()`` or ``APS()``.
        alpha: The miss rate.
        candidates: The labels to try. By default every class, or 100 values from half the
            targets' range below their least to as far above their greatest.
        seed: For that shuffle, and for the training samples' draws in a call with ``u``.
        max_refits: A call needs new samples × candidates; more than this is refused at once.
        progress: Show a progress bar in long runs.
    """

    def __init__(
        self,
        learner: Learner,
        score: Score,
        alpha: float = 0.1,
        *,
        candidates: ArrayLike | None = None,
        seed: int = 0,
        max_refits: int = MAX_REFITS,
        progress: bool = True,
    ) -> None:
        super().__init__(learner, score, alpha, seed, max_refits, progress)
        if not (self._regression or self._one_class):
            raise ValueError(
                "FullConformal needs one class or one value for each sample; use CVPlus."
            )
        if getattr(self.score, "side", "both") != "both" or (self._exact and self.score.tails > 1):
            raise ValueError(
                "FullConformal takes no side=, and with Ridge no symmetric=False. Use "
                "JackknifePlus or CVPlus, which take both."
            )
        self.candidates = None
        if candidates is not None:
            values = as_tensor(candidates, "candidates").detach().cpu()
            if values.ndim != 1 or len(values) < 2:
                raise ValueError(
                    f"candidates has shape {tuple(values.shape)}; expected two or more labels in "
                    "a flat list, such as torch.linspace(low, high, 100)."
                )
            refuse_non_finite(values, "candidates")
            self.candidates = values.unique()
            if self._exact:
                inform("Ridge with Residual() is exact, so candidates has no effect. Leave it out.")

    def _fit(self, x: Table, y: Table, target: Tensor) -> None:
        if target.numel() != len(target):
            raise ValueError(
                f"y has shape {tuple(target.shape)}; FullConformal expects one target for each "
                "sample. Fit one for each target, or use JackknifePlus."
            )
        self._check_bounds(target)
        rows = torch.arange(len(target))
        x, y = take(x, rows), take(y, rows)  # copies, since they are needed at every call
        predictor = self._train(x, y)
        output = predictor(x)
        self.score(output, target, torch.zeros(len(target)))
        self.score._inspect(output, target)
        self.score._inspect_outputs(output, target)
        check_own_score(self.score, output, target)
        labels = self._labels(target.cpu(), output)
        self._rank(len(target), None)
        self._x, self._y, self._predictor, self._grid = x, y, predictor, labels
        self._float64 = needs_float64(target)
        self._room = ridge_room(x, target) if self._exact else self._room_for(output)

    def _labels(self, target: Tensor, output: Tensor) -> Tensor:
        if self._regression:
            low, high = float(target.min()), float(target.max())
            margin = (high - low) / 2 or 1.0
            grid = torch.linspace(low - margin, high + margin, _GRID_POINTS, dtype=torch.float64)
            grid = grid if self.candidates is None else self.candidates
            return grid.to(target.dtype if target.is_floating_point() else torch.float64)
        if output.ndim > 2:
            raise ValueError(f"Got a dense output, {tuple(output.shape)}; use RiskControl.")
        classes = torch.arange(max(2, output.shape[1:].numel()))
        labels = classes if self.candidates is None else self.candidates
        if (labels != labels.long()).any() or labels.min() < 0:
            raise ValueError(f"candidates must be class indices, got {labels.tolist()}.")
        self._classes = max(len(classes), count_classes(labels) or 0)
        return labels.to(torch.long if target.dtype == torch.bool else target.dtype)

    def predict(self, x: ArrayLike) -> Tensor:
        """The output of the model fitted to all the samples.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
        """
        table = self._new_rows(x)
        return on_device_of(x, self._predictor(table))

    def __call__(
        self, x: ArrayLike, *, alpha: float | None = None, u: ArrayLike | None = None
    ) -> Tensor:
        """Intervals ``(N, 2)``, or bool sets ``(N, K)``.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
            alpha: Another miss rate than the fitted one. It needs no new fit.
            u: For a randomised score, your own uniform draw for each sample. By default the draw
                follows from the output, so that the same input gets the same set.
        """
        table = self._new_rows(x)
        count, rank = row_count(table), self._rank(row_count(self._x), alpha)
        fit = self._predictor.predictor
        if self._exact and isinstance(fit, RidgeFit):
            ends = exact_intervals(fit, table, rank)
            ends = self._room.around(ends, ends.new_zeros(len(ends)))
            return on_device_of(x, self._finished(ends, self._float64))
        self._allow(
            count * len(self._grid),
            "fewer candidates, CVPlus, JackknifePlus, SplitConformal, and Ridge as the learner",
        )
        beaten = torch.zeros(count, len(self._grid), dtype=torch.long)
        draws = None if u is None or not self.score.randomized else read_draws(u, beaten)
        if rank <= row_count(self._x):
            for row in self._with_progress(range(count), "row"):
                draw = None if draws is None else float(draws[row])
                beaten[row] = self._beaten(take(table, torch.tensor([row])), draw)
        if self._regression:
            return on_device_of(x, self._finished(self._hull(beaten, rank), self._float64))
        sets = torch.zeros(count, self._classes, dtype=torch.bool)
        sets[:, self._grid.long()] = beaten < rank
        return on_device_of(x, sets)

    def _beaten(self, new_row: Table, draw: float | None) -> Tensor:
        """For each candidate, how many training rows score lower than the new row does."""
        n = row_count(self._x)
        # The order is as good as random over data sets, and yet the same for the same input.
        order = shuffled(n + 1, self.seed, f"{as_text(new_row)} {as_text(self._y)}")
        place = int(order.argmax())
        x = take(append(self._x, new_row), order)
        known = as_tensor(self._y, "y")
        counts = []
        for label in self._grid.to(known.device):
            target = torch.cat([known, label.reshape(1, *known.shape[1:])])[order]
            y = on_device_of(self._y, target) if isinstance(self._y, Tensor) else target.numpy()
            output = self._train(x, y, None if self._regression else self._classes)(x)
            if output[place].isnan().any():
                return torch.zeros(len(self._grid), dtype=torch.long)  # rule nothing out
            u = self.score._inputs(output, None)[1]
            if draw is not None:
                u = Samples(order, output, target.to(output.device)).uniforms(
                    self.seed, "calibrate"
                )
                u[place] = draw
            scores = self.score(output, target, u)
            if self._one_class:
                own = self._entries(output[place, None], draw)[0, int(label)]
            else:
                band = self._band(output[place, None])
                own = with_tolerance(scores[place]) - (self._room.at(band.size()) / band.scale)[0]
            lower = (scores < own).index_fill(0, torch.tensor([place], device=scores.device), False)
            counts.append(int(lower.sum(dim=0).max()))
        return torch.tensor(counts)

    def _hull(self, beaten: Tensor, rank: int) -> Tensor:
        accepted = beaten < rank
        missed = ~accepted.any(dim=1)
        if missed.any():
            warn(
                f"For {int(missed.sum())} of {len(missed)} samples no candidate was accepted, so "
                "the region lies between or beyond the grid's points, and the interval is "
                "infinite. Pass finer or wider candidates."
            )
        touching = accepted[:, 0] | accepted[:, -1]
        if touching.any() and rank <= row_count(self._x):
            warn(
                f"For {int(touching.sum())} of {len(touching)} samples the region touches the "
                f"grid's end ({float(self._grid[0]):g} to {float(self._grid[-1]):g}), so that side "
                "of the interval is infinite. Pass wider candidates."
            )
        ends = torch.tensor([-math.inf, *self._grid.tolist(), math.inf], dtype=torch.float64)
        first = accepted.long().argmax(dim=1)
        last = len(self._grid) - 1 - accepted.flip(1).long().argmax(dim=1)
        return torch.stack([ends[first], ends[last + 2]], dim=1)
