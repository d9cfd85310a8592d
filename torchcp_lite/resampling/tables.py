"""Samples of whatever a learner takes: tensors, arrays, data frames or lists of anything."""

from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._torch.tensors import as_tensor

Table: TypeAlias = Any


def as_table(value: Any, name: str) -> Table:
    """``value`` in its own type, so that the learner gets what it was written for.

    Lists of numbers become tensors.
    """
    if isinstance(value, list | tuple):
        try:
            return as_tensor(value, name)
        except (TypeError, ValueError):
            return list(value)
    if not getattr(value, "shape", ()):
        raise TypeError(
            f"{name} is a {type(value).__name__}; expected a tensor, an array, a data frame or a "
            "list, with one entry for each sample."
        )
    return value.detach() if isinstance(value, Tensor) else value


def row_count(table: Table) -> int:
    """How many rows it has."""
    return len(table) if isinstance(table, list) else int(table.shape[0])


def column_names(table: Table) -> list[Any]:
    """A data frame's columns; nothing for other tables."""
    return list(getattr(table, "columns", ()))


def take(table: Table, index: Tensor) -> Table:
    """The rows at a CPU index."""
    if isinstance(table, list):
        return [table[row] for row in index.tolist()]
    if isinstance(table, Tensor):
        return table[index]
    return (table.iloc if hasattr(table, "iloc") else table)[index.numpy()]


def append(table: Table, rows: Table) -> Table:
    """``table`` followed by ``rows``, in the type of ``table``."""
    if isinstance(table, list):
        return table + list(rows)
    if isinstance(table, Tensor):
        return torch.cat([table, as_tensor(rows, "x").to(table)])
    if hasattr(table, "iloc"):
        import pandas as pd  # whoever has a data frame has pandas

        return pd.concat([table, rows], ignore_index=True)
    return np.concatenate([table, rows.cpu().numpy() if isinstance(rows, Tensor) else rows])


def as_text(table: Table) -> str:
    """All its values, written the same in every process."""
    values = table.to_numpy() if hasattr(table, "iloc") else table
    return str(values if isinstance(values, list) else values.tolist())
