"""Programs that were written against the release keep working."""

import functools
import importlib
import json

from tests.support.release import SIGNATURES, parameters

RELEASED = json.loads(SIGNATURES.read_text(encoding="utf-8"))
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")
#: Each has its upgrade step in CHANGELOG.md.
NEW_DEFAULTS, RENAMED = ("skip_empty", "quantiles"), {"prediction": "preds"}


def breaks(old, new):
    """How a call that fitted the old parameters can fail, or change, with the new ones."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
        elif kind in POSITIONAL and now[name][:2] != (place, kind):
            yield f"{name} moved"
        elif default not in (None, now[name][2]) and name not in NEW_DEFAULTS:
            yield f"{name} has another default"
    for name, kind, default in new:
        if default is None and "VAR" not in kind and name not in [row[0] for row in old]:
            yield f"{name} is new and required"


def test_every_released_name_takes_the_calls_that_it_took():
    problems = []
    for key, old in RELEASED.items():
        module, path = key.split(":")
        item = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        if old is not None and module.endswith(".metrics"):
            old = [[RENAMED.get(name, name), *rest] for name, *rest in old]
        if old is not None:
            problems += [f"{key}: {problem}" for problem in breaks(old, parameters(item))]
    assert problems == []


def test_breaks_are_told_from_additions():
    old = parameters(lambda a, b=1, *, c=2: None)
    assert not list(breaks(old, parameters(lambda a, b=1, d=0, *, e=3, c=2: None)))
    for changed in (
        lambda a, b=1: None,
        lambda a, d=0, b=1, *, c=2: None,
        lambda a, *, b=1, c=2: None,
        lambda a, b=1, *, c=3: None,
        lambda a, b=1, *, c=2, d: None,
    ):
        assert list(breaks(old, parameters(changed)))
