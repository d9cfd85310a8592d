"""Finding the calibration set among a Trainer's data, and checking that it is held out."""

from .finding import Found

__all__ = ["Found"]  # pickles of format 1 look for it here
