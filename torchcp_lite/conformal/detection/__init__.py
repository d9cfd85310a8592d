"""Conformal risk control for object detectors."""
