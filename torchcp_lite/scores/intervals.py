"""Scores for regression, whose regions are intervals."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, cast

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._errors import refuse_or_warn, warn
from .._inputs.arguments import check_choice, check_rate
from .._inputs.logit_checks import all_look_wrong
from .._tasks.base import Task
from .._tasks.regression import Regression
from .._torch.private import constant_when_compiled
from .._torch.tensors import per_sample
from .bands import Band, Bounds, RegressionScore, Side, in_columns_by_unit

_SWAPPED = (
    "The output's lower quantile is above its upper one in most samples, but CQR expects (lower, "
    "upper). If the columns are swapped, pass output.flip(-1); for a mean and a spread, use "
    "ScaledResidual(). If quantiles just cross, pass output.sort(-1).values."
)
# The samples that it takes to refuse columns that seem swapped, and for CQR to warn of them.
_FEWEST_TO_BE_SURE = 20
_FEWEST_TO_WARN = 8
# The floor of a scaled band's scale: a share of its edges' size, plus a constant for edges of 0.
_LEAST_RELATIVE_SCALE = 1e-6
_LEAST_SCALE = 1e-12


class Residual(RegressionScore):
    """The score for intervals of one width: the absolute error of the prediction.

    The model's output has the same shape as the target.

    Args:
        symmetric: If False, each end of the interval gets its own threshold, and is missed at most
            alpha / 2 of the time.
        joint: For a model with several targets, guarantee that all of them are covered at once.
        side: ``"upper"`` or ``"lower"`` gives a one-sided interval, whose other end is infinite.
        bounds: The lowest and highest possible target. Intervals are clipped to them.

    Example:
        >>> Residual().region(torch.tensor([10.0]), threshold=2.0).round()
        tensor([[ 8., 12.]])

    References:
        Lei, G'Sell, Rinaldo, Tibshirani and Wasserman (2018). Distribution-Free Predictive
        Inference for Regression.
        https://arxiv.org/abs/1604.04173
    """

    def _band(self, output: Tensor) -> Band:
        return Band(output, output, torch.ones_like(output))

    def _from_model(self, output: Any) -> Any:
        if isinstance(output, Distribution):
            return output.mean
        return output

    @property
    def _is_plain_residual(self) -> bool:
        return type(self) is Residual


class ScaledResidual(RegressionScore):
    """The score for a predicted mean and standard deviation: abs(y − mean) / std.

    The model's output is ``(N, 2)`` or ``(N, D, 2)``: the mean, and then the spread.

    Args:
        spread: How the model gives the spread: as a standard deviation, a variance, or the
            logarithm of either.
        symmetric: If False, each end of the interval gets its own threshold, and is missed at most
            alpha / 2 of the time.
        joint: For a model with several targets, guarantee that all of them are covered at once.
        side: ``"upper"`` or ``"lower"`` gives a one-sided interval, whose other end is infinite.
        bounds: The lowest and highest possible target. Intervals are clipped to them.

    References:
        Papadopoulos, Gammerman and Vovk (2008). Normalized Nonconformity Measures for Regression
        Conformal Prediction.
    """

    def __init__(
        self,
        spread: Literal["std", "variance", "log_std", "log_variance"] = "std",
        *,
        symmetric: bool = True,
        joint: bool = False,
        side: Side = "both",
        bounds: Bounds = (None, None),
    ) -> None:
        super().__init__(symmetric=symmetric, joint=joint, side=side, bounds=bounds)
        self.spread = check_choice(spread, "spread", ("std", "variance", "log_std", "log_variance"))

    def _band(self, output: Tensor) -> Band:
        mean, spread = self._split_pair(output, "a mean and a spread")
        if self.spread.startswith("log_"):
            spread = spread.exp()
        if self.spread.endswith("variance"):
            spread = spread.sqrt()
        return Band(mean, mean, spread)

    def _from_model(self, output: Any) -> Any:
        if not isinstance(output, Distribution):
            return _stack_if_pair(output)
        spread = output.variance if self.spread.endswith("variance") else output.stddev
        if self.spread.startswith("log_"):
            spread = spread.log()
        return _stack_if_pair((output.mean, spread))

    def _check_outputs(self, output: Tensor, target: Tensor) -> None:
        """Object if the columns seem to be (spread, mean)."""
        mean, spread = self._split_pair(output.double(), "a mean and a spread")
        if target.numel() != mean.numel() or mean.numel() < _FEWEST_TO_BE_SURE:
            return
        truth = target.reshape(mean.shape).double()
        errors = (truth - mean).abs()
        errors_if_swapped = (truth - spread).abs()
        std_if_swapped = self.band(output.flip(-1)).scale.reshape(mean.shape)
        # The swap is beyond doubt if the second column is much nearer to the targets, and the first
        # column, read as a spread, also predicts the errors that remain.
        sure = _predicts_errors(std_if_swapped, errors_if_swapped) and bool(
            errors_if_swapped.nanmean() < errors.nanmean() / 2
        )
        # On tied targets a median alone may be 0 by chance.
        far_nearer = (
            errors_if_swapped.nanmedian() < errors.nanmedian() / 4
            and errors_if_swapped.nanmean() < 0.7 * errors.nanmean()
        )
        if sure or far_nearer:
            refuse_or_warn(
                "The output's second column is far nearer to the targets than its first, but "
                "ScaledResidual expects (mean, spread). If they are swapped, pass output.flip(-1).",
                sure=sure,
            )


class CQR(RegressionScore):
    """Conformalised quantile regression (CQR): the score for a low and a high predicted quantile.

    The model's output is ``(N, 2)`` or ``(N, D, 2)``: the lower and the upper quantile. The score
    of a target y is max(lower − y, y − upper). So a positive threshold moves both ends outwards,
    and a negative one moves them inwards.

    Args:
        symmetric: If False, each end of the interval gets its own threshold, and is missed at most
            alpha / 2 of the time.
        joint: For a model with several targets, guarantee that all of them are covered at once.
        side: ``"upper"`` or ``"lower"`` gives a one-sided interval, whose other end is infinite.
        bounds: The lowest and highest possible target. Intervals are clipped to them.
        scaled: Widen each interval in proportion to its width, instead of by a fixed amount. The
            score is then divided by (upper − lower) / 2.
        quantiles: For a model with many quantiles, which ones lie along the output's last axis,
            such as ``[0.05, 0.25, 0.5, 0.75, 0.95]``. The two nearest to the rule's alpha / 2 and 1
            − alpha / 2 are used; with ``side``, those nearest to alpha and 1 − alpha. Passing a
            different ``alpha`` when predicting does not change that pair.

    Example:
        >>> CQR().region(torch.tensor([[1.0, 5.0]]), threshold=-1.0).round()
        tensor([[2., 4.]])

    References:
        Romano, Patterson and Candès (2019). Conformalized Quantile Regression.
        https://arxiv.org/abs/1905.03222
    """

    _reads_quantiles = True
    # The defaults, for a pickle that lacks these settings.
    scaled = False
    quantiles: list[float] | None = None
    #: The miss rate that picks the pair of ``quantiles``. A rule sets its own, in a copy.
    _alpha = 0.1

    def __init__(
        self,
        symmetric: bool = True,
        *,
        joint: bool = False,
        side: Side = "both",
        bounds: Bounds = (None, None),
        scaled: bool = False,
        quantiles: Sequence[float] | None = None,
    ) -> None:
        super().__init__(symmetric=symmetric, joint=joint, side=side, bounds=bounds)
        self.scaled = bool(scaled)
        if quantiles is not None:
            self.quantiles = _read_levels(quantiles)

    def _at_alpha(self, alpha: float) -> "CQR":
        if self.quantiles is None:
            return self
        score = copy.deepcopy(self)
        score._alpha = alpha
        return score

    def _prediction_task(self, ignore_index: int | None = None) -> Task:
        task = cast("Regression", super()._prediction_task(ignore_index))
        if self.quantiles is None:
            return task
        return replace(task, most_outputs=len(self.quantiles))

    def _band(self, output: Tensor) -> Band:
        lower, upper = self._pair(output)
        if not self.scaled:
            return Band(lower, upper, torch.ones_like(lower))
        # A band without width must be able to grow too, or no threshold would cover its truth.
        floor = _LEAST_RELATIVE_SCALE * torch.maximum(lower.abs(), upper.abs()) + _LEAST_SCALE
        return Band(lower, upper, torch.maximum((upper - lower).abs() / 2, floor))

    def _pair(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Give the lower and the upper quantile."""
        if self.quantiles is None:
            return self._split_pair(output, "a lower and an upper quantile")
        n_levels = len(self.quantiles)
        if output.ndim < 2 or output.shape[-1] != n_levels:
            raise ValueError(
                f"CQR has {n_levels} quantiles, and so expects an output of shape (N, {n_levels}) "
                f"or (N, D, {n_levels}), but got {tuple(output.shape)}. List the level of each "
                "entry of the last axis; if they lie along another, pass output.movedim(axis, -1)."
            )
        tail = self._alpha / 2 if self.side == "both" else self._alpha
        lower, upper = _nearest_pair(self.quantiles, tail)
        return output[..., lower], output[..., upper]

    def _from_model(self, output: Any) -> Any:
        return _stack_if_pair(output)

    def _check_outputs(self, output: Tensor, target: Tensor) -> None:
        """Object if the columns seem to be (upper, lower)."""
        band = self.band(output)
        if len(output) < _FEWEST_TO_WARN or target.numel() != band.lower.numel():
            return
        lower, upper, truth = in_columns_by_unit(band, target)
        share_crossed = (lower > upper).double().mean(dim=0)
        if not (share_crossed > 0.75).any():
            return
        # A poor model's quantiles may cross too, which only earns a warning. They are refused if,
        # once swapped, they make a plausible band around the targets.
        n_between = ((upper <= truth) & (truth <= lower)).sum(dim=0)
        coverage_if_swapped = n_between / (~truth.isnan()).sum(dim=0)
        width_if_swapped = (lower - upper).mean(dim=0)
        error_of_middle = (truth - (lower + upper) / 2).abs().nanmean(dim=0)
        is_swapped_band = (
            (share_crossed > 0.9)
            & (coverage_if_swapped > 0.3)
            & (width_if_swapped > error_of_middle / 4)
        )
        sure = len(output) >= _FEWEST_TO_BE_SURE and bool(is_swapped_band.any())
        refuse_or_warn(_SWAPPED, sure=sure)

    def _suspect_samples(self, output: Tensor) -> Tensor:
        lower, upper, _ = self.band(output)
        return per_sample(lower > upper).any(dim=1)

    def _warn_if_suspect(self, output: Tensor, usual_share: float | None) -> None:
        if all_look_wrong(output, usual_share, self._suspect_samples):
            warn(_SWAPPED)


