"""Noticing that new samples are no longer like the calibration samples."""
