"""Scores for regression, whose regions are intervals."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._errors import refuse_or_warn, warn
from .._inputs.arguments import check_choice
from .._inputs.logit_checks import is_mistaken
from .._torch.tensors import per_sample
from .bands import Band, Bounds, RegressionScore, Side

_SWAPPED = (
    "The output's lower quantile is above its upper one in most samples, but CQR expects (lower, "
    "upper). If the columns are swapped, pass output.flip(-1); for a mean and a spread, use "
    "ScaledResidual(). If quantiles just cross, pass output.sort(-1).values."
)
_FEWEST_ROWS = 20


class Residual(RegressionScore):
    """The score for intervals of one width: the absolute error of the prediction.

    Lei, G'Sell, Rinaldo, Tibshirani and Wasserman (2018).

    References:
        Distribution-Free Predictive Inference for Regression
        https://arxiv.org/abs/1604.04173

    Args:
        symmetric: If False, each end gets its own threshold, and each tail at most alpha / 2.
        joint: Cover all of a sample's targets at once.
        side: ``"upper"`` or ``"lower"`` for that one bound, at the full alpha.
        bounds: The least and the most that a target can be, to clip intervals to.

    Example:
        >>> Residual().region(torch.tensor([10.0]), threshold=2.0).round()
        tensor([[ 8., 12.]])
    """

    def _band(self, output: Tensor) -> Band:
        return Band(output, output, torch.ones_like(output))

    def _from_model(self, output: Any) -> Any:
        return output.mean if isinstance(output, Distribution) else output

    @property
    def _is_plain_residual(self) -> bool:
        return type(self) is Residual


class ScaledResidual(RegressionScore):
    """The score for a predicted mean and spread: the error in units of that spread.

    The score of a target y is abs(y − mean) / std.

    Papadopoulos, Gammerman and Vovk (2008). The output is (mean, spread) along its last axis.

    Args:
        spread: What the model's second number is.
        symmetric: If False, each end gets its own threshold, and each tail at most alpha / 2.
        joint: Cover all of a sample's targets at once.
        side: ``"upper"`` or ``"lower"`` for that one bound, at the full alpha.
        bounds: The least and the most that a target can be, to clip intervals to.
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
        mean, spread = self._pair(output, "a mean and a spread")
        spread = spread.exp() if self.spread.startswith("log_") else spread
        return Band(mean, mean, spread.sqrt() if self.spread.endswith("variance") else spread)

    def _from_model(self, output: Any) -> Any:
        if isinstance(output, Distribution):
            spread = output.variance if self.spread.endswith("variance") else output.stddev
            output = output.mean, spread.log() if self.spread.startswith("log_") else spread
        return _stacked(output)

    def _inspect_outputs(self, output: Tensor, target: Tensor) -> None:
        mean, spread = self._pair(output.double(), "a mean and a spread")
        if not target.numel() == mean.numel() >= _FEWEST_ROWS:
            return
        truth = target.reshape(mean.shape).double()
        swapped, own = (truth - spread).abs(), (truth - mean).abs()
        # Beyond doubt where the first column is also the size of the second one's errors.
        scale = self.band(output.flip(-1)).scale.reshape(mean.shape)
        size = (swapped / scale).square().nanmean()
        # Its Gaussian log loss beside that of one spread for all rows; NaN if it is not positive.
        excess = scale.log().mean() + (size / swapped.square().nanmean()).log() / 2
        fits = 0.1 < size < 10 and excess < 0.1
        sure = bool(fits and swapped.nanmean() < own.nanmean() / 2)
        # On tied targets a median alone may be 0 by chance.
        nearer = (
            swapped.nanmedian() < own.nanmedian() / 4 and swapped.nanmean() < 0.7 * own.nanmean()
        )
        if sure or nearer:
            refuse_or_warn(
                "The output's second column is far nearer to the targets than its first, but "
                "ScaledResidual expects (mean, spread). If they are swapped, pass output.flip(-1).",
                sure=sure,
            )


class CQR(RegressionScore):
    """Conformalised quantile regression (CQR): the score for a low and a high quantile.

    The score of a target y is max(lower − y, y − upper).

    Romano, Patterson and Candès (2019). The threshold moves both ends of the model's own band.

    References:
        Conformalized Quantile Regression
        https://arxiv.org/abs/1905.03222

    Args:
        symmetric: If False, each end gets its own threshold, and each tail at most alpha / 2.
        joint: Cover all of a sample's targets at once.
        side: ``"upper"`` or ``"lower"`` for that one bound, at the full alpha.
        bounds: The least and the most that a target can be, to clip intervals to.

    Example:
        >>> CQR().region(torch.tensor([[1.0, 5.0]]), threshold=-1.0).round()
        tensor([[2., 4.]])
    """

    _reads_quantiles = True

    def __init__(
        self,
        symmetric: bool = True,
        *,
        joint: bool = False,
        side: Side = "both",
        bounds: Bounds = (None, None),
    ) -> None:
        super().__init__(symmetric=symmetric, joint=joint, side=side, bounds=bounds)

    def _band(self, output: Tensor) -> Band:
        lower, upper = self._pair(output, "a lower and an upper quantile")
        return Band(lower, upper, torch.ones_like(lower))

    def _from_model(self, output: Any) -> Any:
        return _stacked(output)

    def _inspect_outputs(self, output: Tensor, target: Tensor) -> None:
        lower, upper, _ = self.band(output)
        if len(output) < 8 or target.numel() != lower.numel():
            return
        shape = (len(output), -1) if lower.ndim <= 2 else (-1, 1)  # pixels are judged together
        lower, upper, truth = (v.reshape(shape).double() for v in (lower, upper, target))
        crossed = (lower > upper).double().mean(dim=0)
        if (crossed > 0.75).any():
            # A poor model's quantiles may cross too, but do not then make a band around the truth.
            between = ((upper <= truth) & (truth <= lower)).sum(dim=0) / (~truth.isnan()).sum(dim=0)
            error = (truth - (lower + upper) / 2).abs().nanmean(dim=0)
            is_band = (crossed > 0.9) & (between > 0.3) & ((lower - upper).mean(dim=0) > error / 4)
            refuse_or_warn(_SWAPPED, sure=len(output) >= _FEWEST_ROWS and bool(is_band.any()))

    def _suspect_samples(self, output: Tensor) -> Tensor:
        lower, upper, _ = self.band(output)
        return per_sample(lower > upper).any(dim=1)

    def _inspect_new(self, output: Tensor, usual_share: float | None) -> None:
        if is_mistaken(output, usual_share, self._suspect_samples):
            warn(_SWAPPED)


def _stacked(output: Any) -> Any:
    """Two tensors of one shape, along a last axis."""
    is_pair = isinstance(output, (tuple, list)) and len(output) == 2
    if is_pair and all(isinstance(x, Tensor) and x.shape == output[0].shape for x in output):
        return torch.stack(list(output), dim=-1)
    return output
