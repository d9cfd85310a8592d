"""A batch as the model's arguments and the target."""

import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

TARGET_KEYS = ("target", "labels", "label", "targets", "y")
BatchFn = Callable[[Any], Any]

BATCH_FN_ADVICE = """Pass a batch_fn that returns (inputs, target), or a mapping with "inputs", \
"target" and optionally "groups" and "weights". Several inputs go in a tuple or a dict, and the \
target is None where there are no labels. For example:

    def batch_fn(batch):
        return batch["image"], batch.get("diagnosis")"""


class Batch(NamedTuple):
    """The model is called as ``model(*args, **kwargs)``."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any = None
    groups: Any = None
    weights: Any = None
    #: Where in the loader's batch the inputs and the target were found, as Python expressions.
    input_names: tuple[str, ...] = ()
    target_name: str = ""
    #: What else the batch held, by such names.
    unused_fields: Mapping[str, Any] = {}

    def map_inputs(self, function: Callable[[Any], Any]) -> "Batch":
        """With ``function`` applied to the arguments, which it gets as one pair."""
        args, kwargs = function((self.args, self.kwargs))
        return self._replace(args=args, kwargs=kwargs)

    def in_words(self) -> str:
        """What was taken for what."""
        aside = f"; left aside: {', '.join(self.unused_fields)}" if self.unused_fields else ""
        return f"inputs: {', '.join(self.input_names)}; target: {self.target_name}{aside}"


#: The positional and the keyword arguments of one call of a model.
Call = tuple[tuple[Any, ...], dict[str, Any]]


def is_numeric(value: Any) -> bool:
    """Whether it holds numbers, as a target does and paths do not."""
    if isinstance(value, list | tuple):
        return bool(value) and is_numeric(value[0])
    if isinstance(value, np.ndarray) or hasattr(value, "iloc"):
        return np.asarray(value).dtype.kind in "biuf"
    return isinstance(value, Tensor | numbers.Number)


def is_id(key: Any, value: Any) -> bool:
    """Whether an entry only says which rows these are."""
    return bool(_ID.fullmatch(str(key))) and getattr(value, "ndim", 1) <= 1


_ID = re.compile(r"(\w+_|file)?(ids?|idxs?|index|indices|uid|paths?|names?)", re.IGNORECASE)
