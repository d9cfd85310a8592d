"""The inputs that a model takes, as far as its signature tells."""

import inspect
import math
from typing import Any

from .._inputs.boxes import holds_boxes
from .._inputs.class_names import holds_text, text_per_sample
from .batches import TARGET_KEYS, is_numeric


class Inputs:
    """The inputs that a call takes, as far as its signature tells."""

    def __init__(
        self, signature: inspect.Signature | None, class_names: list[str] | None = None
    ) -> None:
        self.signature, self._class_names = signature, class_names or []
        all_of = [] if signature is None else list(signature.parameters.values())
        named = [p for p in all_of if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.names = [p.name for p in named]
        self.positional = [p.name for p in named if p.kind is not p.KEYWORD_ONLY]
        self.required = [p.name for p in named if p.default is p.empty]
        #: Those that may take a tensor. A flag's default is not None, and labels are for a loss.
        self.optional = [p.name for p in named if p.default is None and p.name not in TARGET_KEYS]
        self.any_keyword = signature is None or any(p.kind is p.VAR_KEYWORD for p in all_of)
        open_ended = signature is None or any(p.kind is p.VAR_POSITIONAL for p in all_of)
        usable = [name in (*self.required, *self.optional) for name in self.positional]
        #: The most inputs that a batch can give by position.
        self.most = math.inf if open_ended else max(1, [*usable, False].index(False))

    def may_be_target(self, value: Any) -> bool:
        """Whether an entry holds numbers or class names, and not paths or the like."""
        named = holds_text(value) and any(
            not isinstance(row, str) or row in self._class_names for row in text_per_sample(value)
        )
        return named or is_numeric(value) or holds_boxes(value)

    def accept(self, args: tuple[Any, ...], kwargs: dict[Any, Any]) -> bool:
        """Whether such a call fits."""
        try:
            if self.signature is not None:
                self.signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def unfilled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
        """The optional inputs that such a call leaves out."""
        given = {*self.positional[: len(args)], *kwargs}
        return [name for name in self.optional if name not in given]
