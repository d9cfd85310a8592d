"""The reference is generated from docstrings, so those must be whole and in the manual's words."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import torchcp_lite as cp

ROOT = Path(__file__).parent.parent
MODULES = [cp, cp.callbacks, cp.hf, cp.metrics, cp.plots, cp.report, cp.scores]
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
PUBLIC = {name: item for name, item in PUBLIC.items() if callable(item)}
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
DROPPED_WORDS = re.compile(r"\b(rows?|room|answers?|parts?|working unit|whatever learns)\b", re.I)


def is_ours(item):
    return getattr(item, "__module__", "").startswith("torchcp_lite")


def documented():
    """Give each public function, class and method, with the arguments that it takes."""
    for name, item in PUBLIC.items():
        yield name, item
        for member, value in inspect.getmembers(item) if inspect.isclass(item) else ():
            value = getattr(value, "fget", value)
            if not member.startswith("_") and callable(value) and is_ours(value):
                if ":meta private:" not in (inspect.getdoc(value) or ""):
                    yield f"{name}.{member}", value


def arguments(item):
    if inspect.isclass(item) and not is_ours(item.__init__):
        return []
    return [name for name in inspect.signature(item).parameters if name not in ("self", "cls")]
