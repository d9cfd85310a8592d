"""Reading the group of each sample, which is an integer or a name."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from .._torch.tensors import ArrayLike, as_tensor, refuse_masked
from .class_names import holds_text
from .values import refuse_non_finite, refuse_samples

#: The most groups or classes that one message lists.
MOST_LISTED = 20


def as_groups(groups: ArrayLike, n_samples: int, argument: str = "groups") -> np.ndarray[Any, Any]:
    """Give ``(N,)`` groups as an array, either of int64 or of objects that are all strings.

    ``argument`` is what messages call them.
    """
    refuse_masked(groups, argument)
    array = _as_names(groups, argument)
    if array is None:
        array = _as_integers(groups, argument)
    if array.shape not in ((n_samples,), (n_samples, 1)):
        raise ValueError(
            f"{argument} has shape {array.shape}; expected ({n_samples},), one for each sample."
        )
    return array.reshape(n_samples)


def _as_names(groups: ArrayLike, argument: str) -> np.ndarray[Any, Any] | None:
    """Give the groups as an array of string objects, or None if they hold no text."""
    if isinstance(groups, Tensor):
        return None
    # An array of fixed-width text would give every name the memory of the longest.
    dtype = object if holds_text(groups) else None
    array = np.asarray(groups, dtype=dtype)
    if array.dtype.kind not in "OU" or not any(_are_text(array)):
        return None
    if array.dtype.kind == "O" and not all(_are_text(array)):
        raise ValueError(f"{argument} mixes names with missing or other values; name every sample.")
    return array.astype(object)


def _are_text(array: np.ndarray[Any, Any]) -> Iterator[bool]:
    """Tell of each entry whether it is a string, without the cost of a loop in Python."""
    return map(isinstance, array.flat, itertools.repeat(str))


def _as_integers(groups: ArrayLike, argument: str) -> np.ndarray[Any, Any]:
    numbers = as_tensor(groups, argument).detach().cpu()
    if numbers.is_floating_point() and numbers.ndim > 0:
        refuse_non_finite(numbers, argument)
        remedy = "Expected integers or names; cut a continuous value into bins first."
        refuse_samples(numbers != numbers.round(), f"{argument} is fractional", remedy)
    return numbers.long().numpy()


def distinct_with_indices(groups: np.ndarray[Any, Any]) -> tuple[list[Any], np.ndarray[Any, Any]]:
    """Give the distinct groups in sorted order, and the index among them of each sample's group."""
    if groups.dtype.kind != "O":
        numbers, indices = np.unique(groups, return_inverse=True)
        return numbers.tolist(), indices
    sample_names = groups.tolist()
    names = sorted(set(sample_names))
    index_of = {name: index for index, name in enumerate(names)}
    indices = np.fromiter(map(index_of.__getitem__, sample_names), np.int64, len(sample_names))
    # Subclasses of str, such as NumPy's, cannot be saved with a fit.
    plain_names = list(map(str.__str__, names))
    return plain_names, indices


def list_in_words(names: list[str], total: int | None = None, most: int = MOST_LISTED) -> str:
    """Join names for a message, and cut a long list short with "and 3 more".

    ``total`` is the length of the whole list, if ``names`` is only its start.
    """
    if total is None:
        total = len(names)
    listed = ", ".join(names[:most])
    if total > most:
        return f"{listed} and {total - most} more"
    return listed
