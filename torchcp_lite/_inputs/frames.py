"""Reading pandas objects, whose columns count by their order and not by their names."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._torch.tensors import as_tensor
from .containers import is_pandas, outline


def column_names(value: Any) -> list[str]:
    """Name a data frame's columns. Anything else has none."""
    if not is_pandas(value) or value.ndim != 2:
        return []
    return [str(name) for name in value.columns]


def refuse_reordered(value: Any, known_orders: Iterable[list[str]]) -> None:
    """Raise for a data frame that has the columns of one of ``known_orders``, in another order."""
    names = column_names(value)
    for known in known_orders:
        if names != known and sorted(names) == sorted(known):
            place = next(i for i, name in enumerate(names) if name != known[i])
            raise ValueError(
                f"The data frame has {names[place]!r} as column {place}, where {known[place]!r} is "
                "expected. Columns count by their order, so select them in the order of the fit "
                "and of any class_names."
            )


def output_table(output: Any) -> Tensor:
    """Give a tensor for an array, a list or a pandas object with each sample's output."""
    values = output
    is_series_of_lists = is_pandas(output) and output.ndim == 1 and output.dtype == object
    if is_series_of_lists:  # as a log in JSON gives
        values = output.tolist()
    try:
        return as_tensor(values, "output")
    except TypeError as error:
        raise TypeError(
            f"The output, {outline(output)}, does not hold only real numbers. Of a classifier, "
            "pass what predict_proba gives, and not its labels. Of a table, select the columns "
            "that hold the outputs."
        ) from error
