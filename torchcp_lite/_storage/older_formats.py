"""What earlier releases stored, and what it is called now."""

import importlib
import sys
import types
from collections import OrderedDict
from typing import Any

#: The fingerprint in a state whose parts had been fitted again elsewhere.
NO_MODEL = "those of another model"

#: By the name that a pickle has for a module, the module that holds its classes and functions now.
_MOVED_MODULES = {
    "_checks.samples": "_data.calibration_set",
    "_core.errors": "_errors",
    "_core.logits": "_inputs.logits",
    "_core.rank": "conformal.sample_size",
    "_core.released": "_storage.settings",
    "_engine.calibration": "_binding.calibration",
    "_engine.fitting": "_fit.fitting",
    "_engine.pipeline": "_fit.pipeline",
    "_engine.watch": "_model.watch",
    "callbacks.processes": "callbacks.handoff",
    "callbacks.runtime": "callbacks.handoff",
    "callbacks.save_log": "callbacks.checkpoints.save_log",
    "conformal.adaptive": "conformal.streams.adaptive",
    "conformal.drift_statistics": "conformal.drift.statistics",
    "conformal.grouping": "conformal.split.grouping",
    "conformal.losses": "conformal.risk.losses",
    "conformal.predictive": "conformal.split.predictive",
    "wrappers.fitting": "_fit.fitting",
    "wrappers.pipeline": "_fit.pipeline",
}
#: The classes and functions that are gone or have another name, with what stands in for each.
_REPLACED = {
    "_core.errors:BadRowsError": "_errors:BadSamplesError",
    "_core.errors:NoRowsError": "_errors:NoSamplesError",
    "_core.weights:WeightWatch": "_storage.older_formats:_weight_watch",
    "callbacks.keeper:Keeper": "_storage.older_formats:_Former",
    "callbacks.observing:_Run": "_storage.older_formats:_Former",
    "tasks:Candidates": "_tasks.candidates:Candidates",
    "tasks:Classes": "_tasks.classes:Classes",
    "tasks:LabelledCandidates": "_tasks.candidates:LabelledCandidates",
    "tasks:Labels": "_tasks.classes:Labels",
    "tasks:Regression": "_tasks.regression:Regression",
    "wrappers.base:_watch_after_load": "_storage.older_formats:_former_hook",
    "wrappers.pipeline:_seal_after_load": "_storage.older_formats:_former_hook",
}
# Arguments that older states do not name, with the value that they had in effect.
LATER_SETTINGS = {
    "include_last": False,
    "skip_empty": False,
    "drift": None,
    "by_class": False,
    "ignore_nan": False,
    "padded": False,
    "class_axis": 1,
    "inverse_transform": None,
    "symmetric": True,
    "side": "both",
    "bounds": [None, None],
}


def _find(place: str) -> Any:
    """Import a name of the package only now, since this module lies below all the others."""
    module, attribute = place.split(":")
    return getattr(importlib.import_module(f"torchcp_lite.{module}"), attribute)


class _FormerModule(types.ModuleType):
    """Stands in for a module that is gone, and hands out what it held from where that is now."""

    def __getattr__(self, name: str) -> object:
        module = self.__name__.removeprefix("torchcp_lite.")
        if f"{module}:{name}" in _REPLACED:
            return _find(_REPLACED[f"{module}:{name}"])
        # Tools that go through sys.modules ask for __file__, which must not import Lightning.
        if module in _MOVED_MODULES and not name.startswith("__"):
            return _find(f"{_MOVED_MODULES[module]}:{name}")
        raise AttributeError(name)


def register_former_modules() -> None:
    """Let ``pickle`` import the modules that are gone."""
    with_replacements = [place.partition(":")[0] for place in _REPLACED]
    for name in ("_checks", "_core", "_engine", *_MOVED_MODULES, *with_replacements):
        sys.modules[f"torchcp_lite.{name}"] = _FormerModule(f"torchcp_lite.{name}")


class _Former:
    """Holds the attributes of an object whose class is gone, until its owner is upgraded."""


def _weight_watch(fingerprint: str) -> Any:
    return types.SimpleNamespace(identity={"weights": fingerprint})


