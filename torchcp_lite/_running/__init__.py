"""Running a model over a loader, to give the outputs that a fit reads."""
