"""The base class of all that has a fit: how that fit is held, moved, saved, loaded and pickled.

A fit consists of buffers, which ``store`` sets, and of plain values in ``fit_metadata``. A state
dict holds the buffers and one more tensor, the header that ``state_format.py`` describes.

A *part* here is any ``FittedModule`` within another, such as the score within a rule. A module's
fit holds only while its parts stay as they were, which ``snapshot.py`` watches.

A subclass may override these hooks:

- ``_derive`` works out from the fit what prediction looks up, also after loading.
- ``_expected_shapes`` and ``_check_loaded`` refuse a damaged state.
- ``_saved_metadata`` and ``_upgraded_metadata`` convert the metadata on its way out and in.
- ``_finish_loading`` runs once a module and all within it are loaded.
"""

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict, TypeVar, cast

import torch
from torch import Tensor, nn

from .._errors import NotFittedError, StaleCalibrationError
from .._torch.private import buffers, load_hooks, unsaved_buffers
from .._torch.tensors import working_device
from . import older_formats
from .settings import Configured, describe, first_difference, is_built_in, new_object
from .snapshot import Snapshot
from .state_format import (
    HEADER,
    check_format,
    damaged_state,
    read_header,
    verify_checksum,
    with_checksum,
    write_header,
)

_Self = TypeVar("_Self", bound="FittedModule")

#: Numbers the fits of this process, so that a module can tell when a part was fitted again.
_FIT_IDS = itertools.count()
#: The key of the package's own hook among a module's load hooks. torch counts its keys up from 0.
_LOAD_HOOK_KEY = -1


class FitMetadata(TypedDict, total=False):
    """The plain values of a fit. Each class declares its own keys in a subclass of this."""

    #: Why the fit had stopped holding by the time it was saved.
    stale: str


