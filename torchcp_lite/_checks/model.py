"""Whether a model stays the same while it runs, so that a calibration can belong to it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from .._engine.checksums import Checksums, has_own_memory
from .._engine.runtime import Runtime
from .._engine.weights import buffers_kept, tensors_of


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
