"""The inputs that a model takes, as far as its signature tells."""

import inspect
import itertools
from contextlib import suppress
from inspect import Parameter
from typing import Any

from torch import nn

from .batches import TARGET_KEYS


class Inputs:
    """The names of a model's arguments, sorted by how a batch can fill them.

    With a ``signature`` of None, the model is taken to accept any call. One that
    ``prefers_whole`` gets a list or a mapping as one argument, and not spread out over several.
    """

    def __init__(self, signature: inspect.Signature | None, *, prefers_whole: bool = False) -> None:
        self.signature = signature
        self.prefers_whole = prefers_whole
        parameters = []
        if signature is not None:
            parameters = list(signature.parameters.values())
        kinds = {parameter.kind for parameter in parameters}
        starred = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        named = [parameter for parameter in parameters if parameter.kind not in starred]

        self.names = [p.name for p in named]
        self.positional = [p.name for p in named if p.kind is not Parameter.KEYWORD_ONLY]
        self.required = [p.name for p in named if p.default is Parameter.empty]
        #: The optional arguments that may take an input tensor. That leaves out flags, whose
        #: default is not None, and labels, which a model takes only to compute its loss.
        self.optional = [p.name for p in named if p.default is None and p.name not in TARGET_KEYS]
        self.takes_any_keyword = signature is None or Parameter.VAR_KEYWORD in kinds
        self._takes_any_positional = signature is None or Parameter.VAR_POSITIONAL in kinds

    def most_by_position(self, n_entries: int) -> int:
        """Count how many of a batch's first ``n_entries`` can be inputs."""
        if self._takes_any_positional:
            return n_entries
        takes_a_tensor = {*self.required, *self.optional}
        n_usable = len(list(itertools.takewhile(takes_a_tensor.__contains__, self.positional)))
        return min(n_entries, max(1, n_usable))

    def accept(self, args: tuple[Any, ...], kwargs: dict[Any, Any]) -> bool:
        """Tell whether a call with these arguments fits the signature."""
        if self.signature is None:
            return True
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Give a call's arguments by name. Those that go to ``*args`` are left out."""
        return dict(zip(self.positional, args, strict=False)) | kwargs

    def unfilled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
        """Name the optional inputs that a call leaves out."""
        filled = self.by_name(args, kwargs)
        return [name for name in self.optional if name not in filled]


def forward_signature(module: nn.Module) -> inspect.Signature:
    """Give the signature of a module's ``forward``; an empty one where Python cannot tell."""
    with suppress(AttributeError, TypeError, ValueError):
        return inspect.signature(module.forward)
    return inspect.Signature()
