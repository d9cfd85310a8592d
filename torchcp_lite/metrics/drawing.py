"""Small things that every figure needs. matplotlib is imported only when one is drawn."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._math.isotonic import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Text properties under which ``$`` and ``_`` in users' names are drawn as they are.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_axes(ax: "Axes | None", size: tuple[float, float] = (5.5, 4.2)) -> "Axes":
    """``ax``, or else the axes of a new pyplot figure."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from error
    return pyplot.subplots(figsize=size, layout="constrained")[1]


def plain_legend(ax: "Axes", entries: Sequence[tuple[Any, str]]) -> None:
    """Add a legend whose labels are plain text, under the axes, where it hides no data."""
    from matplotlib.transforms import offset_copy

    below = offset_copy(ax.transAxes, ax.get_figure(), y=-36 if ax.axison else 0, units="points")  # type: ignore[arg-type]
    legend = ax.legend(
        [artist for artist, _ in entries],
        ["."] * len(entries),
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=below,
        ncols=2,
        fontsize="small",
        frameon=False,
    )
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=str(label), **PLAIN)


def chance_band(counts: Any, rates: Any, calibration_rows: Any = None) -> tuple[Floats, Floats]:
    """The central 95% of the observed rate in ``counts`` rows, if the true rate is ``rates``.

    A threshold from a finite calibration set makes the true rate itself Beta-distributed.
    """
    from scipy.stats import betabinom, binom

    rates = np.clip(rates, 1e-12, 1 - 1e-12)
    if calibration_rows is None:
        law: Any = binom(counts, rates)
    else:
        slots = np.asarray(calibration_rows) + 1
        rank = np.ceil(slots * rates - 1e-9)  # at the last slot the threshold is infinite
        law = betabinom(counts, rank, np.maximum(slots - rank, 1e-9))
    return law.ppf(0.025) / counts, law.ppf(0.975) / counts
