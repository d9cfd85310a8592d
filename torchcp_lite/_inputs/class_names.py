"""Class names: reading targets that are given as names, and naming the members of sets."""

import enum
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch.tensors import ArrayLike, as_tensor
from .arguments import in_class_order

_NAMES_IN_A_MESSAGE = 10


# The argument class_names


def check_names(names: Any) -> list[str] | None:
    """Give ``class_names``, a list or a mapping from 0, 1, ..., as strings in class order."""
    if names is None:
        return None
    return [_as_text(name) for name in in_class_order(names, "class_names")]


def _as_text(name: Any) -> str:
    if isinstance(name, enum.Enum):
        if isinstance(name.value, str):
            return name.value
        return name.name
    if isinstance(name, bytes):
        return name.decode()
    if isinstance(name, Tensor):
        return str(name.item())
    return str(name)


def name_count_problem(names: list[str], output: Tensor, multilabel: bool) -> str | None:
    """Say why there are too many or too few names for an output's classes, or else give None."""
    n_columns = 1
    if output.ndim > 1:
        n_columns = output.shape[1]
    if n_columns == 1 and len(names) == 2:  # a single logit decides between two classes
        return None
    if multilabel or n_columns >= 2:
        n_classes = n_columns
        what_to_name = "each column"
    else:
        n_classes = 2
        what_to_name = "the negative class, then the positive"
    if len(names) == n_classes:
        return None
    return (
        f"Got {len(names)} class_names for {n_classes} classes (an output of shape "
        f"{tuple(output.shape)}). Give a name for {what_to_name}, in order."
    )


def require_names(names: list[str] | None, target: Any) -> list[str]:
    """Give the names, or raise, since a target that holds text cannot be read without them."""
    if names is None:
        raise TypeError(
            f"target holds text such as {text_per_sample(target)[0]!r}; expected numbers. Pass "
            "class_names= with the names in the order of the model's output columns."
        )
    return names


# From names to class indices


def from_names(target: Any, names: list[str], multilabel: bool) -> Tensor:
    """Turn a name for each sample into ``(N,)`` class indices.

    With ``multilabel``, each sample has any number of names, and the result is ``(N, K)`` bools.
    """
    repeated = {name for name, count in Counter(names).items() if count > 1}
    labels_by_name = {name: label for label, name in enumerate(names)}

    def label_of(name: Any) -> int:
        if not isinstance(name, str) or name not in labels_by_name:
            raise _unknown_name(name, names)
        if name in repeated:
            raise ValueError(
                f"target holds {name!r}, which class_names has more than once. Make the names "
                "distinct, or give class indices."
            )
        return labels_by_name[name]

    def labels_of(entry: Any) -> list[int]:
        if _is_collection(entry):
            return [label_of(name) for name in entry]
        return [label_of(entry)]

    labels_per_sample = [labels_of(entry) for entry in text_per_sample(target)]
    if multilabel:
        present = torch.zeros(len(labels_per_sample), len(names), dtype=torch.bool)
        for sample, labels in enumerate(labels_per_sample):
            present[sample, labels] = True
        return present
    if any(len(labels) != 1 for labels in labels_per_sample):
        raise ValueError(
            "target has other than one name for each sample. For independent labels use the "
            "MultiLabel score or multilabel=True; for pixels or tokens give class indices."
        )
    return torch.tensor(labels_per_sample)[:, 0]


def _unknown_name(name: Any, names: list[str]) -> ValueError:
    shown = ", ".join(map(repr, names[:_NAMES_IN_A_MESSAGE]))
    if len(names) > _NAMES_IN_A_MESSAGE:
        shown += ", ..."
    return ValueError(
        f"target holds {name!r}, which is not among class_names ({shown}). Spell the "
        "labels as there. A class that the model does not have must count as a miss: add "
        "its name, and a logit of -inf for it in an output_fn."
    )


def _is_collection(entry: Any) -> bool:
    return isinstance(entry, Iterable) and not isinstance(entry, str)


def numbers_for_names(target: Any, names: list[str] | None) -> Any:
    """Turn a target of class names into numbers, and give any other target as it is.

    It is for callers that know no task, so a list of names for a sample is taken as multi-label.
    """
    if not holds_names(target, names):
        return target
    multilabel = any(map(_is_collection, text_per_sample(target)))
    return from_names(target, require_names(names, target), multilabel)


