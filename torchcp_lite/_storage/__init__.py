"""Holding a fit, saving it, and loading what any release has saved."""
