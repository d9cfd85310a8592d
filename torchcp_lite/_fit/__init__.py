"""Fitting and measuring a pipeline on outputs. Nothing here knows a model."""
