"""Charts of predicted probabilities."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._inputs.arguments import check_rate
from .._torch.tensors import ArrayLike
from ..metrics import (
    aurc,
    calibration_curve,
    risk_coverage_curve,
)
from ..metrics.curve import draw_curves
from ..metrics.drawing import new_axes
from ..metrics.selective import draw_risk_coverage

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_reliability(
    prediction: ArrayLike | Mapping[str, ArrayLike],
    target: ArrayLike,
    *,
    ax: "Axes | None" = None,
    **options: Any,
) -> "Axes":
    """A reliability diagram, with the histogram of predictions and the band that noise explains.

    Args:
        prediction: Probabilities, or several by name: ``{"before": ..., "after": ...}``.
        target: The labels.
        ax: Where to draw.
        options: For ``calibration_curve``: ``n_bins``, ``binning``, ``from_logits`` and so on.
    """
    named = prediction if isinstance(prediction, Mapping) else {"model": prediction}
    curves = {name: calibration_curve(values, target, **options) for name, values in named.items()}
    ax = new_axes(ax, (5.5, 5))
    draw_curves(ax, curves)
    return ax


def plot_risk_coverage(
    prediction: ArrayLike | Mapping[str, ArrayLike],
    target: ArrayLike,
    *,
    alpha: float | None = None,
    ax: "Axes | None" = None,
    **options: Any,
) -> "Axes":
    """The error among the surest samples, against their share; each curve with its AURC.

    Args:
        prediction: Probabilities, or several by name.
        target: The labels.
        alpha: An error to draw as the limit.
        ax: Where to draw.
        options: For ``risk_coverage_curve``: ``from_logits``, ``multilabel``, ``ignore_index``.
    """
    curves = {}
    named = prediction if isinstance(prediction, Mapping) else {"model": prediction}
    for name, values in named.items():
        coverage, risk, _ = risk_coverage_curve(values, target, **options)
        curves[f"{name} (AURC {aurc(values, target, **options):.4f})"] = coverage, risk
    limit = None if alpha is None else check_rate(alpha, "alpha")
    return draw_risk_coverage(new_axes(ax), curves, limit)
