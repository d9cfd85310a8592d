"""Group labels: integers or names."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from .._torch.tensors import ArrayLike, as_tensor, refuse_masked
from .class_names import holds_text
from .values import refuse_nan, refuse_samples

MOST_NAMED = 20  # in one message


def as_groups(groups: ArrayLike, rows: int) -> np.ndarray[Any, Any]:
    """One int64 or one string for each of ``rows`` rows."""
    refuse_masked(groups, "groups")
    array = None
    if not isinstance(groups, Tensor):
        # An array of fixed-width text would give every name the room of the longest.
        array = np.asarray(groups, dtype=object if holds_text(groups) else None)
    if array is not None and array.dtype.kind in "OU" and any(_are_text(array)):
        if array.dtype.kind == "O" and not all(_are_text(array)):
            raise ValueError("groups mixes names with missing or other values; name every sample.")
        array = array.astype(object)
    else:
        numbers = as_tensor(groups, "groups").detach().cpu()
        if numbers.is_floating_point() and numbers.ndim:
            refuse_nan(numbers, "groups")
            remedy = "Expected integers or names; cut a continuous value into bins first."
            refuse_samples(numbers != numbers.round(), "groups is fractional", remedy)
        array = numbers.long().numpy()
    if array.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"groups has shape {array.shape}; expected ({rows},), one for each sample."
        )
    return array.reshape(rows)


def distinct_places(groups: np.ndarray[Any, Any]) -> tuple[list[Any], np.ndarray[Any, Any]]:
    """Give the distinct groups in sorted order, and each sample's place among them."""
    if groups.dtype.kind != "O":
        numbers, places = np.unique(groups, return_inverse=True)
        return numbers.tolist(), places
    given = groups.tolist()
    names = sorted(set(given))
    place_of = dict(zip(names, range(len(names)), strict=True))
    places = np.fromiter(map(place_of.__getitem__, given), np.int64, len(given))
    return list(map(str.__str__, names)), places  # NumPy's text cannot be stored


def _are_text(array: np.ndarray[Any, Any]) -> Iterator[bool]:
    return map(isinstance, array.flat, itertools.repeat(str))


def name_some(names: list[str], total: int | None = None, most: int = MOST_NAMED) -> str:
    """A list for a message, cut short if long. ``names`` may be only the first of ``total``."""
    more = (len(names) if total is None else total) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")
