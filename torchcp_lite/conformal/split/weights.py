"""Checks of the weights with which split conformal prediction follows a shift."""

from collections.abc import Sequence

from torch import Tensor

from ..._errors import warn
from ..._inputs.arguments import check_positive, in_class_order
from ..._inputs.logits import with_class_axis

#: An effective sample size n is ample if n reaches the first number, and the expected number of
#: misses, alpha · n, reaches the second.
_AMPLE_SAMPLES = 50
_AMPLE_MISSES = 5


def read_class_weights(class_weights: Sequence[float] | None) -> list[float] | None:
    """Check the argument ``class_weights``, and give it as plain numbers."""
    if class_weights is None:
        return None
    weights = in_class_order(class_weights, "class_weights")
    return [check_positive(weight, "class_weights", or_zero=True) for weight in weights]


def check_one_weight_per_class(class_weights: Sequence[float], output: Tensor) -> None:
    """Raise unless ``output`` has as many classes as there are weights."""
    n_classes = with_class_axis(output[:0].float()).shape[1]
    if len(class_weights) != n_classes:
        raise ValueError(
            f"class_weights has {len(class_weights)} entries, but the output has "
            f"{n_classes} classes. Pass one for each class."
        )


def check_effective_sample_size(weights: Tensor, alpha: float) -> None:
    """Raise if all ``(N,)`` weights are 0, and warn if a few samples carry most of the weight."""
    if not weights.any():
        raise ValueError("Every calibration sample has a weight of 0; expected some above 0.")
    shares = weights / weights.sum()
    effective_size = float(1 / shares.square().sum())
    ample_size = max(_AMPLE_SAMPLES, _AMPLE_MISSES / alpha)
    if effective_size < min(len(weights) / 2, ample_size):
        warn(
            f"The weights leave an effective sample size of {effective_size:.1f} out of "
            f"{len(weights)} samples, so regions will be erratic and often infinite. Collect "
            "calibration samples closer to the new data."
        )
