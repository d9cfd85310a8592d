"""The calibration curve, and how it is drawn."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from torch import Tensor

from .._inputs.arguments import check_choice, check_integer
from .._inputs.values import check_not_empty
from .._torch.tensors import ArrayLike
from .base import MOST_CELLS
from .drawing import LegendEntry, chance_band, plain_legend
from .forecasts import Forecasts, bin_sums, equal_mass_edges, equal_width_edges

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: The rate in a bin with fewer samples is mostly noise, so the bin is drawn only as a faint cross.
_FEW_SAMPLES = 10
#: The width of all the curves' bars at one bin together, as a probability.
_BARS_WIDTH = 0.04
#: The axes are this many times as high as the tallest bar, which keeps the bars near the bottom.
_BARS_HEADROOM = 4.5


class Curve(NamedTuple):
    """The result of ``calibration_curve``, with one entry for each bin that has samples.

    Args:
        observed: How often the prediction came true.
        predicted: The mean probability.
        counts: The number of samples.
    """

    observed: Tensor
    predicted: Tensor
    counts: Tensor

    @classmethod
    def from_sums(cls, sums: Tensor) -> "Curve":
        """Build it from ``(3, B)`` counts, sums of stated probabilities and sums of outcomes."""
        counts, stated, outcomes = sums[:, sums[0] > 0]
        return cls(outcomes / counts, stated / counts, counts.long())


def calibration_curve(
    preds: ArrayLike,
    target: ArrayLike,
    n_bins: int = 15,
    *,
    binning: Literal["width", "mass"] = "width",
    from_logits: bool = False,
    multilabel: bool = False,
    ignore_index: int | None = None,
) -> Curve:
    """Compute the points of a reliability diagram, for the positive class or the top class.

    The result equals that of scikit-learn's function. Its strategy ``"uniform"`` is called
    ``"width"`` here, and its ``"quantile"`` is called ``"mass"``.

    Args:
        preds: Probabilities: ``(N, K, ...)``, or ``(N,)`` for the positive class.
        target: The true label or value of each sample.
        n_bins: The number of bins.
        binning: ``"width"`` for bins of equal width, or ``"mass"`` for equal counts.
        from_logits: The predictions are logits, and not probabilities.
        multilabel: True for independent yes-or-no labels, which need not sum to 1.
        ignore_index: A target value to leave out.

    Example:
        >>> calibration_curve([0.1, 0.3, 0.8, 0.9], [0, 1, 1, 1], n_bins=2).observed.tolist()
        [0.5, 1.0]
    """
    n_bins = check_integer(n_bins, "n_bins", 1, MOST_CELLS)
    forecasts = Forecasts(from_logits, multilabel, ignore_index)
    stated, outcomes = forecasts.all_pairs(forecasts.read(preds, target))
    check_not_empty(len(stated))
    if check_choice(binning, "binning", ("width", "mass")) == "mass":
        edges = equal_mass_edges(stated, n_bins)
    else:
        edges = equal_width_edges(n_bins)
    sums = bin_sums(stated[:, None], outcomes[:, None], edges)
    return Curve.from_sums(sums[:, 0])


def draw_curves(ax: "Axes", curves: Mapping[str, Curve]) -> None:
    """Draw a reliability diagram, with the share of samples in each bin along the bottom."""
    histogram_ax = ax.twinx()
    ax.set_zorder(histogram_ax.get_zorder() + 1)  # the curves lie over the bars
    ax.patch.set_visible(False)
    (diagonal,) = ax.plot([0, 1], [0, 1], "--", color="0.4", linewidth=1)
    legend: list[LegendEntry] = [(diagonal, "perfect calibration")]
    for index, (name, curve) in enumerate(curves.items()):
        legend.append(_draw_curve(ax, name, curve, colour=f"C{index}"))
    _draw_histograms(histogram_ax, list(curves.values()))
    ax.set(
        xlim=(-0.03, 1.03),
        ylim=(-0.03, 1.03),
        xlabel="predicted probability",
        ylabel="observed rate",
    )

    # These artists are empty, and serve only the legend.
    band = ax.fill_between([], [], color="0.5", alpha=0.25, linewidth=0)
    legend.append((band, "95% range if calibrated, in each colour"))
    if not all(_is_well_filled(curve).all() for curve in curves.values()):
        cross = ax.scatter([], [], s=9, c="0.4", marker="x")
        legend.append((cross, f"a bin of under {_FEW_SAMPLES} samples"))
    plain_legend(ax, legend)


def _draw_curve(ax: "Axes", name: str, curve: Curve, colour: str) -> LegendEntry:
    """Draw a line through the well-filled bins, and a cross for each of the other bins.

    A band shows where a calibrated model's line would lie 95% of the time.
    """
    observed, predicted, counts = (column.cpu().numpy() for column in curve)
    filled = _is_well_filled(curve)
    (line,) = ax.plot(predicted[filled], observed[filled], "o-", color=colour, markersize=4)
    low, high = chance_band(counts[filled], predicted[filled])
    ax.fill_between(predicted[filled], low, high, color=colour, alpha=0.13, linewidth=0)
    ax.scatter(
        predicted[~filled], observed[~filled], s=9, c=colour, marker="x", linewidths=0.7, alpha=0.45
    )
    ece = abs(observed - predicted) @ counts / counts.sum()
    return line, f"{name} (ECE {ece:.3f})"


def _is_well_filled(curve: Curve) -> Any:
    """Mark the bins that have enough samples, or the fullest bins if none has enough."""
    counts = curve.counts.cpu().numpy()
    return counts >= min(_FEW_SAMPLES, counts.max())


def _draw_histograms(ax: "Axes", curves: list[Curve]) -> None:
    """Draw a bar for each bin's share of samples, with those of several curves side by side."""
    width = _BARS_WIDTH / len(curves)
    tallest = 0.0
    for index, curve in enumerate(curves):
        counts = curve.counts.cpu().numpy()
        shares = counts / counts.sum()
        offset = (index - (len(curves) - 1) / 2) * width
        centres = curve.predicted.cpu().numpy() + offset
        ax.bar(centres, shares, width, color=f"C{index}", alpha=0.55)
        tallest = max(tallest, shares.max())
    ax.set_ylim(0, _BARS_HEADROOM * tallest)
    ax.set_yticks([0, tallest], ["0%", f"{tallest:.0%}"])
    ax.set_ylabel("share of samples", loc="bottom")
