"""Constructor arguments as plain values, so that a saved part can be compared and rebuilt."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from .older_formats import LATER_SETTINGS

_Buildable = TypeVar("_Buildable", bound=Callable[..., Any])

# Names in a file are looked up here and nowhere else: loading imports nothing.
_KNOWN: dict[str, Callable[..., Any]] = {}


def register(item: _Buildable) -> _Buildable:
    """Let saved states name this class or function of the package."""
    _KNOWN[item.__name__] = item
    return item


def new_object(name: str) -> Any:
    """Make an empty instance of the class that states call ``name``. Pickles name this function."""
    kind: Any = _KNOWN[name]
    return kind.__new__(kind)


def is_built_in(item: Any) -> bool:
    """Whether it is a class or function that states can name."""
    return _KNOWN.get(getattr(item, "__name__", "")) is item


@functools.cache
def _argument_names(kind: type) -> tuple[str, ...]:
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]  # type: ignore[misc]
    return tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))


class Configured:
    """Keeps each constructor argument in an attribute of the same name."""

    #: The arguments that were left at None. Their attributes hold the value in effect, which each
    #: fit chooses and a loaded state brings along.
    _automatic: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith("torchcp_lite."):
            register(cls)

    def settings(self) -> dict[str, Any]:
        """The arguments that would build this object again."""
        names = _argument_names(type(self))  # type: ignore[arg-type]
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def __setattr__(self, name: str, value: Any) -> None:
        # The fit would go on answering for the old value.
        if self.__dict__.get("fit_metadata") and name in self.settings():
            raise AttributeError(
                f"{name} cannot change after fit. Build a new {type(self).__name__}"
                + (", or pass alpha= when predicting." if name == "alpha" else ".")
            )
        if name in self._automatic:
            self._automatic = tuple(other for other in self._automatic if other != name)
        super().__setattr__(name, value)

    def _adopt_settings(self, description: dict[str, Any]) -> None:
        """Take the values that the automatic arguments had in a saved state."""
        saved = {**LATER_SETTINGS, **description.get("settings", {})}
        for name in self._automatic:
            vars(self)[name] = tuple(saved[name]) if isinstance(saved[name], list) else saved[name]


def describe(value: Any) -> Any:
    """``value`` as JSON data. What is not the package's own is only named."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple | nn.ModuleList):
        return [describe(item) for item in value]
    if isinstance(value, Configured):
        kind = type(value)
        settings = {name: describe(item) for name, item in value.settings().items()}
        label = "type" if is_built_in(kind) else "custom"
        automatic = {"automatic": list(value._automatic)} if value._automatic else {}
        return {label: kind.__name__, "settings": settings, **automatic}
    name = getattr(value, "__name__", type(value).__name__)
    return {"function": name} if is_built_in(value) else {"custom": name}


def rebuild(description: Any) -> Any:
    """The unfitted object that :func:`describe` described."""
    if isinstance(description, list):
        return [rebuild(item) for item in description]
    if not isinstance(description, dict):
        return description
    name = description.get("type") or description.get("function")
    if name not in _KNOWN:
        raise LookupError(name or description["custom"])
    if "function" in description:
        return _KNOWN[name]
    settings = description["settings"] | dict.fromkeys(description.get("automatic", ()))
    return _KNOWN[name](**{key: rebuild(item) for key, item in settings.items()})


def first_difference(saved: Any, here: Any, path: str = "it") -> str | None:
    """Where two descriptions part, in words. Seeds pass, and what is automatic ``here``."""
    if isinstance(saved, list) and isinstance(here, list) and len(saved) == len(here):
        pairs = [(a, b, f"{path}[{i}]") for i, (a, b) in enumerate(zip(saved, here, strict=True))]
    elif isinstance(saved, dict) and isinstance(here, dict) and _name(saved) == _name(here):
        old = {**LATER_SETTINGS, **saved.get("settings", {})}
        new = here.get("settings", {})
        keys = [*saved.get("settings", {}), *(key for key in new if key in LATER_SETTINGS)]
        free = ("seed", *here.get("automatic", ()))
        pairs = [(old[key], new.get(key), key) for key in keys if key not in free]
    else:
        return None if saved == here else f"{path} was {_name(saved)} and is {_name(here)} here"
    return next(filter(None, (first_difference(*pair) for pair in pairs)), None)


def _name(description: Any) -> str:
    if isinstance(description, dict):
        return str(next(value for key, value in description.items() if key != "settings"))
    if isinstance(description, list):
        return f"[{', '.join(map(_name, description))}]"
    return repr(description)
