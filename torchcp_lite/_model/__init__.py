"""Calling a user's model without changing it, and knowing it again later."""
