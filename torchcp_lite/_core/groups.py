"""Group labels: integers or names."""

from typing import Any

import numpy as np
from torch import Tensor

from .checks import refuse_nan, refuse_rows
from .tensors import ArrayLike, as_tensor, refuse_masked

MOST_NAMED = 20  # in one message


def as_groups(groups: ArrayLike, rows: int) -> np.ndarray[Any, Any]:
    """One int64 or one string for each of ``rows`` rows."""
    refuse_masked(groups, "groups")
    array = None if isinstance(groups, Tensor) else np.asarray(groups)
    if array is not None and array.dtype.kind in "OU" and _any_text(array):
        if array.dtype.kind == "O" and not all(isinstance(item, str) for item in array.flat):
            raise ValueError("groups mixes names with missing or other values; name every sample.")
        array = array.astype(str)
    else:
        numbers = as_tensor(groups, "groups").detach().cpu()
        if numbers.is_floating_point() and numbers.ndim:
            refuse_nan(numbers, "groups")
            remedy = "Expected integers or names; cut a continuous value into bins first."
            refuse_rows(numbers != numbers.round(), "groups is fractional", remedy)
        array = numbers.long().numpy()
    if array.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"groups has shape {array.shape}; expected ({rows},), one for each sample."
        )
    return array.reshape(rows)


def _any_text(array: np.ndarray[Any, Any]) -> bool:
    return any(isinstance(item, str) for item in array.flat)


def name_some(names: list[str], total: int | None = None, most: int = MOST_NAMED) -> str:
    """A list for a message, cut short if long. ``names`` may be only the first of ``total``."""
    more = (len(names) if total is None else total) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")
