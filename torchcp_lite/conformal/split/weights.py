"""Checks of the weights with which split conformal prediction follows a shift."""

from collections.abc import Sequence

from ..._inputs.arguments import check_positive, in_class_order


def read_class_weights(class_weights: Sequence[float]) -> list[float]:
    weights = in_class_order(class_weights, "class_weights")
    return [check_positive(weight, "class_weights", or_zero=True) for weight in weights]
