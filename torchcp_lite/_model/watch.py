"""Telling whether a model is still the one that was calibrated, cheaply enough for every call.

The model's *identity* (identity.py) decides that, but its digests read every weight. So they are
taken again only after a *sign* of a change (changes.py), such as a tensor at another address.
"""

import enum
import weakref
from typing import Any

import torch
from torch import nn

from .._math.digest import digest
from .._torch import private
from .._torch.modes import clear_caches
from .._torch.tensors import is_tracing
from .changes import ChangeSigns
from .identity import DIFFERENCES, Identity, compare_identity
from .weights import own_weights


class Look(enum.Enum):
    """How closely a model is looked at, from the cheapest way to the surest."""

    #: Not at all, as under ``check_weights=False``. A change found after loading is still reported.
    NONE = enum.auto()
    #: At the cheap signs, and at a few more of the weights with each call.
    QUICK = enum.auto()
    #: At the cheap signs and at all the weights.
    FULL = enum.auto()
    #: As ``FULL``, for a calibration that has just been loaded. If this finds a change, each later
    #: ``NONE`` looks fully too, until the change is gone.
    AFTER_LOAD = enum.auto()
    #: The digests are taken anew even without a sign. For a sharded model that gathers the
    #: weights, so every rank must do it, whatever its own signs show.
    REHASH = enum.auto()


class ModelWatch:
    """Knows a model's identity, and takes the digests again only after a sign of a change."""

    def __init__(self, identity: Identity, model: nn.Module | None = None) -> None:
        """Pass ``model`` only if it is known to have this identity."""
        self.identity = identity
        #: Whether weights were loaded since the model was compiled.
        self.loaded_since_compiling = False
        #: The change that the last digests showed. Traced code cannot look, and relies on this.
        self._last_change: str | None = None
        #: The change that ``Look.AFTER_LOAD`` found, for as long as it lasts.
        self._change_at_load: str | None = None
        #: The signs as they were when the digests were last taken.
        self._signs: ChangeSigns | None = None
        if model is not None:
            self._signs = ChangeSigns(model, identity)
        #: For calls that do not look, signs that only serve to list the modules.
        self._unchecked_signs = self._signs
        self._load_hooks: list[Any] = []

    def find_change(self, model: nn.Module, look: Look) -> str | None:
        """Name what of ``model`` differs from the calibrated one, such as its weights, or None."""
        if look is Look.QUICK:
            return self._look_quickly(model)
        if look is Look.NONE and (self._change_at_load is None or is_tracing()):
            return self._change_at_load
        change = self._look_fully(model, rehash=look is Look.REHASH)
        # NONE gets here only if a load left other weights. The right ones may have come meanwhile.
        if look is Look.AFTER_LOAD or look is Look.NONE:
            self._change_at_load = change
        return change

    def _look_quickly(self, model: nn.Module) -> str | None:
        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            return self._look_during_export()
        if is_tracing():
            return self._last_change
        signs = self._signs
        if signs is not None and self._last_change is None:
            if signs.unchanged(model) and signs.checksums.next_unchanged():
                return None
            self._signs = None  # they have shown a change, so reading them all would add nothing
        return self._look_fully(model)

    def _look_fully(self, model: nn.Module, *, rehash: bool = False) -> str | None:
        signs = self._signs
        is_untouched = (
            signs is not None and signs.unchanged(model) and signs.checksums.all_unchanged()
        )
        if is_untouched and not rehash:
            return self._last_change
        if not is_untouched:
            clear_caches(model)  # they may date from other weights
        present, self._last_change = compare_identity(model, self.identity)
        if not is_untouched:
            self._signs = ChangeSigns(model, self.identity)
            self._unchecked_signs = self._signs
        if self._last_change is None:
            # Update the identity: an older format has fewer keys, and wrapping renames weights.
            self.identity = present
        return self._last_change

    def _look_during_export(self) -> str | None:
        """Check the weights that the signs list, since an exporter puts fake ones in the model."""
        if self._last_change is not None or self._signs is None:
            return self._last_change
        with private.outside_export():
            present = digest(sorted(self._signs.weights.items()))
        if present == self.identity["weights"]:
            return None
        return DIFFERENCES["weights"]

    def prepare_for_compiling(self, model: nn.Module) -> None:
        """Look at the model now, since compiled code cannot.

        A later ``load_state_dict``, into the model or a submodule, sets ``loaded_since_compiling``.
        """
        self._look_fully(model)
        self.loaded_since_compiling = False
        for handle in self._load_hooks:
            handle.remove()
        holders = {model, *(module for module in model.modules() if own_weights(module))}
        self._load_hooks = [m.register_load_state_dict_post_hook(_LoadHook(self)) for m in holders]

    def signs(self, model: nn.Module, *, just_looked: bool) -> ChangeSigns:
        """Give the signs of ``model``, whose lists of modules and dtypes save a call some work.

        ``just_looked`` says that :meth:`find_change` has just checked this model. Without that, new
        signs are made and kept whenever the model's modules have changed.
        """
        if just_looked and self._signs is not None:
            return self._signs
        if self._unchecked_signs is None or not self._unchecked_signs.same_modules(model):
            # They must not become _signs, since no digest has confirmed the present weights.
            self._unchecked_signs = ChangeSigns(model, self.identity, with_checksums=False)
        return self._unchecked_signs


class _LoadHook:
    """Tells a watch of a load. A copy or a pickle of the model gets one that does nothing."""

    def __init__(self, watch: ModelWatch | None = None) -> None:
        self._watch = None if watch is None else weakref.ref(watch)

    def __call__(self, module: nn.Module, keys: object) -> None:
        if self._watch is None:
            return
        watch = self._watch()
        if watch is not None:
            watch.loaded_since_compiling = True

    def __reduce__(self) -> tuple[Any, ...]:
        return _LoadHook, ()
