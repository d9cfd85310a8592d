"""Fitted state: how it is held, moved, saved and loaded."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict, TypeVar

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
    damaged,
    read_header,
    verify_checksum,
    with_checksum,
    write_header,
)

_Self = TypeVar("_Self", bound="FittedModule")

_FIT_IDS = itertools.count()
_OWN_HOOK = -1  # torch counts its own keys up from 0


class FitMetadata(TypedDict, total=False):
    """The plain values of a fit. Each class declares its own keys in a subclass of this."""

    #: Why the fit had stopped holding by the time it was saved.
    stale: str


def device_only(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """The device move within one of ``nn.Module``'s conversions, without its change of dtype."""

    def move(tensor: Tensor) -> Tensor:
        probe = convert(torch.empty(0, dtype=torch.float32, device=tensor.device))
        return tensor.to(working_device(probe))

    return move


class FittedModule(Configured, nn.Module):
    """A module whose fit is buffers of any size, and plain ``fit_metadata`` such as a class count.

    Buffers are replaced and never written to, so keeping an earlier fit takes no copy.
    """

    #: Whether its state goes on changing in use, so that its promise holds for any model.
    _adapts = False
    #: What the ``Calibration`` that last held it knew of its model and of the other parts.
    _fitted_for: dict[str, Any] | None = None
    _fit_id = -1
    _snapshot: Snapshot | None = None
    _device: torch.device | None = None
    _derived: dict[str, Any]
    #: Attributes that hold within one process only, and so are not pickled.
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
        self.fit_metadata: Any = {}
        load_hooks(self)[_OWN_HOOK] = _after_load

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "fit_metadata":
            self._count_fit()

    def _count_fit(self) -> None:
        vars(self).update(_fit_id=next(_FIT_IDS), _fitted_for=None)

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
        if (change := self._changed_part()) is not None:
            raise StaleCalibrationError(
                f"{change}, so this {type(self).__name__} no longer holds. Give it objects of its "
                "own, and fit again."
            )

    def _take_snapshot(self) -> None:
        """Note that the parts within, as they are now, belong together."""
        self._snapshot = Snapshot(self)

    def _changed_part(self) -> str | None:
        """How the parts within have changed since then, if they have."""
        stale: str | None = self.fit_metadata.get("stale")
        return stale or (None if self._snapshot is None else self._snapshot.change())

    def store(self, **tensors: Tensor) -> None:
        """Keep copies of ``tensors`` as buffers that autograd can use, even in inference mode.

        Args:
            tensors: What the fit consists of. Each becomes a saved attribute of its name.
        """
        with torch.inference_mode(False):
            for name, tensor in tensors.items():
                buffers(self)[name] = tensor.detach().clone(memory_format=torch.contiguous_format)
        self._count_fit()

    def _derive(self) -> None:
        """Work out from the fit what prediction looks up, with :meth:`_store_derived`."""

    def _store_derived(self, **values: Any) -> None:
        """Keep what follows from the fit, and so is not saved."""
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        self.store(**tensors)
        unsaved_buffers(self).update(tensors)
        self._derived = {name: value for name, value in values.items() if name not in tensors}

    def _forget(self) -> None:
        """Drop the fit of this part, and of those within it that learn."""
        for part in self._parts():
            if part is self or part._learns:
                part.fit_metadata, part._snapshot = {}, None
                buffers(part).clear()

    @contextmanager
    def _transaction(self, *others: dict[str, Any]) -> Iterator[None]:
        """If the block fails, put back the fit of this and the parts within, and ``others``."""
        own = [table for p in self._parts() for table in (vars(p), buffers(p), p.fit_metadata)]
        tables = [*own, *others]
        saved = [dict(table) for table in tables]
        try:
            yield
        except BaseException:
            for table, before in zip(tables, saved, strict=True):
                table.clear()
                table.update(before)
            raise

    def _shallow_copy(self: _Self) -> _Self:
        """The fit as it is at this instant. Changing the copy's own buffers leaves this alone."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        own = {"_buffers": dict(buffers(twin)), "fit_metadata": dict(twin.fit_metadata)}
        vars(twin).update(own)
        return twin

    def _change_at_once(self: _Self, change: Callable[[_Self], object]) -> _Self:
        """Apply ``change`` to a copy, and take over the result in one step.

        An interrupt, another thread and a forked process all find the old state or the new.
        """
        # A lock for each process, since a fork may copy one that another thread holds.
        with vars(self).setdefault("_locks", {}).setdefault(os.getpid(), threading.RLock()):
            change(draft := self._shallow_copy())
            vars(self).update(vars(draft))
        return self

    def _parts(self) -> list["FittedModule"]:
        return [module for module in self.modules() if isinstance(module, FittedModule)]

    def extra_repr(self) -> str:
        shown = {k: v for k, v in self.settings().items() if not isinstance(v, nn.Module)}
        return ", ".join(f"{k}={getattr(v, '__name__', None) or repr(v)}" for k, v in shown.items())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FittedModule":
        # Rounding would move thresholds: bfloat16 turns 0.9985 into 1.
        move, own = device_only(fn), dict(buffers(self))
        buffers(self).clear()
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            buffers(self).update(own)
        with torch.inference_mode(False):
            buffers(self).update({k: move(v) for k, v in own.items() if v is not None})
        self._device = move(torch.empty(0, device=self._device)).device
        return self

    def _saved_metadata(self) -> dict[str, Any]:
        change = self._changed_part()  # it must stay known, since loading takes a new snapshot
        return self.fit_metadata if change is None else {**self.fit_metadata, "stale": change}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        now = self._shallow_copy() if self._adapts else self
        nn.Module._save_to_state_dict(now, destination, prefix, keep_vars)
        saved = {k: destination[prefix + k] for k in buffers(now) if prefix + k in destination}
        destination[prefix + HEADER] = write_header(describe(now), now._saved_metadata(), saved)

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
        if prefix + HEADER in state_dict:
            header = read_header(state_dict, prefix)
            with self._transaction():  # a module of the user's may be loading this one
                self._adopt(header, state_dict, prefix)
        else:
            missing_keys.append(prefix + HEADER)
        others = {key: value for key, value in state_dict.items() if key != prefix + HEADER}
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, *rest)

    def _adopt(self, header: dict[str, Any], state: Mapping[str, Tensor], prefix: str) -> None:
        if difference := first_difference(header["part"], describe(self)):
            raise ValueError(
                f"This state was saved with other settings: {difference}. Its guarantee would not "
                "hold here. Build the object as it was saved, or fit it again."
            )
        self._adopt_settings(header["part"])
        buffers(self).clear()
        self.store(**{name: state[prefix + name].to(self._device) for name in header["tensors"]})
        self.fit_metadata, self._snapshot = self._current_metadata(header), None
        if not self.fit_metadata:
            return
        try:
            self._check_loaded(header.get("shapes", {}), state, prefix)
            self._derive()
        except (AttributeError, IndexError, KeyError, TypeError) as error:
            raise damaged(f"{prefix}{HEADER} lacks some of its fit ({error})") from error

    def _current_metadata(self, header: dict[str, Any]) -> dict[str, Any]:
        """The ``fit_metadata`` in a header of any format version."""
        facts: dict[str, Any] = header["facts"]
        return facts

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        """The shapes that the rest of the fit implies, by which format 1 shows a cut tensor."""
        return {}

    def _check_loaded(
        self, shapes: dict[str, list[int]], state: Mapping[str, Tensor], prefix: str
    ) -> None:
        for name, shape in (*shapes.items(), *self._expected_shapes().items()):
            if (found := tuple(self.get_buffer(name).shape)) != tuple(shape):
                raise damaged(f"{prefix}{name} has shape {found}; expected {tuple(shape)}")
        for name, child in self.named_modules():
            if name and isinstance(child, FittedModule):
                read_header(state, f"{prefix}{name}.")  # now, while nothing of it is in use

    def _loaded(self, *, unpickled: bool) -> None:
        """Called once this part and those within it are loaded."""
        if self.fit_metadata and self._snapshot is None:  # else the state had nothing for this part
            self._take_snapshot()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not is_built_in(type(self)):
            return super().__reduce_ex__(protocol)
        # By the name in the state format, and not by module, which is then free to move.
        return new_object, (type(self).__name__,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        now = self._shallow_copy() if self._adapts else self
        state = nn.Module.__getstate__(now)
        header = with_checksum({"facts": dict(now._saved_metadata())}, buffers(now))
        hooks = load_hooks(self)
        plain = type(hooks)((key, hook) for key, hook in hooks.items() if key != _OWN_HOOK)
        kept = {k: plain if v is hooks else v for k, v in state.items() if k not in self._unpickled}
        return {**kept, "_fit": header, "fitted_for": self._fitted_for}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state) if "_fit" in state else older_formats.upgraded_attributes(state)
        header = state.pop("_fit")
        fitted_for = state.pop("fitted_for", None)
        check_format(header["format"])
        verify_checksum(header, state["_buffers"], f"the pickled {type(self).__name__}")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        load_hooks(self)[_OWN_HOOK] = _after_load
        self.fit_metadata = self._current_metadata(header)
        if self.fit_metadata:
            self._derive()
        self._fitted_for = fitted_for
        self._loaded(unpickled=True)


def _after_load(module: FittedModule, incompatible_keys: Any) -> None:
    module._loaded(unpickled=False)
