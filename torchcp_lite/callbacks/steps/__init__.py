"""Watching the module's own steps, to compare them with our call and to reuse their outputs."""
