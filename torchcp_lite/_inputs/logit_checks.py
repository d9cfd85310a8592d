"""Telling, at prediction, outputs of the wrong kind from those that only look so by chance."""

from collections.abc import Callable

from torch import Tensor

from .._torch.tensors import is_readable

_MOST_CHANCE = 1e-6  # of a false alarm, for each call
_MOST_ROWS = 64
_LEAST_ROWS = 8  # fewer may be views of one image, or moments of one series


def suspect_share(suspects: Tensor) -> float:
    """The share of rows that look wrong at ``fit``, which is never taken to be 0."""
    return (int(suspects.sum()) + 1) / (len(suspects) + 2)


def is_mistaken(
    output: Tensor,
    usual_share: float | None,
    suspects: Callable[[Tensor], Tensor],
    beyond_chance: Callable[[Tensor], bool] | None = None,
) -> bool:
    """Whether all rows look wrong, and too many for chance. False where looking would cost a wait.

    Args:
        output: New outputs.
        usual_share: :func:`suspect_share` at ``fit``, if that is known.
        suspects: Which rows look wrong.
        beyond_chance: Whether one such row is proof enough.
    """
    if usual_share is None or usual_share > 0.8 or not is_readable(output) or len(output) == 0:
        return False
    output = output.detach()
    if not (suspects(output[:1]) and suspects(output).all()):
        return False
    first = output[:_MOST_ROWS]
    distinct = len(first.reshape(len(first), -1)[:, :8].double().unique(dim=0))
    if distinct >= _LEAST_ROWS and usual_share**distinct < _MOST_CHANCE:
        return True
    return usual_share < 0.1 and beyond_chance is not None and beyond_chance(output)
