"""Constructor arguments as plain values, so that a saved object can be compared and rebuilt.

An object's *settings* are the arguments of its constructor. The *description* of a value is JSON
data, in one of these forms:

- None, a bool, a number or a string stands for itself, and a list for a list of values.
- ``{"type": "APS", "settings": {...}}`` is one of the package's objects, with a description of each
  argument. A further key ``"automatic"`` lists the arguments that were left at None.
- ``{"function": name}`` is one of the package's functions.
- ``{"custom": name}`` is a user's object or function, which cannot be rebuilt. A subclass of one of
  the package's classes has ``"settings"`` too.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from .older_formats import LATER_SETTINGS

_Buildable = TypeVar("_Buildable", bound=Callable[..., Any])

#: The package's classes and functions, by name. Names in a file are looked up here and nowhere
#: else, so loading imports nothing.
_BUILT_IN: dict[str, Callable[..., Any]] = {}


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
        is_fitted = bool(self.__dict__.get("fit_metadata"))
        if is_fitted and name in self.settings():  # the fit would still be that of the old value
            remedy = f"Build a new {type(self).__name__}"
            if name == "alpha":
                remedy += ", or pass alpha= when predicting"
            raise AttributeError(f"{name} cannot change after fit. {remedy}.")
        if name in self._automatic:  # now the user has chosen it
            self._automatic = tuple(other for other in self._automatic if other != name)
        super().__setattr__(name, value)

    def _adopt_settings(self, description: dict[str, Any]) -> None:
        """Take the values that the automatic arguments had in a saved state."""
        # LATER_SETTINGS has the values of the arguments that older states do not name.
        saved = {**LATER_SETTINGS, **description.get("settings", {})}
        for name in self._automatic:
            value = saved[name]
            if isinstance(value, list):  # JSON has no tuples
                value = tuple(value)
            vars(self)[name] = value  # past __setattr__, so that it stays automatic


@functools.cache
def _argument_names(kind: type) -> tuple[str, ...]:
    """Give the names of a constructor's arguments, without ``self``, ``*args`` and ``**kwargs``."""
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]  # type: ignore[misc]
    return tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))


def register(item: _Buildable) -> _Buildable:
    """Let saved states name this class or function of the package."""
    _BUILT_IN[item.__name__] = item
    return item


def is_built_in(item: Any) -> bool:
    """Tell whether ``item`` is a class or function of the package that saved states can name."""
    return _BUILT_IN.get(getattr(item, "__name__", "")) is item


def new_object(name: str) -> Any:
    """Make an empty instance of the class that states call ``name``. Pickles name this function."""
    kind: Any = _BUILT_IN[name]
    return kind.__new__(kind)


def describe(value: Any) -> Any:
    """Give the description of a value, as the top of this file explains it."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple | nn.ModuleList):
        return [describe(item) for item in value]
    if isinstance(value, Configured):
        kind = type(value)
        origin = "type" if is_built_in(kind) else "custom"
        settings = {name: describe(item) for name, item in value.settings().items()}
        description: dict[str, Any] = {origin: kind.__name__, "settings": settings}
        if value._automatic:
            description["automatic"] = list(value._automatic)
        return description
    name = getattr(value, "__name__", type(value).__name__)
    if is_built_in(value):
        return {"function": name}
    return {"custom": name}


def rebuild(description: Any) -> Any:
    """Build the unfitted object that :func:`describe` described.

    Anything that is not the package's own raises a ``LookupError`` with its name.
    """
    if isinstance(description, list):
        return [rebuild(item) for item in description]
    if not isinstance(description, dict):
        return description
    name = description.get("type") or description.get("function")
    if name not in _BUILT_IN:
        raise LookupError(name or description["custom"])
    if "function" in description:
        return _BUILT_IN[name]
    left_at_none = dict.fromkeys(description.get("automatic", ()))
    settings = description["settings"] | left_at_none
    arguments = {key: rebuild(item) for key, item in settings.items()}
    return _BUILT_IN[name](**arguments)


def first_difference(saved: Any, here: Any, path: str = "it") -> str | None:
    """Say in words where two descriptions first differ, or give None if they agree.

    ``here`` describes the object that is being loaded into. Seeds may differ, and so may arguments
    that are automatic ``here``. ``path`` is the value's name in the text: "alpha was 0.1 and ...".
    """
    if isinstance(saved, list) and isinstance(here, list) and len(saved) == len(here):
        members = [(saved[i], here[i], f"{path}[{i}]") for i in range(len(saved))]
    elif isinstance(saved, dict) and isinstance(here, dict) and _name(saved) == _name(here):
        members = _settings_to_compare(saved, here)
    elif saved == here:
        return None
    else:
        return f"{path} was {_name(saved)} and is {_name(here)} here"
    for saved_member, member_here, member_path in members:
        difference = first_difference(saved_member, member_here, member_path)
        if difference is not None:
            return difference
    return None


def _settings_to_compare(saved: dict[str, Any], here: dict[str, Any]) -> list[tuple[Any, Any, str]]:
    """List each argument that must agree, as its saved value, its value here and its name."""
    saved_settings = saved.get("settings", {})
    settings_here = here.get("settings", {})
    # A state that is older than an argument had the value that LATER_SETTINGS records.
    later_names = [name for name in settings_here if name in LATER_SETTINGS]
    in_effect = {**LATER_SETTINGS, **saved_settings}
    may_differ = ("seed", *here.get("automatic", ()))
    return [
        (in_effect[name], settings_here.get(name), name)
        for name in [*saved_settings, *later_names]
        if name not in may_differ
    ]


def _name(description: Any) -> str:
    """Give the name of the class or function that is described, or else a plain value's repr."""
    if isinstance(description, dict):  # its first entry is "type", "function" or "custom"
        return str(next(value for key, value in description.items() if key != "settings"))
    if isinstance(description, list):
        return f"[{', '.join(map(_name, description))}]"
    return repr(description)


# Writing settings as code


def as_code(value: Any) -> str:
    """Write the Python expression for a rule, a score, a calibrator, or one of their settings."""
    if isinstance(value, list | tuple | nn.ModuleList):
        return f"[{', '.join(map(as_code, value))}]"
    if isinstance(value, Configured):
        return f"{type(value).__name__}({', '.join(_arguments_code(value))})"
    name: str | None = getattr(value, "__name__", None)  # of a function, such as a loss
    if name:
        return name
    return repr(value)


def _arguments_code(configured: Configured) -> list[str]:
    """Write the arguments that are required or differ from their defaults, and always ``alpha``."""
    parameters = inspect.signature(type(configured)).parameters
    arguments = []
    for name, setting in configured.settings().items():
        code = as_code(setting)
        # ``_automatic`` names the arguments that were left at None, and whose values the object has
        # chosen itself. They count as left at their defaults.
        default = setting if name in configured._automatic else parameters[name].default
        is_required = default is inspect.Parameter.empty
        if is_required and parameters[name].kind is not inspect.Parameter.KEYWORD_ONLY:
            arguments.append(code)
        elif name == "alpha" or code != as_code(default):
            arguments.append(f"{name}={code}")
    return arguments
