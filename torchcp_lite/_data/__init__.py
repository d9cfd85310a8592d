"""Unpacking a user's batches, going through loaders, and telling which samples they hold."""
