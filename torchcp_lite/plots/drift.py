"""A drift monitor's evidence over its stream."""

import math
from typing import TYPE_CHECKING

from .._inputs.arguments import check_instance
from ..conformal import DriftMonitor
from ..metrics.drawing import LIMIT_LINE, LegendEntry, new_axes, plain_legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_drift(monitor: DriftMonitor, *, ax: "Axes | None" = None) -> "Axes":
    """Plot how a drift monitor's evidence for a change grew, with a line where the alarm starts.

    Args:
        monitor: A ``DriftMonitor`` that has seen some samples.
        ax: The matplotlib axes to draw on. By default it makes a new figure.
    """
    check_instance(monitor, "monitor", DriftMonitor, "wrapped.drift")
    history = monitor.history
    ax = new_axes(ax, (7, 4.2))
    legend: list[LegendEntry] = []
    for name, (samples_seen, evidence) in history.items():
        (line,) = ax.plot(samples_seen, evidence.log10())
        legend.append((line, name))
    # The alarm is raised when the evidence reaches 1 / false_alarm_rate.
    alarm_level = -math.log10(monitor.false_alarm_rate)
    legend.append((ax.axhline(alarm_level, **LIMIT_LINE), "alarm"))
    plain_legend(ax, legend)
    # On a linear axis, the evidence of a strong change would flatten the curve before it.
    ax.set_yscale("symlog", linthresh=10)
    ax.yaxis.set_major_formatter("{x:g}")
    ax.set(xlabel="samples since the fit or the last reset", ylabel="log10 of the evidence")
    ax.set_title(monitor.reason or "No alarm", fontsize="medium")
    return ax
