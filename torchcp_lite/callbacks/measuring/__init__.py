"""Measuring validation and test epochs, and handing the results to the loggers."""
