"""Adding a calibration to each checkpoint of a run, when training ends."""

from ..._storage.older_formats import former_name


def __getattr__(name: str) -> object:
    """Find what older pickles look for under this folder's name."""
    return former_name(__name__, name)
