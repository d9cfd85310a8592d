"""Adding a calibration to each checkpoint of a run, when training ends."""