def text_per_sample(target: Any) -> list[Any]:
    """List each sample's name, or collection of names, in a target that :func:`holds_text`."""
    if isinstance(target, str):
        return [target]
    if isinstance(target, list | tuple):
        return list(target)
    return list(np.asarray(target).tolist())


# Telling whether a target holds names


def holds_names(target: Any, names: list[str] | None) -> bool:
    """Tell whether a target must be read as class names.

    That is so if it holds text. If there are ``names``, it is also so for a multi-label batch such
    as ``[[], []]``, in which no sample happens to have a label.
    """
    return holds_text(target) or (bool(names) and has_only_empty_lists(target))


def holds_text(target: Any) -> bool:
    """Tell whether a target has a string, or a collection of strings, for each sample."""
    if isinstance(target, str):
        return True
    if isinstance(target, list | tuple | set | frozenset):
        for entry in target:  # the first entry that is neither missing nor empty decides
            if entry is not None and not _is_nan(entry) and not _is_empty(entry):
                return holds_text(entry)
        return False
    if isinstance(target, Tensor | Mapping) or not hasattr(target, "__array__"):
        return False
    array = np.asarray(target)
    may_be_text = array.dtype.kind in "UTO"  # NumPy's two kinds of strings, and objects
    return may_be_text and holds_text(array.tolist())


def has_only_empty_lists(target: Any) -> bool:
    """Tell whether a target is a multi-label batch in which every sample's list is empty."""
    if not isinstance(target, list | tuple) and getattr(target, "dtype", None) != np.dtype(object):
        return False
    return len(target) > 0 and all(map(_is_empty, target))


def _is_nan(entry: Any) -> bool:
    return isinstance(entry, float) and math.isnan(entry)


def _is_empty(entry: Any) -> bool:
    if isinstance(entry, np.ndarray):
        return entry.size == 0
    return isinstance(entry, list | tuple | set | frozenset) and not entry


# From sets to names


def to_names(sets: ArrayLike, names: list[str], probs: ArrayLike | None = None) -> list[list[str]]:
    """List the members of each of ``(N, K)`` sets: in class order, or by falling ``probs``."""
    if isinstance(sets, Mapping):
        sets = sets["sets"]
    members = as_tensor(sets, "sets")
    if members.ndim == 1 and len(names) == 1:
        members = members[:, None]
    if members.dtype != torch.bool or members.ndim != 2 or members.shape[1] != len(names):
        raise ValueError(
            f"Got {members.dtype} of shape {tuple(members.shape)}; expected bool sets of shape "
            f'(N, {len(names)}), a column for each of class_names. Pass result["sets"]; for one '
            "sample, sets[i : i + 1]; for pixels or tokens, sets.movedim(1, -1).flatten(0, -2)."
        )
    members = members.cpu()
    class_probs = None
    if probs is not None:
        class_probs = _class_probs(probs, members)
    return [[names[label] for label in labels] for labels in members_of(members, class_probs)]


def members_of(sets: Tensor, probs: Tensor | None) -> list[list[int]]:
    """List the classes in each of ``(N, K)`` sets: in their order, or by falling ``probs``."""
    samples, labels = sets.nonzero(as_tuple=True)
    if probs is not None:  # two stable sorts: by probability, and then back into their samples
        by_prob = probs[samples, labels].argsort(descending=True, stable=True)
        by_sample = samples[by_prob].argsort(stable=True)
        labels = labels[by_prob][by_sample]
    return [one_set.tolist() for one_set in labels.split(sets.sum(dim=1).tolist())]


def _class_probs(probs: ArrayLike, members: Tensor) -> Tensor:
    """Give ``probs`` on the CPU in the shape of the sets, with a column for each class."""
    values = as_tensor(probs, "probs").detach().cpu()
    if values.ndim == 1:
        values = values[:, None]
    if members.shape[1] == 2 and values.shape == (len(members), 1):
        # The single column is the probability of the positive class.
        values = torch.cat([1 - values, values], dim=1)
    if values.shape != members.shape:
        raise ValueError(
            f"probs has shape {tuple(values.shape)}, and the sets {tuple(members.shape)}. Pass the "
            '"sets" and the "probs" of the same call.'
        )
    return values
