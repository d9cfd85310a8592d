"""Conformal predictive distributions: every quantile and level from one fit."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from ..._inputs.samples import Samples, SampleStatistics
from ..._inputs.values import read_draws
from ..._math.ties import relative_error
from ..._tasks.base import Measure
from ..._torch.tensors import ArrayLike, on_device_of
from ...scores import RegressionScore, ScaledResidual, Score
from ..base import TRANSFORMED, Rule
from .predictive import PredictiveDistribution
from .rule import SplitConformal

_TINY = 1e-30
_LEAST_SHARE = 1 / 8  # of the mean half width


class ConformalDistribution(Rule):
    """Split conformal predictive distribution: P(y ≤ t), any quantile and any level from one fit.

    Vovk, Shen, Manokhin and Xie, in the split form of Vovk, Petej, Nouretdinov, Manokhin and
    Gammerman (2019). The held-out residuals (y − location) / scale give each new sample a
    distribution, whose CDF at the truth is uniform if samples are exchangeable. Calling the rule
    gives the central interval, with at most α / 2 in each tail.

    The CDF is uniform to within 1 / (n + 1), and exactly so with draws ``u``. ``icdf`` errs
    outwards, and is infinite within 1 / (n + 1) of 0 and 1. There is no ``log_prob``, and exports
    hold only the intervals. With ``CQR``, the scale has a floor that comes from the calibration
    set's own outputs, so the guarantee is exact only as far as no single sample changes it.

    References:
        Computationally efficient versions of conformal predictive distributions
        https://arxiv.org/abs/1911.00941

    Args:
        score: ``Residual()`` for a point, ``ScaledResidual()`` for a mean and a spread, or
            ``CQR()`` for two quantiles or a head, whose half width is then the scale.
        alpha: The share of samples that the central interval may miss.
        seed: For any split of the calibration samples.
        ignore_nan: Calibrate each target on the samples where it is not NaN.

    Example:
        >>> from torchcp_lite import Residual
        >>> rule = ConformalDistribution(Residual()).fit(torch.zeros(19), torch.arange(1.0, 20))
        >>> rule.distribution(torch.zeros(1)).icdf(0.75)
        tensor([15.0000])
    """

    _gives_distributions = True
    score: RegressionScore
    least_scale: Tensor
    output_size: Tensor

    def __init__(
        self, score: Score, alpha: float = 0.1, *, seed: int = 0, ignore_nan: bool = False
    ) -> None:
        super().__init__(score, alpha, seed)
        if not isinstance(score, RegressionScore):
            raise ValueError(
                f"ConformalDistribution is for regression, but got {type(score).__name__}. Use "
                "Residual(), ScaledResidual() or CQR(); for classes, a calibrator."
            )
        if score.side != "both" or not score._covers_by_own_score:
            raise ValueError(
                "ConformalDistribution gives each target a whole distribution, so it takes no "
                "score with side=, joint=True or a region of its own. For one bound, use icdf."
            )
        self._set_ignore_nan_by_target(ignore_nan)
        signed = ScaledResidual(symmetric=False, bounds=score.bounds)
        self.split = SplitConformal(signed, seed=self.seed, ignore_nan=ignore_nan)
        self.split.alpha = self.alpha  # it was checked above

    @property
    def groups(self) -> list[int] | list[str]:
        """The groups seen at ``fit``."""
        return self.split.groups

    @property
    def threshold(self) -> Tensor:
        """How many scales the central interval reaches below and above the location."""
        return self.split.threshold

    @property
    def _takes_groups(self) -> bool:
        return self.split._takes_groups

    def measures(self) -> dict[str, Measure]:
        from ...metrics.distributions import distribution_measures

        return {**super().measures(), **distribution_measures(self.ignore_nan)}

    def _location_and_scale(self, output: Tensor, least: Tensor | None = None) -> Tensor:
        lower, upper, scale = self.score.band(output)
        if self.score._reads_quantiles:
            least = self.least_scale if least is None else least
            scale = ((upper - lower).abs() / 2).maximum(least.to(output.device))
        exact = output.dtype == torch.float64 or not output.is_floating_point()
        pair = torch.stack([(lower + upper) / 2, scale], dim=-1)
        return pair if exact else pair.float()

    def _summarise(self, rows: Samples) -> dict[str, Tensor]:
        pairs = self._location_and_scale(rows.output, torch.tensor(_TINY, dtype=torch.float64))
        local = replace(rows, output=pairs, index=torch.arange(len(rows)))
        return {**self.split._calibration_scores(local).columns, "scales": pairs[..., 1].double()}

    def _calibrate(self, statistics: SampleStatistics) -> None:
        if self.score._reads_quantiles:
            # A miss of a band without a width would be a huge residual for all other rows. As a
            # power of two the floor seldom depends on any one row, which keeps them exchangeable.
            scales = statistics["scales"]
            mean = scales.nanmean(dim=0)
            self.store(
                least_scale=(_LEAST_SHARE * mean).log2().floor().exp2().where(mean > 2 * _TINY, 1)
            )
            scores = statistics["scores"] * (scales / scales.maximum(self.least_scale))[..., None]
            statistics = replace(statistics, columns={**statistics.columns, "scores": scores})
        self.split.calibrate(statistics)

    def forward(
        self,
        output: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        alpha: float | None = None,
        u: ArrayLike | None = None,
    ) -> Tensor:
        """The central intervals. ``groups`` and ``weights`` are needed if ``fit`` had them.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            groups: Each sample's group, if ``fit`` had groups.
            weights: Each sample's weight, if ``fit`` had weights.
            alpha: Another miss rate than the fitted one. It needs no new fit.
            u: It has no effect on intervals.
        """
        pairs = self._location_and_scale(self._read(output))
        return on_device_of(output, self.split(pairs, groups=groups, weights=weights, alpha=alpha))

    def distribution(
        self,
        output: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        u: ArrayLike | None = None,
    ) -> PredictiveDistribution:
        """With ``cdf``, ``icdf`` and ``sample``, and a batch shape of ``(N,)`` or ``(N, D)``.

        ``u`` is a uniform draw for each sample, with which ``cdf`` breaks ties.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            groups: Each sample's group, if ``fit`` had groups.
            weights: Each sample's weight, if ``fit`` had weights.
            u: A uniform draw for each sample, with which ``cdf`` breaks ties.
        """
        pairs = self._location_and_scale(self._read(output))
        cell, own_weights = self.split._cells_of_rows(pairs, groups, weights)
        cells = self.split.cells._shallow_copy()  # a later fit must leave this distribution alone
        like = pairs[:0].double() if self.fit_metadata["float64"] else pairs[:0]
        found = PredictiveDistribution(
            cells,
            cell,
            cast("tuple[Tensor, Tensor]", pairs.double().unbind(dim=-1)),
            (relative_error(pairs.dtype), self.output_size),
            own_weights,
            None if u is None else read_draws(u, pairs),
            on_device_of(output, like),
        )
        return found if TRANSFORMED in self.fit_metadata else found.in_units(self.score._clipped)
