"""Tasks say what outputs and targets mean, and what counts as covered."""
