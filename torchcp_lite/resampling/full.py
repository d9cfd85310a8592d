"""Full conformal prediction."""

import math

import torch
from torch import Tensor

from .._errors import inform, warn
from .._inputs.samples import Samples
from .._inputs.targets import needs_float64
from .._inputs.values import read_draws, refuse_non_finite
from .._math.draws import seeded_permutation
from .._math.ties import lowered_by_tolerance
from .._torch.tensors import ArrayLike, as_tensor, on_device_of
from ..scores import Score
from ..scores.custom import check_custom_score
from .base import MAX_REFITS, Learner, Outputs, Resampler, count_classes, ridge_tolerance
from .exact_full import exact_intervals
from .ridge import RidgeFit
from .tables import Table, append, as_text, count_samples, take

#: How many candidates regression tries by default.
_GRID_POINTS = 100


class FullConformal(Resampler):
    """Full conformal prediction, which needs no calibration set but retrains for every prediction.

    For each new input and each trial label, it adds that pair to the data and retrains. The label
    is in the set unless the pair's score is among the highest of all the samples' scores (the top
    10% for alpha=0.1).

    **The learner must treat all samples alike**, whatever their order. The samples are shuffled for
    each new input, so training in minibatches is fine.

    For regression, the trial labels form a grid. The interval extends to the nearest rejected grid
    point on each side. If an end of the grid is accepted, that side is infinite, with a warning.
    ``Ridge`` with ``Residual()`` is solved exactly, without a grid or retraining.

    Args:
        learner: A function ``learner(x, y)`` that trains a new model, and returns a function from
            inputs to outputs.
        score: Such as ``Residual()``, ``CQR()``, ``LAC()`` or ``APS()``.
        alpha: The miss rate.
        candidates: The labels to try. By default these are all the classes, or 100 values from
            ``y.min() - r / 2`` to ``y.max() + r / 2``, where r is the range of the targets.
        seed: The seed for shuffling, and for randomised scores.
        max_refits: A call trains once per new sample and trial label. If that is more often than
            this limit, it raises an error before it starts.
        progress: Show a progress bar in long runs.

    References:
        Vovk, Gammerman and Shafer (2005). Algorithmic Learning in a Random World.
    """

    #: Copies of the training samples, since every call refits on them.
    _x: Table
    _y: Table
    #: The model fitted to all of them.
    _predictor: Outputs
    #: The candidates, which are the labels or values to try for a new sample, in rising order.
    _grid: Tensor
    #: For classes, their number.
    _classes: int
    #: Whether the targets need float64, and so the intervals too.
    _float64: bool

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
        if not (self._is_regression or self._has_one_class_each):
            raise ValueError(
                "FullConformal needs one class or one value for each sample; use CVPlus."
            )
        is_one_sided = getattr(self.score, "side", "both") != "both"
        if is_one_sided or (self._has_closed_form and self.score.tails > 1):
            raise ValueError(
                "FullConformal takes no side=, and with Ridge no symmetric=False. Use "
                "JackknifePlus or CVPlus, which take both."
            )
        self.candidates: Tensor | None = None
        if candidates is not None:
            self.candidates = _read_candidates(candidates)
            if self._has_closed_form:
                inform("Ridge with Residual() is exact, so candidates has no effect. Leave it out.")

    def _fit(self, x: Table, y: Table, target: Tensor) -> None:
        if target.numel() != len(target):
            raise ValueError(
                f"y has shape {tuple(target.shape)}; FullConformal expects one target for each "
                "sample. Fit one for each target, or use JackknifePlus."
            )
        self._check_bounds(target)
        everything = torch.arange(len(target))
        x = take(x, everything)  # this copies them
        y = take(y, everything)
        predictor = self._train(x, y)
        output = predictor(x)
        self.score(output, target, torch.zeros(len(target)))  # only for its checks
        self.score._check_targets(output, target)
        self.score._check_outputs(output, target)
        check_custom_score(self.score, output, target)
        if self._is_regression:
            grid = self._candidate_values(target.cpu())
        else:
            grid, self._classes = self._candidate_classes(target, output)
        self._rank(len(target), None)  # warns if the samples are too few

        self._x = x
        self._y = y
        self._predictor = predictor
        self._grid = grid
        self._float64 = needs_float64(target)
        if self._has_closed_form:
            self._room = ridge_tolerance(x, target)
        else:
            self._room = self._tolerance_for(output)

    def _candidate_values(self, target: Tensor) -> Tensor:
        """Give the values to try in regression, in the targets' dtype if that is a float."""
        grid = self.candidates
        if grid is None:
            low = float(target.min())
            high = float(target.max())
            reach = (high - low) / 2  # how far the grid goes beyond the targets
            if reach == 0:
                reach = 1.0
            grid = torch.linspace(low - reach, high + reach, _GRID_POINTS, dtype=torch.float64)
        if target.is_floating_point():
            return grid.to(target.dtype)
        return grid.double()

    def _candidate_classes(self, target: Tensor, output: Tensor) -> tuple[Tensor, int]:
        """Give the classes to try, and the number of all classes."""
        if output.ndim > 2:
            raise ValueError(f"Got a dense output, {tuple(output.shape)}; use RiskControl.")
        n_output_classes = max(2, output.shape[1:].numel())  # a single logit stands for two
        labels = self.candidates
        if labels is None:
            labels = torch.arange(n_output_classes)
        if (labels != labels.long()).any() or labels.min() < 0:
            raise ValueError(f"candidates must be class indices, got {labels.tolist()}.")
        n_classes = max(n_output_classes, count_classes(labels) or 0)
        if target.dtype == torch.bool:
            return labels.long(), n_classes
        return labels.to(target.dtype), n_classes

    def predict(self, x: ArrayLike) -> Tensor:
        """The output of the model fitted to all the samples.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
        """
        table = self._read_call_input(x)
        return on_device_of(x, self._predictor(table))

    def __call__(
        self, x: ArrayLike, *, alpha: float | None = None, u: ArrayLike | None = None
    ) -> Tensor:
        """Intervals ``(N, 2)``, or bool sets ``(N, K)``.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
            alpha: A different miss rate for this call. It needs no new fit.
            u: Your own random number between 0 and 1 for each sample, for a randomised score such
                as ``APS``. By default it is a hash of the output. Other scores ignore it.
        """
        table = self._read_call_input(x)
        n_new = count_samples(table)
        rank = self._rank(count_samples(self._x), alpha)
        fit = self._predictor.predictor
        if self._has_closed_form and isinstance(fit, RidgeFit):
            intervals = exact_intervals(fit, table, rank)
            # Ridge's tolerance for ties does not depend on the outputs' size.
            intervals = self._room.widen(intervals, size=intervals.new_zeros(n_new))
            return on_device_of(x, self._finish_intervals(intervals, self._float64))

        is_accepted = self._accepted_candidates(table, rank, u)
        if self._is_regression:
            intervals = self._intervals_around(is_accepted, rank)
            return on_device_of(x, self._finish_intervals(intervals, self._float64))
        sets = torch.zeros(n_new, self._classes, dtype=torch.bool)
        sets[:, self._grid.long()] = is_accepted
        return on_device_of(x, sets)

    def _accepted_candidates(self, table: Table, rank: int, u: ArrayLike | None) -> Tensor:
        """Mark the accepted candidates, as ``(new samples, candidates)``.

        A candidate is accepted if fewer than ``rank`` training samples score lower than the new
        sample does with that candidate as its label.
        """
        n_new = count_samples(table)
        self._check_refits(
            n_new * len(self._grid),
            "fewer candidates, CVPlus, JackknifePlus, SplitConformal, and Ridge as the learner",
        )
        n_lower = torch.zeros(n_new, len(self._grid), dtype=torch.long)
        draws: list[float | None] = [None] * n_new
        if u is not None and self.score.randomized:
            draws = [float(draw) for draw in read_draws(u, n_lower)]
        if rank <= count_samples(self._x):  # otherwise every candidate is accepted, with no refit
            for index in self._with_progress(range(n_new), "row"):
                new_sample = take(table, torch.tensor([index]))
                n_lower[index] = self._refit_with_each_candidate(new_sample, draws[index])
        return n_lower < rank

    def _refit_with_each_candidate(self, new_sample: Table, draw: float | None) -> Tensor:
        """Count for each candidate the training samples that score lower than the new sample."""
        n_train = count_samples(self._x)
        # The shuffle is seeded by the data. So it is as good as random from one data set to the
        # next, and yet the same input gets the same region.
        order = seeded_permutation(
            n_train + 1, self.seed, f"{as_text(new_sample)} {as_text(self._y)}"
        )
        new_index = int(order.argmax())  # where the shuffle puts the new sample, which was last
        x = take(append(self._x, new_sample), order)
        train_target = as_tensor(self._y, "y")
        n_classes = None if self._is_regression else self._classes

        counts = []
        for label in self._grid.to(train_target.device):
            target = torch.cat([train_target, label.reshape(1, *train_target.shape[1:])])[order]
            output = self._train(x, self._for_learner(target), n_classes)(x)
            if output[new_index].isnan().any():
                return torch.zeros(len(self._grid), dtype=torch.long)  # rule nothing out
            counts.append(self._count_lower(output, target, order, new_index, draw))
        return torch.tensor(counts)

    def _for_learner(self, target: Tensor) -> Table:
        """Give targets as a tensor if ``fit`` got one, and otherwise as an array."""
        if isinstance(self._y, Tensor):
            return on_device_of(self._y, target)
        return target.numpy()

    def _count_lower(
        self, output: Tensor, target: Tensor, order: Tensor, new_index: int, draw: float | None
    ) -> int:
        """Count the samples of one refit that score lower than the new sample. Ties do not count.

        ``order`` holds each sample's index before the shuffle. ``draw`` is the caller's ``u``.
        """
        _, u = self.score._inputs(output, None)  # by default, draws follow from the outputs
        if draw is not None:
            # All samples must be treated alike, so the training samples get independent draws too.
            u = Samples(order, output, target.to(output.device)).uniforms(self.seed, "calibrate")
            u[new_index] = draw
        scores = self.score(output, target, u)

        # Lower the new sample's score by the tolerance for ties. Entry thresholds include it.
        new_output = output[new_index, None]
        if self._has_one_class_each:
            new_score = self._entry_thresholds(new_output, draw)[0, int(target[new_index])]
        else:
            band = self._regression_score.band(new_output)
            tolerance = (self._room.tie_tolerance(band.size()) / band.scale)[0]
            new_score = lowered_by_tolerance(scores[new_index]) - tolerance
        is_lower = scores < new_score
        is_lower[new_index] = False
        return int(is_lower.sum(dim=0).max())  # of two tails, either can rule the candidate out

    def _intervals_around(self, is_accepted: Tensor, rank: int) -> Tensor:
        """Give ``(N, 2)`` intervals that reach to the first rejected candidate on each side."""
        has_none = ~is_accepted.any(dim=1)
        if has_none.any():
            warn(
                f"For {int(has_none.sum())} of {len(has_none)} samples no candidate was accepted, "
                "so the region lies between or beyond the grid's points, and the interval is "
                "infinite. Pass finer or wider candidates."
            )
        touches_end = is_accepted[:, 0] | is_accepted[:, -1]
        if touches_end.any() and rank <= count_samples(self._x):  # else _rank has warned
            warn(
                f"For {int(touches_end.sum())} of {len(touches_end)} samples the region touches "
                f"the grid's end ({float(self._grid[0]):g} to {float(self._grid[-1]):g}), so that "
                "side of the interval is infinite. Pass wider candidates."
            )
        # Where none is accepted, these are the first and last candidates, and both ends infinite.
        first_accepted = is_accepted.long().argmax(dim=1)
        last_accepted = len(self._grid) - 1 - is_accepted.flip(1).long().argmax(dim=1)
        # Candidate i is at i + 1 here, so its neighbours are at i and i + 2.
        padded_grid = torch.tensor([-math.inf, *self._grid.tolist(), math.inf], dtype=torch.float64)
        return torch.stack([padded_grid[first_accepted], padded_grid[last_accepted + 2]], dim=1)


def _read_candidates(candidates: ArrayLike) -> Tensor:
    """Check a caller's candidates, and give the distinct ones in rising order."""
    values = as_tensor(candidates, "candidates").detach().cpu()
    if values.ndim != 1 or len(values) < 2:
        raise ValueError(
            f"candidates has shape {tuple(values.shape)}; expected two or more labels in "
            "a flat list, such as torch.linspace(low, high, 100)."
        )
    refuse_non_finite(values, "candidates")
    distinct: Tensor = values.unique()
    return distinct
