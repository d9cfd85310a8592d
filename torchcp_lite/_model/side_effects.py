"""Whether a model stays the same as it runs, and is served at the precision of its fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from .._data.runtime import Runtime
from .._errors import StaleCalibrationError, offloaded_error
from .._fit.pipeline import CallRecord
from .._torch.private import buffers, version
from .._torch.tensors import HALF
from .checksums import Checksums, has_own_memory
from .weights import buffers_kept, tensors_of

_BOOKKEEPING = ("training", "_current_fx_name")


def refuse_offloaded(model: nn.Module) -> None:
    """Refuse a model that runs although weights are missing. Offloading replaces ``forward``."""
    missing = [parameter.is_meta for parameter in model.parameters()]
    if any(missing) and (not all(missing) or any("forward" in vars(m) for m in model.modules())):
        raise offloaded_error()


@contextmanager
def left_as_it_was(model: nn.Module, runtime: Runtime, *, refuse: bool) -> Iterator[None]:
    """Put back what running the model changes in the block, and ``refuse`` a model that does so."""
    learnt: list[Tensor] = [
        p for p in tensors_of(model).values() if isinstance(p, nn.Parameter) and refuse
    ]
    addresses = [p.data_ptr() for p in learnt if has_own_memory(p)]
    checksums = Checksums(learnt)
    with buffers_kept(model) as changed:
        yield
    unmoved = addresses == [p.data_ptr() for p in learnt if has_own_memory(p)]
    if not changed and unmoved and not checksums.all_unchanged():
        changed.append("parameters")
    names = [name for own in runtime.all_gather(lambda: changed) for name in own]
    if names and refuse:
        raise ValueError(
            f"The model changes its own {names[0]} when it is run in eval mode, so a calibration "
            "would be stale after one call. Apply disable_observer after quantisation-aware "
            "training; renormalise an embedding once and set its max_norm to None; call eval() "
            "first where that switches the weights. If the change is harmless, pass "
            "check_weights=False."
        )


def refuse_rounding(call: CallRecord, output: Tensor, half_dtypes: list[str]) -> None:
    """Refuse intervals from a model that runs in 16 bits, unless it was calibrated so."""
    causes = [cause for cause in half_dtypes if cause not in call.get("precision", [cause])]
    if output.dtype in HALF and call.get("dtype") not in (None, str(output.dtype)):
        causes.append(f"{output.dtype} outputs")
    if causes:
        raise StaleCalibrationError(
            f"The model now has {causes[0]}, but its intervals were calibrated without that "
            "rounding, and no longer cover as promised. Call fit again at this precision."
        )


def plain_attributes(model: nn.Module) -> list[Any]:
    """List the numbers, words and tensors that modules hold outside their state, to compare."""
    found: list[Any] = []
    for module in model.modules():
        own = {} if hasattr(type(module), "metric_state") else {**vars(module), **buffers(module)}
        for name, value in own.items():
            if isinstance(value, Tensor):
                found.append((name, id(value), value.is_inference() or version(value)))
            elif isinstance(value, int | float | str) and name not in _BOOKKEEPING:
                found.append((name, value))
    return found
