"""Whether a model is served at a coarser precision than it was calibrated at."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._core.errors import warn
from .._engine.pipeline import CallRecord
from .._engine.runtime import HALF, precision


def is_coarser(call: CallRecord, rounding: Iterable[str]) -> bool:
    """Tell whether a run at this :func:`precision` rounds in a way that the fit did not see."""
    return "precision" in call and not set(rounding) <= set(call["precision"])


def warn_if_coarser(
    call: CallRecord, rounded: str | None, output: Tensor, half_dtypes: Iterable[torch.dtype]
) -> None:
    """Warn of a model that has just given ``output``. ``rounded`` names a past cast to 16 bits."""
    now = precision(output.device, half_dtypes) or ([f"what were {rounded}"] if rounded else [])
    narrower = rounded or (output.dtype in HALF and str(output.dtype) != call.get("dtype"))
    if call.get("dtype") is not None and (narrower or (now and is_coarser(call, now))):
        warn(
            f"The model gives {_in_words(output.dtype, now)} but was calibrated on "
            f"{_in_words(call['dtype'], call.get('precision', []))}. Rounding can lower "
            "coverage; fit again at the precision that you serve in."
        )


def _in_words(dtype: object, causes: list[str]) -> str:
    return f"{dtype} outputs" + (f" from {' and '.join(causes)}" if causes else "")
