"""Noticing that a part within a fitted module was fitted again, replaced or reconfigured.

A *part* is a ``FittedModule``, and its *settings* are the arguments of its constructor.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._torch.private import children, write_count
from .settings import Configured, is_built_in

#: Settings of these types can change in place, so a snapshot keeps a copy of them.
_MUTABLE = (list, dict, np.ndarray)


class Snapshot:
    """The modules within ``root``, with their settings and which fit each had.

    Every prediction calls :meth:`change`, so all that it compares is listed beforehand.
    """

    def __init__(self, root: nn.Module) -> None:
        #: Each inner part that learns, with its ``_fit_id``.
        self._fits: list[tuple[Any, int]] = []
        #: A part, the name of a setting, and its value.
        self._settings: list[tuple[Any, str, Any]] = []
        #: A part of the user's own, one of its tensors, and that tensor's count of writes.
        self._tensors: list[tuple[Any, Tensor, int]] = []
        #: A module, the dict in which torch keeps its children, and the children that it had.
        self._children: list[tuple[nn.Module, dict[str, Any], list[Any]]] = []

        for module in root.modules():
            live_children = children(module)
            if live_children:
                self._children.append((module, live_children, list(live_children.values())))
            if not isinstance(module, Configured):
                continue
            self._note_settings(module)
            if module is not root:
                self._note_fit(module)

    def _note_settings(self, part: Any) -> None:
        for name, value in part.settings().items():
            if isinstance(value, _MUTABLE):
                self._settings.append((part, name, copy.copy(value)))
            # A fitted part refuses a new value itself, and a module is watched as a child.
            elif not part.fit_metadata and not isinstance(value, nn.Module):
                self._settings.append((part, name, value))

    def _note_fit(self, part: Any) -> None:
        if part._learns and not part._adapts:  # a part that adapts is meant to change in use
            self._fits.append((part, part._fit_id))
        if is_built_in(type(part)):  # the package's own parts never write to a tensor
            return
        for value in (*part.parameters(), *part.settings().values()):
            if isinstance(value, Tensor) and not value.is_inference():  # those have no write count
                self._tensors.append((part, value, write_count(value)))

    def change(self) -> str | None:
        """Say in words what is no longer as it was, or give None if all is."""
        for part, fit_id in self._fits:
            if part._fit_id != fit_id:
                return f"{type(part).__name__} was fitted again elsewhere"
        # torch.compile guards on the ids above, but cannot trace the comparisons below.
        if torch.compiler.is_dynamo_compiling():
            return None
        for part, name, before in self._settings:
            now = getattr(part, name)
            if now is not before and not _equal(now, before):
                return f"{type(part).__name__}.{name} was changed after the fit"
        for part, tensor, n_writes in self._tensors:
            if write_count(tensor) != n_writes:
                return f"A tensor of {type(part).__name__} was changed after the fit"
        for module, live_children, children_before in self._children:
            if list(live_children.values()) != children_before:
                return f"A component of {type(module).__name__} was replaced after the fit"
        return None


def _equal(now: Any, before: Any) -> bool:
    """Compare two values of a setting, which may be arrays or tensors."""
    if isinstance(before, np.ndarray):
        return np.array_equal(now, before, equal_nan=before.dtype.kind == "f")
    if hasattr(now, "shape") or hasattr(before, "shape"):  # a user's array, perhaps moved since
        now = torch.as_tensor(now)
        before = torch.as_tensor(before)
        return bool(now.is_meta) or torch.equal(now, before.to(now))
    return bool(now == before)
