"""Class names: as targets, and as the members of sets."""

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


def check_names(names: Any) -> list[str] | None:
    """A list or a mapping from 0, 1, ... as text in class order."""
    return None if names is None else list(map(_as_text, in_class_order(names, "class_names")))


def _as_text(name: Any) -> str:
    if isinstance(name, enum.Enum):
        return name.value if isinstance(name.value, str) else name.name
    return (
        name.decode()
        if isinstance(name, bytes)
        else str(name.item() if isinstance(name, Tensor) else name)
    )


def _is_blank(item: Any) -> bool:
    if isinstance(item, float):
        return math.isnan(item)
    if isinstance(item, np.ndarray):
        return not item.size
    return isinstance(item, list | tuple | set | frozenset) and not item


def is_all_blank(target: Any) -> bool:
    """Whether it is a multi-label batch in which no row has a name."""
    if not isinstance(target, list | tuple) and getattr(target, "dtype", None) != np.dtype(object):
        return False
    return len(target) > 0 and all(not isinstance(r, float) and _is_blank(r) for r in target)


def holds_text(target: Any) -> bool:
    """Whether it has a string for each row, or a collection of strings."""
    if isinstance(target, str):
        return True
    if isinstance(target, list | tuple | set | frozenset):
        # The first row that says anything decides: one may be empty, or a missing value.
        telling = (item for item in target if item is not None and not _is_blank(item))
        return holds_text(next(telling, None))
    if isinstance(target, Tensor | Mapping) or not hasattr(target, "__array__"):
        return False
    array = np.asarray(target)
    return array.dtype.kind in "UTO" and holds_text(array.tolist())


def holds_names(target: Any, names: list[str] | None) -> bool:
    """Whether it is text or, where there are ``names``, a multi-label batch without any."""
    return holds_text(target) or (bool(names) and is_all_blank(target))


def text_per_sample(target: Any) -> list[Any]:
    """The rows of a target that :func:`holds_text`."""
    if isinstance(target, str):
        return [target]
    return list(target if isinstance(target, list | tuple) else np.asarray(target).tolist())


def require_names(names: list[str] | None, target: Any) -> list[str]:
    """The names, without which a target that :func:`holds_text` cannot be read."""
    if names is None:
        raise TypeError(
            f"target holds text such as {text_per_sample(target)[0]!r}; expected numbers. Pass "
            "class_names= with the names in the order of the model's output columns."
        )
    return names


def count_problem(names: list[str], output: Tensor, multilabel: bool) -> str | None:
    """Why these cannot be the names of this output's classes, if they cannot."""
    columns = output.shape[1] if output.ndim > 1 else 1
    expected = columns if multilabel else max(2, columns)
    if len(names) == expected or (columns, len(names)) == (1, 2):
        return None
    order = "the negative class, then the positive" if expected > columns else "each column"
    return (
        f"Got {len(names)} class_names for {expected} classes (an output of shape "
        f"{tuple(output.shape)}). Give a name for {order}, in order."
    )


def from_names(target: Any, names: list[str], multilabel: bool) -> Tensor:
    """Class indices; for multi-label, a 0 or 1 for each name from each row's list of names."""
    repeated = {name for name, count in Counter(names).items() if count > 1}
    places = {name: place for place, name in enumerate(names)}

    def place_of(name: Any) -> int:
        if not isinstance(name, str) or name not in places:
            shown = ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
            raise ValueError(
                f"target holds {name!r}, which is not among class_names ({shown}). Spell the "
                "labels as there. A class that the model does not have must count as a miss: add "
                "its name, and a logit of -inf for it in an output_fn."
            )
        if name in repeated:
            raise ValueError(
                f"target holds {name!r}, which class_names has more than once. Make the names "
                "distinct, or give class indices."
            )
        return places[name]

    def places_in(row: Any) -> list[int]:
        several = isinstance(row, Iterable) and not isinstance(row, str)
        return [place_of(name) for name in (row if several else [row])]

    rows = [places_in(row) for row in text_per_sample(target)]
    if multilabel:
        present = torch.zeros(len(rows), len(names), dtype=torch.bool)
        for number, row in enumerate(rows):
            present[number, row] = True
        return present
    if any(len(row) != 1 for row in rows):
        raise ValueError(
            "target has other than one name for each sample. For independent labels use the "
            "MultiLabel score or multilabel=True; for pixels or tokens give class indices."
        )
    return torch.tensor(rows)[:, 0]


def to_names(sets: ArrayLike, names: list[str], probs: ArrayLike | None = None) -> list[list[str]]:
    """List the members of each of ``(N, K)`` sets: in class order, or by falling ``probs``."""
    members = as_tensor(sets["sets"] if isinstance(sets, Mapping) else sets, "sets")
    members = members[:, None] if members.ndim == len(names) == 1 else members
    if members.dtype != torch.bool or members.ndim != 2 or members.shape[1] != len(names):
        raise ValueError(
            f"Got {members.dtype} of shape {tuple(members.shape)}; expected bool sets of shape "
            f'(N, {len(names)}), a column for each of class_names. Pass result["sets"]; for one '
            "sample, sets[i : i + 1]; for pixels or tokens, sets.movedim(1, -1).flatten(0, -2)."
        )
    members = members.cpu()
    sample, place = members.nonzero(as_tuple=True)
    if probs is not None:
        order = _class_probs(probs, members)[sample, place].argsort(descending=True, stable=True)
        place = place[order][sample[order].argsort(stable=True)]
    return [[names[k] for k in own.tolist()] for own in place.split(members.sum(dim=1).tolist())]


def _class_probs(probs: ArrayLike, members: Tensor) -> Tensor:
    values = as_tensor(probs, "probs").detach().cpu()
    values = values[:, None] if values.ndim == 1 else values
    if members.shape[1] == 2 and values.shape == (len(members), 1):  # of the positive class
        values = torch.cat([1 - values, values], dim=1)
    if values.shape != members.shape:
        raise ValueError(
            f"probs has shape {tuple(values.shape)}, and the sets {tuple(members.shape)}. Pass the "
            '"sets" and the "probs" of the same call.'
        )
    return values


def numbers_for_names(target: Any, names: list[str] | None) -> Any:
    """Turn class names into numbers where no task is known: lists of names are multi-label."""
    if not holds_names(target, names):
        return target
    lists = any(
        isinstance(row, Iterable) and not isinstance(row, str) for row in text_per_sample(target)
    )
    return from_names(target, require_names(names, target), multilabel=lists)
