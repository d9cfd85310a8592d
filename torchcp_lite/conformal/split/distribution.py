"""Conformal predictive distributions: every quantile and level from one fit.

Any score's output is turned into pairs of a location and a scale. An inner ``SplitConformal``,
``split``, keeps the sorted residuals (y − location) / scale in two cells of its ``ScoreCells``:
negated for the lower tail, and as they are for the upper.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..._inputs.samples import Samples, SampleStatistics
from ..._inputs.values import read_draws
from ..._math.ties import relative_error
from ..._tasks.base import Measure
from ..._torch.tensors import ArrayLike, on_device_of
from ...scores import RegressionScore, ScaledResidual, Score
from ..base import Rule
from ..claims import Claim
from .predictive import PredictiveDistribution
from .rule import SplitConformal

#: The floor of a scale until the fit has learnt ``least_scale``. It keeps the residuals finite.
_TINY_SCALE = 1e-30
#: The floor of a scale is about this share of the mean scale.
_FLOOR_SHARE = 1 / 8


class ConformalDistribution(Rule):
    """Give each sample a whole predictive distribution, from a regressor's calibration errors.

    A new sample's distribution consists of its prediction plus each of the n calibration errors.
    With ``ScaledResidual`` or ``CQR``, the errors are rescaled to that sample's predicted spread.
    :meth:`distribution` returns it, and calling the rule returns its central interval, which misses
    at most α / 2 on each side.

    For exchangeable samples whose errors do not tie, a share q of the targets lies below their
    predicted q-quantile. That holds to within 1 / (n + 1), on average over calibration sets. For
    ties, see the distribution's ``icdf``. Exported models, such as ONNX files, give only the
    intervals.

    With ``CQR``, a spread is never taken to be less than about an eighth of the mean spread in the
    calibration set, rounded down to a power of two. The rounding keeps that minimum from depending
    on any one sample, which the guarantee needs. In the rare case that the mean spread lies right
    at a power of two, the guarantee is only approximate.

    Args:
        score: ``Residual()`` for a point prediction, ``ScaledResidual()`` for a mean and a standard
            deviation, or ``CQR()`` for two quantiles or a head. For ``CQR``, the spread is half the
            distance between the quantiles.
        alpha: The share of samples that the central interval may miss.
        seed: The seed for the random choices in ``fit``.
        ignore_nan: Calibrate each target on the samples where it is not NaN.

    Example:
        >>> from torchcp_lite import Residual
        >>> rule = ConformalDistribution(Residual()).fit(torch.zeros(19), torch.arange(1.0, 20))
        >>> rule.distribution(torch.zeros(1)).icdf(0.75)
        tensor([15.0000])

    References:
        Vovk, Petej, Nouretdinov, Manokhin and Gammerman (2019). Computationally efficient versions
        of conformal predictive distributions. It builds on work by Vovk, Shen, Manokhin and Xie.
        https://arxiv.org/abs/1911.00941
    """

    _gives_distributions = True
    _accepts_groups = True
    score: RegressionScore
    #: For a score that reads quantiles, the floor of each target's scale.
    least_scale: Tensor
    #: The typical size of the outputs, which sets the tolerance for ties.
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
        signed_residual = ScaledResidual(symmetric=False, bounds=score.bounds)
        self.split = SplitConformal(signed_residual, seed=self.seed, ignore_nan=ignore_nan)
        self.split.alpha = self.alpha  # set afterwards, so that it is not checked a second time

    @property
    def groups(self) -> list[int] | list[str]:
        """The groups seen at ``fit``."""
        return self.split.groups

    @property
    def threshold(self) -> Tensor:
        """How far the central interval reaches below and above the prediction.

        For ``ScaledResidual`` and ``CQR``, these distances are in units of the predicted spread.
        """
        return self.split.threshold

    @property
    def _takes_groups(self) -> bool:
        return self.split._takes_groups

    def _guarantee(self) -> str:
        return self.split._guarantee()

    def _claims(self) -> list[Claim]:
        return self.split._claims()

    def measures(self) -> dict[str, Measure]:
        from ...metrics.distributions import distribution_measures

        return {**super().measures(), **distribution_measures(self.ignore_nan)}

    def _location_and_scale(self, output: Tensor, least_scale: Tensor | None = None) -> Tensor:
        """Give each target's location and scale, on a last axis of size 2.

        ``least_scale`` takes the place of the floor that the fit has learnt.
        """
        lower, upper, scale = self.score.band(output)
        if self.score._reads_quantiles:
            if least_scale is None:
                least_scale = self.least_scale
            scale = ((upper - lower).abs() / 2).maximum(least_scale.to(output.device))
        pairs = torch.stack([(lower + upper) / 2, scale], dim=-1)
        # The tolerance for ties follows from the dtype, so a rounded output must not give float64.
        if output.is_floating_point() and output.dtype != torch.float64:
            return pairs.float()
        return pairs

    def _summarise(self, samples: Samples) -> dict[str, Tensor]:
        tiny_scale = torch.tensor(_TINY_SCALE, dtype=torch.float64)
        pairs = self._location_and_scale(samples.output, tiny_scale)
        # Number the samples from 0. Our caller turns the number in an error into that in the
        # calibration set, and that must happen only once.
        as_pairs = replace(samples, output=pairs, index=torch.arange(len(samples)))
        columns = self.split._calibration_scores(as_pairs).columns
        return {**columns, "scales": pairs[..., 1].double()}

    def _calibrate(self, statistics: SampleStatistics) -> None:
        if self.score._reads_quantiles:
            scales = statistics["scales"]
            self.store(least_scale=_scale_floor(scales))
            # The residuals were divided by scales without that floor.
            correction = scales / scales.maximum(self.least_scale)
            scores = statistics["scores"] * correction[..., None]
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
        """Return each sample's central interval.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            groups: Each sample's group, if ``fit`` had groups.
            weights: Each sample's weight, if ``fit`` had weights.
            alpha: A different miss rate for this call. It needs no new fit.
            u: Other rules take random numbers here. Intervals do not use them.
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
        """Return a ``PredictiveDistribution``, with a batch shape of ``(N,)`` or ``(N, D)``.

        Args:
            output: The model's outputs, in the form that ``fit`` took.
            groups: Each sample's group, if ``fit`` had groups.
            weights: Each sample's weight, if ``fit`` had weights.
            u: Optional, and seldom needed: a random number between 0 and 1 for each sample. See
                ``PredictiveDistribution`` for how its ``cdf`` uses them.
        """
        pairs = self._location_and_scale(self._read(output))
        cell, sample_weights = self.split._target_cells(pairs, groups, weights)
        location, scale = pairs.double().unbind(dim=-1)
        draws = None
        if u is not None:
            draws = read_draws(u, pairs)
        like = pairs[:0]  # it only carries the dtype and the device of the results
        if self.fit_metadata["float64"]:
            like = like.double()
        distribution = PredictiveDistribution(
            cells=self.split.cells._shallow_copy(),  # a later fit must leave this one alone
            cell_pairs=cell,
            band=(location, scale),
            rounding=(relative_error(pairs.dtype), self.output_size),
            weights=sample_weights,
            u=draws,
            like=on_device_of(output, like),
        )
        if self._is_transformed:
            return distribution
        return distribution.in_units(self.score._clipped)


def _scale_floor(scales: Tensor) -> Tensor:
    """Give the least scale for each target, from the ``scales`` of the calibration samples.

    Without a floor, a miss where the two quantiles are equal would be a huge residual, and go into
    the distribution of every new sample. As a power of two the floor seldom depends on any one
    sample, which keeps the samples exchangeable. It is 1 where a target's quantiles never differ.
    """
    mean_scale = scales.nanmean(dim=0)
    power_of_two = (_FLOOR_SHARE * mean_scale).log2().floor().exp2()
    return power_of_two.where(mean_scale > 2 * _TINY_SCALE, 1)
