"""The calibration curve, and how it is drawn."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from torch import Tensor

from .._inputs.arguments import check_choice, check_integer
from .._inputs.values import check_not_empty
from .._torch.tensors import ArrayLike
from .base import MOST_CELLS
from .drawing import chance_band, plain_legend
from .forecasts import Forecasts, bin_sums, equal_mass_edges, equal_width_edges

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FEW_ROWS = 10


class Curve(NamedTuple):
    """For each bin that has samples: the observed rate, the mean prediction and the count.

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
        """From ``(3, B)`` counts, sums of stated probabilities and sums of outcomes."""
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
    """Observed rate against predicted probability, of the positive class or the top label.

    It equals scikit-learn's, whose ``"uniform"`` is ``"width"`` here and ``"quantile"`` ``"mass"``.

    Args:
        preds: Probabilities: ``(N, K, ...)``, or ``(N,)`` for the positive class.
        target: The truth for each sample.
        n_bins: The number of bins.
        binning: ``"width"`` for bins of equal width, or ``"mass"`` for equal counts.
        from_logits: The predictions are logits, and not probabilities.
        multilabel: Each value is a label of its own, under a sigmoid.
        ignore_index: A target value that marks what to leave out.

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
    return Curve.from_sums(bin_sums(stated[:, None], outcomes[:, None], edges)[:, 0])


def draw_curves(ax: "Axes", curves: Mapping[str, Curve]) -> None:
    """A reliability diagram, with the share of rows in each bin along the bottom."""
    shares = ax.twinx()
    ax.set_zorder(shares.get_zorder() + 1)
    ax.patch.set_visible(False)
    entries: list[tuple[Any, str]] = [
        (ax.plot([0, 1], [0, 1], "--", color="0.4", linewidth=1)[0], "perfect calibration")
    ]
    tallest, width, sparse = 0.0, 0.04 / len(curves), False
    for place, (name, curve) in enumerate(curves.items()):
        observed, predicted, counts = (column.cpu().numpy() for column in curve)
        colour = f"C{place}"
        # A bin of a few rows lands anywhere, and would draw the eye from those that count.
        full = counts >= min(_FEW_ROWS, counts.max())
        line = ax.plot(predicted[full], observed[full], "o-", color=colour, markersize=4)[0]
        entries.append(
            (line, f"{name} (ECE {abs(observed - predicted) @ counts / counts.sum():.3f})")
        )
        limits = chance_band(counts[full], predicted[full])
        ax.fill_between(predicted[full], *limits, color=colour, alpha=0.13, linewidth=0)
        ax.scatter(
            predicted[~full], observed[~full], 9, colour, marker="x", linewidths=0.7, alpha=0.45
        )
        sparse |= not full.all()
        offset = (place - (len(curves) - 1) / 2) * width
        shares.bar(predicted + offset, counts / counts.sum(), width, color=colour, alpha=0.55)
        tallest = max(tallest, counts.max() / counts.sum())
    shares.set_ylim(0, 4.5 * tallest)
    shares.set_yticks([0, tallest], ["0%", f"{tallest:.0%}"])
    shares.set_ylabel("share of samples", loc="bottom")
    ax.set(
        xlim=(-0.03, 1.03),
        ylim=(-0.03, 1.03),
        xlabel="predicted probability",
        ylabel="observed rate",
    )
    band = ax.fill_between([], [], color="0.5", alpha=0.25, linewidth=0)
    entries.append((band, "95% range if calibrated, in each colour"))
    if sparse:
        entries.append(
            (ax.scatter([], [], 9, "0.4", marker="x"), f"a bin of under {_FEW_ROWS} samples")
        )
    plain_legend(ax, entries)
