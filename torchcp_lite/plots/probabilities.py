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
    """Plot a reliability diagram and a histogram of the confidences.

    A band around the diagonal shows how far a calibrated model would deviate by chance.

    Args:
        prediction: Probabilities, or several by name: ``{"before": ..., "after": ...}``.
        target: The labels.
        ax: Where to draw.
        **options: For ``calibration_curve``: ``n_bins``, ``binning``, ``from_logits`` and so on.
    """
    curves = {
        name: calibration_curve(values, target, **options)
        for name, values in _by_name(prediction).items()
    }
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
    """Plot the error rate of the most confident samples against the share that is accepted.

    Args:
        prediction: Probabilities, or several by name.
        target: The labels.
        alpha: If given, a line is drawn at this error rate.
        ax: Where to draw.
        **options: For ``risk_coverage_curve``: ``from_logits``, ``multilabel``, ``ignore_index``.
    """
    curves = {}
    for name, values in _by_name(prediction).items():
        curve = risk_coverage_curve(values, target, **options)
        area = aurc(values, target, **options)
        curves[f"{name} (AURC {area:.4f})"] = (curve.coverage, curve.risk)
    if alpha is not None:
        alpha = check_rate(alpha, "alpha")
    return draw_risk_coverage(new_axes(ax), curves, alpha)


def _by_name(prediction: ArrayLike | Mapping[str, ArrayLike]) -> Mapping[str, ArrayLike]:
    if isinstance(prediction, Mapping):
        return prediction
    return {"model": prediction}
