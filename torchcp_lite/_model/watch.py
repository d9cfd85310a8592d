"""Telling at every call, and cheaply, whether a model is still the one that was calibrated."""

import weakref
from typing import Any

import torch
from torch import nn

from .._math.digest import digest
from .._torch import private
from .._torch.modes import clear_caches
from .._torch.tensors import is_tracing
from .changes import ChangeDetector
from .identity import (
    DIFFERENCES,
    Identity,
    compare_identity,
)
from .weights import own_weights


class ModelWatch:
    """Knows a model's identity, and hashes it again only after a cheap sign of a change."""

    def __init__(self, identity: Identity, model: nn.Module | None = None) -> None:
        """Pass ``model`` only if it is known to have this identity."""
        self.identity = identity
        #: The last verdict of :meth:`difference`, for traced code, which cannot look.
        self.found: str | None = None
        #: The verdict when the calibration was loaded, for a wrapper that does not check weights.
        self._found_at_load: str | None = None
        self._detector = self._listed = None if model is None else ChangeDetector(model, identity)
        #: Whether weights were loaded since the last look. Only compiled code needs to be told.
        self.loaded_since = False
        self._hooks: list[Any] = []

    def difference(self, model: nn.Module, *, thorough: bool = False) -> str | None:
        """Say what of ``model`` has changed, after reading all of it.

        If ``thorough``, it is hashed again in any case, as all ranks of a divided model must.
        """
        detector = self._detector
        same = (
            detector is not None
            and detector.unchanged(model)
            and detector.checksums.all_unchanged()
        )
        if not same:
            clear_caches(model)  # they may date from other weights
        if thorough or not same:
            now, self.found = compare_identity(model, self.identity)
            if not same:
                self._detector = self._listed = ChangeDetector(model, self.identity)
            if self.found is None:  # an older state knew less, and names may have changed
                self.identity = now
        return self.found

    def look_after_loading(self, model: nn.Module) -> str | None:
        """Say what of ``model`` differs, and keep that for calls that do not look."""
        self._found_at_load = self.difference(model)
        return self._found_at_load

    def verdict(self, model: nn.Module, *, look: bool) -> str | None:
        """Say what has changed, after a quick ``look`` if that is wanted and possible."""
        if look and torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            return self._difference_in_export()
        if is_tracing():
            return self.found if look else self._found_at_load
        if not look:  # the right weights may have been loaded since
            return self._found_at_load and self.look_after_loading(model)
        detector = self._detector
        if (
            not self.found
            and detector
            and detector.unchanged(model)
            and detector.checksums.next_unchanged()
        ):
            return None
        self._detector = None if self.found is None else detector
        return self.difference(model)

    def look_before_compiling(self, model: nn.Module) -> None:
        """Check the model now, and have a later ``load_state_dict`` into any of it noted."""
        self.difference(model)
        self.loaded_since = False
        for handle in self._hooks:
            handle.remove()
        holders = [module for module in model.modules() if own_weights(module)]
        self._hooks = [
            m.register_load_state_dict_post_hook(_LoadHook(self)) for m in {model, *holders}
        ]

    def _difference_in_export(self) -> str | None:
        """An exporter has put stand-ins into the model, so this reads the tensors listed before."""
        if self.found is None and self._detector is not None:
            with private.outside_export():
                same = digest(sorted(self._detector.weights.items())) == self.identity["weights"]
            return None if same else DIFFERENCES["weights"]
        return self.found

    def detector(self, model: nn.Module, *, checked: bool) -> "ChangeDetector":
        """Give the lists of ``model``. ``checked`` says that :meth:`verdict` has just seen it."""
        if checked and self._detector is not None:
            return self._detector
        if self._listed is None or not self._listed.same_modules(model):
            # Kept apart, since nothing vouches for these weights.
            self._listed = ChangeDetector(model, self.identity, reads=False)
        return self._listed


class _LoadHook:
    """Tells a watch of a load. A copy or a pickle of the model gets one that does nothing."""

    def __init__(self, watch: ModelWatch | None = None) -> None:
        self._watch = watch and weakref.ref(watch)

    def __call__(self, module: nn.Module, keys: object) -> None:
        if watch := self._watch and self._watch():
            watch.loaded_since = True

    def __reduce__(self) -> tuple[Any, ...]:
        return _LoadHook, ()