def _former_hook(*arguments: Any) -> None:
    """Stands in for the load hooks that pickles name, until they are dropped below."""


def upgraded_attributes(old: dict[str, Any]) -> dict[str, Any]:
    """Give a fitted module's attributes, from a pickle that held them without a header."""
    gone = ("facts", "made_with", "_revisions", "_watch", "_bound_revision", "_device")
    state = {name: value for name, value in old.items() if name not in gone}
    hooks = old["_load_state_dict_post_hooks"].items()
    state["_load_state_dict_post_hooks"] = OrderedDict(h for h in hooks if h[1] is not _former_hook)
    metadata, parts, mark = dict(old["facts"]), old["_modules"], old["made_with"]
    if mark and mark[0] == old["revision"]:
        state["fitted_for"] = {"model": {"weights": mark[1]}}
    if old.get("_revisions") not in (None, [getattr(p, "revision", None) for p in parts.values()]):
        metadata["stale"] = "A calibrator, head or rule was fitted again elsewhere"
    if "_watch" in old:
        metadata = {"weights": None} if old["_watch"] is None else old["_watch"].identity
        if old["_bound_revision"] not in (None, parts["pipeline"].revision):
            metadata = {"weights": NO_MODEL}
    return {**state, "_fit": {"format": 1, "facts": metadata}}


def upgraded_head(state: dict[str, Any], usual_quantiles: tuple[float, ...]) -> dict[str, Any]:
    """Give a head's attributes. Format 1 does not say whether its levels were the default."""
    return {"_automatic": ("quantiles",) if state["quantiles"] == usual_quantiles else (), **state}


def upgraded_last_layer(old: dict[str, Any]) -> dict[str, Any]:
    """Give a ``LastLayerModel``'s attributes, also from a pickle that held a watch alone."""
    state = dict(old)
    if "_watch" in state:
        watch, pipeline = state.pop("_watch"), _find("_fit.pipeline:Pipeline")()
        state["_calibration"] = _calibration(pipeline, watch and watch.identity)
    return state


def upgraded_callback(old: dict[str, Any]) -> dict[str, Any]:
    """Give a callback's attributes, also from a pickle that held its calibration in a keeper."""
    if "_keeper" not in old:
        return old
    keeper = vars(old["_keeper"])
    pipeline, identity = keeper["_pipeline"], keeper.get("identity")
    if keeper.get("_weights"):
        refitted = keeper["_revision"] != pipeline.revision
        identity = {"weights": NO_MODEL if refitted else keeper["_weights"]}
        add_precision(pipeline.fit_metadata, keeper["run"])
    if old.get("class_names") and not pipeline.task.regression:
        pipeline.name_classes(old["class_names"])
        keeper["_given_names"] = pipeline.class_names
    inner = {"inner": keeper["_inner"]} if keeper.get("_inner") else {}
    saved = identity and {**identity, **inner, "run": keeper["run"]}
    failure = (keeper.get("_failure") or {}).get("failure")
    gone = ("_keeper", "_run", "class_names", "_warned_of_alignment")
    return {
        **{name: value for name, value in old.items() if name not in gone},
        "_own_calibration": _calibration(pipeline, saved, failure, keeper["_refusal"]),
        "_check_weights": keeper.get("_check_weights", True),
        "_given_names": keeper.get("_given_names"),
        "_handoff": keeper["handoff"],
    }


def _calibration(
    pipeline: Any, saved: Any, failure: str | None = None, refusal: str | None = None
) -> Any:
    calibration = _find("_binding.calibration:Calibration")(pipeline)
    calibration.__setstate__((saved or {"weights": None}, failure, refusal))
    return calibration


def add_precision(metadata: dict[str, Any], run: dict[str, Any] | None) -> None:
    """Complete a fit that saved only the Trainer's name for its precision."""
    if name := (run or {}).get("precision"):
        dtype = "bfloat16" if "bf16" in name else "float16"
        rounding = [f"{dtype} weights" if "true" in name else f"autocast to {dtype}"]
        metadata.setdefault("precision", rounding if "16" in name else [])


def used_autocast(metadata: dict[str, Any]) -> bool:
    """Tell whether intervals were fitted under autocast, as they once could be."""
    return any("autocast" in cause for cause in metadata.get("precision", ()))
