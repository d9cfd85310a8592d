"""Tying a fit to the model that it was made for, and telling when it is stale."""
