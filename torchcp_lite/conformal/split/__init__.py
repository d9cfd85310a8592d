"""Split conformal prediction, and the predictive distributions that build on it."""

from .rule import SplitConformal

__all__ = ["SplitConformal"]  # pickles of format 1 look for it here
