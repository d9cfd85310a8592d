"""Noticing that a part within a fitted module was fitted again, replaced or set otherwise."""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn

from .._torch.private import children, version
from .settings import Configured, is_built_in

_MUTABLE = (list, dict, np.ndarray)


class Snapshot:
    """The modules within ``root``, with their settings and which fit each had."""

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        parts: list[Any] = [module for module in modules if isinstance(module, Configured)]
        tables = [children(module) for module in modules]
        self._children = [
            (m, t, list(t.values())) for m, t in zip(modules, tables, strict=True) if t
        ]
        self._fits = [
            (part, part._fit_id) for part in parts[1:] if part._learns and not part._adapts
        ]
        self._settings = [
            (part, name, copy.copy(value) if isinstance(value, _MUTABLE) else value)
            for part in parts
            for name, value in part.settings().items()
            # A fitted part refuses a new value itself, but cannot see a list change.
            if isinstance(value, _MUTABLE)
            or not (part.fit_metadata or isinstance(value, nn.Module))
        ]
        self._tensors = [
            (part, tensor, version(tensor))
            for part in parts[1:]
            if not is_built_in(type(part))
            for tensor in (*part.parameters(), *part.settings().values())
            if isinstance(tensor, torch.Tensor) and not tensor.is_inference()
        ]

    def change(self) -> str | None:
        """What is no longer as it was, in words."""
        for part, _fit_id in self._fits:
            if part._fit_id != _fit_id:
                return f"{type(part).__name__} was fitted again elsewhere"
        if torch.compiler.is_dynamo_compiling():  # it guards on the fits, but cannot trace the rest
            return None
        for part, name, value in self._settings:
            if (now := getattr(part, name)) is not value and not _equal(now, value):
                return f"{type(part).__name__}.{name} was changed after the fit"
        for part, tensor, writes in self._tensors:
            if version(tensor) != writes:
                return f"A tensor of {type(part).__name__} was changed after the fit"
        for module, table, before in self._children:
            if list(table.values()) != before:
                return f"A component of {type(module).__name__} was replaced after the fit"
        return None


def _equal(now: Any, before: Any) -> bool:
    if isinstance(before, np.ndarray):
        return np.array_equal(now, before, equal_nan=before.dtype.kind == "f")
    if hasattr(now, "shape") or hasattr(before, "shape"):  # a user's array, perhaps moved since
        first, second = torch.as_tensor(now), torch.as_tensor(before)
        return first.is_meta or torch.equal(first, second.to(first))
    return bool(now == before)
