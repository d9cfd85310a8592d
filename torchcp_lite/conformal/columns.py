"""What rules keep of their calibration samples in place of the outputs."""

from torch import Tensor

from .._errors import warn

_FEWEST_OF_ONE_CLASS = 20  # fewer samples may share their label by chance


def warn_if_one_class(labels: Tensor) -> None:
    if len(labels) >= _FEWEST_OF_ONE_CLASS and (labels == labels[0]).all():
        warn(
            f"Every calibration sample has the label {int(labels[0])}, so the guarantee holds for "
            "that class alone. Is the data sorted by class? Shuffle it before you split it."
        )
