"""Figures. Each takes an ``ax`` to draw on, or makes one, and returns it. They need matplotlib."""

from .coverage import plot_conditional_coverage, plot_coverage
from .dense import plot_image_intervals, plot_mask_sets
from .detections import plot_detections
from .distributions import plot_distribution
from .drift import plot_drift
from .images import plot_image_sets
from .probabilities import plot_reliability, plot_risk_coverage
from .regions import plot_intervals, plot_set_sizes

__all__ = [
    "plot_conditional_coverage",
    "plot_coverage",
    "plot_detections",
    "plot_distribution",
    "plot_drift",
    "plot_image_intervals",
    "plot_image_sets",
    "plot_intervals",
    "plot_mask_sets",
    "plot_reliability",
    "plot_risk_coverage",
    "plot_set_sizes",
]
