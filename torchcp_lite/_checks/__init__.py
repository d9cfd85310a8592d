"""Refusals and warnings around a fit. A fit with right input gives the same result without them."""
