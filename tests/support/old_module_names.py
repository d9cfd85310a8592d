"""The pickles in fixtures/ name their classes by the modules that held them when they were made."""

import importlib
import sys


def register_old_module_names():
    for name in ("modules", "release", "served"):
        sys.modules[f"tests.{name}"] = importlib.import_module(f"tests.support.{name}")