class FittedModule(Configured, nn.Module):
    """A module whose fit is buffers of any size, and plain ``fit_metadata`` such as a class count.

    Buffers are replaced and never written to, so keeping an earlier fit takes no copy.
    """

    #: Whether its state goes on changing in use, as that of a rule for streams does. The guarantee
    #: of such a module holds for any model.
    _adapts = False
    #: The model and the pipeline that this fit was made with. ``_binding/calibration.py`` writes
    #: and reads it, and a new fit resets it to None.
    _fitted_for: dict[str, Any] | None = None
    #: Changes whenever the fit does.
    _fit_id = -1
    #: The parts within, as they were when this was fitted or loaded.
    _snapshot: Snapshot | None = None
    #: Where the module was last moved to, which is where a loaded fit goes.
    _device: torch.device | None = None
    #: The values other than tensors that :meth:`_store_derived` was given.
    _derived: dict[str, Any]
    #: Attributes that a pickle leaves out, mostly since they hold within one process only. It has
    #: ``fit_metadata`` and ``_fitted_for`` under other keys; see :meth:`__getstate__`.
    _unpickled: tuple[str, ...] = (
        "_fit_id",
        "_fitted_for",
        "_snapshot",
        "_device",
        "_derived",
        "_locks",
        "fit_metadata",
    )

    def __init__(self) -> None:
        nn.Module.__init__(self)
        self.fit_metadata: FitMetadata = {}
        load_hooks(self)[_LOAD_HOOK_KEY] = _after_load

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "fit_metadata":
            self._mark_new_fit()

    def extra_repr(self) -> str:
        arguments = []
        for name, value in self.settings().items():
            if not isinstance(value, nn.Module):  # torch prints those itself
                shown = getattr(value, "__name__", None) or repr(value)
                arguments.append(f"{name}={shown}")
        return ", ".join(arguments)

    # Whether there is a fit, and whether it still holds

    @property
    def _learns(self) -> bool:
        """Whether it needs samples to learn from."""
        return True

    @property
    def fitted(self) -> bool:
        """Whether ``fit`` has run, or a fitted state was loaded."""
        return len(self.fit_metadata) > 0

    def _require_fit(self) -> None:
        """Refuse use before ``fit``, and after a change to the parts within."""
        if not self.fitted:
            raise NotFittedError(
                f"This {type(self).__name__} is not fitted. Call fit on held-out samples first, or "
                "load a fitted state with load_state_dict."
            )
        change = self._change_since_fit()
        if change is not None:
            raise StaleCalibrationError(
                f"{change}, so this {type(self).__name__} no longer holds. Give it objects of its "
                "own, and fit again."
            )

    def _take_snapshot(self) -> None:
        """Record the parts within as they are now, so that a later change to them is noticed."""
        self._snapshot = Snapshot(self)

    def _change_since_fit(self) -> str | None:
        """Say how the parts within have changed since the fit, or give None if they have not."""
        change_before_saving: str | None = self.fit_metadata.get("stale")
        if change_before_saving:
            return change_before_saving
        if self._snapshot is None:
            return None
        return self._snapshot.change()

    def _parts(self) -> list["FittedModule"]:
        """List this module, and all within it that can hold a fit."""
        return [module for module in self.modules() if isinstance(module, FittedModule)]

    # Changing the fit

    def store(self, **tensors: Tensor) -> None:
        """Save fitted parameters as buffers of this module.

        They are copied, so that autograd can use them even if they were made in inference mode.

        Args:
            **tensors: The fitted parameters, by name. Each becomes an attribute, and is saved with
                the module.
        """
        with torch.inference_mode(False):
            for name, tensor in tensors.items():
                buffers(self)[name] = tensor.detach().clone(memory_format=torch.contiguous_format)
        self._mark_new_fit()

    def _mark_new_fit(self) -> None:
        """Take a new ``_fit_id``, by which the modules around this one notice the change."""
        vars(self).update(_fit_id=next(_FIT_IDS), _fitted_for=None)

    def _derive(self) -> None:
        """Work out from the fit what prediction looks up, and pass it to :meth:`_store_derived`."""

    def _store_derived(self, **values: Any) -> None:
        """Keep what follows from the fit, unsaved: tensors as buffers, the rest in ``_derived``."""
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        self.store(**tensors)
        unsaved_buffers(self).update(tensors)
        self._derived = {name: value for name, value in values.items() if name not in tensors}

    def _forget(self) -> None:
        """Drop the fit of this part, and of those within it that learn."""
        for part in self._parts():
            if part is self or part._learns:
                part.fit_metadata = {}
                part._snapshot = None
                buffers(part).clear()

    @contextmanager
    def _transaction(self, *others: dict[str, Any]) -> Iterator[None]:
        """If the block fails, put back the fit of this module and of the parts within it.

        The dicts ``others``, such as the attributes of its owner, are put back too.
        """
        dicts: list[Any] = []
        for part in self._parts():
            dicts += [vars(part), buffers(part), part.fit_metadata]
        dicts += others
        backups = [dict(live) for live in dicts]
        try:
            yield
        except BaseException:
            for live, backup in zip(dicts, backups, strict=True):
                live.clear()
                live.update(backup)
            raise

    def _shallow_copy(self: _Self) -> _Self:
        """Copy the fit as it is at this instant, without copying a tensor.

        Setting the copy's buffers or metadata leaves this module alone. Its parts are shared.
        """
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        # These are read from the copy, since another thread may have changed self by now.
        vars(copy).update(_buffers=dict(buffers(copy)), fit_metadata=dict(copy.fit_metadata))
        return copy

    def _change_at_once(self: _Self, change: Callable[[_Self], object]) -> _Self:
        """Apply ``change`` to a copy, and take over the result in one step.

        An interrupt, another thread and a forked process all find the old state or the new.
        """
        # A lock for each process, since a fork may copy one that another thread holds.
        locks = vars(self).setdefault("_locks", {})
        with locks.setdefault(os.getpid(), threading.RLock()):
            draft = self._shallow_copy()
            change(draft)
            vars(self).update(vars(draft))
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FittedModule":
        """Follow ``to``, ``cuda``, ``half`` and the like, but keep the dtypes of the fit.

        Rounding would move thresholds: bfloat16 turns 0.9985 into 1.
        """
        move = device_only(fn)
        fit_buffers = dict(buffers(self))
        buffers(self).clear()  # hides them from torch's conversion
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            buffers(self).update(fit_buffers)
        with torch.inference_mode(False):
            moved = {name: move(value) for name, value in fit_buffers.items() if value is not None}
        buffers(self).update(moved)
        # A module without a fit has no tensor to show its device, so move an empty one.
        self._device = move(torch.empty(0, device=self._device)).device
        return self

    # Saving a state dict

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        steady = self._steady()
        nn.Module._save_to_state_dict(steady, destination, prefix, keep_vars)
        saved_tensors = {
            name: destination[prefix + name]
            for name in buffers(steady)
            if prefix + name in destination
        }
        header = write_header(describe(steady), steady._saved_metadata(), saved_tensors)
        destination[prefix + HEADER] = header

    def _steady(self: _Self) -> _Self:
        """Give the module in a form that another thread's update cannot change during a save."""
        if self._adapts:
            return self._shallow_copy()
        return self

    def _saved_metadata(self) -> dict[str, Any]:
        """Give the ``fit_metadata`` as it is to be saved."""
        change = self._change_since_fit()
        if change is None:
            return cast("dict[str, Any]", self.fit_metadata)
        # Loading takes a new snapshot, which would hide the change.
        return {**self.fit_metadata, "stale": change}

    # Loading a state dict

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As for any module. If the state is refused, the earlier fit stays."""
        with self._transaction():
            return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        *rest: Any,
    ) -> None:
        header_key = prefix + HEADER
        if header_key in state_dict:
            header = read_header(state_dict, prefix)
            # If a user's module around this one is loading, our load_state_dict and its transaction
            # have not run.
            with self._transaction():
                self._adopt_state(header, state_dict, prefix)
        else:
            missing_keys.append(header_key)
        tensors = {key: value for key, value in state_dict.items() if key != header_key}
        super()._load_from_state_dict(tensors, prefix, local_metadata, strict, missing_keys, *rest)

    def _adopt_state(
        self, header: dict[str, Any], state: Mapping[str, Tensor], prefix: str
    ) -> None:
        """Replace this module's own fit by the saved one, or raise if their settings differ.

        ``header["part"]`` describes the saved settings, and ``header["facts"]`` is the metadata.
        """
        difference = first_difference(header["part"], describe(self))
        if difference is not None:
            raise ValueError(
                f"This state was saved with other settings: {difference}. Its guarantee would not "
                "hold here. Build the object as it was saved, or fit it again."
            )
        self._adopt_settings(header["part"])
        buffers(self).clear()
        self.store(**{name: state[prefix + name].to(self._device) for name in header["tensors"]})
        self.fit_metadata = self._upgraded_metadata(header)
        self._snapshot = None
        if not self.fit_metadata:  # it was saved without a fit
            return
        try:
            self._check_loaded(header.get("shapes", {}), state, prefix)
            self._derive()
        except (AttributeError, IndexError, KeyError, TypeError) as error:
            raise damaged_state(f"{prefix}{HEADER} lacks some of its fit ({error})") from error

    def _upgraded_metadata(self, header: dict[str, Any]) -> FitMetadata:
        """Give the ``fit_metadata`` in its present form, from a header of any format version."""
        metadata: FitMetadata = header["facts"]
        return metadata

    def _check_loaded(
        self, shapes: dict[str, list[int]], state: Mapping[str, Tensor], prefix: str
    ) -> None:
        """Raise if the buffers differ from the saved ``shapes``, or a part's state is damaged."""
        for name, expected in (*shapes.items(), *self._expected_shapes().items()):
            shape = tuple(self.get_buffer(name).shape)
            if shape != tuple(expected):
                raise damaged_state(f"{prefix}{name} has shape {shape}; expected {tuple(expected)}")
        # Verify the states of the parts within now, before any of them is put to use.
        for name, module in self.named_modules():
            if module is not self and isinstance(module, FittedModule):
                read_header(state, f"{prefix}{name}.")

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        """Give the shapes of buffers that the rest of the fit implies.

        They reveal a cut tensor in a state of format 1, which has no checksum.
        """
        return {}

    def _finish_loading(self, *, unpickled: bool) -> None:
        """Finish loading, once this part and those within it have their fits."""
        # _adopt_state drops the snapshot. If one is still there, the state had nothing for this
        # module, and its earlier fit must stay tied to the parts as they were.
        if self.fit_metadata and self._snapshot is None:
            self._take_snapshot()

    # Pickling and copying

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not is_built_in(type(self)):
            return super().__reduce_ex__(protocol)
        # Name the class as a state dict does, without its module, which is then free to move.
        return new_object, (type(self).__name__,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        steady = self._steady()
        attributes = nn.Module.__getstate__(steady)
        # The metadata goes into a short header, with a checksum that covers the buffers too.
        header = with_checksum({"facts": dict(steady._saved_metadata())}, buffers(steady))
        hooks = load_hooks(self)
        state = {}
        for name, value in attributes.items():
            if name in self._unpickled:
                continue
            state[name] = _without_own_hook(hooks) if value is hooks else value
        return {**state, "_fit": header, "fitted_for": self._fitted_for}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state) if "_fit" in state else older_formats.upgraded_attributes(state)
        header = state.pop("_fit")
        fitted_for = state.pop("fitted_for", None)
        check_format(header["format"])
        verify_checksum(header, state["_buffers"], f"the pickled {type(self).__name__}")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        load_hooks(self)[_LOAD_HOOK_KEY] = _after_load
        self.fit_metadata = self._upgraded_metadata(header)
        if self.fit_metadata:
            self._derive()
        self._fitted_for = fitted_for  # only now, since setting metadata or buffers resets it
        self._finish_loading(unpickled=True)


def device_only(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Make a function that moves a tensor to where ``convert`` would, but keeps its dtype."""

    def move(tensor: Tensor) -> Tensor:
        probe = convert(torch.empty(0, dtype=torch.float32, device=tensor.device))
        return tensor.to(working_device(probe))

    return move


def _after_load(module: FittedModule, incompatible_keys: Any) -> None:
    """Finish loading. torch calls this hook once a module and all within it are loaded."""
    module._finish_loading(unpickled=False)


def _without_own_hook(hooks: dict[int, Any]) -> dict[int, Any]:
    """Copy a module's load hooks without :func:`_after_load`, so that no pickle names that."""
    return type(hooks)((key, hook) for key, hook in hooks.items() if key != _LOAD_HOOK_KEY)
