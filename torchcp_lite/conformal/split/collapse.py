"""Noticing that a negative CQR threshold shrinks a model's narrow bands to points."""

import bisect
from collections.abc import Callable

from torch import Tensor

from ..._errors import warn
from ..._torch.tensors import is_tracing, per_sample
from ...scores import RegressionScore, Score

_SHARE, _FEWEST_ROWS = 0.05, 5
_LEVELS = [step / 100 for step in range(1, 100)]


def band_widths(score: Score, output: Tensor) -> Tensor | None:
    """``(N, D)``, for a score whose thresholds move both ends of the model's quantiles."""
    if not (isinstance(score, RegressionScore) and score._reads_quantiles):
        return None
    lower, upper, scale = score.band(output)
    return per_sample((upper - lower) / scale) if score.side == "both" and not score.joint else None


def collapsing_alpha(widths: Tensor, thresholds: Callable[[float], Tensor], alpha: float) -> float:
    """About the least level at which many rows lose their width; 1 if there is none."""

    def collapses(level: float) -> bool:
        growth = 2 * thresholds(level).reshape(*widths.shape, -1).mean(dim=-1)
        # Short of rounding: a band that shrinks to just its truth still covers it.
        rows = ((widths > 0) & (1.001 * widths + growth < 0)).sum(dim=0)
        return int(rows.max()) >= max(_FEWEST_ROWS, _SHARE * len(widths))

    levels = sorted([*_LEVELS, alpha])
    return [*levels, 1.0][bisect.bisect_left(levels, True, key=collapses)]


def warn_if_collapsing(alpha: float, least: float) -> None:
    """``least`` is what :func:`collapsing_alpha` gave."""
    if alpha >= least and not is_tracing():
        warn(
            f"At alpha={alpha} the model's quantiles are so much too wide that CQR shrinks the "
            f"narrowest bands to a point, in {_SHARE:.0%} of the samples or more. Coverage holds "
            "on average, but is nil there. Use ConformalDistribution(CQR()), or the quantiles "
            f"{alpha / 2:g} and {1 - alpha / 2:g}."
        )
