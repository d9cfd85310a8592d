"""Handling a learner's x or y, called a *table*: a tensor, an array, a data frame or any list."""

from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._inputs.containers import is_pandas
from .._torch.tensors import as_tensor

#: Anything that holds an entry for each sample, along its first axis.
Table: TypeAlias = Any


def as_table(value: Any, name: str) -> Table:
    """Give ``value`` in its own type, so that the learner gets what it was written for.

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
    if isinstance(value, Tensor):
        return value.detach()
    return value


def count_samples(table: Table) -> int:
    """Count the samples of any table, also of a sparse matrix, which has no ``len``."""
    if isinstance(table, list):
        return len(table)
    return int(table.shape[0])


def column_names(table: Table) -> list[Any]:
    """List a data frame's columns, or nothing for other tables."""
    return list(getattr(table, "columns", ()))


def take(table: Table, index: Tensor) -> Table:
    """Give the samples at a CPU index, in the type of ``table``."""
    if isinstance(table, list):
        return [table[i] for i in index.tolist()]
    if isinstance(table, Tensor):
        return table[index]
    if is_pandas(table):
        return table.iloc[index.numpy()]
    return table[index.numpy()]


def append(table: Table, samples: Table) -> Table:
    """Give ``table`` followed by ``samples``, in the type of ``table``."""
    if isinstance(table, list):
        return table + list(samples)
    if isinstance(table, Tensor):
        return torch.cat([table, as_tensor(samples, "x").to(table)])
    if is_pandas(table):
        import pandas as pd  # whoever has a data frame has pandas

        return pd.concat([table, samples], ignore_index=True)
    if isinstance(samples, Tensor):
        samples = samples.cpu().numpy()
    if _is_sparse(table):
        from scipy import sparse

        return sparse.vstack([table, sparse.csr_matrix(samples)], format="csr")
    return np.concatenate([table, samples])


def as_text(table: Table) -> str:
    """Write out all of a table's values, as text that is the same in every process, for a seed."""
    if isinstance(table, list):
        return str(table)
    if is_pandas(table):
        table = table.to_numpy()
    elif _is_sparse(table):
        table = table.toarray()
    return str(table.tolist())


def _is_sparse(table: Table) -> bool:
    return hasattr(table, "toarray")
