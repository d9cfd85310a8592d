"""Seeing whether a module's ``forward`` only hands its inputs on to one child."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from .._core.modules import intercepted
from .._core.torch_private import is_compiled, version
from .._engine.batches import entries_of, named_values
from .._engine.network import ModelOutput, Network, predicting_children


def _marks(*values: Any) -> set[tuple[int, int]]:
    """The very objects within, with the count of writes to each: equal values may be chance."""
    leaves = [v for _, v in named_values(values, "") if v is not None and entries_of(v) is None]
    return {
        (id(v), version(v) if isinstance(v, Tensor) and not v.is_inference() else 0) for v in leaves
    }


def run_and_watch(
    network: Network, run: Callable[[], ModelOutput], call: Any, read: Callable[[Any], Tensor]
) -> tuple[ModelOutput, str | None]:
    """What ``run`` gives for ``call``, and the child that gave just that for just those inputs."""
    model = network.model
    if network.output_fn is not None or network.submodule is not None or is_compiled(model):
        return run(), network.submodule
    given, calls = _marks(call), []

    def catch(name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        same = _marks(args, kwargs) <= given
        result = forward(*args, **kwargs)
        calls.append((name, same, _marks(result), result))  # the result keeps its ids in use
        return result

    names = predicting_children(model)
    with intercepted({model.get_submodule(n): functools.partial(catch, n) for n in names}):
        ran = run()
    if len(calls) != 1:
        return ran, None
    name, same, marks, result = calls[0]
    with suppress(TypeError):  # the child may give several things, of which forward picks one
        if same and _marks(ran.output) <= marks and read(result) is ran.output:
            return ran, name
    return ran, None