def _read_levels(quantiles: Any) -> list[float]:
    """Check the argument ``quantiles``, and give it as plain numbers."""
    levels = []
    if hasattr(quantiles, "__len__") and not isinstance(quantiles, str):
        levels = [check_rate(level, "Each of quantiles") for level in quantiles]
    if len(levels) < 2 or len(set(levels)) < len(levels):
        raise ValueError(
            f"quantiles is {quantiles!r}; expected two or more distinct levels, one for each entry "
            "of the output's last axis, such as [0.05, 0.5, 0.95]."
        )
    return levels


@constant_when_compiled
def _nearest_pair(levels: list[float], tail: float) -> tuple[int, int]:
    """Find the levels nearest to ``tail`` and to 1 − ``tail``; of two as near, the outer."""
    rising = sorted(levels)
    lower = min(rising[:-1], key=lambda level: round(abs(level - tail), 6))
    higher = [level for level in reversed(rising) if level > lower]
    upper = min(higher, key=lambda level: round(abs(1 - level - tail), 6))
    return levels.index(lower), levels.index(upper)


def _stack_if_pair(output: Any) -> Any:
    """Stack a pair of tensors of one shape along a last axis, and leave anything else as it is."""
    if not isinstance(output, (tuple, list)) or len(output) != 2:
        return output
    first, second = output
    if isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape:
        return torch.stack([first, second], dim=-1)
    return output


def _predicts_errors(std: Tensor, errors: Tensor) -> bool:
    """Tell whether ``std`` has the errors' size, and fits them about as well as a constant."""
    mean_square = (errors / std).square().nanmean()
    # This is the Gaussian log loss under `std`, less that under one std for all samples. If any std
    # is negative it is NaN, and the result is False.
    excess_loss = std.log().mean() + (mean_square / errors.square().nanmean()).log() / 2
    return bool(0.1 < mean_square < 10 and excess_loss < 0.1)
