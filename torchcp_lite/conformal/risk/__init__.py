"""Conformal risk control, which bounds an expected loss."""

from .rule import RiskControl

__all__ = ["RiskControl"]  # pickles of format 1 look for it here
